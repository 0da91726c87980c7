"""Builds `kg.stack`, `kg.unstack` and `.at`, which treat a short axis as a vector.

None of them needs an op of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.limits import MAX_UNROLL
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.twins import Twins, cyclic_shift
from kgen.compiler.frontend.values import FString, Operand, Strength, Value, describe, escape_braces
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import checked_where, fill_of, indices
from kgen.ir.types import boolean, carrier, i32

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

_LONGEST_IN_REGISTERS = 16
"""Along an axis of at most this length, a position is picked by comparing with each, which costs less than memory."""


class Vectors:
    """Builds values from their items, and reads values at other positions.

    A value is read elsewhere by computing it again with the index in place of the axis. What cannot be computed again,
    such as the result of a loop, goes through a tensor, or is summed over the axis with all other positions at zero.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._operands, self._axes = builder, builder.graph, builder.operands, builder.axes
        self._twins = Twins(builder.accesses.era_of)

    def stack(self, things: object, along: object) -> Any:
        """Builds `kg.stack(things, along)`. Structs are stacked leaf by leaf."""
        graph, axis, items = self._graph, self._one_axis(along, "kg.stack"), structs.items(things)
        if not items:
            what = describe(things) if items is None else "an empty one"
            graph.fail(f"kg.stack takes a sequence of values or numbers, not {what}")
        if not all(structs.have_same_form(items[0], item) for item in items):
            graph.fail("the items of kg.stack are not all of one kind", "Give numbers and values, or like structs.")
        self._axes.bind(axis, Expr(len(items)), "kg.stack")
        columns = zip(*map(structs.leaves, items), strict=True)
        return structs.with_leaves(items[0], (self._stack(column, axis) for column in columns))

    def _stack(self, things: Sequence[object], axis: Axis) -> Value:
        """Builds a value that is each of `things` in turn along an axis, as a binary tree of choices."""
        graph, operands = self._graph, list(map(self._operands.check, things))
        dtype, strength = functools.reduce(self._builder.arithmetic.promote, map(typing_of, operands))
        nodes, position = [self._operands.convert(x, carrier(dtype)) for x in operands], graph.index(axis)

        def choose(start: int, stop: int) -> Node:
            middle = (start + stop) // 2
            if middle == start:
                return nodes[start]
            is_before = graph.emit("lt", boolean, position, graph.constant(middle, i32))
            return graph.emit("where", carrier(dtype), is_before, choose(start, middle), choose(middle, stop))

        if len(nodes) == 1:
            nodes *= 2  # So that the result has the axis.
        is_index = dtype == i32 and strength != Strength.STRONG
        return self._operands.value(choose(0, len(nodes)), dtype, Strength.INDEX if is_index else Strength.STRONG)

    def unstack(self, thing: object, along: object) -> tuple[Any, ...]:
        """Builds `kg.unstack(thing, along)`. A struct gives a tuple of structs."""
        axis = self._one_axis(along, "kg.unstack")
        extent = self._operands.size(self._axes.extent_of(axis))
        count = self._builder.statics.integer(extent, "the extent of this axis")
        if count > MAX_UNROLL:
            message = f"kg.unstack would give {count:,} values, and the limit is {MAX_UNROLL:,}"
            self._graph.fail(message, "Read one position with .at, or reduce over the axis.")
        leaves = list(map(self._operands.check, structs.leaves(thing)))
        positions = (self._graph.constant(n, i32) for n in range(count))
        return tuple(structs.with_leaves(thing, (self._moved(x, axis, n) for x in leaves)) for n in positions)

    def at(self, thing: object, along: object, index: object) -> Operand:
        """Builds `thing.at(along, index)`."""
        operand, axis = self._operands.check(thing), self._one_axis(along, ".at")
        extent = self._operands.size(self._axes.extent_of(axis))
        if type(index) is int and index < 0:
            index = self._builder.arithmetic.apply("add", extent, index)
        position = self._builder.arithmetic.position(index, "an index")
        is_inside = isinstance(index, int) and isinstance(extent, int) and 0 <= index < extent
        if not is_inside:
            self.check_range(position, f"the axis {axis.name}", self._operands.convert(extent, i32))
        return self._moved(operand, axis, position, is_inside)

    def mirror(self, value: Value, axis: Axis) -> Value:
        """A value with its positions along an axis in the opposite order."""
        last = self._operands.convert(self._operands.size(self._axes.extent_of(axis) - 1), i32)
        mirrored = self._moved(value, axis, self._graph.emit("sub", i32, last, self._graph.index(axis)))
        assert isinstance(mirrored, Value)
        return mirrored

    def pick(self, value: Node, is_chosen: Node, axis: Axis) -> Node:
        """A node at the one position along an axis that `is_chosen`, or 0 if there is none."""
        graph, dtype = self._graph, value.dtype
        wide = self._operands.as_carrier(self._operands.value(value))
        kept = graph.emit("where", wide.dtype, is_chosen, wide, graph.constant(0, wide.dtype))
        total = self._builder.reductions.emit("any" if dtype == boolean else "sum", kept, [axis])
        return self._operands.convert(self._operands.value(total), dtype)

    def _one_axis(self, thing: object, what: str) -> Axis:
        (axis,) = self._axes.check([thing], what)
        if axis in self._axes.chunks:
            self._graph.fail(f"{what} cannot take an axis of kg.tiles, of which a round has only one chunk")
        return axis

    def check_range(self, position: Node, what: str, extent: Node) -> None:
        """Raises a BoundsError at run time for a position outside `what`, which has an extent."""
        graph = self._graph
        below = graph.emit("lt", boolean, position, graph.constant(0, i32))
        outside = graph.emit("or", boolean, below, graph.emit("le", boolean, extent, position))
        template = f"index {{0}} is outside {escape_braces(what)}, whose extent is {{1}}"
        text = FString(template, (self._operands.value(position), self._operands.value(extent)))
        self._builder.reports.report("bounds", outside, text, "Keep the index in range, as with kg.clip.")

    def _moved(self, operand: Operand, axis: Axis, position: Node, is_inside: bool = True) -> Operand:
        """An operand at another position along an axis.

        Unless `is_inside`, the position may be out of range, and give anything.
        """
        if not (isinstance(operand, Value) and operand.node and axis in operand.axes):
            return operand
        if axis in self._graph.loop_axes():
            self._graph.fail(
                f"a value cannot be read at another position of {axis.name} in a loop whose length varies along it",
                "Make a tensor of it with .order before the loop, and index that.",
            )
        self._builder.masks.require_whole(operand.node, [axis], "reading at another position")
        node = self._substitute(operand.node, axis, position, is_inside)
        return self._operands.value(node, operand.dtype, operand.strength)

    def _substitute(self, root: Node, axis: Axis, position: Node, is_inside: bool) -> Node:
        """Copies the nodes behind `root` that have `axis`, with `position` in its place."""
        copies: dict[Node, Node] = {}
        firsts: dict[int, Node] = {}
        pending, reduced = [root], self._builder.masks.axes & _reduced_axes(root, axis)
        while pending:
            node = pending[-1]
            if node in copies:
                pending.pop()
            elif node.op == "index":
                copies[node] = position
            elif (twin := firsts.get(self._twins.number(node))) is not None:
                copies[node] = twin
            elif not self._can_copy(node, position):
                copies[node] = self._looked_up(node, axis, position)
            elif missing := [arg for arg in node.args if axis in arg.axes and arg not in copies]:
                pending += missing
            else:
                args = [copies.get(arg, arg) for arg in node.args]
                copies[node] = self._copy(node, args, is_inside, is_masked=reduced.isdisjoint(node.axes))
                firsts[self._twins.number(node)] = copies[node]
        return copies[root]

    def _can_copy(self, node: Node, position: Node) -> bool:
        """Whether a node can be computed again here, at another position."""
        if node.op == "load":
            return self._builder.accesses.can_repeat(node)
        if node.op == "reduce":
            return len(node.args) == 1 and position.axes.isdisjoint(node.attrs["over"])
        return node.op in POINTWISE

    def _copy(self, node: Node, args: list[Node], is_inside: bool, is_masked: bool) -> Node:
        """Emits `node` again with other arguments. A choice by a literal position, as in a stack, is made at once.

        `is_masked` is false if a reduction needs the copy at positions that are not running too.
        """
        graph = self._graph
        if node.op == "load":
            accesses, tensor, rank = self._builder.accesses, node.attrs["tensor"], len(indices(node))
            if fill_of(node) and not checked_where(node):
                return accesses.emit_load(tensor, *args)
            # The position has a check of its own, and perhaps nothing else can be out of range.
            is_bare = all(accesses.is_inside(tensor, d, x) for d, x in enumerate(indices(node)))
            if (is_bare and not is_inside) or not is_masked:
                return accesses.emit_load(tensor, *args[:rank], self._operands.convert(0, tensor.dtype))
            return accesses.checked_load(tensor, args[:rank], args[rank] if checked_where(node) else None)
        if node.op == "reduce":
            return self._builder.reductions.emit(node.attrs["kind"], args[0], node.attrs["over"])
        if node.op == "lt" and all(arg.op == "const" for arg in args):
            return graph.constant(args[0].attrs["value"] < args[1].attrs["value"], boolean)
        if node.op == "mod" and args[1].op == "const" and (found := cyclic_shift(args[0], args[1].attrs["value"])):
            shift = graph.constant(found.shift, i32)
            if found.position is None:
                return shift
            return graph.emit("mod", i32, graph.emit("add", i32, found.position, shift), args[1])
        if node.op == "where" and args[0].op == "const":
            return args[1] if args[0].attrs["value"] else args[2]
        return graph.emit(node.op, node.dtype, *args)

    def _looked_up(self, node: Node, axis: Axis, position: Node) -> Node:
        """A node that cannot be computed again, at another position."""
        graph, extent = self._graph, self._axes.extent_of(axis)
        statics = self._builder.statics
        pinned = {symbol: Expr(size) for symbol, size in statics.pinned.items()}
        is_short = statics.resolve(extent).substitute(pinned).high <= _LONGEST_IN_REGISTERS
        if not (is_short or graph.loop_axes() or self._axes.chunks_along(node.axes)):
            axes = in_order(node.axes)
            tensor = self._builder.tensors.spill(node, axes)
            at = [position if other is axis else graph.index(other) for other in axes]
            return self._builder.accesses.emit_load(tensor, *at, self._operands.convert(0, tensor.dtype))
        if axis not in position.axes:
            return self.pick(node, graph.emit("eq", boolean, graph.index(axis), position), axis)
        # The result has the axis too, so the sum needs a twin of it.
        twin = self._axes.new(extent, axis.name)
        assert twin.node and twin.axis
        renamed = self.pick(node, graph.emit("eq", boolean, graph.index(axis), twin.node), axis)
        return self.pick(renamed, graph.emit("eq", boolean, twin.node, position), twin.axis)


def _reduced_axes(root: Node, axis: Axis) -> set[Axis]:
    """The axes that are reduced on the way from `axis` to a node."""
    pending, seen, reduced = [root], {root}, set[Axis]()
    while pending:
        node = pending.pop()
        reduced.update(node.attrs["over"] if node.op == "reduce" else ())
        fresh = [arg for arg in node.args if axis in arg.axes and arg not in seen]
        seen.update(fresh)
        pending += fresh
    return reduced
