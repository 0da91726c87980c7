"""Questions about the graph of a function's nodes, and edits to it."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.tensor import LOOPS, axes_of, bound_axes, carried, indices
from kgen.ir.types import i32

HEAVY = frozenset({"reduce", "scan", "range", "tiles", "while"})
"""The ops that loop, and so are worth computing only once."""


def inputs(node: Node) -> tuple[Node, ...]:
    """A node's arguments, and what its block reads from outside."""
    if node.block is None:
        return node.args
    inside = [*node.block.params, *walk(node.block)]
    used = [*node.block.results]
    for inner in inside:
        used += inner.args + (inner.block.results if inner.block else ())
    defined = set(inside)
    return tuple(dict.fromkeys([*node.args, *(n for n in used if n not in defined)]))


def cone(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and all that they are computed from, with the insides of blocks. Stops at nodes not to `enter`."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        if enter(node):
            inside = (*node.block.nodes, *node.block.results) if node.block else ()
            fresh = [n for n in dict.fromkeys((*node.args, *inside)) if n not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
    return list(found)


def surface(roots: Iterable[Node]) -> list[Node]:
    """The cone of `roots`, as far as the first heavy nodes and samples."""
    return cone(roots, lambda node: node.op not in HEAVY and node.op != "sample")


def steering(nodes: Iterable[Node]) -> set[Node]:
    """The nodes whose values, at each position, decide a load's address or a branch inside a pointwise op."""
    roots: list[Node] = []
    loops: dict[Node, Node] = {}
    for node in nodes:
        if node.op in LOOPS:
            loops.update(dict.fromkeys(carried(node), node))
        if node.op == "load":
            roots += indices(node)
        elif any(map(_branches, walk(node.block) if node.block else [node])):
            roots.append(node)
    found = set(cone(roots))
    # A carried value comes from the loop's first values, and from its earlier rounds.
    while fresh := {loop for param, loop in loops.items() if param in found} - found:
        found.update(cone(fresh))
    return found


def _branches(node: Node) -> bool:
    """Whether the shader code of a pointwise op has a branch or a loop."""
    if node.op in ("mod", "fmod", "floordiv", "pow"):
        return (node.dtype.kind == "f") != (node.op == "pow")
    return node.op in ("sin", "cos", "tan")


def loop_bounds(loop: Node) -> tuple[Node, ...]:
    """The start and the stop of a `range` or `tiles` loop."""
    return loop.args[0].args if loop.op == "tiles" else loop.args[:2]


def counter_of(loop: Node) -> Axis | Node:
    """What runs between those bounds: the axis of a `tiles` loop, or the first parameter of a `range`."""
    return bound_axes(loop)[0] if loop.op == "tiles" else loop.body.params[0]


def is_part_of_axis(node: Node) -> bool:
    """Whether a node is a window or a share: a span that `split_long` made."""
    return node.op == "span" and ("length" in node.attrs or "parts" in node.attrs)


def stores_in(node: Node) -> list[Node]:
    """The stores inside a node's block, or the node itself if it is one."""
    return [n for n in (walk(node.block) if node.block else [node]) if n.op == "store"]


def host_blocks(block: Block) -> Iterator[Block]:
    """The blocks whose statements are dispatches: this one, and those of repeats at any depth."""
    yield block
    for node in block.nodes:
        if node.op == "repeat":
            yield from host_blocks(node.body)


def replace(block: Block, new: dict[Node, Node]) -> None:
    """Redirects every use of the keys of `new`."""

    def latest(node: Node) -> Node:
        while node in new:
            node = new[node]
        return node

    for node in walk(block):
        node.args = tuple(map(latest, node.args))
        node.axes = axes_of(node)
        if node.op in ("range", "tiles"):
            node.body.params[0].axes = frozenset[Axis]().union(*(bound.axes for bound in loop_bounds(node)))
        if node.block:
            node.block.results = tuple(map(latest, node.block.results))


def become(node: Node, other: Node) -> None:
    """Turns `node` into a copy of `other`, for all of its users."""
    node.op, node.type, node.args, node.attrs = other.op, other.type, other.args, other.attrs
    node.axes, node.block = other.axes, other.block


def duplicate(node: Node) -> Node:
    """A new node with the same arguments, and the same block."""
    return Node(node.op, node.type, node.args, dict(node.attrs), node.axes, node.block, node.at, node.name)


def index_op(op: str, operands: list[Expr]) -> Expr | None:
    """An i32 op in the index algebra, where it has a form there. The result may be too large for i32."""
    a, b = operands[0], operands[-1]
    count = b.literal
    match op:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "neg":
            return -a
        case "mul":
            return a * b
        case "minimum":
            return index.minimum(a, b)
        case "maximum":
            return index.maximum(a, b)
        case "floordiv" if b.low > 0:
            return a // b
        case "mod" if b.low > 0:
            return a % b
        case "shl" if count is not None and 0 <= count < 31:
            return a * (1 << count)
        case "shr" if count is not None and 0 <= count < 31:
            return a // (1 << count)
        case "and" if count is not None and count >= 0 and count & count + 1 == 0:
            return a % (count + 1)
    return None


INDEX_OPS = frozenset({"add", "sub", "neg", "mul", "minimum", "maximum", "floordiv", "mod", "shl", "shr", "and"})
HOST_DEPTH = 16
"""How far into an index the planner looks. It keeps long chains from taking quadratic time."""


def fits_i32(value: Expr) -> bool:
    return value.low >= index.INT_MIN and value.high <= index.INT_MAX


def host_value(node: Node, depth: int = HOST_DEPTH) -> Expr | None:
    """An i32 value as an expression that the host can work out, if it is one."""
    if node.type != i32 or node.axes or depth == 0:
        return None
    if node.op == "const":
        return Expr(node.attrs["value"])
    if node.op == "size":
        expr: Expr = node.attrs["expr"]
        return expr
    if node.op == "scalar":
        return index.variable(node.attrs["name"], index.INT_MIN)
    if node.op not in INDEX_OPS:
        return None
    operands = [value for arg in node.args if (value := host_value(arg, depth - 1)) is not None]
    return index_op(node.op, operands) if len(operands) == len(node.args) else None


def position(access: Node) -> tuple[Hashable, ...]:
    """Equal for two accesses of a tensor that touch the same element at each point."""
    return tuple(n.attrs["axis"] if n.op == "index" else host_value(n) or n for n in indices(access))


def is_whole(access: Node) -> bool:
    """Whether each index of an access is a bare axis that covers its dimension."""
    extents = tuple(axis.extent if isinstance(axis, Axis) else None for axis in position(access))
    return bool(extents == access.attrs["tensor"].shape)
