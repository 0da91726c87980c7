"""The families of GPU that kgen schedules for. `machine.py` says what each figure means.

Only NVIDIA's figures were measured. For the others, what a compute unit holds comes from the source that each names,
and the limits on registers and threads were fitted until Mesa's compiler for that family no longer spills (`python -m
benchmarks.vendors`). Clocks, bandwidths and latencies are rough values for one card of the family. They only rank
schedules, and size submissions.
"""

from dataclasses import replace

from kgen.ir.machine import NVIDIA, Machine

GENERIC = Machine(
    "generic",
    compute_units=48,
    clock=1.5e9,
    lanes=128,
    matrix_lanes=512,
    subgroup_width=32,
    workgroup_threads=256,
    unit_threads=1024,
    unit_groups=16,
    least_subgroups=4,
    unit_registers=65536,
    unit_shared_bytes=32 << 10,
    thread_registers=104,
    most_pressure=112,
    unrolled_steps=4,
    memory_bandwidth=12e9,
    memory_latency=600,
    cache_bytes=4 << 20,
    cache_bandwidth=32e9,
    sector_bytes=64,
    line_bytes=128,
    atomic_cycles=8,
    dispatch_seconds=5e-6,
)
"""For a GPU that is unknown, and for bundles. It holds no more than any family below, so it spills on none."""

AMD_VEGA = replace(
    GENERIC,
    name="amd-vega",
    compute_units=56,
    lanes=64,
    matrix_lanes=0,
    subgroup_width=64,
    unit_threads=2560,
    least_subgroups=8,
    unit_shared_bytes=64 << 10,
    thread_registers=128,
    most_pressure=192,
    unrolled_steps=16,
    memory_bandwidth=7e9,
    cache_bandwidth=24e9,
)
"""GCN. RADV reports 4 SIMDs a unit, each with 10 waves of 64 lanes and 256 registers a lane. Two waves get 128 each."""

AMD_RDNA2 = replace(
    AMD_VEGA,
    name="amd-rdna2",
    compute_units=60,
    clock=2.1e9,
    subgroup_width=32,
    unit_threads=1024,
    cache_bytes=32 << 20,
    memory_bandwidth=8e9,
)
"""RDNA 1 and 2. RADV reports 2 SIMDs a unit, each with 16 waves and 512 registers for each of 64 lanes.

A shader that uses no subgroups runs 64 wide, and then keeps four waves with 128 registers.
"""

AMD_RDNA3 = replace(
    AMD_RDNA2,
    name="amd-rdna3",
    clock=2.3e9,
    lanes=128,
    matrix_lanes=256,
    unit_registers=98304,
    thread_registers=168,
    most_pressure=256,
    memory_bandwidth=10e9,
)
"""RADV reports half as many registers again as for RDNA 2, and 16 x 16 x 16 matrices."""

AMD_RDNA4 = replace(AMD_RDNA3, name="amd-rdna4", compute_units=56, clock=2.5e9, matrix_lanes=512)
"""RADV reports the same units as for RDNA 3."""

INTEL_XE = replace(
    GENERIC,
    name="intel-xe",
    compute_units=6,
    clock=1.3e9,
    matrix_lanes=0,
    subgroup_width=8,
    unit_threads=896,
    unit_registers=896 * 128,
    unit_shared_bytes=64 << 10,
    thread_registers=112,
    memory_bandwidth=10e9,
    line_bytes=64,
)
"""Intel's integrated GPUs before Xe2. A unit is 16 engines of 7 hardware threads.

Each hardware thread has 128 registers of 8 lanes, of which Mesa's compiler keeps some for its messages.
"""

INTEL_ARC = replace(
    INTEL_XE,
    name="intel-arc",
    compute_units=28,
    clock=2.1e9,
    unit_threads=1024,
    unit_registers=1024 * 128,
    memory_bandwidth=18e9,
    cache_bytes=16 << 20,
)
"""The A series, with 8 hardware threads an engine. Its matrices spill at every size, and llama.cpp refuses them too."""

INTEL_XE2 = replace(
    INTEL_ARC,
    name="intel-xe2",
    compute_units=20,
    clock=2.6e9,
    matrix_lanes=1024,
    subgroup_width=16,
    thread_registers=96,
    most_pressure=104,
    memory_bandwidth=22e9,
)
"""The B series, and integrated GPUs from Lunar Lake on. A unit is 8 engines, whose registers have 16 lanes."""

ADRENO = replace(
    GENERIC,
    name="adreno",
    compute_units=6,
    clock=0.7e9,
    lanes=256,
    matrix_lanes=0,
    subgroup_width=64,
    unit_registers=96 * 4 * 128,
    thread_registers=128,
    most_pressure=192,
    unrolled_steps=16,
    memory_bandwidth=10e9,
    cache_bytes=1 << 20,
    dispatch_seconds=10e-6,
)
"""Qualcomm's. Mesa's `freedreno_devices.py` gives 96 registers of four words to each pair of waves of 64 lanes."""

APPLE = replace(
    GENERIC,
    name="apple",
    compute_units=16,
    clock=1.3e9,
    matrix_lanes=0,
    unit_registers=52 * 1024,
    unit_shared_bytes=64 << 10,
    thread_registers=128,
    most_pressure=128,
    unrolled_steps=16,
    cache_bytes=8 << 20,
)
"""Apple's own. Mesa's `agx_performance.c` has a core hold 1,024 threads of 52 registers, and a thread at most 128."""

MACHINES = {
    machine.name: machine
    for machine in (
        GENERIC,
        NVIDIA,
        AMD_VEGA,
        AMD_RDNA2,
        AMD_RDNA3,
        AMD_RDNA4,
        INTEL_XE,
        INTEL_ARC,
        INTEL_XE2,
        ADRENO,
        APPLE,
    )
}
"""Every family, by its name."""
