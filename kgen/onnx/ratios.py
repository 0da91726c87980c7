"""Follows shape arithmetic that a model does in floats, such as `ceil(length / 4)`, while its extents are symbolic.

A bundle's host has only integers. So a float that comes from an extent is computed on the device as usual, and is also
followed here as a fraction. Where it is cast back to an integer, the fraction gives that, and nothing is read back.
Only steps that surely end in the same integer as floats would are followed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.arrays.conversion import Host
from kgen.ir.types import divide_up
from kgen.onnx.graph import OnnxNode
from kgen.onnx.operators import OPERATORS
from kgen.onnx.values import as_setting, as_tensor, is_host
from kgen.ops.scaled_extents import scaled_extent
from kgen.runtime.symbolic import is_concrete

_FLOATS, _INTEGERS = (1, 11), (6, 7)
"""ONNX's numbers for f32 and float64, and for i32 and int64."""
_LARGEST_NUMERATOR, _MOST_ROUNDINGS = 1 << 22, 3
"""Within these, the errors of f32 add up to less than the gap between a fraction and the next of its denominator."""
_LARGEST_EXACT_DENOMINATOR = 1 << 10
"""A factor with a larger denominator is taken to be a rounded decimal."""
_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice", "Concat")
"""The operators that only move elements, and work on NumPy arrays of any objects."""


class _Inexact(Exception):
    """Floats might end in another integer than fractions would."""


@dataclass(frozen=True)
class _Ratio:
    """A float that is `numerator / denominator`, but for its `roundings`.

    The numerator may be symbolic, and the denominator is positive.
    """

    numerator: Any
    denominator: int = 1
    roundings: int = 0
    constant: np.floating[Any] | None = None
    """The float itself, if it is known."""


@dataclass(frozen=True)
class _Scaled:
    """A whole number times a factor such as 0.7, which floats hold only as a very long fraction."""

    whole: Any
    factor: np.floating[Any]


def _ratio(numerator: Any, denominator: int, roundings: int = 0) -> _Ratio:
    """Makes the fraction that one float operation gives. A bundle refuses extents that take it out of range."""
    if denominator.bit_count() != 1:  # A float holds only fractions over a power of two.
        roundings += 1
    if roundings > _MOST_ROUNDINGS or not -_LARGEST_NUMERATOR < numerator < _LARGEST_NUMERATOR:
        raise _Inexact
    return _Ratio(numerator, denominator, roundings)


def _exact(value: Any) -> _Ratio:
    """Gives `value`, which must be a fraction that was never rounded."""
    if not isinstance(value, _Ratio) or value.roundings:
        raise _Inexact
    return value


