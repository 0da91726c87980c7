"""Gathers the gradients of loads whose indices are chains, such as those that wrap, clamp or reflect.

Where each index has one axis, an element folds the load's gradient straight from its formula. Otherwise the loads that
have the same steps are gathered into one padded tensor, and that is folded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kgen.compiler.gradients.backward_graph import GatedTerm, LoadGradient
from kgen.compiler.gradients.chains import Chain, Interval, Step, chain_of
from kgen.compiler.gradients.folds import Fold, folded
from kgen.compiler.gradients.positions import Positions
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import f32, i32

_NEAR = 64
"""Loads share a padded tensor only if their intervals end this close together."""
_MOST_SCALED = 2
"""The most indices of a load that may be scalings. Their windows multiply, and more would take long to compile."""


class _Member(NamedTuple):
    """A load, with a chain for each index, or None for one that is not a chain with axes of its own."""

    load: LoadGradient
    chains: list[Chain | None]
    folds: list[Fold]


class ChainedLoads:
    """Collects such loads of one tensor. `gather` makes the gradient of a padded tensor from that of its loads."""

    def __init__(
        self,
        positions: Positions,
        tensor: Tensor,
        gather: Callable[[Tensor, list[LoadGradient]], Tensor],
        can_gather: Callable[[LoadGradient], bool],
    ) -> None:
        self._can_gather = can_gather
        self._positions, self._graph, self._tensor, self._gather = positions, positions.graph, tensor, gather
        self._groups: list[list[_Member]] = []

    def take(self, load: LoadGradient) -> bool:
        """Adds a load, and says so, if some index of it has steps and none needs a scatter anyway."""
        chains, folds = list[Chain | None](), []
        for d, (index, extent) in enumerate(zip(load.at, self._tensor.shape, strict=True)):
            is_apart = all(index.axes.isdisjoint(other.axes) for other in (*load.at[:d], *load.at[d + 1 :]))
            chain = chain_of(self._positions, index, extent) if is_apart else None
            chains.append(chain)
            low, high = chain.interval if chain else (Expr(0), extent - 1)
            interval = Interval(self._positions.canonical(low), self._positions.canonical(high))
            folds.append(Fold(interval, chain.steps if chain else (), extent))
        if not any(fold.steps for fold in folds) or sum(bool(c and c.is_scaled) for c in chains) > _MOST_SCALED:
            return False
        others = tuple(self._graph.const(0, i32) if c else index for c, index in zip(chains, load.at, strict=True))
        if not self._can_gather(LoadGradient(others, GatedTerm(self._graph.const(0)))):
            return False
        group = next((group for group in self._groups if all(map(_are_near, group[0].folds, folds))), None)
        if group is None:
            self._groups.append(group := [])
        group.append(_Member(load, chains, folds))
        return True

    def gradients(self, element: Sequence[Node]) -> list[Node]:
        """The parts of an element's gradient that come from the loads that were taken."""
        values = []
        for group in self._groups:
            chains = [chain for member in group for chain in member.chains]
            is_direct = all(chain and chain.affine and len(chain.affine[0]) <= 1 for chain in chains)
            branches = any(step.branches for fold in group[0].folds for step in fold.steps)
            if is_direct and (len(group) == 1 or not branches):
                values += [self._direct(member, element) for member in group]
            else:
                values.append(self._through_padding(group, element))
        return values

    def _direct(self, member: _Member, element: Sequence[Node]) -> Node:
        """Folds the gradient of a load in which no index has several axes."""
        graph, positions, folds, axes = self._graph, self._positions, [], []
        for chain, fold in zip(member.chains, member.folds, strict=True):
            assert chain
            assert chain.affine
            coefficients, offset = chain.affine
            axis, coefficient = next(iter(coefficients.items()), (None, 1))
            steps = (Step("mul", Expr(coefficient)), Step("add", offset), *fold.steps)
            folds.append(Fold(Interval(Expr(0), extent_of(axis) - 1 if axis else Expr(0)), steps, fold.extent))
            axes.append(axis)
        value = graph.gated(*member.load.term)

        def source(at: Sequence[Node]) -> Node:
            places, gates = {}, []
            for axis, position in zip(axes, at, strict=True):
                if axis is None:
                    gates.append(graph.op("eq", position, 0))
                    continue
                places[axis] = positions.standing_for(position)
                if not positions.renamed(axis, places[axis]):
                    gates += [graph.op("le", 0, position), graph.op("lt", position, graph.size(extent_of(axis)))]
            return graph.gated(positions.moved(value, places), gates)

        return folded(positions, folds, source, element)

    def _through_padding(self, group: list[_Member], element: Sequence[Node]) -> Node:
        """Gathers the gradients of some loads at the positions of their sources, and folds the sum."""
        graph, folds = self._graph, []
        for along in zip(*(member.folds for member in group), strict=True):
            low = min((fold.interval.low for fold in along), key=lambda end: end.constant)
            high = max((fold.interval.high for fold in along), key=lambda end: end.constant)
            folds.append(along[0]._replace(interval=Interval(low, high)))

        def from_corner(at: Sequence[Node]) -> tuple[Node, ...]:
            lows = (fold.interval.low for fold in folds)
            return tuple(
                n if low == 0 else graph.op("sub", n, graph.size(low)) for n, low in zip(at, lows, strict=True)
            )

        loads = []
        for load, chains, _ in group:
            sources = [chain.source if chain else index for chain, index in zip(chains, load.at, strict=True)]
            loads.append(LoadGradient(from_corner(sources), load.term))
        like = Tensor(f"{self._tensor.name}_padded", f32, tuple(fold.interval.length for fold in folds))
        padded = self._gather(like, loads)
        return folded(self._positions, folds, lambda at: graph.load(padded, from_corner(at), guarded=True), element)


def _are_near(a: Fold, b: Fold) -> bool:
    """Whether two folds have the same steps, and nearly the same interval."""
    gaps = [(mine - other).literal for mine, other in zip(a.interval, b.interval, strict=True)]
    return a.steps == b.steps and all(gap is not None and abs(gap) <= _NEAR for gap in gaps)
