"""Turns a `range` loop that only accumulates into a `tiles` loop, whose terms many threads can then share."""

from kgen.compiler.planning.dataflow import become, cone, refresh_axes
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.identities import NUMERIC_KINDS
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Block, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import carried, initial_values, next_values
from kgen.ir.types import boolean, f32, i32

_REDUCES = Topic("{} becomes a reduction", "{} takes its rounds in order")
_ACCUMULATING = frozenset({"add", "maximum", "minimum"})
_LEAVES = frozenset({"load", "const", "size", "scalar", "index"})


def sum_loops(state: PlanningState) -> None:
    """Rewrites top-level loops such as `for t in range(k): total += a[m, t] * b[t, n]` as reductions.

    The first guess is not to, so only the search does this. It must run before `measure_loops` and `check_bounds`.
    """
    for loop in list(state.body.nodes):
        if (terms := _terms(loop)) and state.decisions.decide(_REDUCES, loop, guess=False):
            _to_tiles(state, loop, terms)
            state.body.nodes.insert(state.body.nodes.index(loop), loop.args[0])
            refresh_axes(state.body)


def _terms(loop: Node) -> list[Node]:
    """What each round combines into each carried value, if the rounds can be taken in any order. Otherwise none."""
    if loop.op != "range" or loop.attrs["step"] != 1:
        return []
    if any(node.op not in POINTWISE and node.op not in _LEAVES for node in loop.body.nodes):
        return []
    terms = []
    for param, following in zip(carried(loop), next_values(loop), strict=True):
        others = [arg for arg in following.args if arg is not param]
        if following.op not in _ACCUMULATING or len(others) != 1 or following.type == boolean:
            return []
        # A float sum is computed as written, unless its terms are products.
        if following.op == "add" and following.type == f32 and others[0].op != "mul":
            return []
        terms += others
    return terms if set(cone(terms)).isdisjoint(carried(loop)) else []


def _to_tiles(state: PlanningState, loop: Node, terms: list[Node]) -> None:
    """Rewrites a `range` in place as a `tiles` loop that reduces `terms` over each chunk.

    The caller inserts its span.
    """
    counter, write = loop.body.params[0], Writer()
    axis = state.axis(counter.name, None)
    span = Node("span", None, loop.args[:2], {"over": (axis,)}, counter.axes)
    chunk = Node("param", None, (), span.attrs.copy(), span.axes)
    become(counter, Node("index", i32, attrs={"axis": axis}, axes=frozenset([axis])))
    updates = next_values(loop)
    write.nodes = [counter, *(node for node in loop.body.nodes if node not in updates)]
    for param, update, term in zip(carried(loop), updates, terms, strict=True):
        total = write.add("reduce", term.dtype, term, chunk, kind=NUMERIC_KINDS[update.op], over=(axis,))
        total.at, update.args = update.at, (param, total)
        write.nodes.append(update)
    loop.block = Block(write.nodes, (chunk, *carried(loop)), updates)
    loop.op, loop.args, loop.attrs = "tiles", (span, *initial_values(loop)), {}
