"""Cleans up a finished body, by sharing equal nodes and dropping unused ones, and finds how it uses its arguments."""

from __future__ import annotations

from collections.abc import Hashable

from kgen.ir import tensor as ir
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.tensor import LOOPS, Tensor, written_tensors


def refresh_axes(body: Block) -> None:
    """Gives each node the axes that follow from its arguments, after some have lost theirs."""
    for node in walk(body):
        node.axes = ir.axes_of(node)


def share_equal_nodes(body: Block) -> None:
    """Replaces each node by an equal earlier one. A load is shared only if no store to its tensor can come between."""
    same: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}
    versions: dict[Tensor, int] = {}

    def key_of(node: Node) -> Hashable:
        match node.op:
            case "const":
                return node.type, repr(node.attrs["value"])
            case "load":
                return node.attrs["tensor"], versions.get(node.attrs["tensor"]), node.args
            case "assert":
                return node.args[0]
            case "scan" if node.attrs["kind"]:
                pass
            case "store" | "report" | "span" | "scan" | "range" | "tiles" | "while":
                return None
        return node.op, node.type, node.args, *node.attrs.values()

    def visit(block: Block) -> None:
        kept, known_outside = [], len(known)
        for node in block.nodes:
            node.args = tuple([same.get(arg, arg) for arg in node.args])
            key = key_of(node)
            first = node if key is None else known.setdefault(key, node)
            if first is not node:
                same[node], first.name = first, first.name or node.name
                continue
            kept.append(node)
            if node.op == "store" or node.block:
                for tensor in written_tensors(walk(node.block)) if node.block else [node.attrs["tensor"]]:
                    versions[tensor] = versions.get(tensor, 0) + 1
            if node.block:
                visit(node.block)
        block.nodes, block.results = kept, tuple(same.get(node, node) for node in block.results)
        while len(known) > known_outside:
            known.popitem()

    visit(body)


def _carriers(body: Block) -> dict[Node, tuple[Node, ...]]:
    """For each carried parameter, and each result of a loop, the nodes that its value comes from."""
    feeds: dict[Node, tuple[Node, ...]] = {}
    for node in walk(body):
        if node.op in LOOPS:
            for param, *values in zip(ir.carried(node), ir.initial_values(node), ir.next_values(node), strict=True):
                feeds[param] = tuple(values)
        elif node.op == "result" and node.args[0].op in LOOPS:
            feeds[node] = node.args[0], ir.carried(node.args[0])[node.attrs["position"]]
    return feeds


def _bounds(loop: Node) -> tuple[Node, ...]:
    """The arguments of a loop that are not its initial values."""
    return loop.args[: len(loop.args) - len(ir.carried(loop))]


def _condition(loop: Node) -> tuple[Node, ...]:
    """The results of a loop's block that are not its next values."""
    return loop.body.results[:1] if loop.op == "while" else ()


def _reach(roots: list[Node], feeds: dict[Node, tuple[Node, ...]]) -> set[Node]:
    """The roots and all that they come from. `feeds` stands in for the arguments of the nodes that it has."""
    found = set(roots)
    while roots:
        node = roots.pop()
        for source in feeds[node] if node in feeds else node.args + (node.block.results if node.block else ()):
            if source not in found:
                found.add(source)
                roots.append(source)
    return found


def remove_unneeded(body: Block) -> None:
    """Drops the nodes that no effect needs, and unused carried values too, which would give loops needless axes."""
    feeds, roots = _carriers(body), []
    for node in walk(body):
        if node.op in LOOPS:
            feeds[node] = _bounds(node) + _condition(node)
        if ir.has_effect(node) or (node.block and any(map(ir.has_effect, walk(node.block)))):
            roots.append(node)
    live = _reach(roots, feeds)
    fetched = {node.args[0] for node in live if node.op == "result"}
    positions: dict[Node, dict[int, int]] = {}

    def sweep(block: Block) -> None:
        block.nodes = [node for node in block.nodes if node in live]
        for node in block.nodes:
            if node.op in LOOPS:
                params, first, following = ir.carried(node), ir.initial_values(node), ir.next_values(node)
                kept = [n for n, param in enumerate(params) if param in live]
                positions[node] = {old: new for new, old in enumerate(kept)}
                counter = () if node.op == "while" else node.body.params[:1]
                node.args = (*_bounds(node), *(first[n] for n in kept))
                node.body.params = (*counter, *(params[n] for n in kept))
                node.body.results = (*_condition(node), *(following[n] for n in kept))
                node.axes = ir.axes_of(node)
            elif node.op == "result" and node.args[0] in positions:
                node.attrs["position"] = positions[node.args[0]][node.attrs["position"]]
            elif node.op == "store" and node not in fetched:
                node.attrs.pop("fetches", None)
            if node.block:
                sweep(node.block)

    sweep(body)


def index_only_tensors(body: Block) -> set[Tensor]:
    """The tensors that are only read, and whose elements are used only in indices and loop bounds."""
    feeds, loads = _carriers(body), []
    roots: list[Node] = []
    for node in walk(body):
        if node.op == "store":
            roots += node.args[len(ir.indices(node)) :] if node.attrs["mode"] == "compare" else ir.stored(node)
        elif node.op == "report":
            roots += node.args
        elif node.op == "load":
            loads.append(node)
            feeds[node] = node.args[-1:] if ir.fill_of(node) else ()
        elif node.op in LOOPS:
            feeds[node] = _condition(node)
    as_data = _reach(roots, feeds)
    loaded = {node.attrs["tensor"] for node in loads}
    return loaded - {node.attrs["tensor"] for node in loads if node in as_data} - written_tensors(walk(body))
