"""Emits the loops that cover inner dimensions, a tile at a time.

A sweep over 1,000 positions in tiles of 256 is a loop of 4 rounds, whose last chunk has 24 absent positions. A
dimension that fits in one tile needs no loop.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from kgen.compiler.lowering.accesses import address_of
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.hulls import distance, hull_of, mean_length
from kgen.compiler.lowering.tiles import Frame, Stretch, Tile, listed_tile, occupied, thread_offset
from kgen.compiler.planning.dataflow import HEAVY, cone, is_window, surface
from kgen.compiler.scheduling.dims import Dim, item_length, length_of
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, Unfit, bits_for, thread_bits
from kgen.ir.index import INT_MAX, Expr, ceil_div
from kgen.ir.nodes import Node
from kgen.ir.tensor import bound_axes
from kgen.ir.types import divide_up


def stretch_of(context: Context, dim: Dim, span: Node | None, frame: Frame, together: bool) -> Stretch:
    """The positions that a loop over `dim` covers, within `span` if there is one.

    With `together`, all threads take the same rounds if they can.
    """
    if span is None:
        assert dim.extent is not None
        return Stretch(Expr(0), dim.extent, dim.extent)
    tiles = [frame[d] for d in context.dims_of(span)]
    if length := span.attrs.get("length"):
        assert dim.extent is not None
        return Stretch(
            tiles[0].base * length, Expr(length), dim.extent, span, ends_evenly=dim.extent.divisible_by(length)
        )
    several = any(len(tile.offsets) > 1 for tile in tiles)
    if (several or (together and occupied(tiles))) and (hull := hull_of(context, span, frame)):
        return hull
    start, stop = own_bounds(context, span.args, frame)
    # A subgroup waits for the longest of its spans, which grows with the logarithm of their number.
    neighbours = sum(bit < LANE_BITS for bit in occupied(tiles))
    typical = mean_length(context, span) * (1 + neighbours / 2)
    return Stretch(start, distance(context, start, stop), stop, span, diverges=bool(occupied(tiles)), typical=typical)


def _realigned(context: Context, dim: Dim, access: Node, frame: Frame) -> Stretch | None:
    """A stretch over a whole row that starts a little early, so that `access` can move aligned vectors.

    If the row starts at address 6 and vectors have 4 elements, the stretch starts at position -2, which is address 4.
    The positions before 0 are absent. Returns None if the thread has more than one row.
    """
    others = [other for other in context.dims_of(access) if other is not dim]
    if dim.extent is None or not all(other in frame for other in others) or context.count(others, frame) > 1:
        return None
    first = address_of(context, access, frame | {dim: listed_tile(dim, [Expr(0)], [()], frozenset())})
    index, length = context.index, item_length(access)
    skew = index.name(context.emitter.op("and", index.node(first), length - 1), 0, length - 1)
    vectors = index.name(
        context.emitter.op("shr", index.node(first), bits_for(length)), *(end // length for end in first.range)
    )
    zero = vectors * length + skew - first
    return Stretch(-skew, dim.extent + (length - 1), dim.extent, ends_evenly=False, floor=Expr(0), zero=zero)


def own_bounds(context: Context, bounds: Sequence[Node], frame: Frame) -> tuple[Expr, Expr]:
    """The start and stop of this thread's one element. One that is absent gets an empty range."""
    dims = context.dims.of(bounds[0].axes | bounds[1].axes)
    if context.count(dims, frame) > 1:
        raise Unfit("elements of one thread would loop for different lengths")
    (start,), (stop,) = (context.exprs(bound, dims, frame) for bound in bounds)
    (present,) = context.present(dims, dims, frame)
    if present:
        chosen = context.index.masked(context.index.node(stop), present, context.index.node(start))
        stop = context.index.name(chosen, min(start.low, stop.low), max(start.high, stop.high))
    return start, stop


def chunk_tile(context: Context, dim: Dim, bits: Bits, stretch: Stretch, number: Expr | None) -> Tile:
    """The tile for chunk `number` of a stretch. With no number, the stretch has only one chunk."""
    trimmed = context.schedule.tile_length(dim) if dim is context.schedule.trimmed else None
    size = trimmed or 1 << len(bits)
    base = stretch.start if number is None else stretch.start + number * size
    tile = Tile(
        dim, bits, base, context.workgroup.thread, stretch, stretch.limits(size), number is None, trimmed=trimmed
    )
    if number is None and dim in context.schedule.unrolled and stretch.span is None:
        tile.limits, tile.held = (), stretch.length.constant
    key = ("tile", dim, bits, stretch, number)
    context.emitter.remember(key, tile)
    known: Tile = context.emitter.recall(key)
    if known is tile:
        name_positions(context, tile)
    return known


