"""Scheduling: proposes ways to lay the axes of a stage over workgroups, threads and registers.

Start with `schedule.py`, which says what a schedule is, and `dims.py`, which fuses axes into dimensions. Most other
files hold one family of schedules. A family suits one kind of work, and puts its own best guess first.
`compiler/selection.py` then chooses among the proposals. A schedule that cannot work is refused by lowering, so nothing
here can cause a wrong answer.
"""

import itertools
from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY
from kgen.compiler.planning.ownership import REGISTER_POINTS, most_points
from kgen.compiler.planning.products import find_contraction, shortest_side
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.cooperative import cooperative_schedules
from kgen.compiler.scheduling.gathers import follows_coordinates, gather_schedules
from kgen.compiler.scheduling.pairwise import pairwise_schedules
from kgen.compiler.scheduling.patches import patch_schedules
from kgen.compiler.scheduling.phases import phase_schedules
from kgen.compiler.scheduling.records import record_schedules
from kgen.compiler.scheduling.scatters import scatter_schedules
from kgen.compiler.scheduling.schedule import Schedule
from kgen.compiler.scheduling.stencils import stencil_schedules
from kgen.compiler.scheduling.streaming import serial_schedule, streaming_schedules, word_schedules
from kgen.compiler.scheduling.tiling import product_schedules

_THIN_SIDE = 32
"""A product with fewer rows or columns than this wastes so much of its tiles that other families may beat it."""
_PAIRWISE_RIVALS, _TILED_RIVALS = 2, 4
"""How many schedules of these families are lowered as rivals of another family's."""


class Proposals(NamedTuple):
    """The ways to run a stage."""

    schedules: list[Schedule]
    """All of them, the likeliest first.

    The last is slow but fits every device, unless a loop holds more than one thread can.
    """
    rivals: list[Schedule]
    """Those that are worth lowering, to compare their estimates, if the first one seems slow."""


def propose(state: PlanningState, stage: Stage, every: bool = False) -> Proposals:
    """Gathers the schedules of each family that applies. With `every`, also those that only tuning would try."""
    if stage.phases:
        return Proposals(phase_schedules(state, stage), [])
    cooperative = cooperative_schedules(state, stage)
    if most_points(stage.held) > REGISTER_POINTS or stage.shared:
        return Proposals(cooperative, cooperative)
    serial, patches = serial_schedule(state, stage), patch_schedules(state, stage)
    if stage.statements[0].block:
        others = [*patches, *word_schedules(state, stage), serial, *cooperative]
        return Proposals([*others, serial] if len(others) > 1 else others, cooperative)
    products = {node: found for node in stage.nodes if (found := find_contraction(state, node))}
    tiled = product_schedules(state, stage, products, every) if products else []
    stencils, streaming = stencil_schedules(state, stage), streaming_schedules(state, stage)
    pairs = pairwise_schedules(state, stage) if all(product.joins for product in products.values()) else []
    scatters, gathers = scatter_schedules(state, stage), gather_schedules(state, stage)
    records = record_schedules(state, stage)
    # Stencils take long to lower, so they wait until streaming is seen to be slow.
    likeliest = stencils if stage.sampled else patches
    is_warp = len(gathers) == 1 and bool(gathers[0].dims.inner) and not likeliest and follows_coordinates(stage)
    if is_warp:
        likeliest = gathers
    families = scatters, tiled, likeliest, pairs, streaming, gathers, stencils, records, cooperative
    schedules = [*dict.fromkeys(itertools.chain(*families)), serial]
    if tiled and all(shortest_side(state, product) >= _THIN_SIDE for product in products.values()):
        # The quick model of matrix units was fitted to attention, and ranks other reductions of a product badly.
        is_reduced = any(node.axes - stage.grid for node in products) and not any(node.block for node in stage.nodes)
        return Proposals(schedules, tiled[:_TILED_RIVALS] if is_reduced and tiled[0].unit else pairs[:_PAIRWISE_RIVALS])
    if scatters or is_warp:
        return Proposals(schedules, [])  # No estimate can tell which addresses will fall together.
    loops = any(node.op in HEAVY for node in stage.nodes)
    # The rivals are the best of each family, then the second best of each, and so on.
    rivals = gathers, stencils, records, pairs, cooperative, tiled[:_TILED_RIVALS], streaming if loops else []
    by_turns = itertools.zip_longest(*rivals)
    return Proposals(schedules, [schedule for turn in by_turns for schedule in turn if schedule])
