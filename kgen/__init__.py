"""kgen: tensor formulas in Python, compiled to fast kernels for any GPU."""

import importlib as _importlib
import typing as _typing

from kgen import language as _language
from kgen.checkpoints import load, save
from kgen.errors import BoundsError, CompileError, DeviceError, Error, PrecisionWarning, ShapeError
from kgen.kernel import kernel
from kgen.language import *  # noqa: F403
from kgen.program import Program, compile, load_program
from kgen.runtime.array import Array, asarray
from kgen.runtime.autograd.history import no_grad
from kgen.runtime.capturing import capture
from kgen.runtime.deferred import eval
from kgen.runtime.device import Device
from kgen.runtime.discovery import best_device, device
from kgen.runtime.gpu.profiling import profile
from kgen.runtime.interop.wrapping import from_wgpu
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
else:

    def __getattr__(name):
        """The libraries are loaded when they are first used."""
        if name not in ("data", "nn", "ops", "optim"):
            raise AttributeError(f"module 'kgen' has no attribute {name!r}")
        return _importlib.import_module(f"kgen.{name}")
