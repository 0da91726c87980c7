"""The two sides of a tiled product, and what an engine that multiplies them must offer."""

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
from kgen.compiler.scheduling.dims import Dim, length_of, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, bits_for
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer
from kgen.ir.types import DType


@dataclass(eq=False)
class Operand:
    """A product of `factors`, as a matrix of `side` by `depth`. Along all other `dims` it has one position."""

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
        """Whether memory is contiguous along the depth, and how many elements load together along the way it is."""
        nodes = surface(self.factors)
        moved = traffic(context.planning, nodes)
        along_depth = sum(moved[a] for a in self.depth.axes) > sum(moved[a] for a in self.side.dim.axes)
        return along_depth, vector_length(
            context.planning, context.dims, self.depth if along_depth else self.side.dim, nodes
        )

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
    length = 0
    """The items of shared memory that it needs, in `slot`."""
    slot: Slot

    @abstractmethod
    def write(self, values: list[Node], guards: list[Guard]) -> None:
        """Stages a slab. `values` are as `Operand.values` gives them, and those whose guard fails count as zero."""


class Engine(ABC):
    """Holds the accumulators of one product, or of several that have the same left operand."""

    operands: Sequence[Operand]
    """The left one, and then the right one of each product."""
    least_slab = 1
    shuns_guards = False
    """It is so quick that guards on loads would slow it, and its code is short enough to stand twice."""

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
        """Adds one slab. The panel of a resident operand holds them all, and this one begins at `first`.

        Panels hold zeros past the end, so only an engine for which those are not neutral asks if a position `exists`.
        """

    @abstractmethod
    def finish(self) -> list[Node]:
        """The totals of each product, in the order that `start` took them."""


def deal_threads(context: Context, first: tuple[int, Iterable[int]], second: tuple[int, Iterable[int]]) -> list[Bits]:
    """Bits for two tiles, each given as its size and the bits that must be registers. The first gets the lanes."""
    sizes = bits_for(first[0]), bits_for(second[0])
    ours, theirs = ([(n, b) for b in range(sizes[n]) if b not in {*tile[1]}] for n, tile in enumerate((first, second)))
    # A square of registers shares the most index arithmetic, which matters where that divides by uniforms.
    divides = any(len(dim.axes) > 1 and length_of(dim.axes[1:]).literal is None for dim in context.schedule.depths)
    order = ours[:LANE_BITS] + theirs + ours[LANE_BITS:] if divides else ours + theirs
    dealt = dict(zip(order, range(bits_for(context.schedule.threads)), strict=False))
    return [tuple(dealt.get((n, bit)) for bit in range(size)) for n, size in enumerate(sizes)]
