"""What a mask function may do, against torch's own evaluation, and what it may not."""

import itertools
import operator

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from bench import patterns
from regard import Mask
from regard._function import operations
from tests.masks.support import causal, pairs_of, shown_by

SHAPE = (2, 3, 70, 130)
GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(0, 4, (2, 130), generator=GENERATOR).cumsum(1) // 20
TABLE = torch.rand(SHAPE, generator=GENERATOR)
LIMIT, WEIGHT = torch.tensor(17), torch.nn.Parameter(torch.linspace(-1, 1, 130))


def in_place(b, h, q, k):
    seen = q >= k
    alias = seen
    seen &= k > 3
    distance = q - k
    distance += 2
    return alias | (distance.abs_() > 100)


FUNCTIONS = {
    "documents": lambda b, h, q, k: IDS[b, q] == IDS[b][k],
    "chained": lambda b, h, q, k: TABLE[b][0][q][k] < TABLE[1, h, -1, k],
    "negative index": lambda b, h, q, k: IDS[-1 - b, q - k] > 4,
    "index of an index": lambda b, h, q, k: IDS[0, IDS[1, k] * 9] <= h,
    "no axes": lambda b, h, q, k: (LIMIT - q <= k) & (LIMIT > h * 9),  # noqa: SIM300
    "parameter": lambda b, h, q, k: WEIGHT[q] * WEIGHT[k] > 0.25,
    "derived tensor": lambda b, h, q, k: (IDS * 2).flip(1)[b, k] > q // 4,
    "reflected": lambda b, h, q, k: (100 - q < 2 * k) ^ (500 // (k + 1) > 77 % (q + 1)) ^ (1 / (q + 1) < 1 << h & 2),
    "rounding down": lambda b, h, q, k: (q - k) // -7 % -3 == (k - q) % 5 // 2 - 2,
    "rounding to zero": lambda b, h, q, k: torch.div(q - k, 7, rounding_mode="trunc") == -h,
    "past int32": lambda b, h, q, k: ((q - k) * 100_000) ** 2 < 2**42,
    "hash": lambda b, h, q, k: (q.int() * 1103515245 + k.to(torch.int32) * 12345678 >> 16) & 3 == 0,
    "distance": lambda b, h, q, k: ((q // 8 - k // 8) ** 2 + (q % 8 - k % 8).square()) ** 0.5 <= 2.5,
    "where": lambda b, h, q, k: torch.where(q < 30, k, 5).where(k > 9, q).masked_fill(q == 3, 0) > 20,
    "clamp": lambda b, h, q, k: (q.clamp(5, 60) - torch.clip(k, max=LIMIT)).clamp_min(2).clamp_max(9) == 4 + h,
    "min": lambda b, h, q, k: torch.min(q, k) * 2 > q.max(k),
    "numpy": lambda b, h, q, k: (q - k < np.int64(9)) & (k > np.float64(2.5)),
    "like": lambda b, h, q, k: torch.ones_like(q) + torch.zeros_like(k) + torch.full_like(k, 7) < k,
    "made": lambda b, h, q, k: torch.tensor(9, device=q.device, dtype=q.dtype) + q.new_full((), 3) < k,
    "torch's helpers": or_masks(and_masks(causal, lambda b, h, q, k: q - k < 9), lambda b, h, q, k: k == h),
    "everything": noop_mask,
    "in place": in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_means_what_it_does_in_flex_attention(name):
    expected = pairs_of(FUNCTIONS[name], *SHAPE)
    assert expected.any() and (name == "everything" or not expected.all())
    assert torch.equal(shown_by(Mask.from_function(FUNCTIONS[name], *SHAPE)), expected)


PATTERNS = {
    "prefix_lm": (200,),
    "documents": (100,),
    "sink_window": (4, 130),
    "shared_prompt": (100, 3, 60),
    "images": (150, 70),
    "block_diffusion": (32,),
    "neighbourhood": (32, 3),
    "video_tiles": (32, 2, 4),
    "chosen_blocks": (64, 3),
    "dilated": (3, 300),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_benchmarks_patterns(name):
    fn = getattr(patterns, name)(700, 2, "cpu", *PATTERNS[name])
    assert torch.equal(shown_by(Mask.from_function(fn, None, 2, 700, 700)), patterns.evaluate(fn, 2, 700, "cpu"))


DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32)
BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    *(torch.minimum, torch.maximum, torch.logical_and, torch.logical_or, torch.logical_xor),
]
UNARY = [operator.neg, operator.invert, abs, torch.logical_not, torch.floor, torch.ceil, torch.square]
ON_INTEGERS = (operator.floordiv, operator.mod)


def samples(dtype):
    """No integer is 0 or -1, by which a division may raise or trap."""
    if dtype == torch.float32:
        return torch.tensor([-torch.inf, -2.5, -0.0, 0.0, 1e-40, 1.0, 3.0, 2.0**31, torch.inf, torch.nan])
    if dtype == torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor(
        [x for x in (limits.min, -7, -2, 1, 3, 7, 40, limits.max) if x and x >= limits.min], dtype=dtype
    )


def check_values(operation, x, y):
    """Where torch has a result, it has the same dtype and values. Returns whether there was one."""
    try:
        expected = operation(x[:, None], y).expand(len(x), len(y))
    except (RuntimeError, TypeError):
        return False

    def fn(b, h, q, k):
        result = operation(x[q], y[k])
        assert result.dtype == expected.dtype
        return (result == expected[q, k]) | ((result != result) & expected.isnan()[q, k])

    assert Mask.from_function(fn, None, None, len(x), len(y)).density() == 1, (x.dtype, y.dtype)
    return True


@pytest.mark.parametrize("operation", BINARY, ids=lambda operation: operation.__name__)
def test_two_operands_of_any_dtypes(operation):
    dtypes = DTYPES[:-1] if operation in ON_INTEGERS else DTYPES
    checked = sum(check_values(operation, samples(a), samples(b)) for a, b in itertools.product(dtypes, repeat=2))
    assert checked >= 30
    for dtype, number in itertools.product(dtypes, (True, 3, -3) if operation in ON_INTEGERS else (True, 3, -3, 2.5)):
        check_values(lambda x, _, number=number: operation(x, number), samples(dtype), samples(dtype))
        check_values(lambda _, y, number=number: operation(number, y), samples(dtype), samples(dtype))


def test_one_operand_of_any_dtype():
    for operation in UNARY:
        assert sum(check_values(lambda x, _, f=operation: f(x), samples(a), samples(a)) for a in DTYPES) >= 6
    for a, b in itertools.product(DTYPES, repeat=2):
        values = torch.tensor([0.0, 0.9, 2.5, 100.0]) if a == torch.float32 else samples(a)
        assert check_values(lambda x, _, b=b: x.to(b), values, values)


def test_every_name_is_one_of_torchs():
    names = {name for name in operations.OPERATIONS if not name.startswith("_")}
    known = {*dir(torch), *dir(torch.Tensor), *(name.strip("_") for name in dir(torch.Tensor))}
    assert names <= known | {"log_sigmoid", *dir(torch.nn.functional)}


DECLINED = [
    ("exp", lambda b, h, q, k: q.exp() > k),
    ("sum", lambda b, h, q, k: IDS[b].sum() > k),
    ("__bool__.*torch.where", lambda b, h, q, k: q > 3 and k > 3),
    ("__bool__", lambda b, h, q, k: max(q, k) > 3),
    ("__index__", lambda b, h, q, k: k > [1, 2, 3][h]),
    ("item", lambda b, h, q, k: q.item() > k),
    ("data", lambda b, h, q, k: q.data > k),
    ("slices", lambda b, h, q, k: IDS[0, :q] > k),
    ("slices", lambda b, h, q, k: IDS[:, q] > k),
    (r"gt on a tensor of shape \(2, 130\) with 1 of its axes", lambda b, h, q, k: IDS[b] > k),
    (r"lt on a tensor of shape \(2, 130\) with 0", lambda b, h, q, k: k < IDS),
    ("torch.float64", lambda b, h, q, k: TABLE.double()[b, h, q, k] > 0.5),
    ("torch.bfloat16", lambda b, h, q, k: q.to(torch.bfloat16) > k),
    (r"remainder on \(torch.float32, int\)", lambda b, h, q, k: q / 2 % 3 > 1),
    ("add on .*alpha", lambda b, h, q, k: torch.add(q, k, alpha=2) > 9),
    (r"max on \(torch.int64, int\)", lambda b, h, q, k: torch.max(q, 0) > k),
    ("pow", lambda b, h, q, k: 2**h > k),
    ("index by torch.bool", lambda b, h, q, k: IDS[0, q > k] > 1),
    ("did not compute", lambda b, h, q, k: torch.tensor(3).add_(q) > k),
    ("zero_ to change a tensor that it has indexed", lambda b, h, q, k: (ids := IDS + 1)[b, q] > ids.zero_()[b, k]),
    ("5 axes", lambda b, h, q, k: TABLE[None][0, b, h, q, k] > 0.5),
    ("more than 256", lambda b, h, q, k: sum(q * i for i in range(100)) > k),
    ("more than 16 tensors", lambda b, h, q, k: sum((IDS + i)[b, q] for i in range(17)) > k),
]


@pytest.mark.parametrize(("words", "fn"), DECLINED, ids=[words for words, _ in DECLINED])
def test_what_cannot_be_traced_is_named(words, fn):
    with pytest.raises(NotImplementedError, match=f"a mask function cannot .*{words}"):
        Mask.from_function(fn, *SHAPE)


@pytest.mark.parametrize(
    ("error", "words", "fn"),
    [
        (ValueError, "returns torch.int64", lambda b, h, q, k: q - k),
        (ValueError, "returns .*NoneType", lambda b, h, q, k: None),
        (ValueError, "size 2, by each of the 3 heads", lambda b, h, q, k: IDS[h, k] > 0),
        (ValueError, "size 2, by 2", lambda b, h, q, k: IDS[2, k] > 0),
        (ValueError, "divides an integer by 0", lambda b, h, q, k: q % 0 == k),
        (ValueError, "is 1099511627776; it must fit", lambda b, h, q, k: q.int() < 2**40),
        (IndexError, "too many indices", lambda b, h, q, k: IDS[b, q, k] > 0),
    ],
)
def test_a_mistake_in_the_function(error, words, fn):
    with pytest.raises(error, match=words):
        Mask.from_function(fn, *SHAPE)
