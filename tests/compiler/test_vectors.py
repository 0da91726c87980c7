"""Small vectors, structs, the user's own reductions, and reads at borders."""

import dataclasses
import functools
import typing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen import ops
from tests.support.frontend_support import each, ints

RNG = np.random.default_rng(0)


class Complex(typing.NamedTuple):
    re: object
    im: object

    def __add__(self, other):
        return Complex(self.re + other.re, self.im + other.im)

    def __mul__(self, other):
        if not isinstance(other, Complex):
            return NotImplemented
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __rmul__(self, scale):
        return Complex(scale * self.re, scale * self.im)

    def __neg__(self):
        return Complex(-self.re, -self.im)

    def __abs__(self):
        return kg.hypot(self.re, self.im)

    def __lt__(self, other):
        return abs(self) < abs(other)

    @property
    def angle(self):
        return kg.atan2(self.im, self.re)


@dataclasses.dataclass(frozen=True, slots=True)
class Range:
    low: object
    high: object

    def __or__(self, other):
        return Range(kg.minimum(self.low, other.low), kg.maximum(self.high, other.high))

    def __contains__(self, x):
        return self.low <= x and x <= self.high


@dataclasses.dataclass(frozen=True)
class Unit:
    x: object
    y: object

    def __post_init__(self):
        object.__setattr__(self, "length", kg.hypot(self.x, self.y))


def tracked(array):
    return kg.asarray(np.float32(array), requires_grad=True)


def test_stack_and_unstack(anywhere):
    @kg.kernel
    def shade(image):
        p, c = kg.axes(2)
        red, green, blue = kg.unstack(image[p, c] * 2, c)
        grey = kg.sum(image[p, c] * kg.stack((0.25, 0.5, 0.25), c), over=c)
        return kg.stack([blue, grey, red - green], c).order(p, c)

    image = RNG.integers(0, 99, (7, 3)).astype(np.float32)
    x, (red, green, blue) = tracked(image), image.T
    result = shade(x)
    assert_array_equal(result.detach(), np.stack([2 * blue, image @ [0.25, 0.5, 0.25], 2 * (red - green)], 1))
    result.sum().backward()
    assert_array_equal(x.grad, [[2.25, -1.5, 2.25]] * 7)
    with pytest.raises(kg.Error, match="4 items cannot be unpacked"):
        shade(np.ones((2, 4), np.float32))


@pytest.mark.parametrize("size", [4, 40])
@pytest.mark.parametrize("source", ["load", "reduction", "scan", "loop", "overwritten"])
def test_at(anywhere, source, size):
    @kg.kernel
    def look(x, ids, rounds, *, source):
        r, c, k = kg.axes(3)
        assert x.shape[1] == int(x.shape[1] ** 1.0)
        v = x[r, c]
        if source == "reduction":
            v = kg.sum(v * ids[r, k], over=k)
        elif source == "scan":
            v = kg.cumsum(v, over=c)
        elif source == "loop":
            for _ in range(rounds):
                v = v * 2 + v.at(c, 0)
        elif source == "overwritten":
            x[r, c] = 0
        return v.at(c, ids[r, k]).order(r, k), v.at(c, -1).order(r), v.at(c, (c + 1) % x.shape[1]).order(r, c)

    x, ids = RNG.integers(0, 9, (3, size), np.int32), RNG.integers(0, size, (3, 2), np.int32)
    v = {"reduction": x * ids.sum(1)[:, None], "scan": x.cumsum(1), "loop": 2 * x + x[:, :1]}.get(source, x.copy())
    for got, want in zip(
        look(x, ids, 1, source=source), [np.take_along_axis(v, ids, 1), v[:, -1], np.roll(v, -1, 1)], strict=True
    ):
        assert_array_equal(got, want)
    ids[1, 1] = size
    with pytest.raises(
        kg.BoundsError, match=f"index {size} is outside the axis c, whose extent is {size}, at r=1, k=1"
    ):
        look(x, ids, 1, source=source)


def test_a_struct_has_its_own_operators_in_branches_and_loops(anywhere):
    def orbit(c, rounds):
        z = c
        for _ in range(rounds):
            if Complex(2.0, 0.0) < z:
                return -z
            z = z * z + c
        return z

    @kg.kernel
    def escape(re, im, rounds):
        (i,) = kg.axes(1)
        z = re[i] * orbit(Complex(re[i], im[i]), rounds)
        z = kg.where(z.angle > 0, z, sum([z, 2 * z], Complex(0.0, 1.0)))
        return z.re.order(i), z.im.order(i), Unit(*z).length.order(i)

    def expected(c):
        z = c
        for _ in range(4):
            if abs(z) > 2:
                z = -z
                break
            z = z * z + c
        z *= c.real
        return z if z.imag > 0 else 3 * z + 1j

    points = np.complex64([0.3 + 0.2j, -1.1 + 0.6j, 1.2 - 0.4j, 2.5 + 0.1j])
    re, im, length = escape(points.real.copy(), points.imag.copy(), 4)
    assert_allclose(re + 1j * im, list(map(expected, points)), rtol=1e-5)
    assert_allclose(length, np.hypot(re, im), rtol=1e-6)


