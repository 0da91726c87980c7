"""`kg.compile`: shaders and a manifest, made with no GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kgen.errors import CompileError
from kgen.ir.index import variable
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.plan import MAX_ELEMENTS, Fact, Plan
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import PROFILES, Target
from kgen.ir.tensor import Function, extent_symbol
from kgen.ir.thread import Shader
from kgen.ir.types import DTYPES, DType, boolean, i32, i64
from kgen.kernel import kernel as make_kernel
from kgen.runtime.checks import checks_of
from kgen.runtime.discovery import current_device
from kgen.runtime.kernels import Kernel

EXTENSIONS = {"wgsl": "wgsl", "glsl": "comp", "spirv": "spv", "msl": "metal", "hlsl": "hlsl"}
FEATURES = ("f16", "subgroups", "i64")

_NARROWEST_SUBGROUP = 4
_TYPICAL_ELEMENTS = 1 << 22
"""Uniform extents are scheduled for tensors of about this size."""


@dataclasses.dataclass(frozen=True, slots=True)
class CompiledDispatch:
    file: str
    code: str | bytes
    """Bytes for SPIR-V, else text."""
    schedule: str


class Program:
    """A compiled kernel: a shader for each dispatch, and a manifest that says how to launch them."""

    def __init__(self, dispatches: Sequence[CompiledDispatch], manifest: dict[str, Any], plan: Plan) -> None:
        self.dispatches, self.manifest, self._plan = tuple(dispatches), manifest, plan
        self.name: str = manifest["name"]

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Writes the shaders, then NAME.json, and gives their paths. No file is replaced until all are written."""
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        files = {folder / dispatch.file: dispatch.code for dispatch in self.dispatches}
        files[folder / f"{self.name}.json"] = _format(self.manifest) + "\n"
        drafts = {path: path.with_name(f".{path.name}.{os.urandom(6).hex()}") for path in files}
        try:
            for path, content in files.items():
                drafts[path].write_bytes(content.encode() if isinstance(content, str) else content)
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
        # An earlier version of the kernel may have had more dispatches.
        number, extension = len(self.dispatches), EXTENSIONS[self.manifest["target"]]
        while (stale := folder / f"{self.name}.{number}.{extension}").is_file():
            stale.unlink()
            number += 1
        return list(files)

    def __repr__(self) -> str:
        return f"<kgen program {self.name}: {', '.join(dispatch.file for dispatch in self.dispatches)}>"


def compile(
    kernel: Kernel,
    signature: str | None = None,
    target: str = "wgsl",
    profile: str = "webgpu",
    constants: Mapping[str, Any] | None = None,
    *,
    features: Iterable[str] = (),
    name: str | None = None,
) -> Program:
    """Compiles a kernel for the arguments that `signature` lists, such as "f32[M, K], f16[K, 4096], f32".

    `profile` is "webgpu", "vulkan1.3", or "device" for the default device. `features` adds to what the profile
    promises. `name` is for the files, and is the function's by default.
    """
    from kgen.codegen.manifest import manifest_of
    from kgen.compiler.pipeline import compile_plan

    if not isinstance(target, str) or target not in EXTENSIONS:
        raise CompileError(f"there is no target {target!r}", remedy=f"The targets are {', '.join(EXTENSIONS)}.")
    kernel = kernel if isinstance(kernel, Kernel) else make_kernel(kernel)
    constants = dict(constants or {})
    machine = _machine(profile, target, features.split(",") if isinstance(features, str) else list(features))
    parameters, function, written = _trace(kernel, kernel._signature if signature is None else signature, constants)
    if "i64" not in machine.features and any(node.type == i64 for node in walk(function.body)):
        raise CompileError(f"{function.name} uses i64, which {profile} lacks", function.at, "Add the feature i64.")
    names = [param.name for param in function.params]
    literals = _literals(names, parameters)
    _enforce_known(function, literals)
    plan = compile_plan(_with_signature_checks(function, parameters), _facts(names, parameters), machine)
    _enforce_known(plan.function, literals)
    name = name or function.name.strip("<>")
    dispatches = [
        CompiledDispatch(f"{name}.{number}.{EXTENSIONS[target]}", _code(dispatch.shader, target), dispatch.schedule)
        for number, dispatch in enumerate(plan.dispatches())
    ]
    shown = {key: _constant(constants[key]) for key in sorted(constants)}
    heading = {"name": name, "target": target, "profile": profile, "constants": shown}
    manifest = manifest_of(plan, parameters, written, machine, [dispatch.file for dispatch in dispatches], heading)
    return Program(dispatches, manifest, plan)


def _machine(profile: str, target: str, features: Sequence[str]) -> Target:
    if unknown := [feature for feature in features if feature not in FEATURES]:
        raise CompileError(f"there is no feature {unknown[0]!r}", remedy=f"The features are {', '.join(FEATURES)}.")
    if profile == "device":
        machine = current_device()._target
        if machine is None:
            raise CompileError("the default device is the CPU, which runs no shaders", remedy="Name another profile.")
        # A manifest describes bindings, and only Vulkan's languages have matrices or a rounding mode.
        kept = machine.features - {"addresses"}
        if target in ("spirv", "glsl"):
            machine = dataclasses.replace(machine, features=kept)
        else:
            machine = dataclasses.replace(machine, features=kept & set(FEATURES), matrix_units=())
    elif isinstance(profile, str) and profile in PROFILES:
        machine = PROFILES[profile]
    else:
        raise CompileError(f"there is no profile {profile!r}", remedy=f"They are {', '.join(PROFILES)} and device.")
    width = machine.limits.subgroup_width or (_NARROWEST_SUBGROUP if "subgroups" in features else None)
    limits = dataclasses.replace(machine.limits, subgroup_width=width)
    return dataclasses.replace(machine, limits=limits, features=machine.features | set(features))


