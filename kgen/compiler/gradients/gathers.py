"""Builds the gradient of a tensor from the gradients of its loads.

The plain rule for a load `x[i + r]` is `x_grad[i + r] += g[i, r]`, which needs atomics. Here each element `y` gathers
instead: `x_grad[y] = sum(g[y - r, r], over=r)`. No two stores meet, and the gradient of a convolution is again a
product.
"""

from __future__ import annotations

from collections.abc import Sequence

from kgen.compiler.gradients.backward_graph import GatedTerm, LoadGradient, factors_of
from kgen.compiler.gradients.chained_loads import ChainedLoads
from kgen.compiler.gradients.digits import in_digits
from kgen.compiler.gradients.inversion import HitCondition, Inversion
from kgen.compiler.gradients.positions import Positions
from kgen.compiler.gradients.scatters import scatter_sum
from kgen.compiler.planning.state import extent_of
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor, fill_of
from kgen.ir.types import DType, boolean, f32

GradientPart = LoadGradient | Tensor
"""A part of a tensor's gradient: that of one load, or a whole tensor of the same shape."""


class Gatherer:
    """Adds up the parts of a tensor's gradient. `reduced` are the axes that the forward function reduces along."""

    def __init__(self, positions: Positions, reduced: set[Axis]) -> None:
        self._positions, self._graph, self._reduced = positions, positions.graph, reduced

    def gradient(
        self, tensor: Tensor, parts: Sequence[GradientPart], dtype: DType, unpadded: Tensor | None = None
    ) -> Tensor:
        """Makes a tensor that holds the sum of the parts, and has the shape of `tensor`.

        If `tensor` stands for another one with a border, that is `unpadded`.
        """
        graph = self._graph
        loads = [self._with_conditions_as_gates(part) for part in parts if isinstance(part, LoadGradient)]
        element_axes = self._element_axes(tensor, loads)
        at = [graph.index(axis) for axis in element_axes]
        values = [graph.load(part, at) for part in parts if isinstance(part, Tensor)]
        chained = ChainedLoads(
            self._positions,
            tensor,
            gather=lambda padded, own: self.gradient(padded, own, f32, tensor),
            can_gather=lambda load: bool(self._solved(load, element_axes, tensor)),
        )
        for given in loads:
            solved = self._solved(given, element_axes, unpadded or tensor)
            if not solved:
                if not chained.take(given):
                    values.append(scatter_sum(graph, tensor, given.at, given.term, at))
                continue
            load, product, inversion = solved
            value = self._gathered(load.term, product, inversion)
            elements = [self._positions.node(element) for element in inversion.elements]
            if elements == at:
                values.append(value)
                continue
            home = graph.tensor(f"{tensor.name}_grad", dtype if len(parts) == 1 else f32, tensor.shape)
            inside = [graph.op("le", 0, elements[d]) for d in inversion.overhangs]
            inside += [graph.op("lt", elements[d], graph.size(tensor.shape[d])) for d in inversion.overhangs]
            graph.store(home, elements, value, inside)
            if len(parts) == 1:
                return home
            values.append(graph.load(home, at))
        values += chained.gradients(at)
        home = graph.tensor(f"{tensor.name}_grad", dtype, map(extent_of, element_axes))
        graph.store(home, at, graph.fold("add", values) if values else graph.const(0))
        return home

    def is_injective(self, tensor: Tensor, at: Sequence[Node], axes: frozenset[Axis]) -> bool:
        """Whether it is proved that no two points along `axes` fall on one element, through the indices `at`."""
        inversion = Inversion(self._positions, at, self._element_axes(tensor, []), self._reduced)
        return all(extent_of(axis) == 1 for axis in (*inversion.over, *axes.difference(inversion.places)))

    def _solved(
        self, load: LoadGradient, element_axes: Sequence[Axis], read: Tensor
    ) -> tuple[LoadGradient, tuple[Node, list[Node]] | None, Inversion] | None:
        """Solves a load's indices, as they are or else in digits. Gives that load, its product and the solution."""
        for is_split in False, True:
            if tried := in_digits(self._positions, load, self._reduced) if is_split else load:
                product = self._product(tried.term.value)
                inversion = Inversion(self._positions, tried.at, element_axes, self._reduced, bool(product), read.shape)
                if inversion.is_gather:
                    return tried, product, inversion
        return None

    def _with_conditions_as_gates(self, load: LoadGradient) -> LoadGradient:
        """Rewrites each index of the form `where(condition, index, -1)` as that index, with the condition as a gate."""
        at, gates = list(load.at), load.term.gates
        for d in range(len(at)):
            while at[d].op == "where" and at[d].args[2].op == "const" and at[d].args[2].attrs["value"] < 0:
                condition, index, _ = at[d].args
                if not condition.axes <= index.axes.union(*(other.axes for other in at[:d] + at[d + 1 :])):
                    break
                at[d], gates = index, (*gates, condition)
        return LoadGradient(tuple(at), GatedTerm(load.term.value, gates))

    def _element_axes(self, tensor: Tensor, loads: Sequence[LoadGradient]) -> list[Axis]:
        """An axis for each dimension of a tensor.

        It reuses a load's own where it can, so that gradients share their nodes.
        """
        element_axes: list[Axis] = []
        for d, extent in enumerate(tensor.shape):
            bare = (load.at[d].attrs["axis"] for load in loads if load.at[d].op == "index")
            fits = (axis for axis in bare if axis not in element_axes and self._positions.same(extent_of(axis), extent))
            element_axes.append(next(fits, None) or self._graph.axis(f"i{d}", extent))
        return element_axes

    def _product(self, value: Node) -> tuple[Node, list[Node]] | None:
        """Splits `value` into its one factor that is a sum of products, and its other factors.

        None if it has not just one.
        """
        factors = factors_of(value)
        sums = [factor for factor in factors if factor in self._graph.sums and factor.args[0].op == "mul"]
        return (sums[0], [factor for factor in factors if factor is not sums[0]]) if len(sums) == 1 else None

    def _gathered(self, term: GatedTerm, product: tuple[Node, list[Node]] | None, inversion: Inversion) -> Node:
        """The sum of a term over the points that fall on each element."""
        graph, positions, places = self._graph, self._positions, inversion.places
        conditions = inversion.conditions() + [HitCondition(positions.moved(gate, places)) for gate in term.gates]
        inner = [condition for condition in conditions if not condition.holds.axes.isdisjoint(inversion.over)]
        outer = [condition.holds for condition in conditions if condition not in inner]
        if product and not all(positions.renamed(axis, place) for axis, place in places.items()):
            return graph.gated(self._gathered_product(*product, inversion, inner), outer)
        value = graph.gated(positions.moved(term.value, places), [condition.holds for condition in inner])
        return graph.gated(graph.reduce("sum", value, inversion.over), outer)

    def _gathered_product(
        self, total: Node, scales: list[Node], inversion: Inversion, masks: list[HitCondition]
    ) -> Node:
        """Does what `_gathered` does, for a term that is the sum of products `total` times some `scales`.

        The sum over the points joins the product's own sum, and each mask goes on one factor, so that the whole can
        still be tiled.
        """
        graph, positions, places = self._graph, self._positions, inversion.places
        bound = {axis: graph.axis(axis.name, extent_of(axis)) for axis in total.attrs["over"]}
        within = {**places, **{axis: positions.new(fresh) for axis, fresh in bound.items()}}
        pairs = [(factor, positions.moved(factor, within), bound) for factor in factors_of(total.args[0])]
        outside = []
        for scale in scales:
            moved = positions.moved(scale, places)
            if moved.axes.isdisjoint(inversion.over):
                outside.append(moved)
            else:
                pairs.append((scale, moved, {}))
        factors, unused = [], list(masks)
        for factor, moved, hidden in pairs:
            visible = factor.axes.difference(hidden)
            own = [mask for mask in masks if (mask.axis in visible if mask.axis else mask.holds.axes <= moved.axes)]
            unused = [mask for mask in unused if mask not in own]
            factors.append(graph.masked(moved, [mask.holds for mask in own if not self._is_implied(mask, factor)]))
        factors += [graph.where(mask.holds, 1, 0) for mask in unused]
        value = graph.reduce("sum", graph.fold("mul", factors), [*bound.values(), *inversion.over])
        if not outside or not inversion.over:
            return graph.fold("mul", [value, *outside])
        # An element that nothing reads gets 0, even if its own factor is not finite.
        exists = graph.fold("and", [graph.const(True, boolean), *(mask.holds for mask in masks)])
        return graph.gated(graph.fold("mul", [value, *outside]), [graph.reduce("any", exists, inversion.over)])

    def _is_implied(self, mask: HitCondition, factor: Node) -> bool:
        """Whether a mask is needless on a factor, which is a load that gives 0 where that axis is out of range."""
        load = factor.args[0] if factor.op == "cast" else factor
        if not (mask.is_range and mask.axis and load.op == "load") or fill_of(load) or load in self._graph.stale:
            return False
        length = extent_of(mask.axis)
        return any(
            index.attrs.get("axis") is mask.axis and self._positions.same(length, extent)
            for index, extent in zip(load.args, load.attrs["tensor"].shape, strict=True)
        )
