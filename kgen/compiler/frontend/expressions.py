"""Evaluates names, literals, comprehensions and f-strings."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.scopes import Scope
from kgen.compiler.frontend.values import FString, Value

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
_FILTERED = "The length of a list is fixed at compile time. Choose in the item instead: `x if condition else 0`."


class Expressions:
    """Evaluates the expressions that make plain Python objects, whose items may be run-time values."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._python, self._names = evaluator, evaluator.python, evaluator.names
        self._evaluate, self._note = evaluator.evaluate, evaluator.journal.note

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        self._evaluator.skips.require_assigned(node)
        value = self._names.current.variables.get(node.id)
        if type(value) is Value:
            return value
        self._evaluator.point_at(node)
        return self._names.look_up(node.id)

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        names = self._names
        value, inner = self._evaluate(node.value), names.current
        while names.current.is_comprehension:
            names.scope = names.current.parent
        self._evaluator.statements.assign(node.target, value)
        names.scope = inner
        return value

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        """The values of some expressions, with the items of each starred one in its place."""
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                inner = self._evaluate(node.value)
                self._evaluator.point_at(node)
                values += self._python.items(inner)
                self._python.check_length(len(values))
            else:
                values.append(self._evaluate(node))
        return values

    def on_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.spread(node.elts))

    def on_List(self, node: ast.List) -> Any:
        return self._note(self.spread(node.elts))

    def on_Set(self, node: ast.Set) -> Any:
        values = self.spread(node.elts)
        self._evaluator.point_at(node)
        return self._note(self._python.call(set, values))

    def on_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            more = [(self._evaluate(key), self._evaluate(value))] if key else self._evaluate(value)
            self._evaluator.point_at(key or value)
            self._python.call(result.update, more)
        return self._note(result)

    def on_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self._evaluate(part) for part in (node.lower, node.upper, node.step)))

    def _comprehend(
        self, clauses: Sequence[ast.comprehension], item: Callable[[], Any], first: Any = MISSING
    ) -> list[Any]:
        """The items of a comprehension. `first` is its first sequence, if that has been evaluated."""
        evaluator, outer, found = self._evaluator, self._names.current, []
        self._names.scope = Scope(outer.file, outer.function, outer, frozenset(), self._note({}), is_comprehension=True)

        def holds(test: ast.expr) -> bool:
            return bool(evaluator.builder.statics.number(evaluator.conditions.test(test), "this condition", _FILTERED))

        def run(clause: ast.comprehension, *rest: ast.comprehension) -> None:
            sequence = first if clause is clauses[0] and first is not MISSING else self._evaluate(clause.iter)
            evaluator.point_at(clause.iter)
            for value in evaluator.searches.for_comprehension(sequence):
                evaluator.graph.step()
                evaluator.statements.assign(clause.target, value)
                if all(map(holds, clause.ifs)):
                    if rest:
                        run(*rest)
                    else:
                        found.append(item())
                        self._python.check_length(len(found))

        run(*clauses)
        self._names.scope = outer
        return found

    def on_ListComp(self, node: ast.ListComp) -> Any:
        return self._note(self._comprehend(node.generators, lambda: self._evaluate(node.elt)))

    def generated(self, node: ast.GeneratorExp, first: Any) -> tuple[Any, ...]:
        """All the items of a generator expression, given its first sequence."""
        return tuple(self._comprehend(node.generators, lambda: self._evaluate(node.elt), first))

    def on_SetComp(self, node: ast.SetComp) -> Any:
        return self._note(self._python.call(set, self._comprehend(node.generators, lambda: self._evaluate(node.elt))))

    def on_DictComp(self, node: ast.DictComp) -> Any:
        pairs = self._comprehend(node.generators, lambda: (self._evaluate(node.key), self._evaluate(node.value)))
        return self._note(self._python.call(dict, pairs))

    def on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                value, form = self._evaluate(part.value), self._evaluate(part.format_spec) if part.format_spec else ""
                self._evaluator.point_at(node)
                parts.append(self._field(value, form, part.conversion))
            else:
                parts.append(self._evaluate(part))
        return self.joined(parts)

    def _field(self, value: Any, form: Any, conversion: int) -> Any:
        """One field of an f-string: a string, or what `joined` can show."""
        if isinstance(value, Value):
            self._python.call(format, 0.0 if value.dtype.kind == "f" else 0, form)
            return FString(f"{{0:{form}}}" if form else "{0}", (value,))
        if any(isinstance(leaf, Value | FString) for leaf in structs.leaves(value)):
            return value
        if conversion in _CONVERSIONS:
            value = self._python.call(_CONVERSIONS[conversion], value)
        return self._python.call(format, value, form)

    def joined(self, parts: Sequence[Any]) -> str | FString:
        """Concatenates strings, f-strings and structs of values.

        It gives an `FString` if some part is known only at run time.
        """
        text = self._evaluator.builder.reports.join(parts)
        self._python.check_size(text.template)
        return text if text.shown else text.template.format()
