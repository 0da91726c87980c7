"""Random numbers from Philox4x32-10: a pure function of a seed, an offset and the element's index.

A call with no `seed` draws from the default stream, whose offset goes up by one each time.
"""

import math
import os
import threading
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.arrays.tracer import recorder, refreshed
from kgen.errors import CallArgumentError, CompileError
from kgen.ops.arguments import NUMBERS, Data, as_shape, broadcast_shapes, integer, op, resident
from kgen.ops.creation import Place, empty
from kgen.ops.elementwise import Function, update
from kgen.runtime import discovery

__all__ = ["bernoulli", "bits", "get_state", "normal", "seed", "set_state", "uniform"]

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SIGNIFICANT_BITS = {"f32": 24, "f16": 11, "bf16": 8}

Words = tuple[Any, ...]


def philox(counter: Words, key: Words) -> Words:
    """For kernels: four random u32 from a counter of four and a key of two."""
    c0, c1, c2, c3 = [kg.cast(word, kg.u32) for word in counter]
    k0, k1 = [kg.cast(word, kg.u32) for word in key]
    m0, m1 = _MULTIPLIERS
    for _ in (None,) * 10:
        c0, c1, c2, c3 = kg.mulhi(c2, m1) ^ c1 ^ k0, c2 * m1, kg.mulhi(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def _block(index: Any, stream: Words) -> Words:
    """Four neighbouring elements share a block, which a thread that holds them computes once."""
    return philox((index // 4, 0, *stream[2:]), stream[:2])


def word_at(index: Any, stream: Words) -> Any:
    """For kernels: the random u32 of one element. `stream` is the four scalars from `next_stream`."""
    a, b, c, d = _block(index, stream)
    return kg.where(index % 4 < 2, kg.where(index % 2 == 0, a, b), kg.where(index % 2 == 0, c, d))


def unit_interval(word: Any, significant: int = 24) -> Any:
    """For kernels: the top bits of a u32, as an f32 in [0, 1)."""
    return (word >> 32 - significant).astype(kg.f32) * 2.0**-significant


class _Default:
    lock = threading.Lock()
    seed = int.from_bytes(os.urandom(8))
    offset = 0


def _checked(value: int, name: str) -> int:
    if isinstance(value, int) and 0 <= value < 2**64:
        return value  # Unconverted, so that a captured function's scalar stays free to change.
    if integer(value, name, 0) >= 2**64:
        raise CallArgumentError(f"{name} must be below 2**64, and is {value}")
    return int(value)


@op()
def seed(seed: int) -> None:
    """Restarts the default stream."""
    set_state((seed, 0))


def get_state() -> tuple[int, int]:
    """The seed and the next offset of the default stream."""
    with _Default.lock:
        return _Default.seed, _Default.offset


@op()
def set_state(state: tuple[int, int]) -> None:
    """Takes what `get_state` gave."""
    checked = int(_checked(state[0], "seed")), int(_checked(state[1], "offset"))
    refreshed(lambda: _exchange_state(checked), _exchange_state)


def _exchange_state(state: tuple[int, int]) -> tuple[int, int]:
    with _Default.lock:
        before, (_Default.seed, _Default.offset) = (_Default.seed, _Default.offset), state
    return before


def next_stream(seed: int | None = None, offset: int = 0) -> Words:
    """The seed and the offset as four words, the low ones first. With no seed, those of the default stream."""
    if seed is None:
        if offset:
            raise CallArgumentError("an offset needs a seed")
        if recorder.get():
            remedy = "Give it a seed, or pass the random numbers in as an argument."
            raise CompileError("a bundle has no default stream, and would repeat one draw", remedy=remedy)
        words: Words = refreshed(_draw, _draw_back)
        return words
    return _words(_checked(seed, "seed"), _checked(offset, "offset"))


def _draw() -> Words:
    with _Default.lock:
        seed, offset = _Default.seed, _Default.offset
        _Default.offset = (offset + 1) % 2**64
    return _words(seed, offset)


def _draw_back(_: Words) -> None:
    with _Default.lock:
        _Default.offset = (_Default.offset - 1) % 2**64


def _words(seed: int, offset: int) -> Words:
    return seed % 2**32, seed >> 32, offset % 2**32, offset >> 32


@kg.kernel
def _bits(out: kg.Tensor, *stream: int) -> None:
    (i,) = kg.axes(1)
    out[i] = word_at(i, stream)


@kg.kernel
def _uniform(out: kg.Tensor, low: float, high: float, *stream: int, significant: int) -> None:
    (i,) = kg.axes(1)
    out[i] = _between(unit_interval(word_at(i, stream), significant), low, high)


@kg.kernel
def _normal(out: kg.Tensor, loc: float, scale: float, *stream: int) -> None:
    """Box and Muller's method: each pair of words gives two numbers."""
    (i,) = kg.axes(1)
    a, b, c, d = _block(i, stream)
    radius = kg.sqrt(-2 * kg.log(1 - unit_interval(kg.where(i % 4 < 2, a, c))))
    angle = 2 * math.pi * unit_interval(kg.where(i % 4 < 2, b, d))
    out[i] = _stretched(radius * kg.where(i % 2 == 0, kg.cos(angle), kg.sin(angle)), loc, scale)


@kg.kernel
def _bernoulli(out: kg.Tensor, p: float, *stream: int) -> None:
    (i,) = kg.axes(1)
    out[i] = unit_interval(word_at(i, stream)) < p


def _between(unit: Any, low: Any, high: Any) -> Any:
    return low + (high - low) * unit


def _stretched(standard: Any, loc: Any, scale: Any) -> Any:
    return loc + scale * standard


def _drawn(_: Any, unit: Any, p: Any) -> Any:
    return unit < p


def _output(size: Any, dtype: Any, device: Place, **parameters: Data) -> tuple[Array, list[Any]]:
    """The array to fill, and the parameters as floats, or as Arrays on its device."""
    place = discovery.device(device) if device else None
    place = place or next((x.device for x in parameters.values() if type(x) is Array), discovery.current_device())
    given = [float(x) if isinstance(x, NUMBERS) else resident(x, name, place) for name, x in parameters.items()]
    shape = broadcast_shapes(*(x.shape for x in given if type(x) is Array)) if size is None else as_shape(size, "size")
    return empty(shape, dtype, device=place), given


def _fill(out: Array, given: list[Any], kernel: kg.Kernel, place: Function, stream: Words, **constants: int) -> Array:
    """Numbers for parameters go to the kernel. With Arrays, it draws standard values, which `place` then moves."""
    is_fused = Array not in map(type, given)
    kernel(out.ravel(), *(given if is_fused else (0.0, 1.0)), *stream, **constants)
    if not is_fused:
        update(place, out, *given)
    return out


def _float_output(size: Any, dtype: Any, device: Place, **parameters: Data) -> tuple[Array, list[Any]]:
    out, given = _output(size, dtype, device, **parameters)
    if out.dtype.kind != "f":
        raise CallArgumentError(f"dtype must be a float type, not {out.dtype}")
    return out, given


@op()
def bits(size: Any, *, seed: int | None = None, offset: int = 0, device: Place = None) -> Any:
    """Uniform u32: the stream itself."""
    out = empty(size, kg.u32, device=device)
    _bits(out.ravel(), *next_stream(seed, offset))
    return out


@op()
def uniform(
    low: Data = 0.0,
    high: Data = 1.0,
    size: Any = None,
    *,
    dtype: Any = kg.f32,
    seed: int | None = None,
    offset: int = 0,
    device: Place = None,
) -> Any:
    """`low + (high - low) * u`, where `u` is uniform in [0, 1) and has as many bits as `dtype` holds."""
    out, given = _float_output(size, dtype, device, low=low, high=high)
    significant = _SIGNIFICANT_BITS[out.dtype.name]
    return _fill(out, given, _uniform, _between, next_stream(seed, offset), significant=significant)


@op()
def normal(
    loc: Data = 0.0,
    scale: Data = 1.0,
    size: Any = None,
    *,
    dtype: Any = kg.f32,
    seed: int | None = None,
    offset: int = 0,
    device: Place = None,
) -> Any:
    """Normal numbers with the mean `loc` and the standard deviation `scale`."""
    out, given = _float_output(size, dtype, device, loc=loc, scale=scale)
    if type(given[1]) is float and not given[1] >= 0:
        raise CallArgumentError(f"scale must be at least 0, not {scale}")
    return _fill(out, given, _normal, _stretched, next_stream(seed, offset))


@op()
def bernoulli(
    p: Data = 0.5,
    size: Any = None,
    *,
    dtype: Any = kg.bool,
    seed: int | None = None,
    offset: int = 0,
    device: Place = None,
) -> Any:
    """1 with the probability `p`, else 0: whether the f32 that `uniform` gives is below `p`."""
    out, (chance,) = _output(size, dtype, device, p=p)
    if type(chance) is Array:
        unit = uniform(size=out.shape, seed=seed, offset=offset, device=out.device)
        update(_drawn, out, unit, chance)
        return out
    if not 0 <= chance <= 1:
        raise CallArgumentError(f"p must be between 0 and 1, not {p}")
    _bernoulli(out.ravel(), chance, *next_stream(seed, offset))
    return out
