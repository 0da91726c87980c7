"""The lines of one function in a shader's text, with their indentation and comments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kgen.codegen.names import comment
from kgen.ir.nodes import Node

WIDTH = 120
"""The characters that a line should keep within."""
_LONGEST_QUOTE = 100
"""The most characters of the user's line that a comment repeats."""


class Listing:
    """Collects lines. Each comes from a node, and gets a comment if that node starts another source line or phase."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._place: tuple[str, int] | None = None
        self._phase = ""

    @property
    def room(self) -> int:
        """The characters that a line has after its indentation."""
        return WIDTH - 2 * self._depth

    def add(self, text: str, origin: Node | None = None) -> None:
        """Adds a line."""
        if origin:
            self._describe(origin)
        self.lines.append("  " * self._depth + text)

    def _describe(self, node: Node) -> None:
        if node.at and (node.at.file, node.at.line) != self._place:
            self._place, quote = (node.at.file, node.at.line), node.at.text.strip()
            if len(quote) > _LONGEST_QUOTE:
                quote = quote[:_LONGEST_QUOTE] + " ..."
            # With no directory, the text is the same wherever the file lies.
            self.add(comment(f"{os.path.basename(node.at.file)}:{node.at.line}: {quote}"))
        if node.phase and node.phase != self._phase:
            self.add(comment(node.phase))
        self._phase = node.phase

    def is_empty_after(self, opening: str) -> bool:
        """Whether the open braces have this head, and no lines yet."""
        return bool(self.lines) and self.lines[-1].strip() == opening + " {"

    def reopen(self, opening: str) -> None:
        """Gives another head to the open braces, which have no lines yet."""
        self.lines[-1] = "  " * (self._depth - 1) + opening + " {"

    def join_last_two(self) -> None:
        """Puts a declaration and the one-line statement after it on one line, if they fit."""
        joined = f"{self.lines[-2]} {self.lines[-1].strip()}"
        if len(joined) <= WIDTH and self.lines[-1].lstrip() != "}":
            self.lines[-2:] = [joined]

    @contextmanager
    def braces(self, opening: str, origin: Node | None = None) -> Iterator[None]:
        """Puts the lines that are added in the `with` between braces. A short `if` stays on one line."""
        self.add(opening + " {", origin)
        start = len(self.lines)
        self._depth += 1
        yield
        self._depth -= 1
        if opening.startswith("if") and len(self.lines) == start + 1:
            joined = f"{self.lines[-2]} {self.lines[-1].strip()} }}"
            if len(joined) <= WIDTH:
                self.lines[-2:] = [joined]
                return
        self.add("}")


def function_text(head: str, lines: list[str]) -> list[str]:
    """A whole function, which is one line if it has one short statement."""
    if len(lines) == 1 and len(joined := f"{head} {{ {lines[0].strip()} }}") <= WIDTH:
        return [joined]
    return [f"{head} {{", *lines, "}"]
