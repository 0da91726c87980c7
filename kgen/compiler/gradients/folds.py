"""Carries a gradient through the steps of an index, from the positions of its source to the elements that it reads.

A wrapped or clamped load reads a tensor as if that were padded. The gradient of the padded tensor is an ordinary
gather, and what is left is to **fold** its border back in. Each element loads what lands on it, so there are no
atomics, and the work grows only with the sizes of the two tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kgen.compiler.gradients.backward_graph import BackwardGraph
from kgen.compiler.gradients.chains import Interval, Step, may_be_vast
from kgen.compiler.gradients.positions import Positions
from kgen.compiler.gradients.scalings import MARGIN
from kgen.ir.index import Expr, at_most, ceil_div, maximum, minimum
from kgen.ir.nodes import Node
from kgen.ir.tensor import has_only_extents
from kgen.ir.types import f32, i32

_FEW_LAPS = 4
_MOST_BORDERED = 2
"""How many dimensions with borders one pass folds. Each triples its pieces, and nests their sums one deeper."""

_Gradient = Callable[[Node], Node]
"""Gives the gradient at any position along one dimension. It is exactly 0 at a position that no point has."""


class Fold(NamedTuple):
    """The `steps` that lead from positions in `interval` to those along a dimension of this `extent`."""

    interval: Interval
    steps: tuple[Step, ...]
    extent: Expr


def folded(
    positions: Positions, folds: Sequence[Fold], source: Callable[[Sequence[Node]], Node], element: Sequence[Node]
) -> Node:
    """The gradient of an element, given a fold for each dimension.

    `source` gives the gradient at a position before the steps, and must give exactly 0 outside the intervals.
    """
    graph = positions.graph
    bordered = [d for d, fold in enumerate(folds) if any(step.branches for step, _ in _needed(positions, fold))]
    if len(bordered) > _MOST_BORDERED:
        # Fold the last dimensions into a tensor of their own, and then the first ones of that.
        cut = bordered[-_MOST_BORDERED]
        shape = [*(fold.interval.length for fold in folds[:cut]), *(fold.extent for fold in folds[cut:])]
        partly, corner = graph.tensor("folded", f32, shape), [graph.size(fold.interval.low) for fold in folds[:cut]]
        at = graph.whole_indices(partly)
        first = [graph.op("add", index, low) for index, low in zip(at, corner, strict=False)]
        graph.store(partly, at, folded(positions, folds[cut:], lambda last: source([*first, *last]), at[cut:]))

        def from_partly(at: Sequence[Node]) -> Node:
            moved = [graph.op("sub", index, low) for index, low in zip(at, corner, strict=True)]
            return graph.load(partly, [*moved, *element[cut:]], guarded=True)

        return folded(positions, folds[:cut], from_partly, element[:cut])

    for fold in folds:
        for step, interval in _needed(positions, fold):
            if step.op != "add" and interval.has_scalars:
                _require_no_wrap(graph, interval)
            if step.op == "mirror" and not has_only_extents(step.operand):
                _require_no_wrap(graph, Interval(step.operand - interval.high, step.operand - interval.low))

    def along(before: tuple[Node, ...]) -> Node:
        if len(before) == len(folds):
            return source(before)
        fold = folds[len(before)]
        gradient: _Gradient = lambda position: along((*before, position))  # noqa: E731
        for step, interval in _needed(positions, fold):
            gradient = _Undoing(graph, step, interval, positions.canonical(fold.extent), gradient).at
        return gradient(element[len(before)])

    return along(())


def _needed(positions: Positions, fold: Fold) -> Iterator[tuple[Step, Interval]]:
    """The steps of a fold that may move some position, each with the interval that it is given."""
    interval = Interval(*map(positions.canonical, fold.interval))
    for given in fold.steps:
        step = given._replace(operand=positions.canonical(given.operand))
        if not step.is_idle(interval):
            yield step, interval
            interval = step.image(interval)


def _require_no_wrap(graph: BackwardGraph, interval: Interval) -> None:
    """Asserts that both ends of an interval fit an i32. A position that wraps is not where the steps would put it."""
    quarters = [graph.size(end // 2**30) for end in interval]
    fits = graph.fold("and", [test for n in quarters for test in (graph.op("le", -2, n), graph.op("le", n, 1))])
    message = "a scalar shifts an index past the range of an i32, so the gradient of its load cannot be found"
    graph.add("assert", None, fits, error="bounds", message=message, remedy="Take the scalar's remainder first.")


class _Undoing:
    """The gradient after one step, given that `before` it, which is 0 outside `interval`."""

    def __init__(self, graph: BackwardGraph, step: Step, interval: Interval, extent: Expr, before: _Gradient) -> None:
        self._graph, self._step, self._by, self._interval = graph, step, step.operand, interval
        self._extent, self._before = extent, before

    def at(self, y: Node) -> Node:
        """The sum of the gradients of the positions that the step maps to `y`."""
        graph, emit, by, (low, high) = self._graph, self._graph.op, self._by, self._interval
        operand = graph.size(by)
        match self._step.op:
            case "add":
                return self._before(emit("sub", y, operand))
            case "mul" if by == -1:
                return self._before(emit("neg", y))
            case "mul":
                value = self._before(emit("floordiv", y if by.constant > 0 else emit("neg", y), abs(by.constant)))
                return graph.gated(value, [emit("eq", emit("mod", y, abs(by.constant)), 0)])
            case "xor":
                return self._before(self._flipped(y))
            case "scale":
                return self._unscaled(y)
            case "floordiv":
                # Without the gate, a product that wraps could come back into the interval.
                return graph.gated(self._undivided(y), self._within(y, low // by, high // by))
            case "mod":
                return self._unwrapped(y)
            case "minimum" | "maximum":
                kept = emit("le", y, operand) if self._step.op == "minimum" else emit("le", operand, y)
                ends = graph.gated(self._beyond, [emit("eq", y, operand)])
                return emit("add", graph.gated(self._before(y), [kept]), ends)
            case "mirror":
                near = graph.gated(self._before(y), [emit("le", y, graph.size(by // 2))])
                far = self._before(emit("sub", operand, y))
                return emit("add", near, graph.gated(far, [emit("le", y, graph.size((by - 1) // 2))]))

    def _flipped(self, y: Node) -> Node:
        """`y ^ operand`. One bit is flipped by arithmetic, in which the planner can still see vectors."""
        emit, mask = self._graph.op, self._by.constant
        if mask.bit_count() != 1:
            return emit("xor", y, mask)
        bit = emit("mod", emit("floordiv", y, mask) if mask > 1 else y, 2)
        return emit("sub", emit("add", y, mask), emit("mul", bit, 2 * mask))

    def _undivided(self, y: Node) -> Node:
        """The sum over the positions whose quotient is `y`. Of a vast divisor's, it takes no more than there are."""
        graph, emit, by, low = self._graph, self._graph.op, self._by, self._interval.low
        start = emit("mul", y, graph.size(by))
        if not may_be_vast(by):
            return self._sum(start, by)
        skipped = graph.where(emit("eq", y, graph.size(low // by)), graph.size(low % by), graph.const(0, i32))
        axis = graph.axis("fold", minimum(by, self._interval.length))
        value = self._before(emit("add", emit("add", start, skipped), graph.index(axis)))
        has_quotient = emit("lt", graph.index(axis), emit("sub", graph.size(by), skipped))
        return graph.reduce("sum", graph.gated(value, [has_quotient]), [axis])

    def _unscaled(self, y: Node) -> Node:
        """Undoes a scaling. The table makes every shader agree on the index of a position, however it rounds."""
        graph, emit, scaling = self._graph, self._graph.op, self._step.scaling
        assert scaling
        start = emit("mul", graph.cast(y if scaling.slope > 0 else emit("add", y, 1), f32), 1 / scaling.slope)
        first = graph.cast(emit("ceil", emit("sub", start, scaling.shift + MARGIN)), i32)
        axis = graph.axis("fold", scaling.width)
        position = emit("add", emit("sub", first, graph.size(scaling.slack)), graph.index(axis))
        index = graph.load(graph.spill(scaling.node).attrs["tensor"], [position], guarded=True)
        return graph.reduce("sum", graph.gated(self._before(position), [emit("eq", index, y)]), [axis])

    def _within(self, position: Node, low: Expr, high: Expr) -> list[Node]:
        graph = self._graph
        return [graph.op("le", graph.size(low), position), graph.op("le", position, graph.size(high))]

    def _sum(self, first: Node, count: Expr, stride: Expr | None = None) -> Node:
        """The sum of the gradient before the step, over `count` evenly spaced positions."""
        graph = self._graph
        if count.literal in (0, 1):
            return self._before(first) if count == 1 else graph.const(0)
        axis = graph.axis("fold", count)
        distance = graph.op("mul", graph.index(axis), graph.size(stride) if stride else 1)
        return graph.reduce("sum", self._before(graph.op("add", first, distance)), [axis])

    @functools.cached_property
    def _beyond(self) -> Node:
        """The sum over the positions past the bound of a minimum or maximum. It is one value for the whole line."""
        low, high = self._interval
        is_upper = self._step.op == "minimum"
        past = Interval(maximum(low, self._by + 1), high) if is_upper else Interval(low, minimum(high, self._by - 1))
        return self._sum(self._graph.size(past.low), past.length)

    def _unwrapped(self, y: Node) -> Node:
        """Undoes a remainder. Each **lap** of the period through the interval has one position that gives `y`."""
        graph, period, (low, high) = self._graph, self._by, self._interval
        laps = Expr(1) if at_most(high - low + 1, period) else ceil_div(self._interval.length, period)
        gates = self._within(y, Expr(0), period - 1)
        follows_extent = not set(period.variables()).isdisjoint(self._extent.variables())
        if follows_extent or laps.high <= _FEW_LAPS:
            return graph.gated(self._sum(self._in_first_lap(y), laps, period), gates)
        # The tensor may be far longer than the period, so the later laps are not summed for each of its elements.
        stored, place = self._later_laps
        index = graph.op("mod", graph.op("sub", y, graph.size(low % period)), graph.size(period))
        later = graph.load(stored.attrs["tensor"], [index if at is place else at for at in stored.args], guarded=True)
        return graph.gated(graph.op("add", self._before(self._in_first_lap(y)), later), gates)

    def _in_first_lap(self, y: Node) -> Node:
        """The first position in the interval whose remainder is `y`, which must be less than the period."""
        graph, low = self._graph, self._interval.low
        if low == 0:
            return y
        distance = graph.op("mod", graph.op("sub", y, graph.size(low % self._by)), graph.size(self._by))
        return graph.op("add", distance, graph.size(low))

    @functools.cached_property
    def _later_laps(self) -> tuple[Node, Node]:
        """A load of the sums over all laps but the first, and its index along a lap. With one lap, there are none."""
        graph, period = self._graph, self._by
        later = Interval(self._interval.low + period, self._interval.high)
        place = graph.index(graph.axis("place", minimum(later.length, period)))
        total = self._sum(graph.op("add", place, graph.size(later.low)), ceil_div(later.length, period), period)
        # The gate gives the sum the axis even if its terms lack it.
        return graph.spill(graph.gated(total, [graph.op("le", 0, place)])), place
