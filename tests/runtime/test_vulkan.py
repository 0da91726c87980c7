"""The Vulkan backend on every usable adapter, under the validation layer wherever that is installed."""

import gc
import itertools
import signal
import struct
from dataclasses import replace

import numpy as np
import pytest

from kgen.errors import DeviceError
from kgen.ir.emit import Emitter
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import f16, i32, i64, u32
from kgen.runtime.backends.backend import SUBMISSION_WEIGHT
from tests.support import vulkan_support
from tests.support.judges import unavailable
from tests.support.vulkan_support import ADAPTERS, adder, can_validate, download, ints, spy, upload

if ADAPTERS:
    from kgen.runtime.backends.vulkan import transfers
    from kgen.runtime.backends.vulkan.api import vk
    from kgen.runtime.backends.vulkan.matrix_shaders import matrix_shader
    from kgen.runtime.backends.vulkan.physical import MatrixShape

pytestmark = pytest.mark.usefixtures("private_cache", "quick_collections")
private_cache, physical, open_device = vulkan_support.private_cache, vulkan_support.physical, vulkan_support.open_device
both_ways = pytest.mark.parametrize("addressed", [True, False], ids=["addresses", "descriptors"])


@pytest.fixture(params=[False, True], ids=["default", "staged"])
def backend(request, open_device):
    return open_device(request.param)


@both_ways
@pytest.mark.parametrize(("inputs", "uniforms"), [(1, 0), (2, 3), (14, 2), (14, 3), (20, 40)])
def test_parameters_arrive_whether_pushed_or_spilled(open_device, addressed, inputs, uniforms):
    backend = open_device()
    pipeline = backend.build(adder(addressed, inputs, uniforms))
    sources = [upload(backend, np.arange(256) * n) for n in range(1, inputs + 1)]
    outs = [backend.allocate(1024) for _ in range(3)]
    for n, out in enumerate(outs):
        backend.launch(pipeline, [*sources, out], None, ints(*range(n, n + uniforms)), 4, 1)
    for n, out in enumerate(outs):
        expected = np.arange(256) * sum(range(inputs + 1)) + sum(range(n, n + uniforms))
        np.testing.assert_array_equal(download(backend, out, 256), expected)


@both_ways
def test_bindings_start_where_they_are_told(backend, addressed):
    source, out = upload(backend, range(192)), upload(backend, [-1] * 192)
    backend.launch(backend.build(adder(addressed)), [source, out], [512, 256], ints(0), 1, 1)
    assert download(backend, out, 192).tolist() == [-1] * 64 + list(range(128, 192)) + [-1] * 64


@both_ways
def test_a_64_bit_uniform_is_aligned(open_device, addressed):
    backend, code, out = open_device(), Emitter(), Buffer("out", i64, access="write")
    small, large = code.pure("uniform", i32, name="small"), code.pure("uniform", i64, name="large")
    code.store(out, code.const(0, i32), code.op("add", code.convert(small, i64), large))
    shader = Shader("wide", 1, [out], [], [Uniform("small", i32), Uniform("large", i64)], code.root, addressed)
    buffer = backend.allocate(16)
    backend.launch(backend.build(shader), [buffer], None, struct.pack("iq", -3, 2**40), 1, 1)
    assert download(backend, buffer, 1, np.int64)[0] == 2**40 - 3


@both_ways
def test_ten_thousand_launches_go_in_bounded_submissions(open_device, addressed, monkeypatch):
    backend = open_device()
    count = 10_000 if addressed else 1500
    pipeline, x = backend.build(adder(addressed, 0, in_place=True)), upload(backend, [0] * 64)
    submissions = spy(monkeypatch, "vkQueueSubmit")
    for _ in range(count):
        backend.launch(pipeline, [x], None, ints(1), 1, 1)
    assert (download(backend, x) == count).all()
    assert 0 <= len(submissions) - count // SUBMISSION_WEIGHT < count // 20


@both_ways
def test_large_parameter_blocks_outlast_the_ring(open_device, addressed):
    backend = open_device()
    pipeline, x = backend.build(adder(addressed, 0, 300, in_place=True)), upload(backend, [0] * 64)
    for n in range(900):
        backend.launch(pipeline, [x], None, ints(*[n] * 300), 1, 1)
    assert (download(backend, x) == 300 * sum(range(900))).all()


