"""Fourier transforms: Stockham passes for lengths with small factors, and Bluestein's convolution for the rest.

A complex number is a pair of values. Each pass keeps a whole butterfly in one thread, unrolled at compile time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kgen as kg
from kgen.errors import ShapeError
from kgen.ops.arguments import Data, axis_of, op

Complex = tuple[Any, Any]
Signal = Callable[[Any], Complex]
"""Gives the element at a position along the transformed dimension."""

_LARGEST_RADIX = 16
_LONGEST_CHIRP = 2**25


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _unit(angle: kg.Value) -> Complex:
    return kg.cos(angle), kg.sin(angle)


def _turned(z: Complex, steps: int, whole: int) -> Complex:
    """`z` turned clockwise by a constant part of a circle. Quarter turns take no arithmetic."""
    if 4 * steps % whole == 0:
        return (z, (z[1], -z[0]), (-z[0], -z[1]), (-z[1], z[0]))[4 * steps // whole % 4]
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


def _radices(n: int) -> list[int]:
    """Small factors whose product is `n`, or none if it has a large prime factor."""
    found = []
    for radix in range(_LARGEST_RADIX, 1, -1):
        for _ in range(n.bit_length()):
            if n % radix == 0:
                found.append(radix)
                n //= radix
    return (found or [1]) if n == 1 else []


def _twiddles(angle: kg.Value, count: int) -> dict[int, Complex]:
    """The turns by 1 to `count - 1` times `angle`. Only powers of two take a sine, and few products add error."""
    found: dict[int, Complex] = {}
    for n in range(1, count):
        low = n & -n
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
    """The spectrum, and the tensor that holds it. `shape` gives the extents of `outer` and `inner`."""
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
    return lambda t: (x.get(*outer, t, *inner, 0).astype(kg.f32), x.get(*outer, t, *inner, 1).astype(kg.f32))


def _chirp(t: kg.Value, n: int) -> Complex:
    """exp(-i π t² / n). The square wraps, so a float guess at its multiple of 2n is taken off before the modulo."""
    laps = (t.astype(kg.f32) * t * (0.5 / n)).astype(kg.i32)
    return _unit(((t * t - laps * (2 * n) + n) % (2 * n) - n) * (-math.pi / n))


@kg.kernel(fast_math=True)
def _fft(x: kg.Tensor, *, axis: int, n: int, inverse: bool = False) -> kg.Tensor:
    """Swapping the real and imaginary parts, both before and after, turns a transform into its inverse."""
    assert x.shape[axis] == n and x.shape[-1] == 2, f"x must hold {n} pairs along axis {axis}; its shape is {x.shape}"
    outer, inner = kg.axes(axis), kg.axes(x.ndim - axis - 2)
    shape, read = (*x.shape[:axis], *x.shape[axis + 1 : -1]), _reader(x, outer, inner)

    def signal(t: kg.Value) -> Complex:
        return read(t)[::-1] if inverse else read(t)

    def finished(z: Complex) -> Complex:
        return (z[1] * (1 / n), z[0] * (1 / n)) if inverse else z

    if _radices(n):
        return _transform(signal, n, outer, inner, shape, finished)[1]
    assert n <= _LONGEST_CHIRP, f"a length with a prime factor above 13 may be at most {_LONGEST_CHIRP}, not {n}"
    padded = 1 << (2 * n - 2).bit_length()
    t = kg.arange(padded)
    cos, sin = _chirp(kg.minimum(t, padded - t), n)
    chirp = _reader(kg.where((part := kg.arange(2)) == 0, cos, sin).order(t, part), (), ())
    data, _ = _transform(lambda t: _times(signal(t), chirp(t)), padded, outer, inner, shape)
    response, _ = _transform(lambda t: (chirp(t)[0], -chirp(t)[1]), padded, (), (), ())
    convolved, _ = _transform(lambda t: _times(data(t), response(t))[::-1], padded, outer, inner, shape)
    k = kg.arange(n)
    real, imaginary = finished(_times(convolved(k)[::-1], chirp(k)))
    return (kg.where(part == 0, real, imaginary) * (1 / padded)).order(*outer, k, *inner, part)


def _on_pairs(x: Data, axis: int, inverse: bool) -> Any:
    if x.ndim < 2 or x.shape[-1] != 2:
        remedy = "Pass complex64, or stack the real and imaginary parts along a last dimension."
        raise ShapeError(f"x must be complex, or pairs [..., length, 2], but has the shape {x.shape}", remedy=remedy)
    axis = axis_of(axis, x.ndim - 1)
    if not x.shape[axis]:
        raise ShapeError(f"x has no points along axis {axis}")
    return _fft(x, axis=axis, n=x.shape[axis], inverse=inverse)


def _taking_complex(on_pairs: Callable[..., Any]) -> Callable[..., Any]:
    """Devices have no complex type, so NumPy's complex numbers are viewed as pairs."""

    @functools.wraps(on_pairs)
    def call(x: Data, axis: int = -1) -> Any:
        if isinstance(x, kg.Array) or not np.iscomplexobj(x):
            return on_pairs(x, axis)
        numbers = np.asarray(x)
        return on_pairs(numbers[..., None].view(numbers.real.dtype), axis).view(np.complex64)[..., 0]

    return op()(call)


@_taking_complex
@op("x")
def fft(x: Data, axis: int = -1) -> Any:
    """The discrete Fourier transform, of any length. `x` is complex, or pairs, whose dimension `axis` doesn't count."""
    return _on_pairs(x, axis, False)


@_taking_complex
@op("x")
def ifft(x: Data, axis: int = -1) -> Any:
    """The inverse of `fft`."""
    return _on_pairs(x, axis, True)
