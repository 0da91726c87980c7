"""Index algebra: integer polynomials over variables with known ranges.

Extents, grids, addresses and masks are all `Expr`s. The arithmetic is that of unbounded integers, with Python's
`//` and `%`; divisors are positive, or zero where an extent is empty, and then the result is 0.
Whether an access is a vector, and whether it needs a mask, is decided by what simplifies here.

For example, with a thread's number `t` in `0..63`, `(4 * t + 1) // 4` simplifies to `t`, and `(4 * t + 1) % 4` to 1.
`t // 3` does not simplify, so it becomes an atom of its own, whose range is `0..21`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

Operator = Literal["//", "%", "min", "max"]

_PROOF_DEPTH = 4
"""How many `min`s and `max`es a proof may split into cases. Each one can double the work."""


class Atom:
    """A factor of a term: a variable, or a `//`, `%`, `min` or `max` that does not simplify.

    Its value lies in `low..high`. `text` is the variable's name or the operation written out, and identifies it.
    """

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
        """Pickles the fields without the cached hash, which differs from one process to the next."""
        return Atom, (self.text, self.low, self.high, self.operator, self.operands)


Monomial = tuple[Atom, ...]
"""A product of atoms, sorted."""
Terms = tuple[tuple[Monomial, int], ...]
"""A sum of distinct monomials, sorted, each with a coefficient that is not 0."""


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
        return self.format(lambda atom: atom.text)

    def format(self, spell: Callable[[Atom], str]) -> str:
        """This as text, such as "4 * t - 1", with each atom as `spell` writes it."""
        terms = list(self.terms)
        if self.constant or not terms:
            terms.append(((), self.constant))
        text = ""
        for monomial, coefficient in terms:
            factors = [spell(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += " * ".join(factors)
        return text

    @property
    def literal(self) -> int | None:
        """The value, if it is a known number, and otherwise None."""
        return None if self.terms else self.constant

    @property
    def atom(self) -> Atom | None:
        """The one atom that this expression consists of, and None if it has anything more."""
        if self.constant or len(self.terms) != 1:
            return None
        monomial, coefficient = self.terms[0]
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else None

    @property
    def range(self) -> tuple[int, int]:
        """Inclusive bounds on the value. They always hold, but may be loose where an atom appears twice."""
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
        """A lower bound on the value."""
        return self.range[0]

    @property
    def high(self) -> int:
        """An upper bound on the value."""
        return self.range[1]

    @property
    def step(self) -> int:
        """What the variable part is a multiple of: the coefficients' greatest common divisor, or 0 for a literal."""
        return math.gcd(*(c for _, c in self.terms))

    def divisible_by(self, divisor: int) -> bool:
        """Whether the value is a multiple of `divisor` for certain."""
        return math.gcd(self.step, self.constant) % divisor == 0

    def variables(self) -> Iterator[Atom]:
        """Every variable, those inside other atoms too, with repeats."""
        for monomial, _ in self.terms:
            for atom in monomial:
                if atom.operator is None:
                    yield atom
                for operand in atom.operands:
                    yield from operand.variables()

    def evaluate(self, values: Mapping[str, int]) -> int:
        """The value, given that of each variable by name."""
        result = self.constant
        for monomial, coefficient in self.terms:
            term = coefficient
            for atom in monomial:
                if atom.operator is None:
                    term *= values[atom.text]
                else:
                    term *= _ON_INTEGERS[atom.operator](*(operand.evaluate(values) for operand in atom.operands))
            result += term
        return result

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """This expression with variables replaced by name, and simplified."""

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
        """This expression with each of its own atoms replaced, and multiplied out."""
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
    """A variable whose value lies in `low..high`, or the number itself if there is only one."""
    return Expr(low) if low == high else _of(Atom(name, low, high))


def as_expr(value: Expr | int) -> Expr:
    """A number as an `Expr`. An `Expr` stays as it is."""
    return value if isinstance(value, Expr) else Expr(value)


def total(values: Iterable[Expr]) -> Expr:
    """The sum of expressions, which is 0 if there are none."""
    return sum(values, Expr(0))


