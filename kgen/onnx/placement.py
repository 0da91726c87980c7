"""Decides what lives on the host and what on the device, so that no shape is ever read back.

A *setting* is an input that an operator needs as Python numbers, such as the shape of a Reshape or the axes of a sum.

A node runs on the host if NumPy can do its work and its inputs are there. That covers the arithmetic which exporters
write between a Shape and a Reshape. A generator such as Range does so only if some setting depends on its result, since
otherwise it is making data.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.onnx.graph import Network, OnnxNode
from kgen.onnx.operators import OPERATORS

SMALL_SIZE = 64
"""A constant with at most this many elements may take part in shape arithmetic, and is kept on the host too."""
_SHAPE_QUERIES = ("Shape", "Size", "SequenceLength")
"""These give a host value wherever their input is."""


@dataclass(frozen=True, slots=True)
class ValuePlacement:
    """Where a graph's values are needed and kept, as sets of their names."""

    settings: set[str]
    """The values that some setting depends on, such as a shape, an axis or the condition of a branch."""
    host: set[str]
    """The values that are on the host in every call."""
    weights: list[str]
    """The constants that some node needs on the device."""


def place_values(network: Network) -> ValuePlacement:
    """Finds the settings, going back from their uses, and then what can be computed on the host, going forward."""
    nodes = list(network.graph.walk())
    settings: set[str] = set()
    for node in reversed(nodes):
        settings.update(_settings_of(node, is_needed=not settings.isdisjoint(node.outputs)))
    host = {name for name, value in network.constants.items() if value.size <= SMALL_SIZE or name in settings}
    for info in network.inputs:
        if info.name in settings and info.shape is not None and len(info.shape) <= 1:
            host.add(info.name)
    on_device = set(network.graph.outputs)
    for node in nodes:
        operator = OPERATORS[node.op]
        data = [name for place, name in enumerate(node.inputs) if name and not operator.is_setting(place)]
        if node.op in _SHAPE_QUERIES or (may_run_on_host(node, settings) and host.issuperset(data)):
            host.update(node.outputs)
        else:
            on_device.update(data)
        on_device.update(name for graph in node.subgraphs() for name in graph.outputs)
    # A single number is passed to the ops as a number.
    weights = [
        name for name, value in network.constants.items() if value.size > 1 and (name in on_device or name not in host)
    ]
    return ValuePlacement(settings, host, weights)


def may_run_on_host(node: OnnxNode, settings: set[str]) -> bool:
    """Whether a node runs on the host when its inputs are there."""
    operator = OPERATORS[node.op]
    return operator.runs_on_host and not (operator.is_generator and settings.isdisjoint(node.outputs))


def _settings_of(node: OnnxNode, is_needed: bool) -> Iterator[str]:
    """Yields the values that a node wants on the host.

    `is_needed` says that a setting depends on one of its outputs.
    """
    operator = OPERATORS[node.op]
    wants_all = is_needed and operator.runs_on_host and node.op not in _SHAPE_QUERIES
    yield from (name for place, name in enumerate(node.inputs) if name and (wants_all or operator.is_setting(place)))
    if is_needed:
        yield from (name for graph in node.subgraphs() for name in graph.outputs)
