"""How fast a GPU is, and how much work it holds at once.

A `Target`'s limits say what a shader may do. Its `Machine` says what that costs, so a wrong machine loses speed and
never changes an answer. A compute unit is what NVIDIA calls a multiprocessor, and a cycle is one tick of its clock.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sizes:
    """The thresholds at which the planner's and the scheduler's first guesses change.

    They were fitted on an H200. Unless one says otherwise, it counts points, which are positions along axes.
    """

    cheap_reduction: int = 8
    """A reduction of at most this many terms costs less than a trip through memory."""
    tolerated_repeats: int = 4
    """A longer reduction may be computed this many times over before it is sent through memory."""
    idle_points: int = 2**10
    """With no more points than this, a compute unit is mostly idle, so repeating a short reduction is free."""
    extra_pass_points: int = 2**18
    """The points for each compute unit at which repeating the norm in `norm(x) @ w` costs as much as a dispatch."""
    starved_rows: tuple[int, int] = (64, 2**22)
    """The fewest and the most rows whose totals go through memory, where one workgroup would else take them all."""
    shared_row: int = 256
    """The longest row that a workgroup may loop along, so that stores can share a dispatch or values skip memory."""
    long_chain: int = 16
    """Fewer pointwise ops than this cost less than a trip through memory."""

    product_side: int = 8
    """The fewest rows and columns of a product.

    With fewer, a tile is mostly padding, and a plain reduction is faster.
    """
    product_depth: int = 4
    """The shortest sum of a product. A shorter one is not worth a trip through shared memory."""
    repack_reuses: int = 512
    """How often each element of an operand must be used, for repacking it to be worth the copy."""
    repack_products: int = 2**30
    """The fewest multiplications of a convolution that repacks its operands, which takes two more dispatches."""
    band_height: int = 8
    """The most rows of tiles in a band. On an H200, 16 were no faster."""
    banded_cache_share: float = 1
    """A product gets bands if a row of its tiles reads more than this share of the cache."""
    streamed_rows: int = 64
    """The fewest rows of a product that streams one operand.

    With fewer, too few threads are left to stage the other.
    """

    row_window: tuple[int, int] = (4096, 2**18)
    """The shortest and the longest window of a split reduction that runs along memory."""
    column_window: tuple[int, int] = (64, 4096)
    """The same, for a reduction that runs across memory, down columns."""
    product_window: tuple[int, int] = (128, 2**15)
    """The same, for the sum of a product."""
    sliced_points: int = 2**17
    """A product on matrix units is not split if each workgroup would read at most this many elements of an operand."""
    split_points: int = 2**18
    """A reduction down columns with fewer points is not split, since it ends before a second dispatch could start."""
    split_groups: int = 16
    """The workgroups that such a split aims to give each compute unit."""

    loop_threads: int = 4096
    """The fewest owners with which a loop inside one dispatch keeps the device busy."""
    long_round: int = 2048
    """The points of one round of a loop that take a thread as long as a dispatch takes the device."""
    unmasked_chunks: int = 4
    """The fewest chunks for which a loop is worth a second copy of its body, with no masks."""
    tally_updates: int = 64
    """The fewest updates for each element of a small tensor at which a copy in shared memory pays."""
    pair_reuse: int = 16
    """How often each loaded element must be used, for threads to hold squares of pairs."""
    pair_points: int = 2**20
    """The fewest pairs for such squares. With fewer, they leave too few threads."""
    pair_depth: int = 16
    """The shortest reduction of pairs that takes its operands through shared memory, as a product does."""
    spread_length: int = 256
    """A ragged range that is typically this long is worth several workgroups."""
    phase_points: int = 32
    """The fewest points in a row, for a workgroup that takes that one row through phases to be busy."""
    phase_rows: int = 1
    """The fewest such rows for each compute unit."""
    phase_reduction: int = 32
    """The longest reduction that one thread of such a workgroup takes by itself."""
    long_row: int = 512
    """A row of a ragged reduction gets workgroups of its own only if it is longer than this."""
    skewed_points: int = 2**23
    """The smallest ragged reduction in which long rows are looked for. In a smaller one, that adds over a tenth."""
    realigned_row: int = 256
    """The shortest odd row that is worth the masks which let its narrow elements be stored in whole words."""
    bordered_tiles: int = 12
    """The fewest tiles along a side of a stencil at which the inner ones are worth a shader with no clamps."""

    large_call: int = 2**18
    """A call that works on fewer points takes its first guesses, since compiling is most of its cost."""
    slack: float = 1.3
    """Other plans and schedules are tried only while the estimate is over this many times the least possible."""
    worth_warning: float = 1e-4
    """The fewest seconds that a call must lose to get a warning."""


@dataclass(frozen=True, slots=True)
class Machine:
    """The figures of one family of GPUs. Sizes are in bytes, and a register holds four."""

    name: str
    compute_units: int
    """The number of compute units to assume, for a device that does not say how many it has."""
    clock: float
    """The cycles in a second."""
    lanes: int
    """The f32 multiply-adds that a compute unit does in a cycle."""
    matrix_lanes: int
    """The f16 multiply-adds that its matrix units do in a cycle, as far as a shader can feed them.

    With 0, they are unused.
    """
    subgroup_width: int
    """How many neighbouring threads run, and load, together."""
    workgroup_threads: int
    """The most threads that are worth putting in one workgroup."""
    unit_threads: int
    """The most threads that a compute unit holds."""
    unit_groups: int
    """The most workgroups that it holds."""
    least_subgroups: int
    """The fewest subgroups that a compute unit needs at once, for none of its schedulers to idle."""
    unit_registers: int
    """The registers of a compute unit, which its threads share out."""
    unit_shared_bytes: int
    """The shared memory of a compute unit, which its workgroups share out."""
    thread_registers: int
    """The most registers that one thread can have. If it needs more, it spills."""
    most_pressure: int
    """The most words that a shader, as written, can have live and not spill. It depends on how the driver reorders."""
    unrolled_steps: int
    """The positions of a product's sum in one round of its inner loop. Some drivers load for them all at once."""
    memory_bandwidth: float
    """The bytes a second from device memory, for each compute unit, so that it scales with the size of the card."""
    memory_latency: int
    """The cycles that a load from device memory takes."""
    cache_bytes: int
    """The size of the cache that all compute units share."""
    cache_bandwidth: float
    """The bytes a second from that cache, for each compute unit."""
    sector_bytes: int
    """Memory is read and written in aligned pieces of this size."""
    line_bytes: int
    """A compute unit moves one line, to or from its own cache or its shared memory, in a cycle."""
    atomic_cycles: float
    """The cycles that a compute unit takes to update one sector of device memory atomically."""
    dispatch_seconds: float
    """The time of a dispatch that does nothing."""
    launch_cycles: int = 140
    """The cycles that a compute unit takes to start a workgroup, which limits a dispatch of very small ones."""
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
    most_pressure=1024,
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
