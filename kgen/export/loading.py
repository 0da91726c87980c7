"""Runs a bundle from its files, on the same runtime as a kernel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray
from kgen.arrays.autograd.history import is_recorded
from kgen.arrays.conversion import Host
from kgen.arrays.copies import assign
from kgen.arrays.kernels import Kernel
from kgen.codegen.manifest import Json
from kgen.compiler.frontend import Trace
from kgen.errors import BoundsError, CompileGradientError, DeviceError, Error, ShaderRefused, ShapeError
from kgen.export.parts import Part, split_weights
from kgen.export.reading import Variant, manifest_path, read_bundle, read_variants
from kgen.export.weights_file import read_weights
from kgen.ir.plan import FAULT_BASE
from kgen.ir.pointwise import evaluate_host
from kgen.ir.target import BINDING_ALIGNMENT
from kgen.ir.types import DTYPES
from kgen.runtime import discovery
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import CompiledCall
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.launch.runner import Executable, Launches, Outgrown, Result
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout

_INTEGERS = (int, np.integer)
_SCALAR_TYPES: dict[str, Any] = {
    "f": (*_INTEGERS, float, np.floating),
    "i": _INTEGERS,
    "u": _INTEGERS,
    "b": (bool, np.bool_),
}
_APIS = {"wgsl": "wgpu", "spirv": "vulkan"}
_MOST_CALLS = 64
"""For how many sets of shapes the launches stay prepared."""


class LoadedProgram:
    """A saved bundle on a device. Call it with arrays and scalars, by position or by name."""

    def __init__(self, path: Path, device: Device | str | None) -> None:
        path = manifest_path(path)
        manifest, variants = read_bundle(path)
        self.manifest = manifest
        """The content of NAME.json, as a dict."""
        self.name: str = self.manifest["name"]
        """The name that it was compiled under."""
        self.__doc__ = self.manifest["doc"]
        self.device = _device_for(self.manifest["target"], device)
        """The device that it runs on."""
        if lack := _lack(self.device, variants[-1]):
            raise DeviceError(f"{self.name} needs {lack}, which {self.device.name} lacks")
        self._states: list[tuple[Array, Host | None]] = []
        """Each array of the state, with the values that it was saved with, or None for zeros."""
        assert self.device._target is not None
        split, parts = split_weights(self.manifest, self.device._target.limits.max_buffer_bytes)
        if parts:
            variants = read_variants(path.parent, split)
        weights = self._upload_weights(path.parent, parts) if self.manifest.get("weights") else []
        machines = variants[-1].machine, self.device._target.machine.name
        usable = [variant for variant in variants if variant.machine in machines and not _lack(self.device, variant)]
        self._runner = _Runner(self.manifest, _Plans(usable, weights, self.device))

    def _upload_weights(self, folder: Path, parts: Mapping[str, list[Part]]) -> list[Array]:
        """Gives the weights and the state on the device. One that has `parts` becomes an array for each."""
        weights = []
        for entry, whole in read_weights(self.manifest, folder):
            hosts = [whole]
            if entry["name"] in parts:
                flat, size = whole.reshape(-1), whole.itemsize
                hosts = [flat[start // size : end // size] for start, end in parts[entry["name"]]]
            for host in hosts:
                weights.append(asarray(host, DTYPES[entry["dtype"]], self.device))
                if entry["role"] == "state":
                    is_zero = not host.reshape(-1).view(np.uint8).any()
                    self._states.append((weights[-1], None if is_zero else host))
        return weights

    def reset(self) -> None:
        """Gives the state the values that it was saved with."""
        for array, saved in self._states:
            array[...] = 0 if saved is None else asarray(saved, array.dtype, self.device)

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
    """Gives the device to run a shader language on: the one that is `wanted`, or else one with its API."""
    api = _APIS[target]
    device = discovery.current_device() if wanted is None else discovery.device(wanted)
    if device._adapter.api == api:
        return discovery.device(device, device._profile) if device._fallback else device
    if wanted is not None:
        raise DeviceError(f"{device.name} cannot run {target}", remedy=f'Load it on the device "{api}".')
    return discovery.device(api)


def _lack(device: Device, variant: Variant) -> str | None:
    """Names the first feature or limit that a plan needs and the device lacks, or gives None."""
    assert device._target is not None
    has, needs = device._target.limits, variant.limits
    features = device.features | {"cooperative_matrix"} if device._target.matrix_units else device.features
    paged = any(binding.first_byte for dispatch in variant.plan.dispatches() for binding in dispatch.bindings)
    lacks = [f"the feature {feature}" for feature in variant.features if feature not in features]
    for what, need, most in (
        ("threads in a workgroup", needs["threads"], has.max_threads),
        ("bytes of shared memory", needs["shared_bytes"], has.shared_bytes),
        ("bindings", needs["bindings"], has.max_bindings),
        ("lanes in a subgroup", needs["subgroup_width"] or 0, has.subgroup_width or 0),
        ("bytes in a binding", needs["max_binding_bytes"] if paged else 0, has.max_binding_bytes),
    ):
        if need > most:
            lacks.append(f"{need} {what}")
    if lacks:
        return lacks[0]
    return _lack(device, variant.setup) if variant.setup else None


def _fitted(argument: Json, arg: Any) -> Any:
    """Checks an argument against the signature, and gives it as the shaders take it. A strided view is copied."""
    name, dtype = argument["name"], DTYPES[argument["dtype"]]
    if argument["kind"] == "scalar":
        if not isinstance(arg, _SCALAR_TYPES[dtype.kind]):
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


class _Plans:
    """The plans of a bundle on a device, with its weights. Each is built, and set up, when a call first needs it."""

    def __init__(self, variants: Sequence[Variant], weights: Sequence[Array], device: Device) -> None:
        self.variants, self.device, self._weights = variants, device, weights
        self._pipelines: dict[str, Any] = {}
        """The pipelines by the shader's file, for all plans."""
        self._ready: dict[int, tuple[Executable, dict[str, tuple[Allocation, Layout]]]] = {}

    def candidates(self, values: Mapping[str, Any]) -> list[Variant]:
        """Gives the plans to try for a call, from that with the nearest typical sizes on.

        For each set of typical sizes it takes the best plan whose multiples divide the extents.
        """
        best: dict[str, Variant] = {}
        for variant in self.variants:
            if all(values[symbol] % multiple == 0 for symbol, multiple in variant.multiples.items()):
                best.setdefault(repr(variant.typical), variant)

        def octaves(variant: Variant) -> float:
            return sum(abs(math.log2(max(values[name], 1) / max(n, 1))) for name, n in variant.typical.items())

        return sorted(best.values(), key=octaves)

    def ready(self, variant: Variant) -> tuple[Executable, dict[str, tuple[Allocation, Layout]]]:
        """Builds and sets up a plan, once. It gives the executable, and the tensors that follow the arguments."""
        if id(variant) not in self._ready:
            resident: list[Any] = [(weight._stored().allocation, weight._layout) for weight in self._weights]
            if variant.setup:
                executable, weights = self.ready(variant.setup)
                values = _with_named_values(variant.setup, {}, self.device)
                layouts = {name: layout for name, (_, layout) in weights.items()}
                launches = Launches(executable, layouts, values, ())
                resident += launches.run([allocation for allocation, _ in weights.values()], values)
                if variant.setup.plan.faults:
                    # The device raises a fault only once, so results that met one must not be kept for later calls.
                    self.device.synchronize()
            params = variant.plan.function.params
            names = [param.name for param in params[len(params) - len(resident) :]]
            self._ready[id(variant)] = self._build(variant), dict(zip(names, resident, strict=True))
        return self._ready[id(variant)]

    def _build(self, variant: Variant) -> Executable:
        assert self.device._context is not None
        shaders = [dispatch.shader for dispatch in variant.plan.dispatches()]
        new = {shader.name: shader for shader in shaders if shader.name not in self._pipelines}
        self._pipelines |= {shader.name: each for shader, each in self.device._context.build_all(new.values()).items()}
        built = {shader: self._pipelines[shader.name] for shader in shaders if shader.name in self._pipelines}
        return Executable(variant.plan, self.device, built)


