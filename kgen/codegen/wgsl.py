"""Prints the thread IR as WGSL."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from kgen.codegen import wgsl_matrices
from kgen.codegen.clike import Printer, with_element
from kgen.codegen.expressions import ATOM, UNARY, Code, call, float_bits, float_digits, integer_literal
from kgen.codegen.listing import WIDTH
from kgen.codegen.statements import FunctionPrinter
from kgen.compiler.faults import reporting_faults
from kgen.errors import CompileError
from kgen.ir.nodes import Node, walk
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, Fragment, Type, Vector, boolean, element_of, f32, i32, i64, u32
from kgen.ir.uniformity import unproven_branches

Dialect = Literal["browser", "naga"]

# The name of each builtin in WGSL, its type, and the component to take.
_THREAD = "local_invocation_index"
_BUILTINS = {
    "thread": (_THREAD, "u32", ""),
    "group_x": ("workgroup_id", "vec3u", ".x"),
    "group_y": ("workgroup_id", "vec3u", ".y"),
    "group_z": ("workgroup_id", "vec3u", ".z"),
    "groups_x": ("num_workgroups", "vec3u", ".x"),
    "lane": ("subgroup_invocation_id", "u32", ""),
    "subgroup_width": ("subgroup_size", "u32", ""),
}
_SUFFIXES = {i32: "i", u32: "u", i64: "li"}
_FROM_BITS = """\
// Infinity and NaN may not be constants.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }"""
_AGREE = """\
// Every thread passes the same value. This proves it, so that barriers may depend on it.
var<workgroup> agreed: i32;
fn agree(value: i32, thread: u32) -> i32 {
  if (thread == 0u) { agreed = value; }
  return workgroupUniformLoad(&agreed);
}"""


@reporting_faults
def print_wgsl(shader: Shader, dialect: Dialect = "browser") -> str:
    """The WGSL source of a shader.

    The "naga" dialect is for wgpu, which has i64 and atomic f32, and refuses the directives for subgroups.
    """
    if shader.addressed:
        raise CompileError("WGSL cannot pass buffers by address", remedy="Use the spirv or glsl target.")
    return _WgslPrinter(shader, dialect).module()


