"""What a score function cannot do, and where it cannot run."""

import pytest
import torch

import regard
from tests.scores.support import inputs, normal

WIDE = normal(9, 200)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.floor())
    backward = staticmethod(lambda ctx, gradient: gradient)


@torch.library.custom_op("regard_tests::exp", mutates_args=())
def another_exp(x: torch.Tensor) -> torch.Tensor:
    return x + 1


DECLINED = [
    ("lgamma", lambda s, b, h, q, k: s.lgamma()),
    ("__bool__", lambda s, b, h, q, k: s if q > k else -s),
    ("softmax", lambda s, b, h, q, k: s.softmax(0)),
    (r"sum on a tensor of shape \(9, 200\)", lambda s, b, h, q, k: s + WIDE[q].sum()),
    ("float64 unless q has", lambda s, b, h, q, k: s + WIDE.double()[q, k]),
    ("floor within an autograd.Function", lambda s, b, h, q, k: StraightThrough.apply(s)),
    ("exp", lambda s, b, h, q, k: torch.ops.regard_tests.exp(s)),
    ("more than 1024", lambda s, b, h, q, k: sum([s * i for i in range(400)])),
]


@pytest.mark.parametrize(("words", "fn"), DECLINED, ids=[words for words, _ in DECLINED])
def test_what_cannot_be_traced_is_named_with_its_line(words, fn):
    with pytest.raises(
        NotImplementedError, match=rf"a score function cannot .*{words}.*\n  at .*test_declines.py:\d+: \S"
    ):
        regard.attention(*inputs(1, 9, 9), score=fn)


def test_the_line_is_the_innermost_of_the_users():
    def helper(x):
        return torch.nn.functional.hardswish(x)

    with pytest.raises(NotImplementedError, match=rf"py:{helper.__code__.co_firstlineno + 1}: return torch.nn"):
        regard.attention(*inputs(1, 9, 9), score=lambda s, b, h, q, k: helper(s))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("score is a <class 'int'>", {"score": 3}),
        ("returns <class 'NoneType'>", {"score": lambda s, b, h, q, k: None}),
        ("divides an integer by 0", {"score": lambda s, b, h, q, k: s + q // 0}),
        ("on meta, but it must be on q's device", {"score": lambda s, b, h, q, k: s + WIDE.to("meta")[q, k]}),
        ("return_max_logit is 1", {"return_max_logit": 1}),
    ],
)
def test_bad_input_is_refused(words, options):
    with pytest.raises(ValueError, match=words):
        regard.attention(*inputs(1, 9, 9), **options)


def test_missing_derivatives_are_refused():
    q, k, v = inputs(1, 9, 9)

    def attend(q):
        return regard.attention(q, k, v, score=lambda s, b, h, q, k: s * WIDE[q, k]).sum()

    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.grad(attend)(q)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(attend(q), q, create_graph=True)[0].sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="score function has a tangent"),
    ):
        dual = torch.autograd.forward_ad.make_dual(torch.ones(9), torch.ones(9))
        regard.attention(q, k, v, score=lambda s, b, h, q, k: s * dual[k])


def test_a_mask_that_was_updated_after_the_forward_is_refused():
    mask = regard.Mask.from_function(lambda b, h, q, k: k <= q, None, None, 9, 9)
    o = regard.attention(*inputs(1, 9, 9), mask=mask, score=lambda s, b, h, q, k: -s)
    mask.update()
    with pytest.raises(RuntimeError, match="mask was updated"):
        o.sum().backward()


FUNCTION = {"score": lambda s, b, h, q, k: s + WIDE[q, k]}


@pytest.mark.parametrize(("target", "engine"), [(80, "mma"), (90, "hopper"), (100, "mma")])
@pytest.mark.parametrize("options", [FUNCTION, {"return_max_logit": True}, {"alibi_slopes": normal(2)}])
def test_a_gpu_takes_each(options, target, engine):
    route = regard.explain(*inputs(1, 9, 9, dim=64, dtype=torch.bfloat16), target=target, **options)
    assert route.engine == route.backward_engine == engine


@pytest.mark.parametrize(
    ("words", "options"), [("score (a function)", FUNCTION), ("max_logit", {"return_max_logit": True})]
)
def test_an_fp8_q_is_declined_by_name(words, options):
    route = regard.explain(*(x.detach().to(torch.float8_e4m3fn) for x in inputs(1, 9, 9, dim=64)), target=90, **options)
    assert route.engine is None and f"mma: declines: it does not support {words} together with an FP8 q" in str(route)


def test_wide_heads_with_dropout_have_their_backward_on_mma():
    route = regard.explain(*inputs(1, 9, 9, dim=256, dtype=torch.bfloat16), target=90, dropout_p=0.1, **FUNCTION)
    assert (route.engine, route.backward_engine) == ("hopper", "mma")
    assert "score (a function)" in next(line for line in str(route).splitlines() if "hopper: declines" in line)


def test_fp32_has_the_gradients_of_arrays_up_to_head_dim_128():
    narrow, wide = (regard.explain(*inputs(1, 9, 9, dim=dim), target=90, **FUNCTION) for dim in (128, 136))
    assert (narrow.engine, narrow.backward_engine, wide.engine, wide.backward_engine) == ("mma", "mma", "mma", None)
    assert "in f32 above head dim 128, it has no gradient for" in str(wide)


def test_too_many_numbers_for_a_gpu_are_declined():
    def fn(score, b, h, q, k):
        for number in range(300):
            score = score.sin() + number / 2
        return score

    route = regard.explain(*inputs(1, 9, 9, dim=64, dtype=torch.bfloat16), score=fn, target=90)
    assert route.engine is None and "takes 301 numbers and addresses from a run" in str(route)
