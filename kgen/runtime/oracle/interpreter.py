"""Runs the nodes of a function in order. Loops run all their elements together, under masks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.errors import BoundsError, ShapeError
from kgen.interrupts import ignoring_float_errors
from kgen.ir import tensor as ir
from kgen.ir.nodes import Axis, Node, in_order, walk
from kgen.ir.pointwise import POINTWISE, Array, Number, evaluate, evaluate_host, evaluate_leaf, storage_type
from kgen.ir.tensor import Function, Tensor
from kgen.ir.types import carrier, f32
from kgen.runtime.oracle import accesses, reductions
from kgen.runtime.oracle.liveness import Step, analyse
from kgen.runtime.oracle.products import sum_of
from kgen.runtime.oracle.races import RaceDetector, watched_tensors
from kgen.runtime.oracle.reductions import project, reduce_all, value_range
from kgen.runtime.oracle.reports import Reporter, check_rounding, points_where, rounded_value, warn_of_overflow
from kgen.runtime.oracle.values import (
    BUDGET,
    Dims,
    Held,
    LinearIndex,
    RunTimeAxis,
    Value,
    apply,
    both,
    combine_linear,
    hold,
    hold_if_fits,
    scalar,
    select,
    size_of,
    union,
)

_SHORTEST_CHUNK = 128
"""The fewest positions in a chunk of a `tiles` loop. With fewer, the time goes to Python and not to NumPy."""
_DEEPEST_SHARED_FORMULA = 16
"""The most ops in a chain that is computed again for each use, rather than held."""
_SPARSE_SPAN_RATIO = 16
"""Spans count as short and far apart when together they reach over this many times the length of the longest."""


@ignoring_float_errors
def run(function: Function, arguments: Sequence[Array | Number], chunk: int | None = None) -> list[Array]:
    """Runs a function, and gives the tensors that it returns. Written arguments are updated in place.

    `chunk` is the size of the chunks of `tiles` loops. Arrays of bf16 hold its bits, as uint16.
    """
    symbols: dict[str, Any] = {}
    arrays: dict[Tensor, Array] = {}
    for param, argument in zip(function.params, arguments, strict=True):
        if isinstance(param, Tensor):
            arrays[param] = np.asarray(argument)
            symbols.update((ir.extent_symbol(param.name, n), size) for n, size in enumerate(arrays[param].shape))
        else:
            symbols[param.name] = np.asarray(argument).item()
    check_asserts(function, symbols)
    written = ir.written_tensors(walk(function.body)) & arrays.keys()
    for tensor in arrays.keys() - written:
        if any(np.may_share_memory(arrays[tensor], arrays[other]) for other in written):
            arrays[tensor] = arrays[tensor].copy()
    for tensor in function.made:
        arrays[tensor] = np.zeros([max(0, e.evaluate(symbols)) for e in tensor.shape], storage_type(tensor.dtype))
    interpreter = _Interpreter(function, symbols, arrays, chunk)
    try:
        interpreter.run(interpreter.liveness.steps[function.body], None)
    finally:
        interpreter.reporter.flush()
    return [arrays[tensor] for tensor in function.returns]


def check_asserts(function: Function, values: Mapping[str, Any]) -> None:
    """Raises the error of the first assert that fails, given extents and scalars by name."""
    for node in function.body.nodes:
        if node.op == "assert" and not evaluate_host(node.args[0], values):
            message = node.attrs["message"].format(*(evaluate_host(arg, values) for arg in node.args[1:]))
            raise (BoundsError if node.attrs["error"] == "bounds" else ShapeError)(
                message, node.at, node.attrs.get("remedy")
            )


class _Interpreter:
    """One run of a function.

    Wherever `active` is passed, it is the mask of the elements and positions that the surrounding loops are running. A
    mask of None holds everywhere.
    """

    def __init__(
        self, function: Function, symbols: Mapping[str, Any], arrays: Mapping[Tensor, Array], chunk: int | None
    ) -> None:
        self.symbols, self.arrays, self.chunk = symbols, arrays, chunk
        self.liveness = analyse(function.body)
        self.values: dict[Node, Any] = {}
        """Each live node's result: a Value, a list of them for a loop or scan, a span's bounds, or a chunk's mask."""
        self.known_dims: dict[Axis, RunTimeAxis] = {}
        self.chunk_positions: dict[Axis, Value] = {}
        """The positions that the axis of each `tiles` loop has in the present chunk."""
        self.detectors: dict[Tensor, RaceDetector] = {}
        """The tensors that the surrounding loops watch for races."""
        self.watched: dict[Node, dict[Tensor, tuple[Axis, ...]]] = {}
        """What `watched_tensors` gave for each loop."""
        self.reporter = Reporter([node for node in walk(function.body) if node.op == "report"])

    def run(self, steps: Iterable[Step], active: Value | None) -> None:
        """Evaluates the nodes of a block, and drops each value after its last use."""
        values = self.values
        for node, dead in steps:
            value = self.evaluate(node, [values[arg] for arg in node.args], active)
            if isinstance(value, Value) and value.depth and node in self.liveness.shared:
                value = self.share(value)
            values[node] = value
            for name in dead:
                del values[name]

    def share(self, value: Value) -> Value:
        """Prepares a value that has several uses, by holding it in memory.

        A large, short formula stays one: computing it again in the cache is quicker than a trip through memory.
        """
        return hold_if_fits(value) if value.size <= BUDGET.block or value.depth > _DEEPEST_SHARED_FORMULA else value

    def evaluate(self, node: Node, args: list[Any], active: Value | None) -> Any:
        """Gives the result of one node, from those of its arguments."""
        if node.op in POINTWISE:
            return _pointwise(node, args)
        match node.op:
            case "const" | "size" | "scalar":
                return Held((), evaluate_leaf(node, self.symbols))
            case "index":
                return self.position([node.attrs["axis"]])
            case "load":
                return self.load(node, args, active)
            case "store":
                return self.store(node, args, active)
            case "report":
                return self.report(node, args, active)
            case "reduce":
                return self.reduce(node, args[0])
            case "scan":
                return self.scan(node, args[: len(node.body.results)])
            case "range" | "while":
                return self.run_watched(node, args, active)
            case "tiles":
                return self.run_tiles(node, args[0], args[1:], active)
            case "result":
                return args[0][node.attrs["position"]]
            case "span":
                return args
        assert node.op == "assert", f"the tensor IR has no op {node.op}"
        return None

    def dims(self, axes: Iterable[Axis]) -> Dims:
        """Gives the run-time dimension of each axis."""
        axes = list(axes)
        for axis in axes:
            if axis not in self.known_dims:
                assert axis.extent is not None, f"{axis} is used outside its loop"
                self.known_dims[axis] = RunTimeAxis(axis.number, max(0, axis.extent.evaluate(self.symbols)))
        return tuple(self.known_dims[axis] for axis in axes)

    def position(self, axes: Sequence[Axis]) -> Value:
        """Gives the row-major index through `axes`."""
        total: Value = LinearIndex(0, {})
        for n, (axis, dim) in enumerate(zip(axes, self.dims(axes), strict=True)):
            index = self.chunk_positions.get(axis) or LinearIndex(0, {dim: 1})
            total = _index_op("add", _index_op("mul", total, LinearIndex(dim.size, {})), index) if n else index
        return total

    def present(self, node: Node) -> Value | None:
        """Gives the mask of the positions that lie within all the spans of a node."""
        masks = []
        for span in ir.spans(node):
            given = self.values[span]
            masks.append(_within(self.position(span.attrs["over"]), *given) if span.op == "span" else given)
        return both(*masks)

    def load(self, node: Node, args: list[Value], active: Value | None) -> Value:
        if not size_of(self.dims(node.axes)):
            return scalar(0, storage_type(carrier(node.dtype)))
        array = self.arrays[node.attrs["tensor"]]
        fill = args[-1] if ir.fill_of(node) else None
        if fill is None or ir.checked_where(node):
            checked = both(active, args[-2]) if fill else active
            args[: array.ndim] = self.checked_indices(node, array, args[: array.ndim], checked)
        if self.detectors:
            self.note_access(node, args[: array.ndim], both(active, args[-2]) if ir.checked_where(node) else active)
        return accesses.load(node, array, args[: array.ndim], fill, node in self.liveness.overwritten)

    def checked_indices(self, node: Node, array: Array, indices: list[Value], mask: Value | None) -> list[Value]:
        """Raises a BoundsError if an index leaves the array where `mask` holds. Gives the indices, ready for use."""
        indices = list(map(hold_if_fits, indices))
        if stray := accesses.first_stray(array, indices, mask):
            axes, (dimension, index) = in_order(node.axes), stray
            is_it = apply(lambda x: x == index, bool, indices[dimension])
            # Where each element counts a span from its own start, a position also varies along that element's axes.
            places = [self.position([axis]) for axis in axes]
            dims = union([self.dims(axes), is_it.dims, *(place.dims for place in places)])
            found = points_where(both(is_it, project(mask, dims)), dims, places)
            position = [int(column[0]) for column in next(found)]
            raise accesses.bounds_error(node, (index, dimension, array.shape[dimension]), position)
        return indices

    def store(self, node: Node, args: list[Any], active: Value | None) -> list[Value]:
        """Runs a store, and gives what it fetches."""
        tensor, mode = node.attrs["tensor"], node.attrs["mode"]
        array = self.arrays[tensor]
        *indices, value, where = args[: array.ndim + 2]
        dims, mask = self.points_of(node, where, [*indices, value], active)
        if not size_of(dims):
            return [scalar(0, value.dtype)]
        indices = self.checked_indices(node, array, indices, mask)
        self.note_access(node, indices, mask)
        if node.attrs.get("fetches") or mode == "compare":
            expected = args[array.ndim + 2] if mode == "compare" else value
            return [accesses.fetch(array, mode, dims, indices, value, expected, mask)]
        if exact := rounded_value(node):
            check_rounding(node, self.values[exact], value, mask)
        is_narrow_sum = mode == "add" and tensor.dtype.kind == "f" and tensor.dtype != f32
        before = accesses.count_infinities(array, tensor.dtype) if is_narrow_sum else 0
        accesses.store(node, array, dims, indices, value, mask)
        if is_narrow_sum and accesses.count_infinities(array, tensor.dtype) > before:
            terms_are_finite = reduce_all("all", select(mask, apply(np.isfinite, bool, value), scalar(True, bool)))
            if terms_are_finite:
                warn_of_overflow(node)
        return []

    def report(self, node: Node, args: list[Any], active: Value | None) -> None:
        shown = args[1 : 1 + len(ir.shown_values(node))]
        dims, mask = self.points_of(node, args[0], shown, active)
        self.reporter.report(node, dims, mask, shown, [self.position([axis]) for axis in in_order(node.axes)])

    def points_of(
        self, effect: Node, where: Value, operands: Sequence[Value], active: Value | None
    ) -> tuple[Dims, Value | None]:
        """Gives the dimensions that a store or report runs along, and the mask of the points at which it acts."""
        is_plain = isinstance(where, Held) and where.array.all()
        mask = both(None if is_plain else where, self.present(effect))
        dims = union([self.dims(effect.axes), *(x.dims for x in (*operands, mask) if x)])
        return dims, both(mask, project(active, dims))

    def reduce(self, node: Node, value: Value) -> Value:
        kind, over, mask = node.attrs["kind"], self.dims(node.attrs["over"]), self.present(node)
        if kind in ("argmax", "argmin"):
            position = self.position(node.attrs["over"])
            return reductions.arg_extreme(kind.removeprefix("arg"), value, over, position, mask)
        return sum_of(value, over, mask) if kind == "sum" else reductions.reduce(kind, value, over, mask)

    def scan(self, node: Node, values: list[Value]) -> list[Value]:
        (dim,), mask = self.dims(node.attrs["over"]), self.present(node)
        if node.attrs["kind"] and len(values) == 1:
            return [reductions.cumulate(node.attrs["kind"], values[0], dim, mask)]
        return reductions.scan(lambda pair: self.run_block(node, pair, None), values, dim, mask)

    def run_block(self, node: Node, params: Sequence[Value | None], active: Value | None) -> list[Value]:
        """Runs a node's block once, on these parameters, and gives its results."""
        self.values.update(zip(node.body.params, params, strict=True))
        self.run(self.liveness.steps[node.body], active)
        return [self.values[result] for result in node.body.results]

    def run_watched(self, loop: Node, args: list[Value], active: Value | None) -> list[Value]:
        """Runs a `range` or a `while`, and watches for races between its elements."""
        if loop not in self.watched:
            self.watched[loop] = watched_tensors(loop)
        outer = self.detectors
        fresh = {
            t: RaceDetector(self.arrays[t].shape, axes) for t, axes in self.watched[loop].items() if t not in outer
        }
        self.detectors = outer | fresh
        if loop.op == "while":
            results = self.run_while(loop, args, active)
        else:
            results = self.run_range(loop, args[0], args[1], args[2:], active)
        self.detectors = outer
        return results

    def note_access(self, node: Node, indices: Sequence[Value], mask: Value | None) -> None:
        """Tells a tensor's race detector, if it has one, which element uses which position."""
        if detector := self.detectors.get(node.attrs["tensor"]):
            dims = union([self.dims(node.axes), self.dims(detector.axes)])
            detector.note(node, dims, project(mask, dims), self.position(detector.axes), indices)

    def run_range(
        self, node: Node, start: Value, stop: Value, carried: list[Value], active: Value | None
    ) -> list[Value]:
        """Runs a `range` loop for as many trips as its longest element takes. Finished elements are masked out."""
        step = node.attrs["step"]
        if not size_of(self.dims(node.args[0].axes | node.args[1].axes)):
            return carried
        start = hold(start)
        trips = hold(apply(lambda a, b: -((a.astype(np.int64) - b) // step), np.int64, start, stop))
        fewest = reduce_all("min", trips)
        most = reduce_all("max", select(project(active, trips.dims), trips, scalar(0, np.int64)))
        flag = ir.running_flag(node)
        for trip in range(most):
            running = apply(np.less, bool, scalar(trip, np.int64), trips) if trip >= fewest else None
            if flag and not self.any_runs(flag, carried[ir.carried(node).index(flag)], both(active, running)):
                break
            counter = Held(start.dims, np.asarray(start.array + np.int64(trip * step)).astype(np.int32))
            carried = _advance(running, self.run_block(node, [counter, *carried], both(active, running)), carried)
        return carried

    def any_runs(self, flag: Node, value: Value, mask: Value | None) -> bool:
        """Whether the `running` flag of a range holds for some element."""
        return bool(size_of(self.dims(flag.axes)) and reduce_all("any", both(value, mask) or value))

    def run_while(self, node: Node, carried: list[Value], active: Value | None) -> list[Value]:
        """Runs a `while` loop until its condition fails for every active element."""
        steps, split = self.liveness.steps[node.body], self.liveness.condition_steps[node.body]
        condition = node.body.results[0]
        running: Value | None = None
        while size_of(self.dims(condition.axes)):
            self.values.update(zip(node.body.params, carried, strict=True))
            self.run(steps[:split], both(active, running))
            running = hold(both(running, self.values[condition]) or self.values[condition])
            inside = both(active, running)
            if inside is None or not reduce_all("any", inside):
                break
            self.run(steps[split:], inside)
            carried = _advance(running, [self.values[x] for x in ir.next_values(node)], carried)
        return carried

    def run_tiles(self, node: Node, bounds: list[Value], carried: list[Value], active: Value | None) -> list[Value]:
        """Runs a `tiles` loop over the union of its elements' spans, a chunk at a time."""
        span = node.args[0]
        if not size_of(self.dims(span.axes)):
            return carried
        start, stop = map(hold, bounds)
        wanted = both(project(active, union([start.dims, stop.dims])), apply(np.less, bool, start, stop))
        low, high = _extreme("min", start, wanted), _extreme("max", stop, wanted)
        origin: Value = LinearIndex(0, {})
        axis = span.attrs["over"][0]
        if axis.extent is None and start.dims and not self.elements_interact(node, start.dims):
            # Short spans far apart, as in the rows of a sparse matrix: each element counts from its own start.
            lengths = apply(functools.partial(np.subtract, dtype=np.int64), np.int64, stop, start)
            longest = _extreme("max", lengths, wanted)
            if _SPARSE_SPAN_RATIO * longest < high - low:
                origin, low, high = start, 0, longest
        length = self.chunk or self.chunk_length(node)
        for first in range(low, high, length):
            last = min(first + length, high)
            if axis.extent is None:
                dim = self.known_dims[axis] = RunTimeAxis(axis.number, last - first)
                position = self.chunk_positions[axis] = _index_op("add", origin, LinearIndex(first, {dim: 1}))
                present = _within(position, start, stop)
            else:
                position = self.position(span.attrs["over"])
                present = both(
                    _within(position, start, stop), _within(position, LinearIndex(first, {}), LinearIndex(last, {}))
                )
            inside = both(active, present)
            if inside is None or reduce_all("any", inside):
                results = self.run_block(node, [present, *carried], inside)
                carried = _advance(project(present, union([start.dims, stop.dims])), results, carried)
        return carried

    def elements_interact(self, loop: Node, dims: Dims) -> bool:
        """Whether the elements along `dims` may meet in a loop, through a reduction or through memory."""
        nodes = list(walk(loop.body))
        stored = ir.written_tensors(nodes)
        return any(node.op == "load" and node.attrs["tensor"] in stored for node in nodes) or any(
            self.known_dims.get(axis) in dims for node in nodes for axis in ir.bound_axes(node)
        )

    def chunk_length(self, loop: Node) -> int:
        """Chooses a chunk that is long enough to be worth a round in Python, and short enough to hold its values."""
        (axis, *_), widest = ir.bound_axes(loop), 1
        for node in itertools.chain([loop.args[0]], walk(loop.body)):
            if node.op == "span" or (axis in node.axes and node.op != "mul"):
                others = (other for other in node.axes if other is not axis and other.extent is not None)
                widest = max(widest, size_of(self.dims(others)))
        return max(_SHORTEST_CHUNK, BUDGET.block // widest)


def _pointwise(node: Node, args: list[Value]) -> Value:
    wide = storage_type(carrier(node.dtype))
    if function := POINTWISE[node.op].function:
        return combine_linear(node.op, args) or apply(function, wide, *args)
    source = node.args[0].dtype
    if node.dtype == source or (node.op == "cast" and node.dtype == carrier(source)):
        return args[0]
    return apply(lambda x: evaluate(node.op, node.dtype, [x], [source]), wide, *args)


def _index_op(op: str, a: Value, b: Value) -> Value:
    """Adds or multiplies two indices, and keeps the result linear where it can."""
    return combine_linear(op, [a, b]) or apply(np.add if op == "add" else np.multiply, np.int32, a, b)


def _extreme(kind: str, value: Value, mask: Value | None) -> int:
    """Gives the least or greatest integer where `mask` holds."""
    return int(reduce_all(kind, select(mask, value, reductions.identity(kind, value.dtype))))


def _within(position: Value, start: Value, stop: Value) -> Value | None:
    """Gives the mask of `start <= position < stop`, leaving out a side that always holds."""
    low, high = value_range(position)
    mask = both(
        None if value_range(start)[1] <= low else apply(np.less_equal, bool, start, position),
        None if high < value_range(stop)[0] else apply(np.less, bool, position, stop),
    )
    return None if mask is None else hold_if_fits(mask)


def _advance(running: Value | None, new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
    """Gives the carried values after a round. They are held, or formulas would grow with every round."""
    return [hold(select(running, a, b)) for a, b in zip(new, old, strict=True)]
