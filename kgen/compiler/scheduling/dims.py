"""Dimensions: runs of axes that a stage treats as one row-major index, so that short axes still fill a tile.

A convolution's `batch, row, column` are always taken together, so they are one dimension, and its `channel, r, s` are
another. A tile of 128 positions then fits as well as it does in a plain matrix product, even if the rows are 7 long.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import FAR, contiguous_axis, memory_order, slopes_of, strides
from kgen.ir.index import Expr, clamped, product
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import Tensor, bound_axes, indices
from kgen.ir.types import divide_up, u32

_VECTOR_BYTES = 16
_PART_WORD_WEIGHT = 4
"""How much more a narrow store counts than a load, since storing part of a word takes atomics."""


@dataclass(frozen=True, eq=False, repr=False)
class Dim:
    """A dimension: some axes, seen as one row-major index."""

    axes: tuple[Axis, ...]
    extent: Expr | None
    points: int
    """Its typical extent."""
    covered: int
    """The typical length that one workgroup covers: `points`, or one part of that if a window or a share cuts it."""

    def __repr__(self) -> str:
        return "_".join(axis.name for axis in self.axes)


def length_of(axes: Iterable[Axis]) -> Expr:
    """The number of points that some axes span."""
    return product(clamped(extent_of(axis)) for axis in axes)


def needs_division(dim: Dim) -> bool:
    """Whether it takes a division by uniforms to find the axes of a position along a dimension."""
    return len(dim.axes) > 1 and length_of(dim.axes[1:]).literal is None


class Dims:
    """The dimensions of a stage.

    Axes are fused if the same stores and loops run along them, and `kind` gives them the same value. A family passes a
    `kind` to keep apart the axes that it treats differently.
    """

    def __init__(self, state: PlanningState, stage: Stage, kind: Callable[[Axis], Hashable] = lambda _: None) -> None:
        # For each axis, the stores, reductions and loops that run along it within a workgroup.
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
        """Every dimension, from the outermost in memory to the innermost."""
        for axes in runs:
            extent, points = length_of(axes) if is_storable(axes) else None, state.points(axes)
            covered = stage.window_length(axes) or divide_up(points, stage.parts_of(axes))
            self.all.append(Dim(axes, extent, points, covered))
        self.grid = [dim for dim in self.all if dim.axes[0] in stage.grid]
        """The dimensions that are shared out among workgroups."""
        self.inner = [dim for dim in self.all if dim.axes[0] not in stage.grid and dim.axes[0] not in stage.sampled]
        """The dimensions that each workgroup loops along."""
        self.tiled = [dim for dim in self.grid if dim.axes[0] not in stage.singles]
        """The dimensions of the grid along which a workgroup may take several positions."""
        self.holding = {axis: dim for dim in self.all for axis in dim.axes}
        """The dimension of each axis."""
        self._known: dict[frozenset[Axis], tuple[Dim, ...]] = {}

    def of(self, axes: Iterable[Axis]) -> tuple[Dim, ...]:
        """The dimensions that hold any of `axes`."""
        key = frozenset(axes)
        if key not in self._known:
            self._known[key] = tuple(dim for dim in self.all if not key.isdisjoint(dim.axes))
        return self._known[key]


def _is_unit(axis: Axis, stage: Stage) -> bool:
    """Whether an axis of the grid has extent 1.

    It is kept apart, so that a value with only that axis is seen to be the same everywhere.
    """
    return axis in stage.grid and axis.extent == 1


class Run(NamedTuple):
    """One term of an address: an index times `stride`.

    The index is either `node`, or the fused position along `axes`, which are neighbours both in memory and in a `Dim`.
    """

    node: Node | None
    axes: tuple[Axis, ...]
    stride: Expr
    extent: Expr


def address_runs(state: PlanningState, dims: Dims, access: Node, tensor: Tensor) -> list[Run]:
    """The terms of an access's address. A run of several axes spares the division that would take their index apart."""
    runs: list[Run] = []
    for node, stride, extent in zip(indices(access), state.placement[tensor].strides, tensor.shape, strict=True):
        axis = node.attrs["axis"] if node.op == "index" else None
        if axis is None or axis.extent != extent:
            runs.append(Run(node, (), stride, extent))
            continue
        fused, last = dims.holding[axis].axes, runs[-1] if runs else None
        before = fused[: fused.index(axis)]
        if last and last.axes and before and before[-1] is last.axes[-1] and last.stride == stride * extent:
            runs[-1] = Run(None, (*last.axes, axis), stride, last.extent * extent)
        else:
            runs.append(Run(None, (axis,), stride, extent))
    return runs


def item_length(access: Node) -> int:
    """How many elements of an access's tensor fit in the widest vector that a thread can move."""
    return _VECTOR_BYTES // int(access.attrs["tensor"].dtype.itemsize)


def vector_length(state: PlanningState, dims: Dims, dim: Dim, nodes: Iterable[Node]) -> int:
    """How many neighbouring positions of `dim` a thread should hold.

    It is the longest vector at which the aligned accesses among `nodes` carry more than half of the bytes.
    """
    contiguous = [n for n in nodes if n.op in ("load", "store") and contiguous_axis(state, n) in dim.axes]
    accesses = [n for n in contiguous if min(strides(state, n).values()) >= 1]
    if not accesses:
        return 1
    weights = {}
    for access in accesses:
        itemsize = access.attrs["tensor"].dtype.itemsize
        is_narrow_store = access.op == "store" and itemsize < u32.itemsize
        weights[access] = state.points(access.axes) * itemsize * (_PART_WORD_WEIGHT if is_narrow_store else 1)

    def is_mostly_aligned(length: int) -> bool:
        aligned = sum(weights[access] for access in accesses if _is_aligned(state, dims, dim, access, length))
        return 2 * aligned > sum(weights.values())

    length = item_length(max(accesses, key=lambda access: state.points(access.axes)))
    while length > 1 and (length > dim.points or not is_mostly_aligned(length)):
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
        if run.stride == 1 and (axis in run.axes or (run.node and _walks(state, run.node, axis, length))):
            if run.node and run.node.op == "index" and dim.extent is None:
                span = run.extent
            elif any(state.points([a]) > 1 for a in dim.axes[dim.axes.index((run.axes or (axis,))[-1]) + 1 :]):
                return False
            else:
                span = length_of(run.axes or [axis]) if axis and axis.extent is not None else Expr(1)
            # The last vector may reach past the end if it is only read, or if all that follows is the plan's padding.
            is_harmless = access.op == "load" or (placement.made and len(runs) == 1)
            may_overhang = is_harmless and len(run.axes or [axis]) == len(dim.axes)
            if not (span.divisible_by(length) or may_overhang):
                return False
        elif not (run.stride.divisible_by(length) or run.extent == 1):
            return False
    return placement.offset.divisible_by(length)


def _walks(state: PlanningState, index: Node, axis: Axis | None, length: int) -> bool:
    """Whether an index moves along `axis`, and along any other only by whole vectors, as `16 * patch + axis` does."""
    if axis not in index.axes:
        return False
    slopes = slopes_of(state, index)
    others = (slopes.get(other, FAR) for other in index.axes - {axis})
    return all(0 < slope < FAR and slope % length == 0 for slope in others)
