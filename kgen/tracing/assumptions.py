"""Follows the named extents and the scalars of a signature through an exported function.

A comparison that cannot be proved is answered from typical values, and that answer becomes a check in the manifest.
So a bundle may refuse a call, but never takes the wrong branch for it. Whatever needs an exact value is refused.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from kgen.errors import CompileError
from kgen.ir.index import Expr
from kgen.tracing.scalars import NumberScope, Relation, SymbolicInteger, SymbolicNumber

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
Condition = tuple[Relation, Expr, Expr]


class Assumptions(NumberScope):
    """The conditions that one exported recording has taken for granted.

    The symbol of each extent or scalar is its name in the signature, after an `@`.
    """

    def __init__(self, typical: dict[str, Any], guessed: Collection[str]) -> None:
        """`guessed` names the symbols whose typical values the user did not give, and which may be lowered."""
        super().__init__()
        self.values, self._guessed = typical, guessed
        self.conditions: dict[Condition, None] = {}

    def describe(self, condition: Condition) -> str:
        """Gives a condition as text, such as "T <= 1024"."""
        relation, a, b = condition
        return f"{_show(a)} {_SIGNS[relation]} {_show(b)}"

    def assume(self, relation: Relation, a: Expr, b: Expr) -> None:
        self.conditions[relation, a, b] = None

    def prefer(self, a: Expr, b: Expr) -> None:
        """Lowers guessed extents, so that `places[:length]` is taken to lie inside `places`."""
        values = dict(self.values)
        lowered = [atom.text for atom in a.variables() if atom.text in self._guessed]
        while a.evaluate(values) > b.evaluate(values):
            largest = max(lowered, key=values.__getitem__, default=None)
            if largest is None or values[largest] <= 2:
                return
            values[largest] = max(values[largest] // 2, 2)
        if all(getattr(operator, how)(x.evaluate(values), y.evaluate(values)) for how, x, y in self.conditions):
            self.values.update(values)

    def is_unit(self, extent: SymbolicInteger) -> bool:
        return False

    def public_type(self, value: Any) -> type:
        """A bundle is called with Python's numbers. Only kgen needs the NumPy type, for the signature's precision."""
        return type(value.item() if isinstance(value, np.generic) else value)

    def text(self, number: SymbolicNumber, convert: Callable[[Any], str]) -> str:
        return _name_of(number)

    def fix(self, number: SymbolicNumber) -> NoReturn:
        remedy = "Pass it straight to a kernel or a pointwise op, or set it as a constant."
        if isinstance(number, SymbolicInteger):
            remedy = "Write a number for it in the signature, or set it as a constant."
        message = f"{_name_of(number)} is known only at run time, but is needed at compile time"
        self.refuse(CompileError(message, remedy=remedy))

    def apply(self, function: Callable[..., Any], *operands: Any) -> NoReturn:
        self.fix(next(operand for operand in operands if isinstance(operand, SymbolicNumber)))

    guard = apply


def _show(value: Expr) -> str:
    return repr(value).replace("@", "")


def _name_of(number: SymbolicNumber) -> str:
    return _show(number.source) if isinstance(number.source, Expr) else number.source.name.removeprefix("@")
