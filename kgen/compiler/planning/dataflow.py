"""Queries and edits of a function's dataflow: what a node is computed from, and what an index is made of.

Two words recur. The **cone** of a node is all that it is computed from. Its **surface** is the part of the cone that is
evaluated at the node's own position, which ends at the first reductions, scans and loops. In `relu(sum(a * b) + bias)`,
the surface has the `relu`, the `+`, the load of `bias` and the `sum`. The cone also has the `*` and the loads of `a`
and `b`.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Block, Node, all_axes, contents, walk
from kgen.ir.tensor import LOOPS, axes_of, bound_axes, carried, has_effect, indices
from kgen.ir.types import i32

HEAVY = frozenset({"reduce", "scan", "range", "tiles", "while"})
"""The heavy ops. Each becomes a loop in the shader, so it is costly to compute more than once."""
Users = Mapping[Node, list[Node]]


def inputs(node: Node) -> tuple[Node, ...]:
    """The nodes that a node uses: its arguments, and whatever its block reads from outside."""
    if node.block is None:
        return node.args
    inside = [*node.block.params, *walk(node.block)]
    used = [*node.block.results]
    for inner in inside:
        used += inner.args + (inner.block.results if inner.block else ())
    defined = set(inside)
    return tuple(dict.fromkeys([*node.args, *(n for n in used if n not in defined)]))


def users_of(block: Block) -> Users:
    """For each node that a block uses, those of its own nodes that do."""
    users: dict[Node, list[Node]] = {}
    for node in block.nodes:
        for operand in dict.fromkeys(inputs(node)):
            users.setdefault(operand, []).append(node)
    return users


def cone(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and all that they are computed from, the insides of blocks included.

    A node for which `enter` is false is listed, but the search does not go on through it.
    """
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
    """The cone of `roots` up to the first heavy nodes and samples, which are listed but not entered."""
    return cone(roots, lambda node: node.op not in HEAVY and node.op != "sample")


def depends_on_data(values: Iterable[Node]) -> bool:
    """Whether any of the values is computed from a load."""
    return any(node.op == "load" for node in cone(values))


def is_indirect(access: Node) -> bool:
    """Whether the position of a load or store comes from data, which makes it a gather or a scatter."""
    return depends_on_data(indices(access))


def used_only_by(effects: Collection[Node], body: Block) -> dict[Node, set[Node]]:
    """For each of some `effects`, the nodes that it is computed from, and that no other effect or loop of `body` is."""
    if not effects:
        return {}
    roots = [node for node in walk(body) if has_effect(node) and node not in effects]
    roots += (value for node in walk(body) if node.block for value in (*node.args, *node.block.results))
    used = set(cone(roots, lambda node: node.block is None))
    return {effect: set(cone([effect], lambda node: node not in used)) - used for effect in effects}


def steering(nodes: Iterable[Node]) -> set[Node]:
    """The nodes whose values decide the address of a load, or a branch in the shader code of a pointwise op.

    Such a value must be defined at every position, even at one whose result is thrown away.
    """
    roots: list[Node] = []
    loops: dict[Node, Node] = {}
    for node in nodes:
        if node.op in LOOPS:
            loops.update(dict.fromkeys(carried(node), node))
        if node.op == "load":
            roots += indices(node)
        elif any(map(_branches, contents(node))):
            roots.append(node)
    found = set(cone(roots))
    # A carried value comes from the loop's first values, and from its earlier rounds.
    while fresh := {loop for param, loop in loops.items() if param in found} - found:
        found.update(cone(fresh))
    return found


def _branches(node: Node) -> bool:
    """Whether the shader code of a pointwise op has a branch or a loop."""
    if node.op in ("mod", "fmod", "floordiv"):
        return node.dtype.kind == "f"
    if node.op == "pow":
        return node.dtype.kind != "f"
    return node.op in ("sin", "cos", "tan")


def loop_bounds(loop: Node) -> tuple[Node, ...]:
    """The start and the stop of a `range` or `tiles` loop."""
    return loop.args[0].args if loop.op == "tiles" else loop.args[:2]


