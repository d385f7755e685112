"""Plain attention with a score function, and the accuracy rule against it."""

from unittest import mock

import torch

import regard
from regard._ops.autograd import draw_dropout_state
from tests.harness import philox
from tests.harness.accuracy import finite_max

ENGINES = ("reference", "cpu")


def normal(*shape, seed=0, grad=True):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).requires_grad_(grad)


def inputs(batch, rows, keys, heads=2, heads_kv=None, dim=16, dtype=torch.float32):
    """q and k are multiples of 1/4, so that at a head dim of 16 every precision finds the same scores."""
    kv = (batch, keys, heads_kv or heads, dim)
    q, k = ((normal(*shape, seed=seed) * 4).round() / 4 for seed, shape in enumerate([(batch, rows, heads, dim), kv]))
    return [x.detach().to(dtype).requires_grad_() for x in (q, k, normal(*kv, seed=2))]


def distances(rows, keys):
    return torch.arange(rows)[:, None] + keys - rows - torch.arange(keys)


def visible(q, k, causal=False, window=(None, None), seen=None, seqlens_q=None, seqlens_kv=None):
    shown = torch.zeros(q.shape[0], q.shape[2], q.shape[1], k.shape[1], dtype=torch.bool)
    left, right = (2**30 if bound is None else bound for bound in window)
    for b in range(len(q)):
        rows, keys = (x.shape[1] if used is None else int(used[b]) for x, used in ((q, seqlens_q), (k, seqlens_kv)))
        behind = distances(rows, keys)
        shown[b, :, :rows, :keys] = (behind <= left) & (-behind <= (0 if causal else right))
    return shown if seen is None else shown & seen


def plain(q, k, v, fn, exact=True, *, softcap=None, bias=None, alibi_slopes=None, sinks=None, kept=None, **band):
    """o, lse and the largest logit: in float64, or unfused in q's dtype. `fn` meets only the visible pairs."""
    wide, narrow = (torch.float64, torch.float64) if exact else (torch.float32, q.dtype)
    at = visible(q, k, **band).nonzero(as_tuple=True)
    q, k, v = (x.to(narrow).transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = (q @ k.mT).to(wide) * q.shape[3] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    logits = torch.full_like(scores, -torch.inf).index_put(at, (fn(scores[at], *at) if fn else scores[at]).to(wide))
    if bias is not None:
        logits = logits + bias
    if alibi_slopes is not None:
        logits = logits - alibi_slopes[..., None, None].to(wide) * distances(*scores.shape[2:]).abs()
    sink = torch.full((), -torch.inf) if sinks is None else sinks[:, None, None]
    with_sink = torch.cat([logits, sink.to(wide).expand(*logits.shape[:3], 1)], 3)
    is_empty = with_sink.amax(3, keepdim=True) == -torch.inf
    with_sink = with_sink.masked_fill(is_empty, 0)
    weights = with_sink.softmax(3)[..., :-1] * ~is_empty * (1 if kept is None else kept.to(wide))
    lse = with_sink.logsumexp(3).masked_fill(is_empty[..., 0], -torch.inf)
    return (weights.to(narrow) @ v).transpose(1, 2), lse, logits.amax(3).detach()


def given_gradients(o, lse):
    return normal(*o.shape, seed=3, grad=False).bfloat16(), normal(*lse.shape, seed=4, grad=False)


def sink_term_sizes(exact, sinks):
    """The largest sum of the magnitudes of a head's terms, each of which is the sink's weight times a row's delta."""
    d_o, d_lse = given_gradients(exact["o"], exact["lse"])
    deltas = (exact["o"] * d_o.double()).sum(3).transpose(1, 2) - d_lse
    return float(((sinks.detach()[:, None] - exact["lse"]).exp() * deltas.abs()).sum((0, 2)).max())


def with_gradients(o, lse, max_logit, leaves):
    results = {"o": o, "lse": lse, "max_logit": max_logit}
    d_o, d_lse = given_gradients(o, lse)
    found = torch.autograd.grad(
        (o, lse), list(leaves.values()), (d_o.to(o.dtype), d_lse.to(lse.dtype)), materialize_grads=True
    )
    return {name: x.detach().double() for name, x in (results | dict(zip(leaves, found, strict=True))).items()}


def assert_meets_rule(got, exact, unfused, dtype, term_sizes):
    """The rule of tests/harness/accuracy.py. A sum over many rows is judged against its terms, as dSink is."""
    for name, values in exact.items():
        eps = max(torch.finfo(torch.float32 if name in ("lse", "max_logit") else dtype).eps, 1e-5)
        largest = max(float(finite_max(values.abs())), term_sizes.get(name, 0), 1)
        allowed = (3 if name.startswith("d") else 2) * finite_max((unfused[name] - values).abs()) + eps * largest
        error = torch.where(got[name] == values, 0, (got[name] - values).abs())
        assert (error <= allowed).all(), f"{name} is off by {error.max():.3g}, and may be by {allowed:.3g}"


def attention_on(device, attention=regard.attention):
    """For tensors and functions of the CPU, whose results and gradients come back there."""

    def attend(*tensors, **options):
        moved = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
        with mock.patch("regard._function.score.on_device", lambda _, array, *names: array.to(device)):
            results = attention(*(x.to(device) for x in tensors), **moved)
        return tuple(x.cpu() for x in results) if isinstance(results, tuple) else results.cpu()

    return attention if device == "cpu" else attend


def check(
    q,
    k,
    v,
    fn,
    learned=(),
    engines=ENGINES,
    attention=regard.attention,
    oracle=None,
    terms=dict,
    device="cpu",
    **options,
):
    """`oracle` stands for `fn` on vectors of pairs. `seen` is a bool tensor, and becomes the mask."""
    leaves = {"dq": q, "dk": k, "dv": v} | {f"d{i}": x for i, x in enumerate(learned)}
    leaves |= {f"d_{name}": x for name, x in options.items() if isinstance(x, torch.Tensor) and x.requires_grad}
    expected = {name: x for name, x in options.items() if name != "dropout_p"}
    if p := options.get("dropout_p"):
        torch.manual_seed(1)
        state, tokens = draw_dropout_state(torch.device(device)).tolist(), (range(q.shape[1]), range(k.shape[1]))
        expected["kept"] = philox.kept(p, *state, torch.arange(len(q)), q.shape[2], *tokens).double() / (1 - p)
    exact = with_gradients(*plain(q, k, v, oracle or fn, **expected), leaves)
    term_sizes = terms() | ({"d_sinks": sink_term_sizes(exact, options["sinks"])} if "d_sinks" in leaves else {})
    unfused = with_gradients(*plain(q, k, v, oracle or fn, False, **expected), leaves)
    if "seen" in options:
        options["mask"] = regard.Mask.from_dense(options.pop("seen").to(device))
    attention = attention_on(device, attention)
    for engine in engines:
        torch.manual_seed(1)
        outputs = attention(q, k, v, score=fn, return_lse=True, return_max_logit=True, engine=engine, **options)
        assert_meets_rule(with_gradients(*outputs, leaves), exact, unfused, q.dtype, term_sizes)
