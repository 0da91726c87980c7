"""From a function of the tensor IR to a plan: planning passes, then a schedule and a shader for each stage."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

from kgen.compiler.lowering.dispatch import lower
from kgen.compiler.planning.accumulation import avoid_atomics, widen_accumulation
from kgen.compiler.planning.check_bounds import check_bounds
from kgen.compiler.planning.cut_chains import cut_chains
from kgen.compiler.planning.fit_bindings import OutOfBindings, fit_bindings
from kgen.compiler.planning.flatten_tiles import flatten_tiles
from kgen.compiler.planning.form_stages import form_stages
from kgen.compiler.planning.forward_stores import forward_stores, remove_unused
from kgen.compiler.planning.materialize import materialize
from kgen.compiler.planning.place_loops import place_loops
from kgen.compiler.planning.repack_operands import repack_operands
from kgen.compiler.planning.simplify_indices import simplify_indices
from kgen.compiler.planning.specialize import specialize
from kgen.compiler.planning.split_long import split_long
from kgen.compiler.planning.split_wide_statements import split_wide_statements
from kgen.compiler.planning.stages import Repeated, Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling import schedules
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.errors import Error, internal_error
from kgen.interrupts import is_from_signal_handler
from kgen.ir.nodes import Block
from kgen.ir.plan import MAX_ELEMENTS, Dispatch, Facts, Plan, Repeat
from kgen.ir.target import Target
from kgen.ir.tensor import Function

_T = TypeVar("_T")

Chooser = Callable[[Sequence[Schedule]], int]
"""Given a stage's schedules, best first, says which to try first."""


Observer = Callable[[str, PlanningState], None]
"""Is shown the name of each planning pass, and the state that it left."""

_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows `observer` every pass of every plan that is compiled meanwhile, to print or verify it."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def compile_plan(function: Function, facts: Facts, target: Target, choose: Chooser | None = None) -> Plan:
    """Plans `function` for every call that `facts` admit. `function` is left as it is."""
    try:
        try:
            return _plan(function, specialize(function, facts, target), choose)
        except OutOfBindings:
            state = specialize(function, facts, target)
            state.sectioned = True
        return _plan(function, state, choose)
    except (Error, MemoryError):
        raise
    except Exception as cause:
        if is_from_signal_handler(cause):
            raise
        raise internal_error(cause, function.at) from cause


def _plan(function: Function, state: PlanningState, choose: Chooser | None) -> Plan:
    def run(rewrite: Callable[[PlanningState], _T]) -> _T:
        outcome = rewrite(state)
        for observer in _observers:
            observer(rewrite.__name__, state)
        return outcome

    asserts = run(check_bounds)
    run(flatten_tiles)
    run(avoid_atomics)
    run(place_loops)
    run(widen_accumulation)
    run(forward_stores)
    run(simplify_indices)
    run(repack_operands)
    run(cut_chains)
    run(materialize)
    run(split_wide_statements)
    while run(split_long):
        run(remove_unused)
        run(materialize)
    stages = fit_bindings(state, run(form_stages), set(state.made))
    steps = _lower_steps(state, stages, choose, count())
    checked = dataclasses.replace(function, body=Block(function.body.nodes + asserts))
    return _finish(state, Plan(checked, [], steps, state.faults))


def _lower_steps(
    state: PlanningState, stages: list[Stage | Repeated], choose: Chooser | None, numbers: Iterator[int]
) -> list[Dispatch | Repeat]:
    steps: list[Dispatch | Repeat] = []
    for stage in stages:
        if isinstance(stage, Repeated):
            steps.append(Repeat(**stage.loop.attrs, steps=_lower_steps(state, stage.steps, choose, numbers)))
        else:
            steps += _lower_stage(state, stage, choose, f"{state.name}_{next(numbers)}")
    return steps


def _lower_stage(state: PlanningState, stage: Stage, choose: Chooser | None, name: str) -> list[Dispatch]:
    candidates = schedules(state, stage)
    if choose:
        candidates.insert(0, candidates[choose(candidates)])
    for schedule in candidates[:-1]:
        try:
            return lower(state, stage, schedule, name)
        except Unfit:
            continue
    return lower(state, stage, candidates[-1], name)


def _finish(state: PlanningState, plan: Plan) -> Plan:
    """Lists the tensors that the host must make, and the sizes that it must check."""
    bound = {binding.tensor for dispatch in plan.dispatches() for binding in dispatch.bindings}
    plan.tensors = [tensor for tensor in state.made if tensor.name in bound or tensor in state.returned]
    for size in dict.fromkeys([*state.ranges, *(tensor.size for tensor in plan.tensors)]):
        if size.high > MAX_ELEMENTS and not any(atom.text.startswith("<") for atom in size.variables()):
            plan.ranges.append(size)
    return plan
