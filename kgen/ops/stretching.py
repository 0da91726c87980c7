"""Broadcasting inside a kernel.

Asking there whether an extent is 1 would compile the kernel anew for each extent. So the op asks, and passes the
answer as a constant: one bit for each dimension, counted from the last.
"""

import functools
from collections.abc import Sequence

import kgen as kg
from kgen.errors import ShapeError
from kgen.ops.arguments import broadcast_shapes
from kgen.runtime.layout import Shape, broadcasts
from kgen.runtime.symbolic import is_unit


@functools.lru_cache(1024)
def stretched_to(shape: Shape, whole: Shape, name: str) -> int:
    """The dimensions of `shape` that broadcasting to `whole` stretches."""
    pairs = list(zip(shape[::-1], whole[::-1], strict=False))
    if len(shape) > len(whole) or not all(broadcasts(own, wanted) for own, wanted in pairs):
        raise ShapeError(f"{name} has the shape {shape}, which does not broadcast to {whole}")
    return sum((is_unit(own) and not is_unit(wanted)) << place for place, (own, wanted) in enumerate(pairs))


@functools.lru_cache(1024)
def stretched_together(a: Shape, b: Shape) -> tuple[int, int]:
    whole = broadcast_shapes(a, b)
    return stretched_to(a, whole, "a"), stretched_to(b, whole, "b")


def broadcast(x: kg.Tensor, axes: Sequence[kg.Value], stretched: int) -> kg.Value:
    """In a kernel: `x` loaded along the last of `axes`."""
    return x[*[0 if stretched >> place & 1 else axes[-1 - place] for place in range(x.ndim)][::-1]]
