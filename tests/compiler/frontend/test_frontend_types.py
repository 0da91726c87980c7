"""The language's types, promotion and pointwise functions, held to NumPy's answers on the oracle."""

import functools
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import kgen as kg
from tests.support.frontend_support import X, close, each, ints, ops, run, same, traced

TYPES = [np.dtype(name) for name in ("f4", "f2", "i8", "i4", "u4", "i2", "u2", "i1", "u1", "?")]


@pytest.mark.parametrize(("left", "right"), list(itertools.product(TYPES, TYPES)), ids=str)
def test_promotion_is_numpys_with_the_stated_exceptions(left, right):
    a, b = np.array([0, 1, 7, 100]).astype(left), np.array([1, 0, 3, 9]).astype(right)
    if np.uint32 in (left, right) and "i" in (left.kind, right.kind):
        with pytest.raises(kg.CompileError, match="have no common type"):
            run(each, a, b, f=operator.add)
        return
    floats = [t for t in (left, right) if t.kind == "f"]
    dtype = floats[0] if len(floats) == 1 else np.result_type(left, right)
    for f in operator.add, operator.mul, operator.lt, operator.ge, operator.ne:
        same(run(each, a, b, f=f), f(a.astype(dtype), b.astype(dtype)))
    same(run(each, a, b, f=kg.maximum), np.maximum(a, b).astype(dtype))


@pytest.mark.parametrize("dtype", TYPES[:-1], ids=str)
def test_numbers_scalars_and_extents_adapt(dtype):
    def kernel(x, n, r):
        (i,) = kg.axes(1)
        return (x[i] + 1).order(i), (x[i] + n).order(i), (x[i] + x.shape[0]).order(i), (x[i] * r).order(i)

    x = np.arange(4).astype(dtype)
    one, scalar, extent, scaled = run(kernel, x, 2, 0.5)
    same(one, x + 1), same(scalar, x + 2), same(extent, x + 4)
    same(scaled, x * 0.5, dtype if dtype.kind == "f" else np.float32)


def test_f16_and_bf16_meet_in_f32():
    result = traced(each, X.astype(np.float16), X.astype(ml_dtypes.bfloat16), f=operator.add)
    assert result.function.returns[0].dtype == kg.f32


def test_narrow_arithmetic_is_rounded_only_when_it_is_kept():
    big = np.float16([60000, 2048])
    same(run(each, big, f=lambda v: (v + v) / 2), big)
    same(run(each, big, f=lambda v: (v + v).astype(kg.f16) / 2), np.float16([np.inf, 2048]))
    pixels = ints(200, 255, dtype=np.uint8)
    same(run(each, pixels, f=lambda v: (v * 300) >> 9), [117, 149], np.uint8)
    same(run(each, pixels, f=lambda v: v + 100), pixels + 100)
    same(run(each, pixels, f=lambda v: ~v >> 1), ~pixels >> 1)


