"""Platforms and GPUs that are not here, each stood in for by a mock on a real driver, or by the simulator."""

import re
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from examples.kernels import matmul
from kgen.arrays.kernels import last_plan
from kgen.cli.device_cases import traps
from kgen.cli.device_check import _fault_in
from kgen.codegen import naga
from kgen.codegen.spirv import write_spirv
from kgen.codegen.wgsl import print_wgsl
from kgen.errors import ShaderRefused
from kgen.interrupts import uninterrupted
from kgen.ir.machines import MACHINES
from kgen.ir.nodes import walk
from kgen.ir.target import PROFILES
from kgen.ir.thread import Buffer
from kgen.ir.uniformity import needed_shared_bytes
from kgen.runtime.backends import probes, vendors
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.export.test_variants import smear
from tests.support import judges
from tests.support.devices import open_device
from tests.support.plans import plan_of

TRAPS = {case.name: case for case in traps()}
every_driver = pytest.mark.parametrize("api", ["wgpu", "vulkan"])


@kg.kernel
def plus_one(x):
    (i,) = kg.axes(1)
    return (x[i] + 1).order(i)


@pytest.fixture
def own_backend(monkeypatch, tmp_path):
    """Opens a backend that the test may ruin, on a real driver whose adapter has some fields replaced."""
    opened = []

    def open_one(api, change=lambda physical: None, **fields):
        number = open_device(api)._adapter.number
        monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))
        if api == "wgpu":
            from kgen.runtime.backends.webgpu.backend import WebGpuBackend
            from kgen.runtime.backends.webgpu.device import OwnDevice
            from kgen.runtime.backends.webgpu.instance import listed

            native = replace(listed()[number], adapter=replace(listed()[number].adapter, **fields))
            with uninterrupted():
                opened.append(WebGpuBackend(native, OwnDevice(native)))
        else:
            from kgen.runtime.backends.vulkan import _physical_devices
            from kgen.runtime.backends.vulkan.backend import VulkanBackend

            physical = _physical_devices()[number]
            physical.adapter = replace(physical.adapter, **fields)
            change(physical)
            opened.append(VulkanBackend(physical))
        return opened[-1]

    yield open_one
    monkeypatch.undo()
    for backend in opened:
        backend.close()


@pytest.mark.parametrize(
    ("vendor_id", "device_id", "name", "machine"),
    [
        (0x10DE, 0x2335, "NVIDIA H200", "nvidia"),
        (0x1002, 0x687F, "Radeon RX Vega", "amd-vega"),
        (0x1002, 0x67DF, "Radeon RX 580", "amd-vega"),
        (0x1002, 0x1638, "Radeon Graphics of a Ryzen 5000", "amd-vega"),
        (0x1002, 0x731F, "Radeon RX 5700", "amd-rdna2"),
        (0x1002, 0x73BF, "Radeon RX 6800", "amd-rdna2"),
        (0x1002, 0x163F, "Steam Deck", "amd-rdna2"),
        (0x1002, 0x744C, "Radeon RX 7900", "amd-rdna3"),
        (0x1002, 0x15BF, "Radeon 780M", "amd-rdna3"),
        (0x1002, 0x7550, "Radeon RX 9070", "amd-rdna4"),
        (0x1002, 0x9999, "a later Radeon", "generic"),
        (0x8086, 0x9A49, "Iris Xe", "intel-xe"),
        (0x8086, 0x56A0, "Arc A770", "intel-arc"),
        (0x8086, 0xE20B, "Arc B580", "intel-xe2"),
        (0x5143, 0x43050A01, "Adreno 740", "adreno"),
        (0x4D4F4351, 0x36334330, "Adreno X1-85", "adreno"),
        (0, 0, "Apple M2", "apple"),
        (0, 0, "AMD Radeon Pro 5500M", "generic"),
        (0x13B5, 0x92020010, "Mali-G78", "generic"),
    ],
)
def test_a_machine_is_chosen_from_the_adapter(vendor_id, device_id, name, machine):
    adapter = Adapter("wgpu", 0, name, "discrete", "", None, vendors.vendor_of(vendor_id, name), device_id)
    assert vendors.machine_of(adapter) is MACHINES[machine]


