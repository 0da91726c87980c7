"""Choosing devices, and keeping them healthy: memory, threads, fork, Ctrl-C and failures."""

import dataclasses
import gc
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.ir.target import PROFILES, Limits, Target
from kgen.runtime import discovery
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.context import _FLAG_BYTES
from kgen.runtime.device import from_backend, lowered
from kgen.runtime.simulator import SimulatorBackend
from tests.support.devices import IMPORT_PATH, open_device

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("quick_collections")


@kg.kernel
def plus_one(x):
    (i,) = kg.axes(1)
    return (x[i] + 1).order(i)


@kg.kernel
def increment(x):
    (i,) = kg.axes(1)
    x[i] = x[i] + 1


@kg.kernel
def take(table, ids):
    (i,) = kg.axes(1)
    return table[ids[i]].order(i)


def run_script(folder, text, **environment):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(text))
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH} | environment
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


class SmallBackend(SimulatorBackend):
    """Runs out of memory past `room` bytes, beside those of the flag."""

    def __init__(self, room):
        super().__init__(PROFILES["webgpu"], 8)
        self.room, self.sizes = room + _FLAG_BYTES, {}

    def allocate(self, size):
        if sum(self.sizes.values()) + size > self.room:
            raise kg.DeviceError("out of memory")
        buffer = super().allocate(size)
        self.sizes[id(buffer)] = size
        return buffer

    def free(self, buffer):
        del self.sizes[id(buffer)]
        super().free(buffer)


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the drivers. Takes, for each API, the kinds of its adapters; a "broken" one fails to open."""

    def install(**kinds):
        opened = discovery._Opened()
        for api in discovery.APIS:
            opened.adapters[api] = [
                Adapter(api, n, f"{kind} card", "discrete" if kind == "broken" else kind, "")
                for n, kind in enumerate(kinds.get(api, ()))
            ]
            monkeypatch.setitem(sys.modules, discovery.APIS[api], Driver(opened.adapters[api]))
        monkeypatch.setattr(discovery, "_opened", opened)

    class Driver:
        __spec__ = None

        def __init__(self, adapters):
            self.adapters = adapters

        def open_backend(self, number):
            if self.adapters[number].name == "broken card":
                raise kg.DeviceError("the card is broken")
            backend = SmallBackend(1 << 12)
            backend.adapter = self.adapters[number]
            return backend

    return install


@pytest.mark.parametrize(
    ("kinds", "name", "reason"),
    [
        ({"vulkan": ["integrated", "discrete"], "wgpu": ["discrete"]}, "vulkan:1", "best GPU"),
        ({"vulkan": ["cpu"], "wgpu": ["cpu", "integrated"]}, "wgpu:1", "best GPU"),
        ({"vulkan": ["broken"], "wgpu": ["discrete"]}, "wgpu:0", "the card is broken"),
        ({"wgpu": ["cpu"]}, "wgpu:0", "no hardware GPU"),
        ({}, "cpu", "no GPU driver"),
    ],
)
def test_the_best_device(machine, kinds, name, reason):
    machine(**kinds)
    device, why = kg.best_device()
    assert device.name.split()[0] == name and reason in why


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
def test_a_mac_is_reached_through_wgpu_and_not_moltenvk(machine, kind):
    machine(vulkan=[kind], wgpu=[kind])
    for adapters in discovery._opened.adapters.values():
        adapters[0] = dataclasses.replace(adapters[0], native_api="Metal")
    assert kg.best_device()[0].name.startswith("wgpu:0") and kg.device("vulkan").name.startswith("vulkan:0")


def test_auto_warns_once_of_no_hardware(machine):
    machine()
    with pytest.warns(RuntimeWarning, match="CPU interpreter") as caught:
        assert [plus_one(np.ones(1, "f4")) for _ in range(2)] == [2, 2]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"name": "vulkan"}, "vulkan finds no adapter"),
        ({"name": "wgpu:3"}, r"no adapter wgpu:3\n.*wgpu:0"),
        ({"name": "wgpu:1"}, "the card is broken"),
        ({"name": "cuda"}, "no device 'cuda'"),
        ({"name": None}, "no device None"),
        ({"name": "cpu", "profile": "metal"}, "no profile 'metal'"),
        ({"name": "wgpu", "fallback": True}, "never swapped"),
    ],
)
def test_a_named_device_is_never_swapped(machine, arguments, text):
    machine(wgpu=["discrete", "broken"])
    with pytest.raises(kg.DeviceError, match=text):
        kg.device(**arguments)


def test_with_blocks_nest_and_override_the_environment(machine, monkeypatch):
    machine(wgpu=["discrete", "integrated"])
    monkeypatch.setenv("KGEN_DEVICE", "wgpu:1")
    monkeypatch.setenv("KGEN_PROFILE", "vulkan1.3")
    with kg.device("wgpu") as outer:
        with kg.device("cpu") as inner:
            assert kg.asarray([1]).device is inner
        assert kg.asarray([1]).device is outer
    default = kg.asarray([1]).device
    assert default.name.startswith("wgpu:1") and default.limits.max_bindings == 4
    monkeypatch.setenv("KGEN_PROFILE", "metal")
    assert "KGEN_PROFILE is ignored" in kg.best_device()[1]


def test_a_profile_only_lowers():
    target = Target(Limits(64, 1 << 30, 48 << 10, 6, 1 << 31, None, 32, 100), frozenset({"i64"}), cuts_loops=True)
    expected = Target(Limits(64, 65535, 16 << 10, 6, 128 << 20, 256 << 20, None, 100), cuts_loops=True)
    assert lowered(target, "webgpu") == expected


def test_fallback_reruns_numpy_calls_on_the_cpu(machine, caplog):
    machine(wgpu=["discrete"])
    x = np.zeros(5000, "f4")
    with kg.device("auto"), pytest.raises(kg.DeviceError, match="out of memory"):
        increment(x)
    with kg.device("auto", fallback=True):
        increment(x)
        with pytest.raises(kg.DeviceError, match="out of memory"):
            plus_one(kg.asarray(x[:800]))
    assert_array_equal(x, 1)
    assert "increment failed on wgpu:0" in caplog.text and "out of memory" in caplog.text


def test_idle_buffers_make_room_and_arrays_outlive_a_failed_allocation():
    with from_backend(SmallBackend(1 << 16), pooled=True):
        kept = kg.asarray([1, 2, 3])
        for length in 15000, 10000, 14000:
            assert kg.asarray(np.ones(length, "f4")).numpy().sum() == length
        with pytest.raises(kg.DeviceError, match="out of memory"):
            kg.asarray(np.ones(20000, "f4"))
        assert_array_equal(plus_one(kept), [2, 3, 4])


def test_the_pool_lets_go_as_sizes_grow():
    pool = from_backend(SimulatorBackend(PROFILES["webgpu"], 8), pooled=True)._context.pool
    pool._backend.allocate, pool._backend.free = lambda size: object(), lambda buffer: None
    for size in range(1 << 20, 200 << 20, 100_000):
        pool.take(pool.shelf(size))
        assert pool.held_bytes <= 2.3 * max(size, 32 << 20)


def test_2000_rounds_and_shapes_hold_memory_flat(plain_gpu):
    pool, held = plain_gpu._context.pool, []
    # What earlier tests left would otherwise be given up in the middle of this one.
    gc.collect()
    plain_gpu.synchronize()
    pool._release(pool.held_bytes)
    for _ in range(2):
        for length in range(1, 2001):
            assert plus_one(kg.asarray(np.ones(length, "f4"))).numpy()[-1] == 2
        held.append((pool.held_buffers, pool.held_bytes))
    assert held[0] == held[1] and len(plus_one._cache.calls) <= 512


def test_10000_queued_updates(plain_gpu):
    x, backend = kg.asarray([0]), plain_gpu._context.backend
    before = backend._device.submitted if backend.adapter.api == "wgpu" else None
    for _ in range(10_000):
        increment(x)
    assert int(x) == 10_000
    assert before is None or 10 < backend._device.submitted - before < 200


def test_an_upload_does_not_overtake_queued_work(plain_gpu):
    results = [plus_one(kg.asarray([n] * 4)) for n in range(300)]
    assert [int(result[0]) for result in results] == list(range(1, 301))


def test_threads_share_a_device_and_get_their_own_errors(plain_gpu):
    fresh = kg.kernel(plus_one)

    def work(number):
        with plain_gpu:
            x = kg.asarray([number] * (number + 1))
            for _ in range(200):
                x = fresh(x)
            for _ in range(10):
                if number == 0:
                    with pytest.raises(kg.BoundsError):
                        take(np.ones(2, "f4"), np.array([2]))
                else:
                    assert take(np.ones(2, "f4"), np.array([1])) == 1
            return x.numpy().tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(work, range(4))) == [[n + 200] * (n + 1) for n in range(4)]
    finally:
        sys.setswitchinterval(interval)


def test_a_warm_call_does_little_work(plain_gpu):
    x, calls = kg.asarray([1.0]), []
    for _ in range(3):
        plus_one(x)
    backend = plain_gpu._context.backend
    backend.launch = lambda *_: None
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        plus_one(x)
    finally:
        sys.setprofile(None)
        del backend.launch
    assert len(calls) <= 10, calls


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_and_the_parent_goes_on(plain_gpu, tmp_path):
    lines = run_script(
        tmp_path,
        """
        import os, sys
        import kgen as kg

        x = kg.asarray([1, 2])
        x[::-1].copy()
        if os.fork() == 0:
            for use in x.numpy, x[::-1].copy, lambda: kg.asarray([1]):
                try:
                    use()
                except kg.DeviceError as error:
                    print("fork" in str(error))
            print(kg.best_device()[0].name, kg.asarray([3], device="cpu").copy().numpy())
            sys.exit(0)
        print(os.wait()[1], x[::-1].copy().numpy())
        """,
        KGEN_DEVICE=plain_gpu.name.split()[0],
    )
    assert lines == ["True", "True", "True", "cpu [3]", "0 [2 1]"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_forked_child_leaves_a_drivers_exit_handlers_to_the_parent(plain_gpu, tmp_path):
    lines = run_script(
        tmp_path,
        """
        import atexit, ctypes, os, sys
        import kgen as kg

        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"C handler")), None)

        def fork():
            libc.fflush(None)
            if os.fork() == 0:
                atexit.register(libc.puts, b"Python handler")
                sys.exit(3)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)

        fork()
        kg.asarray([1, 2]).copy().numpy()
        fork()
        """,
        KGEN_DEVICE=plain_gpu.name.split()[0],
    )
    before_a_driver, after = ["Python handler", "C handler", "3"], ["Python handler", "3"]
    assert lines == [*before_a_driver, *after, "C handler"]


def test_importing_loads_no_driver_and_no_compiler(tmp_path):
    heavy = "wgpu", "vulkan", "cffi", "lark", "ml_dtypes", "kgen.compiler", "kgen.codegen", "kgen.runtime.oracle"
    assert run_script(tmp_path, f"import sys, kgen; print([m for m in {heavy} if m in sys.modules])") == ["[]"]


@pytest.fixture
def own_wgpu():
    """A device that the test may ruin."""
    from kgen.runtime.backends import webgpu

    with from_backend(webgpu.open_backend(open_device("wgpu")._adapter.number), pooled=True) as device:
        yield device
    device._context.backend.close()


def test_wgpu_reports_its_true_limits():
    device = open_device("wgpu")
    limits = dataclasses.asdict(device.limits)
    assert all(
        limits[name] >= least for name, least in dataclasses.asdict(PROFILES["vulkan1.3"].limits).items() if least
    )
    assert ("subgroups" in device.features) == (limits["subgroup_width"] in (4, 8, 16, 32, 64, 128))
    assert device._target.cuts_loops == ("llvmpipe" in device.name)


def test_a_lost_wgpu_device_raises_and_never_gives_zeros(own_wgpu):
    x = kg.asarray([1])
    y = plus_one(x)
    own_wgpu._context.backend._device.lose("the driver was reset")
    for use in y.numpy, own_wgpu.synchronize, lambda: plus_one(x), lambda: kg.asarray([1]), y.numpy:
        with pytest.raises(kg.DeviceError, match="is lost: the driver was reset"):
            use()


def test_wgpu_survives_a_refused_allocation(own_wgpu):
    from kgen.runtime.backends.webgpu.native import lib

    x, backend = plus_one(kg.asarray([1])), own_wgpu._context.backend
    with pytest.raises(kg.DeviceError, match="cannot allocate"):
        backend.allocate(1 << 60)
    backend._device.reports.errors.append((lib.WGPUErrorType_OutOfMemory, ""))
    with pytest.raises(kg.DeviceError, match="out of memory"):
        backend.allocate(16)
    assert int(plus_one(x)) == 3


def test_wgpu_drops_bind_groups_with_their_buffers(own_wgpu):
    context = own_wgpu._context
    result = plus_one(plus_one(kg.asarray([1])))
    context.pool._release(context.pool.held_bytes)
    assert not context.backend._groups and int(result) == 3
