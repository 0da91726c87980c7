"""The one call of each kernel that `explain`, `bench` and `tune` look at, from the options that they share."""

import argparse
import ast
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import kgen
from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.cli.compile import read_extents
from kgen.cli.sources import UsageError, find_kernels, load, read_constants, report
from kgen.errors import Error
from kgen.export.subjects import Signature
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import PROFILES
from kgen.ir.tensor import extent_symbol
from kgen.runtime.device import Device
from kgen.runtime.discovery import current_device
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.launch.traces import Traced
from kgen.runtime.launch.tuning.progress import progress
from kgen.runtime.layout import Layout, check_fits, layout_of

_SCALARS = {"f": 1.0, "i": 1, "u": 1, "b": True}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a Python file with @kg.kernel functions")
    add("--kernel", metavar="NAME", help="only this one")
    add("--signature", metavar="SIG", help='the positional arguments, such as "f32[M, K], f16[K, 4096], f32"')
    add("--typical", "--sizes", metavar="LIST", default="", help="the signature's named extents, such as M=1,K=4096")
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="a constant or a scalar; may be repeated")
    add("--device", metavar="NAME", help="such as vulkan or wgpu:1 (default: the best one)")
    add("--profile", choices=list(PROFILES), help="lower the device to these limits")


class Workload:
    """A kernel with a shape for each tensor, and a value for each scalar and constant."""

    def __init__(self, name: str, kernel: Kernel, options: argparse.Namespace, constants: dict[str, Any]) -> None:
        from kgen.testing.cases import Cases

        self.name, self.kernel, self.constants = name, kernel, constants
        cases = Cases(kernel, options.signature, constants)
        self._indices = cases._index_only
        named = {
            name: p if p.dims is None else dataclasses.replace(p, dims=tuple(_dims(name, p, cases._dims)))
            for name, p in cases._parameters.items()
        }
        sizes = Signature(list(named), list(named.values()), read_extents(options.typical)).typical
        self.shapes = {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in p.dims)
            for name, p in named.items()
            if p.dims is not None
        }
        self.types = {name: p.dtype for name, p in named.items()}
        self.scalars = {name: _SCALARS[p.dtype.kind] for name, p in named.items() if p.dims is None}
        for key, text in filter(lambda setting: setting[0] in self.scalars, map(_split, options.set)):
            self.scalars[key] = _scalar(key, text, type(self.scalars[key]))

    def __str__(self) -> str:
        parts = [str(self.scalars.get(name, Parameter(t, self.shapes.get(name)))) for name, t in self.types.items()]
        constants = [f"{name}={getattr(value, '__name__', value)}" for name, value in self.constants.items()]
        return f"{self.name}({', '.join(parts + constants)})"

    def layouts(self, device: Device) -> dict[str, Layout]:
        return {name: layout_of(device, self.types[name], shape) for name, shape in self.shapes.items()}

    def traced(self, device: Device) -> tuple[Traced, dict[str, Any]]:
        """With the values of its extents and scalars, which have passed its asserts."""
        layouts, names = self.layouts(device), list(self.types)
        traced = self.kernel._trace(names, [self.scalars.get(name) for name in names], layouts, self.constants)
        values = extents_of(layouts) | self.scalars
        for check in traced.checks:
            check.enforce(values)
        return traced, values

    def arguments(self, device: Device) -> list[Any]:
        """Random data. An array of indices stays below the least extent that it might index."""
        return [
            self._array(name, n, device) if name in self.shapes else self.scalars[name]
            for n, name in enumerate(self.types)
        ]

    def _array(self, name: str, seed: int, device: Device) -> Array:
        dtype, shape, random = self.types[name], self.shapes[name], np.random.default_rng(seed)
        check_fits(device, dtype, shape, name)
        if dtype.kind == "f":
            return kgen.asarray(random.random(shape, np.float32) + np.float32(0.125), dtype, device)
        others = [extent for other, dims in self.shapes.items() if other != name for extent in dims if extent]
        below = min(others, default=1) if name in self._indices else 2 if dtype.kind == "b" else 4
        return kgen.asarray(random.integers(0, min(below, 2 ** (8 * dtype.itemsize - 1)), shape), dtype, device)


def _dims(name: str, parameter: Parameter, unified: Mapping[str, int | str]) -> Iterator[int | str]:
    return (unified[extent_symbol(name, d)] for d in range(len(parameter.dims or ())))


def _split(setting: str) -> tuple[str, str]:
    key, _, text = setting.partition("=")
    return key.strip(), text.strip()


def _scalar(name: str, text: str, kind: type) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = None
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise UsageError(f"--set {name}: the signature has {kind.__name__} for it, and {text!r} is none")
    return kind(value)


def open_device(options: argparse.Namespace) -> Device:
    return kgen.device(options.device or current_device(), options.profile)


def for_each(options: argparse.Namespace, action: Callable[[Workload], str]) -> int:
    """Prints what `action` says of each kernel. One that fails is reported, and the rest go on. Gives the status."""
    if options.signature is not None:
        try:
            parse_signature(options.signature)
        except Error as error:
            raise UsageError(str(error)) from None
    sizes, module = read_extents(options.typical), load(options.file)
    kernels = find_kernels(module, options.kernel)
    if (options.signature is not None or sizes) and len(kernels) > 1:
        flag = "--typical" if sizes else "--signature"
        raise UsageError(f"{flag} needs --kernel, since {options.file} has several: {', '.join(kernels)}")
    scalars = {name for kernel in kernels.values() for name in kernel._parameters.positional}
    constants = read_constants([s for s in options.set if _split(s)[0] not in scalars], kernels, module)
    status = 0
    for name, kernel in kernels.items():
        try:
            with progress():
                text = action(Workload(name, kernel, options, constants[name]))
            print(text, flush=True)
        except Error as error:
            report(error)
            status = 1
    return status