def _sum(a: Any, b: Any, sign: int = 1) -> _Ratio:
    # Two rounded values may miss the whole number that they add up to. One of them and a whole number cannot.
    if not (isinstance(a, _Ratio) and isinstance(b, _Ratio) and 1 in (a.denominator, b.denominator)):
        a, b = _exact(a), _exact(b)
    denominator = max(a.denominator, b.denominator)
    numerator = a.numerator * (denominator // a.denominator) + sign * b.numerator * (denominator // b.denominator)
    return _ratio(numerator, denominator, a.roundings + b.roundings)


def _product(a: Any, b: Any) -> _Ratio | _Scaled:
    a, b = _exact(a), _exact(b)
    for whole, factor in (a, b), (b, a):
        is_decimal = factor.denominator > _LARGEST_EXACT_DENOMINATOR
        if whole.denominator == 1 and is_decimal and factor.constant and factor.constant > 0:
            return _Scaled(whole.numerator, factor.constant)
    return _ratio(a.numerator * b.numerator, a.denominator * b.denominator)


def _quotient(a: Any, b: Any) -> _Ratio:
    a, b = _exact(a), _exact(b)
    if not is_concrete([b.numerator]) or b.numerator <= 0:
        raise _Inexact
    return _ratio(a.numerator * b.denominator, a.denominator * b.numerator)


def _extreme(sign: int, a: Any, b: Any) -> _Ratio:
    """The greater of two values, or with a `sign` of -1 the lesser. A comparison would limit a bundle to one side."""
    total, gap = _sum(_exact(a), _exact(b)), _sum(a, b, -1)
    return _Ratio((total.numerator + sign * abs(gap.numerator)) // 2, total.denominator)


def _clipped(value: Any, low: Any = None, high: Any = None) -> Any:
    value = value if low is None else _extreme(1, value, low)
    return value if high is None else _extreme(-1, value, high)


def _floor(value: Any) -> _Ratio:
    if isinstance(value, _Ratio):
        return _Ratio(value.numerator // value.denominator)
    if value.whole < 0:
        raise _Inexact
    return _Ratio(scaled_extent(value.whole, float(value.factor), type(value.factor)))


def _ceiling(value: Any) -> _Ratio:
    if not isinstance(value, _Ratio):
        raise _Inexact
    return _Ratio(divide_up(value.numerator, value.denominator))


def _truncated(value: Any) -> Any:
    """Gives the integer that a cast makes of a float."""
    is_negative = isinstance(value, _Ratio) and value.denominator > 1 and value.numerator < 0
    return (_ceiling if is_negative else _floor)(value).numerator


def _recast(value: Any) -> Any:
    """Gives a float after a cast to f32 or float64, which may round it once more."""
    if isinstance(value, _Ratio):
        return _ratio(value.numerator, value.denominator, value.roundings)
    if not isinstance(value.factor, np.float32):
        raise _Inexact
    return value


def _constant(number: Any) -> _Ratio:
    if not isinstance(number, np.float32 | np.float64) or not np.isfinite(number):
        raise _Inexact
    return _Ratio(*number.as_integer_ratio(), constant=number)


_POINTWISE: dict[str, Callable[..., Any]] = {
    "Add": _sum,
    "Sub": lambda a, b: _sum(a, b, -1),
    "Neg": lambda a: _sum(_Ratio(0), a, -1),
    "Mul": _product,
    "Div": _quotient,
    "Max": lambda *values: functools.reduce(functools.partial(_extreme, 1), values),
    "Min": lambda *values: functools.reduce(functools.partial(_extreme, -1), values),
    "Clip": _clipped,
    "Floor": _floor,
    "Ceil": _ceiling,
}


def _each(function: Callable[..., Any], *tensors: Any) -> Host:
    """Applies a function to the elements of arrays of objects, which broadcast."""
    result = np.empty(np.broadcast_shapes(*map(np.shape, tensors)), object)
    np.frompyfunc(function, len(tensors), 1)(*tensors, out=result)
    return result


class Ratios:
    """The fractions that are known in one call, as arrays of objects, by the names of the values."""

    def __init__(self) -> None:
        self._known: dict[str, Host] = {}

    def follow(self, node: OnnxNode, inputs: Sequence[Any], result: Any) -> Any:
        """Gives the first result of a node that ran on the device. For a cast to integers, it may be a host tensor."""
        self._known.pop(node.outputs[0], None)
        with contextlib.suppress(_Inexact):
            if node.op == "Cast" and node.attributes["to"] in _INTEGERS:
                return as_tensor(_each(_truncated, self._fractions(node.inputs[0], inputs[0])))
            self._known[node.outputs[0]] = self._result(node, inputs)
        return result

    def _result(self, node: OnnxNode, inputs: Sequence[Any]) -> Host:
        """Gives the fractions of a node's first result, if that is a float that can be followed."""
        pairs = list(zip(node.inputs, inputs, strict=True))
        if node.op == "Cast" and node.attributes["to"] in _FLOATS:
            if is_host(inputs[0]) and inputs[0].dtype == object:
                return _each(lambda extent: _ratio(extent, 1), inputs[0])
            return _each(_recast, self._fractions(*pairs[0]))
        if self._known.keys().isdisjoint(node.inputs):
            raise _Inexact
        if node.op in _POINTWISE and not node.attributes:
            return _each(_POINTWISE[node.op], *(None if x is None else self._fractions(name, x) for name, x in pairs))
        count = len(inputs) if node.op == "Concat" else 1
        if node.op not in _MOVES or not all(x is None or (is_host(x) and x.dtype != object) for x in inputs[count:]):
            raise _Inexact
        operator = OPERATORS[node.op]
        arguments = [self._fractions(*pair) for pair in pairs[:count]]
        arguments += (as_setting(x) if x is not None and operator.settings else x for x in inputs[count:])
        return np.asarray(operator.function(*arguments, **node.attributes), object)

    def _fractions(self, name: str, value: Any) -> Host:
        """Gives the fractions of a constant, or of a value that was followed."""
        if is_host(value):
            return np.array([_constant(number) for number in value.flat], object).reshape(value.shape)
        if name not in self._known:
            raise _Inexact
        return self._known[name]
