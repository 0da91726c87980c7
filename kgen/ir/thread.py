"""The thread IR: what one thread of one dispatch does.

Values are f32, i32, u32, i64 and bool scalars; vectors only move data. Ops mean what the hardware does, and are
undefined where noted, so `compiler/numerics` builds NumPy's meaning out of them.

op              args                 attrs       meaning
const                                value       Any value of the type, infinity and NaN too.
uniform                              name        One of the shader's uniforms.
builtin                              name        As i32: thread (in the workgroup), group_x, group_y, groups_x
                                                 (the grid's width), lane, subgroup_width, and group_z: a 0 that no
                                                 driver knows to be one.
add sub mul neg                                  Integers wrap.
div rem                                          Integers: only for a dividend >= 0 and a divisor > 0. No float rem.
                                                 A float divisor above 2^126 may count as infinite.
min max abs                                      min and max are undefined on NaN.
lt le eq ne                                      On NaN, as the device does. eq and ne take bools too.
and or xor not                                   Bitwise on integers, logical on bools.
shl shr         value count                      The count is a u32 below the width. shr follows the value's sign.
select          condition yes no                 Scalars only.
convert         value                            Between f32, i32, u32 and i64. Integers wrap or extend; a float must
                                                 fit the integer, and is truncated.
bitcast         value                            Between f32, i32 and u32.
fma floor ceil trunc round sqrt rsqrt exp exp2 log log2 sin cos      On f32. round takes ties to even.
popcount clz    value                            On u32. clz(0) is 32.
unpack_half     word                             A u32 as a vector of two f32, the low half first.
pack_half       low high                         Two f32 as a u32, rounded to nearest even. Needs "half_rounding".
vector          *scalars
extract         vector or fragment   position    Of a fragment: this thread's element, widened to f32 or i32.
var             initial                          A variable of any type, set afresh each time that it is reached.
get / set       var / var value
load            index [guard]        buffer,     One item of the buffer. Where the guard is false: zeros, and no access.
                                     size        With a `size`, it is one part, as `store_part` counts them, as a u32.
store           index value          buffer
store_part      index bits           buffer,     Stores only the low `size` bytes of a u32, 1 or 2. `index` counts such
                                     size        parts. Other threads may load the item meanwhile, for its other parts.
                                                 For addressed shaders, and needs "narrow_stores".
atomic          index value          buffer,     `kind` is add, min, max, and, or, xor. No result. On an atomic buffer,
                                     kind        `load` and `store` are atomic too. A storage buffer of f32 takes only
                                                 add, which may flush denormals, and needs "float_atomics".
fetch           index value          buffer,     As `atomic`, and gives what was there before. `kind` may also be
                                     kind        exchange, which stores the value.
exchange        index expected new   buffer      Compare and swap; true if it stored. It may fail for no reason.
if              condition                        With a block, and no else.
for             start stop           step,       Block: counter. Runs while counter < stop; `step` is a literal > 0.
                                     rolled      `rolled` asks the driver not to unroll it.
loop                                             With a block, until a `break_if` directly in that block.
break_if / exit_if  condition                    `exit_if` ends the thread, and stands only at the top level.
barrier                              storage     For the workgroup and its shared memory; storage buffers too, if set.
shuffle         value                mask        The value of lane `lane ^ mask`. Not bools or i64. Needs "subgroups".
matrix_load     index                buffer,     A fragment from a shared buffer whose items hold packed elements.
                                     stride,     `index` and `stride` count items. Each row is contiguous, or each
                                     transposed  column if `transposed`.
matrix_store    index fragment       buffer,     Stores a fragment of f32 or i32 to a shared buffer, row by row.
                                     stride
matrix          *scalars                         A fragment from this thread's elements, f32 or i32, narrowed to its
                                                 type (to nearest even).
matrix_multiply a b c                            a @ b + c.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.types import DType, Type, Vector, round_up

EFFECTS = frozenset(
    {"set", "store", "store_part", "matrix_store", "atomic", "fetch", "exchange", "break_if", "exit_if", "barrier"}
)

ADDRESS_BYTES = 8
PUSH_CONSTANT_BYTES = 128
"""The size of push constants that every Vulkan device has."""
_SHARED_ALIGNMENT = 16
"""WebGPU counts each workgroup array as a multiple of this many bytes."""


@dataclass(eq=False, slots=True)
class Buffer:
    """An array of items: a storage binding, or workgroup memory if it has a `length`.

    Items are f32, i32, u32 or i64, or vectors of the first three. Atomic ones are i32 or u32, or f32 in storage.
    """

    name: str
    element: DType
    width: int = 1
    """The number of elements in an item."""
    access: Literal["read", "write", "atomic", "private"] = "read"
    length: int | None = None
    note: str = ""
    """What it holds, for the shader's header comment."""

    @property
    def holds_tensors(self) -> bool:
        """Whether a kernel's own stores go to it. Workgroup memory that only threads exchange through has no note."""
        return self.length is None or bool(self.note)

    @property
    def item(self) -> Type:
        """The type that a load gives and a store takes."""
        return self.element if self.width == 1 else Vector(self.element, self.width)

    @property
    def item_bytes(self) -> int:
        return self.width * self.element.itemsize


