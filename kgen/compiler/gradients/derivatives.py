"""The derivatives of the pointwise ops."""

import math
from collections.abc import Sequence

from kgen.compiler.gradients.graph import Graph, Term
from kgen.ir.nodes import Node

_STEPS = frozenset({"floor", "ceil", "round", "sign", "floordiv"})


def pull_back(graph: Graph, op: str, args: Sequence[Node], result: Node, position: int, term: Term) -> Term | None:
    """What the operand at `position` gets of the result's gradient, before any sum. None where that is 0."""
    if op in _STEPS:
        return None
    do, (value, gates), a, b = graph.op, term, args[0], args[-1]
    match op, position:
        case ("add" | "cast" | "bitcast", _) | ("sub" | "mod", 0):
            return term
        case ("neg" | "sub", _):
            return Term(do("neg", value), gates)
        case "where", _:
            return Term(value, (*gates, a if position == 1 else do("not", a)))
        case (("maximum" | "minimum"), _):
            loses = do("lt", a, b) if (op == "maximum") == (position == 0) else do("lt", b, a)
            return Term(graph.where(do("eq", a, b), do("mul", value, 0.5), value), (*gates, do("not", loses)))
        case "div", 0:
            return Term(do("div", value, b) if b.axes <= value.axes else do("mul", value, do("div", 1, b)), gates)
        case "pow", 0:
            gates += () if b.op == "const" and b.attrs["value"] else (do("ne", b, 0),)
        case "pow", 1:
            gates += (do("or", do("ne", a, 0), do("lt", b, 0)),)
    return Term(do("mul", value, _slope(graph, op, position, a, b, result)), gates)


def _slope(graph: Graph, op: str, position: int, a: Node, b: Node, result: Node) -> Node:
    do = graph.op
    match op:
        case "mul":
            return a if position else b
        case "div":
            return do("neg", do("div", result, b))
        case "mod":
            return do("neg", do("floordiv", a, b))
        case "pow" if position:
            return do("mul", result, do("log", a))
        case "pow" if b.op == "const":
            return do("mul", b, a if b.attrs["value"] == 2 else do("pow", a, b.attrs["value"] - 1))
        case "pow":
            return do("mul", b, do("pow", a, do("sub", b, 1)))
        case "abs":
            return do("sign", a)
        case "sqrt":
            return do("div", 0.5, result)
        case "rsqrt":
            return do("mul", do("mul", result, -0.5), do("mul", result, result))
        case "exp":
            return result
        case "exp2":
            return do("mul", result, math.log(2))
        case "expm1":
            return do("exp", a)
        case "log":
            return do("div", 1, a)
        case "log2":
            return do("div", 1 / math.log(2), a)
        case "log1p":
            return do("div", 1, do("add", a, 1))
        case "sin":
            return do("cos", a)
        case "cos":
            return do("neg", do("sin", a))
        case "tan":
            return do("add", do("mul", result, result), 1)
        case "atan2":
            square = do("add", do("mul", a, a), do("mul", b, b))
            return graph.where(do("eq", square, 0), 0, do("div", do("neg", a) if position else b, square))
        case "tanh":
            return do("sub", 1, do("mul", result, result))
        case "sigmoid":
            return do("mul", result, do("sub", 1, result))
        case "erf" | "erfc":
            return do("mul", do("exp", do("neg", do("mul", a, a))), (2 if op == "erf" else -2) / math.sqrt(math.pi))
    raise AssertionError(f"{op} has no derivative")


def pull_back_reduction(graph: Graph, node: Node, term: Term) -> Term:
    """The gradient of what a sum, prod, max or min runs over."""
    do, operand, kind, over = graph.op, node.args[0], node.attrs["kind"], node.attrs["over"]
    # A gate left open would wrap the terms of a sum of products, which then could not be tiled.
    value = graph.masked(*term)
    if kind == "sum":
        return Term(value)
    if kind == "prod":
        is_zero = do("eq", operand, 0)
        divisor = graph.where(is_zero, 1, operand)
        zeros = graph.where(is_zero, 1, 0)
        others = do("div", graph.reduce("prod", divisor, over), divisor)
        return Term(do("mul", value, others), (do("eq", graph.reduce("sum", zeros, over), zeros),))
    # Comparing with the extreme itself could miss it: the operand may round differently where it is computed again.
    return Term(value, (do("eq", graph.reduce(f"arg{kind}", operand, over), graph.flat_index(over)),))
