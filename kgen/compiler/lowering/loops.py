"""Lowers the user's loops, with their carried values in variables.

A loop with no stores runs when one of its results is first needed. `statements` runs those that have stores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Value
from kgen.compiler.lowering.sweeps import Sweep, own_bounds
from kgen.compiler.lowering.tiles import Frame, occupied
from kgen.compiler.planning.dataflow import cone, inputs
from kgen.compiler.planning.ownership import held_axes
from kgen.compiler.planning.state import UNKNOWN_LENGTH
from kgen.compiler.scheduling.schedule import Unfit, bits_for
from kgen.ir.index import INT_MAX, Expr, ceil_div, maximum, minimum
from kgen.ir.nodes import Node, walk
from kgen.ir.tensor import bound_axes, carried, initial_values, next_values, running_flag
from kgen.ir.thread import is_shared
from kgen.ir.types import boolean, i32, u32

_ROUNDS_A_VOTE = 256
"""How often the threads of a shared loop ask each other whether any has raised a fault. It is a power of two.

A vote costs about as much as a reduction, so at this rate it is as good as free.
"""


def result(context: Context, node: Node, frame: Frame) -> Sequence[Value]:
    """The registers of one result of an atomic, or of a scan or a loop, which runs if it has not yet."""
    source, position = node.args[0], node.attrs["position"]
    if source.op == "store":
        found: Sequence[Value] = context.emitter.recall(("found", context.key(source, frame)))
        return found
    if source.op == "scan":
        count = context.count(context.dims_of(node), frame)
        return context.evaluate(source, frame)[position * count : (position + 1) * count]
    key = ("final", context.key(carried(source)[position], frame))
    if context.emitter.recall(key) is None:
        run_loop(context, source, frame)
    values: Sequence[Value] | None = context.emitter.recall(key)
    if values is None:
        raise Unfit("a loop carries this value in another layout")
    return values


def run_loop(context: Context, loop: Node, frame: Frame, effects: Callable[[Frame], None] | None = None) -> None:
    """Emits a loop, and remembers the final registers of its carried values.

    It computes only the carried values whose dimensions the frame has. `effects` emits the stores of one round.
    """
    whole = Sweep(context, context.dims.of(held_axes(loop)), (), frame, ())
    if whole.loops:
        raise Unfit("a carried value does not fit in registers")
    with context.emitter.line(loop.at), whole.run([]) as frame:
        emitter, params = context.emitter, carried(loop)
        live = _runnable(context, loop, frame)
        dims = {n: context.dims_of(params[n]) for n in live}
        firsts = {n: context.nodes(initial_values(loop)[n], dims[n], frame) for n in live}
        context.hoist(inputs(loop), frame)
        for prelude in context.preludes.get(loop, ()):
            prelude(context, loop, frame)
        variables = {n: [emitter.var(value, params[n].name) for value in firsts[n]] for n in live}

        def begin_round(inner: Frame) -> None:
            for n in live:
                context.define(params[n], inner, list(map(emitter.get, variables[n])))

        for inner in _ROUNDS[loop.op](context, loop, frame, begin_round):
            if effects:
                effects(inner)
            lasts = {n: _next(context, loop, n, inner) for n in live}
            for n in live:
                for variable, value in zip(variables[n], lasts[n], strict=True):
                    emitter.set(variable, value)
        for n in live:
            emitter.remember(("final", context.key(params[n], frame)), list(map(emitter.get, variables[n])))


def _runnable(context: Context, loop: Node, frame: Frame) -> list[int]:
    """The positions of the carried values that can be computed in a frame."""
    params, inside = carried(loop), set(walk(loop.body))
    live = {param for param in params if all(dim in frame for dim in context.dims_of(param))}
    if len(live) < len(params):
        needs = {
            p: set(cone([v], inside.__contains__)) & set(params) for p, v in zip(params, next_values(loop), strict=True)
        }
        while stuck := {param for param in live if not needs[param] <= live}:
            live -= stuck
    return [n for n, param in enumerate(params) if param in live]


def _next(context: Context, loop: Node, position: int, frame: Frame) -> list[Node]:
    """The registers of a carried value after this round. An element whose span misses the chunk keeps what it had."""
    param = carried(loop)[position]
    dims = context.dims_of(param)
    values = context.nodes(next_values(loop)[position], dims, frame)
    tile = frame[context.dims.of(bound_axes(loop))[0]] if loop.op == "tiles" else None
    if tile is None or not tile.stretch.loose:
        return values
    starts, stops = (context.exprs(bound, dims, frame) for bound in loop.args[0].args)
    overlaps = {
        (a, b): context.index.less(maximum(a, tile.base), minimum(b, tile.base + tile.size))
        for a, b in dict.fromkeys(zip(starts, stops, strict=True))
    }
    guards = [overlaps[pair] for pair in zip(starts, stops, strict=True)]
    return list(map(context.index.masked, values, guards, context.nodes(param, dims, frame)))


def _rounds(context: Context, low: Expr, high: Expr, step: int) -> Expr:
    """How many rounds a range takes.

    The distance between two i32 may need all 32 bits, so a long one is divided as an unsigned number.
    """
    rounds, emitter = ceil_div(maximum(high, low) - low, step), context.emitter
    if step == 1 or max(high.high, high.high - low.low, -low.low) + step <= INT_MAX:
        return rounds
    first, end = context.index.node(low), context.index.node(high)
    last = emitter.op("div", emitter.op("sub", emitter.bitcast(emitter.op("sub", end, first), u32), 1), step)
    count = emitter.select(emitter.op("lt", first, end), emitter.op("add", emitter.bitcast(last, i32), 1), 0)
    return context.index.name(count, 0, min(rounds.high, INT_MAX))


def _range(context: Context, loop: Node, frame: Frame, begin_round: Callable[[Frame], None]) -> Iterator[Frame]:
    """Opens the loop of a `range`, and yields the frame of its body."""
    counter, step = loop.body.params[0], loop.attrs["step"]
    start, stop = own_bounds(context, loop.args[:2], frame)
    rounds = _rounds(context, *((start, stop) if step > 0 else (stop, start)), abs(step))
    diverges = bool(occupied(frame[dim] for dim in context.dims.of(loop.args[0].axes | loop.args[1].axes)))
    running, typical = _watched_flag(context, loop, frame), context.planning.rounds.get(loop)
    if running:
        diverges |= bool(occupied(frame[dim] for dim in context.dims_of(running)))
        counting = _count_with_breaks(context, rounds, counter.name, diverges, typical)
    else:
        counting = context.workgroup.count(rounds, counter.name, diverges, typical=typical)
    with counting as number:
        value = start + number * step
        low, high = (start.low, stop.high - 1) if step > 0 else (stop.low + 1, start.high)
        if value.low < low or value.high > high:
            value = context.index.name(context.index.node(value), low, min(high, INT_MAX))
        context.define(counter, frame, [value] * context.count(context.dims_of(counter), frame))
        begin_round(frame)
        if running and context.is_known(running, frame):
            dims = context.dims_of(running)
            pairs = zip(context.present(dims, dims, frame), context.nodes(running, dims, frame), strict=True)
            goes_on = context.index.join("or", (context.index.holds((*present, flag)) for present, flag in pairs))
            context.emitter.add("break_if", None, context.emitter.op("not", goes_on))
        yield frame


def _watched_flag(context: Context, loop: Node, frame: Frame) -> Node | None:
    """The carried flag by which a thread may leave a range early, which is how a `break` is held in the tensor IR.

    Returns None if there is none, or if other threads may still need this one for a reduction.
    """
    flag = running_flag(loop)
    if flag is None or not all(dim in frame for dim in context.dims_of(flag)):
        return None
    return None if occupied(frame[dim] for dim in context.dims.of(flag.axes & context.stage.held)) else flag


@contextmanager
def _count_with_breaks(
    context: Context, rounds: Expr, name: str, diverges: bool, typical: float | None
) -> Iterator[Expr]:
    """As `Workgroup.count`, but as the kind of loop that `break_if` can leave."""
    emitter, stop = context.emitter, context.index.node(rounds)
    counter = emitter.var(emitter.const(0, i32), name)
    with context.workgroup.looping(rounds.high, diverges), emitter.loop() as emitted:
        context.workgroup.guesses[emitted] = min(typical or UNKNOWN_LENGTH, UNKNOWN_LENGTH)
        number = emitter.get(counter)
        emitter.add("break_if", None, emitter.op("le", stop, number))
        emitter.set(counter, emitter.op("add", number, 1))
        yield context.index.name(number, 0, min(rounds.high, INT_MAX) - 1)
        _leave_after_fault(context, emitted)


def _tiles(context: Context, loop: Node, frame: Frame, begin_round: Callable[[Frame], None]) -> Iterator[Frame]:
    """Opens the loop of a `kg.tiles`, and yields the frame of its body. That may be two loops, one after the other."""
    (dim,) = context.dims.of(bound_axes(loop))
    sweep = Sweep(context, [dim], loop.args[:1], frame, context.dims_of(loop.args[0]))
    # Beside matrix units, masks are a large part of the work.
    for inner in sweep.phases([], together=True, splits=bool(context.schedule.unit)):
        begin_round(inner)
        yield inner


def _while(context: Context, loop: Node, frame: Frame, begin_round: Callable[[Frame], None]) -> Iterator[Frame]:
    """Opens the loop of a `while`, and yields the frame of its body."""
    condition, emitter = loop.body.results[0], context.emitter
    dims = context.dims_of(condition)
    if context.count(dims, frame) > 1:
        raise Unfit("elements of one thread would loop for different lengths")
    (present,) = context.present(dims, dims, frame)
    rounds = emitter.var(emitter.const(0, i32), "rounds")
    with context.workgroup.looping(INT_MAX, bool(occupied(frame[dim] for dim in dims))), emitter.loop() as emitted:
        context.workgroup.guesses[emitted] = context.planning.rounds.get(loop, UNKNOWN_LENGTH)
        begin_round(frame)
        holds = context.index.holds((*present, *context.nodes(condition, dims, frame)))
        emitter.add("break_if", None, emitter.op("not", holds))
        yield frame
        if is_shared(emitted) and _can_fail(context):
            _leave_together_after_fault(context, rounds)
        _leave_after_fault(context, emitted)


def _can_fail(context: Context) -> bool:
    return any("fault" in node.attrs for node in context.stage.nodes)


def _leave_together_after_fault(context: Context, rounds: Node) -> None:
    """Ends a shared loop if any thread of the workgroup has raised a fault. They ask each other only now and then."""
    emitter, workgroup = context.emitter, context.workgroup
    count, is_lost = emitter.op("add", emitter.get(rounds), 1), emitter.var(emitter.const(False, boolean), "lost")
    emitter.set(rounds, count)
    with emitter.when(emitter.op("eq", emitter.op("and", count, _ROUNDS_A_VOTE - 1), 0)):
        has_failed = emitter.get(context.has_failed)
        for bits in workgroup.rounds(range(bits_for(workgroup.threads))):
            (copies,) = workgroup.gather([(has_failed,)], bits, ordered=False)
            has_failed = context.index.join("or", (vote for (vote,) in copies))
        emitter.set(is_lost, has_failed)
    emitter.add("break_if", None, emitter.get(is_lost))


def _leave_after_fault(context: Context, emitted: Node) -> None:
    """Makes a thread leave a loop once it has raised a fault, since its data might never end the loop.

    It emits nothing for a shared loop, where other threads would wait for that one.
    """
    if is_shared(emitted) or not _can_fail(context):
        return
    context.emitter.add("break_if", None, context.emitter.get(context.has_failed))
    # Leaving at once also tells that each index is in range for the rest of the round.
    nodes = []
    for node in emitted.body.nodes:
        raises = node.op == "if" and any(x.op == "set" and x.args[0] is context.has_failed for x in node.body.nodes)
        nodes.append(node)
        if raises:
            nodes.append(Node("break_if", None, node.args))
    emitted.body.nodes = nodes


_ROUNDS = {"range": _range, "tiles": _tiles, "while": _while}
"""Each opens a loop, and gives the frame for its body. It may then open another, which goes on from there."""
