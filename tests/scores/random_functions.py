"""Seeded score functions that draw on every operation.

A term is a function of an environment, which has the five arguments and `load`. Steps, such as comparisons and floors,
are taken only of values that every precision agrees on.
"""

import random
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.nn.functional as F

SMOOTH = (
    torch.neg, torch.abs, torch.tanh, torch.erf, torch.sin, torch.cos, torch.sigmoid, F.gelu, F.silu, F.softplus,
    F.logsigmoid, F.elu, F.leaky_relu, torch.Tensor.detach,
    lambda x: x.clamp(-2, 1.5).exp(), lambda x: x.tanh().expm1(), lambda x: x.clamp(max=2).exp2(),
    lambda x: (x.abs() + 0.5).log(), lambda x: x.square().log1p(), lambda x: (x * x + 1).sqrt(),
    lambda x: (x.abs() + 1).rsqrt(), lambda x: (x.abs() + 0.25).log2(), lambda x: (x.abs() + 1) ** -1.5,
    lambda x: F.gelu(x, approximate="tanh"), torch.relu,
)  # fmt: skip
ON_REALS = (
    torch.add, torch.sub, torch.minimum, torch.maximum,
    lambda x, y: x * y.tanh(), lambda x, y: x / (y.abs() + 1), lambda x, y: (x.abs() + 0.5) ** y.tanh(),
)  # fmt: skip
ON_INTEGERS = (
    torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum, torch.bitwise_and, torch.bitwise_or,
    torch.bitwise_xor, lambda x, y: x // (y % 5 + 1), lambda x, y: x % (-1 - y % 9), lambda x, y: x << (y & 3),
    lambda x, y: x >> (y & 3), lambda x, y: (x - y).abs(), lambda x, y: (x * 2**31 + y) // 2**30,
    lambda x, y: x.int() * 2**27 + y.int(), lambda x, y: (x.long() << 33).clamp(-(2**40), 2**34) + y,
)  # fmt: skip
COMPARISONS = (torch.lt, torch.le, torch.eq, torch.ne, torch.gt)
ON_BOOLS = (torch.logical_and, torch.logical_or, torch.logical_xor)


def applied(operation, *terms):
    return lambda env: operation(*[term(env) for term in terms])


class Drawer:
    def __init__(self, seed, sizes):
        self.rng, self.sizes, self.arrays = random.Random(f"score {seed}"), sizes, []
        self.generator = torch.Generator().manual_seed(seed)

    def index(self, depth):
        """A term, and the size of the axis that it fits."""
        if depth <= 0 or self.rng.random() < 0.5:
            axis = self.rng.randrange(4)
            return (lambda env: env.indices[axis]), self.sizes[axis]
        size = self.rng.choice((1, 3, 17))
        return applied(lambda x: x % (2 * size) - size, self.integer(depth - 1)), size

    def load(self, dtype, depth):
        indices = [self.index(depth) for _ in range(self.rng.choice((0, 1, 1, 2, 2, 3)))]
        if len(self.arrays) == 15:
            return lambda env: env.indices[3].to(dtype)
        values = torch.randint(-8, 9, [size for _, size in indices][::-1], generator=self.generator)
        values = values.permute(*reversed(range(values.ndim))) if values.ndim else values
        array = values > 0 if dtype == torch.bool else values / 8 if dtype == torch.float32 else values.to(dtype)
        self.arrays.append(array.requires_grad_(array.is_floating_point() and self.rng.random() < 0.8))
        return lambda env: env.load(array, tuple(term(env) for term, _ in indices))

    def integer(self, depth):
        choice = self.rng.random()
        if depth <= 0 or choice < 0.2:
            axis = self.rng.choice((0, 1, 2, 2, 3, 3))
            return lambda env: env.indices[axis]
        if choice < 0.35:
            return applied(torch.Tensor.long, self.load(self.rng.choice((torch.int32, torch.int64)), depth - 1))
        if choice < 0.45:
            return applied(torch.where, self.condition(depth - 1), self.integer(depth - 1), self.integer(depth - 1))
        if choice < 0.5:
            return applied(lambda x: (x * 3).long(), self.load(torch.float32, depth - 1))
        operation = self.rng.choice(ON_INTEGERS)
        return applied(lambda x, y: operation(x, y).long(), self.integer(depth - 1), self.integer(depth - 1))

    def condition(self, depth):
        choice = self.rng.random()
        if choice < 0.15:
            return self.load(torch.bool, depth)
        if depth > 0 and choice < 0.35:
            return applied(self.rng.choice(ON_BOOLS), self.condition(depth - 1), self.condition(depth - 1))
        side = self.integer if choice < 0.7 else self.exact_real
        return applied(self.rng.choice(COMPARISONS), side(depth), side(depth))

    def exact_real(self, depth):
        choice = self.rng.random()
        if choice < 0.35:
            return lambda env: env.score
        if choice < 0.7:
            return self.load(torch.float32, depth)
        if choice < 0.8:
            return applied(self.rng.choice((torch.floor, torch.ceil, torch.trunc, torch.sign)), self.exact_real(0))
        return applied(lambda x: (x % 16 - 8) / 4, self.integer(depth))

    def real(self, depth):
        choice = self.rng.random()
        if depth <= 0:
            term = self.exact_real(2)
            return lambda env: term(env).to(env.score.dtype)
        if choice < 0.4:
            return applied(self.rng.choice(SMOOTH), self.real(depth - 1))
        if choice < 0.55:
            return applied(torch.where, self.condition(1), self.real(depth - 1), self.real(depth - 1))
        return applied(self.rng.choice(ON_REALS), self.real(depth - 1), self.real(depth - 1))


class RandomFunction:
    """It is NaN or infinite right of the causal diagonal, if it is given that diagonal's offset."""

    def __init__(self, seed, sizes, diagonal=None):
        drawer = Drawer(seed, sizes)
        self.term, self.diagonal = drawer.real(drawer.rng.randint(1, 4)), diagonal
        self.slope = drawer.rng.choice((-1.0, -0.5, 0.0, 1.0))
        self.learned = [array for array in drawer.arrays if array.requires_grad]
        self.sizes = defaultdict(float)

    def evaluate(self, load, score, b, h, q, k):
        result = self.term(SimpleNamespace(score=score, indices=(b, h, q, k), load=load)) + self.slope * score
        if self.diagonal is None:
            return result
        room = (q + self.diagonal - k + 1).clamp(max=1).to(score.dtype)
        return result * room.sqrt() / room

    def __call__(self, score, b, h, q, k):
        return self.evaluate(lambda array, at: array[at] if at else array, score, b, h, q, k)

    def on_pairs(self, score, b, h, q, k):
        """For the oracle. Its backward adds up the sizes of the terms of each array's gradient."""

        def load(array, at):
            at = tuple(index.expand(score.shape) for index in at)
            if not array.requires_grad:
                return array[at].expand(score.shape)

            def note(terms):
                sums = torch.zeros(array.shape, dtype=terms.dtype)
                self.sizes[array] += sums.index_put(at, terms.abs(), accumulate=True) if at else terms.abs().sum()

            values = array.to(score.dtype)[at].expand(score.shape)
            values.register_hook(lambda terms: None if terms is None else note(terms))
            return values

        return self.evaluate(load, score, b, h, q, k)

    def term_sizes(self):
        return {f"d{i}": float(self.sizes[x].max()) for i, x in enumerate(self.learned) if x in self.sizes}
