"""Ranks the candidates of an argmax or an argmin, each of which is an integer key and a position."""

from kgen.compiler.numerics.terms import INFINITY, MAGNITUDE, Term, where
from kgen.ir.types import i32

_SORT_KEY = "An integer that sorts as the float with these bits does. NaN always wins, and the two zeros tie."
_BEATS = "Of two equal keys, the one at the earlier position wins."


def sort_key(x: Term, *, wants_largest: bool) -> Term:
    """The key of a float. Its function takes the bits, since fast math may take a float parameter to be finite."""
    bits = x.view(i32)
    size = bits & MAGNITUDE
    size.node.role = size.node.role or "magnitude"
    key = where(size > INFINITY, MAGNITUDE if wants_largest else -MAGNITUDE, where(bits < 0, -size, size))
    return key.as_routine("sort_key", _SORT_KEY, bits=bits)


def beats(key: Term, position: Term, rival: Term, rival_position: Term, *, wants_largest: bool) -> Term:
    """Whether a candidate is better than a rival."""
    wins = (rival < key if wants_largest else key < rival) | (rival.eq(key) & (position < rival_position))
    return wins.as_routine("beats", _BEATS, key=key, position=position, rival=rival, rival_position=rival_position)
