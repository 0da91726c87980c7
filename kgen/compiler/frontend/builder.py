"""Builds a function of the tensor IR, with the language's rules for types and axes. It needs no source:

    b = Builder()
    x, y = b.tensor("x", f16, 2), b.tensor("y", f16, 2)
    m, n, k = b.axes.new_free(3)
    function = b.finish("matmul", b.reductions.reduce("sum", x[m, k] * y[k, n], k).order(m, n))

Throughout the builder, a parameter called `thing` is whatever the user wrote, and is yet to be checked. An `operand`
has been checked, and is a Python number or a `Value`. A `node` is in the IR.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

from kgen.compiler.frontend.accesses import Accesses
from kgen.compiler.frontend.arithmetic import Arithmetic
from kgen.compiler.frontend.axes import Axes
from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.cleanup import refresh_axes, remove_unneeded, share_equal_nodes
from kgen.compiler.frontend.masks import Masks
from kgen.compiler.frontend.operands import Operands
from kgen.compiler.frontend.reductions import Reductions
from kgen.compiler.frontend.reports import Reports
from kgen.compiler.frontend.scans import Scans
from kgen.compiler.frontend.shape_checks import ShapeChecks
from kgen.compiler.frontend.statics import Statics, no_extent
from kgen.compiler.frontend.tensors import Tensors
from kgen.compiler.frontend.values import Strength, TensorValue, Value, axis_names, describe
from kgen.compiler.frontend.vectors import Vectors
from kgen.errors import Source
from kgen.ir.index import INT_MIN, Expr, variable
from kgen.ir.nodes import Axis, Block, in_order, walk
from kgen.ir.tensor import Function, Scalar, Tensor, extent_symbol
from kgen.ir.types import DType, boolean, carrier, f32, i32


class Builder:
    """One function that is being built: its parameters, its results, and the parts that build its body.

    Each part uses only those that are made before it. `extents` has the values of the arguments' extent symbols, for
    where the kernel needs one at compile time.
    """

    def __init__(self, extents: Mapping[str, int] | None = None) -> None:
        self._params: list[Tensor | Scalar] = []
        graph = self.graph = BodyGraph()
        operands = self.operands = Operands(self, graph)
        statics = self.statics = Statics(graph, operands, extents or {})
        self.arithmetic = Arithmetic(graph, operands, statics)
        self.masks = Masks(graph)
        self.shape_checks = ShapeChecks(graph, operands, statics)
        self.axes = Axes(graph, operands, statics, self.arithmetic, self.masks, self.shape_checks)
        self.reports = Reports(self)
        self.tensors = Tensors(self)
        self.accesses = Accesses(self)
        self.reductions = Reductions(self)
        self.vectors = Vectors(self)
        self.scans = Scans(self)

    def tensor(self, name: str, dtype: DType, ndim: int) -> TensorValue:
        """Adds a tensor argument."""
        self.tensors.check_rank(ndim)
        tensor = Tensor(name, dtype, tuple(variable(extent_symbol(name, n)) for n in range(ndim)))
        self._params.append(tensor)
        return TensorValue(self, tensor)

    def scalar(self, name: str, kind: Literal["f", "i", "b"], dtype: DType | None = None) -> Value:
        """Adds a scalar argument. It adapts to other operands unless `dtype` is other than f32, i32 and bool."""
        self._params.append(Scalar(name, kind))
        self.operands.scalars.add(name)
        alone = {"f": f32, "i": i32, "b": boolean}[kind]
        expr = variable(name, INT_MIN) if kind == "i" else None
        if dtype is None or dtype == alone:
            node = self.graph.emit("scalar", alone, name=name) if expr is None else None
            return Value(self, node, alone, Strength.WEAK, expr=expr)
        result = self.arithmetic.cast(self.operands.value(self.graph.emit("scalar", carrier(dtype), name=name)), dtype)
        result.expr = expr
        return result

    def finish(
        self, name: str, returned: object = None, *, fast_math: bool = False, doc: str = "", at: Source | None = None
    ) -> Function:
        """Cleans up the body, and gives the function.

        `returned` is None, a tensor, a value with no axes, or a tuple of those.
        """
        if not isinstance(returned, tuple | list):
            returned = () if returned is None else [returned]
        returns = [self._result_tensor(thing) for thing in returned]
        body = Block([*self.graph.host, *self.shape_checks.nodes, *self.graph.frames[0].nodes])
        if self.masks.has_widened:
            refresh_axes(body)
        remove_unneeded(body)
        share_equal_nodes(body)
        remove_unneeded(body)
        used, axes = set(returns), set[Axis]()
        for node in walk(body):
            axes.update(node.axes, node.attrs.get("over", ()))
            if "tensor" in node.attrs:
                used.add(node.attrs["tensor"])
        for axis in in_order(axes):
            if axis.extent is None and axis in self.axes.free:
                raise no_extent(axis, self.axes.free[axis])
        made = [tensor for tensor in self.tensors.made if tensor in used]
        if self.statics.awaited:
            self._settle_extents(body, made, axes)
        self._make_names_unique(made)
        return Function(name, tuple(self._params), made, body, tuple(returns), fast_math, doc, at)

    def _result_tensor(self, thing: object) -> Tensor:
        """Checks one thing that the kernel returns, and gives its tensor."""
        if isinstance(thing, TensorValue):
            return thing.tensor
        if thing is None or isinstance(thing, tuple | list | str | dict):
            remedy = "Return a tensor, or a flat tuple of tensors."
            self.graph.fail(f"a kernel cannot return {describe(thing)} here", remedy)
        operand = self.operands.check(thing)
        if isinstance(operand, Value) and operand.axes:
            names = ", ".join(axis.name for axis in in_order(operand.axes))
            self.graph.fail(
                f"the returned value has {axis_names(operand.axes)}, so it is not yet a tensor",
                f"Say how to lay it out, with .order({names}).",
            )
        return self.tensors.order(operand, ()).tensor

    def _settle_extents(self, body: Block, made: Sequence[Tensor], axes: set[Axis]) -> None:
        """Replaces each placeholder for an extent, which was used before its axis had one, by the real extent."""

        def settled(expr: Expr) -> Expr:
            expr = self.statics.resolve(expr)
            for atom in expr.variables():
                if axis := self.statics.awaited.get(atom.text):
                    raise no_extent(axis, self.axes.free[axis])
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
