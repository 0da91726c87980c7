"""The meaning of the language, held to NumPy's answers on the oracle, and the form of the IR that it gives."""

import collections
import functools
import itertools
import math
import operator
import time
import types
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen.compiler.frontend import Builder, ScalarArgument, TensorArgument, constant_key, infer_arguments, trace
from kgen.compiler.frontend.promotion import as_dtype
from kgen.ir.nodes import walk
from kgen.ir.tensor import carried, extent_symbol
from kgen.ir.verify import verify_function
from kgen.runtime import oracle

RNG = np.random.default_rng(0)
X = RNG.standard_normal(11).astype(np.float32)
A = RNG.standard_normal((5, 7)).astype(np.float32)


def traced(fn, *args, **constants):
    arguments, extents = [], {}
    for name, arg in zip([*fn.__code__.co_varnames[: fn.__code__.co_argcount], "p", "q", "r"], args, strict=False):
        if isinstance(arg, np.ndarray):
            arguments.append(TensorArgument(name, as_dtype(arg.dtype), arg.ndim))
            extents.update((extent_symbol(name, n), size) for n, size in enumerate(arg.shape))
        elif isinstance(arg, np.generic):
            arguments.append(ScalarArgument(name, "f" if arg.dtype.kind == "f" else "i", as_dtype(arg.dtype)))
        else:
            arguments.append(ScalarArgument(name, type(arg).__name__[0]))
    result = trace(fn, arguments, constants, extents)
    verify_function(result.function)
    return result


def run(fn, *args, chunk=3, **constants):
    result = traced(fn, *args, **constants)
    outputs = oracle.run(result.function, args, chunk)
    return outputs[0] if result.single else outputs


def ops(fn, *args, **constants):
    return collections.Counter(node.op for node in walk(traced(fn, *args, **constants).function.body))


def each(*tensors, f):
    (i,) = kg.axes(1)
    return f(*(x[i] if isinstance(x, kg.Tensor) else x for x in tensors)).order(i)


def same(got, want, dtype=None):
    assert_array_equal(got, want)
    assert got.dtype == (dtype or np.asarray(want).dtype)


def close(got, want):
    assert_allclose(got, want, rtol=2e-5, atol=2e-6)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


# Types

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


# Memory


def test_loads():
    def kernel(a, ids):
        i, c = kg.axes(2)
        return a[-1, c].order(c), a[ids[i], c].order(c, i), a.get(-1, c, fill=7).order(c), a[0, -2]

    last, gathered, outside, one = run(kernel, A, ints(4, 0, 4, dtype=np.uint8))
    same(last, A[-1]), same(gathered, A[[4, 0, 4]].T), same(outside, np.full(7, 7), np.float32), same(one, A[0, -2])


def test_a_wide_index_does_not_wrap_into_range():
    def kernel(x, ids):
        (i,) = kg.axes(1)
        return x.get(ids[i], fill=-1).order(i)

    same(run(kernel, X, ints(2**32, 1, -(2**32), dtype=np.int64)), [-1, X[1], -1], np.float32)


def test_order_merges_and_broadcasts():
    def kernel(a):
        r, c = kg.axes(2)
        return a[r, c].order((c, r)), a[r, c].order(r, kg.arange(2), (), c)

    flat, wide = run(kernel, A)
    same(flat, A.T.ravel()), same(wide, np.broadcast_to(A[:, None, None], (5, 2, 1, 7)))


def test_an_axis_may_get_its_extent_after_its_first_use():
    def kernel(x):
        i, j = kg.axes(2)
        shifted, middle = x.get(i - 1).order(i), kg.mean(i, over=i)
        copied = (shifted[i] + shifted[j]).order((i, j))
        return copied, (x[i] - middle).order(i), 1 if shifted.shape[0] == 11 else 0

    copied, centred, flag = run(kernel, X)
    shifted = np.r_[0, X[:-1]]
    close(copied, np.add.outer(shifted, shifted).ravel()), close(centred, X - 5), close(flag, 1)
    with pytest.raises(kg.CompileError, match="the axis i has no extent"):
        run(lambda: (i := kg.axes(1)[0]).order(i)[i].order(i))


