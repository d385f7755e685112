"""The formula of attention in PyTorch, with gradients by autograd. It shares no code with the library.

It is evaluated twice: in float64 for the exact result, and as plain unfused attention, whose every intermediate is
rounded to the inputs' type, for the yardstick of the accuracy rule.
"""

from dataclasses import dataclass

import numpy as np
import torch

from tests.harness import philox
from tests.harness.case import FP8
from tests.harness.inputs import upload
from tests.harness.memory import TORCH_TYPES

BLOCK_SCORES = {"cpu": 2**20, "cuda": 2**24}
NO_BOUND = 2**40
CANCELLED = 1 / 4  # a gradient this small beside one of its terms has cancelled


def bounds(case):
    left, right = case.left, 0 if case.causal else case.right
    return tuple(NO_BOUND if bound is None else min(bound, NO_BOUND) for bound in (left, right))


def split_into_blocks(case, rows, keys, limit):
    """(sequences, row range, key range) of pieces with about `limit` scores. Sequences of like size share a piece."""
    order = np.argsort(-rows.lengths * np.maximum(keys.lengths, 1), kind="stable")
    order = order[rows.lengths[order] > 0]
    left, right = bounds(case)
    while len(order):
        height, width = (np.maximum.accumulate(side.lengths[order]) for side in (rows, keys))
        scores = np.arange(1, len(order) + 1) * case.heads * height * np.maximum(width, 1)
        count = max(int((scores <= limit).sum()), 1)
        sequences, order, height, width = order[:count], order[count:], int(height[count - 1]), int(width[count - 1])
        if scores[0] <= limit:
            yield sequences, range(height), range(max(width, 1))
            continue
        seen = min(max(width, 1), left + right + 2048)
        step = max(limit // (case.heads * seen), 1)
        step = step if seen >= width else min(step, 2048)
        diagonal = 0 if case.top_left else width - height
        for begin in range(0, height, step):
            end = min(begin + step, height)
            first = max(min(begin + diagonal - left, width - 1), 0)
            yield sequences, range(begin, end), range(first, max(min(end + diagonal + right, width), first + 1))


class Block:
    """Some rows of some sequences. Its tensors are [sequence, head, row or key, ...]."""

    def __init__(self, case, rows, keys, piece, seen, device):
        sequences, self.rows, self.keys = piece
        row_slots = rows.index(sequences, self.rows.start, self.rows.stop)
        key_slots = keys.index(sequences, self.keys.start, self.keys.stop)
        self.row_slots, self.key_slots = upload(row_slots.ravel(), device), upload(key_slots.ravel(), device)
        facts = upload(np.stack([sequences, rows.lengths[sequences], keys.lengths[sequences]]), device)
        self.sequences = facts[0]
        height, width = facts[1].view(-1, 1, 1, 1), facts[2].view(-1, 1, 1, 1)
        row = torch.arange(self.rows.start, self.rows.stop, device=device).view(1, 1, -1, 1)
        key = torch.arange(self.keys.start, self.keys.stop, device=device)
        self.distance = key - (row if case.top_left else row + (width - height))
        left, right = bounds(case)
        self.hidden = (key >= width) | (row >= height) | (self.distance < -left) | (self.distance > right)
        if seen is not None and seen.numel():
            self.hidden = self.hidden | ~self.part_of(seen)
        if case.dropout:
            self.kept = philox.kept(case.dropout, *case.dropout_state, self.sequences, case.heads, self.rows, self.keys)

    def part_of(self, seen):
        """Of a mask's [batch or 1, head or 1, query, key]."""
        part = seen[:, :, self.rows.start : self.rows.stop, self.keys.start : self.keys.stop].to(self.sequences.device)
        return part[self.sequences] if len(part) > 1 else part

    def gather(self, flat, slots):
        return flat.index_select(0, slots).unflatten(0, (len(self.sequences), -1)).transpose(1, 2)

    def by_head(self, values):
        return values[self.sequences if len(values) > 1 else slice(None)].transpose(1, 2)

    def window(self, bias):
        """This block's rows and keys of a [batch, query, head, key] tensor, whose broadcast axes have size 1."""
        rows = slice(self.rows.start, self.rows.stop) if bias.shape[1] > 1 else slice(None)
        keys = slice(self.keys.start, self.keys.stop) if bias.shape[3] > 1 else slice(None)
        return bias[:, rows, :, keys]


def by_token(values):
    return values.transpose(1, 2).flatten(0, 1)


def grouped(values, kv_heads):
    """Folds each group's query heads into rows, so that they meet their KV head in one product."""
    return values.reshape(len(values), kv_heads, -1, values.shape[-1])


def saturate(values, dtype):
    info = torch.finfo(TORCH_TYPES[dtype])
    return values.clamp(info.min, info.max) if dtype in (*FP8, "f16") else values


def to_tf32(values):
    """A NaN may turn into 0, so there must be none."""
    return ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class Tf32Product(torch.autograd.Function):
    """A product whose operands are rounded to TF32, in both passes."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a := to_tf32(a), b := to_tf32(b))
        return a @ b

    @staticmethod
    def backward(ctx, gradient):
        (a, b), gradient = ctx.saved_tensors, to_tf32(gradient)
        return gradient @ b.mT, a.mT @ gradient


@dataclass
class Precision:
    wide: torch.dtype
    rounds: bool
    tf32: bool = False

    def product(self, a, b):
        return Tf32Product.apply(a, b) if self.tf32 else a @ b

    def round(self, values, dtype):
        """Autograd rounds the gradient at the same place."""
        return values.to(TORCH_TYPES[dtype]).to(self.wide) if self.rounds else values


def scores(case, block, x, precision):
    def narrow(values):
        return values if case.dtype in FP8 else precision.round(values, case.dtype)

    s = precision.product(grouped(x["q"], case.kv_heads), x["k"].transpose(2, 3))
    s = narrow(narrow(s.view(*x["q"].shape[:3], -1)) * case.real_scale)
    if case.softcap:
        s = narrow(case.softcap * torch.tanh(s / case.softcap))
    hidden = block.hidden
    if "bias" in x and case.bias == "bool":
        hidden = hidden | (x["bias"] == 0)
    elif "bias" in x:
        s = precision.round(s + x["bias"], case.bias)
    if case.alibi:
        s = s - x["alibi_slopes"] * block.distance.abs()
    return s.masked_fill(hidden, -torch.inf)


def attend(case, block, x, precision):
    """o, lse, and the weights before dropout: the keys', then the sink's."""
    s = scores(case, block, x, precision)
    keys = s.shape[3]
    if others := [x[name] for name in ("sinks", "other_lse") if name in x]:
        s = torch.cat([s, *others], 3)
    top = s.detach().amax(3, keepdim=True)
    empty = top == -torch.inf
    weights = torch.exp(s - top.masked_fill(empty, 0.0))
    total = weights.sum(3, keepdim=True).masked_fill(empty, 1.0)
    lse, weights = (top + total.log()).masked_fill(empty, -torch.inf), weights / total
    p = precision.round(weights[..., :keys], case.dtype)
    if case.dropout:
        p = precision.round(p * block.kept / (1 - case.dropout), case.dtype)
    o = precision.product(grouped(p, case.kv_heads), x["v"]).view(*p.shape[:3], -1)
    if case.merged:
        o = o + weights[..., -1:] * x["other_o"]
    return o, lse, weights.detach()


def differentiate(loss, leaves):
    gradients = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, allow_unused=True)
    return {name: gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None}


class Evaluation:
    """The results in one precision. Tensors with a token axis are [slot, head, dim], with one more slot at the end:
    in inputs it holds the zeros that stand in for padding, and in results it takes what is to be thrown away."""

    def __init__(self, problem, precision, backward):
        self.case, self.places, self.precision, self.backward = problem.case, problem.places, precision, backward
        self.flat, self.small = {}, {}
        for name, tensor in (problem.tensors | problem.other_keys).items():
            if name in ("q", "k", "v", "d_o", "d_lse", "other_o", "other_lse"):
                shape = problem.places[name.removeprefix("other_")].shape
                self.flat[name] = tensor.new_zeros((shape[0] * shape[1] + 1, *shape[2:]), dtype=precision.wide)
                self.flat[name][:-1].view(shape).copy_(tensor)
            elif name in ("bias", "sinks", "alibi_slopes") or name.endswith("descale"):
                self.small[name] = tensor.to(precision.wide)
        if "bias" in self.small:
            self.small["bias"] = self.small["bias"].nan_to_num(0.0, torch.inf, -torch.inf)
        if "d_bias" in problem.places:  # it is summed over its own broadcast axes, which may be fewer
            self.small["bias"] = self.small["bias"].expand(problem.places["d_bias"].distinct_shape).contiguous()
        q = self.flat["q"]
        self.sums = {"o": q.new_zeros((*q.shape[:2], self.case.v_dim)), "lse": q.new_zeros((*q.shape[:2], 1))}
        self.sums["lse"] -= torch.inf
        self.sources = {"dq": "q", "dk": "k", "dv": "v", "d_bias": "bias", "d_sinks": "sinks"} if backward else {}
        self.sources = {name: source for name, source in self.sources.items() if name in problem.places}
        self.sums |= {name: torch.zeros_like((self.flat | self.small)[x]) for name, x in self.sources.items()}
        self.terms = {name: torch.zeros_like(self.sums[name]) for name in self.sources if name != "dv"}
        self.through_lse = {name: torch.zeros_like(terms) for name, terms in self.terms.items() if "d_lse" in self.flat}

    def block_inputs(self, block):
        x = {}
        for name, flat in self.flat.items():
            x[name] = block.gather(flat, block.key_slots if name in ("k", "v") else block.row_slots)
        for name, values in self.small.items():
            if values.numel():
                x[name] = block.by_head(block.window(values) if name == "bias" else values)
        for name in "qkv":
            if (descale := x.get(f"{name}_descale")) is not None:
                x[name] = x[name] * descale.repeat_interleave(x[name].shape[1] // descale.shape[1], 1)
        if "sinks" in x:
            x["sinks"] = x["sinks"].expand(*x["q"].shape[:3], 1)
        return x

    def accumulate(self, into, block, name, values):
        if name == "d_sinks":
            into[name] += values.sum((0, 2, 3)).view_as(into[name])
        elif name == "d_bias" and len(into[name]) > 1:
            block.window(into[name]).index_add_(0, block.sequences, values.transpose(1, 2))
        elif name == "d_bias":
            block.window(into[name]).add_(values.transpose(1, 2))
        else:
            into[name].index_add_(0, block.row_slots if name == "dq" else block.key_slots, by_token(values))

    def add(self, block):
        x = self.block_inputs(block)
        leaves = {name: x[source].requires_grad_() for name, source in self.sources.items() if source in x}
        o, lse, weights = attend(self.case, block, x, self.precision)
        self.sums["o"].index_copy_(0, block.row_slots, by_token(o.detach()))
        self.sums["lse"].index_copy_(0, block.row_slots, by_token(lse.detach()))
        if not self.backward:
            return
        products = o * x["d_o"]
        loss = products.sum()
        if "d_lse" in x:
            through_lse = (lse * x["d_lse"]).sum()
            loss = loss + through_lse
            if not self.precision.rounds:
                for name, gradient in differentiate(through_lse, leaves).items():
                    self.accumulate(self.through_lse, block, name, gradient)
        gradients = differentiate(loss, leaves)
        for name, gradient in gradients.items():
            self.accumulate(self.sums, block, name, gradient)
        if not self.precision.rounds:
            self.add_terms(block, x, weights, products.detach().norm(dim=3, keepdim=True), gradients)

    @torch.no_grad()
    def add_terms(self, block, x, weights, dot_size, gradients):
        """dSink's sum of magnitudes. For the others, the sum of squares of what cancels when a row has one key: the
        softmax subtracts p * dot(dO, o) from each score's gradient. That dot may itself cancel, so `dot_size` is the
        norm of its products."""
        keys = len(block.keys)
        subtracted = weights[..., :keys] * dot_size
        squares = grouped(subtracted.square() * self.case.real_scale**2, self.case.kv_heads)
        terms = {
            "dq": (squares @ x["k"].square()).view(x["q"].shape),
            "dk": squares.transpose(2, 3) @ grouped(x["q"].square(), self.case.kv_heads),
        }
        if "d_bias" in gradients:
            shape = gradients["d_bias"].shape
            terms["d_bias"] = subtracted.sum_to_size(*subtracted.shape[:3], shape[3]).square().sum_to_size(shape)
        if "d_sinks" in gradients:
            terms["d_sinks"] = torch.maximum(gradients["d_sinks"].abs(), weights[..., keys : keys + 1] * dot_size)
        for name, values in terms.items():
            self.accumulate(self.terms, block, name, values)

    def shaped(self, name, values):
        return values if name in ("d_bias", "d_sinks") else values[:-1].view(self.places[name].shape)

    def results(self):
        """In the shapes of the call's tensors."""
        results = {name: self.shaped(name, values) for name, values in self.sums.items() if name in self.places}
        if self.case.out_amax:
            results["out_amax"] = torch.nn.functional.pad(results["o"].abs().flatten(), (0, 1)).max().view(1, 1, 1, 1)
        if self.case.out_scale is not None:
            results["o"] = results["o"] * self.case.out_scale
        if self.case.dtype in FP8:
            results["o"] = saturate(results["o"], self.case.o_type)
        return {name: self.precision.round(values, self.places[name].dtype) for name, values in results.items()}

    def term_sizes(self):
        """For dSink, the sum of its terms' magnitudes. For each row of another gradient whose part through o cancels
        to about zero, the size of what cancels; for the other rows, 0."""
        sizes = {name: terms for name, terms in self.terms.items() if terms.numel()}
        for name in sizes.keys() - {"d_sinks"}:
            through_o = self.sums[name] - self.through_lse[name] if self.through_lse else self.sums[name]
            size = self.shaped(name, sizes[name]).amax(3, keepdim=True).sqrt()
            sizes[name] = size * (self.shaped(name, through_o).abs().amax(3, keepdim=True) <= CANCELLED * size)
        return sizes


@dataclass
class Expected:
    exact: dict
    unfused: dict
    term_sizes: dict


def evaluate(problem, backward):
    case, device = problem.case, problem.tensors["q"].device
    exact = Evaluation(problem, Precision(torch.float64, rounds=False), backward)
    wide = torch.float64 if case.dtype == "f64" else torch.float32
    unfused = Evaluation(problem, Precision(wide, rounds=True, tf32=problem.has_tf32), backward)
    for piece in split_into_blocks(case, problem.rows, problem.keys, BLOCK_SCORES[device.type]):
        block = Block(case, problem.rows, problem.keys, piece, problem.mask_source.seen if case.mask else None, device)
        exact.add(block)
        unfused.add(block)
    return Expected(exact.results(), unfused.results(), exact.term_sizes())