@pytest.mark.parametrize("size", [0, 1, 9, 700])
def test_reduce_keeps_the_order_and_gives_the_identity_of_nothing(anywhere, size):
    @kg.kernel
    def summarise(x):
        r, c = kg.axes(2)
        span = kg.reduce(lambda a, b: a | b, Range(x[r, c], x[r, c]), c, Range(99, -99))
        _, digest = kg.reduce(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (31, x[r, c]), over=(r, c), initial=(1, 0)
        )
        return (span.high - span.low).order(r), (3 in span).order(r), digest

    x = RNG.integers(-9, 9, (2, size), np.int32)
    width, holds, digest = summarise(x)
    low, high = x.min(1, initial=99), x.max(1, initial=-99)
    assert_array_equal(width, high - low)
    assert_array_equal(holds, (low <= 3) & (high >= 3))
    assert int(digest) % 2**32 == functools.reduce(lambda a, b: (a * 31 + b) % 2**32, x.ravel().tolist(), 0)


def test_the_gradient_of_a_reduction_of_structs(anywhere):
    @kg.kernel
    def product(re, im):
        (i,) = kg.axes(1)
        return kg.reduce(lambda a, b: a * b, Complex(re[i], im[i]), over=i, initial=Complex(1.0, 0.0)).re

    z = np.array([1 + 2j, 3 - 1j, -2 + 1j, 1j])
    re, im = tracked(z.real), tracked(z.imag)
    product(re, im).backward()
    assert_allclose(re.grad.numpy() - 1j * im.grad.numpy(), z.prod() / z, atol=1e-5)


@pytest.mark.parametrize("size", [0, 5, 300])
def test_scans_run_backwards(anywhere, size):
    @kg.kernel
    def from_the_end(x):
        r, t = kg.axes(2)
        latest = kg.scan(lambda a, b: b if b != 0 else a, x[r, t], over=t, reverse=True)
        return kg.cumsum(x[r, t], over=t, reverse=True).order(r, t), latest.order(r, t)

    x = RNG.integers(0, 2, (3, size)).astype(np.float32) * np.arange(size, dtype=np.float32)
    want = x.copy()
    for t in reversed(range(size - 1)):
        want[:, t] = np.where(x[:, t] != 0, x[:, t], want[:, t + 1])
    given = tracked(x)
    totals, latest = from_the_end(given)
    assert_array_equal(totals.detach(), x[:, ::-1].cumsum(1)[:, ::-1])
    assert_array_equal(latest.detach(), want)
    totals.sum().backward()
    assert_array_equal(given.grad, np.tile(np.arange(1, size + 1), (3, 1)))


@pytest.mark.parametrize(("mode", "numpys"), [("clamp", "edge"), ("wrap", "wrap"), ("reflect", "reflect")])
def test_borders(anywhere, mode, numpys):
    @kg.kernel
    def pad(x, *, mode):
        i = kg.arange(x.shape[0] + 14)
        return x.get(i - 7, mode=mode).order(i)

    for size in 1, 4:
        x = tracked(np.arange(size))
        padded = pad(x, mode=mode)
        want = np.pad(np.arange(size), 7, numpys)
        assert_array_equal(padded.detach(), want)
        padded.sum().backward()
        assert_array_equal(x.grad, np.bincount(want))
    with pytest.raises(kg.BoundsError):
        pad(np.float32([]), mode=mode)


def test_rand(anywhere):
    @kg.kernel
    def draw(seed, count):
        s, i = kg.arange(2), kg.arange(count)
        return kg.rand(seed + s, i).order(s, i), kg.rand(0, 0)

    (first, second), lone = draw(0, 4000)
    # The first word that Philox 2x32-10 gives for a key and a counter of zeros.
    assert lone == first[0] == (0xFF1DAE59 >> 8) / 2**24
    assert_array_equal(draw(1, 10)[0][0], second[:10])
    assert first.min() >= 0 and first.max() < 1 and np.histogram(first, 10, (0, 1))[0].min() > 330
    assert abs(np.corrcoef([first[1:], second[1:], first[:-1]]) - np.eye(3)).max() < 0.06


def test_pointwise_ops_take_values(anywhere):
    x = np.linspace(-3, 3, 9, dtype=np.float32)

    def mixed(v):
        return ops.add(ops.gelu(v, approximate="tanh"), ops.clip(ops.softplus(v, beta=2), max=1))

    assert_allclose(kg.kernel(each)(x, f=mixed), mixed(x), rtol=1e-5)


def test_none_is_a_constant(anywhere):
    @kg.kernel
    def shift(x, bias=None):
        (i,) = kg.axes(1)
        return (x[i] * 2 + bias[i] if bias is not None else x[i] * 2).order(i)

    x = tracked([1, 2])
    assert [shift(ints(1), b).item() for b in (None, ints(5), None)] == [2, 7, 2]
    (shift(x, None) + shift(x)).sum().backward()
    assert x.grad.tolist() == [4, 4]
    with pytest.raises(kg.CompileError, match="bias is a scalar"):
        shift(ints(1), False)


@pytest.mark.parametrize("kind", [tuple, list])
def test_several_arrays_are_not_taken_for_one(anywhere, kind):
    with pytest.raises(kg.ShapeError, match=f"is a {kind.__name__} of arrays"):
        kg.kernel(each)(kind([ints(1), ints(2)]), f=abs)
