"""Gives each print, assert on data and checked index a fault: what the host needs to put its record into words."""

import string

from kgen.compiler.planning.dataflow import used_only_by
from kgen.compiler.planning.intervals import ANYTHING, Interval, Intervals, whole_axis
from kgen.compiler.planning.state import Placement, PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, at_most
from kgen.ir.nodes import Block, Node, in_order, walk
from kgen.ir.plan import FLAG, Fault
from kgen.ir.reports import MOST_WORDS, Report, bounds_template
from kgen.ir.tensor import Tensor, checked_where, fill_of, shown_values
from kgen.ir.types import i32, u32
from kgen.source import is_library_file

_BOUNDS_TYPES = (i32, i32, i32)
"""The types of what a bad index shows: the index, its dimension, and that dimension's extent."""


def store_reports(state: PlanningState) -> None:
    """Turns each `report` into a store of the mode "report", so that later passes place it like any other store.

    It must be the first pass, since the others know no effect but a store.
    """
    _store_reports_in(state, state.body, _needless_checks(state.body))


def _needless_checks(body: Block) -> set[Node]:
    """The checks of positions that cannot fail, unless one is the only user of a load that can."""
    checks = (node for node in walk(body) if node.op == "report" and node.attrs["kind"] == "bounds")
    needless = {check for check in checks if _never_holds(check.args[0])}
    return {check for check, own in used_only_by(needless, body).items() if not any(map(_can_fail, own))}


def _can_fail(node: Node) -> bool:
    return node.op == "load" and (fill_of(node) is None or checked_where(node) is not None)


def _store_reports_in(state: PlanningState, block: Block, needless: set[Node]) -> None:
    write = Writer()
    for node in block.nodes:
        if node.block:
            _store_reports_in(state, node.block, needless)
        elif node in needless:
            continue
        elif node.op == "report":
            number = _add_fault(state, node)
            tensor = Tensor(f"report#{len(state.placement)}", u32, ())
            state.placement[tensor] = Placement(FLAG, (), Expr(0), 0, made=False)
            node.op, node.args = "store", (write.add("const", u32, value=0), *node.args)
            node.attrs = {"tensor": tensor, "mode": "report", "fault": number, "named": in_order(node.axes)}
        write.nodes.append(node)
    block.nodes = write.nodes


def _never_holds(condition: Node) -> bool:
    """Whether the test for a bad position is false whatever the data, as that of `x & 3` in a tuple of four is."""
    if condition.op in ("and", "or"):
        # The flow's masks come first in an `and`, and may be a long chain.
        return _never_holds(condition.args[1]) and (condition.op == "and" or _never_holds(condition.args[0]))
    if condition.op not in ("lt", "le") or condition.args[0].type != i32:
        return False
    left, right = map(Intervals(_along_axis), condition.args)
    return at_most(right.high + (1 if condition.op == "le" else 0), left.low)


def _along_axis(node: Node) -> Interval | None:
    """The interval of the position along an axis. Nothing is assumed of a float, which devices may round otherwise."""
    return ANYTHING if node.op == "cast" and node.args[0].dtype.kind == "f" else whole_axis(node)


def _add_fault(state: PlanningState, report: Node) -> int:
    """Adds a report's fault, and gives its number. Equal faults stay apart, since lines are shown in their order."""
    kind, template = report.attrs["kind"], report.attrs["message"]
    types, names = tuple(x.dtype for x in shown_values(report)), tuple(axis.name for axis in in_order(report.axes))
    plain = "".join(text + ("" if field is None else "?") for text, field, _, _ in string.Formatter().parse(template))
    remedy = report.attrs.get("remedy") or ""
    state.faults.append(Fault(plain, report.at, remedy, kind == "bounds", Report(kind, template, types, names)))
    return len(state.faults) - 1


def check_on_device(state: PlanningState, access: Node, remedy: str) -> None:
    """Marks a load or store whose indices the device must check."""
    name = access.attrs["tensor"].name
    # The axes of the library's kernels would mean nothing to a user.
    is_users = access.at is not None and not is_library_file(access.at.file)
    named = in_order(access.axes)[: MOST_WORDS - len(_BOUNDS_TYPES)] if is_users else ()
    report = Report("bounds", bounds_template(name), _BOUNDS_TYPES, tuple(axis.name for axis in named))
    fault = Fault(f"an index is outside {name}", access.at, remedy, report=report)
    access.attrs["fault"], access.attrs["named"] = state.fault(fault), named
