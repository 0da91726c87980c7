"""Finds the scalar nodes that can be one op on vectors.

It starts from scalars that already go together, such as the elements of a stored vector, and works back through their
operands for as long as those are alike. The method is known as superword-level parallelism.
"""

import itertools
from collections.abc import Iterator, Sequence

from kgen.codegen.analysis import is_refused
from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import Buffer, has_effect, moves_part
from kgen.ir.types import boolean, f32, i32, u32
from kgen.ir.uniformity import barrier_conditions

Lanes = tuple[Node, ...]
"""The scalars that are the elements of one vector."""

WIDTH = 4
"""The elements of the vectors that variables and stores are packed into."""
_LARGEST_OFFSET = 2**30
"""Below this, the difference of two offsets fits an i32."""
_ELEMENT_TYPES = f32, i32, u32, boolean
_VECTOR_OPS = frozenset({
    "add", "sub", "mul", "div", "rem", "neg", "min", "max", "abs", "lt", "le", "eq", "ne", "and", "or", "xor", "not",
    "shl", "shr", "select", "convert", "bitcast", "fma", "floor", "ceil", "trunc", "round", "sqrt", "rsqrt", "exp",
    "exp2", "log", "log2", "sin", "cos", "shuffle", "call", "load",
})  # fmt: skip


def is_fence(node: Node) -> bool:
    """Whether nothing may be moved past a node."""
    return has_effect(node) or node.block is not None


def runs_of(block: Block) -> Iterator[list[Node]]:
    """Cuts a block into runs of values, whose order is free, runs of `set`s, and single other fences."""

    def kind(node: Node) -> object:
        if node.op == "set":
            return "set"
        return node if is_fence(node) else None

    return (list(run) for _, run in itertools.groupby(block.nodes, kind))


def as_offsets(lanes: Lanes) -> tuple[Node, list[int]] | None:
    """Lanes such as `i, i + 8, i + 16` as their common part and the constants, or None if they are not like that."""
    if lanes[0].type != i32:
        return None
    steps = [_steps_back(lane) for lane in lanes]
    base = next((node for node in steps[0] if all(node in each for each in steps)), None)
    return None if base is None else (base, [each[base] for each in steps])


def _steps_back(node: Node) -> dict[Node, int]:
    """The ways of writing a node as another plus a number. For `i + 8`, those are `{i + 8: 0, i: 8}`."""
    found = {node: 0}
    if node.op in ("add", "sub") and node.args[0].op != "const" and node.args[1].op == "const":
        amount = node.args[1].attrs["value"]
        if 0 < amount < _LARGEST_OFFSET:
            found[node.args[0]] = amount if node.op == "add" else -amount
    return found


def are_alike(lanes: Lanes) -> bool:
    """Whether different nodes do the same op on the same types."""
    first = lanes[0]

    def operand_types(node: Node) -> list[object]:
        # A load may lack the guard of its neighbours.
        return [arg.type for arg in node.args[: 1 if node.op == "load" else None]]

    return len(set(lanes)) == len(lanes) and all(
        (lane.op, lane.type, lane.attrs, operand_types(lane))
        == (first.op, first.type, first.attrs, operand_types(first))
        for lane in lanes[1:]
    )


