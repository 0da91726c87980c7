"""Estimates how far an access moves through memory along each axis. Only choices depend on this, and no answer does."""

from collections import Counter
from collections.abc import Iterable

from kgen.compiler.planning.dataflow import host_value
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import indices

FAR = float(2**32)
"""The step that is assumed for an index that is data."""
_DEPTH = 8
"""How many ops deep an index is followed. Anything further counts as data."""
NEAR = 4
"""Steps up to this many elements still share cache lines between neighbouring threads."""


def strides(state: PlanningState, access: Node) -> dict[Axis, float]:
    """The typical step in elements of a load or store, along each axis that moves it and has more than one point."""
    steps: dict[Axis, float] = {}
    for node, stride in zip(indices(access), state.placement[access.attrs["tensor"]].strides, strict=True):
        for axis, slope in slopes_of(state, node).items():
            steps[axis] = steps.get(axis, 0) + slope * abs(state.typical(stride))
    return {axis: steps[axis] for axis in in_order(steps) if steps[axis] and state.points([axis]) > 1}


def slopes_of(state: PlanningState, node: Node, depth: int = _DEPTH) -> dict[Axis, float]:
    """How far an index moves for one step along each of its axes."""
    if node.op == "index":
        return {node.attrs["axis"]: 1}
    if not node.axes or depth == 0 or node.op in ("load", "sample", "reduce", "result", "param"):
        return dict.fromkeys(node.axes, FAR)
    scale = 1.0
    known = [state.typical(value) for arg in node.args if (value := host_value(arg))]
    if known and node.op in ("mul", "floordiv"):
        scale = abs(known[0]) if node.op == "mul" else 1 / max(abs(known[0]), 1)
    slopes: dict[Axis, float] = {}
    for arg in node.args[1:] if node.op == "where" else node.args:
        for axis, slope in slopes_of(state, arg, depth - 1).items():
            slopes[axis] = max(slopes.get(axis, 0), slope * scale)
    return slopes


def contiguous_axis(state: PlanningState, access: Node) -> Axis | None:
    """The axis along which an access moves least, so that neighbouring threads should lie along it.

    None if all are far.
    """
    near = {axis: step for axis, step in strides(state, access).items() if step <= NEAR}
    return min(near, key=lambda axis: (max(near[axis], 1), -state.points([axis])), default=None)


def traffic(state: PlanningState, nodes: Iterable[Node]) -> Counter[Axis]:
    """For each axis, the bytes that are moved by those accesses among `nodes` that are contiguous along it."""
    moved = Counter[Axis]()
    for node in nodes:
        if node.op in ("load", "store") and (axis := contiguous_axis(state, node)):
            moved[axis] += state.points(space_of(state, node)) * node.attrs["tensor"].dtype.itemsize
    return moved


def memory_order(state: PlanningState, axes: Iterable[Axis], nodes: Iterable[Node]) -> tuple[Axis, ...]:
    """Sorts axes from the outermost in memory to the innermost.

    The order is that of the access among `nodes` that has most of the axes. Of several such, a store is preferred, and
    then the largest.
    """
    ordered = in_order(axes)
    accesses = [node for node in nodes if node.op in ("load", "store")]
    if len(ordered) < 2 or not accesses:
        return ordered
    main = max(accesses, key=lambda n: (len(n.axes.intersection(ordered)), n.op == "store", state.points(n.axes)))
    steps = strides(state, main)
    return tuple(sorted(ordered, key=lambda axis: -steps.get(axis, FAR)))
