"""Finds and opens devices. No driver is touched until one is asked for."""

from __future__ import annotations

import importlib
import os
import re
import sys
import threading
from typing import Any

from kgen.errors import DeviceArgumentError, DeviceError
from kgen.interrupts import is_from_signal_handler, uninterrupted
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.context import DeviceContext
from kgen.runtime.backends.forks import inherited_driver_error, skip_inherited_exit_handlers
from kgen.runtime.device import Device, check_profile, entered
from kgen.source import warn

APIS = {"vulkan": "kgen.runtime.backends.vulkan", "wgpu": "kgen.runtime.backends.webgpu"}
"""The module of each API, the preferred one first."""

_KINDS = ("discrete", "integrated", "virtual", "unknown", "cpu")
"""The kinds of adapter, the best first."""
_NAMES = 'The devices are "auto", "cpu", "wgpu" and "vulkan"; "wgpu:1" picks an adapter. `kgen devices` lists them.'


class _Opened:
    """What this process has found and opened."""

    def __init__(self, inherits_driver: bool = False) -> None:
        self.lock = threading.RLock()
        self.inherits_driver = inherits_driver
        """Whether this process was forked from one that had started a driver."""
        self.touched_driver = inherits_driver
        self.adapters: dict[str, list[Adapter]] = {}
        self.contexts: dict[Adapter, DeviceContext] = {}
        self.adopted: dict[Any, DeviceContext] = {}
        self.devices: dict[tuple[DeviceContext | None, str | None, bool], Device] = {}
        self.best: tuple[DeviceContext | None, str] | None = None
        self.has_warned = False


_opened = _Opened()
_inherited: list[_Opened] = []
"""What the parents of this process had opened. It is kept alive, since a child must not destroy a driver's objects."""


def device(name: str | Device | Any = "auto", profile: str | None = None, *, fallback: bool = False) -> Device:
    """Opens a device by its name, and gives a `kg.Device`.

    The name is "vulkan", "wgpu", one adapter such as "wgpu:1", "cpu", or "auto" for the best that there is. An
    application's own `wgpu.GPUDevice` may stand in place of a name. `profile` lowers the limits to those of "webgpu" or
    "vulkan1.3". With `fallback`, "auto" runs a call again on the CPU if its inputs are NumPy's and it fails on the GPU.
    """
    if isinstance(name, Device):
        return _device(name._context, profile or name._profile, fallback) if profile or fallback else name
    profile = profile or os.environ.get("KGEN_PROFILE") or None
    check_profile(profile)
    if isinstance(name, getattr(sys.modules.get("wgpu"), "GPUDevice", ())) and not fallback:
        return _adopted(name, profile)
    parts = re.fullmatch(r"auto|cpu|(wgpu|vulkan)(?::([0-9]{1,9}))?", name) if isinstance(name, str) else None
    if parts is None:
        raise DeviceArgumentError(f"there is no device {name!r}", remedy=_NAMES)
    if fallback and name != "auto":
        raise DeviceArgumentError(
            f"{name} is never swapped for another device", remedy='Only "auto" takes fallback=True.'
        )
    with _opened.lock:
        if name == "auto":
            context, reason = _best()
            if (context is None or context.backend.adapter.kind == "cpu") and not _opened.has_warned:
                _opened.has_warned = True
                warn(f"kgen: {reason}", RuntimeWarning)
        else:
            context = None if name == "cpu" else open_context(_named(parts[1], parts[2]))
        return _device(context, profile, fallback)


def best_device() -> tuple[Device, str]:
    """Gives `(device, reason)`: the device that "auto" means, and why it was chosen.

    It never raises. With no usable driver, the device is the CPU.
    """
    with _opened.lock:
        context, reason = _best()
        try:
            return _device(context, os.environ.get("KGEN_PROFILE") or None, False), reason
        except DeviceError as error:
            return _device(context, None, False), f"{reason}; KGEN_PROFILE is ignored: {error.message}"


def current_device() -> Device:
    """Gives the device of the innermost `with` block, else the one that KGEN_DEVICE names, else the best."""
    return entered.get() or device(os.environ.get("KGEN_DEVICE") or "auto")


