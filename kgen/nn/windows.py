"""Convolution and pooling layers. Each also takes one sample with no batch dimension."""

import math
from typing import Any, ClassVar

from kgen import ops
from kgen.errors import CallArgumentError
from kgen.nn import initial
from kgen.nn.module import Module
from kgen.ops.arguments import Data, integer, one_of
from kgen.ops.creation import Place
from kgen.ops.windows import Sizes, for_each, sizes

_PAD_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""PyTorch's padding modes, and those of `ops.pad` that they stand for. The convolution itself pads with zeros."""


def _for_each_dimension(value: Sizes, rank: int, name: str, least: int) -> tuple[int, ...]:
    """Checks an option, and gives its integer for each spatial dimension."""
    return for_each(sizes(value, name, rank, least), rank)


class _Convolution(Module):
    """A convolution over `_rank` spatial dimensions, with learned filters and biases."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.in_channels = integer(in_channels, "in_channels", 0)
        self.out_channels = integer(out_channels, "out_channels", 0)
        self.kernel_size = _for_each_dimension(kernel_size, self._rank, "kernel_size", 1)
        self.stride = _for_each_dimension(stride, self._rank, "stride", 1)
        self.dilation = _for_each_dimension(dilation, self._rank, "dilation", 1)
        self.padding = padding if isinstance(padding, str) else _for_each_dimension(padding, self._rank, "padding", 0)
        self.groups, self.padding_mode = integer(groups, "groups", 1), padding_mode
        if in_channels % groups or out_channels % groups:
            raise CallArgumentError(f"{groups} groups do not divide both {in_channels} and {out_channels} channels")
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(self.stride) > 1):
            raise CallArgumentError(
                f'padding is {padding!r}, and must be numbers, "valid", or with a stride of 1 "same"'
            )
        one_of(padding_mode, "padding_mode", _PAD_MODES)
        shape = (in_channels // groups, *self.kernel_size)
        self.weight = initial.uniform((out_channels, *shape), math.prod(shape), device, dtype)
        self.bias = initial.uniform((out_channels,), math.prod(shape), device, dtype) if bias else None

    def forward(self, x: Data) -> Any:
        """Maps `[batch, in_channels, ...]` to `[batch, out_channels, ...]`. The batch may be left out."""
        padding: Sizes | str = self.padding
        if (mode := _PAD_MODES[self.padding_mode]) and padding != "valid":
            x = ops.pad(x, [(0, 0)] * (x.ndim - self._rank) + self._margins(), mode)
            padding = 0
        convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[self._rank - 1]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self) -> list[Any]:
        """The padding before and after each spatial dimension."""
        if self.padding != "same":
            return [(n, n) for n in self.padding]
        spans = [step * (size - 1) for step, size in zip(self.dilation, self.kernel_size, strict=True)]
        return [(span // 2, span - span // 2) for span in spans]


class Conv1d(_Convolution):
    """A convolution of `[batch, channels, length]`, with learned filters. The options are as in `Conv2d`."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution of `[batch, channels, height, width]`, with learned filters.

    A size is one integer, or one for each dimension. `padding` may also be "valid", or with a stride of 1 "same".
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    _rank = 2


class Conv3d(_Convolution):
    """A convolution of `[batch, channels, depth, height, width]`. The options are as in `Conv2d`."""

    _rank = 3


class MaxPool2d(Module):
    """Applies `ops.max_pool2d`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, x: Data) -> Any:
        """Gives the maximum of each window of `x[batch, channels, height, width]`."""
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return ops.max_pool2d(x, *window, self.ceil_mode, self.return_indices)


class AvgPool2d(Module):
    """Applies `ops.avg_pool2d`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.ceil_mode = kernel_size, stride, padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Data) -> Any:
        """Gives the mean of each window of `x[batch, channels, height, width]`."""
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return ops.avg_pool2d(x, *window, self.count_include_pad, self.divisor_override)
