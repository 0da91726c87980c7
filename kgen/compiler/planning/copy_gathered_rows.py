"""Copies the rows that a kernel gathers from at random, so that `join_phases` can keep each in shared memory.

    out[word, check] = kg.sum(beliefs[word, members[check, k]], over=k)

A subgroup's loads fall on as many cache lines as it has lanes, and shared memory serves them several times as fast.
"""

from kgen.compiler.planning.dataflow import cone, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.join_phases import WORD_BYTES
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import product
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor, indices

_COPIES = Topic("each row of {} is copied before it is gathered from", "{} is gathered from where it is")


def copy_gathered_rows(state: PlanningState) -> None:
    """Points such loads at a copy, on trial. It must come after `forward_stores`, which would undo it."""
    written = {store.attrs["tensor"] for node in state.body.nodes for store in stores_in(node)}
    write, copies = Writer(), dict[tuple[Tensor, tuple[Axis, ...]], Tensor]()
    for load in state.body.nodes if state.is_large and not state.sectioned else ():
        rows = _rows_of(state, load) if load.op == "load" and load.attrs["tensor"] not in written else ()
        tensor = load.attrs.get("tensor")
        if rows and tensor and state.decisions.decide(_COPIES, load, False, f"`{tensor.name}`"):
            if (tensor, rows) not in copies:
                copies[tensor, rows] = state.scratch(f"row_of_{tensor.name}", tensor.dtype, tensor.shape)
                axes = [*rows, *(state.axis(f"d{d}", extent) for d, extent in enumerate(tensor.shape[len(rows) :]))]
                write.store(copies[tensor, rows], axes, write.load(tensor, axes))
            load.attrs["tensor"] = copies[tensor, rows]
    state.body.nodes[:0] = write.nodes


def _rows_of(state: PlanningState, load: Node) -> tuple[Axis, ...]:
    """The leading axes of a load, if each point of them has a short row from which it gathers more than that holds."""
    tensor, rows = load.attrs["tensor"], list[Axis]()
    for index, extent in zip(indices(load), tensor.shape, strict=True):
        if index.op != "index" or index.attrs["axis"].extent != extent or index.attrs["axis"] in rows:
            break
        rows.append(index.attrs["axis"])
    length = product(tensor.shape[len(rows) :]).literal or 0
    is_short = state.sizes.shared_row <= length <= state.target.limits.shared_bytes // WORD_BYTES
    if not (is_short and tensor.dtype.itemsize == WORD_BYTES and state.points(rows) >= state.units):
        return ()
    is_data = any(node.op == "load" for node in cone(indices(load)))
    return tuple(rows) if is_data and state.points(load.axes.difference(rows)) >= length else ()
