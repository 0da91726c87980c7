"""Makes the call of each kernel that `explain`, `bench` and `tune` look at, from the options that they share."""

import argparse
import ast
from collections.abc import Callable
from typing import Any

import numpy as np

import kgen
from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.cli.options import (
    add_device_options,
    add_signature_option,
    check_signature,
    read_constants,
    read_extents,
    require_one_kernel,
)
from kgen.cli.sources import UsageError, find_kernels, load, report
from kgen.errors import Error
from kgen.export.signatures import Signature
from kgen.ir.signature import Parameter
from kgen.ir.types import integer_range
from kgen.runtime.device import Device
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.launch.traces import Traced
from kgen.runtime.launch.tuning.progress import progress
from kgen.runtime.layout import Layout, check_fits, layout_of

_SCALARS = {"f": 1.0, "i": 1, "u": 1, "b": True}
"""The value of a scalar that `--set` does not give, by its kind."""
_LEAST_FLOAT = 0.125
"""Random floats start here, so that a logarithm or a quotient of them is finite."""
_INTEGER_BOUND = 4
"""Random integers that are no indices stay below this, since one may be the length of a loop."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a Python file with @kg.kernel functions")
    add("--kernel", metavar="NAME", help="only this one")
    add_signature_option(parser)
    add("--typical", "--sizes", metavar="LIST", help="the signature's named extents, such as M=1,K=4096")
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="a constant or a scalar; may be repeated")
    add_device_options(parser)


class Workload:
    """A kernel with a shape for each tensor, and a value for each scalar and constant."""

    def __init__(self, name: str, kernel: Kernel, options: argparse.Namespace, constants: dict[str, Any]) -> None:
        from kgen.testing.cases import Cases

        self.name, self.kernel, self.constants = name, kernel, constants
        cases = Cases(kernel, options.signature, constants)
        self._indices, named = cases.index_only, cases.parameters
        sizes = Signature(list(named), list(named.values()), read_extents(options.typical)).typical
        self.shapes = {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in p.dims)
            for name, p in named.items()
            if p.dims is not None
        }
        self.types = {name: p.dtype for name, p in named.items()}
        self.scalars = {name: _SCALARS[p.dtype.kind] for name, p in named.items() if p.dims is None and not p.is_none}
        self.absent = {name for name, p in named.items() if p.is_none}
        for key, text in map(_split, options.set):
            if key in self.scalars:
                self.scalars[key] = _scalar(key, text, type(self.scalars[key]))

    def __str__(self) -> str:
        parts = [
            str(self.scalars.get(name, Parameter(dtype, self.shapes.get(name), name in self.absent)))
            for name, dtype in self.types.items()
        ]
        constants = [f"{name}={getattr(value, '__name__', value)}" for name, value in self.constants.items()]
        return f"{self.name}({', '.join(parts + constants)})"

    def layouts(self, device: Device) -> dict[str, Layout]:
        """The dense layout of each tensor argument."""
        return {name: layout_of(device, self.types[name], shape) for name, shape in self.shapes.items()}

    def traced(self, device: Device) -> tuple[Traced, dict[str, Any]]:
        """The kernel's trace, and the values of its extents and scalars, which have passed its asserts."""
        layouts, names = self.layouts(device), list(self.types)
        traced = self.kernel._trace(names, [self.scalars.get(name) for name in names], layouts, self.constants)
        values = extents_of(layouts) | self.scalars
        for check in traced.checks:
            check.enforce(values)
        return traced, values

    def arguments(self, device: Device) -> list[Any]:
        """The arguments of the call, with random data in the arrays."""
        return [
            self._array(name, n, device) if name in self.shapes else self.scalars.get(name)
            for n, name in enumerate(self.types)
        ]

    def _array(self, name: str, seed: int, device: Device) -> Array:
        """A random array. One of indices stays below the least extent that it might index."""
        dtype, shape, random = self.types[name], self.shapes[name], np.random.default_rng(seed)
        check_fits(device, dtype, shape, name)
        if dtype.kind == "f":
            return kgen.asarray(random.random(shape, np.float32) + np.float32(_LEAST_FLOAT), dtype, device)
        below = _INTEGER_BOUND
        if name in self._indices:
            others = [extent for other, dims in self.shapes.items() if other != name for extent in dims if extent]
            below = min(others, default=1)
        greatest = min(below - 1, integer_range(dtype)[1])
        return kgen.asarray(random.integers(0, greatest, shape, endpoint=True), dtype, device)


def _split(setting: str) -> tuple[str, str]:
    """The name and the value's text in a `--set`."""
    key, _, text = setting.partition("=")
    return key.strip(), text.strip()


def _scalar(name: str, text: str, kind: type) -> Any:
    """The value that a `--set` gives a scalar argument, whose Python type is `kind`."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = None
    accepted = (int, float) if kind is float else (kind,)
    if type(value) not in accepted:
        raise UsageError(f"--set {name}: the signature has {kind.__name__} for it, and {text!r} is none")
    return kind(value)


def for_each(options: argparse.Namespace, action: Callable[[Workload], str]) -> int:
    """Prints what `action` says of each kernel. One that fails is reported, and the rest go on. Gives the status."""
    check_signature(options)
    read_extents(options.typical)  # Wrong usage is refused before the user's file is run.
    module = load(options.file)
    kernels = find_kernels(module, options.kernel)
    require_one_kernel(options, kernels, "typical", "signature")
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
