"""`einsum`: Python reads the equation and chooses the order, and one kernel does any such sum."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections import Counter
from typing import TYPE_CHECKING, Any

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, op
from kgen.runtime.layout import Shape, broadcasts
from kgen.runtime.symbolic import is_unit

if TYPE_CHECKING:
    import lark

Path = tuple[tuple[int, int], ...]
"""As in `np.einsum_path`: each step takes two operands out of the list, and puts their product at its end."""

_STRETCHED = "1"
"""In a term, marks a dimension of extent 1 that broadcasts."""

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
    """`equation` has an explicit result, and one letter for each dimension."""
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
    """NumPy's `einsum`. Operands are multiplied two at a time, the cheapest pair first, whatever `optimize` is."""
    if not isinstance(subscripts, str):
        raise CallArgumentError(f'subscripts must be a string such as "ij,jk->ik", not a {type(subscripts).__name__}')
    return _einsum(*operands, **_constants(subscripts, *[x.shape for x in operands]))


@functools.lru_cache(1024)
def _constants(subscripts: str, *shapes: Shape) -> dict[str, Any]:
    terms, result = _spelled_out(subscripts, shapes)
    extents = _extents(subscripts, terms, shapes)
    terms = [
        "".join(_STRETCHED if is_unit(n) and not is_unit(extents[c]) else c for c, n in zip(term, shape, strict=True))
        for term, shape in zip(terms, shapes, strict=True)
    ]
    constants: dict[str, Any] = {"equation": f"{','.join(terms)}->{result}"}
    return constants | {"path": _cheap_path(terms, result, extents)} if len(terms) > 2 else constants


@functools.cache
def _parser() -> lark.Lark:
    import lark

    return lark.Lark(_GRAMMAR, parser="lalr")


def _parse(subscripts: str) -> tuple[list[str], str | None]:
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
    """An extent of 1 broadcasts against other operands, but not along a diagonal of its own."""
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
    left, path = [set(term) - {_STRETCHED} for term in terms], []

    def kept(pair: tuple[int, int]) -> set[str]:
        needed = set(result).union(*(term for n, term in enumerate(left) if n not in pair))
        return (left[pair[0]] | left[pair[1]]) & needed

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        """Outer products come last. Else the multiplications count, and more so what must go through memory."""
        a, b = left[pair[0]], left[pair[1]]
        return not a & b, math.prod(extents[c] for c in a | b) + 16 * math.prod(extents[c] for c in kept(pair))

    while len(left) > 1:
        pair = min(itertools.combinations(range(len(left)), 2), key=cost)
        left = [term for n, term in enumerate(left) if n not in pair] + [kept(pair)]
        path.append(pair)
    return tuple(path)
