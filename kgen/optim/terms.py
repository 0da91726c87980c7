"""Pieces of kernel code that the optimisers share.

Each kernel takes `settings`, a vector of its group's numeric options, and `clocks`, in which row `slot` belongs to the
parameter at hand. Both live on the device, so that a captured step sees them change.
"""

import math
from typing import Any

import kgen as kg
from kgen.ops.random import word_at

CLOCK_WORDS = 3
"""A row of `clocks` holds a parameter's step count, then the two words of the key for its random rounding."""
_LEAST_BETA = 1e-30
"""Stands for a `beta` of 0, which has no logarithm. Its powers are as good as 0 in f32."""
_F16_LEAST_NORMAL, _F16_LEAST = 2.0**-14, 2.0**-24
_F16_DROPPED_BITS, _BF16_DROPPED_BITS = 13, 16
"""How many bits of an f32's fraction each narrow type lacks."""


def step_of(clocks: kg.Tensor, slot: int) -> kg.Value:
    """In a kernel: the number of the current step, from 1."""
    return clocks.get(slot, 0, fill=0)


def first_settings(settings: kg.Tensor, count: int) -> list[kg.Value]:
    """In a kernel: the first `count` settings."""
    return [settings[n] for n in range(count)]


def average_terms(beta: float) -> tuple[float, float]:
    """The settings of a running average: `1 - beta` and `log(beta)`.

    The host computes them, since f32 would lose both for a `beta` near 1.
    """
    return 1 - beta, math.log(max(beta, _LEAST_BETA))


def bias_correction(log_beta: kg.Value, step: kg.Value) -> kg.Value:
    """In a kernel: `1 - beta ** step`, the weight that a running average has gathered since it started at 0."""
    return -kg.expm1(log_beta * step)


def gradient(grad: kg.Tensor, i: kg.Value, maximize: bool) -> kg.Value:
    """In a kernel: the gradient to descend along, in f32."""
    return -grad[i].astype(kg.f32) if maximize else grad[i].astype(kg.f32)


def store(param: kg.Tensor, i: kg.Value, value: kg.Value, clocks: kg.Tensor, slot: int, stochastic: bool) -> None:
    """In a kernel: stores a parameter's new value, rounded at random if it is narrow and that is asked for."""
    if stochastic and param.dtype != kg.f32:
        step, low, high = [kg.bitcast(clocks.get(slot, word, fill=0), kg.u32) for word in (0, 1, 2)]
        value = rounded_at_random(value, param.dtype, word_at(i, (low, high, step, 0)))
    param[i] = value


def rounded_at_random(value: kg.Value, dtype: Any, word: kg.Value) -> kg.Value:
    """In a kernel: an f32 rounded up or down to `dtype`, the nearer being the likelier. `word` is a random u32."""
    # Noise is added to the bits that the type lacks, and then they are cut off.
    dropped = _F16_DROPPED_BITS if dtype == kg.f16 else _BF16_DROPPED_BITS
    noise = word >> (32 - dropped)
    rounded = kg.bitcast(((kg.bitcast(value, kg.u32) + noise) >> dropped) << dropped, kg.f32)
    if dtype == kg.f16:
        # Below its least normal number, f16 counts in units of its least number.
        units = kg.floor(kg.abs(value) * (1 / _F16_LEAST) + noise.astype(kg.f32) * 2.0**-dropped)
        rounded = kg.where(kg.abs(value) < _F16_LEAST_NORMAL, kg.sign(value) * units * _F16_LEAST, rounded)
    return kg.where(kg.isfinite(value), rounded, value)
