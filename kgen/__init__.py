"""kgen: tensor formulas in Python, compiled to fast kernels for any GPU."""

import importlib as _importlib
import typing as _typing

from kgen import language as _language
from kgen import pickles as _pickles
from kgen.arrays.array import Array, asarray
from kgen.arrays.autograd.history import no_grad
from kgen.arrays.decorator import kernel
from kgen.arrays.deferred import eval
from kgen.arrays.kernels import Kernel
from kgen.arrays.methods import library as _library
from kgen.errors import (
    ArgumentError,
    BoundsError,
    CompileError,
    DeviceError,
    Error,
    GradientError,
    InternalError,
    PerformanceWarning,
    PrecisionWarning,
    ShapeError,
)
from kgen.language import *  # noqa: F403
from kgen.runtime.device import Device
from kgen.runtime.discovery import best_device, device

__version__ = "0.1.0"
__all__ = [
    "ArgumentError", "Array", "BoundsError", "CompileError", "Device", "DeviceError", "Error", "GradientError",
    "InternalError", "Kernel", "PerformanceWarning", "PrecisionWarning", "Program", "ShapeError", "asarray",
    "best_device", "capture", "compile", "device", "eval", "from_wgpu", "kernel", "load", "load_onnx", "load_program",
    "no_grad", "profile", "save",
]  # fmt: skip
__all__ += _language.__all__

_library.load = lambda: _importlib.import_module("kgen.ops.methods")
_pickles.find_moved_modules()
_pickles.publish(__name__, ["asarray", "Kernel"])

if _typing.TYPE_CHECKING:
    from kgen import data as data
    from kgen import nn as nn
    from kgen import ops as ops
    from kgen import optim as optim
    from kgen.arrays.interop.wrapping import from_wgpu
    from kgen.checkpoints import load, save
    from kgen.export.program import Program, compile, load_program
    from kgen.onnx import load_onnx
    from kgen.runtime.backends.profiling import profile
    from kgen.tracing import capture
else:
    _LIBRARIES = ("data", "nn", "ops", "optim")
    _HOMES = {
        "load": "checkpoints", "save": "checkpoints", "Program": "export.program", "compile": "export.program",
        "load_program": "export.program", "capture": "tracing", "profile": "runtime.backends.profiling",
        "from_wgpu": "arrays.interop.wrapping", "load_onnx": "onnx",
    }  # fmt: skip

    def __getattr__(name):
        """What a first kernel does not need is loaded when it is first used."""
        if name in _LIBRARIES:
            return _importlib.import_module(f"kgen.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'kgen' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"kgen.{_HOMES[name]}"), name)
        _pickles.publish(__name__, [name])
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LIBRARIES, *_HOMES})
