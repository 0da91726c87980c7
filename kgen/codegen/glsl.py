"""Prints the thread IR as GLSL 4.50 for Vulkan. It needs of a device what the same shader's SPIR-V does."""

from collections.abc import Mapping
from typing import ClassVar

from kgen.codegen.analysis import coherent_buffers
from kgen.codegen.clike import Printer, with_element
from kgen.codegen.expressions import ATOM, OTHER, SUM, UNARY, Code, call, float_bits, float_digits, integer_literal
from kgen.codegen.spirv.spec import Capability, Mode
from kgen.codegen.statements import FunctionPrinter
from kgen.compiler.faults import reporting_faults
from kgen.ir.nodes import Node
from kgen.ir.thread import PUSH_CONSTANT_BYTES, Buffer, Shader, moves_part, parameter_layout
from kgen.ir.types import DType, Fragment, Type, Vector, bf16, boolean, element_of, f16, f32, i8, i32, i64, u8, u32

_BUILTINS = {
    "thread": "gl_LocalInvocationIndex",
    "group_x": "gl_WorkGroupID.x",
    "group_y": "gl_WorkGroupID.y",
    "group_z": "gl_WorkGroupID.z",
    "groups_x": "gl_NumWorkGroups.x",
    "lane": "gl_SubgroupInvocationID",
    "subgroup_width": "gl_SubgroupSize",
}
_SCALARS = {f32: "float", i32: "int", u32: "uint", i64: "int64_t", boolean: "bool"}
_ELEMENTS = {f16: "float16_t", bf16: "bfloat16_t", i8: "int8_t", u8: "uint8_t"}
_VECTORS = {f32: "vec", i32: "ivec", u32: "uvec", boolean: "bvec"}
_VECTOR_COMPARISONS = {
    "lt": "lessThan",
    "le": "lessThanEqual",
    "gt": "greaterThan",
    "ge": "greaterThanEqual",
    "eq": "equal",
    "ne": "notEqual",
}
_MATRIX_USES = {"a": "gl_MatrixUseA", "b": "gl_MatrixUseB", "c": "gl_MatrixUseAccumulator"}
_SUFFIXES = {i32: "", u32: "u", i64: "l"}
_BITCASTS = {
    (f32, i32): "floatBitsToInt",
    (f32, u32): "floatBitsToUint",
    (i32, f32): "intBitsToFloat",
    (u32, f32): "uintBitsToFloat",
}
_TYPE_EXTENSIONS = {
    i64: "GL_EXT_shader_explicit_arithmetic_types_int64",
    f16: "GL_EXT_shader_explicit_arithmetic_types_float16",
    bf16: "GL_EXT_bfloat16",
    i8: "GL_EXT_shader_explicit_arithmetic_types_int8",
    u8: "GL_EXT_shader_explicit_arithmetic_types_int8",
}
_ROUND_TO_EVEN = f"""\
// Conversions to f16 round to nearest even.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [{Capability.RoundingModeRTE}], \
{Mode.RoundingModeRTE}, 16);"""


@reporting_faults
def print_glsl(shader: Shader) -> str:
    """The GLSL source of a shader."""
    return _GlslPrinter(shader).module()


def _qualifiers(buffer: Buffer, coherent: set[Buffer]) -> str:
    """The memory qualifiers of a storage buffer, each with a space after it."""
    if buffer.access == "read":
        return "readonly restrict "
    return "coherent " if buffer in coherent else ""


