"""A device: a backend seen through a profile, or the CPU interpreter."""

from __future__ import annotations

import copy
import dataclasses
from contextvars import ContextVar
from typing import TYPE_CHECKING

from kgen.errors import DeviceArgumentError
from kgen.ir.target import PROFILES, Limits, Target
from kgen.runtime.backends.backend import Adapter, Backend
from kgen.runtime.backends.link import Link
from kgen.runtime.backends.memory import FreshPool, Pool
from kgen.runtime.scopes import Scopes

if TYPE_CHECKING:
    from kgen.compiler.pipeline import Chooser

entered: ContextVar[Device | None] = ContextVar("entered", default=None)
"""The device of the innermost `with` block."""
_scopes = Scopes(entered)

CPU_ADAPTER = Adapter("cpu", 0, "NumPy interpreter", "cpu", "kgen")


class Device:
    """Where kernels run and arrays live. `kg.device` makes one; in a `with` block it is the default."""

    def __init__(self, link: Link | None, profile: str | None = None, fallback: bool = False) -> None:
        self._link, self._profile, self._fallback = link, profile, fallback
        self._adapter = link.backend.adapter if link else CPU_ADAPTER
        self._target = lowered(link.backend.target, profile) if link else None
        self._choose: Chooser | None = None
        self._chunk: int | None = None

    @property
    def name(self) -> str:
        """Such as "vulkan:0 NVIDIA H200", or "cpu"."""
        return str(self._adapter) if self._link else "cpu"

    @property
    def limits(self) -> Limits | None:
        """None for the CPU, which has no driver to report any."""
        return self._target.limits if self._target else None

    @property
    def features(self) -> frozenset[str]:
        return self._target.features if self._target else frozenset({"f16", "i64"})

    def synchronize(self) -> None:
        """Waits for all queued work, and raises what it found wrong."""
        if self._link:
            self._link.synchronize()

    def __enter__(self) -> Device:
        _scopes.enter(self)
        return self

    __exit__ = _scopes.exit

    def __repr__(self) -> str:
        return f"<kgen device {self.name}{f', profile {self._profile}' if self._profile else ''}>"


def check_profile(profile: str | None) -> None:
    if profile is not None and (not isinstance(profile, str) or profile not in PROFILES):
        raise DeviceArgumentError(
            f"there is no profile {profile!r}", remedy=f"The profiles are {' and '.join(PROFILES)}."
        )


def lowered(target: Target, profile: str | None) -> Target:
    """What both the device and the profile offer."""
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
    return Target(limits, target.features & ceiling.features, (), target.cuts_loops)


def from_backend(backend: Backend, profile: str | None = None, *, pooled: bool = False) -> Device:
    """A device on any backend, such as the simulator. Unless `pooled`, every tensor gets a new buffer."""
    return Device(Link(backend, Pool if pooled else FreshPool), profile)


def steered(device: Device, *, choose: Chooser | None = None, chunk: int | None = None) -> Device:
    """A device on the same memory, whose plans are compiled with `choose`, or whose interpreter uses `chunk`."""
    twin = copy.copy(device)
    twin._choose, twin._chunk = choose, chunk
    return twin
