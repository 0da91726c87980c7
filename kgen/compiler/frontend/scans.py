"""Builds scans, and the user's own reductions, which are the last values of scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.body_graph import Frame
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.values import Operand, Strength, Value, axes_in, counted, describe
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DType, boolean, carrier, i32

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

Combine = Callable[[Any, Any], object]

_SCAN_OPS = {"sum": "add", "prod": "mul", "max": "maximum"}


class Scans:
    """Checks and builds `scan` nodes. What is scanned is one value, or a struct of them."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._operands = builder, builder.graph, builder.operands
        self._reductions = builder.reductions

    def cumulate(self, kind: str, thing: object, over: object, reverse: object = False) -> Value:
        """Builds a running sum, prod or max."""
        operand = self._operands.check(thing)
        dtype, _ = typing_of(operand)
        wide = i32 if dtype == boolean else carrier(dtype)
        axis = self._one_axis(over, [operand], f"kg.cum{kind}")
        node = self._reductions.without_absent(kind, self._operands.convert(operand, wide), [axis])
        value = self._operands.value(node, dtype if dtype.kind == "f" else wide)

        def combine(earlier: Value, later: Value) -> Operand:
            return self._builder.arithmetic.apply(_SCAN_OPS[kind], earlier, later)

        return self._directed(combine, value, [value], axis, reverse)[0]

    def scan(self, combine: Combine, things: object, over: object, reverse: object = False) -> Any:
        """Builds `kg.scan(combine, things, over, reverse)`."""
        like, operands = self._take_apart(things, "kg.scan")
        axis = self._one_axis(over, operands, "kg.scan")
        self._require_present(operands, axis, "kg.scan")
        return structs.with_leaves(like, iter(self._directed(combine, like, operands, axis, reverse)))

    def reduce(self, combine: Combine, things: object, over: object, initial: object) -> Any:
        """Builds `kg.reduce(combine, things, over, initial)`.

        Several axes are taken row-major, so the last is reduced first.
        """
        like, operands = self._take_apart(things, "kg.reduce")
        identity = list(map(self._operands.check, structs.leaves(initial)))
        if len(identity) != len(operands):
            message = f"kg.reduce is given {counted(len(operands), 'value')}, but an initial of {len(identity)}"
            self._graph.fail(message, "Give an initial like the values: the identity of the function.")
        for axis in reversed(self._reductions.check_axes(over, operands, "kg.reduce")):
            self._require_present(operands, axis, "kg.reduce")
            operands = self._last(self._scan(combine, like, operands, axis), identity, axis)
        return structs.with_leaves(like, iter(operands))

    def _last(self, scanned: Sequence[Value], identity: Sequence[Operand], axis: Axis) -> list[Operand]:
        """The values at the end of an axis, or the identity if it has no positions."""
        builder, graph = self._builder, self._graph
        position = graph.index(axis)
        if axis in builder.axes.chunks:
            end = self._reductions.emit("max", position, [axis])
            exists = self._reductions.emit("any", graph.constant(True, boolean), [axis])
        else:
            end = self._operands.convert(self._operands.size(builder.axes.extent_of(axis) - 1), i32)
            exists = graph.emit("le", boolean, graph.constant(0, i32), end)
        is_last = graph.emit("eq", boolean, position, end)
        lasts = [builder.vectors.pick(self._operands.as_carrier(value), is_last, axis) for value in scanned]
        choices = [self._operands.value(last, value.dtype) for last, value in zip(lasts, scanned, strict=True)]
        condition = self._operands.value(exists)
        return [builder.arithmetic.apply("where", condition, *pair) for pair in zip(choices, identity, strict=True)]

    def _take_apart(self, things: object, what: str) -> tuple[object, list[Operand]]:
        """The form in which the user's function takes and gives `things`, and their leaves."""
        like = tuple(things) if isinstance(things, list) else things
        operands = list(map(self._operands.check, structs.leaves(like)))
        if not operands:
            self._graph.fail(f"{what} is given no values", "Give a tuple of at least one.")
        return like, operands

    def _one_axis(self, over: object, operands: Sequence[Operand], what: str) -> Axis:
        axes = self._reductions.check_axes(over, operands, what)
        if len(axes) != 1:
            self._graph.fail(f"a scan runs along one axis, not {len(axes)}", "Scan one axis at a time.")
        return axes[0]

    def _require_present(self, operands: Sequence[Operand], axis: Axis, what: str) -> None:
        """Refuses absent positions in the middle of a scan, since the user's function has no known identity."""
        if any(isinstance(x, Value) and x.node and self._reductions.presence(x.node, [axis]) for x in operands):
            message = f"{what} cannot run along an axis on which the bounds of kg.tiles depend"
            self._graph.fail(message, "Scan after the loop.")

    def _directed(
        self, combine: Combine, like: object, operands: Sequence[Operand], axis: Axis, reverse: object
    ) -> list[Value]:
        """Builds a scan from either end. One from the far end is a scan of the mirrored values, mirrored back."""
        builder = self._builder
        if not builder.statics.number(self._operands.check(reverse), "reverse"):
            return self._scan(combine, like, operands, axis)
        if axis in builder.axes.chunks:
            remedy = "Index from the end instead, as in x[n - 1 - j]."
            self._graph.fail("a scan cannot run backwards along an axis of kg.tiles, whose chunks go forwards", remedy)
        mirrored = [builder.vectors.mirror(x, axis) if isinstance(x, Value) else x for x in operands]
        return [builder.vectors.mirror(x, axis) for x in self._scan(combine, like, mirrored, axis)]

    def _scan(self, combine: Combine, like: object, operands: Sequence[Operand], axis: Axis) -> list[Value]:
        """Adds a scan. Its block is built again until its types hold what `combine` gives."""
        graph, at = self._graph, self._graph.at
        types = [dtype if dtype.kind == "f" else carrier(dtype) for dtype, _ in map(typing_of, operands)]
        while True:
            block, wanted = self._block(combine, like, types)
            graph.at = at
            if wanted == types:
                break
            types = wanted
        nodes = [self._operands.convert(x, carrier(t)) for x, t in zip(operands, types, strict=True)]
        chunks = self._builder.axes.chunks_along([axis])
        axes = axes_in(*operands).union([axis], *(chunk.axes for chunk in chunks))
        scan = graph.emit("scan", None, *nodes, *chunks, axes=axes, over=(axis,), kind=_kind_of(block))
        scan.block = block
        return [
            self._operands.value(graph.emit("result", carrier(t), scan, position=n), t) for n, t in enumerate(types)
        ]

    def _block(self, combine: Combine, like: object, types: list[DType]) -> tuple[Block, list[DType]]:
        """The block of a scan, and the types that its results call for."""
        builder, graph = self._builder, self._graph
        at, frame, depth = graph.at, Frame("scan"), builder.masks.depth
        params = [Node("param", carrier(t), at=at) for t in types * 2]
        values = map(self._operands.value, params, types * 2)
        graph.frames.append(frame)
        builder.masks.push(inherits=False)
        given = combine(structs.with_leaves(like, values), structs.with_leaves(like, values))
        builder.masks.pop_to(depth)
        graph.at = at
        things = structs.leaves(given)
        if len(things) != len(types):
            graph.fail(
                f"the function of this scan must give {counted(len(types), 'value')}, not "
                f"{describe(given) if structs.items(given) is None else len(things)}",
                "Return a tuple like each of its two arguments.",
            )
        operands = list(map(self._operands.check, things))
        pairs = zip(types, map(typing_of, operands), strict=True)
        wanted = [builder.arithmetic.promote((dtype, Strength.STRONG), typing)[0] for dtype, typing in pairs]
        results = tuple(self._operands.convert(x, carrier(t)) for x, t in zip(operands, wanted, strict=True))
        graph.frames.pop()
        nodes = self._hoist_invariants(frame.nodes, params)
        if any(node.axes for node in results):
            remedy = "Pass that value as one more of the tuple."
            graph.fail("the function of a scan reads a value that has axes", remedy)
        return Block(nodes, tuple(params), results), wanted

    def _hoist_invariants(self, nodes: Sequence[Node], params: Sequence[Node]) -> list[Node]:
        """Moves the nodes that do not depend on `params` in front of the scan, and gives the rest."""
        graph, inside = self._graph, dict.fromkeys(params)
        for node in nodes:
            if not any(arg in inside for arg in node.args):
                graph.frames[-1].nodes.append(node)
            elif node.op in POINTWISE:
                inside[node] = None
            else:
                graph.at = node.at
                remedy = "Keep it to pointwise arithmetic."
                graph.fail("the function of a scan cannot load at what it is given", remedy)
        return list(inside)[len(params) :]


def _kind_of(block: Block) -> str | None:
    """ "sum", "prod" or "max" if a scan's block is just that op, and otherwise None."""
    result = block.results[0]
    if len(block.results) == 1 and set(result.args) == set(block.params):
        return next((kind for kind, op in _SCAN_OPS.items() if op == result.op), None)
    return None
