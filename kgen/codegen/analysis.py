"""Facts about a shader that more than one printer needs."""

from collections.abc import Iterable

from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, boolean, f32

_OPPOSITES = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}


def coherent_buffers(shader: Shader, nodes: Iterable[Node]) -> set[Buffer]:
    """The storage buffers through which threads may pass data across a barrier."""
    if any(node.op == "barrier" and node.attrs.get("storage") for node in nodes):
        return {buffer for buffer in shader.buffers if buffer.access == "write"}
    return set()


def is_outside(buffer: Buffer, index: Node) -> bool:
    """Whether a constant index is out of range. Validators refuse that, even in an access that is never reached."""
    last = buffer.length - 1 if buffer.length else INT_MAX
    return index.op == "const" and not 0 <= index.attrs["value"] <= last


def opposite(condition: Node) -> Node | None:
    """A new comparison that holds exactly where a scalar one does not. None for floats, where NaN may fail both."""
    if condition.op not in _OPPOSITES or condition.type != boolean or condition.args[0].type == f32:
        return None
    args = condition.args if condition.op in ("eq", "ne") else condition.args[::-1]
    return Node(_OPPOSITES[condition.op], boolean, args)


def is_refused(op: str, dtype: DType, right: float) -> bool:
    """Whether validators refuse this constant as a right operand, whatever the left one is."""
    if op in ("shl", "shr"):
        return right >= 8 * dtype.itemsize
    return op in ("div", "rem") and (right == 0 or (dtype.kind == "i" and right < 0))