def _trace(
    kernel: Kernel, signature: str | None, constants: dict[str, Any]
) -> tuple[list[Parameter], Function, frozenset[str]]:
    from kgen.compiler.frontend import ScalarArgument, TensorArgument, infer_arguments, trace

    body = kernel.__kgen_function__
    if signature is None:
        parameters = [_default_parameter(argument) for argument in infer_arguments(body, constants)]
    else:
        parameters = parse_signature(signature)
    expected = kernel._parameters.positional
    if len(parameters) < len(expected) or (len(parameters) > len(expected) and not kernel._parameters.rest):
        raise CompileError(
            f"the signature lists {len(parameters)} arguments, but {body.__name__} takes {len(expected)}",
            remedy=f"List one type for each of: {', '.join(expected) or 'none'}.",
        )
    names = kernel._parameters.names(len(parameters))
    arguments = [
        ScalarArgument(name, "i" if p.dtype.kind == "u" else p.dtype.kind, p.dtype)
        if p.dims is None
        else TensorArgument(name, p.dtype, len(p.dims))
        for name, p in zip(names, parameters, strict=True)
    ]
    traced = trace(body, arguments, constants, _literals(names, parameters), fast_math=kernel._fast_math)
    return parameters, traced.function, frozenset(traced.written)


def _default_parameter(argument: Any) -> Parameter:
    if hasattr(argument, "ndim"):
        return Parameter(argument.dtype, tuple(f"{argument.name}_{d}" for d in range(argument.ndim)))
    return Parameter(argument.dtype or DTYPES[{"f": "f32", "i": "i32", "b": "bool"}[argument.kind]], None)


def _dimensions(names: Sequence[str], parameters: Sequence[Parameter]) -> dict[str, int | str]:
    pairs = zip(names, parameters, strict=True)
    return {extent_symbol(name, d): dim for name, p in pairs for d, dim in enumerate(p.dims or ())}


def _literals(names: Sequence[str], parameters: Sequence[Parameter]) -> dict[str, int]:
    return {symbol: dim for symbol, dim in _dimensions(names, parameters).items() if isinstance(dim, int)}


def _facts(names: Sequence[str], parameters: Sequence[Parameter]) -> dict[str, Fact]:
    typical: dict[str, int] = {}
    for name, parameter in zip(names, parameters, strict=True):
        fixed = math.prod(dim for dim in parameter.dims or () if isinstance(dim, int))
        if fixed > MAX_ELEMENTS:
            raise CompileError(f"{name} has {fixed} elements, and kgen indexes at most {MAX_ELEMENTS}")
        free = [dim for dim in parameter.dims or () if isinstance(dim, str)]
        for dim in free:
            bits = max((_TYPICAL_ELEMENTS // max(fixed, 1)).bit_length() - 1, 0) // len(free)
            typical[dim] = min(typical.get(dim, _TYPICAL_ELEMENTS), max(1 << bits, 2))
    return {
        symbol: Fact(dim, dim, dim) if isinstance(dim, int) else Fact(typical[dim], 0, MAX_ELEMENTS)
        for symbol, dim in _dimensions(names, parameters).items()
    }


def _with_signature_checks(function: Function, parameters: Sequence[Parameter]) -> Function:
    """The function, first asserting what the signature says: so the compiler knows it, and a host checks it."""
    nodes: list[Node] = []
    first: dict[str, str] = {}
    for symbol, dim in _dimensions([param.name for param in function.params], parameters).items():
        if isinstance(dim, int):
            wanted = Node("const", i32, attrs={"value": dim})
        elif first.setdefault(dim, symbol) != symbol:
            wanted = Node("size", i32, attrs={"expr": variable(first[dim])})
        else:
            continue
        actual = Node("size", i32, attrs={"expr": variable(symbol)})
        equal = Node("eq", boolean, (actual, wanted))
        message = f"{symbol} is {{0}}, but the signature has {dim}" + ("" if isinstance(dim, int) else ", which is {1}")
        attrs = {"error": "shape", "message": message, "remedy": None}
        nodes += [wanted, actual, equal, Node("assert", None, (equal, actual, wanted), attrs, at=function.at)]
    return dataclasses.replace(function, body=Block(nodes + function.body.nodes))


def _enforce_known(function: Function, literals: Mapping[str, int]) -> None:
    for check in checks_of(function):
        if check.names <= literals.keys() and not check.holds(literals):
            # The message may show an extent that only a call gives.
            with contextlib.suppress(KeyError):
                check.enforce(literals)
            raise CompileError("an assert fails for every call with this signature", check.node.at)


def _code(shader: Shader, target: str) -> str | bytes:
    from kgen.codegen import glsl, naga, spirv, wgsl

    match target:
        case "wgsl":
            return wgsl.print_wgsl(shader)
        case "glsl":
            return glsl.print_glsl(shader)
        case "spirv":
            return spirv.write_spirv(shader)
    return naga.translate(shader, "msl" if target == "msl" else "hlsl")


def _constant(value: object) -> str:
    """For readers. A function's repr would hold its address, which differs from run to run."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_constant, value))}{',' * (len(value) == 1)})"
    if isinstance(value, DType) or not callable(value):
        return text if " at 0x" not in (text := repr(value)) else type(value).__name__
    return getattr(value, "__name__", type(value).__name__)


def _format(value: object, indent: str = "") -> str:
    """JSON in which whatever fits on a line stays on one."""
    flat = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if len(indent) + len(flat) <= 100 or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        items = [_format(item, inner) for item in value]
    else:
        items = [f"{json.dumps(key, ensure_ascii=False)}: {_format(item, inner)}" for key, item in value.items()]
    return f"{flat[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{flat[-1]}"
