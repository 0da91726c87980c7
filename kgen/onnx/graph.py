"""An ONNX model as plain objects. A value is known by its name, which is unique among all of a model's graphs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kgen.arrays.conversion import Host
from kgen.ir.types import DType


class TensorInfo(NamedTuple):
    """An input or an output of a model."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """Each extent is a number, a name, or None where the file gives neither. None if it does not give the rank."""


@dataclass(eq=False, slots=True)
class OnnxNode:
    """One use of an operator. An optional input or output that is left out has the name ""."""

    op: str
    """The operator, after its domain and a dot unless that is ONNX's own: "Add", "com.microsoft.MatMulNBits"."""
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Python numbers, strings and lists of them, NumPy arrays, and graphs."""
    name: str = ""
    opset: int = 0
    """The version of its domain that the model uses."""
    original: list[OnnxNode] = field(default_factory=list)
    """For a node that stands for a pattern: the nodes of that pattern, which run where its shapes do not suit."""

    def __str__(self) -> str:
        return f"the {printable(self.op)} node {self.name or self.outputs[0]!r}"

    def subgraphs(self) -> list[OnnxGraph]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]

    def reads(self) -> list[str]:
        """Every value that the node needs from the graph around it, for its subgraphs and original nodes too."""
        names = [name for name in self.inputs if name]
        for graph in (*self.subgraphs(), OnnxGraph([], self.original, [])):
            names += graph.free_names()
        return names


@dataclass(eq=False, slots=True)
class OnnxGraph:
    """Nodes in an order in which they can run: the model's own, or the body of a branch or a loop."""

    inputs: list[str]
    nodes: list[OnnxNode]
    outputs: list[str]

    def walk(self) -> Iterator[OnnxNode]:
        """Every node at any depth, each after the nodes inside it."""
        for node in self.nodes:
            yield from node.original
            for graph in node.subgraphs():
                yield from graph.walk()
            yield node

    def free_names(self) -> list[str]:
        """The values that it reads and does not define: constants, and those of the graphs around it."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [name for node in self.nodes for name in node.reads()] + self.outputs
        return [name for name in dict.fromkeys(read) if name not in defined]


@dataclass(eq=False, slots=True)
class Network:
    """A whole model as its file gives it: the graph, the constants, and the inputs and outputs."""

    graph: OnnxGraph
    constants: dict[str, Host]
    """The initialisers and Constant nodes of every graph, in the file's own types."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    doc: str = ""
    problems: list[str] = field(default_factory=list)
    """Descriptions of what the file uses and kgen lacks, such as a type."""
    wide: set[str] = field(default_factory=set)
    """The inputs and outputs that have a type of 64 bits in the file."""


def printable(text: str) -> str:
    """Makes text from a file safe for a message. It is quoted if it holds what a terminal might act on."""
    return text if text.isprintable() else repr(text)
