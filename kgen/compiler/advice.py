"""Words what a plan tells the kernel's author: the choices that were made, and why it is slow if it is."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from kgen.compiler.lowering.dispatch import Lowered
from kgen.compiler.planning.dataflow import cone, depends_on_data, is_part_of_axis, stores_in, surface
from kgen.compiler.planning.decisions import Question, subject_of
from kgen.compiler.planning.products import Product, find_product, shortest_side
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.compiler.scheduling.hints import unmet_hints
from kgen.ir.nodes import Axis, Node, all_axes, walk
from kgen.ir.plan import Dispatch, Plan, Remark, Repeat, seconds_of
from kgen.ir.tensor import bound_axes, indices, spans
from kgen.ir.types import f32

_SLOWDOWN = 3
"""A plan counts as slow if it takes this many times the least that its formula needs."""
_REPEATS = 4
"""A plan counts as repeating work if it does this many times the work of its formula."""
_LONG_LOOP = 256
"""A host loop is worth a warning from this many rounds on."""
_LARGE_ROUND = 2**16
"""From this many positions on, one workgroup takes several times as long over a round as a dispatch would."""
_LARGE_SHARE = 0.3
"""A stage is worth a warning from this share of its plan's time on. A product's gradient has two such stages."""
_MATRIX_GAIN = 2
"""Missing the matrix units is worth a warning where they would be at least this many times as fast."""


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
            _missed_products(state, stages, plan.seconds) if is_slow else (),
            _stored_scores(state, plan.seconds) if is_slow else (),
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


def _missed_products(state: PlanningState, stages: list[Lowered], seconds: float) -> Iterator[Remark]:
    """A warning for each slow sum that a small change would turn into a tiled product, or move to matrix units."""
    for stage in stages:
        if stage.seconds < _LARGE_SHARE * seconds:
            continue
        sums = (node for node in stage.work if node.op == "reduce" and node.attrs["kind"] == "sum")
        for node in sums:
            found = find_product(state, node)
            if found is None:
                yield from _why_no_product(state, node)
            elif _would_suit_matrices(state, node, found, stage.seconds):
                yield Remark(
                    f"{subject_of(node)} misses the matrix units, since one of its factors is computed in f32",
                    node.at,
                    "Round each side with .astype(kg.f16) before the two are multiplied. If this is a gradient, end "
                    "the kernel at its product, rounded to f16, and do the rest in another kernel.",
                )


def _stored_scores(state: PlanningState, seconds: float) -> Iterator[Remark]:
    """A warning for a stored product that dwarfs the arguments and results, if moving it takes most of the time."""
    scratch = set(state.made) - set(state.returned)
    needed = sum(placement.typical_bytes for tensor, placement in state.placement.items() if tensor not in scratch)
    stores = [node for node in state.body.nodes if node.op == "store"]
    for store in stores:
        tensor = store.attrs["tensor"]
        size = state.placement[tensor].typical_bytes
        if tensor not in scratch or size < _REPEATS * needed:
            continue
        passes = sum(any(node.attrs.get("tensor") is tensor for node in cone([other])) for other in stores)
        is_costly = passes * size / (state.units * state.machine.memory_bandwidth) >= seconds / 2
        products = [node for node in surface([store]) if find_product(state, node) and not spans(node)]
        if products and is_costly and _is_reduced_one_way(state, store):
            yield Remark(
                f"{subject_of(products[0])} goes through {size / 1e6:,.0f} MB of memory, which is "
                f"{size / needed:,.0f} times the arguments and results",
                products[0].at,
                "Take the axis that it is reduced along in chunks, with kg.tiles, and carry running totals. "
                "The tutorial does that for attention.",
            )


def _is_reduced_one_way(state: PlanningState, store: Node) -> bool:
    """Whether all that reads a stored tensor reduces it along one and the same dimension, as chunks could too."""
    loads = {node for node in state.body.nodes if node.op == "load" and node.attrs["tensor"] is store.attrs["tensor"]}
    dimensions = set(range(len(indices(store))))
    for user in (node for node in state.body.nodes if node.op in ("reduce", "scan", "store")):
        for load in loads.intersection(surface(user.args)):
            dimensions &= {n for n, index in enumerate(indices(load)) if not index.axes.isdisjoint(bound_axes(user))}
    return bool(loads and dimensions)


def _would_suit_matrices(state: PlanningState, node: Node, product: Product, seconds: float) -> bool:
    """Whether a product of narrow data runs on FMA, and would be much faster if both of its sides were narrow."""
    units = {unit.operand for unit in state.target.matrix_units}
    if not units or not state.machine.matrix_lanes or product.narrow_type in units or node.type != f32:
        return False
    for factors, side in (product.left, product.rows), (product.right, product.columns):
        whole = side.union(bound_axes(node))
        loads = [n for n in surface(factors) if n.op == "load" and whole <= n.axes]
        widest = max(loads, key=lambda load: state.typical(load.attrs["tensor"].size), default=None)
        if widest and widest.type == f32 and not state.placement[widest.attrs["tensor"]].made:
            return False  # The data is f32, and rounding it is no small change.
    arithmetic = state.points(space_of(state, node)) / (state.units * state.machine.lanes * state.machine.clock)
    is_wide = shortest_side(state, product) >= _MATRIX_GAIN * state.sizes.pair_reuse
    return is_wide and arithmetic * 2 * _MATRIX_GAIN >= seconds


def _why_no_product(state: PlanningState, node: Node) -> Iterator[Remark]:
    """A warning for a sum of products that is not tiled because a mask or a loaded index ties rows to columns."""
    term, over = node.args[0], frozenset(bound_axes(node))
    is_masked = term.op == "where" and any(arm.op == "mul" for arm in term.args[1:])
    factors = next(arm for arm in term.args[1:] if arm.op == "mul").args if is_masked else term.args
    if not (is_masked or term.op == "mul") or state.points(over) < state.sizes.pair_depth:
        return
    sides = [frozenset[Axis]().union(*map(_direct_axes, surface([factor]))) - over for factor in factors]
    if min(state.points(sides[0] - sides[1]), state.points(sides[1] - sides[0])) < state.sizes.pair_reuse:
        return
    if is_masked:
        cause, remedy = "a kg.where stands around the multiplication", "Apply kg.where to one of the factors."
    elif not any(load.op == "load" and depends_on_data(indices(load)) for load in surface(factors)):
        return
    else:
        cause = "a loaded index gives each row an operand of its own"
        remedy = (
            "Sort the rows by that index, and take each group in one loop: "
            "for m in kg.tiles(starts[e], starts[e + 1]), with e as the index."
        )
    yield Remark(f"{subject_of(node)} is not tiled as a matrix product, since {cause}", node.at, remedy)


def _direct_axes(node: Node) -> frozenset[Axis]:
    """The axes along which a load of data moves by a formula, and not by a loaded index."""
    if node.op != "load" or node.dtype.kind != "f":
        return frozenset()
    return all_axes(index for index in indices(node) if not depends_on_data([index]))
