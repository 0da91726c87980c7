"""The wgpu backend. It calls wgpu-native's C interface directly, since wgpu-py's objects cost more than a launch."""

from typing import Any

from kgen.runtime.backends.backend import Adapter, Backend


def adapters() -> list[Adapter]:
    from kgen.runtime.backends.webgpu.instance import listed

    return [native.adapter for native in listed()]


def open_backend(number: int) -> Backend:
    from kgen.interrupts import uninterrupted
    from kgen.runtime.backends.webgpu.backend import WebGpuBackend
    from kgen.runtime.backends.webgpu.instance import listed

    with uninterrupted():
        return WebGpuBackend(listed()[number])


def adopt_backend(device: Any) -> Backend:
    from kgen.interrupts import uninterrupted
    from kgen.runtime.backends.webgpu.adopted import AdoptedBackend

    with uninterrupted():
        return AdoptedBackend(device)
