"""The recorder of `kg.capture`, which knows the device and the values of the call that it records."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kgen.arrays.arguments import common_device
from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.errors import CompileError, DeviceError, Error
from kgen.runtime.device import Device
from kgen.runtime.launch.traces import Traced
from kgen.runtime.launch.tuning import records
from kgen.runtime.symbolic import is_concrete, plain
from kgen.tracing.recorder import Recorder
from kgen.tracing.scalars import guard_range
from kgen.tracing.tape import ScalarTape


class CaptureRecorder(Recorder):
    """Records a function on real devices, with the values of one call."""

    scope: ScalarTape

    def __init__(self, name: str) -> None:
        super().__init__(name, ScalarTape())
        self.device: Device | None = None

    def refuse_read_back(self) -> NoReturn:
        message = f"{self.name} is captured, so it cannot read an array back: a replay runs no Python"
        remedy = "Return the array and read it outside, or choose on the device with where."
        self.scope.refuse(DeviceError(message, remedy=remedy))

    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        return self.scope.refreshed(produce, undo)

    def device_of(self, names: Sequence[str], args: Sequence[Any]) -> Device:
        device = common_device(names, args)
        if device is None:
            self.refuse_read_back()
        self.use_device(device)
        return device

    def use_device(self, device: Device) -> None:
        self.device = self.device or device
        if device._context is not self.device._context:
            message = f"{self.name} is captured, and uses both {self.device.name} and {device.name}"
            raise DeviceError(message, remedy="Capture a function for each device.")

    def allocate(self, layout: Any) -> Array:
        self.use_device(layout.device)
        return super().allocate(layout)

    def call(self, kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        try:
            return super().call(kernel, args, constants)
        except Error:
            # The function may catch it and go on, which is right only for these scalars and extents.
            plain(tuple(arg.shape if isinstance(arg, Array) else arg for arg in args))
            raise

    def check_now(self, traced: Traced, args: Sequence[Any], values: dict[str, Any], varying: set[str]) -> None:
        for check in traced.checks:
            check.enforce(values)
        for name, low, high, _ in traced.integer_limits:
            if name in varying:
                guard_range(args[traced.names.index(name)], low, high)

    def runner_for(self, kernel: Kernel, traced: Traced, constants: dict[str, Any], args: Sequence[Any]) -> object:
        """Gives a runner for a tuned kernel, which keeps its own plans and so is called as it is."""
        layouts = {traced.names[n]: args[n]._layout for n in traced.tensors}
        device = next(iter(layouts.values())).device
        if not kernel._is_recordable:
            message = f"{traced.function.name} is a loaded program, which kg.capture cannot record"
            raise CompileError(message, remedy="Call it outside the captured function.")
        if device._context is None or not all(is_concrete(layout.shape) for layout in layouts.values()):
            return None
        if not kernel._tuning_seconds and not any(True for _ in records.find(traced.function, device, layouts)):
            return None
        kinds = [None if isinstance(arg, Array) else arg.__class__ for arg in args]
        return functools.partial(_call_tuned, kernel, traced, constants, kinds)


def _call_tuned(
    kernel: Kernel, traced: Traced, constants: dict[str, Any], kinds: list[type | None], args: Sequence[Any]
) -> list[Array]:
    """Calls a tuned kernel, and gives the distinct arrays that it makes and returns. `kinds` has the scalars' types."""
    returned = kernel(
        *(arg if kind is None or arg is None else kind(arg) for kind, arg in zip(kinds, args, strict=True)), **constants
    )
    results = dict(zip(traced.function.returns, (returned,) if traced.trace.single else returned or (), strict=True))
    return [array for tensor, array in results.items() if tensor in traced.function.made]
