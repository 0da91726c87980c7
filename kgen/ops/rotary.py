"""Rotary position embeddings."""

import math
from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, integer, number, op
from kgen.ops.broadcast_loads import broadcast_bits, load_broadcast


def _rotated(
    x: kg.Tensor, rows: tuple[kg.Value, ...], pairs: int, rotation: Callable[[kg.Value], Any], interleaved: bool
) -> kg.Tensor:
    """A new tensor in which the first `pairs` pairs of each row are rotated.

    `rotation` takes the number of a pair, and gives the cosine and the sine of its angle.
    """
    assert x.dtype.kind == "f", f"x must hold floats, not {x.dtype}"
    d = kg.arange(2 * pairs if interleaved else pairs)
    first, second = (d // 2 * 2, d // 2 * 2 + 1) if interleaved else (d, d + pairs)
    cos, sin = rotation(d // 2 if interleaved else d)
    a, b = x[*rows, first] * cos - x[*rows, second] * sin, x[*rows, first] * sin + x[*rows, second] * cos
    out = kg.empty(x.shape, x.dtype)
    if interleaved:
        # Neighbours may share a word, which one store writes whole.
        out[*rows, d] = kg.where(d % 2 == 0, a, b)
    else:
        out[*rows, first], out[*rows, second] = a, b
    return out


@kg.kernel
def _rope(x: kg.Tensor, offset: int, log2_base: float, *, interleaved: bool = False) -> kg.Tensor:
    """Rotates by angles that it computes from the position of each row."""
    assert x.shape[-1] % 2 == 0, f"x must have an even width, not {x.shape[-1]}"
    rows, pairs = kg.axes(x.ndim - 1), x.shape[-1] // 2

    def rotation(pair: kg.Value) -> tuple[kg.Value, kg.Value]:
        angle = (rows[-1] + offset) * kg.exp2(-log2_base * pair / pairs)
        return kg.cos(angle), kg.sin(angle)

    return _rotated(x, rows, pairs, rotation, interleaved)


@kg.kernel
def _rope_by_tables(
    x: kg.Tensor,
    cos: kg.Tensor,
    sin: kg.Tensor,
    *,
    interleaved: bool = False,
    table_bits: int = 0,
    is_whole_width: bool = True,
) -> kg.Tensor:
    """Rotates by the given angles. Unless they cover the whole width, the other elements are copied."""
    assert cos.shape == sin.shape, f"cos and sin must have one shape, not {cos.shape} and {sin.shape}"
    rows, pairs, width = kg.axes(x.ndim - 1), cos.shape[-1], x.shape[-1]
    fits = 2 * pairs == width if is_whole_width else 2 * pairs < width
    assert fits, f"{pairs} angles do not fit a width of {width}"
    out = _rotated(
        x, rows, pairs, lambda n: [load_broadcast(t, (*rows, n), table_bits) for t in (cos, sin)], interleaved
    )
    if not is_whole_width:
        rest = 2 * pairs + kg.arange(width - 2 * pairs)
        out[*rows, rest] = x[*rows, rest]
    return out


@op("x", "cos", "sin")
def rope(
    x: Data, cos: Data = None, sin: Data = None, offset: int = 0, base: float = 10000.0, interleaved: bool = False
) -> Any:
    """Rotates pairs of `x[..., length, width]`: elements n and n + width / 2, or neighbours if `interleaved`.

    Pair n of row t turns by `(t + offset) * base ** (-2 * n / width)`. Tables `[..., length, pairs]` that broadcast
    against `x` give other angles; elements beyond their pairs are left as they are.
    """
    if x.ndim < 2:
        raise ShapeError(f"x must be [..., length, width], not {x.shape}")
    if cos is None and sin is None:
        if not (base := number(base, "base")) > 0:
            raise CallArgumentError(f"base must be positive, not {base}")
        return _rope(x, integer(offset, "offset"), math.log2(base), interleaved=bool(interleaved))
    if cos is None or sin is None or not cos.ndim:
        raise CallArgumentError("cos and sin must both be given, as [..., length, pairs]")
    if integer(offset, "offset"):
        raise CallArgumentError(
            "offset has no meaning with tables", remedy="Slice them: cos[offset : offset + length]."
        )
    pairs = cos.shape[-1]
    table_bits = broadcast_bits(cos.shape, (*x.shape[:-1], pairs), "cos")
    is_whole_width = 2 * pairs == x.shape[-1]
    return _rope_by_tables(
        x, cos, sin, interleaved=bool(interleaved), table_bits=table_bits, is_whole_width=is_whole_width
    )
