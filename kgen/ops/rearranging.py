"""Ops that repeat or reorder the elements of an array, and differences of neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays import conversion
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Axes, Data, as_shape, axis_of, integer, integers, is_sequence, one_of, op, resident
from kgen.ops.arithmetic import not_equal, subtract
from kgen.ops.copies import astype, concatenate
from kgen.ops.creation import full
from kgen.ops.gathers import check_indices, gather
from kgen.ops.shaping import broadcast, narrowed, replaced, reshaped

_LARGEST_CONSTANT_COUNT = 8
"""A count up to this gets a kernel of its own, which needs no division. Larger ones share a kernel."""


@kg.kernel
def _repeat(x: kg.Tensor, *scalars: int, counts: tuple[int | None, ...], each_element: bool) -> kg.Tensor:
    """Repeats each element of a dimension, or else the whole of it. `scalars` stand for the counts that are None."""
    axes, rest = kg.axes(x.ndim), list(scalars)
    merged: list[Any] = list(axes)
    for d, count in enumerate(counts):
        if count != 1:
            again = kg.arange(rest.pop(0) if count is None else count)
            merged[d] = (axes[d], again) if each_element else (again, axes[d])
    return x[*axes].order(*merged)


def repeated(x: Array, counts: Sequence[int], each_element: bool) -> Any:
    """A new array in which each dimension of `x`, or each of its elements, comes as often as `counts` has for it."""
    constants = tuple(n if type(n) is int and n <= _LARGEST_CONSTANT_COUNT else None for n in counts)
    scalars = [n for n, constant in zip(counts, constants, strict=True) if constant is None]
    return _repeat(x, *scalars, counts=constants, each_element=each_element)


@op("x")
def repeat(x: Data, repeats: Any, axis: int | None = None) -> Any:
    """Repeats each slice along `axis`, or each element of the flattened array.

    `repeats` is one count, or one for each slice. Counts on the device make the call wait, to learn their sum.
    """
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if not isinstance(repeats, Sequence | np.ndarray | Array):
        return repeated(x, replaced([1] * x.ndim, axis, integer(repeats, "repeats", 0)), each_element=True)
    counts = conversion.as_host(repeats, "repeats")
    if counts.size:
        check_indices(counts, "repeats")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise CallArgumentError(f"repeats must be one count or {x.shape[axis]}, none negative, and is {counts}")
    sources = np.repeat(np.arange(x.shape[axis], dtype=np.int32), counts.astype(np.intp))
    return gather(x, [resident(sources, "repeats", x.device)], axis)


@op("x")
def tile(x: Data, reps: int | Sequence[int]) -> Any:
    """Repeats the whole of `x`, as often along each of its last dimensions as `reps` says."""
    counts = as_shape(reps, "reps")
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return repeated(x, (1,) * (x.ndim - len(counts)) + counts, each_element=False)


@kg.kernel
def _roll(x: kg.Tensor, *shifts: int, along: tuple[int, ...]) -> kg.Tensor:
    axes = [kg.arange(extent) for extent in x.shape]
    at = list(axes)
    for d, shift in zip(along, shifts, strict=True):
        extent = max(x.shape[d], 1)
        back = axes[d] - shift % extent
        at[d] = kg.where(back < 0, back + extent, back)
    return x.get(*at).order(*axes)


@_roll.backward
def _roll_back(grad: Array, _out: Array, _x: Array, *shifts: int, along: tuple[int, ...]) -> Any:
    """The gradient of `_roll`, which is the opposite roll.

    The derived gradient would be a scatter, since it cannot know that no two elements have one source.
    """
    return _roll(grad, *[-shift for shift in shifts], along=along)


@op("x")
def roll(x: Data, shift: int | Sequence[int], axis: Axes = None) -> Any:
    """Moves elements by `shift` along `axis`, or along the flattened array. What leaves one end enters the other."""
    if axis is None:
        return reshaped(roll(x.ravel(), shift, 0), x.shape)
    shifts, axes = integers(shift, "shift"), [axis_of(item, x.ndim) for item in integers(axis, "axis")]
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise CallArgumentError(f"shift has {len(shifts)} items, and axis {len(axes)}")
    totals: dict[int, int] = {}
    for d, steps in zip(axes, shifts, strict=True):
        totals[d] = totals.get(d, 0) + steps
    return _roll(x, *totals.values(), along=tuple(totals))


@op("arrays")
def meshgrid(*arrays: Data, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    """For each vector, its value at each point of the grid that they all span.

    "xy" indexing exchanges the first two dimensions of "ij". If `sparse`, each has the extent 1 along the others.
    """
    places = list(range(len(arrays)))
    if one_of(indexing, "indexing", ("xy", "ij")) == "xy" and len(arrays) > 1:
        places[:2] = 1, 0
    whole = tuple(arrays[place].size for place in places)
    lines = [reshaped(x, tuple(replaced([1] * len(arrays), d, x.size))) for x, d in zip(arrays, places, strict=True)]
    return tuple(astype(line if sparse else broadcast(line, whole), line.dtype) for line in lines)


def _end_of(x: Array, axis: int, value: Data) -> list[Array]:
    """What `diff` joins to one end of `x`: nothing, an array, or a slice that is filled with a number."""
    if value is None:
        return []
    if is_sequence(value):
        return [value]
    keeps_type = not isinstance(value, Array) and (x.dtype.kind == "f" or (type(value) is int and x.dtype.kind != "b"))
    return [full(replaced(x.shape, axis, 1), value, x.dtype if keeps_type else None, device=x.device)]


@op("x", operands=("prepend", "append"))
def diff(x: Data, n: int = 1, axis: int = -1, prepend: Data = None, append: Data = None) -> Any:
    """Each element less the one before it along `axis`, `n` times over. Bools give whether the two differ."""
    axis, n = axis_of(axis, x.ndim), integer(n, "n", 0)
    if n and (prepend is not None or append is not None):
        x = concatenate([*_end_of(x, axis, prepend), x, *_end_of(x, axis, append)], axis)
    for _ in range(n):
        length = max(x.shape[axis] - 1, 0)
        later, earlier = narrowed(x, axis, x.shape[axis] - length, length), narrowed(x, axis, 0, length)
        x = not_equal(later, earlier) if x.dtype == kg.bool else subtract(later, earlier)
    return x


@kg.kernel
def _pixel_shuffle(x: kg.Tensor, *, factor: int) -> kg.Tensor:
    channels, area = x.shape[-3], factor**2
    assert channels % area == 0, f"x has {channels} channels, which is no multiple of {area}"
    *batch, i, j = kg.axes(x.ndim - 1)
    c, r, s = kg.arange(channels // area), kg.arange(factor), kg.arange(factor)
    return x[*batch, c * area + r * factor + s, i, j].order(*batch, c, (i, r), (j, s))


@kg.kernel
def _pixel_unshuffle(x: kg.Tensor, *, factor: int) -> kg.Tensor:
    height, width = x.shape[-2:]
    assert height % factor == 0 and width % factor == 0, f"{factor} does not divide an image of {height} x {width}"
    *batch, c = kg.axes(x.ndim - 2)
    i, j, r, s = map(kg.arange, (height // factor, width // factor, factor, factor))
    return x[*batch, c, i * factor + r, j * factor + s].order(*batch, (c, r, s), i, j)


def _images(x: Array) -> Array:
    if x.ndim < 3:
        raise ShapeError(f"x must be [..., channels, height, width], not {x.shape}")
    return x


@op("x")
def pixel_shuffle(x: Data, upscale_factor: int) -> Any:
    """Turns each `upscale_factor ** 2` channels of `x[..., channels, height, width]` into one with more pixels."""
    return _pixel_shuffle(_images(x), factor=integer(upscale_factor, "upscale_factor", 1))


@op("x")
def pixel_unshuffle(x: Data, downscale_factor: int) -> Any:
    """The inverse of `pixel_shuffle`."""
    return _pixel_unshuffle(_images(x), factor=integer(downscale_factor, "downscale_factor", 1))
