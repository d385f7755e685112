"""The operators' schemas, which follow from the table of arguments.

An operator takes the arguments of release 0.1.0 first, in the table's order, and then each later one with a default.
So an exported program keeps its meaning. The rest of the package uses the table's order alone.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from regard._arguments import ARRAY_KINDS, Argument

_TYPES = dict.fromkeys(ARRAY_KINDS, "Tensor") | {
    "flag": "bool",
    "integer": "SymInt",
    "integers": "SymInt[]",
    "real": "float",
    "choice": "str",
    "name": "str",
    "dtype": "ScalarType",
}


class Schema:
    def __init__(self, arguments: Sequence[Argument], results: int) -> None:
        self.order = tuple(sorted(range(len(arguments)), key=lambda index: arguments[index].added))
        self.in_table_order = itemgetter(*map(self.order.index, range(len(arguments))))
        self.defaults = tuple(arguments[index].default for index in self.order)

        aliases = iter("abcdefgh")
        declarations = []
        for argument in (arguments[index] for index in self.order):
            alias = f"({next(aliases)}!)" if argument.kind == "written" else ""
            optional = "?" if argument.initial == "None" else ""
            default = f"={argument.initial}" if argument.added else ""
            declarations.append(f"{_TYPES[argument.kind]}{alias}{optional} {argument.name}{default}")
        self.arguments = ", ".join(declarations)
        self.text = f"({self.arguments}) -> ({', '.join(['Tensor'] * results)})"

    def pack(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """From the table's order to the operator's."""
        return tuple([values[index] for index in self.order])

    def unpack(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """And back. torch leaves out the last arguments where they have their defaults."""
        return self.in_table_order(args + self.defaults[len(args) :])
