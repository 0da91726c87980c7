"""Views for the ops. Merging dimensions with no copy lets calls of many ranks and axes share one kernel."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from kgen.arrays.array import Array, view
from kgen.runtime.layout import Layout, Shape
from kgen.runtime.symbolic import is_concrete, is_unit, same_shape, surely_equal


def reshaped(x: Array, shape: Shape) -> Array:
    """`x` in a shape of equal size."""
    return x if same_shape(x._layout.shape, shape) else view(x, "reshape", shape)


def broadcast(x: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape`."""
    return x if same_shape(x._layout.shape, shape) else view(x, "broadcast", shape)


def permuted(x: Array, order: Sequence[int]) -> Array:
    """`x` with its dimensions in this order."""
    return x if list(order) == list(range(x.ndim)) else view(x, "permute", tuple(order))


def narrowed(x: Array, axis: int, start: int, length: int) -> Array:
    """A view of `length` positions along `axis` from `start` on, which are known to be in `x`."""
    if is_concrete((x.shape[axis], start, length)):
        return view(x, "index", (*[slice(None)] * axis, slice(start, start + length)))
    # A slice would be clipped to the extent, which only the host of an exported function knows.
    layout, shape = x._layout, (*x.shape[:axis], length, *x.shape[axis + 1 :])
    part = layout.view(shape, layout.strides, layout.offset + start * layout.strides[axis])
    return Array(x._stored(), part, x._is_detached)


def replaced(items: Sequence[Any], place: int, item: Any) -> list[Any]:
    """The items of a shape or of a position, with another at `place`."""
    return [*items[:place], item, *items[place + 1 :]]


def merge_runs(shape: Shape, roles: Sequence[Hashable], strides: Sequence[Shape]) -> list[tuple[int, int]]:
    """Joins neighbouring dimensions that have one role and follow each other in the memory of every array.

    Gives the last dimension of each run, and the run's extent. Dimensions of extent 1 are in no run.
    """
    runs: list[tuple[int, int]] = []
    for dimension, extent in enumerate(shape):
        if is_unit(extent):
            continue
        if runs:
            last, so_far = runs[-1]
            is_contiguous = all(surely_equal(s[last], s[dimension] * extent) for s in strides)
            if roles[last] == roles[dimension] and is_contiguous:
                runs[-1] = dimension, so_far * extent
                continue
        runs.append((dimension, extent))
    return runs


@functools.lru_cache(1024)
def _merged_around(axis: int, *layouts: Layout) -> tuple[int, Shape, Shape]:
    """The new place of `axis`, and the merged extents before it and after it."""
    shape, strides = layouts[0].shape, [layout.strides for layout in layouts]
    sides = [(d < axis, d > axis) for d in range(len(shape))]
    runs = merge_runs(shape, sides, strides)
    before = tuple(extent for d, extent in runs if d < axis)
    return len(before), before, tuple(extent for d, extent in runs if d > axis)


def around(axis: int, *arrays: Array) -> tuple[int, list[Array]]:
    """Views of arrays that differ only along `axis`, with the dimensions on each side merged, and its new place."""
    place, before, after = _merged_around(axis, *[x._layout for x in arrays])
    return place, [reshaped(x, (*before, x.shape[axis], *after)) for x in arrays]
