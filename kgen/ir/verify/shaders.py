"""The rules of the thread IR. Those that depend on values or on a target are the simulator's to check."""

from __future__ import annotations

from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import DType, Fragment, Type, Vector, boolean, carrier, f32, i32, i64, u32
from kgen.ir.verify.structure import ANY_NUMBER, Form, Verifier

_WORDS, _INTEGERS = (f32, i32, u32), (i32, u32, i64)
_NUMBERS = (f32, *_INTEGERS)
_SCALARS = (*_NUMBERS, boolean)
_ATOMIC_KINDS = ("add", "min", "max", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "eq", "ne")

# Ops whose operands share one type: how many they take, and what it may be.
_ALIKE: dict[str, tuple[int, tuple[DType, ...]]] = {
    op: (arity, types)
    for ops, arity, types in (
        ("add sub mul div min max lt le", 2, _NUMBERS),
        ("neg abs", 1, _NUMBERS),
        ("rem", 2, _INTEGERS),
        ("eq ne", 2, _SCALARS),
        ("and or xor", 2, (*_INTEGERS, boolean)),
        ("not", 1, (*_INTEGERS, boolean)),
        ("fma", 3, (f32,)),
        ("floor ceil trunc round sqrt rsqrt exp exp2 log log2 sin cos", 1, (f32,)),
        ("popcount clz", 1, (u32,)),
    )
    for op in ops.split()
}
# Ops of fixed types: those of the arguments, and of the result.
_FIXED: dict[str, tuple[list[DType], Type | None]] = {
    "builtin": ([], i32),
    "unpack_half": ([u32], Vector(f32, 2)),
    "pack_half": ([f32, f32], u32),
    "if": ([boolean], None),
    "for": ([i32, i32], None),
    "loop": ([], None),
    "break_if": ([boolean], None),
    "exit_if": ([boolean], None),
    "barrier": ([], None),
}
_FORMS = {op: Form(arity) for op, (arity, _) in _ALIKE.items()} | {
    "const": Form(0, {"value": int | float}),
    "uniform": Form(0, {"name": str}),
    "builtin": Form(0, {"name": ("thread", "group_x", "group_y", "group_z", "groups_x", "lane", "subgroup_width")}),
    "shl": Form(2),
    "shr": Form(2),
    "select": Form(3),
    "convert": Form(1),
    "bitcast": Form(1),
    "unpack_half": Form(1),
    "pack_half": Form(2),
    "vector": Form(ANY_NUMBER),
    "extract": Form(1, {"position": int}),
    "var": Form(1),
    "get": Form(1),
    "set": Form(2, typed=False),
    "load": Form(range(1, 3), {"buffer": Buffer, "size": (1, 2, None)}),
    "store": Form(2, {"buffer": Buffer}, typed=False),
    "store_part": Form(2, {"buffer": Buffer, "size": (1, 2)}, typed=False),
    "atomic": Form(2, {"buffer": Buffer, "kind": _ATOMIC_KINDS}, typed=False),
    "fetch": Form(2, {"buffer": Buffer, "kind": (*_ATOMIC_KINDS, "exchange")}),
    "exchange": Form(3, {"buffer": Buffer}),
    "if": Form(1, typed=False, block=True),
    "for": Form(2, {"step": int, "rolled": bool | None}, typed=False, block=True),
    "loop": Form(0, typed=False, block=True),
    "break_if": Form(1, typed=False),
    "exit_if": Form(1, typed=False),
    "barrier": Form(0, {"storage": bool | None}, typed=False),
    "shuffle": Form(1, {"mask": int}),
    "matrix_load": Form(1, {"buffer": Buffer, "stride": int, "transposed": bool}),
    "matrix_store": Form(2, {"buffer": Buffer, "stride": int}, typed=False),
    "matrix": Form(ANY_NUMBER),
    "matrix_multiply": Form(3),
}


def verify_shader(shader: Shader) -> None:
    """Raises a CompileError at the first rule of the thread IR that a shader breaks."""
    _ShaderVerifier(shader).check_body(shader.body)