class Packs:
    """The groups of a shader's nodes that will become vectors. A node is in one at most."""

    def __init__(self, body: Block) -> None:
        self.of: dict[Node, Lanes] = {}
        """The pack that each node is in."""
        self._blocks = [body, *(node.body for node in walk(body) if node.block)]
        self._runs = [run for block in self._blocks for run in runs_of(block)]
        self._run_of = {node: number for number, run in enumerate(self._runs) for node in run}
        # A browser takes a whole vector to differ between threads if one element does, and refuses barriers under it.
        self._kept_scalar = barrier_conditions(body)
        self._users = users_in(body)
        self._seen: set[Lanes] = set()
        self._pack_variables()
        for block in self._blocks:
            for node in block.nodes:
                if node.op == "vector":
                    self._grow(node.args)
        for block in self._blocks:
            self._grow_from_stores(block)

    def _pack_variables(self) -> None:
        """Packs neighbouring variables of one name that are always set together, and the sets."""
        sets: dict[Node, list[Node]] = {}
        for node in self._run_of:
            if node.op == "set":
                sets.setdefault(node.args[0], []).append(node)
        for run in self._runs:
            places = {node: place for place, node in enumerate(run)}
            variables = (node for node in run if node.op == "var" and node.type in _ELEMENT_TYPES)
            for _, alike in itertools.groupby(variables, key=lambda node: (node.name, node.type)):
                for lanes in _fours(list(alike)):
                    runs = {tuple(self._run_of[each] for each in sets.get(lane, ())) for lane in lanes}
                    is_in_step = len(runs) == 1 and all(len(set(each)) == len(each) for each in runs)
                    can_start = all(places.get(lane.args[0], -1) < places[lanes[0]] for lane in lanes)
                    if is_in_step and can_start and self._kept_scalar.isdisjoint(lanes):
                        for pack in lanes, *zip(*(sets.get(lane, ()) for lane in lanes), strict=True):
                            self.of.update(dict.fromkeys(pack, pack))
                            self._grow(tuple(node.args[-1] for node in pack))

    def _grow_from_stores(self, block: Block) -> None:
        """Starts from the values of scalar stores to one buffer that follow each other, each perhaps under a guard."""
        values: dict[Buffer, list[Node]] = {}
        for node in block.nodes:
            for store in node.body.nodes if node.op == "if" else [node]:
                if store.op == "store" and store.args[1].type in _ELEMENT_TYPES:
                    values.setdefault(store.attrs["buffer"], []).append(store.args[1])
        for each in values.values():
            for first in range(0, len(each) - WIDTH + 1, WIDTH):
                self._grow(tuple(each[first : first + WIDTH]))

    def _grow(self, seed: Lanes) -> None:
        """Makes a pack of `seed` if its nodes are alike, and goes on to their operands."""
        pending = [seed]
        while pending:
            lanes = pending.pop()
            if lanes in self._seen or not are_alike(lanes) or as_offsets(lanes):
                continue
            self._seen.add(lanes)
            if lanes[0].op == "get" or not self._can_pack(lanes):
                continue
            if lanes[0].op in _VECTOR_OPS:
                self.of.update(dict.fromkeys(lanes, lanes))
            pending += zip(*(lane.args for lane in lanes), strict=False)

    def _can_pack(self, lanes: Lanes) -> bool:
        """Whether nodes that are alike may become one vector op."""
        first = lanes[0]
        if any(lane in self.of for lane in lanes) or not self._kept_scalar.isdisjoint(lanes):
            return False
        if len({self._run_of.get(lane) for lane in lanes}) > 1 or not first.args:
            return False
        if any(node.type not in _ELEMENT_TYPES for node in (first, *first.args)):
            return False
        if first.op == "load":
            # A gather is a function, whose result a compiler with fast math may take to be finite.
            is_tested = first.type == f32 and any(user.op == "bitcast" for user in self._users[first])
            return first.attrs["buffer"].access in ("read", "write") and not (is_tested or moves_part(first))
        return not any(map(_has_hidden_constant, lanes))


def _has_hidden_constant(node: Node) -> bool:
    """Whether the printer must keep an operand of the node from the shader compiler's folding."""
    last = node.args[-1]
    if last.op != "const":
        return False
    return all(arg.op == "const" for arg in node.args) or is_refused(node.op, node.args[0].dtype, last.attrs["value"])


def _fours(nodes: Sequence[Node]) -> list[Lanes]:
    """The nodes in fours, or none if they do not divide evenly."""
    if len(nodes) % WIDTH:
        return []
    return [tuple(nodes[first : first + WIDTH]) for first in range(0, len(nodes), WIDTH)]
