"""Takes a function of the tensor IR to a plan: it runs the planning passes, then schedules and lowers each stage.

The passes take a first guess at each choice, which gives a first draft of the plan. If the call is large and that draft
seems far slower than its formula needs, the search makes further drafts, each with one more choice reversed, and keeps
whatever lowers the estimate.
"""

import dataclasses
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kgen.compiler.advice import describe_choices, find_warnings
from kgen.compiler.estimates.formula import least_seconds
from kgen.compiler.faults import reporting_faults
from kgen.compiler.lowering.dispatch import Lowered
from kgen.compiler.planning.accumulation import avoid_atomics, widen_accumulation
from kgen.compiler.planning.atomics import enclose_atomics, forget_unused_results, home_atomics
from kgen.compiler.planning.centre_bytes import centre_bytes
from kgen.compiler.planning.check_bounds import check_bounds
from kgen.compiler.planning.copy_gathered_rows import copy_gathered_rows
from kgen.compiler.planning.cut_chains import cut_chains
from kgen.compiler.planning.decisions import Decisions, Question
from kgen.compiler.planning.drop_repeated_terms import drop_repeated_terms
from kgen.compiler.planning.factor_sums import factor_sums
from kgen.compiler.planning.fit_bindings import OutOfBindings, fit_bindings
from kgen.compiler.planning.flatten_tiles import flatten_tiles
from kgen.compiler.planning.form_stages import form_stages
from kgen.compiler.planning.forward_stores import forward_stores, remove_unused
from kgen.compiler.planning.inline_tensors import inline_tensors
from kgen.compiler.planning.join_phases import join_phases
from kgen.compiler.planning.keep_local_arrays import keep_local_arrays
from kgen.compiler.planning.materialize import materialize
from kgen.compiler.planning.measure_loops import measure_loops
from kgen.compiler.planning.merge_borders import merge_borders
from kgen.compiler.planning.nest_reductions import nest_reductions
from kgen.compiler.planning.place_loops import cannot_repeat, place_loops
from kgen.compiler.planning.products import allow_thin_products
from kgen.compiler.planning.repack_operands import repack_operands
from kgen.compiler.planning.reports import store_reports
from kgen.compiler.planning.scan_totals import reduce_scans
from kgen.compiler.planning.scratch_budget import is_scratch_modest
from kgen.compiler.planning.share_loads import share_loads
from kgen.compiler.planning.share_loop_rows import share_loop_rows
from kgen.compiler.planning.simplify_indices import simplify_indices
from kgen.compiler.planning.specialize import specialize
from kgen.compiler.planning.spill_loops import detach_loops
from kgen.compiler.planning.split_axes import split_axes
from kgen.compiler.planning.split_long import split_long
from kgen.compiler.planning.split_long_rows import split_long_rows
from kgen.compiler.planning.split_wide_statements import split_wide_statements
from kgen.compiler.planning.stages import Repeated, Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.sum_loops import sum_loops
from kgen.compiler.planning.unroll_loops import unroll_loops
from kgen.compiler.scheduling.schedule import Unfit
from kgen.compiler.selection import Chooser, Effort, is_better, overflow_of, select
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.plan import MAX_ELEMENTS, Dispatch, Facts, Plan, Repeat, seconds_of
from kgen.ir.target import Target
from kgen.ir.tensor import Function

Observer = Callable[[str, PlanningState], None]
"""A function that is called after each planning pass, with the name of the pass and the state that it left."""

_T = TypeVar("_T")
_MOST_TRIALS = 8
"""The most drafts that are tried after the first, which bounds the time to compile."""
_NODES_A_PLAN, _NODES_IN_ALL = 30_000, 100_000
"""The budgets of lowered nodes, for the schedules of one draft and for all drafts. Each node takes about 10 us."""
_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows `observer` every pass of every plan that is compiled meanwhile, to print or verify it."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@reporting_faults
def compile_plan(function: Function, facts: Facts, target: Target, choose: Chooser | None = None) -> Plan:
    """Compiles a plan of `function` that is right for every call that `facts` admit. `function` is left as it is.

    `choose` overrides the choice of each stage's schedule, for tuning and for tests.
    """
    # Lowering makes many objects that all stay alive, and searching them for cycles would take a fifth of its time.
    was_collecting = gc.isenabled()
    try:
        if was_collecting:  # Otherwise another thread may have enabled it since, and none would again.
            gc.disable()
        return _Search(function, facts, target).run(choose)
    finally:
        if was_collecting:
            gc.enable()