def test_a_load_is_a_snapshot():
    def kernel(x):
        i = kg.arange(x.shape[0] - 1)
        before = x[i]
        x[i + 1] = x[i] + x[i + 1]
        x[i] *= 2
        return before.order(i), x[i].order(i)

    x = np.float32([1, 2, 3, 4])
    before, after = run(kernel, x)
    assert (list(before), list(after), list(x)) == ([1, 2, 3], [2, 6, 10], [2, 6, 10, 7])


@pytest.mark.parametrize(("op", "ufunc"), [("add", np.add), ("min", np.minimum), ("max", np.maximum)])
def test_scatter(op, ufunc):
    def kernel(ids, x):
        (i,) = kg.axes(1)
        out = kg.zeros(3, kg.f32)
        kg.scatter(out, (ids[i],), x[i], op=op, where=ids[i] < 3)
        out[ids[i] % 3] -= 1
        return out

    ids, want = RNG.integers(0, 5, 11, np.int32), np.zeros(3, np.float32)
    ufunc.at(want, ids[ids < 3], X[ids < 3])
    np.subtract.at(want, ids % 3, 1)
    close(run(kernel, ids, X), want)


def test_extents_from_scalars():
    def kernel(x, stride, count):
        i = kg.arange(kg.minimum((x.shape[0] + stride - 1) // stride, count))
        return x[i * stride].order(i)

    for stride, count in (3, 9), (2, 2), (1, -4):
        same(run(kernel, X, stride, count), X[::stride][: max(count, 0)])
    assert traced(kernel, X, 3, 9).pinned == {}


def test_a_0d_tensor_is_a_value():
    same(run(lambda s: s * s[()], np.array(3, np.int32)), 9, np.int32)


# Reductions and scans


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1", "u4", "?"])
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"])
def test_reductions(name, dtype):
    def kernel(a, *, f):
        r, c = kg.axes(2)
        return f(a[r, c], over=c).order(r), f(a[r, c], (r, c))

    a = ints([2, 0, 2, 1], [1, 2, 1, 2]).astype(dtype)
    rows, whole = run(kernel, a, f=getattr(kg, name))
    want = getattr(np, name)(a, axis=1)
    narrowed = {"f": np.float32, "i": np.int32, "u": a.dtype}[want.dtype.kind] if want.itemsize == 8 else want.dtype
    same(rows, want, narrowed), same(whole, getattr(np, name)(a), narrowed)


def test_reductions_over_nothing():
    def kernel(x):
        (i,) = kg.axes(1)
        return [f(x[i], over=i) for f in (kg.sum, kg.prod, kg.max, kg.min, kg.argmax, kg.mean)]

    assert_array_equal(run(kernel, X[:0]), [0, 1, -np.inf, np.inf, 0, np.nan])
    assert_array_equal(run(kernel, ints(dtype=np.int8)), [0, 1, -128, 127, 0, np.nan])


def test_the_count_of_a_mean_does_not_overflow():
    def kernel(x):
        return kg.cast(x.shape[0] * x.shape[0], kg.f32), x.shape[0] * x.shape[0] > 2**31

    assert run(kernel, np.broadcast_to(X[0], 2**16)) == [2.0**32, True]


def test_scans():
    def kernel(a, b):
        (t,) = kg.axes(1)
        _, state = kg.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a[t], b[t]), over=t)
        plain = kg.cumsum(b[t] > 0, over=t), kg.cumprod(a[t], over=t), kg.cummax(a[t], over=t)
        return [v.order(t) for v in (state, *plain, kg.scan(kg.minimum, a[t] * b[0], t))]

    b = X[::-1].copy()
    state, count, product, peak, least = run(kernel, X, b)
    close(state, list(itertools.accumulate(zip(X, b, strict=True), lambda s, p: s * p[0] + p[1], initial=0))[1:])
    same(count, np.cumsum(b > 0), np.int32), close(product, np.cumprod(X)), same(peak, np.maximum.accumulate(X))
    same(least, np.minimum.accumulate(X * b[0]))


