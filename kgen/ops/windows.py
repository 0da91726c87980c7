"""The geometry of a window that slides over an image, for convolutions and pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import kgen as kg
from kgen.ops.arguments import integers

Sizes = int | Sequence[int]
"""One number for all spatial dimensions, or one for each."""


def sizes(value: Sizes, name: str, rank: int = 2) -> int | tuple[int, ...]:
    """`value` as a constant for a kernel: one integer where that says the same, since it is the cheapest to look up."""
    if type(value) is tuple and value and value == value[:1] * rank:
        value = value[0]
    return value if type(value) is int else integers(value, name)


def for_each(value: Sizes, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    """In a kernel: one number for each of `rank` spatial dimensions."""
    given = (value,) if isinstance(value, int) else tuple(value)
    assert len(given) in (1, rank), f"{name} must be one integer or {rank}, not {value}"
    assert min(given) >= least, f"{name} must be at least {least}, not {value}"
    return given * (rank // len(given))


class Window(NamedTuple):
    """Along one dimension. The extent of the image and the size may be known only at run time."""

    extent: Any
    size: Any
    stride: int
    before: Any
    after: Any
    dilation: int


def windows(
    extents: Sequence[int], kernel_size: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Window]:
    """In a kernel: checks the arguments, and gives the window along each spatial dimension."""
    rank = len(extents)
    strides, dilations = for_each(stride, rank, "stride"), for_each(dilation, rank, "dilation")
    if isinstance(padding, str):
        assert padding in ("valid", "same"), f'padding must be integers, "valid" or "same", not {padding!r}'
        assert padding == "valid" or max(strides) == 1, 'padding="same" needs a stride of 1'
        totals = [(size - 1) * d if padding == "same" else 0 for size, d in zip(kernel_size, dilations, strict=True)]
    else:
        totals = [2 * side for side in for_each(padding, rank, "padding", least=0)]
    for size in kernel_size:
        assert size > 0, "the window is empty"
    return [
        Window(extents[n], kernel_size[n], strides[n], totals[n] // 2, totals[n] - totals[n] // 2, dilations[n])
        for n in range(rank)
    ]


def span(window: Window) -> Any:
    """From the first tap to the last."""
    return (window.size - 1) * window.dilation + 1


def stops(window: Window, ceil_mode: bool = False) -> Any:
    """How many places the window stops at. With `ceil_mode` the last may overhang, but cannot start in the padding."""
    padded = window.extent + window.before + window.after
    room = padded - span(window) + (window.stride - 1) * ceil_mode
    assert room >= 0, f"the window spans {span(window)}, but the padded image only {padded}"
    count = room // window.stride + 1
    return min(count, (window.extent + window.before - 1) // window.stride + 1) if ceil_mode else count


def position(window: Window, stop: kg.Value, tap: kg.Value) -> kg.Value:
    """Where a tap falls in the image."""
    place: kg.Value = stop * window.stride + tap * window.dilation - window.before
    return place


def stop_reaching(window: Window, place: kg.Value, tap: kg.Value) -> kg.Value:
    """The inverse of `position`: the stop at which `tap` falls on `place`, or -1 if it falls between two."""
    shifted = place + window.before - tap * window.dilation
    return shifted if window.stride == 1 else kg.where(shifted % window.stride == 0, shifted // window.stride, -1)
