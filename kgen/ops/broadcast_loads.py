"""Broadcasting inside a kernel.

A kernel that asked whether an extent is 1 would be compiled anew for each extent. So the op asks, and passes the answer
as a constant, the operand's broadcast bits. Bit n is set if the n-th dimension from the end has the extent 1 and is to
be repeated: an operand of the shape (1, 5) has the bits 0b10 against the shape (3, 5).
"""

import functools
from collections.abc import Sequence

import kgen as kg
from kgen.errors import ShapeError
from kgen.ops.arguments import broadcast_shapes
from kgen.runtime.layout import Shape, broadcasts
from kgen.runtime.symbolic import is_unit


@functools.lru_cache(1024)
def broadcast_bits(shape: Shape, whole: Shape, name: str) -> int:
    """The broadcast bits of the operand `name`, whose `shape` must broadcast to `whole`."""
    pairs = list(zip(shape[::-1], whole[::-1], strict=False))
    if len(shape) > len(whole) or not all(broadcasts(own, wanted) for own, wanted in pairs):
        raise ShapeError(f"{name} has the shape {shape}, which does not broadcast to {whole}")
    return sum(1 << place for place, (own, wanted) in enumerate(pairs) if is_unit(own) and not is_unit(wanted))


@functools.lru_cache(1024)
def mutual_broadcast_bits(a: Shape, b: Shape) -> tuple[int, int]:
    """The broadcast bits of two operands that broadcast against each other."""
    whole = broadcast_shapes(a, b)
    return broadcast_bits(a, whole, "a"), broadcast_bits(b, whole, "b")


def is_broadcast(bits: int, place: int) -> bool:
    """Whether the dimension at `place`, counted from 0 at the end, is repeated."""
    return (bits >> place) & 1 == 1


def load_broadcast(x: kg.Tensor, axes: Sequence[kg.Value], bits: int) -> kg.Value:
    """In a kernel: loads `x` along the last of `axes`, and at 0 in the dimensions that its broadcast `bits` name."""
    from_the_end = [0 if is_broadcast(bits, place) else axes[-1 - place] for place in range(x.ndim)]
    return x[*from_the_end[::-1]]
