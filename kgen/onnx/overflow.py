"""Makes a 64-bit integer that outgrows the device's 32 bits an error, where it would wrap.

A node that can make integers larger runs a second time, in floats. Those are only roughly right, but a result that has
wrapped is off by a multiple of 2^32. Like a bad index, the error is raised when a result is next read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.ir.types import DType, f32, i32, u32
from kgen.onnx.graph import Network, OnnxNode
from kgen.onnx.operators import OPERATORS
from kgen.onnx.values import WIDE_TYPES, Tensor, cast, is_host, on_device
from kgen.ops.elementwise import apply

_GROWING = frozenset({
    "Add", "Sub", "Mul", "Div", "Pow", "Sum", "Neg", "Abs", "BitShift", "BitwiseNot", "PRelu", "Cast", "CastLike",
    "ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare", "CumSum", "CumProd", "MatMul", "Gemm", "Einsum",
    "kgen.Linear", "ScatterElements", "ScatterND",
})  # fmt: skip
"""The operators whose result may need more bits than their inputs."""
_GIVE_POSITIONS = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "SequenceLength")
_GIVE_INT32 = ("MatMulInteger", "ConvInteger")
_TYPE_GIVERS = {"Where": 1, "CastLike": 1, "OneHot": 2}
"""The place of the input that gives the result its type, where that is not the first."""
_HALF_WRAP, _INT64_END = 2.0**31, 2.0**63


def nodes_that_may_overflow(network: Network) -> set[OnnxNode]:
    """Finds the nodes that can make values larger, less those whose type surely has 32 bits or fewer.

    An int32 wraps in every runtime, and a hash may rely on that.
    """
    narrow = {name for name, value in network.constants.items() if value.dtype.itemsize < 8}
    narrow.update(set(network.graph.inputs) - network.wide)
    found = set()
    for node in network.graph.walk():
        if _gives_narrow(node, narrow):
            narrow.add(node.outputs[0])
        elif node.op in _GROWING:
            found.add(node)
    return found


def _gives_narrow(node: OnnxNode, narrow: set[str]) -> bool:
    """Whether the first result of a node surely has no type of 64 bits, given the values that have none."""
    if "to" in node.attributes:
        return node.attributes["to"] not in WIDE_TYPES
    if node.op in _GIVE_INT32:
        return True
    place = _TYPE_GIVERS.get(node.op, 0)
    is_open = node.op in _GIVE_POSITIONS or node.subgraphs() or "dtype" in node.attributes
    return not is_open and place < len(node.inputs) and node.inputs[place] in narrow


def checked(node: OnnxNode, inputs: Sequence[Any], result: Any, run: Callable[[list[Any]], Any]) -> Any:
    """Gives the result of a node that may overflow, with a check that it has not.

    `run` runs the node on other inputs.
    """
    if not isinstance(result, Array) or result.dtype not in (i32, u32):
        return result
    if node.op in ("Cast", "CastLike"):
        return result if is_host(inputs[0]) else checked_cast(inputs[0], result.dtype, f"a result of {node.op}")
    if node.attributes.get("direction") == "RIGHT" or (node.op.startswith("Scatter") and not _adds_up(node)):
        return result
    if node.op == "BitwiseNot" and result.dtype == i32:
        return result
    operator = OPERATORS[node.op]
    floats = [
        x if x is None or operator.is_setting(place) or operator.input_name(place) == "indices" else _as_floats(x)
        for place, x in enumerate(inputs)
    ]
    if node.op == "BitShift":
        rough = on_device(floats[0]) * ops.exp2(on_device(floats[1]))
    elif node.op == "BitwiseNot":
        rough = 2 * _INT64_END - floats[0]
    elif node.op == "Div":
        divisor = on_device(floats[1])
        rough = on_device(floats[0]) / ops.where(divisor == 0, float("inf"), divisor)
    else:
        (rough,) = run(floats)
    return apply(_wrap_check(node.op), result, rough)


def _adds_up(scatter: OnnxNode) -> bool:
    return scatter.attributes.get("reduction") in ("add", "mul")


def _as_floats(x: Tensor) -> Tensor:
    return x.astype("float32") if is_host(x) and x.dtype != object else cast(on_device(x), f32)


@functools.cache
def _wrap_check(op: str) -> Callable[[kg.Value, kg.Value], kg.Value]:
    """Makes the scalar function that asserts that an integer is near its value in floats, and gives the integer."""

    def within_32_bits(result: kg.Value, rough: kg.Value) -> kg.Value:
        has_wrapped = kg.abs(result.astype(f32) - rough) >= _HALF_WRAP
        assert not has_wrapped, f"a result of {op}, about {rough}, does not fit the 32 bits that kgen computes with"
        return result

    return within_32_bits


def checked_cast(x: Array, dtype: DType, what: str) -> Array:
    """Converts an Array to another type. If that is an integer type, every number is checked to fit it."""
    if x.dtype == dtype or dtype.kind not in "iu" or x.dtype.kind == "b":
        return cast(x, dtype)
    converted: Array = apply(_converter(dtype, what), x)
    return converted


@functools.cache
def _converter(dtype: DType, what: str) -> Callable[[kg.Value], kg.Value]:
    """The scalar function of `checked_cast`."""
    low, high = (-_HALF_WRAP, _HALF_WRAP) if dtype.kind == "i" else (-1.0, 2 * _HALF_WRAP)
    bits = 8 * dtype.itemsize

    def converted(x: kg.Value) -> kg.Value:
        result = x.astype(dtype)
        if x.dtype.kind == "f":
            # No type holds log(0), but position buckets convert it, and then throw it away.
            real = x.astype(f32)
            fits = ((real >= low) & (real < high)) | ~(kg.abs(real) < _INT64_END)
        else:
            fits = (result.astype(x.dtype) == x) & ((result < 0) == (x < 0))
        assert fits, f"{what}, about {x.astype(f32)}, does not fit the {bits} bits that kgen computes with"
        return result

    return converted
