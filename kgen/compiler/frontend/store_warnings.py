"""Finds stores whose positions seem to repeat by mistake, and atomics that seem to lack an axis, to warn of them.

These are guesses, and no plan relies on them.
"""

from collections.abc import Iterable, Iterator

from kgen.compiler.frontend.values import NO_AXES, axis_names
from kgen.errors import Source
from kgen.ir.nodes import Axis, Node, all_axes, in_order, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Function, Tensor, carried, indices, initial_values, stored

_DEEPEST = 16
"""An index that is nested deeper than this is taken to be data."""


def may_repeat(store: Node) -> bool:
    """Whether a store seems to write some element more than once, since one of its axes steps through no index."""
    return not store.axes <= NO_AXES.union(*(_stepping_axes(index, _DEEPEST) for index in indices(store)))


def _stepping_axes(index: Node, depth: int) -> frozenset[Axis]:
    """The axes along which an index looks to take each value once, as in `n - i` or `i * n + j`, but not `i + j`."""
    # A parameter with axes is taken to count through an element's own entries, as in a ragged row.
    if index.op in ("index", "param"):
        return index.axes
    moving = [arg for arg in index.args if arg.axes]
    if index.op not in ("add", "sub", "neg", "mul") or not depth:
        return NO_AXES
    if len(moving) == 1:
        return _stepping_axes(moving[0], depth - 1)
    if index.op != "mul" and any(arg.op == "mul" for arg in moving):
        return NO_AXES.union(*(_stepping_axes(arg, depth - 1) for arg in moving))
    return NO_AXES


def shared_local_arrays(function: Function) -> Iterator[tuple[str, Source | None]]:
    """Yields a warning for each tensor that looks meant as a local array, but has no dimension for the elements.

    Such a tensor is made, read and not returned, and all elements of a loop begin by storing at the same position of
    it.
    """
    nodes = list(walk(function.body))
    suspects = {node.attrs["tensor"] for node in nodes if node.op == "load"} & {*function.made} - {*function.returns}
    if not suspects:
        return
    # The values with axes that are the same for all elements in a first round.
    alike: set[Node] = set()

    def is_alike(node: Node) -> bool:
        return not node.axes or node in alike

    for node in nodes:
        if node.op in ("range", "while"):
            starts = zip(carried(node), initial_values(node), strict=True)
            alike.update(param for param, start in starts if is_alike(start))
            alike.update(node.body.params[:1] if node.op == "range" and is_alike(node.args[0]) else ())
        elif node.op in POINTWISE and all(map(is_alike, _sources(node))):
            alike.add(node)
        elif node.op == "store" and node.attrs["mode"] == "set" and node.attrs["tensor"] in suspects:
            varying = [index for index in indices(node) if index.axes]
            if varying and all(map(is_alike, varying)) and _follows_a_loop(varying):
                suspects.remove(tensor := node.attrs["tensor"])
                remedy = local_array_remedy(tensor, node.axes)
                yield f"all elements store at the same positions of {tensor.name}, and any one wins. {remedy}", node.at


def _sources(node: Node) -> tuple[Node, ...]:
    """The operands of a pointwise op, less one that only chooses between the others."""
    return node.args[1:] if node.op == "where" else node.args


def _follows_a_loop(values: list[Node]) -> bool:
    """Whether some of these are computed from a loop's own variables, and not merely chosen among numbers."""
    pending, seen = list(values), set(values)
    while pending:
        node = pending.pop()
        if node.op == "param":
            return True
        fresh = [arg for arg in _sources(node) if arg.axes and arg not in seen]
        seen.update(fresh)
        pending += fresh
    return False


def local_array_remedy(tensor: Tensor, axes: frozenset[Axis]) -> str:
    """How to give each element along some axes its own part of a tensor."""
    names = _listed(axes)
    return f"For an array of each element's own, give it a dimension for {names}, and use {tensor.name}[{names}, ...]."


