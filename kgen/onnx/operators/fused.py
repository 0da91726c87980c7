"""The operators that stand for patterns. Each gives `NotImplemented` for shapes that it does not take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen import ops
from kgen.ir.types import f32
from kgen.onnx.operators.shapes import with_zeros_copied
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, as_number, as_setting, cast, is_host, on_device
from kgen.runtime.layout import broadcasts
from kgen.runtime.symbolic import is_unit, same_shape, surely_equal

_LOWEST = float(np.finfo(np.float32).min)
_ABSORBING = -1e30
"""To add a number below this to a score gives that number again, as if it had been put in the score's place."""
_HIDING = -1e4
"""The highest value that models put in place of a score in order to hide it."""


class ScoreStep(NamedTuple):
    """A node between attention's two products."""

    op: str
    """Its operator, or "Scale" for a Mul of the queries or the keys."""
    place: int
    """The place of the scores among its inputs."""
    operands: int
    """The number of its other inputs."""


@operator("kgen.Gelu")
def Gelu(x: Tensor, *, approximate: str) -> Any:
    return ops.gelu(x, approximate) if x.ndim and x.dtype.kind == "f" else NotImplemented


@operator("kgen.Atan2")
def Atan2(y: Tensor, x: Tensor) -> Any:
    """PyTorch's exported `atan2`, but 0 at the origin, as in PyTorch. As written, a silent spectrum's phase is NaN."""
    if not (x.ndim or y.ndim):
        return NotImplemented
    angle = ops.where((x == 0) & (y == 0), 0.0, ops.atan(y / x))
    return ops.where(x < 0, ops.where(y > 0, angle + math.pi, angle - math.pi), angle)


