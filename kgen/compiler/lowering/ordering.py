"""Rearranges a finished shader's code in the cases where drivers do that badly themselves."""

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Buffer, has_effect
from kgen.ir.types import i32

_MOST_ROUNDS, _MOST_UNROLLED_NODES = 27, 2048
"""The limits on unrolling. They allow the 27 cells around a point in space, each with a short loop of its own."""
_DRIVERS_ROUNDS = 32
"""The longest loop that Mesa's drivers unroll."""
_TIMELY = frozenset({"load", "get", "var", "shuffle", "matrix_load"})
"""The ops whose results depend on when they run, so that they cannot be moved."""


def unroll_outer_loops(block: Block, guesses: dict[Node, float]) -> None:
    """Unrolls each short counted loop around one that data ends. Drivers unroll only the innermost."""
    nodes: list[Node] = []
    for node in block.nodes:
        if node.block:
            unroll_outer_loops(node.block, guesses)
        rounds = _rounds_to_unroll(node)
        if not rounds:
            nodes.append(node)
        for number in rounds:
            (counter,) = node.body.params
            value = Node("const", counter.type, attrs={"value": number})
            nodes += [value, *_copied(node.body, {counter: value}, guesses)]
    block.nodes = nodes


def _known_rounds(node: Node) -> range:
    """The rounds of a loop that a driver is free to unroll, and none for any other node."""
    if node.op != "for" or node.attrs["rolled"] or any(bound.op != "const" for bound in node.args):
        return range(0)
    return range(node.args[0].attrs["value"], node.args[1].attrs["value"], node.attrs["step"])


def _rounds_to_unroll(loop: Node) -> range:
    if not (rounds := _known_rounds(loop)):
        return rounds
    is_short = len(rounds) <= _MOST_ROUNDS and len(rounds) * len(list(walk(loop.body))) <= _MOST_UNROLLED_NODES
    return rounds if is_short and any(node.op == "loop" for node in loop.body.nodes) else range(0)


def _copied(block: Block, copies: dict[Node, Node], guesses: dict[Node, float]) -> list[Node]:
    """New nodes for those of a block. Each is added to `copies`, and gets the guess of its original."""

    def copy_of(node: Node) -> Node:
        copy = node.copied(copies)
        if node in guesses:
            guesses[copy] = guesses[node]
        if node.block:
            params = tuple(map(copy_of, node.block.params))
            copy.block = Block(_copied(node.block, copies, guesses), params)
        return copy

    return [copy_of(node) for node in block.nodes]


def keep_passes_rolled(body: Block, spare_words: int) -> None:
    """Stops a driver from unrolling a short loop that reads over `spare_words` of what an earlier loop read.

    The driver would unroll both, find the loads equal, and keep a thread's whole part of the row in registers. So the
    loop's length is hidden from it, by adding a zero that it cannot see through.
    """
    for node in body.nodes:
        if node.block:
            keep_passes_rolled(node.block, spare_words)
    seen: set[Buffer] = set()
    for loop in [node for node in body.nodes if 0 < len(_known_rounds(node)) <= _DRIVERS_ROUNDS]:
        buffers = [node.attrs["buffer"] for node in loop.body.nodes if node.op == "load"]
        words = sum(buffer.width for buffer in buffers if buffer in seen) * len(_known_rounds(loop))
        seen.update(buffer for buffer in buffers if buffer.access == "read")
        if words > spare_words:
            zero = Node("builtin", i32, attrs={"name": "group_z"}, name="zero")
            loop.args = loop.args[0], Node("add", i32, (loop.args[1], zero))
            place = body.nodes.index(loop)
            body.nodes[place:place] = zero, loop.args[1]


def delay_arithmetic(block: Block, first: int) -> None:
    """Moves the arithmetic from node `first` of a block on to just before its first use.

    Lowering takes a whole tile through each operation in turn, so several values of each element are live at once.
    Afterwards, each stored vector is finished before the next one is begun.
    """
    waiting: set[Node] = set()
    nodes = block.nodes[:first]
    for node in block.nodes[first:]:
        if not (node.block or has_effect(node) or node.op in _TIMELY):
            waiting.add(node)
            continue
        pending = [node]
        while pending:
            users = (pending[-1], *walk(pending[-1].block or Block()))
            if needed := next((arg for user in users for arg in user.args if arg in waiting), None):
                waiting.remove(needed)
                pending.append(needed)
            else:
                nodes.append(pending.pop())
    block.nodes = nodes
