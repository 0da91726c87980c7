"""Hints, and the warnings that a large call gets where its plan is far slower than its formula needs."""

import dataclasses
import pickle
import warnings

import numpy as np
import pytest

import kgen as kg
from examples import kernels
from kgen.arrays.kernels import last_plan
from kgen.cli import main
from kgen.compiler.gradients import differentiate
from kgen.compiler.pipeline import compile_plan
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.programs.devices import open_device
from tests.support import plans
from tests.support.plans import plan_of

TARGET = tensor_core_target()
pytestmark = pytest.mark.filterwarnings("error::kgen.PerformanceWarning")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "hints", "wanted"),
    [
        (
            "f4",
            {"tiles": {"m": 32, "n": 128}, "threads": 128},
            ["128 threads", "m: grid, tile 32", "n: grid, tile 128"],
        ),
        ("f4", {"tiles": {"k": 4}}, ["in slabs of 4"]),
        ("f2", {"tiles": {"m": 64, "n": 32}, "threads": 64}, ["64 threads", "m: grid, tile 64", "f16 matrices"]),
    ],
)
def test_hints_shape_a_product_and_leave_its_result(dtype, hints, wanted):
    kernel, a, b = kg.kernel(kernels.matmul, **hints), whole(130, 40, dtype=dtype), whole(40, 140, dtype=dtype)
    with open_device("tensor-cores"):
        np.testing.assert_array_equal(kernel(a, b), a @ b)
    (dispatch,) = last_plan(kernel).dispatches()
    assert [words for words in wanted if words not in dispatch.schedule] == []


