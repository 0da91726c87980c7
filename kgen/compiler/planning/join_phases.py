"""Joins stages that hand small rows on to each other, so that those rows stay in shared memory.

    runs[row, place(row, i)] = x[row, i]        # one stage
    out[row, i] = f(runs[row, search(row, i)])  # the next, which reads what other threads stored

These need a wait between them, but only among the threads of one `row`. So a workgroup can take a row through both, as
*phases* of one stage with a barrier between them, and `runs` need hold only that workgroup's row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from kgen.compiler.planning.dataflow import HEAVY, is_indirect
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.stages import Repeated, Stage, spare_bindings
from kgen.compiler.planning.state import Placement, PlanningState
from kgen.ir.index import Expr, product
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor, bound_axes, dense_strides, indices

_MOST_PHASES = 16
"""The most phases in a stage, which bounds both the search and the size of a shader."""
WORD_BYTES = 4
"""The size of an element of shared memory. Only tensors with elements of this size are kept there."""
_JOINS = Topic("{} stays in shared memory, a row to a workgroup", "{} goes through device memory")


def join_phases(state: PlanningState, steps: list[Stage | Repeated]) -> list[Stage | Repeated]:
    """Replaces runs of `steps` by stages with phases, taking the longest possible run first.

    It runs after `form_stages`, and before `fit_bindings`.
    """
    if not state.is_large or state.sectioned:
        return steps
    users = Counter(tensor for step in steps for tensor in step.reads | step.writes)
    joined: list[Stage | Repeated] = []
    while steps:
        run: list[Stage] = []
        for step in steps[:_MOST_PHASES]:
            if not isinstance(step, Stage) or not _may_be_phase(state, step):
                break
            run.append(step)
        stages = (_joined(state, run[:count], users) for count in range(len(run), 1, -1))
        stage = next(filter(None, stages), None)
        joined.append(stage or steps[0])
        steps = steps[len(stage.phases) if stage else 1 :]
    return joined


def _may_be_phase(state: PlanningState, stage: Stage) -> bool:
    """Whether a stage has only plain stores over its grid, each point of which one thread can compute by itself."""
    if stage.window or stage.ragged or stage.sampled or stage.reads & stage.writes:
        return False
    if not all(s.op == "store" and s.attrs["mode"] == "set" and s.axes == stage.grid for s in stage.statements):
        return False
    # Lowering computes all that an arm gives at once, which for a later phase would be too soon.
    if any(node.op == "branch" for node in stage.nodes):
        return False
    return all(
        node.op == "reduce" and state.points(bound_axes(node)) <= state.sizes.phase_reduction
        for node in stage.nodes
        if node.op in HEAVY or node.op == "span" or node.block
    )


def _joined(state: PlanningState, run: list[Stage], users: Counter[Tensor]) -> Stage | None:
    """Makes one stage of all the stages in `run`. None unless that is correct, fits the device, and is chosen.

    `users` has the number of stages, in the whole plan, that touch each tensor.
    """
    lives = _lives(run)
    touching = Counter(tensor for stage in run for tensor in stage.reads | stage.writes)
    if not all(lives.keys() & (stage.reads | stage.writes) for stage in run):
        return None
    for tensor, life in lives.items():
        is_own = tensor in state.made and tensor not in state.returned and touching[tensor] == users[tensor]
        last_writer = max(n for n in life if tensor in run[n].writes)
        is_written_first = not any(tensor in run[n].reads for n in range(last_writer))
        is_plain = tensor.dtype.itemsize == WORD_BYTES and not state.placement[tensor].private
        if not (is_own and is_written_first and is_plain):
            return None
    nodes = list(dict.fromkeys(node for stage in run for node in stage.nodes))
    accesses = [node for node in nodes if node.attrs.get("tensor") in lives]
    rows = row_axes(accesses, frozenset.intersection(*(stage.grid for stage in run)))
    if not rows or state.points(rows) < state.units * state.sizes.phase_rows:
        return None
    if any(state.points(stage.grid.difference(rows)) < state.sizes.phase_points for stage in run):
        return None
    places = _places(lives, len(rows))
    if places is None or max(place.stop for place in places.values()) * WORD_BYTES > state.target.limits.shared_bytes:
        return None
    phases = [stage.statements for stage in run]
    stage = Stage([store for phase in phases for store in phase], frozenset(rows), nodes, phases=phases, shared=places)
    if spare_bindings(state, stage) < 0 or not _is_chosen(state, accesses):
        return None
    for tensor, place in places.items():
        place_in_shared_memory(state, tensor, len(rows), place)
    return stage


def place_in_shared_memory(state: PlanningState, tensor: Tensor, row_dimensions: int, words: range) -> None:
    """Places a tensor at `words` of shared memory. All rows share those, since a workgroup holds only its own row."""
    strides = (*[Expr(0)] * row_dimensions, *dense_strides(tensor.shape[row_dimensions:]))
    state.placement[tensor] = Placement(tensor.name, strides, Expr(words.start), len(words) * WORD_BYTES, made=False)


def _lives(run: Sequence[Stage]) -> dict[Tensor, range]:
    """For each tensor that one stage writes and another touches, the range of stages from its first use to its last."""
    touching: dict[Tensor, list[int]] = {}
    for number, stage in enumerate(run):
        for tensor in dict.fromkeys(node.attrs["tensor"] for node in stage.nodes if "tensor" in node.attrs):
            touching.setdefault(tensor, []).append(number)
    written = set[Tensor]().union(*(stage.writes for stage in run))
    return {
        t: range(numbers[0], numbers[-1] + 1) for t, numbers in touching.items() if t in written and len(numbers) > 1
    }


def row_axes(accesses: Sequence[Node], grid: frozenset[Axis]) -> list[Axis]:
    """The axes of `grid` that number the rows: they lead the indices of every access, and cover their dimensions."""
    rows: list[Axis] = []
    for d, leading in enumerate(zip(*map(indices, accesses), strict=False)):
        axis = leading[0].attrs.get("axis")
        if axis not in grid or axis in rows or any(index.attrs.get("axis") is not axis for index in leading):
            break
        if any(access.attrs["tensor"].shape[d] != axis.extent for access in accesses):
            break
        rows.append(axis)
    return rows


def _places(lives: dict[Tensor, range], row_dimensions: int) -> dict[Tensor, range] | None:
    """Allocates shared memory for one row of each tensor, at the first words that are free throughout its life.

    Gives None if the size of some row is not a literal.
    """
    places: dict[Tensor, range] = {}
    for tensor, life in lives.items():
        size, start = product(tensor.shape[row_dimensions:]).literal, 0
        if size is None or size < 1:
            return None
        held = [place for other, place in places.items() if set(lives[other]) & set(life)]
        for place in sorted(held, key=lambda place: place.start):
            if start + size > place.start:
                start = max(start, place.stop)
        places[tensor] = range(start, start + size)
    return places


def _is_chosen(state: PlanningState, accesses: Sequence[Node]) -> bool:
    """Decides whether to keep the accessed tensors in shared memory.

    The first guess is yes if, in device memory, each element would cost a whole sector. That is so where its position
    is data, and where several stores interleave, as those of an FFT's butterfly do.
    """
    stores = [node for node in accesses if node.op == "store"]
    moved = [node for node in accesses if node.op == "store" or state.is_scratch(node.attrs["tensor"])]
    is_scattered = any(map(is_indirect, moved))
    is_interleaved = len(stores) > len({store.attrs["tensor"] for store in stores})
    name = f"`{stores[0].attrs['tensor'].name.partition('#')[0]}`"
    return state.decisions.decide(_JOINS, stores[0], is_scattered or is_interleaved, name)
