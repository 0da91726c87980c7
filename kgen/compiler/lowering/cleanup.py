"""Drops the thread IR that no effect needs, variables that only feed themselves included."""

from kgen.ir.nodes import Block, Node
from kgen.ir.thread import has_effect


def prune(body: Block) -> None:
    parents: dict[Node, Node] = {}
    followers: dict[Node, list[Node]] = {}
    pending: list[Node] = []

    def survey(block: Block, parent: Node | None) -> None:
        for node in block.nodes:
            if parent:
                parents[node] = parent
            if node.op == "set":
                followers.setdefault(node.args[0], []).append(node)
            elif node.op == "break_if" and parent:
                followers.setdefault(parent, []).append(node)
            elif has_effect(node):
                pending.append(node)
            if node.block:
                survey(node.block, node)

    survey(body, None)
    live = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            pending += followers.get(node, ())
            if node in parents:
                pending.append(parents[node])

    def sweep(block: Block) -> None:
        block.nodes = [node for node in block.nodes if node in live]
        for node in block.nodes:
            if node.block:
                sweep(node.block)

    sweep(body)
