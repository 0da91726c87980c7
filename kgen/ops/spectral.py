"""Fourier transforms: Stockham passes for lengths with small factors, and Bluestein's convolution for the rest.

A complex number is a pair of values. Each pass keeps a whole butterfly in one thread, unrolled at compile time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import ShapeError
from kgen.ops.arguments import Data, axis_of, integer, op
from kgen.ops.shaping import narrowed

Complex = tuple[Any, Any]
Signal = Callable[[Any], Complex]
"""Gives the element at a position along the transformed dimension."""

_LARGEST_RADIX = 16
"""A butterfly of more points would not fit a thread's registers."""
_LONGEST_CHIRP = 2**25
"""Beyond this length, the f32 guess in `_chirp` is too far off for its remainder to fit an i32."""


def _times(a: Complex, b: Complex) -> Complex:
    """The product of two complex numbers."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _unit(angle: kg.Value) -> Complex:
    """The point of the unit circle at an angle."""
    return kg.cos(angle), kg.sin(angle)


def _turned(z: Complex, steps: int, whole: int) -> Complex:
    """`z` turned clockwise by a constant part of a circle. Quarter turns take no arithmetic."""
    if 4 * steps % whole == 0:
        quarter_turns = z, (z[1], -z[0]), (-z[0], -z[1]), (-z[1], z[0])
        return quarter_turns[4 * steps // whole % 4]
    return _times(z, (math.cos(2 * math.pi * steps / whole), -math.sin(2 * math.pi * steps / whole)))


def _butterfly(points: list[Complex]) -> list[Complex]:
    """The transform of a few points."""
    n = len(points)
    if n == 1:
        return points
    factor = min(f for f in range(2, n + 1) if n % f == 0)
    parts = [_butterfly(points[first::factor]) for first in range(factor)]
    spectrum = []
    for k in range(n):
        step, base = divmod(k, n // factor)
        terms = [_turned(_turned(parts[p][base], p * base, n), p * step, factor) for p in range(factor)]
        spectrum.append((sum([t[0] for t in terms[1:]], terms[0][0]), sum([t[1] for t in terms[1:]], terms[0][1])))
    return spectrum


def _factors(n: int, candidates: Sequence[int]) -> list[int]:
    """Factors whose product is `n`, with as many of each candidate in turn as divide it, or else none."""
    found = []
    for factor in candidates:
        for _ in range(n.bit_length()):
            if n % factor == 0:
                found.append(factor)
                n //= factor
    return [] if n > 1 else found or [1]


def _radices(n: int) -> list[int]:
    """Few small factors whose product is `n`, or none if it has a large prime factor.

    They are about equal where that takes no more of them, since the passes of a row share one workgroup's threads.
    """
    greedy = _factors(n, range(_LARGEST_RADIX, 1, -1))
    even = [1] * len(greedy)
    for prime in _factors(n, range(2, _LARGEST_RADIX))[::-1]:
        even = sorted([even[0] * prime, *even[1:]])
    return even if max(even, default=0) <= _LARGEST_RADIX else greedy


def _twiddles(angle: kg.Value, count: int) -> dict[int, Complex]:
    """The turns by 1 to `count - 1` times `angle`. Only powers of two take a sine, and few products add error."""
    found: dict[int, Complex] = {}
    for n in range(1, count):
        low = n & -n  # The lowest bit that is set.
        found[n] = _unit(angle * n) if n == low else _times(found[low], found[n - low])
    return found


def _transform(
    signal: Signal,
    n: int,
    outer: Sequence[kg.Value],
    inner: Sequence[kg.Value],
    shape: Sequence[int],
    write: Any = None,
) -> tuple[Signal, kg.Tensor]:
    """In a kernel: the spectrum of `signal` and the tensor that holds it, by one Stockham pass for each radix of `n`.

    `outer` and `inner` are the axes before and after the transformed one, and `shape` has their extents. `write` is
    applied to each result of the last pass.
    """
    done, radices = 1, _radices(n)
    for count, radix in enumerate(radices, 1):
        group, k, part = map(kg.arange, (n // (radix * done), done, 2))
        points = [signal(group * done + k + r * (n // radix)) for r in range(radix)]
        if done > 1:
            twiddles = _twiddles(k * (-2 * math.pi / (radix * done)), radix)
            points = [points[0], *[_times(points[r], twiddles[r]) for r in range(1, radix)]]
        out = kg.empty((*shape[: len(outer)], n, *shape[len(outer) :], 2), kg.f32)
        for r, z in enumerate(_butterfly(points)):
            real, imaginary = write(z) if write and count == len(radices) else z
            out[*outer, (group * radix + r) * done + k, *inner, part] = kg.where(part == 0, real, imaginary)
        signal, done = _reader(out, outer, inner), done * radix
    return signal, out


def _reader(x: kg.Tensor, outer: Sequence[kg.Value], inner: Sequence[kg.Value]) -> Signal:
    """In a kernel: a tensor of pairs as a signal, which is 0 outside it."""
    return lambda t: (x.get(*outer, t, *inner, 0).astype(kg.f32), x.get(*outer, t, *inner, 1).astype(kg.f32))


def _chirp(t: kg.Value, n: int) -> Complex:
    """exp(-i π t² / n). The square wraps, so a float guess at its multiple of 2n is taken off before the modulo."""
    laps = (t.astype(kg.f32) * t * (0.5 / n)).astype(kg.i32)
    return _unit(((t * t - laps * (2 * n) + n) % (2 * n) - n) * (-math.pi / n))


def _swapped(z: Complex) -> Complex:
    return z[1], z[0]


def _mirrored(half: Signal, n: int) -> Signal:
    """The whole spectrum of a real signal of length `n`, from its first half."""

    def whole(t: kg.Value) -> Complex:
        (real, imaginary), (mirror_real, mirror_imaginary) = half(t), half(n - t)
        is_given, is_mirrored = 2 * t <= n, (2 * t > n) & (t < n)
        return (
            kg.where(is_given, real, kg.where(is_mirrored, mirror_real, 0.0)),
            kg.where(is_given, imaginary, kg.where(is_mirrored, -mirror_imaginary, 0.0)),
        )

    return whole


@kg.kernel(fast_math=True)
def _fft(x: kg.Tensor, *, axis: int, n: int, inverse: bool = False, holds: str = "pairs") -> kg.Tensor:
    """The transform of length `n` along `axis`, as pairs. `x` counts as 0 past its end.

    It `holds` "pairs", "reals", or as pairs the first "half" of a real signal's spectrum. Swapping the real and the
    imaginary parts, both before and after, turns a transform into its inverse.
    """
    extents = x.shape if holds == "reals" else x.shape[:-1]
    if holds == "pairs":
        assert extents[axis] == n, f"x must hold {n} pairs along axis {axis}; its shape is {x.shape}"
    outer, inner = kg.axes(axis), kg.axes(len(extents) - axis - 1)
    shape = (*extents[:axis], *extents[axis + 1 :])

    def signal(t: kg.Value) -> Complex:
        if holds == "reals":
            return x.get(*outer, t, *inner).astype(kg.f32), kg.cast(0, kg.f32)
        read = _reader(x, outer, inner)
        z = _mirrored(read, n)(t) if holds == "half" else read(t)
        return _swapped(z) if inverse else z

    def finished(z: Complex) -> Complex:
        return (z[1] * (1 / n), z[0] * (1 / n)) if inverse else z

    if _radices(n):
        return _transform(signal, n, outer, inner, shape, finished)[1]
    assert n <= _LONGEST_CHIRP, f"a length with a prime factor above 13 may be at most {_LONGEST_CHIRP}, not {n}"
    # Bluestein: the signal times a chirp, convolved with the chirp's conjugate at a length that is a power of two.
    padded = 1 << (2 * n - 2).bit_length()
    t, part = kg.arange(padded), kg.arange(2)
    cos, sin = _chirp(kg.minimum(t, padded - t), n)
    chirp = _reader(kg.where(part == 0, cos, sin).order(t, part), (), ())
    data, _ = _transform(lambda t: _times(signal(t), chirp(t)), padded, outer, inner, shape)
    response, _ = _transform(lambda t: (chirp(t)[0], -chirp(t)[1]), padded, (), (), ())
    convolved, _ = _transform(lambda t: _swapped(_times(data(t), response(t))), padded, outer, inner, shape)
    k = kg.arange(n)
    real, imaginary = finished(_times(_swapped(convolved(k)), chirp(k)))
    return (kg.where(part == 0, real, imaginary) * (1 / padded)).order(*outer, k, *inner, part)


@kg.kernel(fast_math=True)
def _real_fft(x: kg.Tensor, *, axis: int, n: int) -> kg.Tensor:
    """The first `n / 2 + 1` terms for real numbers, from a transform of half the length, which has small factors.

    The even samples are its real parts and the odd ones its imaginary parts. The spectrum of each is symmetric, which
    tells them apart again.
    """
    outer, inner, half = kg.axes(axis), kg.axes(x.ndim - axis - 1), n // 2

    def signal(t: kg.Value) -> Complex:
        return x.get(*outer, 2 * t, *inner).astype(kg.f32), x.get(*outer, 2 * t + 1, *inner).astype(kg.f32)

    packed, _ = _transform(signal, half, outer, inner, (*x.shape[:axis], *x.shape[axis + 1 :]))
    k, part = kg.arange(half + 1), kg.arange(2)
    z, mirror = packed(k % half), packed((half - k) % half)
    even, odd = (z[0] + mirror[0], z[1] - mirror[1]), (z[1] + mirror[1], mirror[0] - z[0])
    turned = _times(odd, _unit(k * (-2 * math.pi / n)))
    # The last term is real, though the sine of a rounded π is not 0.
    imaginary = kg.where(k < half, even[1] + turned[1], 0.0)
    return (0.5 * kg.where(part == 0, even[0] + turned[0], imaginary)).order(*outer, k, *inner, part)


def _checked_axis(x: Array, axis: int) -> int:
    """The dimension that `axis` names in an array of pairs."""
    if x.ndim < 2 or x.shape[-1] != 2:
        remedy = "Pass complex64, or stack the real and imaginary parts along a last dimension."
        raise ShapeError(f"x must be complex, or pairs [..., length, 2], but has the shape {x.shape}", remedy=remedy)
    return axis_of(axis, x.ndim - 1)


def _checked_length(n: int, axis: int) -> int:
    if n < 1:
        raise ShapeError(f"x has no points along axis {axis}")
    return n


def _is_complex(x: Data) -> bool:
    return not isinstance(x, Array) and np.iscomplexobj(x)


def _as_pairs(x: Data) -> Data:
    """NumPy's complex numbers viewed as pairs, since devices have no complex type. Anything else stays as it is."""
    if not _is_complex(x):
        return x
    numbers = np.asarray(x)
    return numbers[..., None].view(numbers.real.dtype)


