"""Reductions and scans along rows whose few channels alternate in memory, as the colours of an image do."""

from unittest import mock

import numpy as np
import pytest

import kgen as kg
from kgen.compiler.planning import interleaving
from kgen.compiler.selection import is_better
from kgen.runtime.simulator import tensor_core_target
from tests.programs.devices import open_device
from tests.support.plans import plan_of
from tests.support.spread import spread
from tests.support.ways import Ways, whole


def totals(x):
    n, t, c = kg.axes(3)
    return kg.sum(x[n, t, c].astype(kg.f32), over=t).order(n, c)


def spread_about_the_least(x):
    n, t, c = kg.axes(3)
    above = (x[n, t, c] - kg.min(x[n, t, c], over=t)).astype(kg.f32)
    return kg.sum(above * above, over=t).order(c, n), kg.argmax(x[n, t, c], over=t).order(n, c)


def below_the_peak(x):
    n, t, c = kg.axes(3)
    return (kg.max(x[n, t, c], over=t) - x[n, t, c]).order(n, t, c)


def in_place(x):
    n, t, c = kg.axes(3)
    x[n, t, c] = kg.max(x[n, t, c], over=t) - x[n, t, c]


def running(x):
    n, t, c = kg.axes(3)
    return kg.cumsum(x[n, t, c].astype(kg.f32), over=t).order(n, t, c)


def weighted_by_the_first_channel(x):
    n, t, c = kg.axes(3)
    weight = x[n, t, 0].astype(kg.f32)
    return (kg.sum(x[n, t, c].astype(kg.f32) * weight, over=t) - kg.sum(weight, over=t)).order(n, c)


def up_to_a_length(x):
    n, c = kg.axes(2)
    total = 0.0
    for t in kg.tiles(x.shape[1] - 1 - x[n, 0, 0].astype(kg.i32)):
        total += kg.sum(x[n, t, c].astype(kg.f32), over=t)
    return total.order(n, c)


def over_the_whole_batch(x):
    n, t, c = kg.axes(3)
    return kg.sum(x[n, t, c].astype(kg.f32), over=(n, t)).order(c)


FUNCTIONS = (
    totals,
    spread_about_the_least,
    below_the_peak,
    in_place,
    running,
    weighted_by_the_first_channel,
    over_the_whole_batch,
)
ARRAYS = {
    "three of f32": ((5, 44, 3), np.float32),
    "three of u8, in odd rows": ((3, 67, 3), np.uint8),
    "two of f16": ((4, 33, 2), np.float16),
    "seven of f16": ((2, 40, 7), np.float16),
    "rows that are split": ((1, 700, 3), np.uint8),
}
TARGETS = "small-tensor-cores", "webgpu", "narrow-stores"


def array(shape, dtype):
    return np.abs(whole(*shape)).astype(dtype)


@pytest.mark.parametrize(("name", "target"), spread(ARRAYS, [(target,) for target in TARGETS]))
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_way_gives_the_oracles_answer(function, name, target):
    ways = Ways(function, [array(*ARRAYS[name])], open_device(target))
    ways.run_all(schedules=4)
    assert any("c: grid, unrolled" in schedule for schedule in ways.seen), ways.seen


@pytest.mark.parametrize("function", FUNCTIONS)
def test_on_a_driver(function, plain_gpu):
    Ways(function, [array((9, 301, 3), np.uint8)], plain_gpu).run()


@pytest.mark.driver
@pytest.mark.parametrize("function", [totals, below_the_peak, running])
def test_a_bundle_for_three_channels_takes_any_number(function, tmp_path):
    """The number of channels is a uniform here, so a thread may hold more of them than exist, or fewer."""
    program = kg.compile(kg.kernel(function), "f32[N, T, C]", typical={"N": 500, "T": 300, "C": 3})
    loaded = kg.load_program(program.save(tmp_path)[-1])
    for shape in (3, 50, 3), (3, 50, 1), (2, 5, 9), (2, 40, 0):
        x = array(shape, np.float32)
        with kg.device("cpu"):
            expected = kg.kernel(function)(x)
        np.testing.assert_array_equal(loaded(x), expected)


@pytest.mark.parametrize("shape", ["5000, 3000, 3", "200000, 100, 3", "2000, 3000, 6"])
@pytest.mark.parametrize("function", [totals, spread_about_the_least, below_the_peak])
def test_many_rows_take_one_dispatch_in_which_a_thread_holds_all_channels(function, shape):
    (dispatch,) = plan_of(function, f"f32[{shape}]", tensor_core_target()).dispatches()
    assert "c: grid, unrolled" in str(dispatch.schedule)


def mean_direction(x):
    n, t, c = kg.axes(3)
    return kg.mean(x[n, t, c] * kg.rsqrt(kg.sum(x[n, t, c] ** 2, over=c)), over=t).order(n, c)


def ranges_below_the_widest(x):
    n, t, c = kg.axes(3)
    extent = kg.max(x[n, t, c], over=t) - kg.min(x[n, t, c], over=t)
    return (extent - kg.max(extent, over=c)).order(n, c)


def sliding_sums(x):
    (n, c), i, k = kg.axes(2), kg.arange(x.shape[1] - 256), kg.arange(257)
    return kg.sum(x[n, i + k, c], over=k).order(n, i, c)


def to_time_major(x):
    n, t, c = kg.axes(3)
    return (kg.max(x[n, t, c], over=t) - x[n, t, c]).order(t, n, c)


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (mean_direction, "f32[512, 50176, 7]"),
        (ranges_below_the_widest, "f32[512, 50176, 7]"),
        (sliding_sums, "f32[16, 48000, 6]"),
        (to_time_major, "f16[300000, 40, 7]"),
        (up_to_a_length, "f16[300000, 40, 7]"),
    ],
)
def test_a_plan_is_no_slower_than_with_the_channels_as_columns(function, signature):
    chosen = plan_of(function, signature, tensor_core_target())
    with mock.patch.object(interleaving, "_interleaving_of", lambda *_: None):
        as_columns = plan_of(function, signature, tensor_core_target())
    assert not is_better(as_columns.seconds, chosen.seconds)


def test_a_tensor_may_take_more_bindings_than_there_are():
    x = array((9, 67, 7), np.int16)
    with open_device("few-pages"):
        np.testing.assert_array_equal(kg.kernel(totals)(x), x.sum(1))
