"""The work in a formula, whatever its schedule: the FLOPs as written, and the bytes that must move at least once."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Function, Tensor, bound_axes, spans
from kgen.ir.types import DType

_FREE = frozenset({"cast", "bitcast", "where", "neg", "abs"})
_BOUND_OPS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": lambda a, b: a // b if b else 0,
    "minimum": min,
    "maximum": max,
}


class Costs(NamedTuple):
    flops: int
    bytes: int
    is_exact: bool
    """False if the data decides the length of a loop, which then counts as one round."""


def costs_of(function: Function, values: Mapping[str, Any]) -> Costs:
    """`values` has the extents and the scalars. Each float operation counts as one, `exp` too."""
    counter = _Counter(function, values)
    counter.count(function.body, 1)
    moved = 0.0
    for (tensor, op), points in counter.accesses.items():
        if tensor in function.params or (op == "store" and tensor in function.returns):
            moved += min(points, max(tensor.size.evaluate(values), 0)) * tensor.dtype.itemsize
    return Costs(round(counter.flops), round(moved), counter.is_exact)


class _Counter:
    def __init__(self, function: Function, values: Mapping[str, Any]) -> None:
        self._values, self.flops, self.is_exact = values, 0.0, True
        self.accesses: dict[tuple[Tensor, str], float] = Counter()  # type: ignore[assignment]
        self._starts: dict[Axis, float] = {}
        self._lengths: dict[Axis, float] = {}
        self._ragged: set[Axis] = set()
        """Those whose bounds differ from element to element."""
        for loop in (node for node in walk(function.body) if node.op == "tiles"):
            (axis,), (start, stop) = bound_axes(loop), map(self._mean, loop.args[0].args)
            self._starts[axis], self._lengths[axis] = start or 0, self._rounds(start, stop)
            if loop.args[0].axes or None in (start, stop):
                self._ragged.add(axis)

    def _rounds(self, start: float | None, stop: float | None, step: int = 1) -> float:
        if start is None or stop is None:
            self.is_exact = False
            return 1
        return max((stop - start) / step if abs(step) == 1 else math.ceil((stop - start) / step), 0)

    def _length(self, axis: Axis) -> float:
        return self._lengths.get(axis, 1) if axis.extent is None else max(axis.extent.evaluate(self._values), 0)

    def _points(self, axes: Iterable[Axis]) -> float:
        return math.prod(map(self._length, axes))

    def _mean(self, node: Node) -> float | None:
        """A bound's value at the middle of its axes: so a causal loop counts half."""
        if node.op in ("const", "size", "scalar"):
            attrs = node.attrs
            value = attrs["expr"].evaluate(self._values) if node.op == "size" else attrs.get("value")
            return float(self._values[attrs["name"]] if value is None else value)
        if node.op == "index":
            return self._starts.get(node.attrs["axis"], 0) + (self._length(node.attrs["axis"]) - 1) / 2
        operands = [self._mean(arg) for arg in node.args] if node.op in _BOUND_OPS else [None]
        return None if None in operands else _BOUND_OPS[node.op](*operands)

    def count(self, block: Block, rounds: float) -> None:
        for node in block.nodes:
            if node.op in ("load", "store"):
                points = rounds * self._points(node.axes)
                self.accesses[node.attrs["tensor"], node.op] += (
                    points if self._ragged.isdisjoint(node.axes) else math.inf
                )
                if node.op == "store" and node.attrs["mode"] != "set":
                    self.accesses[node.attrs["tensor"], "load"] += points
                    self.flops += points * (node.attrs["tensor"].dtype.kind == "f")
            elif node.op in ("reduce", "scan") and _is_float(node.args[0]):
                points = self._points({*node.axes, *bound_axes(node), *(a for span in spans(node) for a in span.axes)})
                self.flops += rounds * points * (len(node.block.nodes) if node.block else 1)
            elif node.op in POINTWISE and node.op not in _FREE and _is_float(node):
                self.flops += rounds * self._points(node.axes)
            elif node.op == "range":
                start, stop = map(self._mean, node.args[:2])
                self.count(node.body, rounds * self._rounds(start, stop, node.attrs["step"]))
            elif node.op in ("tiles", "while"):
                self.is_exact &= node.op == "tiles"
                self.count(node.body, rounds)


def _is_float(node: Node) -> bool:
    return isinstance(node.type, DType) and node.type.kind == "f"
