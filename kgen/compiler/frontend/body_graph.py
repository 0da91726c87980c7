"""The nodes and blocks of the function that is being built."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kgen.compiler.frontend.limits import MAX_AXES, MAX_STEPS
from kgen.compiler.frontend.values import NO_AXES, Number
from kgen.errors import CompileError, Source
from kgen.ir.nodes import Axis, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import ROUNDS_TO_INFINITY, DType, i32, integer_range


@dataclass(eq=False, slots=True)
class Frame:
    """A block that is being built. `op` is that of its loop or scan, and empty at the top level."""

    op: str
    axes: frozenset[Axis] = NO_AXES
    """The axes of the loop's bounds or condition."""
    nodes: list[Node] = field(default_factory=list)
    unroll: Callable[[], None] = lambda: None
    """Asks for the loop to be unrolled. It is called just before refusing something that an unrolled loop could do.

    If the loop can be unrolled, this raises an exception that starts the loop again, and does not return.
    """
    prefers_unrolling: bool = True
    """Whether to unroll it merely to decide a branch at compile time."""


class Checkpoint(NamedTuple):
    """A point to which a graph can be rolled back, given by the lengths of its lists."""

    frames: int
    nodes: int
    undo: int


class BodyGraph:
    """Holds the open blocks, adds nodes to the innermost, and knows the source position that they come from."""

    def __init__(self) -> None:
        self.at: Source | None = None
        """The position that goes on every new node and error."""
        self.frames = [Frame("")]
        self.host: dict[Node, None] = {}
        """The nodes that the host can work out. They go first, where asserts and all blocks see them."""
        self.loop_of: dict[Node, Frame] = {}
        """The loop that each parameter and result comes from."""
        self.undo: list[Callable[[], object]] = []
        """For each change that outlives its block, a function that takes it back. `roll_back` calls these."""
        self.effects: list[Node] = []
        """The stores and reports so far, in order."""
        self._steps = 0

    def fail(self, message: str, remedy: str | None = None) -> NoReturn:
        """Refuses the kernel at the current position."""
        raise CompileError(message, self.at, remedy)

    def step(self) -> None:
        """Counts one piece of work against the limit on a kernel's size."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            self.fail(
                f"the kernel is too large: it unrolls to more than {MAX_STEPS:,} operations",
                "Put repeated work on an axis, or in a range whose counter is not needed at compile time.",
            )

    def emit(
        self, op: str, dtype: DType | None, *args: Node, axes: frozenset[Axis] | None = None, **attrs: Any
    ) -> Node:
        """Adds a node, with no checks. Its axes are those of its arguments unless they are given."""
        self.step()
        if axes is None:
            axes = NO_AXES
            for arg in args:
                if not arg.axes <= axes:
                    axes = axes | arg.axes if axes else arg.axes
        if len(axes) > MAX_AXES:
            self.fail(f"this value has {len(axes)} axes, and the limit is {MAX_AXES}", "Reduce some of them first.")
        node = Node(op, dtype, args, attrs, axes, None, self.at)
        host = self.host
        if not axes and (op in ("const", "size", "scalar") or (op in POINTWISE and all(a in host for a in args))):
            host[node] = None
        else:
            self.frames[-1].nodes.append(node)
        return node

    def emit_effect(self, op: str, *args: Node, axes: frozenset[Axis], **attrs: Any) -> Node:
        """Adds a store or a report, which runs once for each point along `axes`."""
        self.forbid_in_scan("a store" if op == "store" else "a check or print of data")
        self.effects.append(self.emit(op, None, *args, axes=axes, **attrs))
        self.undo.append(self.effects.pop)
        return self.effects[-1]

    def chain(self, op: str, nodes: Sequence[Node]) -> Node:
        """One or more nodes of the same type, joined from the left by a binary op."""
        result = nodes[0]
        for node in nodes[1:]:
            result = self.emit(op, result.dtype, result, node)
        return result

    def index(self, axis: Axis) -> Node:
        """The position along an axis."""
        return self.emit("index", i32, axes=frozenset([axis]), axis=axis)

    def constant(self, number: Number, dtype: DType) -> Node:
        """A constant of a carrier type. A float is rounded, and an integer must fit."""
        if dtype.kind == "b":
            return self.emit("const", dtype, value=bool(number))
        if dtype.kind == "f":
            if abs(number) >= ROUNDS_TO_INFINITY:
                number = math.inf if number > 0 else -math.inf
            return self.emit("const", dtype, value=float(np.float32(number)))
        self.require_fit(number, dtype)
        return self.emit("const", dtype, value=int(number))

    def require_fit(self, number: Number, dtype: DType) -> None:
        """Refuses a number that is outside the range of an integer type."""
        low, high = integer_range(dtype)
        if not low <= number <= high:
            self.fail(
                f"{number} does not fit in {dtype}",
                "Compute in a type that holds it, as in v.astype(kg.u32), or wrap it with kg.cast.",
            )

    def loop_axes(self) -> frozenset[Axis]:
        """The axes along which the open loops take different numbers of rounds."""
        return NO_AXES.union(*(frame.axes for frame in self.frames))

    def forbid_in_scan(self, what: str) -> None:
        """Refuses something that is not pointwise, inside the function of a scan."""
        if any(frame.op == "scan" for frame in self.frames):
            self.fail(f"{what} cannot be in the function of a scan", "Keep that function to pointwise arithmetic.")

    def checkpoint(self) -> Checkpoint:
        """Marks the present state, for `roll_back`."""
        return Checkpoint(len(self.frames), len(self.frames[-1].nodes), len(self.undo))

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Takes back all that was built since a checkpoint, whose block must still be open."""
        while len(self.undo) > checkpoint.undo:
            self.undo.pop()()
        del self.frames[checkpoint.frames :]
        del self.frames[-1].nodes[checkpoint.nodes :]
