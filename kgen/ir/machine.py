"""How fast a GPU is, and how much work it holds at once.

A `Target`'s limits say what a shader may do. Its `Machine` says what that costs, so a wrong machine loses speed and
never changes an answer. A compute unit is what NVIDIA calls a multiprocessor, and a cycle is one tick of its clock.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sizes:
    """The sizes at which the planner's first guess changes. They were fitted on an H200, and count points of axes."""

    cheap_reduction: int = 8
    """A reduction over so many points costs less than a trip through memory."""
    tolerated_repeats: int = 4
    """A longer one may be computed this many times over before it is sent through memory."""
    idle_points: int = 2**10
    """So few points leave a compute unit idle, so a short reduction may be repeated for them all."""
    extra_pass_points: int = 2**18
    """To take a row's norm again, for so many points in each unit of a product with a vector, costs a dispatch."""
    starved_rows: tuple[int, int] = (64, 2**22)
    """The fewest and the most rows whose totals go through memory, if one workgroup would take them in turn."""
    shared_row: int = 256
    """Statements share a dispatch, and values are computed afresh, only if that repeats at most so many points."""
    long_chain: int = 16
    """Fewer pointwise ops than this cost less than a trip through memory."""

    product_side: int = 8
    """With fewer rows or columns, a tile is mostly padding, and a plain reduction is faster."""
    product_depth: int = 4
    """A shorter sum is not worth a trip through shared memory."""
    repack_reuses: int = 512
    """How often each element of an operand must be used, for a copy of it to cost little."""
    repack_products: int = 2**30
    """The multiplications beside which two more dispatches cost little."""
    streamed_rows: int = 64
    """With fewer rows, a product that streams one operand has too few threads left to stage the other."""

    row_window: tuple[int, int] = (4096, 2**18)
    """The shortest and longest parts of a split reduction that runs along memory."""
    column_window: tuple[int, int] = (64, 4096)
    """Likewise, of one that runs across memory."""
    product_window: tuple[int, int] = (128, 2**15)
    """Likewise, of a product's sum."""
    sliced_points: int = 2**17
    """A workgroup of matrix units takes so many elements of an operand in the time that a split would save."""
    split_points: int = 2**18
    """A reduction across memory with fewer points ends before a second dispatch could start."""
    split_groups: int = 16
    """The workgroups that such a split aims to give each compute unit."""

    loop_threads: int = 4096
    """A loop with fewer independent parts leaves most of the device idle."""
    long_round: int = 2048
    """One round of a loop over so many points takes a thread as long as a dispatch takes the device."""
    unmasked_chunks: int = 4
    """A loop over so many chunks is worth a second copy of its body, which has no masks."""
    tally_updates: int = 64
    """The updates for each element of a small tensor from which a copy in shared memory pays."""
    pair_reuse: int = 16
    """How often each loaded element must be used, for threads to hold squares of pairs."""
    pair_points: int = 2**20
    """With fewer pairs, such squares leave too few threads."""
    pair_depth: int = 16
    """A reduction of pairs that is this deep takes its operands through shared memory, as a product does."""
    spread_length: int = 256
    """A ragged range that is typically this long is worth several workgroups."""
    phase_points: int = 32
    """A workgroup that takes one row needs so many points of it to be busy."""
    phase_rows: int = 1
    """And each compute unit needs so many rows."""
    phase_reduction: int = 32
    """The longest reduction that one thread of such a workgroup takes by itself."""
    long_row: int = 512
    """A row of a ragged reduction gets workgroups of its own only if it is longer."""
    skewed_points: int = 2**23
    """In a smaller ragged reduction, the dispatches that look for such rows cost more than a tenth."""
    realigned_row: int = 256
    """An odd row of this length is worth the masks that let its narrow elements be stored in whole words."""
    bordered_tiles: int = 12
    """With so many tiles along a side of a stencil, the inner ones are worth a shader with no clamps."""

    large_call: int = 2**18
    """A call that works on fewer points takes its first guesses, since compiling is most of its cost."""
    slack: float = 1.3
    """Other plans and schedules are tried only while the estimate is this many times the least possible."""
    worth_warning: float = 1e-4
    """No warning is given of a call that loses fewer seconds."""


@dataclass(frozen=True, slots=True)
class Machine:
    """The figures of one family of GPUs. Sizes are in bytes, and a register holds four."""

    name: str
    compute_units: int
    """For a device that does not say how many it has."""
    clock: float
    """In cycles a second."""
    lanes: int
    """The f32 multiply-adds that a compute unit does in a cycle."""
    matrix_lanes: int
    """Likewise, of f16 on its matrix units, as far as a shader can feed them. With 0, they are left unused."""
    subgroup_width: int
    """So many neighbouring threads run, and load, together."""
    workgroup_threads: int
    """The most threads that are worth putting in one workgroup."""
    unit_threads: int
    """The most threads that a compute unit holds."""
    unit_groups: int
    """The most workgroups that it holds."""
    least_subgroups: int
    """With fewer at once, some of a compute unit's schedulers idle."""
    unit_registers: int
    unit_shared_bytes: int
    thread_registers: int
    """A thread that needs more registers spills."""
    most_pressure: int
    """The most words that a shader, as written, can have live and not spill. It depends on how the driver reorders."""
    unrolled_steps: int
    """The positions of a product's sum in one round of its inner loop. Some drivers load for them all at once."""
    memory_bandwidth: float
    """In bytes a second for each compute unit, so that it scales with the size of the card."""
    memory_latency: int
    """The cycles that a load from device memory takes."""
    cache_bytes: int
    """Of the cache that all compute units share."""
    cache_bandwidth: float
    """In bytes a second for each compute unit."""
    sector_bytes: int
    """Memory is read and written in aligned pieces of this size."""
    line_bytes: int
    """A compute unit moves one line, to or from its own cache or its shared memory, in a cycle."""
    atomic_cycles: float
    """What it costs a compute unit to update one sector of device memory atomically."""
    dispatch_seconds: float
    """What a dispatch takes that does nothing."""
    launch_cycles: int = 140
    """A compute unit starts one workgroup in so many cycles, which binds a dispatch of very small ones."""
    sizes: Sizes = Sizes()


NVIDIA = Machine(
    "nvidia",
    compute_units=128,
    clock=1.75e9,
    lanes=128,
    matrix_lanes=1400,
    subgroup_width=32,
    workgroup_threads=1024,
    unit_threads=2048,
    unit_groups=32,
    least_subgroups=4,
    unit_registers=65536,
    unit_shared_bytes=100 << 10,
    thread_registers=255,
    most_pressure=2048,
    unrolled_steps=16,
    memory_bandwidth=32e9,
    memory_latency=600,
    cache_bytes=32 << 20,
    cache_bandwidth=44e9,
    sector_bytes=32,
    line_bytes=128,
    atomic_cycles=3,
    dispatch_seconds=2.5e-6,
)
"""Measured on an H200. Shared memory is that of the GeForce cards, which have less."""
