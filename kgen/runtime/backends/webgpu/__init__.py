"""The wgpu backend. It calls wgpu-native's C interface directly, since wgpu-py's objects cost more than a launch."""

from typing import Any

from kgen.interrupts import uninterrupted
from kgen.runtime.backends.backend import Adapter, Backend


def adapters() -> list[Adapter]:
    """Lists every adapter that wgpu finds. A DeviceError says so if wgpu itself is missing."""
    from kgen.runtime.backends.webgpu.instance import listed

    return [native.adapter for native in listed()]


def open_backend(number: int) -> Backend:
    """Opens one of `adapters()`."""
    from kgen.runtime.backends.webgpu.backend import WebGpuBackend
    from kgen.runtime.backends.webgpu.device import OwnDevice
    from kgen.runtime.backends.webgpu.instance import listed

    with uninterrupted():
        native = listed()[number]
        return WebGpuBackend(native, OwnDevice(native))


def adopt_backend(device: Any) -> Backend:
    """Makes a backend on an application's own `wgpu.GPUDevice`."""
    from kgen.runtime.backends.webgpu.adopted import AdoptedBackend

    with uninterrupted():
        return AdoptedBackend(device)
