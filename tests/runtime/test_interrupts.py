"""An exception from a signal handler, at any point of a call, leaves the device and every context as they were."""

import contextvars
import gc
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kgen as kg
from kgen.interrupts import uninterrupted
from kgen.runtime.backends import copying
from tests.support.devices import open_device
from tests.support.interrupts import Timeout, describe, interrupt_at, points_of, raising_handler
from tests.support.spread import THOROUGH

pytestmark = pytest.mark.usefixtures("quick_collections")
every_api = pytest.mark.parametrize("api", ["cpu", "wgpu", "vulkan"])
every_driver = pytest.mark.parametrize("api", ["wgpu", "vulkan"])


@kg.kernel
def increment(x):
    (i,) = kg.axes(1)
    x[i] = x[i] + 1


@kg.kernel
def take(table, ids):
    (i,) = kg.axes(1)
    return table[ids[i]].order(i)


def settings():
    """The value of each context variable that differs from its default, and the interpreter's own switches."""
    missing = object()

    def default(variable):
        try:
            return contextvars.Context().run(variable.get)
        except LookupError:
            return missing

    changed = {variable: value for variable, value in contextvars.copy_context().items() if value != default(variable)}
    return changed, gc.isenabled(), sys.getprofile()


def bytes_in_use(device):
    gc.collect()
    return device._context and device._context.pool.held_bytes - device._context.pool.idle_bytes


def sweep(device, work, folder="", most=None):
    """Interrupts `work` at each of its points, or at `most` of them. It must check its own results."""
    for _ in range(3):
        work()
    points, before, in_use, reached = points_of(work, folder), settings(), bytes_in_use(device), 0
    if most and not THOROUGH:
        points = points[:: -(-len(points) // most)]
    with raising_handler():
        for point in points:
            try:
                reached += interrupt_at(point, work)
                assert settings() == before
                work()
            except BaseException as error:
                error.add_note(f"after a signal at {describe(point)}")
                raise
    assert reached > len(points) / 2
    assert bytes_in_use(device) == in_use
    if device._context:
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(device.synchronize).result(30)


class Counter:
    """An array that is incremented on the device. An interrupted call may count or not, and every other one must."""

    def __init__(self):
        self.array, self.least, self.most = kg.asarray([0]), 0, 0

    def add(self, count, call):
        self.most += count
        call(self.array)
        self.least += count

    def check(self):
        found = int(self.array)
        assert self.least <= found <= self.most
        self.least, self.most = found, found


@every_api
def test_with_blocks(api):
    with open_device(api) as device:
        counter, cpu = Counter(), kg.device("cpu")

        def work():
            with cpu, kg.no_grad(), kg.profile() as profile:
                counter.add(1, increment)
            assert len(profile.events) == 1
            counter.check()

        sweep(device, work, most=150 if api == "cpu" else None)


@pytest.mark.parametrize(("api", "profile"), [("wgpu", None), ("vulkan", None), ("vulkan", "webgpu")])
def test_launches_allocations_and_frees(api, profile):
    with open_device(api, profile) as device:
        counter, context = Counter(), device._context

        def work():
            for _ in range(5):
                counter.add(1, increment)
            assert take(kg.asarray([4, 5, 6]), kg.asarray([2, 0])).tolist() == [6, 4]
            counter.check()
            with context.lock, uninterrupted():
                context.pool._release(context.pool.held_bytes)
            device.synchronize()

        sweep(device, work, "runtime")


@pytest.mark.parametrize(("api", "staged"), [("wgpu", False), ("vulkan", False), ("vulkan", True)])
def test_transfers(api, staged, monkeypatch):
    from kgen.runtime.backends import vulkan
    from kgen.runtime.device import from_backend

    device = open_device(api)
    if staged:
        monkeypatch.setenv("KGEN_VULKAN_STAGING", "1")
        monkeypatch.setattr("kgen.runtime.backends.vulkan.transfers.SEGMENT_BYTES", 100_000)
        device = from_backend(vulkan.open_backend(device._adapter.number), pooled=True)
    monkeypatch.setattr(copying, "BYTES_PER_THREAD", 100_000)
    rounds = iter(range(10**6))

    def work():
        for length in 5, 2000, 90_000:
            data = np.arange(length, dtype=np.int32) + next(rounds)
            assert np.array_equal(kg.asarray(data, device=device).numpy(), data)

    sweep(device, work, "runtime")
    if staged:
        device._context.backend.close()


@every_driver
def test_a_fault_is_not_lost(api):
    with open_device(api) as device:
        table, bad = kg.asarray([1]), kg.asarray([7])

        def read():
            try:
                table.numpy()
            except kg.BoundsError:
                seen.append(True)

        seen = []
        take(table, bad)
        with raising_handler():
            for point in points_of(read, "runtime"):
                take(table, bad)
                seen.clear()
                try:
                    interrupt_at(point, read)
                except AssertionError:
                    assert seen, describe(point)
                read()
                assert len(seen) == 1, describe(point)
        device.synchronize()


@every_api
def test_replays(api):
    with open_device(api) as device:
        counter = Counter()

        @kg.capture
        def many(x):
            for _ in range(2 if api == "cpu" else 40):
                increment(x)

        def work():
            counter.add(2 if api == "cpu" else 40, many)
            counter.check()

        sweep(device, work, most=100 if api == "cpu" else None)


@every_api
def test_compiling_and_recording(api):
    with open_device(api) as device:
        x = kg.asarray([1])

        def work():
            fresh = kg.kernel(increment.__wrapped__)
            step, before = kg.capture(lambda x: fresh(x)), int(x)
            for _ in range(3):
                step(x)
            assert int(x) == before + 3

        sweep(device, work, most=60)


def test_the_watcher_of_a_captured_function():
    with open_device("cpu"):
        x = kg.asarray([1])

        def work():
            assert kg.capture(lambda x: x)(x) is not None

        points = [point for point in points_of(work, "tracing/watcher") if point[0].co_name == "run"]
        before = settings()
        with raising_handler():
            assert sum(interrupt_at(point, work) for point in points) > 3
        assert settings() == before


@every_api
def test_training(api):
    with open_device(api) as device:
        model, x = kg.nn.Linear(2, 1), kg.asarray(np.ones((2, 2), np.float32))
        optimizer = kg.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
        expected = (model(x) ** 2).mean().item()

        def work():
            optimizer.zero_grad()
            loss = (model(x) ** 2).mean()
            loss.backward()
            optimizer.step()
            assert loss.item() == expected and model.weight.grad is not None

        sweep(device, work, most=100)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@every_api
def test_real_signals(api, no_gc_callbacks):
    def handler(*_):
        raise Timeout

    with open_device(api) as device:
        counter, large, before = Counter(), np.ones(100_000, np.float32), settings()
        counter.add(1, increment)
        earlier = signal.signal(signal.SIGALRM, handler)
        try:
            for delay in np.random.default_rng(0).uniform(1e-5, 2e-3, 150):
                with pytest.raises(Timeout):
                    deadline = time.monotonic() + 10
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while time.monotonic() < deadline:
                        with device, kg.no_grad():
                            counter.add(1, increment)
                        if counter.least % 50 == 0:
                            assert kg.asarray(large).numpy().min() == 1
                assert settings() == before
                counter.check()
        finally:
            signal.signal(signal.SIGALRM, earlier)


def test_held_signals_all_arrive_afterwards():
    seen = []

    def handler(number, _):
        seen.append(number)
        raise Timeout

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            with uninterrupted():
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGINT)
            seen.append("end")
        assert seen == ["end", signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