def test_a_scan_that_adds_bools_counts_them():
    def kernel(x):
        (t,) = kg.axes(1)
        return kg.scan(operator.add, x[t] > 0, over=t).order(t)

    same(run(kernel, X), np.cumsum(X > 0), np.int32)


def test_a_segmented_scan_keeps_its_flags():
    def kernel(heads, x, cap):
        def combine(a, b):
            return a[0] | b[0], kg.minimum(kg.where(~b[0], a[1], 0) + b[1], cap[0])

        (t,) = kg.axes(1)
        return kg.scan(combine, (heads[t], x[t]), over=t)[1].order(t)

    same(run(kernel, np.array([1, 0, 0, 1, 0], bool), ints(1, 2, 3, 4, 1), ints(5)), [1, 3, 5, 4, 5], np.int32)


# Loops


def test_binary_search():
    def kernel(table, x):
        (i,) = kg.axes(1)
        low, high = 0, table.shape[0]
        while low < high:
            middle = (low + high) // 2
            below = table[middle] < x[i]
            low, high = kg.where(below, middle + 1, low), kg.where(below, high, middle)
        return low.order(i)

    table = np.sort(A.ravel())
    same(run(kernel, table, X), np.searchsorted(table, X), np.int32)
    assert traced(kernel, table, X).pinned == {}


def test_nested_while_loops():
    def kernel(x):
        (i,) = kg.axes(1)
        n, steps = x[i], 0
        while n > 1:
            while n % 2 == 0:
                n, steps = n // 2, steps + 1
            steps += n > 1
            n = kg.where(n > 1, 3 * n + 1, n)
        return steps.order(i)

    same(run(kernel, ints(1, 6, 27)), [0, 8, 111], np.int32)


@pytest.mark.parametrize("chunk", [1, 2, 100])
def test_tiles_with_loaded_bounds(chunk):
    def kernel(starts, columns, values, x):
        row = kg.arange(starts.shape[0] - 1)
        total, peak, transposed = 0, -kg.inf, kg.zeros(x.shape, kg.f32)
        for j in kg.tiles(starts[row], starts[row + 1]):
            total += kg.sum(values[j] * x[columns[j]], over=j)
            peak = kg.maximum(peak, kg.max(values[j], over=j))
            transposed[columns[j]] += values[j] * x[row]
        return total.order(row), peak.order(row), transposed

    dense = np.float32([[1, 0, 2], [0, 0, 0], [3, 4, 5]])
    args = ints(0, 2, 2, 5), ints(0, 2, 0, 1, 2), np.float32([1, 2, 3, 4, 5]), X[:3]
    total, peak, transposed = run(kernel, *args, chunk=chunk)
    close(total, dense @ X[:3]), close(peak, [2, -np.inf, 5]), close(transposed, X[:3] @ dense)


@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_absent_positions_are_not_reduced_along_any_axis(chunk):
    def kernel(a):
        i = kg.arange(a.shape[0])
        sums, means = kg.zeros(a.shape[0], kg.f32), kg.zeros(a.shape[0], kg.f32)
        for j in kg.tiles(i + 1):
            sums[j] = kg.sum(a[i, j], over=i)
            means[j] = kg.mean(a[i, j], over=i)
        return sums, means

    sums, means = run(kernel, A, chunk=chunk)
    close(sums, np.tril(A).sum(0)[:5]), close(means, np.tril(A).sum(0)[:5] / np.arange(5, 0, -1))


def test_nested_tiles():
    def kernel(x):
        total = 0.0
        for j in kg.tiles(x.shape[0]):
            inner = 0.0
            for k in kg.tiles(j):
                inner += kg.sum(x[k], over=k)
            total += kg.sum(inner * x[j], over=j)
        return total

    close(run(kernel, X), np.tril(np.outer(X, X), -1).sum())


def test_a_range_whose_bounds_have_axes():
    def kernel(counts):
        (i,) = kg.axes(1)
        total, seen = 0, kg.zeros(4, kg.i32)
        for t in range(counts[i], 0, -1):
            total += t
            seen[t] += 1
        return total.order(i), seen

    total, seen = run(kernel, ints(3, 0, 2, dtype=np.uint32))
    assert (list(total), list(seen)) == ([6, 0, 3], [0, 2, 2, 1])