def _with_named_values(variant: Variant, given: Mapping[str, Any], device: Device) -> dict[str, Any]:
    """Gives the extents and scalars, with the values that a plan computes from them. It raises if a check fails."""
    assert device._context is not None
    values = {**given, FAULT_BASE: device._context.fault_base(variant.plan.faults)}
    for name, node in variant.values.items():
        values[name] = node.attrs["expr"].evaluate(values) if node.op == "size" else evaluate_host(node, values)
    for check in variant.checks:
        check.enforce(values)
    return values


def _check_offsets(executable: Executable, values: Mapping[str, Any]) -> None:
    """Refuses a manifest whose bindings would start where no device can bind."""
    for name in executable.offset_names:
        if values[name] < 0 or values[name] % BINDING_ALIGNMENT:
            message = f"the manifest of {executable.plan.function.name} is damaged: {name} is {values[name]}"
            raise Error(message, remedy="Compile the bundle again.")


class _Runner(Kernel):
    """A kernel whose trace and plans are given. It inherits the handling of NumPy arguments and of overlaps."""

    _is_recordable = False

    def __init__(self, manifest: Json, plans: _Plans) -> None:
        def outline(*args: Any) -> None:
            pass

        outline.__name__ = manifest["name"]
        super().__init__(outline)
        function, arguments = plans.variants[-1].plan.function, manifest["arguments"]
        function = dataclasses.replace(function, params=function.params[: len(arguments)])
        self._parameters.positional = [argument["name"] for argument in arguments]
        written = frozenset(argument["name"] for argument in arguments if argument.get("written"))
        indices = frozenset(argument["name"] for argument in arguments if argument["dtype"] == "i32")
        self._traced = Traced(Trace(function, {}, len(function.returns) == 1, written, indices, lambda: True))
        self._plans = plans
        self._calls: dict[tuple[Layout, ...], CompiledCall] = {}

    def _trace(self, *_: Any, **__: Any) -> Traced:
        return self._traced

    def _find(
        self, traced: Traced, device: Device, layouts: dict[str, Layout], args: Sequence[Any], constants: dict[str, Any]
    ) -> CompiledCall:
        key = tuple(layouts.values())
        if call := self._calls.get(key):
            return call
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        call = self._calls[key] = _LoadedCall(traced, self._plans, layouts)
        return call


