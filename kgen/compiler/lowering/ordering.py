"""Lays out a finished shader's code where drivers do that badly themselves."""

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import has_effect

_MOST_ROUNDS, _MOST_UNROLLED_NODES = 27, 2048
"""Enough for the cells around a point in space, each with a short loop through what it holds."""
_TIMELY = frozenset({"load", "get", "var", "shuffle", "matrix_load"})
"""What these give depends on when they run."""


def unroll_outer_loops(block: Block, guesses: dict[Node, float]) -> None:
    """Unrolls each short counted loop around one that data ends. Drivers unroll only the innermost."""
    nodes: list[Node] = []
    for node in block.nodes:
        if node.block:
            unroll_outer_loops(node.block, guesses)
        if not (rounds := _rounds_to_unroll(node)):
            nodes.append(node)
        for number in rounds:
            (counter,) = node.body.params
            value = Node("const", counter.type, attrs={"value": number})
            nodes += [value, *_copied(node.body, {counter: value}, guesses)]
    block.nodes = nodes


def _rounds_to_unroll(loop: Node) -> range:
    if loop.op != "for" or loop.attrs["rolled"] or any(bound.op != "const" for bound in loop.args):
        return range(0)
    rounds = range(loop.args[0].attrs["value"], loop.args[1].attrs["value"], loop.attrs["step"])
    is_short = len(rounds) <= _MOST_ROUNDS and len(rounds) * len(list(walk(loop.body))) <= _MOST_UNROLLED_NODES
    return rounds if is_short and any(node.op == "loop" for node in loop.body.nodes) else range(0)


def _copied(block: Block, copies: dict[Node, Node], guesses: dict[Node, float]) -> list[Node]:
    """New nodes for those of a block. Each is added to `copies`, and gets the guess of its original."""

    def copy_of(node: Node) -> Node:
        args = tuple(copies.get(arg, arg) for arg in node.args)
        copy = copies[node] = Node(node.op, node.type, args, dict(node.attrs), name=node.name)
        if node in guesses:
            guesses[copy] = guesses[node]
        if node.block:
            params = tuple(map(copy_of, node.block.params))
            copy.block = Block(_copied(node.block, copies, guesses), params)
        return copy

    return [copy_of(node) for node in block.nodes]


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
