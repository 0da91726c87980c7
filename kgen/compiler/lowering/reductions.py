"""Lowers reductions. Each thread first folds its own registers, and then the threads combine their results.

For example, 64 threads may sum a row of 1,024 in tiles of 256. Each thread adds up its 4 registers of each of the 4
chunks. Then there is one exchange for each of the 6 thread bits, or for up to three of them at a time through shared
memory. Every thread ends with the whole sum.
"""

import functools
import itertools
from collections.abc import Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.sweeps import Sweep
from kgen.compiler.lowering.tiles import Frame, occupied
from kgen.compiler.lowering.workgroup import State
from kgen.compiler.numerics import ranking
from kgen.compiler.numerics.terms import Term
from kgen.compiler.planning.dataflow import HEAVY, cone, surface
from kgen.compiler.planning.identities import REDUCING_OPS, identity_of, reducing_op
from kgen.compiler.scheduling.dims import Dim, length_of
from kgen.compiler.scheduling.schedule import thread_bits
from kgen.ir.emit import Emitter
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.nodes import Node, walk
from kgen.ir.tensor import Tensor, bound_axes, spans
from kgen.ir.types import boolean, f32, i32

_MOST_SIBLINGS = 7
"""The most other reductions that share one's loop."""
_SHORTEST_FACTORED = 8
"""The fewest neighbouring terms from which a common factor is taken out."""
_ROLES = {"sum": "total", "prod": "product", "max": "largest", "min": "smallest"}
"""What a shader's text calls the state of each kind of reduction, if not by the kind."""


class Fold:
    """Combines the states of one reduction. A state is its value, or for argmax and argmin, a key and a position."""

    def __init__(self, context: Context, node: Node, is_brief: bool = False) -> None:
        """With `is_brief`, the arithmetic is too little to matter, and an extremum takes the form that reads best."""
        self._context, emitter, kind = context, context.emitter, node.attrs["kind"]
        self._is_brief, self.role = is_brief, _ROLES.get(kind, kind)
        self._source, self.finds = node.args[0].dtype, kind.startswith("arg")
        self._op = REDUCING_OPS[kind.removeprefix("arg")]
        if self.finds:
            key_type = i32 if self._source in (f32, boolean) else self._source
            self.identity: State = emitter.const(identity_of(self._op, key_type), key_type), emitter.const(INT_MAX, i32)
        else:
            self._op = reducing_op(kind, node.dtype)
            self.identity = (emitter.const(identity_of(self._op, node.dtype), node.dtype),)

    def key(self, value: Node) -> Node:
        """An integer that sorts as a value does, for argmax and argmin. NaN always wins, and the two zeros tie."""
        emitter = self._context.emitter
        if self._source != f32:
            return emitter.select(value, 1, 0, i32) if self._source == boolean else value
        key = ranking.sort_key(Term(emitter, value), wants_largest=self._op == "maximum").node
        key.role = key.role or "key"
        return key

    def combine(self, a: State, b: State) -> State:
        """Combines two states. Of two equal keys, the one at the earlier position wins."""
        emitter = self._context.emitter
        if not self.finds:
            value = self._context.numerics.apply(self._op, a[0].dtype, [a[0], b[0]], [a[0].dtype] * 2)
            if self._is_brief:
                self._context.numerics.end_extremum(value)
            value.role = value.role or self.role
            return (value,)
        wins = ranking.beats(*(Term(emitter, part) for part in (*b, *a)), wants_largest=self._op == "maximum").node
        state = tuple(emitter.select(wins, y, x) for x, y in zip(a, b, strict=True))
        for node, role in zip((wins, *state), ("wins", "best_key", "best_position"), strict=True):
            node.role = node.role or role
        return state

    def tree(self, states: Sequence[State]) -> State:
        """Combines states in pairs. Fours stay together, so that the elements of a vector can be folded first."""
        half = len(states) // 2 if len(states) % 4 or len(states) == 4 else len(states) // 8 * 4
        return self.combine(self.tree(states[:half]), self.tree(states[half:])) if half else states[0]

    def present(self, terms: Sequence[tuple[Guard, State]], earlier: State, in_a_chain: bool) -> State:
        """Folds the terms whose guards hold into an `earlier` state, which may be empty.

        Neighbours with one guard are masked once. Terms that are products go `in_a_chain`, so that each is one FMA.
        """
        masked, runs = self._context.index.masked, []
        for guard, run in itertools.groupby(terms, key=lambda term: term[0]):
            states = [state for _, state in run]
            if in_a_chain:
                states = [(term,) for term in _factored(self._context.emitter, [state[0] for state in states])]
            if in_a_chain and earlier and not guard:
                earlier = functools.reduce(self.combine, states, earlier)
                continue
            state = functools.reduce(self.combine, states) if in_a_chain else self.tree(states)
            runs.append(tuple(masked(x, guard, nothing) for x, nothing in zip(state, self.identity, strict=True)))
        if not runs:
            return earlier
        return self.combine(earlier, self.tree(runs)) if earlier else self.tree(runs)

    def finish(self, state: State) -> Node:
        """The result of a reduction, from its last state. An argmax or argmin of no terms gives 0."""
        emitter = self._context.emitter
        return emitter.select(emitter.op("eq", state[1], INT_MAX), 0, state[1]) if self.finds else state[0]


