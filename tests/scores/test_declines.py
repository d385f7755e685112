"""What a score function cannot do, and where it cannot run."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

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


@pytest.mark.parametrize("target", [80, 90, 100])
@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("score (a function)", {"score": lambda s, b, h, q, k: s + WIDE[q, k]}),
        ("max_logit", {"return_max_logit": True}),
        ("d_alibi_slopes", {"alibi_slopes": normal(2)}),
    ],
)
def test_every_gpu_engine_declines_by_name(words, options, target):
    q, k, v = inputs(1, 9, 9, dim=64, dtype=torch.bfloat16)
    route = regard.explain(q, k, v, target=target, **options)
    assert (route.backward_engine if words == "d_alibi_slopes" else route.engine) is None
    assert f"mma: declines: it does not support {words}" in str(route)
    on_cpu = regard.explain(q, k, v, **options)
    assert on_cpu.engine == on_cpu.backward_engine == "cpu"


def test_on_a_gpu_the_forward_already_refuses_slopes_that_learn():
    with FakeTensorMode():
        q, slopes = torch.empty(1, 9, 2, 64, device="cuda"), torch.empty(2, device="cuda", requires_grad=True)
        with pytest.raises(NotImplementedError, match="no GPU engine computes d_alibi_slopes"):
            regard.attention(q, q, q, alibi_slopes=slopes)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"score": lambda s, b, h, q, k: -s}, {"return_max_logit": True}])
def test_a_real_gpu_declines(options):
    q = torch.zeros(1, 9, 2, 60, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match=r"does not support (score|max_logit)"):
        regard.attention(q, q, q, **options)
