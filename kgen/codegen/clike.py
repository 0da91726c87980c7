"""What the WGSL and GLSL printers share: names, inlining, operators and control flow."""

import math
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

from kgen.codegen.analysis import is_outside, is_refused
from kgen.codegen.names import Identifiers, comment
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, Type, Vector, boolean, i32, integer_range, u32

ATOM, UNARY, PRODUCT, SUM, OTHER = range(5)
"""How loosely an expression binds. WGSL lets few operators mix, so all of OTHER are bracketed inside one another."""

_OPERATORS = {
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "rem": ("%", PRODUCT),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "and": ("&", OTHER),
    "or": ("|", OTHER),
    "xor": ("^", OTHER),
    "shl": ("<<", OTHER),
    "shr": (">>", OTHER),
    "lt": ("<", OTHER),
    "le": ("<=", OTHER),
    "eq": ("==", OTHER),
    "ne": ("!=", OTHER),
}
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_STAYS_IN_PLACE = frozenset({"shuffle", "fetch", "exchange", "matrix_multiply"})
"""Ops that are never inlined into their use, since it matters when they run and which threads run them together."""
_LONGEST_INLINED = 48
"""A longer expression, in characters, gets a name of its own, which keeps lines readable."""
_LEAST_HEXADECIMAL = 0xFFFF
"""A u32 from here up is most likely a mask or a bit pattern, and is printed in hexadecimal."""
_F32_MAX, _F32_LEAST_NORMAL = 3.4028234663852886e38, 2.0**-126
_F32_DIGITS = range(6, 10)
"""The numbers of significant digits to try. Nine tell any two f32 apart."""


class Code(NamedTuple):
    """The text of an expression."""

    text: str
    binding: int = ATOM
    """How loosely its outermost operator binds."""

    def within(self, loosest: int) -> str:
        """The text as an operand, in brackets if it binds more loosely than `loosest`."""
        return self.text if self.binding <= loosest else f"({self.text})"


def call(function: str, *args: Code) -> Code:
    """A call of a function, or of a type's constructor."""
    return Code(f"{function}({', '.join(arg.text for arg in args)})")


def integer_literal(value: int | float, dtype: DType, suffix: str) -> Code:
    """An integer constant, with the suffix by which the language knows its type."""
    if value < 0 and value == integer_range(dtype)[0]:
        # A negative literal is a positive one negated, and this one's magnitude does not fit the type.
        return Code(f"({value + 1}{suffix} - 1{suffix})")
    digits = f"{value:#x}" if dtype == u32 and value >= _LEAST_HEXADECIMAL else str(value)
    return Code(digits + suffix, UNARY if value < 0 else ATOM)


def float_digits(value: float) -> str | None:
    """A short decimal that reads back as this f32, or None where only its bits will do."""
    # A shader compiler may read a denormal, or -0.0, as 0.0.
    if not math.isfinite(value) or (abs(value) < _F32_LEAST_NORMAL and float_bits(value)):
        return None
    for precision in _F32_DIGITS:
        short = float(f"{value:.{precision}g}")
        if abs(short) <= _F32_MAX and float_bits(short) == float_bits(value):
            return repr(short)
    return repr(value)


def float_bits(value: float) -> int:
    """The bits of the nearest f32, as an unsigned integer."""
    return int.from_bytes(struct.pack("<f", value), "little")