class _ShaderVerifier(Verifier):
    """Checks the nodes of one shader against the rules of the thread IR."""

    def __init__(self, shader: Shader) -> None:
        super().__init__(f"shader {shader.name}", _FORMS)
        listed = [*shader.buffers, *shader.shared, *shader.private]
        self._shader, self._buffers, self._uniforms = shader, set(listed), set(shader.uniforms)
        self.require(shader.threads > 0, "it has no threads")
        self.require(len(self._buffers) == len(listed), "a buffer is listed twice")
        self.require(len(self._uniforms) == len(shader.uniforms), "a uniform is listed twice")
        self.require(all(u.dtype in _NUMBERS for u in shader.uniforms), "a uniform is f32, i32, u32 or i64")
        self.require(all(b.length is None for b in shader.buffers), "a storage buffer has no length")
        self.require(all((b.length or 0) > 0 for b in shader.shared), "a shared buffer has a length")
        self.require(all((b.length or 0) > 0 for b in shader.private), "a private buffer has a length")
        is_marked = all((b.access == "private") == (b in shader.private) for b in listed)
        self.require(is_marked, "the private buffers, and no others, have the access private")
        for buffer in self._buffers:
            atomic_items = (i32, u32) if buffer.length else _WORDS
            valid = buffer.item in atomic_items if buffer.access == "atomic" else self._is_valid(buffer.item)
            self.require(valid and buffer.element != boolean, f"{buffer.name} cannot hold {buffer.item}")

    def _is_valid(self, type: Type) -> bool:
        if isinstance(type, Fragment):
            return min(type.rows, type.columns, type.length) > 0 and type.use in ("a", "b", "c")
        return type.element in _WORDS and type.width in (2, 4) if isinstance(type, Vector) else type in _SCALARS

    def check(self, node: Node) -> None:
        op, args = node.op, node.args
        self.require(node.type is None or self._is_valid(node.type), f"{node.type} is no type of the thread IR")
        self.require(not node.axes, "it has axes")
        variables = [n for n, arg in enumerate(args) if arg.op == "var"]
        expected = [0] if op in ("get", "set") else []
        self.require(variables == expected, "get and set take a var first, and no other op does")
        if isinstance(node.type, Fragment):
            width = node.type.rows * node.type.columns // node.type.length
            self.require(self._shader.subgroup_width == width, f"the shader's subgroup width must be {width}")
        if op in _FIXED:
            self.require_types(args, _FIXED[op][0])
            self.require_type(_FIXED[op][1])
            self._check_control(node)
        elif op in _ALIKE:
            self.require(args[0].type in _ALIKE[op][1], f"it cannot take {args[0].type}")
            self.require_types(args, [args[0].type] * len(args))
            self.require_type(boolean if op in _COMPARISONS else args[0].type)
        elif "buffer" in _FORMS[op].attrs:
            self._check_access(node, node.attrs["buffer"])
        else:
            self._check_value(node)

    def _check_control(self, node: Node) -> None:
        if node.block:
            self.require_types(node.block.params, [i32] if node.op == "for" else [], "its parameters")
            self.require(not node.block.results, "its block has no results")
        if node.op == "for":
            self.require(0 < node.attrs["step"] < 2**31, "its step must be a positive i32")
        elif node.op == "loop":
            self.require(any(inner.op == "break_if" for inner in node.body.nodes), "it has no break_if")
        elif node.op == "break_if":
            self.require(self.around and self.around[-1].op == "loop", "it stands only directly in a loop")
        elif node.op == "exit_if":
            self.require(not self.around, "it stands only at the top level")

    def _check_access(self, node: Node, buffer: Buffer) -> None:
        op = node.op
        self.require(buffer in self._buffers, f"{buffer.name} is not one of the shader's buffers")
        if op == "load":
            self.require_types(node.args, [i32, boolean][: len(node.args)])
            self.require_type(u32 if "size" in node.attrs else buffer.item)
            has_parts = buffer.access == "read" and buffer.element == u32 and self._shader.addressed
            self.require(has_parts or "size" not in node.attrs, "it needs a read buffer of u32, with an address")
        elif op == "store_part":
            self.require_types(node.args, [i32, u32])
            is_stored = buffer.length is None and buffer.access == "write" and buffer.element == u32
            self.require(is_stored and self._shader.addressed, "it needs a written buffer of u32, with an address")
        elif op == "matrix_store":
            self.require_types(node.args[:1], [i32])
            total = node.args[1].type
            self.require(isinstance(total, Fragment) and total.use == "c", "it stores a fragment of totals")
            self.require(node.attrs["stride"] > 0, "it needs a stride")
            self.require(buffer.length and buffer.access == "write", "it writes a shared buffer that is not atomic")
        elif op == "matrix_load":
            self.require_types(node.args, [i32])
            self.require(isinstance(node.type, Fragment) and node.attrs["stride"] > 0, "it needs a fragment, a stride")
            self.require(buffer.length and buffer.access != "atomic", "it reads a shared buffer that is not atomic")
        else:
            self.require_types(node.args, [i32, *[buffer.item] * (len(node.args) - 1)])
            self.require_type({"exchange": boolean, "fetch": buffer.item}.get(op))
            if op == "store":
                self.require(buffer.length or buffer.access != "read", f"{buffer.name} is read-only")
            else:
                self.require(buffer.access == "atomic", f"{buffer.name} is not atomic")
                self.require(buffer.element != f32 or node.attrs.get("kind") == "add", "an atomic f32 takes only add")

    def _check_value(self, node: Node) -> None:
        type, args = node.type, node.args
        match node.op, type, [arg.type for arg in args]:
            case "const", DType(), _:
                self.check_constant(node.attrs["value"], node.dtype)
            case "uniform", DType(), _:
                self.require(Uniform(node.attrs["name"], node.dtype) in self._uniforms, "the shader lacks this uniform")
            case "shl" | "shr", _, _ if type in _INTEGERS:
                self.require_types(args, [type, u32])
            case "select", DType(), _:
                self.require_types(args, [boolean, type, type])
            case "convert", _, [source] if type in _NUMBERS and source in _NUMBERS:
                pass
            case "bitcast", _, [source] if type in _WORDS and source in _WORDS:
                pass
            case "vector", Vector(element, width), _:
                self.require_types(args, [element] * width)
            case "extract", _, [Vector(element, count) | Fragment(element, length=count)]:
                self.require_type(carrier(element))
                self.require(0 <= node.attrs["position"] < count, f"its position must be below {count}")
            case "var" | "get", _, _:
                self.require_types(args, [type])
            case "set", _, [held, _]:
                self.require_types(args, [held, held])
            case "shuffle", _, _ if type in _WORDS:
                self.require_types(args, [type])
                self.require(0 < node.attrs["mask"] < 128, "its mask must be from 1 to 127")
            case "matrix", Fragment(element, length=count), _ if count == len(args):
                self.require_types(args, [carrier(element)] * count)
            case "matrix_multiply", _, [Fragment(use="a") as a, Fragment(use="b") as b, Fragment(use="c") as c]:
                self.require_type(c)
                fits = (a.rows, a.columns, b.columns, a.element) == (c.rows, b.rows, c.columns, b.element)
                self.require(fits, "its fragments do not fit one another")
            case _, _, types:
                raise self.error(f"it cannot give {type} from {types}")