def test_loads_are_not_shared_across_the_rounds_of_a_loop():
    def kernel(x, steps):
        (i,) = kg.axes(1)
        first = x[i]
        for _ in range(steps):
            x[i] = x[i] * 2
        return (x[i] + first).order(i)

    close(run(kernel, X.copy(), 3), 9 * X)


class Pair(NamedTuple):
    a: object
    b: object


def carrying(x, steps, *, literal):
    (i,) = kg.axes(1)
    late, later, pair, items, table, count = 0, 0, Pair(x[i], 1), [1, [x[i], 0]], {"k": 0.0}, 0
    scratch = x

    def bump():
        nonlocal count
        count += 2

    for t in range(steps if literal is None else literal):
        later, late = late, x[i] * t
        pair = Pair(pair.b, pair.a + 2.0**-t)
        items[1][1] += items[1][0]
        table["k"] += later
        scratch = [0]
        scratch.append(t)
        scratch[0] += scratch[1]
        bump()
    return [(v + 0 * x[i]).order(i) for v in (later, *pair, items[1][1], table["k"], count)]


@pytest.mark.parametrize("steps", [0, 1, 5, 12])
def test_a_loop_carries_whatever_it_assigns(steps):
    late = later = a = total = table = np.zeros(11)
    a, b = X, 1 + late
    for t in range(steps):
        later, late, a, b, total = late, X * t, b, a + 2.0**-t, total + X
        table = table + later
    for literal in None, steps:
        close(run(carrying, X, steps, literal=literal), [later, a, b, total, table, np.full(11, 2 * steps)])
    assert ops(carrying, X, steps, literal=steps)["range"] == (steps > 8)


def test_a_list_that_is_rebound_and_changed_in_place():
    def kernel(n):
        state = [0, 1]
        for _ in range(n):
            state[0] += state[1]
            state = state[::-1]
        return state

    assert run(kernel, 10) == [55, 89]


def test_what_a_loop_does_not_need_is_not_carried():
    def kernel(a, steps):
        r, c = kg.axes(2)
        v = a[r, c]
        total = kg.sum(v, over=(r, c))
        for _ in range(steps):
            v = a[r, 0] * total
            total = kg.max(v, over=r)
        return total

    (loop,) = (node for node in walk(traced(kernel, A, 2).function.body) if node.op == "range")
    assert [param.name for param in carried(loop)] == ["total"] and not loop.axes


def test_an_index_that_a_loop_changes_binds_no_extent():
    def kernel(x, jumps, steps):
        (i,) = kg.axes(1)
        where = i
        for _ in range(steps):
            where = jumps[where]
        return (x[i] * 0 + where).order(i)

    close(run(kernel, X[:2], ints(1, 2, 0), 2), [2, 0])


WEIGHTS = tuple(range(1, 13))


def indexes_a_tuple(x):
    total = 0
    for t in range(12):
        total += WEIGHTS[t] * x[0]
    return total


def branches(x):
    total = 0
    for t in range(20):
        if t == 12:
            break
        total += (t + 1) * x[0]
    return total


def appends(x):
    terms = []
    for t in range(12):
        terms.append((t + 1) * x[0])
    return sum(terms)


def needs_the_result(x):
    size, value = 0, 0.0
    for t in range(12):
        size, value = size + t + 1, x[0]
    return kg.sum(value, over=kg.arange(size))


def bounds_an_inner_loop(x):
    total = 0
    for t in range(12):
        for s in range(t, t + 1):
            total += WEIGHTS[s] * x[0]
    return total


def rebinds_a_tensor(x):
    i, y = kg.arange(1), kg.zeros(1, kg.f32)
    for t in range(12):
        y = (y[i] + (t + 1) * x[0]).order(i)
    return y[0]


def calls_plain_python(x):
    product = 1
    for k in range(1, 20):
        product *= k
    return product // math.factorial(19) * 78 * x[0]


