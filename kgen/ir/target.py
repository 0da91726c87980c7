"""What the compiler may rely on in a device."""

from dataclasses import dataclass

from kgen.ir.machine import NVIDIA, Machine
from kgen.ir.types import DType, Fragment

Bit = tuple[str, int]
"""One bit of a fragment's coordinates: ("row", 2) or ("column", 0)."""


@dataclass(frozen=True, slots=True)
class Limits:
    """A device's limits. Sizes are in bytes."""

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
    """Which coordinate bit each bit of a lane's number, and of an element's position in that lane, stands for."""

    lanes: tuple[Bit, ...]
    elements: tuple[Bit, ...]


@dataclass(frozen=True, slots=True)
class MatrixUnit:
    """One shape of cooperative matrix product, with the maps that a probe found on the device.

    An operand's map is None where its elements follow none; then it can only be loaded from memory.
    """

    a: Fragment
    b: Fragment
    c: Fragment
    c_map: FragmentMap
    a_map: FragmentMap | None
    b_map: FragmentMap | None
    is_opaque: bool = False
    """No element can be reached, not even of `c`. Totals pass through shared memory, and are read as `c_map` says."""

    @property
    def operand(self) -> DType:
        return self.a.element


@dataclass(frozen=True, slots=True)
class Target:
    """Limits and features to compile for.

    Features: "subgroups" (shuffles, with `thread % width` as the lane), "i64", "half_rounding" (`pack_half`), "f16"
    (reported, but needed only by matrix units), "addresses" (buffers are passed by address, so neither their
    number nor their size is limited), and with that, "narrow_stores" (`store_part`); "float_atomics" (atomic storage
    buffers of f32).
    """

    limits: Limits
    features: frozenset[str] = frozenset()
    matrix_units: tuple[MatrixUnit, ...] = ()
    cuts_loops: bool = False
    """The driver ends a thread's loops silently after some number of steps, so shaders must look out for that."""
    machine: Machine = NVIDIA
    flushes_halves: bool = False
    """`unpack_half` may give 0 for a denormal f16."""
    reassociates: bool = False
    """The driver compiles with fast math: it regroups float arithmetic, and assumes that no result is infinite."""


PROFILES = {
    "webgpu": Target(Limits(256, 65535, 16 << 10, 8, 128 << 20, 256 << 20)),
    "vulkan1.3": Target(Limits(128, 65535, 16 << 10, 4, 128 << 20, 1 << 30)),
}
