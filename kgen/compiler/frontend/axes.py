"""Makes axes, and gives them their extents."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from kgen.compiler.frontend.arithmetic import Arithmetic
from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.limits import MAX_AXES
from kgen.compiler.frontend.masks import Masks
from kgen.compiler.frontend.operands import Operands
from kgen.compiler.frontend.shape_checks import ShapeChecks
from kgen.compiler.frontend.statics import Statics
from kgen.compiler.frontend.values import Strength, Value, describe, escape_braces
from kgen.errors import Source
from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order

UNNAMED_AXIS = "axis"


class Axes:
    """The axes of one function.

    One from `kg.axes` is **free**: it takes its extent from the first dimension it indexes.

    Only a bare use counts, as in `x[i]` and not `x[i + 1]`. Every later bare use becomes a check that the extents are
    equal.
    """

    def __init__(
        self,
        graph: BodyGraph,
        operands: Operands,
        statics: Statics,
        arithmetic: Arithmetic,
        masks: Masks,
        shape_checks: ShapeChecks,
    ) -> None:
        self._graph, self._operands, self._statics = graph, operands, statics
        self._arithmetic, self._masks, self._shape_checks = arithmetic, masks, shape_checks
        self.count = 0
        """How many axes have been made, which is the number of the next."""
        self.free: dict[Axis, Source | None] = {}
        """The free axes, and where each was made."""
        self.chunks: dict[Axis, tuple[Node, Node]] = {}
        """For the axis of each open `tiles` loop, its span and its chunk."""
        self._first_uses: dict[Axis, str] = {}

    def new(self, extent: Expr | None, name: str = UNNAMED_AXIS) -> Value:
        """A new axis, as the value of the position along it."""
        axis = Axis(self.count, name, extent)
        self.count += 1
        value = self._operands.value(self._graph.index(axis), None, Strength.INDEX)
        value.axis = axis
        return value

    def new_free(self, count: object) -> tuple[Value, ...]:
        """Builds `kg.axes(count)`."""
        number = self._statics.integer(count, "the number of axes")
        if not 0 <= number <= MAX_AXES:
            remedy = "For one axis of that extent, use kg.arange."
            self._graph.fail(f"kg.axes makes 0 to {MAX_AXES} axes, not {number}", remedy)
        made = tuple(self.new(None) for _ in range(number))
        self.free.update((value.axis, self._graph.at) for value in made if value.axis)
        return made

    def arange(self, extent: object) -> Value:
        """Builds `kg.arange(extent)`."""
        return self.new(index.maximum(self._statics.extent(extent), 0))

    def check(self, things: object, what: str) -> list[Axis]:
        """The axes that `things` names, which must be an axis or a tuple of distinct ones."""
        found: list[Axis] = []
        for thing in things if isinstance(things, tuple | list) else [things]:
            if not (isinstance(thing, Value) and thing.axis):
                remedy = "Give axes from kg.axes, kg.arange or kg.tiles."
                self._graph.fail(f"{what} takes axes, not {describe(thing)}", remedy)
            if thing.axis in found:
                self._graph.fail(f"{what} names the axis {thing.axis.name} twice", "Name each axis once.")
            found.append(thing.axis)
        return found

    def extent_of(self, axis: Axis) -> Expr:
        """The extent of an axis, or a symbol that stands for it until it is known."""
        if axis in self.chunks:
            self._graph.fail(
                f"the axis {axis.name} runs over one chunk of kg.tiles, so it has no extent",
                "Store into a tensor that is made before the loop.",
            )
        if axis.extent is not None:
            return axis.extent
        symbol = f"<extent of axis {axis.number}>"
        self._statics.awaited[symbol] = axis
        return index.variable(symbol)

    def bind(self, axis: Axis, extent: Expr, spelling: str) -> None:
        """Gives an axis its extent, or checks the one that it has. `spelling` names this use in the error."""
        statics = self._statics
        extent = statics.resolve(extent)
        is_circular = any(statics.awaited.get(atom.text) is axis for atom in extent.variables())
        if axis.extent is None and axis in self.free and not is_circular:
            axis.extent, self._first_uses[axis] = extent, spelling
            self._graph.undo.append(functools.partial(setattr, axis, "extent", None))
        elif (own := statics.resolve(self.extent_of(axis))) != extent:
            sizes = self._operands.size(own), self._operands.size(extent)
            first, second = escape_braces(self._first_uses.get(axis, "its other uses")), escape_braces(spelling)
            message = f"axis {axis.name} is {{0}} in {first} but {{1}} in {second}"
            self._shape_checks.require(self._arithmetic.apply("eq", *sizes), message, sizes)

    def bindings(self) -> list[tuple[Axis, Expr, str]]:
        """The arguments of `bind` that gave the free axes their extents."""
        return [(axis, axis.extent, self._first_uses[axis]) for axis in self.free if axis.extent is not None]

    def chunks_along(self, axes: Iterable[Axis]) -> list[Node]:
        """The chunks that a reduction or an effect along these axes must take as its spans."""
        return [self.chunks[axis][1] for axis in in_order(axes) if axis in self.chunks]

    def of_control(self) -> frozenset[Axis]:
        """The axes along which elements may take different paths through the current code.

        An effect repeats along them.
        """
        return self._graph.loop_axes() | self._masks.axes
