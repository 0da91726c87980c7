"""kgen: tensor formulas in Python, compiled to fast kernels for any GPU."""

from kgen import language as _language
from kgen.errors import BoundsError, CompileError, DeviceError, Error, PrecisionWarning, ShapeError
from kgen.kernel import kernel
from kgen.language import *  # noqa: F403
from kgen.program import Program, compile
from kgen.runtime.array import Array, asarray
from kgen.runtime.device import Device
from kgen.runtime.discovery import best_device, device
from kgen.runtime.kernels import Kernel

__version__ = "0.1.0"
__all__ = [
    "Array", "BoundsError", "CompileError", "Device", "DeviceError", "Error", "Kernel", "PrecisionWarning",
    "Program", "ShapeError", "asarray", "best_device", "compile", "device", "kernel",
]  # fmt: skip
__all__ += _language.__all__
