"""Recognises attention, norms, GELU and other functions that an exporter wrote out as many nodes.

A pattern's last node is replaced by one of the operators in `operators/fused.py`, and the rest fall away unless
something else uses them. Shapes are not known here, so the new node keeps the ones that it stands for, and they run
in a call whose shapes the op does not take.

A pattern is written as nested tuples, such as `("Mul", "x", ("Sigmoid", "x"))`:

"x"              any value, and the same one wherever that word appears
0.5              a constant of one element, with that value
("Op", *inputs)  the output of such a node. Add and Mul match their inputs in either order
[a, b]           either pattern
None             anything
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kgen.onnx.graph import Network, OnnxGraph, OnnxNode
from kgen.onnx.operators.fused import ScoreStep
from kgen.onnx.values import as_setting, device_type, dtype_of, only

Pattern = Any

_COMMUTATIVE = ("Add", "Mul")
_CONSTANT_TOLERANCE = 1e-6
"""How far a constant may be from the pattern's number, relatively, once that is rounded to the constant's type."""
_SCORE_STEPS = ("Add", "Mul", "Div", "Where", "Cast", "Reshape", "Max")
"""The operators that may lie between attention's first product and its softmax."""
_MOST_SCORE_STEPS = 8


def _product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    """Three factors, multiplied in any order."""
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


def _square(x: Pattern) -> Pattern:
    return [("Pow", x, 2), ("Mul", x, x)]


def _mean(x: Pattern) -> Pattern:
    """A ReduceMean, whose axes are an attribute in older opsets and an input in newer ones."""
    return [("ReduceMean", x), ("ReduceMean", x, None)]


_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBIC_TERM, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)
_CUBE = [("Pow", "x", 3), ("Mul", "x", _square("x"))]
_TANH = ("Tanh", [
    ("Mul", _TANH_SCALE, ("Add", "x", ("Mul", _CUBIC_TERM, _CUBE))),
    _product("x", _TANH_SCALE, ("Add", 1, [*_product(_CUBIC_TERM, "x", "x"), ("Mul", _CUBIC_TERM, _square("x"))])),
])  # fmt: skip
_GELUS = {"none": _product("x", 0.5, ("Add", 1, _ERF)), "tanh": _product("x", 0.5, ("Add", 1, _TANH))}


def _normalised(x: Pattern) -> Pattern:
    """`x` over the root of its mean square."""
    variance = ("Add", _mean(_square(x)), "epsilon")
    root = ("Sqrt", variance)
    return [("Div", x, root), ("Mul", x, [("Reciprocal", root), ("Div", 1, root), ("Pow", variance, -0.5)])]


def _with_affine(core: Pattern) -> list[Pattern]:
    """A norm with both a weight and a bias, with a weight, and bare."""
    return [("Add", ("Mul", core, "weight"), "bias"), ("Mul", core, "weight"), core]


_LAYER_NORMS = _with_affine(_normalised(("Sub", "x", _mean("x"))))
_RMS_NORMS = _with_affine(_normalised("x"))[1:]
_LINEAR = ("Add", ("MatMul", "x", "weight"), "bias")
_SLOPE_ANGLE = ("Atan", ("Div", "y", "x"))
_LEFT_ANGLE = ("Where", ("Greater", "y", 0), ("Add", _SLOPE_ANGLE, math.pi), ("Sub", _SLOPE_ANGLE, math.pi))
_ATAN2 = ("Where", ("Less", "x", 0), _LEFT_ANGLE, _SLOPE_ANGLE)
_WITHOUT_NAN = ("Where", ("IsNaN", "x"), 0, "x")


class _Match(NamedTuple):
    """The value that each word of a pattern stands for, and the nodes that it covers."""

    values: dict[str, str]
    nodes: tuple[OnnxNode, ...]


def recognise(network: Network, host: set[str]) -> None:
    """Replaces patterns in a simplified model. `host` has the names of the values that are on the host."""
    graphs = [network.graph, *(graph for node in network.graph.walk() for graph in node.subgraphs())]
    for graph in graphs:
        recogniser = _Recogniser(network, graph, host)
        graph.nodes = [recogniser.replacement(node) or node for node in graph.nodes]


