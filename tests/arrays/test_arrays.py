"""Arrays: transfers, views and conversions."""

import copy
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import kgen as kg
from kgen import ops
from kgen.runtime.launch.calls import overlap


@kg.kernel
def plus_one(x):
    every = kg.axes(x.ndim)
    return (x[*every] + 1).order(*every)


@kg.kernel
def row_sums(x):
    r, c = kg.axes(2)
    return kg.sum(x[r, c], over=c).order(r)


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16, "i4", "u4", "i2", "u2", "i1", "u1", "?"])
def test_five_elements_go_up_and_come_back(device, dtype):
    x = np.array([1, 0, 3, 0, 5]).astype(dtype)
    array = kg.asarray(x)
    assert (array.shape, array.ndim, array.size, array.device, len(array)) == ((5,), 1, 5, device, 5)
    assert_array_equal(array.numpy(), x, strict=True)
    assert_array_equal(np.asarray(array[1:4]), x[1:4], strict=True)


def test_empty_and_zero_dimensional_arrays(device):
    assert kg.asarray(np.zeros((0, 3), "f4")).T.numpy().shape == (3, 0)
    assert kg.asarray(2.5).numpy().shape == ()
    assert (float(kg.asarray(2.5)), int(kg.asarray([7])), bool(kg.asarray(False))) == (2.5, 7, False)
    assert_array_equal(row_sums(kg.asarray(np.zeros((0, 3), "f4")).T), [0, 0, 0])


def test_an_array_is_a_copy_both_ways(device):
    x = np.arange(4, dtype="f4")
    array = kg.asarray(x)
    x[:] = array.numpy()[:] = 9
    assert_array_equal(array, [0, 1, 2, 3])


def test_a_transfer_of_several_pieces_at_an_odd_offset(plain_gpu):
    x = np.random.default_rng(0).integers(0, 256, (70 << 20) + 3, dtype="u1")
    array = kg.asarray(x)
    assert np.array_equal(array[3:].numpy(), x[3:])
    assert np.array_equal(array[1 : 1 << 20].numpy(), x[1 : 1 << 20])
    assert np.array_equal(array[:: 1 << 20].numpy(), x[:: 1 << 20])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_views_agree_with_numpy(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    whole = np.arange(np.prod(shape, dtype=int), dtype="i4").reshape(shape)
    root = kg.asarray(whole, device="cpu")
    x, array = whole, root
    for _ in range(2):
        index = data.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
        x, array = np.asarray(x[index]), array[index]
        if data.draw(st.booleans()):
            x, array = x.T, array.T
    assert_array_equal(array.numpy(), x, strict=True)
    other = data.draw(hnp.basic_indices(shape))
    assert overlap(array._layout.phantom(), root[other]._layout.phantom()) == np.isin(x, whole[other]).any()
    rows = data.draw(st.sampled_from([n for n in range(1, x.size + 2) if x.size % n == 0]))
    reshaped = array.reshape(rows, 1, -1)
    assert_array_equal(reshaped.numpy(), x.reshape(rows, 1, -1), strict=True)
    if x.size > 1:
        assert (reshaped._stored() is array._stored()) == np.shares_memory(x, x.reshape(rows, 1, -1))


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1"])
def test_a_view_at_an_unaligned_offset(device, dtype):
    assert_array_equal(plus_one(kg.asarray(np.arange(10, dtype=dtype))[3:]), np.arange(4, 11))


def test_strides_of_arrays_are_honoured(device):
    array = kg.asarray(np.arange(6, dtype="f4").reshape(2, 3))
    assert_array_equal(row_sums(array.T), [3, 5, 7])
    assert_array_equal(row_sums(array[::-1, ::-2]), [8, 2])


def test_a_transpose_at_high_rank_flattens(device):
    x = np.arange(48, dtype="f4").reshape(2, 3, 2, 2, 2)
    flat = kg.asarray(x).T.reshape(-1).numpy()
    assert_array_equal(flat[:6], [0, 24, 8, 32, 16, 40])
    assert_array_equal(flat, x.T.ravel())


def test_numpy_arguments_in_any_layout(device):
    a = np.arange(6, dtype="f4").reshape(2, 3)
    frozen = a.T.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + frozen.tobytes(), "f4", offset=1).reshape(3, 2)
    for x in a.T, np.asfortranarray(a.T), frozen, a.T.astype(">f4"), a[::-1].T, unaligned:
        assert_array_equal(row_sums(x), np.array([3, 5, 7], "f4"), strict=True)
    assert_array_equal(row_sums(np.broadcast_to(np.float32(2), (3, 2))), [4, 4, 4])


def test_bf16_goes_through_a_kernel(device):
    x = np.array([1.5, -3, 256], ml_dtypes.bfloat16)
    assert_array_equal(plus_one(x), np.array([2.5, -2, 256], ml_dtypes.bfloat16), strict=True)