def _factored(emitter: Emitter, terms: list[Node]) -> list[Node]:
    """Rewrites a list of products as a shorter one with the same sum, by taking out common factors.

    In a quantised matrix, neighbouring terms `s * q * x` share their block's scale `s`. They become one, `s * sum(q *
    x)`.
    """

    def factors(term: Node) -> list[Node]:
        parts = term.args if term.op == "mul" else ()
        return [factor for part in parts for factor in (part.args if part.op == "mul" else [part])]

    found, first = [], 0
    while first < len(terms):
        run = [factors(term) for term in terms[first : first + _SHORTEST_FACTORED]]
        shared = next((factor for factor in run[0] if all(len(each) == 3 and factor in each for each in run)), None)
        if shared is None or len(run) < _SHORTEST_FACTORED:
            found.append(terms[first])
            first += 1
            continue
        rests = []
        while first < len(terms) and len(own := factors(terms[first])) == 3 and shared in own:
            own.remove(shared)
            rests.append(emitter.op("mul", *own))
            first += 1
        found.append(emitter.op("mul", functools.reduce(functools.partial(emitter.op, "add"), rests), shared))
    return found


def reduce(context: Context, node: Node, frame: Frame) -> list[Node]:
    """The registers of a reduction. Its siblings are evaluated in the same loop, so that they share its loads."""
    emitter, kept = context.emitter, context.dims_of(node)
    sweep = Sweep(context, context.dims.of(bound_axes(node)), spans(node), frame, kept)
    bits = sorted(bit for tile in sweep.bits.values() for bit in thread_bits(tile))
    # Threads that share one row, and load each term once, wait for memory and for each other.
    is_brief = bool(bits) and not (sweep.loops or context.workgroup.is_in_loop) and _loads_each_term(node)
    siblings = _siblings(context, node, frame) if sweep.loops else ()
    folds = {each: Fold(context, each, is_brief) for each in [node, *siblings]}
    outputs, roots = context.count(kept, frame), [each.args[0] for each in folds]
    totals = {
        each: [tuple(emitter.var(x, each.name or fold.role) for x in fold.identity) for _ in range(outputs)]
        for each, fold in folds.items()
        if sweep.loops
    }
    # A thread with several totals does much arithmetic for each load, so its masks count.
    has_costly_masks = outputs > 1 or bool(context.schedule.realigned)
    splits = sweep.loops and has_costly_masks and not any(inner.op in HEAVY for inner in surface(roots))
    states: dict[Node, list[State]] = {}
    for inner in sweep.phases(roots, splits=splits):
        for each, fold in folds.items():
            terms = _terms(context, each, fold, (*kept, *sweep.dims), inner)
            count = len(terms) // outputs
            in_a_chain = each.args[0].op == "mul" and each.attrs["kind"] == "sum" and outputs > 1
            earlier = [tuple(map(emitter.get, variables)) for variables in totals.get(each, [()] * outputs)]
            with emitter.line(each.at), emitter.phase("Reduce this thread's terms." if bits else ""):
                states[each] = [
                    fold.present(terms[n * count : (n + 1) * count], earlier[n], in_a_chain) for n in range(outputs)
                ]
                for variables, state in zip(totals.get(each, ()), states[each], strict=False):
                    for variable, value in zip(variables, state, strict=True):
                        emitter.set(variable, value)
    states |= {each: [tuple(map(emitter.get, variables)) for variables in totals[each]] for each in totals}
    results = {each: across_threads(context, fold, states[each], bits) for each, fold in folds.items()}
    copies = context.schedule.threads >> len(occupied(frame[dim] for dim in kept).union(bits))
    for each in folds:
        context.note_work(each, frame, copies)
        context.define(each, frame, results[each])
    return results[node]


