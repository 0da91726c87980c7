"""Runs a bundle from its files, on the same runtime as a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array
from kgen.arrays.autograd.history import is_recorded
from kgen.arrays.copies import assign
from kgen.arrays.kernels import Kernel
from kgen.codegen.manifest import Json
from kgen.compiler.frontend import Trace
from kgen.errors import CompileError, CompileGradientError, DeviceError, ShapeError
from kgen.export.reading import Variant, read_bundle
from kgen.ir.plan import FAULT_BASE
from kgen.ir.pointwise import evaluate_host
from kgen.ir.types import DTYPES
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import Call
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.launch.runner import Executable, Launches, Result
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout

_APIS = {"wgsl": "wgpu", "spirv": "vulkan"}
_MOST_CALLS = 64


class LoadedProgram:
    """A saved bundle on a device. Call it with arrays and scalars, by position or by name."""

    def __init__(self, path: Path, device: Device | str | None) -> None:
        self.manifest, variants = read_bundle(path)
        self.name: str = self.manifest["name"]
        self.__doc__ = self.manifest["doc"]
        self.device = _device_for(self.manifest["target"], device)
        if lack := _lack(self.device, variants[-1]):
            raise DeviceError(f"{self.name} needs {lack}, which {self.device.name} lacks")
        self._runner = _Runner(self.manifest, [variant for variant in variants if not _lack(self.device, variant)])

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        arguments = self.manifest["arguments"]
        names = [argument["name"] for argument in arguments]
        if len(args) > len(names) or named.keys() != set(names[len(args) :]):
            raise ShapeError(f"{self.name} takes the arguments ({', '.join(names)}), each once")
        given = [*args, *(named[name] for name in names[len(args) :])]
        if is_recorded(given):
            message = f"{self.name} is a loaded program, which has no gradient"
            raise CompileGradientError(message, remedy="Call it under kg.no_grad(), or on detached arrays.")
        for name, arg in zip(names, given, strict=True):
            if isinstance(arg, Array) and arg.device._context is not self.device._context:
                message = f"{name} is on {arg.device.name}, but {self.name} is loaded on {self.device.name}"
                raise DeviceError(message, remedy="Move it with kg.asarray(x, device=program.device).")
        fitted = [_fitted(argument, arg) for argument, arg in zip(arguments, given, strict=True)]
        with self.device:
            results = self._runner(*fitted)
        for argument, arg, copy in zip(arguments, given, fitted, strict=True):
            if copy is not arg and argument["kind"] == "tensor" and argument["written"]:
                assign(arg, copy)
        return results

    def __repr__(self) -> str:
        return f"<kgen program {self.name}({self.manifest['signature']}) on {self.device.name}>"


def _device_for(target: str, wanted: Device | str | None) -> Device:
    api = _APIS[target]
    device = discovery.current_device() if wanted is None else discovery.device(wanted)
    if device._adapter.api == api:
        return discovery.device(device, device._profile) if device._fallback else device
    if wanted is not None:
        raise DeviceError(f"{device.name} cannot run {target}", remedy=f'Load it on the device "{api}".')
    return discovery.device(api)


def _lack(device: Device, variant: Variant) -> str | None:
    assert device._target is not None
    has, needs = device._target.limits, variant.limits
    features = device.features.union(["cooperative_matrix"] * bool(device._target.matrix_units))
    paged = any(binding.first_byte for dispatch in variant.plan.dispatches() for binding in dispatch.bindings)
    lacks = [f"the feature {feature}" for feature in variant.features if feature not in features]
    for what, need, most in (
        ("threads in a workgroup", needs["threads"], has.max_threads),
        ("bytes of shared memory", needs["shared_bytes"], has.shared_bytes),
        ("bindings", needs["bindings"], has.max_bindings),
        ("lanes in a subgroup", needs["subgroup_width"] or 0, has.subgroup_width or 0),
        ("bytes in a binding", needs["max_binding_bytes"] * paged, has.max_binding_bytes),
    ):
        lacks += [f"{need} {what}"] * (need > most)
    return lacks[0] if lacks else None


def _fitted(argument: Json, arg: Any) -> Any:
    """An argument as the shaders take it. They know nothing of strides, so a view is copied."""
    name, dtype = argument["name"], DTYPES[argument["dtype"]]
    if argument["kind"] == "scalar":
        kinds: Any = {"f": (int, float, np.integer, np.floating), "b": (bool, np.bool_)}.get(
            dtype.kind, (int, np.integer)
        )
        if not isinstance(arg, kinds):
            raise ShapeError(f"{name} is a {type(arg).__name__}, but the signature has the scalar {dtype}")
        low, high = argument.get("range", (None, None))
        if low is not None and not low <= arg <= high:
            raise ShapeError(f"{name} is {arg}, and must be from {low} to {high}")
        return arg
    array = arg if isinstance(arg, Array) else conversion.as_host(arg, name)
    own = array.dtype if isinstance(array, Array) else conversion.argument_type(array.dtype, name)
    if own != dtype or array.ndim != len(argument["shape"]):
        wanted = f"{dtype}[{', '.join(map(str, argument['shape']))}]"
        raise ShapeError(f"{name} is {own}{list(array.shape)}, but the signature has {wanted}")
    if isinstance(arg, Array):
        return arg.copy() if arg._layout.offset or not arg._layout.is_dense else arg
    return arg if argument["written"] else array


class _Runner(Kernel):
    """A kernel whose trace and plans are given. It inherits the handling of NumPy arguments and of overlaps."""

    def __init__(self, manifest: Json, variants: Sequence[Variant]) -> None:
        def outline(*args: Any) -> None:
            pass

        outline.__name__ = manifest["name"]
        super().__init__(outline)
        function, arguments = variants[-1].plan.function, manifest["arguments"]
        self._parameters.positional = [argument["name"] for argument in arguments]
        written = frozenset(argument["name"] for argument in arguments if argument.get("written"))
        indices = frozenset(argument["name"] for argument in arguments if argument["dtype"] == "i32")
        self._traced = Traced(Trace(function, {}, len(function.returns) == 1, written, indices, lambda: True))
        self._variants = variants
        self._executables: dict[int, Executable] = {}
        self._calls: dict[tuple[Layout, ...], Call] = {}

    def _trace(self, *_: Any, **__: Any) -> Traced:
        return self._traced

    def _find(
        self, traced: Traced, device: Device, layouts: dict[str, Layout], args: Sequence[Any], constants: dict[str, Any]
    ) -> Call:
        key = tuple(layouts.values())
        if call := self._calls.get(key):
            return call
        extents = extents_of(layouts)
        number, variant = next(
            (number, variant)
            for number, variant in enumerate(self._variants)
            if all(extents[symbol] % multiple == 0 for symbol, multiple in variant.multiples.items())
        )
        if number not in self._executables:
            self._executables[number] = Executable(variant.plan, device)
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        call = self._calls[key] = _LoadedCall(traced, variant, self._executables[number], layouts)
        return call


class _LoadedCall(Call):
    def __init__(self, traced: Traced, variant: Variant, executable: Executable, layouts: dict[str, Layout]) -> None:
        super().__init__(traced, executable.device)
        self._variant, self._executable, self._layouts, self.plan = variant, executable, layouts, variant.plan
        self._latest: tuple[str, Launches, dict[str, Any]] | None = None

    def run_for_recording(self, args: Sequence[Any]) -> NoReturn:
        self.sizes()

    def sizes(self) -> NoReturn:
        message = f"{self.traced.function.name} is a loaded program, which kg.capture cannot record"
        raise CompileError(message, remedy="Call it outside the captured function.")

    def run(self, args: Sequence[Any]) -> list[Result]:
        scalars = self.traced.scalar_values(args)
        # As text, since 0.0 and -0.0 are equal numbers.
        key, latest = repr(scalars), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = (key, *self._prepare(scalars))
        return latest[1].run(args, latest[2])

    def _prepare(self, scalars: dict[str, Any]) -> tuple[Launches, dict[str, Any]]:
        values = extents_of(self._layouts) | scalars | {FAULT_BASE: self._executable.fault_base}
        for name, node in self._variant.values.items():
            values[name] = node.attrs["expr"].evaluate(values) if node.op == "size" else evaluate_host(node, values)
        for check in self._executable.checks:
            check.enforce(values)
        function, page = self._variant.plan.function, self._variant.limits["max_binding_bytes"]
        sizes = {name: layout.size * layout.dtype.itemsize for name, layout in self._layouts.items()}
        for tensor in function.made:
            sizes[tensor.name] = math.prod(max(e.evaluate(values), 0) for e in tensor.shape) * tensor.dtype.itemsize
        for name, last in self._executable.last_pages.items():
            if sizes.get(name, 0) > last + page:
                message = f"{name} takes {sizes[name]} bytes, and {function.name} binds at most {last + page}"
                raise DeviceError(message, remedy="Compile it with this shape in the signature.")
        return Launches(self._executable, self._layouts, values, list(values)), values
