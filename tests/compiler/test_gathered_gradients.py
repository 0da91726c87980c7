"""Indices that read no data are gathered: the gradient equals a plain scatter's, and its plan has no atomics."""

import dataclasses
import functools

import numpy as np
import pytest

import kgen as kg
from kgen.ir.nodes import walk
from kgen.runtime.simulator import tensor_core_target
from tests.programs.devices import open_device
from tests.programs.running import load
from tests.support.differences import check
from tests.support.plans import backward_plan_of

pytestmark = pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")

TARGET = dataclasses.replace(
    tensor_core_target(), features=tensor_core_target().features | {"addresses", "narrow_stores"}
)
SOURCE = """
import kgen as kg
from kgen import maximum, minimum

def floor(value):
    return kg.floor(value).astype(kg.i32)

@kg.kernel(shapes="{shapes}")
def read(x, w, s):
    (b,) = kg.axes(1)
    n, i, u = x.shape[1], kg.arange(w.shape[0]), kg.arange(w.shape[1])
    return kg.sum(x.get(b, {index}, mode="{mode}") * w[i, u], over=u).order(b, i)
"""
GATHERED = [
    *(("i + u - 2", mode) for mode in ("clamp", "wrap", "reflect")),
    *(("s - 2 * i", mode) for mode in ("clamp", "wrap", "reflect")),
    ("(i + 3) % 4", "fill"),
    ("(i + s) % n", "fill"),
    ("(i + u) % maximum(s, 1)", "fill"),
    ("i ^ 1", "fill"),
    ("(i - 2) ^ 5", "clamp"),
    ("(i + u - 1) // 2", "fill"),
    ("(i * 3 - 4) >> 1", "reflect"),
    ("n - 1 - abs(i % (2 * n - 2) - (n - 1))", "fill"),
    ("i // 4 * 4 + u", "fill"),
    ("i % 3 * 4 + i // 3", "fill"),
    ("i // 2 % 2 + i % 2 * 2 + i // 4 * 4", "fill"),
    ("i * s + u - 1", "fill"),
    ("floor((i + 0.5) * 0.5 - 0.5) + 1", "clamp"),
    ("floor(7 - i * 1.3)", "fill"),
    ("(i / 3).astype(kg.i32)", "wrap"),
]
SIZES = [(7, 7, 3, 2), (3, 13, 9, -1), (1, 5, 2, 0), (12, 6, 1, 3), (5, 0, 3, 1), (5, 4, 0, -7)]
"""The extents of x, i and u, and the scalar."""


@functools.cache
def reader(index, mode, shapes="literal"):
    return load(SOURCE.format(index=index, mode=mode, shapes=shapes))["read"]