def test_asarray_converts(device):
    assert_array_equal(kg.asarray([1.5, -300, np.nan, 1e9], kg.i8).numpy(), np.array([1, -128, 0, 127], "i1"))
    assert_array_equal(kg.asarray(np.array([1.00390625, 3]), kg.bf16).numpy().astype("f4"), [1, 3])
    assert_array_equal(kg.asarray(np.array([2, 3], "u2"), "bf16").numpy().astype("f4"), [2, 3])
    array = kg.asarray([1.5, 2.5])
    assert kg.asarray(array) is array
    assert_array_equal(kg.asarray(array, np.float16).numpy(), np.array([1.5, 2.5], "f2"), strict=True)
    moved = kg.asarray(array[::-1], device="cpu")
    assert moved.device is kg.device("cpu") and moved.numpy().tolist() == [2.5, 1.5]


def test_i64_is_kept_only_where_the_device_has_it(device):
    x = np.array([2**40, -1])
    if "i64" in device.features:
        assert_array_equal(plus_one(kg.asarray(x, kg.i64)), x + 1, strict=True)
    else:
        with pytest.raises(kg.DeviceError, match="lacks the feature i64"):
            kg.asarray(x, kg.i64)


def test_asarray_warns_of_narrowing_only_where_no_type_was_chosen():
    with kg.device("cpu"):
        with pytest.warns(kg.PrecisionWarning, match="float64") as caught:
            assert kg.asarray(np.ones(2)).dtype == kg.f32
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            assert [kg.asarray(np.ones(2), kg.f32).dtype, kg.asarray([1, 2]).dtype] == [kg.f32, kg.i32]


def test_copies_and_pickles_own_their_memory(device):
    array = kg.asarray([1, 2, 3])
    for twin in copy.copy(array), copy.deepcopy(array), pickle.loads(pickle.dumps(array)):
        assert twin._stored() is not array._stored() and twin.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda a: a[2], kg.BoundsError, "index 2 is outside dimension 0"),
        (lambda a: a[0, 0, 0], kg.BoundsError, "too many"),
        (lambda a: a[[0, 2]], kg.BoundsError, "index 2 is outside dimension 0"),
        (lambda a: a[0.5], kg.ShapeError, "an index must be integers"),
        (lambda a: a[::0], kg.ShapeError, "step cannot be zero"),
        (lambda a: a.reshape(4, -1), kg.ShapeError, "cannot be reshaped"),
        (lambda a: a.reshape(-2, -3), kg.ShapeError, "cannot be reshaped"),
        (bool, kg.ShapeError, "not one number"),
        (lambda a: kg.asarray(a, np.float64), kg.ShapeError, "no type float64"),
        (lambda _: kg.asarray([2**31]), kg.ShapeError, "2147483648, which does not fit i32"),
        (lambda _: kg.asarray([1j]), kg.ShapeError, "complex128"),
        (lambda _: kg.asarray("text"), kg.ShapeError, "is a str"),
        (lambda _: kg.asarray([[1], [1, 2]]), kg.ShapeError, "cannot be read as an array"),
        (lambda _: kg.asarray(np.ma.ones(2)), kg.ShapeError, "masked"),
        (lambda _: kg.asarray(np.broadcast_to(True, 2**31)), kg.ShapeError, "indexes at most"),
    ],
)
def test_misuse_is_named(use, error, text):
    with kg.device("cpu"), pytest.raises(error, match=text):
        use(kg.asarray(np.ones((2, 3), "f4")))


@pytest.mark.usefixtures("on_the_oracle")
def test_an_in_place_operator_writes_to_a_numpy_array():
    total = alias = np.ones(2, np.float32)
    total += kg.asarray([1, 2], kg.f32)
    assert total is alias
    assert alias.tolist() == [2, 3]


@pytest.mark.usefixtures("on_the_oracle")
def test_a_dtype_equals_numpys():
    pairs = [(kg.f32, np.float32), (kg.bf16, ml_dtypes.bfloat16), (kg.u8, np.uint8), (kg.i8, np.int8), (kg.bool, bool)]
    for ours, _ in pairs:
        for other, theirs in pairs:
            assert (ours == theirs) == (theirs == ours) == (ours == np.dtype(theirs)) == (ours is other)
    assert kg.f32 != np.float64
    assert (kg.asarray([1], float).dtype, kg.asarray([1], int).dtype) == (kg.f32, kg.i32)


@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize("mistake", [lambda x: x.reshape(3), lambda x: x[2], lambda x: x[0, 0], lambda x: x.backward()])
def test_an_arrays_own_errors_point_at_the_caller(mistake):
    with pytest.raises(kg.Error) as caught:
        mistake(kg.asarray([1, 2], kg.f32))
    assert (caught.value.at.file, caught.value.at.line) == (__file__, mistake.__code__.co_firstlineno)


@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.argsort(x, kind="stable"),
        lambda m, x: m.sort(x, stable=True),
        lambda m, x: m.einsum("i,j", x, x, optimize=True),
        lambda m, x: m.ones_like(x, shape=(2, 1)),
        lambda m, x: m.arange(stop=3),
        lambda m, x: divmod(x, 2),
        lambda m, x: (round(x[0]), round(x[1], 1), x.itemsize),
    ],
)
def test_numpys_spellings(call):
    host = np.float32([2.75, -1.5, 2.75])
    np.testing.assert_array_equal(call(ops, kg.asarray(host)), call(np, host))
