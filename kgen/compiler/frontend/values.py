"""What the builder computes with: Python numbers, values and tensors. Python's operators work on all of them."""

from __future__ import annotations

import enum
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import Tensor
from kgen.ir.types import DType

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

Number = bool | int | float
NO_AXES: frozenset[Axis] = frozenset()


class Strength(enum.IntEnum):
    """How firmly a value keeps its type when it meets another.

    With `x` of f16, `x[i] * 0.5` is still f16, since a Python number is weak. So are extents and scalar arguments.
    """

    WEAK = 0
    """Adapts to the other operand, as a Python number does."""
    INDEX = 1
    """An i32 that adapts to u32, as an axis does."""
    STRONG = 2
    """Has a type of its own, as the elements of a tensor do."""


class UnrolledCounter(int):
    """The counter of an unrolled range, or an integer made from it.

    Unlike a plain `int`, a negative one does not count from the end of a tensor. So a loop means the same whether or
    not it is unrolled.
    """


def _operator(op: str, swapped: bool = False) -> Callable[..., Any]:
    """The method of `Value` for one of Python's operators."""

    def method(self: Value, *others: object) -> Operand:
        operands = (*others, self) if swapped else (self, *others)
        return self.builder.arithmetic.apply(op, *operands)

    return method


class Value:
    """A run-time value, as the kernel sees it.

    Its node has the type `dtype`, or that type's carrier while not yet rounded.

    An integer that the index algebra can express has an `expr`, and may have no node, since each use makes one of the
    type that it needs. A value made of extents and numbers alone has a `recipe`: an op and its operands, from which
    Python can work it out exactly. The position along an axis has that `axis`.
    """

    __slots__ = ("axis", "builder", "dtype", "expr", "node", "recipe", "strength")
    __array_ufunc__ = None

    def __init__(
        self,
        builder: Builder,
        node: Node | None,
        dtype: DType,
        strength: Strength = Strength.STRONG,
        *,
        expr: Expr | None = None,
        axis: Axis | None = None,
    ) -> None:
        self.builder, self.node, self.dtype, self.strength = builder, node, dtype, strength
        self.expr, self.axis = expr, axis
        self.recipe: tuple[str, tuple[Operand, ...]] | None = None

    @property
    def axes(self) -> frozenset[Axis]:
        return self.node.axes if self.node else NO_AXES

    def astype(self, dtype: object) -> Value:
        return self.builder.arithmetic.cast(self, dtype)

    def order(self, *axes: object) -> TensorValue:
        return self.builder.tensors.order(self, axes)

    def at(self, axis: object, index: object) -> Operand:
        return self.builder.vectors.at(self, axis, index)

    def __repr__(self) -> str:
        if self.axis or self.expr is not None:
            return self.axis.name if self.axis else str(self.expr)
        return f"<{self.dtype} value over ({', '.join(sorted(axis.name for axis in self.axes))})>"

    def __bool__(self) -> bool:
        return self.builder.statics.truth(self)

    def __index__(self) -> int:
        return self.builder.statics.integer(self, "this integer")

    def __float__(self) -> float:
        return float(self.builder.statics.number(self, "this number"))

    def __hash__(self) -> int:
        return id(self) if self.axis else hash(self.builder.statics.number(self, "a key"))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__ = _operator("eq")
    __ne__ = _operator("ne")
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("not"), _operator("abs")


Operand = Value | Number


class TensorValue:
    """A tensor, as a kernel sees it."""

    __slots__ = ("builder", "tensor")

    def __init__(self, builder: Builder, tensor: Tensor) -> None:
        self.builder, self.tensor = builder, tensor

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def shape(self) -> tuple[Operand, ...]:
        return tuple(map(self.builder.operands.size, self.tensor.shape))

    def get(self, *indices: object, fill: object = 0, mode: object = "fill") -> Value:
        return self.builder.accesses.get(self, indices, fill, mode)

    def __getitem__(self, index: object) -> Value:
        return self.builder.accesses.load(self, index)

    def __setitem__(self, index: object, value: object) -> None:
        self.builder.accesses.scatter(self, index, value)

    def __iter__(self) -> NoReturn:
        message = f"the tensor {self.tensor.name} cannot be iterated"
        self.builder.graph.fail(message, "Index it with axes from kg.axes.")

    def __bool__(self) -> bool:
        return bool(self.builder.operands.check(self))

    def __repr__(self) -> str:
        return f"<tensor {self.tensor.name}>"


RUN_TIME = Value | TensorValue
NUMERIC = Value | TensorValue | int | float | np.generic


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class FString:
    """An f-string that shows run-time values: `template` is to be formatted with `shown`."""

    template: str
    shown: tuple[Value, ...]

    def __repr__(self) -> str:
        """The text that Python's `print` shows at compile time, where the values are not known yet."""
        fields = string.Formatter().parse(self.template)
        return "".join(text + (repr(self.shown[int(field)]) if field else "") for text, field, _, _ in fields)


def escape_braces(text: str) -> str:
    """`text` with its braces doubled, so that a format string shows it as it is."""
    return text.replace("{", "{{").replace("}", "}}")


def axis_names(axes: Iterable[Axis]) -> str:
    """A phrase for a message, such as "the axes i, j"."""
    names = [axis.name for axis in in_order(axes)]
    return f"the {'axis' if len(names) == 1 else 'axes'} {', '.join(names)}"


def axes_in(*operands: Operand) -> frozenset[Axis]:
    """All the axes that some operands have."""
    return NO_AXES.union(*(x.axes for x in operands if isinstance(x, Value)))


def describe(thing: object) -> str:
    """What something is, for a message."""
    if isinstance(thing, TensorValue):
        return f"the tensor {thing.tensor.name}"
    if isinstance(thing, Value):
        return f"the axis {thing.axis.name}" if thing.axis else f"a value of type {thing.dtype}"
    if isinstance(thing, FString):
        return "an f-string of a run-time value"
    if thing is None or isinstance(thing, int | float | str | DType):
        return repr(thing)
    name = "function" if callable(thing) and not isinstance(thing, type) else type(thing).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def counted(count: int, one: str, many: str = "") -> str:
    """A number with its noun, such as "2 dimensions"."""
    return f"{count} {one if count == 1 else many or one + 's'}"
