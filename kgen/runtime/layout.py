"""Where the elements of an array are in its storage, and the views that only change that."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from kgen.errors import BoundsError, DeviceError, ShapeError
from kgen.ir.plan import MAX_ELEMENTS
from kgen.ir.types import DType, i64, round_up
from kgen.runtime.backends.backend import BUFFER_GRAIN
from kgen.runtime.device import Device
from kgen.runtime.symbolic import (
    Symbolic,
    as_extent,
    as_integer,
    identity_of,
    is_concrete,
    is_unit,
    peek,
    surely_equal,
)

Shape = tuple[int, ...]
ViewKind = Literal["index", "permute", "reshape", "broadcast"]


class Layout:
    """An array's device, type, shape and place in its storage: all that a call depends on but its content.

    Strides and the offset count elements. `layout_of` gives equal layouts one object, so that a warm call hashes only
    addresses.
    """

    __slots__ = ("__weakref__", "device", "dtype", "is_dense", "offset", "shape", "size", "strides")

    def __init__(self, device: Device, dtype: DType, shape: Shape, strides: Shape | None, offset: int) -> None:
        self.device, self.dtype, self.shape, self.offset = device, dtype, shape, offset
        self.size = math.prod(shape)
        self.is_dense = strides is None
        self.strides = dense_strides(shape) if strides is None else strides

    @property
    def reach(self) -> tuple[int, int]:
        """The first element of the storage that it touches, and the one after the last."""
        if not self.size:
            return 0, 0
        if self.is_dense:
            return self.offset, self.offset + self.size
        ends = [stride * (extent - 1) for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(end, 0) for end in ends), self.offset + sum(max(end, 0) for end in ends) + 1

    def view(self, shape: Sequence[int], strides: Sequence[int] | None, offset: int) -> Layout:
        """Gives another layout of the same storage."""
        return layout_of(self.device, self.dtype, tuple(shape), strides, offset)

    def over(self, elements: NDArray[Any], first: int = 0) -> NDArray[Any]:
        """Gives the NumPy view with this layout, of the storage's elements from `first` on."""
        size = elements.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, elements.dtype, elements, (self.offset - first) * size, strides)

    def phantom(self) -> NDArray[Any]:
        """Gives a NumPy view of no real memory whose elements lie as this layout's do, for `np.shares_memory`.

        Its elements must not be touched.
        """
        shifted = as_strided(_ANCHOR, (2,), (self.offset,))[1:]
        return as_strided(shifted, self.shape, self.strides, writeable=False)


_REMEMBERED_VIEWS = 1024
_PLAIN_INDICES = frozenset({int, type(None), type(...)})
_ANCHOR = np.zeros(1, np.uint8)
"""The address from which every phantom view counts."""
_layouts: dict[tuple[object, ...], weakref.ref[Layout]] = {}
"""The layouts in use. A WeakValueDictionary cleans up in Python, and would swallow a signal handler's exception."""


def layout_of(
    device: Device, dtype: DType, shape: Shape, strides: Sequence[int] | None = None, offset: int = 0
) -> Layout:
    """Gives the one Layout with these fields. `strides` is None for row-major."""
    steps = None
    if any(surely_equal(extent, 0) for extent in shape):
        offset = 0
    elif strides is not None:
        steps = tuple(0 if is_unit(extent) else stride for extent, stride in zip(shape, strides, strict=True))
        triples = zip(shape, steps, dense_strides(shape), strict=True)
        if all(is_unit(extent) or surely_equal(step, dense) for extent, step, dense in triples):
            steps = None
    key: tuple[object, ...] = (device, dtype.name, shape, steps, offset)
    if not is_concrete([*shape, *(steps or ()), offset]):
        # The entry is dropped at any time, and then no symbolic number may be hashed.
        key = (device, dtype.name, steps is None, *map(identity_of, [*shape, *(steps or ()), offset]))
    known = _layouts.get(key)
    layout = known() if known else None
    if layout is None:
        layout = Layout(device, dtype, shape, steps, offset)
        _layouts[key] = weakref.ref(layout, functools.partial(_layouts.pop, key))
    return layout


