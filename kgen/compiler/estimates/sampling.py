"""Works out the addresses and conditions of one workgroup, with all of its threads side by side in NumPy arrays.

The contents of buffers are not known here. A loaded number is taken to be a hash of its address, so that equal
addresses give equal numbers and all others look random. That makes `table[ids[i], j]` scattered along `i` and
contiguous along `j`, as it usually is. A condition on such a number is unknown.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.types import DType, boolean, f32

Lanes = NDArray[Any]
"""A value for each sampled round of the innermost loop, then for each thread. Either dimension may be broadcast."""


def _divide(a: Lanes, b: Lanes) -> Any:
    return a / b if a.dtype.kind == "f" else a // np.maximum(b, 1)


_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "div": _divide,
    "rem": lambda a, b: a % np.maximum(b, 1), "fma": lambda a, b, c: a * b + c,
    "min": np.minimum, "max": np.maximum, "abs": np.abs, "floor": np.floor, "round": np.rint,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "shl": operator.lshift, "shr": operator.rshift, "select": np.where,
}  # fmt: skip
_KINDS = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}


def _scramble(lanes: Lanes) -> Lanes:
    """Knuth's multiplicative hash, cut to 24 bits."""
    scrambled: Lanes = (lanes.astype(np.int64) + 1) * 2654435761 >> 8 & 0xFFFFFF
    return scrambled


def address_and_control_nodes(body: Block) -> set[Node]:
    """The nodes that some address, guard, branch or loop bound is computed from."""
    needed: set[Node] = set()
    for node in reversed(list(walk(body))):
        if node in needed or node.op in ("load", "matrix_load", "if", "for"):
            needed.update(node.args)
        elif "buffer" in node.attrs:
            needed.add(node.args[0])
    return needed


class Sample:
    """The values of nodes in one workgroup.

    `guesses` has values for the nodes that cannot be worked out, such as the workgroup's number.
    """

    def __init__(self, threads: int, uniforms: Mapping[str, int], guesses: Mapping[Node, float]) -> None:
        self._threads, self._uniforms, self._guesses = np.arange(threads)[None], uniforms, guesses
        self.values: dict[Node, Lanes] = {}
        self.from_data: set[Node] = set()
        """The nodes that depend on what was loaded or on a variable, whose values are therefore made up."""

    def condition(self, node: Node) -> Lanes | None:
        """The value of a condition, or None if it is unknown."""
        return None if node in self.from_data else self.values[node]

    def evaluate(self, node: Node) -> None:
        """Gives a value to a node whose arguments have theirs."""
        if node.op in ("const", "uniform", "builtin") or node in self._guesses:
            self.values[node] = self._leaf(node)
        elif self.from_data.isdisjoint(node.args) and (node.op in _OPS or self._is_conversion(node)):
            self.values[node] = self._computed(node)
        elif self._is_guard_on_data(node):
            # An unknown guard is taken to hold.
            self.values[node] = next(self.values[arg] for arg in node.args if arg not in self.from_data)
        else:
            self.from_data.add(node)
            self.values[node] = self._made_up(node)

    def _is_guard_on_data(self, node: Node) -> bool:
        """Whether a node joins a known condition to one on data. That two data are equal is no such guard."""
        unknown = [arg for arg in node.args if arg in self.from_data]
        if node.op != "and" or node.type != boolean or len(unknown) != 1:
            return False
        return not (unknown[0].op == "eq" and self.from_data.issuperset(unknown[0].args))

    def _leaf(self, node: Node) -> Lanes:
        """The value of a constant, a uniform, a builtin, or a node that has a guess."""
        if node.op == "builtin" and node.attrs["name"] in ("thread", "lane"):
            return self._threads
        if node.op == "const":
            number = node.attrs["value"]
        else:
            number = self._uniforms.get(node.attrs["name"], 1) if node.op == "uniform" else self._guesses.get(node, 0)
        return np.array([[number]], _KINDS[node.dtype.kind])

    def _computed(self, node: Node) -> Lanes:
        operands = [self.values[arg] for arg in node.args]
        lanes: Lanes = _OPS[node.op](*operands) if node.op in _OPS else operands[0]
        return lanes.astype(_KINDS[node.dtype.kind], copy=False)

    @staticmethod
    def _is_conversion(node: Node) -> bool:
        return node.op == "convert" or (node.op == "bitcast" and f32 not in (node.type, node.args[0].type))

    def _made_up(self, node: Node) -> Lanes:
        """Invents a value for a node that depends on data. Only its pattern across threads matters."""
        kind = _KINDS[node.type.kind] if isinstance(node.type, DType) else np.int64
        if node.op in ("get", "var") or not node.args:
            lanes = _scramble(self._threads)
        elif node.op == "load":
            lanes = _scramble(self.values[node.args[0]])
        elif node.op in ("min", "max", "select"):
            # A clamp or a mask seldom changes an index, so the result is the operand that came from data.
            arms = node.args[-2:]
            lanes = self.values[next((arm for arm in arms if arm in self.from_data), arms[0])]
        elif node.op in _OPS:
            lanes = self._computed(node)
        else:
            lanes = self.values[node.args[0]]
        return lanes.astype(kind, copy=False)
