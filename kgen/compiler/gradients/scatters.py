"""The gradient of a load whose indices are data, as a sum that has the same bits on every run.

Float atomics land in any order, and a float sum depends on the order. An integer sum does not. So one pass finds each
element's largest term, its **peak**, and counts its terms. The next converts each term to a fixed-point number on the
scale of that peak, and adds it with integer atomics. The number is cut into **limbs**: digits that are an i32 each, and
as wide as they can be without their sum overflowing, given the count.
"""

import math
from collections.abc import Sequence

from kgen.compiler.gradients.backward_graph import BackwardGraph, GatedTerm
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import f32, i32

_LIMBS = 3
"""The number of limbs. With three, a sum of a million terms still keeps 32 bits below its peak."""
_FRACTION_BITS, _BIAS, _EXPONENT_MASK = 23, 127, 255
_INFINITY = _EXPONENT_MASK << _FRACTION_BITS
"""The bits of +inf. Those of a finite magnitude are less, and those of a NaN greater."""


def scatter_sum(
    graph: BackwardGraph, like: Tensor, at: Sequence[Node], term: GatedTerm, element: Sequence[Node]
) -> Node:
    """The sum of `term` over the points whose indices `at` equal `element`, in a tensor shaped `like`."""
    emit, axes = graph.op, frozenset[Axis]().union(*(index.axes for index in at))
    value = graph.gated(*term)
    if (value.args[0] if value.op == "cast" else value).op != "load":
        # The limbs must all be cut from the very same bits.
        value = graph.spill(value)

    # Find each element's peak and count. The bits of floats that are not negative are ordered as integers are.
    inside = graph.inside(like, at)
    magnitude = emit("and", graph.add("bitcast", i32, value), 2**31 - 1)
    peaks = graph.filled("peaks", i32, like.shape, 0)
    graph.store(peaks, at, magnitude, [*inside, emit("ne", magnitude, 0)], "max", axes)
    # Along a dimension that an axis of its own indexes, all elements have the same count.
    varying = [
        d
        for d, index in enumerate(at)
        if index.op != "index" or any(index.axes <= other.axes for other in (*at[:d], *at[d + 1 :]))
    ]
    counts = graph.filled("counts", i32, [like.shape[d] for d in varying], 0)
    counted = [at[d] for d in varying]
    graph.store(counts, counted, graph.const(1, i32), graph.inside(counts, counted), "add")

    def scale_at(position: Sequence[Node]) -> tuple[Node, Node, Node]:
        """Whether all terms are finite, a power of two above the largest, and the bits that a limb may take."""
        peak = graph.load(peaks, position, guarded=position is at)
        count = graph.load(counts, [position[d] for d in varying], guarded=position is at)
        exponent = emit("sub", emit("shr", peak, _FRACTION_BITS), _BIAS - 1)
        return emit("lt", peak, _INFINITY), exponent, emit("clz", count)

    def power_of_two(exponent: Node) -> Node:
        return graph.add("bitcast", f32, emit("shl", emit("add", exponent, _BIAS), _FRACTION_BITS))

    # Cut each term into limbs, and add those up.
    is_finite, exponent, width = scale_at(at)
    # Beside a term that is not finite, the first limb counts those that may be +inf, and the second -inf.
    is_nan, is_not_finite = emit("lt", _INFINITY, magnitude), emit("le", _INFINITY, magnitude)
    signs = [
        emit("or", is_nan, emit("and", is_not_finite, test)) for test in (emit("lt", 0, value), emit("lt", value, 0))
    ]
    # Shifting the exponent in the bits cannot overflow or flush, however a driver orders multiplications.
    rest = _times_power(graph, value, emit("sub", emit("sub", width, 1), exponent))
    limbs, digits = [], []
    for number in range(_LIMBS):
        whole = emit("round", rest)
        infinities = graph.where(signs[number], 1, 0, i32) if number < len(signs) else 0
        digits.append(graph.where(is_finite, graph.cast(whole, i32), infinities, i32))
        limbs.append(graph.filled("limb", i32, like.shape, 0))
        rest = emit("mul", emit("sub", rest, whole), power_of_two(width))
    for limb, digit in zip(limbs, digits, strict=True):
        graph.store(limb, at, digit, [*inside, emit("ne", digit, 0)], "add", axes)
    # Put each element's limbs together again, as a float.
    is_finite, exponent, width = scale_at(element)
    sums = [graph.load(limb, element) for limb in limbs]
    total = graph.cast(sums[-1], f32)
    for higher in sums[-2::-1]:
        total = emit("add", emit("mul", total, power_of_two(emit("neg", width))), graph.cast(higher, f32))
    total = _times_power(graph, total, emit("sub", exponent, emit("sub", width, 1)))
    infinite_total = graph.where(
        emit("eq", sums[1], 0), math.inf, graph.where(emit("eq", sums[0], 0), -math.inf, math.nan)
    )
    return graph.where(is_finite, total, infinite_total)


def _times_power(graph: BackwardGraph, value: Node, power: Node) -> Node:
    """`value * 2**power`, for a finite value. What is or becomes denormal gives 0."""
    emit, bits = graph.op, graph.add("bitcast", i32, value)
    field = emit("and", emit("shr", bits, _FRACTION_BITS), _EXPONENT_MASK)
    moved = emit("add", field, power)
    scaled = graph.where(
        emit("lt", moved, _EXPONENT_MASK),
        emit("add", bits, emit("shl", power, _FRACTION_BITS)),
        _signed_infinity(graph, bits),
    )
    return graph.gated(graph.add("bitcast", f32, scaled), [emit("lt", 0, field), emit("lt", 0, moved)])


def _signed_infinity(graph: BackwardGraph, bits: Node) -> Node:
    """The bits of the infinity that has the sign of these bits."""
    return graph.op("or", graph.op("and", bits, -(2**31)), _INFINITY)
