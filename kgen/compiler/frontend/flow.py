"""Control flow that elements take on their own: arms, and the `break`, `continue` and `return` inside them.

A **region** is a stretch of code that elements enter together, and may leave in different ways: an `if`, a loop, one
round of a loop, or a call. A **path** is one such way. It has the condition on which an element takes it, and what the
variables held at its end. When the region closes, each variable is chosen among the paths with `where`:

    if x[i] > 0:        # one path, with the condition x[i] > 0 and y = 1
        y = 1
    else:               # the last path, with y = 2
        y = 2           # afterwards, y = where(x[i] > 0, 1, 2)

The assignments of an arm are taken back before the next arm is evaluated, so each starts from the same variables.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import is_constant, snapshot
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.journal import Change, Journal, Log, PlaceKey
from kgen.compiler.frontend.scopes import FLAG_ENDING, Unavailable, name_after
from kgen.compiler.frontend.values import NO_AXES, Strength, TensorValue, Value, describe
from kgen.errors import CompileError
from kgen.ir.nodes import Axis, Node
from kgen.ir.types import boolean

NOTHING: Any = object()
"""Stands for a value that no element will read, so that any other may take its place."""
CHOOSABLE = Value | int | float | np.generic
"""What `where` can choose between, and a loop can carry."""


class Exit(NamedTuple):
    """How a block ended early: at a `return`, `break`, `continue` or `raise`, or with the value of an expression."""

    node: ast.AST
    value: Any = None


class _Path(NamedTuple):
    """One way to the end of a region: the condition for taking it, what it assigned, and its result."""

    condition: Node | None
    changes: dict[PlaceKey, Change]
    values: dict[PlaceKey, Any]
    result: Any


@dataclass(eq=False, slots=True)
class Region:
    """An open region. It `catches` the exits of some kinds of statement; the others go on to a region around it."""

    catches: tuple[type[ast.AST], ...]
    log: Log
    mask_depth: int
    on_exit: Callable[[Exit], None] | None = None
    """Called with each exit that the region catches, while that exit's variables and mask still stand."""
    paths: list[_Path] = field(default_factory=list)
    has_escapes: bool = False
    """Whether some elements have left for a region around this one, as by a `break` inside an `if`."""
    result: Any = None
    """Once it is closed, the value that its exits gave."""