def shared_atomics(function: Function) -> Iterator[tuple[str, Source | None]]:
    """Yields a warning for each atomic whose one result is stored along an axis, as if each position had its own.

    A result that is offset along the axis, or indexes a tensor beside it, is taken to reserve a block or a row.
    """
    nodes = list(walk(function.body))
    if not any(node.attrs.get("fetches") for node in nodes):
        return
    # The atomics that each value is computed from, and the axes that it has other than by being chosen.
    atomics: dict[Node, frozenset[Node]] = {}
    varying: dict[Node, frozenset[Axis]] = {}
    shared: dict[Node, set[Axis]] = {}
    reserved: dict[Node, set[Axis]] = {}

    def behind(values: Iterable[Node]) -> frozenset[Node]:
        return frozenset[Node]().union(*(atomics.get(value, ()) for value in values))

    def along(values: Iterable[Node]) -> frozenset[Axis]:
        return NO_AXES.union(*(varying.get(value, value.axes) for value in values))

    for node in nodes:
        parts = indices(node) if node.op == "store" else _made_from(node)
        found = behind(parts)
        if node.op in ("add", "sub", "load", "store"):
            for atomic in found:
                reserved[atomic].update(along(parts))
        if node.op == "store":
            value, where = stored(node)
            for atomic in behind([value]) - found:
                # What each row found may well be meant for all of that row, once it is kept in a variable.
                if not atomic.axes or _are_on_one_line(atomic, node):
                    shared[atomic].update(all_axes(parts) - along([value]))
            if found and node.attrs["mode"] == "set":
                for atomic in found:
                    shared[atomic].update(value.axes - along(parts) - _axes_picked_from(where))
            shared[node], reserved[node] = set(), set(node.axes)
        elif _is_from_atomic(node):
            atomics[node] = frozenset(node.args)
        elif found:
            atomics[node], varying[node] = found, along(parts)
    for atomic, axes in shared.items():
        if lacking := frozenset(axes - reserved[atomic]):
            cause = f"this kg.atomic lacks {axis_names(lacking)}, so it runs once for all {_listed(lacking)}"
            tiled = any(axis.extent is None for axis in lacking)
            yield f"{cause}, and they share its result. {atomic_remedy(lacking, tiled)}", atomic.at


def has_atomic(values: Iterable[Node]) -> bool:
    """Whether some of these are computed from the result of an atomic."""
    return any(map(_is_from_atomic, _with_origins(values)))


def atomic_remedy(axes: frozenset[Axis], tiled: bool) -> str:
    """How to run an atomic along some axes that it lacks. `tiled` says that one of them is from `kg.tiles`."""
    if tiled:
        return "An atomic cannot run along an axis of kg.tiles, so loop with range, and call it in that loop."
    tests = [f"{axis.name} >= 0" for axis in in_order(axes)]
    where = tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)
    return f"To run the atomic for each {_listed(axes)}, give it where={where}, or call it in an if on {_listed(axes)}."


def _is_from_atomic(node: Node) -> bool:
    return node.op == "result" and node.args[0].op == "store"


def _made_from(node: Node) -> tuple[Node, ...]:
    """The sources of a pointwise op, or the indices of a load. Any other node has none."""
    if node.op == "load":
        return indices(node)
    return _sources(node) if node.op in POINTWISE else ()


def _with_origins(values: Iterable[Node]) -> set[Node]:
    """Some values, and all that they are made from."""
    pending = list(values)
    seen = set(pending)
    while pending:
        fresh = set(_made_from(pending.pop())) - seen
        seen |= fresh
        pending += fresh
    return seen


def _axes_picked_from(condition: Node) -> frozenset[Axis]:
    """The axes along which a condition may hold at only one position, since it tests for equality."""
    return all_axes(node for node in _with_origins([condition]) if node.op == "eq" and not _has_remainder(node))


def _has_remainder(test: Node) -> bool:
    """Whether a test is like `v % 2 == 0` or `v & 1 == 0`, which many positions pass."""
    return any(arg.op in ("mod", "and") for arg in test.args)


def _are_on_one_line(a: Node, b: Node) -> bool:
    return a.at is not None and b.at is not None and (a.at.file, a.at.line) == (b.at.file, b.at.line)


def _listed(axes: frozenset[Axis]) -> str:
    return ", ".join(axis.name for axis in in_order(axes))
