"""New parameters. Random ones are drawn from the default stream of `kgen.ops.random`."""

from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import make_leaf
from kgen.ops.creation import Place
from kgen.runtime.layout import Shape


def trained(array: Array) -> Array:
    """Makes a new array a parameter, with no copy."""
    make_leaf(array)
    return array


def filled(shape: Shape, value: float, device: Place, dtype: Any) -> Array:
    """A parameter that starts as one value."""
    return trained(ops.full(shape, value, kg.f32 if dtype is None else dtype, device=device))


def uniform(shape: Shape, fan: float, device: Place, dtype: Any) -> Array:
    """A parameter that starts uniform between plus and minus `fan ** -0.5`."""
    bound = fan**-0.5 if fan else 0.0
    return trained(ops.random.uniform(-bound, bound, shape, dtype=kg.f32 if dtype is None else dtype, device=device))