def whole_numbers(*shape):
    """Floats whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def scattered(kernel, n, w, s, seed):
    """The gradient, from what the forward kernel makes of each unit vector."""
    with kg.device("cpu"):
        return seed @ kernel(np.eye(n, dtype=np.float32), w, s).T


def derived(kernel, n, w, s, seed):
    x = kg.asarray(np.zeros((len(seed), n), np.float32), requires_grad=True)
    kernel(x, kg.asarray(w), s).backward(kg.asarray(seed))
    return x.grad.numpy()


def assert_exact(kernel, device, sizes):
    for n, length, taps, s in sizes:
        given = n, whole_numbers(length, taps), s, whole_numbers(2, length)
        with device:
            np.testing.assert_array_equal(derived(kernel, *given), scattered(kernel, *given), str((n, length, taps, s)))


def has_atomics(plan):
    return any(node.op == "store" and node.attrs["mode"] != "set" for node in walk(plan.function.body))


@pytest.mark.parametrize(("index", "mode"), GATHERED)
def test_a_gather_is_exact_on_the_oracle(index, mode):
    assert_exact(reader(index, mode), kg.device("cpu"), SIZES + [(0, 4, 2, 1)] * (mode == "fill"))


@pytest.mark.parametrize("shapes", ["literal", "uniform"])
@pytest.mark.parametrize(("index", "mode"), GATHERED)
def test_a_gather_is_exact_in_the_simulator(index, mode, shapes):
    assert_exact(reader(index, mode, shapes), open_device("width-8"), SIZES if shapes == "uniform" else SIZES[1::3])


@pytest.mark.parametrize(("index", "mode"), [GATHERED[n] for n in (0, 2, 7, 14, 17, 18)])
def test_a_gather_is_exact_on_a_driver(index, mode, plain_gpu):
    assert_exact(reader(index, mode, "uniform"), plain_gpu, SIZES[:3])


@pytest.mark.parametrize(("index", "mode"), GATHERED)
def test_a_gather_has_no_atomics_and_grows_with_its_tensor(index, mode):
    short, long = (
        backward_plan_of(reader(index, mode), f"f32[64, {n}], f32[{n}, 3], i32", TARGET, scalars=[2])
        for n in (2**14, 2**17)
    )
    assert not has_atomics(long)
    assert long.seconds <= 12 * short.seconds


@pytest.mark.parametrize("index", ["i * 40503 % n", "i * i % n", "(i + s) * 3 % n", "i % s", "i ^ u"])
def test_an_index_that_is_too_sparse_or_has_no_inverse_is_scattered(index):
    assert has_atomics(backward_plan_of(reader(index, "fill"), "f32[64, 4096], f32[4096, 3], i32", TARGET, scalars=[2]))
    assert_exact(reader(index, "fill"), kg.device("cpu"), SIZES)


@pytest.mark.parametrize("stride", [2**30, -(2**31), 2**31 - 1])
def test_a_stride_whose_product_wraps_still_finds_its_points(stride):
    for device in kg.device("cpu"), open_device("width-8"):
        assert_exact(reader("i * s + u - 1", "fill"), device, [(6, 9, 3, stride)])


@pytest.mark.parametrize("mode", ["clamp", "wrap", "reflect"])
def test_a_shift_that_overflows_raises_and_one_that_just_fits_is_exact(mode):
    kernel = reader("i + s", mode)
    for device in kg.device("cpu"), open_device("width-8"):
        assert_exact(kernel, device, [(5, 9, 1, 2**31 - 100), (5, 9, 1, 100 - 2**31)])
        with pytest.raises(kg.BoundsError, match="past the range of an i32"):
            assert_exact(kernel, device, [(5, 9, 1, 2**31 - 3)])


def test_a_mirror_that_overflows_raises(on_the_oracle):
    with pytest.raises(kg.BoundsError, match="past the range of an i32"):
        derived(reader("minimum(i, s - i)", "fill"), 7, whole_numbers(9, 3), 2 - 2**31, whole_numbers(2, 9))


@pytest.mark.parametrize(
    ("index", "mode"),
    [
        ("abs(i + s) % n", "fill"),
        ("abs(i + u - s)", "clamp"),
        ("minimum(i, s - i)", "clamp"),
        ("(i + u) % maximum(s, 1)", "wrap"),
        ("(i + s) % 16000057", "clamp"),
        ("(i + u - 4) // maximum(s, 1) + 1", "fill"),
        ("(i + s) >> 23", "wrap"),
    ],
)
def test_a_large_scalar_or_period_adds_no_work(index, mode):
    scalars = 3, -2, 2**23 - 4, 1234567891, -1234567891
    small, large = (
        backward_plan_of(reader(index, mode), "f32[64, 512], f32[512, 3], i32", TARGET, scalars=[s])
        for s in (512, 1234567891)
    )
    assert large.seconds <= min(4 * small.seconds, 1e-3)
    for device in kg.device("cpu"), open_device("width-8"):
        assert_exact(reader(index, mode, "uniform"), device, [(7, 9, 3, s) for s in scalars])


def test_a_scaling_along_an_axis_too_long_for_exact_floats_loses_no_point(on_the_oracle):
    @kg.kernel
    def stretched(x, length):
        i = kg.arange(length)
        return x.get(kg.floor((i + 0.5) * 0.0037 - 0.5).astype(kg.i32), mode="clamp").order(i)

    length = 9_000_000
    x = kg.asarray(np.arange(33_000, dtype=np.float32), requires_grad=True)
    read = stretched(x, length)
    counts = np.bincount(read.numpy().astype(np.int32), minlength=len(x))
    read.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), counts)


@kg.kernel
def blur(x, *, mode="clamp"):
    (n,) = kg.axes(1)
    i, j = kg.arange(x.shape[1]), kg.arange(x.shape[2])
    return kg.tanh(sum([x.get(n, i + p, j + q, mode=mode) for p in (-1, 0, 1) for q in (-1, 0, 1)]) / 9).order(n, i, j)


@kg.kernel
def rolled(x):
    (n,) = kg.axes(1)
    i, j = kg.arange(x.shape[1]), kg.arange(x.shape[2])
    return (x.get(n, i + 3, j - 2, mode="wrap") * x[n, i, j]).order(n, i, j)


@kg.kernel
def padded_volume(x):
    at = [kg.arange(extent + 3) for extent in x.shape]
    return x.get(*[axis - 2 for axis in at], mode="clamp").order(*at)


@kg.kernel
def doubled(x):
    (n,) = kg.axes(1)
    i, j = kg.arange(2 * x.shape[1]), kg.arange(2 * x.shape[2])
    y, z = (i + 0.5) * 0.5 - 0.5, (j + 0.5) * 0.5 - 0.5
    a, b = kg.floor(y).astype(kg.i32), kg.floor(z).astype(kg.i32)
    corners = [(a + p, b + q) for p in (0, 1) for q in (0, 1)]
    return sum([x.get(n, p, q, mode="clamp") * (1 - abs(y - p)) * (1 - abs(z - q)) for p, q in corners]).order(n, i, j)


@pytest.mark.parametrize(("kernel", "dispatches"), [(blur, 4), (rolled, 1), (padded_volume, 5), (doubled, 5)])
def test_borders_in_several_dimensions(kernel, dispatches):
    draw = np.random.default_rng(0)
    assert check(kernel, [draw.standard_normal((2, 3, 5), np.float32)], draw, open_device("width-8"))
    plan = backward_plan_of(kernel, "f32[512, 128, 128]", TARGET)
    assert not has_atomics(plan)
    assert not plan.warnings
    assert len(list(plan.dispatches())) <= dispatches


@kg.kernel
def convolution(x, w, s, *, form="plain"):
    n, o, c, u, v = kg.axes(5)
    i, j = kg.arange(x.shape[1] // 2), kg.arange(x.shape[2] // 2)
    stride, channel = s if form == "scalar" else 2, o // 16 * 16 + c if form == "grouped" else c
    row, column = i * stride + u - 1, j * stride + v - 1
    if form == "reflected":
        pixel = x.get(n, row, column, channel, mode="reflect")
    else:
        pixel = x.get(n, row, column, channel, fill=0)
    return kg.sum(pixel * w[o, u, v, c], over=(c, u, v)).astype(x.dtype).order(n, i, j, o)


@pytest.mark.parametrize("form", ["reflected", "grouped", "scalar"])
def test_the_gradient_of_a_convolution_stays_a_product(form):
    def plan(form, depth):
        signature = f"f16[32, 56, 56, 128], f16[128, 3, 3, {depth}], i32"
        return backward_plan_of(convolution, signature, TARGET, scalars=[2], form=form)

    found = plan(form, 16 if form == "grouped" else 128)
    assert not has_atomics(found)
    assert sum("f16 matrices" in str(dispatch.schedule) for dispatch in found.dispatches()) == 1
    assert found.seconds <= 5 * plan("plain", 128).seconds


def test_a_ragged_last_group_takes_no_terms_from_beyond_it(on_the_oracle):
    @kg.kernel
    def scaled(x, w):
        o, c = kg.axes(2)
        return kg.sum(x[o // 4 * 2 + c] / w[o, c], over=c).order(o)

    x = kg.asarray(np.ones(4, np.float32), requires_grad=True)
    scaled(x, np.full((5, 2), 0.5, np.float32)).sum().backward()
    assert x.grad.tolist() == [8, 8, 2, 2]
