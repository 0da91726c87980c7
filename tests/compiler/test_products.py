"""Tiled products under many of their schedules, planned as a large call's would be, at sizes that can be simulated."""

import dataclasses
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import kgen as kg
from examples import kernels
from kgen.arrays.kernels import last_plan
from kgen.ir.nodes import walk
from kgen.ir.target import FragmentMap
from kgen.runtime.device import from_backend, steered
from kgen.runtime.launch import facts
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.programs.running import as_if_large
from tests.support.devices import open_device

rng = np.random.default_rng(0)
either_shapes = pytest.mark.parametrize("shapes", ["literal", "uniform"])


@pytest.fixture(autouse=True)
def _every_call_is_large():
    with as_if_large():
        yield


def simulator(**changes):
    target = tensor_core_target()
    units = tuple(dataclasses.replace(unit, **changes) for unit in target.matrix_units[: 2 if changes else 3])
    features = target.features | {"addresses", "narrow_stores"}
    limits = dataclasses.replace(target.limits, compute_units=2)
    return from_backend(
        SimulatorBackend(dataclasses.replace(target, matrix_units=units, features=features, limits=limits))
    )


def small(*shape, dtype=np.float16):
    """Sums of their products are exact, in any order."""
    return rng.integers(-2, 3, shape).astype(dtype)


def check(device, kernel, calls, wanted=bool, number=0, shapes="literal", atol=0, **constants):
    """Runs a kernel under one of the product schedules that are `wanted`, and gives its last plan."""

    def choose(candidates):
        found = [n for n, schedule in enumerate(candidates) if schedule.slab and wanted(schedule)]
        assert found or not candidates[0].slab
        return found[number % len(found)] if found else 0

    fresh = kg.kernel(getattr(kernel, "__kgen_function__", kernel), shapes=shapes)
    twin = steered(device, choose=choose)
    for args in calls:
        with twin:
            result = fresh(*args, **constants)
        with kg.device("cpu"):
            expected = kg.kernel(fresh.__kgen_function__)(*args, **constants)
        np.testing.assert_allclose(result.astype(np.float32), expected.astype(np.float32), rtol=0, atol=atol)
    return last_plan(fresh)


def is_streamed(schedule):
    return schedule.streams


def loops(plan):
    """The outermost ones of its last dispatch."""
    found = [node for node in walk(plan.steps[-1].shader.body) if node.op == "for"]
    return [loop for loop in found if not any(loop in walk(other.body) for other in found)]


def guarded_loads(loop):
    return sum(node.op == "load" and len(node.args) > 1 for node in walk(loop.body))


def linear(x, w):
    m, n, k = kg.axes(3)
    return kg.sum(x[m, k] * w[n, k], over=k).order(m, n)


def shifted_linear(x, w):
    """Neither operand is zero where it is absent."""
    m, n, k = kg.axes(3)
    return kg.sum((x[m, k] + 1).astype(x.dtype) * (w[n, k] - 1).astype(x.dtype), over=k).order(m, n)


PRODUCTS = {
    "rows by columns": (kernels.matmul, [(small(144, 208), small(208, 80)), (small(80, 80), small(80, 144))]),
    "rows by rows": (linear, [(small(144, 208), small(80, 208)), (small(80, 128), small(144, 128))]),
    "half vectors": (linear, [(small(70, 132), small(45, 132))]),
    "odd rows": (kernels.matmul, [(small(70, 131), small(131, 75))]),
    "computed operands": (shifted_linear, [(small(80, 144), small(80, 144))]),
    "a split sum": (linear, [(small(64, 4176), small(16, 4176))]),
    "bf16": (linear, [tuple(small(80, 80, dtype=ml_dtypes.bfloat16) for _ in range(2))]),
    "dequantised": (kernels.q8_linear, [(small(80, 160), small(80, 160, dtype=np.int8), small(80, 5))]),
}


@either_shapes
@pytest.mark.parametrize("number", range(0, 8, 2))
@pytest.mark.parametrize("case", PRODUCTS)
def test_a_streamed_operand_gives_the_same_sums(case, number, shapes):
    plan = check(simulator(), *PRODUCTS[case], is_streamed, number, shapes)
    assert any("streamed" in dispatch.schedule for dispatch in plan.dispatches())


@either_shapes
@pytest.mark.parametrize("engine", ["matrices", "FMA"])
@pytest.mark.parametrize("case", PRODUCTS)
def test_operands_that_are_both_staged_give_the_same_sums(case, engine, shapes):
    check(simulator(), *PRODUCTS[case], lambda s: engine in str(s) and not s.streams, 1, shapes)


@either_shapes
@pytest.mark.parametrize("case", ["rows by columns", "rows by rows", "half vectors", "odd rows"])
@pytest.mark.driver
def test_streaming_on_a_driver_s_matrix_units(case, shapes):
    device = open_device("vulkan" if open_device("vulkan")._target.matrix_units else "vulkan:1")
    check(device, *PRODUCTS[case], is_streamed, shapes=shapes)


