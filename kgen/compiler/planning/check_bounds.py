"""Decides, for each index, whether it is proved in range, checked by the host, or checked on the device.

Take an axis `i` with the extent of `x`. Then `x[i]` is proved. The index in `y[i + 1]` has a range that the host can
work out, so the host asserts before each call that `y` is long enough. The index in `y[ids[i]]` is data, so the shader
checks it and raises the flag.
"""

from kgen.compiler.planning.dataflow import refresh_axes
from kgen.compiler.planning.intervals import LoopIntervals
from kgen.compiler.planning.reports import check_on_device
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, at_most, minimum
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.tensor import checked_where, fill_of, indices, running_flag, stored
from kgen.ir.types import boolean, i32


def check_bounds(state: PlanningState) -> list[Node]:
    """Marks with `fault` the accesses that the device must check, and returns asserts for those that the host can.

    It must see the accesses as the user wrote them, since those that later passes add are never checked.
    """
    checker = _Checker(state)
    checker.block(state.body, (), frozenset())
    if checker.has_unmasked:
        refresh_axes(state.body)
    return checker.asserts.nodes


class _Checker:
    """Walks the accesses in order, and gathers the asserts."""

    def __init__(self, state: PlanningState) -> None:
        self.state = state
        self.asserts = Writer()
        self.interval = LoopIntervals()
        self.has_unmasked = False
        """Whether some load has lost its `where`, and with it perhaps some axes."""

    def block(self, block: Block, rounds: tuple[Expr, ...] | None, ragged: frozenset[Axis]) -> None:
        """Checks the accesses of a block.

        `rounds` has an expression for each loop around the block, which runs just if all of them are positive. It is
        None if the host cannot tell. `ragged` has the axes in the bounds of those loops, which may be empty at some
        positions.
        """
        for node in block.nodes:
            if node.op == "store" or (node.op == "load" and fill_of(node) is None):
                self._access(node, rounds, ragged)
            elif node.op == "load" and checked_where(node):
                self._access(node, None, ragged)
                if "fault" not in node.attrs:
                    node.args, self.has_unmasked = indices(node), True
            elif node.block:
                count = self._enter(node) if node.op in ("range", "tiles") else None
                inner = None if rounds is None or count is None else (*rounds, count)
                self.block(node.block, inner, ragged | node.args[0].axes if node.op == "tiles" else ragged)

    def _enter(self, loop: Node) -> Expr | None:
        """Notes the range of a loop's counter.

        Gives a value that is positive just if the loop runs, or None if unknown.
        """
        low, high, exact = self.interval.enter(loop)
        return None if exact is None or running_flag(loop) else high - low + 1

    def _access(self, access: Node, rounds: tuple[Expr, ...] | None, ragged: frozenset[Axis]) -> None:
        """Proves each index of an access in range, or adds an assert for it, or has the device check the access."""
        tensor = access.attrs["tensor"]
        if access.op == "store" and (where := stored(access)[1]).attrs.get("value") is not True:
            rounds = (Expr(0),) if where.op == "const" else None
        for dimension, (node, extent) in enumerate(zip(indices(access), tensor.shape, strict=True)):
            low, high, exact = self.interval(node)
            if (at_most(0, low) and at_most(high, extent - 1)) or (node.op == "index" and self._is_whole(node, extent)):
                continue
            remedy = f"Keep the index in range, or read with {tensor.name}.get(..., fill=0)."
            if access.op == "store":
                remedy = "Keep the index in range, or rule positions out with kg.scatter(..., where=...)."
            if exact is None or rounds is None or exact & ragged:
                check_on_device(self.state, access, remedy)
                continue
            name = tensor.name.replace("{", "{{").replace("}", "}}")
            message = f"the index runs from {{0}} to {{1}} in dimension {dimension} of {name}, whose extent is {{2}}"
            lengths = [*rounds, *(a.extent for a in in_order(access.axes | ragged) if a.extent is not None)]
            self._assert_inside(low, high, extent, lengths, error="bounds", message=message, remedy=remedy)
            self.asserts.nodes[-1].at = access.at

    @staticmethod
    def _is_whole(node: Node, extent: Expr) -> bool:
        """Whether the axis of an `index` node has exactly this extent."""
        return bool(node.attrs["axis"].extent == extent)

    def _assert_inside(self, low: Expr, high: Expr, extent: Expr, lengths: list[Expr], **attrs: str) -> None:
        """Adds the assert that `low..high` lies within an extent, unless one of `lengths` is 0 and nothing runs."""
        write = self.asserts
        shortest = Expr(1)
        for length in lengths:
            shortest = minimum(shortest, length)
        zero, shown = write.add("const", i32, value=0), [write.size(e) for e in (low, high, extent)]
        inside = write.add(
            "and", boolean, write.add("le", boolean, zero, shown[0]), write.add("lt", boolean, *shown[1:])
        )
        never_runs = write.add("le", boolean, write.size(shortest), zero)
        write.add("assert", None, write.add("or", boolean, inside, never_runs), *shown, **attrs)
