"""Convolutions, as sums of products that read the image in place, and the patches that they read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.ops.arguments import Data, integer, op
from kgen.ops.windows import Sizes, Window, for_each, position, sizes, span, stop_reaching, stops, windows


def _batch(x: kg.Tensor, rank: int) -> tuple[kg.Value, ...]:
    """The axis of the batch, if there is one."""
    assert x.ndim - rank in (1, 2), f"x must have {rank + 2} dimensions, or {rank + 1} with no batch, not {x.shape}"
    return kg.axes(x.ndim - rank - 1)


def _channel(group: kg.Value, count: int, within: kg.Value, groups: int) -> kg.Value:
    return within if groups == 1 else group * count + within


def _with_bias(value: kg.Value, bias: tuple[kg.Tensor, ...], channel: kg.Value, count: int) -> kg.Value:
    if not bias:
        return value
    assert bias[0].shape == (count,), f"bias must have the shape ({count},), not {bias[0].shape}"
    return value + bias[0][channel]


@kg.kernel
def _conv(
    x: kg.Tensor,
    w: kg.Tensor,
    *bias: kg.Tensor,
    rank: int,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> kg.Tensor:
    batch = _batch(x, rank)
    assert w.ndim == rank + 2, f"w must have {rank + 2} dimensions, not the shape {w.shape}"
    channels, filters, depth = x.shape[len(batch)], w.shape[0], w.shape[1]
    assert channels == depth * groups, f"x has {channels} channels, but w takes {depth * groups} with groups={groups}"
    assert filters % groups == 0, f"w has {filters} filters, which do not divide into {groups} groups"
    along = windows(x.shape[-rank:], w.shape[2:], stride, padding, dilation)
    g, f, c = kg.arange(groups), kg.arange(filters // groups), kg.arange(depth)
    places, taps = [kg.arange(stops(window)) for window in along], kg.axes(rank)
    source, target = _channel(g, depth, c, groups), _channel(g, filters // groups, f, groups)
    patch = x.get(*batch, source, *map(position, along, places, taps), fill=0)
    total = kg.sum(patch * w[target, c, *taps], over=(c, *taps))
    return _with_bias(total, bias, target, filters).order(*batch, f if groups == 1 else (g, f), *places)


def _convolution(rank: int, doc: str) -> Callable[..., Any]:
    def conv(
        x: Data,
        w: Data,
        bias: Data = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Any:
        return _conv(
            *((x, w) if bias is None else (x, w, bias)),
            rank=rank,
            stride=sizes(stride, "stride", rank),
            padding=padding if isinstance(padding, str) else sizes(padding, "padding", rank),
            dilation=sizes(dilation, "dilation", rank),
            groups=integer(groups, "groups", 1),
        )

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    conv.__doc__ = doc
    return op("x", "w", "bias")(conv)


conv1d = _convolution(1, "Correlates `x[batch, channels, length]` with `w[filters, channels / groups, size]`.")
conv2d = _convolution(
    2, "Correlates `x[batch, channels, height, width]` with `w[filters, channels / groups, rows, columns]`."
)
conv3d = _convolution(3, "As `conv2d`, with a depth before the height.")


class _Spread(NamedTuple):
    """One dimension of a transposed convolution: `out[place]` is the sum along `over` of `x[source] * w[tap]`."""

    extent: int
    place: kg.Value
    source: kg.Value
    tap: kg.Value
    over: kg.Value


def _spread(window: Window, extra: int) -> _Spread:
    stride, before = window.stride, window.before
    assert extra < max(stride, window.dilation), "output_padding must be less than the stride or the dilation"
    extent = (window.extent - 1) * stride + span(window) - 2 * before + extra
    assert window.extent > 0 and extent > 0, f"an extent of {window.extent} in x gives one of {extent} in the result"
    if stride == 1 or window.dilation > 1:
        place, tap = kg.arange(extent), kg.arange(window.size)
        return _Spread(extent, place, stop_reaching(window, place, tap), tap, tap)
    # Only every stride-th tap reaches a given place. Places of one phase share those taps, so no product is wasted.
    step = kg.arange((extent + before % stride + stride - 1) // stride)
    phase, back = kg.arange(stride), kg.arange((window.size + stride - 1) // stride)
    place = step * stride + phase - before % stride
    return _Spread(extent, place, step + before // stride - back, back * stride + phase, back)


@kg.kernel
def _conv_transpose2d(
    x: kg.Tensor,
    w: kg.Tensor,
    *bias: kg.Tensor,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> kg.Tensor:
    batch = _batch(x, 2)
    assert w.ndim == 4, f"w must have 4 dimensions, not the shape {w.shape}"
    channels, filters = w.shape[:2]
    assert x.shape[-3] == channels, f"x has {x.shape[-3]} channels, but w takes {channels}"
    assert channels % groups == 0, f"x has {channels} channels, which do not divide into {groups} groups"
    along = windows(x.shape[-2:], w.shape[2:], stride, padding, dilation)
    rows, columns = map(_spread, along, for_each(output_padding, 2, "output_padding", least=0))
    g, f, c = kg.arange(groups), kg.arange(filters), kg.arange(channels // groups)
    source, target = _channel(g, channels // groups, c, groups), _channel(g, filters, f, groups)
    term = x.get(*batch, source, rows.source, columns.source, fill=0) * w.get(source, f, rows.tap, columns.tap, fill=0)
    total = _with_bias(kg.sum(term, over=(c, rows.over, columns.over)), bias, target, filters * groups)
    out = kg.empty((*x.shape[:-3], filters * groups, rows.extent, columns.extent), total.dtype)
    inside = (rows.place >= 0) & (rows.place < rows.extent) & (columns.place >= 0) & (columns.place < columns.extent)
    kg.scatter(out, (*batch, target, rows.place, columns.place), total, where=inside)
    return out


@op("x", "w", "bias")
def conv_transpose2d(
    x: Data,
    w: Data,
    bias: Data = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The adjoint of `conv2d`, with `w[channels, filters / groups, rows, columns]`."""
    return _conv_transpose2d(
        *((x, w) if bias is None else (x, w, bias)),
        stride=sizes(stride, "stride"),
        padding=sizes(padding, "padding"),
        output_padding=sizes(output_padding, "output_padding"),
        groups=integer(groups, "groups", 1),
        dilation=sizes(dilation, "dilation"),
    )