def with_a_residual(x, w, residual):
    m, n, k = kg.axes(3)
    return (kg.sum(x[m, k] * w[n, k], over=k) + residual[m, n]).astype(kg.f16).order(m, n)


def gated(x, w, v):
    m, n, k = kg.axes(3)
    return (kg.sum(x[m, k] * w[n, k], over=k) * kg.sum(x[m, k] * v[n, k], over=k)).order(m, n)


PRODUCTS_WITH_EPILOGUES = {
    "a residual": (with_a_residual, [(small(100, 272), small(104, 272), small(100, 104))]),
    "two products": (gated, [(small(70, 80), small(100, 80), small(100, 80))]),
    "integers": (linear, [tuple(small(100, 160, dtype=np.int8) for _ in range(2))]),
    **{
        name: (kernel, calls[:1])
        for name, (kernel, calls) in PRODUCTS.items()
        if name in ("rows by columns", "odd rows")
    },
}
MANNERS = {
    "slices": lambda s: s.slices and not s.streams,
    "streamed slices": lambda s: s.slices and s.streams == 1,
    "slices with no panel": lambda s: s.slices and s.streams == 2,
    "trimmed rows": lambda s: str(s.trimmed) == "m",
    "trimmed columns": lambda s: str(s.trimmed) == "n",
}
LAYOUTS = [
    *(("a residual", manner) for manner in MANNERS),
    ("two products", "slices with no panel"),
    ("integers", "slices"),
    ("rows by columns", "streamed slices"),
    ("rows by columns", "trimmed columns"),
    ("odd rows", "slices"),
    ("odd rows", "trimmed rows"),
]


@pytest.mark.parametrize(("number", "shapes"), [(0, "literal"), (-1, "literal"), (3, "uniform")])
@pytest.mark.parametrize(("case", "manner"), LAYOUTS)
def test_slices_and_trimmed_tiles_give_the_same_sums(case, manner, number, shapes):
    wanted = []

    def is_wanted(schedule):
        wanted.extend([str(schedule)] if MANNERS[manner](schedule) else [])
        return MANNERS[manner](schedule)

    plan = check(simulator(), *PRODUCTS_WITH_EPILOGUES[case], is_wanted, number, shapes)
    assert any(dispatch.schedule in wanted for dispatch in plan.dispatches())


@pytest.mark.parametrize("streams", range(3))
def test_products_with_one_left_operand_share_a_loop(streams):
    plan = check(simulator(), *PRODUCTS_WITH_EPILOGUES["two products"], lambda s: (s.slab, s.streams) == (32, streams))
    assert len(plan.steps) == len(loops(plan)) == 1


@pytest.mark.parametrize("manner", ["slices", "trimmed columns"])
@pytest.mark.driver
def test_slices_and_trimmed_tiles_on_a_driver_s_matrix_units(manner):
    device = open_device("vulkan" if open_device("vulkan")._target.matrix_units else "vulkan:1")
    check(device, *PRODUCTS_WITH_EPILOGUES["a residual"], lambda s: s.unit and MANNERS[manner](s))


LANES = ("column", 1), ("column", 2), ("row", 0), ("row", 1), ("row", 2)
TURNED = FragmentMap(LANES, (("column", 0), ("column", 3), ("row", 3)))
OTHER_MAPS = {
    "an opaque b": {"b_map": None},
    "a b unlike its a": {"b_map": TURNED},
    "elements in another order": {"a_map": TURNED, "c_map": TURNED},
    "an a unlike its c": {"a_map": FragmentMap(LANES[::-1], TURNED.elements)},
}


@pytest.mark.parametrize("case", ["rows by columns", "rows by rows"])
@pytest.mark.parametrize("maps", OTHER_MAPS)
def test_streaming_follows_the_device_s_maps(maps, case):
    check(simulator(**OTHER_MAPS[maps]), *PRODUCTS[case], is_streamed)


@pytest.mark.parametrize("maps", OTHER_MAPS)
def test_slices_follow_the_device_s_maps(maps):
    check(simulator(**OTHER_MAPS[maps]), *PRODUCTS_WITH_EPILOGUES["a residual"], lambda s: s.slices)


@either_shapes
@pytest.mark.parametrize("case", ["rows by columns", "rows by rows"])
def test_the_loop_of_a_ragged_product_has_no_guards(case, shapes):
    kernel, calls = PRODUCTS[case]
    (loop,) = loops(check(simulator(), kernel, calls[:1], lambda s: s.streams and s.slab == 64, shapes=shapes))
    assert loop.attrs["rolled"] and guarded_loads(loop) == 0