def dense_strides(shape: Shape) -> Shape:
    """Gives the strides of a row-major array."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def check_fits(device: Device, dtype: DType, shape: Shape, what: str) -> None:
    """Refuses a tensor that the device cannot hold or index."""
    if dtype == i64 and "i64" not in device.features:
        raise DeviceError(f"{what} is i64, and {device.name} lacks the feature i64", remedy="Use i32.")
    if not is_concrete(shape):
        return  # The host of a bundle checks named extents.
    size = math.prod(shape)
    if max(size, *shape, 0) > MAX_ELEMENTS:
        raise ShapeError(
            f"{what} has the shape {shape}, and kgen indexes at most {MAX_ELEMENTS} elements", remedy="Split the work."
        )
    most = device.limits.max_buffer_bytes if device.limits else None
    if most and round_up(size * dtype.itemsize, BUFFER_GRAIN) > most:
        raise DeviceError(
            f"{what} takes {size * dtype.itemsize} bytes, and max_buffer_bytes of {device.name} is {most}",
            remedy="Split the work, or use a device with larger buffers.",
        )


def is_basic(index: object) -> bool:
    """Whether an index gives a view."""
    for item in index if isinstance(index, tuple) else (index,):
        if not (item is None or item is ... or isinstance(item, (slice, int, np.integer))) or type(item) is bool:
            return False
    return True


def sliced(layout: Layout, index: object) -> Layout:
    """Gives the view that NumPy's basic indexing would, by integers, slices, `...` and None."""
    items = index if isinstance(index, tuple) else (index,)
    key = []
    for item in items:
        # Slices cannot be hashed before Python 3.12, and 1.0 must not be taken for 1.
        parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
        if not _PLAIN_INDICES.issuperset(map(type, parts)):
            return _slice(layout, list(items))
        key.append(parts)
    return _slice_plainly(layout, *key)


@functools.lru_cache(_REMEMBERED_VIEWS)
def _slice_plainly(layout: Layout, *items: tuple[Any, ...]) -> Layout:
    """Does `_slice` through a cache. Each item is a tuple: the three parts of a slice, or one other index."""
    return _slice(layout, [slice(*parts) if len(parts) > 1 else parts[0] for parts in items])


def _slice(layout: Layout, items: list[Any]) -> Layout:
    """Gives the view for the items of a basic index."""
    used = sum(item is not None and item is not ... for item in items)
    gaps = [n for n, item in enumerate(items) if item is ...]
    if used > len(layout.shape):
        raise BoundsError(f"{used} indices are too many for an array of shape {layout.shape}")
    if len(gaps) > 1:
        raise BoundsError("an index may have only one ...")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(layout.shape) - used)
    shape, strides, offset = [], [], layout.offset
    dimensions = enumerate(zip(layout.shape, layout.strides, strict=True))
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        dimension, (extent, stride) = next(dimensions)
        if isinstance(item, slice):
            start, count, step = _positions(item, extent)
            shape.append(count)
            strides.append(stride * step)
            offset += stride * start
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            index = as_integer(item)
            position = index + extent if index < 0 else index
            if not 0 <= position < extent:
                raise BoundsError(f"index {item} is outside dimension {dimension}, whose extent is {extent}")
            offset += stride * position
        else:
            raise ShapeError(f"a view cannot be indexed by a {type(item).__name__}")
    return layout.view(shape, strides, offset.as_offset() if isinstance(offset, Symbolic) else offset)


