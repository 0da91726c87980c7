"""Copies the rows that a kernel gathers from at random, so that `join_phases` can keep each in shared memory.

    out[word, check] = kg.sum(beliefs[word, members[check, k]], over=k)

Here each lane of a subgroup loads from a different cache line of the row `beliefs[word]`. Shared memory serves such
loads several times as fast as device memory does.
"""

from kgen.compiler.planning.dataflow import is_indirect
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.join_phases import WORD_BYTES
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import product
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.tensor import Tensor, indices, written_tensors

_COPIES = Topic("each row of {} is copied before it is gathered from", "{} is gathered from where it is")


def copy_gathered_rows(state: PlanningState) -> None:
    """Points each such load at a copy of its tensor. The first guess is not to, so only the search does this.

    It must run after `forward_stores`, which would undo it.
    """
    if not state.is_large or state.sectioned:
        return
    written = written_tensors(walk(state.body))
    write = Writer()
    copies: dict[tuple[Tensor, tuple[Axis, ...]], Tensor] = {}
    for load in state.body.nodes:
        if load.op != "load" or load.attrs["tensor"] in written:
            continue
        tensor, rows = load.attrs["tensor"], _rows_of(state, load)
        if rows and state.decisions.decide(_COPIES, load, guess=False, subject=f"`{tensor.name}`"):
            if (tensor, rows) not in copies:
                copies[tensor, rows] = state.scratch(f"row_of_{tensor.name}", tensor.dtype, tensor.shape)
                axes = [*rows, *state.axes_along(tensor.shape[len(rows) :])]
                write.store(copies[tensor, rows], axes, write.load(tensor, axes))
            load.attrs["tensor"] = copies[tensor, rows]
    state.body.nodes[:0] = write.nodes


def _rows_of(state: PlanningState, load: Node) -> tuple[Axis, ...]:
    """The leading axes of a load that number its rows, or none if the rows are not worth copying.

    They are worth it if a row fits in shared memory, is read at positions that are data, and is read at least as many
    times as it has elements.
    """
    tensor, rows = load.attrs["tensor"], list[Axis]()
    for index, extent in zip(indices(load), tensor.shape, strict=True):
        if index.op != "index" or index.attrs["axis"].extent != extent or index.attrs["axis"] in rows:
            break
        rows.append(index.attrs["axis"])
    length = product(tensor.shape[len(rows) :]).literal or 0
    is_short = state.sizes.shared_row <= length <= state.target.limits.shared_bytes // WORD_BYTES
    if not (is_short and tensor.dtype.itemsize == WORD_BYTES and state.points(rows) >= state.units):
        return ()
    return tuple(rows) if is_indirect(load) and state.points(load.axes.difference(rows)) >= length else ()
