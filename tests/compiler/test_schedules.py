"""Kinds of work that have schedules of their own get them, and give NumPy's answers under each."""

import numpy as np
import pytest

import kgen as kg
from examples.sparse import sparse_matvec
from kgen.arrays.kernels import last_plan
from kgen.runtime.device import from_backend, steered
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target

rng = np.random.default_rng(0)


@pytest.fixture
def simulator():
    with from_backend(SimulatorBackend(tensor_core_target())) as device:
        yield device


def whole_numbers(*shape):
    return rng.integers(-50, 50, shape).astype(np.float32)


def min_plus(a, b):
    m, n, k = kg.axes(3)
    return kg.min(a[m, k] + b[k, n], over=k).order(m, n)


def nearest(points, centres):
    p, c, d = kg.axes(3)
    return kg.argmin(kg.sum(kg.abs(points[p, d] - centres[c, d]), over=d), over=c).order(p)


def in_phase(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(kg.round(2 * kg.cos(a[m, k] - b[k, n])), over=k).order(m, n)


def pairwise_cases():
    a, b = whole_numbers(130, 68), whole_numbers(68, 132)
    yield min_plus, (a, b), (a[:, :, None] + b).min(1)
    yield in_phase, (a, b), np.round(2 * np.cos(a[:, :, None] - b)).sum(1)
    points, centres = whole_numbers(1001, 3), whole_numbers(401, 3)
    yield nearest, (points, centres), np.abs(points[:, None] - centres).sum(2).argmin(1)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize(("body", "args", "expected"), list(pairwise_cases()), ids=["min_plus", "in_phase", "nearest"])
def test_all_pairs_under_each_schedule(simulator, body, args, expected, number):
    with steered(simulator, choose=lambda candidates: min(number, len(candidates) - 1)):
        np.testing.assert_array_equal(kg.kernel(body)(*args), expected)


def test_all_pairs_load_fewer_items_than_they_compute():
    program = kg.compile(kg.kernel(min_plus), "f32[2048, 2048], f32[2048, 2048]")
    (dispatch,) = program.dispatches
    assert 0 < 4 * (dispatch.code.count("= a[") + dispatch.code.count("= b[")) <= dispatch.code.count("min(")


def test_a_long_function_of_pairs_is_not_unrolled_along_the_sum():
    program = kg.compile(kg.kernel(in_phase), "f32[2048, 1024], f32[1024, 2048]", profile="webgpu", machine="nvidia")
    (dispatch,) = program.dispatches
    assert dispatch.code.count("\n") < 20_000


def tally(out, bins, x, *, op):
    (i,) = kg.axes(1)
    kg.scatter(out, (bins[i],), x[i], op=op)


@pytest.mark.parametrize(("op", "dtype"), [("add", "i4"), ("add", "f4"), ("min", "f4"), ("max", "u4"), ("min", "i4")])
@pytest.mark.parametrize("where", ["simulator", "gpu"])
def test_a_small_tally_goes_through_shared_memory(request, plain_gpu, where, op, dtype):
    bins, x = rng.integers(0, 290, 20_001, np.int32), rng.integers(1, 99, 20_001).astype(dtype)
    out, kernel = np.full(300, 40, dtype), kg.kernel(tally)
    expected = out.copy()
    {"add": np.add, "min": np.minimum, "max": np.maximum}[op].at(expected, bins, x)
    with request.getfixturevalue("simulator") if where == "simulator" else plain_gpu:
        kernel(out, bins, x, op=op)
    np.testing.assert_array_equal(out, expected)
    assert [array.access for array in last_plan(kernel).steps[0].shader.shared] == ["atomic"]


def test_threads_lie_along_the_entries_of_a_sparse_row():
    (dispatch,) = kg.compile(sparse_matvec, "i32[100001], i32[3000000], f32[3000000], f32[100000]").dispatches
    assert "(t0" in next(line for line in dispatch.code.splitlines() if "entry: inner" in line)


def blocks(out, x, *, step):
    block, j = kg.axes(2)
    out[block * step + j] += x[block, j]


@pytest.mark.parametrize("step", [4, 5, 6])
def test_blocks_need_atomics_only_if_they_overlap(simulator, step):
    x, out, kernel = whole_numbers(70, 5), np.zeros(420, np.float32), kg.kernel(blocks)
    expected = out.copy()
    np.add.at(expected, np.arange(70)[:, None] * step + np.arange(5), x)
    kernel(out, x, step=step)
    np.testing.assert_array_equal(out, expected)
    (dispatch,) = last_plan(kernel).steps
    assert any(buffer.access == "atomic" for buffer in dispatch.shader.buffers) == (step < 5)


def prefix_total(x, position):
    (row,) = kg.axes(1)
    total = 0.0
    for j in kg.tiles(kg.minimum(position, x.shape[1] - 1) + 1):
        total += kg.sum(x[row, j], over=j)
    return total.order(row)


def test_a_loop_up_to_a_scalar_is_not_scheduled_for_its_first_value(simulator):
    x, kernel = whole_numbers(3, 1024), kg.kernel(prefix_total)
    for position in 0, 700:
        np.testing.assert_array_equal(kernel(x, position), x[:, : position + 1].sum(1))
    assert kernel.cache_info().misses == 1
    assert last_plan(kernel).steps[0].shader.threads >= 32
