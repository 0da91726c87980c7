"""The `device` fixture: a test that takes it runs on the oracle, wgpu and Vulkan, plain and under both profiles."""

import gc
import re
import signal
import sys

import numpy as np
import pytest
from hypothesis.internal.conjecture import providers

import kgen as kg
from kgen.compiler.pipeline import observing
from kgen.ir.nodes import walk
from kgen.ir.verify.planned import verify_planned
from tests.support import ways
from tests.support.devices import GPUS, open_device

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hypothesis mixes in constants from whichever of our modules are loaded. Those differ from worker to worker, so even a
# derandomized test would draw other examples at each run. It has no setting for this.
providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests whose parameters or fixtures ask for a driver. The others that need one say so themselves."""
    for item in items:
        choices = repr(getattr(item, "callspec", None) and item.callspec.params)
        if re.search(r"'(wgpu|vulkan|spirv|glsl)\b|run_in_", choices) or "private_cache" in item.fixturenames:
            item.add_marker("driver")


def _label(choice):
    return "-".join(filter(None, choice))


def _entered(request):
    with open_device(*request.param) as device:
        yield device
        # A fault that the test left unread is its failure, and not the next test's.
        device.synchronize()


def _snapshot(function):
    """All that the verifier reads of a function, in a form that can be compared."""
    parts = [function.params, function.returns, [(each, each.name, each.dtype, each.shape) for each in function.made]]
    for node in walk(function.body):
        block = node.block and (len(node.block.nodes), node.block.params, node.block.results)
        parts.append((node, node.op, node.type, node.args, dict(node.attrs), node.axes, block))
    return parts


@pytest.fixture(autouse=True)
def _verified_passes():
    """Verifies the function after each planning pass that changes it. Most change nothing."""
    verified = None

    def verify(_, state):
        nonlocal verified
        function = state.as_function()
        if (snapshot := _snapshot(function)) != verified:
            verify_planned(function)
            verified = snapshot

    with observing(verify):
        yield


@pytest.fixture(autouse=True)
def _own_random_data(request):
    """Seeds the shared generators from the name of the test, so that its data does not depend on what ran before."""
    for value in ways.rng, *vars(request.module).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = np.random.PCG64(list(request.node.nodeid.encode())).state


@pytest.fixture(autouse=True)
def _no_device_settings(monkeypatch):
    monkeypatch.delenv("KGEN_DEVICE", raising=False)
    monkeypatch.delenv("KGEN_PROFILE", raising=False)


@pytest.fixture(autouse=True)
def _no_stray_imports(monkeypatch):
    """Scripts import examples/kernels.py as `kernels`, which Transformers would take for a package of that name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("kernels", None)


@pytest.fixture(params=[("cpu", None), *GPUS], ids=_label)
def device(request):
    """Each device and profile in turn, as the default device."""
    yield from _entered(request)


@pytest.fixture(params=GPUS, ids=_label)
def gpu(request):
    """As `device`, less the oracle."""
    yield from _entered(request)


@pytest.fixture(params=[("wgpu", None), ("vulkan", None)], ids=_label)
def plain_gpu(request):
    """Each API with no profile."""
    yield from _entered(request)


@pytest.fixture
def on_the_oracle():
    """For what no device has a part in."""
    with kg.device("cpu"):
        yield


@pytest.fixture(scope="module")
def quick_collections():
    """For modules that collect garbage often. Searching all that the suite has imported takes a second each time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_gc_callbacks():
    """For tests of real signals. Hypothesis has such a callback, and Python drops what a handler raises inside one."""
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)
