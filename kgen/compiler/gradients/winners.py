"""Decides which point wins where several store to one element.

The language lets any one win, and a device may choose differently each time. But the gradient must go to the point
whose value the forward pass kept, and the backward pass computes that store again. So where gradients are wanted, both
passes first elect the last point of each element, and only that one stores.
"""

import dataclasses
from collections.abc import Sequence

from kgen.compiler.faults import reporting_faults
from kgen.compiler.gradients.backward_graph import BackwardGraph
from kgen.compiler.gradients.gathers import Gatherer
from kgen.compiler.gradients.positions import Positions
from kgen.ir.nodes import Block, Node, in_order
from kgen.ir.tensor import Function, indices, stored
from kgen.ir.types import i32


def is_last_point(graph: BackwardGraph, store: Node, lands: Sequence[Node]) -> Node:
    """Whether a point of `store` is the last, row-major, of those on its element for which all of `lands` hold."""
    at, point = indices(store), graph.flat_index(in_order(store.axes))
    winners = graph.filled("winners", i32, store.attrs["tensor"].shape, -1)
    graph.store(winners, at, point, lands, "max")
    return graph.op("eq", graph.load(winners, at, guarded=True), point)


@reporting_faults
def elect_winners(function: Function) -> tuple[Function, frozenset[Node]]:
    """Rewrites each store whose points may meet so that only the last of them stores.

    Gives the function and those stores.

    Stores inside loops stay as they are, since no gradient is derived through a loop.
    """
    contested = _contested_stores(function)
    if not contested:
        return function, frozenset()
    graph, elected = BackwardGraph(function), set()
    for node in function.body.nodes:
        if node not in contested:
            graph.append(node)
            continue
        graph.at = node.at
        tensor, at, (value, where) = node.attrs["tensor"], indices(node), stored(node)
        inside = graph.inside(tensor, at)
        # A point outside the tensor still stores, so that it raises its BoundsError.
        stores = graph.fold("or", [is_last_point(graph, node, [where, *inside]), *(graph.op("not", x) for x in inside)])
        graph.store(tensor, at, value, [where, stores], along=node.axes)
        elected.add(graph.nodes[-1])
    return dataclasses.replace(function, made=graph.made, body=Block(graph.nodes)), frozenset(elected)


def _contested_stores(function: Function) -> set[Node]:
    """The plain stores into made tensors in which points with different values may fall on one element."""
    positions = Positions(BackwardGraph(function))
    gatherer, contested = Gatherer(positions, set()), set()
    for node in function.body.nodes:
        positions.graph.append(node)
        if node.op == "assert":
            positions.learn(node.args[0])
        if node.op != "store" or node.attrs["mode"] != "set" or node.attrs["tensor"] in function.params:
            continue
        if stored(node)[0].axes and not gatherer.is_injective(node.attrs["tensor"], indices(node), node.axes):
            contested.add(node)
    return contested