class _LoadedCall(CompiledCall):
    """The calls of a bundle with arguments of some shapes."""

    def __init__(self, traced: Traced, plans: _Plans, layouts: dict[str, Layout]) -> None:
        super().__init__(traced, plans.device)
        self._plans, self._layouts = plans, layouts
        self._latest: tuple[str, Launches, list[Allocation], dict[str, Any]] | None = None
        """The scalars of the latest call, with what `_choose` gave for them."""
        self._prepared: tuple[object, Launches] | None = None
        """The latest launches, under what decides their buffers and grids. Other scalars may change freely."""

    def run(self, args: Sequence[Any]) -> list[Result]:
        scalars = self.traced.scalar_values(args)
        # As text, since 0.0 and -0.0 are equal numbers.
        key, latest = repr(scalars), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = (key, *self._choose(extents_of(self._layouts) | scalars))
        _, launches, resident, values = latest
        return launches.run([*args, *resident], values)

    def _choose(self, given: dict[str, Any]) -> tuple[Launches, list[Allocation], dict[str, Any]]:
        """Prepares the nearest plan that takes the call. If none does, it raises the error of the nearest."""
        refusals: list[Error] = []
        for variant in self._plans.candidates(given):
            try:
                values = _with_named_values(variant, given, self._plans.device)
            except (ShapeError, BoundsError) as refusal:
                refusals.append(refusal)
                continue
            try:
                return self._prepare(variant, values)
            except (ShapeError, Outgrown) as refusal:  # A BoundsError here comes from the device, and is no refusal.
                refusals.append(refusal)
            except ShaderRefused:
                if variant is self._plans.variants[-1]:
                    raise
                self._plans.variants = [other for other in self._plans.variants if other is not variant]
                return self._choose(given)
        raise refusals[0]

    def _prepare(self, variant: Variant, values: dict[str, Any]) -> tuple[Launches, list[Allocation], dict[str, Any]]:
        executable, resident = self._plans.ready(variant)
        sizing = executable, [values.get(name) for name in executable.sizing_names]
        if self._prepared is None or self._prepared[0] != sizing:
            _check_offsets(executable, values)
            self._check_pages(variant, executable, values)
            layouts = self._layouts | {name: layout for name, (_, layout) in resident.items()}
            self._prepared = sizing, Launches(executable, layouts, values, list(values))
        self.plan = variant.plan
        return self._prepared[1], [allocation for allocation, _ in resident.values()], values

    def _check_pages(self, variant: Variant, executable: Executable, values: dict[str, Any]) -> None:
        """Refuses a tensor that goes on past what the bundle binds, even if the device could bind more."""
        function, page = variant.plan.function, variant.limits["max_binding_bytes"]
        sizes = {name: layout.size * layout.dtype.itemsize for name, layout in self._layouts.items()}
        for tensor in function.made:
            sizes[tensor.name] = math.prod(max(e.evaluate(values), 0) for e in tensor.shape) * tensor.dtype.itemsize
        for name, last in executable.last_pages.items():
            if sizes.get(name, 0) > last + page:
                message = f"{name} takes {sizes[name]} bytes, and {function.name} binds at most {last + page}"
                raise Outgrown(message, remedy="Compile it with this shape in the signature.")