def _rewrite(state: PlanningState) -> list[Node]:
    """Runs the passes that rewrite the function, and gives the asserts that the host must check before each call.

    Each pass's docstring says what must run before it.
    """
    # Put the function in the form that the later passes expect, while its accesses are still the user's.
    _run(store_reports, state)
    _run(forget_unused_results, state)
    _run(share_loads, state)
    _run(sum_loops, state)
    _run(measure_loops, state)
    asserts = _run(check_bounds, state)

    # Find the matrix products, and remove the `tiles` loops that have none.
    _run(drop_repeated_terms, state)
    _run(split_axes, state)
    _run(allow_thin_products, state)
    _run(factor_sums, state)
    _run(centre_bytes, state)
    _run(flatten_tiles, state)
    _run(split_long_rows, state)

    # Decide where each loop and each atomic runs.
    _run(avoid_atomics, state)
    _run(detach_loops, state)
    _run(keep_local_arrays, state)
    _run(enclose_atomics, state)
    _run(place_loops, state)
    _run(home_atomics, state)
    _run(widen_accumulation, state)

    # Remove needless accesses, and make the others cheap.
    _run(forward_stores, state)
    _run(merge_borders, state)
    _run(simplify_indices, state)
    _run(unroll_loops, state)
    _run(repack_operands, state)
    _run(copy_gathered_rows, state)

    # Decide which values go through memory.
    _run(reduce_scans, state)
    _run(nest_reductions, state)
    _run(cut_chains, state)
    _run(materialize, state)
    _run(split_wide_statements, state)
    while _run(split_long, state):
        _run(remove_unused, state)
        _run(materialize, state)
    _run(inline_tensors, state)
    return asserts


def _stages_of(state: PlanningState) -> list[Stage | Repeated]:
    """Groups the statements of the rewritten function into stages, and runs the passes that work on those."""
    stages = _run(form_stages, state)
    stages = join_phases(state, stages)
    stages = share_loop_rows(state, stages)
    return fit_bindings(state, stages, blank=set(state.made))


def _run(planning_pass: Callable[[PlanningState], _T], state: PlanningState) -> _T:
    """Runs one pass, and shows the observers the state that it leaves."""
    outcome = planning_pass(state)
    for observer in _observers:
        observer(planning_pass.__name__, state)
    return outcome


class _Lost(Exception):
    """A draft was given up, since it cannot beat its rival.

    It would take at least `seconds`, or infinity if it does not fit.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds


class _Search:
    """Makes and compares the drafts of one function."""

    def __init__(self, function: Function, facts: Facts, target: Target) -> None:
        self._function, self._facts, self._target = function, facts, target
        self._effort = Effort(_NODES_IN_ALL)
        self._rejected: dict[Question, float] = {}
        """For each choice that was tried both ways, the loser's estimate over the winner's. Infinite if it failed."""

    def run(self, choose: Chooser | None) -> Plan:
        """Gives the best plan that was found, with its remarks and warnings."""
        measured = specialize(self._function, self._facts, self._target)
        measure_loops(measured)
        least = least_seconds(measured) if measured.is_large else math.inf
        if measured.is_large:
            best = self._improved(self._first_draft(None), least)
            if choose:
                best = self._draft(best.state.decisions.overruled, choose)
        else:
            best = self._first_draft(choose)
        plan = best.plan
        plan.least_seconds = least if measured.is_large else None
        plan.choices = describe_choices(best.state, self._rejected)
        plan.warnings = find_warnings(best.state, plan, best.lowered, least)
        return plan

    def _first_draft(self, choose: Chooser | None) -> "_Draft":
        """The draft that takes every first guess."""
        try:
            return self._draft(frozenset(), choose)
        except Unfit:
            # Only a loop that the host cannot repeat is given to a workgroup at the first guess.
            loops = (node for node in walk(self._function.body) if node.op in ("range", "while"))
            raise cannot_repeat(next(loops)) from None

    def _improved(self, best: "_Draft", least: float) -> "_Draft":
        """Reverses one decision at a time, and gives the best draft. `least` is the time that the formula needs."""
        for _ in range(_MOST_TRIALS):
            decisions = best.state.decisions
            question = next((each for each in decisions.answers if each not in self._rejected), None)
            # A choice changes about two stages, so it gains little where the time is spread over many.
            slowest = max((seconds_of([step]) for step in best.plan.steps), default=0)
            within_reach = max(least, best.plan.seconds - 2 * slowest)
            if question is None or not self._effort.can_improve(best.state, best.plan.seconds, within_reach):
                break
            try:
                trial = self._draft(decisions.overruled | {question}, None, rival=best)
            except _Lost as lost:
                self._rejected[question] = _ratio(lost.seconds, best)
            except (Unfit, OutOfBindings):
                self._rejected[question] = math.inf
            else:
                self._rejected[question], best = _ratio(best.plan.seconds, trial), trial
        return best

    def _draft(self, overruled: frozenset[Question], choose: Chooser | None, rival: "_Draft | None" = None) -> "_Draft":
        """Makes the draft with some decisions `overruled`. If the bindings run out, it plans again in sections."""

        def start(sectioned: bool) -> PlanningState:
            state = specialize(self._function, self._facts, self._target)
            state.decisions, state.sectioned = Decisions(overruled), sectioned
            return state

        try:
            return _Draft(self._function, start(sectioned=False), choose, rival, self._effort)
        except OutOfBindings:
            return _Draft(self._function, start(sectioned=True), choose, rival, self._effort)


def _ratio(seconds: float, winner: "_Draft") -> float:
    """A time as a multiple of a draft's. A draft with nothing to launch counts as one empty dispatch."""
    return seconds / (winner.plan.seconds or winner.state.machine.dispatch_seconds)


