"""The table of scalar ops, against Python's own arithmetic."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from kgen.ir.index import variable
from kgen.ir.nodes import Node
from kgen.ir.pointwise import POINTWISE, accepts, evaluate, evaluate_host, storage_type
from kgen.ir.types import DTYPES, bf16, boolean, carrier, f16, f32, i8, i16, i32, i64, integer_range, u16, u32

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 255.9, -129.0, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, -3e38, math.inf, math.nan]


def samples(dtype):
    if dtype.kind == "f":
        return evaluate("cast", dtype, [np.float32(FLOATS)], [f32])
    low, high = integer_range(dtype)
    values = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 31, 32, 33, 64, high // 3, high}
    return np.array(sorted(v for v in values if low <= v <= high), storage_type(carrier(dtype)))


def wrap(value, dtype):
    low, high = integer_range(dtype)
    return (value - low) % (high - low + 1) + low


@pytest.mark.parametrize("op", POINTWISE)
def test_results_have_the_stated_type_at_any_rank(op):
    tried = 0
    for given, dtype in itertools.product(DTYPES.values(), repeat=2):
        types = [boolean, given, given] if op == "where" else [given] * POINTWISE[op].arity
        if accepts(op, dtype, types):
            tried += 1
            grid = [x.ravel() for x in np.meshgrid(*map(samples, types))]
            whole = evaluate(op, dtype, grid, types)
            last = evaluate(op, dtype, [x[-1, ...] for x in grid], types)
            assert whole.dtype == last.dtype == storage_type(carrier(dtype))
            assert isinstance(last, np.ndarray)
            np.testing.assert_array_equal(last, whole[-1])
    assert tried


INTEGER_MEANINGS = {
    "floordiv": lambda a, b, bits: a // b if b else 0,
    "mod": lambda a, b, bits: a % b if b else 0,
    "pow": lambda a, b, bits: pow(a, b, 2**bits) if b >= 0 else a ** (b & 1) if abs(a) == 1 else 0,
    "shl": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shr": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
    "mulhi": lambda a, b, bits: a * b >> bits,
    "popcount": lambda a, bits: (a % 2**bits).bit_count(),
    "clz": lambda a, bits: bits - (a % 2**bits).bit_length(),
}


@pytest.mark.parametrize("dtype", [i32, u32, i64], ids=str)
@pytest.mark.parametrize("op", INTEGER_MEANINGS)
def test_integer_edges(op, dtype):
    types = [dtype] * POINTWISE[op].arity
    grid = [x.ravel() for x in np.meshgrid(*map(samples, types))]
    points = zip(*(x.tolist() for x in grid), strict=True)
    expected = [wrap(INTEGER_MEANINGS[op](*point, 8 * dtype.itemsize), dtype) for point in points]
    assert evaluate(op, dtype, grid, types).tolist() == expected


@pytest.mark.parametrize("dtype", [t for t in DTYPES.values() if t.kind in "iu"], ids=str)
def test_floats_saturate_and_integers_wrap(dtype):
    low, high = integer_range(dtype)
    expected = [0 if math.isnan(x) else int(min(max(x, low), high)) for x in FLOATS]
    assert evaluate("cast", dtype, [np.float32(FLOATS)], [f32]).tolist() == expected
    assert evaluate("cast", dtype, [samples(i64)], [i64]).tolist() == [wrap(x, dtype) for x in samples(i64).tolist()]


def test_narrow_floats_round_to_nearest_even():
    assert evaluate("cast", f16, [np.float32([1.0007, 2051, 65520])], [f32]).tolist() == [1 + 2**-10, 2052, math.inf]
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(evaluate("cast", bf16, [x], [f32]), expected)


def test_bitcasts_of_narrow_types():
    assert evaluate("bitcast", u16, [np.float32([1, -2])], [f16]).tolist() == [0x3C00, 0xC000]
    assert evaluate("bitcast", i16, [np.float32([1, -2])], [bf16]).tolist() == [0x3F80, -0x4000]
    assert not accepts("bitcast", i8, [f16])


@pytest.mark.parametrize("op", ["erf", "erfc"])
def test_error_functions_are_within_one_ulp(op):
    x = np.concatenate([np.linspace(-12, 12, 4001), np.geomspace(1e-30, 1, 500), [np.inf, -np.inf]]).astype(np.float32)
    expected = np.float32([getattr(math, op)(v) for v in x.tolist()])
    np.testing.assert_array_max_ulp(evaluate(op, f32, [x], [f32]), expected, 1)
    assert np.isnan(evaluate(op, f32, [np.float32([np.nan])], [f32])).all()


def test_host_evaluation_of_a_long_chain():
    node = Node("size", i32, attrs={"expr": variable("x.shape0") * 2})
    step = Node("scalar", i32, attrs={"name": "step"})
    for _ in range(3000):
        node = Node("add", i32, (node, step))
    assert evaluate_host(node, {"x.shape0": 5, "step": -2}) == 10 - 6000