def across_threads(context: Context, fold: Fold, states: list[State], bits: list[int]) -> list[Node]:
    """Finishes each state, together with its copies in the threads that differ in `bits`."""
    with context.emitter.phase("Combine the results of the threads that share this reduction."):
        for crossed in context.workgroup.rounds(bits):
            states = [fold.tree(copies) for copies in context.workgroup.gather(states, crossed, ordered=False)]
    return [fold.finish(state) for state in states]


def _loads_each_term(node: Node) -> bool:
    """Whether every term of a reduction reads an element of its own from memory."""
    return any(each.op == "load" and each.axes == node.args[0].axes for each in surface(node.args[:1]))


def _siblings(context: Context, node: Node, frame: Frame) -> list[Node]:
    """The reductions still to be evaluated that run over the same points and data, and wait for the same others."""
    nodes = context.stage.nodes
    if any(other.block and node in walk(other.block) for other in nodes) or context.stage.statements[0].block:
        return []
    alike = [
        other
        for other in nodes
        if other.op == "reduce"
        and other is not node
        and other not in context.special
        and (other.axes, {*bound_axes(other)}, spans(other)) == (node.axes, {*bound_axes(node)}, spans(node))
        and context.emitter.recall(context.key(other, frame)) is None
    ]
    if not alike:
        return []
    looped = {inner for other in nodes if other.block for inner in walk(other.block)}
    awaited, read = _needs(context, node)
    needs = {other: _needs(context, other) for other in alike if other not in looped}
    return [other for other, (waits, reads) in needs.items() if waits == awaited and reads & read][:_MOST_SIBLINGS]


def _needs(context: Context, node: Node) -> tuple[set[Node], set[Tensor]]:
    """The heavy nodes that must end before a reduction can start, and the tensors that it reads along the way."""
    over, nodes = bound_axes(node), cone(node.args[:1])
    nodes += cone(context.branches.conditions_around(nodes))
    awaited = {n for n in nodes if n.op in HEAVY and (n.op != "reduce" or n.axes.isdisjoint(over))}
    return awaited, {n.attrs["tensor"] for n in nodes if n.op == "load" and not n.axes.isdisjoint(over)}


def _terms(context: Context, node: Node, fold: Fold, dims: tuple[Dim, ...], frame: Frame) -> list[tuple[Guard, State]]:
    """For each register of a reduction's operand, the guard that it is present, and its state."""
    over = bound_axes(node)
    columns = [context.nodes(node.args[0], dims, frame)]
    if fold.finds:
        positions = [Expr(0)] * len(columns[0])
        for dim in context.dims.of(over):
            for axes in [over] if dim.axes == over else [(axis,) for axis in dim.axes]:
                stride = length_of(over[over.index(axes[-1]) + 1 :])
                along = context.spread(frame[dim].coordinates(axes), (dim,), dims, frame)
                positions = [position + index * stride for position, index in zip(positions, along, strict=True)]
        columns = [list(map(fold.key, columns[0])), list(map(context.index.node, positions))]
    guards = context.present(context.dims.of(over), dims, frame)
    return list(zip(guards, zip(*columns, strict=True), strict=True))
