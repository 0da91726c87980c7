"""`kg.compile` makes shaders and a manifest with no GPU, and `kg.load_program` runs them from their files."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgen.arrays.kernels import Kernel
from kgen.errors import CompileArgumentError
from kgen.export import EXTENSIONS
from kgen.runtime.device import Device

if TYPE_CHECKING:
    from kgen.export.bundles import Bundle
    from kgen.export.loading import LoadedProgram
    from kgen.export.saving import BundleWriter


@dataclasses.dataclass(frozen=True, slots=True)
class CompiledDispatch:
    """One launch of a program: the name and the content of its shader's file, and its schedule in words."""

    file: str
    """The name of the shader's file in a saved bundle."""
    code: str | bytes
    """The shader: bytes for SPIR-V, and otherwise text."""
    schedule: str
    """How the work is spread over threads, in words."""


class Program:
    """What `kg.compile` gives: a kernel's or a function's shaders, and a manifest that says how to launch them."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.manifest: dict[str, Any] = bundle.manifest
        """The content of NAME.json, as a dict. Only `save` adds the field `weights_file`."""
        self.name: str = self.manifest["name"]
        """The NAME with which its files start."""
        self.dispatches = tuple(
            CompiledDispatch(entry["file"], bundle.shaders[entry["file"]], entry["schedule"])
            for entry in self.manifest["dispatches"]
        )
        """A `CompiledDispatch` for each shader that a call launches."""

    def save(self, directory: str | os.PathLike[str], host: str | None = None) -> list[Path]:
        """Writes the shaders, then NAME.json, and gives their paths.

        The folder holds the old bundle or the new one at every moment, and no file that kgen did not write is replaced.
        `host="js"` adds NAME.js, an ES module that holds the shaders and launches them, and its types in NAME.d.ts.
        """
        writer = self._writer(directory, host)
        writer.write()
        return writer.paths

    def _writer(self, directory: str | os.PathLike[str], host: str | None) -> BundleWriter:
        from kgen.export.saving import BundleWriter

        return BundleWriter(Path(directory), self.manifest, self._bundle.shaders, self._bundle.weights, host)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a copy or a pickle. A bundle of version 0.1 has no `weights`."""
        vars(self).update(state)
        if not hasattr(self._bundle, "weights"):
            self._bundle = dataclasses.replace(self._bundle, weights={})

    def __repr__(self) -> str:
        return f"<kgen program {self.name}: {', '.join(dispatch.file for dispatch in self.dispatches)}>"

    def _repr_html_(self) -> str:
        from kgen.export.notebook import program_html

        return program_html(self.manifest, self._bundle.shaders)


def compile(
    kernel: Callable[..., Any],
    signature: str | None = None,
    target: str = "wgsl",
    profile: str = "webgpu",
    constants: Mapping[str, Any] | None = None,
    *,
    features: Iterable[str] = (),
    variants: Iterable[str] = (),
    typical: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    name: str | None = None,
    grad: bool = False,
    machine: str | None = None,
) -> Program:
    """Compiles a kernel, an op or a function of arrays to shaders, with no GPU, and gives a `Program`.

    `signature` lists the types of the positional arguments, as in "f32[M, K], f16[K, 4096], f32". A number is baked in,
    a name is an extent that each call gives, and a bare type is a scalar. `constants` holds the keyword arguments. A
    function that calls several kernels and ops compiles to one plan of all their dispatches.

    `target` is the shader language: "wgsl", "glsl", "spirv", "msl" or "hlsl". `profile` gives the limits to keep to:
    "webgpu", "vulkan1.3", or "device" for the default device's. `features` adds to what the profile promises.

    `typical` gives the values of named extents to be fast at, as in `{"M": 1}`, and a list of such dicts gives a plan
    for each. `variants` adds faster plans, for the host to pick where they fit. `machine` names the family of GPUs to
    schedule for. It is "generic" by default, or under the profile "device" that device's own.

    `name` is for the files, and is the function's by default. `grad` compiles the kernel's backward kernel in its
    place.
    """
    from kgen.export.bundles import build
    from kgen.export.entry_points import EntryPoint, KernelEntryPoint
    from kgen.export.gradients import backward_entry_point
    from kgen.export.recording import FunctionEntryPoint
    from kgen.export.targets import scheduled_for, target_of_profile

    if not isinstance(target, str) or target not in EXTENSIONS:
        raise CompileArgumentError(f"there is no target {target!r}", remedy=f"The targets are {', '.join(EXTENSIONS)}.")
    constants = dict(constants or {})
    baseline = scheduled_for(target_of_profile(profile, target, _listed(features)), target, machine)
    choices: Any = [typical or {}] if isinstance(typical, Mapping) or not typical else typical
    if not isinstance(choices, list | tuple) or not all(isinstance(each, Mapping) for each in choices):
        raise CompileArgumentError(f"typical must be a dict of extents, or a list of such dicts, not {typical!r}")
    make: Callable[..., EntryPoint] = KernelEntryPoint if isinstance(kernel, Kernel) else FunctionEntryPoint
    make = backward_entry_point if grad else make
    entry_points = [make(kernel, signature, constants, each) for each in choices]
    name = entry_points[0].name if name is None else name
    return Program(build(entry_points, name, target, profile, constants, baseline, _listed(variants)))


def load_program(path: str | os.PathLike[str], device: Device | str | None = None) -> LoadedProgram:
    """Opens a saved bundle, given its NAME.json or a folder with one. The result is called as the kernel was.

    WGSL runs on wgpu, and SPIR-V on Vulkan: on `device`, or else on the default device if it has that API.
    """
    from kgen.export.loading import LoadedProgram

    return LoadedProgram(Path(path), device)


def _listed(names: Iterable[str]) -> list[str]:
    """Gives names as a list. They may come as one text, with commas or spaces between them."""
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)
