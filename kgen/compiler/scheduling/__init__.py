"""Chooses how the axes of a stage are laid over workgroups, threads and registers."""

from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.pairwise import pairwise_schedules
from kgen.compiler.scheduling.schedule import Schedule
from kgen.compiler.scheduling.streaming import serial_schedule, streaming_schedules
from kgen.compiler.scheduling.tiling import product_schedules


def schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The ways to run a stage, best first. The last one is slow, and fits every device."""
    if stage.statements[0].block:
        return [serial_schedule(state, stage)]
    products = {node: found for node in stage.nodes if (found := find_product(state, node))}
    tiled = product_schedules(state, stage, products) if products else pairwise_schedules(state, stage)
    return [*tiled, *streaming_schedules(state, stage), serial_schedule(state, stage)]