def adapters(api: str) -> list[Adapter]:
    """Lists an API's adapters. A DeviceError says so if there is none, or the API itself is missing."""
    with _opened.lock:
        if _opened.inherits_driver:
            raise inherited_driver_error()
        if api not in _opened.adapters:
            _opened.touched_driver = True
            with uninterrupted():  # A driver's package that was imported in part may not import again.
                try:
                    _opened.adapters[api] = importlib.import_module(APIS[api]).adapters()
                except (ImportError, OSError) as error:
                    raise DeviceError(f"{api} cannot be loaded: {error}") from error
        if not _opened.adapters[api]:
            remedy = "Install a GPU driver, or Mesa's software one (mesa-vulkan-drivers on Debian)."
            raise DeviceError(f"{api} finds no adapter", remedy=remedy)
        return _opened.adapters[api]


def open_context(adapter: Adapter) -> DeviceContext:
    """Opens an adapter, or gives the context in which it is open already."""
    if adapter.problem:
        raise DeviceError(f"{adapter.api}:{adapter.number} ({adapter.name}) is unusable: {adapter.problem}")
    with _opened.lock:
        if adapter not in _opened.contexts:
            with uninterrupted():
                backend = importlib.import_module(APIS[adapter.api]).open_backend(adapter.number)
                _opened.contexts[adapter] = DeviceContext(backend)
        return _opened.contexts[adapter]


def _adopted(owner: Any, profile: str | None) -> Device:
    """Gives the device on an application's own `wgpu.GPUDevice`."""
    with _opened.lock:
        if _opened.inherits_driver:
            raise inherited_driver_error()
        if owner not in _opened.adopted:
            _opened.touched_driver = True
            with uninterrupted():
                _opened.adopted[owner] = DeviceContext(importlib.import_module(APIS["wgpu"]).adopt_backend(owner))
        return _device(_opened.adopted[owner], profile, False)


def _device(context: DeviceContext | None, profile: str | None, fallback: bool) -> Device:
    """Gives the one Device that has these settings."""
    check_profile(profile)
    key = (context, profile, fallback) if context else (None, None, False)
    if key not in _opened.devices:
        _opened.devices[key] = Device(*key)
    return _opened.devices[key]


def _rank(adapter: Adapter) -> tuple[bool, int, bool]:
    """Gives a key that sorts the best adapter first."""
    return adapter.problem is not None, _KINDS.index(adapter.kind), _is_translated(adapter)


def _is_translated(adapter: Adapter) -> bool:
    """Whether it is Vulkan on top of another API, like MoltenVK. wgpu reaches the same GPU with faster shaders."""
    return adapter.api == "vulkan" and adapter.native_api != "Vulkan"


def _named(api: str, number: str | None) -> Adapter:
    """Finds the adapter of a name such as "vulkan:1", or with no number the API's best."""
    found = adapters(api)
    if number is None:
        return min(found, key=_rank)
    for adapter in found:
        if adapter.number == int(number):
            return adapter
    listed = ", ".join(f"{api}:{adapter.number} ({adapter.name})" for adapter in found)
    raise DeviceError(f"there is no adapter {api}:{number}", remedy=f"This machine has {listed}.")


def _best() -> tuple[DeviceContext | None, str]:
    if _opened.best is None:
        _opened.best = _search()
    return _opened.best


def _search() -> tuple[DeviceContext | None, str]:
    """Opens the best adapter that will open, and says why it is that one. With none, the context is None."""
    found: list[Adapter] = []
    problems: list[str] = []

    def note(error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        text = error.message if isinstance(error, DeviceError) else repr(error)
        if text not in problems:
            problems.append(text)

    # A broken driver can raise anything, and the search must go on.
    for api in APIS:
        try:
            found += adapters(api)
        except Exception as error:
            note(error)
        # Nothing beats a card with a driver of its own, and loading the next API takes time.
        best = min(found, key=_rank, default=None)
        if best and best.kind == "discrete" and not best.problem and not _is_translated(best):
            try:
                return open_context(best), _reason(best, problems)
            except Exception as error:
                note(error)
                found.remove(best)
    for adapter in sorted(found, key=_rank):
        try:
            return open_context(adapter), _reason(adapter, problems)
        except Exception as error:
            note(error)
    return None, f"no GPU driver was found, so kernels run on the CPU interpreter ({'; '.join(problems)})"


def _reason(adapter: Adapter, problems: list[str]) -> str:
    if adapter.kind == "cpu":
        text = f"no hardware GPU was found, so kernels run on the software driver {adapter.name}"
    else:
        text = f"{adapter.name} is the best GPU here ({adapter.kind})"
    return f"{text}, through {adapter.api}" + (f" ({'; '.join(problems)})" if problems else "")


def _start_afresh() -> None:
    """Forgets every device, in a forked child."""
    global _opened
    _inherited.append(_opened)
    _opened = _Opened(_opened.touched_driver)
    if _opened.inherits_driver:
        skip_inherited_exit_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