class _WgslPrinter(Printer):
    """A printer of one shader as WGSL."""

    functions: ClassVar[Mapping[str, str]] = {
        **{op: op for op in ("min", "max", "abs", "fma", "floor", "ceil", "trunc", "round")},
        **{op: op for op in ("sqrt", "exp", "exp2", "log", "log2", "sin", "cos")},
        "rsqrt": "inverseSqrt",
        "popcount": "countOneBits",
        "clz": "countLeadingZeros",
        "unpack_half": "unpack2x16float",
    }
    logical: ClassVar[Mapping[str, str]] = {"xor": "!="}

    def __init__(self, shader: Shader, dialect: Dialect) -> None:
        super().__init__(shader, "from_bits", "agree", "agreed", *(name for name, _, _ in _BUILTINS.values()))
        self._dialect = dialect
        self._unproven = unproven_branches(self.shader.body)
        self._needs_from_bits = False

    def module(self) -> str:
        """The whole source text. The body is printed first, since it decides which helpers are needed."""
        shader = self.shader
        builtins = (_BUILTINS[builtin] for builtin in self.builtins)
        inputs = {name: f"@builtin({name}) {name}: {type}" for name, type, _ in builtins}
        if self._unproven:
            inputs[_THREAD] = f"@builtin({_THREAD}) {_THREAD}: u32"
        helpers, main = self.helpers(), self.main(list(self._mentions_of_unused_bindings()))
        entry = f"@compute @workgroup_size({shader.threads})\nfn main({', '.join(inputs.values())}) {{"
        sections = [
            self.header([f"binding {n}" for n in range(len(shader.buffers))]),
            self._directives(),
            self._globals(),
            [_FROM_BITS] if self._needs_from_bits else [],
            [_AGREE] if self._unproven else [],
            *helpers,
            [entry, *main, "}"],
        ]
        return "\n\n".join("\n".join(section) for section in sections if section) + "\n"

    def _directives(self) -> list[str]:
        """The lines that a browser needs before a shader may use subgroups or matrices."""
        lines: list[str] = []
        shuffles = any(node.op == "shuffle" for node in self.nodes)
        if self._dialect == "browser" and (shuffles or {"lane", "subgroup_width"} & set(self.builtins)):
            lines += "enable subgroups;", "diagnostic(off, subgroup_uniformity);"
        if any(isinstance(node.type, Fragment) for node in self.nodes):
            if self._dialect != "browser":
                raise CompileError("wgpu's WGSL has no matrices that kgen can use", remedy="Use the Vulkan device.")
            lines += wgsl_matrices.DIRECTIVES
        return lines

    def _globals(self) -> list[str]:
        """The declarations of the storage buffers, the uniforms and the shared memory."""
        lines = []
        for binding, buffer in enumerate(self.shader.buffers):
            space = "storage, read" if buffer.access == "read" else "storage, read_write"
            array = f"array<{self._item_name(buffer)}>"
            lines.append(f"@group(0) @binding({binding}) var<{space}> {self.buffer_names[buffer]}: {array};")
        if self.uniform_names:
            members = [f"{name}: {self.type_name(dtype)}" for (_, dtype), name in self.uniform_names.items()]
            lines += [f"@group(0) @binding({len(self.shader.buffers)}) var<uniform> params: Params;"]
            struct = f"struct Params {{ {', '.join(members)} }}"
            lines += [struct] if len(struct) <= WIDTH else ["struct Params {", *(f"  {m}," for m in members), "}"]
        for buffer in (*self.shader.shared, *self.shader.private):
            space = "private" if buffer.access == "private" else "workgroup"
            array = f"array<{self._item_name(buffer)}, {buffer.length}>"
            lines.append(f"var<{space}> {self.buffer_names[buffer]}: {array};")
        return lines

    def _mentions_of_unused_bindings(self) -> Iterator[str]:
        """Statements that name each binding that the body does not use. An automatic pipeline layout would drop it."""
        used = {node.attrs.get("buffer") for node in self.nodes}
        for buffer in self.shader.buffers:
            if buffer not in used:
                yield f"_ = arrayLength(&{self.buffer_names[buffer]});"
        in_helpers = (node for function in self.function_names for node in walk(function.body))
        if self.uniform_names and not any(node.op == "uniform" for node in (*self.nodes, *in_helpers)):
            yield f"_ = params.{next(iter(self.uniform_names.values()))};"

    def _item_name(self, buffer: Buffer) -> str:
        name = self.type_name(buffer.item)
        return f"atomic<{name}>" if buffer.access == "atomic" else name

    def type_name(self, type: Type) -> str:
        if isinstance(type, Fragment):
            return wgsl_matrices.type_name(type)
        if isinstance(type, Vector):
            return f"vec{type.width}{'<bool>' if type.element == boolean else type.element.kind}"
        return type.name

    def unsigned_name(self, type: Type) -> str:
        return "u64" if type == i64 else self.type_name(with_element(type, u32))

    def builtin(self, name: str) -> str:
        variable, _, part = _BUILTINS[name]
        return variable + part

    def signature(self, name: str, params: Mapping[str, Type], result: Type | None) -> str:
        listed = ", ".join(f"{param}: {self.type_name(type)}" for param, type in params.items())
        return f"fn {name}({listed})" + (f" -> {self.type_name(result)}" if result else "")

    def literal(self, value: bool | int | float, dtype: DType) -> Code:
        if dtype == boolean:
            return Code("true" if value else "false")
        if dtype == f32:
            digits = float_digits(value)
            if digits is None:
                self._needs_from_bits = True
                return Code(f"from_bits({float_bits(value):#010x}u)")
            return Code(digits, UNARY if value < 0 else ATOM)
        # A bare number takes the type of what it meets, and a negative one could not be converted to u32.
        return integer_literal(value, dtype, "" if dtype == i32 and value >= 0 else _SUFFIXES[dtype])

    def declaration(self, name: str, type: Type, value: str, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {name} = {value}"

    def zero(self, type: Type) -> str:
        return f"{self.type_name(type)}()" if isinstance(type, Vector) else self.literal(0, element_of(type)).text

    def read(self, buffer: Buffer, index: Code) -> str:
        item = f"{self.buffer_names[buffer]}[{index.text}]"
        return f"atomicLoad(&{item})" if buffer.access == "atomic" else item

    def operands(self, node: Node, args: list[Code], function: FunctionPrinter) -> list[Code]:
        if node in self._unproven:
            return [self._agree(arg, code, function) for arg, code in zip(node.args, args, strict=True)]
        return args

    def _agree(self, node: Node, code: Code, function: FunctionPrinter) -> Code:
        """Passes an operand through shared memory, which proves that every thread has the same.

        Only one thread stores it, since FXC takes the same store by all for a race.
        """
        if node.op == "const":
            return code
        if node.type == boolean:
            return function.bind("common", boolean, f"agree(i32({code.text}), {_THREAD}) != 0")
        return function.bind("common", node.dtype, f"agree({code.text}, {_THREAD})")

    def expression(self, node: Node, args: list[Code]) -> Code:
        if node.op == "convert" and node.type == i64 and node.args[0].type == u32:
            # naga would extend the top bit as a sign.
            args = [call("u64", *args)]
        return super().expression(node, args)

    def special(self, node: Node, args: list[Code]) -> Code:
        match node.op:
            case "select":
                return call("select", *reversed(self.widened(node, args)[1:]), args[0])
            case "bitcast":
                assert node.type is not None
                return call(f"bitcast<{self.type_name(node.type)}>", *args)
            case "pack_half":
                return call("pack2x16float", call("vec2f", *args))
            case "matrix_multiply" | "extract":
                return Code(self._matrix_op(node, args))
            case "shuffle":
                return call("subgroupShuffleXor", args[0], self.literal(node.attrs["mask"], u32))
            case "fetch":
                return Code(self.effect(node, args).removesuffix(";"))
            case "exchange":
                item = Code(f"&{self.buffer_names[node.attrs['buffer']]}[{args[0].text}]")
                return Code(call("atomicCompareExchangeWeak", item, *args[1:]).text + ".exchanged")
        raise CompileError(f"WGSL has no {node.op} operation", remedy="Use the spirv or glsl target.")

    def on_vectors(self, node: Node, op: str, args: list[Code]) -> Code:
        assert node.args[0].type is not None
        return self.binary(op, element_of(node.args[0].type), *args)

    def fragment(self, node: Node, args: list[Code], function: FunctionPrinter, hint: str) -> Code:
        assert node.type is not None
        return function.bind(hint, node.type, self._matrix_op(node, args))

    def _matrix_op(self, node: Node, args: list[Code]) -> str:
        array = self.buffer_names[node.attrs["buffer"]] if "buffer" in node.attrs else ""
        return wgsl_matrices.expression(node, [arg.text for arg in args], array)

    def effect(self, node: Node, args: list[Code]) -> str:
        if node.op == "matrix_store":
            return self._matrix_op(node, args) + ";"
        if node.op == "barrier":
            return "storageBarrier(); workgroupBarrier();" if node.attrs.get("storage") else "workgroupBarrier();"
        buffer = node.attrs["buffer"]
        item = f"{self.buffer_names[buffer]}[{args[0].text}]"
        if buffer.access != "atomic":
            return f"{item} = {args[1].text};"
        function = "atomicStore" if node.op == "store" else f"atomic{node.attrs['kind'].title()}"
        return f"{function}(&{item}, {args[1].text});"
