"""The accuracy rule.

An output's largest error is at most twice (gradients: three times) that of unfused attention in the same dtype, plus
max(eps, 1e-5) * max(1, largest exact value). Padding must hold exactly 0, or -inf in lse.
"""

import torch

from tests.harness.case import GRADIENTS
from tests.harness.memory import TORCH_TYPES

TF32_EPS = 2**-10


def finite_max(values):
    """What overflowed counts for nothing: it would excuse every error."""
    return values.nan_to_num(0.0, 0.0, 0.0).max()


def largest_value(name, exact, term_sizes):
    """Rows that cancel are judged against what cancels. That excuses no other row."""
    if name == "d_sinks":
        return term_sizes.max()
    largest = finite_max(exact.abs())
    return largest if term_sizes is None else torch.maximum(largest, (term_sizes > 0) * finite_max(term_sizes))


class Verdict:
    """One output against the rule. Making it does not wait for a GPU; reading `failed` does."""

    def __init__(self, problem, name, expected):
        self.problem, self.name = problem, name
        self.got = problem.tensors[name].double()
        self.side = problem.side_of(name)
        if name in problem.case.only_finite:
            self.exact = None
            self.off = ~(self.got < torch.inf if name == "lse" else self.got.isfinite())
        else:
            self.exact = expected.exact[name]
            self.yardstick = finite_max((expected.unfused[name] - self.exact).abs())
            eps = max(torch.finfo(torch.float32 if name == "lse" else TORCH_TYPES[problem.case.dtype]).eps, 1e-5)
            eps = TF32_EPS if problem.has_tf32 and name != "lse" else eps
            floor = eps * largest_value(name, self.exact, expected.term_sizes.get(name)).clamp(min=1.0)
            self.allowed = (3 if name in GRADIENTS else 2) * self.yardstick + floor
            if self.side and self.side.has_padding:
                self.allowed = self.allowed * ~self.side.padding
            self.off = ~((self.got == self.exact) | ((self.got - self.exact).abs() <= self.allowed))
        self.failed = self.off.any()

    def locate(self, index):
        batch, token, head, dim = index
        if self.side:
            return f"{self.side.locate(batch * self.side.shape[1] + token)}, head {head}, dim {dim}"
        return f"sequence {batch}, row {token}, head {head}, key {dim}"

    def describe(self):
        error = self.got if self.exact is None else self.got - self.exact
        worst = torch.where(self.off, error.abs().nan_to_num(torch.inf), -1.0).argmax()
        index = tuple(int(i) for i in torch.unravel_index(worst.cpu(), self.off.shape))
        spans = []
        for axis, label in enumerate(("batch", "token", "head", "dim")):
            hit = self.off.movedim(axis, 0).flatten(1).any(1).nonzero().flatten()
            spans.append(f"{label} {int(hit[0])}..{int(hit[-1])} ({len(hit)} of {self.off.shape[axis]})")
        wanted = "must be finite"
        if self.exact is not None:
            allowed = float(self.allowed.expand(self.off.shape)[index])
            wanted = f"exact {self.exact[index]:.6g}, allowed error {allowed:.3g}, unfused error {self.yardstick:.3g}"
        return (
            f"{self.name}: {int(self.off.sum())} of {self.off.numel()} elements are off, "
            f"{int(self.got.isnan().sum())} are NaN or unwritten\n"
            f"    worst at {self.locate(index)}: got {self.got[index]:.6g}, {wanted}\n"
            f"    within {', '.join(spans)}"
        )


def judge(problem, names, expected):
    """A description of each of these outputs that breaks the rule."""
    verdicts = [Verdict(problem, name, expected) for name in names if problem.tensors[name].numel()]
    failed = torch.stack([verdict.failed for verdict in verdicts]).tolist() if verdicts else []
    return [verdict.describe() for verdict, bad in zip(verdicts, failed, strict=True) if bad]