@pytest.mark.parametrize("hints", [{"threads": 32, "tiles": {"c": 256}}, {"tiles": {"rows": 8}}, {"threads": 1024}])
def test_hints_shape_a_reduction(hints):
    kernel, x = kg.kernel(kernels.softmax, **hints), whole(20, 1000)
    with open_device("tensor-cores"):
        np.testing.assert_allclose(kernel(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    (dispatch,) = last_plan(kernel).dispatches()
    assert dispatch.shader.threads == hints.get("threads", dispatch.shader.threads)
    assert all(f"tile {size} " in dispatch.schedule for size in hints.get("tiles", {}).values())


@pytest.mark.parametrize("hints", [{"threads": 1024}, {"threads": 48}, {"tiles": {"m": 100}}, {"tiles": {"m": 2**20}}])
def test_a_hint_that_cannot_be_met_is_warned_of_once(hints):
    kernel = kg.kernel(kernels.matmul, **hints)
    with open_device("webgpu"):
        with pytest.warns(kg.PerformanceWarning, match="cannot have") as caught:
            np.testing.assert_array_equal(kernel(whole(40, 9), whole(9, 30)), whole(40, 9) @ whole(9, 30))
        kernel(whole(41, 9), whole(9, 30))
    assert [each.filename for each in caught] == [kernels.__file__]


def depthwise(x, w):
    (b, c, r, s), y, z = kg.axes(4), kg.arange(x.shape[2]), kg.arange(x.shape[3])
    return kg.sum(x.get(b, c, y + r - 3, z + s - 3, fill=0) * w[c, r, s], over=(r, s)).order(b, c, y, z)


def schedule_of_depthwise(**hints):
    signature = "f32[128, 96, 56, 56], f32[96, 7, 7]"
    (dispatch,) = kg.compile(kg.kernel(depthwise, **hints), signature, machine="nvidia").dispatches
    return dispatch.schedule


def test_a_hint_that_changes_nothing_or_cannot_be_met_leaves_the_best_schedule():
    best = schedule_of_depthwise()
    assert schedule_of_depthwise(threads=int(best.split()[0])) == best
    with pytest.warns(kg.PerformanceWarning, match="cannot have"):
        assert schedule_of_depthwise(threads=4096) == best


def test_the_schedules_that_meet_a_hint_are_compared():
    assert not schedule_of_depthwise().startswith("256 threads")
    schedule = schedule_of_depthwise(threads=256)
    assert schedule.startswith("256 threads") and "unrolled" in schedule


def test_a_hint_that_costs_much_is_followed_and_warned_of():
    with pytest.warns(kg.PerformanceWarning, match="the hints make depthwise take about"):
        assert "grid, tile 1024 " in schedule_of_depthwise(tiles={"z": 1024})


def test_a_hint_must_name_an_axis(on_the_oracle):
    kernel = kg.kernel(kernels.matmul, tiles={"j": 64})
    for attempt in lambda: kernel(whole(2, 2), whole(2, 2)), lambda: kg.compile(kernel):
        with pytest.raises(kg.CompileError, match=r"(?s)'j', which is no axis.*k, m, n"):
            attempt()


@pytest.mark.parametrize("hints", [{"threads": 0}, {"threads": 1.5}, {"tiles": [64]}, {"tiles": {"m": "64"}}])
def test_a_hint_is_a_positive_number(hints):
    with pytest.raises(kg.ArgumentError):
        kg.kernel(kernels.matmul, **hints)


def doubled(x):
    (i,) = kg.axes(1)
    return (2 * x[i]).order(i)


def test_hints_reach_a_bundle_and_outlive_a_pickle():
    kernel = pickle.loads(pickle.dumps(kg.kernel(doubled, threads=32, tiles={"i": 512})))
    (dispatch,) = kg.compile(kernel, "f32[65536]").dispatches
    assert dispatch.schedule.startswith("32 threads; i: grid, tile 512 ")


def expert_for_each_row(x, w, expert):
    m, n, k = kg.axes(3)
    return kg.sum(x[m, k] * w[expert[m], n, k], over=k).order(m, n)


def masked_product(x, w, lengths):
    m, n, k = kg.axes(3)
    return kg.sum(kg.where(k < lengths[m], x[m, k] * w[n, k], 0), over=k).order(m, n)


def unrounded_product(x, w):
    m, n, k = kg.axes(3)
    return kg.sum(kg.tanh(x[m, k]) * w[n, k], over=k).order(m, n)


def long_loop(u, steps):
    (i,) = kg.axes(1)
    for _ in range(2000):
        u[i] = u.get(i - 1, fill=0) + u.get(i + 1, fill=0)


def relax(u):
    (i,) = kg.axes(1)
    while kg.max(u[i], over=i) > 1:
        u[i] = (u.get(i - 1, fill=0) + u.get(i + 1, fill=0)) / 2


def plain_attention(q, k, v):
    h, i, j, d, e = kg.axes(5)
    weight = kg.exp(kg.sum(q[h, i, d] * k[h, j, d], over=d))
    return kg.sum((weight / kg.sum(weight, over=j)).astype(kg.f16) * v[h, j, e], over=j).order(h, i, e)


def band_of_scores(q, k):
    (i, d), back = kg.axes(2), kg.arange(256)
    return kg.sum(q[i, d] * k.get(i - back, d, fill=0), over=d).order(i, back)


def pull_of_neighbours(w, a, b):
    i, j, d = kg.axes(3)
    return kg.sum(w[i, j] * (a[i, d] - b[j, d]), over=j).order(i, d)


def spread_over_windows(x, w):
    (i, c, o, u), out = kg.axes(4), kg.zeros((2 * x.shape[0] + w.shape[1], w.shape[0]))
    out[2 * i + u, o] += kg.sum(x[i, c] * w[o, u, c], over=c)
    return out


def score_for_each_output(q, k, v, starts):
    i, (d, e) = kg.arange(starts.shape[0] - 1), kg.axes(2)
    total = 0.0
    for t in range(starts[i], starts[i + 1]):
        total += kg.exp(kg.sum(q[i, d] * k[t, d], over=d)) * v[t, e]
    return total.order(i, e)


@pytest.mark.parametrize(
    ("kernel", "signature", "line", "cause", "remedy"),
    [
        (expert_for_each_row, "f16[4096, 1024], f16[8, 1024, 1024], i32[4096]", "w[expert", "loaded index", "kg.tiles"),
        (masked_product, "f16[4096, 1024], f16[4096, 1024], i32[4096]", "kg.where", "kg.where", "one of the factors"),
        (unrounded_product, "f16[4096, 4096], f16[4096, 4096]", "kg.tanh", "matrix units", "astype(kg.f16)"),
        (long_loop, "f32[100000], i32", "range(2000)", "2,000 rounds", "kg.scan"),
        (plain_attention, ", ".join(["f16[32, 4096, 64]"] * 3), "q[h, i, d]", "MB of memory", "kg.tiles"),
        (band_of_scores, "f16[131072, 128], f16[131072, 128]", "i - back", "offsets from its rows", "kg.tiles"),
        (pull_of_neighbours, "f32[8192, 8192], f32[8192, 256], f32[8192, 256]", "kg.sum", "difference", "multiply it"),
        (spread_over_windows, "f16[100000, 128], f16[128, 16, 128]", "+=", "atomics", "axes of their own"),
        (relax, "f32[1000000]", "while", "one workgroup takes all 1,000,000", "range(most)"),
        (
            score_for_each_output,
            "f32[64, 65536], f32[2000, 65536], f32[2000, 16384], i32[65]",
            "kg.sum",
            "times over",
            ".order",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_slow_plan_names_its_cause_and_a_remedy(kernel, signature, line, cause, remedy):
    (warning,) = plan_of(kernel, signature, TARGET).warnings
    assert line in warning.at.text and cause in warning.message and remedy in warning.remedy


def test_a_small_call_gets_no_warning():
    assert not plan_of(expert_for_each_row, "f16[256, 64], f16[8, 64, 64], i32[256]", TARGET).warnings
    assert not plan_of(relax, "f32[10000]", TARGET).warnings


def test_a_product_with_scales_for_each_block_is_not_said_to_have_a_loaded_index():
    def scaled_blocks(a, b, a_scales, b_scales):
        (m, n, g), k = kg.axes(3), kg.arange(128)
        block = kg.sum(a[m, g * 128 + k] * b[n, g * 128 + k], over=k)
        return kg.sum(block * a_scales[m, g] * b_scales[n // 128, g], over=g).order(m, n)

    assert not plan_of(scaled_blocks, "i8[4096, 4096], i8[4096, 4096], f32[4096, 32], f32[32, 32]", TARGET).warnings


@pytest.mark.parametrize(("activation", "warns"), [(lambda x: kg.maximum(x, 0), False), (kg.tanh, True)])
def test_the_gradient_of_an_activated_product_has_matrix_units_or_a_warning(activation, warns, monkeypatch):
    def layer(x, w, *, activation):
        m, n, k = kg.axes(3)
        return activation(kg.sum(x[m, k] * w[n, k], over=k)).astype(kg.f16).order(m, n)

    monkeypatch.setattr(plans, "compile_plan", lambda f, *rest: compile_plan(differentiate(f, [0, 1], [0]), *rest))
    plan = plan_of(layer, "f16[4096, 4096], f16[4096, 4096]", TARGET, activation=activation)
    assert any("by FMA" in dispatch.schedule for dispatch in plan.dispatches()) == warns
    assert ["If this is a gradient" in warning.remedy for warning in plan.warnings] == [True] * warns


def test_a_product_of_f32_is_not_told_to_round():
    for signature in "f32[4096, 4096], f32[4096, 4096]", "f32[4096, 4096], f16[4096, 4096]":
        assert not plan_of(kernels.matmul, signature, TARGET).warnings


def test_a_call_warns_once_at_the_users_line():
    slow = dataclasses.replace(TARGET.machine, clock=1e4)
    kernel = kg.kernel(expert_for_each_row)
    device = from_backend(SimulatorBackend(dataclasses.replace(TARGET, machine=slow)))
    with device, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in 64, 64, 72:
            kernel(whole(rows, 64, dtype="f2"), whole(2, 64, 64, dtype="f2"), np.zeros(rows, "i4"))
    (warning,) = caught
    assert warning.category is kg.PerformanceWarning and "Sort the rows" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, expert_for_each_row.__code__.co_firstlineno + 2)


def test_explain_gives_the_estimate_the_reasons_and_the_candidates(capsys):
    signature = "f32[64, 16384], f32[16384, 64]"
    arguments = [kernels.__file__, "--kernel", "matmul", "--signature", signature, "--device", "cpu", "--candidates"]
    assert main(["explain", *arguments]) == 0
    text = capsys.readouterr().out
    assert "estimate " in text and "bound by " in text
    assert "kernels.py:" in text and "the sum is split into parts" in text
    assert text.split("candidates for matmul_0")[1].count(" us, bound by") >= 8
