"""Works out static values: those that follow from numbers and from the extents of the arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from kgen.compiler.frontend.body_graph import BodyGraph, Frame
from kgen.compiler.frontend.folding import fold_numbers
from kgen.compiler.frontend.operands import Operands
from kgen.compiler.frontend.values import Number, Operand, Strength, Value
from kgen.errors import CompileError, Source
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.nodes import Axis

_KNOWN = "Only constants and shapes are known at compile time. Make an argument keyword-only to fix its value."
_BRANCH = "Test it in an if, a while or `a if condition else b`, or choose with kg.where(condition, a, b)."


class Statics:
    """Turns static operands into Python numbers.

    Each extent that is read in this way is **pinned**: the trace then holds only for calls with that same value.
    """

    def __init__(self, graph: BodyGraph, operands: Operands, extents: Mapping[str, int]) -> None:
        self._graph, self._operands, self._extents = graph, operands, extents
        self.pinned: dict[str, int] = {}
        """The pinned extents, by symbol."""
        self.awaited: dict[str, Axis] = {}
        """The placeholder symbols for the extents of free axes that were asked for before they had one."""
        self.question = "this condition", _BRANCH
        """What the truth of a value would decide at present, and the remedy if it is known only at run time."""

    def is_static(self, operand: Operand) -> bool:
        """Whether the operand follows from extents and numbers."""
        if not isinstance(operand, Value):
            return True
        if operand.expr is not None:
            return not any(atom.text in self._operands.scalars for atom in operand.expr.variables())
        return operand.recipe is not None

    def number(self, operand: Operand, what: str, remedy: str = _KNOWN) -> Number:
        """The operand as a Python number. `what` names it in the error if it is known only at run time."""
        if not isinstance(operand, Value):
            return operand
        if not self.is_static(operand):
            self.unroll_sources(operand)
            self._graph.fail(f"{what} is known only at run time, but is needed at compile time", remedy)
        known: dict[int, Number] = {}
        pending = [operand]
        while pending:
            top = pending[-1]
            if top.expr is not None:
                expr = self.resolve(top.expr)
                known[id(top)] = expr.evaluate({atom.text: self._pin(atom.text) for atom in expr.variables()})
            elif top.recipe and id(top) not in known:
                op, args = top.recipe
                if missing := [x for x in args if isinstance(x, Value) and id(x) not in known]:
                    pending += missing
                    continue
                numbers = [known[id(x)] if isinstance(x, Value) else x for x in args]
                known[id(top)] = cast(Number, self.fold(op, numbers))
            pending.pop()
        return known[id(operand)]

    def integer(self, thing: object, what: str) -> int:
        """`thing` as a Python integer."""
        number = self.number(self._operands.check(thing), what)
        if isinstance(number, float):
            self._graph.fail(f"{what} must be an integer, not {number}", "Divide with //, or round with int().")
        return int(number)

    def truth(self, operand: Operand) -> bool:
        """The operand as a Python bool."""
        return bool(self.number(operand, *self.question))

    def shown(self, operand: Operand) -> object:
        """The operand for a message: a number if the extents give it, which pins nothing, and otherwise itself."""
        expr = operand.expr if isinstance(operand, Value) else None
        if expr is not None and all(atom.text in self._extents for atom in expr.variables()):
            return expr.evaluate(self._extents)
        return operand

    def fold(self, op: str, numbers: Sequence[Any]) -> Number | None:
        """A pointwise op on numbers. None if the op needs a type with a width."""
        try:
            return fold_numbers(op, numbers)
        except OverflowError:
            self._graph.fail("this number is too large to work out at compile time")

    def extent(self, thing: object, what: str = "an extent") -> Expr:
        """`thing` as an expression that the host can work out at each call."""
        operand = self._operands.check(thing)
        self._operands.require_integer(operand, what, "Divide with //, and pass counts as integers.")
        if isinstance(operand, Value) and operand.expr is not None:
            return operand.expr
        if not self.is_static(operand):
            self.unroll_sources(operand)
            self._graph.fail(
                f"{what} must be an expression of shapes, constants and integer arguments",
                "Build it with + - * // % min and max. For a bound that varies, loop with kg.tiles or range.",
            )
        number = int(self.number(operand, what))
        if number > INT_MAX:
            self._graph.fail(f"{what} of {number} is too large", f"The limit is {INT_MAX}.")
        return Expr(number)

    def resolve(self, expr: Expr) -> Expr:
        """`expr`, with the awaited extents that are known by now put in."""
        axes = {atom.text: self.awaited[atom.text] for atom in expr.variables() if atom.text in self.awaited}
        known = {symbol: self.resolve(axis.extent) for symbol, axis in axes.items() if axis.extent is not None}
        return expr.substitute(known) if known else expr

    def _pin(self, symbol: str) -> int:
        """Pins an extent and gives its value, or raises if it is not known at compile time."""
        if symbol in self.awaited:
            raise no_extent(self.awaited[symbol], self._graph.at)
        if symbol not in self._extents:
            if symbol in self._operands.scalars:
                self._graph.fail(f"{symbol} is known only at run time, but is needed at compile time", _KNOWN)
            tensor, _, dimension = symbol.rpartition(".shape")
            self._graph.fail(
                f"{tensor}.shape[{dimension}] is needed at compile time, but the signature leaves it open",
                "Give it as a number in the signature, as in f32[M, 64].",
            )
        self.pinned[symbol] = self._extents[symbol]
        return self.pinned[symbol]

    def source_loops(self, *operands: Operand) -> list[Frame]:
        """The run-time loops that alone keep these operands from being known at compile time."""
        pending = [x.node for x in operands if isinstance(x, Value) and x.node and x.strength == Strength.WEAK]
        seen, loops = set(pending), []
        while pending:
            node = pending.pop()
            if node.axes or node.op in ("load", "scalar", "reduce"):
                return []
            if node in self._graph.loop_of:
                loops.append(self._graph.loop_of[node])
            else:
                pending += [arg for arg in node.args if arg not in seen]
                seen.update(node.args)
        return loops

    def unroll_sources(self, *operands: Operand) -> None:
        """Asks for the `source_loops` of these operands to be unrolled. It returns only if none can be."""
        for loop in self.source_loops(*operands):
            loop.unroll()


def no_extent(axis: Axis, at: Source | None) -> CompileError:
    """The error for an axis from `kg.axes` that indexes nothing."""
    remedy = f"Index a tensor with it bare, as in x[{axis.name}], or make it with kg.arange(extent)."
    return CompileError(f"the axis {axis.name} has no extent", at, remedy)
