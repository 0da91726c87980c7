"""Stages that hand small rows on share a dispatch, but only where no other workgroup or stage needs those rows."""

import contextlib
import dataclasses

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.machine import Sizes
from kgen.ops import row_sorts
from kgen.runtime.device import from_backend, steered
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.programs.running import as_if_large

WIDTH = 45


def permuted(x, places, row, dtype=kg.f32):
    i, moved = kg.arange(WIDTH), kg.empty((x.shape[0], WIDTH), dtype)
    moved[row, places[row, i]] = x[row, i]
    return moved


def twice(x, places):
    row, i = kg.arange(x.shape[0]), kg.arange(WIDTH)
    moved = permuted(permuted(x, places, row), places, row)
    return (moved[row, i] - moved.get(row, i - 1)).order(row, i)


def sparse(x, places):
    """Two stages write the row, and several points store to one element."""
    row, i, j = kg.arange(x.shape[0]), kg.arange(WIDTH), kg.arange(WIDTH)
    marks = kg.cast(0, kg.i32).order(row, kg.arange(WIDTH))
    marks[row, places[row, i] // 3] = 7
    window = kg.arange(3)
    return (x[row, j] + kg.sum(marks.get(row, j + window), over=window)).order(row, j)


def across_rows(x, places):
    row, i = kg.arange(x.shape[0]), kg.arange(WIDTH)
    return permuted(x, places, row).get(row - 1, i).order(row, i)


def also_returned(x, places):
    row, i = kg.arange(x.shape[0]), kg.arange(WIDTH)
    moved = permuted(x, places, row)
    return moved.get(row, i + 1).order(row, i), moved


def read_again_later(x, places):
    row, i = kg.arange(x.shape[0]), kg.arange(WIDTH)
    moved = permuted(x, places, row)
    shifted = moved.get(row, i + 1).order(row, i)
    return kg.max(moved[row, i] * shifted.get(row - 1, i), over=row).order(i)


def narrow(x, places):
    row, i = kg.arange(x.shape[0]), kg.arange(WIDTH)
    return permuted(x, places, row, kg.f16).get(row, i + 1).order(row, i)


def arguments(rows):
    draw = np.random.default_rng(rows)
    return draw.integers(-9, 9, (rows, WIDTH)).astype("f4"), draw.random((rows, WIDTH)).argsort().astype("i4")


@contextlib.contextmanager
def simulated(choice=0, **limits):
    target = tensor_core_target()
    target = dataclasses.replace(target, limits=dataclasses.replace(target.limits, **limits))
    device = from_backend(SimulatorBackend(target, duplicate_stores=True))
    with as_if_large(Sizes(large_call=1, phase_rows=0)), steered(device, choose=lambda some: choice % len(some)):
        yield


def check(function, rows=(5,), shapes="literal"):
    """Compares with the oracle, and says whether some dispatch keeps rows in shared memory."""
    kernel = kg.kernel(function, shapes=shapes)
    for count in rows:
        with kg.device("cpu"):
            want = kg.kernel(function)(*arguments(count))
        np.testing.assert_array_equal(kernel(*arguments(count)), want)
    return any(buffer.holds_tensors for each in last_plan(kernel).dispatches() for buffer in each.shader.shared)


@pytest.mark.parametrize("choice", range(5))
@pytest.mark.parametrize("function", [twice, sparse])
def test_rows_stay_in_shared_memory_under_every_schedule(function, choice):
    with simulated(choice):
        assert check(function)


def test_any_number_of_rows_in_a_folded_grid():
    with simulated(max_groups=4):
        assert check(twice, (7, 1, 0, 10), "uniform")


@pytest.mark.parametrize("function", [across_rows, also_returned, read_again_later, narrow])
def test_rows_that_others_need_go_through_memory(function):
    with simulated():
        assert not check(function)


def test_rows_that_do_not_fit_go_through_memory():
    with simulated(shared_bytes=4 * WIDTH - 4):
        assert not check(twice)


def test_an_index_into_a_shared_row_is_checked():
    x, places = arguments(5)
    places[2, 3] = 3 * WIDTH
    with simulated(), pytest.raises(kg.BoundsError):
        kg.kernel(sparse)(x, places)


def test_a_sort_in_shared_memory(gpu):
    x = np.random.default_rng(0).integers(-9, 9, (3, 90)).astype("f4")
    sort = kg.kernel(row_sorts._sort_by_merging)
    with as_if_large(Sizes(large_call=1, phase_rows=0)):
        _, origins = sort(x, key=row_sorts.ascending, run=12, merges=(4, 2), tracks=True)
    assert len(list(last_plan(sort).dispatches())) == 1
    np.testing.assert_array_equal(origins, x.argsort(kind="stable"))
