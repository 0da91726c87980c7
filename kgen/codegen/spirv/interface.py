"""How a SPIR-V shader reaches its parameters, storage buffers and shared memory."""

from kgen.codegen.spirv.module import SpirvModule, u64
from kgen.codegen.spirv.spec import Capability, Decoration, MemoryOperand, Op, StorageClass, ThreadScope
from kgen.ir.thread import ADDRESS_BYTES, PUSH_CONSTANT_BYTES, Buffer, Shader, parameter_layout
from kgen.ir.types import DType, i64

_READ_ONLY = (Decoration.NonWritable, Decoration.Restrict)
_NARROW_ACCESS = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}


class Interface:
    """The memory that a shader reaches. Making one declares it all, and loads the addresses of the buffers."""

    def __init__(self, module: SpirvModule, shader: Shader, coherent: set[Buffer]) -> None:
        self._module, self._addressed, self._coherent = module, shader.addressed, coherent
        addresses = len(shader.buffers) if shader.addressed else 0
        self._members = {(u.name, u.dtype): addresses + n for n, u in enumerate(shader.uniforms)}
        """The place of each uniform in the parameter block."""
        self._bases: dict[Buffer, int] = {}
        """Each buffer's variable, or its address."""
        self._item_pointers: dict[Buffer, int] = {}
        self._wrapper_pointers: dict[Buffer, int] = {}
        """For each buffer with an address, the type of a pointer to a structure that wraps one item."""
        self._operands: dict[tuple[Buffer, bool, int], tuple[int, ...]] = {}
        self._part_wrappers: dict[tuple[Buffer, DType], int] = {}
        if addresses or shader.uniforms:
            self._declare_parameters(shader, addresses)
        for number, buffer in enumerate(shader.buffers):
            self._declare_storage(buffer, number)
        for buffer in (*shader.shared, *shader.private):
            item = module.type(buffer.item)
            storage = StorageClass.Function if buffer.access == "private" else StorageClass.Workgroup
            self._bases[buffer] = module.variable(storage, module.array(item, buffer.length or 1), buffer.name)
            self._item_pointers[buffer] = module.pointer(storage, item)

    def _declare_parameters(self, shader: Shader, addresses: int) -> None:
        """Declares the parameter block, which starts with this many `addresses` and goes on with the uniforms."""
        module = self._module
        offsets, size = parameter_layout(shader)
        members = [module.type(dtype) for dtype in [u64] * addresses + [u.dtype for u in shader.uniforms]]
        offsets = [ADDRESS_BYTES * n for n in range(addresses)] + offsets
        if shader.addressed and size > PUSH_CONSTANT_BYTES:
            # The push constants hold only the address of the block, which is read as their one parameter.
            self._parameter_storage = StorageClass.PushConstant
            self._parameters = module.variable(StorageClass.PushConstant, module.structure([module.type(u64)], [0]))
            address = self._parameter(0, u64)
            self._parameter_storage = StorageClass.PhysicalStorageBuffer
            pointer = self._physical_pointer(module.structure(members, offsets, *_READ_ONLY))
            self._parameters = module.value(Op.ConvertUToPtr, pointer, address)
            return
        self._parameter_storage = StorageClass.PushConstant if shader.addressed else StorageClass.Uniform
        self._parameters = module.variable(self._parameter_storage, module.structure(members, offsets), "params")
        if not shader.addressed:
            self._bind(self._parameters, len(shader.buffers))

    def _declare_storage(self, buffer: Buffer, number: int) -> None:
        """Declares a storage buffer, given the number of its binding or its address."""
        module, item = self._module, self._module.type(buffer.item)
        if self._addressed:
            decorations = self._decorations(buffer)
            self._bases[buffer] = self._parameter(number, u64)
            # Only a member of a structure can say that it is read-only, so each item is seen as one.
            self._wrapper_pointers[buffer] = self._physical_pointer(module.structure([item], [0], *decorations))
            self._item_pointers[buffer] = self._physical_pointer(item)
            return
        structure = module.structure([module.runtime_array(item, buffer.item_bytes)], [0])
        self._bases[buffer] = module.variable(StorageClass.StorageBuffer, structure, buffer.name)
        self._item_pointers[buffer] = module.pointer(StorageClass.StorageBuffer, item)
        self._bind(self._bases[buffer], number)
        # wgpu refuses Coherent. Like its own SPIR-V, this relies on the barrier alone within a workgroup.
        if buffer.access == "read":
            module.decorate(self._bases[buffer], Decoration.NonWritable)

    def _decorations(self, buffer: Buffer) -> tuple[int, ...]:
        """The decorations of the items in a buffer with an address."""
        if buffer.access == "read":
            return _READ_ONLY
        # The Vulkan memory model, which comes with matrices, has no such decoration: each access says it instead.
        return (Decoration.Coherent,) if buffer in self._coherent and not self._module.has_matrices else ()

    def _physical_pointer(self, pointee: int) -> int:
        """The type of a pointer that is made from an address."""
        self._module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        return self._module.pointer(StorageClass.PhysicalStorageBuffer, pointee)

    def _bind(self, variable: int, binding: int) -> None:
        self._module.decorate(variable, Decoration.DescriptorSet, 0)
        self._module.decorate(variable, Decoration.Binding, binding)

    def uniform(self, name: str, dtype: DType) -> int:
        """Loads a uniform."""
        return self._parameter(self._members[name, dtype], dtype)

    def _parameter(self, member: int, dtype: DType) -> int:
        """Loads a member of the parameter block."""
        module, storage, type = self._module, self._parameter_storage, self._module.type(dtype)
        pointer = module.value(Op.AccessChain, module.pointer(storage, type), self._parameters, module.word(member))
        aligned = (MemoryOperand.Aligned, dtype.itemsize) if storage == StorageClass.PhysicalStorageBuffer else ()
        return module.value(Op.Load, type, pointer, *aligned)

    def has_address(self, buffer: Buffer) -> bool:
        return buffer in self._wrapper_pointers

    def item(self, buffer: Buffer, index: int, displacement: int = 0) -> int:
        """A pointer to an item. In a buffer with an address, a constant `displacement` is added to the index."""
        module, base, pointer = self._module, self._bases[buffer], self._item_pointers[buffer]
        if buffer.length is not None:
            return module.value(Op.AccessChain, pointer, base, index)
        if not self._addressed:
            return module.value(Op.AccessChain, pointer, base, module.word(0), index)
        address = self._address(buffer, index, displacement, buffer.item_bytes)
        wrapper = module.value(Op.ConvertUToPtr, self._wrapper_pointers[buffer], address)
        return module.value(Op.AccessChain, pointer, wrapper, module.word(0))

    def part(self, buffer: Buffer, dtype: DType, index: int, displacement: int = 0) -> int:
        """A pointer to one element of a buffer that is seen as an array of a narrow type."""
        module, narrow = self._module, self._module.type(dtype)
        module.capabilities.add(_NARROW_ACCESS[dtype.itemsize])
        if (buffer, dtype) not in self._part_wrappers:
            wrapper = module.structure([narrow], [0], *self._decorations(buffer))
            self._part_wrappers[buffer, dtype] = self._physical_pointer(wrapper)
        address = self._address(buffer, index, displacement, dtype.itemsize)
        wrapper = module.value(Op.ConvertUToPtr, self._part_wrappers[buffer, dtype], address)
        return module.value(Op.AccessChain, self._physical_pointer(narrow), wrapper, module.word(0))

    def _address(self, buffer: Buffer, index: int, displacement: int, size: int) -> int:
        """The address of element `index + displacement`, where each takes `size` bytes."""
        # An access chain may compute its offset in 32 bits, and so reach only 4 GiB.
        module, base = self._module, self._bases[buffer]
        long, address_type = module.type(i64), module.type(u64)
        offset = module.value(Op.IMul, long, module.value(Op.SConvert, long, index), module.constant(size, i64))
        address = module.value(Op.IAdd, address_type, base, module.value(Op.Bitcast, address_type, offset))
        if displacement:
            address = module.value(Op.IAdd, address_type, address, module.constant(displacement * size, u64))
        return address

    def operands(self, buffer: Buffer, writes: bool, size: int = 0) -> tuple[int, ...]:
        """The memory operands of a plain load or store: of an item, or else of `size` bytes."""
        if (buffer, writes, size) not in self._operands:
            mask, extra = (MemoryOperand.Aligned, [size or buffer.item_bytes]) if self.has_address(buffer) else (0, [])
            is_shared = buffer.length is not None and buffer.access != "private"
            if self._module.has_matrices and (is_shared or buffer in self._coherent):
                mask |= MemoryOperand.NonPrivatePointer
                mask |= MemoryOperand.MakePointerAvailable if writes else MemoryOperand.MakePointerVisible
                extra.append(self._module.word(ThreadScope.Workgroup))
            self._operands[buffer, writes, size] = (mask, *extra) if mask else ()
        return self._operands[buffer, writes, size]

    def atomic_operands(self, buffer: Buffer) -> tuple[int, int]:
        """The operands of an atomic access: its scope, and its semantics, which are relaxed."""
        device = ThreadScope.QueueFamily if self._module.has_matrices else ThreadScope.Device
        return self._module.word(device if buffer.length is None else ThreadScope.Workgroup), self._module.word(0)