@pytest.mark.parametrize(
    "kernel",
    [indexes_a_tuple, branches, appends, needs_the_result, bounds_an_inner_loop, rebinds_a_tensor, calls_plain_python],
)
def test_a_literal_range_is_unrolled_when_it_must_be(kernel):
    close(run(kernel, X), 78 * X[0])
    assert "range" not in ops(kernel, X)


@pytest.mark.parametrize("rounds", [3, 10])
def test_a_counter_never_counts_from_the_end(rounds):
    def kernel(x):
        total = 0
        for t in range(rounds):
            total += x[t - 1]
        return total

    with pytest.raises(kg.BoundsError):
        run(kernel, X)


def test_a_while_over_extents_is_unrolled_when_it_must_be():
    def kernel(x):
        width = x.shape[0]
        while width > 1:
            i = kg.arange(width // 2)
            x[i] += x[i + width // 2]
            width //= 2
        return x[0]

    close(run(kernel, X[:8].copy()), X[:8].sum())
    assert traced(kernel, X[:8]).pinned == {"x.shape0": 8}


# Python at compile time


@kg.kernel
def doubled(x):
    *rest, c = kg.axes(x.ndim)
    return (2 * x[*rest, c]).order(*rest, c)


def test_ordinary_python():
    def horner(v, *coefficients, scale=1, **rest):
        return v * horner(v, *coefficients[1:]) + coefficients[0] * scale + len(rest) if coefficients else 0

    def kernel(*tensors, mode="a", weights=(1, 2)):
        axes = kg.axes(tensors[0].ndim)
        values = [w * doubled(t)[axes] for t, w in zip(tensors, weights, strict=True) if w]
        total = functools.reduce(kg.maximum, map(lambda v, k=3: v + k, values))
        options = {name: n for n, name in enumerate("ab")}
        assert [last := n for n in range(3)] and last == 2
        if mode == "b":
            return 0
        elif tensors[0].dtype == np.float32 and axes[0] not in axes[1:]:
            return horner(total, *[1, 2], **options, scale=math.prod(tensors[0].shape)).order(*reversed(axes))

    close(run(kernel, A, -A), ((np.maximum(2 * A, -4 * A) + 3) * 2 + 35 + 2).T)


def test_extents_are_pinned_only_by_use_at_compile_time():
    def symbolic(a):
        assert a.shape[0] < 100 and a.shape != (1, 1)
        return a[0, 0] * float(len(a)) ** -0.5 / math.prod(a.shape) + max(a.shape)

    assert traced(symbolic, A).pinned == {}
    close(run(symbolic, A), A[0, 0] / 5**0.5 / 35 + 7)
    assert traced(lambda a: 1 if a.shape[1] / 2 > 3 else 2, A).pinned == {"a.shape1": 7}
    assert traced(lambda a: math.sqrt(a.shape[0]), A).pinned == {"a.shape0": 5}
    assert run(lambda a: sum(a[0, c] * 0 + 1 for c in range(a.shape[1])) + a.shape[0].bit_length(), A) == 10


def test_equalities_are_asserts_of_two_sizes():
    def kernel(a, b):
        assert a.shape == b.shape and a.ndim == 2
        r, c = kg.axes(2)
        return (a[r, c] + b[r, c] + b[c, r]).order(r, c)

    conditions = [node.args[0] for node in traced(kernel, A, A).function.body.nodes if node.op == "assert"]
    assert {(c.op, *(arg.op for arg in c.args)) for c in conditions} == {("eq", "size", "size")}
    assert len(conditions) == 4


def test_the_form_of_the_ir():
    def kernel(a, b, unused):
        m, n, k = kg.axes(3)
        kg.exp(unused[m, k]).dtype  # noqa: B018
        product = a[m, k] * b[k, n].astype(kg.f16)
        result = (kg.sum(product, over=k) + kg.sum(a[m, k] * b[k, n].astype(kg.f16), over=k)).order(m, n)
        return result

    function = traced(kernel, A.astype(np.float16), A.T, A).function
    nodes = list(walk(function.body))
    (reduce,) = (node for node in nodes if node.op == "reduce")
    product = reduce.args[0]
    assert [(f.op, f.type, f.args[0].op, f.args[0].type) for f in product.args] == [
        ("cast", kg.f32, "load", kg.f16),
        ("cast", kg.f32, "cast", kg.f16),
    ]
    assert (product.name, reduce.attrs["over"][0].name, function.returns[0].name) == ("product", "k", "result")
    assert all(node.at for node in nodes) and "exp" not in {node.op for node in nodes}


def test_written_and_index_only():
    def kernel(out, ids, labels, starts):
        (i,) = kg.axes(1)
        for _ in range(starts[0]):
            out[ids[i] + 1] += labels[i] + out[labels[i]]

    wide = ints(0, dtype=np.int64)
    result = traced(kernel, X, wide, wide, wide)
    assert (result.written, result.index_only, result.single) == ({"out"}, {"ids", "starts"}, False)


SCALE = 2


def scaled(v):
    return v * SCALE


def test_rebinding_what_was_read_makes_a_trace_stale(monkeypatch):
    offset, settings = 1, types.ModuleType("settings")
    settings.gain = 3

    def kernel(x):
        return abs(scaled(x[0]) + offset) * settings.gain

    def rebind_the_closure():
        nonlocal offset
        offset += 1

    for change in (
        rebind_the_closure,
        lambda: setattr(settings, "gain", 4),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setattr(scaled, "__code__", doubled.__kgen_function__.__code__),
    ):
        result = traced(kernel, X)
        assert result.is_current()
        change()
        assert not result.is_current()


def test_constant_keys():
    def make(n):
        return lambda: n

    different = [1, 1.0, True, 0.0, -0.0, "1", (1,), (1.0,), None, kg.f32, np.float32, np.float32(1), make(1), make(2)]
    assert len(set(map(constant_key, different))) == len(different)
    assert len({constant_key((lambda v: v + 1, math.nan, doubled)) for _ in range(3)}) == 1
    for mutable in [], (1, {}), X, types.SimpleNamespace(), [].append:
        with pytest.raises(kg.CompileError, match="could change after the kernel is compiled"):
            constant_key(mutable)


def test_the_default_signature():
    def corner(w):
        return w[0, 0, 0]

    def kernel(alpha, x, w, any_rank):
        assert x.ndim == 1 or x.shape[2] > 0
        return alpha * x.get(0, 0, 0, 0) * corner(w), doubled(any_rank)

    assert infer_arguments(kernel, {}) == [
        ScalarArgument("alpha", "f", kg.f32),
        *(TensorArgument(name, kg.f32, rank) for name, rank in (("x", 4), ("w", 3), ("any_rank", 2))),
    ]


def test_the_builder_needs_no_source():
    b = Builder()
    a, steps = b.tensor("a", kg.f32, 2), b.scalar("steps", "i")
    r, c = b.axes(2)
    (power,) = b.range_loop(0, steps, 1, [1], lambda t, p: [p * a[r, c]])
    (total,) = b.tiles_loop(0, a.shape[1], [0], lambda j, s: [s + b.reduce("sum", a[r, j], j)])
    (halved,) = b.while_loop([abs(total)], lambda v: [v > 0.25, v / 2])
    function = b.finish("built", (power.order(r, c), total.order(r), halved.order(r)))
    verify_function(function)
    power, total, halved = oracle.run(function, [A, 3], 2)
    close(power, A**3), close(total, A.sum(1))
    close(halved, np.abs(total) / 2 ** np.maximum(np.ceil(np.log2(np.abs(total) * 4)), 0))


def test_tracing_takes_linear_time():
    def kernel(x, n, *, size):
        v, count = x[0], n
        for k in [*range(size)]:
            for _ in range(n):
                v = v + k
            count = (count * 3 + 1) // 2
        return v, count

    def seconds(size):
        start = time.process_time()
        trace(kernel, [TensorArgument("x", kg.f32, 1), ScalarArgument("n", "i")], {"size": size}, {})
        return time.process_time() - start

    assert min(seconds(2000) for _ in range(2)) < 30 * min(seconds(200) for _ in range(3))
