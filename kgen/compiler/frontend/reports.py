"""Builds the user's asserts, and what a kernel reports while it runs: failed checks of data, and debug prints."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.values import RUN_TIME, FString, Operand, TensorValue, Value, escape_braces
from kgen.ir.nodes import Node
from kgen.ir.reports import MOST_WORDS, words_of
from kgen.ir.types import boolean

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder


class Reports:
    """Builds `report` nodes. Like a store, each runs for the elements that reach it."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._operands = builder, builder.graph, builder.operands

    def require(self, condition: Operand, text: FString) -> None:
        """Builds the user's `assert`. The host checks it before the call if it can, and otherwise the shader does."""
        builder, graph = self._builder, self._graph
        live = builder.masks.live
        if live is None and condition is False and len(graph.frames) == 1:
            builder.shape_checks.require(condition, text.template, text.shown)
        holds = self._operands.as_bool(condition)
        needed = [holds, *map(self._operands.as_carrier, text.shown)]
        if live is None and all(node in graph.host for node in needed):
            builder.shape_checks.require(condition, text.template, text.shown)
        elif all(node in graph.host for node in (live, *needed)):
            assert live is not None
            either = graph.emit("or", boolean, graph.emit("not", boolean, live), holds)
            builder.shape_checks.require(self._operands.value(either), text.template, text.shown)
        else:
            builder.statics.unroll_sources(condition, *text.shown)
            self.report("assert", graph.emit("not", boolean, holds), text)

    def debug_print(self, things: Sequence[object], where: object) -> None:
        """Builds `kg.debug_print(*things, where=where)`."""
        self.report("print", self._operands.as_bool(where), self.join(things, " "))

    def report(self, kind: str, where: Node, text: FString, remedy: str | None = None) -> None:
        """Reports `text` at each running position where `where` holds."""
        builder = self._builder
        args = [builder.masks.restrict(where), *map(self._operands.as_carrier, text.shown)]
        axes = builder.axes.of_control().union(*(node.axes for node in args))
        if len(axes) + sum(words_of(node.dtype) for node in args[1:]) > MOST_WORDS:
            message = f"this shows more than {MOST_WORDS} values and axes"
            self._graph.fail(message, "Show fewer at a time. A value of type i64 counts as two.")
        chunks = builder.axes.chunks_along(axes)
        self._graph.emit_effect("report", *args, *chunks, axes=axes, kind=kind, message=text.template, remedy=remedy)

    def join(self, things: Sequence[object], separator: str = "") -> FString:
        """The text that Python's `print` would show for `things`, with a field for each run-time value in them."""
        shown: list[Value] = []
        return FString(separator.join(self._spell(thing, shown, is_item=False) for thing in things), tuple(shown))

    def _spell(self, thing: object, shown: list[Value], is_item: bool) -> str:
        """The part of a template that shows one thing. Its values are added to `shown`."""
        if isinstance(thing, TensorValue):
            thing = self._operands.check(thing)
        if isinstance(thing, Value):
            thing = FString("{0}", (thing,))
        if isinstance(thing, FString):
            parts = []
            for text, field, form, _ in string.Formatter().parse(thing.template):
                parts.append(escape_braces(text))
                if field:
                    parts.append(f"{{{len(shown)}:{form}}}" if form else f"{{{len(shown)}}}")
                    shown.append(thing.shown[int(field)])
            return "".join(parts)
        if not any(isinstance(leaf, RUN_TIME) for leaf in structs.leaves(thing)):
            return escape_braces(repr(thing) if is_item else str(thing))
        items = [self._spell(item, shown, is_item=True) for item in structs.items(thing) or ()]
        if names := structs.field_names(thing):
            return f"{type(thing).__name__}({', '.join(map('='.join, zip(names, items, strict=True)))})"
        if isinstance(thing, list):
            return f"[{', '.join(items)}]"
        return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
