"""The oracle against plain NumPy. Every device is compared with the oracle, and shares a front end with it."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from kgen import language as kg
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.errors import BoundsError, ShapeError
from kgen.ir.tensor import extent_symbol
from kgen.ir.text import parse_function, print_function
from kgen.ir.types import DTYPES
from kgen.ir.verify import verify_function
from kgen.runtime import oracle
from kgen.runtime.oracle.values import BUDGET, Budget

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def traced(fn, *args, **constants):
    arguments, extents = [], {}
    for name, arg in zip(fn.__code__.co_varnames, args, strict=False):
        if isinstance(arg, np.ndarray):
            dtype = DTYPES["bool" if arg.dtype == bool else f"{arg.dtype.kind}{8 * arg.itemsize}"]
            arguments.append(TensorArgument(name, dtype, arg.ndim))
            extents |= {extent_symbol(name, n): size for n, size in enumerate(arg.shape)}
        else:
            arguments.append(ScalarArgument(name, np.asarray(arg).dtype.kind))
    return trace(fn, arguments, constants, extents).function


def outcomes(fn, *args, **constants):
    """Calls that give a kernel's results, then its arguments afterwards, with chunks and budgets of all sizes.

    Small budgets send small arrays down the paths of large ones.
    """
    text = print_function(traced(fn, *args, **constants), positions=True)
    function = parse_function(text)
    assert print_function(function, positions=True) == text
    verify_function(function)
    for chunk in (None, 1, 3, 8) if " tiles(" in text else (None,):
        for budget in Budget(), Budget(0, 16, 48, 0), Budget(4, 32, 64, 200):

            def call(chunk=chunk, budget=budget):
                copies = [arg.copy("K") if isinstance(arg, np.ndarray) else arg for arg in args]
                with pytest.MonkeyPatch.context() as patch:
                    for name in Budget.__slots__:
                        patch.setattr(BUDGET, name, getattr(budget, name))
                    return [*oracle.run(function, copies, chunk), *copies]

            yield call


def check(fn, args, *wanted, **constants):
    for call in outcomes(fn, *args, **constants):
        for got, want in zip(call()[: len(wanted)], map(np.asarray, wanted), strict=True):
            assert got.shape == want.shape
            if got.dtype == np.float32:
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=3e-6 * scale)
            else:
                np.testing.assert_array_equal(got, want)


def refuse(fn, args, message, error=BoundsError):
    for call in outcomes(fn, *args):
        with pytest.raises(error, match=message) as caught:
            call()
        assert "test_oracle.py:" in str(caught.value)


def matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[k, n], over=k).order(m, n)


def softmax(x):
    *rows, c = kg.axes(x.ndim)
    e = kg.exp(x[*rows, c] - kg.max(x[*rows, c], over=c))
    return (e / kg.sum(e, over=c)).order(*rows, c)


def plain_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", [(7, 19, 5), (1, 30, 9), (1, 1, 1), (2, 0, 2), (0, 3, 2), (2, 9000, 1)])
def test_matmul(shape):
    a, b = normal(*shape[:2]), normal(*shape[1:])
    check(matmul, [a, np.asfortranarray(b)], a.astype(float) @ b)


@pytest.mark.parametrize("high", [100, 2**31])
def test_integer_products_are_exact_and_wrap(high):
    a, b = (rng.integers(-high, high, shape, np.int32) for shape in ((5, 9), (9, 4)))
    check(matmul, [a, b], a @ b)


def test_products_of_many_factors():
    def kernel(x, y, z, w):
        b, m, n, k, j = kg.axes(5)
        chain = kg.sum(2 * x[b, m, k] * y[k, j] * w[j] * z[j, n] * x[b, m, 0], over=(k, j))
        apart = kg.sum(y[k, j] * z[j, n] * w[0], over=(k, j, n, m))
        return chain.order(n, b, m), apart, kg.sum(y[k, j] * y[k, j], over=k).order(j)

    x, y, z, w = normal(2, 5, 6), normal(6, 7), normal(7, 3), normal(7)
    chain = 2 * np.einsum("bmk,kj,j,jn,bm->nbm", x.astype(float), y, w, z, x[..., 0])
    check(kernel, [x, y, z, w], chain, 5 * w[0] * (y.astype(float) @ z).sum(), (y * y).sum(0))


@pytest.mark.parametrize("shape", [(5,), (5, 1), (2, 3, 37)])
def test_softmax(shape):
    x = normal(*shape)
    check(softmax, [x], plain_softmax(x.astype(float)))


@pytest.mark.parametrize(("stride", "pad"), [(1, 0), (1, 1), (2, 3)])
def test_convolution(stride, pad):
    def kernel(x, w):
        f, c, r, s = kg.axes(4)
        row, col = (kg.arange((x.shape[n] + 2 * pad - w.shape[n + 1]) // stride + 1) for n in (1, 2))
        patch = x.get(c, row * stride + r - pad, col * stride + s - pad, fill=0.5)
        return kg.sum(patch * w[f, c, r, s], over=(c, r, s)).order(f, row, col)

    x, w = normal(2, 7, 6), normal(3, 2, 3, 2)
    padded = np.pad(x.astype(float), ((0, 0), (pad, pad), (pad, pad)), constant_values=0.5)
    patches = sliding_window_view(padded, (3, 2), (1, 2))[:, ::stride, ::stride]
    check(kernel, [x, w], np.einsum("cyxrs,fcrs->fyx", patches, w))


def test_loads_and_layouts():
    def kernel(x, ids):
        i, j, t = kg.axes(3)
        d = kg.arange(4)
        chosen = ids[t]
        return (
            x[i, j].order((j, i)),
            x[x.shape[0] - 1 - i, -1].order(i, t),
            x[chosen, j].order(t, j),
            x[d, d].order(d),
            x.get(chosen - 2, j // 2, fill=x[0, j]).order(t, j),
            x.get(-1, 9, fill=7),
        )

    x, ids = normal(6, 5), ints(5, 0, 3)
    shifted = np.where((ids >= 2)[:, None], x[ids - 2][:, np.arange(5) // 2], x[0])
    check(kernel, [x, ids], x.T.ravel(), np.repeat(x[::-1, -1:], 3, 1), x[ids], x.diagonal()[:4], shifted, 7.0)


@pytest.mark.parametrize("kind", ["sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int8, bool])
def test_reductions(kind, dtype):
    reduce = getattr(kg, kind)

    def kernel(x):
        a, b, c = kg.axes(3)
        v = x[a, b, c]
        return reduce(v, over=b).order(a, c), reduce(v, over=(c, a)).order(b), reduce(x[0, b, 0], over=(b, c))

    x = rng.integers(-2, 3, (3, 5, 4)).astype(dtype)
    if dtype == np.float32:
        x[1, 2, 3] = np.nan
    plain = getattr(np, kind)
    wanted = plain(x, 1), plain(x.transpose(1, 2, 0).reshape(5, -1), 1), plain(x[0, :, 0].repeat(4))
    check(kernel, [x], *wanted)


def test_reductions_of_nothing():
    def kernel(x):
        i, j = kg.axes(2)
        kinds = kg.sum, kg.prod, kg.mean, kg.max, kg.min, kg.any, kg.all, kg.argmax
        return tuple([reduce(x[i, j], over=i).order(j) for reduce in kinds])

    check(kernel, [normal(0, 2)], *[[v, v] for v in (0, 1, np.nan, -np.inf, np.inf, False, True, 0)])


@pytest.mark.parametrize("length", [0, 1, 21])
def test_scans(length):
    def kernel(a, b):
        i, j = kg.axes(2)
        _, state = kg.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a[j], b[i, j]), over=j)
        running = kg.cumsum(b[i, j], over=j), kg.cumprod(b[i, j], over=i), kg.cummax(b[i, j], over=j)
        return tuple([v.order(i, j) for v in (state, *running, kg.cumsum(1, over=j))])

    a, b = normal(length), normal(3, length)
    state = b.astype(float)
    for j in range(1, length):
        state[:, j] += state[:, j - 1] * a[j]
    check(kernel, [a, b], state, b.cumsum(1), b.cumprod(0), np.maximum.accumulate(b, 1), np.ones_like(b).cumsum(1))


def test_loads_are_snapshots_and_stores_come_in_order():
    def kernel(x, y):
        (i,) = kg.axes(1)
        j = kg.arange(x.shape[0] - 1)
        old, gathered = x[i] * 2, x[(i * 7) % x.shape[0]]
        x[j + 1] = x[j] + x[j + 1]
        y[i] -= x[x.shape[0] - 1 - i]
        return (old + gathered).order(i)

    x, y = normal(50), normal(50)
    new = np.concatenate([x[:1], x[:-1] + x[1:]])
    check(kernel, [x, y], 2 * x + x[np.arange(50) * 7 % 50], new, y - new[::-1])


def test_an_argument_that_overlaps_a_written_one_is_read_from_a_copy():
    def kernel(out, x):
        (i,) = kg.axes(1)
        out[i] = 0
        out[i] += x[i]

    x = ints(1, 2, 3, 4)
    oracle.run(traced(kernel, x, x), [x[1:], x[:-1]])
    assert x.tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("size", [4, 900])
@pytest.mark.parametrize("op", ["add", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32])
def test_scatters(op, dtype, size):
    def kernel(out, where, x):
        (i,) = kg.axes(1)
        kg.scatter(out, (where[i], 1), x[i], op=op, where=where[i] >= 0)

    out, x = rng.integers(0, 99, (size, 2)).astype(dtype), rng.integers(0, 99, 40).astype(dtype)
    where, want = rng.integers(-1, 4, 40, np.int32), out.copy()
    {"add": np.add, "min": np.minimum, "max": np.maximum}[op].at(want[:, 1], where[where >= 0], x[where >= 0])
    check(kernel, [out, where, x], want)


def test_overlapping_linear_stores_all_count():
    def kernel(a, b):
        i, j = kg.axes(2)
        out, last = kg.zeros((a.shape[0] + b.shape[0] - 1,), kg.i32), kg.zeros((), kg.i32)
        term = a[i] * b[j]
        out[i + j] += term
        last[()] += 3
        return out, last

    a, b = rng.integers(-9, 9, 11, np.int32), rng.integers(-9, 9, 6, np.int32)
    check(kernel, [a, b], np.convolve(a, b), 3)


def test_narrow_types_round_only_where_they_are_stored():
    def kernel(h, q):
        (i,) = kg.axes(1)
        wide = h[i] * 300 / 300
        q[i] += 1
        return wide.order(i), kg.sum(q[i], over=i), (h[i] + 0.0).astype(kg.bf16).astype(kg.f32).order(i)

    h, q = np.array([300, 2050, -1], np.float16), np.array([1, 126, 127], np.int8)
    check(kernel, [h, q], h, 1, [300.0, 2048, -1], h, [2, 127, -128])


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    def kernel(q, k, v):
        h, i, d, e = kg.axes(4)
        peak, total, acc = -kg.inf, 0.0, 0.0
        for j in kg.tiles(kg.minimum(i + 1, k.shape[1]) if causal else k.shape[1]):
            score = kg.sum(q[h, i, d] * k[h, j, d], over=d)
            top = kg.maximum(peak, kg.max(score, over=j))
            weight, decay = kg.exp(score - top), kg.exp(peak - top)
            total = total * decay + kg.sum(weight, over=j)
            acc = acc * decay + kg.sum(weight * v[h, j, e], over=j)
            peak = top
        return (acc / total).order(h, i, e)

    q, k, v = normal(2, 9, 4), normal(2, 7, 4), normal(2, 7, 3)
    score = np.where(np.tri(9, 7, dtype=bool) | (not causal), q.astype(float) @ k.mT, -np.inf)
    check(kernel, [q, k, v], plain_softmax(score) @ v)


@pytest.mark.parametrize("starts", [ints(0, 3, 3, 12, 13), ints(*range(0, 41, 2))])
def test_tiles_with_loaded_bounds(starts):
    def kernel(starts, x):
        row = kg.arange(starts.shape[0] - 1)
        total, best, place, any_round = 0.0, -kg.inf, -1, 0
        running = kg.zeros(x.shape, kg.f32)
        for j in kg.tiles(starts[row], starts[row + 1]):
            running[j] = total + kg.cumsum(x[j], over=j)
            total += kg.sum(x[j], over=j)
            place = kg.where(kg.max(x[j], over=j) > best, kg.argmax(x[j], over=j), place)
            best, any_round = kg.maximum(best, kg.max(x[j], over=j)), 1
        return total.order(row), place.order(row), any_round.order(row), running

    x = normal(starts[-1])
    rows = np.split(x, starts[1:-1])
    places = [start + row.argmax() if row.size else -1 for start, row in zip(starts, rows, strict=False)]
    running = np.concatenate([row.cumsum() for row in rows])
    check(kernel, [starts, x], [row.sum() for row in rows], places, [row.size > 0 for row in rows], running)


def test_absent_positions_are_not_checked_stored_or_reduced():
    def kernel(x, out):
        i = kg.arange(x.shape[0])
        total = 0.0
        for j in kg.tiles(i, i + 2):
            out[i, j - i] = x[i, j - i]
            total += kg.sum(1 / (j - i + 1), over=j)
        return total.order(i)

    x = normal(40, 2)
    check(kernel, [x, np.zeros_like(x)], np.full(40, 1.5), x, x)


def test_a_chunk_reads_before_it_writes_though_bounds_differ():
    def kernel(x):
        i = kg.arange(x.shape[0])
        for j in kg.tiles(i, i + 2):
            x[i, j] = x.get(i + 1, j, fill=0) + 1

    band = np.eye(40, 41, dtype=np.int32) + np.eye(40, 41, 1, np.int32)
    check(kernel, [np.zeros_like(band)], band)


def test_nested_tiles():
    def kernel(x):
        pairs = 0
        for j in kg.tiles(x.shape[0]):
            below = 0
            for k in kg.tiles(j):
                below += kg.sum(x[k] > x[j], over=k)
            pairs += kg.sum(below, over=j)
        return pairs

    x = normal(13)
    check(kernel, [x], np.triu(x[:, None] > x).sum())


@pytest.mark.parametrize("rounds", [-1, 0, 3])
def test_sweeps(rounds):
    def kernel(x, rounds):
        i = kg.arange(x.shape[0] - 2)
        a, b = 0, 1
        for t in range(rounds):
            x[i + 1] = (x[i] + x[i + 2]) / 2 + t
            a, b = b, a + b
        return b

    x = normal(40)
    want = x.copy()
    for t in range(rounds):
        want[1:-1] = (want[:-2] + want[2:]) / 2 + t
    check(kernel, [x, rounds], 3 if rounds == 3 else 1, want)


@pytest.mark.parametrize("step", [1, 2, -3])
def test_each_element_counts_for_itself(step):
    def kernel(starts, stops, x):
        (i,) = kg.axes(1)
        total, visits = 0.0, kg.zeros(x.shape, kg.i32)
        for t in range(starts[i], stops[i], step):
            total = total / 2 + x[t]
            visits[t] += 1
        return total.order(i), visits

    starts, stops, x = rng.integers(0, 9, 20, np.int32), rng.integers(-1, 10, 20, np.int32), normal(9)
    totals, visits = np.zeros(20), np.zeros(9, int)
    for i in range(20):
        for t in range(starts[i], stops[i], step):
            totals[i], visits[t] = totals[i] / 2 + x[t], visits[t] + 1
    check(kernel, [starts, stops, x], totals, visits)


@pytest.mark.parametrize("count", [0, 30])
def test_while_checks_only_the_elements_that_still_run(count):
    def kernel(table, keys):
        (i,) = kg.axes(1)
        low, high, key = 0, table.shape[0], keys[i]
        while low < high:
            middle = (low + high) // 2
            above = table[middle] < key
            low, high = kg.where(above, middle + 1, low), kg.where(above, high, middle)
        return low.order(i)

    table, keys = np.sort(normal(11)), 3 * normal(count)
    check(kernel, [table, keys], np.searchsorted(table, keys))


def test_long_chains_of_formulas():
    def kernel(x):
        (i,) = kg.axes(1)
        v = x[i]
        for _ in tuple(range(300)):
            v = kg.sin(v) + 0.5 * kg.erf(v)
        return v.order(i)

    want = x = normal(20)
    for _ in range(300):
        want = np.sin(want) + 0.5 * np.vectorize(math.erf)(want)
    check(kernel, [x], want)


def test_indices_outside_a_tensor():
    def gather(x, ids):
        (i,) = kg.axes(1)
        return kg.where(ids[i] < 0, 0, x[ids[i]]).order(i)

    def store(x, ids):
        (i,) = kg.axes(1)
        x[ids[i]] += 1

    def in_tiles(x, ids):
        total = 0.0
        for j in kg.tiles(ids[0], ids[1]):
            total += kg.sum(x[j], over=j)
        return total

    def in_while(x, ids):
        (i,) = kg.axes(1)
        at = ids[i]
        while x[at] < 9:
            at += 1
        return at.order(i)

    for kernel in gather, store, in_tiles, in_while:
        refuse(kernel, [normal(4), ints(-1, 2)], "index -1 is outside dimension 0 of x")
        refuse(kernel, [normal(0), ints(0, 1)], "outside dimension 0 of x, whose extent is 0")
    for kernel in gather, store:
        refuse(kernel, [normal(4), ints(0, 4)], "index 4 is outside")
    refuse(in_tiles, [normal(4), ints(0, 5)], "index 4 is outside")
    refuse(in_while, [normal(4), ints(0, 2)], "index 4 is outside")
    check(gather, [normal(0), ints()], [])
    check(in_tiles, [normal(4), ints(9, 9)], 0.0)


def test_shapes_are_checked():
    def kernel(x, n):
        assert n % 2 == 0, "n must be even"
        return x[0]

    refuse(matmul, [normal(2, 3), normal(4, 2)], r"axis k is 3 in a\[m, k\] but 4 in b\[k, n\]", ShapeError)
    refuse(kernel, [normal(1), 3], "n must be even", ShapeError)


@pytest.mark.parametrize(("kernel", "plain", "count"), [(matmul, np.matmul, 2), (softmax, plain_softmax, 1)])
def test_memory_stays_near_numpy(kernel, plain, count):
    def peak(call):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    args = [normal(1024, 1024) for _ in range(count)]
    function = traced(kernel, *args)
    assert peak(lambda: oracle.run(function, args)) <= 3 * peak(lambda: plain(*args))
