"""Reductions, scans, sorts, gathers and scatters, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.ops import row_sorts
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.array_cases import (
    FLOATS,
    INTEGERS,
    Input,
    inputs,
    is_float,
    same,
    shapes,
    spread,
    sum_bound,
    values,
    with_axis,
    within,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@st.composite
def with_axes(draw, cases):
    case = draw(cases)
    some = st.lists(st.integers(0, len(case.shape) - 1), unique=True).map(tuple) if case.shape else st.just(())
    axis = draw(st.none() | some)
    count = math.prod(case.shape if axis is None else [case.shape[d] for d in axis])
    return case, {"axis": axis, "keepdims": draw(st.booleans())}, count


def check_sum_and_mean(case, over, count):
    host, array = case.made()
    wide = host.astype("f8")
    bound = sum_bound(abs(wide).sum(**over), count)
    within(ops.sum(array, **over), wide.sum(**over), bound)
    within(ops.mean(array, **over), wide.mean(**over), bound / count + 3 * 2.0**-23 * abs(wide.mean(**over)))


@spread(with_axes(inputs(dtypes=FLOATS)))
def test_sum_and_mean(drawn):
    check_sum_and_mean(*drawn)


@spread()
def test_long_reductions():
    check_sum_and_mean(Input((70001, 3)), {"axis": 0}, 70001)
    host, array = Input((300_007,)).made(lambda x: x.round())
    same(ops.argmax(array), host.argmax())
    within(ops.var(array + 10000), host.var(dtype="f8"), variance_bound(host.astype("f8") + 10000, {}, host.size, 0))
    same(ops.cumsum(array), host.cumsum())


@spread(with_axes(inputs(dtypes=[*INTEGERS, "bool"])), st.sampled_from(["sum", "prod"]))
def test_integer_sums_and_products_wrap(drawn, name):
    (host, array), over = drawn[0].made(), drawn[1]
    same(getattr(ops, name)(array, **over), getattr(np, name)(host, dtype="u4" if host.dtype == "u4" else "i4", **over))


@spread(with_axes(inputs()), st.sampled_from(["max", "min", "any", "all"]), gpu=5)
def test_extremes(drawn, name):
    (host, array), over, count = drawn[0].made(with_ties_and_nan), *drawn[1:]
    if not count and name in ("max", "min"):
        with pytest.raises(ValueError, match="has no elements"):
            getattr(ops, name)(array, **over)
    else:
        same(getattr(ops, name)(array, **over), getattr(np, name)(host, **over))


def with_ties_and_nan(x):
    if not is_float(x.dtype):
        return x
    wide = x.astype("f4")
    return np.select(
        [wide > 2.9, wide < -2.9, abs(wide) > 2.7], [np.nan, -np.nan, wide * np.inf], (wide * 4).round()
    ).astype(x.dtype)


@spread(with_axis(inputs(least_rank=1, empty=False)), st.sampled_from(["argmax", "argmin"]), st.booleans())
def test_positions_of_extremes(case_and_axis, name, whole):
    (host, array), axis = case_and_axis[0].made(with_ties_and_nan), None if whole else case_and_axis[1]
    same(getattr(ops, name)(array, axis), getattr(np, name)(host.astype("f8"), axis))


def variance_bound(wide, over, count, ddof):
    slip = sum_bound(abs(wide).mean(**over), count)
    return sum_bound(wide.var(ddof=ddof, **over), count) + 4 * 2.0**-23 * wide.var(ddof=ddof, **over) + 2 * slip**2


@spread(with_axes(inputs(dtypes=FLOATS)), st.integers(0, 1), gpu=3)
def test_variance(drawn, ddof):
    (host, array), over, count = drawn[0].made(), *drawn[1:]
    want, bound = host.astype("f8").var(ddof=ddof, **over), variance_bound(host.astype("f8"), over, count, ddof)
    within(ops.var(array, ddof=ddof, **over), want, bound)
    assert ops.var(array).dtype == ops.std(array).dtype == (array.dtype if is_float(host.dtype) else kg.f32)
    within(ops.std(array, ddof=ddof, **over), want**0.5, (want + bound) ** 0.5 - want**0.5 + 5 * 2.0**-23 * want**0.5)


@spread(with_axes(inputs(dtypes=FLOATS)), gpu=3)
def test_logsumexp(drawn):
    (host, array), over, count = drawn[0].made(lambda x: with_ties_and_nan(x) * x.dtype.type(8)), *drawn[1:]
    want = np.log(np.exp(host.astype("f8")).sum(**over))
    within(ops.logsumexp(array, **over), want, sum_bound(2, count) + 2.0**-23 * abs(want))


@spread(with_axis(inputs(least_rank=1)), gpu=5)
def test_cumsum(case_and_axis):
    (host, array), axis = case_and_axis[0].made(), case_and_axis[1]
    if is_float(host.dtype):
        wide = host.astype("f8")
        within(ops.cumsum(array, axis), wide.cumsum(axis), sum_bound(abs(wide).cumsum(axis), host.shape[axis]))
    else:
        same(ops.cumsum(array, axis), host.cumsum(axis, "u4" if host.dtype == "u4" else "i4"))


@spread(with_axis(inputs(least_rank=1, dtypes=["float32"])), gpu=2)
def test_products_of_floats(case_and_axis):
    (host, array), axis = case_and_axis[0].made(lambda x: 1 + x / 64), case_and_axis[1]
    for name in "cumprod", "prod":
        want = getattr(np, name)(host.astype("f8"), axis)
        within(getattr(ops, name)(array, axis), want, host.shape[axis] * 2.0**-23 * abs(want))


def test_a_given_type_is_that_of_the_elements_and_the_result():
    with kg.device("cpu"):
        x = np.array([[100.7, 100.7], [1, 2]], "f4")
        same(ops.sum(x, 1, "int8"), x.sum(1, "int8"))
        same(ops.cumsum(x, dtype=int), x.cumsum(dtype="i4"))
        same(ops.mean(x > 1), 0.75)
        same(ops.var(np.array([1, 3], "i1")), 1.0)


def check_sort(case, axis):
    host, array = case.made(with_ties_and_nan)
    order = np.argsort(host.astype("f8"), axis, kind="stable")
    ordered, indices = ops.sort(array, axis, return_indices=True)
    same(indices, order)
    assert ordered.numpy().tobytes() == np.take_along_axis(host, order, axis).tobytes()


@spread(with_axis(inputs(least_rank=1, most_rank=3)), oracle=20, gpu=3)
def test_sort(case_and_axis):
    check_sort(*case_and_axis)


@spread()
def test_long_sorts():
    check_sort(Input((2, 9001)), 1)
    check_sort(Input((6144,), "bool"), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "uint32", "int8", "uint16", "int64"])
def test_keys_of_each_type(dtype):
    with kg.device("cpu"):
        host = with_ties_and_nan(values(3000, dtype))
        array = kg.asarray(host, dtype)
        same(ops.argsort(array, None), np.argsort(host.astype("f4") if is_float(dtype) else host, kind="stable"))
        same(ops.sort(array), np.sort(host.astype("f4")) if is_float(dtype) else np.sort(host), dtype)


SORTS = {
    "counting": lambda x, key: row_sorts._sort_by_counting(x, key=key),
    "merging": lambda x, key: row_sorts._sort_by_merging(x, key=key, run=12, merges=(4, 4, 2), tracks=True),
    "radix": lambda x, key: row_sorts._sort_by_radix(x, key, True, range(0, 8 * x.itemsize, 4)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "int8", "int64"])
@pytest.mark.parametrize("method", SORTS)
def test_each_sort_in_both_directions(on_the_oracle, method, dtype):
    """The extremes of a type are the keys of the padding, and where the bound of a search wraps."""
    host = with_ties_and_nan(values((2, 300), dtype))
    if not is_float(dtype):
        host[:, ::7], host[:, ::11] = np.iinfo(dtype).min, np.iinfo(dtype).max
    ranks = np.unique(host.astype("f4") if is_float(dtype) else host, return_inverse=True)[1].reshape(host.shape)
    for key, sign in (row_sorts.ascending, 1), (row_sorts.descending, -1):
        ordered, origins = SORTS[method](kg.asarray(host, dtype), key)
        same(origins, np.argsort(sign * ranks, kind="stable"))
        assert ordered.numpy().tobytes() == np.take_along_axis(host, origins.numpy(), 1).tobytes()


@spread()
def test_a_radix_sort_over_many_blocks():
    host = with_ties_and_nan(values((2, 20011), "float16"))
    same(SORTS["radix"](kg.asarray(host), row_sorts.ascending)[1], np.argsort(host, kind="stable"))


def check_topk(case, axis, k, largest):
    host, array = case.made(with_ties_and_nan)
    keys = np.nan_to_num(host.astype("f8"), nan=1e30, posinf=1e20, neginf=-1e20)
    order = np.argsort(-keys if largest else keys, axis, kind="stable").take(np.arange(k), axis)
    got = ops.topk(array, k, axis, largest)
    same(got.indices, order)
    same(got.values, np.take_along_axis(host, order, axis))


@spread(
    with_axis(inputs(least_rank=1, most_rank=3)), st.sampled_from([3, 1, 0, 40, 5000]), st.booleans(), oracle=20, gpu=2
)
def test_topk(case_and_axis, k, largest):
    case, axis = case_and_axis
    check_topk(case, axis, min(k, case.shape[axis]), largest)


@spread()
def test_topk_of_a_vocabulary():
    check_topk(Input((2, 50257)), -1, 50, True)


def positions(shape, extent, seed=0):
    return np.random.default_rng(seed).integers(-extent, extent, shape)


@spread(with_axis(inputs(least_rank=1, empty=False)), shapes(most_rank=2), st.booleans())
def test_take(case_and_axis, shape, whole):
    (host, array), axis = case_and_axis[0].made(), None if whole else case_and_axis[1]
    indices = positions([min(extent, 67) for extent in shape], host.size if whole else host.shape[axis])
    same(ops.take(array, indices, axis), np.take(host, indices, axis))


@spread(with_axis(inputs(least_rank=1, empty=False)), st.integers(0, 9), st.booleans())
def test_take_along_axis(case_and_axis, length, repeats):
    (host, array), axis = case_and_axis[0].made(), case_and_axis[1]
    shape = [1 if repeats else 2 if extent == 1 else extent for extent in host.shape]
    shape[axis] = length
    indices = positions(shape, host.shape[axis])
    same(ops.take_along_axis(array, indices, axis), np.take_along_axis(host, indices, axis))


@spread()
def test_embedding_and_indices_out_of_range():
    table, ids = values((50, 36), "float16"), positions((3, 70), 25) + 25
    same(ops.embedding(ids, table), table[ids])
    for wrong in lambda: ops.embedding([-1], table), lambda: ops.take(table, [-51], 0):
        with pytest.raises(kg.BoundsError, match="outside") as raised:
            wrong()
        assert raised.value.at.file == __file__


def check_scatter_add(case, axis, deterministic, repeats):
    (src, array), extent = case.made(), 11
    shape = list(src.shape)
    shape[axis] = extent
    x = values(shape, case.dtype, 3)
    index = positions([n if d == axis % src.ndim or not repeats else 1 for d, n in enumerate(src.shape)], extent)
    got = ops.scatter_add(
        x, axis, ops.broadcast_to(kg.asarray(index, kg.i32), src.shape), array, deterministic=deterministic
    )
    where = list(np.indices(src.shape))
    where[axis] = np.broadcast_to(index, src.shape)

    def total(x, src):
        np.add.at(x, tuple(where), src)
        return x

    if not is_float(x.dtype):
        return same(got, total(x, src))
    magnitudes, count = total(abs(x.astype("f8")), abs(src.astype("f8"))), src.shape[axis]
    bound = sum_bound(magnitudes, count) if deterministic else (count + 2) * 2.0**-23 * magnitudes
    within(got, total(x.astype("f8"), src.astype("f8")), bound)


@spread(with_axis(inputs(least_rank=1, most_rank=3)), st.booleans(), st.booleans(), oracle=25, gpu=3)
def test_scatter_add(case_and_axis, deterministic, repeats):
    check_scatter_add(*case_and_axis, deterministic, repeats)


@spread()
def test_deterministic_scatter_add_of_rows():
    check_scatter_add(Input((20011, 5)), 0, True, True)


@spread(inputs(least_rank=1, dtypes=["bool", "int8"]), gpu=2)
def test_nonzero(case):
    host, array = case.made()
    for got, want in zip(ops.nonzero(array), np.nonzero(host), strict=True):
        same(got, want)


@spread()
def test_sort_of_64_bit_keys():
    if "i64" not in ops.empty(0).device.features:
        with pytest.raises(kg.DeviceError, match="i64"):
            ops.empty(1, kg.i64)
        return
    host = values(12000, "int64")
    same(ops.sort(kg.asarray(host, kg.i64)), np.sort(host), "int64")
    same(ops.topk(kg.asarray(host, kg.i64), 3).values, np.sort(host)[:-4:-1], "int64")


class Counting(SimulatorBackend):
    """Counts launches, and runs none."""

    launches = 0

    def allocate(self, size):
        return super().allocate(min(size, 2**20))

    def launch(self, *_):
        self.launches += 1


def test_large_sorts_take_few_dispatches():
    with from_backend(backend := Counting(tensor_core_target(), 32)):
        ops.sort(ops.empty(2**24), return_indices=True)
        assert backend.launches <= 8 * 6
        backend.launches = 0
        ops.topk(ops.empty((64, 50257)), 50)
        assert backend.launches <= 16


def test_a_quotient_over_nothing_is_nan(plain_gpu):
    """Each shape after the first gets a shader with open extents, which drivers simplify differently."""
    for shape in (0, 4), (3, 0), (2, 0):
        x = ops.ones(shape)
        results = [reduce(x, 1) for reduce in (ops.mean, ops.var, ops.std)] + [ops.var(x, 1, where=x > 0)]
        results += [ops.kl_div(x.T, x.T, "batchmean")] if shape[0] else []
        assert all(np.isnan(result.numpy()).all() for result in results)
    assert np.isnan(ops.cross_entropy(ops.ones((0, 3)), ops.zeros(0, kg.i32)).item())
    assert np.isnan(ops.var(ops.ones(1), ddof=1).item())
    assert ops.var(kg.asarray([1.0, 2.0]), ddof=2).item() == np.inf
