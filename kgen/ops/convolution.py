"""Convolutions, as sums of products that read the image in place, and the patches that they read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.errors import CallArgumentError
from kgen.ops.arguments import Data, integer, named, op, present
from kgen.ops.windows import (
    LAYOUTS,
    Padding,
    Sizes,
    Window,
    for_each,
    is_within,
    leading_axes,
    paddings,
    position,
    sizes,
    span,
    stop_reaching,
    stops,
    windows,
)


def _channel(group: kg.Value, count: int, within: kg.Value, groups: int) -> kg.Value:
    """In a kernel: the channel at `within` of a group of `count`. With one group, that is a bare axis."""
    return within if groups == 1 else group * count + within


def _with_bias(value: kg.Value, bias: tuple[kg.Tensor, ...], channel: kg.Value, count: int) -> kg.Value:
    """In a kernel: `value` plus the bias of its channel, if there is one."""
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
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> kg.Tensor:
    *batch, _ = leading_axes(x, rank)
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


def _named_padding(padding: str, stride: Sizes, rank: int) -> Padding | str:
    """Checks a `padding` that is a word, and gives it as a constant for the kernel."""
    if padding not in ("valid", "same"):
        raise CallArgumentError(f'padding must be integers, "valid" or "same", not {padding!r}')
    if padding == "same" and max(for_each(stride, rank)) > 1:
        raise CallArgumentError('padding="same" needs a stride of 1')
    return 0 if padding == "valid" else padding


def _convolution(rank: int) -> Callable[..., Any]:
    """Makes the convolution over `rank` dimensions."""

    def conv(
        x: Data,
        w: Data,
        bias: Data = None,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Any:
        stride = sizes(stride, "stride", rank)
        return _conv(
            *present(x, w, bias),
            rank=rank,
            stride=stride,
            padding=_named_padding(padding, stride, rank) if isinstance(padding, str) else paddings(padding, rank),
            dilation=sizes(dilation, "dilation", rank),
            groups=integer(groups, "groups", 1),
        )

    doc = f"""Convolves `x[batch, channels, {LAYOUTS[rank]}]` with `w[filters, channels / groups, {LAYOUTS[rank]}]`.

    As in PyTorch, the filters are not flipped, and the batch may be left out. `bias` has a number for each filter.
    `stride`, `padding` and `dilation` are each one integer, or one for each dimension. `padding` may also be "valid",
    "same", or a pair `(before, after)` for each dimension.
    """
    return op("x", "w", "bias")(named(conv, f"conv{rank}d", doc))


conv1d, conv2d, conv3d = map(_convolution, LAYOUTS)


class _Spread(NamedTuple):
    """One dimension of a transposed convolution: `out[place]` is the sum along `over` of `x[source] * w[tap]`."""

    extent: int
    place: kg.Value
    source: kg.Value
    tap: kg.Value
    over: kg.Value


def _spread(window: Window, extra: int) -> _Spread:
    """In a kernel: the axes of one dimension of a transposed convolution, whose result has `extra` more positions."""
    stride, before = window.stride, window.before
    extent = (window.extent - 1) * stride + span(window) - before - window.after + extra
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
def _conv_transpose(
    x: kg.Tensor,
    w: kg.Tensor,
    *bias: kg.Tensor,
    rank: int,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> kg.Tensor:
    *batch, _ = leading_axes(x, rank)
    assert w.ndim == rank + 2, f"w must have {rank + 2} dimensions, not the shape {w.shape}"
    channels, filters = w.shape[:2]
    assert x.shape[len(batch)] == channels, f"x has {x.shape[len(batch)]} channels, but w takes {channels}"
    assert channels % groups == 0, f"x has {channels} channels, which do not divide into {groups} groups"
    along = windows(x.shape[-rank:], w.shape[2:], stride, padding, dilation)
    extents, places, sources, taps, over = zip(*map(_spread, along, for_each(output_padding, rank)), strict=True)
    g, f, c = kg.arange(groups), kg.arange(filters), kg.arange(channels // groups)
    source, target = _channel(g, channels // groups, c, groups), _channel(g, filters, f, groups)
    term = x.get(*batch, source, *sources, fill=0) * w.get(source, f, *taps, fill=0)
    total = _with_bias(kg.sum(term, over=(c, *over)), bias, target, filters * groups)
    out = kg.empty((*x.shape[: len(batch)], filters * groups, *extents), total.dtype)
    kg.scatter(out, (*batch, target, *places), total, where=is_within(places, extents))
    return out


def _transposed_convolution(rank: int) -> Callable[..., Any]:
    """Makes the transposed convolution over `rank` dimensions."""

    def conv_transpose(
        x: Data,
        w: Data,
        bias: Data = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Any:
        stride, dilation = sizes(stride, "stride", rank), sizes(dilation, "dilation", rank)
        output_padding = sizes(output_padding, "output_padding", rank, least=0)
        for extra, *steps in zip(*[for_each(each, rank) for each in (output_padding, stride, dilation)], strict=True):
            if extra >= max(steps):
                raise CallArgumentError("output_padding must be less than the stride or the dilation")
        return _conv_transpose(
            *present(x, w, bias),
            rank=rank,
            stride=stride,
            padding=paddings(padding, rank),
            output_padding=output_padding,
            groups=integer(groups, "groups", 1),
            dilation=dilation,
        )

    doc = f"Transposed `conv{rank}d`, which is its adjoint, with `w[channels, filters / groups, {LAYOUTS[rank]}]`."
    return op("x", "w", "bias")(named(conv_transpose, f"conv_transpose{rank}d", doc))


conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, LAYOUTS)


def _patch_options(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> dict[str, Any]:
    """The options that `unfold` and `fold` share, as constants for their kernels."""
    return {
        "kernel_size": sizes(kernel_size, "kernel_size", 2),
        "dilation": sizes(dilation, "dilation", 2),
        "padding": paddings(padding, 2),
        "stride": sizes(stride, "stride", 2),
    }


@kg.kernel
def _unfold(
    x: kg.Tensor, *, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> kg.Tensor:
    *batch, c = leading_axes(x, 2)
    along = windows(x.shape[-2:], for_each(kernel_size, 2), stride, padding, dilation)
    places, taps = [kg.arange(stops(window)) for window in along], [kg.arange(window.size) for window in along]
    return x.get(*batch, c, *map(position, along, places, taps), fill=0).order(*batch, (c, *taps), places)


@op("x")
def unfold(x: Data, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Any:
    """The patches of `x[batch, channels, height, width]`, as `[batch, channels * rows * columns, patches]`."""
    return _unfold(x, **_patch_options(kernel_size, dilation, padding, stride))


@kg.kernel
def _fold(
    x: kg.Tensor, *, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> kg.Tensor:
    *batch, _ = leading_axes(x, 1)
    image, size = for_each(output_size, 2), for_each(kernel_size, 2)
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
    image = sizes(output_size, "output_size", 2)
    return _fold(x, output_size=image, **_patch_options(kernel_size, dilation, padding, stride))
