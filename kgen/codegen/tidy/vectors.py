"""Replaces each pack of scalar nodes by one node with a vector type."""

import functools
from collections.abc import Iterator

from kgen.codegen.tidy import vector_functions
from kgen.codegen.tidy.functions import Library
from kgen.codegen.tidy.packs import WIDTH, Lanes, Packs, are_alike, as_offsets, is_fence, runs_of
from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import prune
from kgen.ir.types import Type, Vector, boolean, f32, i32, u32

_FOLDING_OPS = "add", "mul", "min", "max"
_MOST_CYCLES = 4
"""After so many cycles among the packs of one run, the rest of it stays scalar too, which bounds the time."""


def vectorise(body: Block, library: Library) -> None:
    """Rewrites a body in place. Scalars that are no longer needed are left behind, to be pruned."""
    _fold_fours(body, library)
    prune(body)
    _Rewriter(Packs(body), library).block(body)


def _fold_fours(body: Block, library: Library) -> None:
    """Rewrites `(a + b) + (c + d)`, where the four are alike, as a function of one vector."""
    users = users_in(body)
    for block in [body, *(node.body for node in walk(body) if node.block)]:
        nodes = []
        for node in block.nodes:
            if leaves := _four_leaves(node, users):
                vector = Node("vector", Vector(node.dtype, WIDTH), leaves, at=node.at, phase=node.phase)
                make = functools.partial(vector_functions.fold_of_four, node, node.dtype)
                function = library.function(("fold", node.op, node.type, *node.attrs.values()), make)
                node.op, node.args, node.attrs = "call", (vector,), {"function": function}
                nodes.append(vector)
            nodes.append(node)
        block.nodes = nodes


def _four_leaves(root: Node, users: dict[Node, list[Node]]) -> Lanes:
    """The four operands of a balanced tree of one op, or none if `root` tops no such tree."""
    if root.op not in (*_FOLDING_OPS, "call") or len(root.args) != 2 or root.type not in (f32, i32, u32):
        return ()
    for pair in root.args:
        if (pair.op, pair.attrs, users.get(pair)) != (root.op, root.attrs, [root]) or pair.name:
            return ()
    leaves = (*root.args[0].args, *root.args[1].args)
    if any(leaf.type != root.type for leaf in leaves):
        return ()
    are_one_vector = len({leaf.args if leaf.op == "extract" else leaf for leaf in leaves}) == 1
    is_level = are_alike(leaves) and not any(isinstance(arg.type, Vector) for arg in leaves[0].args)
    return leaves if are_one_vector or (is_level and leaves[0].op != root.op and leaves[0].args) else ()


