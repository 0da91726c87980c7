"""The signature of a bundle: its parameters, and what their types let the compiler assume."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from kgen.errors import CompileArgumentError, CompileError
from kgen.ir.index import Expr, variable
from kgen.ir.nodes import Block, Node
from kgen.ir.plan import MAX_ELEMENTS, Fact
from kgen.ir.signature import Parameter
from kgen.ir.tensor import Function, extent_symbol
from kgen.ir.types import boolean, i32, round_up

_TYPICAL_ELEMENTS = 1 << 22
"""Uniform extents are scheduled for tensors of about this size."""
_LARGEST_TYPICAL_ELEMENTS = 4 * _TYPICAL_ELEMENTS
"""A result or a scratch tensor may be this large before the guessed extents are lowered."""


class Signature:
    """The named parameters of a bundle, such as "f32[M, K], f32[K, 64]" for `a` and `b`.

    `typical` gives the extents to be fast at, by their names in the signature. Those that it lacks are guessed.
    """

    def __init__(self, names: Sequence[str], parameters: Sequence[Parameter], typical: Mapping[str, int]) -> None:
        self.parameters = dict(zip(names, parameters, strict=True))
        self.dimensions = {
            extent_symbol(name, d): dim for name, p in self.parameters.items() for d, dim in enumerate(p.dims or ())
        }
        """For each extent symbol, such as "x.shape0", its number or its name in the signature."""
        self.literals = {symbol: dim for symbol, dim in self.dimensions.items() if isinstance(dim, int)}
        self.symbols: dict[str, str] = {}
        """For each named extent, the first symbol that has it."""
        for symbol, dim in self.dimensions.items():
            if isinstance(dim, str):
                self.symbols.setdefault(dim, symbol)
        for dim, extent in typical.items():
            is_scalar = dim in self.parameters and self.parameters[dim].dims is None
            if dim not in self.symbols and not is_scalar:
                known = ", ".join(self.symbols) or "none"
                raise CompileArgumentError(
                    f"the signature has no extent {dim}", remedy=f"Its named extents are: {known}."
                )
            if type(extent) is not int or not (is_scalar or extent > 0) or abs(extent) > MAX_ELEMENTS:
                raise CompileArgumentError(
                    f"the typical {dim} must be an integer from 1 to {MAX_ELEMENTS}, not {extent!r}"
                )
        self._guessed = [dim for dim in self.symbols if dim not in typical]
        self.typical = self._guess_extents(typical) | dict(typical)

    def __str__(self) -> str:
        return ", ".join(map(str, self.parameters.values()))

    def _guess_extents(self, given: Mapping[str, int]) -> dict[str, int]:
        """Gives the other named extents powers of two at which each tensor has a typical size."""
        typical: dict[str, int] = {}
        for name, parameter in self.parameters.items():
            fixed = math.prod(dim for dim in parameter.dims or () if isinstance(dim, int))
            if fixed > MAX_ELEMENTS:
                raise CompileError(f"{name} has {fixed} elements, and kgen indexes at most {MAX_ELEMENTS}")
            named = [dim for dim in parameter.dims or () if isinstance(dim, str)]
            fixed *= math.prod(given.get(dim, 1) for dim in named)
            free = [dim for dim in named if dim not in given]
            for dim in free:
                bits = max((_TYPICAL_ELEMENTS // max(fixed, 1)).bit_length() - 1, 0) // len(free)
                typical[dim] = min(typical.get(dim, _TYPICAL_ELEMENTS), max(1 << bits, 2))
        return typical

    def fit(self, sizes: Iterable[Expr]) -> None:
        """Lowers the guessed extents until tensors of these sizes are not huge, as an outer product would be."""
        for size in sizes:
            dims = {atom.text: self.dimensions.get(atom.text, 1) for atom in size.variables()}
            while free := [dim for dim in self._guessed if dim in dims.values() and self.typical[dim] > 2]:
                values = {symbol: self.typical[d] if isinstance(d, str) else d for symbol, d in dims.items()}
                if size.evaluate(values) <= _LARGEST_TYPICAL_ELEMENTS:
                    break
                self.typical[max(free, key=self.typical.__getitem__)] //= 2

    def typical_symbols(self) -> dict[str, int]:
        """Gives the typical values, by the names that a host knows them by."""
        return {self.symbols.get(name, name): value for name, value in self.typical.items()}

    def multiples(self, multiple: int) -> dict[str, int]:
        """Gives `multiple` to the symbol of each named extent that ends a tensor: vector loads depend on those."""
        last = {p.dims[-1] for p in self.parameters.values() if p.dims}
        return {symbol: multiple for dim, symbol in self.symbols.items() if dim in last and multiple > 1}

    def facts(self, multiple: int) -> dict[str, Fact]:
        """Gives what the compiler may assume of each extent symbol."""
        multiples, facts = self.multiples(multiple), {}
        for symbol, dim in self.dimensions.items():
            if isinstance(dim, int):
                facts[symbol] = Fact(dim, dim, dim)
            else:
                step = multiples.get(self.symbols[dim], 1)
                facts[symbol] = Fact(round_up(max(self.typical[dim], 2), step), 0, MAX_ELEMENTS, step)
        return facts

    def asserted_in(self, function: Function) -> Function:
        """Gives the function with asserts of what the signature says, so the compiler knows it and a host checks it."""
        nodes: list[Node] = []
        for symbol, dim in self.dimensions.items():
            message = f"{symbol} is {{0}}, but the signature has {dim}"
            if isinstance(dim, int):
                wanted = Node("const", i32, attrs={"value": dim})
            elif self.symbols[dim] != symbol:
                wanted = Node("size", i32, attrs={"expr": variable(self.symbols[dim])})
                message += ", which is {1}"
            else:
                continue
            actual = Node("size", i32, attrs={"expr": variable(symbol)})
            equal = Node("eq", boolean, (actual, wanted))
            attrs = {"error": "shape", "message": message, "remedy": None}
            nodes += [wanted, actual, equal, Node("assert", None, (equal, actual, wanted), attrs, at=function.at)]
        return dataclasses.replace(function, body=Block(nodes + function.body.nodes))