def product(values: Iterable[Expr]) -> Expr:
    """The product of expressions, which is 1 if there are none."""
    return math.prod(values, start=Expr(1))


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    """The quotient, rounded up."""
    return (value + divisor - 1) // divisor


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    """The smaller of two expressions."""
    return _extreme("min", as_expr(a), as_expr(b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    """The larger of two expressions."""
    return _extreme("max", as_expr(a), as_expr(b))


def clamped(value: Expr) -> Expr:
    """`max(value, 0)`, written with no term that subtracts, so that a product of such values has a tight range."""
    if value.constant >= 0 and all(c > 0 and all(atom.low >= 0 for atom in m) for m, c in value.terms):
        return value
    factor = math.gcd(value.step, value.constant)
    rest = _divide_exactly(value, factor)
    return _apply("max", Expr(0), rest, max(rest.low, 0), max(rest.high, 0)) * factor


def without_remainders(value: Expr) -> Expr:
    """An equal expression, rewritten so that divisions by uniforms can cancel.

    `a % b` becomes `a - a // b * b`, and `a // c // b` becomes `a // (c * b)` where that divisor fits an i32. So an
    index that was taken apart and put together again, as in `i // n * n + i % n`, is `i`. The range is looser.
    """

    def expand(atom: Atom) -> Expr:
        if atom.operator not in ("//", "%") or atom.operands[1].literal is not None or atom.operands[1].low <= 0:
            return _of(atom)
        a, b = atom.operands
        dividend, divisor = a.atom.operands if a.atom and a.atom.operator == "//" else (a, Expr(1))
        merged = divisor * b
        quotient = dividend // merged if divisor.low > 0 and 0 <= merged.low <= merged.high <= INT_MAX else a // b
        return quotient if atom.operator == "//" else a - quotient * b

    return value._map(expand)


def at_most(a: Expr | int, b: Expr | int) -> bool:
    """Whether `a <= b` can be proved. False does not mean that `a > b`."""
    return _never_positive(as_expr(a) - b)


def less(a: Expr | int, b: Expr | int) -> Expr | bool:
    """`a < b`: a bool if it can be decided, and otherwise an expression that is negative exactly where it holds.

    Common factors are divided out, so the four lanes of `4 * t + lane < 4 * n` give one and the same expression.
    """
    difference = as_expr(a) - b
    if _never_positive(difference + 1):
        return True
    if _never_positive(-difference):
        return False
    step = difference.step
    return Expr(difference.constant // step, tuple((m, c // step) for m, c in difference.terms))


def _of(atom: Atom) -> Expr:
    """The expression that is just this atom."""
    return Expr(0, (((atom,), 1),))


def _collect(constant: int, terms: Iterable[tuple[Monomial, int]]) -> Expr:
    """The normal form of a sum: like terms added up, zeros dropped, and the rest sorted."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return Expr(constant, tuple(sorted(term for term in sums.items() if term[1])))


def _apply(operator: Operator, a: Expr, b: Expr, low: int, high: int) -> Expr:
    """The atom for an operator on `a` and `b`, whose result the caller knows to lie in `low..high`."""
    if low == high:
        return Expr(low)
    is_call = operator in ("min", "max")
    text = f"{operator}({a}, {b})" if is_call else f"({_bracketed(a)} {operator} {_bracketed(b)})"
    return _of(Atom(text, low, high, operator, (a, b)))


def _bracketed(operand: Expr) -> str:
    """The text of an operand of `//` or `%`, in brackets unless it is one atom or a number with no sign."""
    is_plain = operand.atom or (not operand.terms and operand.constant >= 0)
    return str(operand) if is_plain else f"({operand})"


def _split(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `value == q * divisor + r`, where `q` takes every term whose coefficient `divisor` divides."""
    whole, left = divmod(value.constant, divisor)
    return (
        Expr(whole, tuple((m, c // divisor) for m, c in value.terms if c % divisor == 0)),
        Expr(left, tuple((m, c) for m, c in value.terms if c % divisor)),
    )


def _divide_exactly(value: Expr, factor: int) -> Expr:
    """`value // factor`, where `factor` divides the constant and every coefficient."""
    return _split(value, factor)[0]


def _divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`(a // b, a % b)`, simplified."""
    if b.low < 0:
        raise ValueError(f"the divisor {b} may be negative")
    if b == 0 or a == 0:
        return Expr(0), Expr(0)
    whole = Expr(0)
    if b.literal is not None:
        # (q * b + r) // b == q + r // b
        whole, a = _split(a, b.constant)
        least_quotient = a.low // b.constant
        if least_quotient == a.high // b.constant:
            return whole + least_quotient, a - least_quotient * b.constant
    elif a.low >= 0 and a.high < b.low:
        return whole, a
    # (f * coarse + fine) // (f * c) == coarse // c, where 0 <= fine < f. The largest such f is tried first.
    divisor_factor = math.gcd(b.step, b.constant)
    common_factors = {math.gcd(divisor_factor, coefficient) for _, coefficient in a.terms} - {1}
    for factor in sorted(common_factors, reverse=True):
        coarse, fine = _split(a, factor)
        if fine.low >= 0 and fine.high < factor and (b.low > 0 or fine == 0):
            quotient, remainder = _divide(coarse, _divide_exactly(b, factor))
            return whole + quotient, remainder * factor + fine
    return whole + _quotient(a, b), _remainder(a, b)


def _quotient(a: Expr, b: Expr) -> Expr:
    """`a // b` as an atom, for operands that have nothing left to divide out."""
    inner = a.atom
    if inner and inner.operator == "//" and inner.operands[1].literal and b.literal:
        # x // c // b == x // (c * b)
        return inner.operands[0] // (inner.operands[1] * b)
    corners = [dividend // divisor for dividend in a.range for divisor in (max(b.low, 1), b.high)]
    if b.low == 0:
        corners.append(0)
    return _apply("//", a, b, min(corners), max(corners))


def _remainder(a: Expr, b: Expr) -> Expr:
    """`a % b` as an atom, for operands that have nothing left to divide out."""
    inner = a.atom
    if inner and inner.operator == "%" and b.literal:
        # x % (k * b) % b == x % b
        dividend, divisor = inner.operands
        if divisor.low > 0 and divisor.divisible_by(b.constant):
            return dividend % b
    return _apply("%", a, b, 0, min(b.high - 1, a.high) if a.low >= 0 else b.high - 1)


def _extreme(operator: Literal["min", "max"], a: Expr, b: Expr) -> Expr:
    """`min(a, b)` or `max(a, b)`: one of the two if their order can be proved, and otherwise an atom."""
    for small, large in (a, b), (b, a):
        if at_most(small, large):
            return small if operator == "min" else large
    # min(f * x, f * y) == f * min(x, y), which keeps the factor in sight for vector accesses.
    factor = math.gcd(a.step, a.constant, b.step, b.constant)
    a, b = sorted((_divide_exactly(a, factor), _divide_exactly(b, factor)), key=str)
    pick = min if operator == "min" else max
    return _apply(operator, a, b, pick(a.low, b.low), pick(a.high, b.high)) * factor


def _never_positive(value: Expr, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `value <= 0` can be proved: by its range, or by putting each operand of a `min` or `max` in its place."""
    if value.high <= 0:
        return True
    if depth == 0 or value.low > 0:
        return False
    for monomial, coefficient in value.terms:
        atom = monomial[0]
        if len(monomial) == 1 and atom.operator in ("min", "max"):
            # Only this term changes: the value need not be monotone in the atom's other uses.
            cases = (value + (operand - _of(atom)) * coefficient for operand in atom.operands)
            proofs = (_never_positive(case, depth - 1) for case in cases)
            # With an added `min` or a subtracted `max`, the value is the least of its cases. Otherwise it is any one.
            is_least = (atom.operator == "min") == (coefficient > 0)
            is_proved = any(proofs) if is_least else all(proofs)
            if is_proved:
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