@operator("kgen.Linear", takes_halves=True)
def Linear(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    fits = x.dtype.kind == "f" and bias.shape == weight.shape[1:]
    return ops.linear(x, weight.T, bias) if fits else NotImplemented


def _is_row_norm(x: Tensor, axes: Sequence[int], *affine: Tensor) -> bool:
    """Whether the means of a norm are over the last dimension, and its weight and bias are as long as that."""
    is_last = all(axis in (-1, x.ndim - 1) for axis in axes)
    is_as_long = all(vector is None or same_shape(vector.shape, x.shape[-1:]) for vector in affine)
    return is_last and is_as_long and x.dtype.kind == "f"


@operator("kgen.LayerNorm")
def LayerNorm(x: Tensor, weight: Tensor = None, bias: Tensor = None, *, epsilon: float, axes: Sequence[int]) -> Any:
    return ops.layer_norm(x, weight, bias, epsilon) if _is_row_norm(x, axes, weight, bias) else NotImplemented


@operator("kgen.RmsNorm")
def RmsNorm(x: Tensor, weight: Tensor = None, *, epsilon: float, axes: Sequence[int]) -> Any:
    return ops.rms_norm(x, weight, epsilon) if _is_row_norm(x, axes, weight) else NotImplemented


@operator("kgen.Attention", anywhere=("operands",))
def Attention(q: Tensor, turned_k: Tensor, v: Tensor, *operands: Tensor, steps: Sequence[ScoreStep], axis: int) -> Any:
    """`steps(q @ turned_k) @ v`, where one step is a softmax along `axis`. `operands` are the steps' other inputs."""
    if q.dtype.kind != "f" or min(q.ndim, turned_k.ndim, v.ndim) < 2 or not _shares_batch(q, turned_k):
        return NotImplemented
    scores, rest = _ScoreFormula(q, turned_k.mT), list(operands)
    for step in steps:
        if step.op == "Softmax" and axis not in (-1, len(scores.shape) - 1):
            return NotImplemented
        if not scores.apply(step, rest[: step.operands]):
            return NotImplemented
        del rest[: step.operands]
    return scores.attend(v)


def _fits(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    """Whether a shape broadcasts to another, and leaves that as it is."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(broadcasts(part, extent) for part, extent in pairs)


def _shares_batch(q: Tensor, other: Tensor) -> bool:
    return _fits(other.shape[:-2], q.shape[:-2])


class _ScoreFormula:
    """Attention's scores in the form `q @ k.T * scale + bias`, which `ops.attention` takes. They are never computed."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self._q, self._k = q, k
        self._scale = 1.0
        self._bias: Tensor = None
        self._has_weak_mask = False
        """Whether a fill that is not low enough was taken for a mask. That is right only if no other step follows."""
        self.shape = (*q.shape[:-1], k.shape[-2])
        """The shape that the model sees the scores in."""
        self._bias_shape = self.shape
        """The shape that the bias broadcasts to. It differs from `shape` if the scores were reshaped since."""

    def apply(self, step: ScoreStep, operands: Sequence[Tensor]) -> bool:
        """Folds a step into the formula, and says whether that was possible."""
        if step.op in ("Cast", "Softmax"):
            return True
        if step.op == "Reshape":
            return self._reshape(as_setting(operands[0]))
        if not all(_fits(operand.shape, self.shape) for operand in operands):
            return False
        if step.op in ("Scale", "Mul", "Div"):
            return self._multiply(operands[0], is_inverse=step.op == "Div")
        if self._has_weak_mask or not same_shape(self.shape, self._bias_shape):
            return False
        if step.op == "Add":
            added = on_device(operands[0])
            self._bias = added if self._bias is None else self._bias + added
            return True
        # A Where or a Max, whose last operand is the value for hidden scores.
        fill = _float(operands[-1])
        if fill is None or len(operands) != (2 if step.op == "Where" else 1):
            return False
        if step.op == "Where":
            return self._select(on_device(operands[0]), fill, keeps_where_true=step.place == 1)
        if self._bias is not None:
            self._bias = ops.maximum(self._bias, fill)
        return fill <= _ABSORBING

    def _reshape(self, wanted: Sequence[Any]) -> bool:
        """Regroups the batch dimensions. A -1 or a 0 may stand for an extent."""
        shape = list(with_zeros_copied(self.shape, wanted))
        for place, extent in enumerate(shape):
            if surely_equal(extent, -1):
                shape[place] = math.prod(self.shape) // -math.prod(shape)
        if len(shape) < 2 or tuple(shape[-2:]) != self.shape[-2:] or math.prod(shape) != math.prod(self.shape):
            return False
        self.shape = tuple(shape)
        if self._bias is None:
            self._bias_shape = self.shape
        elif same_shape(
            self._bias.shape[:-2], self._bias_shape[:-2]
        ):  # It is not broadcast, so it can follow at no cost.
            self._bias, self._bias_shape = self._bias.reshape((*shape[:-2], *self._bias.shape[-2:])), self.shape
        return True

    def _multiply(self, factor: Tensor, is_inverse: bool) -> bool:
        number = _float(factor)
        if number is None or not 0 < number < math.inf or self._has_weak_mask:
            return False
        number = 1 / number if is_inverse else number
        self._scale *= number
        if self._bias is not None:
            self._bias = self._bias * number
        return True

    def _select(self, condition: Tensor, fill: float, keeps_where_true: bool) -> bool:
        """Puts `fill` in the place of some scores, by adding a number that is low enough to absorb them."""
        if not fill <= _ABSORBING:
            if self._bias is not None or not fill <= _HIDING:
                return False
            # With no other mask, any low value hides a score, and a row that is all hidden has equal weights.
            fill, self._has_weak_mask = _LOWEST, True
        kept = 0.0 if self._bias is None else cast(self._bias, f32)
        self._bias = ops.where(condition, kept, fill) if keeps_where_true else ops.where(condition, fill, kept)
        return True

    def attend(self, v: Tensor) -> Any:
        """Gives the softmax of the scores, times `v`."""
        if not _fits(v.shape[:-2], self.shape[:-2]):
            return NotImplemented
        frame = self._bias_shape[:-2]
        q = _with_heads(self._q, self._q.shape[:-2], frame)
        k = _with_heads(self._k, self._q.shape[:-2], frame)
        bias = self._bias
        if bias is not None and len(frame) > 2:
            bias = bias.reshape((1,) * (len(self._bias_shape) - bias.ndim) + bias.shape)
            is_shared = all(map(is_unit, bias.shape[: len(frame) - 1]))
            bias = bias if is_shared else ops.broadcast_to(bias, frame[:-1] + bias.shape[-3:])
            bias = bias.reshape((math.prod(bias.shape[:-3]), *bias.shape[-3:]))
        result = ops.attention(q, k, _with_heads(v, self.shape[:-2], frame), bias, scale=self._scale)
        return cast(result, v.dtype).reshape((*self.shape[:-1], v.shape[-1]))


def _float(operand: Tensor) -> float | None:
    """The value of an operand that is one number on the host, and otherwise None."""
    return float(as_number(operand)) if is_host(operand) and operand.size == 1 else None


def _with_heads(x: Tensor, batch: Sequence[Any], frame: Sequence[Any]) -> Any:
    """Broadcasts matrices to the dimensions `batch`, and regroups those as two: the last of `frame`, and the rest."""
    whole = ops.broadcast_to(x, (*batch, *x.shape[-2:]))
    return whole.reshape((math.prod(frame[:-1]), math.prod(frame[-1:]), *x.shape[-2:]))