class _Draft:
    """One plan, made by running the passes on a state and lowering its stages.

    It raises _Lost unless it beats its `rival`.
    """

    def __init__(
        self, function: Function, state: PlanningState, choose: Chooser | None, rival: "_Draft | None", effort: Effort
    ) -> None:
        self.state, self._choose, self._rival, self._effort = state, choose, rival, Effort(_NODES_A_PLAN, effort)
        self.lowered: list[Lowered] = []
        asserts = _rewrite(state)
        if rival and not is_scratch_modest(state, rival.state):
            raise _Lost
        steps = self._lower(_stages_of(state))
        checked = dataclasses.replace(function, body=Block(function.body.nodes + asserts))
        self.plan = Plan(checked, [], steps, state.faults)
        self._list_host_work()

    def _lower(self, stages: list[Stage | Repeated]) -> list[Dispatch | Repeat]:
        """Lowers stages to steps. It gives up as soon as those so far are no better than the whole of the rival."""
        steps: list[Dispatch | Repeat] = []
        for stage in stages:
            if isinstance(stage, Repeated):
                rounds = math.ceil(self.state.rounds[stage.loop])
                steps.append(
                    Repeat(**stage.loop.attrs, steps=self._lower(stage.steps), rounds=rounds, at=stage.loop.at)
                )
            else:
                name = f"{self.state.name}_{len(self.lowered)}"
                self.lowered.append(select(self.state, stage, name, self._choose, self._effort))
                steps += self.lowered[-1].dispatches
                if self._rival and self._spills(self.lowered[-1:]) and not self._spills(self._rival.lowered):
                    raise _Lost
            if self._rival and not is_better(seconds_of(steps), self._rival.plan.seconds):
                raise _Lost(seconds_of(steps))
        return steps

    def _spills(self, stages: list[Lowered]) -> bool:
        """Whether some shader holds more than the machine's threads can.

        The estimate of its time does not count that.
        """
        return any(overflow_of(self.state, stage) > 1 for stage in stages)

    def _list_host_work(self) -> None:
        """Lists the tensors that the host must make, and the sizes that it must check."""
        state, plan = self.state, self.plan
        bound = {binding.tensor for dispatch in plan.dispatches() for binding in dispatch.bindings}
        plan.tensors = [tensor for tensor in state.made if tensor.name in bound or tensor in state.returned]
        grids = (size for lowered in self.lowered for size in lowered.ranges)
        for size in dict.fromkeys([*state.ranges, *grids, *(tensor.size for tensor in plan.tensors)]):
            # A name such as "<round 3>" is the counter of a repeat, which has no value before the plan runs.
            if size.high > MAX_ELEMENTS and not any(atom.text.startswith("<") for atom in size.variables()):
                plan.ranges.append(size)