@dataclass(frozen=True, slots=True)
class Uniform:
    """A value that the host gives at each launch: a symbol, a scalar argument or the counter of a repeat.

    It may also be one of its dispatch's `values`. One name may come in several types. A bool travels as a u32, so
    the types are f32, i32, u32 and i64.
    """

    name: str
    dtype: DType


@dataclass(eq=False, slots=True)
class Shader:
    """The code and the interface of one dispatch. Names of the shader, buffers and uniforms are only hints.

    Buffers are bound in order from binding 0 of group 0, and the uniforms, if any, as one uniform buffer after them.
    Where `addressed` is set there are no bindings: see `parameter_layout`.
    """

    name: str
    threads: int
    buffers: list[Buffer]
    shared: list[Buffer]
    uniforms: list[Uniform]
    body: Block
    addressed: bool = False
    subgroup_width: int | None = None
    """The subgroup width that the code relies on, if it has matrix ops. Shuffles work at any above their masks."""
    notes: tuple[str, ...] = ()
    """Lines for the header comment."""
    private: list[Buffer] = field(default_factory=list)
    """Arrays of which each thread has its own. They have a length, and the access "private"."""
    has_fast_math: bool = False
    """Its compiler may take any float that a function receives or returns to be finite, so its text has none."""

    @property
    def shared_bytes(self) -> int:
        """The workgroup memory that the shader needs."""
        return sum(round_up((buffer.length or 0) * buffer.item_bytes, _SHARED_ALIGNMENT) for buffer in self.shared)


@dataclass(eq=False, slots=True)
class Printed(Shader):
    """A shader that was read from a bundle. It has no body, but `code` in the language of the backend that runs it."""

    code: bytes = b""


def parameter_layout(shader: Shader) -> tuple[list[int], int]:
    """The byte offset of each uniform in the shader's parameter block, and the block's size.

    An addressed shader's block starts with the 64-bit address of each buffer. That block is its push constants if
    it fits PUSH_CONSTANT_BYTES; otherwise it is in device memory, and the push constants are its address.
    """
    offsets = []
    end = ADDRESS_BYTES * len(shader.buffers) if shader.addressed else 0
    for uniform in shader.uniforms:
        size = uniform.dtype.itemsize
        offsets.append(round_up(end, size))
        end = offsets[-1] + size
    return offsets, end


def has_effect(node: Node) -> bool:
    """Whether a node must run even if nothing uses it."""
    return node.op in EFFECTS


def prune(body: Block) -> None:
    """Drops what no effect and no result of a body needs, variables that only feed themselves included."""
    parents: dict[Node, Node] = {}
    followers: dict[Node, list[Node]] = {}
    pending = list(body.results)

    def survey(block: Block, parent: Node | None) -> None:
        for node in block.nodes:
            if parent:
                parents[node] = parent
            if node.op == "set":
                followers.setdefault(node.args[0], []).append(node)
            elif node.op == "break_if" and parent:
                followers.setdefault(parent, []).append(node)
            elif has_effect(node):
                pending.append(node)
            if node.block:
                survey(node.block, node)

    survey(body, None)
    live = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            pending += followers.get(node, ())
            if node in parents:
                pending.append(parents[node])

    def sweep(block: Block) -> None:
        block.nodes = [node for node in block.nodes if node in live]
        for node in block.nodes:
            if node.block:
                sweep(node.block)

    sweep(body)


def moves_part(node: Node) -> bool:
    """Whether a node loads or stores only one or two bytes."""
    return node.op in ("load", "store_part") and "size" in node.attrs


def is_shared(loop: Node) -> bool:
    """Whether threads wait for each other in a loop, so that none may leave it alone."""
    return any(node.op in ("barrier", "shuffle") for node in walk(loop.body))
