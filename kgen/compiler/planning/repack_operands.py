"""Copies the operands of a large product into layouts from which it can load whole vectors.

A product reads each element many times, so one more pass to rearrange it can cost less than reading it badly. There are
four reasons to copy:

- The operand is contiguous along an axis of the batch, which no tile runs along (`_by_batch`).
- It is a convolution's image or filter, and its channels are not contiguous (`_for_window`).
- It is the right operand of opaque matrices, and would have to be loaded transposed (`_by_columns`).
- Its rows have an odd length, so that they do not start on a vector (`_is_unaligned`).

All but the first apply only to products on matrix units.
"""

from typing import NamedTuple

from kgen.compiler.planning.dataflow import is_whole, position, surface
from kgen.compiler.planning.intervals import ANYTHING, Intervals, whole_axis
from kgen.compiler.planning.products import Product, find_product, shortest_side
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis, memory_order
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, ceil_div, clamped, product
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.plan import MAX_ELEMENTS
from kgen.ir.tensor import Tensor, bound_axes, dense_strides, fill_of, indices, written_tensors
from kgen.ir.types import i32

_BATCH_GAIN = 16
"""How much sooner a copy pays if a tile would use only one element from each sector of memory that it loads."""
_VECTOR_BYTES = 16
_SHORTEST_ALIGNED_ROW = 8
"""A row of fewer vectors than this is not padded to whole ones, since the padding would be much of it."""
_LARGEST_WINDOW_COPY = MAX_ELEMENTS // 8
"""The most elements in a convolution's copy, which leaves room for calls larger than the typical one."""


class _Packing(NamedTuple):
    """A copy of `tensor` with its dimensions in `order`. Along each, it covers `extents` positions from `starts`."""

    tensor: Tensor
    order: tuple[int, ...]
    starts: tuple[int, ...]
    extents: tuple[Expr, ...]
    fill: Node | None = None
    """The constant for the positions that lie outside the tensor. With None, they hold 0."""


def repack_operands(state: PlanningState) -> None:
    """Points the operands of large products at repacked copies, where that pays.

    The copies are made before all other statements, so it leaves alone the tensors that the kernel writes.
    """
    narrow = {unit.operand for unit in state.target.matrix_units}
    written = written_tensors(walk(state.body))
    copier = _Copier(state)

    def is_input(node: Node) -> bool:
        return node.op == "load" and node.attrs["tensor"] not in written

    for total in list(walk(state.body)):
        found = find_product(state, total)
        if found is None:
            continue
        is_top_level = total in state.body.nodes
        if is_top_level:
            for load in filter(is_input, surface(total.args[:1])):
                if packing := _by_batch(state, load, total, found):
                    copier.cover(load, packing)
        if found.narrow_type not in narrow:
            continue
        operands = [factor.args[0] for factor in found.left + found.right]
        loads = [node for node in operands if is_input(node) and "fault" not in node.attrs]
        if is_top_level and loads == operands and (packings := _for_window(state, total, loads)):
            for load, packing in zip(loads, packings, strict=True):
                copier.cover(load, packing)
            continue
        for load in loads:
            if is_top_level and (packing := _by_columns(state, load, total, found)):
                copier.cover(load, packing)
            elif _is_unaligned(state, load, found):
                load.attrs["tensor"] = copier.copy(_aligned(load.attrs["tensor"]))
    state.body.nodes[:0] = copier.write.nodes


def _vector_length(tensor: Tensor) -> int:
    """How many of a tensor's elements fit in the widest vector."""
    return _VECTOR_BYTES // tensor.dtype.itemsize