def _positions(item: slice, extent: int) -> tuple[int, int, int]:
    """Gives the first position of a slice, their number and their step. Its bounds and `extent` may be symbolic."""
    try:
        step = 1 if item.step is None else operator.index(item.step)
        if is_concrete([item.start, item.stop, extent]) or not step:
            positions = range(peek(extent))[item]
            return positions.start, len(positions), step
        start, stop = (None if bound is None else as_integer(bound) for bound in (item.start, item.stop))
    except (TypeError, ValueError) as error:
        raise ShapeError(f"an array cannot be indexed by {item}: {error}") from None
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)
    first, end = (lowest, highest) if step > 0 else (highest, lowest)
    first = first if start is None else _clamped(start, extent, lowest, highest)
    end = end if stop is None else _clamped(stop, extent, lowest, highest)
    length = end - first if step > 0 else first - end
    return first, 0 if length < 0 else as_extent((length + abs(step) - 1) // abs(step)), step


def _clamped(bound: int, extent: int, lowest: int, highest: int) -> int:
    """Gives a bound of a slice as a position. Each comparison that cannot be proved becomes a guard."""
    if bound < 0:
        return lowest if bound + extent < lowest else bound + extent
    if isinstance(bound, Symbolic):
        bound.prefer_at_most(highest)
    return highest if bound > highest else bound


def permuted(layout: Layout, order: Sequence[int]) -> Layout:
    """Gives the view with the dimensions in another order."""
    rank = len(layout.shape)
    if sorted(d + rank if d < 0 else d for d in order) != list(range(rank)):
        raise ShapeError(f"{tuple(order)} is no order of the dimensions of an array of shape {layout.shape}")
    return layout.view([layout.shape[d] for d in order], [layout.strides[d] for d in order], layout.offset)


def resolve_shape(layout: Layout, wanted: Sequence[Any]) -> Shape:
    """Checks that a shape has as many elements as `layout`, and fills in the one extent that may be -1."""
    try:
        shape = [as_integer(extent) for extent in wanted]
    except TypeError:
        raise _cannot_reshape(layout, wanted) from None
    if shape.count(-1) == 1 and not surely_equal(known := -math.prod(shape), 0):
        shape[shape.index(-1)] = layout.size // known
    if any(extent < 0 for extent in shape) or math.prod(shape) != layout.size:
        raise _cannot_reshape(layout, wanted)
    return tuple(map(as_extent, shape))


def _cannot_reshape(layout: Layout, wanted: Sequence[Any]) -> ShapeError:
    return ShapeError(f"an array of shape {layout.shape} cannot be reshaped to {tuple(wanted)}")


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """Gives the view with another shape, or None if no strides give it, so that it takes a copy."""
    if layout.is_dense:
        return layout.view(shape, None, layout.offset)
    # From the end, old and new dimensions form groups of equal size. The old ones of a group must be one run in memory.
    old = [(extent, stride) for extent, stride in zip(layout.shape, layout.strides, strict=True) if not is_unit(extent)]
    strides, step = [], 0
    old_size = new_size = 1
    for extent in reversed(shape):
        if not is_unit(extent) and surely_equal(old_size, new_size) and old:
            (old_size, step), new_size = old.pop(), 1
        strides.append(step * new_size)
        new_size *= extent
        while old and not surely_equal(old_size, new_size) and peek(old_size) <= peek(new_size):
            next_extent, next_step = old.pop()
            if not surely_equal(next_step, step * old_size):
                return None
            old_size *= next_extent
    return None if old else layout.view(shape, strides[::-1], layout.offset)


def broadcasts(extent: int, wanted: int) -> bool:
    """Whether a dimension is as wanted, or can be stretched to it."""
    return is_unit(extent) or (not is_unit(wanted) and extent == wanted)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """Gives the view that is stretched to `shape`, with strides of 0."""
    added = len(shape) - len(layout.shape)
    if added < 0 or not all(map(broadcasts, layout.shape, shape[added:])):
        raise ShapeError(f"an array of shape {layout.shape} cannot be broadcast to {shape}")
    strides = [0 if is_unit(extent) else stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    return layout.view(shape, [0] * added + strides, layout.offset)


@functools.lru_cache(_REMEMBERED_VIEWS)
def rearranged(layout: Layout, kind: ViewKind, how: Shape) -> Layout | None:
    """Gives any kind of view but one by an index, through a cache. It is None for a reshape that takes a copy."""
    if kind == "reshape":
        return reshaped(layout, how)
    return permuted(layout, how) if kind == "permute" else broadcast(layout, how)
