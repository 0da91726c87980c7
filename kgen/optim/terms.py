"""What the optimisers' kernels share: a parameter's clock, its settings, and the store of its new value."""

import math
from typing import Any

import kgen as kg
from kgen.ops.random import word_at

CLOCK_WORDS = 3
"""A row of `clocks` holds a parameter's step count, then the two words of the key for its random rounding."""


def step_of(clocks: kg.Tensor, slot: int) -> kg.Value:
    """The number of the current step, from 1."""
    return clocks.get(slot, 0, fill=0)


def unpacked(settings: kg.Tensor, count: int) -> list[kg.Value]:
    return [settings[n] for n in range(count)]


def average_terms(beta: float) -> tuple[float, float]:
    """On the host: `1 - beta` and `log(beta)`, which f32 would lose for a `beta` near 1."""
    return 1 - beta, math.log(max(beta, 1e-30))


def correction(log_beta: kg.Value, step: kg.Value) -> kg.Value:
    """`1 - beta ** step`."""
    return -kg.expm1(log_beta * step)


def gradient(grad: kg.Tensor, i: kg.Value, maximize: bool) -> kg.Value:
    return -grad[i].astype(kg.f32) if maximize else grad[i].astype(kg.f32)


def store(param: kg.Tensor, i: kg.Value, value: kg.Value, clocks: kg.Tensor, slot: int, stochastic: bool) -> None:
    if stochastic and param.dtype != kg.f32:
        step, low, high = [kg.bitcast(clocks.get(slot, word, fill=0), kg.u32) for word in (0, 1, 2)]
        value = rounded_at_random(value, param.dtype, word_at(i, (low, high, step, 0)))
    param[i] = value


def rounded_at_random(value: kg.Value, dtype: Any, word: kg.Value) -> kg.Value:
    """One of the two numbers of `dtype` around an f32, each as likely as it is near. `word` is a random u32."""
    dropped = 13 if dtype == kg.f16 else 16
    noise = word >> 32 - dropped
    rounded = kg.bitcast((kg.bitcast(value, kg.u32) + noise) >> dropped << dropped, kg.f32)
    if dtype == kg.f16:
        # Below its least normal number, f16 counts in units of 2^-24.
        units = kg.floor(kg.abs(value) * 2.0**24 + noise.astype(kg.f32) * 2.0**-dropped)
        rounded = kg.where(kg.abs(value) < 2.0**-14, kg.sign(value) * units * 2.0**-24, rounded)
    return kg.where(kg.isfinite(value), rounded, value)
