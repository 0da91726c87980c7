"""Emits the code that raises faults and prints lines, by writing the records that `ir/reports.py` describes.

Each store of a record has the role "fault", "index", "dimension", "extent", "value" or "position", by which a printer
can make a function of the code.
"""

from collections.abc import Callable, Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard, Value, both
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.scheduling.dims import Dim
from kgen.ir.index import Expr, maximum
from kgen.ir.nodes import Node
from kgen.ir.plan import FAULT_BASE
from kgen.ir.reports import DETAILED, FIRST_FAULT, FIRST_PRINT, MOST_PRINTS, PRINT_COUNT, RECORD_WORDS
from kgen.ir.tensor import indices
from kgen.ir.types import boolean, i32, u32

_Row = Sequence[Value]
"""The values that a record holds for one register."""
_BAD_INDEX = "index", "dimension", "extent"
"""The roles of the values that the record of a bad index shows."""


def check_indices(
    context: Context, access: Node, dims: Sequence[Dim], frame: Frame, live: Sequence[Guard], in_range: Sequence[Guard]
) -> None:
    """Raises the fault of a load or store, if any register is `live` and not `in_range`.

    The record holds the bad index, the number of its dimension, that dimension's extent, and the element's position.
    """
    if not any(in_range):
        return
    sides = enumerate(zip(indices(access), access.attrs["tensor"].shape, strict=True))
    checked = [(d, x, extent) for d, (x, extent) in sides if x.op != "index" or x.attrs["axis"].extent != extent]
    # In a loop, the test of the index itself is worth more, since it tells `folding` that the access needs no guard.
    equals = {} if context.workgroup.is_in_loop else _tests_for_emptiness(context, checked, dims, frame)
    in_range = [both(tuple(equals.get(test, test) for test in guard)) for guard in in_range]
    index, pairs = context.index, list(zip(live, in_range, strict=True))
    # Registers with the same guards fail together, so the first of them stands for all.
    bad = {
        pairs.index((is_live, is_inside)): index.holds((*is_live, context.emitter.op("not", index.holds(is_inside))))
        for is_live, is_inside in dict.fromkeys(pairs)
        if is_inside
    }

    def details() -> _Row:
        columns = [context.values(node, dims, frame) for _, node, _ in checked]
        rows = _rows(context, access, columns, dims, frame)
        row = _first(context, [(condition, rows[n]) for n, condition in bad.items()])
        cases = [
            (context.emitter.op("not", index.holds(index.within(index.expr(x), extent))), (x, Expr(d), extent))
            for x, (d, _, extent) in zip(row, checked, strict=False)
        ]
        return [*_first(context, cases), *row[len(checked) :]]

    _raise(context, access, index.join("or", bad.values()), details)


def _tests_for_emptiness(
    context: Context, checked: Sequence[tuple[int, Node, Expr]], dims: Sequence[Dim], frame: Frame
) -> dict[Node, Node]:
    """For the guard `index < extent` of each index that wraps around, the equal test `0 < extent`.

    All the loads of a stencil then have the same check, and share it.
    """
    index, equals = context.index, dict[Node, Node]()
    for _, node, extent in checked:
        for x in context.values(node, dims, frame) if extent.low <= 0 else ():
            atom = x.atom if isinstance(x, Expr) else None
            if atom and atom.operator == "%" and atom.operands[1] == maximum(extent, 1):
                equals.update(zip(index.less(index.expr(x), extent), index.less(0, extent), strict=False))
    return equals


def emit_report(context: Context, report: Node, dims: Sequence[Dim], frame: Frame, guards: Sequence[Guard]) -> None:
    """Prints a line, or raises a fault, for the registers whose guards hold."""
    shown = [context.values(node, dims, frame) for node in report.args[2:] if node.type is not None]
    cases = list(zip(map(context.index.holds, guards), _rows(context, report, shown, dims, frame), strict=True))
    described = context.planning.faults[report.attrs["fault"]].report
    if described and described.kind == "print":
        for condition, row in cases:
            _print(context, report, condition, row)
    else:
        failed = context.index.join("or", (condition for condition, _ in cases))
        _raise(context, report, failed, lambda: _first(context, cases))


