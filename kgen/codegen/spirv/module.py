"""A SPIR-V module under construction: its sections, types and constants."""

import struct
from collections.abc import Hashable

from kgen.codegen.spirv.spec import (
    Addressing,
    Capability,
    Decoration,
    ExecutionModel,
    MemoryModel,
    Mode,
    Op,
    StorageClass,
    ThreadScope,
)
from kgen.ir.types import DType, Fragment, Type, Vector, bf16, f16, f32, u32

u64 = DType("u64", "u", 8)

_MAGIC, _VERSION_1_3, _VERSION_1_6 = 0x07230203, 0x00010300, 0x00010600
_GENERATOR = 0
"""The header's word for the tool that wrote a module. Compilers that Khronos has registered have numbers above 0."""
_BFLOAT16_ENCODING = 0
_MATRIX_USES = {"a": 0, "b": 1, "c": 2}
_LONGEST_NAME = 64
"""Names are only for debuggers, and an instruction's length is limited."""
_WORD_MASK = 0xFFFFFFFF
_TYPE_CAPABILITIES = {
    "f16": Capability.Float16,
    "bf16": Capability.BFloat16TypeKHR,
    "i8": Capability.Int8,
    "u8": Capability.Int8,
    "u16": Capability.Int16,
    "i64": Capability.Int64,
    "u64": Capability.Int64,
}
_EXTENSIONS = {
    Capability.StorageBuffer8BitAccess: "SPV_KHR_8bit_storage",
    Capability.SignedZeroInfNanPreserve: "SPV_KHR_float_controls",
    Capability.RoundingModeRTE: "SPV_KHR_float_controls",
    Capability.BFloat16TypeKHR: "SPV_KHR_bfloat16",
    Capability.PhysicalStorageBufferAddresses: "SPV_KHR_physical_storage_buffer",
    Capability.CooperativeMatrixKHR: "SPV_KHR_cooperative_matrix",
    Capability.AtomicFloat32AddEXT: "SPV_EXT_shader_atomic_float_add",
}


def instruction(opcode: int, *operands: int) -> tuple[int, ...]:
    """The words of an instruction. The first has their number in its upper half, and the opcode in its lower."""
    return ((len(operands) + 1) << 16 | opcode, *operands)


def is_own_spirv(code: bytes) -> bool:
    """Whether the start of a file has the header that `SpirvModule.finish` writes."""
    return code.startswith(tuple(struct.pack("<3I", _MAGIC, v, _GENERATOR) for v in (_VERSION_1_3, _VERSION_1_6)))


def _string(text: str) -> tuple[int, ...]:
    """The words of a string literal, which ends with a zero byte."""
    data = text.encode("ascii", "replace").replace(b"\0", b"?")
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


