"""Turns index expressions and their comparisons into thread IR.

Addresses are worked out as `Expr`s, whose ranges and divisors are known, and become instructions only when an access
needs them. That is how a guard such as `i < n` vanishes when it can be proved, and how a load is known to be aligned.
"""

import functools
import math
from collections.abc import Collection, Iterable, Iterator

from kgen.compiler.numerics import Numerics
from kgen.compiler.planning.dataflow import fits_i32
from kgen.ir.emit import Emitter
from kgen.ir.index import (
    INT_MAX,
    INT_MIN,
    Atom,
    Expr,
    Monomial,
    Terms,
    as_expr,
    less,
    maximum,
    variable,
    without_remainders,
)
from kgen.ir.nodes import Node
from kgen.ir.tensor import has_only_extents
from kgen.ir.types import boolean, f32, i32, u32

Value = Node | Expr
"""An i32 stays an expression for as long as it can, since only those can be proved in range or aligned."""

Guard = tuple[Node, ...]
"""Conditions that must all hold, so the empty guard always does.

They are not joined, so that guards can be compared.
"""


_EXACT_IN_FLOATS = 2**19
"""Below this `a`, `a // b` can be computed in floats, by truncating `(a + 0.5) * (1 / b)`.

That quotient is at least `0.5 / b` from a whole number, which is then eight units in the last place or more.
"""


def both(*guards: Guard) -> Guard:
    """The guard that holds where all of these do."""
    return tuple(dict.fromkeys(condition for guard in guards for condition in guard))


def _divisions(value: Expr) -> int:
    """How many distinct divisions by uniforms an expression takes."""
    found, pending = set(), [value]
    while pending:
        for atom in (atom for monomial, _ in pending.pop().terms for atom in monomial):
            pending += atom.operands
            if atom.operator in ("//", "%") and atom.operands[1].terms:
                found.add(atom.operands)
    return len(found)


