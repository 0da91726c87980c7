"""The `anywhere` fixture, for what the compiler does alike for every device."""

import pytest

from tests.programs.devices import open_device as open_simulator
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH

_DRIVERS = GPUS if THOROUGH else [("wgpu", "webgpu"), ("vulkan", None)]


@pytest.fixture(params=[("cpu", None), ("simulator",), *_DRIVERS], ids=lambda choice: "-".join(filter(None, choice)))
def anywhere(request):
    """The oracle, the simulator, and each API once, as the default device. A thorough run has every profile."""
    with open_simulator("width-8") if request.param == ("simulator",) else open_device(*request.param) as device:
        yield device
        device.synchronize()
