"""Checks the rules that `ir/tensor.py` and `ir/thread.py` state. A broken one raises a CompileError."""

from kgen.ir.verify.functions import verify_function
from kgen.ir.verify.shaders import verify_shader

__all__ = ["verify_function", "verify_shader"]
