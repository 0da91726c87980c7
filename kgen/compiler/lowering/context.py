"""Evaluates nodes of the tensor IR a tile at a time.

A value has no layout of its own. It is computed on demand in the frame of whatever needs it, as one thread-IR value for
each register, and is remembered for as long as that code stays in scope. A value that is needed in two frames is
computed twice.
The registers of a value with several dimensions are listed in row-major order. If a thread holds 2 positions of `m` and
4 of `n`, then `a[m]` has 2 registers, and `a[m] * b[n]` has 8.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from kgen.compiler.lowering.branches import Branches
from kgen.compiler.lowering.buffers import Buffers
from kgen.compiler.lowering.indexing import Guard, Indexer, Value, both
from kgen.compiler.lowering.tiles import Frame, Tile, broadcast
from kgen.compiler.lowering.workgroup import Workgroup
from kgen.compiler.numerics import Numerics
from kgen.compiler.planning.dataflow import INDEX_OPS, fits_i32, index_op, inputs, steering
from kgen.compiler.planning.intervals import data_intervals
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim, length_of
from kgen.compiler.scheduling.schedule import Schedule, Unfit, thread_bits
from kgen.ir.emit import Emitter
from kgen.ir.index import INT_MAX, INT_MIN, Expr
from kgen.ir.nodes import Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import bound_axes, indices
from kgen.ir.types import boolean, carrier, i32, u32

T = TypeVar("T")
Handler = Callable[["Context", Node, Frame], Sequence[Value]]
"""A function that evaluates one kind of node in a frame, and returns its registers."""

_LONGEST_INDEX = 200
"""An integer whose expression is longer than this many characters is treated as data, so that it stops growing."""
_ATOM_LENGTH = 16
"""The characters that each atom of an expression counts for, besides those of its own text."""


class Context:
    """The state of one shader while it is being emitted, which all the modules of lowering share.

    `handlers` evaluate the ops that are not pointwise, by the op's name. `widths` and `parts` are as for `Buffers`.
    """

    def __init__(
        self,
        name: str,
        planning: PlanningState,
        stage: Stage,
        schedule: Schedule,
        widths: Mapping[str, int],
        parts: Mapping[str, range],
        handlers: Mapping[str, Handler],
    ) -> None:
        self.planning, self.stage, self.schedule, self.dims = planning, stage, schedule, schedule.dims
        self.name, self.emitter = name, Emitter()
        self.numerics = Numerics(self.emitter, planning.target, planning.fast_math)
        self.index = Indexer(self.emitter, self.numerics, name)
        for dim in self.dims.all:
            if dim.extent is not None:
                self.index.call(dim.extent, f"{dim}_extent", is_checked=True)
                for axis in dim.axes:
                    self.index.call(length_of([axis]), f"{axis.name}_extent")
        self.workgroup = Workgroup(self.emitter, self.index, planning.target, schedule.threads)
        self.buffers = Buffers(planning, stage, self.emitter, self.index, self.numerics, widths, parts)
        self._handlers = handlers
        self.steering = steering(stage.nodes)
        """The nodes that must be defined even at absent positions, since they decide an address or a branch."""
        self.branches = Branches(self)
        self.has_failed = self.emitter.var(self.emitter.const(False, boolean), "failed")
        """A variable that says whether this thread has raised a fault.

        Its loops then end, since they may never otherwise.
        """
        self.special: dict[Node, Handler] = {}
        """Nodes that something other than their op's handler evaluates."""
        self.preludes: dict[Node, list[Callable[[Context, Node, Frame], None]]] = {}
        """For each loop, functions that emit code ahead of it."""
        self.rows_loaded: dict[Hashable, set[int]] = {}
        """The places that the stage loads in each row, once `accesses` has needed them."""
        self.work = Counter[Node]()
        """How many terms of each reduction and scan a workgroup typically adds up."""
        self._rounds = 1.0
        self._data_ranges = data_intervals()

    @contextmanager
    def repeating(self, rounds: float) -> Iterator[None]:
        """Makes `note_work` count the code that is emitted inside as running so many `rounds`."""
        outer = self._rounds
        self._rounds *= rounds
        yield
        self._rounds = outer

    def note_work(self, node: Node, frame: Frame, copies: int = 1) -> None:
        """Counts one evaluation of a tile of `node`, which so many sets of threads each do for themselves."""
        along = self.dims.of(bound_axes(node))
        tiled = {*self.dims_of(node), *(dim for dim in along if dim.extent is None and dim in frame)}
        sizes = [min(frame[dim].held or frame[dim].size, dim.covered) for dim in tiled]
        sizes += [dim.covered for dim in along if dim not in tiled]
        self.work[node] += round(self._rounds * math.prod(sizes)) * copies

    @property
    def is_cooperative(self) -> bool:
        """Whether several threads work on one point of the grid."""
        tiles = self.schedule.tiles
        grid_threads = 1 << sum(len(thread_bits(tiles.get(dim, ()))) for dim in self.dims.grid)
        return grid_threads < self.schedule.threads or any(thread_bits(tiles.get(dim, ())) for dim in self.dims.inner)

    def dims_of(self, node: Node) -> tuple[Dim, ...]:
        return self.dims.of(node.axes)

    def key(self, node: Node, frame: Frame) -> Hashable:
        """What the registers of a node are remembered under."""
        return (node, *(frame[dim] for dim in self.dims_of(node)))

    def is_known(self, node: Node, frame: Frame) -> bool:
        """Whether a node has been evaluated in this frame, by code that is still in scope."""
        return (
            all(dim in frame for dim in self.dims_of(node)) and self.emitter.recall(self.key(node, frame)) is not None
        )

    def define(self, node: Node, frame: Frame, values: Sequence[Value]) -> None:
        """Remembers the registers of a node, and gives them its name."""
        _check_apart(self.dims_of(node), frame)
        if node.name:
            for value in values:
                if isinstance(value, Node) and not value.name:
                    value.name = node.name
        self.emitter.remember(self.key(node, frame), values)

    def evaluate(self, root: Node, frame: Frame) -> Sequence[Value]:
        """Evaluates `root` in a frame, and returns its registers, row-major over its dimensions.

        It keeps a stack of its own, since a long chain of ops would exhaust Python's.
        """
        recall, pending, outer_line = self.emitter.recall, [root], self.emitter.at
        while pending:
            node = pending[-1]
            self.emitter.at = node.at or outer_line
            if recall(self.key(node, frame)) is not None:
                pending.pop()
            elif (awaited := self.branches.enter(node, frame)) is not None:
                pending += awaited[::-1]
            elif node.op == "load" and (missing := self._missing_indices(node, frame)):
                pending += missing[::-1]
            elif handler := self.special.get(node) or self._handlers.get(node.op):
                self.define(node, frame, handler(self, node, frame))
            elif node.op == "param":
                raise Unfit("a loop carries this value in another layout")
            elif missing := [arg for arg in node.args if recall(self.key(arg, frame)) is None]:
                pending += missing[::-1]
            else:
                self.define(node, frame, self._plain(node, frame))
        self.emitter.at = outer_line
        values: Sequence[Value] = recall(self.key(root, frame))
        return values

    def _missing_indices(self, load: Node, frame: Frame) -> list[Node]:
        """The indices to evaluate before a load. Its handler would recurse, which a long chain of lookups exhausts."""
        recall = self.emitter.recall
        if recall(("fetched", self.key(load, frame))) is not None:
            return []
        return [node for node in indices(load) if node.op != "index" and recall(self.key(node, frame)) is None]

    def _plain(self, node: Node, frame: Frame) -> Sequence[Value]:
        """The registers of a pointwise op whose operands are ready, or of a leaf."""
        if node.op in POINTWISE:
            dims = self.dims_of(node)
            return [
                self.apply(node, args) for args in zip(*(self.values(a, dims, frame) for a in node.args), strict=True)
            ]
        if node.op == "index":
            axis = node.attrs["axis"]
            return frame[self.dims.holding[axis]].coordinates((axis,))
        if node.op == "size":
            expr = node.attrs["expr"]
            return [expr if fits_i32(expr) else self.index.node(expr)]
        if node.op == "const":
            value = node.attrs["value"]
            return [Expr(value) if node.type == i32 else self.emitter.const(value, carrier(node.dtype))]
        uniform = self.emitter.pure("uniform", u32 if node.type == boolean else node.dtype, name=node.attrs["name"])
        return [self.emitter.op("ne", uniform, 0) if node.type == boolean else uniform]

    def apply(self, node: Node, args: Sequence[Value]) -> Value:
        """Applies the pointwise op of `node` to one register of each operand.

        Arithmetic on indices stays symbolic, and emits nothing, for as long as it cannot overflow.
        """
        exprs = [arg for arg in args if isinstance(arg, Expr)]
        ends: tuple[int, ...] = ()
        if len(exprs) == len(args):
            if node.op in ("lt", "le") and all(map(fits_i32, (*exprs, exprs[1] + 1))):
                return self.index.holds(self.index.less(exprs[0], exprs[1] + (1 if node.op == "le" else 0)))
            result = index_op(node.op, exprs) if node.op in INDEX_OPS else None
            if result is not None and fits_i32(result):
                if _spelled_length(result) <= _LONGEST_INDEX:
                    return result
                ends = result.range
        operands = [self.index.node(arg) for arg in args]
        value = self.numerics.apply(node.op, node.dtype, operands, [arg.dtype for arg in node.args])
        if node.op == "where" and isinstance(args[1], Expr) and isinstance(args[2], Expr):
            ends = (*args[1].range, *args[2].range)
        elif node.op in ("minimum", "maximum") and len(exprs) == 1:
            # A loaded index that is clamped stays within its limit, and so reaches only part of a tensor.
            ends = (INT_MIN, exprs[0].high) if node.op == "minimum" else (exprs[0].low, INT_MAX)
        # With its range kept, an index that is worked out from the value may need no guard.
        return self.index.name(value, min(ends), max(ends)) if ends and all(map(fits_i32, exprs)) else value

    def spread(self, items: Sequence[T], own: Sequence[Dim], dims: Sequence[Dim], frame: Frame) -> Sequence[T]:
        """Broadcasts a list that has an item for each register over `own`, to one for each register over `dims`."""
        if own == dims:
            return items
        counts = tuple(len(frame[dim].offsets) for dim in dims)
        return [items[n] for n in broadcast(counts, tuple(map(dims.index, own)))]

    def values(self, node: Node, dims: Sequence[Dim], frame: Frame) -> Sequence[Value]:
        """The registers of a node, broadcast over `dims`. Each is a thread-IR node or an index expression."""
        return self.spread(self.evaluate(node, frame), self.dims_of(node), dims, frame)

    def nodes(self, node: Node, dims: Sequence[Dim], frame: Frame) -> list[Node]:
        """As `values`, with every register as a thread-IR node."""
        return [self.index.node(value) for value in self.values(node, dims, frame)]

    def exprs(self, node: Node, dims: Sequence[Dim], frame: Frame) -> list[Expr]:
        """As `values`, with every register as an index expression."""
        return [self.index.expr(value) for value in self.values(node, dims, frame)]

    def indices(self, node: Node, dims: Sequence[Dim], frame: Frame) -> list[Expr]:
        """As `exprs`, with the range that data has by its type or its arithmetic, as a byte or `x % 8` does."""
        values = self.values(node, dims, frame)
        # With fast math, a NaN that is cast to an integer may give any.
        if self.planning.fast_math or all(isinstance(value, Expr) for value in values):
            return [self.index.expr(value) for value in values]
        low, high, _ = self._data_ranges(node)
        return [value if isinstance(value, Expr) else self.index.name(value, low.low, high.high) for value in values]

    def count(self, dims: Iterable[Dim], frame: Frame) -> int:
        """How many registers a value over `dims` takes."""
        return math.prod(len(frame[dim].offsets) for dim in dims)

    def inside(self, tile: Tile) -> list[Guard]:
        """For each register of a tile, the guard that its position lies within the tile's stretch."""
        if tile.guards is not None:
            return tile.guards
        less, floor = self.index.less, tile.stretch.floor
        return [
            both(*(less(position, limit) for limit in tile.limits), () if floor is None else less(floor - 1, position))
            for position in tile.positions
        ]

    def present(self, along: Iterable[Dim], dims: Sequence[Dim], frame: Frame) -> list[Guard]:
        """For each register over `dims`, the guard that its position exists along the dimensions `along`.

        In a hull, that includes lying within the element's own span.
        """
        _check_apart(dims, frame)
        columns: list[Sequence[Guard]] = [[()] * self.count(dims, frame)]
        for dim in along:
            tile = frame[dim]
            if tile.limits or tile.guards or tile.stretch.floor is not None:
                columns.append(self.spread(self.inside(tile), (dim,), dims, frame))
            if tile.stretch.loose and (span := tile.stretch.span) and set(self.dims_of(span)) <= set(dims):
                starts, stops = (self.exprs(bound, dims, frame) for bound in span.args)
                points = zip(starts, self.spread(tile.positions, (dim,), dims, frame), stops, strict=True)
                columns.append([self.index.less(a, p + 1) + self.index.less(p, b) for a, p, b in points])
        return [both(*guards) for guards in zip(*columns, strict=True)]

    def ready(self, roots: Iterable[Node], bound: Iterable[Dim]) -> Iterator[Node]:
        """Yields the values nearest to `roots` that can be computed with only the dimensions `bound`."""
        outermost = frozenset(bound)
        pending = [(root, outermost) for root in roots][::-1]
        seen = set()
        while pending:
            node, available = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            # One result of a loop waits for the others, so that the loop runs once.
            needs = node.axes | node.args[0].axes if node.op == "result" else node.axes
            if node.type is not None and available.issuperset(self.dims.of(needs)):
                yield node
            elif node.op != "param":
                inside = available.difference(self.dims.of(bound_axes(node)))
                pending += [(operand, inside) for operand in inputs(node)[::-1]]

    def hoist(self, roots: Iterable[Node], frame: Frame, varying: Container[Dim] = ()) -> None:
        """Evaluates, ahead of a loop, the values that `roots` need and that will not change in it.

        Values that have any of the dimensions `varying` are left for later too.
        """
        for node in self.ready(roots, (dim for dim in frame if dim not in varying)):
            if node.op != "param":
                self.evaluate(node, frame)


def _spelled_length(value: Expr) -> int:
    return sum(len(atom.text) + _ATOM_LENGTH for monomial, _ in value.terms for atom in monomial)


def _check_apart(dims: Sequence[Dim], frame: Frame) -> None:
    """Raises Unfit if two dimensions are on one thread bit, since they would cover only a diagonal."""
    if len(dims) > 1 and len(bits := [b for dim in dims for b in thread_bits(frame[dim].bits)]) > len(set(bits)):
        raise Unfit("two dimensions of a value share a thread bit")
