"""Builds loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from kgen.compiler.frontend.promotion import KIND_ORDER, promote, typing_of
from kgen.compiler.frontend.store_warnings import atomic_remedy, has_atomic, local_array_remedy
from kgen.compiler.frontend.values import (
    NO_AXES,
    Operand,
    Strength,
    TensorValue,
    Value,
    axis_names,
    counted,
    describe,
)
from kgen.errors import CompileError, ShapeError
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import boolean, carrier, f32, i32, u32

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

BITWISE_OPS = ("and", "or", "xor")
_STORE_OPS = ("set", "add", "min", "max", *BITWISE_OPS)
_BORDER_MODES = ("fill", "clamp", "wrap", "reflect")
_FEW_INDICES = "Give one index for each dimension. With an axis c, x[i, c] is a row, and kg.unstack gives its items."
"""The remedy for an access with too few indices."""


class Accesses:
    """Checks and builds the accesses of tensors. Each has an effect only for the elements that are running."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._operands = builder, builder.graph, builder.operands
        self._arithmetic, self._masks, self._axes = builder.arithmetic, builder.masks, builder.axes
        self._bound: set[tuple[Axis, Expr]] = set()
        """Free axes, each with an extent that the host checks it against."""
        self._versions: dict[Tensor, int] = {}
        """How many stores into each tensor have been built."""
        self._loaded: dict[Node, tuple[int, object]] = {}
        """For each load, the version of its tensor and the block that it stands in."""

    def load(self, source: TensorValue, index: object) -> Value:
        """Builds `source[index]`."""
        return self._operands.value(self.checked_load(source.tensor, self._indices(source.tensor, index)))

    def checked_load(self, tensor: Tensor, indices: Sequence[Node], where: Node | None = None) -> Node:
        """Builds a load whose indices must be in range, for the running elements at which `where` holds."""
        where = self._masks.restrict(where) if where else self._masks.live
        if where is None or all(self.is_inside(tensor, d, node) for d, node in enumerate(indices)):
            return self.emit_load(tensor, *indices)
        node = self.emit_load(tensor, *indices, where, self._operands.convert(0, tensor.dtype))
        self._masks.note_partial(node)
        return node

    def emit_load(self, tensor: Tensor, *args: Node) -> Node:
        """Adds a load with these arguments, and no checks."""
        node = self._graph.emit("load", tensor.dtype, *args, tensor=tensor)
        self._loaded[node] = self._versions.get(tensor, 0), self._graph.frames[-1]
        return node

    def era_of(self, load: Node) -> Hashable:
        """A key that is equal for loads of one tensor only if no store can come between them."""
        return self._loaded[load]

    def can_repeat(self, load: Node) -> bool:
        """Whether an earlier load would give the same value if it were made again here.

        It might not if its tensor has been stored into since, or if a loop has been opened since, which may yet store.
        """
        return self._loaded[load] == (self._versions.get(load.attrs["tensor"], 0), self._graph.frames[-1])

    def get(self, source: TensorValue, index: Sequence[object], fill: object, mode: object) -> Value:
        """Builds `source.get(*index, fill=fill, mode=mode)`."""
        tensor, filling = source.tensor, self._operands.check(fill)
        if not isinstance(mode, str) or mode not in _BORDER_MODES:
            self._graph.fail(f".get has no mode {describe(mode)}", f"The modes are {_listed(_BORDER_MODES)}.")
        if mode != "fill":
            if isinstance(filling, Value) or filling != 0:
                self._graph.fail(f'.get with mode="{mode}" never gives its fill', "Leave out one of the two.")
            return self._operands.value(self.checked_load(tensor, self._indices(tensor, index, mode)))
        nodes, typing = self._indices(tensor, index, mode), typing_of(filling)
        fits_any_type = isinstance(filling, int | float) and filling in (0, 1)
        if not fits_any_type and (promote(typing, (tensor.dtype, Strength.STRONG)) or typing)[0] != tensor.dtype:
            self._graph.fail(
                f"the fill is {typing[0]}, but {tensor.name} holds {tensor.dtype}",
                f"Give a fill that {tensor.dtype} can hold, or convert it with kg.cast.",
            )
        return self._operands.value(self.emit_load(tensor, *nodes, self._operands.convert(filling, tensor.dtype)))

    def scatter(self, out: object, index: object, thing: object, op: object = "set", where: object = True) -> Node:
        """Builds `kg.scatter(out, index, thing, op, where)`, and gives the store."""
        tensor, mode = self._target(out, op)
        operand = self._stored_operand(tensor, thing, mode)
        indices = self._indices(tensor, index)
        value, condition = self._as_element(tensor, operand), self._operands.as_bool(where)
        axes = self._axes.of_control().union(*(node.axes for node in indices))
        if extra := (value.axes | condition.axes) - axes:
            remedy = "Index the tensor with every axis, or reduce the others first, as with kg.sum(v, over=...)."
            part = "value" if value.axes & extra else "where"
            message = f"the {part} has {axis_names(extra)}, which the index lacks"
            if has_atomic(indices):
                message += ", as does the kg.atomic that it comes from"
                remedy = atomic_remedy(extra, tiled=bool(self._axes.chunks_along(extra)))
                remedy += "\n  If one result is meant for all, add the axes to the index, or reduce over them."
            elif tensor in self._builder.tensors.made and mode == "set" and not axes:
                remedy += f"\n  {local_array_remedy(tensor, extra)}"
            self._graph.fail(message, remedy)
        return self._store(tensor, [*indices, value, self._masks.restrict(condition)], mode=mode)

    def subtract_at(self, out: TensorValue, index: object, thing: object) -> None:
        """Builds `out[index] -= thing`."""
        operand, wide = self._operands.check(thing), carrier(out.dtype)
        if wide == boolean:
            self._arithmetic.refuse_negated_bools()
        if KIND_ORDER[typing_of(operand)[0].kind] <= KIND_ORDER[wide.kind]:
            operand = self._operands.value(self._graph.emit("neg", wide, self._operands.convert(operand, wide)))
        self.scatter(out, index, operand, "add")

    def atomic(self, out: object, index: object, thing: object, op: object, expected: object, where: object) -> Value:
        """Builds `kg.atomic(out, index, thing, op, expected, where)`."""
        graph, (tensor, mode) = self._graph, self._target(out, op)
        if tensor.dtype not in (i32, u32, f32):
            graph.fail(f"kg.atomic cannot update {tensor.name}, which holds {tensor.dtype}", "Use i32, u32 or f32.")
        if expected is not None and mode != "set":
            graph.fail(f'kg.atomic takes `expected` only with op="set", not "{mode}"')
        value = self._as_element(tensor, self._stored_operand(tensor, thing, mode))
        condition = self._masks.restrict(self._operands.as_bool(where))
        args = [*self._indices(tensor, index), value, condition]
        if expected is not None:
            args.append(self._as_element(tensor, self._stored_operand(tensor, expected, "compare")))
        if mode == "set":
            mode = "exchange" if expected is None else "compare"
        store = self._store(tensor, args, mode=mode, fetches=True)
        if self._axes.chunks_along(store.axes):
            remedy = "Loop with range in place of kg.tiles, or store with += or kg.scatter."
            graph.fail("kg.atomic cannot run along an axis of kg.tiles", remedy)
        result = graph.emit("result", tensor.dtype, store, position=0)
        self._masks.note_partial(result)
        return self._operands.value(result)

    def _target(self, out: object, op: object) -> tuple[Tensor, str]:
        """Checks the tensor and the op of a store."""
        if not isinstance(out, TensorValue):
            remedy = "Make one with kg.empty or .order."
            self._graph.fail(f"only a tensor can be stored into, not {describe(out)}", remedy)
        if not isinstance(op, str) or op not in _STORE_OPS:
            self._graph.fail(f"a store has no op {describe(op)}", f"The ops are {_listed(_STORE_OPS)}.")
        if op in BITWISE_OPS and out.dtype.kind == "f":
            message = f'op="{op}" works on integers and bools, but {out.tensor.name} holds {out.dtype}'
            self._graph.fail(message, "Store bits into a tensor of i32 or u32.")
        return out.tensor, op

    def _stored_operand(self, tensor: Tensor, thing: object, mode: str) -> Operand:
        """Checks a value that is to be stored. Only a plain store may lose a fraction."""
        operand = self._operands.check(thing)
        given, _ = typing_of(operand)
        if mode != "set" and KIND_ORDER[given.kind] > KIND_ORDER[tensor.dtype.kind]:
            self._graph.fail(
                f"{given} cannot be {'expected in' if mode == 'compare' else 'accumulated into'} {tensor.name}, "
                f"which holds {tensor.dtype}",
                f"Convert the value with .astype(kg.{tensor.dtype}), or give the tensor a wider type.",
            )
        return self._arithmetic.cast(operand, tensor.dtype) if mode in BITWISE_OPS else operand

    def _as_element(self, tensor: Tensor, operand: Operand) -> Node:
        if tensor.dtype == boolean:
            return self._operands.as_bool(operand)
        return self._operands.convert(operand, tensor.dtype)

    def _store(self, tensor: Tensor, args: Sequence[Node], **attrs: object) -> Node:
        """Adds a store with these arguments, which repeats along the axes of the conditions and loops around it."""
        axes = self._axes.of_control() | NO_AXES.union(*(node.axes for node in args))
        self._versions[tensor] = self._versions.get(tensor, 0) + 1
        chunks = self._axes.chunks_along(axes)
        return self._graph.emit_effect("store", *args, *chunks, axes=axes, tensor=tensor, **attrs)

    def _indices(self, tensor: Tensor, index: object, border: str | None = None) -> list[Node]:
        """Checks an index and gives its nodes.

        A bare free axis in it gets its extent. `border` is the mode of a `.get`.
        """
        things = list(index) if isinstance(index, tuple | list) else [index]
        if any(x is None or x is ... or isinstance(x, slice) for x in things):
            self._graph.fail(
                "a tensor takes one integer for each dimension: no slices, None or ...",
                "Use an axis: x[i] for x[:], x[i + 1] with kg.arange for x[1:], and x[*rest, i] for any rank.",
            )
        if len(things) != len(tensor.shape):
            self._operands.wanted_arguments[tensor.name] = len(things)
            # The rank of an argument is the caller's doing, and that of any other tensor the kernel's.
            error = CompileError if tensor in self._builder.tensors.made else ShapeError
            raise error(
                f"{tensor.name} has {counted(len(tensor.shape), 'dimension')}, "
                f"but is given {counted(len(things), 'index', 'indices')}",
                self._graph.at,
                _FEW_INDICES if 0 < len(things) < len(tensor.shape) else "Give one index for each dimension.",
            )
        nodes = []
        for thing, extent in zip(things, tensor.shape, strict=True):
            if isinstance(thing, Value) and thing.axis in self._axes.free:
                self._axes.bind(thing.axis, extent, self._spelling(tensor, things))
                self._bound.add((thing.axis, extent))
            elif border is None and type(thing) is int and thing < 0:
                thing = self._operands.size(extent + thing)
            elif border not in (None, "fill"):
                thing = self._brought_inside(thing, self._operands.size(extent), border)
            nodes.append(self._arithmetic.position(thing, "an index"))
        return nodes

    def is_inside(self, tensor: Tensor, dimension: int, index: Node) -> bool:
        """Whether an index is a bare axis that is known to have the extent of its dimension."""
        axis, extent = index.attrs.get("axis"), tensor.shape[dimension]
        return axis is not None and (axis.extent == extent or (axis, extent) in self._bound)

    def _brought_inside(self, thing: object, extent: Operand, border: object) -> Operand:
        """An index moved into `0..extent-1` by a border mode. With an extent of 0, it stays outside."""
        apply, index = self._arithmetic.apply, self._arithmetic.integer(thing, "an index")
        last = apply("maximum", apply("sub", extent, 1), 0)
        if border == "clamp":
            return self._arithmetic.clip(index, 0, last)
        if border == "wrap":
            return apply("mod", index, apply("maximum", extent, 1))
        period = apply("maximum", apply("mul", last, 2), 1)
        phase = apply("mod", index, period)
        return apply("minimum", phase, apply("sub", period, phase))

    def _spelling(self, tensor: Tensor, things: Sequence[object]) -> str:
        """An access as the user wrote it, or as near to that as can be told."""
        at = self._graph.at
        written = at.text[at.start : at.stop] if at else ""
        if written.endswith("]") or (written.endswith(")") and ".get(" in written):
            return written
        return f"{tensor.name}[{', '.join(x.axis.name if isinstance(x, Value) and x.axis else '_' for x in things)}]"


def _listed(words: Sequence[str]) -> str:
    quoted = [f'"{word}"' for word in words]
    return f"{', '.join(quoted[:-1])} and {quoted[-1]}"
