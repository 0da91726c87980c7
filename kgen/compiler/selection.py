"""Picks the schedule of a stage: the likeliest that fits, unless that seems slow and a rival's estimate is better."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from kgen.compiler.estimates.pressure import register_pressure
from kgen.compiler.lowering.dispatch import Lowered, lower
from kgen.compiler.planning.fit_bindings import OutOfBindings
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling import propose
from kgen.compiler.scheduling.hints import following_hints
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.ir.nodes import walk

Chooser = Callable[[Sequence[Schedule]], int]
"""Given a stage's schedules, best first, says which to try first."""

MARGIN = 0.9
"""Estimates are rough, so a rival must promise to take this share of the time, or less."""
SPILL_SLOWDOWN = 3
"""A schedule that just spills is kept if those that do not are estimated to take this many times as long."""
_MOST_LIGHTER = 6
"""The lighter schedules that are lowered in search of one that does not spill."""
_NODES_A_SECOND = 3e8
"""The nodes of shaders that may be lowered in search of one second a call: 3,000, or about 30 ms, for 10 us."""


class Effort:
    """Keeps the time that one compilation spends on comparing in line with what that could save.

    It counts nodes and not seconds, so the same call always gets the same plan. They also count towards the `whole`
    that this effort is a part of.
    """

    def __init__(self, most_nodes: int, whole: "Effort | None" = None) -> None:
        self._nodes, self._most_nodes, self._whole = 0, most_nodes, whole

    def lower(self, state: PlanningState, stage: Stage, schedule: Schedule, name: str) -> Lowered:
        lowered = lower(state, stage, schedule, name)
        nodes = len(stage.nodes) + sum(1 for each in lowered.dispatches for _ in walk(each.shader.body))
        for effort in filter(None, (self, self._whole)):
            effort._nodes += nodes
        return lowered

    def can_improve(self, state: PlanningState, seconds: float, least: float) -> bool:
        """Whether an estimate is far enough above the `least` possible for one more try to be worth its time."""
        is_slow = seconds > state.sizes.slack * least
        return is_slow and self._nodes < min((seconds - least) * _NODES_A_SECOND, self._most_nodes)


def select(state: PlanningState, stage: Stage, name: str, choose: Chooser | None, effort: Effort) -> Lowered:
    """Lowers a stage. Raises Unfit if no schedule can run it, which only a loop that holds much can cause."""
    schedules, rivals = propose(state, stage, every=choose is not None)
    if state.hints and schedules:
        schedules, rivals = following_hints(state, schedules), []
    best = None
    if state.is_large and not state.hints:
        best = _best_of(state, stage, name, _first_fit(state, stage, name, schedules, effort), rivals, effort)
        best = _without_spills(state, stage, name, best, schedules, effort)
        schedules = [best.schedule, *(other for other in schedules[:-1] if other is not best.schedule), schedules[-1]]
    if choose and schedules:
        schedules = [schedules[choose(schedules)], *schedules]
    return best if best and best.schedule is schedules[0] else _first_fit(state, stage, name, schedules, effort)


def is_better(seconds: float, best: float) -> bool:
    return seconds < MARGIN * best


def _first_fit(state: PlanningState, stage: Stage, name: str, schedules: list[Schedule], effort: Effort) -> Lowered:
    unfit = Unfit("no workgroup can hold what the loop carries")
    for schedule in schedules:
        try:
            return effort.lower(state, stage, schedule, name)
        except Unfit as reason:
            unfit = reason
    raise unfit


def _best_of(
    state: PlanningState, stage: Stage, name: str, first: Lowered, rivals: list[Schedule], effort: Effort
) -> Lowered:
    best = first
    least = sum(each.estimate.limits["memory"] + state.machine.dispatch_seconds for each in first.dispatches)
    for schedule in rivals:
        if not effort.can_improve(state, best.seconds, least):
            break
        if schedule is not first.schedule:
            with suppress(Unfit, OutOfBindings):
                rival = effort.lower(state, stage, schedule, name)
                if is_better(rival.seconds, first.seconds) and rival.seconds < best.seconds:
                    best = rival
    return best


def _without_spills(
    state: PlanningState, stage: Stage, name: str, best: Lowered, schedules: list[Schedule], effort: Effort
) -> Lowered:
    """Gives `best`, or if that would spill, the first schedule under which a thread holds less and does not.

    If there is none, it gives the one whose time and overflow together are least.
    """
    overflow = overflow_of(state, best)
    if overflow <= 1:
        return best
    longest = SPILL_SLOWDOWN * overflow * best.seconds
    most_bits, tries = best.schedule.register_bits - 1, 0
    # Stencils are listed late, and one with a smaller block is far closer to a stencil's speed than the others are.
    for schedule in sorted(schedules, key=lambda other: bool(other.unrolled) != bool(best.schedule.unrolled)):
        if schedule.register_bits <= most_bits and tries < _MOST_LIGHTER:
            tries += 1
            with suppress(Unfit, OutOfBindings):
                lighter = effort.lower(state, stage, schedule, name)
                if (left := overflow_of(state, lighter)) > 1:
                    most_bits = schedule.register_bits - max(int(math.log2(left)), 1)
                    if lighter.seconds * left < best.seconds * overflow:
                        best, overflow = lighter, left
                elif lighter.seconds < longest:
                    return lighter
    return best


def overflow_of(state: PlanningState, lowered: Lowered) -> float:
    """The register pressure of a stage, as a multiple of what the machine bears."""
    return max(register_pressure(each.shader) for each in lowered.dispatches) / state.machine.most_pressure
