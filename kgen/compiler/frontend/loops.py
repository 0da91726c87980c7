"""The builder's loops.

The types and axes of carried values are found by building the body again until they stop growing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kgen.compiler.frontend.graph import Frame
from kgen.compiler.frontend.limits import MAX_LOOP_DEPTH
from kgen.compiler.frontend.promotion import KIND_ORDER, promote, typing_of
from kgen.compiler.frontend.reductions import Reductions
from kgen.compiler.frontend.values import Operand, Strength, Value, axes_in
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import axes_of
from kgen.ir.types import DType, carrier, i32


class Carry(NamedTuple):
    """What a carried value is in every round."""

    dtype: DType
    strength: Strength
    axes: frozenset[Axis]


class Loop:
    """A `range`, `tiles` or `while` loop. A try at its body starts with `enter`, and ends in `abandon` or `close`."""

    def __init__(self, builder: Reductions, op: str, bounds: Sequence[object] = (), step: int = 1) -> None:
        self.builder, self.op, self.step, self.at = builder, op, step, builder.at
        self.bounds = tuple(builder.position(x, "a loop's bound") for x in bounds)
        self.frame = Frame(op, frozenset[Axis]().union(*(node.axes for node in self.bounds)))
        self._depth, self._outer_axes = len(builder.frames), builder.loop_axes()
        self._first_axis = builder.axis_count
        self._undo_mark = len(builder.undo)
        self._params: list[Node] = []
        self._condition: tuple[Node, ...] = ()
        self._own_axis: Axis | None = None

    def enter(self, carries: Sequence[Carry]) -> tuple[Value | None, list[Value]]:
        """Opens the body. Gives the counter or the axis, and the carried values."""
        builder = self.builder
        builder.at = self.at
        if builder.frames[-1].op == "scan":
            self.frame.unroll()
            builder.forbid_in_elementwise_blocks("a loop")
        if self._depth > MAX_LOOP_DEPTH:
            builder.fail(f"loops are nested more than {MAX_LOOP_DEPTH} deep", "Put some of the work on axes.")
        self.frame.nodes = []
        builder.frames.append(self.frame)
        self._params, counter = [], None
        if self.op == "range":
            counter = builder.value(self._param(i32, self.frame.axes), i32, Strength.WEAK)
        elif self.op == "tiles":
            counter = builder.new_axis(None)
            assert counter.axis
            self._own_axis, chunk = counter.axis, self._param(None, self.frame.axes)
            chunk.attrs["over"] = (counter.axis,)
            span = Node("span", None, self.bounds, dict(chunk.attrs), self.frame.axes, at=self.at)
            builder.chunks[counter.axis] = span, chunk
        return counter, [builder.value(self._param(carrier(c.dtype), c.axes), c.dtype, c.strength) for c in carries]

    def _param(self, dtype: DType | None, axes: frozenset[Axis]) -> Node:
        self._params.append(Node("param", dtype, axes=axes, at=self.at))
        self.builder.sources[self._params[-1]] = self.frame
        return self._params[-1]

    def continue_while(self, condition: object) -> None:
        self._condition = (self.builder.as_bool(condition),)
        self.frame.axes |= self._condition[0].axes
        if any(axis.number >= self._first_axis for axis in self.frame.axes):
            self.builder.fail("this condition has an axis that is new in every round", "Make it before the loop.")

    def widen(self, carry: Carry | None, initial: Operand, following: Operand, name: str = "a carried value") -> Carry:
        """`carry`, grown to hold the value that it starts with and the one that a round gives it."""
        builder, before, after = self.builder, carry[:2] if carry else typing_of(initial), typing_of(following)
        for axis in in_order(axes_in(following)):
            if axis.number >= self._first_axis:
                whose = "the loop's own axis" if axis is self._own_axis else "an axis that is made in the loop,"
                builder.fail(
                    f"{name} is carried from round to round, so it cannot have {whose} {axis.name}",
                    f"Reduce it first, as with kg.sum(v, over={axis.name}).",
                )
        typing = promote(before, after)
        narrows = KIND_ORDER[after[0].kind] < KIND_ORDER[before[0].kind]
        if typing is None or (narrows and Strength.WEAK not in (typing_of(initial)[1], after[1])):
            builder.fail(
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
        self._leave()
        while len(self.builder.undo) > self._undo_mark:
            self.builder.undo.pop()()

    def _leave(self) -> None:
        del self.builder.frames[self._depth :]
        for axis in [axis for axis in self.builder.chunks if axis.number >= self._first_axis]:
            del self.builder.chunks[axis]

    def close(self, carries: Sequence[Carry], initial: Sequence[Operand], following: Sequence[Operand]) -> list[Value]:
        """Adds the loop, and gives the values that it ends with."""
        builder = self.builder
        builder.at = self.at
        types = [carrier(carry.dtype) for carry in carries]
        for operand, dtype in zip([*initial, *following], types * 2, strict=True):
            if isinstance(operand, int) and dtype == i32 and not -(2**31) <= operand < 2**31:
                self.frame.unroll()
        results = (*self._condition, *map(builder.convert, following, types))
        bounds = (builder.chunks[self._own_axis][0],) if self._own_axis else self.bounds
        self._leave()
        if self._own_axis:
            builder.frames[-1].nodes += bounds
        loop = builder.emit(self.op, None, *bounds, *map(builder.convert, initial, types))
        loop.attrs = {"step": self.step} if self.op == "range" else {}
        loop.block = Block(self.frame.nodes, tuple(self._params), results)
        loop.axes = axes_of(loop)
        values = []
        for position, (dtype, strength, axes) in enumerate(carries):
            node = builder.emit("result", carrier(dtype), loop, axes=axes, position=position)
            builder.sources[node] = self.frame
            if axes and strength == Strength.WEAK:
                strength = Strength.INDEX if dtype == i32 else Strength.STRONG
            values.append(builder.value(node, dtype, strength))
        return values

    def run(self, initial: Sequence[object], body: Callable[..., Sequence[object]]) -> list[Value]:
        """Builds the loop from `body(counter, *carried)`, which gives the next values and may be called again.

        The body of a `while` gets no counter, and gives the condition first.
        """
        first = [self.builder.operand(x) for x in initial]
        carries = [self.widen(None, x, x) for x in first]
        while True:
            counter, carried = self.enter(carries)
            given = list(body(*carried) if counter is None else body(counter, *carried))
            if counter is None:
                self.continue_while(given.pop(0))
            following = [self.builder.operand(x) for x in given]
            wanted = [self.widen(*each) for each in zip(carries, first, following, strict=True)]
            if wanted == carries:
                return self.close(carries, first, following)
            self.abandon()
            carries = wanted
