"""Evaluates what takes items from an iterator only until it has its answer: `any`, `all`, `next`, `in`, `for`.

Elsewhere an iterator is a tuple of all its items. Here each item is made only for the elements that still search.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.journal import Change, Log
from kgen.compiler.frontend.python import is_writable
from kgen.compiler.frontend.scopes import Scope
from kgen.compiler.frontend.skips import SKIPPED, Watch
from kgen.compiler.frontend.values import FString

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_Items = Iterator[tuple[Any, Any]]
"""Items, each after the condition on which the filters keep it."""
_Source = Callable[["_Search", Any], _Items]
"""Makes the items of an iterator one at a time, for a search and for the elements where a condition holds."""


class _Over(Exception):
    """No element is still searching."""


@dataclass(eq=False, slots=True)
class _Search:
    """A search under way. `answer` joins the tests of the items so far by `op`, which is "and" or "or"."""

    evaluator: Evaluator
    op: str
    answer: Any
    has_acted: bool = False
    """Whether it reads an iterator whose items were all made first, with effects that cannot be taken back."""

    def step(self, kept: Any, part: Callable[[], Any]) -> Any:
        """The value of `part()`, for the elements that still search and where `kept` holds."""
        evaluator = self.evaluator
        goes_on = self.answer if self.op == "and" else evaluator.conditions.negated(self.answer)
        result = evaluator.skips.only_where(evaluator.conditions.connect("and", [goes_on, kept]), part)
        if result is SKIPPED:
            raise _Over
        return result

    def require_stoppable(self) -> None:
        """Refuses to stop early in an iterator whose later items have had their effects."""
        if self.has_acted:
            self.evaluator.graph.fail(
                "this may stop early, but all the items of its iterator were made first, with their effects",
                "Write a generator expression in this very place, as in any(f(v) for v in items).",
            )


class _Made(NamedTuple):
    """An iterator whose items were all made before anything asked for them."""

    items: tuple[Any, ...]
    source: _Source | None
    """Makes them again, if that can be done."""
    assigned: list[tuple[Change, Any]]
    arms: list[Log]
    """The run-time conditions and loops around the place where it was made."""
    has_acted: bool
    """Whether making them did something that cannot be taken back."""
    may_be_stale: bool
    """Whether it can be made again, from a list or a dict whose items may have been overwritten by then."""


class Searches:
    """Goes through iterators as lazily as Python does."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._names = evaluator, evaluator.graph, evaluator.names
        self._conditions, self._journal = evaluator.conditions, evaluator.journal
        self._made: dict[int, _Made] = {}

    def on_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        evaluator = self._evaluator
        first = evaluator.evaluate(node.generators[0].iter)
        source = functools.partial(self._generate, node, self._names.current, functools.partial(self._items, first))
        return self.made(lambda: evaluator.expressions.generated(node, first), [first], source)

    def source_of(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Source | None:
        """How to make the items of `map`, `zip`, `enumerate`, `reversed` or `iter` one at a time, or else None."""

        def rows(sequences: Sequence[Any], search: _Search, kept: Any) -> _Items:
            def column(sequence: Any) -> _Items:
                """A range may be of any length, since another column ends the rows."""
                if isinstance(sequence, range):
                    return ((kept, number) for number in sequence)
                return self._items(sequence, search, kept)

            for row in zip(*self.begin_all(sequences, column), strict=False):
                yield kept, tuple(self._in_step(kept, *cell) for cell in row)

        def mapped(search: _Search, kept: Any) -> _Items:
            lone = ((holds, (item,)) for holds, item in self._items(args[1], search, kept))
            for holds, row in lone if len(args) == 2 else rows(args[1:], search, kept):
                yield holds, search.step(holds, functools.partial(args[0], *row))

        def numbered(search: _Search, kept: Any) -> _Items:
            for number, cell in enumerate(self._items(args[0], search, kept), *args[1:], **keywords):
                yield kept, (number, self._in_step(kept, *cell))

        def backwards(last: int, _: _Search, kept: Any) -> _Items:
            for position in range(last, -1, -1):
                if position >= len(args[0]):
                    return
                yield kept, self._names.available(args[0][position])

        if function is map:
            return mapped
        if function is reversed and args and type(args[0]) is list:
            return functools.partial(backwards, len(args[0]) - 1)
        if function is iter and len(args) == 1 and is_writable(args[0]):
            return functools.partial(self._items, args[0])
        if not any(self.is_iterator(arg) or is_writable(arg) for arg in args):
            return None
        return functools.partial(rows, args) if function is zip else numbered if function is enumerate else None

    def _in_step(self, kept: Any, holds: Any, item: Any) -> Any:
        """An item that is paired by its position. That needs it to be there for all the elements that are `kept`."""
        if holds is not kept:
            self._graph.fail(
                "this counts or pairs the items of a generator whose filter is known only at run time",
                "Use a for loop with an if.",
            )
        return item

    def made(self, make: Callable[[], Any], inputs: Sequence[Any], source: _Source | None) -> Any:
        """The tuple that `make()` gives in place of an iterator over `inputs`. What making it did is noted."""
        python = self._evaluator.python
        watch, log, unseen_effects = Watch(self._evaluator), self._journal.open(), python.unseen_effects
        items = make()
        self._journal.keep()
        assigned = [(change, change.container[change.key]) for change in log.changes.values()]
        earlier = [self._made[id(thing)] for thing in inputs if id(thing) in self._made]
        has_acted = watch.has_acted or log.has_reshaped or any(each.has_acted for each in earlier)
        if python.unseen_effects > unseen_effects:
            source = None
        if source is None:
            has_acted = has_acted or bool(assigned) or any(each.assigned for each in earlier)
        if isinstance(items, tuple) and items:
            source = None if has_acted else source
            may_be_stale = source is not None and any(map(self.may_be_stale, inputs))
            self._made[id(items)] = _Made(items, source, assigned, self._arms(), has_acted, may_be_stale)
        return items

    def is_iterator(self, thing: Any) -> bool:
        """Whether this is a tuple that stands for an iterator."""
        return id(thing) in self._made

    def is_repeated(self, thing: Any, args: Sequence[Any]) -> bool:
        """Whether this is an iterator that is among the arguments more than once."""
        return self.is_iterator(thing) and sum(arg is thing for arg in args) > 1

    def may_be_stale(self, thing: Any) -> bool:
        """Whether a loop must take each item of this only as it comes to it, since a list or a dict holds them."""
        return is_writable(thing) or (self.is_iterator(thing) and self._made[id(thing)].may_be_stale)

    def begin_all(self, sequences: Sequence[Any], begin: Callable[[Any], Any]) -> list[Any]:
        """The result of `begin` for each sequence.

        The places of an iterator that is given twice, as in `zip(it, it)`, share one result, and so take turns at it.
        """
        begun = {id(sequence): begin(sequence) for sequence in sequences if self.is_iterator(sequence)}
        return [begun[id(sequence)] if id(sequence) in begun else begin(sequence) for sequence in sequences]

    def for_comprehension(self, thing: Any) -> Iterator[Any]:
        """The items that a comprehension goes through, whose filters must not depend on data."""
        if not self.may_be_stale(thing):
            yield from self._evaluator.python.items(thing)
            return
        for kept, item in self.each(thing)[0]:
            if self._evaluator.builder.statics.number(kept, "this generator's filter", "Use a for loop with an if."):
                yield item

    def each(self, iterator: Any) -> tuple[_Items, Callable[[], None]]:
        """The items of a sequence or an iterator for a `for`, and a check to call when elements leave that loop.

        Each item is made for the elements that are running when it is asked for.
        """
        search = _Search(self._evaluator, "and", True)
        return self._items(iterator, search, True), search.require_stoppable

    def argument(self, node: ast.expr) -> Any:
        """Evaluates what is to be searched. A generator expression is only begun, and gives a `Begun`."""
        if not isinstance(node, ast.GeneratorExp):
            return self._evaluator.evaluate(node)
        first = functools.partial(self._items, self.argument(node.generators[0].iter))
        return Begun(functools.partial(self._generate, node, self._names.current, first))

    def connect(self, op: str, iterator: Any, test: Callable[[Any], Any]) -> Any:
        """Whether all items pass a test, if `op` is "and", or whether any does, if it is "or"."""
        return self._search(op, iterator, test)[0]

    def first(self, generator: Begun, *default: Any) -> Any:
        """Evaluates `next(generator, *default)`."""
        is_found, items = self._search("or", generator, lambda _: True)
        if not items and not default:
            self._graph.fail("this generator has no items", "Give next a default, as in next(items, 0).")
        items += [(True, item) for item in default]
        del items[next((n + 1 for n, (kept, _) in enumerate(items) if kept is True), len(items)) :]
        if items[-1][0] is not True:
            self._evaluator.builder.reports.require(is_found, FString("next finds no item, and has no default", ()))
        result = items[-1][1]
        for kept, item in items[-2::-1]:
            result = self._evaluator.flow.choose(kept, item, result, "the result of next")
        return structs.read_only(result) if len(items) > 1 else result

    def _search(self, op: str, iterator: Any, test: Callable[[Any], Any]) -> tuple[Any, list[tuple[Any, Any]]]:
        """The answer of a search, and the items that it went through."""
        conditions, at, seen = self._conditions, self._graph.at, []
        search = _Search(self._evaluator, op, op == "and")
        try:
            for kept, item in self._items(iterator, search, True):
                seen.append((kept, item))
                self._graph.at = at
                self._evaluator.python.check_length(len(seen))
                passes = search.step(kept, functools.partial(test, item))
                if op == "and":
                    passes = conditions.connect("or", [conditions.negated(kept), passes])
                else:
                    passes = conditions.connect("and", [kept, passes])
                search.answer = conditions.connect(op, [search.answer, passes])
                if search.answer is not (op == "and"):
                    search.require_stoppable()
                if passes is (op == "or"):
                    break
        except _Over:
            pass
        self._graph.at = at
        return search.answer, seen

    def _items(self, thing: Any, search: _Search, kept: Any) -> _Items:
        """The items of a sequence or an iterator."""
        made = self._made.get(id(thing))
        if isinstance(thing, Begun):
            yield from thing.source(search, kept)
        elif made and made.source and self._take_back(made):
            yield from made.source(search, kept)
        else:
            search.has_acted |= bool(made and (made.has_acted or made.assigned))
            yield from ((kept, item) for item in self._evaluator.python.iterate(thing))

    def _take_back(self, made: _Made) -> bool:
        """Undoes what making an iterator assigned, and tells whether that could be done.

        It cannot if one of those places has changed since, or if only some of the elements have come here.
        """
        replaced = [(change, value) for change, value in made.assigned if change.old is not MISSING]
        if replaced and not (made.arms == self._arms() and all(_holds(*each) for each in replaced)):
            return False
        for change, _ in replaced:
            self._journal.write(change.container, change.key, change.old)
        return True

    def _arms(self) -> list[Log]:
        return [log for log in self._journal.logs if log.run_time]

    def _generate(self, node: ast.GeneratorExp, outer: Scope, first: _Source, search: _Search, kept: Any) -> _Items:
        """The items of a generator expression that was written in the scope `outer`."""
        evaluator = self._evaluator
        scope = Scope(outer.file, outer.function, outer, frozenset(), self._journal.note({}), is_comprehension=True)

        def inside(function: Callable[..., Any], *args: Any) -> Any:
            caller, self._names.scope = self._names.scope, scope
            result = function(*args)
            self._names.scope = caller
            return result

        def step(kept: Any, function: Callable[[ast.expr], Any], part: ast.expr) -> Any:
            inside(evaluator.point_at, part)
            return search.step(kept, functools.partial(inside, function, part))

        def keeps(test: ast.expr) -> Any:
            """A user's `__bool__` may give a condition on shapes. A step under a false one would end the search."""
            return self._conditions.decided(self._conditions.test(test))

        def run(values: _Items, clause: ast.comprehension, rest: Sequence[ast.comprehension]) -> _Items:
            inside(evaluator.point_at, clause.iter)
            for holds, value in values:
                self._graph.step()
                inside(evaluator.statements.assign, clause.target, value)
                for test in clause.ifs:
                    if (passes := step(holds, keeps, test)) is False:
                        break
                    holds = self._conditions.connect("and", [holds, passes])
                else:
                    if rest:
                        inner = self._items(step(holds, self.argument, rest[0].iter), search, holds)
                        yield from run(inner, rest[0], rest[1:])
                    else:
                        yield holds, step(holds, evaluator.evaluate, node.elt)

        return run(first(search, kept), node.generators[0], node.generators[1:])


@dataclass(eq=False, slots=True)
class Begun:
    """A generator expression of which only the first sequence has been evaluated."""

    source: _Source


def _holds(change: Change, value: Any) -> bool:
    """Whether the place of a change holds this very value."""
    if isinstance(change.container, dict):
        return change.container.get(change.key, MISSING) is value
    return change.key < len(change.container) and change.container[change.key] is value
