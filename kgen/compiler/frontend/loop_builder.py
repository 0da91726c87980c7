"""Builds the node of a run-time loop, with the values that it carries from round to round.

The types and axes of those values are not known beforehand. `total = 0` is a weak integer with no axes, and after
`total += x[i, t]` it is an f32 along `i`. So `run_time_loops.py` builds the body again and again, until they stop
growing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kgen.compiler.frontend.body_graph import Frame
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.limits import MAX_LOOP_DEPTH
from kgen.compiler.frontend.promotion import KIND_ORDER, promote, typing_of
from kgen.compiler.frontend.values import NO_AXES, Operand, Strength, Value, axes_in
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import axes_of
from kgen.ir.types import DType, carrier, i32


class Carry(NamedTuple):
    """The type, strength and axes that a carried value has in every round."""

    dtype: DType
    strength: Strength
    axes: frozenset[Axis]


class LoopBuilder:
    """Builds one `range`, `tiles` or `while` loop.

    Each try at its body starts with `enter`, and ends in `abandon` or `close`.
    """

    def __init__(self, builder: Builder, op: str, bounds: Sequence[object] = (), step: int = 1) -> None:
        self._builder, self._graph, self._operands = builder, builder.graph, builder.operands
        self.op, self._step, self._at = op, step, builder.graph.at
        self._bounds = tuple(builder.arithmetic.position(x, "a loop's bound") for x in bounds)
        live = builder.masks.live
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        self.is_entered = op == "range" and len(numbers) == 2 and (numbers[1] - numbers[0]) * step > 0
        """Whether every running element is known to take a first round."""
        self._is_masked = op == "while" or not all(bound in builder.graph.host for bound in self._bounds)
        if live and bounds and self._is_masked:
            # An element that is not running may have any bounds, so it gets no rounds.
            start, stop = self._bounds
            self._bounds = start, builder.graph.emit("where", i32, live, stop, start)
        self.frame = Frame(op, NO_AXES.union(*(node.axes for node in self._bounds)))
        self._outer_axes, self._first_axis = builder.graph.loop_axes(), builder.axes.count
        self._checkpoint = builder.graph.checkpoint()
        self._params: list[Node] = []
        self._condition: tuple[Node, ...] = ()
        self._own_axis: Axis | None = None

    def enter(self, carries: Sequence[Carry]) -> tuple[Value | None, list[Value]]:
        """Opens the body. Gives the counter or the axis, and the carried values."""
        graph, axes = self._graph, self._builder.axes
        graph.at = self._at
        if graph.frames[-1].op == "scan":
            self.frame.unroll()
            graph.forbid_in_scan("a loop")
        if self._checkpoint.frames > MAX_LOOP_DEPTH:
            graph.fail(f"loops are nested more than {MAX_LOOP_DEPTH} deep", "Put some of the work on axes.")
        self.frame.nodes = []
        graph.frames.append(self.frame)
        self._params, counter = [], None
        if self.op == "range":
            counter = self._operands.value(self._param(i32, self.frame.axes), i32, Strength.WEAK)
        elif self.op == "tiles":
            counter = axes.new(None)
            assert counter.axis
            self._own_axis, chunk = counter.axis, self._param(None, self.frame.axes)
            chunk.attrs["over"] = (counter.axis,)
            span = Node("span", None, self._bounds, dict(chunk.attrs), self.frame.axes, at=self._at)
            axes.chunks[counter.axis] = span, chunk
        value = self._operands.value
        return counter, [value(self._param(carrier(c.dtype), c.axes), c.dtype, c.strength) for c in carries]

    def _param(self, dtype: DType | None, axes: frozenset[Axis]) -> Node:
        self._params.append(Node("param", dtype, axes=axes, at=self._at))
        self._graph.loop_of[self._params[-1]] = self.frame
        return self._params[-1]

    def continue_while(self, condition: object) -> None:
        """Sets the condition of a `while`."""
        self._condition = (self._builder.masks.restrict(self._operands.as_bool(condition)),)
        self.frame.axes |= self._condition[0].axes
        if any(axis.number >= self._first_axis for axis in self.frame.axes):
            self._graph.fail("this condition has an axis that is new in every round", "Make it before the loop.")

    def widen(self, carry: Carry | None, initial: Operand, following: Operand, name: str = "a carried value") -> Carry:
        """Grows `carry` to hold both the value that the loop starts with, and the one that a round gives."""
        before, after = (carry.dtype, carry.strength) if carry else typing_of(initial), typing_of(following)
        for axis in in_order(axes_in(following)):
            if axis.number >= self._first_axis:
                whose = "the loop's own axis" if axis is self._own_axis else "an axis that is made in the loop,"
                self._graph.fail(
                    f"{name} is carried from round to round, so it cannot have {whose} {axis.name}",
                    f"Reduce it first, as with kg.sum(v, over={axis.name}).",
                )
        typing = promote(before, after)
        narrows = KIND_ORDER[after[0].kind] < KIND_ORDER[before[0].kind]
        if typing is None or (narrows and Strength.WEAK not in (typing_of(initial)[1], after[1])):
            self._graph.fail(
                f"{name} is {before[0]} before the loop, but {after[0]} after a round",
                "Give both the same type with .astype.",
            )
        axes = axes_in(initial, following) | self.frame.axes | self._outer_axes
        return Carry(*typing, axes | carry.axes if carry else axes)

    def is_plain_python(self) -> bool:
        """Whether the body only does arithmetic on numbers, which Python would do exactly."""
        inside = {*self._params, *self.frame.nodes}
        return all(
            node.op in POINTWISE and all(arg in inside or arg.op == "const" for arg in node.args)
            for node in self.frame.nodes
        )

    def abandon(self) -> None:
        """Takes back all that was built since `enter`."""
        self._graph.roll_back(self._checkpoint)
        self._forget_chunks()

    def _forget_chunks(self) -> None:
        chunks = self._builder.axes.chunks
        for axis in [axis for axis in chunks if axis.number >= self._first_axis]:
            del chunks[axis]

    def close(self, carries: Sequence[Carry], initial: Sequence[Operand], following: Sequence[Operand]) -> list[Value]:
        """Adds the loop, and gives the values that it ends with."""
        graph, convert = self._graph, self._operands.convert
        graph.at = self._at
        types = [carrier(carry.dtype) for carry in carries]
        for operand, dtype in zip([*initial, *following], types * 2, strict=True):
            if isinstance(operand, int) and dtype == i32 and not INT_MIN <= operand <= INT_MAX:
                self.frame.unroll()
        results = (*self._condition, *map(convert, following, types))
        graph.frames.pop()
        bounds = self._bounds
        if self._own_axis:
            bounds = self._builder.axes.chunks[self._own_axis][:1]
            graph.frames[-1].nodes += bounds
        self._forget_chunks()
        loop = graph.emit(self.op, None, *bounds, *map(convert, initial, types))
        loop.attrs = {"step": self._step} if self.op == "range" else {}
        loop.block = Block(self.frame.nodes, tuple(self._params), results)
        loop.axes = axes_of(loop)
        return [self._result(loop, position, carry) for position, carry in enumerate(carries)]

    def _result(self, loop: Node, position: int, carry: Carry) -> Value:
        dtype, strength, axes = carry
        node = self._graph.emit("result", carrier(dtype), loop, axes=axes, position=position)
        self._graph.loop_of[node] = self.frame
        if self._is_masked or any(param.attrs.get("running") for param in self._params):
            self._builder.masks.note_partial(node)
        if axes and strength == Strength.WEAK:
            strength = Strength.INDEX if dtype == i32 else Strength.STRONG
        return self._operands.value(node, dtype, strength)
