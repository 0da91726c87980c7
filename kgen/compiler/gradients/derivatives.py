"""The derivatives of the pointwise ops and of the reductions."""

import math
from collections.abc import Sequence

from kgen.compiler.gradients.backward_graph import BackwardGraph, GatedTerm
from kgen.ir.nodes import Node

_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "floordiv"})
"""The ops whose slope is 0 wherever they have one."""
_DIGAMMA_SHIFT = 6
"""From this argument on, three terms of the digamma function's series are enough for an f32."""


def pull_back(
    graph: BackwardGraph, op: str, args: Sequence[Node], result: Node, position: int, term: GatedTerm
) -> GatedTerm | None:
    """The part of a pointwise op's gradient `term` that goes to the operand at `position`. None where that is 0.

    It still has all the axes of the result: the caller sums over those that the operand lacks.
    """
    if op in _STEPS or (op == "copysign" and position == 1):
        return None
    emit, (value, gates), a, b = graph.op, term, args[0], args[-1]
    match op, position:
        case ("add" | "cast" | "bitcast", _) | ("sub" | "mod" | "fmod", 0):
            return term
        case ("neg" | "sub", _):
            return GatedTerm(emit("neg", value), gates)
        case "where", _:
            return GatedTerm(value, (*gates, a if position == 1 else emit("not", a)))
        case (("maximum" | "minimum"), _):
            loses = emit("lt", a, b) if (op == "maximum") == (position == 0) else emit("lt", b, a)
            # Keeping the share narrow rounds only the half of a subnormal number.
            share = graph.kept_narrow(graph.where(emit("eq", a, b), emit("mul", value, 0.5), value), value)
            return GatedTerm(share, (*gates, emit("not", loses)))
        case "div", 0:
            if b.axes <= value.axes:
                return GatedTerm(emit("div", value, b), gates)
            return GatedTerm(emit("mul", value, emit("div", 1, b)), gates)
        case "pow", 0 if not (b.op == "const" and b.attrs["value"]):
            gates += (emit("ne", b, 0),)  # `a ** 0` is constant, even where `a ** -1` is not finite.
        case "pow", 1:  # At a base of 0, the slope by an exponent that is not negative is 0, and not NaN.
            gates += (emit("or", emit("ne", a, 0), emit("lt", b, 0)),)
    slope = _unary_slope(graph, op, a, result) if len(args) == 1 else _binary_slope(graph, op, position, a, b, result)
    return GatedTerm(emit("mul", value, slope), gates)


def _binary_slope(graph: BackwardGraph, op: str, position: int, a: Node, b: Node, result: Node) -> Node:
    """The derivative of `result = op(a, b)` by the operand at `position`."""
    emit = graph.op
    match op:
        case "mul":
            return a if position else b
        case "div":
            return emit("neg", emit("div", result, b))
        case "mod":
            return emit("neg", emit("floordiv", a, b))
        case "fmod":
            return emit("round", emit("div", emit("sub", result, a), b))
        case "pow" if position:
            return emit("mul", result, emit("log", a))
        case "pow" if b.op == "const":
            return emit("mul", b, a if b.attrs["value"] == 2 else emit("pow", a, b.attrs["value"] - 1))
        case "pow":
            return emit("mul", b, emit("pow", a, emit("sub", b, 1)))
        case "atan2":
            square = emit("add", emit("mul", a, a), emit("mul", b, b))
            return graph.where(emit("eq", square, 0), 0, emit("div", emit("neg", a) if position else b, square))
        case "hypot":
            return graph.where(emit("eq", result, 0), 0, emit("div", b if position else a, result))
        case "copysign":
            return emit("mul", emit("sign", a), emit("sign", result))
    raise AssertionError(f"{op} has no derivative")


