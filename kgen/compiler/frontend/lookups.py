"""Reads and writes tuples and lists at an index that is known only at run time, by comparing it with every position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.values import Value
from kgen.ir.nodes import Node
from kgen.ir.types import boolean, i32

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator


class Lookups:
    """Reads and assigns items by choosing among them, as the arms of an `if` would."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._builder, self._graph = evaluator, evaluator.builder, evaluator.graph

    def is_needed(self, sequence: Sequence[Any], key: object) -> bool:
        """Whether an index is known only at run time. If only a loop makes it so, that loop is unrolled instead."""
        if not isinstance(key, Value) or self._builder.statics.is_static(key) or not sequence:
            return False
        self._builder.statics.unroll_sources(key)
        return True

    def read(self, sequence: Sequence[Any], key: Value) -> Any:
        """Builds `sequence[key]`, as a binary tree of choices."""
        position, items = self._position(sequence, key), list(map(self._evaluator.names.available, sequence))

        def among(start: int, stop: int) -> Any:
            middle = (start + stop) // 2
            if middle == start:
                return items[start]
            return self._choose("lt", position, middle, among(start, middle), among(middle, stop))

        return structs.read_only(among(0, len(items)))

    def write(self, items: list[Any], key: Value, value: Any) -> None:
        """Builds `items[key] = value`, as a choice for every item between its old value and the new one."""
        position = self._position(items, key)
        for number, old in enumerate(items):
            self._evaluator.journal.write(items, number, self._choose("eq", position, number, value, old))

    def _position(self, sequence: Sequence[Any], key: Value) -> Node:
        """The index as i32, checked on the device. A bool counts as 0 or 1."""
        arithmetic, kind = self._builder.arithmetic, type(sequence).__name__
        index = arithmetic.cast(key, i32) if key.dtype == boolean else key
        position = arithmetic.position(index, f"the index of a {kind}")
        self._builder.vectors.check_range(position, f"a {kind}", self._graph.constant(len(sequence), i32))
        return position

    def _choose(self, comparison: str, position: Node, number: int, yes: Any, no: Any) -> Any:
        holds = self._graph.emit(comparison, boolean, position, self._graph.constant(number, i32))
        return self._evaluator.flow.choose(self._builder.operands.value(holds), yes, no, "this item")
