"""`einsum` and the products that are special cases of it.

Python reads the equation and chooses the order, and one kernel does any such sum.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections import Counter
from typing import TYPE_CHECKING, Any

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, axes_of, integer, op
from kgen.ops.arithmetic import multiply
from kgen.ops.shaping import reshaped
from kgen.runtime.layout import Shape, broadcasts
from kgen.runtime.symbolic import is_unit, typical

if TYPE_CHECKING:
    import lark

Path = tuple[tuple[int, int], ...]
"""As in `np.einsum_path`: each step takes two operands out of the list, and puts their product at its end."""

_BROADCAST = "1"
"""In a term, marks a dimension of extent 1 that broadcasts."""

_MULTIPLICATIONS_AN_ELEMENT = 16
"""To write an element of a partial product and read it again costs about as much as this many multiplications."""

_GRAMMAR = r"""
    start: inputs ("->" term)?
    inputs: term ("," term)*
    term: LETTER* (ELLIPSIS LETTER*)?
    LETTER: /[a-zA-Z]/
    ELLIPSIS: "..."
    %ignore " "
"""


@kg.kernel
def _einsum(*operands: kg.Tensor, equation: str, path: Path = ((0, 1),)) -> kg.Tensor:
    """Multiplies and sums by `equation`, which has an explicit result and one letter for each dimension."""
    inputs, result = equation.split("->")
    terms = inputs.split(",")
    axes = {letter: kg.axes(1)[0] for letter in inputs if letter.isalpha()}
    values = [x[*[axes.get(letter, 0) for letter in term]] for x, term in zip(operands, terms, strict=True)]
    dtype = functools.reduce(lambda a, b: a * b, values).dtype

    def summed(value: kg.Value, term: str, others: list[str]) -> tuple[kg.Value, str]:
        """Sums over the letters that nothing else needs."""
        needed = result + "".join(others)
        done = [axis for letter, axis in axes.items() if letter in term and letter not in needed]
        return kg.sum(value, over=done).astype(dtype) if done else value, "".join(c for c in term if c in needed)

    for n in range(len(terms)):
        values[n], terms[n] = summed(values[n], terms[n], terms[:n] + terms[n + 1 :])
    for first, second in path[: len(terms) - 1]:
        term = terms.pop(second) + terms.pop(first)
        right, left = values.pop(second), values.pop(first)
        value, term = summed(left * right, term, terms)
        values.append(value)
        terms.append(term)
    return values[0].astype(dtype).order(*[axes[letter] for letter in result])


@op("operands")
def einsum(subscripts: str, *operands: Data, optimize: Any = True) -> Any:
    """The sum of products that `subscripts` describes, such as "ij,jk->ik", as in NumPy's `einsum`.

    Operands are multiplied two at a time, the cheapest pair first, whatever `optimize` is.
    """
    if not isinstance(subscripts, str):
        raise CallArgumentError(f'subscripts must be a string such as "ij,jk->ik", not a {type(subscripts).__name__}')
    return _einsum(*operands, **_constants(subscripts, *[x.shape for x in operands]))


@functools.lru_cache(1024)
def _constants(subscripts: str, *shapes: Shape) -> dict[str, Any]:
    """Checks an equation against its operands' shapes, and gives the constants of the kernel."""
    terms, result = _spelled_out(subscripts, shapes)
    extents = _extents(subscripts, terms, shapes)
    terms = [
        "".join(_BROADCAST if is_unit(n) and not is_unit(extents[c]) else c for c, n in zip(term, shape, strict=True))
        for term, shape in zip(terms, shapes, strict=True)
    ]
    constants: dict[str, Any] = {"equation": f"{','.join(terms)}->{result}"}
    if len(terms) > 2:
        sizes = dict(zip(extents, typical(list(extents.values())), strict=True))
        constants["path"] = _cheap_path(terms, result, sizes)
    return constants


@functools.cache
def _parser() -> lark.Lark:
    import lark

    return lark.Lark(_GRAMMAR, parser="lalr")


def _parse(subscripts: str) -> tuple[list[str], str | None]:
    """The terms of an equation, and its result if it states one."""
    import lark

    try:
        tree: Any = _parser().parse(subscripts)
    except lark.UnexpectedInput as error:
        remedy = 'Write letters and at most one ... for each operand, as in "...ij,...jk->...ik".'
        raise CallArgumentError(f"{subscripts!r} cannot be read at column {error.column}", remedy=remedy) from None
    inputs, *result = tree.children
    return ["".join(term.children) for term in inputs.children], "".join(result[0].children) if result else None


