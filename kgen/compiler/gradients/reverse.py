"""Walks a function backwards, handing each node's gradient to what it was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from kgen.compiler.faults import reporting_faults
from kgen.compiler.gradients.backward_graph import BackwardGraph, GatedTerm, LoadGradient, tensors_read
from kgen.compiler.gradients.derivatives import pull_back, pull_back_reduction
from kgen.compiler.gradients.gathers import Gatherer, GradientPart
from kgen.compiler.gradients.positions import Positions
from kgen.compiler.gradients.scans import pull_back_scan
from kgen.compiler.gradients.winners import elect_winners, is_last_point
from kgen.compiler.planning.dataflow import inputs, stores_in
from kgen.compiler.planning.disjoint import are_disjoint
from kgen.errors import CompileGradientError, Source
from kgen.ir.index import variable
from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.tensor import LOOPS, Function, Tensor, bound_axes, extent_symbol, fill_of, indices, stored
from kgen.ir.types import f32

_PASS_ZEROS = frozenset({"add", "sub", "neg", "where", "minimum", "maximum"})
"""The ops whose slope is always finite, so that a gradient of 0 stays 0 with no test."""
_MOST_COMPARED_STORES = 64
"""The most earlier stores that a store is compared with, to prove that it overwrites none of them."""


@reporting_faults
def differentiate(function: Function, wanted: Sequence[int], seeded: Sequence[int], op_by_op: bool = False) -> Function:
    """Derives the backward function, for the `wanted` parameters and the `seeded` results, both given by position.

    The backward function takes the forward arguments, then the gradient of each seeded result, and returns the
    gradients of the wanted arguments. It is the gradient of `elect_winners(function)`, which is what the forward pass
    should run.

    `op_by_op` is for a function that fuses ops which could as well have run apart. It gives the gradient that they
    would have given apart. A gradient that comes through memory has lost the gates of `where`, and is rounded to its
    array's type. So with this option too, a gradient of 0 stays 0 whatever the slope, and that of a narrow float is
    rounded.
    """
    function, elected = elect_winners(function)
    params = [param for n in wanted if isinstance(param := function.params[n], Tensor)]
    reverse = _Reverse(function, params, elected, op_by_op)
    seeds = [reverse.seed(function.returns[n], "grad" if len(seeded) == 1 else f"grad{n}") for n in seeded]
    reverse.run()
    returns = tuple(reverse.gatherer.gradient(p, reverse.parts.get(p, []), p.dtype) for p in params)
    body = Block(reverse.graph.needed(returns))
    for node in walk(body):
        if node.attrs.get("fetches"):
            reverse.refuse(
                "it uses what kg.atomic gives, which may differ when the backward pass runs it again", node.at
            )
    used = {node.attrs["tensor"] for node in walk(body) if "tensor" in node.attrs}
    made = [tensor for tensor in reverse.graph.made if tensor in used]
    doc = f"The gradients of {', '.join(param.name for param in params)} in {function.name}."
    name = f"{function.name}_backward"
    return Function(name, (*function.params, *seeds), made, body, returns, function.fast_math, doc, function.at)


class _Reverse:
    """One walk back through a function. A value is **active** if it varies smoothly with the `wanted` tensors."""

    def __init__(self, function: Function, wanted: Sequence[Tensor], elected: frozenset[Node], op_by_op: bool) -> None:
        self.elected, self.op_by_op = elected, op_by_op
        self.function, self.graph = function, BackwardGraph(function)
        self.positions = Positions(self.graph)
        reduced = {axis for node in function.body.nodes if node.op == "reduce" for axis in bound_axes(node)}
        self.gatherer = Gatherer(self.positions, reduced)
        self.terms: dict[Node, list[GatedTerm]] = {}
        """The parts of each value's gradient that its users have handed back so far."""
        self.parts: dict[Tensor, list[GradientPart]] = {}
        """The gradient of what each tensor holds at the current point of the walk."""
        self.active: set[Node | Tensor] = set(wanted)
        """The active values and tensors."""
        self.bits: set[Node | Tensor] = set()
        """The integers that hold the bits of something active. A float that is made from them is active again."""
        self.active_stores: dict[Tensor, list[Node]] = {}
        """For each tensor, the statements that the walk has yet to reach and that store something active into it."""
        self.contents: dict[Node, tuple[Node, Tensor, Tensor]] = {}
        """For each store of minima or maxima: what it stored, and copies of its tensor before and after."""
        self.scan_seeds: dict[Node, dict[int, GatedTerm]] = {}
        """For each scan, the gradients of its results by position."""
        for node in function.body.nodes:
            self._forward(node)

    def refuse(self, reason: str, at: Source | None) -> NoReturn:
        """Raises the error for a kernel that has no derived gradient."""
        name = self.function.name
        remedy = f"Give it a rule with @{name}.backward, or call it on detached arrays."
        raise CompileGradientError(
            f"the gradient of {name} cannot be derived: {reason}", at or self.function.at, remedy
        )

    def _forward(self, node: Node) -> None:
        """Adds a forward node to the backward function, and notes whether it and what it writes are active."""
        sources, written = [*inputs(node), *tensors_read(node)], [s.attrs["tensor"] for s in stores_in(node)]
        for tensor in written:
            if tensor in self.function.params:
                self.refuse(f"it stores into its argument {tensor.name}", node.at)
        if node.attrs.get("fetches"):
            sources += written
        is_active, has_bits = not self.active.isdisjoint(sources), not self.bits.isdisjoint(sources)
        kind = node.type and node.dtype.kind
        if node.op == "bitcast" or (node.block and any(inner.op == "bitcast" for inner in walk(node.block))):
            is_active = has_bits = is_active or has_bits
        if is_active and kind in ("f", None):
            self.active.update([node, *(tensor for tensor in written if tensor.dtype.kind == "f")])
        if has_bits and kind in ("i", "u", None):
            self.bits.update([node, *(tensor for tensor in written if tensor.dtype.kind in "iu")])
        if is_active:
            for tensor in written:
                self.active_stores.setdefault(tensor, []).append(node)
        if node.op == "assert":
            self.positions.learn(node.args[0])
        if node.op == "store" and node.attrs["mode"] in ("min", "max") and written[0] in self.active:
            # The value will be compared with what the store left, so both must have the same bits.
            (value, where), before = stored(node), self.graph.copy(written[0], "before")
            value = self.graph.pinned_bits(value)
            self.graph.store(written[0], indices(node), value, [where], node.attrs["mode"], node.axes)
            self.contents[node] = value, before, self.graph.copy(written[0], "after")
        else:
            self.graph.append(node)

    def seed(self, result: Tensor, hint: str) -> Tensor:
        """Makes a parameter for the gradient of a result, with asserts that it has that result's shape."""
        graph, name = self.graph, self.graph.name(hint)
        seed = Tensor(name, result.dtype, tuple(variable(extent_symbol(name, d)) for d in range(len(result.shape))))
        for d, (own, wanted) in enumerate(zip(seed.shape, result.shape, strict=True)):
            sizes = graph.size(own), graph.size(wanted)
            message = f"dimension {d} of {name} is {{0}}, but that of its result is {{1}}"
            graph.add("assert", None, graph.op("eq", *sizes), *sizes, error="shape", message=message, remedy=None)
            self.positions.equate(extent_symbol(name, d), self.positions.canonical(wanted))
        self.parts.setdefault(result, []).append(seed)
        return seed

    def run(self) -> None:
        """Walks the nodes from the last to the first."""
        for node in reversed(self.function.body.nodes):
            self.graph.at = node.at
            if node.op == "store":
                self._store(node)
            elif node.op in LOOPS:
                tensors = [store.attrs["tensor"] for store in stores_in(node)]
                if any(tensor in self.parts and self.active_stores.get(tensor) for tensor in tensors):
                    self.refuse("it has a loop", node.at)
            elif node in self.scan_seeds:
                self._scan(node, self.scan_seeds[node])
            elif node in self.terms:
                self._value(node, self.terms.pop(node))
        self.graph.at = self.function.at

    def _give(self, node: Node, term: GatedTerm, axes: frozenset[Axis]) -> None:
        """Adds a term to a node's gradient.

        It counts once for each point along `axes`, so it is summed over those the node lacks.
        """
        if node in self.active:
            self.terms.setdefault(node, []).append(self.graph.summed(term, axes - node.axes))

    def _value(self, node: Node, terms: list[GatedTerm]) -> None:
        """Hands the gradient of a value on to its operands."""
        graph = self.graph
        if node.op == "load":
            self._load(node, terms)
        elif node.op == "cast":
            if self.op_by_op and node.type != f32:
                value, gates = graph.total(terms)
                terms = [GatedTerm(graph.cast(graph.cast(value, node.dtype), f32), gates)]
            for term in terms:
                self._give(node.args[0], term, node.axes)
        elif node.op == "reduce":
            term = pull_back_reduction(graph, node, graph.total(terms))
            self._give(node.args[0], term, node.axes.union(bound_axes(node)))
        elif node.op == "result" and node.args[0].op == "scan":
            self.scan_seeds.setdefault(node.args[0], {})[node.attrs["position"]] = graph.total(terms)
        elif node.op == "result" and node.args[0].op == "store":
            self.refuse("it uses what kg.atomic gives, which depends on the order of the elements", node.at)
        elif node.op == "result":
            self.refuse("it has a loop", node.args[0].at)
        elif node.op == "bitcast" and node.args[0].type != node.type:
            self.refuse("it builds a float from the bits of another", node.at)
        else:
            whole = graph.total(terms)
            if self.op_by_op and node.op not in _PASS_ZEROS:
                whole = GatedTerm(whole.value, (*whole.gates, graph.op("ne", whole.value, 0)))
            for position, arg in enumerate(node.args):
                if arg in self.active and (part := pull_back(graph, node.op, node.args, node, position, whole)):
                    self._give(arg, part, node.axes)

    def _scan(self, scan: Node, seeds: dict[int, GatedTerm]) -> None:
        """Hands back the gradients of a scan's results. A row that no arm uses gets none."""
        graph, (axis,) = self.graph, bound_axes(scan)
        values = {position: graph.gated(*term) for position, term in seeds.items()}
        arms = [GatedTerm(graph.const(0), graph.arm_gates(term.gates)) for term in seeds.values()]
        used = graph.summed(graph.total(arms), frozenset([axis])).gates
        for operand, (value, gates) in pull_back_scan(self.positions, scan, values):
            self._give(operand, GatedTerm(value, (*gates, *used)), scan.axes)

    def _load(self, load: Node, terms: list[GatedTerm]) -> None:
        """Makes the gradient of a load a part of its tensor's, and gives its fill the share outside the tensor."""
        graph, tensor, at, fill = self.graph, load.attrs["tensor"], indices(load), fill_of(load)
        if fill and fill in self.active and (inside := graph.inside(tensor, at)):
            value, gates = graph.total(terms)
            self._give(fill, GatedTerm(value, (*gates, graph.op("not", graph.fold("and", inside)))), load.axes)
        if tensor in self.active:
            extra = load.axes.difference(*(index.axes for index in at))
            # Sums stay apart, so that each can be gathered as a product.
            plain = [term for term in terms if term.value not in graph.sums]
            apart = [term for term in terms if term not in plain] + ([graph.total(plain)] if plain else [])
            self.parts.setdefault(tensor, []).extend(LoadGradient(at, graph.summed(term, extra)) for term in apart)

    def _store(self, store: Node) -> None:
        """Gives a stored value the gradient of the positions that it went to.

        A plain store also overwrote what was there, so the tensor's gradient becomes 0 at those positions for the
        earlier stores.
        """
        graph, tensor, mode, at = self.graph, store.attrs["tensor"], store.attrs["mode"], indices(store)
        earlier = self.active_stores.get(tensor, [])
        if is_active := bool(earlier) and earlier[-1] is store:
            earlier.pop()
        if tensor not in self.parts or not (is_active or earlier):
            return
        if mode in ("exchange", "compare"):
            self.refuse("which value kg.atomic leaves depends on the order of the elements", store.at)
        parts, (value, where) = self.parts[tensor], stored(store)
        whole = parts[0] if len(parts) == 1 and isinstance(parts[0], Tensor) else None
        whole = whole or self.gatherer.gradient(tensor, parts, f32)
        self.parts[tensor] = [whole]
        gates: tuple[Node, ...] = () if where.attrs.get("value") is True else (where,)
        is_plain = not gates and all(self.positions.form(index) is not None for index in at)
        gradient = graph.load(whole, at, guarded=not is_plain)
        lands = [*gates, *graph.inside(tensor, at)]
        if mode in ("min", "max"):
            self._share_among_extremes(store, whole, lands)
            return
        if is_active:
            may_repeat = mode == "set" and store.axes and store not in self.elected
            if may_repeat and not self.gatherer.is_injective(tensor, at, store.axes):
                gates += (is_last_point(graph, store, lands),)
            self._give(value, GatedTerm(gradient, gates), store.axes)
        is_apart = len(earlier) <= _MOST_COMPARED_STORES and all(
            other.op == "store" and are_disjoint(store, other) for other in earlier
        )
        if mode == "set" and not is_apart:
            left = graph.copy(whole, f"{tensor.name}_grad")
            graph.store(left, at, graph.const(0), lands, along=store.axes)
            self.parts[tensor] = [left]

    def _share_among_extremes(self, store: Node, whole: Tensor, lands: list[Node]) -> None:
        """Hands back the gradient of a store of minima or maxima.

        An element that kept its value keeps its gradient. Otherwise the gradient goes to the last point that gave the
        extreme.
        """
        graph, at, tensor, value = self.graph, indices(store), store.attrs["tensor"], stored(store)[0]
        compared, *contents = self.contents[store]
        before, after = (graph.load(content, at, guarded=True) for content in contents)
        gives = [*lands, graph.op("ne", before, after), graph.op("eq", graph.cast(compared, f32), after)]
        wins = (*gives, is_last_point(graph, store, gives)) if store.axes else tuple(gives)
        self._give(value, GatedTerm(graph.load(whole, at, guarded=True), wins), store.axes)
        left = graph.copy(whole, f"{tensor.name}_grad")
        graph.store(left, at, graph.const(0), gives, along=store.axes)
        self.parts[tensor] = [left]