def _as_complex(pairs: Any) -> Any:
    """The inverse of `_as_pairs`, for a result on the host."""
    return pairs.view(np.complex64)[..., 0]


@op("x")
def _complex_transform(x: Data, axis: int, inverse: bool) -> Any:
    """The transform of complex numbers, held as pairs, or its inverse."""
    axis = _checked_axis(x, axis)
    return _fft(x, axis=axis, n=_checked_length(x.shape[axis], axis), inverse=inverse)


@op()
def fft(x: Data, axis: int = -1) -> Any:
    """The discrete Fourier transform along `axis`, of any length.

    `x` is a NumPy `complex64` array, or pairs `[..., 2]` of real and imaginary parts, and the result is of the same
    kind. `axis` does not count the dimension of the pairs.
    """
    return (
        _as_complex(_complex_transform(_as_pairs(x), axis, False))
        if _is_complex(x)
        else _complex_transform(x, axis, False)
    )


@op()
def ifft(x: Data, axis: int = -1) -> Any:
    """The inverse of `fft`."""
    return (
        _as_complex(_complex_transform(_as_pairs(x), axis, True))
        if _is_complex(x)
        else _complex_transform(x, axis, True)
    )


@op("x")
def _real_transform(x: Data, n: int | None, axis: int) -> Any:
    """The first `n // 2 + 1` frequencies of `n` real numbers, which decide the rest."""
    axis = axis_of(axis, x.ndim)
    n = _checked_length(x.shape[axis], axis) if n is None else integer(n, "n", 1)
    if x.shape[axis] > n:
        x = narrowed(x, axis, 0, n)
    if n % 2 == 0 and _radices(n // 2):
        return _real_fft(x, axis=axis, n=n)
    return narrowed(_fft(x, axis=axis, n=n, holds="reals"), axis, 0, n // 2 + 1)


@op()
def rfft(x: Data, n: int | None = None, axis: int = -1) -> Any:
    """The first `n // 2 + 1` terms of the transform of real numbers, which are cut or padded with zeros to `n`.

    A `kg.Array` gives pairs, and anything else NumPy's complex numbers.
    """
    pairs = _real_transform(x, n, axis)
    return pairs if isinstance(pairs, Array) else _as_complex(pairs)


@op("x")
def _inverse_real_transform(x: Data, n: int | None, axis: int) -> Any:
    """The inverse of `_real_transform`."""
    axis = _checked_axis(x, axis)
    n = _checked_length(2 * (x.shape[axis] - 1), axis) if n is None else integer(n, "n", 1)
    return _fft(x, axis=axis, n=n, inverse=True, holds="half")[..., 0]


@op()
def irfft(x: Data, n: int | None = None, axis: int = -1) -> Any:
    """The inverse of `rfft`: `n` real numbers from complex ones or pairs. By default `n` is even."""
    return _inverse_real_transform(_as_pairs(x), n, axis)