class SpirvModule:
    """One compute shader. Methods that declare or compute something give its id."""

    def __init__(self, has_matrices: bool) -> None:
        self.has_matrices = has_matrices
        """Cooperative matrices bring the Vulkan memory model with them."""
        self.capabilities = {Capability.Shader, Capability.VulkanMemoryModel} if has_matrices else {Capability.Shader}
        self.code: list[int] = []
        self._last_id = 0
        self.glsl = self.new_id()
        """The id of the instruction set GLSL.std.450."""
        self._names: list[int] = []
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._locals: list[int] = []
        self._interface: list[int] = []
        """The global variables that the entry point must list."""
        self._known: dict[Hashable, int] = {}
        """The ids of the types and constants that are declared already."""
        self.entry = self.block = self.new_id()
        """The labels of the first block, and of the one that is open."""

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def value(self, opcode: int, type: int, *operands: int) -> int:
        """Appends an instruction that has a result of `type`."""
        result = self.new_id()
        self.code += instruction(opcode, type, result, *operands)
        return result

    def statement(self, opcode: int, *operands: int) -> None:
        """Appends an instruction that has no result."""
        self.code += instruction(opcode, *operands)

    def label(self, block: int) -> None:
        """Opens a basic block."""
        self.statement(Op.Label, block)
        self.block = block

    def decorate(self, target: int, *decoration: int) -> None:
        self._decorations += instruction(Op.Decorate, target, *decoration)

    def type(self, type: Type) -> int:
        """The id of a type, which is declared when it is first asked for."""
        key = type.name if isinstance(type, DType) else type
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = self._declare_type(*self._spell(type))
        return known

    def _spell(self, type: Type) -> tuple[int, ...]:
        """The opcode and operands that declare a type. It also notes the capabilities that the type needs."""
        if isinstance(type, Vector):
            return Op.TypeVector, self.type(type.element), type.width
        if isinstance(type, Fragment):
            self.capabilities.add(Capability.CooperativeMatrixKHR)
            if type.element == bf16:
                self.capabilities.add(Capability.BFloat16CooperativeMatrixKHR)
            shape = (ThreadScope.Subgroup, type.rows, type.columns, _MATRIX_USES[type.use])
            return Op.TypeCooperativeMatrixKHR, self.type(type.element), *map(self.word, shape)
        if type.name in _TYPE_CAPABILITIES:
            self.capabilities.add(_TYPE_CAPABILITIES[type.name])
        if type == bf16:
            return Op.TypeFloat, 16, _BFLOAT16_ENCODING
        if type.kind == "f":
            return Op.TypeFloat, 8 * type.itemsize
        return (Op.TypeBool,) if type.kind == "b" else (Op.TypeInt, 8 * type.itemsize, int(type.kind == "i"))

    def _declare_type(self, opcode: int, *operands: int) -> int:
        result = self.new_id()
        self._declarations += instruction(opcode, result, *operands)
        return result

    def _shared_type(self, *spelling: int) -> int:
        """A type that is declared once, however often it is asked for."""
        if spelling not in self._known:
            self._known[spelling] = self._declare_type(*spelling)
        return self._known[spelling]

    def pointer(self, storage: int, pointee: int) -> int:
        return self._shared_type(Op.TypePointer, storage, pointee)

    def array(self, item: int, length: int) -> int:
        return self._shared_type(Op.TypeArray, item, self.word(length))

    def runtime_array(self, item: int, stride: int) -> int:
        """A new array type with no length, whose items lie `stride` bytes apart."""
        array = self._declare_type(Op.TypeRuntimeArray, item)
        self.decorate(array, Decoration.ArrayStride, stride)
        return array

    def structure(self, members: list[int], offsets: list[int], *decorations: int) -> int:
        """A new structure type for a block of memory that the host lays out. Each member gets the decorations."""
        structure = self._declare_type(Op.TypeStruct, *members)
        self.decorate(structure, Decoration.Block)
        for member, offset in enumerate(offsets):
            self._decorations += instruction(Op.MemberDecorate, structure, member, Decoration.Offset, offset)
            for decoration in decorations:
                self._decorations += instruction(Op.MemberDecorate, structure, member, decoration)
        return structure

    def _constant(self, opcode: int, type: int, *words: int) -> int:
        key = (opcode, type, *words)
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = self.new_id()
            self._declarations += instruction(opcode, type, known, *words)
        return known

    def constant(self, value: bool | int | float, dtype: DType) -> int:
        type = self.type(dtype)
        if dtype.kind == "b":
            return self._constant(Op.ConstantTrue if value else Op.ConstantFalse, type)
        bits = int.from_bytes(struct.pack("<f", value), "little") if dtype.kind == "f" else int(value)
        if dtype.itemsize == 8:
            return self._constant(Op.Constant, type, bits & _WORD_MASK, (bits >> 32) & _WORD_MASK)
        return self._constant(Op.Constant, type, bits & _WORD_MASK)

    def word(self, value: int) -> int:
        """A u32 constant."""
        return self._constant(Op.Constant, self.type(u32), value)

    def zero(self, type: int) -> int:
        """The constant of a type whose bits are all zero."""
        return self._constant(Op.ConstantNull, type)

    def variable(self, storage: int, type: int, name: str = "") -> int:
        """Declares a variable in a storage class. Its id is a pointer."""
        pointer, result = self.pointer(storage, type), self.new_id()
        section = self._locals if storage == StorageClass.Function else self._declarations
        section += instruction(Op.Variable, pointer, result, storage)
        # From version 1.4 on, the entry point lists every global.
        if storage == StorageClass.Input or (self.has_matrices and storage != StorageClass.Function):
            self._interface.append(result)
        if name:
            self._names += instruction(Op.Name, result, *_string(name[:_LONGEST_NAME]))
        return result

    def narrow(self, value: int, type: DType | Vector) -> int:
        """Converts from f32 to a 16-bit float type, rounding to nearest even."""
        if (type.element if isinstance(type, Vector) else type) == f16:
            self.capabilities.add(Capability.RoundingModeRTE)
        return self.value(Op.FConvert, self.type(type), value)

    def finish(self, threads: int) -> bytes:
        """The whole module, with its sections in the order that the specification demands."""
        void = self._declare_type(Op.TypeVoid)
        signature, main = self._declare_type(Op.TypeFunction, void), self.new_id()
        version = _VERSION_1_6 if self.has_matrices else _VERSION_1_3
        id_bound, reserved = self._last_id + 1, 0
        words = [_MAGIC, version, _GENERATOR, id_bound, reserved]
        capabilities = sorted(self.capabilities)
        for capability in capabilities:
            words += instruction(Op.Capability, capability)
        for extension in dict.fromkeys(_EXTENSIONS[each] for each in capabilities if each in _EXTENSIONS):
            words += instruction(Op.Extension, *_string(extension))
        words += instruction(Op.ExtInstImport, self.glsl, *_string("GLSL.std.450"))
        addressed = Capability.PhysicalStorageBufferAddresses in capabilities
        words += instruction(
            Op.MemoryModel,
            Addressing.PhysicalStorageBuffer64 if addressed else Addressing.Logical,
            MemoryModel.Vulkan if self.has_matrices else MemoryModel.GLSL450,
        )
        words += instruction(Op.EntryPoint, ExecutionModel.GLCompute, main, *_string("main"), *self._interface)
        words += instruction(Op.ExecutionMode, main, Mode.LocalSize, threads, 1, 1)
        if Capability.RoundingModeRTE in capabilities:
            words += instruction(Op.ExecutionMode, main, Mode.RoundingModeRTE, 8 * f16.itemsize)
        if Capability.SignedZeroInfNanPreserve in capabilities:
            words += instruction(Op.ExecutionMode, main, Mode.SignedZeroInfNanPreserve, 8 * f32.itemsize)
        words += self._names + self._decorations + self._declarations
        words += instruction(Op.Function, void, main, 0, signature) + instruction(Op.Label, self.entry)
        words += self._locals + self.code
        words += instruction(Op.Return) + instruction(Op.FunctionEnd)
        return struct.pack(f"<{len(words)}I", *words)