def test_bit_counts_use_the_width_of_the_type():
    x = ints(0, 1, -1, 100, dtype=np.int8)
    same(run(each, x, f=kg.popcount), [0, 1, 8, 3], np.int8)
    same(run(each, x, f=kg.clz), [8, 7, 0, 1], np.int8)
    wide = ints(65535, 40000, dtype=np.uint16)
    same(run(each, wide, wide, f=lambda a, b: kg.mulhi(a, b) // 2), (wide.astype(int) ** 2 >> 16) // 2, np.uint16)


def test_a_shift_keeps_its_left_type():
    counts = ints(31, 32, 33, dtype=np.uint32)
    same(run(each, counts, f=lambda c: 1 << c), [2**31, 0, 0], np.uint32)
    same(run(each, ints(-8, -8, 8), counts, f=operator.rshift), [-1, -1, 0], np.int32)
    same(run(each, ints(1, 1), ints(2**32 + 1, 1, dtype=np.int64), f=operator.lshift), [0, 2], np.int32)
    same(run(each, ints(-8), f=lambda v: v >> 2**40), [-1], np.int32)


def test_axes_adapt_to_u32_and_scalars_keep_all_their_bits():
    def kernel(x, y, seed, big):
        (i,) = kg.axes(1)
        return ((2 * i + 1) * x[i] ^ seed).order(i), (y[i] + (big * x.shape[0] + 1) // 2).order(i)

    x, y = ints(7, 4_000_000_000, dtype=np.uint32), ints(1, 2, dtype=np.int64)
    hashed, wide = run(kernel, x, y, 3_000_000_000, 2**40)
    same(hashed, np.uint32([1, 3]) * x ^ 3_000_000_000), same(wide, y + 2**40)


def test_numpy_scalars_keep_their_types():
    half = X.astype(np.float16)
    assert run(each, half, f=lambda v: v * np.float32(2)).dtype == np.float32
    assert run(each, ints(1, dtype=np.uint8), np.int64(2**40), f=operator.add) == 2**40 + 1
    same(run(lambda *, n: kg.zeros(n * 2 if n > 1 else 0, np.uint8), n=np.int32(2)), [0] * 4, np.uint8)


def test_comparisons_with_numbers_outside_the_type():
    x = ints(0, 2**32 - 1, dtype=np.uint32)
    same(run(each, x, f=lambda v: (v > -1) & (v < 2**40) & (v != -1) & (v == v)), [True, True])


def test_casts():
    x = np.float32([-1.9, 300.5, np.nan, 1e20])
    same(run(each, x, f=lambda v: v.astype(np.uint8)), [0, 255, 0, 255], np.uint8)
    same(run(each, x, f=lambda v: v.astype(bool)), x != 0)
    same(run(each, x, f=lambda v: kg.bitcast(v, kg.u32)), x.view(np.uint32))
    got = run(lambda: (kg.cast(-1, kg.u32), kg.cast(2.9, kg.i8), kg.bitcast(0xBF800000, kg.f32), 1e39))
    assert got == [2**32 - 1, 2, -1, np.inf]


@pytest.mark.parametrize("power", [0, 1, 2, 3, 7, 2.0, -1, -2])
def test_small_powers_are_products(power):
    close(run(each, X, power, f=operator.pow), X**power)
    kernel = functools.partial(lambda v, p: v**p, p=power)
    close(run(each, X, f=kernel), X**power)
    assert "pow" not in ops(each, X, f=kernel)


@pytest.mark.parametrize(
    "name", "abs sign floor ceil round sqrt exp exp2 expm1 log log2 log1p sin cos tan tanh isnan isinf isfinite".split()  # noqa: SIM905
)  # fmt: skip
def test_functions_agree_on_values_integers_and_numbers(name):
    ours, numpys = getattr(kg, name), getattr(np, name)
    close(run(each, np.abs(X) + 0.5, f=ours), numpys(np.abs(X) + 0.5))
    close(run(each, ints(1, 2, 9), f=ours), numpys(ints(1, 2, 9)))
    close(run(lambda *, f: f(2.5), f=ours), numpys(2.5))


def test_logic_on_values():
    first = X[0]

    def g(v):
        return kg.where((-1 < v < 1 and not v > 0) or v in (first, 9), kg.clip(v, -0.5, None), max(v, 1.2, -v))

    chosen = ((X > -1) & (X <= 0)) | (first == X)
    close(run(each, X, f=g), np.where(chosen, np.maximum(X, -0.5), np.maximum(np.abs(X), 1.2)))


@pytest.mark.parametrize(("a", "b"), list(itertools.product([-7, 0, 7], [-3, 0, 2])))
def test_integer_scalars_divide_as_numpy_does(a, b):
    with np.errstate(all="ignore"):
        want = [np.int32(a) // b, np.int32(a) % b, abs(a), min(a, b)]
    assert run(lambda a, b: (a // b, a % b, abs(a), min(a, b)), a, b) == want
    assert run(lambda *, a, b: (a // b, a % b, abs(a), min(a, b)), a=a, b=b) == want
