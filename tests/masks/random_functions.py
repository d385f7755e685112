"""Seeded functions of every operation and dtype, with values that wrap, and reals that are not finite."""

import random

import torch

from tests.harness import functions
from tests.harness.functions import TYPES, Term, load

NUMBER_OPS = ("add", "subtract", "multiply", "minimum", "maximum")
INTEGER_OPS = (*NUMBER_OPS, "floor_divide", "remainder", "shift_left", "shift_right", "and", "or", "xor")
REAL_OPS = (*NUMBER_OPS, "divide")
UNARY_OPS = {"i32": ["abs"], "i64": ["abs"], "f32": ["abs", "floor", "sqrt"]}
ODD_NUMBERS = {
    "i32": (0, -1, 31, 32, 2**31 - 1, -(2**31), 2**24 + 1),
    "i64": (0, -1, 63, 64, 2**31, 2**63 - 1, -(2**63), 2**56 + 1),
    "f32": (0.0, -0.0, 1e38, -1e38, 1e-42, float("inf"), float("-inf"), float("nan")),
}


class Drawer:
    def __init__(self, seed, shape):
        self.rng, self.shape = random.Random(f"function {seed}"), shape
        self.generator = torch.Generator().manual_seed(seed)
        self.arrays = []

    def number(self, dtype):
        if dtype == "bool":
            return self.rng.randint(0, 1)
        if self.rng.random() < 0.1:
            return self.rng.choice(ODD_NUMBERS[dtype])
        number = self.rng.choice((1, 2, 3, 5, 64, 100, 128, 300)) * self.rng.choice((1, 1, 1, -1))
        return number * self.rng.choice((1, 0.37)) if dtype == "f32" else number

    def array(self, dtype):
        """Mostly in runs, since bounds decide nothing about noise."""
        if len(self.arrays) >= 8 and (known := [x for x in self.arrays if x.dtype == TYPES[dtype]]):
            return self.rng.choice(known)
        sizes = [max(self.shape) + self.rng.choice((0, 1, 60)) for _ in range(self.rng.choice((0, 1, 1, 1, 2)))]
        steps = (torch.rand(sizes, generator=self.generator) < self.rng.choice((0.003, 0.02, 0.5))).flatten()
        values = [self.number(dtype) for _ in range(20)]
        values = torch.tensor(sorted(values) if self.rng.random() < 0.5 else values, dtype=TYPES[dtype])
        array = values[steps.cumsum(0) % 20].view(sizes)
        if len(sizes) == 2:
            array = self.rng.choice((array, array.mT, array[:1].expand(sizes), array[:, :1].expand(sizes)))
        self.arrays.append(array)
        return array

    def leaf(self, dtype):
        if dtype == "bool" or self.rng.random() < 0.15:
            return Term("scalar", dtype, constant=self.number(dtype))
        if dtype == "f32":
            return Term("convert", dtype, self.leaf("i32"))
        names = [name for name, size in zip(functions.INDICES, self.shape, strict=True) if size > 1]
        return Term(self.rng.choice(names + names[-2:] * 2), dtype)

    def comparison(self, depth):
        """Often with a value that the term takes, so that the answer varies."""
        dtype = self.rng.choice(("i32", "i64", "f32", "i32", "i64", "f32", "bool"))
        term = self.term(dtype, depth)
        if dtype == "bool" or self.rng.random() < 0.3:
            other = self.term(dtype, depth - 1)
        else:
            taken = functions.evaluate(term, self.shape)[tuple(map(self.rng.randrange, self.shape))]
            other = Term("scalar", dtype, constant=taken.item())
        return Term(self.rng.choice(("less", "less_equal", "equal")), "bool", *self.rng.sample((term, other), 2))

    def binary(self, dtype, depth):
        ops = ("and", "or", "xor") if dtype == "bool" else REAL_OPS if dtype == "f32" else INTEGER_OPS
        op, first = self.rng.choice(ops), self.term(dtype, depth)
        by_number = dtype != "bool" and self.rng.random() < 0.5
        second = Term("scalar", dtype, constant=self.number(dtype)) if by_number else self.term(dtype, depth)
        first, second = (first, second) if self.rng.random() < 0.8 else (second, first)
        if op in ("floor_divide", "remainder") and second.op == "scalar":
            second.constant = second.constant or 7  # which a build would refuse
        return Term(op, dtype, first, second)

    def term(self, dtype, depth):
        if depth <= 0:
            return self.leaf(dtype)
        choice, depth = self.rng.random(), depth - 1
        if choice < 0.15:
            array = self.array(dtype)
            at = [self.term(self.rng.choice(("i32", "i64")), self.rng.randint(0, depth)) for _ in array.shape]
            return load(array, *(Term("convert", x.dtype, x) if x.op == "scalar" else x for x in at))
        if choice < 0.25:
            return Term("convert", dtype, self.term(self.rng.choice(list(TYPES)), depth))
        if choice < 0.32:
            return Term("select", dtype, self.comparison(depth), self.term(dtype, depth), self.term(dtype, depth))
        if dtype == "bool" and choice < 0.8:
            return self.comparison(depth)
        if dtype != "bool" and choice < 0.45:
            return Term(self.rng.choice(UNARY_OPS[dtype]), dtype, self.term(dtype, depth))
        return self.binary(dtype, depth)


def random_function(seed, shape):
    drawer = Drawer(seed, shape)
    return drawer.comparison(drawer.rng.randint(1, 3)) if seed % 2 else drawer.term("bool", drawer.rng.randint(2, 4))
