"""Reductions follow the bits of their tiles: registers fold, then threads exchange."""

import itertools
import math
from collections.abc import Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.sweeps import Sweep
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.lowering.workgroup import State
from kgen.compiler.planning.dataflow import HEAVY, surface
from kgen.compiler.scheduling.dims import Dim, length_of
from kgen.compiler.scheduling.schedule import thread_bits
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.nodes import Node
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import DType, boolean, f32, i32, integer_range

_OPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}
_ON_BOOLS = {"maximum": "or", "minimum": "and"}


def identity_of(op: str, dtype: DType) -> float:
    if op in ("maximum", "minimum"):
        return ((-math.inf, math.inf) if dtype == f32 else integer_range(dtype))[op == "minimum"]
    return op in ("mul", "and")


class _Fold:
    """A reduction's state is its value; that of argmax and argmin is an integer key and a position."""

    def __init__(self, context: Context, node: Node) -> None:
        self._context, emitter, kind = context, context.emitter, node.attrs["kind"]
        self._source, self.finds = node.args[0].dtype, kind.startswith("arg")
        self._op = _OPS[kind.removeprefix("arg")]
        if self.finds:
            key_type = i32 if self._source in (f32, boolean) else self._source
            self.identity: State = emitter.const(identity_of(self._op, key_type), key_type), emitter.const(INT_MAX, i32)
        else:
            self._op = _ON_BOOLS.get(self._op, self._op) if node.type == boolean else self._op
            self.identity = (emitter.const(identity_of(self._op, node.dtype), node.dtype),)

    def key(self, value: Node) -> Node:
        """Integers in the order of the values, where NaN wins and the two zeros tie."""
        emitter = self._context.emitter
        if self._source != f32:
            return emitter.select(value, 1, 0, i32) if self._source == boolean else value
        bits = emitter.bitcast(value, i32)
        size = emitter.op("and", bits, INT_MAX)
        signed = emitter.select(emitter.op("lt", bits, 0), emitter.op("neg", size), size)
        return emitter.select(
            self._context.numerics.is_nan(value), INT_MAX * (1 if self._op == "maximum" else -1), signed
        )

    def combine(self, a: State, b: State) -> State:
        emitter = self._context.emitter
        if not self.finds:
            return (self._context.numerics.apply(self._op, a[0].dtype, [a[0], b[0]], [a[0].dtype] * 2),)
        beats = emitter.op("lt", *((a[0], b[0]) if self._op == "maximum" else (b[0], a[0])))
        is_earlier = emitter.op("and", emitter.op("eq", a[0], b[0]), emitter.op("lt", b[1], a[1]))
        wins = emitter.op("or", beats, is_earlier)
        return tuple(emitter.select(wins, y, x) for x, y in zip(a, b, strict=True))

    def tree(self, states: Sequence[State]) -> State:
        half = len(states) // 2
        return self.combine(self.tree(states[:half]), self.tree(states[half:])) if half else states[0]

    def present(self, terms: Sequence[tuple[Guard, State]]) -> State:
        """Folds the terms whose guards hold. Neighbours with one guard are masked once, so a product can still fuse."""
        masked, runs = self._context.index.masked, []
        for guard, run in itertools.groupby(terms, key=lambda term: term[0]):
            state = self.tree([state for _, state in run])
            runs.append(tuple(masked(x, guard, nothing) for x, nothing in zip(state, self.identity, strict=True)))
        return self.tree(runs)

    def finish(self, state: State) -> Node:
        emitter = self._context.emitter
        return emitter.select(emitter.op("eq", state[1], INT_MAX), 0, state[1]) if self.finds else state[0]


def reduce(context: Context, node: Node, frame: Frame) -> list[Node]:
    emitter, fold, kept = context.emitter, _Fold(context, node), context.dims_of(node)
    sweep = Sweep(context, context.dims.of(bound_axes(node)), spans(node), frame, kept)
    outputs = context.count(kept, frame)
    totals = [tuple(emitter.var(x, node.name) for x in fold.identity) for _ in range(outputs if sweep.loops else 0)]
    # A thread with several totals does much arithmetic for each load, so its masks count.
    splits = len(totals) > 1 and not any(inner.op in HEAVY for inner in surface(node.args[:1]))
    for inner in sweep.phases(node.args[:1], splits=splits):
        terms = _terms(context, node, fold, (*kept, *sweep.dims), inner)
        each = len(terms) // outputs
        states = [fold.present(terms[n : n + each]) for n in range(0, len(terms), each)]
        for variables, state in zip(totals, states, strict=False):
            for variable, value in zip(variables, fold.combine(tuple(map(emitter.get, variables)), state), strict=True):
                emitter.set(variable, value)
    if totals:
        states = [tuple(map(emitter.get, variables)) for variables in totals]
    for bits in context.workgroup.rounds(sorted(bit for tile in sweep.bits.values() for bit in thread_bits(tile))):
        states = [fold.tree(copies) for copies in context.workgroup.gather(states, bits, ordered=False)]
    return [fold.finish(state) for state in states]


def _terms(context: Context, node: Node, fold: _Fold, dims: tuple[Dim, ...], frame: Frame) -> list[tuple[Guard, State]]:
    """For each register, that it is present, and its state."""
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