@every_driver
def test_a_device_schedules_for_its_machine_under_any_profile(api, own_backend):
    backend = own_backend(api, vendor="amd", device_id=0x15BF, kind="integrated")
    for profile in None, "webgpu":
        machine = from_backend(backend, profile)._target.machine
        assert machine.name == "amd-rdna3" and machine.compute_units < MACHINES["amd-rdna3"].compute_units


def test_a_bundle_is_scheduled_for_the_machine_that_it_names():
    def schedules(**machine):
        program = kg.compile(kg.ops.matmul, "f32[4096, 4096], f32[4096, 4096]", **machine)
        assert program.manifest["limits"]["shared_bytes"] <= PROFILES["webgpu"].limits.shared_bytes
        return [dispatch.schedule for dispatch in program.dispatches]

    assert schedules() == schedules(machine="generic") != schedules(machine="nvidia")
    for wrong in "amd", 3:
        with pytest.raises(kg.ArgumentError, match=r"no machine.*\n.*amd-rdna3"):
            schedules(machine=wrong)


@every_driver
def test_metal_gets_no_more_than_it_runs(api, own_backend):
    backend = own_backend(api, native_api="Metal", vendor="nvidia")
    limits, threads, build = backend.target.limits, [], backend.build
    assert (limits.max_threads, limits.max_bindings, backend.target.reassociates) == (256, 29, True)
    backend.build = lambda shader: (threads.append(shader.threads), judges.judge(shader), build(shader))[-1]
    with from_backend(backend, pooled=True) as device:
        assert_allclose(kg.ops.softmax(kg.ops.zeros((64, 16384))).numpy(), 2.0**-14)
        assert [name for name, case in TRAPS.items() if _fault_in(case, device)] == []
    assert max(threads) == 256


@pytest.mark.driver
def test_wgpu_refuses_a_shader_that_metal_would_skip(own_backend):
    with pytest.raises(ShaderRefused, match="512 threads, and the limit is 256"):
        own_backend("wgpu", native_api="Metal").build(probes.lane_shader(512, []))


@every_driver
def test_a_radeon_on_a_mac_gets_no_shuffles(api, own_backend):
    assert vendors.vendor_of(0, "AMD Radeon Pro 5500M") == "amd"
    assert "subgroups" not in own_backend(api, native_api="Metal", vendor="amd").target.features


@pytest.mark.driver
def test_moltenvk_is_asked_to_keep_infinities(own_backend, monkeypatch):
    from kgen.runtime.backends.vulkan import pipelines

    def offer(physical):
        physical.abilities |= {"shaderSignedZeroInfNanPreserveFloat32"}

    judges.require("spirv-val")
    written = []
    monkeypatch.setattr(pipelines, "write_spirv", lambda *a, **k: written.append(write_spirv(*a, **k)) or written[-1])
    for native_api in "Vulkan", "Metal":
        own_backend("vulkan", offer, native_api=native_api).build(probes.packing_shader())
        judges.validate_spirv(written[-1])
        text = subprocess.run(["spirv-dis", "-"], input=written[-1], capture_output=True, check=True).stdout
        assert (b"SignedZeroInfNanPreserve 32" in text) == (native_api == "Metal")


_METAL_IN_CPP = """
extern "C" int printf(const char *, ...);
#define kernel __attribute__((noinline))
#define device
#define constant const
namespace metal { using uint = unsigned; struct uint3 { uint x, y, z; }; }
template <class To, class From> To as_type(From x) { To y; __builtin_memcpy(&y, &x, sizeof y); return y; }
"""
_CALL_OF_ONE_THREAD = """
int main() {
    volatile float large = 3e19f, one = 1.0f;
    volatile unsigned group = 0;
    float x[] = {one}, y[] = {one}, z[] = {large}, out[3];
    main_(GROUP x, y, z, reinterpret_cast<float (&)[1]>(out), _mslBufferSizes{});
    printf("%g %g", out[0], out[2]);
}
"""


@kg.kernel
def fast_math_traps(x, y, z):
    out = kg.empty((3,), kg.f32)  # Neighbours would be stored as a vector, which plain C++ lacks.
    out[0] = x[0] * y[0] + -1e10 * (1 - y[0])
    out[2] = kg.where(kg.isinf(z[0] * z[0]), 1.0, 0.0)
    return out


