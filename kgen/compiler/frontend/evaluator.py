"""A partial evaluator of Python. What is known at compile time is worked out, and the rest goes to the builder."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from kgen.compiler.frontend.attributes import Attributes
from kgen.compiler.frontend.body_graph import Checkpoint
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.calls import Calls
from kgen.compiler.frontend.conditions import Conditions
from kgen.compiler.frontend.expressions import Expressions
from kgen.compiler.frontend.flow import Exit, Flow
from kgen.compiler.frontend.guards import Guards
from kgen.compiler.frontend.inlining import Inliner
from kgen.compiler.frontend.journal import Journal
from kgen.compiler.frontend.lookups import Lookups
from kgen.compiler.frontend.loops import Loops
from kgen.compiler.frontend.operators import Operators
from kgen.compiler.frontend.python import Python
from kgen.compiler.frontend.run_time_loops import LoopNeeds
from kgen.compiler.frontend.scopes import Names, Scope
from kgen.compiler.frontend.searches import Searches
from kgen.compiler.frontend.skips import Skips
from kgen.compiler.frontend.statements import Statements
from kgen.errors import Source

_CONSTRUCTS = {
    "Try": "try", "TryStar": "try", "With": "with", "ClassDef": "a class", "Import": "import", "ImportFrom": "import",
    "Global": "global", "Delete": "del", "Match": "match", "Yield": "yield", "YieldFrom": "yield", "Await": "await",
    "AsyncFunctionDef": "async",
}  # fmt: skip
"""How messages name the syntax that no part evaluates."""


class _SavedState(NamedTuple):
    """The state of an evaluator, as `Evaluator.restore` puts it back."""

    graph: Checkpoint
    scope: Scope | None
    call_depth: int
    is_asserting: bool
    logs: int
    mask_depth: int
    regions: list[tuple[int, bool, str]]


class Evaluator:
    """Hands each node of the syntax tree to the part that has a method for it, such as `on_Call` for `ast.Call`."""

    def __init__(self, builder: Builder, loop_needs: LoopNeeds) -> None:
        self.builder, self.graph, self.loop_needs = builder, builder.graph, loop_needs
        self.warnings: dict[tuple[str, Source | None], None] = {}
        self.guards = Guards()
        self.journal = Journal(builder.graph)
        self.names = Names(builder.graph, self.journal, self.guards)
        self.python = Python(builder.graph, self.names, self.guards)
        self.flow = Flow(builder, self.journal)
        self.inliner = Inliner(self)
        self.operators = Operators(self)
        self.conditions = Conditions(self)
        self.skips = Skips(self)
        self.searches = Searches(self)
        self.attributes = Attributes(self)
        self.lookups = Lookups(self)
        self.expressions = Expressions(self)
        self.calls = Calls(self)
        self.statements = Statements(self)
        parts = [self.inliner, self.operators, self.conditions, self.attributes, self.expressions, self.calls]
        self._methods = {
            getattr(ast, name.removeprefix("on_")): getattr(part, name)
            for part in (*parts, self.searches, self.statements, Loops(self))
            for name in vars(type(part))
            if name.startswith("on_")
        }

    def evaluate(self, node: ast.expr) -> Any:
        """The value of an expression."""
        return self._methods.get(type(node), self._refuse)(node)

    def run(self, body: Sequence[ast.stmt]) -> Exit | None:
        """Runs statements in order.

        If all running elements take an exit, such as a `return`, it stops and gives that.
        """
        for node in body:
            end: Exit | None = self._methods.get(type(node), self._refuse)(node)
            if end:
                return end
        return None

    def point_at(self, node: ast.expr | ast.stmt) -> None:
        """Makes a node of the syntax tree the source position of what is built next, and of any error.

        While kgen's own code is inlined into a user's, the position stays at the user's line.
        """
        if not self.inliner.keeps_position:
            self.graph.at = self.names.current.file.at(node)

    def _refuse(self, node: ast.expr | ast.stmt) -> NoReturn:
        name = type(node).__name__
        self.point_at(node)
        self.graph.fail(f"{_CONSTRUCTS.get(name, name)} cannot be used in a kernel", "Do it outside the kernel.")

    def can_evaluate(self, tree: ast.AST) -> bool:
        """Whether a function has only the syntax that a kernel may have."""
        for node in ast.walk(tree):
            assigns_attribute = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
            if assigns_attribute or type(node).__name__ in _CONSTRUCTS:
                return False
        return True

    def save(self) -> _SavedState:
        """Captures the present state, for `restore`."""
        regions = [(len(region.paths), region.has_escapes, region.log.run_time) for region in self.flow.regions]
        state = self.names.scope, self.inliner.depth, self.conditions.is_asserting
        return _SavedState(self.graph.checkpoint(), *state, len(self.journal.logs), self.builder.masks.depth, regions)

    def restore(self, saved: _SavedState) -> None:
        """Takes back all that was done since `save`. The regions and loops that were open then must still be open."""
        self.graph.roll_back(saved.graph)
        self.names.scope, self.inliner.depth = saved.scope, saved.call_depth
        self.conditions.is_asserting = saved.is_asserting
        while len(self.journal.logs) > saved.logs:
            self.journal.rewind()
        self.builder.masks.pop_to(saved.mask_depth)
        del self.flow.regions[len(saved.regions) :]
        for region, (paths, has_escapes, run_time) in zip(self.flow.regions, saved.regions, strict=True):
            del region.paths[paths:]
            region.has_escapes, region.log.run_time = has_escapes, run_time
