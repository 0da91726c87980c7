"""Index algebra: integer polynomials over variables with known ranges.

Extents, grids, addresses and masks are all `Expr`s. The arithmetic is that of unbounded integers, with Python's
`//` and `%`; divisors are positive, or zero where an extent is empty, and then the result is 0.
Whether an access is a vector, and whether it needs a mask, is decided by what simplifies here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

Operator = Literal["//", "%", "min", "max"]


class Atom:
    """A factor of a term: a variable, or an operator that is no polynomial. Its value lies in `low..high`."""

    __slots__ = ("_hash", "high", "low", "operands", "operator", "text")

    def __init__(
        self, text: str, low: int, high: int, operator: Operator | None = None, operands: tuple[Expr, ...] = ()
    ) -> None:
        self.text, self.low, self.high, self.operator, self.operands = text, low, high, operator, operands
        self._hash = hash(text)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Atom) and (self.text, self.low, self.high) == (other.text, other.low, other.high)
        )

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def __reduce__(self) -> tuple[object, ...]:
        return Atom, (self.text, self.low, self.high, self.operator, self.operands)


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Expr:
    """A constant plus a sum of products of atoms, in a normal form, so that `==` compares structure."""

    __slots__ = ("_range", "constant", "terms")

    def __init__(self, constant: int = 0, terms: Terms = ()) -> None:
        self.constant, self.terms = constant, terms
        self._range: tuple[int, int] | None = None

    def __hash__(self) -> int:
        return hash((self.constant, self.terms)) if self.terms else hash(self.constant)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.constant == other.constant and self.terms == other.terms
        return not self.terms and self.constant == other

    def __repr__(self) -> str:
        parts = [(c, [a.text for a in m]) for m, c in self.terms]
        if self.constant or not parts:
            parts.append((self.constant, []))
        text = "".join(
            (" - " if c < 0 else " + ") + " * ".join([str(abs(c))] * (abs(c) != 1 or not names) + names)
            for c, names in parts
        )
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @property
    def literal(self) -> int | None:
        return None if self.terms else self.constant

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        match self.constant, self.terms:
            case 0, (((atom,), 1),):
                return atom
        return None

    @property
    def range(self) -> tuple[int, int]:
        if self._range is None:
            low = high = self.constant
            for monomial, coefficient in self.terms:
                least = most = coefficient
                for atom in monomial:
                    corners = least * atom.low, least * atom.high, most * atom.low, most * atom.high
                    least, most = min(corners), max(corners)
                low, high = low + least, high + most
            self._range = low, high
        return self._range

    @property
    def low(self) -> int:
        return self.range[0]

    @property
    def high(self) -> int:
        return self.range[1]

    @property
    def step(self) -> int:
        """What the variable part is a multiple of; 0 for a literal."""
        return math.gcd(*(c for _, c in self.terms))

    def divisible_by(self, divisor: int) -> bool:
        return math.gcd(self.step, self.constant) % divisor == 0

    def variables(self) -> Iterator[Atom]:
        """Every variable, with repeats."""
        for monomial, _ in self.terms:
            for atom in monomial:
                if atom.operator is None:
                    yield atom
                for operand in atom.operands:
                    yield from operand.variables()

    def evaluate(self, values: Mapping[str, int]) -> int:
        total = self.constant
        for monomial, product in self.terms:
            for atom in monomial:
                if atom.operator is None:
                    product *= values[atom.text]
                else:
                    product *= _ON_INTEGERS[atom.operator](*(e.evaluate(values) for e in atom.operands))
            total += product
        return total

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """This with variables replaced by name, and simplified."""

        def replace(atom: Atom) -> Expr:
            if atom.operator is None:
                return values.get(atom.text, _of(atom))
            a, b = (e.substitute(values) for e in atom.operands)
            # A divisor is still not negative, but its range may no longer show that.
            if b.low < 0 and atom.operator in ("//", "%"):
                b = _apply("max", b, Expr(0), 0, max(b.high, 0))
            return OPERATORS[atom.operator](a, b)

        return self._map(replace)

    def _map(self, replace: Callable[[Atom], Expr]) -> Expr:
        return total(product(map(replace, m)) * c for m, c in self.terms) + self.constant

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr(self.constant + other, self.terms) if other else self
        if not (self.terms and other.terms):
            return Expr(self.constant + other.constant, self.terms or other.terms)
        return _collect(self.constant + other.constant, self.terms + other.terms)

    __radd__ = __add__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            if other == 1:
                return self
            return Expr(self.constant * other, tuple((m, c * other) for m, c in self.terms) if other else ())
        if not other.terms:
            return self * other.constant
        if not self.terms:
            return other * self.constant
        crossed = [(tuple(sorted(m + n)), c * d) for m, c in self.terms for n, d in other.terms]
        crossed += [*(self * other.constant).terms, *(other * self.constant).terms]
        return _collect(self.constant * other.constant, crossed)

    __rmul__ = __mul__

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divide(self, as_expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divide(self, as_expr(other))[1]

    def __divmod__(self, other: Expr | int) -> tuple[Expr, Expr]:
        return _divide(self, as_expr(other))


def variable(name: str, low: int = 0, high: int = INT_MAX) -> Expr:
    return Expr(low) if low == high else _of(Atom(name, low, high))


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Expr(value)


def total(values: Iterable[Expr]) -> Expr:
    return sum(values, Expr(0))


def product(values: Iterable[Expr]) -> Expr:
    return math.prod(values, start=Expr(1))


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return (value + divisor - 1) // divisor


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("min", as_expr(a), as_expr(b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("max", as_expr(a), as_expr(b))


def clamped(value: Expr) -> Expr:
    """`max(value, 0)` with no term that subtracts, so that a product of such has a tight range."""
    if value.constant >= 0 and all(c > 0 and all(atom.low >= 0 for atom in m) for m, c in value.terms):
        return value
    factor = math.gcd(value.step, value.constant)
    rest = _split(value, factor)[0]
    return _apply("max", Expr(0), rest, max(rest.low, 0), max(rest.high, 0)) * factor


def without_remainders(value: Expr) -> Expr:
    """An equal expression, with each remainder by a uniform as a difference, and a quotient's quotient as one.

    Its range is looser. But where an index was taken apart and is put together again, divisions cancel.
    Divisors are merged only where they still fit an i32.
    """

    def expand(atom: Atom) -> Expr:
        if atom.operator not in ("//", "%") or atom.operands[1].literal is not None or atom.operands[1].low <= 0:
            return _of(atom)
        a, b = atom.operands
        dividend, divisor = a.atom.operands if a.atom and a.atom.operator == "//" else (a, Expr(1))
        quotient = dividend // (divisor * b) if divisor.low > 0 and (divisor * b).high <= INT_MAX else a // b
        return quotient if atom.operator == "//" else a - quotient * b

    return value._map(expand)


def at_most(a: Expr | int, b: Expr | int) -> bool:
    """True only if `a <= b` can be proved."""
    return _never_positive(as_expr(a) - b, 4)


def less(a: Expr | int, b: Expr | int) -> Expr | bool:
    """`a < b`, decided, or as an expression that is negative exactly where it holds.

    Common factors are divided out, so the four lanes of `4 * t + lane < 4 * n` give one and the same expression.
    """
    difference = as_expr(a) - b
    if _never_positive(difference + 1, 4):
        return True
    if _never_positive(-difference, 4):
        return False
    step = difference.step
    return Expr(difference.constant // step, tuple((m, c // step) for m, c in difference.terms))


def _of(atom: Atom) -> Expr:
    return Expr(0, (((atom,), 1),))


def _collect(constant: int, terms: Iterable[tuple[Monomial, int]]) -> Expr:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return Expr(constant, tuple(sorted(term for term in sums.items() if term[1])))


def _apply(operator: Operator, a: Expr, b: Expr, low: int, high: int) -> Expr:
    if low == high:
        return Expr(low)
    if operator in ("min", "max"):
        text = f"{operator}({a}, {b})"
    else:
        left, right = (str(e) if e.atom or (not e.terms and e.constant >= 0) else f"({e})" for e in (a, b))
        text = f"({left} {operator} {right})"
    return _of(Atom(text, low, high, operator, (a, b)))


def _split(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `value == q * divisor + r`, where `q` takes every term that divides."""
    whole, left = divmod(value.constant, divisor)
    return (
        Expr(whole, tuple((m, c // divisor) for m, c in value.terms if c % divisor == 0)),
        Expr(left, tuple((m, c) for m, c in value.terms if c % divisor)),
    )


def _divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if b.low < 0:
        raise ValueError(f"the divisor {b} may be negative")
    if b == 0 or a == 0:
        return Expr(0), Expr(0)
    whole = Expr(0)
    if b.literal is not None:
        whole, a = _split(a, b.constant)
        if (turns := a.low // b.constant) == a.high // b.constant:
            return whole + turns, a - turns * b.constant
    elif a.low >= 0 and a.high < b.low:
        return whole, a
    content = math.gcd(b.step, b.constant)
    for factor in sorted({math.gcd(content, c) for _, c in a.terms} - {1}, reverse=True):
        coarse, fine = _split(a, factor)
        if fine.low >= 0 and fine.high < factor and (b.low > 0 or fine == 0):
            quotient, remainder = _divide(coarse, _split(b, factor)[0])
            return whole + quotient, remainder * factor + fine
    return whole + _quotient(a, b), _remainder(a, b)


def _quotient(a: Expr, b: Expr) -> Expr:
    inner = a.atom
    if inner and inner.operator == "//" and inner.operands[1].literal and b.literal:
        return inner.operands[0] // (inner.operands[1] * b)
    corners = [x // y for x in a.range for y in (max(b.low, 1), b.high)] + [0] * (b.low == 0)
    return _apply("//", a, b, min(corners), max(corners))


def _remainder(a: Expr, b: Expr) -> Expr:
    inner = a.atom
    if inner and inner.operator == "%" and b.literal:
        dividend, divisor = inner.operands
        if divisor.low > 0 and divisor.divisible_by(b.constant):
            return dividend % b
    return _apply("%", a, b, 0, min(b.high - 1, a.high) if a.low >= 0 else b.high - 1)


def _extreme(operator: Literal["min", "max"], a: Expr, b: Expr) -> Expr:
    for small, large in (a, b), (b, a):
        if at_most(small, large):
            return small if operator == "min" else large
    factor = math.gcd(a.step, a.constant, b.step, b.constant)
    a, b = sorted((_split(a, factor)[0], _split(b, factor)[0]), key=str)
    pick = min if operator == "min" else max
    return _apply(operator, a, b, pick(a.low, b.low), pick(a.high, b.high)) * factor


def _never_positive(value: Expr, depth: int) -> bool:
    if value.high <= 0:
        return True
    if depth == 0 or value.low > 0:
        return False
    for monomial, coefficient in value.terms:
        atom = monomial[0]
        if len(monomial) == 1 and atom.operator in ("min", "max"):
            # Only this term changes: the value need not be monotone in the atom's other uses.
            cases = (_never_positive(value + (e - _of(atom)) * coefficient, depth - 1) for e in atom.operands)
            if any(cases) if (atom.operator == "min") == (coefficient > 0) else all(cases):
                return True
    return False


OPERATORS: dict[Operator, Callable[[Expr, Expr], Expr]] = {
    "//": Expr.__floordiv__,
    "%": Expr.__mod__,
    "min": minimum,
    "max": maximum,
}
_ON_INTEGERS: dict[Operator, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
