"""Random numbers from Philox4x32-10: a pure function of a seed, an offset and the element's index.

A call with no `seed` draws from the default stream, whose offset goes up by one each time.
"""

import math
import os
import threading
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.arrays.tracer import refreshed
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import integer_range
from kgen.ops.arguments import NUMBERS, Data, as_dtype, as_shape, broadcast_shapes, integer, op, resident
from kgen.ops.creation import Place, empty
from kgen.ops.elementwise import Function, update
from kgen.ops.shaping import reshaped
from kgen.ops.sorting import searchsorted, topk
from kgen.runtime import discovery

__all__ = ["bernoulli", "bits", "get_state", "multinomial", "normal", "randint", "seed", "set_state", "uniform"]

# The constants of Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

_SIGNIFICANT_BITS = {"f32": 24, "f16": 11, "bf16": 8}

Words = tuple[Any, ...]


def philox(counter: Words, key: Words) -> Words:
    """For kernels: four random u32 from a counter of four and a key of two."""
    c0, c1, c2, c3 = [kg.cast(word, kg.u32) for word in counter]
    k0, k1 = [kg.cast(word, kg.u32) for word in key]
    m0, m1 = _MULTIPLIERS
    # A loop over a list is always unrolled, where one over a range of this length is not.
    for _ in list(range(_ROUNDS)):
        c0, c1, c2, c3 = kg.mulhi(c2, m1) ^ c1 ^ k0, c2 * m1, kg.mulhi(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def _block(number: Any, stream: Words) -> Words:
    """The four words of a block. Neighbouring elements share one, which a thread that holds them computes once."""
    return philox((number, 0, *stream[2:]), stream[:2])


def word_at(index: Any, stream: Words) -> Any:
    """For kernels: the random u32 of one element. `stream` is the four scalars from `next_stream`."""
    a, b, c, d = _block(index // 4, stream)
    return kg.where(index % 4 < 2, kg.where(index % 2 == 0, a, b), kg.where(index % 2 == 0, c, d))


def unit_interval(word: Any, significant: int = 24) -> Any:
    """For kernels: the top bits of a u32, as an f32 in [0, 1)."""
    return (word >> (32 - significant)).astype(kg.f32) * 2.0**-significant


class _DefaultStream:
    """The seed and the next offset of the stream that calls with no seed draw from."""

    lock = threading.Lock()
    seed = int.from_bytes(os.urandom(8))
    offset = 0


def _checked_word(value: int, name: str) -> int:
    """A seed or an offset, which must fit 64 bits."""
    if isinstance(value, int) and 0 <= value < 2**64:
        return value  # Unconverted, so that a captured function's scalar stays free to change.
    if integer(value, name, 0) >= 2**64:
        raise CallArgumentError(f"{name} must be below 2**64, and is {value}")
    return int(value)


@op()
def seed(seed: int) -> None:
    """Restarts the default stream from `seed`, so that the draws which follow can be repeated."""
    set_state((seed, 0))


def get_state() -> tuple[int, int]:
    """The seed and the next offset of the default stream."""
    with _DefaultStream.lock:
        return _DefaultStream.seed, _DefaultStream.offset


@op()
def set_state(state: tuple[int, int]) -> None:
    """Resumes the default stream from what `get_state` gave."""
    checked = int(_checked_word(state[0], "seed")), int(_checked_word(state[1], "offset"))
    refreshed(lambda: _exchange_state(checked), _exchange_state)


def _exchange_state(state: tuple[int, int]) -> tuple[int, int]:
    """Sets the state of the default stream, and gives the one before."""
    with _DefaultStream.lock:
        before = _DefaultStream.seed, _DefaultStream.offset
        _DefaultStream.seed, _DefaultStream.offset = state
    return before


def next_stream(seed: int | None = None, offset: int = 0) -> Words:
    """The seed and the offset as four words, the low ones first. With no seed, those of the default stream."""
    if seed is None:
        if offset:
            raise CallArgumentError("an offset needs a seed")
        words: Words = refreshed(_advance, _retreat)
        return words
    return _words(_checked_word(seed, "seed"), _checked_word(offset, "offset"))


def _advance() -> Words:
    """Takes the next offset of the default stream."""
    with _DefaultStream.lock:
        seed, offset = _DefaultStream.seed, _DefaultStream.offset
        _DefaultStream.offset = (offset + 1) % 2**64
    return _words(seed, offset)


def _retreat(_: Words) -> None:
    """Undoes `_advance`."""
    with _DefaultStream.lock:
        _DefaultStream.offset = (_DefaultStream.offset - 1) % 2**64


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
    """Draws by Box and Muller's method, in which each pair of words gives two numbers."""
    (i,) = kg.axes(1)
    a, b, c, d = _block(i // 4, stream)
    radius = kg.sqrt(-2 * kg.log(1 - unit_interval(kg.where(i % 4 < 2, a, c))))
    angle = 2 * math.pi * unit_interval(kg.where(i % 4 < 2, b, d))
    out[i] = _rescaled(radius * kg.where(i % 2 == 0, kg.cos(angle), kg.sin(angle)), loc, scale)


@kg.kernel
def _bernoulli(out: kg.Tensor, p: float, *stream: int) -> None:
    (i,) = kg.axes(1)
    out[i] = unit_interval(word_at(i, stream)) < p


def _between(unit: Any, low: Any, high: Any) -> Any:
    return low + (high - low) * unit


def _rescaled(standard: Any, loc: Any, scale: Any) -> Any:
    return loc + scale * standard


def _is_below(_: Any, unit: Any, p: Any) -> Any:
    return unit < p


def _output(size: Any, dtype: Any, device: Place, **parameters: Data) -> tuple[Array, list[Any]]:
    """The array to fill, and the parameters as floats, or as Arrays on its device."""
    place = discovery.device(device) if device else None
    place = place or next((x.device for x in parameters.values() if type(x) is Array), discovery.current_device())
    given = [float(x) if isinstance(x, NUMBERS) else resident(x, name, place) for name, x in parameters.items()]
    shape = broadcast_shapes(*(x.shape for x in given if type(x) is Array)) if size is None else as_shape(size, "size")
    return empty(shape, dtype, device=place), given


def _fill(out: Array, given: list[Any], kernel: kg.Kernel, place: Function, stream: Words, **constants: int) -> Array:
    """Fills `out` by `kernel`.

    Parameters that are numbers go to the kernel. If any is an Array, the kernel draws standard values, which `place`
    then moves.
    """
    is_fused = Array not in map(type, given)
    kernel(out.ravel(), *(given if is_fused else (0.0, 1.0)), *stream, **constants)
    if not is_fused:
        update(place, out, *given)
    return out


def _float_output(size: Any, dtype: Any, device: Place, **parameters: Data) -> tuple[Array, list[Any]]:
    """The array and the parameters that `_output` gives, for a distribution of floats."""
    out, given = _output(size, dtype, device, **parameters)
    if out.dtype.kind != "f":
        raise CallArgumentError(f"dtype must be a float type, not {out.dtype}")
    return out, given


@op()
def bits(size: Any, *, seed: int | None = None, offset: int = 0, device: Place = None) -> Any:
    """Uniform u32 numbers, which are the generator's own output."""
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
    """Uniform numbers from `low` up to `high`, in an array of the shape `size`.

    They are `low + (high - low) * u`, where `u` is uniform in [0, 1) and has as many bits as `dtype` holds. `low` and
    `high` may be arrays. The same `seed` and `offset` give the same numbers.
    """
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
    return _fill(out, given, _normal, _rescaled, next_stream(seed, offset))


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
        update(_is_below, out, unit, chance)
        return out
    if not 0 <= chance <= 1:
        raise CallArgumentError(f"p must be between 0 and 1, not {p}")
    _bernoulli(out.ravel(), chance, *next_stream(seed, offset))
    return out


@kg.kernel
def _randint(out: kg.Tensor, low: int, last: int, *stream: int) -> None:
    """Adds a number from 0 to `last` to `low`: the top word of their count times a random integer of 64 bits."""
    (i,) = kg.axes(1)
    a, b, c, d = _block(i // 2, stream)
    high_word, low_word = kg.where(i % 2 == 0, a, c), kg.where(i % 2 == 0, b, d)
    count = kg.cast(last, kg.u32) + 1
    middle = high_word * count
    carry = middle + kg.mulhi(low_word, count) < middle
    # A count of 2^32 has wrapped to 0.
    drawn = kg.where(count == 0, high_word, kg.mulhi(high_word, count) + carry.astype(kg.u32))
    out[i] = kg.cast(low, out.dtype) + drawn.astype(out.dtype)


@op()
def randint(
    low: int,
    high: int | None = None,
    size: Any = None,
    *,
    dtype: Any = kg.i32,
    seed: int | None = None,
    offset: int = 0,
    device: Place = None,
) -> Any:
    """Uniform integers from `low` up to but not including `high`. One bound alone is `high`, and `low` is 0."""
    low, high = (0, integer(low, "high")) if high is None else (integer(low, "low"), integer(high, "high"))
    dtype = as_dtype(dtype)
    if dtype.kind not in "iu":
        raise CallArgumentError(f"dtype must be an integer type, not {dtype}")
    least, greatest = integer_range(dtype)
    if not least <= low < high <= greatest + 1 or high - low > 2**32:
        raise CallArgumentError(f"the range from {low} to {high} must hold from 1 to 2**32 numbers that fit {dtype}")
    out = empty(() if size is None else as_shape(size, "size"), dtype, device=device)
    _randint(out.ravel(), low, high - low - 1, *next_stream(seed, offset))
    return out


def _weight(weights: kg.Tensor, row: kg.Value, k: kg.Value, needed: int) -> kg.Value:
    """In a kernel: the weight of category `k` in f32, from a row that is checked to have `needed` positive ones."""
    weight = weights[row, k].astype(kg.f32)
    positive = kg.sum(kg.where((weight >= 0) & kg.isfinite(weight), (weight > 0).astype(kg.f32), -kg.inf), over=k)
    assert positive >= needed, f"weights must be finite and not negative, and each row needs {needed} above 0"
    return weight


def _speed(weights: kg.Tensor, row: kg.Value, k: kg.Value, needed: int, stream: Words) -> kg.Value:
    """In a kernel: a category's speed in an exponential race, which is how categories are drawn.

    The speed is its weight divided by an exponential random number, so its chance to be the fastest is in proportion to
    its weight.
    """
    # Half a step keeps the number away from 0 and 1, and so its logarithm from infinity and 0.
    unit = unit_interval(word_at(row * weights.shape[1] + k, stream), 23) + 2.0**-24
    speed: kg.Value = _weight(weights, row, k, needed) / -kg.log1p(-unit)
    return speed


@kg.kernel
def _speeds(weights: kg.Tensor, count: int, *stream: int) -> kg.Tensor:
    """The `_speed` of every category. The `count` fastest of a row are a draw without replacement."""
    row, k = kg.axes(2)
    return _speed(weights, row, k, count, stream).order(row, k)


@kg.kernel
def _fastest(weights: kg.Tensor, *stream: int) -> kg.Tensor:
    """One draw for each row: the category with the greatest `_speed`."""
    row, k = kg.axes(2)
    return kg.argmax(_speed(weights, row, k, 1, stream), over=k).order(row, kg.arange(1))


@kg.kernel
def _edges_and_points(weights: kg.Tensor, count: int, *stream: int) -> tuple[kg.Tensor, kg.Tensor]:
    """For each row, the running totals of its weights, and `count` uniform points below the last."""
    row, k = kg.axes(2)
    weight, n = _weight(weights, row, k, 1), kg.arange(count)
    # Sums in another order round differently, which must not leave room for a category of no weight.
    edges = kg.cummax(kg.where(weight > 0, kg.cumsum(weight, over=k), 0.0), over=k).order(row, k)
    points = unit_interval(word_at(row * count + n, stream)) * edges[row, weights.shape[1] - 1]
    return edges, points.order(row, n)


@op("weights")
def multinomial(
    weights: Data, num_samples: int, replacement: bool = False, *, seed: int | None = None, offset: int = 0
) -> Any:
    """Draws `num_samples` indices along the last dimension of `weights`, each in proportion to its weight.

    This is PyTorch's function of that name. With no `replacement`, a row gives no index twice.
    """
    count = integer(num_samples, "num_samples", 1)
    if not weights.ndim or not weights.shape[-1]:
        raise ShapeError(f"weights must be [..., categories] with some categories, not {weights.shape}")
    if not replacement and count > weights.shape[-1]:
        raise CallArgumentError(f"num_samples is {count}, and there are only {weights.shape[-1]} categories")
    rows = reshaped(weights.detach(), (math.prod(weights.shape[:-1]), weights.shape[-1]))
    stream = next_stream(seed, offset)
    if count == 1:
        drawn = _fastest(rows, *stream)
    elif replacement:
        edges, points = _edges_and_points(rows, count, *stream)
        drawn = searchsorted(edges, points, "right")
    else:
        drawn = topk(_speeds(rows, count, *stream), count).indices
    return reshaped(drawn, (*weights.shape[:-1], count))
