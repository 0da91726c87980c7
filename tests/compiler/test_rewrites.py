"""Kernels at the edges of what a rewrite may assume, which must be right whatever the search decides."""

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from tests.programs.devices import open_device
from tests.programs.running import SMALL_SIZES, as_if_large
from tests.support.ways import Ways, half, whole

CASES = {}
SLOTS = np.random.default_rng(0).integers(0, 4, (9, 2)).astype(np.int32)


def case(*arguments):
    def register(function):
        CASES[function.__name__] = function, arguments
        return function

    return register


@case(half(17, 32), half(16, 16), 3)
def loop_that_reduces_a_grouped_axis(x, w, rounds):
    m, o, c = kg.axes(3)
    total, state = kg.sum(x[m, o // 8 * 16 + c] * w[o, c], over=c), 0.0
    for _ in range(rounds):
        state = kg.abs(state * 2 - kg.max(total, over=o))
    return state.order(m), total.order(m, o)


@case(half(17, 32), half(16, 16), whole(17, 2), whole(17, 16))
def stores_that_meet_along_a_grouped_axis(x, w, groups, out):
    m, o, c = kg.axes(3)
    total = kg.sum(x[m, o // 8 * 16 + c] * w[o, c], over=c)
    groups[m, o // 8] += total
    out[m, o] = total
    groups[m, o % 2] += out[m, 15 - o]


@case(SLOTS, whole(9))
def scatters_into_the_first_rows_of_a_result(slots, values):
    row, out = kg.arange(5), kg.zeros((9, 4), kg.f32)
    out[row, slots[row, 0]] = values[row]
    out[row, slots[row, 1]] += values[row]
    return out


@case(SLOTS, whole(9))
def masked_scatters_from_more_rows_than_a_result_has(slots, values):
    row, out = kg.arange(9), kg.zeros((5, 4), kg.f32)
    if row < 5:
        out[row, slots[row, 0]] = values[row]
        out[row, slots[row, 1]] += values[row]
    return out


@case(whole(5, 44, dtype=np.int8), whole(5, 44, dtype=np.int8), half(5, 44), whole(5))
def narrow_and_masked_stores_in_rounds_left_over(x, states, marks, last):
    (row,) = kg.axes(1)
    state, was_high = 0, False
    for t in range(39, 3, -1):
        state, was_high = kg.abs(state - x[row, t]), state > 2
        states[row, t] = state.astype(kg.i8)
        if was_high:
            marks[row, t] = t
        last[row] = state
    return state.order(row), was_high.order(row)


@case(whole(9, 3), whole(9, 3))
def equal_loads_with_a_store_between(x, y):
    n, i = kg.axes(2)
    before = x[n, i] * 2
    x[n, i] = y[n, i]
    return (before - x[n, i] * 2).at(i, (i + 1) % 3).at(i, (i + 4) % 3).order(n, i)


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_way_gives_the_oracles_answer(name):
    with as_if_large():
        Ways(*CASES[name], open_device("small-tensor-cores")).run_all(schedules=2)


@pytest.mark.parametrize("device", ["cpu", "simulator"])
def test_a_cyclic_shift_does_not_overflow_at_the_end_of_i32(device):
    @kg.kernel
    def shifted(weights, *, start):
        (i,), total = kg.axes(1), 0
        for j in kg.tiles(start, start + 3):
            total += kg.sum((weights[i] * ((i + 2) % 3)).at(i, j % 3), over=j)
        return total.order()

    with kg.device("cpu") if device == "cpu" else open_device("webgpu"):
        assert shifted(np.int32([1, 10, 100]), start=2**31 - 4) == 102


def test_an_axis_with_a_hint_is_not_split():
    @kg.kernel(tiles={"o": 4})
    def grouped(x, w):
        m, o, c = kg.axes(3)
        return kg.sum(x[m, o // 16 * 16 + c] * w[o, c], over=c).order(m, o)

    with open_device("webgpu"), as_if_large(SMALL_SIZES):
        grouped(whole(17, 32), whole(32, 16))
    assert not any("split in two" in str(choice) for choice in last_plan(grouped).choices)
