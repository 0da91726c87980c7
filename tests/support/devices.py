"""Opens the devices that tests run on."""

import functools
import os
from pathlib import Path

import kgen as kg
from tests.support import judges

IMPORT_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
"""PYTHONPATH for a process that must import this checkout."""

PROFILES = (None, "webgpu", "vulkan1.3")
GPUS = [(api, profile) for api in ("wgpu", "vulkan") for profile in PROFILES]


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
        if device._context:
            _show_shaders_to_judges(device._context.backend)
        return device
    judges.unavailable(f"no {name} device: {problem}")
