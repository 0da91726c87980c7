"""What the WGSL and GLSL printers share: the header, the helper functions, and expressions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar

from kgen.codegen.expressions import ATOM, COMPARISONS, OPERATORS, OTHER, SUM, UNARY, Code, call
from kgen.codegen.listing import function_text
from kgen.codegen.names import Identifiers, comment
from kgen.codegen.statements import FunctionPrinter
from kgen.codegen.tidy import tidy
from kgen.codegen.tidy.functions import Function
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, Type, Vector, boolean, element_of, i32, u32

_MIRRORED = {"lt": "gt", "le": "ge"}
_BUILTIN_NAMES = {"group_z": "zero"}
"""What a builtin is called, where that is not its own name."""


def _called(body: Block, seen: set[Function]) -> Iterator[Function]:
    """The functions that a body needs, each after those that it calls."""
    for node in walk(body):
        if (function := node.attrs.get("function")) and function not in seen:
            seen.add(function)
            yield from _called(function.body, seen)
            yield function


def with_element(type: Type | None, element: DType) -> Type:
    """A scalar or vector type of the same width, with other elements."""
    return Vector(element, type.width) if isinstance(type, Vector) else element


class Printer(ABC):
    """A printer of one shader, in a language with C's syntax.

    Subclasses spell types, declarations and the ops that the languages name differently.
    """

    functions: ClassVar[Mapping[str, str]]
    """The ops that are a plain call."""
    logical: ClassVar[Mapping[str, str]]
    """The operators for bools."""

    def __init__(self, shader: Shader, *own_names: str) -> None:
        """`own_names` are identifiers that the subclass prints itself, which no value may take."""
        self.shader = shader = tidy(shader)
        self.nodes = list(walk(shader.body))
        self.names = Identifiers("params", "Params", *own_names)
        buffers = (*shader.buffers, *shader.shared, *shader.private)
        self.buffer_names = {buffer: self.names.fresh(buffer.name) for buffer in buffers}
        members = Identifiers(*(self.buffer_names[buffer] for buffer in shader.buffers))
        self.uniform_names = {(u.name, u.dtype): members.fresh(u.name) for u in shader.uniforms}
        self.function_names = {f: self.names.for_function(f.name, str(f.type)) for f in _called(shader.body, set())}
        self.builtins = sorted({node.attrs["name"] for node in self.nodes if node.op == "builtin"})
        self._builtin_code: dict[str, Code] = {}

    @abstractmethod
    def type_name(self, type: Type) -> str:
        """The language's name for a type."""

    @abstractmethod
    def literal(self, value: bool | int | float, dtype: DType) -> Code:
        """A constant."""

    @abstractmethod
    def builtin(self, name: str) -> str:
        """The expression for a builtin, as a u32."""

    @abstractmethod
    def declaration(self, name: str, type: Type, value: str, mutable: bool) -> str:
        """The declaration of a local with its initial value, less the semicolon."""

    @abstractmethod
    def signature(self, name: str, params: Mapping[str, Type], result: Type | None) -> str:
        """The head of a function, up to its brace."""

    @abstractmethod
    def zero(self, type: Type) -> str:
        """The zero of a scalar or vector type."""

    @abstractmethod
    def unsigned_name(self, type: Type) -> str:
        """The name of the unsigned type that is as wide as a signed one."""

    @abstractmethod
    def read(self, buffer: Buffer, index: Code) -> str:
        """The expression that loads an item of a buffer."""

    @abstractmethod
    def special(self, node: Node, args: list[Code]) -> Code:
        """The expression for an op that is neither an operator nor in `functions`."""

    @abstractmethod
    def on_vectors(self, node: Node, op: str, args: list[Code]) -> Code:
        """The expression for a comparison, a shift or a bitwise op whose result is a vector."""

    @abstractmethod
    def fragment(self, node: Node, args: list[Code], function: FunctionPrinter, hint: str) -> Code:
        """Prints the statements that make or load a fragment, and gives its name."""

    @abstractmethod
    def effect(self, node: Node, args: list[Code]) -> str:
        """The statement for a store, an atomic or a barrier."""

    def operands(self, node: Node, args: list[Code], function: FunctionPrinter) -> list[Code]:
        """The code for a node's arguments, after any statements that the language needs first."""
        return args

    def rolled(self) -> str:
        """The attribute that asks a driver not to unroll a loop, or nothing if the language has none."""
        return ""

    def header(self, places: list[str]) -> list[str]:
        """The comment lines that describe the shader and its buffers. `places` says where each buffer is bound."""
        shader = self.shader
        lines = [f"{shader.name}: generated by kgen, {shader.threads} threads a workgroup."]
        lines += (note for note in shader.notes if note != f"{shader.threads} threads")
        for place, buffer in zip(places, shader.buffers, strict=True):
            note = f": {buffer.note}" if buffer.note else ""
            lines.append(f"{place}: {self.buffer_names[buffer]} ({buffer.access}){note}")
        if shader.uniforms:
            place = "after the addresses" if shader.addressed else f"binding {len(shader.buffers)}"
            lines.append(f"{place}: params (uniform): {', '.join(self.uniform_names.values())}")
        return [comment(line) for line in lines]

    def helpers(self) -> list[list[str]]:
        """The text of the functions that the shader calls, in sections. Those of one line join the section before."""
        texts = {}
        for function, name in self.function_names.items():
            # A local may hide a buffer that the function does not use.
            is_pure = not any("buffer" in node.attrs for node in walk(function.body))
            body = FunctionPrinter(self, function.body, self.names.inner(self.buffer_names.values() if is_pure else ()))
            params = {body.code(param).text: param.type for param in function.body.params if param.type}
            texts[function] = function_text(self.signature(name, params, function.type), body.lines())
        # The long functions that call no others can go first, so that fewer of them stand among the short ones.
        leading = [f for f, lines in texts.items() if len(lines) > 1 and not any(_called(f.body, set()))]
        sections: list[list[str]] = []
        for function in dict.fromkeys([*leading, *texts]):
            if not sections or len(texts[function]) > 1:
                sections.append([])
            sections[-1] += [comment(function.summary)] if function.summary else []
            sections[-1] += texts[function]
        return sections

    def main(self, opening: list[str]) -> list[str]:
        """The lines of the entry point's body, which start with `opening`."""
        body = FunctionPrinter(self, self.shader.body, self.names.inner())
        uses = [arg.attrs["name"] for node in self.nodes for arg in node.args if arg.op == "builtin"]
        for builtin in self.builtins:
            code = call(self.type_name(i32), Code(self.builtin(builtin)))
            if uses.count(builtin) > 1:
                code = body.bind(_BUILTIN_NAMES.get(builtin, builtin), i32, code.text)
            self._builtin_code[builtin] = code
        for line in opening:
            body.line(line)
        return body.lines()

    def leaf(self, node: Node) -> Code | None:
        """The code of a constant, a uniform or a builtin, which is written at each use. None for any other node."""
        match node.op:
            case "const":
                return self.literal(node.attrs["value"], node.dtype)
            case "uniform":
                return Code(f"params.{self.uniform_names[node.attrs['name'], node.dtype]}")
            case "builtin":
                return self._builtin_code[node.attrs["name"]]
            case "vector" if all(arg.op == "const" for arg in node.args):
                return self._vector(node, [self.literal(arg.attrs["value"], arg.dtype) for arg in node.args])
        return None

    def expression(self, node: Node, args: list[Code]) -> Code:
        """The expression that computes a node from the code of its arguments."""
        assert node.type is not None
        match node.op:
            case "get":
                return args[0]
            case "load":
                return Code(self.read(node.attrs["buffer"], args[0]))
            case "call" | "gather":
                return self.helper_call(node, args)
            case "vector":
                return self._vector(node, args)
            case "convert":
                return call(self.type_name(node.type), *args)
            case "neg" | "abs" if element_of(node.type) == u32:
                return self.binary("sub", u32, self.literal(0, u32), *args) if node.op == "neg" else args[0]
            case "neg" | "not":
                negation = "!" if element_of(node.type) == boolean else "~"
                return Code(("-" if node.op == "neg" else negation) + args[0].within(ATOM), UNARY)
        if node.op in OPERATORS:
            return self._operator(node, args)
        if node.op in self.functions:
            return call(self.functions[node.op], *(args if node.op == "unpack_half" else self.widened(node, args)))
        return self.special(node, args)

    def helper_call(self, node: Node, args: list[Code]) -> Code:
        """The call of a node's function."""
        return call(self.function_names[node.attrs["function"]], *args)

    def _vector(self, node: Node, args: list[Code]) -> Code:
        assert node.type is not None
        return call(self.type_name(node.type), *(args[:1] if len(set(args)) == 1 else args))

    def widened(self, node: Node, args: list[Code]) -> list[Code]:
        """The arguments of an op that needs all to be vectors if its result is one."""
        if not isinstance(node.type, Vector):
            return args
        return [
            code if isinstance(arg.type, Vector) else call(self.type_name(with_element(node.type, arg.dtype)), code)
            for arg, code in zip(node.args, args, strict=True)
        ]

    def _operator(self, node: Node, args: list[Code]) -> Code:
        assert node.type is not None and node.args[0].type is not None
        op, dtype = node.op, element_of(node.args[0].type)
        if op in ("div", "rem") and dtype.kind == "i":
            # Neither operand is negative, and unsigned division is the quicker.
            unsigned = [self._as_unsigned(arg, code) for arg, code in zip(node.args, args, strict=True)]
            return call(self.type_name(node.type), self.binary(op, dtype, *unsigned))
        if op == "lt" and node.type == boolean and dtype == i32 and node.args[0].attrs.get("value") == -1:
            return self.binary("ge", dtype, args[1], self.literal(0, i32))
        is_vector = isinstance(node.type, Vector) and OPERATORS[op][1] == OTHER
        if is_vector:
            args = self.widened(node, args)
        if op in _MIRRORED and node.args[0].op in ("const", "uniform") and node.args[1].op != "const":
            op, args = _MIRRORED[op], args[::-1]
        return self.on_vectors(node, op, args) if is_vector else self.binary(op, dtype, *args)

    def _as_unsigned(self, node: Node, code: Code) -> Code:
        assert node.type is not None
        if node.op == "const" and node.type == i32 and node.attrs["value"] > 0:
            return self.literal(node.attrs["value"], u32)
        return call(self.unsigned_name(node.type), code)

    def binary(self, op: str, dtype: DType, left: Code, right: Code) -> Code:
        """Two operands of the type `dtype`, or vectors of it, with an operator between them."""
        symbol, binding = OPERATORS[op]
        if dtype == boolean:
            symbol = self.logical.get(op, symbol)
        if binding != OTHER:
            # These group from the left, so the right operand must bind more tightly.
            return Code(f"{left.within(binding)} {symbol} {right.within(binding - 1)}", binding)
        loosest = SUM if op in COMPARISONS else UNARY
        return Code(f"{left.within(loosest)} {symbol} {right.within(loosest)}", OTHER)
