"""`kg.reduce`, and any other scan of which only the last position is used, does the work of a reduction."""

import numpy as np
import pytest

import kgen as kg
from kgen.ir.target import PROFILES
from tests.programs.devices import open_device
from tests.support.plans import plan_of
from tests.support.ways import Ways, half, whole


def compose(f, g):
    """Applies one affine map after another, which does not commute. Odd slopes never wrap to zero."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def along_rows(x):
    i, j = kg.axes(2)
    # This initial is no identity, so it shows if it is ever used for a position past the end.
    slope, shift = kg.reduce(compose, (x[i, j] | 1, x[i, j] + j), over=j, initial=(5, 7))
    return slope.order(i), shift.order(i)


def down_columns(x):
    i, j = kg.axes(2)
    return kg.reduce(compose, (x[j, i] | 1, x[j, i]), over=j, initial=(1, 0))[1].order(i)


def along_both(x):
    i, j = kg.axes(2)
    return kg.reduce(compose, (x[i, j] | 1, x[i, j]), over=(i, j), initial=(1, 0))[1]


def between_other_passes(x):
    i, j = kg.axes(2)
    shift = kg.reduce(compose, (x[i, j] | 1, x[i, j] - kg.max(x[i, j], over=j)), over=j, initial=(1, 0))[1]
    return (x[i, j] + shift).order(i, j)


def of_one_op(x):
    i, j = kg.axes(2)
    return kg.reduce(kg.minimum, x[i, j] + j, over=j, initial=99).order(i)


def also_used_whole(x):
    i, j = kg.axes(2)
    shift = kg.scan(compose, (x[i, j] | 1, x[i, j]), over=j)[1]
    return (kg.sum(kg.where(j == x.shape[1] - 1, shift, 0), over=j) + kg.max(shift, over=j)).order(i)


def last_marked(x):
    i, j = kg.axes(2)
    start = (kg.cast(0, kg.f16), False)
    value, found = kg.reduce(lambda a, b: kg.where(b[1], b, a), (x[i, j], x[i, j] > 1), over=j, initial=start)
    return value.order(i), found.order(i)


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("shape", [(3, 333), (270, 5)])
@pytest.mark.parametrize(
    "kernel", [along_rows, down_columns, along_both, between_other_passes, of_one_op, also_used_whole, last_marked]
)
@pytest.mark.parametrize("target", ["small-tensor-cores", "webgpu"])
def test_every_way_gives_the_oracles_answer(kernel, shape, target):
    x = half(*shape) if kernel is last_marked else whole(*shape, dtype=np.int32)
    Ways(kernel, [x], open_device(target)).run_all(schedules=3)


@pytest.mark.parametrize("length", [0, 1, 37, 300_001])
@pytest.mark.parametrize("shapes", ["literal", "uniform"])
def test_maps_are_composed_in_order(plain_gpu, length, shapes):
    x = whole(2, length, dtype=np.int32)
    slopes, shifts = (x | 1).astype(np.uint32), (x + np.arange(length)).astype(np.uint32)
    later = np.cumprod(np.c_[np.ones(2, np.uint32), slopes[:, ::-1]], axis=1, dtype=np.uint32)[:, ::-1]
    expected = [later[:, 0], (shifts * later[:, 1:]).sum(1, dtype=np.uint32)] if length else [[5, 5], [7, 7]]
    with plain_gpu:
        np.testing.assert_array_equal(np.uint32(kg.kernel(along_rows, shapes=shapes)(x)), expected)
        least = kg.kernel(of_one_op, shapes=shapes)(x)
    np.testing.assert_array_equal(least, (x + np.arange(length)).min(1, initial=99))


def two_nearest(a, b):
    def merge(p, q):
        return kg.minimum(p[0], q[0]), kg.minimum(kg.maximum(p[0], q[0]), kg.minimum(p[1], q[1]))

    i, j = kg.axes(2)
    first, second = kg.reduce(merge, (abs(a[i] - b[j]), kg.inf), over=j, initial=(kg.inf, kg.inf))
    return (first / second).order(i)


@pytest.mark.parametrize(
    ("kernel", "signature", "terms"),
    [
        (two_nearest, "f32[65536], f32[65536]", 2**32),
        (along_rows, "i32[1, 67108864]", 2**26),
        (along_rows, "i32[8192, 8191]", 2**26),
        (down_columns, "i32[8192, 8192]", 2**26),
    ],
)
def test_the_running_values_are_not_stored(kernel, signature, terms):
    plan = plan_of(kernel, signature, PROFILES["webgpu"])
    assert sum(tensor.size.constant for tensor in plan.tensors) < terms / 16 and not plan.warnings
