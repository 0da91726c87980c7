"""Finds all that a model needs and kgen lacks, so that loading names it in one error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from kgen.errors import CompileError
from kgen.onnx.graph import Network, OnnxNode, printable
from kgen.onnx.operators import OPERATORS
from kgen.onnx.values import type_problem

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
"""The attributes that hold one of ONNX's type numbers, where 0 means that it is not given."""


def require_support(name: str, network: Network) -> None:
    """Raises a CompileError that lists all that a model needs and kgen lacks, if there is any."""
    problems = Counter(network.problems)
    for node in network.graph.walk():
        problems.update(_problems(node))
    if problems:
        lines = [problem if count == 1 else f"{problem} ({count} times)" for problem, count in sorted(problems.items())]
        message = "\n  ".join([f"{name} needs what kgen does not support:", *lines])
        raise CompileError(message, remedy="Nothing falls back to the CPU. docs/onnx.md lists the operators.")


def _problems(node: OnnxNode) -> Iterator[str]:
    """Yields a description of each thing that a node needs and its operator lacks."""
    op, operator = printable(node.op), OPERATORS.get(node.op)
    if operator is None or node.op.startswith("kgen."):
        yield f"the operator {op}"
        return
    given = [operator.input_name(place) for place, name in enumerate(node.inputs) if name]
    if None in given:
        yield f"{op} with {len(node.inputs)} inputs"
    yield from (f"{op} with {name}" for name in given if name in operator.refused)
    yield from (f"{op} with no {name}" for name in operator.required if name not in (*given, *node.attributes))
    most = len(node.outputs) if operator.most_outputs is None else operator.most_outputs
    for place, name in enumerate(node.outputs):
        if name and (place >= most or place in operator.absent_outputs):
            yield f"{op} with its output number {place + 1}"
    if node.opset < operator.oldest_opset:
        yield f"{op} of opset {node.opset}"
    for key, value in node.attributes.items():
        if key not in operator.parameters or key in given:
            yield f"{op} with the attribute {printable(key)}"
        elif key in operator.choices:
            values = value if isinstance(value, list) else [value]
            yield from (f"{op} with {key}={each!r}" for each in values if each not in operator.choices[key])
        elif key in _TYPE_ATTRIBUTES and value and (problem := type_problem(value)):
            yield f"{problem} in {op}"
