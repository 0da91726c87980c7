"""The builder's axes, tensors, loads and stores."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from kgen.compiler.frontend.arithmetic import Arithmetic
from kgen.compiler.frontend.limits import MAX_AXES, MAX_RANK
from kgen.compiler.frontend.promotion import KIND_ORDER, promote, typing_of
from kgen.compiler.frontend.values import NO_AXES, Operand, Strength, TensorValue, Value, counted, describe
from kgen.errors import CompileError, ShapeError, Source
from kgen.ir import index
from kgen.ir.index import INT_MAX, INT_MIN, Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import Tensor
from kgen.ir.types import DType, boolean, carrier, f32, i32, i64, u32

_STORE_MODES = ("set", "add", "min", "max")
UNNAMED_AXIS, UNNAMED_TENSOR = "axis", "out"


class Memory(Arithmetic):
    def __init__(self, extents: Mapping[str, int] | None = None) -> None:
        super().__init__(extents)
        self.axis_count = 0
        self.chunks: dict[Axis, tuple[Node, Node]] = {}
        """The span and the chunk of each open `tiles` loop."""
        self._made: dict[Tensor, None] = {}
        self._free_axes: dict[Axis, Source | None] = {}
        """The axes that take their extents from dimensions, and where each was made."""
        self._first_uses: dict[Axis, str] = {}

    def new_axis(self, extent: Expr | None, name: str = UNNAMED_AXIS) -> Value:
        axis = Axis(self.axis_count, name, extent)
        self.axis_count += 1
        return Value(self._builder, self._index(axis), i32, Strength.INDEX, axis=axis)

    def _index(self, axis: Axis) -> Node:
        return self.emit("index", i32, axes=frozenset([axis]), axis=axis)

    def axes(self, count: object) -> tuple[Value, ...]:
        number = self.static_integer(count, "the number of axes")
        if not 0 <= number <= MAX_AXES:
            self.fail(
                f"kg.axes makes 0 to {MAX_AXES} axes, not {number}", "For one axis of that extent, use kg.arange."
            )
        made = tuple(self.new_axis(None) for _ in range(number))
        self._free_axes.update((value.axis, self.at) for value in made if value.axis)
        return made

    def arange(self, extent: object) -> Value:
        return self.new_axis(index.maximum(self.extent(extent), 0))

    def axis_list(self, things: object, what: str) -> list[Axis]:
        """Checks an axis, or a tuple of distinct ones."""
        found: list[Axis] = []
        for thing in things if isinstance(things, tuple | list) else [things]:
            if not (isinstance(thing, Value) and thing.axis):
                self.fail(f"{what} takes axes, not {describe(thing)}", "Give axes from kg.axes, kg.arange or kg.tiles.")
            if thing.axis in found:
                self.fail(f"{what} names the axis {thing.axis.name} twice", "Name each axis once.")
            found.append(thing.axis)
        return found

    def extent_of(self, axis: Axis) -> Expr:
        if axis in self.chunks:
            self.fail(
                f"the axis {axis.name} runs over one chunk of kg.tiles, so it has no extent",
                "Store into a tensor that is made before the loop.",
            )
        if axis.extent is not None:
            return axis.extent
        symbol = f"<extent of axis {axis.number}>"
        self._awaited[symbol] = axis
        return index.variable(symbol)

    def empty(self, shape: object, dtype: object = f32) -> TensorValue:
        extents = [self.extent(x) for x in (shape if isinstance(shape, tuple | list) else [shape])]
        for extent in extents:
            size = self.size(extent)
            self.require(self.apply("le", 0, size), "a tensor cannot have the negative extent {0}", [size])
        return self._make([index.maximum(extent, 0) for extent in extents], self.dtype(dtype))

    def zeros(self, shape: object, dtype: object = f32) -> TensorValue:
        made = self.empty(shape, dtype)
        self.scatter(made, tuple(self.new_axis(extent, "i") for extent in made.tensor.shape), 0)
        return made

    def is_made(self, tensor: Tensor) -> bool:
        return tensor in self._made

    def check_rank(self, rank: int) -> None:
        if rank > MAX_RANK:
            self.fail(f"a tensor has {rank} dimensions, and the limit is {MAX_RANK}", "Merge some of them.")

    def _make(self, shape: Sequence[Expr], dtype: DType) -> TensorValue:
        self.check_rank(len(shape))
        self.forbid_in_elementwise_blocks("a new tensor")
        if self.loop_axes():
            self.fail(
                f"a tensor cannot be made in a loop whose bounds vary along {axis_names(self.loop_axes())}",
                "Make it before the loop, with a dimension for each such axis, and store into it.",
            )
        tensor = Tensor(UNNAMED_TENSOR, dtype, tuple(shape))
        self._made[tensor] = None
        self.undo.append(self._made.popitem)
        return TensorValue(self._builder, tensor)

    def order(self, thing: object, dimensions: Sequence[object]) -> TensorValue:
        operand = self.operand(thing)
        groups = [self.axis_list(dimension, ".order") for dimension in dimensions]
        named = self.axis_list([x for d in dimensions for x in (d if isinstance(d, tuple | list) else [d])], ".order")
        if isinstance(operand, Value) and (missing := operand.axes.difference(named)):
            self.fail(
                f"the value has {axis_names(missing)}, which .order does not name",
                "Name every axis, or reduce the others first, as with kg.sum(v, over=...).",
            )
        made = self._make([index.product(map(self.extent_of, group)) for group in groups], typing_of(operand)[0])
        indices = []
        for group in groups:
            flat = self._index(group[0]) if group else self.constant(0, i32)
            for axis in group[1:]:
                scaled = self.emit("mul", i32, flat, self.convert(self.size(self.extent_of(axis)), i32))
                flat = self.emit("add", i32, scaled, self._index(axis))
            indices.append(flat)
        self._store(made.tensor, indices, self.convert(operand, made.dtype), "set", self.constant(True, boolean))
        return made

    def load(self, source: TensorValue, where: object, fill: Operand | None = None) -> Value:
        tensor = source.tensor
        nodes = self._indices(tensor, where, from_end=fill is None)
        if fill is not None:
            given, _ = typing = typing_of(fill)
            whole = isinstance(fill, int | float) and fill in (0, 1)
            if not whole and (promote(typing, (tensor.dtype, Strength.STRONG)) or typing)[0] != tensor.dtype:
                self.fail(
                    f"the fill is {given}, but {tensor.name} holds {tensor.dtype}",
                    f"Give a fill that {tensor.dtype} can hold, or convert it with kg.cast.",
                )
            nodes.append(self.convert(fill, tensor.dtype))
        return self.value(self.emit("load", tensor.dtype, *nodes, tensor=tensor))

    def scatter(self, out: object, where_to: object, thing: object, op: object = "set", where: object = True) -> None:
        if not isinstance(out, TensorValue):
            self.fail(f"only a tensor can be stored into, not {describe(out)}", "Make one with kg.empty or .order.")
        if not isinstance(op, str) or op not in _STORE_MODES:
            self.fail(f"a store has no op {describe(op)}", 'The ops are "set", "add", "min" and "max".')
        self.forbid_in_elementwise_blocks("a store")
        operand, tensor = self.operand(thing), out.tensor
        given, _ = typing_of(operand)
        if op != "set" and KIND_ORDER[given.kind] > KIND_ORDER[tensor.dtype.kind]:
            self.fail(
                f"{given} cannot be accumulated into {tensor.name}, which holds {tensor.dtype}",
                f"Convert the value with .astype(kg.{tensor.dtype}), or give the tensor a wider type.",
            )
        indices = self._indices(tensor, where_to, from_end=True)
        value = self.as_bool(operand) if tensor.dtype == boolean else self.convert(operand, tensor.dtype)
        self._store(tensor, indices, value, op, self.as_bool(where))

    def subtract_at(self, out: TensorValue, where_to: object, thing: object) -> None:
        """`out[...] -= thing`."""
        operand, dtype = self.operand(thing), out.dtype
        if dtype == boolean:
            self.fail("bools cannot be subtracted or negated", "Use ^ or ~, or convert with .astype(kg.i32).")
        if KIND_ORDER[typing_of(operand)[0].kind] <= KIND_ORDER[dtype.kind]:
            operand = self.value(self.emit("neg", carrier(dtype), self.convert(operand, carrier(dtype))))
        self.scatter(out, where_to, operand, "add")

    def _store(self, tensor: Tensor, indices: Sequence[Node], value: Node, mode: str, where: Node) -> None:
        axes = self.loop_axes().union(*(node.axes for node in indices))
        if extra := (value.axes | where.axes) - axes:
            self.fail(
                f"the {'value' if value.axes & extra else 'where'} has {axis_names(extra)}, which the index lacks",
                "Index the tensor with every axis, or reduce the others first, as with kg.sum(v, over=...).",
            )
        chunks = self.chunks_along(axes)
        self.emit("store", None, *indices, value, where, *chunks, axes=axes, tensor=tensor, mode=mode)

    def loop_axes(self) -> frozenset[Axis]:
        """The axes along which the loops around run for different lengths."""
        return NO_AXES.union(*(frame.axes for frame in self.frames))

    def chunks_along(self, axes: Iterable[Axis]) -> list[Node]:
        return [self.chunks[axis][1] for axis in in_order(axes) if axis in self.chunks]

    def forbid_in_elementwise_blocks(self, what: str) -> None:
        for frame in self.frames:
            if frame.op == "scan":
                self.fail(f"{what} cannot be in the function of a scan", "Keep that function to pointwise arithmetic.")
            if frame.op == "while":
                frame.unroll()
                self.fail(
                    f"{what} cannot be in a while loop, where each element runs on its own",
                    "Move it out of the loop, or loop with `for t in range(...)`.",
                )

    def position(self, thing: object, what: str) -> Node:
        """An integer as i32. One that does not fit stays outside every tensor."""
        operand = self.operand(thing)
        self.require_integer(operand, what, "Convert it with .astype(kg.i32), or divide with //.")
        dtype, _ = typing_of(operand)
        if dtype in (i64, u32):
            operand = self.clip(operand, INT_MIN if dtype == i64 else None, INT_MAX)
        return self.convert(operand, i32)

    def _indices(self, tensor: Tensor, where: object, from_end: bool) -> list[Node]:
        things = list(where) if isinstance(where, tuple | list) else [where]
        if any(x is None or x is ... or isinstance(x, slice) for x in things):
            self.fail(
                "a tensor takes one integer for each dimension: no slices, None or ...",
                "Use an axis: x[i] for x[:], x[i + 1] with kg.arange for x[1:], and x[*rest, i] for any rank.",
            )
        if len(things) != len(tensor.shape):
            self.wanted[tensor.name] = len(things)
            raise (CompileError if tensor in self._made else ShapeError)(
                f"{tensor.name} has {counted(len(tensor.shape), 'dimension')}, "
                f"but is given {counted(len(things), 'index', 'indices')}",
                self.at,
                "Give one index for each dimension.",
            )
        nodes = []
        for thing, extent in zip(things, tensor.shape, strict=True):
            if isinstance(thing, Value) and thing.axis in self._free_axes:
                self._bind(thing.axis, extent, self._spelling(tensor, things))
            elif from_end and type(thing) is int and thing < 0:
                thing = self.size(extent + thing)
            nodes.append(self.position(thing, "an index"))
        return nodes

    def _spelling(self, tensor: Tensor, things: Sequence[object]) -> str:
        written = self.at.text[self.at.start : self.at.stop] if self.at else ""
        if written.endswith("]") or (written.endswith(")") and ".get(" in written):
            return written
        return f"{tensor.name}[{', '.join(x.axis.name if isinstance(x, Value) and x.axis else '_' for x in things)}]"

    def _bind(self, axis: Axis, extent: Expr, spelling: str) -> None:
        extent = self.resolve(extent)
        if axis.extent is None and not any(self._awaited.get(atom.text) is axis for atom in extent.variables()):
            axis.extent, self._first_uses[axis] = extent, spelling
            self.undo.append(functools.partial(setattr, axis, "extent", None))
        elif (own := self.resolve(self.extent_of(axis))) != extent:
            sizes = self.size(own), self.size(extent)
            first, second = literally(self._first_uses.get(axis, "its other uses")), literally(spelling)
            message = f"axis {axis.name} is {{0}} in {first} but {{1}} in {second}"
            self.require(self.apply("eq", *sizes), message, sizes)


def literally(text: str) -> str:
    """`text` as a part of a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def axis_names(axes: Iterable[Axis]) -> str:
    names = [axis.name for axis in in_order(axes)]
    return f"the {'axis' if len(names) == 1 else 'axes'} {', '.join(names)}"
