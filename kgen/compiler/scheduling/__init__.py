"""Chooses how the axes of a stage are laid over workgroups, threads and registers."""

from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.work import Work
from kgen.compiler.scheduling.pairwise import pairwise_schedules
from kgen.compiler.scheduling.schedule import Schedule
from kgen.compiler.scheduling.streaming import serial_schedule, streaming_schedules
from kgen.compiler.scheduling.tiling import product_schedules


def schedules(work: Work, stage: Stage) -> list[Schedule]:
    """The ways to run a stage, best first. The last one is slow, and fits every device."""
    if stage.statements[0].block:
        return [serial_schedule(work, stage)]
    products = {node: found for node in stage.nodes if (found := find_product(work, node))}
    tiled = product_schedules(work, stage, products) if products else pairwise_schedules(work, stage)
    return [*tiled, *streaming_schedules(work, stage), serial_schedule(work, stage)]
