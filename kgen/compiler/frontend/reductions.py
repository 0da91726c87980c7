"""The builder's reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kgen.compiler.frontend.graph import Frame
from kgen.compiler.frontend.memory import Memory
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.values import Operand, Strength, Value, axes_in, counted, describe
from kgen.ir import index
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DType, boolean, carrier, f32, i32, integer_range

_SCAN_OPS = {"sum": "add", "prod": "mul", "max": "maximum"}


class Reductions(Memory):
    def reduce(self, kind: str, thing: object, over: object) -> Value:
        """`kind` is one of the IR's reductions, or mean."""
        operand, axes = self.operand(thing), self._along(over, f"kg.{kind}")
        dtype, _ = typing_of(operand)
        if kind == "mean":
            return self._mean(operand, axes)
        if kind in ("any", "all") or (dtype == boolean and kind in ("max", "min")):
            return self.value(self._reduce({"max": "any", "min": "all"}.get(kind, kind), self.as_bool(operand), axes))
        wide = i32 if dtype == boolean else carrier(dtype)
        if kind in ("argmax", "argmin"):
            if len(axes) > 1 and self.chunks_along(axes):
                self.fail(f"kg.{kind} takes an axis of kg.tiles only on its own", "Reduce one axis at a time.")
            return self.value(self._reduce(kind, self.convert(operand, wide), axes))
        node = self._reduce(kind, self.convert(operand, wide), axes)
        if kind in ("max", "min") and dtype.kind != "f" and dtype != wide:
            # Over nothing, the answer is the identity of the narrow type, and not that of its carrier.
            nothing = self.emit("eq", boolean, node, self._identity(kind, wide))
            node = self.emit("where", wide, nothing, self._identity(kind, dtype), node)
        return self.value(node, dtype if dtype.kind == "f" or kind in ("max", "min") else wide)

    def _mean(self, operand: Operand, axes: Sequence[Axis]) -> Value:
        dtype, _ = typing_of(operand)
        node = self.convert(operand, f32)
        present = self._presence(node, axes)
        if present or self.chunks_along(axes):
            count = self._reduce("sum", self.emit("cast", f32, present) if present else self.constant(1, f32), axes)
            is_empty = self.emit("eq", boolean, count, self.constant(0, f32))
        else:
            count = self.convert(self.size(index.product(map(self.extent_of, axes))), f32)
            shortest = functools.reduce(index.minimum, map(self.extent_of, axes), index.Expr(1))
            is_empty = self.emit("lt", boolean, self.convert(self.size(shortest), i32), self.constant(1, i32))
        mean = self.emit("div", f32, self._reduce("sum", node, axes), count)
        # A driver that sees a sum of nothing may fold 0 / 0 to 0.
        mean = self.emit("where", f32, is_empty, self.constant(math.nan, f32), mean)
        return self.value(mean, dtype if dtype.kind == "f" else f32)

    def _along(self, over: object, what: str) -> list[Axis]:
        self.forbid_in_elementwise_blocks(what)
        axes = self.axis_list(over, "over")
        for frame in self.frames:
            if frame.op == "range" and (shared := frame.axes.intersection(axes)):
                name = in_order(shared)[0].name
                self.fail(
                    f"{what} cannot run along {name} in a loop whose bounds vary along {name}",
                    "Carry a value through the loop, and reduce it afterwards.",
                )
        return axes

    def _reduce(self, kind: str, node: Node, axes: Sequence[Axis]) -> Node:
        counts = kind in ("argmax", "argmin")
        if not axes:
            return self.constant(0, i32) if counts else node
        args = self._masked(kind, node, axes), *self.chunks_along(axes)
        left = args[0].axes.union(*(chunk.axes for chunk in args[1:])).difference(axes)
        return self.emit("reduce", i32 if counts else node.dtype, *args, axes=left, kind=kind, over=tuple(axes))

    def _presence(self, node: Node, axes: Sequence[Axis]) -> Node | None:
        """Where `node` is within the bounds of `tiles` loops that vary along `axes`, but whose own axes stay."""
        tests = []
        for axis in in_order(node.axes.difference(axes)):
            if axis in self.chunks and not (span := self.chunks[axis][0]).axes.isdisjoint(axes):
                position = self._index(axis)
                tests += [
                    self.emit("le", boolean, span.args[0], position),
                    self.emit("lt", boolean, position, span.args[1]),
                ]
        return self._chain("and", tests) if tests else None

    def _masked(self, kind: str, node: Node, axes: Sequence[Axis]) -> Node:
        present = self._presence(node, axes)
        return self.emit("where", node.dtype, present, node, self._identity(kind, node.dtype)) if present else node

    def _identity(self, kind: str, dtype: DType) -> Node:
        low, high = (-math.inf, math.inf) if dtype.kind == "f" else integer_range(dtype)
        number = {"sum": 0, "prod": 1, "any": 0, "all": 1, "max": low, "min": high}[kind.removeprefix("arg")]
        return self.constant(number, carrier(dtype))

    def cumulate(self, kind: str, thing: object, over: object) -> Value:
        """A running sum, prod or max."""
        operand = self.operand(thing)
        dtype, _ = typing_of(operand)
        wide = i32 if dtype == boolean else carrier(dtype)
        node = self._masked(kind, self.convert(operand, wide), self._along(over, f"kg.cum{kind}"))
        value = self.value(node, dtype if dtype.kind == "f" else wide)
        result: Value = self.scan(lambda a, b: self.apply(_SCAN_OPS[kind], a, b), value, over, masked=True)
        return result

    def scan(self, combine: Callable[[Any, Any], object], things: object, over: object, masked: bool = False) -> Any:
        """`things` is a tuple, or one value; `combine` and the result follow it."""
        axes = self._along(over, "kg.scan")
        if len(axes) != 1:
            self.fail(f"a scan runs along one axis, not {len(axes)}", "Scan one axis at a time.")
        single = not isinstance(things, tuple | list)
        operands = [self.operand(x) for x in (things if isinstance(things, tuple | list) else [things])]
        if not operands:
            self.fail("kg.scan is given no values", "Give a tuple of at least one.")
        types = [t if t.kind == "f" else carrier(t) for t, _ in map(typing_of, operands)]
        at = self.at
        while True:
            block, wanted = self._combiner(combine, types, single)
            self.at = at
            if wanted == types:
                break
            types = wanted
        nodes = [self.convert(x, carrier(t)) for x, t in zip(operands, types, strict=True)]
        if not masked and any(self._presence(node, axes) for node in nodes):
            self.fail("kg.scan cannot run along an axis on which the bounds of kg.tiles depend", "Scan after the loop.")
        chunks = self.chunks_along(axes)
        every = axes_in(*operands).union(axes, *(chunk.axes for chunk in chunks))
        scan = self.emit("scan", None, *nodes, *chunks, axes=every, over=tuple(axes), kind=_kind_of(block))
        scan.block = block
        results = tuple(self.value(self.emit("result", carrier(t), scan, position=n), t) for n, t in enumerate(types))
        return results[0] if single else results

    def _combiner(
        self, combine: Callable[[Any, Any], object], types: list[DType], single: bool
    ) -> tuple[Block, list[DType]]:
        """The block of a scan, and the types that its results call for."""
        at, frame = self.at, Frame("scan")
        params = [Node("param", carrier(t), at=at) for t in types * 2]
        values = tuple(self.value(node, t) for node, t in zip(params, types * 2, strict=True))
        self.frames.append(frame)
        given = combine(*values) if single else combine(values[: len(types)], values[len(types) :])
        self.at = at
        things = list(given) if isinstance(given, tuple | list) else [given]
        if len(things) != len(types):
            self.fail(
                f"the function of this scan must give {counted(len(types), 'value')}, not "
                f"{len(things) if isinstance(given, tuple | list) else describe(given)}",
                "Return a tuple like each of its two arguments.",
            )
        operands = [self.operand(x) for x in things]
        wanted = [self.promote((t, Strength.STRONG), typing_of(x))[0] for t, x in zip(types, operands, strict=True)]
        results = tuple(self.convert(x, carrier(t)) for x, t in zip(operands, wanted, strict=True))
        self.frames.pop()
        inside = dict.fromkeys(params)
        for node in frame.nodes:
            if not any(arg in inside for arg in node.args):
                self.frames[-1].nodes.append(node)
            elif node.op in POINTWISE:
                inside[node] = None
            else:
                self.at = node.at
                self.fail("the function of a scan cannot load at what it is given", "Keep it to pointwise arithmetic.")
        if any(node.axes for node in results):
            self.fail("the function of a scan reads a value that has axes", "Pass that value as one more of the tuple.")
        return Block(list(inside)[len(params) :], tuple(params), results), wanted


def _kind_of(block: Block) -> str | None:
    result = block.results[0]
    if len(block.results) == 1 and set(result.args) == set(block.params):
        return next((kind for kind, op in _SCAN_OPS.items() if op == result.op), None)
    return None
