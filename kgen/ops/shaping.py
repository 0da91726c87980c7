"""Brings arrays to few dimensions with no copy, so that calls of many ranks and axes share one kernel."""

import functools
from collections.abc import Hashable, Sequence

from kgen.arrays.array import Array, view
from kgen.runtime.layout import Layout, Shape
from kgen.runtime.symbolic import is_unit, same_shape, surely_equal


def reshaped(x: Array, shape: Shape) -> Array:
    return x if same_shape(x._layout.shape, shape) else view(x, "reshape", shape)


def broadcast(x: Array, shape: Shape) -> Array:
    return x if same_shape(x._layout.shape, shape) else view(x, "broadcast", shape)


def permuted(x: Array, order: Sequence[int]) -> Array:
    return x if list(order) == list(range(x.ndim)) else view(x, "permute", tuple(order))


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
    shape, strides = layouts[0].shape, [layout.strides for layout in layouts]
    runs = merge_runs(shape, [(d < axis, d > axis) for d in range(len(shape))], strides)
    before = tuple(extent for d, extent in runs if d < axis)
    return len(before), before, tuple(extent for d, extent in runs if d > axis)


def around(axis: int, *arrays: Array) -> tuple[int, list[Array]]:
    """Views of arrays that differ only along `axis`, with the dimensions on each side merged, and its new place."""
    place, before, after = _merged_around(axis, *[x._layout for x in arrays])
    return place, [reshaped(x, (*before, x.shape[axis], *after)) for x in arrays]