@both_ways
@pytest.mark.parametrize(
    ("second", "barriers"),
    [("cd", 0), ("ad", 0), ("bd", 1), ("ca", 1), ("cb", 1), ("ba", 1)],
    ids=["apart", "read after read", "read after write", "write after read", "write after write", "two at once"],
)
def test_barriers_stand_only_between_dependent_launches(open_device, addressed, second, barriers, monkeypatch):
    backend = open_device()
    pipeline, values = backend.build(adder(addressed)), {"a": 10, "b": 20, "c": 30, "d": 40}
    buffers = {name: upload(backend, [value] * 64) for name, value in values.items()}
    backend.synchronize()
    seen = spy(monkeypatch, "vkCmdPipelineBarrier")
    for source, target in "ab", second:
        backend.launch(pipeline, [buffers[source], buffers[target]], None, ints(1), 1, 1)
        values[target] = values[source] + 1
    assert len(seen) == barriers
    assert {name: download(backend, buffer)[0] for name, buffer in buffers.items()} == values


def test_validation_notices_a_missing_barrier(open_device, monkeypatch):
    if not can_validate():
        unavailable("the Vulkan validation layer is not installed")
    backend = open_device()
    pipeline, (a, b, c) = backend.build(adder(False)), (backend.allocate(256) for _ in range(3))
    monkeypatch.setattr(vk, "vkCmdPipelineBarrier", lambda *args: None)
    backend.launch(pipeline, [a, b], None, ints(1), 1, 1)
    backend.launch(pipeline, [b, c], None, ints(1), 1, 1)
    assert any("READ_AFTER_WRITE" in message for message in backend.validation_messages)
    backend.validation_messages.clear()


