"""Moves the code of each routine, such as `tanh` or a maximum that keeps NaN, into a function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import has_effect, prune
from kgen.ir.types import Type

_FEWEST_OPS = 3
"""A shorter routine reads best where it is used."""
_INPUTS = frozenset({"load", "uniform", "shuffle", "matrix_load", "matrix_multiply", "call"})
"""The ops that bring in a value from outside, which no routine does."""


@dataclass(eq=False)
class Function:
    """A helper in a shader's text. The parameters of `body` are its own, and so is its result, if it has one."""

    name: str
    body: Block
    summary: str = ""

    @property
    def type(self) -> Type | None:
        """The type that it returns, or None if it only has effects."""
        return self.body.results[0].type if self.body.results else None


class Library:
    """The functions of one shader, each made once."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, Function] = {}

    def __iter__(self) -> Iterator[Function]:
        return iter(self._functions.values())

    def function(self, key: Hashable, make: Callable[[], Function]) -> Function:
        """The function that goes by `key`, which is made if it is new."""
        if key not in self._functions:
            self._functions[key] = make()
        return self._functions[key]


def outline(body: Block, library: Library) -> None:
    """Turns the result of each routine into a call. The nodes that it replaces are left behind, to be pruned."""
    if any(node.routines for node in walk(body)):
        _Outliner(body, library).run()


def _is_foreign(node: Node) -> bool:
    """Whether a node is of a kind that no routine has.

    Meeting one on the way back from a result means that folding has tied the routine to the code before it.
    """
    if node.op == "builtin":
        return bool(node.attrs["name"] != "group_z")
    return node.op in _INPUTS or (has_effect(node) and node.op not in ("set", "break_if"))


def _operands_first(body: Block) -> list[Node]:
    """The nodes of a body, with each pure one just before its first use. Operands go depth first, from the left."""
    nodes, ordered = set(body.nodes), dict[Node, None]()
    fixed = [node for node in body.nodes if node.op in ("var", "get", "set") or node.block]
    pending = [*body.results, *reversed(fixed)]
    while pending:
        users = pending[-1], *walk(pending[-1].block or Block())
        missing = [arg for user in users for arg in user.args if arg in nodes and arg not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def code_of(body: Block) -> Hashable:
    """A key that is equal for bodies that do the same."""
    nodes = [*body.params, *walk(body)]
    numbers = {node: number for number, node in enumerate(nodes)}
    return tuple(
        (node.op, node.type, repr(node.attrs), node.block and len(node.block.nodes), *map(numbers.get, node.args))
        for node in nodes
    )


class _Outliner:
    """Turns the routines of one body into calls.

    Lowering only marks a routine's result with its name and its arguments. Constants may since have been folded into
    it, so its code is found by following the result back to those arguments. Routines with equal code share a function.
    """

    def __init__(self, body: Block, library: Library) -> None:
        self._body, self._library, self._users = body, library, users_in(body)
        self._places = {node: place for place, node in enumerate(walk(body))}
        self._owners = {
            inner: node for node in self._places if node.block for inner in (*node.block.params, *node.block.nodes)
        }
        """The `if` or loop that each node is directly in."""
        self._dead: set[Node] = set()
        """The nodes passed so far that only served a routine which is now a call."""

    def run(self) -> None:
        """Goes from the last node to the first, so that a routine is taken before those inside it."""
        needed = set(self._body.results)
        for node in reversed(self._places):
            if node in needed or has_effect(node) or node.block:
                for depth in reversed(range(len(node.routines))):
                    if self._call(node, depth):
                        break
                needed.update(node.args)
            else:
                self._dead.add(node)

    def _call(self, result: Node, depth: int) -> bool:
        """Turns `result` into a call of one of its routines, if that stands on its own and is long enough."""
        routine = result.routines[depth]
        names = {arg: name for arg, name in zip(routine.args, routine.parameters, strict=True) if arg.op != "const"}
        # Two bitcasts in a row are folded, so the routine may use the bits that its argument came from.
        sources = {arg.args[0]: arg for arg in names if arg.op == "bitcast" and arg.args[0] not in names}
        inside = self._inside(result, {*names, *sources})
        if inside is None or sum(node.op not in ("const", "builtin") for node in inside) < _FEWEST_OPS:
            return False
        used = {sources.get(arg, arg) for node in inside for arg in node.args}
        names = {arg: name for arg, name in names.items() if arg in used}
        if not all(arg in self._users for arg in names):
            return False  # Only the bits of an argument were used, so it has been pruned.
        names |= {node: "zero" for node in inside if node.op == "builtin"}
        body = self._copy([node for node in inside if node not in names], names, sources)
        body.results[0].routines = body.results[0].routines[:depth]

        def make() -> Function:
            outline(body, self._library)
            prune(body)
            return Function(routine.name, body, routine.summary)

        function = self._library.function((routine.name, code_of(body)), make)
        for arg in names:
            self._users[arg].append(result)
        result.op, result.args, result.attrs, result.routines = "call", tuple(names), {"function": function}, ()
        return True

    def _inside(self, result: Node, arguments: set[Node]) -> list[Node] | None:
        """The nodes between the arguments and the result, in order, or None if they need anything else."""
        found: set[Node] = set()
        pending = [result]
        while pending:
            node = pending.pop()
            if node in found or node in arguments:
                continue
            if _is_foreign(node):
                return None
            owner = self._owners.get(node)
            is_nested = owner is not self._owners.get(result)
            if (node.op == "param" or (node.op == "var" and is_nested)) and owner not in found:
                return None  # It belongs to a loop or a branch around the routine.
            found.add(node)
            pending += node.args
            if node.op == "var":
                pending += self._users[node]
            if node.block:
                pending += (*node.block.params, *node.block.nodes)
            if (node.op == "set" or node.block) and is_nested and owner:
                pending.append(owner)
        if max(found, key=self._places.__getitem__, default=None) is not result:
            return None
        inside = sorted(found, key=self._places.__getitem__)
        return inside if self._keeps_its_variables(inside) else None

    def _keeps_its_variables(self, inside: list[Node]) -> bool:
        """Whether nothing else uses what comes from the variables. A driver would not merge two copies of a branch."""
        members, varying = set(inside), set[Node]()
        for node in inside[:-1]:
            if node.op in ("var", "param") or not varying.isdisjoint(node.args):
                varying.add(node)
        users = (user for node in varying for user in self._users[node] if node in user.args)
        return all(user in members or user in self._dead for user in users)

    def _copy(self, inside: list[Node], names: dict[Node, str], sources: dict[Node, Node]) -> Block:
        """A routine's nodes as the body of a function, with a parameter for each argument in `names`.

        What two routines share was emitted with the first. So that equal ones come out the same, the nodes are put
        in the order of their uses, and the constants outside any branch.
        """
        copies = {arg: Node("param", arg.type, name=name) for arg, name in names.items()}
        body = Block(params=tuple(copies.values()))
        for source, arg in sources.items():
            if arg in copies:
                copies[source] = Node("bitcast", source.type, (copies[arg],))
                body.nodes.append(copies[source])
        constants: dict[str, Node] = {}
        for node in inside:
            if node.op == "const":
                copies[node] = constants.setdefault(repr((node.type, node.attrs)), node.copied({}))
        body.nodes += constants.values()
        blocks: dict[Node | None, Block] = {}
        for node in [each for each in inside if each.op != "const"]:
            copy = node.copied(copies)
            copy.at, copy.phase = None, ""
            block = blocks.get(self._owners.get(node), body)
            if node.op == "param":
                block.params += (copy,)
            else:
                block.nodes.append(copy)
            if node.block:
                blocks[node] = copy.block = Block()
        result = copies[inside[-1]]
        result.name, result.role, body.results = "", "", (result,)
        body.nodes = _operands_first(body)
        return body
