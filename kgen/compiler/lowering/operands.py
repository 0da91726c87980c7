"""The two operands of a tiled product, and what an engine that multiplies them must offer.

In `kg.sum(a[m, k] * b[k, n], over=k)`, the left operand is `a[m, k]`, whose **side** is `m`. The right one is `b[k,
n]`, whose side is `n`. The **depth** of both is `k`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.tiles import Frame, Tile
from kgen.compiler.planning.dataflow import surface
from kgen.compiler.planning.strides import traffic
from kgen.compiler.scheduling.dims import Dim, needs_division, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, bits_for
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer
from kgen.ir.types import DType


@dataclass(eq=False)
class Operand:
    """One operand of a product, seen as a matrix of `side` by `depth`. Its elements are the product of `factors`.

    Along all its other `dims` it has one position.
    """

    factors: tuple[Node, ...]
    side: Tile
    depth: Dim
    dims: tuple[Dim, ...]
    resident: Tile | None
    """Its tile of the depth, if it comes from values that are already in the threads, and not from memory."""

    @property
    def role(self) -> str:
        """What a shader's text calls the parts of it that are read back from shared memory."""
        first = self.factors[0]
        loaded = (node.attrs["tensor"].name for node in surface([first]) if node.op == "load")
        return f"{first.name or next(loaded, 'operand').partition('#')[0]}_tile"

    def source(self, context: Context) -> tuple[bool, int]:
        """Whether the operand is contiguous in memory along the depth, and how many of its elements load together."""
        nodes = surface(self.factors)
        moved = traffic(context.planning, nodes)
        along_depth = sum(moved[a] for a in self.depth.axes) > sum(moved[a] for a in self.side.dim.axes)
        contiguous = self.depth if along_depth else self.side.dim
        return along_depth, vector_length(context.planning, context.dims, contiguous, nodes)

    def values(self, context: Context, frame: Frame, factors: Sequence[Node] = ()) -> list[Node]:
        """The operand in a frame, row-major over the registers of the side, then of the depth."""
        columns = [context.nodes(factor, self.dims, frame) for factor in factors or self.factors]
        return [
            functools.reduce(lambda a, b: context.emitter.op("mul", a, b), row) for row in zip(*columns, strict=True)
        ]


class Slot(NamedTuple):
    """Where a panel is in shared memory."""

    arena: Buffer
    first: int


class Panel(ABC):
    """Where a slab of an operand waits to be multiplied, and the layout of the threads that write it."""

    side_bits: Bits
    depth_bits: Bits
    item: tuple[DType, int]
    """The element type and the width of its items in shared memory."""
    length = 0
    """The items of shared memory that it needs, in `slot`."""
    slot: Slot

    @abstractmethod
    def write(self, values: list[Node], guards: list[Guard]) -> None:
        """Stages a slab. `values` are as `Operand.values` gives them, and those whose guard fails count as zero."""


class Engine(ABC):
    """A way of multiplying tiles. It holds the totals of one product, or of several with the same left operand.

    `Slabs` drives it: it asks for a `panel` for each operand, and calls `multiply` for each slab, between `start` and
    `finish`.
    """

    operands: Sequence[Operand]
    """The left one, and then the right one of each product."""
    least_slab = 1
    """The shortest slab that it can multiply."""
    shuns_guards = False
    """Whether it is so quick that guards on loads would slow it. Its code must be short enough to be emitted twice."""

    @abstractmethod
    def panel(self, operand: Operand, slab: int) -> Panel | None:
        """A panel for an operand, or None for one that the engine takes straight from registers."""

    def hold(self, operand: Operand, frame: Frame) -> None:
        """Takes an operand that has no panel."""
        raise NotImplementedError

    @abstractmethod
    def start(self, values: list[Node]) -> None:
        """Sets the totals. `values` are row-major over the registers of the left side, then of the right."""

    @abstractmethod
    def multiply(self, slab: int, first: Expr, exists: Callable[[Expr], Guard]) -> None:
        """Adds the product of one slab to the totals.

        The panel of a resident operand holds the whole depth, in which this slab begins at `first`. Panels hold zeros
        past the end of the depth, so only an engine for which zeros are not neutral needs to ask whether a position
        `exists`.
        """

    @abstractmethod
    def finish(self) -> list[Node]:
        """The totals of each product, in the order that `start` took them."""


def deal_threads(context: Context, first: tuple[int, Iterable[int]], second: tuple[int, Iterable[int]]) -> list[Bits]:
    """Shares the workgroup's thread bits between two tiles, and returns the bits of each.

    Each tile is given as its size, and the places of the bits that must be register bits. The first tile gets the
    lowest thread bits, so it should be the one along which memory is contiguous.
    """
    sizes = bits_for(first[0]), bits_for(second[0])
    ours, theirs = ([(n, b) for b in range(sizes[n]) if b not in {*tile[1]}] for n, tile in enumerate((first, second)))
    # A square of registers shares the most index arithmetic, which matters where that divides by uniforms.
    divides = any(map(needs_division, context.schedule.depths))
    order = ours[:LANE_BITS] + theirs + ours[LANE_BITS:] if divides else ours + theirs
    dealt = dict(zip(order, range(bits_for(context.schedule.threads)), strict=False))
    return [tuple(dealt.get((n, bit)) for bit in range(size)) for n, size in enumerate(sizes)]