def name_positions(context: Context, tile: Tile) -> None:
    """Says what to call a tile's first position, its coordinates, and the part of it that the thread's number gives."""
    dim, index = tile.dim, context.index
    own = thread_offset(tile.thread, tile.bits)
    index.call(tile.base + own, str(dim))
    for monomial, _ in own.terms:
        index.call(Expr(0, ((monomial, 1),)), f"{dim}_thread")
    index.call(tile.base, f"{dim}_start")
    for axis in dim.axes if len(dim.axes) > 1 else ():
        index.call(tile.coordinate(tile.pulled[0] if tile.pulled else tile.base + own, (axis,)), axis.name)


def pulled_back(context: Context, tile: Tile, run: int) -> list[Expr]:
    """A tile's positions, where each `run` of them past the end repeats the last. The stretch must not be empty."""
    index, start, length = context.index, tile.stretch.start, tile.stretch.length
    positions, most = [], min(length.high, INT_MAX) // run - 1
    for position in tile.positions:
        group, within = divmod(position - start, run)
        pulled = context.emitter.op("min", index.node(group), index.node(length // run - 1))
        pulled.role = f"{tile.dim}_clamped"
        positions.append(start + index.name(pulled, 0, most) * run + within)
    return positions


@contextmanager
def chunk_numbers(context: Context, dim: Dim, stretch: Stretch, size: int, rolled: bool = False) -> Iterator[Expr]:
    """A loop over the chunks of a stretch. It gives their numbers. A driver is asked not to unroll a `rolled` one."""
    rounds, typical = ceil_div(stretch.length, size), None if stretch.typical is None else stretch.typical / size + 0.5
    with (
        context.workgroup.count(rounds, f"{dim}_chunk", stretch.diverges, INT_MAX // size, rolled, typical) as number,
        context.repeating(divide_up(dim.covered, size)),
    ):
        yield number


class Sweep:
    """Loops over the dimensions `dims`, within their `spans`.

    The code inside also uses the dimensions `beside` of the frame, so the sweep keeps off their thread bits. With
    `serial`, it uses no bits at all, and takes one position a round. A dimension whose span is the chunk of a `tiles`
    loop is already bound, and stays as it is.
    """

    def __init__(
        self,
        context: Context,
        dims: Iterable[Dim],
        spans: Iterable[Node],
        frame: Frame,
        beside: Iterable[Dim],
        serial: bool = False,
    ) -> None:
        self._context = context
        self._spans = {context.dims.holding[span.attrs["over"][0]]: span for span in spans}
        self.dims = tuple(dims)
        chunked = [dim for dim in self.dims if dim in self._spans and self._spans[dim].op == "param"]
        fresh = [dim for dim in self.dims if dim not in chunked]
        self._frame = {dim: tile for dim, tile in frame.items() if dim not in fresh}
        taken = occupied(frame[dim] for dim in (*beside, *chunked) if dim not in fresh)
        self.bits = {dim: frame[dim].bits for dim in chunked}
        wanted = {dim: () if serial else context.schedule.tiles.get(dim, ()) for dim in fresh}
        for dim in sorted(fresh, key=lambda dim: -len(thread_bits(wanted[dim]))):
            self.bits[dim] = tuple(bit for bit in wanted[dim] if bit not in taken)
            taken.update(thread_bits(self.bits[dim]))
        self._fresh = fresh

    def _realigned_by(self, dim: Dim) -> Node | None:
        row, access = self._context.schedule.realigned or (None, None)
        return access if row is dim else None

    def _stretch(self, dim: Dim, frame: Frame, together: bool) -> Stretch:
        access = self._realigned_by(dim)
        realigned = _realigned(self._context, dim, access, frame) if access else None
        return realigned or stretch_of(self._context, dim, self._spans.get(dim), frame, together)

    def _loops_over(self, dim: Dim) -> bool:
        span = self._spans.get(dim)
        longest = span.attrs.get("length") if span else length_of(dim.axes).high
        if longest is not None and (access := self._realigned_by(dim)):
            longest += item_length(access) - 1
        return longest is None or longest > 1 << len(self.bits[dim])

    @property
    def loops(self) -> bool:
        """Whether some dimension takes more than one tile."""
        return any(map(self._loops_over, self._fresh))

    def phases(self, roots: Sequence[Node], together: bool = False, splits: bool = False) -> Iterator[Frame]:
        """Yields the frame inside the loops, as `run` does.

        With `splits`, a long loop is cut into several, most of whose chunks need no masks. It then yields once for
        each, and the caller emits the body each time.
        """
        parts: Sequence[Stretch | None] = self._parts(together) if splits else []
        for part in parts or [None]:
            with self.run(roots, together, part) as frame:
                yield frame

    def _parts(self, together: bool) -> list[Stretch]:
        """The stretches into which a long loop is best cut, so that most of its chunks need no masks."""
        context, dim = self._context, self._fresh[0] if len(self._fresh) == 1 else None
        if dim is None or dim.covered < context.planning.sizes.unmasked_chunks * (size := 1 << len(self.bits[dim])):
            return []
        stretch = self._stretch(dim, self._frame, together)
        if stretch.floor is not None:
            return _realigned_parts(stretch, size)
        shared = stretch.shared if stretch.loose else stretch.length
        if shared is None or stretch.diverges or not stretch.ends_evenly or not (stretch.loose or stretch.limits(size)):
            return []
        plain = context.index.name(context.index.node(shared // size), 0, min(shared.high, INT_MAX) // size) * size
        rest = replace(stretch, start=stretch.start + plain, length=distance(context, plain, stretch.length))
        return [replace(stretch, length=plain, loose=False), replace(rest, typical=size)]

    @contextmanager
    def run(self, roots: Sequence[Node], together: bool = False, part: Stretch | None = None) -> Iterator[Frame]:
        """Opens the loops, and gives the frame inside them.

        `roots` are what will be evaluated there. The parts of them that do not change are evaluated ahead of each loop.
        """
        context, frame = self._context, dict(self._frame)
        scanned = context.dims.of(a for node in surface(roots) if node.op == "scan" for a in bound_axes(node))

        def nesting(dim: Dim) -> tuple[bool, int, bool, bool]:
            # The bounds of a span may depend on any axis that was made before its own.
            age = dim.axes[0].number if dim.extent is None else -1
            return self._loops_over(dim), age, dim in scanned, bool(thread_bits(self.bits[dim]))

        with ExitStack() as stack:
            for dim in sorted(self._fresh, key=nesting):
                bits, span, number = self.bits[dim], self._spans.get(dim), None
                shares = together or (span is not None and dim not in scanned and _has_products(context, roots))
                stretch = part or self._stretch(dim, frame, shares)
                carries = {}
                if self._loops_over(dim):
                    context.hoist(roots, frame)
                    carries = self._carries(roots, dim, frame)
                    # A window may have only a few tiles of a product, and the registers cannot hold two.
                    rolled = span is not None and is_window(span) and _has_products(context, roots)
                    number = stack.enter_context(chunk_numbers(context, dim, stretch, 1 << len(bits), rolled))
                frame = frame | {dim: chunk_tile(context, dim, bits, stretch, number)}
                for scan, variables in carries.items():
                    context.emitter.remember(("carry", context.key(scan, frame)), variables)
                    context.evaluate(scan, frame)
            yield frame

    def _carries(self, roots: Sequence[Node], dim: Dim, frame: Frame) -> dict[Node, list[tuple[Node, ...]]]:
        """Variables in which each scan along `dim` hands its total from one chunk to the next."""
        context, emitter = self._context, self._context.emitter
        carries = {}
        for scan in reversed(surface(context.ready(roots, [*frame, dim]))):
            if scan.op == "scan" and dim.axes == bound_axes(scan):
                rows = context.count((d for d in context.dims_of(scan) if d is not dim), frame)
                zeros = [emitter.const(0, result.dtype) for result in scan.body.results]
                carries[scan] = [tuple(emitter.var(zero, "carry") for zero in zeros) for _ in range(rows)]
        return carries


def _realigned_parts(row: Stretch, size: int) -> list[Stretch]:
    """The first chunk of a realigned row, the chunks that lie wholly inside it, and the rest."""
    if row.stop.low < size:
        return []
    inside = (row.stop // size - 1) * size
    middle = replace(row, start=row.start + size, length=inside, ends_evenly=True, floor=None)
    rest = replace(row, start=middle.start + inside, length=row.length - size - inside, floor=None)
    return [replace(row, length=Expr(size), ends_evenly=True), middle, rest]


def _has_products(context: Context, roots: Sequence[Node]) -> bool:
    return bool(context.schedule.slab) and any(node.op in HEAVY for node in cone(roots))