class Flow:
    """The stack of open regions."""

    def __init__(self, builder: Builder, journal: Journal) -> None:
        self._builder, self._graph, self._masks, self._journal = builder, builder.graph, builder.masks, journal
        self.regions: list[Region] = []
        self.branches = 0
        """How many run-time branches have been built."""

    def open(self, *catches: type[ast.AST], on_exit: Callable[[Exit], None] | None = None) -> Region:
        """Begins a region."""
        self.regions.append(Region(catches, self._journal.open(), self._masks.depth, on_exit))
        self._masks.push()
        return self.regions[-1]

    def branch(self, condition: Value, arm: Callable[[], Exit | None]) -> Value:
        """Runs an arm for the elements where a condition holds. The innermost region then goes on with the others.

        An arm that reaches its end is a path to the end of that region. This gives the condition, marked as a `branch`.
        """
        graph, around = self._graph, self.regions[-1]
        self.branches += 1
        taken = graph.emit("branch", boolean, self._builder.operands.as_bool(condition))
        region = self.open()
        region.log.run_time = "condition"
        self._masks.narrow(taken)
        self._add_path(arm(), around)
        self._discard()
        self._masks.narrow(graph.emit("not", boolean, taken))
        return self._builder.operands.value(taken, None, condition.strength)

    def close(self, end: Exit | None) -> Exit | None:
        """Ends the innermost region, whose remaining elements reached the exit `end`, or its end if that is None.

        It gives the exit that all running elements have still to take, if the region does not catch it.
        """
        region, masks = self.regions[-1], self._masks
        if region.paths:
            self._add_path(end, region)
            self._discard()
            self._join(region)
            return None
        is_caught = end is not None and isinstance(end.node, region.catches)
        if end and is_caught:
            region.result = end.value
            if region.on_exit:
                region.on_exit(end)
        still_running = masks.since(region.mask_depth) if region.has_escapes else None
        self.regions.pop()
        self._journal.keep()
        masks.pop_to(region.mask_depth)
        if still_running:
            masks.narrow(still_running)
        return None if is_caught else end

    def exit_axes(self, region: Region) -> frozenset[Axis]:
        """The axes along which elements differ in how they leave the innermost region."""
        conditions = [path.condition for path in region.paths]
        if region.has_escapes:
            conditions.append(self._masks.since(region.mask_depth))
        return NO_AXES.union(*(condition.axes for condition in conditions if condition))

    def _discard(self) -> None:
        """Ends the innermost region, and takes back what it assigned."""
        self._masks.pop_to(self.regions.pop().mask_depth)
        self._journal.rewind()

    def _add_path(self, end: Exit | None, default: Region) -> None:
        """Sends the running elements to the region that catches `end`, or with no exit, to the end of `default`."""
        if end and isinstance(end.node, ast.Raise):
            return  # The call fails, so what becomes of these elements does not matter.
        target = next(r for r in reversed(self.regions) if isinstance(end.node, r.catches)) if end else default
        if end and target.on_exit:
            target.on_exit(end)
        for region in self.regions[self.regions.index(target) + 1 :]:
            region.has_escapes = True
        changes = self._journal.changes_since(target.log)
        values = {key: self._frozen(change.container[change.key], target.log) for key, change in changes.items()}
        result = self._frozen(end.value, target.log) if end and not target.on_exit else None
        target.paths.append(_Path(self._masks.since(target.mask_depth), changes, values, result))
        target.log.run_time = "condition"

    def _frozen(self, thing: Any, log: Log) -> Any:
        """`thing` with a copy of each list made since `log` began, as other paths may go on to change those."""
        items = structs.items(thing)
        if items is None or (isinstance(thing, list) and self._journal.is_older(thing, log)):
            return thing
        self._graph.step()
        copies = [self._frozen(item, log) for item in items]
        if isinstance(thing, list) or any(copy is not item for copy, item in zip(copies, items, strict=True)):
            return self._journal.note(structs.rebuilt(thing, copies))
        return thing

    def _join(self, region: Region) -> None:
        """Assigns to each variable or item the value that each element's own path left in it."""
        paths, graph = region.paths, self._graph
        changes = {key: change for path in paths for key, change in path.changes.items()}
        for key, change in changes.items():
            values = [path.values.get(key, change.old) for path in paths]
            if change.name.endswith(FLAG_ENDING):
                values = [value if isinstance(value, Value) else True for value in values]
            try:
                value = self._choose_among(paths, values, change.name)
            except CompileError as error:
                value = Unavailable(CompileError(error.message, remedy=error.remedy))
            if isinstance(change.key, str):
                name_after(value, change.key)
            self._journal.write(change.container, change.key, value)
        region.result = self._choose_among(paths, [path.result for path in paths], "the result")
        if region.has_escapes:
            self._masks.narrow(graph.chain("or", [path.condition for path in paths if path.condition]))

    def _choose_among(self, paths: list[_Path], things: list[Any], name: str) -> Any:
        """Chooses for each element the one of `things` that goes with its path."""
        chosen = things[-1]
        for path, thing in zip(paths[-2::-1], things[-2::-1], strict=True):
            assert path.condition, "only the last path can be taken by all"
            strength = Strength.WEAK if path.condition in self._graph.host else Strength.STRONG
            chosen = self.choose(self._builder.operands.value(path.condition, None, strength), thing, chosen, name)
        return chosen

    def choose(self, condition: Value, yes: Any, no: Any, name: str) -> Any:
        """`yes` where a condition holds, else `no`. Structs are chosen item by item. `name` is for errors."""
        graph = self._graph
        if yes is no or no is NOTHING or isinstance(yes, Unavailable):
            return yes
        if yes is NOTHING or isinstance(no, Unavailable):
            return no
        if yes is MISSING or no is MISSING:
            message = f"{name} is assigned for only some elements, so the others have no value for it"
            graph.fail(message, "Give it a value before the if, or in every arm.")
        if structs.are_alike(yes, no):
            graph.step()
            pairs = zip(structs.items(yes) or (), structs.items(no) or (), strict=True)
            return self._journal.note(structs.rebuilt(yes, [self.choose(condition, *pair, name) for pair in pairs]))
        if is_constant((yes, no)) and snapshot(yes) == snapshot(no):
            return yes
        if _is_scalar(yes) and _is_scalar(no):
            return self._builder.arithmetic.apply("where", condition, yes, no)
        remedy = "A run-time condition chooses between numbers, values, and like structs of them."
        if isinstance(yes, TensorValue) or isinstance(no, TensorValue):
            remedy = "Choose between their elements instead, as in a[i] if condition else b[i]."
            if kind_of(yes) == kind_of(no):
                remedy = "Assign a value in each arm, and make the tensor with .order afterwards."
                graph.fail(f"{name} is one tensor for some elements, but another for others", remedy)
        elif kind_of(yes) == kind_of(no):
            if callable(yes):
                remedy = "Choose between their results instead, as in f(v) if condition else g(v)."
            graph.fail(f"{name} is {kind_of(yes)} for some elements, but a different one for others", remedy)
        graph.fail(f"{name} is {kind_of(yes)} for some elements, but {kind_of(no)} for others", remedy)


def _is_scalar(thing: object) -> bool:
    return isinstance(thing, CHOOSABLE) or (isinstance(thing, TensorValue) and thing.ndim == 0)


def kind_of(thing: Any) -> str:
    """What something is, with its length if it has one, for a message."""
    return f"{describe(thing)} of {len(thing)}" if isinstance(thing, tuple | list) else describe(thing)
