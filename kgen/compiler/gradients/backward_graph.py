"""Builds the nodes of a backward function.

They follow those of the forward function, which are shared and never changed.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.compiler.planning.dataflow import inputs, stores_in
from kgen.compiler.planning.products import MOST_FACTORS
from kgen.compiler.planning.state import extent_of
from kgen.errors import Source
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order, walk
from kgen.ir.pointwise import POINTWISE, storage_type
from kgen.ir.tensor import Function, Tensor, axes_of, claim_name
from kgen.ir.types import DType, boolean, carrier, f32, i32

Operand = Node | int | float
_PURE = frozenset({"const", "size", "scalar", "index", "reduce", *POINTWISE})
_LOGICAL = frozenset({"and", "or", "not", "reduce"})


class GatedTerm(NamedTuple):
    """A part of a gradient: `value` where all the `gates` hold, and exactly 0 elsewhere.

    The gates are kept apart from the value, and not multiplied in, since 0 times a NaN would not be 0. In `sqrt(x) if x
    > 0 else 0`, the slope of `sqrt` is NaN just where the gate is shut.
    """

    value: Node
    gates: tuple[Node, ...] = ()


class LoadGradient(NamedTuple):
    """The gradient `term` at each point of a load whose indices are `at`."""

    at: tuple[Node, ...]
    term: GatedTerm


class BackwardGraph:
    """Builds the backward function as one flat list of nodes, in which equal pure nodes are shared."""

    def __init__(self, function: Function) -> None:
        self.nodes: list[Node] = []
        self.places: dict[Node, int] = {}
        """The position of each node among `nodes`."""
        self.made = list(function.made)
        self.at: Source | None = function.at
        self.sums: set[Node] = set()
        """The reductions that add up gradients."""
        self.stale: set[Node] = set()
        """The loads whose tensors were overwritten afterwards, so that they cannot be repeated."""
        self._names = {x.name for x in (*function.params, *function.made)}
        self._known: dict[Hashable, Node] = {}
        self._loads: dict[Tensor, list[Node]] = {}
        self._spilled: dict[Node, Node] = {}
        self._of_arms: set[Node] = set()
        """The conditions that come from an `if`, and the logical combinations of them."""
        axes = (axis for node in walk(function.body) for axis in (*node.axes, *node.attrs.get("over", ())))
        self._last_axis = max((axis.number for axis in axes), default=0)

    def append(self, node: Node) -> Node:
        """Adds a node that is already made, and notes the loads that its stores make stale."""
        self.places[node] = len(self.nodes)
        self.nodes.append(node)
        if node.op == "branch" or (node.op in _LOGICAL and not self._of_arms.isdisjoint(node.args)):
            self._of_arms.add(node)
        if node.op in _PURE or node.op == "load":
            self._known.setdefault(_key(node), node)
        if node.op == "load":
            self._loads.setdefault(node.attrs["tensor"], []).append(node)
        for store in stores_in(node):
            for load in self._loads.pop(store.attrs["tensor"], ()):
                self.stale.add(load)
                self._known.pop(_key(load), None)
        return node

    def add(self, op: str, dtype: DType | None, *args: Node, **attrs: Any) -> Node:
        """Gives a node with this op, type, arguments and attributes: an equal earlier one, or else a new one."""
        node = Node(op, dtype, args, attrs, at=self.at)
        node.axes = axes_of(node)
        return self._known.get(_key(node)) or self.append(node)

    def const(self, value: float, dtype: DType = f32) -> Node:
        """A constant of any type."""
        wide = carrier(dtype)
        held = np.array(value).astype(storage_type(wide)).item()
        return self.cast(self.add("const", wide, value=held), dtype)

    def size(self, value: Expr) -> Node:
        """An expression of extents and scalars, as an i32."""
        return self.add("size", i32, expr=value) if value.terms else self.const(value.constant, i32)

    def index(self, axis: Axis) -> Node:
        return self.add("index", i32, axis=axis)

    def cast(self, value: Node, dtype: DType) -> Node:
        return value if value.type == dtype else self.add("cast", dtype, value)

    def op(self, op: str, *operands: Operand) -> Node:
        """A pointwise op. Numbers take the type of the first node, and a product with 1 is its other factor."""
        dtype = next(x.dtype for x in operands if isinstance(x, Node))
        args = [x if isinstance(x, Node) else self.const(x, dtype) for x in operands]
        if op == "mul":
            for factor, other in args[::-1], args:
                if factor.op == "const" and factor.attrs["value"] == 1:
                    return other
        return self.add(op, boolean if POINTWISE[op].gives_bool else dtype, *args)

    def fold(self, op: str, nodes: Iterable[Node]) -> Node:
        """One or more nodes, joined from the left by a binary op."""
        return functools.reduce(functools.partial(self.op, op), nodes)

    def where(self, condition: Node, yes: Operand, no: Operand, dtype: DType = f32) -> Node:
        """The op `where`. Numbers take the type `dtype`."""
        arms = [x if isinstance(x, Node) else self.const(x, dtype) for x in (yes, no)]
        return self.add("where", arms[0].dtype, condition, *arms)

    def gated(self, value: Node, gates: Sequence[Node]) -> Node:
        """`value` where all the gates hold, and elsewhere 0."""
        return self.where(self.fold("and", gates), value, 0, value.dtype) if gates else value

    def masked(self, factor: Node, gates: Sequence[Node]) -> Node:
        """Gates a factor as `gated` does, and keeps it narrow."""
        return self.kept_narrow(self.gated(factor, gates), factor) if gates else factor

    def kept_narrow(self, value: Node, source: Node) -> Node:
        """Rounds `value` to the float from which `source` was widened, if it was, since matrix units need that."""
        if source.op == "cast" and source.args[0].dtype.kind == "f":
            return self.cast(self.cast(value, source.args[0].dtype), f32)
        return value

    def total(self, terms: Sequence[GatedTerm]) -> GatedTerm:
        """Adds up some terms.

        Gates that all of them share stay gates. If each comes from some arm, the sum also gets a gate that any of those
        arms is taken.
        """
        shared = tuple(gate for gate in terms[0].gates if all(gate in term.gates for term in terms))
        parts = [self.gated(term.value, [gate for gate in term.gates if gate not in shared]) for term in terms]
        arms = [[gate for gate in self.arm_gates(term.gates) if gate not in shared] for term in terms]
        if all(arms):
            shared += (self.fold("or", (self.fold("and", gates) for gates in arms)),)
        return GatedTerm(self.fold("add", parts), shared)

    def arm_gates(self, gates: Sequence[Node]) -> tuple[Node, ...]:
        """The gates, among these, that come from the conditions of arms.

        Such a gate stays with its term all the way back, because an arm that is not taken may have any slope, NaN too.
        """
        return tuple(gate for gate in gates if gate in self._of_arms)

    def reduce(self, kind: str, value: Node, over: Sequence[Axis]) -> Node:
        """A reduction, or `value` itself if there are no axes to run along."""
        dtype = i32 if kind.startswith("arg") else value.dtype
        return self.add("reduce", dtype, value, kind=kind, over=tuple(over)) if over else value

    def summed(self, term: GatedTerm, over: frozenset[Axis]) -> GatedTerm:
        """Sums a term along some axes.

        The gates that vary along them are applied inside the sum, and the others stay gates.
        """
        if not over:
            return term
        inner = [gate for gate in term.gates if gate.axes & over]
        total = self.reduce("sum", self.gated(term.value, inner), in_order(over))
        self.sums.add(total)
        gates = tuple(gate for gate in term.gates if gate not in inner)
        if arms := self.arm_gates(inner):
            taken = self.fold("and", arms)
            gates += (self.reduce("any", taken, in_order(over & taken.axes)),)
        return GatedTerm(total, gates)

    def axis(self, name: str, extent: Expr) -> Axis:
        """A new axis."""
        self._last_axis += 1
        return Axis(self._last_axis, name, extent)

    def name(self, hint: str) -> str:
        """A name like `hint` that no other tensor or scalar has."""
        return claim_name(hint, self._names)

    def tensor(self, hint: str, dtype: DType, shape: Iterable[Expr]) -> Tensor:
        """A new tensor, with any content."""
        self.made.append(Tensor(self.name(hint), dtype, tuple(shape)))
        return self.made[-1]

    def whole_indices(self, tensor: Tensor) -> list[Node]:
        """Makes indices that cover a tensor, along new axes."""
        return [self.index(self.axis(f"i{d}", extent)) for d, extent in enumerate(tensor.shape)]

    def filled(self, hint: str, dtype: DType, shape: Iterable[Expr], value: int) -> Tensor:
        """A new tensor with one number in every element."""
        tensor = self.tensor(hint, dtype, shape)
        self.store(tensor, self.whole_indices(tensor), self.const(value, dtype))
        return tensor

    def copy(self, source: Tensor, hint: str) -> Tensor:
        """A new tensor with the present content of another, in its carrier type."""
        target, at = self.tensor(hint, carrier(source.dtype), source.shape), self.whole_indices(source)
        self.store(target, at, self.load(source, at))
        return target

    def load(self, tensor: Tensor, at: Sequence[Node], guarded: bool = False) -> Node:
        """A load, in the tensor's carrier type. If `guarded`, it is 0 outside the tensor."""
        fill = [self.const(0, tensor.dtype)] if guarded and at else []
        return self.cast(self.add("load", tensor.dtype, *at, *fill, tensor=tensor), carrier(tensor.dtype))

    def store(
        self,
        tensor: Tensor,
        at: Sequence[Node],
        value: Node,
        gates: Sequence[Node] = (),
        mode: str = "set",
        along: frozenset[Axis] = frozenset(),
    ) -> None:
        """Adds a store where all the gates hold. It also repeats `along` some axes."""
        where = self.fold("and", gates) if gates else self.const(True, boolean)
        args = (*at, self.cast(value, tensor.dtype), where)
        node = Node("store", None, args, {"tensor": tensor, "mode": mode}, along, at=self.at)
        node.axes = axes_of(node)
        self.append(node)

    def inside(self, tensor: Tensor, at: Sequence[Node]) -> list[Node]:
        """The conditions under which a position is in a tensor."""
        tests = []
        for node, extent in zip(at, tensor.shape, strict=True):
            if node.op != "index" or node.attrs["axis"].extent != extent:
                tests += [self.op("le", 0, node), self.op("lt", node, self.size(extent))]
        return tests

    def flat_index(self, axes: Sequence[Axis]) -> Node:
        """The row-major position along several axes."""
        flat = self.index(axes[0])
        for axis in axes[1:]:
            flat = self.op("add", self.op("mul", flat, self.size(extent_of(axis))), self.index(axis))
        return flat

    def spill(self, node: Node) -> Node:
        """Stores `node` in a tensor of its own, and gives a load of that, which can be moved to other positions."""
        if node not in self._spilled:
            axes = self._memory_order(node)
            tensor = self.tensor(node.name or "saved", node.dtype, map(extent_of, axes))
            at = [self.index(axis) for axis in axes]
            self.store(tensor, at, node)
            self._spilled[node] = self.add("load", node.dtype, *at, tensor=tensor)
        return self._spilled[node]

    def pinned_bits(self, node: Node) -> Node:
        """Gives `node` in a form that has the same bits at every use, by sending it through memory if need be.

        A float may otherwise round differently in each shader that computes it, and then would not compare equal with
        itself.
        """
        source = node
        while source.op == "cast":
            source = source.args[0]
        if source.op in ("load", "const", "scalar") or node.dtype.kind != "f":
            return node
        # The planner would give a plain load the stored value to compute again, but not one that has a fill.
        load = self.spill(node)
        return self.add("load", node.dtype, *load.args, self.const(0, node.dtype), **load.attrs)

    def _memory_order(self, node: Node) -> Sequence[Axis]:
        """The node's axes, in the order of the last access that runs along all of them."""
        for access in reversed(self.nodes):
            if access.op in ("load", "store") and node.axes <= access.axes:
                axes = dict.fromkeys(axis for arg in access.args for axis in in_order(arg.axes & node.axes))
                if len(axes) == len(node.axes):
                    return list(axes)
        return in_order(node.axes)

    def needed(self, returns: Sequence[Tensor]) -> list[Node]:
        """The nodes to keep: the asserts, and all that the tensors in `returns` are computed from."""
        tensors, live, kept = set(returns), set[Node](), []
        for node in reversed(self.nodes):
            if node in live or node.op == "assert" or any(s.attrs["tensor"] in tensors for s in stores_in(node)):
                kept.append(node)
                live.update(inputs(node))
                tensors.update(tensors_read(node))
        return kept[::-1]


def factors_of(value: Node) -> list[Node]:
    """The factors of a nested product, in order."""
    factors: list[Node] = []
    pending = [value]
    while pending:
        node = pending.pop()
        if node.op == "mul" and len(factors) + len(pending) < MOST_FACTORS:
            pending += node.args[::-1]
        else:
            factors.append(node)
    return factors


def tensors_read(node: Node) -> list[Tensor]:
    """The tensors that a node loads from, inside its block too."""
    return [inner.attrs["tensor"] for inner in (walk(node.block) if node.block else [node]) if inner.op == "load"]


def _key(node: Node) -> Hashable:
    """A key that is equal for nodes with the same value."""
    attrs = (repr(node.attrs["value"]),) if node.op == "const" else sorted(node.attrs.items())
    return node.op, node.type, node.args, *attrs