def counter_of(loop: Node) -> Axis | Node:
    """The counter of a loop: the axis of a `tiles` loop, or the first parameter of a `range`."""
    return bound_axes(loop)[0] if loop.op == "tiles" else loop.body.params[0]


def is_window(node: Node) -> bool:
    """Whether a node is a window: one of the spans of a fixed length that `split_long` cuts an axis into."""
    return node.op == "span" and "length" in node.attrs


def is_part_of_axis(node: Node) -> bool:
    """Whether a node is a window or a share, which are the spans that `split_long` cuts an axis into."""
    return is_window(node) or (node.op == "span" and "parts" in node.attrs)


def stores_in(node: Node) -> list[Node]:
    """The stores inside a node's block, or the node itself if it is one."""
    return [inner for inner in contents(node) if inner.op == "store"]


def host_blocks(block: Block) -> Iterator[Block]:
    """The blocks that the host runs: this one, and the bodies of its repeats at any depth.

    Only a statement in one of these can be a dispatch of its own. Any other block is a loop inside a shader.
    """
    yield block
    for node in block.nodes:
        if node.op == "repeat":
            yield from host_blocks(node.body)


def replace(block: Block, new: dict[Node, Node]) -> None:
    """Redirects every use of a key of `new` to its value, and works out the axes of every node again."""

    def latest(node: Node) -> Node:
        while node in new:
            node = new[node]
        return node

    for node in walk(block):
        node.args = tuple(map(latest, node.args))
        node.axes = axes_of(node)
        if node.op in ("range", "tiles"):
            node.body.params[0].axes = all_axes(loop_bounds(node))
        if node.block:
            node.block.results = tuple(map(latest, node.block.results))


def refresh_axes(block: Block) -> None:
    """Works out the axes of every node again, after a pass has changed some arguments."""
    replace(block, {})


def become(node: Node, other: Node) -> None:
    """Overwrites `node` with the op, arguments and attributes of `other`, so that all of its users get that value."""
    node.op, node.type, node.args, node.attrs = other.op, other.type, other.args, other.attrs
    node.axes, node.block = other.axes, other.block


def duplicate(node: Node) -> Node:
    """A shallow copy of a node, which has the same arguments and the same block."""
    return Node(node.op, node.type, node.args, dict(node.attrs), node.axes, node.block, node.at, node.name)


def index_op(op: str, operands: list[Expr]) -> Expr | None:
    """Applies an i32 op in the index algebra, or gives None if it has no form there.

    The algebra does not wrap, so the result may be too large for an i32.
    """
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
        case "and" if count is not None and count >= 0 and (count + 1).bit_count() == 1:
            return a % (count + 1)
    return None


INDEX_OPS = frozenset({"add", "sub", "neg", "mul", "minimum", "maximum", "floordiv", "mod", "shl", "shr", "and"})
"""The ops that `index_op` may be able to express."""
HOST_DEPTH = 16
"""How many ops deep the planner looks into an index. The limit keeps long chains from taking quadratic time."""


def fits_i32(value: Expr) -> bool:
    """Whether every value that an expression can have fits an i32."""
    return value.low >= index.INT_MIN and value.high <= index.INT_MAX


def host_value(node: Node, depth: int = HOST_DEPTH) -> Expr | None:
    """An i32 node as an expression of extents and scalars, or None if it depends on an axis or on data."""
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
    """A key for the indices of an access.

    Two accesses of a tensor with equal keys touch the same element at each point.

    Each index becomes its axis if it is a bare one, an `Expr` if the host can work it out, and otherwise stays its
    node.
    """
    return tuple(n.attrs["axis"] if n.op == "index" else host_value(n) or n for n in indices(access))


def is_whole(access: Node) -> bool:
    """Whether each index of an access is a bare axis that covers its dimension."""
    extents = tuple(axis.extent if isinstance(axis, Axis) else None for axis in position(access))
    return bool(extents == access.attrs["tensor"].shape)