def _rows(context: Context, node: Node, shown: Sequence[_Row], dims: Sequence[Dim], frame: Frame) -> list[_Row]:
    """For each register, its `shown` values and then its position."""
    count, columns = context.count(dims, frame), list(shown)
    for axis in node.attrs["named"]:
        if axis in node.axes:
            dim = context.dims.holding[axis]
            columns.append(context.spread(frame[dim].coordinates((axis,)), (dim,), dims, frame))
        else:
            # A pass found that nothing varies along the axis, so its first position fails too.
            columns.append([Expr(0)] * count)
    return [[column[n] for column in columns] for n in range(count)]


def _first(context: Context, cases: Sequence[tuple[Node, _Row]]) -> _Row:
    """The row of the first case whose condition holds, given that one does."""
    node, chosen = context.index.node, cases[-1][1]
    for condition, row in reversed(cases[:-1]):
        chosen = [context.emitter.select(condition, node(a), node(b)) for a, b in zip(row, chosen, strict=True)]
    return chosen


def _raise(context: Context, source: Node, condition: Node, details: Callable[[], _Row]) -> None:
    """Raises the flag where a condition holds. The first thread to raise it also writes the record."""
    emitter, flag = context.emitter, context.buffers.flag
    # Loads of neighbouring fields share their conditions, and only the first fault is shown.
    if emitter.recall(("raised", condition)) or (condition.op == "const" and not condition.attrs["value"]):
        return
    emitter.remember(("raised", condition), True)
    with emitter.when(condition):
        emitter.set(context.has_failed, emitter.const(True, boolean))
        code = _code(context, source)
        earlier = emitter.add("fetch", u32, context.index.node(0), code, buffer=flag, kind="max")
        with emitter.when(emitter.op("and", emitter.op("eq", earlier, 0), _has_room(context))):
            _write_record(context, source, Expr(FIRST_FAULT), details())


def _print(context: Context, report: Node, condition: Node, row: _Row) -> None:
    emitter, index, flag = context.emitter, context.index, context.buffers.flag
    bound_words = context.planning.target.limits.max_binding_bytes // u32.itemsize
    room = min(MOST_PRINTS, (bound_words - FIRST_PRINT) // RECORD_WORDS)
    with emitter.when(emitter.op("and", condition, _has_room(context))):
        one = emitter.const(1, u32)
        line = emitter.add("fetch", u32, index.node(PRINT_COUNT), one, role="line", buffer=flag, kind="add")
        with emitter.when(emitter.op("lt", line, room)):
            first = index.name(emitter.bitcast(line, i32), 0, MOST_PRINTS - 1) * RECORD_WORDS + FIRST_PRINT
            _write_record(context, report, first, row)


def _code(context: Context, source: Node) -> Node:
    """The number by which the host knows a node's fault."""
    code = context.emitter.op("add", context.emitter.pure("uniform", u32, name=FAULT_BASE), source.attrs["fault"])
    code.role = "code"
    return code


def _has_room(context: Context) -> Node:
    """The condition that the host has bound room for records, and not only the flag's own word."""
    return context.emitter.op("le", DETAILED, context.emitter.pure("uniform", u32, name=FAULT_BASE))


def _write_record(context: Context, source: Node, first: Expr, row: _Row) -> None:
    """Writes the code of a node's fault and then the values of a row, from word `first` of the flag's buffer on."""
    positions = ("position",) * len(source.attrs["named"])
    shown = ("value",) * (len(row) - len(positions)) if source.attrs.get("mode") == "report" else _BAD_INDEX
    words = [(_code(context, source), "fault")]
    for value, role in zip(map(context.index.node, row), (*shown, *positions), strict=True):
        if value.op == "const" and value.type == i32:
            words.append((context.emitter.const(value.attrs["value"], u32), role))
        else:
            words += ((word, role) for word in context.workgroup.words(value, keeps_type=False))
    for offset, (word, role) in enumerate(words):
        place = context.index.node(first + offset)
        context.emitter.add("store", None, place, word, role=role, buffer=context.buffers.flag)
