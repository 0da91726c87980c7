"""Builds a new call out of the nodes of others. Every pass over a graph changes calls in this way, and never in place.

    splice = Splice()
    splice.part(first).copy_all()
    splice.part(second).copy_all()
    both = splice.finish()

Equal views become one parameter, and equal values one node. Names and numbers depend only on the order in which things
are added, so equal layers give equal functions, which share a plan.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from kgen.ir.graph import Buffer, Call, Operand, RunTimeScalar, View
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Block, Node, in_order, remove_dead, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Scalar, Tensor, axes_of, claim_name, has_effect, reads_memory
from kgen.ir.types import DType, i32

_LONGEST_NAME = 60
"""A fused function is named after all of its parts, unless that would be longer than this.

It then takes the first's.
"""

Positions = Mapping[Axis, Node]
"""For some axes of a function, the index to take in their place."""


class Splice:
    """A call that is being built."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.made: dict[Tensor, Buffer | None] = {}
        """The tensors that it makes, each with its buffer if it is returned."""
        self._parts: list[Call] = []
        self._arguments: dict[Tensor | Scalar, Operand] = {}
        self._parameters: dict[Hashable, Any] = {}
        self._names: set[str] = set()
        self._axes = 0
        self._values: dict[Hashable, Node] = {}
        self._written: set[Tensor] = set()

    def part(self, call: Call, rewrite: Callable[[Expr], Expr] | None = None) -> Part:
        """Begins to take nodes from `call`, and gives the `Part` that does so.

        `rewrite` is applied to each of its `Expr`s.
        """
        self._parts.append(call)
        part = Part(self, call, rewrite or (lambda value: value))
        self._written.update(part.tensors[node.attrs["tensor"]] for node in call.nodes if node.op == "store")
        return part

    def name(self, wanted: str) -> str:
        """Claims a name like `wanted` that no other parameter or tensor has."""
        return claim_name(wanted, self._names)

    def axis(self, name: str, extent: Expr | None) -> Axis:
        """Makes a new axis."""
        self._axes += 1
        return Axis(self._axes - 1, name, extent)

    def tensor(self, name: str, view: View) -> Tensor:
        """The parameter for a view. Equal views share one."""
        if view not in self._parameters:
            self._parameters[view] = Tensor(self.name(name), view.dtype, view.shape)
            self._arguments[self._parameters[view]] = view
        tensor: Tensor = self._parameters[view]
        return tensor

    def scalar(self, old: Scalar, value: Operand) -> Scalar:
        """The parameter for a scalar.

        Equal constants are not merged, or layers whose constants differ would not share a plan.
        """
        key = (value, old.kind) if isinstance(value, RunTimeScalar) else object()
        if key not in self._parameters:
            self._parameters[key] = Scalar(self.name(old.name), old.kind)
            self._arguments[self._parameters[key]] = value
        scalar: Scalar = self._parameters[key]
        return scalar

    def result(self, name: str, buffer: Buffer) -> Tensor:
        """A new tensor that is returned in `buffer`."""
        tensor = Tensor(self.name(name), buffer.dtype, buffer.shape)
        self.made[tensor] = buffer
        return tensor

    def add(self, node: Node) -> Node:
        """Appends a node to the top level, or gives an earlier one that has the same value."""
        is_value = node.op in POINTWISE or node.op in ("const", "size", "scalar", "index", "reduce")
        if is_value or (node.op == "load" and node.attrs["tensor"] not in self._written):
            # As text, since 0.0 and -0.0 are equal numbers.
            attrs = repr(node.attrs["value"]) if node.op == "const" else tuple(node.attrs.items())
            known = self._values.setdefault((node.op, node.type, node.args, attrs), node)
            if known is not node:
                return known
        self.nodes.append(node)
        return node

    def emit(self, op: str, type: DType | None, *args: Node, **attrs: Any) -> Node:
        """Makes a node, and adds it as `add` does."""
        node = Node(op, type, args, attrs)
        node.axes = axes_of(node)
        return self.add(node)

    def index(self, axis: Axis) -> Node:
        return self.emit("index", i32, axis=axis)

    def number(self, value: Expr | int) -> Node:
        """An i32 node for a number or an expression of extents."""
        literal = value if isinstance(value, int) else value.literal
        return self.emit("size", i32, expr=value) if literal is None else self.emit("const", i32, value=literal)

    def clamped(self, position: Node, extent: Expr) -> Node:
        """A position, clamped to `0..extent-1`."""
        position = self.emit("maximum", i32, position, self.number(0))
        return self.emit("minimum", i32, position, self.number(extent - 1))

    def affine(self, start: Expr, terms: Iterable[tuple[Node, int]]) -> Node:
        """The index `start + sum(node * step)`, with no term that changes nothing."""
        parts = [node if step == 1 else self.emit("mul", i32, node, self.number(step)) for node, step in terms]
        if start != 0 or not parts:
            parts.append(self.number(start))
        total = parts[0]
        for part in parts[1:]:
            total = self.emit("add", i32, total, part)
        return total

    def finish(self, dropped: Iterable[Buffer] = ()) -> Call:
        """Gives the call. It does not return the results in `dropped`, and has nothing that is then unused."""
        for buffer in dropped:
            self.made.update({tensor: None for tensor, own in self.made.items() if own is buffer})
        body = Block(self.nodes)
        self._remove_unused(body)
        nodes = list(walk(body))
        tensors = {node.attrs["tensor"] for node in nodes if "tensor" in node.attrs}
        scalars = {node.attrs["name"] for node in nodes if node.op == "scalar"}
        params = [p for p in self._arguments if (p in tensors if isinstance(p, Tensor) else p.name in scalars)]
        returned = {tensor: buffer for tensor, buffer in self.made.items() if buffer}
        made = [tensor for tensor in self.made if tensor in tensors or tensor in returned]
        first = self._parts[0].function
        name = "+".join(dict.fromkeys(name for call in self._parts for name in call.function.name.split("+")))
        name = first.name if len(name) > _LONGEST_NAME else name
        function = dataclasses.replace(
            first, name=name, params=tuple(params), made=made, body=body, returns=tuple(returned)
        )
        sources = tuple(dict.fromkeys(source for call in self._parts for source in call.sources))
        return Call(function, tuple(self._arguments[p] for p in params), tuple(returned.values()), sources)

    def _remove_unused(self, body: Block) -> None:
        """Drops the stores to made tensors that nothing reads or returns, and the values that nothing uses.

        It goes on until nothing changes, so that a copy of the call has the same parameters.
        """
        unread = self._unread(body)
        remove_dead(body, lambda node: has_effect(node) and node.attrs.get("tensor") not in unread)
        if self._unread(body) != unread:
            self._remove_unused(body)

    def _unread(self, body: Block) -> set[Tensor]:
        """The made tensors that are neither returned nor read, by a load or by an atomic."""
        read = {node.attrs["tensor"] for node in walk(body) if reads_memory(node)}
        return {tensor for tensor, buffer in self.made.items() if buffer is None and tensor not in read}


