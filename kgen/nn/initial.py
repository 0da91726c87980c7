"""The first values of parameters. Random ones are drawn from the default stream of `kgen.ops.random`."""

from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import make_leaf
from kgen.ops.creation import Place
from kgen.runtime.layout import Shape


def or_f32(dtype: Any) -> Any:
    """The element type of a layer's arrays: its `dtype` option, or f32 if that is None."""
    return kg.f32 if dtype is None else dtype


def parameter(array: Array) -> Array:
    """Marks a freshly made array as a parameter, in place, and gives it back."""
    make_leaf(array)
    return array


def filled(shape: Shape, value: float, device: Place, dtype: Any) -> Array:
    """A parameter that starts as one value."""
    return parameter(ops.full(shape, value, or_f32(dtype), device=device))


def uniform(shape: Shape, fan: float, device: Place, dtype: Any) -> Array:
    """A parameter that starts uniform between plus and minus `fan ** -0.5`."""
    bound = fan**-0.5 if fan else 0.0
    return parameter(ops.random.uniform(-bound, bound, shape, dtype=or_f32(dtype), device=device))
