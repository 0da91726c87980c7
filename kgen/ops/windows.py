"""The geometry of a window that slides over an image, for convolutions and pools.

An image has `rank` spatial dimensions, which come last. The window halts at *stops*, a stride apart, and at each it
reads its *taps*, a dilation apart. So tap t of stop s falls on the position `s * stride + t * dilation - before`, where
`before` is the padding at the start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import kgen as kg
from kgen.errors import CallArgumentError
from kgen.ops.arguments import integers

Sizes = int | Sequence[int]
"""One number for all spatial dimensions, or one for each."""
Padding = int | Sequence[int | Sequence[int]]
"""As `Sizes`, for both ends of a dimension. In place of a dimension's number there may be `(before, after)`."""

LAYOUTS = {1: "length", 2: "height, width", 3: "depth, height, width"}
"""The spatial dimensions of each rank, for docstrings."""


def sizes(value: Sizes, name: str, rank: int, least: int = 1) -> int | tuple[int, ...]:
    """Checks an option, and gives it as a constant for a kernel.

    That is one integer where this says the same, since an integer is the cheapest constant to look up.
    """
    if type(value) is tuple and value and value == value[:1] * rank:
        value = value[0]
    if type(value) is int and value >= least:
        return value
    given = integers(value, name)
    if len(given) not in (1, rank):
        raise CallArgumentError(f"{name} must be one integer or {rank}, not {value}")
    if min(given) < least:
        raise CallArgumentError(f"{name} must be at least {least}, not {value}")
    return given[0] if len(given) == 1 else given


def paddings(value: Padding, rank: int) -> Padding:
    """Checks the option `padding`, and gives it as a constant for a kernel."""
    if not isinstance(value, tuple | list) or not any(isinstance(item, tuple | list) for item in value):
        return sizes(value, "padding", rank, least=0)  # type: ignore[arg-type]
    if len(value) != rank:
        raise CallArgumentError(f"padding with pairs must have one item for each of {rank} dimensions, not {value}")
    return tuple(sizes(item, "the padding of a dimension", 2, least=0) for item in value)


def for_each(value: Any, rank: int) -> tuple[Any, ...]:
    """An item for each of `rank` dimensions, from what `sizes` or `paddings` gave."""
    return (value,) * rank if isinstance(value, int) else tuple(value)


def leading_axes(x: kg.Tensor, rank: int) -> tuple[kg.Value, ...]:
    """In a kernel: the axis of the batch if there is one, and that of the channels."""
    assert x.ndim - rank in (1, 2), f"x must have {rank + 2} dimensions, or {rank + 1} with no batch, not {x.shape}"
    return kg.axes(x.ndim - rank)


class Window(NamedTuple):
    """A window along one dimension. The extent of the image and the size may be known only at run time."""

    extent: Any
    size: Any
    stride: int
    before: Any
    after: Any
    dilation: int


def windows(
    extents: Sequence[int], kernel_size: Sequence[int], stride: Sizes, padding: Padding | str, dilation: Sizes
) -> list[Window]:
    """In a kernel: the window along each spatial dimension. `padding` may also be "same"."""
    rank = len(extents)
    strides, dilations = for_each(stride, rank), for_each(dilation, rank)
    if padding == "same":
        totals = [(size - 1) * step for size, step in zip(kernel_size, dilations, strict=True)]
        ends = [(total // 2, total - total // 2) for total in totals]
    else:
        ends = [for_each(item, 2) for item in for_each(padding, rank)]
    for size in kernel_size:
        assert size > 0, "the window is empty"
    return [Window(extents[n], kernel_size[n], strides[n], ends[n][0], ends[n][1], dilations[n]) for n in range(rank)]


def span(window: Window) -> Any:
    """How many positions lie from the first tap to the last."""
    return (window.size - 1) * window.dilation + 1


def stops(window: Window, ceil_mode: bool = False) -> Any:
    """How many stops the window makes. With `ceil_mode` the last may overhang, but cannot start in the padding."""
    padded = window.extent + window.before + window.after
    overhang = window.stride - 1 if ceil_mode else 0
    room = padded + overhang - span(window)
    assert room >= 0, f"the window spans {span(window)}, but the padded image only {padded}"
    count = room // window.stride + 1
    return min(count, (window.extent + window.before - 1) // window.stride + 1) if ceil_mode else count


def position(window: Window, stop: kg.Value, tap: kg.Value) -> kg.Value:
    """The position in the image on which a tap falls."""
    place: kg.Value = stop * window.stride + tap * window.dilation - window.before
    return place


def stop_reaching(window: Window, place: kg.Value, tap: kg.Value) -> kg.Value:
    """The inverse of `position`: the stop at which `tap` falls on `place`, or -1 if it falls between two."""
    shifted = place + window.before - tap * window.dilation
    return shifted if window.stride == 1 else kg.where(shifted % window.stride == 0, shifted // window.stride, -1)


def is_within(places: Sequence[kg.Value], extents: Sequence[Any]) -> Any:
    """In a kernel: whether a position lies in an image of these extents."""
    inside: Any = True
    for place, extent in zip(places, extents, strict=True):
        inside = inside & (place >= 0) & (place < extent)
    return inside