class Part:
    """One of the calls that a splice takes nodes from, and what its tensors, scalars and axes have become."""

    def __init__(self, splice: Splice, call: Call, rewrite: Callable[[Expr], Expr]) -> None:
        self.splice, self.call, self._rewrite = splice, call, rewrite
        self.tensors: dict[Tensor, Tensor] = {}
        self._scalars: dict[str, str] = {}
        for param, arg in zip(call.function.params, call.args, strict=True):
            if isinstance(param, Scalar):
                self._scalars[param.name] = splice.scalar(param, arg).name
            elif isinstance(arg, View):
                self.tensors[param] = splice.tensor(param.name, arg)
        results = dict(zip(call.function.returns, call.results, strict=True))
        for old in [*results, *(tensor for tensor in call.function.made if tensor not in results)]:
            self.tensors[old] = Tensor(splice.name(old.name), old.dtype, tuple(map(rewrite, old.shape)))
            splice.made[self.tensors[old]] = results.get(old)
        # An axis of extent 1 becomes the index 0, unless something runs along it.
        used = {axis for node in call.nodes for axis in node.axes if axis.extent is None or rewrite(axis.extent) != 1}
        used.update(axis for node in call.nodes for axis in node.attrs.get("over", ()))
        self.axes = {old: splice.axis(old.name, old.extent and rewrite(old.extent)) for old in in_order(used)}
        self.copies: dict[Node, Node] = {}
        self._inlined: dict[Hashable, Node] = {}

    def copy_all(self, replace: Callable[[Node], Node | None] = lambda _: None) -> None:
        """Appends the whole function.

        For a top-level node, `replace` may give another node to use instead of a copy.
        """
        for old in self.call.function.body.nodes:
            self.copies[old] = replace(old) or self.splice.add(self.copy(old))

    def copy(self, old: Node) -> Node:
        """A node like `old`, whose arguments have been copied already. It is not appended."""
        if old.op == "index" and old.attrs["axis"] not in self.axes:
            return Node("const", i32, attrs={"value": 0})
        axes = (self.axes[axis] for axis in old.axes if axis in self.axes)
        new = self._like(old, [self.copies[arg] for arg in old.args], axes)
        if old.block:
            for inner in (*old.block.params, *old.block.nodes):
                self.copies[inner] = self.copy(inner)
            parts = old.block.nodes, old.block.params, old.block.results
            nodes, params, results = ([self.copies[inner] for inner in each] for each in parts)
            new.block = Block(nodes, tuple(params), tuple(results))
        new.axes = axes_of(new)
        return new

    def inline(self, old: Node, positions: Positions, given: Mapping[Node, Node] | None = None) -> Node:
        """Appends the nodes that compute `old` at `positions`, and gives the last.

        `positions` must have all of its axes.

        `given` maps some nodes to ready ones, which are used as they are. `old` may depend on reductions, but on no
        loop, scan or span.
        """
        if given and old in given:
            return given[old]
        if old.op == "index":
            return positions[old.attrs["axis"]]
        key = old, *(positions[axis] for axis in in_order(old.axes)), *(given or {}).values()
        if key not in self._inlined:
            over = self._reduced_axes(old, positions) if old.op == "reduce" else {}
            inner = {**positions, **{axis: self.splice.index(new) for axis, new in over.items()}}
            args = [self.inline(arg, inner, given) for arg in old.args]
            new = self._like(old, args, (axis for own in old.axes for axis in positions[own].axes))
            if over:
                new.attrs["over"] = tuple(over.values())
            new.axes = axes_of(new)
            self._inlined[key] = self.splice.add(new)
        return self._inlined[key]

    def _reduced_axes(self, reduction: Node, positions: Positions) -> dict[Axis, Axis]:
        """The axes for an inlined reduction to run along.

        It reuses an existing axis where that is free, so that a norm keeps one axis for its sums and for its result.
        """
        taken = {axis for own in reduction.axes for axis in positions[own].axes}
        chosen = {}
        for old in reduction.attrs["over"]:
            outside = positions.get(old)
            wanted = [outside.attrs["axis"]] if outside and outside.op == "index" else []
            fitting = (axis for axis in (*wanted, self.axes[old]) if axis.extent == old.extent and axis not in taken)
            chosen[old] = next(fitting, None) or self.splice.axis(old.name, old.extent)
            taken.add(chosen[old])
        return chosen

    def _like(self, old: Node, args: Sequence[Node], axes: Iterable[Axis]) -> Node:
        """A node with the op and the translated attributes of `old`, and with these arguments and axes."""
        attrs = {key: self._attribute(value) for key, value in old.attrs.items()}
        if old.op == "scalar":
            attrs["name"] = self._scalars[old.attrs["name"]]
        return Node(old.op, old.type, tuple(args), attrs, frozenset(axes), None, old.at, old.name)

    def _attribute(self, value: object) -> object:
        """An attribute, with the new call's axes, tensors and expressions in it."""
        match value:
            case Expr():
                return self._rewrite(value)
            case Axis():
                return self.axes[value]
            case Tensor():
                return self.tensors[value]
            case tuple():
                return tuple(map(self._attribute, value))
        return value


def copy_of(call: Call, rewrite: Callable[[Expr], Expr] | None = None, dropped: Iterable[Buffer] = ()) -> Call:
    """A copy with a function of its own, `rewrite` applied to that function's `Expr`s, and no results in `dropped`."""
    splice = Splice()
    splice.part(call, rewrite).copy_all()
    return splice.finish(dropped)
