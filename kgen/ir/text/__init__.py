"""The text form of both IRs. `docs/ir.md` describes it."""

from kgen.ir.text.parser import parse_function, parse_shader
from kgen.ir.text.printer import print_function, print_shader

__all__ = ["parse_function", "parse_shader", "print_function", "print_shader"]
