"""Runs a graph, one node after another."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from kgen.arrays.array import Array
from kgen.errors import Error, ShapeError
from kgen.interrupts import ignoring_float_errors, is_from_signal_handler
from kgen.ir.types import DType
from kgen.onnx.graph import OnnxGraph, OnnxNode
from kgen.onnx.magnitudes import Magnitudes
from kgen.onnx.operators import OPERATORS
from kgen.onnx.overflow import checked
from kgen.onnx.placement import may_run_on_host
from kgen.onnx.ratios import Ratios
from kgen.onnx.values import as_setting, as_tensor, cast, is_host, on_device

Scope = MutableMapping[str, Any]
"""Values by name."""

_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What Python and NumPy raise when an operator is given values that it is not defined for."""


class _Facts(NamedTuple):
    """What the host knows, in one call, of values that are on the device."""

    magnitudes: Magnitudes
    ratios: Ratios


class GraphInterpreter:
    """Runs a model's graphs on its constants, by calling each node's operator."""

    def __init__(
        self,
        graph: OnnxGraph,
        host: Mapping[str, Any],
        weights: Mapping[str, Array],
        halved: Mapping[str, DType],
        settings: set[str],
        may_overflow: set[OnnxNode],
    ) -> None:
        """A constant may be in both `host` and `weights`. `halved` has the file's type for each narrowed weight."""
        self._graph, self._weights, self._halved, self._settings = graph, weights, halved, settings
        self._may_overflow = may_overflow
        self._constants = {**weights, **host}
        self._last_uses: dict[OnnxNode, list[str]] = {}
        """For each node, the values of its graph that nothing after it reads."""
        for each in (graph, *(subgraph for node in graph.walk() for subgraph in node.subgraphs())):
            self._last_uses |= _last_uses(each)

    def run(self, inputs: Sequence[Any]) -> list[Array]:
        """Gives the model's outputs, on the default device."""
        outputs = self._run_graph(self._graph, self._constants, _Facts(Magnitudes(), Ratios()), *inputs)
        return [self._on_device(name, value) for name, value in zip(self._graph.outputs, outputs, strict=True)]

    def _run_graph(self, graph: OnnxGraph, outer: Scope, facts: _Facts, *inputs: Any) -> list[Any]:
        own = dict(zip(graph.inputs, inputs, strict=True))
        scope = ChainMap(own, outer)
        for node in graph.nodes:
            self._run_node(node, scope, facts)
            for name in self._last_uses[node]:
                del own[name]
        return [self._widened(name, scope[name]) for name in graph.outputs]

    def _run_node(self, node: OnnxNode, scope: Scope, facts: _Facts) -> None:
        """Adds a node's outputs to `scope`. It runs on the host if it can, and else on the device."""
        operator = OPERATORS[node.op]
        inputs = [scope[name] if name else None for name in node.inputs]
        data = [place for place, value in enumerate(inputs) if value is not None and not operator.is_setting(place)]
        results = None
        if all(is_host(inputs[place]) for place in data) and may_run_on_host(node, self._settings):
            results = run_on_host(node, inputs)
        if results is None:
            results = self._run_on_device(node, inputs, data, scope, facts)
        if results is None:
            # The node stands for a pattern, and its operator does not take these shapes.
            inner = ChainMap[str, Any]({}, scope)
            for original in node.original:
                self._run_node(original, inner, facts)
            results = [inner[name] for name in node.outputs]
        elif operator.takes_halves and (halved := [name for name in node.inputs if name in self._halved]):
            results = [cast(results[0], self._halved[halved[0]]), *results[1:]]
        scope.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)

    def _run_on_device(
        self, node: OnnxNode, inputs: list[Any], data: list[int], scope: Scope, facts: _Facts
    ) -> list[Any] | None:
        """Gives a node's results, or None if its operator declines. `data` has the places that are no settings."""
        operands = inputs.copy()
        for place in data:
            operands[place] = self._operand(node, place, inputs[place])
        bodies = {
            key: functools.partial(self._run_graph, value, scope, facts)
            for key, value in node.attributes.items()
            if isinstance(value, OnnxGraph)
        }
        results = _call(node, operands, bodies | {"on_host": False})
        if results and not facts.magnitudes.note(node, inputs, results[0]) and node in self._may_overflow:
            results[0] = checked(node, operands, results[0], lambda floats: _call(node, floats, {}))
        if results and node.outputs[0] in self._settings:
            results[0] = facts.ratios.follow(node, inputs, results[0])
        return results

    def _operand(self, node: OnnxNode, place: int, value: Any) -> Any:
        """Gives an input of a node that runs on the device, in the form that its operator takes."""
        operator, name = OPERATORS[node.op], node.inputs[place]
        if is_host(value) and operator.stays_on_host(place, value):
            return value
        if operator.takes_halves and name in self._halved:
            return self._weights[name]
        try:
            return self._on_device(name, value)
        except Error as error:
            raise _located(error, node) from None

    def _on_device(self, name: str, value: Any) -> Any:
        return self._widened(name, self._weights[name]) if name in self._weights else on_device(value)

    def _widened(self, name: str, value: Any) -> Any:
        """Gives a value in the type that the file gives it, if it is a weight that was narrowed."""
        return cast(value, self._halved[name]) if name in self._halved and not is_host(value) else value


@ignoring_float_errors
def run_on_host(node: OnnxNode, inputs: Sequence[Any]) -> list[Any] | None:
    """Runs a node whose inputs are on the host. It gives None if the node turns out to need the device."""
    return _call(node, inputs, {"on_host": True})


def _call(node: OnnxNode, inputs: Sequence[Any], extras: dict[str, Any]) -> list[Any] | None:
    """Calls a node's operator, and gives its results, or None if it declined. Errors name the node."""
    operator = OPERATORS[node.op]
    offered = {"opset": node.opset, "outputs": len(node.outputs), **extras}
    keywords = node.attributes | {key: value for key, value in offered.items() if key in operator.keywords}
    try:
        arguments = [
            as_setting(value) if value is not None and operator.is_setting(place) else value
            for place, value in enumerate(inputs)
        ]
        results = operator.function(*arguments, **keywords)
    except Error as error:
        raise _located(error, node) from None
    except _MISFITS as error:
        if is_from_signal_handler(error):
            raise
        shapes = ", ".join(str(list(value.shape)) for value in inputs if hasattr(value, "shape"))
        raise ShapeError(f"{node} does not fit its inputs, of the shapes {shapes}: {error}") from error
    if results is NotImplemented:
        return None
    results = results if isinstance(results, tuple) else (results,)
    if len(results) < len(node.outputs):
        raise ShapeError(f"{node} has {len(node.outputs)} outputs, but gives {len(results)}")
    return [as_tensor(result) for result in results]


def _located(error: Error, node: OnnxNode) -> Error:
    error.message = f"in {node}: {error.message}"
    return error


def _last_uses(graph: OnnxGraph) -> dict[OnnxNode, list[str]]:
    """Gives, for each node, the values that nothing reads after it. To drop them frees their memory for later nodes."""
    last: dict[str, OnnxNode] = {}
    for node in graph.nodes:
        last.update((name, node) for name in node.reads() if name in last)
        last.update((name, node) for name in node.outputs if name)
    uses: dict[OnnxNode, list[str]] = {node: [] for node in graph.nodes}
    for name, node in last.items():
        if name not in graph.outputs:
            uses[node].append(name)
    return uses