class _Recogniser:
    """Finds the patterns in one graph."""

    def __init__(self, network: Network, graph: OnnxGraph, host: set[str]) -> None:
        self._constants, self._host = network.constants, host
        self._producers = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1}
        self._places = {node: place for place, node in enumerate(graph.nodes)}

    def replacement(self, node: OnnxNode) -> OnnxNode | None:
        """The fused node for the pattern that ends at `node`, if there is one."""
        if node.outputs[0] in self._host:
            return None
        if node.op == "MatMul":
            return self._attention(node)
        if node.op == "Where":
            return self._atan2(node)
        if node.op in ("Add", "Mul", "Div"):
            return self._norm(node) or self._gelu(node) or self._linear(node)
        return None

    def _fused(self, op: str, inputs: list[str], nodes: Sequence[OnnxNode], **attributes: Any) -> OnnxNode:
        """Makes the node that takes the place of `nodes`."""
        original = sorted(set(nodes), key=lambda node: self._places[node])
        return OnnxNode(f"kgen.{op}", inputs, original[-1].outputs, attributes, original[-1].name, original=original)

    def _gelu(self, last: OnnxNode) -> OnnxNode | None:
        for approximate, pattern in _GELUS.items():
            for values, nodes in self._matches(pattern, last.outputs[0]):
                return self._fused("Gelu", [values["x"]], nodes, approximate=approximate)
        return None

    def _atan2(self, last: OnnxNode) -> OnnxNode | None:
        for values, nodes in self._matches(_ATAN2, last.outputs[0]):
            return self._fused("Atan2", [values["y"], values["x"]], nodes)
        return None

    def _linear(self, last: OnnxNode) -> OnnxNode | None:
        for values, nodes in self._matches(_LINEAR, last.outputs[0]):
            if self._rank(values["weight"]) == 2 and self._rank(values["bias"]) == 1:
                return self._fused("Linear", [values["x"], values["weight"], values["bias"]], nodes)
        return None

    def _norm(self, last: OnnxNode) -> OnnxNode | None:
        for op, patterns in ("LayerNorm", _LAYER_NORMS), ("RmsNorm", _RMS_NORMS):
            for values, nodes in self._matches(patterns, last.outputs[0]):
                affine = [values[word] for word in ("weight", "bias") if word in values]
                axes = {self._reduced_axis(node) for node in nodes if node.op == "ReduceMean"}
                epsilon = self._number(values["epsilon"])
                if epsilon is not None and None not in axes and all(self._rank(name) == 1 for name in affine):
                    return self._fused(op, [values["x"], *affine], nodes, epsilon=epsilon, axes=list(axes))
        return None

    def _reduced_axis(self, mean: OnnxNode) -> int | None:
        """The axis of a ReduceMean that takes only one, and keeps it."""
        axes = mean.attributes.get("axes")
        if len(mean.inputs) > 1 and mean.inputs[1] in self._constants:
            axes = self._constants[mean.inputs[1]].reshape(-1).tolist()
        return axes[0] if axes and len(axes) == 1 and mean.attributes.get("keepdims", 1) else None

    def _attention(self, last: OnnxNode) -> OnnxNode | None:
        """Finds attention that ends at a product: its left operand is a softmax of another product."""
        nodes = [last]
        softmax = self._producers.get(self._above_weights(last.inputs[0], nodes))
        reshapes = [(node, 0) for node in reversed(nodes) if node.op == "Reshape"]
        if softmax is None or softmax.op != "Softmax":
            return None
        path = self._path_to_product(softmax.inputs[0], _MOST_SCORE_STEPS)
        if path is None:
            return None
        (product, _), *rest = path
        nodes += [softmax, *(node for node, _ in path)]
        operands: list[str] = []
        steps: list[ScoreStep] = []
        queries_and_keys = []
        for name in product.inputs:
            # A number that scales the queries or the keys might as well scale the scores.
            for values, scaling in self._matches(("Mul", "x", "scale"), name):
                if values["scale"] in self._host and values["x"] not in self._host:
                    name = values["x"]
                    nodes += scaling
                    steps.append(ScoreStep("Scale", 0, 1))
                    operands.append(values["scale"])
                    break
            queries_and_keys.append(name)
        for node, place in (*rest, (softmax, 0), *reshapes):
            steps.append(ScoreStep(node.op, place, len(node.inputs) - 1))
            operands += node.inputs[:place] + node.inputs[place + 1 :]
        axis = softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1)
        return self._fused("Attention", [*queries_and_keys, last.inputs[1], *operands], nodes, steps=steps, axis=axis)

    def _above_weights(self, name: str, nodes: list[OnnxNode]) -> str:
        """Follows attention's weights back past casts, reshapes and the zeroing of NaNs, and gives the value there.

        The nodes that it passes are added to `nodes`.
        """
        for values, covered in self._matches([_WITHOUT_NAN, ("Cast", "x"), ("Reshape", "x", None)], name):
            if all(map(_keeps_floats, covered)):
                nodes += covered
                return self._above_weights(values["x"], nodes)
        return name

    def _path_to_product(self, name: str, most_steps: int) -> list[tuple[OnnxNode, int]] | None:
        """Gives the shortest path from a MatMul to a value, as pairs of a node and its input that is on the path."""
        node = self._producers.get(name)
        if node is not None and node.op == "MatMul":
            return [(node, 0)]
        if node is None or node.op not in _SCORE_STEPS or not _keeps_floats(node) or most_steps == 0:
            return None
        # The inputs through which the scores may arrive.
        places = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}.get(node.op, (0,))
        paths = [(self._path_to_product(node.inputs[place], most_steps - 1), place) for place in places]
        return min(([*path, (node, place)] for path, place in paths if path), key=len, default=None)

    def _rank(self, name: str) -> int | None:
        """The rank of a constant, and None for any other value."""
        return self._constants[name].ndim if name in self._constants else None

    def _number(self, name: str) -> float | None:
        """The value of a constant that is one number, and None for any other value."""
        constant = self._constants.get(name)
        return None if constant is None or constant.shape not in ((), (1,)) else float(only(as_setting(constant)))

    def _matches(self, pattern: Pattern, name: str, so_far: _Match | None = None) -> Iterator[_Match]:
        """Yields each way in which a value fits a pattern, and agrees with what has been matched so far."""
        so_far = so_far or _Match({}, ())
        if pattern is None:
            yield so_far
        elif isinstance(pattern, str):
            if so_far.values.get(pattern, name) == name:
                yield _Match(so_far.values | {pattern: name}, so_far.nodes)
        elif isinstance(pattern, list):
            for choice in pattern:
                yield from self._matches(choice, name, so_far)
        elif isinstance(pattern, tuple):
            op, *operands = pattern
            node = self._producers.get(name)
            if node is not None and node.op == op and len(node.inputs) == len(operands):
                for inputs in (node.inputs, node.inputs[::-1]) if op in _COMMUTATIVE else (node.inputs,):
                    yield from self._all_match(operands, inputs, _Match(so_far.values, (*so_far.nodes, node)))
        elif (number := self._number(name)) is not None:
            constant = self._constants[name]
            wanted = float(constant.dtype.type(pattern)) if dtype_of(constant).kind == "f" else pattern
            if math.isclose(number, wanted, rel_tol=_CONSTANT_TOLERANCE):
                yield so_far

    def _all_match(self, patterns: Sequence[Pattern], names: Sequence[str], so_far: _Match) -> Iterator[_Match]:
        if not patterns:
            yield so_far
            return
        for match in self._matches(patterns[0], names[0], so_far):
            yield from self._all_match(patterns[1:], names[1:], match)


def _keeps_floats(node: OnnxNode) -> bool:
    """Whether a node is anything but a cast to a type that is no float."""
    return node.op != "Cast" or device_type(node.attributes["to"]).kind == "f"
