"""From a function of the tensor IR to a plan."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from kgen.compiler.lowering.dispatch import lower
from kgen.compiler.planning.addresses import simplify_indices
from kgen.compiler.planning.bindings import split_wide_statements
from kgen.compiler.planning.bounds import check_bounds
from kgen.compiler.planning.chains import cut_chains
from kgen.compiler.planning.loops import flatten_tiles, place_loops
from kgen.compiler.planning.materialize import materialize
from kgen.compiler.planning.pooling import fit_bindings
from kgen.compiler.planning.repacking import repack_operands
from kgen.compiler.planning.specialize import specialize
from kgen.compiler.planning.splits import split_long
from kgen.compiler.planning.stages import Repeated, Stage, form_stages
from kgen.compiler.planning.stores import avoid_atomics, forward_stores, remove_unused, widen_accumulation
from kgen.compiler.planning.work import Work
from kgen.compiler.scheduling import schedules
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.errors import DeviceError
from kgen.ir.nodes import Block
from kgen.ir.plan import MAX_ELEMENTS, Dispatch, Facts, Plan, Repeat
from kgen.ir.target import Target
from kgen.ir.tensor import Function

Chooser = Callable[[Sequence[Schedule]], int]
"""Given a stage's schedules, best first, says which to try first."""


def compile_plan(function: Function, facts: Facts, target: Target, choose: Chooser | None = None) -> Plan:
    """Plans `function` for every call that `facts` admit. `function` is left as it is."""
    try:
        return _plan(function, specialize(function, facts, target), choose)
    except DeviceError:  # The bindings ran out.
        work = specialize(function, facts, target)
        work.sectioned = True
    return _plan(function, work, choose)


def _plan(function: Function, work: Work, choose: Chooser | None) -> Plan:
    asserts = check_bounds(work)
    flatten_tiles(work)
    avoid_atomics(work.body)
    place_loops(work, work.body)
    widen_accumulation(work)
    forward_stores(work)
    simplify_indices(work)
    repack_operands(work)
    cut_chains(work)
    materialize(work)
    split_wide_statements(work)
    while split_long(work):
        remove_unused(work)
        materialize(work)
    stages = fit_bindings(work, form_stages(work), set(work.made))
    steps = _lower_steps(work, stages, choose, count())
    checked = dataclasses.replace(function, body=Block(function.body.nodes + asserts))
    return _finish(work, Plan(checked, [], steps, work.faults))


def _lower_steps(
    work: Work, stages: list[Stage | Repeated], choose: Chooser | None, numbers: Iterator[int]
) -> list[Dispatch | Repeat]:
    steps: list[Dispatch | Repeat] = []
    for stage in stages:
        if isinstance(stage, Repeated):
            steps.append(Repeat(**stage.loop.attrs, steps=_lower_steps(work, stage.steps, choose, numbers)))
        else:
            steps += _lower_stage(work, stage, choose, f"{work.name}_{next(numbers)}")
    return steps


def _lower_stage(work: Work, stage: Stage, choose: Chooser | None, name: str) -> list[Dispatch]:
    candidates = schedules(work, stage)
    if choose:
        candidates.insert(0, candidates[choose(candidates)])
    for schedule in candidates[:-1]:
        try:
            return lower(work, stage, schedule, name)
        except Unfit:
            continue
    return lower(work, stage, candidates[-1], name)


def _finish(work: Work, plan: Plan) -> Plan:
    """Lists the tensors that the host must make, and the sizes that it must check."""
    bound = {binding.tensor for dispatch in plan.dispatches() for binding in dispatch.bindings}
    plan.tensors = [tensor for tensor in work.made if tensor.name in bound or tensor in work.returned]
    for size in dict.fromkeys([*work.ranges, *(tensor.size for tensor in plan.tensors)]):
        if size.high > MAX_ELEMENTS and not any(atom.text.startswith("<") for atom in size.variables()):
            plan.ranges.append(size)
    return plan
