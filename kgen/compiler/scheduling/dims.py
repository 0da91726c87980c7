"""Dimensions: runs of axes that a stage treats as one row-major index, so that short axes still fill a tile."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import contiguous_axis, memory_order, strides
from kgen.ir.index import Expr, clamped, product
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import Tensor, bound_axes, indices


@dataclass(frozen=True, eq=False, repr=False)
class Dim:
    """Some axes, as one row-major index."""

    axes: tuple[Axis, ...]
    extent: Expr | None
    points: int
    """Its typical extent."""
    covered: int
    """As `points`, or the length of one part if the stage's windows or shares cut it."""

    def __repr__(self) -> str:
        return "_".join(axis.name for axis in self.axes)


def length_of(axes: Iterable[Axis]) -> Expr:
    """The number of points that some axes span."""
    return product(clamped(extent_of(axis)) for axis in axes)


class Dims:
    """Fuses the axes of a stage that have the same `kind` and that every loop takes together."""

    def __init__(self, state: PlanningState, stage: Stage, kind: Callable[[Axis], Hashable] = lambda _: None) -> None:
        binders: dict[Axis, list[Node]] = {axis: [] for axis in stage.grid | stage.sampled}
        for node in stage.nodes:
            for axis in node.axes:
                binders.setdefault(axis, [])
            for axis in node.axes - stage.grid if node.op == "store" else bound_axes(node):
                binders.setdefault(axis, []).append(node)
        cut = stage.window.attrs["over"] if stage.window else ()
        groups: dict[Hashable, list[Axis]] = {}
        for axis in in_order(binders.keys() - set(cut)):
            key: Hashable = axis
            if axis.extent is not None and axis not in stage.singles and axis not in stage.sampled:
                key = (axis in stage.grid, *binders[axis], axis in stage.held, kind(axis), _is_unit(axis, stage))
            groups.setdefault(key, []).append(axis)
        runs = [memory_order(state, axes, stage.nodes) for axes in groups.values()] + ([cut] if cut else [])
        place = {axis: n for n, axis in enumerate(memory_order(state, binders, stage.nodes))}
        if state.sectioned and stage.window:
            # Neighbouring workgroups must be neighbours in memory, for a section to bind little.
            place.update(dict.fromkeys(stage.window.axes, min(place[axis] for axis in cut)))
        runs.sort(key=lambda axes: place[axes[-1]])
        self.all: list[Dim] = []
        for axes in runs:
            extent, points = length_of(axes) if is_storable(axes) else None, state.points(axes)
            self.all.append(Dim(axes, extent, points, stage.window_length(axes) or -(-points // stage.parts_of(axes))))
        self.grid = [dim for dim in self.all if dim.axes[0] in stage.grid]
        self.inner = [dim for dim in self.all if dim.axes[0] not in stage.grid and dim.axes[0] not in stage.sampled]
        self.tiled = [dim for dim in self.grid if dim.axes[0] not in stage.singles]
        """The dimensions of the grid along which a workgroup may take several positions."""
        self.holding = {axis: dim for dim in self.all for axis in dim.axes}
        self._known: dict[frozenset[Axis], tuple[Dim, ...]] = {}

    def of(self, axes: Iterable[Axis]) -> tuple[Dim, ...]:
        """The dimensions that hold any of `axes`."""
        key = frozenset(axes)
        if key not in self._known:
            self._known[key] = tuple(dim for dim in self.all if not key.isdisjoint(dim.axes))
        return self._known[key]


def _is_unit(axis: Axis, stage: Stage) -> bool:
    """Kept apart, so that a value with only this axis is seen to be the same all over the grid."""
    return axis in stage.grid and axis.extent == 1


class Run(NamedTuple):
    """One term of an address. Either `node` is its index, or `axes` are neighbours both in memory and in a `Dim`."""

    node: Node | None
    axes: tuple[Axis, ...]
    stride: Expr
    extent: Expr


def address_runs(state: PlanningState, dims: Dims, access: Node, tensor: Tensor) -> list[Run]:
    """The terms of an access's address. Whole runs spare the division that would take a fused index apart."""
    runs: list[Run] = []
    for node, stride, extent in zip(indices(access), state.placement[tensor].strides, tensor.shape, strict=True):
        axis = node.attrs["axis"] if node.op == "index" else None
        if axis is None or axis.extent != extent:
            runs.append(Run(node, (), stride, extent))
            continue
        fused, last = dims.holding[axis].axes, runs[-1] if runs else None
        if last and last.axes and fused[: fused.index(axis)][-1:] == last.axes[-1:] and last.stride == stride * extent:
            runs[-1] = Run(None, (*last.axes, axis), stride, last.extent * extent)
        else:
            runs.append(Run(None, (axis,), stride, extent))
    return runs


def item_length(access: Node) -> int:
    """The elements of an access's tensor in the widest vector that a thread can move, which has 16 bytes."""
    return 16 // int(access.attrs["tensor"].dtype.itemsize)


def vector_length(state: PlanningState, dims: Dims, dim: Dim, nodes: Iterable[Node]) -> int:
    """How many neighbouring positions of `dim` a thread should hold, for most accesses to move whole vectors."""
    accesses = [n for n in nodes if n.op in ("load", "store") and contiguous_axis(state, n) in dim.axes]
    accesses = [n for n in accesses if min(strides(state, n).values()) >= 1]
    weights = {n: state.points(n.axes) * n.attrs["tensor"].dtype.itemsize for n in accesses}
    # Storing part of a word costs more than any load.
    weights |= {n: 4 * w for n, w in weights.items() if n.op == "store" and n.attrs["tensor"].dtype.itemsize < 4}
    if not accesses:
        return 1
    length = item_length(max(accesses, key=lambda n: state.points(n.axes)))
    while length > 1 and (
        length > dim.points
        or 2 * sum(weights[n] for n in accesses if _is_aligned(state, dims, dim, n, length)) <= sum(weights.values())
    ):
        length //= 2
    return length


def _is_aligned(state: PlanningState, dims: Dims, dim: Dim, access: Node, length: int) -> bool:
    """Whether `length` neighbouring positions of `dim` are one aligned vector of an access."""
    tensor = access.attrs["tensor"]
    placement, runs = state.placement[tensor], address_runs(state, dims, access, tensor)
    length = min(length, item_length(access))
    axis = contiguous_axis(state, access)
    if axis in state.ragged:
        return False
    for run in runs:
        if run.stride == 1 and (axis in run.axes or (run.node and run.node.axes == {axis})):
            if run.node and run.node.op == "index" and dim.extent is None:
                span = run.extent
            elif any(state.points([a]) > 1 for a in dim.axes[dim.axes.index((run.axes or (axis,))[-1]) + 1 :]):
                return False
            else:
                span = length_of(run.axes or [axis]) if axis and axis.extent is not None else Expr(1)
            may_overhang = len(run.axes or [axis]) == len(dim.axes) and (
                access.op == "load" or (placement.made and len(runs) == 1)
            )
            if not (span.divisible_by(length) or may_overhang):
                return False
        elif not (run.stride.divisible_by(length) or run.extent == 1):
            return False
    return placement.offset.divisible_by(length)
