"""What compiles again, and what does not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.plan import MAX_ELEMENTS
from kgen.runtime.device import from_backend, steered
from kgen.runtime.launch import cache
from kgen.runtime.launch.facts import ShapeHistory

GAIN = 2


def scale(x, by):
    every = kg.axes(x.ndim)
    return (x[*every] * by).order(*every)


def uniforms(kernel):
    """The extents that a kernel's uniforms are, or are worked out from."""
    dispatches = list(last_plan(kernel).dispatches())
    names = {atom.text for d in dispatches for value in d.values.values() for atom in value.variables()}
    return {name for name in names.union(u.name for d in dispatches for u in d.shader.uniforms) if "shape" in name}


def test_300_lengths_cost_at_most_8_compilations(plain_gpu):
    kernel, x = kg.kernel(scale), np.arange(1 << 21, dtype="f4")
    whole = kg.asarray(x)
    lengths = [*range(1, 281), *np.geomspace(300, x.size, 16).astype(int), 1 << 15, 1 << 20, 2_000_004, 2_000_001]
    for length in lengths:
        assert np.array_equal(kernel(whole[:length], 2.0), 2 * x[:length])
    assert len(set(lengths)) == 300 and kernel.cache_info().misses <= 8


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30).flatmap(lambda bits: st.integers(0, 1 << bits)), min_size=40), st.integers(1, 64))
def test_facts_admit_their_calls_and_a_vector_has_few_classes(lengths, step):
    history, strided, keys = ShapeHistory("auto", {}), ShapeHistory("auto", {}), set()
    for length in lengths:
        key, facts = history.classify({"x.shape0": length}, {}, length)
        keys.add(key)
        assert facts["x.shape0"].admits(length) and facts["x.shape0"].high <= MAX_ELEMENTS
        values = {"x.shape0": length // step, "x.stride0": step - length // 2, "x.offset": length}
        extents, placement = dict(list(values.items())[:1]), dict(list(values.items())[1:])
        facts = strided.classify(extents, placement, length)[1]
        assert all(facts[name].admits(value) for name, value in values.items())
    assert len(keys) <= 8


@pytest.mark.parametrize("elements", [100, 1 << 16, 1 << 24])
def test_the_facts_of_a_key_s_first_call_admit_all_that_share_it(elements):
    history, first = ShapeHistory("uniform", {}), {}
    for n in range(96, -1, -1):
        key, facts = history.classify({"x.shape0": 64}, {"x.stride0": n}, elements)
        assert first.setdefault(key, facts)["x.stride0"].admits(n)
        key, facts = history.classify({"x.shape0": n}, {}, elements)
        assert first.setdefault(key, facts)["x.shape0"].admits(n)


def test_a_schedule_for_tiny_sizes_is_not_used_for_huge_ones():
    history = ShapeHistory("auto", {})
    facts = [history.classify({"n": n}, {}, n)[1]["n"] for n in (3, 5, 1 << 24)]
    assert not facts[1].admits(1 << 24) and facts[2].typical == 1 << 24 and facts[2].multiple == 16


def test_a_changed_scalar_compiles_nothing(device):
    kernel, x = kg.kernel(scale), kg.asarray([1.0, 2.0])
    assert [kernel(x, n / 2).numpy()[1] for n in range(20)] == list(range(20))
    assert kernel.cache_info() == (19, 1, cache.MOST_PLANS, 1)


@pytest.mark.parametrize(
    ("shapes", "misses", "first", "last"),
    [("auto", 2, 0, 1), ("literal", 3, 0, 0), ("uniform", 1, 2, 2)],
)
def test_which_extents_are_uniforms(plain_gpu, shapes, misses, first, last):
    kernel, counts = kg.kernel(shapes=shapes)(scale), []
    for rows in 3, 4, 3, 5:
        assert_array_equal(kernel(np.ones((rows, 6), "f4"), 2.0), np.full((rows, 6), 2))
        counts.append(len(uniforms(kernel)))
    assert (kernel.cache_info().misses, counts[0], counts[-1]) == (misses, first, last)


def test_rows_of_one_array_share_a_plan(plain_gpu):
    kernel, x = kg.kernel(scale), np.arange(350, dtype="f2").reshape(50, 7)
    assert_array_equal([kernel(row, 2).numpy() for row in kg.asarray(x)], 2 * x)
    assert kernel.cache_info().misses == 3


def test_an_extent_used_at_compile_time_stays_a_literal(device):
    @kg.kernel(shapes="uniform")
    def signed(x):
        (i,) = kg.axes(1)
        return (x[i] if x.shape[0] % 2 else -x[i]).order(i)

    assert [signed(np.ones(n, "f4"))[0] for n in (1, 2, 1, 2)] == [1, -1, 1, -1]
    assert signed.cache_info().misses == 2


def test_constants_that_compare_equal_are_different_programs(device):
    @kg.kernel
    def fill(x, *, value):
        (i,) = kg.axes(1)
        return kg.where(x[i], value, value).order(i)

    x = kg.asarray([True])
    results = [fill(x, value=value).numpy() for value in (1, 1.0, True, 0.0, -0.0, 1)]
    assert [result.dtype.name for result in results[:3]] == ["int32", "float32", "bool"]
    assert fill.cache_info().misses == 5


def test_closures_and_rebound_globals_compile_again(device, monkeypatch):
    @kg.kernel
    def apply(x, *, f):
        (i,) = kg.axes(1)
        return (f(x[i]) * GAIN).order(i)

    def adder(n):
        return lambda v: v + n

    x, one = kg.asarray([1]), adder(1)
    assert [int(apply(x, f=f)) for f in (one, adder(2), one)] == [4, 6, 4]
    monkeypatch.setitem(globals(), "GAIN", 10)
    assert int(apply(x, f=one)) == 20


def test_the_cache_is_bounded(plain_gpu, monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 3)
    kernel = kg.kernel(shapes="literal")(scale)
    for length in 1, 2, 3, 4, 5, 1:
        assert_array_equal(kernel(kg.asarray([1] * length), 2), [2] * length)
    assert kernel.cache_info() == (0, 6, 3, 3) and len(kernel._cache.calls) == 3
    kernel.cache_clear()
    assert kernel.cache_info() == (0, 0, 3, 0)


def test_any_backend_makes_a_device_and_schedules_can_be_steered():
    from kgen.ir.target import PROFILES
    from kgen.runtime.simulator import SimulatorBackend

    offered, kernel = [], kg.kernel(scale)
    device = from_backend(SimulatorBackend(PROFILES["webgpu"], 8))
    for each in device, steered(device, choose=lambda schedules: offered.append(schedules) or len(schedules) - 1):
        with each:
            assert_array_equal(kernel(np.arange(9, dtype="f4"), 2), np.arange(0, 18, 2))
    assert len(offered) == 1 and kernel.cache_info().misses == 2


def test_the_oracle_s_chunk_can_be_steered():
    @kg.kernel
    def chunks(x):
        count = 0
        for j in kg.tiles(x.shape[0]):
            count = count + kg.max(x[j], over=j)
        return count

    with steered(kg.device("cpu"), chunk=3):
        assert chunks(np.ones(10, "i4")) == 4


@pytest.mark.parametrize(
    ("make", "text"),
    [(lambda: kg.kernel(shapes="fixed"), "shapes cannot be"), (lambda: kg.kernel("f32[N]"), "not a str")],
)
def test_misuse_of_the_decorator_is_named(make, text):
    with pytest.raises(kg.CompileError, match=text):
        make()