class Indexer:
    """Emits index expressions and their comparisons, each only once.

    A variable in an expression is either one that `name` made for a thread-IR node, or else a uniform. The host works
    out the costlier expressions of extents, which are the same for every thread, and passes them as uniforms too.
    """

    def __init__(self, emitter: Emitter, numerics: Numerics, shader_name: str) -> None:
        self._emitter, self._numerics, self._shader_name = emitter, numerics, shader_name
        self.from_host: dict[str, Expr] = {}
        """The uniforms that the host must work out, by name."""
        self._host_names: dict[Terms, str] = {}
        self._roles: dict[Terms, str] = {}
        self._checked: set[Terms] = set()
        self._nodes: dict[str, Node] = {}
        self._ages: dict[Atom, int] = {}

    def name(self, node: Node, low: int = INT_MIN, high: int = INT_MAX) -> Expr:
        """A variable that stands for `node`, whose value lies in `low..high`."""
        if node.op == "const":
            return Expr(node.attrs["value"])
        key = ("variable", node, low, high)
        known: Expr | None = self._emitter.recall(key)
        if known is None:
            name = f"#{len(self._nodes) + 1}"
            self._nodes[name] = node
            self._emitter.remember(key, known := variable(name, low, max(low, high)))
        return known

    def call(self, value: Expr, role: str, is_checked: bool = False) -> None:
        """Says what to call a value in the shader's text. `is_checked` if the host refuses it when it outgrows i32."""
        if value.terms and not value.constant:
            self._roles.setdefault(value.terms, role)
            if is_checked:
                self._checked.add(value.terms)

    def _by_host(self, terms: Terms) -> Node | None:
        """A uniform for a value that takes work and depends on the arguments' extents alone. None for any other."""
        if terms not in self._host_names:
            value, atoms = Expr(0, terms), [atom for monomial, _ in terms for atom in monomial]
            is_checked = terms in self._checked
            takes_work = any(atom.operator for atom in atoms) or (is_checked and len(atoms) > 1)
            if not (takes_work and has_only_extents(value)):
                return None
            if not (is_checked or fits_i32(value)):
                return None
            # The name is unique in its plan. A printer uses the part before the "#".
            name = f"{self._roles.get(terms, 'size')}#{self._shader_name}#{len(self.from_host)}"
            self._host_names[terms], self.from_host[name] = name, value
        return self._emitter.pure("uniform", i32, name=self._host_names[terms])

    def _with_role(self, terms: Terms, node: Node) -> Node:
        node.role = node.role or self._roles.get(terms, "")
        return node

    def expr(self, value: Value) -> Expr:
        """A value as an index expression."""
        return value if isinstance(value, Expr) else self.name(value)

    def node(self, value: Value | int) -> Node:
        """A value as a thread-IR node, which is emitted unless it already has been."""
        if isinstance(value, Node):
            return value
        value, emitter = as_expr(value), self._emitter
        if not value.terms:
            return emitter.const(value.constant, i32)
        key = ("terms", value.terms)
        total: Node | None = emitter.recall(key) or self._by_host(value.terms)
        if total is None:
            whole = Expr(0, value.terms)
            divisions = _divisions(whole)
            if divisions > 1 and _divisions(shorter := without_remainders(whole)) < divisions:
                total = self.node(shorter)
            else:
                total = self._sum(value.terms)
            emitter.remember(key, self._with_role(value.terms, total))
        return (
            emitter.op("add" if value.constant > 0 else "sub", total, abs(value.constant)) if value.constant else total
        )

    def _sum(self, terms: Terms) -> Node:
        """Emits a sum. What changes least comes first, so that the driver can keep it out of loops."""
        total = None
        for monomial, coefficient, factor in sorted(
            self._factored(terms), key=lambda term: (max(map(self._age, term[0]), default=0), term[1] < 0)
        ):
            term = self._term(factor, monomial, abs(coefficient) if total else coefficient)
            if not factor and coefficient > 0:
                self._with_role(((monomial, coefficient),), term)
            total = self._emitter.op("add" if coefficient > 0 else "sub", total, term) if total else term
        assert total is not None
        return total

    def share(self, values: Collection[Expr]) -> None:
        """Emits addresses that lie uniform strides apart in such a way that each costs just one more addition.

        For `base + stride`, `base + 2 * stride` and so on, `base` is computed once, and the multiples do not change in
        a loop.
        """
        distinct = list(dict.fromkeys(value.terms for value in values))
        common = set(distinct[0]).intersection(*distinct)
        splits: dict[Terms, list[Terms]] = {terms: [(), (), ()] for terms in distinct}
        for terms, parts in splits.items():
            for term in terms:
                parts[0 if term in common else 1 if any(map(self._age, term[0])) else 2] += (term,)
        if not any(strides for _, _, strides in splits.values()):
            return
        for terms, parts in splits.items():
            if terms and self._emitter.recall(("terms", terms)) is None:
                nodes = [self.node(Expr(0, part)) for part in parts if part]
                self._emitter.remember(
                    ("terms", terms), functools.reduce(functools.partial(self._emitter.op, "add"), nodes)
                )

    def _age(self, atom: Atom) -> int:
        """How late an atom's newest variable was named.

        It is 0 for uniforms, and greatest for the innermost counter.
        """
        if atom not in self._ages:
            inner = [self._age(a) for operand in atom.operands for a in operand.variables()]
            self._ages[atom] = int(atom.text[1:]) if atom.text in self._nodes else max(inner, default=0)
        return self._ages[atom]

    def _factored(self, terms: Terms) -> Iterator[tuple[Monomial, int, Expr | None]]:
        """Gathers terms that differ only in their uniforms, so that a stride which is a polynomial is computed once.

        So `i * n + 2 * i` becomes `i * (n + 2)`. Yields each term as a monomial, a coefficient and maybe such a factor.
        """
        groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
        for monomial, coefficient in terms:
            moving = tuple(atom for atom in monomial if self._age(atom))
            groups.setdefault(moving, []).append((tuple(atom for atom in monomial if atom not in moving), coefficient))
        for moving, group in groups.items():
            common = math.gcd(*(coefficient for _, coefficient in group))
            if len(group) > 1 and (moving or len(groups) > 1 or common > 1):
                rest = tuple(sorted((fixed, c // common) for fixed, c in group if fixed))
                yield moving, common, Expr(dict(group).get((), 0) // common, rest)
            else:
                yield from ((fixed + moving, coefficient, None) for fixed, coefficient in group)

    def _term(self, factor: Expr | None, monomial: Monomial, coefficient: int) -> Node:
        factors = [*([self.node(factor)] if factor else []), *map(self._atom, sorted(monomial, key=self._age))]
        term = functools.reduce(lambda a, b: self._emitter.op("mul", a, b), factors)
        if coefficient == -1:
            return self._emitter.op("neg", term)
        return term if coefficient == 1 else self._emitter.op("mul", term, coefficient)

    def _atom(self, atom: Atom) -> Node:
        if atom.operator is None:
            return self._nodes.get(atom.text) or self._emitter.pure("uniform", i32, name=atom.text)
        terms = (((atom,), 1),)
        return self._by_host(terms) or self._with_role(terms, self._operation(atom))

    def _operation(self, atom: Atom) -> Node:
        """Emits an atom that is a quotient, a remainder, a minimum or a maximum."""
        emitter = self._emitter
        assert atom.operator
        (a, b), is_quotient = atom.operands, atom.operator == "//"
        if atom.operator in ("min", "max"):
            return emitter.op(atom.operator, self.node(a), self.node(b))
        if b.literal is not None and b.literal.bit_count() == 1:
            shift, mask = b.literal.bit_length() - 1, b.literal - 1
            return emitter.op("shr", self.node(a), shift) if is_quotient else emitter.op("and", self.node(a), mask)
        if a.low < 0:
            return self._numerics.apply(
                "floordiv" if is_quotient else "mod", i32, [self.node(a), self.node(b)], [i32] * 2
            )
        divisor = self._at_least_one(b)
        quotient = self._quotient(a, divisor)
        result = quotient if is_quotient else emitter.op("sub", self.node(a), emitter.op("mul", quotient, divisor))
        # A position is divided by an empty extent only where it is absent, so any result in range will do there.
        return result if b.low > 0 or self._age(atom) else emitter.select(emitter.op("lt", 0, self.node(b)), result, 0)

    def _at_least_one(self, divisor: Expr) -> Node:
        """The divisor, or 1 in place of 0."""
        if divisor.low > 0:
            return self.node(divisor)
        safe = maximum(divisor, 1)
        self.call(safe, self._roles.get(divisor.terms, "divisor"), is_checked=divisor.terms in self._checked)
        by_host = self._by_host(safe.terms) if safe.terms and not safe.constant else None
        return by_host or self._emitter.op("max", self.node(divisor), 1)

    def _quotient(self, dividend: Expr, divisor: Node) -> Node:
        """Emits a division of numbers that are not negative.

        GPUs have no instruction for it. A driver turns a division by a constant into a multiplication, but any other
        takes about 15 steps, so a small dividend goes through floats instead.
        """
        emitter, node = self._emitter, self.node(dividend)
        if divisor.op != "const" and dividend.high < _EXACT_IN_FLOATS:
            reciprocal = emitter.op("div", 1.0, emitter.convert(divisor, f32))
            return emitter.convert(
                emitter.op("mul", emitter.op("add", emitter.convert(node, f32), 0.5), reciprocal), i32
            )
        operands = (
            emitter.const(n.attrs["value"], u32) if n.op == "const" else emitter.bitcast(n, u32)
            for n in (node, divisor)
        )
        return emitter.bitcast(emitter.op("div", *operands), i32)

    def less(self, a: Expr | int, b: Expr | int) -> Guard:
        """The guard `a < b`, which is empty if that can be proved."""
        key = ("less", a, b)
        known: Guard | None = self._emitter.recall(key)
        if known is None:
            self._emitter.remember(key, known := self._less(as_expr(a), as_expr(b)))
        return known

    def _less(self, a: Expr, b: Expr) -> Guard:
        difference = less(a, b)
        if isinstance(difference, bool):
            return () if difference else (self._emitter.const(False, boolean),)
        left = Expr(0, tuple(term for term in difference.terms if term[1] > 0))
        right = left - difference
        if not left.terms:
            left, right = left - right.constant, right - right.constant
        if not (fits_i32(left) and fits_i32(right)):
            left, right = a, b
        return (self._emitter.op("lt", self.node(left), self.node(right)),)

    def within(self, index: Expr, extent: Expr) -> Guard:
        """The guard `0 <= index < extent`."""
        return self.less(-1, index) + self.less(index, extent)

    def condition(self, guard: Guard) -> Node | None:
        """A guard as one node, or None if it always holds."""
        return self.join("and", guard) if guard else None

    def holds(self, guard: Guard) -> Node:
        """A guard as one node, which is the constant True for the empty guard."""
        return self.condition(guard) or self._emitter.const(True, boolean)

    def join(self, op: str, conditions: Iterable[Node]) -> Node:
        """Joins conditions with "and" or "or", leaving out repeats."""
        return functools.reduce(lambda a, b: self._emitter.op(op, a, b), dict.fromkeys(conditions))

    def either(self, guards: Iterable[Guard]) -> Guard:
        """The guard that holds where any of these does."""
        distinct = list(dict.fromkeys(guards))
        common = tuple(c for c in distinct[0] if all(c in guard for guard in distinct))
        rests = [tuple(c for c in guard if c not in common) for guard in distinct]
        return (*common, self.join("or", map(self.holds, rests))) if all(rests) else common

    def masked(self, value: Node, guard: Guard, otherwise: Node) -> Node:
        """`value` where the guard holds, and else `otherwise`.

        It selects and never multiplies by 0, since a masked value may be NaN. A guarded load gives 0 already, and needs
        no select.
        """
        is_zero = otherwise.op == "const" and str(otherwise.attrs["value"]) in ("0", "0.0", "False")
        if is_zero and set(guard) <= set(self._emitter.recall(("zero unless", value)) or ()):
            return value
        return self._emitter.select(self.holds(guard), value, otherwise) if guard else value
