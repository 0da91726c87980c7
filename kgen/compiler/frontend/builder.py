"""Builds a function of the tensor IR, with the language's types and checks, and needs no source.

    b = Builder()
    x, y = b.tensor("x", f16, 2), b.tensor("y", f16, 2)
    m, n, k = b.axes(3)
    function = b.finish("matmul", b.reduce("sum", x[m, k] * y[k, n], k).order(m, n))

The class is in layers, each in its own file: graph, arithmetic, memory, reductions, and this one.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

from kgen.compiler.frontend.cleanup import remove_unneeded, share_equal_nodes
from kgen.compiler.frontend.memory import axis_names
from kgen.compiler.frontend.reductions import Reductions
from kgen.compiler.frontend.values import Strength, TensorValue, Value, describe
from kgen.errors import Source
from kgen.ir.index import INT_MIN, Expr, variable
from kgen.ir.nodes import Axis, Block, in_order, walk
from kgen.ir.tensor import Function, Scalar, Tensor, extent_symbol
from kgen.ir.types import DType, boolean, carrier, f32, i32


class Builder(Reductions):
    def __init__(self, extents: Mapping[str, int] | None = None) -> None:
        super().__init__(extents)
        self._params: list[Tensor | Scalar] = []

    def tensor(self, name: str, dtype: DType, ndim: int) -> TensorValue:
        """Adds a tensor argument."""
        self.check_rank(ndim)
        tensor = Tensor(name, dtype, tuple(variable(extent_symbol(name, n)) for n in range(ndim)))
        self._params.append(tensor)
        return TensorValue(self, tensor)

    def scalar(self, name: str, kind: Literal["f", "i", "b"], dtype: DType | None = None) -> Value:
        """Adds a scalar argument. It adapts to other operands unless `dtype` is other than f32, i32 and bool."""
        self._params.append(Scalar(name, kind))
        self._scalars.add(name)
        alone = {"f": f32, "i": i32, "b": boolean}[kind]
        expr = variable(name, INT_MIN) if kind == "i" else None
        if dtype is None or dtype == alone:
            return Value(
                self, self.emit("scalar", alone, name=name) if expr is None else None, alone, Strength.WEAK, expr=expr
            )
        result = self.cast(self.value(self.emit("scalar", carrier(dtype), name=name)), dtype)
        result.expr = expr
        return result

    def loop_step(self, thing: object) -> int:
        step = self.static_integer(thing, "the step of a range")
        if step == 0:
            self.fail("the step of a range cannot be 0")
        self.require_fit(step, i32)
        return step

    def finish(
        self, name: str, returned: object = None, *, fast_math: bool = False, doc: str = "", at: Source | None = None
    ) -> Function:
        """`returned` is None, a tensor, a value with no axes, or a tuple of those."""
        things = () if returned is None else returned if isinstance(returned, tuple | list) else [returned]
        returns = [self._result_tensor(thing) for thing in things]
        body = Block([*self._host, *self._asserts, *self.frames[0].nodes])
        remove_unneeded(body)
        share_equal_nodes(body)
        remove_unneeded(body)
        used, axes = set(returns), set[Axis]()
        for node in walk(body):
            axes.update(node.axes, node.attrs.get("over", ()))
            if "tensor" in node.attrs:
                used.add(node.attrs["tensor"])
        for axis in in_order(axes):
            if axis.extent is None and axis in self._free_axes:
                raise self.no_extent(axis, self._free_axes[axis])
        made = [tensor for tensor in self._made if tensor in used]
        if self._awaited:
            self._settle_extents(body, made, axes)
        self._make_names_unique(made)
        return Function(name, tuple(self._params), made, body, tuple(returns), fast_math, doc, at)

    def _result_tensor(self, thing: object) -> Tensor:
        if isinstance(thing, TensorValue):
            return thing.tensor
        if thing is None or isinstance(thing, tuple | list | str | dict):
            self.fail(f"a kernel cannot return {describe(thing)} here", "Return a tensor, or a flat tuple of tensors.")
        operand = self.operand(thing)
        if isinstance(operand, Value) and operand.axes:
            names = ", ".join(axis.name for axis in in_order(operand.axes))
            self.fail(
                f"the returned value has {axis_names(operand.axes)}, so it is not yet a tensor",
                f"Say how to lay it out, with .order({names}).",
            )
        return self.order(operand, ()).tensor

    def _settle_extents(self, body: Block, made: Sequence[Tensor], axes: set[Axis]) -> None:
        def settled(expr: Expr) -> Expr:
            expr = self.resolve(expr)
            for atom in expr.variables():
                if axis := self._awaited.get(atom.text):
                    raise self.no_extent(axis, self._free_axes[axis])
            return expr

        for node in body.nodes:
            if node.op == "size":
                node.attrs["expr"] = settled(node.attrs["expr"])
        for tensor in made:
            tensor.shape = tuple(map(settled, tensor.shape))
        for axis in in_order(axes):
            axis.extent = axis.extent and settled(axis.extent)

    def _make_names_unique(self, made: Sequence[Tensor]) -> None:
        taken = {param.name for param in self._params}
        counters: dict[str, itertools.count[int]] = {}
        for tensor in made:
            stem = tensor.name
            while tensor.name in taken:
                tensor.name = f"{stem}_{next(counters.setdefault(stem, itertools.count(2)))}"
            taken.add(tensor.name)
