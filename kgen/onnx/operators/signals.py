"""Fourier transforms. A complex number is a last dimension of 2, and a real one a last dimension of 1."""

from __future__ import annotations

from typing import Any

from kgen import ops
from kgen.onnx.operators.shapes import along
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, cast, only
from kgen.ops.arguments import axis_of


def _fitted(x: Tensor, axis: int, length: int) -> Any:
    """A signal as complex numbers, cut or padded with zeros to a length along an axis."""
    x = along(x, axis, slice(length))
    widths = [(0, 0)] * x.ndim
    widths[axis], widths[-1] = (0, length - x.shape[axis]), (0, 2 - x.shape[-1])
    return ops.pad(x, widths)


@operator(settings=("length", "axis"))
def DFT(x: Tensor, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int) -> Any:
    default_axis = 1 if opset < 20 else -2
    axis = axis_of(default_axis if axis is None else only(axis), x.ndim)
    if inverse and onesided:
        length = 2 * (x.shape[axis] - 1) if length is None else only(length)
        half = _fitted(x, axis, length // 2 + 1)
        # The spectrum of a real signal goes on with the conjugates of its first half, in reverse.
        mirror = ops.flip(along(half, axis, slice(1, (length + 1) // 2)), axis)
        mirror = ops.stack([mirror[..., 0], -mirror[..., 1]], -1)
        return cast(ops.ifft(ops.concatenate([half, mirror], axis), axis)[..., :1], x.dtype)
    length = x.shape[axis] if length is None else only(length)
    if onesided and x.shape[-1] == 1:
        return cast(ops.rfft(x[..., 0], length, axis), x.dtype)
    spectrum = cast((ops.ifft if inverse else ops.fft)(_fitted(x, axis, length), axis), x.dtype)
    return along(spectrum, axis, slice(length // 2 + 1)) if onesided else spectrum


@operator(settings=("step", "length"))
def STFT(signal: Tensor, step: Any, window: Tensor = None, length: Any = None, *, onesided: int = 1) -> Any:
    if signal.ndim == 2:  # PyTorch's exporter leaves out the last dimension.
        signal = signal[..., None]
    step, length = only(step), window.shape[0] if length is None else only(length)
    starts = ops.arange((signal.shape[1] - length) // step + 1) * step
    frames = ops.take(signal, starts[:, None] + ops.arange(length), 1)
    if window is not None:
        frames = frames * window[:, None]
    return DFT(frames, onesided=onesided, opset=20)
