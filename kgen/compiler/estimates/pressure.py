"""Measures a shader's register pressure: the most words that one thread has live at once, in the order written."""

import itertools

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Shader, is_shared
from kgen.ir.types import Fragment, Vector

_ALIASES = frozenset({"get", "extract", "bitcast"})
"""These name registers that exist already."""
_VARYING = frozenset({"var", "load", "shuffle", "exchange", "matrix", "matrix_load"})
_VARYING_BUILTINS = frozenset({"thread", "lane"})
_WORD_BYTES = 4
_RAGGED_WORDS, _CHECK_WORDS = 16, 8
"""What a driver hoists for a tiled loop with loaded bounds, and keeps for the reports of faults. Fitted on Intel."""


def register_pressure(shader: Shader) -> int:
    """Values that a whole workgroup shares are left out, since GPUs keep them in registers of another kind."""
    spans = _LiveSpans()
    spans.add(shader.body, [])
    changes = [0] * (spans.clock + 1)
    for node, start in spans.starts.items():
        changes[start] += words_of(node)
        changes[spans.ends[node]] -= words_of(node)
    has_checks = any(node.op == "fetch" for node in walk(shader.body))
    unseen = (_RAGGED_WORDS if spans.has_ragged_tiles else 0) + (_CHECK_WORDS if has_checks else 0)
    return max(itertools.accumulate(changes)) + unseen


def words_of(node: Node) -> int:
    """The registers of one thread that a value fills."""
    match node.type:
        case None:
            return 0
        case _ if node.op == "select" and all(arg.op == "extract" for arg in node.args[1:]):
            return 2  # It joins the pages of a tensor. A driver keeps both loads until it must wait for them.
        case Fragment(element=element, length=length) | Vector(element=element, width=length):
            return -(-length * element.itemsize // _WORD_BYTES)
        case dtype:
            return max(dtype.itemsize // _WORD_BYTES, 1)  # On Intel, even a condition takes a register.


class _LiveSpans:
    """Numbers the nodes of a shader, and finds where each value that varies among threads starts and ends."""

    def __init__(self) -> None:
        self.clock = 0
        self.starts: dict[Node, int] = {}
        self.ends: dict[Node, int] = {}
        self.has_ragged_tiles = False
        """Whether threads work together in a loop whose bounds were loaded."""
        self._sources: dict[Node, Node] = {}
        """The value whose registers each varying value is in."""

    def add(self, block: Block, loops: list[tuple[int, set[Node]]]) -> None:
        """`loops` has the start of each loop around the block, and the earlier values that it has been seen to use."""
        for node in block.nodes:
            self.clock += 1
            used = [self._sources[arg] for arg in node.args if arg in self._sources]
            for source in used:
                self.ends[source] = self.clock
                next((kept for start, kept in loops if start > self.starts[source]), set()).add(source)
            if node.op == "if":
                self.add(node.body, loops)
            elif node.block:
                self.has_ragged_tiles |= bool(used) and is_shared(node)
                kept: set[Node] = set()
                self.add(node.block, [*loops, (self.clock, kept)])
                self.ends |= dict.fromkeys(kept, self.clock)
            elif used and node.op in _ALIASES:
                self._sources[node] = used[0]
            elif used or node.op in _VARYING or (node.op == "builtin" and node.attrs["name"] in _VARYING_BUILTINS):
                self._sources[node] = node
                self.starts[node] = self.ends[node] = self.clock
