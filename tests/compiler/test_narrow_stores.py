"""Stores of narrow elements that do not cover whole words, on devices that can make them directly."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.emit import Emitter
from kgen.ir.nodes import walk
from kgen.ir.text import parse_shader, print_shader
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import u32
from kgen.ir.verify import verify_shader
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulationError, SimulatorBackend, tensor_core_target
from tests.support import judges
from tests.support.devices import open_device
from tests.support.plans import plan_of
from tests.support.vulkan_support import open_device as open_backend  # noqa: F401
from tests.support.vulkan_support import physical, private_cache  # noqa: F401

PLAIN = tensor_core_target()
TARGET = dataclasses.replace(PLAIN, features=PLAIN.features | {"addresses", "narrow_stores"})


@kg.kernel
def copy_into(out, x):
    r, c = kg.axes(2)
    out[r, c] = x[r, c]


@kg.kernel
def product(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[n, k], over=k).astype(kg.f16).order(m, n)


@kg.kernel
def negate_even(x):
    (i,) = kg.axes(1)
    kg.scatter(x, (i,), -x[i], where=x[i] % 2 == 0)


@kg.kernel
def place(out, ids, x):
    (i,) = kg.axes(1)
    out[ids[i]] = x[i]


@pytest.fixture(params=["simulator", "vulkan:0", "vulkan:1"])
def device(request):
    simulated = request.param == "simulator"
    with (
        from_backend(SimulatorBackend(TARGET, duplicate_stores=True)) if simulated else open_device(request.param) as d
    ):
        assert "narrow_stores" in d.features
        yield d


def ops_of(plan):
    return {node.op for dispatch in plan.dispatches() for node in walk(dispatch.shader.body)}


def is_direct(kernel):
    shaders = [dispatch.shader for dispatch in last_plan(kernel).dispatches()]
    atomic = {buffer.name for shader in shaders for buffer in shader.buffers if buffer.access == "atomic"}
    return "store_part" in ops_of(last_plan(kernel)) and atomic <= {"flag"}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.bool_])
def test_odd_rows_leave_their_neighbours_alone(device, dtype):
    before, x = np.ones((5, 9)).astype(dtype), (np.arange(35).reshape(5, 7) % 4 - 2).astype(dtype)
    out = kg.asarray(before)
    copy_into(out[:, 1:8], kg.asarray(x))
    before[:, 1:8] = x
    assert out.numpy().tobytes() == before.tobytes() and is_direct(copy_into)


def test_a_product_of_odd_width(device):
    a, b = (np.random.default_rng(n).integers(-3, 4, (rows, 16)).astype(np.float16) for n, rows in enumerate((17, 19)))
    np.testing.assert_array_equal(product(a, b), a @ b.T)
    assert is_direct(product)


def test_an_update_in_place_under_a_mask(device):
    x = np.arange(-100, 101).astype(np.int8)
    expected = np.where(x % 2 == 0, -x, x)
    negate_even(x)
    assert x.tolist() == expected.tolist() and is_direct(negate_even)


def test_among_duplicates_one_wins(device):
    out = np.zeros(5, np.int16)
    place(out, np.array([3, 0, 3, 1], np.int32), np.array([257, 514, 771, -1], np.int16))
    assert out.tolist() in ([514, -1, 0, 257, 0], [514, -1, 0, 771, 0]) and is_direct(place)


def test_the_validation_layer_accepts_them(private_cache, open_backend):  # noqa: F811
    with from_backend(open_backend()):
        for dtype in np.int8, np.int16:
            out = np.zeros(3, dtype)
            place(out, np.array([1], np.int32), np.array([-7], dtype))
            assert out.tolist() == [0, -7, 0] and is_direct(place)


def test_loads_of_the_same_buffer_stay_wide():
    (dispatch,) = plan_of(negate_even, f"i8[{2**24}]", TARGET).dispatches()
    assert [(buffer.access, buffer.width) for buffer in dispatch.shader.buffers] == [("write", 4)]


@pytest.mark.driver
def test_only_devices_with_the_feature_get_it():
    signature = "f16[64, 768], f16[50257, 768]"
    assert "atomic" not in ops_of(plan_of(product, signature, TARGET))
    assert "store_part" not in ops_of(plan_of(product, signature, PLAIN))
    assert "narrow_stores" not in open_device("vulkan", "vulkan1.3").features


def parts(index_of, size=2, addressed=True):
    code, out = Emitter(), Buffer("out", u32, access="write")
    thread = code.builtin("thread")
    code.add("store_part", None, index_of(code, thread), code.convert(thread, u32), buffer=out, size=size)
    return Shader("parts", 8, [out], [], [], code.root, addressed)


@pytest.mark.parametrize("size", [1, 2])
def test_its_text_reads_back_and_the_judges_accept_it(size):
    shader = parts(lambda code, thread: code.op("add", thread, 1), size)
    verify_shader(parsed := parse_shader(print_shader(shader)))
    assert print_shader(parsed) == print_shader(shader) and f"size={size}" in print_shader(shader)
    judges.judge(shader)


@pytest.mark.parametrize(
    ("shader", "target", "words"),
    [
        (parts(lambda code, thread: code.op("div", thread, 2)), TARGET, "race"),
        (parts(lambda code, thread: code.op("add", thread, 1)), TARGET, "out of range for 8 parts"),
        (parts(lambda _, thread: thread, addressed=False), TARGET, "with an address"),
        (parts(lambda _, thread: thread), dataclasses.replace(PLAIN, features={"addresses"}), "narrow_stores"),
    ],
)
def test_misuse_is_seen(shader, target, words):
    backend = SimulatorBackend(target)
    with pytest.raises((SimulationError, kg.Error, AssertionError), match=words):
        backend.launch(backend.build(shader), [backend.allocate(16)], None, b"", 1, 1)


@kg.kernel
def look_up(table, codes):
    (i,) = kg.axes(1)
    return table[codes[i]].order(i), table.get(codes[i] * 2 - 1, fill=0).order(i)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.bool_, np.int16, np.float16, ml_dtypes.bfloat16])
def test_lookups_in_narrow_tables(device, dtype):
    rng = np.random.default_rng(0)
    table, codes = rng.integers(-100, 100, 256).astype(dtype), rng.integers(0, 256, 77, np.uint8)
    places = codes.astype(int) * 2 - 1
    answers = table[codes], np.where((places >= 0) & (places < 256), table[places % 256], dtype(0))
    for each in device, from_backend(SimulatorBackend(TARGET)):
        found = look_up(kg.asarray(table, device=each), kg.asarray(codes, device=each))
        assert all(np.array_equal(result.numpy(), answer) for result, answer in zip(found, answers, strict=True))


def test_a_byte_looks_up_its_own_element_with_no_guard():
    (dispatch,) = plan_of(look_up, "u8[256], u8[1048576]", TARGET).dispatches()
    loads = [node for node in walk(dispatch.shader.body) if node.op == "load" and node.attrs["buffer"].name == "table"]
    assert {(node.attrs["size"], len(node.args)) for node in loads} == {(1, 1), (1, 2)}
    assert print_shader(parse_shader(text := print_shader(dispatch.shader))) == text
    judges.judge(dispatch.shader)