def _unary_slope(graph: BackwardGraph, op: str, x: Node, result: Node) -> Node:
    """The derivative of `result = op(x)`."""
    emit = graph.op
    match op:
        case "abs":
            return emit("sign", x)
        case "sqrt":
            return emit("div", 0.5, result)
        case "rsqrt":
            return emit("mul", emit("mul", result, -0.5), emit("mul", result, result))
        case "exp":
            return result
        case "exp2":
            return emit("mul", result, math.log(2))
        case "expm1":
            return emit("exp", x)
        case "log":
            return emit("div", 1, x)
        case "log2" | "log10":
            return emit("div", 1 / math.log(2 if op == "log2" else 10), x)
        case "log1p":
            return emit("div", 1, emit("add", x, 1))
        case "sin":
            return emit("cos", x)
        case "cos":
            return emit("neg", emit("sin", x))
        case "tan":
            return emit("add", emit("mul", result, result), 1)
        case "asin":
            return emit("rsqrt", _one_less_square(graph, x))
        case "acos":
            return emit("neg", emit("rsqrt", _one_less_square(graph, x)))
        case "atan":
            return emit("div", 1, emit("add", emit("mul", x, x), 1))
        case "sinh":
            return emit("cosh", x)
        case "cosh":
            return emit("sinh", x)
        case "tanh":
            return emit("sub", 1, emit("mul", result, result))
        case "asinh":
            return emit("div", 1, emit("hypot", x, 1))
        case "acosh":
            return emit("mul", emit("rsqrt", emit("sub", x, 1)), emit("rsqrt", emit("add", x, 1)))
        case "atanh":
            return emit("div", 1, _one_less_square(graph, x))
        case "sigmoid":
            return emit("mul", result, emit("sub", 1, result))
        case "erf" | "erfc":
            scale = (2 if op == "erf" else -2) / math.sqrt(math.pi)
            return emit("mul", emit("exp", emit("neg", emit("mul", x, x))), scale)
        case "erfinv":
            return emit("mul", emit("exp", emit("mul", result, result)), math.sqrt(math.pi) / 2)
        case "lgamma":
            return _digamma(graph, x)
    raise AssertionError(f"{op} has no derivative")


def _one_less_square(graph: BackwardGraph, x: Node) -> Node:
    """`1 - x * x`, with no loss of digits near 1 and -1."""
    return graph.op("mul", graph.op("sub", 1, x), graph.op("add", x, 1))


def _digamma(graph: BackwardGraph, x: Node) -> Node:
    """The derivative of `lgamma`.

    A negative `x` is reflected by `psi(x) == psi(1 - x) - pi / tan(pi * x)`. Then `psi(x) == psi(x + 1) - 1 / x` moves
    the argument up to where `psi(z)` is `log(z) - 1 / (2 z) - 1 / (12 z^2) + 1 / (120 z^4)`.
    """
    emit, is_negative = graph.op, graph.op("lt", x, 0)
    positive = graph.where(is_negative, emit("sub", 1, x), x)
    steps = graph.fold("add", (emit("div", 1, emit("add", positive, n)) for n in range(_DIGAMMA_SHIFT)))
    z = emit("add", positive, _DIGAMMA_SHIFT)
    inverse = emit("div", 1, z)
    square = emit("mul", inverse, inverse)
    even_terms = emit("mul", square, emit("sub", 1 / 12, emit("div", square, 120)))
    series = emit("add", emit("mul", inverse, 1 / 2), even_terms)
    psi = emit("sub", emit("sub", emit("log", z), series), steps)
    cotangent = emit("div", math.pi, emit("tan", emit("mul", emit("sub", x, emit("round", x)), math.pi)))
    return graph.where(is_negative, emit("sub", psi, cotangent), psi)


def pull_back_reduction(graph: BackwardGraph, node: Node, term: GatedTerm) -> GatedTerm:
    """The gradient of what a sum, prod, max or min runs over, given that of its result."""
    emit, operand, kind, over = graph.op, node.args[0], node.attrs["kind"], node.attrs["over"]
    # The gates are applied to this one factor. Around a whole term, they would stop a product from being tiled.
    arms = graph.arm_gates(term.gates)
    value = graph.masked(term.value, [gate for gate in term.gates if gate not in arms])
    if kind == "sum":
        return GatedTerm(value, arms)
    if kind == "prod":
        # Each factor gets the product of the others, which is 0 unless it is itself the only zero, or there is none.
        is_zero = emit("eq", operand, 0)
        divisor = graph.where(is_zero, 1, operand)
        zeros = graph.where(is_zero, 1, 0)
        others = emit("div", graph.reduce("prod", divisor, over), divisor)
        return GatedTerm(emit("mul", value, others), (*arms, emit("eq", graph.reduce("sum", zeros, over), zeros)))
    # Comparing with the extreme itself could miss it: the operand may round differently where it is computed again.
    return GatedTerm(value, (*arms, emit("eq", graph.reduce(f"arg{kind}", operand, over), graph.flat_index(over))))