@mock.patch.object(facts, "_LARGE_CALL", 1 << 20)  # monkeypatch is undone too late, after the fixture above.
def test_an_empty_sum_reads_nothing():
    calls = [(small(80, depth), small(80, depth)) for depth in (144, 0, 4)]
    check(simulator(), linear, calls, is_streamed, shapes="uniform")


def bordered(x, w, *, fill):
    """A dilated window over channels last, and a border that is not zero."""
    f, r, c = kg.axes(3)
    place = kg.arange(x.shape[0])
    return kg.sum(x.get(place + 2 * r - 3, c, fill=fill) * w[f, r, c], over=(r, c)).order(place, f)


def bordered_by_a_transposed_filter(x, w, *, fill):
    f, r, c = kg.axes(3)
    place = kg.arange(x.shape[0])
    return kg.sum(x.get(place + 2 * r - 3, c, fill=fill) * w[f, c, r], over=(r, c)).order(place, f)


WINDOWS = {
    "padded": (kernels.conv2d, [(2, 32, 12, 12), (80, 32, 3, 3)], {"pad": 1}, ["packed_w", "packed_x"]),
    "strided": (kernels.conv2d, [(2, 16, 17, 14), (80, 16, 3, 2)], {"stride": 2}, ["packed_w", "packed_x"]),
    "odd channels": (kernels.conv2d, [(1, 3, 32, 32), (64, 3, 7, 7)], {"pad": 3, "stride": 2}, []),
    "channels last": (bordered, [(150, 48), (72, 3, 48)], {"fill": 2}, []),
    "one operand channels last": (
        bordered_by_a_transposed_filter,
        [(150, 48), (72, 48, 3)],
        {"fill": 2},
        ["packed_w", "packed_x"],
    ),
}


@either_shapes
@pytest.mark.parametrize("number", [0, 3, 9])
@pytest.mark.parametrize("case", WINDOWS)
def test_the_operands_of_a_window_are_repacked(case, number, shapes):
    kernel, sizes, constants, copies = WINDOWS[case]
    plan = check(simulator(), kernel, [[small(*size) for size in sizes]], bool, number, shapes, **constants)
    assert sorted(t.name.split("#")[0] for t in plan.tensors if t.name.startswith("packed")) == copies
    assert not copies or not any(map(guarded_loads, loops(plan)))


def test_a_window_of_uniform_size_takes_one_division_a_slab():
    kernel, sizes, constants, _ = WINDOWS["padded"]
    plan = check(
        simulator(), kernel, [[small(*size) for size in sizes]], lambda s: s.slab == 32, 0, "uniform", **constants
    )
    ops = [node.op for loop in loops(plan) for node in walk(loop.body)]
    assert (ops.count("div"), ops.count("convert")) == (0, 2)


@pytest.mark.parametrize("features", [{"addresses", "narrow_stores"}, set()], ids=["direct", "atomic"])
def test_halves_are_stored_as_words_where_a_uniform_turns_out_even(features):
    target = tensor_core_target()
    device = from_backend(SimulatorBackend(dataclasses.replace(target, features=target.features | features)))
    for kernel, calls in (
        (kernels.conv2d, [(small(2, 16, 12, 12), small(16, 16, *window)) for window in ((3, 3), (4, 4), (3, 4))]),
        (linear, [(small(20, 32), small(width, 32)) for width in (37, 38)]),
    ):
        plan = check(device, kernel, calls, shapes="uniform")
        ops = {
            n.op for n in walk(plan.steps[-1].shader.body) if "buffer" in n.attrs and n.attrs["buffer"].name == "out"
        }
        assert ops == {"store", "store_part" if features else "atomic"}


def heads(queries, keys, width):
    return small(1, 1, queries, width) / 4, small(1, 1, keys, width) / 4, small(1, 1, keys, 32)


def is_pinned(schedule):
    return schedule.pins


HALF_ULP = 2**-9
"""Of results up to 2, after weights that were rounded to f16 chunk by chunk."""


def test_a_pinned_operand_may_be_deeper_or_shallower_than_it_was_planned_for():
    calls = [heads(80, 144, width) for width in (128, 80, 208, 512)]
    assert "pinned" in check(simulator(), kernels.attention, calls, is_pinned, 0, "uniform", HALF_ULP).steps[0].schedule


@either_shapes
@pytest.mark.parametrize("causal", [False, True])
def test_the_chunks_that_need_no_masks_have_a_loop_of_their_own(causal, shapes):
    calls = [heads(queries, keys, 32) for queries, keys in ((512, 400), (400, 144), (272, 512), (288, 403))]

    def wanted(schedule):
        return schedule.pins and max(map(len, schedule.tiles.values())) <= 6

    plain, masked = loops(check(simulator(), kernels.attention, calls, wanted, 0, shapes, HALF_ULP, causal=causal))[:2]
    selects = [sum(node.op == "select" for node in walk(loop.body)) for loop in (plain, masked)]
    assert selects[0] < selects[1]
