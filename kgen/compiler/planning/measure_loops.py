"""Guesses how many rounds each loop takes, and finds how far the axis of a `tiles` loop can reach."""

import math

from kgen.compiler.planning.dataflow import cone, counter_of, host_value, loop_bounds, stores_in
from kgen.compiler.planning.intervals import Interval, LoopIntervals
from kgen.compiler.planning.midpoints import Midpoints
from kgen.compiler.planning.state import UNKNOWN_LENGTH, PlanningState, space_of
from kgen.ir.index import INT_MAX, Expr, clamped
from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.plan import MAX_ELEMENTS
from kgen.ir.tensor import LOOPS, bound_axes, fill_of, indices, stored

_GROWN_LENGTH = 256
"""The least typical value of a scalar that ends a `tiles` loop.

Such a scalar, like a decoder's position, starts small and grows with no new compilation. So its first value misleads.
"""


def measure_loops(state: PlanningState) -> None:
    """Fills in the state's `rounds`, `lengths`, `ragged`, `is_large` and `capacities`. It changes no node.

    The first four are guesses, and steer only speed. Capacities are proved, since later passes allocate by them.
    """
    intervals, midpoints = LoopIntervals(), Midpoints(state.typical)
    for loop in walk(state.body):
        if loop.op == "while":
            state.rounds[loop] = UNKNOWN_LENGTH
        elif loop.op in LOOPS:
            reach = intervals.enter(loop)
            if loop.op == "tiles":
                _expect_growth(state, host_value(loop_bounds(loop)[1]) or reach.high)
            capacity = _capacity(state, loop, reach)
            mean = midpoints.rounds(loop)
            state.rounds[loop] = _guess(state, loop, capacity) if mean is None else mean
            if loop.op == "tiles":
                _describe_axis(state, loop, reach, capacity, is_formula=mean is not None)
    state.is_large = _most_points(state, state.body) >= state.sizes.large_call


def _most_points(state: PlanningState, block: Block) -> float:
    """The points that the busiest node of a block works on, over all rounds of its loops.

    A round with a store might become a dispatch, so it counts as at least as much work as a dispatch costs.
    """
    most = 0.0
    for node in block.nodes:
        each: float = state.points(space_of(state, node))
        if node.op in LOOPS:
            each = max(_most_points(state, node.body), state.sizes.long_round if stores_in(node) else 0)
            each *= 1 if node.op == "tiles" else state.rounds[node]
        most = max(most, each)
    return most


def _expect_growth(state: PlanningState, stop: Expr) -> None:
    """Raises the typical value of each integer scalar in a loop's stop.

    Of the symbols, only scalars can be negative.
    """
    for scalar in (atom.text for atom in stop.variables() if atom.low < 0):
        state.typical_values[scalar] = max(state.typical_values.get(scalar, 0), _GROWN_LENGTH)


def _describe_axis(state: PlanningState, loop: Node, reach: Interval, capacity: Expr | None, is_formula: bool) -> None:
    """Records the typical length and the capacity of a `tiles` loop's axis, and whether it is ragged.

    `is_formula` says that the loop's bounds are formulas, and not data.
    """
    (axis,) = bound_axes(loop)
    is_partition = not is_formula and _is_partition(state, loop, capacity)
    # Tiles are sized for the longer elements, which are about twice the mean.
    length = math.ceil(state.rounds[loop] * (1 if is_partition else 2))
    if is_formula and (reach.exact is not None or (reach.high - reach.low).high < INT_MAX - 1):
        length = min(length, state.typical(reach.high - reach.low + 1))
    state.lengths[axis] = length
    if is_partition:
        state.ragged[axis] = loop.args[0].axes
    if capacity is not None:
        state.capacities[axis] = capacity


def _is_partition(state: PlanningState, loop: Node, capacity: Expr | None) -> bool:
    """Whether the loop's bounds seem to cut a tensor into rows, as those of a sparse matrix do."""
    start, stop = ([node for node in cone([bound]) if node.op == "load"] for bound in loop_bounds(loop))
    if not (start and stop):
        return False
    if len(start) == len(stop) == 1 and start[0].attrs["tensor"] is stop[0].attrs["tensor"]:
        return True
    return capacity is None or state.typical(capacity) >= 2 * state.points(start[0].axes | stop[0].axes)


def _guess(state: PlanningState, loop: Node, capacity: Expr | None) -> float:
    """Guesses the mean number of rounds of a loop whose bounds are data."""
    start, stop = loop_bounds(loop)
    step: int = abs(loop.attrs.get("step", 1))
    widths = [host_value(arg) for arg in stop.args if arg is not start] if stop.op == "add" else []
    if len(widths) == 1 and widths[0] is not None:
        return max(state.typical(widths[0]) / step, 1)
    if capacity is None:
        return UNKNOWN_LENGTH
    # Ragged rows share the capacity among them. Any other loop is taken to cover half of it.
    sharers = state.points(start.axes | stop.axes) if _is_partition(state, loop, capacity) else 2
    return max(state.typical(capacity) / sharers / step, 1)


def _capacity(state: PlanningState, loop: Node, reach: Interval) -> Expr | None:
    """A bound that every position of a loop's counter lies below, in any call that raises no BoundsError.

    If the loop's own bounds give none, it comes from a tensor that the counter indexes in every round. None if there is
    none.
    """
    if reach.low.low >= 0 and reach.high.high < MAX_ELEMENTS:
        return clamped(reach.high + 1)
    counter, found = counter_of(loop), []
    for access in loop.body.nodes:
        is_load = access.op == "load" and fill_of(access) is None
        if is_load or (access.op == "store" and stored(access)[1].attrs.get("value") is True):
            for index, extent in zip(indices(access), access.attrs["tensor"].shape, strict=True):
                if (divisor := _divisor_of(index, counter)) is not None:
                    found.append(extent * divisor)
    return min(found, key=state.typical, default=None)


def _divisor_of(index: Node, counter: Axis | Node) -> Expr | None:
    """The `n` of an index that is `counter // n`, 1 if it is the bare counter, and otherwise None."""
    divisor = host_value(index.args[1]) if index.op == "floordiv" else Expr(1)
    dividend = index.args[0] if index.op == "floordiv" else index
    is_counter = dividend is counter or (dividend.op == "index" and dividend.attrs["axis"] is counter)
    return divisor if is_counter and divisor is not None and divisor.low > 0 else None