def _spelled_out(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str]:
    """The terms and the result, with letters in place of each ellipsis."""
    terms, result = _parse(subscripts)
    if len(terms) != len(shapes):
        raise ShapeError(f"{subscripts!r} has terms for {len(terms)} operands, but {len(shapes)} are given")
    hidden = [len(shape) - len(term.replace(".", "")) for term, shape in zip(terms, shapes, strict=True)]
    for n, (term, count) in enumerate(zip(terms, hidden, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(f"the term {term!r} does not fit operand {n}, whose shape is {shapes[n]}")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(hidden)]
    if len(spare) < max(hidden):
        raise CallArgumentError(f"{subscripts!r} stands for more than {len(string.ascii_letters)} dimensions")
    counts = Counter("".join(terms).replace(".", ""))
    if result is None:
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    if spare and "..." not in result:
        raise CallArgumentError(f"the result of {subscripts!r} lacks the ... that an operand has")
    for letter in result.replace(".", ""):
        if letter not in counts or result.count(letter) > 1:
            problem = "twice" if letter in counts else "and no operand does"
            raise CallArgumentError(f"the result of {subscripts!r} has the letter {letter} {problem}")
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)


def _extents(subscripts: str, terms: list[str], shapes: tuple[Shape, ...]) -> dict[str, int]:
    """The extent of each letter. One of 1 broadcasts against other operands, but not along a diagonal of its own."""
    extents: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, extent in zip(term, shape, strict=True):
            known = extents.get(letter, 1)
            if extent != shape[term.index(letter)] or not (is_unit(extent) or broadcasts(known, extent)):
                what = f"the letter {letter}" if letter in subscripts else "a dimension of ..."
                shown = " and ".join(map(str, shapes))
                raise ShapeError(f"{what} stands for both {known} and {extent}, in {subscripts!r} on {shown}")
            extents[letter] = known if is_unit(extent) else extent
    return extents


def _cheap_path(terms: list[str], result: str, extents: dict[str, int]) -> Path:
    """An order of multiplication that takes the cheapest pair each time."""
    left, path = [set(term) - {_BROADCAST} for term in terms], []

    def kept(pair: tuple[int, int]) -> set[str]:
        needed = set(result).union(*(term for n, term in enumerate(left) if n not in pair))
        return (left[pair[0]] | left[pair[1]]) & needed

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        """Ranks a pair: outer products last, and else by its multiplications and what it sends through memory."""
        a, b = left[pair[0]], left[pair[1]]
        multiplications, elements = (math.prod(extents[c] for c in letters) for letters in (a | b, kept(pair)))
        return a.isdisjoint(b), multiplications + _MULTIPLICATIONS_AN_ELEMENT * elements

    while len(left) > 1:
        pair = min(itertools.combinations(range(len(left)), 2), key=cost)
        left = [term for n, term in enumerate(left) if n not in pair] + [kept(pair)]
        path.append(pair)
    return tuple(path)


@op("a", "b")
def tensordot(a: Data, b: Data, axes: Any = 2) -> Any:
    """The sum of products over the last `axes` dimensions of `a` and the first of `b`, or over a pair of lists of them.

    The result has the other dimensions of `a`, and then those of `b`.
    """
    if not isinstance(axes, tuple | list):
        count = integer(axes, "axes", 0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise CallArgumentError(f"axes must be a count, or a pair with the axes of a and those of b, not {axes}")
    of_a, of_b = axes_of(axes[0], a.ndim), axes_of(axes[1], b.ndim)
    if [a.shape[d] for d in of_a] != [b.shape[d] for d in of_b]:
        raise ShapeError(f"the axes {of_a} of the shape {a.shape} do not match the axes {of_b} of {b.shape}")
    left = string.ascii_lowercase[: a.ndim]
    right = [left[of_a[of_b.index(d)]] if d in of_b else string.ascii_uppercase[d] for d in range(b.ndim)]
    result = [letter for letter in left if letter not in right] + [letter for letter in right if letter not in left]
    return _einsum(a, b, equation=f"{left},{''.join(right)}->{''.join(result)}")


@op(operands=("a", "b"))
def dot(a: Data, b: Data) -> Any:
    """The sum of products over the last dimension of `a` and the last but one of `b`, or its only one."""
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        return multiply(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)))


@op("a", "b")
def outer(a: Data, b: Data) -> Any:
    """The matrix of each element of `a` times each element of `b`. Both are flattened first."""
    return multiply(reshaped(a, (a.size, 1)), b.ravel())
