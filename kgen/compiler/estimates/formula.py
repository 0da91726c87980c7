"""Counts the work in a formula, whatever its schedule: the FLOPs as written, and the bytes that must move.

For example, the product of two f32 matrices of 1,000 by 1,000 takes 2e9 FLOPs and moves 12e6 bytes. `kgen explain` and
`kgen bench` show these figures, and the compiler stops looking for a better plan once it is near them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kgen.compiler.planning.midpoints import Midpoints
from kgen.compiler.planning.state import PlanningState
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import LOOPS, Function, Tensor, bound_axes, running_flag, spans
from kgen.ir.types import DType

_FREE = frozenset({"cast", "bitcast", "where", "neg", "abs"})
"""The ops that do not count as FLOPs."""
_FLOPS_A_LANE = 2
"""A lane does one multiply-add in a cycle."""


class Costs(NamedTuple):
    """The work in one call of a formula."""

    flops: int
    bytes: int
    is_exact: bool
    """False if the data decides the length of a loop, which then counts as one round."""


def costs_of(function: Function, values: Mapping[str, Any]) -> Costs:
    """The work in a call whose extents and scalars are `values`. Each float operation counts as one, `exp` too."""
    return _costs(function, lambda value: value.evaluate(values), {})


def least_seconds(state: PlanningState) -> float:
    """The time that the formula needs at the machine's peak speeds.

    It must be called before any pass rewrites a loop.
    """
    function, machine = state.as_function(), state.machine
    flops, moved, _ = _costs(function, state.typical, state.rounds)
    is_narrow = any(isinstance(param, Tensor) and param.dtype.itemsize < 4 for param in function.params)
    lanes = max(machine.lanes, machine.matrix_lanes) if is_narrow and state.target.matrix_units else machine.lanes
    busy = max(flops / (_FLOPS_A_LANE * lanes * machine.clock), moved / machine.memory_bandwidth)
    return busy / state.units + machine.dispatch_seconds


def _costs(function: Function, value_of: Callable[[Expr], int], guesses: Mapping[Node, float]) -> Costs:
    """The work in a function. `guesses` has the rounds of the loops whose length depends on data."""
    counter = _FormulaCounter(value_of, guesses)
    counter.count(function.body, 1)
    moved = 0.0
    for (tensor, op), points in counter.accesses.items():
        # Scratch tensors need not reach memory at all, and no element needs to move twice.
        if tensor in function.params or (op == "store" and tensor in function.returns):
            moved += min(points, max(value_of(tensor.size), 0)) * tensor.dtype.itemsize
    return Costs(round(counter.flops), round(moved), counter.is_exact)


class _FormulaCounter:
    """Adds up the operations of a block, and the points at which it touches each tensor."""

    def __init__(self, value_of: Callable[[Expr], int], guesses: Mapping[Node, float]) -> None:
        self._value_of, self._guesses, self._midpoints = value_of, guesses, Midpoints(value_of)
        self.flops, self.is_exact = 0.0, True
        self.accesses: dict[tuple[Tensor, str], float] = defaultdict(float)
        self._lengths: dict[Axis, float] = {}
        """The typical length of each axis that a tiled loop binds."""
        self._ragged: set[Axis] = set()
        """The axes whose bounds differ from element to element."""

    def _rounds(self, loop: Node) -> float:
        """How many rounds a loop typically takes.

        It also notes whether that is a guess, and whether the loop is ragged.
        """
        rounds = None if loop.op == "while" or running_flag(loop) else self._midpoints.rounds(loop)
        if loop.op == "tiles" and (rounds is None or loop.args[0].axes):
            self._ragged.update(bound_axes(loop))
        if rounds is None:
            self.is_exact = False
            return self._guesses.get(loop, 1)
        return rounds

    def _points(self, axes: Iterable[Axis]) -> float:
        return math.prod(self._lengths[a] if a.extent is None else max(self._value_of(a.extent), 0) for a in axes)

    def count(self, block: Block, rounds: float) -> None:
        """Adds the work of a block that runs so many `rounds`."""
        for node in block.nodes:
            if node.op in ("load", "store"):
                points = rounds * self._points(node.axes)
                tensor = node.attrs["tensor"]
                # Ragged ranges are taken to cover the whole tensor between them, as the rows of a sparse matrix do.
                self.accesses[tensor, node.op] += points if self._ragged.isdisjoint(node.axes) else math.inf
                if node.op == "store" and node.attrs["mode"] != "set":
                    self.accesses[tensor, "load"] += points
                    if tensor.dtype.kind == "f":
                        self.flops += points
            elif node.op in ("reduce", "scan") and _is_float(node.args[0]):
                points = self._points({*node.axes, *bound_axes(node), *(a for span in spans(node) for a in span.axes)})
                self.flops += rounds * points * (len(node.block.nodes) if node.block else 1)
            elif node.op in POINTWISE and node.op not in _FREE and _is_float(node):
                self.flops += rounds * self._points(node.axes)
            elif node.op == "tiles":
                self._lengths[bound_axes(node)[0]] = self._rounds(node)
                self.count(node.body, rounds)
            elif node.op in LOOPS:
                self.count(node.body, rounds * self._rounds(node))


def _is_float(node: Node) -> bool:
    return isinstance(node.type, DType) and node.type.kind == "f"
