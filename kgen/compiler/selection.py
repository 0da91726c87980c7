"""Picks the schedule of a stage, and lowers it.

It takes the likeliest proposal that fits the device. For a large call, if that one seems slow, it also lowers rivals
and compares their estimates. If the winner would spill registers, it looks for a lighter one. The author's hints
then overrule that choice, if another schedule meets more of them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from kgen.compiler.estimates.pressure import register_pressure
from kgen.compiler.lowering.dispatch import Lowered, lower
from kgen.compiler.planning.fit_bindings import OutOfBindings
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling import propose
from kgen.compiler.scheduling.hints import following_hints, unmet_hints
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.ir.nodes import walk

Chooser = Callable[[Sequence[Schedule]], int]
"""Given a stage's schedules, best first, gives the position of the one to try first. Tuning and tests supply one."""

MARGIN = 0.9
"""Estimates are rough, so a rival wins only if it promises to take less than this share of the time."""
SPILL_SLOWDOWN = 3
"""A schedule that barely spills is kept if those that do not spill are estimated to take this many times as long."""
_MOST_LIGHTER = 6
"""The most lighter schedules that are lowered in search of one that does not spill."""
_NODES_A_SECOND = 3e8
"""The budget of the search: how many nodes it may lower for each second that it could save in one call.

To save 10 us, it may lower 3,000 nodes, which takes about 30 ms.
"""


class Effort:
    """A budget that keeps the time spent on comparing plans and schedules in line with what that could save.

    It counts lowered nodes and not seconds, so the same call always gets the same plan. The nodes also count against
    the `whole` budget that this one is a part of.
    """

    def __init__(self, most_nodes: int, whole: "Effort | None" = None) -> None:
        self._nodes, self._most_nodes, self._whole = 0, most_nodes, whole

    def lower(self, state: PlanningState, stage: Stage, schedule: Schedule, name: str) -> Lowered:
        """Lowers a stage under a schedule, and charges the budget for it."""
        lowered = lower(state, stage, schedule, name)
        nodes = len(stage.nodes) + sum(1 for each in lowered.dispatches for _ in walk(each.shader.body))
        self._nodes += nodes
        if self._whole:
            self._whole._nodes += nodes
        return lowered

    def can_improve(self, state: PlanningState, seconds: float, least: float) -> bool:
        """Whether an estimate is far enough above the `least` possible for one more try to be worth its time."""
        is_slow = seconds > state.sizes.slack * least
        return is_slow and self._nodes < min((seconds - least) * _NODES_A_SECOND, self._most_nodes)


def select(state: PlanningState, stage: Stage, name: str, choose: Chooser | None, effort: Effort) -> Lowered:
    """Lowers a stage under the best schedule that can be found within the `effort`.

    It raises Unfit if no schedule can run the stage, which only a loop that holds a great deal can cause.
    """
    schedules, rivals = propose(state, stage, every=choose is not None)
    best = None
    if state.is_large:
        best = _best_of(state, stage, name, _first_fit(state, stage, name, schedules, effort), rivals, effort)
        best = _without_spills(state, stage, name, best, schedules, effort)
        schedules = _led_by(best.schedule, schedules)
    if state.hints and schedules:
        schedules = following_hints(state, schedules)
        if best:
            best = _hinted(state, stage, name, best, schedules, effort)
            schedules = _led_by(best.schedule, schedules)
    if choose and schedules:
        schedules = [schedules[choose(schedules)], *schedules]
    return best if best and best.schedule is schedules[0] else _first_fit(state, stage, name, schedules, effort)


def is_better(seconds: float, best: float) -> bool:
    """Whether an estimate beats the `best` so far by the margin."""
    return seconds < MARGIN * best


def _led_by(first: Schedule, schedules: list[Schedule]) -> list[Schedule]:
    """The schedules, with `first` at their head. The last one, which fits every device, is still the last."""
    return [first, *(other for other in schedules[:-1] if other is not first), schedules[-1]]


def _hinted(
    state: PlanningState, stage: Stage, name: str, unhinted: Lowered, schedules: list[Schedule], effort: Effort
) -> Lowered:
    """The fastest of the `schedules` that meet the most hints, or `unhinted` if none meets more than it does."""

    def misses(schedule: Schedule) -> int:
        return len(unmet_hints(state.hints, schedule))

    closer = [schedule for schedule in schedules if misses(schedule) < misses(unhinted.schedule)]
    try:
        first = _first_fit(state, stage, name, closer, effort)
    except Unfit:
        return unhinted
    rivals = [schedule for schedule in closer if misses(schedule) == misses(first.schedule)]
    best = _best_of(state, stage, name, first, rivals, effort)
    best.cost_of_hints = best.seconds - unhinted.seconds
    return best


def _first_fit(state: PlanningState, stage: Stage, name: str, schedules: list[Schedule], effort: Effort) -> Lowered:
    """Lowers a stage under the first of `schedules` that fits. If none does, it raises the last one's Unfit."""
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
    """The fastest of `first` and those `rivals` that the budget allows to be lowered."""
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
    """Gives `best`, or if that would spill, the first schedule under which a thread holds less and does not spill.

    If all of those spill too, it gives the one whose time multiplied by its overflow is least.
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
    """The register pressure of a stage, as a multiple of what the machine can hold. Above 1, it spills."""
    return max(register_pressure(each.shader) for each in lowered.dispatches) / state.machine.most_pressure
