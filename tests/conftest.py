"""The `device` fixture: a test that takes it runs on the oracle, wgpu and Vulkan, plain and under both profiles."""

import functools
import os
import signal
import sys
from pathlib import Path

import judges
import pytest

import kgen as kg

IMPORT_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
"""PYTHONPATH for a process that must import this checkout."""

PROFILES = (None, "webgpu", "vulkan1.3")
GPUS = [(api, profile) for api in ("wgpu", "vulkan") for profile in PROFILES]

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _label(choice):
    return "-".join(filter(None, choice))


@functools.cache
def _show_shaders_to_judges(backend):
    build = backend.build

    def judged(shader):
        judges.judge(shader)
        return build(shader)

    backend.build = judged


def open_device(name, profile=None):
    """Skips the test, naming the driver, if that is missing. All that the device builds goes to the judges first."""
    try:
        device = kg.device(name, profile)
    except kg.DeviceError as error:
        problem = error.message
    else:
        if device._link:
            _show_shaders_to_judges(device._link.backend)
        return device
    judges.unavailable(f"no {name} device: {problem}")


def _entered(request):
    with open_device(*request.param) as device:
        yield device
        # A fault that the test left unread is its failure, and not the next test's.
        device.synchronize()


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
