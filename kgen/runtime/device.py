"""`kg.Device`: a backend with the limits of a profile, or the CPU interpreter."""

from __future__ import annotations

import copy
import dataclasses
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kgen.errors import DeviceArgumentError
from kgen.ir.target import PROFILES, Limits, Target
from kgen.runtime.backends.backend import Adapter, Backend
from kgen.runtime.backends.context import DeviceContext
from kgen.runtime.backends.pool import FreshPool, Pool
from kgen.runtime.scopes import Scopes

if TYPE_CHECKING:
    from kgen.compiler.selection import Chooser

entered: ContextVar[Device | None] = ContextVar("entered", default=None)
"""The device of the innermost `with` block."""
_scopes = Scopes(entered)

CPU_ADAPTER = Adapter("cpu", 0, "NumPy interpreter", "cpu", "kgen")


class Device:
    """A GPU, or the CPU, on which kernels run and arrays live. `kg.device` opens one.

    Inside `with device:`, it is the default device of that thread.
    """

    def __init__(self, context: DeviceContext | None, profile: str | None = None, fallback: bool = False) -> None:
        self._context, self._profile, self._fallback = context, profile, fallback
        self._adapter = context.backend.adapter if context else CPU_ADAPTER
        self._target = lowered(context.backend.target, profile) if context else None
        self._choose: Chooser | None = None
        self._chunk: int | None = None

    @property
    def name(self) -> str:
        """The API, number and name of the adapter, such as "vulkan:0 NVIDIA H200"; or "cpu"."""
        return str(self._adapter) if self._context else "cpu"

    @property
    def limits(self) -> Limits | None:
        """The device's limits. They are None for the CPU, which has no driver to report any."""
        return self._target.limits if self._target else None

    @property
    def features(self) -> frozenset[str]:
        """The names of the optional features that shaders may use here, such as "i64" and "subgroups"."""
        return self._target.features if self._target else frozenset({"f16", "i64"})

    def synchronize(self) -> None:
        """Waits for all queued work, and raises any error that the work met, such as a `BoundsError`."""
        if self._context:
            self._context.synchronize()

    def __enter__(self) -> Device:
        _scopes.enter(self)
        return self

    __exit__ = _scopes.exit

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a copy or a pickle. Version 0.1 could pickle only the CPU device, and had no `_context`."""
        vars(self).update(state if "_context" in state else vars(Device(None, state["_profile"], state["_fallback"])))

    def __repr__(self) -> str:
        profile = f", profile {self._profile}" if self._profile else ""
        return f"<kgen device {self.name}{profile}>"


def check_profile(profile: str | None) -> None:
    """Refuses anything but None or the name of a profile."""
    if profile is not None and (not isinstance(profile, str) or profile not in PROFILES):
        raise DeviceArgumentError(
            f"there is no profile {profile!r}", remedy=f"The profiles are {' and '.join(PROFILES)}."
        )


def lowered(target: Target, profile: str | None) -> Target:
    """Gives the target that has only what both the device and the profile offer."""
    check_profile(profile)
    if profile is None:
        return target
    ceiling = PROFILES[profile]
    least = {
        name: min(most, getattr(target.limits, name) or most)
        for name, most in dataclasses.asdict(ceiling.limits).items()
        if most is not None
    }
    limits = dataclasses.replace(target.limits, subgroup_width=None, **least)
    return dataclasses.replace(target, limits=limits, features=target.features & ceiling.features, matrix_units=())


def from_backend(backend: Backend, profile: str | None = None, *, pooled: bool = False) -> Device:
    """Makes a device on any backend, such as the simulator. Unless `pooled`, every tensor gets a new buffer."""
    return Device(DeviceContext(backend, Pool if pooled else FreshPool), profile)


def steered(device: Device, *, choose: Chooser | None = None, chunk: int | None = None) -> Device:
    """Makes a device on the same memory, whose plans are compiled with `choose`, or whose oracle uses `chunk`."""
    twin = copy.copy(device)
    twin._choose, twin._chunk = choose, chunk
    return twin