def test_metal_shaders_survive_fast_math(tmp_path):
    """Metal's language is C++, and its compiler is Clang, which can therefore run one thread of it."""
    judges.require("naga", "clang", "gcc")

    def answers(metal):
        code = "\n".join(line for line in metal.splitlines() if not line.startswith("#include"))
        group = "metal::uint3{0, 0, group}," if "uint3" in code else ""
        code = re.sub(r"\b(\d+\.\d+)\b", r"\1f", code)  # Metal has no doubles.
        source = _METAL_IN_CPP + code + _CALL_OF_ONE_THREAD.replace("GROUP", group)
        command = ["clang", "-O2", "-ffast-math", "-w", "-x", "c++", "-c", "-o", tmp_path / "shader.o", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        subprocess.run(["gcc", tmp_path / "shader.o", "-o", tmp_path / "shader"], check=True)
        return subprocess.run([tmp_path / "shader"], capture_output=True, text=True, check=True).stdout

    signature = "f32[1], f32[1], f32[1]"
    (unguarded,) = plan_of(fast_math_traps, signature, PROFILES["webgpu"]).dispatches()
    assert answers(naga.translate(unguarded.shader, "msl")) == "0 0"
    assert answers(kg.compile(fast_math_traps, signature, target="msl").dispatches[0].code) == "1 1"


@every_driver
@pytest.mark.parametrize("row", [0, 2], ids=["lanes", "shuffles"])
def test_subgroups_that_misbehave_are_not_used(api, row, own_backend, monkeypatch, caplog):
    def permuting(backend, pipeline, rows, result_rows, real=probes.run_probe):
        result = real(backend, pipeline, rows, result_rows)
        if result_rows > 2:
            result[row] = np.roll(result[row], 1)
        return result

    monkeypatch.setattr(probes, "run_probe", permuting)
    backend = own_backend(api)
    assert "subgroups" not in backend.target.features and not backend.target.matrix_units
    assert "not using subgroups" in caplog.text
    with from_backend(backend, pooled=True):
        assert_array_equal(kg.ops.ones((3, 5000)).sum(1), [5000] * 3)


def test_denormal_halves_survive_a_device_that_flushes_them():
    backend = SimulatorBackend(replace(tensor_core_target(), flushes_halves=True))
    with pytest.raises(probes.ProbeError, match="denormal"):
        probes.judge_unpacking(backend, probes.unpacking_shader())
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    tiny = np.float32([2.0**-24, -(2.0**-15), 3e-6])
    with from_backend(backend):
        assert_array_equal(kg.asarray(halves).astype(kg.f32), halves.astype(np.float32))
        assert_array_equal(kg.asarray(tiny).astype(kg.f16).astype(kg.f32) * 2, tiny.astype(np.float16) * np.float32(2))


@every_driver
def test_a_driver_that_flushes_halves_is_found_out(api, own_backend, monkeypatch):
    def flushing(backend, pipeline, rows, result_rows, real=probes.run_probe):
        return real(backend, pipeline, rows, result_rows) * (result_rows != 2)

    assert not open_device(api)._target.flushes_halves
    monkeypatch.setattr(probes, "run_probe", flushing)
    backend = own_backend(api)
    assert backend.target.flushes_halves and _fault_in(TRAPS["denormal f16"], from_backend(backend)) is None


def test_one_thread_stores_what_the_workgroup_agrees_on_and_its_bytes_count():
    """Direct3D's FXC needs the first, through wgpu too. WebGPU rounds each shared variable up to 16 bytes."""
    kernel, signature = TRAPS["barriers in a loop"].function, "f32[8, 4096], i32[8, 4096]"
    (dispatch,) = plan_of(kernel, signature, PROFILES["webgpu"]).dispatches()
    for dialect in "browser", "naga":
        text = print_wgsl(dispatch.shader, dialect)
        assert "if (thread == 0u) { agreed = value; }" in text and "= agree(" in text
    declared = dispatch.shader.shared_bytes
    assert kg.compile(kernel, signature).manifest["limits"]["shared_bytes"] == declared + 16
    tight = replace(PROFILES["webgpu"], limits=replace(PROFILES["webgpu"].limits, shared_bytes=declared))
    assert all(needed_shared_bytes(each.shader) <= declared for each in plan_of(kernel, signature, tight).dispatches())


@pytest.mark.driver
def test_an_integrated_gpu_allocates_past_its_small_heaps(own_backend, monkeypatch):
    """A Ryzen laptop: a mappable window, a carve-out, and the system's memory. The sizes are scaled down."""
    from kgen.runtime.backends.vulkan.api import vk
    from kgen.runtime.backends.vulkan.blocks import CACHED, LOCAL, MAPPABLE, MemoryBlock
    from kgen.runtime.backends.vulkan.physical import MemoryType

    megabyte, free = 1 << 20, {}

    def laptop(physical):
        number = next(kind.number for kind in physical.memory_types if kind.flags & MAPPABLE == MAPPABLE)
        heaps = [(LOCAL | MAPPABLE, 8), (LOCAL, 24), (MAPPABLE | CACHED, 256)]
        physical.memory_types = [MemoryType(number, flags, n, size * megabyte) for n, (flags, size) in enumerate(heaps)]
        free.update(enumerate(size * megabyte for _, size in heaps))

    def allocate(block, kind, size, real=MemoryBlock._allocate):
        if size > free[kind.heap]:
            return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        free[kind.heap] -= size
        return real(block, kind, size)

    open_device("vulkan")  # The shared device must open with the real heaps.
    monkeypatch.setattr(MemoryBlock, "_allocate", allocate)
    with from_backend(own_backend("vulkan", laptop, kind="integrated"), pooled=True) as device:
        assert device.limits.max_buffer_bytes == 256 * megabyte
        arrays = [plus_one(kg.asarray(np.full(size * megabyte // 4, size, np.int32))) for size in (10, 1, 30)]
        assert [int(array.numpy().min()) for array in arrays] == [11, 2, 31]
    assert free[1] < 24 * megabyte and free[2] < 200 * megabyte


def stall(backend, patch):
    """Makes the device seem to finish nothing more."""
    if backend.adapter.api == "vulkan":
        from kgen.runtime.backends.vulkan.api import vk

        patch.setattr(vk, "vkGetSemaphoreCounterValue", lambda *_: vk.VK_SUCCESS)
        patch.setattr(vk, "vkWaitSemaphores", lambda *_: time.sleep(0.01) or vk.VK_TIMEOUT)
    else:
        real = backend._device.wait_until
        patch.setattr(backend._device, "wait_until", lambda _: real(lambda: False))


@every_driver
def test_no_wait_outlasts_its_deadline_or_ctrl_c(api, own_backend, no_gc_callbacks):
    with from_backend(own_backend(api), pooled=True) as device:
        x = plus_one(kg.asarray([1]))
        device.synchronize()
        with pytest.MonkeyPatch.context() as patch:
            stall(device._context.backend, patch)
            y = plus_one(x)
            patch.setenv("KGEN_TIMEOUT", "0.05")
            for wait in y.numpy, device.synchronize:
                with pytest.raises(kg.DeviceError, match=r"finished nothing for 0.05 s\n.*KGEN_TIMEOUT"):
                    wait()
            patch.setenv("KGEN_TIMEOUT", "soon")
            with pytest.raises(kg.DeviceError, match="KGEN_TIMEOUT is 'soon'"):
                y.numpy()
            patch.setenv("KGEN_TIMEOUT", "30")
            earlier, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.monotonic()
            try:
                for wait in y.numpy, device.synchronize:
                    with pytest.raises(KeyboardInterrupt):
                        signal.setitimer(signal.ITIMER_REAL, 0.05)
                        wait()
            finally:
                signal.signal(signal.SIGALRM, earlier)
            assert time.monotonic() - start < 25
        assert int(plus_one(y)) == 4


@pytest.mark.driver
def test_a_device_that_hangs_in_its_probes_does_not_open(own_backend, monkeypatch):
    from kgen.runtime.backends import waiting

    backend = open_device("vulkan")._context.backend
    monkeypatch.setattr(waiting, "PROBE_DEADLINE_SECONDS", 0.005)
    stall(backend, monkeypatch)
    deadline = 0.05 if backend.adapter.kind == "cpu" else 0.005
    with pytest.raises(kg.DeviceError, match=f"finished nothing for {deadline} s"):
        own_backend("vulkan")


@every_driver
def test_many_shaders_are_built_side_by_side(api):
    context = open_device(api)._context
    good, refused = (
        [probes.lane_shader(threads, []) for threads in (8, 16, 32, 64)],
        replace(probes.lane_shader(8, []), shared=[Buffer("huge", kg.u32, 1, "write", 60_000)]),
    )
    built = context.build_all([*good, refused, *good])
    assert list(built) == good
    with context.lock:
        for shader, pipeline in built.items():
            lanes, widths = probes.run_probe(context.backend, pipeline, np.zeros((1, shader.threads), np.uint32), 2)
            assert_array_equal(lanes, np.arange(shader.threads) % widths)


def product_on(patch, refuses=lambda _: False, spills=lambda _: 0):
    """Checks a product on a simulated driver with these flaws, and gives the shaders of its plan."""
    profile = PROFILES["vulkan1.3"]
    backend = SimulatorBackend(replace(profile, limits=replace(profile.limits, compute_units=1)))
    shaders, build = {}, backend.build

    def flawed_build(shader):
        if refuses(shader):
            raise ShaderRefused(f"{shader.name} is too much")
        shaders[id(pipeline := build(shader))] = shader
        return pipeline

    patch.setattr(backend, "build", flawed_build)
    patch.setattr(backend, "spills", lambda pipeline: spills(shaders[id(pipeline)]))
    a, fresh = np.arange(128 * 128, dtype=np.float32).reshape(128, 128) % 5, kg.kernel(matmul.__kgen_function__)
    with from_backend(backend):
        assert_array_equal(fresh(a, a), a @ a)
    return [dispatch.shader for dispatch in last_plan(fresh).dispatches()]


def size_of(shader):
    return len(list(walk(shader.body)))


def test_a_shader_that_the_driver_refuses_gives_way_to_another(monkeypatch):
    (usual,) = product_on(monkeypatch)
    (lighter,) = product_on(monkeypatch, refuses=lambda shader: size_of(shader) >= size_of(usual))
    (plainest,) = product_on(monkeypatch, refuses=lambda shader: shader.shared)
    assert lighter.shared and not plainest.shared
    with pytest.raises(kg.DeviceError, match="matmul_0 is too much"):
        product_on(monkeypatch, refuses=lambda _: True)


def test_a_shader_that_spills_heavily_gives_way_if_another_does_not(monkeypatch):
    (usual,) = product_on(monkeypatch)
    (lighter,) = product_on(monkeypatch, spills=lambda shader: 100 * (size_of(shader) >= size_of(usual)))
    assert size_of(lighter) < size_of(usual)
    for spills in 4, 100:
        assert product_on(monkeypatch, spills=lambda _, spills=spills: spills)[0].notes == usual.notes


def count_submissions(backend, patch):
    """Gives a list that grows with each submission."""
    if backend.adapter.api == "vulkan":
        from kgen.runtime.backends.vulkan.api import vk

        owner, name = vk, "vkQueueSubmit"
    else:
        owner, name = backend._device, "submit"
    submitted, submit = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *args: submitted.append(name) or submit(*args))
    return submitted


@every_driver
@pytest.mark.parametrize("replayed", [False, True])
def test_a_submission_ends_once_its_launches_are_estimated_to_be_long(api, replayed, own_backend, monkeypatch):
    def submissions(dispatch_seconds):
        backend = own_backend(api)
        machine = replace(MACHINES["generic"], dispatch_seconds=dispatch_seconds)
        backend.target = replace(backend.target, machine=machine)

        with from_backend(backend, pooled=True) as device, monkeypatch.context() as patch:
            run, x = kg.capture(lambda x: smear(x, 12)) if replayed else lambda x: smear(x, 12), kg.asarray([1, 0])
            for _ in range(3):
                run(x).numpy()
            device.synchronize()
            submitted = count_submissions(backend, patch)
            assert_array_equal(run(x).numpy(), [1, 12])
            return len(submitted)

    assert submissions(1e-6) <= 4 and submissions(0.1) >= 12