class _GlslPrinter(Printer):
    """A printer of one shader as GLSL. It notes each extension as it prints something that needs one."""

    functions: ClassVar[Mapping[str, str]] = {
        **{op: op for op in ("min", "max", "abs", "fma", "floor", "ceil", "trunc")},
        **{op: op for op in ("sqrt", "exp", "exp2", "log", "log2", "sin", "cos")},
        "round": "roundEven",
        "rsqrt": "inversesqrt",
        "unpack_half": "unpackHalf2x16",
        "matrix_multiply": "coopMatMulAdd",
    }
    logical: ClassVar[Mapping[str, str]] = {"and": "&&", "or": "||", "xor": "!="}

    def __init__(self, shader: Shader) -> None:
        super().__init__(shader, "Push")
        self._extensions: set[str] = set()
        self._rounds_halves = False
        self._block_names = {b: self.names.fresh(f"{self.buffer_names[b]}_memory") for b in shader.buffers}
        # A load or store of one or two bytes sees its buffer through a reference type of that size.
        parts = dict.fromkeys((n.attrs["buffer"], n.attrs["size"]) for n in self.nodes if moves_part(n))
        self._part_names = {(b, size): self.names.fresh(f"{self.buffer_names[b]}_part") for b, size in parts}

    def module(self) -> str:
        """The whole source text. The directives are worked out last, once the extensions are known."""
        shader = self.shader
        declarations = [*self._buffers(), *self._parameters()]
        for buffer in (*shader.shared, *shader.private):
            array = f"{self.type_name(buffer.item)} {self.buffer_names[buffer]}[{buffer.length}];"
            declarations.append(array if buffer.access == "private" else f"shared {array}")
        helpers, main = self.helpers(), self.main([])
        place = "address" if shader.addressed else "binding"
        sections = [
            ["#version 450", *self.header([f"{place} {n}" for n in range(len(shader.buffers))])],
            self._directives(),
            [f"layout(local_size_x = {shader.threads}) in;", *declarations],
            *helpers,
            ["void main() {", *main, "}"],
        ]
        return "\n\n".join("\n".join(section) for section in sections if section) + "\n"

    def _directives(self) -> list[str]:
        """The extensions, pragmas and execution modes that the printed code needs."""
        if {"lane", "subgroup_width"} & set(self.builtins):
            self._extensions.add("GL_KHR_shader_subgroup_basic")
        if self._rounds_halves:
            self._extensions |= {"GL_EXT_spirv_intrinsics", _TYPE_EXTENSIONS[f16]}
        lines = [f"#extension {name} : require" for name in sorted(self._extensions)]
        if "GL_KHR_cooperative_matrix" in self._extensions:
            lines.append("#pragma use_vulkan_memory_model")
        if self._rounds_halves:
            lines.append(_ROUND_TO_EVEN)
        return lines

    def _buffers(self) -> list[str]:
        """The declarations of the storage buffers: bindings, or reference types if the shader is addressed."""
        lines, coherent = [], coherent_buffers(self.shader, self.nodes)
        for binding, buffer in enumerate(self.shader.buffers):
            block = f"{_qualifiers(buffer, coherent)}buffer {self._block_names[buffer]}"
            item = self.type_name(buffer.item)
            if buffer.access == "atomic" and buffer.element == f32:
                self._extensions.add("GL_EXT_shader_atomic_float")
            if self.shader.addressed:
                self._extensions |= {"GL_EXT_buffer_reference", _TYPE_EXTENSIONS[i64]}
                layout = f"std430, buffer_reference, buffer_reference_align = {buffer.item_bytes}"
                lines.append(f"layout({layout}) {block} {{ {item} item; }};")
            else:
                lines.append(
                    f"layout(std430, binding = {binding}) {block} {{ {item} {self.buffer_names[buffer]}[]; }};"
                )
        for (buffer, size), name in self._part_names.items():
            bits, qualifiers = 8 * size, _qualifiers(buffer, coherent)
            self._extensions |= {
                f"GL_EXT_shader_{bits}bit_storage",
                f"GL_EXT_shader_explicit_arithmetic_types_int{bits}",
            }
            layout = f"std430, buffer_reference, buffer_reference_align = {size}"
            lines.append(f"layout({layout}) {qualifiers}buffer {name} {{ uint{bits}_t item; }};")
        return lines

    def _parameters(self) -> list[str]:
        """The declaration of `params`, which is laid out as `parameter_layout` says."""
        shader = self.shader
        members = [f"  uint64_t {self.buffer_names[buffer]};" for buffer in shader.buffers if shader.addressed]
        members += [f"  {self.type_name(dtype)} {name};" for (_, dtype), name in self.uniform_names.items()]
        if not members:
            return []
        if not shader.addressed:
            return [f"layout(std140, binding = {len(shader.buffers)}) uniform Params {{", *members, "} params;"]
        if parameter_layout(shader)[1] <= PUSH_CONSTANT_BYTES:
            return ["layout(push_constant) uniform Params {", *members, "} params;"]
        self._extensions.add("GL_EXT_buffer_reference")
        opening = "layout(std430, buffer_reference, buffer_reference_align = 8) readonly restrict buffer Params {"
        return [opening, *members, "};", "layout(push_constant) uniform Push { Params params; };"]

    def type_name(self, type: Type) -> str:
        if isinstance(type, Vector):
            return f"{_VECTORS[type.element]}{type.width}"
        if isinstance(type, Fragment):
            self._extensions |= {"GL_KHR_cooperative_matrix", "GL_KHR_memory_scope_semantics"}
            shape = f"gl_ScopeSubgroup, {type.rows}, {type.columns}, {_MATRIX_USES[type.use]}"
            return f"coopmat<{self.type_name(type.element)}, {shape}>"
        if type in _TYPE_EXTENSIONS:
            self._extensions.add(_TYPE_EXTENSIONS[type])
        return _SCALARS.get(type) or _ELEMENTS[type]

    def unsigned_name(self, type: Type) -> str:
        return self.type_name(with_element(type, u32)) if isinstance(type, Vector) else "u" + self.type_name(type)

    def builtin(self, name: str) -> str:
        return _BUILTINS[name]

    def signature(self, name: str, params: Mapping[str, Type], result: Type | None) -> str:
        listed = ", ".join(f"{self.type_name(type)} {param}" for param, type in params.items())
        return f"{self.type_name(result) if result else 'void'} {name}({listed})"

    def literal(self, value: bool | int | float, dtype: DType) -> Code:
        if dtype == boolean:
            return Code("true" if value else "false")
        if dtype == f32:
            digits = float_digits(value)
            if digits is None:
                return Code(f"uintBitsToFloat({float_bits(value):#010x}u)")
            return Code(digits, UNARY if value < 0 else ATOM)
        if dtype == i64:
            self._extensions.add(_TYPE_EXTENSIONS[i64])
        return integer_literal(value, dtype, _SUFFIXES[dtype])

    def declaration(self, name: str, type: Type, value: str, mutable: bool) -> str:
        return f"{self.type_name(type)} {name} = {value}"

    def rolled(self) -> str:
        self._extensions.add("GL_EXT_control_flow_attributes")
        return "[[dont_unroll]] "

    def zero(self, type: Type) -> str:
        return f"{self.type_name(type)}(0)"

    def _item(self, buffer: Buffer, index: Code) -> Code:
        """The place of an item, which may be read or assigned to."""
        name = self.buffer_names[buffer]
        if buffer.length is not None or not self.shader.addressed:
            return Code(f"{name}[{index.text}]")
        # A subscript may compute its offset in 32 bits, and so reach only 4 GiB.
        offset = f"uint64_t({index.text}) * {buffer.item_bytes}ul"
        return Code(f"{self._block_names[buffer]}(params.{name} + {offset}).item")

    def _part(self, node: Node, index: Code) -> str:
        """The place of the one or two bytes that a node loads or stores."""
        buffer, size = node.attrs["buffer"], node.attrs["size"]
        address = f"params.{self.buffer_names[buffer]} + uint64_t({index.text}) * {size}ul"
        return f"{self._part_names[buffer, size]}({address}).item"

    def read(self, buffer: Buffer, index: Code) -> str:
        item = self._item(buffer, index)
        if buffer.access != "atomic":
            return item.text
        # An update that changes nothing stands in for an atomic load.
        if buffer.element == f32:
            return call("atomicAdd", item, self.literal(-0.0, f32)).text
        return call("atomicOr", item, self.literal(0, buffer.element)).text

    def expression(self, node: Node, args: list[Code]) -> Code:
        if node.op == "not" and isinstance(node.type, Vector) and node.type.element == boolean:
            return call("not", *args)
        if moves_part(node):
            return Code(f"uint({self._part(node, args[0])})")
        return super().expression(node, args)

    def on_vectors(self, node: Node, op: str, args: list[Code]) -> Code:
        assert node.type is not None
        if op in _VECTOR_COMPARISONS:
            return call(_VECTOR_COMPARISONS[op], *args)
        if element_of(node.type) != boolean:
            return self.binary(op, element_of(node.type), *args)
        # GLSL has no logical operators for vectors.
        if op == "xor":
            return call("notEqual", *args)
        fixed = call(self.type_name(node.type), self.literal(op == "or", boolean))
        return call("mix", fixed, args[1], args[0]) if op == "and" else call("mix", args[1], fixed, args[0])

    def special(self, node: Node, args: list[Code]) -> Code:
        assert node.type is not None and node.args[0].type is not None
        match node.op:
            case "select" if isinstance(node.args[0].type, Vector):
                return call("mix", *reversed(self.widened(node, args)))
            case "select":
                parts = args[0], *self.widened(node, args)[1:]
                return Code("{} ? {} : {}".format(*(part.within(SUM) for part in parts)), OTHER)
            case "bitcast":
                elements = element_of(node.args[0].type), element_of(node.type)
                return call(_BITCASTS.get(elements) or self.type_name(node.type), *args)
            case "popcount":
                return call("uint", call("bitCount", *args))
            case "clz":
                return Code(f"uint(31 - findMSB({args[0].text}))")
            case "pack_half":
                self._rounds_halves = True
                return call("packFloat2x16", call("f16vec2", call("vec2", *args)))
            case "shuffle":
                self._extensions.add("GL_KHR_shader_subgroup_shuffle")
                return call("subgroupShuffleXor", args[0], self.literal(node.attrs["mask"], u32))
            case "fetch":
                return Code(self.effect(node, args).removesuffix(";"))
            case "exchange":
                found = call("atomicCompSwap", self._item(node.attrs["buffer"], args[0]), *args[1:])
                return Code(f"{found.text} == {args[1].within(SUM)}", OTHER)
        assert node.op == "extract"
        return Code(f"{self.type_name(node.dtype)}({args[0].text}[{node.attrs['position']}])")

    def fragment(self, node: Node, args: list[Code], function: FunctionPrinter, hint: str) -> Code:
        if node.op == "matrix":
            return self._build_matrix(node, args, function, hint)
        assert node.type is not None
        name, buffer, (index,) = function.names.fresh(hint), self.buffer_names[node.attrs["buffer"]], args
        layout = f"gl_CooperativeMatrixLayout{'Column' if node.attrs['transposed'] else 'Row'}Major"
        function.line(f"{self.type_name(node.type)} {name};")
        function.line(f"coopMatLoad({name}, {buffer}, uint({index.text}), {node.attrs['stride']}u, {layout});")
        return Code(name)

    def _build_matrix(self, node: Node, args: list[Code], function: FunctionPrinter, hint: str) -> Code:
        """Prints a `matrix`: a fragment full of the first element, then each element that differs from it."""
        assert isinstance(node.type, Fragment)
        element, elements = node.type.element, []
        if element == f16:
            self._rounds_halves = True
        for arg, code in zip(node.args, args, strict=True):
            if element in (f16, bf16) and arg.op == "const" and arg.attrs["value"]:
                # glslang would narrow the constant itself, toward zero.
                code = function.bind("constant", f32, code.text)
            elements.append(code if element == arg.type else call(self.type_name(element), code))
        matrix = function.bind(hint, node.type, call(self.type_name(node.type), elements[0]).text)
        for position, arg in enumerate(node.args):
            if arg is not node.args[0]:
                function.line(f"{matrix.text}[{position}] = {elements[position].text};")
        return matrix

    def effect(self, node: Node, args: list[Code]) -> str:
        if node.op == "barrier":
            return "groupMemoryBarrier(); barrier();" if node.attrs.get("storage") else "barrier();"
        if node.op == "matrix_store":
            place = f"{self.buffer_names[node.attrs['buffer']]}, uint({args[0].text}), {node.attrs['stride']}u"
            return f"coopMatStore({args[1].text}, {place}, gl_CooperativeMatrixLayoutRowMajor);"
        if node.op == "store_part":
            return f"{self._part(node, args[0])} = uint{8 * node.attrs['size']}_t({args[1].text});"
        item = self._item(node.attrs["buffer"], args[0]).text
        if node.attrs["buffer"].access != "atomic":
            return f"{item} = {args[1].text};"
        # An exchange whose result is dropped stands in for an atomic store.
        function = "atomicExchange" if node.op == "store" else f"atomic{node.attrs['kind'].title()}"
        return f"{function}({item}, {args[1].text});"
