"""Calling kernels: arguments, aliasing, checks and faults."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.plan import Repeat
from tests.support.devices import open_device


@kg.kernel
def saxpy(alpha, x, y):
    (i,) = kg.axes(1)
    return (alpha * x[i] + y[i]).order(i)


@kg.kernel
def add_into(out, a, b):
    (i,) = kg.axes(1)
    out[i] = a[i] + b[i]


@kg.kernel
def swap(a, b):
    (i,) = kg.axes(1)
    first, second = a[i], b[i]
    a[i] = second
    b[i] = first


@kg.kernel
def take(table, ids):
    (i,) = kg.axes(1)
    return table[ids[i]].order(i)


@kg.kernel
def window(x, start, length):
    i = kg.arange(length)
    return x[start + i].order(i)


def floats(*values):
    return np.array(values, "f4")


both_kinds = pytest.mark.parametrize("place", [np.asarray, kg.asarray], ids=["numpy", "resident"])


def test_results_are_of_the_kind_that_went_in(device):
    x = floats(1, 2, 3)
    assert_array_equal(saxpy(2, x, x), 3 * x, strict=True)
    for result in saxpy(2, kg.asarray(x), kg.asarray(x)), saxpy(2, kg.asarray(x), x):
        assert isinstance(result, kg.Array) and result.device is device
        assert_array_equal(result, 3 * x)


def test_scalars_of_every_kind(device):
    x = kg.asarray(floats(1, 2))
    for alpha in (
        2,
        -1.5,
        True,
        np.float32(3),
        np.float64(0.5),
        np.int64(4),
        np.True_,
        ml_dtypes.bfloat16(2),
        2**40,
        1e300,
    ):
        with np.errstate(over="ignore"):
            assert_array_equal(saxpy(alpha, x, x), np.float32(alpha) * floats(1, 2) + floats(1, 2))


def test_an_integer_scalar_that_would_wrap_is_refused(device):
    x = kg.asarray([1, 2])
    assert_array_equal(saxpy(3, x, x), [4, 8])
    with pytest.raises(kg.ShapeError, match="alpha is 2147483648, and is used as i32"):
        saxpy(2**31, x, x)


def test_positional_arguments_by_name_and_by_default(device):
    @kg.kernel
    def scale(x, by=2.0, *, plus=0):
        (i,) = kg.axes(1)
        return (x[i] * by + plus).order(i)

    x = kg.asarray(floats(1, 2))
    results = scale(x), scale(x, by=3.0), scale(by=4.0, x=x, plus=1)
    assert [result.numpy().tolist() for result in results] == [[2, 4], [3, 6], [5, 9]]
    assert scale.cache_info().misses == 2


@both_kinds
def test_an_unused_argument(device, place):
    @kg.kernel
    def first(a, b):
        (i,) = kg.axes(1)
        return (a[i] + 1).order(i)

    assert_array_equal(first(place(floats(1, 2)), place(floats(7))), [2, 3])


def test_more_tensors_than_bindings(device):
    @kg.kernel
    def total(*terms):
        (i,) = kg.axes(1)
        return sum([term[i] for term in terms]).order(i)

    assert_array_equal(total(*(np.full(4, n, "f4") for n in range(12))), [66] * 4)


@both_kinds
def test_what_a_kernel_returns(device, place):
    @kg.kernel
    def several(x):
        (i,) = kg.axes(1)
        doubled = (x[i] * 2).order(i)
        return x, doubled, doubled, kg.sum(x[i], over=i)

    x = place(floats(1, 2))
    same, doubled, again, total = several(x)
    assert same is x and type(total) is type(x) and total.shape == ()
    assert [np.asarray(result).tolist() for result in (doubled, again, total)] == [[2, 4], [2, 4], 3]
    assert add_into(x, place(floats(1, 1)), place(floats(2, 2))) is None


@both_kinds
def test_an_argument_that_overlaps_a_written_one_is_read_from_a_copy(device, place):
    x = place(floats(1, 2, 3, 4))
    add_into(x[1:], x[:-1], x[1:])
    assert_array_equal(x, [1, 3, 5, 7])


def test_aliasing_is_seen_by_a_warm_call(device):
    x, y = kg.asarray(floats(1, 2, 3, 4)), kg.asarray(floats(0, 0, 0, 0))
    add_into(y, x[::-1], x)
    add_into(x, x[::-1], x)
    assert_array_equal(x, y)


@both_kinds
def test_written_views_may_interleave_but_not_overlap(device, place):
    x = place(np.arange(6, dtype="f2"))
    swap(x[::2], x[1::2])
    assert_array_equal(x, [1, 0, 3, 2, 5, 4])
    with pytest.raises(kg.ShapeError, match="a and b overlap"):
        swap(x[:3], x[2:5])


def test_a_write_leaves_the_neighbours_of_a_view_alone(device):
    x, ones = kg.asarray(np.zeros(8, "i1")), np.ones(3, "i1")
    add_into(x[:3], ones, ones)
    add_into(x[5:], ones, 2 * ones)
    assert_array_equal(x, [2, 2, 2, 0, 0, 3, 3, 3])


def test_updates_are_written_back_in_the_argument_s_own_type(device):
    @kg.kernel
    def set_first(x):
        x[0] = 7

    whole = np.zeros(4, ">f4")
    set_first(whole[::-2])
    assert_array_equal(whole, [0, 0, 0, 7])
    wide, counts = np.array([0.1, 0.1]), np.array([1, 2])
    with pytest.warns(kg.PrecisionWarning, match="x is (float|int)64"):
        set_first(wide)
        set_first(counts)
    assert (wide.tolist(), counts.tolist()) == ([7, 0.1], [7, 2])


def test_int64_is_narrowed_silently_only_as_an_index(device):
    with warnings.catch_warnings(action="error"):
        assert_array_equal(take(floats(5, 6), np.array([1, 0])), [6, 5])
    with pytest.warns(kg.PrecisionWarning, match="table is int64") as caught:
        assert take(np.array([5, 6]), np.array([1])).dtype == np.int32
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(kg.ShapeError, match="ids holds 4294967296"):
        take(floats(5, 6), np.array([2**32]))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: saxpy(1, x), "missing a required argument: 'y'"),
        (lambda x: saxpy(1, x, x, x), "too many positional"),
        (lambda x: saxpy(1, x, x, beta=2), "unexpected keyword argument 'beta'"),
        (lambda x: saxpy(1, x, x.astype("c8")), "y has the type complex64"),
        (lambda x: saxpy(10**400, x, x), "alpha is huge"),
        (lambda x: add_into([0, 0], x, x), "writes to out, which is a list"),
        (lambda x: add_into(np.frombuffer(bytes(8), "f4"), x, x), "out, which is read-only"),
        (lambda x: add_into(np.broadcast_to(x[0], 2), x, x), "out, a broadcast view"),
    ],
)
def test_bad_arguments_are_named(call, text):
    with kg.device("cpu"), pytest.raises(kg.ShapeError, match=text):
        call(floats(1, 2))


def test_none_in_the_place_of_a_tensor_is_shown_where_it_is_indexed():
    with kg.device("cpu"), pytest.raises(kg.CompileError, match=r"NoneType.*\n.*y\[i\]"):
        saxpy(1, floats(1, 2), None)


def test_arrays_on_two_devices_are_refused(plain_gpu):
    with pytest.raises(kg.DeviceError, match=r"x is on .*, but y is on cpu"):
        saxpy(1, kg.asarray([1.0]), kg.asarray([1.0], device="cpu"))


@both_kinds
def test_a_mismatch_raises_before_anything_compiles(device, place):
    fresh = kg.kernel(saxpy)
    with pytest.raises(kg.ShapeError, match="axis i is"):
        fresh(1, place(floats(1, 2)), place(floats(1, 2, 3)))
    assert fresh.cache_info().misses == 0


def test_asserts_on_scalars_run_at_every_call(device):
    @kg.kernel
    def damp(x, rate):
        assert rate < 1, "rate must be below 1"
        (i,) = kg.axes(1)
        return (x[i] * rate).order(i)

    x = kg.asarray(floats(2))
    for _ in range(2):
        assert_array_equal(damp(x, 0.5), [1])
        with pytest.raises(kg.ShapeError, match="rate must be below 1"):
            damp(x, 1.5)


def test_scalars_may_decide_sizes_and_bounds(device):
    fresh, x = kg.kernel(window), kg.asarray(np.arange(1000, dtype="f4"))
    for start, length in (0, 3), (5, 3), (1, 999), (7, 0), (5, 3):
        assert_array_equal(fresh(x, start, length), np.arange(start, start + length))
    for start in 998, -1, 2**31 - 2:
        with pytest.raises(kg.BoundsError):
            fresh(x, start, 3).numpy()
    assert fresh.cache_info().misses == 1


def test_an_index_that_the_host_can_check_raises_before_the_launch(device):
    @kg.kernel
    def head(x, length):
        i = kg.arange(length)
        return x[i].order(i)

    x = kg.asarray(floats(1, 2))
    assert_array_equal(head(x, 2), [1, 2])
    with pytest.raises(kg.BoundsError):
        head(x, 3)


def test_a_kernel_of_scalars_alone(device):
    @kg.kernel
    def count(length):
        i = kg.arange(length)
        return i.order(i)

    assert_array_equal(count(3), np.arange(3, dtype="i4"), strict=True)
    assert count._call_anew((3,), {}, device).device is device


def test_a_bad_index_raises_once_and_the_device_goes_on(gpu):
    table = kg.asarray(floats(5, 6))
    result = take(table, kg.asarray([1, 2]))
    with pytest.raises(kg.BoundsError, match=r"index 2 is outside .* of table.*\n.*test_calls.py"):
        gpu.synchronize()
    assert_array_equal(result, [6, 0])
    result = take(table, kg.asarray([-1, 0]))
    with pytest.raises(kg.BoundsError):
        result.numpy()
    with pytest.raises(kg.BoundsError):
        take(floats(5, 6), np.array([9, 0]))
    assert_array_equal(take(table, kg.asarray([1, 0])), [6, 5])


def test_a_loop_of_dispatches(device):
    @kg.kernel
    def spread(x, rounds):
        i = kg.arange(x.shape[0])
        for t in range(rounds):
            x[i] = x.get(i - 1, fill=0) + x[i] + t

    for rounds in 0, 1, 5:
        x, expected = kg.asarray(np.arange(700, dtype="i4")), np.arange(700)
        spread(x, rounds)
        for t in range(rounds):
            expected = np.pad(expected, (1, 0))[:-1] + expected + t
        assert_array_equal(x, expected)
    assert device.name == "cpu" or any(isinstance(step, Repeat) for step in last_plan(spread).steps)


def test_a_result_over_the_limits_is_refused_before_the_launch(gpu):
    @kg.kernel
    def grid(rows, columns):
        r, c = kg.arange(rows), kg.arange(columns)
        return (r + c).order(r, c)

    assert_array_equal(grid(2, 2), [[0, 1], [1, 2]])
    with pytest.raises(kg.ShapeError, match="Split the work"):
        grid(2**16, 2**16)
    if gpu.limits.max_buffer_bytes < 2**32:
        with pytest.raises(kg.DeviceError, match="max_buffer_bytes"):
            grid(2**15, 2**15)


@pytest.mark.parametrize("api", ["wgpu", "vulkan"])
def test_a_tensor_larger_than_one_binding(api):
    @kg.kernel
    def ends(x):
        return x[0] + x[-1]

    @kg.kernel
    def last_of(length):
        i = kg.arange(length)
        return (i & 127).astype(kg.i32).order(i)

    with open_device(api, "webgpu"):
        x = np.zeros(2**25 + 1, "f4")
        x[[0, 9, -1]] = 1, 3, 7
        array = kg.asarray(x)
        assert [float(ends(view)) for view in (array[:10], array, array[9:], array[9:2**25], array[::-1])] == [
            4, 8, 10, 3, 8,
        ]  # fmt: skip
        del array
        assert_array_equal(last_of(3), [0, 1, 2])
        assert_array_equal(last_of(2**25 + 3)[-4:], [127, 0, 1, 2])
