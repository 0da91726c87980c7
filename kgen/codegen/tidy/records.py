"""Moves the code that raises a fault or prints a line into a function, one for each shape of record.

Lowering emits an atomic on the flag's buffer, and then an `if` on its result, which stores the record's words. The
words become the arguments. So any arithmetic that they need moves ahead of the atomic, where only a thread that has
something to report runs it.
"""

from kgen.codegen.tidy.functions import Function, Library, code_of
from kgen.ir.emit import Emitter
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import has_effect, prune
from kgen.ir.types import i32, u32

_SUMMARIES = {
    "report_fault": "Tells the host of an index that is out of range. The first thread to fail also says where.",
    "report_assert": "Tells the host of a check that failed. The first thread to fail also gives its values.",
    "print_line": "Records a line for the host to print, if there is still room.",
}


def outline_records(body: Block, library: Library) -> None:
    """Turns the writing of each record into a call. Values that are no longer needed are left behind, to be pruned."""
    for block in [body, *(node.body for node in walk(body) if node.block)]:
        for branch in [node for node in block.nodes if _writes_record(node)]:
            end = block.nodes.index(branch)
            fetch = next(node for node in reversed(block.nodes[:end]) if has_effect(node))
            own = _own_nodes(branch)
            if own is not None and fetch in own:
                values = [node for node in branch.body.nodes if node.op != "store"]
                block.nodes[end : end + 1] = *values, *_call(branch, fetch, own, library)
                block.nodes.remove(fetch)


def _writes_record(node: Node) -> bool:
    """Whether a node is an `if` that stores a record, and otherwise only does arithmetic."""
    if node.op != "if" or not any(inner.op == "store" and inner.role == "fault" for inner in node.body.nodes):
        return False
    return not any(_touches_state(inner) for inner in node.body.nodes if inner.op != "store")


def _touches_state(node: Node) -> bool:
    return has_effect(node) or node.block is not None or "buffer" in node.attrs or node.op in ("var", "get", "shuffle")


def _own_nodes(branch: Node) -> list[Node] | None:
    """What decides whether and where a record is stored, operands first. None if that needs more than the atomic."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> bool:
        is_foreign = node.op in ("builtin", "param") or (_touches_state(node) and node.op != "fetch")
        if is_foreign or not all(arg in found or visit(arg) for arg in node.args):
            return False
        found[node] = None
        return True

    stores = [node for node in branch.body.nodes if node.op == "store"]
    roots = stores[0].args[1], branch.args[0], *(store.args[0] for store in stores)
    return list(found) if all(map(visit, roots)) else None


def _call(branch: Node, fetch: Node, own: list[Node], library: Library) -> list[Node]:
    """The nodes that stand for an atomic and the branch after it. The last of them is the call."""
    emitter, stores = Emitter(), [node for node in branch.body.nodes if node.op == "store"]
    with emitter.line(branch.at), emitter.phase(branch.phase):
        _, number = stores[0].args[1].args
        args = [number, *(_argument(emitter, store) for store in stores[1:])]
        params = tuple(Node("param", arg.type, name=store.role) for arg, store in zip(args, stores, strict=True))
        body = _function_body(branch.args[0], stores, own, params)
        name = "report_fault" if any(store.role == "index" for store in stores) else "report_assert"
        name = "print_line" if fetch.attrs["kind"] == "add" else name
        function = library.function((name, code_of(body)), lambda: Function(name, body, _SUMMARIES[name]))
        emitter.add("atomic", None, *args, buffer=fetch.attrs["buffer"], function=function)
    return emitter.root.nodes


def _argument(emitter: Emitter, store: Node) -> Node:
    """The word of a store, in the type that it came from. All but the user's values are i32, so that shapes match."""
    word = store.args[1]
    if word.op == "const":
        return emitter.const(word.attrs["value"], i32)
    if store.role == "value":
        return word.args[0] if word.op == "bitcast" else word
    return emitter.bitcast(word, i32)


def _function_body(condition: Node, stores: list[Node], own: list[Node], params: tuple[Node, ...]) -> Block:
    """A copy of the code of a record, with the fault's number and the other words taken from parameters."""
    emitter, copies = Emitter(), dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        """Each use gets its own constant, so that the code is the same whichever of them happen to be equal."""
        return emitter.add("const", node.type, **node.attrs) if node.op == "const" else copies[node]

    def add_copies(nodes: list[Node]) -> None:
        for node in (each for each in nodes if each.op != "const"):
            copies[node] = emitter.add(node.op, node.type, *map(copy_of, node.args), role=node.role)
            copies[node].attrs = dict(node.attrs)

    inside = own.index(condition) + 1  # What comes after the condition works out the addresses.
    add_copies(own[:inside])
    code = copies[stores[0].args[1]]
    code.args = code.args[0], params[0]
    with emitter.when(copies[condition]):
        add_copies(own[inside:])
        for store, value in zip(stores, (code, *params[1:]), strict=True):
            emitter.store(store.attrs["buffer"], copy_of(store.args[0]), emitter.bitcast(value, u32))
    prune(emitter.root)
    return Block(emitter.root.nodes, params)
