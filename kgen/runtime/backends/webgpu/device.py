"""An open wgpu device and its errors."""

from typing import Any

from kgen.errors import DeviceError
from kgen.runtime.backends.webgpu.instance import FEATURES, NativeAdapter
from kgen.runtime.backends.webgpu.native import NULL, ffi, lib, text_of

_callbacks: list[Any] = []
"""wgpu may call one for as long as the process lives."""


class Device:
    """wgpu reports errors through callbacks, during the call that fails. `check` turns them into exceptions.

    Nothing that failed may reach a submission: wgpu-native would end the process.
    """

    has_timestamps = False

    def __init__(self, native: NativeAdapter) -> None:
        self.name = native.adapter.name
        self.lost: str | None = None
        self._errors: list[tuple[int, str]] = []
        opened: list[tuple[Any, str]] = []
        on_open = ffi.callback("WGPURequestDeviceCallback", lambda _, new, why, *__: opened.append((new, text_of(why))))
        on_lost = ffi.callback("WGPUDeviceLostCallback", lambda _, __, why, *___: self.lose(text_of(why)))
        on_error = ffi.callback(
            "WGPUUncapturedErrorCallback", lambda _, kind, why, *__: self._errors.append((kind, text_of(why)))
        )
        _callbacks.extend((on_lost, on_error))
        wanted = [v for k, v in FEATURES.items() if k in native.target.features]
        self.has_timestamps = bool(lib.wgpuAdapterHasFeature(native.handle, lib.WGPUFeatureName_TimestampQuery))
        features = ffi.new("WGPUFeatureName[]", wanted + [lib.WGPUFeatureName_TimestampQuery] * self.has_timestamps)
        now = lib.WGPUCallbackMode_AllowSpontaneous
        descriptor = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": native.limits,
            "deviceLostCallbackInfo": {"mode": now, "callback": on_lost},
            "uncapturedErrorCallbackInfo": {"callback": on_error},
        }
        request = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": now, "callback": on_open})
        lib.wgpuAdapterRequestDevice(native.handle, ffi.new("WGPUDeviceDescriptor *", descriptor), request[0])
        self.handle, reason = opened[0] if opened else (NULL, "it gave no answer")
        if not self.handle:
            raise DeviceError(f"wgpu cannot open {self.name}: {_one_line(reason)}")
        self.queue = lib.wgpuDeviceGetQueue(self.handle)

    def lose(self, reason: str) -> None:
        self.lost = self.lost or _one_line(reason) or "the driver gave no reason"

    def check(self, doing: str) -> None:
        if not (self._errors or self.lost):
            return
        errors, self._errors = self._errors, []
        if self.lost:
            remedy = "Its arrays are gone. Restart the process to use it again."
            raise DeviceError(f"the device {self.name} is lost: {self.lost}", remedy=remedy)
        kind, text = errors[0]
        if kind == lib.WGPUErrorType_OutOfMemory or "not enough memory" in text.lower():
            remedy = "Let go of arrays that are no longer needed, or split the work."
            raise DeviceError(f"{self.name} is out of memory, and cannot {doing}", remedy=remedy)
        raise DeviceError(f"wgpu cannot {doing} on {self.name}: {_one_line(text)}")

    def create_buffer(self, size: int, usage: int, mapped: bool = False) -> Any:
        self.check("allocate memory")
        descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": size, "mappedAtCreation": mapped})
        handle = lib.wgpuDeviceCreateBuffer(self.handle, descriptor)
        try:
            self.check(f"allocate {size} bytes")
        except DeviceError:
            lib.wgpuBufferRelease(handle)
            raise
        return handle

    def submit(self, encoder: Any) -> int:
        """Takes the encoder over, and gives the submission's number."""
        commands = lib.wgpuCommandEncoderFinish(encoder, NULL)
        try:
            self.check("run queued work")
            number: int = lib.wgpuQueueSubmitForIndex(self.queue, 1, [commands])
        except DeviceError as error:
            # Arrays now hold something other than what their kernels would have written.
            self.lose(error.message)
            raise
        finally:
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)
        return number

    def wait(self, submission: int | None = None) -> None:
        """For one submission, or all."""
        self.check("wait")
        lib.wgpuDevicePoll(self.handle, True, NULL if submission is None else [submission])
        self.check("wait")


def _one_line(text: str) -> str:
    return " ".join(text.split())