class _Rewriter:
    """Writes the blocks of a shader again. A packed node becomes an `extract` from its vector, for its other users."""

    def __init__(self, packs: Packs, library: Library) -> None:
        self._packs, self._library = packs.of, library
        self._nodes: list[Node] = []
        """Those of the block that is being written."""
        self._vectors: dict[Lanes, Node] = {}
        """The vectors that are in scope, by their elements."""
        self._spaced: dict[tuple[Node, tuple[int, ...]], tuple[Node, int]] = {}
        """Those that are a scalar plus constants, by the scalar and the spacing, each with its first constant."""
        self._variables: dict[Node, Node] = {}
        """The vector that each packed variable is part of."""
        self._gets: dict[Node, Node] = {}
        """The value of each such vector since the last fence."""
        self._replaced: dict[Node, Node] = {}

    def block(self, block: Block) -> None:
        outer = self._nodes, self._vectors, self._spaced
        self._nodes, self._vectors, self._spaced = [], dict(self._vectors), dict(self._spaced)
        for run in runs_of(block):
            self._gets = {}
            for lanes in self._ordered(run):
                for lane in lanes:
                    lane.replace_args(self._replaced)
                if len(lanes) > 1:
                    self._write_pack(lanes)
                else:
                    self._write_scalar(lanes[0])
        block.nodes = self._nodes
        self._nodes, self._vectors, self._spaced = outer

    def _unit(self, node: Node) -> Lanes:
        """The pack that a node is in, or else the node alone."""
        return self._packs.get(node) or (node,)

    def _ordered(self, run: list[Node]) -> list[Lanes]:
        """The packs and single nodes of a run, each after those that it uses.

        Two packs may each need an element of the other. The packs in such a cycle are broken up into scalars again.
        """
        if is_fence(run[0]):
            return list(dict.fromkeys(map(self._unit, run)))
        cycles = 0
        while True:
            order, cycle = self._sorted(run)
            if not cycle:
                return order
            cycles += 1
            for node in cycle if cycles < _MOST_CYCLES else run:
                if node.op != "var":
                    self._packs.pop(node, None)

    def _sorted(self, run: list[Node]) -> tuple[list[Lanes], list[Node]]:
        """A depth-first order of a run's units, or else the nodes of a cycle among them."""
        members = set(run)
        done: dict[Lanes, None] = {}

        def operands(unit: Lanes) -> Iterator[Lanes]:
            return (self._unit(arg) for lane in unit for arg in lane.args if arg in members)

        for start in map(self._unit, run):
            path = {} if start in done else {start: operands(start)}
            while path:
                unit = next(reversed(path))
                needed = next((each for each in path[unit] if each not in done), None)
                if needed is None:
                    done[unit] = None
                    del path[unit]
                elif needed in path:
                    units = list(path)
                    return [], [lane for each in units[units.index(needed) :] for lane in each]
                else:
                    path[needed] = operands(needed)
        return list(done), []

    def _add(self, like: Node, op: str, type: Type | None, *args: Node, **attrs: object) -> Node:
        """Appends a node that comes from the same line and phase as `like`."""
        self._nodes.append(node := Node(op, type, args, attrs, at=like.at, phase=like.phase))
        return node

    def _write_scalar(self, node: Node) -> None:
        if node.op == "vector" and len(set(node.args)) > 1:
            self._replaced[node] = self._vector(node.args, node)
            return
        if node.op == "get" and (variable := self._variables.get(node.args[0])):
            if variable not in self._gets:
                self._gets[variable] = self._add(node, "get", variable.type, variable)
            position = self._packs[node.args[0]].index(node.args[0])
            node.op, node.args, node.attrs = "extract", (self._gets[variable],), {"position": position}
        if node.op == "store":
            node.args = self._from_offsets(node.args[0]), node.args[1]
        self._nodes.append(node)
        if node.block:
            self.block(node.block)

    def _from_offsets(self, index: Node) -> Node:
        """A store's index as an element of a vector of offsets, if it is one."""
        for lanes, vector in self._vectors.items():
            if index in lanes and vector.op in ("add", "sub"):
                return self._add(index, "extract", i32, vector, position=lanes.index(index))
        return index

    def _write_pack(self, lanes: Lanes) -> None:
        first, width = lanes[0], len(lanes)
        if first.op == "set":
            values = self._vector(tuple(lane.args[1] for lane in lanes), first)
            self._add(first, "set", None, self._variables[first.args[0]], values)
            return
        vector = self._load(lanes) if first.op == "load" else self._compute(lanes)
        vector.name, vector.role = first.name, first.role
        if first.op == "var":
            self._variables.update(dict.fromkeys(lanes, vector))
            return
        assert vector.type == Vector(first.dtype, width)
        for position, lane in enumerate(lanes):
            lane.op, lane.args, lane.attrs = "extract", (vector,), {"position": position}
            self._nodes.append(lane)

    def _compute(self, lanes: Lanes) -> Node:
        """The vector op for a pack. An operand that all its lanes share stays a scalar."""
        first, width = lanes[0], len(lanes)
        columns = list(zip(*(lane.args for lane in lanes), strict=True))
        args = [column[0] if _are_same(column) else self._vector(column, first) for column in columns]
        if not any(isinstance(arg.type, Vector) for arg in args):
            args[-1] = self._vector(columns[-1], first)
        attrs = first.attrs
        if first.op == "call":
            function, types = attrs["function"], tuple(arg.type for arg in args)
            make = functools.partial(vector_functions.for_each_element, function, types, width)
            attrs = {"function": self._library.function((function, types), make)}
        return self._add(first, first.op, Vector(first.dtype, width), *args, **attrs)

    def _load(self, lanes: Lanes) -> Node:
        first, width = lanes[0], len(lanes)
        args, buffer = [self._vector(tuple(lane.args[0] for lane in lanes), first)], first.attrs["buffer"]
        guards = [lane.args[1] if len(lane.args) > 1 else None for lane in lanes]
        lane_guards = len(set(guards)) > 1
        if lane_guards:
            args.append(self._vector(tuple(g or self._add(first, "const", boolean, value=True) for g in guards), first))
        elif guards[0]:
            args.append(guards[0])
        make = functools.partial(vector_functions.gather, buffer, width, lane_guards)
        function = self._library.function((buffer, width, lane_guards), make)
        attrs = {"buffer": buffer, "function": function, "lane_guards": lane_guards}
        return self._add(first, "gather", Vector(first.dtype, width), *args, **attrs)

    def _vector(self, lanes: Lanes, like: Node) -> Node:
        """A vector of some scalars, in the plainest way that it can be had."""
        if lanes not in self._vectors:
            self._vectors[lanes] = self._new_vector(lanes, like)
        return self._vectors[lanes]

    def _new_vector(self, lanes: Lanes, like: Node) -> Node:
        type = Vector(lanes[0].dtype, len(lanes))
        if _are_same(lanes):
            return self._add(like, "vector", type, *[lanes[0]] * len(lanes))
        whole = lanes[0].args[0] if lanes[0].op == "extract" else None
        if whole and isinstance(whole.type, Vector) and all(n.op == "extract" and n.args[0] is whole for n in lanes):
            positions = tuple(lane.attrs["position"] for lane in lanes)
            if positions == tuple(range(whole.type.width)):
                return whole
            return self._add(like, "swizzle", type, whole, positions=positions)
        if found := as_offsets(lanes):
            return self._offsets(lanes, *found, like)
        return self._add(like, "vector", type, *lanes)

    def _offsets(self, lanes: Lanes, base: Node, offsets: list[int], like: Node) -> Node:
        """`base` plus a vector of constants. One that is spaced like an earlier one is that plus a number."""
        type, key = Vector(i32, len(lanes)), (base, tuple(offset - offsets[0] for offset in offsets))
        if key in self._spaced:
            earlier, start = self._spaced[key]
            if start == offsets[0]:
                return earlier
            op, amount = "add" if offsets[0] > start else "sub", abs(offsets[0] - start)
            return self._add(like, op, type, earlier, self._add(like, "const", i32, value=amount))
        op, sign = ("sub", -1) if max(offsets) <= 0 else ("add", 1)
        amounts = [self._add(like, "const", i32, value=sign * offset) for offset in offsets]
        vector = self._add(like, op, type, base, self._add(like, "vector", type, *amounts))
        vector.role, self._spaced[key] = base.role, (vector, offsets[0])
        return vector


def _are_same(lanes: Lanes) -> bool:
    """Whether all lanes are one node, or equal constants."""
    return len({repr(lane.attrs) if lane.op == "const" else lane for lane in lanes}) == 1
