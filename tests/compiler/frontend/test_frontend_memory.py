"""The language's loads, stores, reductions and scans, held to NumPy's answers on the oracle."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from tests.support.frontend_support import RNG, A, X, close, ints, run, same, traced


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
