"""Finds the source of a function, and proves that it is the text that Python compiled."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import linecache
import os
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any
from weakref import ref

from kgen.errors import CompileError, Source

Definition = ast.FunctionDef | ast.Lambda

_CALL_PLUMBING = frozenset({"CACHE", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME", "COPY_FREE_VARS"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


class File:
    """The lines of a file or a notebook's cell."""

    def __init__(self, path: str, lines: Sequence[str]) -> None:
        self.name, self._lines = _shown_name(path), lines
        self._positions: dict[ast.AST, Source] = {}
        self._texts: dict[int, str] = {}

    def at(self, node: ast.expr | ast.stmt) -> Source:
        """Where a node stands. One that spans lines is marked to the end of its first."""
        found = self._positions.get(node)
        if found is None:
            text = self._texts.get(node.lineno)
            if text is None:
                text = self._texts[node.lineno] = self._lines[node.lineno - 1].rstrip()
            start = _characters(text, node.col_offset)
            stop = _characters(text, node.end_col_offset or 0) if node.end_lineno == node.lineno else len(text)
            found = self._positions[node] = Source(self.name, node.lineno, text, start, stop)
        return found


def _characters(text: str, offset: int) -> int:
    """Python counts columns in bytes of UTF-8."""
    return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))


def _shown_name(path: str) -> str:
    try:
        here = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path.removeprefix(here) if len(here) > 1 else path


_found: dict[int, tuple[ref[CodeType], Definition, File]] = {}
"""By identity, since code objects of different files can be equal."""


def definition_of(function: FunctionType) -> tuple[Definition, File]:
    code = function.__code__
    if id(code) not in _found:
        key, known = id(code), _found
        known[key] = (ref(code, lambda _: known.pop(key, None)), *_find(function))
    return _found[id(code)][1:]


def _find(function: FunctionType) -> tuple[Definition, File]:
    code, name = function.__code__, function.__name__
    path, lines = code.co_filename, []
    for attempt in "cached", "fresh":
        if attempt == "fresh":
            linecache.checkcache(path)
        lines = linecache.getlines(path, function.__globals__)
        try:
            node = _match(code, lines)
        except (RecursionError, MemoryError):
            remedy = "Split its longest expression into several statements."
            raise CompileError(
                f"{name} in {_shown_name(path)} is nested too deeply to be read", remedy=remedy
            ) from None
        if isinstance(node, ast.AsyncFunctionDef):
            raise CompileError(f"{name} is async, which a kernel cannot be", File(path, lines).at(node))
        if node:
            return node, File(path, lines)
    if not lines:
        raise CompileError(
            f"the source of {name} cannot be found: it comes from {_shown_name(path)}",
            remedy="kgen compiles source text. Define it in a file or a notebook, not with exec, -c or a plain prompt.",
        )
    raise CompileError(
        f"{_shown_name(path)} has changed since {name} was defined at its line {code.co_firstlineno}",
        remedy="Import the file again, or restart Python.",
    )


def _match(code: CodeType, lines: list[str]) -> Definition | ast.AsyncFunctionDef | None:
    if len(lines) < code.co_firstlineno:
        return None
    # Parsing the function alone is quicker than parsing its file, and nearly always works.
    for text in _excerpt(code, lines), "".join(lines):
        try:
            tree, compiled = _compile(text.removeprefix("\ufeff"), code.co_flags & __future__.annotations.compiler_flag)
        except (SyntaxError, ValueError):
            continue
        twins = [twin for twin in _nested(compiled) if (twin.co_name, twin.co_firstlineno) == _place(code)]
        for twin in twins:
            node = _node_of(twin, tree) if text else None
            if node and _same_code(code, twin, node):
                return node
    return None


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _excerpt(code: CodeType, lines: list[str]) -> str:
    """The lines of a `def`, at their own line numbers, inside a function that has its closure's variables."""
    if code.co_name == "<lambda>":
        return ""
    first = code.co_firstlineno - 1
    indent = lines[first][: len(lines[first]) - len(lines[first].lstrip(" \t"))]
    last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    while last < len(lines) and (lines[last].startswith((indent + " ", indent + "\t")) or _is_blank(lines[last])):
        last += 1
    head = f"def _({', '.join(code.co_freevars)}):\n" if indent else ""
    return "\n" * (first - bool(head)) + head + "".join(lines[first:last])


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


@functools.lru_cache(maxsize=4)
def _compile(text: str, flags: int) -> tuple[ast.AST, CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = compile(text, "<kgen>", "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree, compile(text, "<kgen>", "exec", flags, dont_inherit=True)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _node_of(code: CodeType, tree: ast.AST) -> Definition | ast.AsyncFunctionDef | None:
    """The definition that `code` was compiled from."""
    lambdas = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if (node.name, min(n.lineno for n in (node, *node.decorator_list))) == _place(code):
                return node
        elif isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == _place(code):
            lambdas.append(node)
    spans = [((line, start), (end, stop)) for line, end, start, stop in code.co_positions() if stop]

    def holds_the_code(body: Any) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return any(first <= start and stop <= last for start, stop in spans)

    if len(lambdas) > 1:
        # A lambda's code also covers the lambdas inside it, and the walk meets the outer ones first.
        widest = min(spans, key=lambda span: (span[0], [-(n or 0) for n in span[1]]), default=None)
        spans = [widest] if widest else []
        lambdas = [node for node in lambdas if holds_the_code(node.body)] or [
            node for node in lambdas if holds_the_code(node)
        ]
    return lambdas[-1] if lambdas else None


def _same_code(running: CodeType, compiled: CodeType, node: ast.AST) -> bool:
    if _exactly(running) == _exactly(compiled):
        return True
    # pytest rewrites the asserts in test files, so those lines cannot be compared.
    rewritten = any("@pytest_ar" in code.co_names for code in (running, *_nested(running)))
    asserts = [n for n in ast.walk(node) if isinstance(n, ast.Assert)] if rewritten else []
    skipped = {line for n in asserts for line in range(n.lineno, (n.end_lineno or 0) + 1)}
    return _loosely(running, skipped) == _loosely(compiled, skipped)


def _constant(value: object) -> object:
    return (
        sorted(map(repr, value)) if isinstance(value, frozenset) else hex(value) if type(value) is int else repr(value)
    )


def _parameters(code: CodeType) -> object:
    count = code.co_argcount + code.co_kwonlyargcount
    return code.co_argcount, code.co_posonlyargcount, code.co_varnames[:count], code.co_flags & 0xC


def _exactly(code: CodeType) -> object:
    constants = [_exactly(c) if isinstance(c, CodeType) else _constant(c) for c in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, _parameters(code)


def _loosely(code: CodeType, skipped: set[int]) -> object:
    """What is left when the ways of calling `module.function()` are ignored: they depend on the rest of the file."""
    steps: list[tuple[str, object]] = []
    numbers: dict[int, int] = {}
    for step in dis.get_instructions(code):
        numbers[step.offset] = len(steps)
        value, name = step.argval, step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if name in _CALL_PLUMBING or (step.positions and step.positions.lineno in skipped):
            continue
        if skipped and (step.opcode in _JUMPS or value is None):
            continue
        if step.opcode in _JUMPS:
            steps.append(("jump " + name, value))
        else:
            steps.append((name, _loosely(value, skipped) if isinstance(value, CodeType) else _constant(value)))
    targets: Any = numbers
    return _parameters(code), [(name, targets.get(x) if name.startswith("jump ") else x) for name, x in steps]