@kg.kernel
def _unfold(
    x: kg.Tensor, *, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> kg.Tensor:
    batch, (c,) = _batch(x, 2), kg.axes(1)
    along = windows(x.shape[-2:], for_each(kernel_size, 2, "kernel_size"), stride, padding, dilation)
    places, taps = [kg.arange(stops(window)) for window in along], [kg.arange(window.size) for window in along]
    return x.get(*batch, c, *map(position, along, places, taps), fill=0).order(*batch, (c, *taps), places)


@op("x")
def unfold(x: Data, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Any:
    """The patches of `x[batch, channels, height, width]`, as `[batch, channels * rows * columns, patches]`."""
    return _unfold(
        x,
        kernel_size=sizes(kernel_size, "kernel_size"),
        dilation=sizes(dilation, "dilation"),
        padding=sizes(padding, "padding"),
        stride=sizes(stride, "stride"),
    )


@kg.kernel
def _fold(
    x: kg.Tensor, *, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> kg.Tensor:
    batch = _batch(x, 1)
    image, size = for_each(output_size, 2, "output_size"), for_each(kernel_size, 2, "kernel_size")
    rows, columns = windows(image, size, stride, padding, dilation)
    area, down, across = size[0] * size[1], stops(rows), stops(columns)
    assert x.shape[-2] % area == 0, f"x has {x.shape[-2]} values a patch, which is no multiple of the window's {area}"
    assert x.shape[-1] == down * across, f"x has {x.shape[-1]} patches, but the image has {down} x {across}"
    c, i, j, r, s = map(kg.arange, (x.shape[-2] // area, *image, *size))
    row, column = stop_reaching(rows, i, r), stop_reaching(columns, j, s)
    # A row outside the grid of patches is outside x too, but a column would land in the next row.
    patch = kg.where((column >= 0) & (column < across), row * across + column, -1)
    total = kg.sum(x.get(*batch, c * area + r * size[1] + s, patch, fill=0), over=(r, s))
    return total.astype(x.dtype).order(*batch, c, i, j)


@op("x")
def fold(
    x: Data, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Any:
    """The adjoint of `unfold`: adds patches up into an image."""
    return _fold(
        x,
        output_size=sizes(output_size, "output_size"),
        kernel_size=sizes(kernel_size, "kernel_size"),
        dilation=sizes(dilation, "dilation"),
        padding=sizes(padding, "padding"),
        stride=sizes(stride, "stride"),
    )
