"""The less common functions: their definitions against Python's own, and their derivatives against differences."""

import math

import numpy as np
import pytest

import kgen as kg
from tests.support.frontend_support import each, ints, run, same

pytestmark = pytest.mark.usefixtures("on_the_oracle")

UNIT, WIDE, ABOVE_ONE = [-0.9, -0.3, 0.01, 0.6], [-3.4, -0.7, 0.2, 1.3, 7.6], [1.2, 3.0, 40.0]
POINTS = {
    "asin": UNIT, "acos": UNIT, "atanh": UNIT, "atan": WIDE, "sinh": WIDE, "cosh": WIDE, "asinh": WIDE, "trunc": WIDE,
    "lgamma": WIDE, "acosh": ABOVE_ONE, "log10": ABOVE_ONE, "hypot": WIDE, "copysign": WIDE, "fmod": WIDE,
}  # fmt: skip
SECOND = [-1.45, 0.55, 2.15, -0.85, 3.05]


@pytest.mark.parametrize("name", POINTS)
def test_values_and_slopes(name):
    exact = np.vectorize(lambda *numbers: float(getattr(math, name)(*map(float, numbers))))
    points = np.float32([POINTS[name], SECOND] if name in ("hypot", "copysign", "fmod") else [POINTS[name]])
    arrays = [kg.asarray(row, requires_grad=True) for row in points]
    result = kg.kernel(each)(*arrays, f=getattr(kg, name))
    np.testing.assert_allclose(result.detach().numpy(), exact(*points), rtol=1e-6)
    result.sum().backward()
    for array, step in zip(arrays, np.eye(len(points))[:, :, None] * 1e-6, strict=True):
        slope = (exact(*(points + step)) - exact(*(points - step))) / 2e-6
        np.testing.assert_allclose(array.grad.numpy(), slope, rtol=1e-5, atol=1e-6)


def test_erfinv_undoes_erf():
    points = np.float32([*UNIT, 1e-20, 0.9999])
    x = kg.asarray(points, requires_grad=True)
    y = kg.kernel(each)(x, f=kg.erfinv)
    y.sum().backward()
    found = y.detach().numpy()
    np.testing.assert_allclose(np.vectorize(math.erf)(found), points, rtol=2e-7)
    np.testing.assert_allclose(np.vectorize(math.erfc)(abs(found)), 1 - abs(points), rtol=2e-6)
    np.testing.assert_allclose(x.grad.numpy(), math.sqrt(math.pi) / 2 * np.exp(found**2), rtol=1e-5)
    same(run(each, np.float32([-1, 0, 1, 2]), f=kg.erfinv), np.float32([-np.inf, 0, np.inf, np.nan]))


def test_integer_functions():
    same(run(each, ints(0, 1, 12, -(2**31)), f=kg.ctz), ints(32, 0, 2, 31))
    same(run(each, ints(0, 1, 128, dtype=np.uint8), f=kg.ctz), ints(8, 0, 7, dtype=np.uint8))
    same(run(each, ints(7, -7, 7, 7), ints(3, 3, -3, 0), f=kg.fmod), ints(1, -1, 1, 0))
    same(run(each, ints(3), f=lambda x: kg.trunc(x) + kg.fmod(-7, 3) + kg.trunc(2)), ints(4))
