"""Keeps in shared memory the rows that a workgroup's loop rewrites in each round.

    for _ in range(steps):
        u[item, x] = u.get(item, x - 1, fill=0) + u.get(item, x + 1, fill=0)

The workgroup of an `item` copies its row in before the loop, and out after it, so no round goes to device memory.
"""

from kgen.compiler.planning.dataflow import host_value, loop_bounds, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.inline_tensors import fills_tensor
from kgen.compiler.planning.join_phases import WORD_BYTES, place_in_shared_memory, row_axes
from kgen.compiler.planning.stages import Repeated, Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import product
from kgen.ir.nodes import Node, walk
from kgen.ir.tensor import Tensor, running_flag

_SHARES = Topic("{} stays in shared memory through the loop", "{} is in device memory in each round")
_FEWEST_ROUNDS = 4
"""A loop of fewer rounds gains too little, since the copies in and out cost about as much as two rounds."""
_SHORTEST_ROW = 16
"""A workgroup takes only one row, so with a shorter one most of its threads would idle."""
_SHARED_PART = 2
"""Rows may take the shared memory divided by this, which leaves the rest to reductions."""


def share_loop_rows(state: PlanningState, steps: list[Stage | Repeated]) -> list[Stage | Repeated]:
    """Moves the rows of each such loop to shared memory. It runs after `form_stages`, and before `fit_bindings`."""
    if not state.is_large or state.sectioned:
        return steps
    return [_with_copies(state, step) if isinstance(step, Stage) else step for step in steps]


def _with_copies(state: PlanningState, stage: Stage) -> Stage:
    """The stage with its rewritten rows in shared memory, and copies around its loop.

    Any other stage stays as it is.
    """
    loop = stage.statements[0]
    if not loop.block or not loop.attrs["held"] or state.rounds.get(loop, 0) < _FEWEST_ROUNDS:
        return stage
    inside, before, after = set(walk(loop.body)), Writer(), Writer()
    places: dict[Tensor, range] = {}
    # The first guess is yes only for a counted loop. If that then finds no schedule, the host can still repeat it.
    is_counted = loop.op == "range" and all(map(host_value, loop_bounds(loop))) and not running_flag(loop)
    for tensor in dict.fromkeys(store.attrs["tensor"] for store in stores_in(loop)):
        accesses = [node for node in stage.nodes if node.attrs.get("tensor") is tensor]
        rows = row_axes(accesses, stage.grid)
        length, start = product(tensor.shape[len(rows) :]).literal or 0, sum(map(len, places.values()))
        fits = (start + length) * WORD_BYTES * _SHARED_PART <= state.target.limits.shared_bytes
        if not (_is_rewritten(state, accesses) and inside >= set(accesses) and set(rows) == stage.grid):
            continue
        if length >= _SHORTEST_ROW and fits and state.decisions.decide(_SHARES, loop, is_counted, f"`{tensor.name}`"):
            row = state.scratch(f"own_{tensor.name}", tensor.dtype, tensor.shape)
            axes = [*rows, *state.axes_along(tensor.shape[len(rows) :])]
            before.store(row, axes, before.load(tensor, axes))
            after.store(tensor, axes, after.load(row, axes))
            for access in accesses:
                access.attrs["tensor"] = row
            places[row] = range(start, start + length)
            place_in_shared_memory(state, row, len(rows), places[row])
    if not places:
        return stage
    copies = ([node for node in write.nodes if node.op == "store"] for write in (before, after))
    return Stage([loop], stage.grid, [*before.nodes, *stage.nodes, *after.nodes], shared=places, around=tuple(copies))


def _is_rewritten(state: PlanningState, accesses: list[Node]) -> bool:
    """Whether a loop loads a tensor and has only plain stores to it, and its elements are initialised words."""
    tensor, modes = accesses[0].attrs["tensor"], {node.attrs.get("mode", "load") for node in accesses}
    is_plain = tensor.dtype.itemsize == WORD_BYTES and not state.placement[tensor].private
    stores = (node for node in state.body.nodes if node.op == "store" and node.attrs["tensor"] is tensor)
    is_filled = not state.placement[tensor].made or any(map(fills_tensor, stores))
    return (
        is_plain and is_filled and modes == {"load", "set"} and not any(node.attrs.get("fetches") for node in accesses)
    )
