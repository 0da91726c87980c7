"""What the compiler may rely on in a device."""

from dataclasses import dataclass

from kgen.ir.machine import NVIDIA, Machine
from kgen.ir.types import DType, Fragment

BINDING_ALIGNMENT = 256
"""Every device can start a binding at a multiple of this many bytes."""

Bit = tuple[str, int]
"""One bit of a fragment's coordinates: ("row", 2) or ("column", 0)."""


@dataclass(frozen=True, slots=True)
class Limits:
    """A device's limits.

    Threads and shared bytes are those of one workgroup, and `max_groups` is along one side of a grid.
    """

    max_threads: int
    max_groups: int
    shared_bytes: int
    max_bindings: int
    max_binding_bytes: int
    max_buffer_bytes: int | None
    subgroup_width: int | None = None
    """The fewest lanes that a subgroup has."""
    compute_units: int | None = None


@dataclass(frozen=True, slots=True)
class FragmentMap:
    """Where a matrix unit keeps the elements of a fragment.

    Each bit of a lane's number, and each bit of an element's position within that lane, stands for one bit of the row
    or of the column. With `lanes[0] == ("column", 1)`, the odd lanes hold the columns 2, 3, 6, 7 and so on.
    """

    lanes: tuple[Bit, ...]
    elements: tuple[Bit, ...]


@dataclass(frozen=True, slots=True)
class MatrixUnit:
    """One shape of the cooperative matrix product `a @ b + c`, with the maps that a probe found on the device.

    An operand's map is None if its elements follow none. That operand can then only be loaded from memory.
    """

    a: Fragment
    b: Fragment
    c: Fragment
    c_map: FragmentMap
    a_map: FragmentMap | None
    b_map: FragmentMap | None
    is_opaque: bool = False
    """Whether no element of a fragment can be reached, even of `c`. Totals then leave through shared memory.

    They are read from there as `c_map` says.
    """

    @property
    def operand(self) -> DType:
        """The element type of `a` and `b`."""
        return self.a.element


@dataclass(frozen=True, slots=True)
class Target:
    """The limits and features to compile for.

    The features are:

    - "subgroups": shuffles, with `thread % width` as the lane.
    - "i64": 64-bit integers.
    - "half_rounding": the op `pack_half`.
    - "f16": it is reported, but only matrix units need it.
    - "addresses": buffers are passed by address, so neither their number nor their size is limited.
    - "narrow_stores": the op `store_part` and loads of such parts, which also need "addresses".
    - "float_atomics": atomic storage buffers of f32.
    """

    limits: Limits
    features: frozenset[str] = frozenset()
    matrix_units: tuple[MatrixUnit, ...] = ()
    cuts_loops: bool = False
    """Whether the driver silently ends a thread's loops after some number of steps. Shaders must detect that."""
    machine: Machine = NVIDIA
    flushes_halves: bool = False
    """Whether `unpack_half` may give 0 for a denormal f16."""
    reassociates: bool = False
    """Whether the driver compiles with fast math, which regroups float arithmetic and assumes no result is infinite."""


PROFILES = {
    "webgpu": Target(
        Limits(
            max_threads=256,
            max_groups=65535,
            shared_bytes=16 << 10,
            max_bindings=8,
            max_binding_bytes=128 << 20,
            max_buffer_bytes=256 << 20,
        )
    ),
    "vulkan1.3": Target(
        Limits(
            max_threads=128,
            max_groups=65535,
            shared_bytes=16 << 10,
            max_bindings=4,
            max_binding_bytes=128 << 20,
            max_buffer_bytes=1 << 30,
        )
    ),
}
"""The named targets. Each has the limits that every device of that API guarantees."""
