"""Kernels that need more bindings than a device has."""

import dataclasses

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import Kernel, last_plan
from kgen.ir.emit import Emitter
from kgen.ir.plan import Repeat
from kgen.ir.target import PROFILES
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend
from tests.support.devices import open_device

same = np.testing.assert_array_equal


def small_bindings(profile="vulkan1.3", size=1 << 15):
    plain = PROFILES[profile]
    limits = dataclasses.replace(plain.limits, max_binding_bytes=size)
    return from_backend(SimulatorBackend(dataclasses.replace(plain, limits=limits)))


def numbers(*shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@kg.kernel
def add(a, b):
    at = kg.axes(a.ndim)
    return (a[*at] + b[*at]).order(*at)


@pytest.mark.parametrize(
    ("profile", "shape", "dtype"),
    [
        ("vulkan1.3", (8193,), np.float32),
        ("vulkan1.3", (131, 97), np.int32),
        ("vulkan1.3", (40001,), np.int8),
        ("webgpu", (3, 6667), np.int32),
    ],
)
def test_pointwise_work_on_large_tensors_is_split(profile, shape, dtype):
    a, b = numbers(*shape, dtype=dtype), numbers(*shape, dtype=dtype, seed=1)
    with small_bindings(profile):
        same(add(a, b), a + b)


def test_large_tensors_of_changing_length_and_views_of_them():
    a, b = numbers(12000), numbers(12000, seed=1)
    with small_bindings():
        for n in (10, 9000, 9004):
            same(add(a[:n], b[:n]), a[:n] + b[:n])
        same(add(kg.asarray(a)[3:], kg.asarray(b)[:2:-1]).numpy(), a[3:] + b[:2:-1])


def test_stencils_rows_and_updates_in_place_are_split():
    @kg.kernel
    def step(u, v, w):
        i, j = kg.axes(2)
        u[i, j] += v.get(i - 1, j, fill=0) + v.get(i + 1, j + 1, fill=0) * w[i, j] - kg.sum(w[i, j], over=j)

    u, v, w = (numbers(200, 50, seed=seed) for seed in range(3))
    padded = np.pad(v, 1)
    expected = u + padded[:-2, 1:-1] + padded[2:, 2:] * w - w.sum(1, keepdims=True)
    with small_bindings():
        step(u, v, w)
    same(u, expected)


def test_long_reductions_and_scans_of_large_tensors_are_split():
    @kg.kernel
    def running(a, b):
        (i,) = kg.axes(1)
        return kg.sum(a[i] * b[i], over=i), kg.cumsum(a[i] - b[i], over=i).order(i)

    a, b = numbers(20000), numbers(20000, seed=1)
    with small_bindings():
        total, sums = running(a, b)
    same(total, a @ b)
    same(sums, np.cumsum(a - b))


def test_a_sum_of_tensors_over_128_mib_fits_four_bindings():
    n = 2**25 + 5
    program = kg.compile(add, f"f32[{n}], f32[{n}]", profile="vulkan1.3")
    assert len(program.dispatches) == 2


@kg.kernel
def walk_rows(starts, values, running, marks, counts):
    row = kg.arange(starts.shape[0] - 1)
    halves = kg.zeros(values.shape, kg.f16)
    total, last = 0, -1
    for t in range(starts[row], starts[row + 1]):
        total, last = total + values[t], t
        running[t] = total
        marks[t] = total > 0
        halves[t] = total / 2
        counts[values[t] + 9] -= 1
    return halves, total.order(row), last.order(row)


@pytest.mark.parametrize("api", ["simulator", "wgpu", "vulkan"])
def test_a_loop_with_loaded_bounds_writes_more_tensors_than_bindings(api):
    starts, values = np.array([1, 4, 4, 9, 12], np.int32), numbers(13)
    running, marks, counts = np.full(13, 77, np.int32), np.ones(13, bool), np.zeros(19, np.int32)
    rows = np.split(values, starts)[1:-1]
    sums = np.concatenate([row.cumsum() for row in rows])
    with small_bindings() if api == "simulator" else open_device(api, "vulkan1.3"):
        halves, totals, lasts = walk_rows(starts, values, running, marks, counts)
    same(running, [77, *sums, 77])
    same(marks, [True, *(sums > 0), True])
    same(halves, [0, *(sums / 2), 0])
    same(counts, -np.bincount(values[1:12] + 9, minlength=19))
    same(totals, [row.sum() for row in rows])
    same(lasts, [3, -1, 8, 11])


def test_a_split_may_leave_the_end_of_a_tensor_unread():
    @kg.kernel
    def first_halves(a, b):
        i = kg.arange(a.shape[0] // 2)
        return (a[i] + b[i]).order(i)

    a, b = numbers(30000), numbers(30000, seed=1)
    with small_bindings():
        same(first_halves(a, b), (a + b)[:15000])


def test_split_work_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))
    tuned = Kernel(add.__wrapped__, tuning_seconds=0.01)
    a, b = numbers(8200), numbers(8200, seed=1)
    with small_bindings():
        same(tuned(a, b), a + b)


def test_sums_down_the_rows_of_large_tensors_are_split():
    @kg.kernel
    def project(x, w):
        m, n, k = kg.axes(3)
        return kg.sum(x[m, k] * w[k, n], over=k).order(m, n)

    x, w = numbers(2, 50), numbers(50, 500, seed=1)
    with small_bindings():
        same(project(x, w), x @ w)


def test_sections_end_with_rows_of_tiles():
    @kg.kernel
    def shares(x):
        r, c = kg.axes(2)
        return (kg.cumsum(x[r, c], over=c) / kg.sum(x[r, c], over=c)).order(r, c)

    assert len(kg.compile(shares, "f32[3, 30000000]", profile="vulkan1.3").dispatches) < 16


def three_largest(x):
    row, place, best = kg.arange(x.shape[0]), kg.arange(3), [-99, -99, -99]
    for t in range(x.shape[1]):
        n = 2
        if x[row, t] > best[n]:
            while n > 0 and best[n - 1] < x[row, t]:
                best[n] = best[n - 1]
                n -= 1
            best[n] = x[row, t]
    return kg.stack(best, place).order(row, place)


@pytest.mark.parametrize("profile", ["webgpu", "vulkan1.3"])
def test_a_loop_with_many_checks_and_results_stays_in_its_dispatch(profile):
    """All checks share the flag's binding. Under vulkan1.3, the three results must share one too."""
    x, kernel = numbers(8192, 40), kg.kernel(three_largest)
    with open_device("vulkan", profile):
        same(kernel(x), -np.sort(-x)[:, :3])
    assert not any(isinstance(step, Repeat) for step in last_plan(kernel).steps)


def test_a_gather_from_thousands_of_pages_is_refused_before_code_is_written_for_each(monkeypatch):
    @kg.kernel
    def look_up(table, keys):
        (row,) = kg.axes(1)
        return table[keys[row]].order(row)

    loads, load = [], Emitter.load
    monkeypatch.setattr(Emitter, "load", lambda *args: loads.append(args) or load(*args))
    pages = 2048
    with small_bindings(size=1024), pytest.raises(kg.DeviceError, match="storage bindings"):
        look_up(numbers(256 * pages), np.arange(64, dtype=np.int32))
    assert 0 < len(loads) < pages
