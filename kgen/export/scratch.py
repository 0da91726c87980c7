"""Lays a bundle's scratch buffers out in a few tensors of bytes, in a way that is right for all its named extents.

Buffers whose sizes are numbers lie side by side, at bytes that are numbers too. Those whose sizes have a named extent
take turns at the start of a tensor. Where that wastes memory they lie side by side as well, and the host works out
where each starts. That needs version 3 of the manifest, so a bundle does without it when it can.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from kgen.compiler.graph.assign_buffers import (
    DispatchUse,
    ScratchBlock,
    assign_buffers,
    compact_bytes,
    total_bytes,
)
from kgen.ir.graph import Buffer
from kgen.ir.index import Expr, ceil_div, maximum, variable
from kgen.ir.target import BINDING_ALIGNMENT

_MOST_BYTES = 2**62
_FAR = 1024
"""How many times its typical value an extent is made, to see how a size grows with it."""


class ScratchLayout:
    """Where each of `buffers` lies. Those that are `paged` take several bindings, and have a tensor to themselves."""

    def __init__(
        self,
        uses: Sequence[DispatchUse[Buffer]],
        buffers: Sequence[Buffer],
        paged: Collection[Buffer],
        typical: Mapping[str, int],
    ) -> None:
        self.sizes: dict[str, Expr] = {}
        """The bytes of each tensor, by its name."""
        self.tensors: dict[Buffer, str] = {}
        self.first_bytes: dict[Buffer, int] = {}
        """Where a buffer starts in a tensor whose size is a number."""
        self.offsets: dict[Buffer, Expr] = {}
        """Where a buffer starts in any other tensor, unless that is at 0."""
        self.values: dict[Expr, str] = {}
        """The expressions that offsets and sizes use by name, in the order in which a host must work them out."""
        for block in _blocks(uses, [buffer for buffer in buffers if buffer not in paged], typical):
            if any(buffer.bytes.terms for buffer in block.starts):
                self._add_varying(block)
            else:
                self.first_bytes |= block.starts
                self._add_tensor({buffer: Expr(start) for buffer, start in block.starts.items()})
        for buffer in buffers:
            if buffer in paged:
                self._add_tensor({buffer: Expr(0)})

    def _add_varying(self, block: ScratchBlock[Buffer]) -> None:
        """Keeps the order that the buffers have at the typical extents: each starts where those below it end."""
        starts: dict[Buffer, Expr] = {}
        for buffer, below in block.neighbours_below().items():
            ends = (starts[other] + ceil_div(other.bytes, BINDING_ALIGNMENT) * BINDING_ALIGNMENT for other in below)
            starts[buffer] = self._named(_greatest(ends)) if below else Expr(0)
            if below:
                self.offsets[buffer] = starts[buffer]
        self._add_tensor(starts)

    def _named(self, offset: Expr) -> Expr:
        """A name for an offset, which keeps those that are built on it short."""
        return variable(self.values.setdefault(offset, f"<offset {len(self.values)}>"), 0, _MOST_BYTES)

    def _add_tensor(self, starts: Mapping[Buffer, Expr]) -> None:
        name = f"<scratch {len(self.sizes)}>"
        self.tensors.update(dict.fromkeys(starts, name))
        self.sizes[name] = _greatest(start + buffer.bytes for buffer, start in starts.items())


def _greatest(values: Iterable[Expr]) -> Expr:
    return functools.reduce(maximum, dict.fromkeys(values))


def _blocks(
    uses: Sequence[DispatchUse[Buffer]], buffers: Sequence[Buffer], typical: Mapping[str, int]
) -> list[ScratchBlock[Buffer]]:
    """The simple placement if that is compact at the typical extents, and else the smaller of the two."""
    sizes = {buffer: buffer.bytes.evaluate(typical) for buffer in buffers}
    fixed = {buffer: size for buffer, size in sizes.items() if not buffer.bytes.terms}
    varying = {buffer: size for buffer, size in sizes.items() if buffer.bytes.terms}
    # With a kind of its own, no buffer lies beside another.
    simple = assign_buffers(uses, fixed) + assign_buffers(uses, varying, {buffer: buffer for buffer in varying})
    if not varying or total_bytes(simple) <= compact_bytes(uses, sizes):
        return simple
    # Only buffers that grow alike lie side by side. A tensor then outgrows a binding when its largest buffer does.
    packed = assign_buffers(uses, sizes, {buffer: _growth(buffer.bytes, typical) for buffer in buffers})
    return min(simple, packed, key=total_bytes)


def _growth(size: Expr, typical: Mapping[str, int]) -> Hashable:
    """The power of each named extent with which a size grows, such as 2 for the length in attention's scores."""
    powers = set()
    for name in {atom.text for atom in size.variables()}:
        far = max(typical[name], 1) * _FAR
        before, after = (max(size.evaluate({**typical, name: value}), 1) for value in (far, 2 * far))
        powers.add((name, round(math.log2(after / before))))
    return frozenset(powers)
