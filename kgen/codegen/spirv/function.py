"""Writes the nodes of a shader as the instructions of its one function."""

import math
from collections.abc import Callable

from kgen.codegen.analysis import coherent_buffers, is_outside, is_refused
from kgen.codegen.spirv.interface import Interface
from kgen.codegen.spirv.module import SpirvModule, u64
from kgen.codegen.spirv.spec import (
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    LoopControl,
    Op,
    Semantics,
    StorageClass,
    ThreadScope,
)
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Shader
from kgen.ir.types import DType, Fragment, Type, Vector, boolean, f16, f32, i32, u8, u16, u32

_SIGN_BIT, _INFINITY_BITS, _NAN_BITS = 0x80000000, 0x7F800000, 0x7FC00000

_PART_TYPES = {1: u8, 2: u16}

"""The type of a part of a word, by its bytes."""

# These three tables give an opcode by op, and then by the kind of the first operand, or of the buffer for an atomic.
_INSTRUCTIONS = {
    "add": {"f": Op.FAdd, "i": Op.IAdd, "u": Op.IAdd},
    "sub": {"f": Op.FSub, "i": Op.ISub, "u": Op.ISub},
    "mul": {"f": Op.FMul, "i": Op.IMul, "u": Op.IMul},
    "div": {"f": Op.FDiv, "i": Op.UDiv, "u": Op.UDiv},
    "rem": {"i": Op.UMod, "u": Op.UMod},
    "neg": {"f": Op.FNegate, "i": Op.SNegate},
    "lt": {"f": Op.FOrdLessThan, "i": Op.SLessThan, "u": Op.ULessThan},
    "le": {"f": Op.FOrdLessThanEqual, "i": Op.SLessThanEqual, "u": Op.ULessThanEqual},
    "eq": {"f": Op.FOrdEqual, "i": Op.IEqual, "u": Op.IEqual, "b": Op.LogicalEqual},
    "ne": {"f": Op.FUnordNotEqual, "i": Op.INotEqual, "u": Op.INotEqual, "b": Op.LogicalNotEqual},
    "and": {"i": Op.BitwiseAnd, "u": Op.BitwiseAnd, "b": Op.LogicalAnd},
    "or": {"i": Op.BitwiseOr, "u": Op.BitwiseOr, "b": Op.LogicalOr},
    "xor": {"i": Op.BitwiseXor, "u": Op.BitwiseXor, "b": Op.LogicalNotEqual},
    "not": {"i": Op.Not, "u": Op.Not, "b": Op.LogicalNot},
    "shl": {"i": Op.ShiftLeftLogical, "u": Op.ShiftLeftLogical},
    "shr": {"i": Op.ShiftRightArithmetic, "u": Op.ShiftRightLogical},
    "select": {"b": Op.Select},
    "popcount": {"u": Op.BitCount},
    "bitcast": dict.fromkeys("fiu", Op.Bitcast),
    "vector": dict.fromkeys("fiu", Op.CompositeConstruct),
}
_EXTENDED = {
    "min": {"f": Glsl.FMin, "i": Glsl.SMin, "u": Glsl.UMin},
    "max": {"f": Glsl.FMax, "i": Glsl.SMax, "u": Glsl.UMax},
    "abs": {"f": Glsl.FAbs, "i": Glsl.SAbs},
    "fma": {"f": Glsl.Fma},
    "floor": {"f": Glsl.Floor},
    "ceil": {"f": Glsl.Ceil},
    "trunc": {"f": Glsl.Trunc},
    "round": {"f": Glsl.RoundEven},
    "sqrt": {"f": Glsl.Sqrt},
    "rsqrt": {"f": Glsl.InverseSqrt},
    "exp": {"f": Glsl.Exp},
    "exp2": {"f": Glsl.Exp2},
    "log": {"f": Glsl.Log},
    "log2": {"f": Glsl.Log2},
    "sin": {"f": Glsl.Sin},
    "cos": {"f": Glsl.Cos},
    "unpack_half": {"u": Glsl.UnpackHalf2x16},
}
_ATOMICS = {
    "add": {"i": Op.AtomicIAdd, "u": Op.AtomicIAdd, "f": Op.AtomicFAddEXT},
    "min": {"i": Op.AtomicSMin, "u": Op.AtomicUMin},
    "max": {"i": Op.AtomicSMax, "u": Op.AtomicUMax},
    "and": {"i": Op.AtomicAnd, "u": Op.AtomicAnd},
    "or": {"i": Op.AtomicOr, "u": Op.AtomicOr},
    "xor": {"i": Op.AtomicXor, "u": Op.AtomicXor},
    "exchange": dict.fromkeys("iuf", Op.AtomicExchange),
}
_BUILTINS = {
    "thread": BuiltIn.LocalInvocationIndex,
    "group_x": BuiltIn.WorkgroupId,
    "group_y": BuiltIn.WorkgroupId,
    "group_z": BuiltIn.WorkgroupId,
    "groups_x": BuiltIn.NumWorkgroups,
    "lane": BuiltIn.SubgroupLocalInvocationId,
    "subgroup_width": BuiltIn.SubgroupSize,
}