def _is_unaligned(state: PlanningState, load: Node, found: Product) -> bool:
    """Whether a load takes whole rows of its tensor many times over, and those do not even start on half a vector."""
    others = found.columns if load is found.left[0].args[0] else found.rows
    if fill_of(load) or state.points(others) < state.sizes.repack_reuses:
        return False
    tensor, last = load.attrs["tensor"], indices(load)[-1]
    placement, length = state.placement[tensor], _vector_length(tensor)
    steps = [placement.offset, *(s for s, n in zip(placement.strides[:-1], tensor.shape, strict=False) if n != 1)]
    is_whole_row = last.op == "index" and last.attrs["axis"] is contiguous_axis(state, load)
    is_long = state.points(last.axes) >= _SHORTEST_ALIGNED_ROW * length
    is_whole_side = is_whole_row and is_long and len(load.axes) == len(tensor.shape)
    return is_whole_side and not all(step.divisible_by(length // 2) for step in steps)


def _by_batch(state: PlanningState, load: Node, total: Node, found: Product) -> _Packing | None:
    """A copy that is contiguous along the sum, for an operand that is contiguous along the batch. Otherwise None."""
    tensor, axes, over = load.attrs["tensor"], position(load), bound_axes(total)
    if fill_of(load) or shortest_side(state, found) < state.sizes.repack_reuses // _BATCH_GAIN:
        return None
    fastest = contiguous_axis(state, load)
    if not is_whole(load) or fastest in (None, *found.rows, *found.columns, *over) or load.axes.isdisjoint(over):
        return None
    order = sorted(range(len(axes)), key=lambda d: (axes[d] in over, axes[d] in found.rows | found.columns))
    return _Packing(tensor, tuple(order), (0,) * len(axes), tensor.shape)


def _by_columns(state: PlanningState, load: Node, total: Node, found: Product) -> _Packing | None:
    """A copy that is contiguous along the columns, for a right operand of opaque matrices that runs along the sum.

    Dawn on NVIDIA's driver takes nearly twice as long over the product if it must load such fragments transposed.
    """
    if not any(unit.is_opaque for unit in state.target.matrix_units) or fill_of(load) or not is_whole(load):
        return None
    stores = [node for node in state.body.nodes if node.op == "store"]
    column, axes = memory_order(state, found.rows | found.columns, stores)[-1], position(load)
    reuses = state.points(found.rows if column in found.columns else found.columns)
    if (
        column not in axes
        or contiguous_axis(state, load) not in bound_axes(total)
        or reuses < state.sizes.repack_reuses
    ):
        return None
    return _aligned(load.attrs["tensor"], axes.index(column))


def _aligned(tensor: Tensor, fastest: int = -1) -> _Packing:
    """A copy whose rows run along the dimension `fastest`, and are padded to whole vectors."""
    order, extents, length = list(range(len(tensor.shape))), list(tensor.shape), _vector_length(tensor)
    order.append(order.pop(fastest))
    extents[fastest] = ceil_div(extents[fastest], length) * length
    return _Packing(tensor, tuple(order), (0,) * len(order), tuple(extents))


def _for_window(state: PlanningState, total: Node, loads: list[Node]) -> list[_Packing]:
    """Copies of both operands of a convolution, with the channels contiguous and the border filled in, or none.

    A convolution here is any sum over a window and some other axis, which plays the part of the channels. With these
    copies the sum takes whole vectors along that axis, and needs no guards.
    """
    over, products = total.attrs["over"], state.points(total.args[0].axes)
    shifted = {axis for load in loads for index in indices(load) if index.op != "index" for axis in index.axes}
    plain = [axis for axis in over if axis not in shifted]
    if not plain or state.points(shifted.intersection(over)) == 1 or products < state.sizes.repack_products:
        return []
    axis = max(plain, key=lambda axis: state.points([axis]))
    if all(contiguous_axis(state, load) is axis for load in loads):
        return []  # The guards cost less than a copy that only fills in the border.
    packings = [packing for load in loads if (packing := _along(load, axis))]
    largest = max((state.typical(product(packing.extents)) for packing in packings), default=0)
    is_small = largest <= min(products // state.sizes.repack_reuses, _LARGEST_WINDOW_COPY)
    return packings if is_small and len(packings) == len(loads) else []


def _along(load: Node, axis: Axis) -> _Packing | None:
    """A copy that holds all the positions of a load, with `axis` last.

    None unless each index has a known range, and exactly one runs along `axis`, over a whole number of vectors.
    """
    tensor, fill = load.attrs["tensor"], fill_of(load)
    fill = fill.args[0] if fill and fill.op == "cast" else fill
    places = [d for d, index in enumerate(indices(load)) if axis in index.axes]
    ranges = list(map(Intervals(whole_axis), indices(load)))
    if len(places) != 1 or ANYTHING in ranges or any(each.low.literal is None for each in ranges):
        return None
    extents = tuple(clamped(each.high - each.low + 1) for each in ranges)
    if (fill and fill.op != "const") or not extents[places[0]].divisible_by(_vector_length(tensor)):
        return None
    order = (*(d for d in range(len(ranges)) if d not in places), *places)
    return _Packing(tensor, order, tuple(each.low.constant for each in ranges), extents, fill)


class _Copier:
    """Writes the statements that make packed copies, each just once."""

    def __init__(self, state: PlanningState) -> None:
        self._state, self.write = state, Writer()
        self._copies: dict[_Packing, Tensor] = {}

    def copy(self, packing: _Packing) -> Tensor:
        """Gives the tensor for a packing, and writes the statement that fills it if this is its first use."""
        state, write = self._state, self.write
        tensor, order, starts, extents, fill = packing
        if packing not in self._copies:
            self._copies[packing] = state.scratch(f"packed_{tensor.name}", tensor.dtype, (extents[d] for d in order))
            axes = state.axes_along(extents)
            at = [_plus(write, write.index(axis), start) for axis, start in zip(axes, starts, strict=True)]
            border = write.add("const", fill.dtype, **fill.attrs) if fill else write.add("const", i32, value=0)
            value = write.add("load", tensor.dtype, *at, write.cast(border, tensor.dtype), tensor=tensor)
            write.store(self._copies[packing], [axes[d] for d in order], value)
        return self._copies[packing]

    def cover(self, load: Node, packing: _Packing) -> None:
        """Points a load at a copy that holds all of its indices, unless its own tensor has that layout already."""
        tensor, order, starts, extents, _ = packing
        write = Writer()
        placement = self._state.placement[tensor]
        is_packed = tuple(placement.strides[d] for d in order) == dense_strides([extents[d] for d in order])
        if not (is_packed and placement.offset == 0 and extents == tensor.shape and not any(starts)):
            load.args = tuple(_plus(write, indices(load)[d], -starts[d]) for d in order)
            load.attrs = {"tensor": self.copy(packing), "covered": True}
            write.insert_before(load, self._state.body)


def _plus(write: Writer, index: Node, offset: int) -> Node:
    return write.add("add", i32, index, write.add("const", i32, value=offset)) if offset else index
