"""How far an access moves through memory along each axis. These are estimates, used only to choose."""

from collections import Counter
from collections.abc import Iterable

from kgen.compiler.planning.dataflow import host_value
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import indices

_FAR = float(2**32)
"""The step of an index that is data."""
_DEPTH = 8
NEAR = 4
"""Steps up to this many elements still share cache lines between neighbouring threads."""


def strides(state: PlanningState, access: Node) -> dict[Axis, float]:
    """The typical step in elements along each axis of a load or store that has more than one point."""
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
        return dict.fromkeys(node.axes, _FAR)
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
    """The axis along which neighbouring threads should lie, for this access."""
    near = {axis: step for axis, step in strides(state, access).items() if step <= NEAR}
    return min(near, key=lambda axis: (max(near[axis], 1), -state.points([axis])), default=None)


def traffic(state: PlanningState, nodes: Iterable[Node]) -> Counter[Axis]:
    """For each axis, the bytes that the accesses among `nodes` move if threads lie along it."""
    moved = Counter[Axis]()
    for node in nodes:
        if node.op in ("load", "store") and (axis := contiguous_axis(state, node)):
            moved[axis] += state.points(space_of(state, node)) * node.attrs["tensor"].dtype.itemsize
    return moved


def memory_order(state: PlanningState, axes: Iterable[Axis], nodes: Iterable[Node]) -> tuple[Axis, ...]:
    """`axes` from the slowest to the fastest, in the largest access that has most of them. Stores break ties."""
    ordered = in_order(axes)
    accesses = [node for node in nodes if node.op in ("load", "store")]
    if len(ordered) < 2 or not accesses:
        return ordered
    main = max(accesses, key=lambda n: (len(n.axes.intersection(ordered)), n.op == "store", state.points(n.axes)))
    steps = strides(state, main)
    return tuple(sorted(ordered, key=lambda axis: -steps.get(axis, _FAR)))
