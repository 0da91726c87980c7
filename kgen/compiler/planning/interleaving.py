"""Finds reductions along a few rows whose elements alternate in memory, as the colours of an image's pixels do.

In `kg.sum(x[n, t, c], over=t)` with three channels, `c` is the contiguous axis, but it is too short to lay threads
along. They do better to share the **row** `t`, each with all the **channels**. Both `split_long` and the streaming
schedules ask here, so the search reverses that choice for both at once.
"""

from collections.abc import Collection
from typing import NamedTuple

from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis, strides
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes

_MOST_CHANNELS = 7
"""The most channels that a thread holds, and so the longest step along an interleaved row.

More take too many registers. And eight of four bytes fill a sector of memory, so threads can lie along them.
"""
_MOST_REDUCED_CHANNELS = 4
"""The most channels, if they are reduced too. More make a loop, which would go along the row once for each."""
_SHORTEST_ROW = 32
"""The fewest positions of a row. With fewer, a subgroup has too little to share."""

_AS_ROWS = Topic("the channels of {} are reduced as interleaved rows", "the channels of {} are reduced as columns")


class Interleaving(NamedTuple):
    """The two axes of interleaved rows."""

    channel: Axis
    row: Axis
    """The axis that comes after the channel in memory. Further reduced axes may carry the row on, as an image's do."""


def find_interleaving(
    state: PlanningState, nodes: Collection[Node], kept: frozenset[Axis], reduced: Collection[Axis]
) -> Interleaving | None:
    """The interleaved rows of the largest load among `nodes`, with the channel among `kept` and the row in `reduced`.

    None if it has none, or if they are better treated as columns. A plan in sections always treats them so, since a
    workgroup that took several whole rows might need too many bindings.
    """
    loads = (node for node in nodes if node.op == "load")
    load = max(loads, key=lambda node: state.points(node.axes) * node.attrs["tensor"].dtype.itemsize, default=None)
    # A load that lacks a kept axis is read many times, so it comes from the cache.
    if load is None or state.sectioned or state.points(kept - load.axes) > 1:
        return None
    found = _interleaving_of(state, load, kept, reduced)
    if found is None or any(_prefers_columns(state, node, found) for node in nodes):
        return None
    is_chosen = state.decisions.decide(_AS_ROWS, load, guess=True, subject=f"`{load.attrs['tensor'].name}`")
    return found if is_chosen else None


def _interleaving_of(
    state: PlanningState, load: Node, kept: frozenset[Axis], reduced: Collection[Axis]
) -> Interleaving | None:
    """The interleaved rows that one load reads, or None."""
    channel, steps = contiguous_axis(state, load), strides(state, load)
    if channel is None or channel not in kept or steps[channel] != 1:
        return None
    channels, row, length = state.points([channel]), None, 1
    for axis in sorted(steps, key=steps.__getitem__):
        if axis in reduced and steps[axis] == channels * length:
            row, length = row or axis, length * state.points([axis])
    if row is None or channels > _MOST_CHANNELS or length < _SHORTEST_ROW:
        return None
    # Along a sliding window, neighbouring outputs already read neighbouring elements.
    slides = any(axis in kept and axis is not channel and step <= steps[row] for axis, step in steps.items())
    return None if slides else Interleaving(channel, row)


def _prefers_columns(state: PlanningState, node: Node, found: Interleaving) -> bool:
    """Whether a node would be slow with threads along the row.

    That is so of a store that puts the row's positions far apart, and of a reduction over many channels.
    """
    if node.op == "store":
        return strides(state, node).get(found.row, 0) > _MOST_CHANNELS
    return found.channel in bound_axes(node) and state.points([found.channel]) > _MOST_REDUCED_CHANNELS
