"""Builds the built-in reductions, such as `kg.sum`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.values import Operand, Value
from kgen.ir import index
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.types import DType, boolean, carrier, f32, i32, integer_range

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder


class Reductions:
    """Checks and builds `reduce` nodes. A reduction covers all of its axes, whichever elements are running."""

    def __init__(self, builder: Builder) -> None:
        self._graph, self._operands, self._axes = builder.graph, builder.operands, builder.axes
        self._masks = builder.masks

    def reduce(self, kind: str, thing: object, over: object) -> Value:
        """Builds `kg.sum(thing, over)` or another reduction. `kind` is one of the IR's reductions, or "mean"."""
        graph, operands = self._graph, self._operands
        operand = operands.check(thing)
        axes = self.check_axes(over, [operand], f"kg.{kind}")
        dtype, _ = typing_of(operand)
        if kind == "mean":
            return self._mean(operand, axes)
        if kind in ("any", "all") or (dtype == boolean and kind in ("max", "min")):
            kind = {"max": "any", "min": "all"}.get(kind, kind)
            return operands.value(self.emit(kind, operands.as_bool(operand), axes))
        wide = i32 if dtype == boolean else carrier(dtype)
        if kind in ("argmax", "argmin"):
            if len(axes) > 1 and self._axes.chunks_along(axes):
                graph.fail(f"kg.{kind} takes an axis of kg.tiles only on its own", "Reduce one axis at a time.")
            return operands.value(self.emit(kind, operands.convert(operand, wide), axes))
        node = self.emit(kind, operands.convert(operand, wide), axes)
        if kind in ("max", "min") and dtype.kind != "f" and dtype != wide:
            # Over nothing, the answer is the identity of the narrow type, and not that of its carrier.
            nothing = graph.emit("eq", boolean, node, self._identity(kind, wide))
            node = graph.emit("where", wide, nothing, self._identity(kind, dtype), node)
        return operands.value(node, dtype if dtype.kind == "f" or kind in ("max", "min") else wide)

    def _mean(self, operand: Operand, axes: Sequence[Axis]) -> Value:
        """Builds a mean, as a sum divided by the number of positions that are present."""
        graph, operands = self._graph, self._operands
        dtype, _ = typing_of(operand)
        node = operands.convert(operand, f32)
        present = self.presence(node, axes)
        if present or self._axes.chunks_along(axes):
            count = self.emit("sum", graph.emit("cast", f32, present) if present else graph.constant(1, f32), axes)
            is_empty = graph.emit("eq", boolean, count, graph.constant(0, f32))
        else:
            extents = list(map(self._axes.extent_of, axes))
            count = operands.convert(operands.size(index.product(extents)), f32)
            shortest = operands.size(functools.reduce(index.minimum, extents, index.Expr(1)))
            is_empty = graph.emit("lt", boolean, operands.convert(shortest, i32), graph.constant(1, i32))
        mean = graph.emit("div", f32, self.emit("sum", node, axes), count)
        # A driver that sees a sum of nothing may fold 0 / 0 to 0.
        mean = graph.emit("where", f32, is_empty, graph.constant(math.nan, f32), mean)
        return operands.value(mean, dtype if dtype.kind == "f" else f32)

    def check_axes(self, over: object, operands: Sequence[Operand], what: str) -> list[Axis]:
        """The axes that `over` names, if a reduction or scan of these operands may run along them here."""
        self._graph.forbid_in_scan(what)
        axes = self._axes.check(over, "over")
        for frame in self._graph.frames:
            if frame.op in ("range", "while") and (shared := frame.axes.intersection(axes)):
                name = in_order(shared)[0].name
                varies = "bounds vary" if frame.op == "range" else "condition varies"
                self._graph.fail(
                    f"{what} cannot run along {name} in a loop whose {varies} along {name}",
                    "Carry a value through the loop, and reduce it afterwards.",
                )
        for operand in operands:
            if isinstance(operand, Value) and operand.node:
                self._masks.require_whole(operand.node, axes, what)
        return axes

    def emit(self, kind: str, node: Node, axes: Sequence[Axis]) -> Node:
        """Adds a reduction of a node, with no checks."""
        gives_position = kind in ("argmax", "argmin")
        if not axes:
            return self._graph.constant(0, i32) if gives_position else node
        args = self.without_absent(kind, node, axes), *self._axes.chunks_along(axes)
        left = args[0].axes.union(*(chunk.axes for chunk in args[1:])).difference(axes)
        dtype = i32 if gives_position else node.dtype
        return self._graph.emit("reduce", dtype, *args, axes=left, kind=kind, over=tuple(axes))

    def presence(self, node: Node, axes: Sequence[Axis]) -> Node | None:
        """The condition on which `node` exists at a position, or None if it always does.

        In `for j in kg.tiles(n[i])`, a value along `i` and `j` exists only where `j < n[i]`. A reduction over `j` sees
        to that by itself. One over `i`, which leaves `j`, needs this condition.
        """
        graph, chunks, tests = self._graph, self._axes.chunks, []
        for axis in in_order(node.axes.difference(axes)):
            if axis in chunks and not (span := chunks[axis][0]).axes.isdisjoint(axes):
                position, (start, stop) = graph.index(axis), span.args
                tests += [graph.emit("le", boolean, start, position), graph.emit("lt", boolean, position, stop)]
        return graph.chain("and", tests) if tests else None

    def without_absent(self, kind: str, node: Node, axes: Sequence[Axis]) -> Node:
        """`node`, with the identity of a reduction at each position where it is not present."""
        present = self.presence(node, axes)
        if present is None:
            return node
        return self._graph.emit("where", node.dtype, present, node, self._identity(kind, node.dtype))

    def _identity(self, kind: str, dtype: DType) -> Node:
        low, high = (-math.inf, math.inf) if dtype.kind == "f" else integer_range(dtype)
        number = {"sum": 0, "prod": 1, "any": 0, "all": 1, "max": low, "min": high}[kind.removeprefix("arg")]
        return self._graph.constant(number, carrier(dtype))
