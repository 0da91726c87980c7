"""Writes a failing call as a program."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgen.arrays.conversion import Host
from kgen.arrays.kernels import Kernel
from kgen.compiler.frontend.sources import definition_of
from kgen.ir.types import DType
from kgen.runtime.device import Device
from kgen.testing.data import Sample, sample

_LONGEST_LITERAL = 64
"""An array with more elements is written as the call of `sample` that makes it, where there is one."""
_IMPORTS = """\
import runpy
import sys

import numpy as np
from numpy import inf, nan

import kgen as kg
from kgen.testing import compare, sample
"""


def is_script(content: bytes) -> bool:
    """Whether a file starts as the programs of `script_of` do."""
    return content.split()[: len(_IMPORTS.split())] == _IMPORTS.encode().split()


def script_of(kernel: Kernel, arguments: Sequence[Any], drawn: Sequence[Any], options: Mapping[str, Any]) -> str:
    """The source of a program that makes one call of `compare` again.

    `options` are those of `compare`. `drawn` says how the arguments were first made.
    """
    writer = _Writer()
    name = writer.spell(kernel)
    lines = [writer.argument(x, drawn[n] if n < len(drawn) else None) for n, x in enumerate(arguments)]
    settings = "".join(f", {key}={writer.spell(value)}" for key, value in options.items() if value not in (None, {}))
    return "\n".join(
        [
            _IMPORTS,
            *dict.fromkeys(writer.preamble),
            "arguments = [",
            *(f"    {line}," for line in lines),
            "]",
            f"compare({name}, arguments{settings})\n",
        ]
    )


class _Writer:
    """A writer of values as Python expressions."""

    def __init__(self) -> None:
        self.preamble: list[str] = []
        """The statements that must run before the expressions: imports and definitions."""
        self._files: dict[Path, str] = {}
        """For each file that the program runs, the variable that holds its globals."""

    def argument(self, value: Any, drawn: Any) -> str:
        """An argument as an expression: a call of `sample` if it is large and still as it was drawn."""
        if isinstance(drawn, Sample) and np.size(value) > _LONGEST_LITERAL:
            again = sample(*drawn)
            if again.dtype == value.dtype and np.array_equal(again, value):
                return f"sample({', '.join(map(self.spell, drawn))})"
        return self.spell(value)

    def spell(self, value: Any) -> str:
        """Any value as an expression."""
        match value:
            case np.ndarray():
                return self._array(value)
            case DType():
                return f"kg.{value}"
            case Device():
                place = f"{value._adapter.api}:{value._adapter.number}" if value._context else "cpu"
                return f"kg.device({place!r}, {value._profile!r})" if value._profile else repr(place)
            case tuple():
                items = ", ".join(map(self.spell, value))
                return f"({items},)" if len(value) == 1 else f"({items})"
            case dict():
                return f"{{{', '.join(f'{key!r}: {self.spell(item)}' for key, item in value.items())}}}"
        return self._function(value) if callable(value) else repr(value)

    def _array(self, array: Host) -> str:
        dtype, values = f"np.{array.dtype.name}", array
        if array.dtype.name == "bfloat16":
            self.preamble.append("import ml_dtypes")
            dtype, values = "ml_dtypes.bfloat16", array.astype(np.float32)
        return f"np.array({values.tolist()}, {dtype})" if array.size else f"np.zeros({array.shape}, {dtype})"

    def _function(self, value: Any) -> str:
        """A function as an expression. It is imported if a module has it by name, or else its source is repeated."""
        function = getattr(value, "__kgen_function__", value)
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        names = getattr(function, "__globals__", vars(module) if module else {})
        name = next((name for name, found in names.items() if found is value), None)
        path = Path(names.get("__file__") or "").resolve()
        if name is None or not path.is_file():
            return self._source(function)
        if package := names.get("__package__"):
            self._add_import_path(path.parents[package.count(".") + 1])
            home = package if path.stem == "__init__" else f"{package}.{path.stem}"
            self.preamble.append(f"from {home} import {name}")
            return str(name)
        if path not in self._files:
            self._files[path] = f"names{len(self._files) or ''}"
            self._add_import_path(path.parent)
            self.preamble.append(f"{self._files[path]} = runpy.run_path({str(path)!r})")
        return f"{self._files[path]}[{name!r}]"

    def _add_import_path(self, directory: Path) -> None:
        self.preamble.append(f"sys.path.insert(0, {str(directory)!r})")

    def _source(self, function: Any) -> str:
        """Repeats a function's source, after the variables that it uses, and gives its name or its lambda."""
        if not inspect.isfunction(function):
            return repr(function)
        used = inspect.getclosurevars(function)
        for name, value in {**used.globals, **used.nonlocals}.items():
            is_module = inspect.ismodule(value)
            self.preamble.append(f"import {value.__name__} as {name}" if is_module else f"{name} = {self.spell(value)}")
        definition = definition_of(function)[0]
        if isinstance(definition, ast.Lambda):
            return ast.unparse(definition)
        self.preamble.append(ast.unparse(definition))
        return definition.name