@both_ways
def test_random_work_runs_as_if_in_order(backend, addressed, monkeypatch):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", 12_288)
    random, pipeline, size = np.random.default_rng(1), backend.build(adder(addressed)), 4096
    model = [np.full(size, n, np.int32) for n in range(5)]
    buffers = [upload(backend, values) for values in model]
    for step in range(600):
        a, b = random.choice(5, 2, replace=False)
        count = int(random.choice([1, 1024, 1025, 3500, size]))
        match random.choice(["launch", "launch", "launch", "write", "read", "replace", "flush"]):
            case "launch":
                backend.launch(pipeline, [buffers[a], buffers[b]], None, ints(step), size // 64, 1)
                model[b] = model[a] + step
            case "write":
                model[a][:count] = data = random.integers(1000, size=count, dtype=np.int32)
                backend.write(buffers[a], data.view(np.uint8))
                data[:] = -1
            case "read":
                np.testing.assert_array_equal(download(backend, buffers[a], count), model[a][:count])
            case "replace":
                backend.free(buffers[a])
                model[a] = np.full(size, -step, np.int32)
                buffers[a] = upload(backend, model[a])
            case "flush":
                backend.flush()
    for buffer, values in zip(buffers, model, strict=True):
        np.testing.assert_array_equal(download(backend, buffer, size), values)


def test_transfers_of_any_size_and_offset(backend):
    random = np.random.default_rng(2)
    for size in (1, 5, 4095, 4097, 100_003, (9 << 20) + 1):
        data = random.integers(256, size=size, dtype=np.uint8)
        buffer = upload(backend, data, np.uint8)
        for offset in (0, size // 3, size - 1, size):
            assert np.array_equal(download(backend, buffer, size - offset, np.uint8, offset), data[offset:])
    with pytest.raises(DeviceError, match="do not lie within a buffer of 16"):
        backend.write(backend.allocate(16), np.zeros(17, np.uint8))
    with pytest.raises(DeviceError, match="do not lie within a buffer of 16"):
        backend.read(backend.allocate(16), 1, np.zeros(16, np.uint8))


@pytest.mark.parametrize("segments", [1, 3])
def test_a_transfer_longer_than_the_staging_ring(open_device, segments, monkeypatch):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", 4 << 20)
    backend = open_device(force_staging=True)
    data = np.arange(7_000_001, dtype=np.int32)
    buffer = backend.allocate(data.nbytes + 15 & -16)
    if segments == 1:
        monkeypatch.setattr(vk, "vkAllocateMemory", lambda *args: vk.VK_ERROR_OUT_OF_HOST_MEMORY)
    backend.write(buffer, data.view(np.uint8))
    assert np.array_equal(download(backend, buffer, data.size), data)
    assert len(backend._transfers._segments) == segments


def test_only_unified_memory_skips_staging(physical, open_device, monkeypatch):
    for kind, copies in ("integrated", 0), ("discrete", 2):
        if copies or physical.adapter.kind == "cpu":
            monkeypatch.setattr(physical, "adapter", replace(physical.adapter, kind=kind))
            backend, seen = open_device(), spy(monkeypatch, "vkCmdCopyBuffer")
            assert download(backend, upload(backend, range(5000)), 5000).tolist() == list(range(5000))
            assert len(seen) == copies


def test_a_card_reads_its_smallest_buffers_where_they_lie(physical, open_device, monkeypatch):
    monkeypatch.setattr(physical, "adapter", replace(physical.adapter, kind="discrete"))
    backend, copies = open_device(), spy(monkeypatch, "vkCmdCopyBuffer")
    large, small = upload(backend, range(128)), backend.allocate(256)
    backend.launch(backend.build(adder(True)), [large, small], None, ints(1), 1, 1)
    assert download(backend, small).tolist() == list(range(1, 65)) and not copies
    assert download(backend, large, 128).tolist() == list(range(128)) and len(copies) == 1
    backend.free(small)
    assert backend.allocate(16).address == small.address


def test_a_freed_buffer_is_reused_only_after_its_work(backend):
    pipeline, source, out = backend.build(adder(True)), upload(backend, range(64)), backend.allocate(256)
    backend.synchronize()
    backend.launch(pipeline, [source, out], None, ints(1), 1, 1)
    backend.free(source)
    assert upload(backend, [0] * 64).address != source.address
    assert download(backend, out).tolist() == list(range(1, 65))
    assert backend.allocate(256).address == source.address


def test_memory_is_suballocated_and_given_back(open_device, monkeypatch):
    backend, random = open_device(), np.random.default_rng(3)
    allocations, live = spy(monkeypatch, "vkAllocateMemory"), []
    for _ in range(6000):
        live.append(backend.allocate(16 * int(random.integers(1, 1000))))
        if random.random() < 0.3:
            backend.free(live.pop(random.integers(len(live))))
    spans = sorted((buffer.address, buffer.address + buffer.size) for buffer in live)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    assert len(allocations) <= len({backend._memory, backend._scalars})
    live += [backend.allocate(backend._memory.block_bytes // 32 * share) for share in (16, 16, 17)]
    for buffer in live:
        backend.free(buffer)
    assert [block.size for block in backend._memory.blocks.values()] == [backend._memory.block_bytes]


def test_frees_that_wait_for_the_device_are_bounded(open_device):
    backend = open_device()
    backend._memory.block_bytes, backend._memory.heap_bytes = 1 << 20, 16 << 20
    pipeline = backend.build(adder(True, 0))
    for _ in range(300):
        buffer = backend.allocate(1 << 20)
        backend.launch(pipeline, [buffer], None, ints(1), 1, 1)
        backend.free(buffer)
        assert len(backend._memory.blocks) <= 5


def test_a_dropped_pipeline_outlives_its_work(open_device, monkeypatch):
    backend = open_device()
    backend.synchronize()
    destroyed, out = spy(monkeypatch, "vkDestroyPipeline"), backend.allocate(256)
    backend.launch(backend.build(adder(True, 0)), [out], None, ints(7), 1, 1)
    gc.collect()
    kept = backend.build(adder(True))
    assert not destroyed
    backend.synchronize()
    assert len(destroyed) == 1 and destroyed[0][1] != kept.handle
    assert (download(backend, out) == 7).all()


def test_arrays_survive_running_out_of_memory(backend, monkeypatch):
    half = backend._memory.block_bytes // 2
    pipeline, kept, busy = backend.build(adder(True)), upload(backend, range(5000)), backend.allocate(half)
    with pytest.raises(DeviceError, match=r"out of device memory.*limit"):
        backend.allocate(1 << 50)
    monkeypatch.setattr(vk, "vkAllocateMemory", lambda *args: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
    with pytest.raises(DeviceError, match=f"out of device memory while allocating {half:,} bytes"):
        backend.allocate(half)
    backend.launch(pipeline, [kept, busy], None, ints(0), 1, 1)
    backend.free(busy)
    assert backend.allocate(half).address == busy.address
    assert download(backend, kept, 5000).tolist() == list(range(5000))


def test_what_the_device_lacks_is_named(physical, open_device, monkeypatch):
    backend = open_device()
    kept, plain, width = upload(backend, range(64)), adder(False), backend.target.limits.subgroup_width
    refused = {
        "threads in a workgroup": replace(plain, threads=1 << 20),
        "bytes of shared memory": replace(plain, shared=[Buffer("tile", u32, length=1 << 20)]),
        "bindings": adder(False, inputs=1100),
        "runs subgroups of": replace(plain, subgroup_width=256),
        "cooperative ?[mM]atri": matrix_shader(MatrixShape(f16, 4, 32, 32), width, False),
    }
    for cause, shader in refused.items():
        with pytest.raises(DeviceError, match=cause):
            backend.build(shader)
    monkeypatch.setattr(physical, "abilities", physical.abilities - {"shaderInt64"})
    with pytest.raises(DeviceError, match="lacks the feature shaderInt64"):
        backend.build(adder(True))
    assert download(backend, kept).tolist() == list(range(64))


@pytest.mark.parametrize("how", ["submit", "submit runs out of memory", "poll", "counter overflows"])
def test_a_lost_device_raises_for_good(backend, how, monkeypatch):
    pipeline, out = backend.build(adder(True, 0)), backend.allocate(256)
    backend.launch(pipeline, [out], None, ints(1), 1, 1)

    def overflow(device, semaphore, counter):
        counter[0] = 2**64 - 1
        return vk.VK_SUCCESS

    name, mock = {
        "submit": ("vkQueueSubmit", lambda *args: vk.VK_ERROR_DEVICE_LOST),
        "submit runs out of memory": ("vkQueueSubmit", lambda *args: vk.VK_ERROR_OUT_OF_HOST_MEMORY),
        "poll": ("vkGetSemaphoreCounterValue", lambda *args: vk.VK_ERROR_DEVICE_LOST),
        "counter overflows": ("vkGetSemaphoreCounterValue", overflow),
    }[how]
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="device was lost"):
        patch.setattr(vk, name, mock)
        download(backend, out)
    for call in (
        lambda: download(backend, out),
        lambda: backend.write(out, np.zeros(4, np.uint8)),
        lambda: backend.allocate(16),
        lambda: backend.free(out),
        lambda: backend.build(adder(True)),
        lambda: backend.launch(pipeline, [out], None, ints(1), 1, 1),
        backend.flush,
        backend.synchronize,
    ):
        with pytest.raises(DeviceError, match="device was lost"):
            call()


def test_a_closed_device_refuses_work(open_device):
    backend = open_device()
    pipeline, out = backend.build(adder(True, 0)), backend.allocate(256)
    backend.launch(pipeline, [out], None, ints(1), 1, 1)
    backend.close()
    with pytest.raises(DeviceError, match="is closed"):
        backend.launch(pipeline, [out], None, ints(1), 1, 1)


@pytest.mark.parametrize(
    "name", ["vkBeginCommandBuffer", "vkCmdBindPipeline", "vkCmdPipelineBarrier", "vkEndCommandBuffer", "vkQueueSubmit"]
)
def test_ctrl_c_loses_no_earlier_work(open_device, name, monkeypatch):
    backend = open_device()
    count, fill = backend.build(adder(True, 0, in_place=True)), backend.build(adder(True, 0))
    x, other, real, done = upload(backend, [0] * 64), backend.allocate(256), getattr(vk, name), 0
    backend.synchronize()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vk, name, lambda *args: (real(*args), signal.raise_signal(signal.SIGINT))[0])
        backend.launch(count, [x], None, ints(1), 1, 1)
        done = 1
        backend.launch(fill, [other], None, ints(1), 1, 1)
        backend.launch(fill, [other], None, ints(1), 1, 1)
        backend.flush()
    backend.launch(count, [x], None, ints(10), 1, 1)
    assert (download(backend, x) == done + 10).all()
