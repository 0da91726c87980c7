"""Words what a plan tells the kernel's author: the choices that were made, and why it is slow if it is."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from kgen.compiler.lowering.dispatch import Lowered
from kgen.compiler.planning.dataflow import is_part_of_axis, stores_in
from kgen.compiler.planning.decisions import Question, subject_of
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.compiler.product_advice import missed_products, stored_products
from kgen.compiler.scheduling.hints import unmet_hints
from kgen.ir.nodes import Node, walk
from kgen.ir.plan import Dispatch, Plan, Remark, Repeat, seconds_of
from kgen.ir.tensor import spans

_SLOWDOWN = 3
"""A plan counts as slow if it takes this many times the least that its formula needs."""
_REPEATS = 4
"""A plan counts as repeating work if it does this many times the work of its formula."""
_LONG_LOOP = 256
"""A host loop is worth a warning from this many rounds on."""
_LARGE_ROUND = 2**16
"""From this many positions on, one workgroup takes several times as long over a round as a dispatch would."""


def describe_choices(state: PlanningState, rejected: Mapping[Question, float]) -> list[Remark]:
    """A remark for each of planning's choices.

    For those that were tried both ways, `rejected` has the estimate of the loser, as a ratio to that of the winner.
    """
    remarks = []
    for question, answer in state.decisions.answers.items():
        if question in state.decisions.superseded:
            continue
        other = rejected.get(question)
        if other is None:
            reason = "that is the usual choice, and no other was tried"
        elif other == math.inf:
            reason = "the other way takes too much memory or too many registers, or fits no schedule"
        elif other > 1:
            reason = f"the other way would take at least {other:.2f} times as long"
        else:
            reason = "the other way would be no clear gain"
        remarks.append(Remark(f"{question.describe(answer)}: {reason}", question.at))
    return remarks


def find_warnings(state: PlanningState, plan: Plan, stages: list[Lowered], least: float) -> list[Remark]:
    """The `PerformanceWarning`s of a plan whose formula needs `least` seconds: unmet hints, and why it is slow."""
    found = list(_unmet_hints(state, plan, stages))
    if plan.seconds - least >= state.sizes.worth_warning:
        is_slow = plan.seconds >= _SLOWDOWN * least
        causes = itertools.chain(
            _costly_hints(state, plan, stages),
            _long_repeats(state, plan.steps),
            _lonely_loops(state),
            _repeated_work(state, stages) if is_slow else (),
            missed_products(state, stages, plan.seconds) if is_slow else (),
            stored_products(state, plan.seconds) if is_slow else (),
        )
        found += itertools.islice(causes, 1)
    return found


def _unmet_hints(state: PlanningState, plan: Plan, stages: list[Lowered]) -> Iterator[Remark]:
    """A warning for the hints that the slowest stage goes against.

    The small stages around it often cannot meet them.
    """
    slowest = max(stages, key=lambda stage: stage.seconds, default=None)
    if slowest and (unmet := unmet_hints(state.hints, slowest.schedule)):
        message = f"{state.name} cannot have {' or '.join(unmet)} on this device, and runs with {slowest.schedule}"
        yield Remark(message, plan.function.at, "Hints are powers of two. `kgen explain --candidates` lists what fits.")


def _costly_hints(state: PlanningState, plan: Plan, stages: list[Lowered]) -> Iterator[Remark]:
    """A warning if the plan would be several times as fast without its hints."""
    hinted = sum(stage.seconds for stage in stages)
    unhinted = hinted - sum(stage.cost_of_hints for stage in stages)
    if hinted >= _SLOWDOWN * unhinted > 0:
        message = f"the hints make {state.name} take about {hinted / unhinted:,.0f} times as long, by the estimate"
        yield Remark(message, plan.function.at, "Drop them, or let tune=True time the schedules.")


def _long_repeats(state: PlanningState, steps: list[Dispatch | Repeat]) -> Iterator[Remark]:
    """A warning for each host loop of many rounds in which launching the dispatches takes longer than their work."""
    for loop in (step for step in steps if isinstance(step, Repeat)):
        dispatches = sum(isinstance(step, Dispatch) for step in loop.steps)
        launching = dispatches * state.machine.dispatch_seconds
        if loop.rounds >= _LONG_LOOP and launching >= seconds_of(loop.steps) / 2:
            yield Remark(
                f"each of this loop's {loop.rounds:,} rounds is a dispatch of its own, with little work to do",
                loop.at,
                "Write a recurrence with kg.scan, or keep the state in a variable that the loop carries, so that "
                "each round needs only what the same element computed before. If it needs its neighbours, as a "
                "stencil does, give each call a batch of problems.",
            )
        yield from _long_repeats(state, loop.steps)


def _lonely_loops(state: PlanningState) -> Iterator[Remark]:
    """A warning for each loop whose rounds are large, but are left to a few workgroups while the others idle."""
    for loop in walk(state.body):
        if "owners" not in loop.attrs or loop.attrs.get("once"):
            continue
        owners = loop.attrs["owners"]
        points = max((state.points(store.axes - owners) for store in stores_in(loop)), default=0)
        if points >= _LARGE_ROUND and _SLOWDOWN * state.points(owners) <= state.units:
            yield Remark(
                f"one workgroup takes all {points:,} positions in each round of this loop, since they depend on each "
                "other and only the device knows when the loop ends",
                loop.at,
                "Loop over range(most), with a bound made of shapes and scalar arguments, and leave it with break. "
                "Each round then gets the whole device.",
            )


def _repeated_work(state: PlanningState, stages: list[Lowered]) -> Iterator[Remark]:
    """A warning for the most recomputed reduction or scan, if the plan does several times the work of its formula."""
    done = sum((stage.work for stage in stages), Counter[Node]())
    needed = {node: state.points(space_of(state, node)) for node in done}
    for node in done:
        for part in filter(is_part_of_axis, spans(node)):
            needed[node] //= part.attrs.get("parts") or state.points(part.axes)
    if sum(done.values()) >= _REPEATS * sum(needed.values()) > 0:
        node = max(done, key=lambda node: done[node] - needed[node])
        yield Remark(
            f"{subject_of(node)} is computed about {done[node] / needed[node]:,.0f} times over",
            node.at,
            "Store it with .order(...) ahead of its uses, outside any loop, and load it where it is needed.",
        )
