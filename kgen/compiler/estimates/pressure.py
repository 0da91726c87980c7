"""Measures a shader's register pressure: the most words that one thread has live at once.

It goes by the order in which the shader is written, although a driver may reorder it. A shader whose pressure is above
`Machine.most_pressure` is likely to spill registers to memory.
"""

import itertools

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Buffer, Shader, is_shared
from kgen.ir.types import Fragment, Vector, divide_up

_ALIASES = frozenset({"get", "extract", "bitcast"})
"""The ops whose results lie in the registers of their operands."""
_VARYING = frozenset({"var", "load", "shuffle", "exchange", "matrix", "matrix_load"})
"""The ops whose results are taken to differ among threads, whatever their operands."""
_VARYING_BUILTINS = frozenset({"thread", "lane"})
_WORD_BYTES = 4
_RAGGED_WORDS = 16
"""The extra registers that a driver takes for a tiled loop whose bounds were loaded. It was fitted on Intel."""
_CHECK_WORDS = 8
"""The extra registers that it takes for a shader that can report a fault. It was fitted on Intel too."""


def register_pressure(shader: Shader) -> int:
    """The most 32-bit registers that one thread of a shader needs at once.

    Values that a whole workgroup shares are left out, since GPUs keep them in registers of another kind.
    """
    ranges = _LiveRanges()
    ranges.add(shader.body, [])
    changes = [0] * (ranges.clock + 1)
    for node, start in ranges.starts.items():
        changes[start] += _words(node)
        changes[ranges.ends[node]] -= _words(node)
    has_checks = any(node.op == "fetch" for node in walk(shader.body))
    unseen = (_RAGGED_WORDS if ranges.has_ragged_tiles else 0) + (_CHECK_WORDS if has_checks else 0)
    return max(itertools.accumulate(changes)) + unseen


def _words(node: Node) -> int:
    """The registers of one thread that a value fills."""
    match node.type:
        case None:
            return 0
        case _ if node.op == "select" and (pages := _pages_behind(node)):
            # Until it must wait for the loads, a driver keeps each page's word, and the condition that picks its item.
            return len(pages) + (len(pages) - 1) // pages[0].width
        case Fragment(element=element, length=length) | Vector(element=element, width=length):
            return divide_up(length * element.itemsize, _WORD_BYTES)
        case dtype:
            return max(dtype.itemsize // _WORD_BYTES, 1)  # On Intel, even a condition takes a register.


def _pages_behind(value: Node) -> list[Buffer]:
    """The pages of a tensor among which a chain of selects picks one loaded word. It is empty for other values."""
    arms = []
    while value.op == "select":
        _, arm, value = value.args
        arms.append(arm)
        if arm.op not in ("extract", "load"):
            return []
    loads = [arm.args[0] if arm.op == "extract" else arm for arm in (*arms, value)]
    pages = [load.attrs["buffer"] for load in loads if load.op == "load"]
    is_one_tensor = len({page.name for page in pages}) == 1
    return pages if is_one_tensor and len(set(pages)) == len(loads) else []


class _LiveRanges:
    """Numbers the nodes of a shader, and finds the range over which each value that varies among threads is live."""

    def __init__(self) -> None:
        self.clock = 0
        self.starts: dict[Node, int] = {}
        self.ends: dict[Node, int] = {}
        self.has_ragged_tiles = False
        """Whether threads work together in a loop whose bounds were loaded."""
        self._sources: dict[Node, Node] = {}
        """The value whose registers each varying value is in."""

    def add(self, block: Block, loops: list[tuple[int, set[Node]]]) -> None:
        """Numbers the nodes of a block, and extends the ranges of the values that they use.

        `loops` has an entry for each loop around the block, outermost first: the number at which the loop starts, and
        the values from before it that it uses. Those stay live until the loop ends, since its next round needs them
        again.
        """
        for node in block.nodes:
            self.clock += 1
            used = [self._sources[arg] for arg in node.args if arg in self._sources]
            for source in used:
                self.ends[source] = self.clock
                for start, outer_values in loops:
                    if start > self.starts[source]:
                        outer_values.add(source)
                        break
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
