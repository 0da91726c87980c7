"""The gradient of a scan, which is a linear recurrence, and so is itself a scan from the other end.

With `y[i] = f(y[i - 1], x[i])`, the whole gradient `G[i]` of `y[i]` is its own gradient plus `J[i + 1] * G[i + 1]`,
where `J` is the slope of `f` by its first argument. Each step is thus an affine map of `G`. Affine maps compose, so
they can be scanned. For a scan of several values, `J` is a matrix.
"""

from collections.abc import Sequence

from kgen.compiler.gradients.backward_graph import BackwardGraph, GatedTerm
from kgen.compiler.gradients.derivatives import pull_back
from kgen.compiler.gradients.positions import Positions
from kgen.compiler.planning.state import extent_of
from kgen.errors import CompileGradientError
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.types import f32

_COMPARISONS = frozenset({"maximum", "minimum", "lt", "le", "eq", "ne"})


def pull_back_scan(positions: Positions, scan: Node, seeds: dict[int, Node]) -> list[tuple[Node, GatedTerm]]:
    """The gradients of a scan's operands, and of what its block reads from outside.

    `seeds` has those of its results.
    """
    graph, block, (axis,) = positions.graph, scan.body, scan.attrs["over"]
    count, place = len(block.results), positions.new(axis)

    def flipped(value: Node, beyond: int = 0) -> Node:
        """A value mirrored along the axis, and read `beyond` positions further on."""
        return positions.moved(value, {axis: extent_of(axis) - 1 + beyond - place})

    if scan.attrs["kind"] == "sum":
        (total,) = _scanned(graph, [flipped(seeds[0])], axis, _sum_block(), "sum")
        return [(scan.args[0], GatedTerm(flipped(total)))]
    # Evaluate the block again at every position, on the previous result and the new operand.
    floats = [n for n in range(count) if scan.args[n].type == f32]
    results = [_result(graph, scan, n) for n in range(count)]
    earlier = [positions.moved(result, {axis: place - 1}) for result in results]
    # A tie must fall the same way for the earlier value and for the new one, or the two shares would not add up.
    compares = any(node.op in _COMPARISONS for node in block.nodes)
    operands = [graph.pinned_bits(arg) if compares else arg for arg in scan.args]
    values = dict(zip(block.params, (*earlier, *operands), strict=True))
    for node in block.nodes:
        values[node] = graph.add(node.op, node.dtype, *(values.get(arg, arg) for arg in node.args), **node.attrs)
    is_later, zero = graph.op("lt", 0, graph.index(axis)), graph.const(0)
    # Scan the affine maps from the far end, which gives the whole gradient of each result.
    slopes = {n: _through(graph, block, values, {n: graph.const(1)}) for n in floats}
    matrix = [
        graph.gated(flipped(graph.gated(*slopes[n].get(block.params[m], GatedTerm(zero))), 1), [is_later])
        for m in floats
        for n in floats
    ]
    own = [flipped(seeds.get(n, zero)) for n in floats]
    whole = [flipped(value) for value in _scanned(graph, own + matrix, axis, _affine_block(len(floats)))[: len(floats)]]
    # Take that back through the block to the operands. The first result is the first operand itself.
    pulled = _through(graph, block, values, dict(zip(floats, whole, strict=True)))
    found = [(scan.args[n], GatedTerm(g, (graph.op("not", is_later),))) for n, g in zip(floats, whole, strict=True)]
    for node, (value, gates) in pulled.items():
        if node not in block.params[:count]:
            operand = scan.args[block.params.index(node) - count] if node in block.params else node
            found.append((operand, GatedTerm(value, (*gates, is_later))))
    return found


def _through(
    graph: BackwardGraph, block: Block, values: dict[Node, Node], seeds: dict[int, Node]
) -> dict[Node, GatedTerm]:
    """Takes the gradients `seeds` of a block's results back to its parameters, and to what it reads from outside."""
    terms: dict[Node, list[GatedTerm]] = {}
    for position, seed in seeds.items():
        terms.setdefault(block.results[position], []).append(GatedTerm(seed))
    for node in reversed(block.nodes):
        if node not in terms:
            continue
        if node.op == "bitcast":
            raise CompileGradientError("a bitcast in the function of a scan has no gradient", node.at)
        term, args = graph.total(terms.pop(node)), [values.get(arg, arg) for arg in node.args]
        for position, arg in enumerate(node.args):
            if arg.dtype.kind == "f" and (part := pull_back(graph, node.op, args, values[node], position, term)):
                terms.setdefault(arg, []).append(part)
    return {node: graph.total(parts) for node, parts in terms.items()}


def _result(graph: BackwardGraph, scan: Node, position: int) -> Node:
    """Adds one result of a scan."""
    return graph.append(Node("result", scan.args[position].type, (scan,), {"position": position}, scan.axes))


def _scanned(
    graph: BackwardGraph, values: Sequence[Node], axis: Axis, block: Block, kind: str | None = None
) -> list[Node]:
    """Adds a scan, and gives its results."""
    axes = frozenset([axis]).union(*(value.axes for value in values))
    scan = graph.append(Node("scan", None, tuple(values), {"over": (axis,), "kind": kind}, axes, block, graph.at))
    return [_result(graph, scan, n) for n in range(len(values))]


def _sum_block() -> Block:
    """The block of a running sum."""
    params = Node("param", f32), Node("param", f32)
    total = Node("add", f32, params)
    return Block([total], params, (total,))


def _affine_block(size: int) -> Block:
    """The block that composes two maps `v -> offset + matrix @ v`, each given as its offset and then its rows."""
    width = size + size * size
    block = Block(params=tuple(Node("param", f32) for _ in range(2 * width)))
    first, second = block.params[:width], block.params[width:]

    def apply(op: str, a: Node, b: Node) -> Node:
        block.nodes.append(Node(op, f32, (a, b)))
        return block.nodes[-1]

    def row_times(row: int, column: Sequence[Node]) -> Node:
        total, *rest = (apply("mul", second[size + row * size + n], column[n]) for n in range(size))
        for term in rest:
            total = apply("add", total, term)
        return total

    offsets = [apply("add", second[row], row_times(row, first[:size])) for row in range(size)]
    block.results = (*offsets, *(row_times(row, first[size + n :: size]) for row in range(size) for n in range(size)))
    return block