class FunctionWriter:
    """A writer of one shader. The method `_write_OP` writes a node of that op, and gives the id of any value."""

    def __init__(self, shader: Shader) -> None:
        nodes = list(walk(shader.body))
        self._shader = shader
        self._module = SpirvModule(any(isinstance(node.type, Fragment) for node in nodes))
        self._interface = Interface(self._module, shader, coherent_buffers(shader, nodes))
        self._ids: dict[Node, int] = {}
        self._inputs: dict[int, int] = {}
        """The variable of each builtin that has been used."""
        self._loop_ends: list[int] = []
        """For each open loop, the label of the block after it."""
        self._writers: dict[str, Callable[[Node], int]] = {
            **dict.fromkeys(_INSTRUCTIONS, self._plain),
            **dict.fromkeys(_EXTENDED, self._extended),
            **{name.removeprefix("_write_"): getattr(self, name) for name in dir(self) if name.startswith("_write_")},
        }

    def write(self, preserve_specials: bool = False) -> bytes:
        if preserve_specials:
            self._module.capabilities.add(Capability.SignedZeroInfNanPreserve)
        self._block(self._shader.body)
        return self._module.finish(self._shader.threads)

    def _block(self, block: Block) -> None:
        for node in block.nodes:
            self._ids[node] = self._writers[node.op](node)

    def _args(self, node: Node) -> list[int]:
        return [self._ids[arg] for arg in node.args]

    def _result(self, node: Node, opcode: int, *operands: int) -> int:
        """Writes an instruction whose result has the node's type."""
        assert node.type is not None
        return self._module.value(opcode, self._module.type(node.type), *operands)

    def _bitcast(self, value: int, type: Type) -> int:
        return self._module.value(Op.Bitcast, self._module.type(type), value)

    def _plain(self, node: Node) -> int:
        """Writes a node that is one core instruction."""
        return self._result(node, _INSTRUCTIONS[node.op][node.args[0].dtype.kind], *self._args(node))

    def _extended(self, node: Node) -> int:
        """Writes a node that is one instruction of GLSL.std.450."""
        number = _EXTENDED[node.op][node.args[0].dtype.kind]
        return self._result(node, Op.ExtInst, self._module.glsl, number, *self._args(node))

    def _write_const(self, node: Node) -> int:
        value = node.attrs["value"]
        if math.isfinite(value):
            return self._module.constant(value, node.dtype)
        # wgpu refuses infinity and NaN as constants.
        sign = _SIGN_BIT if math.copysign(1, value) < 0 else 0
        return self._bitcast(self._module.word(sign | (_NAN_BITS if math.isnan(value) else _INFINITY_BITS)), f32)

    def _write_uniform(self, node: Node) -> int:
        return self._interface.uniform(node.attrs["name"], node.dtype)

    def _write_builtin(self, node: Node) -> int:
        module, builtin = self._module, _BUILTINS[node.attrs["name"]]
        is_vector = builtin in (BuiltIn.WorkgroupId, BuiltIn.NumWorkgroups)
        type = module.type(Vector(u32, 3) if is_vector else u32)
        if builtin not in self._inputs:
            self._inputs[builtin] = module.variable(StorageClass.Input, type)
            module.decorate(self._inputs[builtin], Decoration.BuiltIn, builtin)
        value = module.value(Op.Load, type, self._inputs[builtin])
        if is_vector:
            value = module.value(Op.CompositeExtract, module.type(u32), value, "xyz".index(node.attrs["name"][-1]))
        elif builtin != BuiltIn.LocalInvocationIndex:
            module.capabilities.add(Capability.GroupNonUniform)
        return self._bitcast(value, i32)

    def _write_add(self, node: Node) -> int:
        """Writes a sum. One of floats is computed as written, unless the driver can fuse it with a product."""
        result, (left, right) = self._plain(node), node.args
        if node.dtype.kind == "f" and left.op != "mul" and right.op != "mul":
            self._module.decorate(result, Decoration.NoContraction)
        return result

    _write_sub = _write_add

    def _write_neg(self, node: Node) -> int:
        if node.dtype.kind == "u":
            return self._result(node, Op.ISub, self._module.word(0), *self._args(node))
        return self._plain(node)

    def _write_abs(self, node: Node) -> int:
        return self._ids[node.args[0]] if node.dtype.kind == "u" else self._extended(node)

    def _write_shl(self, node: Node) -> int:
        return self._ids[node.args[0]] if _is_undefined(node) else self._plain(node)

    _write_shr = _write_shl

    def _write_div(self, node: Node) -> int:
        """Writes a division. Signed operands are never negative, so they take the unsigned one, which is quicker."""
        module, dtype = self._module, node.dtype
        if dtype.kind != "f" and _is_undefined(node):
            return self._ids[node.args[0]]
        if dtype.kind != "i":
            return self._plain(node)
        unsigned = u64 if dtype.itemsize == 8 else u32
        args = [self._bitcast(arg, unsigned) for arg in self._args(node)]
        return self._bitcast(module.value(_INSTRUCTIONS[node.op]["u"], module.type(unsigned), *args), dtype)

    _write_rem = _write_div

    def _write_clz(self, node: Node) -> int:
        highest = self._result(node, Op.ExtInst, self._module.glsl, Glsl.FindUMsb, *self._args(node))
        return self._result(node, Op.ISub, self._module.word(31), highest)

    def _write_convert(self, node: Node) -> int:
        return self._convert(self._ids[node.args[0]], node.args[0].dtype, node.dtype)

    def _convert(self, value: int, source: DType, dtype: DType) -> int:
        """Converts a scalar from the type `source` to `dtype`."""
        module = self._module
        if source == dtype:
            return value
        if source.kind == "f" and dtype.kind == "f":
            return module.narrow(value, dtype) if source == f32 else module.value(Op.FConvert, module.type(f32), value)
        if source.kind == "f":
            opcode = Op.ConvertFToS if dtype.kind == "i" else Op.ConvertFToU
        elif dtype.kind == "f":
            opcode = Op.ConvertSToF if source.kind == "i" else Op.ConvertUToF
        elif source.itemsize == dtype.itemsize:
            opcode = Op.Bitcast
        elif source.kind == "u" and dtype.kind == "i":
            return self._bitcast(self._convert(value, source, u64 if dtype.itemsize == 8 else u32), dtype)
        else:
            opcode = Op.SConvert if dtype.kind == "i" else Op.UConvert
        return module.value(opcode, module.type(dtype), value)

    def _write_pack_half(self, node: Node) -> int:
        """Packs two halves through a conversion, since PackHalf2x16 may round either way."""
        pair = self._module.value(Op.CompositeConstruct, self._module.type(Vector(f32, 2)), *self._args(node))
        return self._bitcast(self._module.narrow(pair, Vector(f16, 2)), u32)

    def _write_extract(self, node: Node) -> int:
        module, whole = self._module, node.args[0]
        assert isinstance(whole.type, Vector | Fragment)
        element = whole.type.element
        value = module.value(Op.CompositeExtract, module.type(element), self._ids[whole], node.attrs["position"])
        return value if element.itemsize == 4 else self._convert(value, element, node.dtype)

    def _write_var(self, node: Node) -> int:
        assert node.type is not None
        variable = self._module.variable(StorageClass.Function, self._module.type(node.type), node.name)
        self._module.statement(Op.Store, variable, *self._args(node))
        return variable

    def _write_get(self, node: Node) -> int:
        return self._result(node, Op.Load, self._ids[node.args[0]])

    def _write_set(self, node: Node) -> None:
        self._module.statement(Op.Store, *self._args(node))

    def _item(self, node: Node) -> int:
        """A pointer to the item that a node accesses. A constant index outside is never reached, and becomes 0."""
        buffer, index = node.attrs["buffer"], node.args[0]
        if is_outside(buffer, index):
            return self._interface.item(buffer, self._module.constant(0, i32))
        if self._interface.has_address(buffer):
            return self._interface.item(buffer, *self._split_constant(index))
        return self._interface.item(buffer, self._ids[index])

    def _split_constant(self, index: Node) -> tuple[int, int]:
        """An index as the id of its variable part, and a constant to add to that.

        A driver cannot know that `i + 4` does not wrap, and would compute each such address afresh.
        """
        if index.op == "add":
            left, right = index.args
            for rest, addend in (left, right), (right, left):
                if addend.op == "const" and addend.attrs["value"] > 0:
                    return self._ids[rest], addend.attrs["value"]
        return self._ids[index], 0

    def _write_load(self, node: Node) -> int:
        module = self._module
        assert node.type is not None
        if len(node.args) == 1:
            return self._read(node)
        before, end = module.block, self._open_if(self._ids[node.args[1]])
        value, inside = self._read(node), module.block
        self._branch_to(end)
        return self._result(node, Op.Phi, value, inside, module.zero(module.type(node.type)), before)

    def _read(self, node: Node) -> int:
        """Loads an item, whatever the node's guard says."""
        buffer = node.attrs["buffer"]
        if size := node.attrs.get("size"):
            dtype, access = _PART_TYPES[size], self._interface.operands(buffer, writes=False, size=size)
            pointer = self._interface.part(buffer, dtype, *self._split_constant(node.args[0]))
            part = self._module.value(Op.Load, self._module.type(dtype), pointer, *access)
            return self._result(node, Op.UConvert, part)
        if buffer.access == "atomic":
            return self._result(node, Op.AtomicLoad, self._item(node), *self._interface.atomic_operands(buffer))
        return self._result(node, Op.Load, self._item(node), *self._interface.operands(buffer, writes=False))

    def _write_store(self, node: Node) -> None:
        buffer, pointer, value = node.attrs["buffer"], self._item(node), self._ids[node.args[1]]
        if buffer.access == "atomic":
            self._module.statement(Op.AtomicStore, pointer, *self._interface.atomic_operands(buffer), value)
        else:
            self._module.statement(Op.Store, pointer, value, *self._interface.operands(buffer, writes=True))

    def _write_store_part(self, node: Node) -> None:
        module, buffer, dtype = self._module, node.attrs["buffer"], _PART_TYPES[node.attrs["size"]]
        pointer = self._interface.part(buffer, dtype, *self._split_constant(node.args[0]))
        bits = module.value(Op.UConvert, module.type(dtype), self._ids[node.args[1]])
        module.statement(Op.Store, pointer, bits, *self._interface.operands(buffer, writes=True, size=dtype.itemsize))

    def _write_atomic(self, node: Node) -> None:
        self._write_fetch(node)

    def _write_fetch(self, node: Node) -> int:
        buffer = node.attrs["buffer"]
        if buffer.element.kind == "f":
            self._module.capabilities.add(Capability.AtomicFloat32AddEXT)
        operands = (self._item(node), *self._interface.atomic_operands(buffer), self._ids[node.args[1]])
        op = _ATOMICS[node.attrs["kind"]][buffer.element.kind]
        return self._module.value(op, self._module.type(buffer.item), *operands)

    def _write_exchange(self, node: Node) -> int:
        module, buffer, (_, expected, new) = self._module, node.attrs["buffer"], self._args(node)
        scope, relaxed = self._interface.atomic_operands(buffer)
        operands = (self._item(node), scope, relaxed, relaxed, new, expected)
        found = module.value(Op.AtomicCompareExchange, module.type(buffer.item), *operands)
        return self._result(node, Op.IEqual, found, expected)

    def _write_barrier(self, node: Node) -> None:
        semantics = Semantics.AcquireRelease | Semantics.WorkgroupMemory
        if node.attrs.get("storage"):
            semantics |= Semantics.UniformMemory
        scope = self._module.word(ThreadScope.Workgroup)
        self._module.statement(Op.ControlBarrier, scope, scope, self._module.word(semantics))

    def _write_shuffle(self, node: Node) -> int:
        module = self._module
        module.capabilities |= {Capability.GroupNonUniform, Capability.GroupNonUniformShuffle}
        operands = (module.word(ThreadScope.Subgroup), self._ids[node.args[0]], module.word(node.attrs["mask"]))
        return self._result(node, Op.GroupNonUniformShuffleXor, *operands)

    def _write_matrix_load(self, node: Node) -> int:
        layout, stride = self._module.word(int(node.attrs["transposed"])), self._module.word(node.attrs["stride"])
        access = self._interface.operands(node.attrs["buffer"], writes=False)
        return self._result(node, Op.CooperativeMatrixLoadKHR, self._item(node), layout, stride, *access)

    def _write_matrix_store(self, node: Node) -> None:
        row_major, stride = self._module.word(0), self._module.word(node.attrs["stride"])
        access = self._interface.operands(node.attrs["buffer"], writes=True)
        operands = self._item(node), self._ids[node.args[1]], row_major, stride, *access
        self._module.statement(Op.CooperativeMatrixStoreKHR, *operands)

    def _write_matrix(self, node: Node) -> int:
        assert isinstance(node.type, Fragment)
        first, element = node.args[0], node.type.element
        matrix = self._result(node, Op.CompositeConstruct, self._element(first, element))
        for position, arg in enumerate(node.args):
            if arg is not first:
                matrix = self._result(node, Op.CompositeInsert, self._element(arg, element), matrix, position)
        return matrix

    def _element(self, value: Node, dtype: DType) -> int:
        """A scalar as an element of a fragment.

        A half that was just unpacked is taken from its word, so that the driver need not move it.
        """
        if dtype == f16 and value.op == "extract" and value.args[0].op == "unpack_half":
            pair = self._bitcast(self._ids[value.args[0].args[0]], Vector(f16, 2))
            return self._module.value(Op.CompositeExtract, self._module.type(f16), pair, value.attrs["position"])
        return self._convert(self._ids[value], value.dtype, dtype)

    def _write_matrix_multiply(self, node: Node) -> int:
        types = [matrix.type for matrix in (*node.args, node) if isinstance(matrix.type, Fragment)]
        # An optional last operand has a bit for each of a, b, c and the result that holds signed integers.
        signed = sum(1 << bit for bit, type in enumerate(types) if type.element.kind == "i")
        operands = [*self._args(node), signed] if signed else self._args(node)
        return self._result(node, Op.CooperativeMatrixMulAddKHR, *operands)

    def _open_if(self, condition: int) -> int:
        """Opens the block that runs on a condition, and gives the label of the one after it."""
        module = self._module
        inside, end = module.new_id(), module.new_id()
        module.statement(Op.SelectionMerge, end, 0)
        module.statement(Op.BranchConditional, condition, inside, end)
        module.label(inside)
        return end

    def _branch_to(self, block: int) -> None:
        """Ends the open block with a jump to `block`, and opens that."""
        self._module.statement(Op.Branch, block)
        self._module.label(block)

    def _write_if(self, node: Node) -> None:
        end = self._open_if(*self._args(node))
        self._block(node.body)
        self._branch_to(end)

    def _write_exit_if(self, node: Node) -> None:
        end = self._open_if(*self._args(node))
        self._module.statement(Op.Return)
        self._module.label(end)

    def _write_break_if(self, node: Node) -> None:
        end = self._open_if(*self._args(node))
        self._module.statement(Op.Branch, self._loop_ends[-1])
        self._module.label(end)

    def _open_loop(self, rolled: bool = False) -> tuple[int, int]:
        """Opens a loop's first block, and gives the labels of its header and of its last block."""
        module = self._module
        header, first, last, end = (module.new_id() for _ in range(4))
        self._branch_to(header)
        module.statement(Op.LoopMerge, end, last, LoopControl.DontUnroll if rolled else 0)
        self._branch_to(first)
        self._loop_ends.append(end)
        return header, last

    def _close_loop(self, header: int) -> None:
        """Jumps back to a loop's header, and opens the block after the loop."""
        self._module.statement(Op.Branch, header)
        self._module.label(self._loop_ends.pop())

    def _write_loop(self, node: Node) -> None:
        header, last = self._open_loop()
        self._block(node.body)
        self._branch_to(last)
        self._close_loop(header)

    def _write_for(self, node: Node) -> None:
        module, (start, stop), counter = self._module, self._args(node), node.body.params[0]
        integer, inside = module.type(i32), module.new_id()
        variable = module.variable(StorageClass.Function, integer, counter.name)
        module.statement(Op.Store, variable, start)
        header, last = self._open_loop(node.attrs.get("rolled", False))
        self._ids[counter] = module.value(Op.Load, integer, variable)
        goes_on = module.value(Op.SLessThan, module.type(boolean), self._ids[counter], stop)
        module.statement(Op.BranchConditional, goes_on, inside, self._loop_ends[-1])
        module.label(inside)
        self._block(node.body)
        self._branch_to(last)
        current, step = module.value(Op.Load, integer, variable), module.constant(node.attrs["step"], i32)
        module.statement(Op.Store, variable, module.value(Op.IAdd, integer, current, step))
        self._close_loop(header)


def _is_undefined(node: Node) -> bool:
    """Whether a constant operand leaves the result undefined, so that any value will do."""
    right = node.args[1]
    return right.op == "const" and is_refused(node.op, node.dtype, right.attrs["value"])
