"""What the kernel compiler is told about a call, and a key that is equal for the calls that may share a plan."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from kgen.compiler.graph.splicing import copy_of
from kgen.ir.graph import Call, Operand
from kgen.ir.index import Expr, at_most, variable
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.plan import MAX_ELEMENTS, Fact
from kgen.ir.tensor import Function, Scalar, Tensor, offset_symbol, stride_symbol

_WIDEST_MULTIPLE = 16
"""The largest divisor that a fact states, since no vector has more elements."""


class Fingerprint(NamedTuple):
    """The structure of a function, with its sizes kept apart so that it can be recognised at other shapes."""

    skeleton: Hashable
    sizes: tuple[Expr, ...]


def fingerprint(call: Call) -> Fingerprint:
    """A call's fingerprint, which is equal for calls whose functions give the same plan and the same error messages."""
    function, sizes = call.function, list[Expr]()
    tensors = [*call.views, *function.made]
    axes = in_order({axis for node in call.nodes for axis in (*node.axes, *node.attrs.get("over", ()))})
    numbers = {thing: number for things in (tensors, axes, call.nodes) for number, thing in enumerate(things)}

    def key(value: object) -> Hashable:
        if isinstance(value, Expr):
            sizes.append(value)
            return Expr
        if isinstance(value, Tensor | Axis | Node):
            return numbers[value]
        if isinstance(value, tuple | list):
            return tuple(map(key, value))
        # As text, since 0.0 and -0.0 are equal numbers, and NaN is not equal to itself.
        return repr(value) if isinstance(value, float) else value

    def node_key(node: Node) -> Hashable:
        block = node.block and (len(node.block.nodes), key(node.block.params), key(node.block.results))
        own_axes = key(in_order(node.axes))
        return node.op, node.type, key(node.args), key(tuple(node.attrs.items())), own_axes, block, node.at

    skeleton = (
        (function.name, function.fast_math, function.hints, key(function.params), key(function.returns)),
        tuple((tensor.name, tensor.dtype, key(tensor.shape)) for tensor in tensors),
        tuple((axis.name, key(axis.extent)) for axis in axes),
        tuple(map(node_key, call.nodes)),
    )
    return Fingerprint(skeleton, tuple(sizes))


def placement(call: Call) -> dict[str, Expr]:
    """The strides of the arguments that are not row-major, and the offsets that are not 0, by their symbols."""
    values: dict[str, Expr] = {}
    for tensor, view in call.views.items():
        if not view.is_dense:
            values.update((stride_symbol(tensor.name, d), stride) for d, stride in enumerate(view.strides))
        if view.offset != 0:
            values[offset_symbol(tensor.name)] = view.offset
    return values


def scalars(call: Call) -> dict[str, Operand]:
    """The scalar arguments, by name."""
    pairs = zip(call.function.params, call.args, strict=True)
    return {param.name: arg for param, arg in pairs if isinstance(param, Scalar)}


def wide_fact(value: Expr, typical: Mapping[str, int]) -> Fact:
    """The fact that holds of a stride or an offset, whatever values the graph's symbols have."""
    if value.literal is not None:
        return Fact(value.literal, value.literal, value.literal)
    low, high = (0 if at_most(0, value) else -MAX_ELEMENTS), (0 if at_most(value, 0) else MAX_ELEMENTS)
    return Fact(value.evaluate(typical), low, high, math.gcd(value.step, value.constant, _WIDEST_MULTIPLE))


def with_function_of(call: Call, rewrite: dict[Expr, Expr]) -> Function:
    """The call's function, with the sizes that are keys of `rewrite` replaced, in the shapes of its arguments too."""
    copy = copy_of(call, lambda value: rewrite.get(value, value))
    for tensor in copy.views:
        tensor.shape = tuple(rewrite.get(extent, extent) for extent in tensor.shape)
    return copy.function


def generalised(call: Call, structure: Fingerprint, sizes: set[Expr]) -> tuple[Function, dict[str, Expr]]:
    """A call's function with a new symbol in place of each of `sizes`, and the value that each symbol has in this call.

    Calls that differ only in those sizes can then share one plan.
    """
    ordered = [size for size in dict.fromkeys(structure.sizes) if size in sizes]
    values = {f"@size{number}": size for number, size in enumerate(ordered)}
    return with_function_of(call, {size: variable(name, 0, MAX_ELEMENTS) for name, size in values.items()}), values
