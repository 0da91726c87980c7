"""Passes that leave a model with less to do at each call, and in the form that the patterns look for."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from kgen.arrays.conversion import Host
from kgen.onnx.graph import Network, OnnxGraph, OnnxNode
from kgen.onnx.interpreter import run_on_host
from kgen.onnx.operators import OPERATORS
from kgen.onnx.placement import SMALL_SIZE

_FREE_BYTES = 1 << 12
"""Folding may make a constant of this size out of smaller ones. A larger one is left for the device to compute."""


def simplify(network: Network) -> None:
    """Folds constants, drops Identity nodes, and computes equal nodes once. Every operator must be supported."""
    remove_unused(network)
    _Simplifier(network.constants).graph(network.graph)
    remove_unused(network)


def remove_unused(network: Network) -> None:
    """Drops the nodes and constants that no output needs."""
    _remove_unused_nodes(network.graph)
    used = set(network.graph.free_names())
    network.constants = {name: value for name, value in network.constants.items() if name in used}


def _remove_unused_nodes(graph: OnnxGraph) -> None:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            for subgraph in node.subgraphs():
                _remove_unused_nodes(subgraph)
            needed.update(node.reads())
            kept.append(node)
    graph.nodes = kept[::-1]


class _Simplifier:
    """One pass over a model's graphs, in the order in which they run."""

    def __init__(self, constants: dict[str, Host]) -> None:
        self._constants = constants
        self._aliases: dict[str, str] = {}
        """For each value that was found to equal an earlier one, that one's name."""

    def graph(self, graph: OnnxGraph) -> None:
        computed: dict[Hashable, OnnxNode] = {}
        kept = []
        for node in graph.nodes:
            node.inputs = [self._aliases.get(name, name) for name in node.inputs]
            for subgraph in node.subgraphs():
                self.graph(subgraph)
            if node.op == "Identity":
                self._aliases[node.outputs[0]] = node.inputs[0]
            elif node.subgraphs() or OPERATORS[node.op].is_random:
                kept.append(node)
            elif not self._fold(node):
                first = computed.setdefault(self._key(node), node)
                if first is node:
                    kept.append(node)
                else:
                    self._aliases.update(zip(node.outputs, first.outputs, strict=True))
        graph.nodes = kept
        graph.outputs = [self._aliases.get(name, name) for name in graph.outputs]

    def _fold(self, node: OnnxNode) -> bool:
        """Makes constants of a node's outputs, if its inputs are constants and they take no more room than those."""
        if not OPERATORS[node.op].runs_on_host or any(name not in self._constants for name in node.reads()):
            return False
        inputs = [self._constants.get(name) for name in node.inputs]
        results = run_on_host(node, inputs)
        room = max(sum(self._constants[name].nbytes for name in node.reads()), _FREE_BYTES)
        if results is None or not all(isinstance(result, np.ndarray) for result in results):
            return False
        if sum(result.nbytes for result in results) > room:
            return False
        self._constants.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
        return True

    def _key(self, node: OnnxNode) -> Hashable:
        """What two nodes share if they compute the same. Small constants count by their content."""
        inputs = []
        for name in node.inputs:
            is_small = name in self._constants and self._constants[name].size <= SMALL_SIZE
            inputs.append(_content(self._constants[name]) if is_small else name)
        attributes = frozenset((key, _content(value)) for key, value in node.attributes.items())
        return node.op, tuple(inputs), attributes, tuple(map(bool, node.outputs))


def _content(value: Any) -> Hashable:
    return (value.dtype.name, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
