"""Finds when each value of a function dies, and which values must be held or copied, before the function runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.tensor import Tensor, written_tensors
from kgen.runtime.oracle.reports import rounded_value

Step = tuple[Node, list[Node]]
"""A node, and the values that are dead once it has run."""


@dataclass(slots=True)
class Liveness:
    """What `analyse` finds of a function's body."""

    steps: dict[Block, list[Step]]
    """The order to run each block in. In that of a `while`, the nodes that its condition needs come first."""
    condition_steps: dict[Block, int]
    """How many steps of a `while` come before its condition is known."""
    shared: set[Node]
    """Values that are used more than once, or from inside a loop."""
    overwritten: set[Node]
    """Loads that a store to their tensor may follow."""


def analyse(body: Block) -> Liveness:
    """Analyses a function's body, with the blocks inside it."""
    found = Liveness({}, {}, set(), set())
    _visit(body, False, found)
    stored: set[Tensor] = set()
    for top in reversed(body.nodes):
        nodes = [top, *(walk(top.block) if top.block else ())]
        stored |= written_tensors(nodes)
        found.overwritten.update(node for node in nodes if node.op == "load" and node.attrs["tensor"] in stored)
    return found


def _visit(block: Block, has_condition: bool, found: Liveness) -> set[Node]:
    """Adds one block's steps to `found`, and gives the nodes outside the block that it reads."""
    reads: dict[Node, set[Node]] = {}
    for node in block.nodes:
        captured = _visit(node.block, node.op == "while", found) if node.block else set()
        found.shared |= captured
        reads[node] = captured.union(node.args)
        if node.op == "store" and (exact := rounded_value(node)):
            reads[node].add(exact)
    order = block.nodes
    if has_condition:
        needed = {block.results[0]}
        for node in reversed(order):
            if node in needed:
                needed |= reads[node]
        order = sorted(order, key=lambda node: node not in needed)
        found.condition_steps[block] = sum(node in needed for node in order)
    uses = Counter(arg for node in order for arg in reads[node]) + Counter(block.results)
    found.shared.update(node for node, count in uses.items() if count > 1)
    live, steps = set(block.results), []
    for node in reversed(order):
        steps.append((node, [value for value in (node, *reads[node]) if value in reads and value not in live]))
        live |= reads[node]
    found.steps[block] = steps[::-1]
    return set(uses) - set(reads) - set(block.params)
