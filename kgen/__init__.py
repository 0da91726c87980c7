"""kgen: tensor formulas in Python, compiled to fast kernels for any GPU."""

import importlib as _importlib
import typing as _typing

from kgen import language as _language
from kgen.errors import BoundsError, CompileError, DeviceError, Error, PrecisionWarning, ShapeError
from kgen.kernel import kernel
from kgen.language import *  # noqa: F403
from kgen.runtime.array import Array, asarray
from kgen.runtime.autograd.history import no_grad
from kgen.runtime.deferred import eval
from kgen.runtime.device import Device
from kgen.runtime.discovery import best_device, device
from kgen.runtime.kernels import Kernel
from kgen.runtime.methods import library as _library

__version__ = "0.1.0"
__all__ = [
    "Array", "BoundsError", "CompileError", "Device", "DeviceError", "Error", "Kernel", "PrecisionWarning", "Program",
    "ShapeError", "asarray", "best_device", "capture", "compile", "device", "eval", "from_wgpu", "kernel",
    "load", "load_program", "no_grad", "profile", "save",
]  # fmt: skip
__all__ += _language.__all__

_library.load = lambda: _importlib.import_module("kgen.ops.methods")

if _typing.TYPE_CHECKING:
    from kgen import data as data
    from kgen import nn as nn
    from kgen import ops as ops
    from kgen import optim as optim
    from kgen.checkpoints import load, save
    from kgen.program import Program, compile, load_program
    from kgen.runtime.capturing import capture
    from kgen.runtime.gpu.profiling import profile
    from kgen.runtime.interop.wrapping import from_wgpu
else:
    _LIBRARIES = ("data", "nn", "ops", "optim")
    _HOMES = {
        "load": "checkpoints", "save": "checkpoints", "Program": "program", "compile": "program",
        "load_program": "program", "capture": "runtime.capturing", "profile": "runtime.gpu.profiling",
        "from_wgpu": "runtime.interop.wrapping",
    }  # fmt: skip

    def __getattr__(name):
        """What a first kernel does not need is loaded when it is first used."""
        if name in _LIBRARIES:
            return _importlib.import_module(f"kgen.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'kgen' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"kgen.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LIBRARIES, *_HOMES})