class Printer(ABC):
    """A printer of one shader, in a language with C's syntax.

    A value that is used once is inlined into its use, and any other gets a name. Subclasses spell types, declarations
    and the ops that the languages name differently.
    """

    functions: ClassVar[Mapping[str, str]]
    """The ops that are a plain call."""
    logical: ClassVar[Mapping[str, str]]
    """The operators for bools."""

    def __init__(self, shader: Shader, *own_names: str) -> None:
        """`own_names` are identifiers that the subclass prints itself, which no value may take."""
        self.shader = shader
        self.nodes = list(walk(shader.body))
        self.builtins = sorted({node.attrs["name"] for node in self.nodes if node.op == "builtin"})
        self.names = Identifiers("params", "Params", *own_names)
        buffers = (*shader.buffers, *shader.shared, *shader.private)
        self.buffer_names = {buffer: self.names.fresh(buffer.name) for buffer in buffers}
        self.builtin_names = {name: self.names.fresh(name) for name in self.builtins}
        self.uniform_names = {(u.name, u.dtype): self.names.fresh(u.name) for u in shader.uniforms}
        self.lines: list[str] = []
        self._depth = 1
        self._uses = Counter(arg for node in self.nodes for arg in node.args)
        self._code: dict[Node, Code] = {}
        """What stands for each value where it is used: a name, or the expression itself if it is inlined."""
        self._variables_read: dict[Node, set[Node]] = {}
        """For each inlined expression that awaits its use, the variables that it reads."""
        self._readers: dict[Node, list[Node]] = {}
        """For each variable, the inlined expressions that read it."""
        self._guard: Code | None = None
        self._guarded: list[str] = []
        """The latest run of loads under `_guard`, which will be printed in one `if`."""

    @abstractmethod
    def type_name(self, type: Type) -> str:
        """The language's name for a type."""

    @abstractmethod
    def literal(self, value: bool | int | float, dtype: DType) -> Code:
        """A constant."""

    @abstractmethod
    def declaration(self, name: str, type: Type, value: str, mutable: bool) -> str:
        """The declaration of a local with its initial value, less the semicolon."""

    @abstractmethod
    def zero(self, type: Type) -> str:
        """The zero of a scalar or vector type."""

    @abstractmethod
    def unsigned_name(self, dtype: DType) -> str:
        """The name of the unsigned type that is as wide as a signed one."""

    @abstractmethod
    def read(self, buffer: Buffer, index: Code) -> str:
        """The expression that loads an item of a buffer."""

    @abstractmethod
    def special(self, node: Node, args: list[Code]) -> Code:
        """The expression for an op that is neither an operator nor in `functions`."""

    @abstractmethod
    def effect(self, node: Node, args: list[Code]) -> str:
        """The statement for a store, an atomic or a barrier."""

    def operands(self, node: Node) -> list[Code]:
        """The code for a node's arguments, with troublesome constants hidden in variables.

        Shader compilers fold constants by rules of their own, and fail on what would be harmless or never reached.
        """
        args = [self._code[arg] for arg in node.args]
        if "buffer" in node.attrs:
            if is_outside(node.attrs["buffer"], node.args[0]):
                args[0] = self.bind("outside", i32, args[0].text, mutable=True)
        elif node.type and node.args[-1].op == "const" and node.op not in ("var", "vector", "matrix"):
            if is_refused(node.op, node.args[0].dtype, node.args[-1].attrs["value"]):
                args[-1] = self.bind("undefined", node.args[-1].dtype, args[-1].text, mutable=True)
            elif all(arg.op == "const" for arg in node.args):
                args[0] = self.bind("constant", node.args[0].dtype, args[0].text, mutable=True)
        return args

    def header(self, places: list[str]) -> list[str]:
        """The comment lines that describe the shader and its buffers. `places` says where each buffer is bound."""
        shader = self.shader
        lines = [f"{shader.name}: generated by kgen, {shader.threads} threads a workgroup.", *shader.notes]
        for place, buffer in zip(places, shader.buffers, strict=True):
            note = f": {buffer.note}" if buffer.note else ""
            lines.append(f"{place}: {self.buffer_names[buffer]} ({buffer.access}){note}")
        if shader.uniforms:
            place = "after the addresses" if shader.addressed else f"binding {len(shader.buffers)}"
            lines.append(f"{place}: params (uniform): {', '.join(self.uniform_names.values())}")
        return [comment(line) for line in lines]

    def line(self, text: str) -> None:
        """Prints a line of the function's body."""
        self._close_guard()
        self._append(text)

    def _append(self, text: str) -> None:
        """Adds an indented line, and leaves a run of guarded loads open."""
        self.lines.append("  " * self._depth + text)

    def bind(self, hint: str, type: Type, value: str, mutable: bool = False) -> Code:
        """Declares a local that holds `value`, and gives its name."""
        name = self.names.fresh(hint or "v")
        self.line(self.declaration(name, type, value, mutable) + ";")
        return Code(name)

    def block(self, block: Block) -> None:
        """Prints the nodes of a block."""
        inlinable = self._inlinable(block)
        for node in block.nodes:
            if node.type is None:
                self._statement(node)
            else:
                self._code[node] = self._value(node, node in inlinable)
        self._close_guard()

    def _inlinable(self, block: Block) -> set[Node]:
        """The unnamed nodes whose one use is in this block, and is neither repeated nor evaluated in each round."""
        return {
            arg
            for node in block.nodes
            if node.op not in ("for", "extract")
            for arg in node.args
            if self._uses[arg] == 1 and not arg.name and arg.op not in _STAYS_IN_PLACE
        }

    def _value(self, node: Node, inlinable: bool) -> Code:
        """Prints what a value needs, and gives the code that stands for it."""
        assert node.type is not None
        match node.op:
            case "const":
                return self.literal(node.attrs["value"], node.dtype)
            case "uniform":
                return Code(f"params.{self.uniform_names[node.attrs['name'], node.dtype]}")
            case "builtin":
                return Code(self.builtin_names[node.attrs["name"]])
            case "extract" if isinstance(node.args[0].type, Vector):
                return Code(f"{self._code[node.args[0]].text}.{'xyzw'[node.attrs['position']]}")
        args = self.operands(node)
        variables = self._consume(node)
        if node.op == "var":
            return self.bind(node.name, node.type, args[0].text, mutable=True)
        if node.op == "load":
            return self._load(node, args)
        code = args[0] if node.op == "get" else self.expression(node, args)
        if node.op in ("matrix", "matrix_load"):
            return code  # These take several statements, and have declared their own variable.
        if not inlinable or len(code.text) > _LONGEST_INLINED:
            hint = node.name or (node.args[0].name if node.op == "get" else "")
            return self.bind(hint, node.type, code.text)
        if node.op == "get":
            variables.add(node.args[0])
        if variables:
            self._variables_read[node] = variables
            for variable in variables:
                self._readers.setdefault(variable, []).append(node)
        return code

    def _consume(self, node: Node) -> set[Node]:
        """Marks the inlined operands of `node` as used, and gives the variables that they read."""
        return {variable for arg in node.args for variable in self._variables_read.pop(arg, ())}

    def _settle(self, variable: Node) -> None:
        """Evaluates the waiting expressions that read a variable, which is about to change."""
        for node in self._readers.pop(variable, ()):
            if self._variables_read.pop(node, None):
                assert node.type is not None
                self._code[node] = self.bind("", node.type, self._code[node].text)

    def expression(self, node: Node, args: list[Code]) -> Code:
        """The expression that computes a node from the code of its arguments."""
        op = node.op
        if op in ("div", "rem") and node.dtype.kind == "i":
            # Neither operand is negative, and unsigned division is the quicker.
            unsigned = [self._as_unsigned(arg, code) for arg, code in zip(node.args, args, strict=True)]
            return call(self.type_name(node.dtype), self._binary(op, node.dtype, *unsigned))
        if op in _OPERATORS:
            return self._binary(op, node.args[0].dtype, *args)
        if node.type == u32 and op in ("neg", "abs"):
            return self._binary("sub", u32, self.literal(0, u32), *args) if op == "neg" else args[0]
        if op in ("neg", "not"):
            negation = "!" if node.type == boolean else "~"
            return Code(("-" if op == "neg" else negation) + args[0].within(ATOM), UNARY)
        if op in ("convert", "vector"):
            assert node.type is not None
            return call(self.type_name(node.type), *args)
        return call(self.functions[op], *args) if op in self.functions else self.special(node, args)

    def _as_unsigned(self, node: Node, code: Code) -> Code:
        if node.op == "const" and node.type == i32 and node.attrs["value"] > 0:
            return self.literal(node.attrs["value"], u32)
        return call(self.unsigned_name(node.dtype), code)

    def _binary(self, op: str, dtype: DType, left: Code, right: Code) -> Code:
        symbol, binding = _OPERATORS[op]
        if dtype == boolean:
            symbol = self.logical.get(op, symbol)
        if binding != OTHER:
            # These group from the left, so the right operand must bind more tightly.
            return Code(f"{left.within(binding)} {symbol} {right.within(binding - 1)}", binding)
        loosest = SUM if op in _COMPARISONS else UNARY
        return Code(f"{left.within(loosest)} {symbol} {right.within(loosest)}", OTHER)

    def _load(self, node: Node, args: list[Code]) -> Code:
        """Loads an item into a local. A guarded load starts as zero, and joins the run of loads under its guard."""
        buffer = node.attrs["buffer"]
        hint, item = node.name or self.buffer_names[buffer], self.read(buffer, args[0])
        if len(args) == 1:
            return self.bind(hint, buffer.item, item)
        if args[1] != self._guard:
            self._close_guard()
        name = self.names.fresh(hint)
        self._append(self.declaration(name, buffer.item, self.zero(buffer.item), mutable=True) + ";")
        self._guard = args[1]
        self._guarded.append(f"{name} = {item};")
        return Code(name)

    def _close_guard(self) -> None:
        """Prints the one `if` of a run of loads under the same guard."""
        if self._guard is None:
            return
        guard, loads = self._guard, self._guarded
        self._guard, self._guarded = None, []
        if len(loads) == 1:
            self.line(f"if ({guard.text}) {{ {loads[0]} }}")
        else:
            with self._braces(f"if ({guard.text})"):
                for load in loads:
                    self.line(load)

    @contextmanager
    def _braces(self, opening: str) -> Iterator[None]:
        """Puts the lines that are printed in the `with` between braces, after `opening`."""
        self.line(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def _statement(self, node: Node) -> None:
        """Prints a node that has no value."""
        args = self.operands(node)
        self._consume(node)
        if node.block:
            for variable in list(self._readers):
                self._settle(variable)
            with self._braces(self._opening(node, args)):
                self.block(node.body)
        elif node.op == "set":
            self._settle(node.args[0])
            self.line(f"{args[0].text} = {args[1].text};")
        elif node.op in ("break_if", "exit_if"):
            self.line(f"if ({args[0].text}) {{ {'break' if node.op == 'break_if' else 'return'}; }}")
        else:
            self.line(self.effect(node, args))

    def _opening(self, node: Node, args: list[Code]) -> str:
        """The head of an `if` or a loop, up to its brace."""
        if node.op == "if":
            return f"if ({args[0].text})"
        if node.op == "loop":
            return "for (;;)"
        counter = self.names.fresh(node.body.params[0].name or "step")
        self._code[node.body.params[0]] = Code(counter)
        start, step = self.declaration(counter, i32, args[0].text, mutable=True), self.literal(node.attrs["step"], i32)
        hint = self.rolled() if node.attrs.get("rolled") else ""
        return f"{hint}for ({start}; {counter} < {args[1].within(SUM)}; {counter} += {step.text})"

    def rolled(self) -> str:
        """The attribute that asks a driver not to unroll a loop, or nothing if the language has none."""
        return ""
