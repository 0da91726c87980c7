"""Finds the source of a function, and proves that it is the text that Python compiled.

A file may have been edited since it was imported, and compiling the new text would silently give another kernel. So the
text is compiled to bytecode again, and that is compared with the function's own.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any
from weakref import ref

from kgen.errors import CompileError, Source
from kgen.source import is_library_file

Definition = ast.FunctionDef | ast.Lambda

_CALL_PLUMBING = frozenset(
    {"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME", "COPY_FREE_VARS"}
)
"""The instructions that differ with the rest of a file, and not with what a function means."""
_VARIANTS = re.compile("_BORROW|(?<=FAST)_CHECK")
"""The suffixes of instructions that Python has only optimised."""
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


class File:
    """The lines of a file or a notebook's cell."""

    def __init__(self, path: str, lines: Sequence[str]) -> None:
        self.name, self._lines = _shown_name(path), lines
        self.is_kgens = is_library_file(path)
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
    """The column, in characters, of an offset that Python gives in bytes of UTF-8."""
    return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))


def _shown_name(path: str) -> str:
    """A path as messages show it: relative to the working directory, if it is inside."""
    try:
        here = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path.removeprefix(here) if len(here) > 1 else path


_found: dict[int, tuple[ref[CodeType], Definition, File]] = {}
"""The definitions found so far, by the identity of their code, since that of different files can be equal."""


def definition_of(function: FunctionType) -> tuple[Definition, File]:
    """The syntax tree of a function, and its file. Raises CompileError if the text is missing or has changed."""
    code = function.__code__
    if id(code) not in _found:
        key, known = id(code), _found
        known[key] = (ref(code, lambda _: known.pop(key, None)), *_find(function))
    return _found[id(code)][1:]


def _find(function: FunctionType) -> tuple[Definition, File]:
    """Reads a function's definition from Python's cache of lines, or, if that does not match, from the file afresh."""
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
    """The definition in `lines` that compiles to `code`, if there is one."""
    if len(lines) < code.co_firstlineno:
        return None
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    # Parsing a function alone is quicker than parsing its file, and nearly always works.
    is_lambda = code.co_name == "<lambda>"
    for text in ["".join(lines)] if is_lambda else [_excerpt(code, lines), "".join(lines)]:
        with contextlib.suppress(SyntaxError, ValueError):
            for node, compiled in (_lambdas if is_lambda else _definitions)(code, text.removeprefix("\ufeff"), flags):
                if _same_code(code, compiled, node):
                    return node
    return None


def _definitions(code: CodeType, text: str, flags: int) -> Iterator[tuple[Definition | ast.AsyncFunctionDef, CodeType]]:
    """The `def` in `text` that has the name and line of `code`, and what it compiles to."""
    place = code.co_name, code.co_firstlineno
    for node in ast.walk(_parse(text, flags)):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if (node.name, min(n.lineno for n in (node, *node.decorator_list))) == place:
            every = _nested(compile(text, "<kgen>", "exec", flags, dont_inherit=True))
            yield from ((node, twin) for twin in every if (twin.co_name, twin.co_firstlineno) == place)


def _lambdas(code: CodeType, text: str, flags: int) -> Iterator[tuple[Definition | ast.AsyncFunctionDef, CodeType]]:
    """The lambdas on the line of `code`, each compiled alone. Where two compile alike, either will do."""
    for node in ast.walk(_parse(text, flags)):
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            alone = f"lambda {', '.join(code.co_freevars)}: {ast.unparse(node)}"
            wrapper = next(_nested(compile(alone, "<kgen>", "eval", flags, dont_inherit=True)))
            yield node, [constant for constant in wrapper.co_consts if isinstance(constant, CodeType)][-1]


def _excerpt(code: CodeType, lines: list[str]) -> str:
    """The lines of a `def`, at their own line numbers, inside a function that has its closure's variables."""
    first = code.co_firstlineno - 1
    indent = lines[first][: len(lines[first]) - len(lines[first].lstrip(" \t"))]
    last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    while last < len(lines) and (lines[last].startswith((indent + " ", indent + "\t")) or _is_blank(lines[last])):
        last += 1
    head = f"def _({', '.join(code.co_freevars)}):\n" if indent else ""
    blank_lines = first - 1 if head else first
    return "\n" * blank_lines + head + "".join(lines[first:last])


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


@functools.lru_cache(maxsize=4)
def _parse(text: str, flags: int) -> ast.AST:
    tree: ast.AST = compile(text, "<kgen>", "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree


def _nested(code: CodeType) -> Iterator[CodeType]:
    """The code objects inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _same_code(running: CodeType, compiled: CodeType, node: ast.AST) -> bool:
    """Whether `compiled`, which came from `node`, is the program that is running."""
    if _exactly(running) == _exactly(compiled):
        return True
    # pytest rewrites the asserts in test files, so those lines cannot be compared.
    rewritten = any("@pytest_ar" in code.co_names for code in (running, *_nested(running)))
    asserts = [n for n in ast.walk(node) if isinstance(n, ast.Assert)] if rewritten else []
    skipped = {line for n in asserts for line in range(n.lineno, (n.end_lineno or 0) + 1)}
    return _loosely(running, skipped) == _loosely(compiled, skipped)


def _constant(value: object) -> object:
    """A constant of a code object in a form that compares by its spelling, so that 1 differs from 1.0."""
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    # Python refuses to spell a very long integer in decimal.
    return hex(value) if type(value) is int else repr(value)


def _parameters(code: CodeType) -> object:
    """The names and kinds of a code object's parameters."""
    count = code.co_argcount + code.co_kwonlyargcount
    return code.co_argcount, code.co_posonlyargcount, code.co_varnames[:count], code.co_flags & _STARRED


def _exactly(code: CodeType) -> object:
    """A key for a code object that has all that decides what it does."""
    constants = [_exactly(c) if isinstance(c, CodeType) else _constant(c) for c in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, _parameters(code)


def _loosely(code: CodeType, skipped: set[int]) -> object:
    """A key for a code object's instructions, without the lines in `skipped` and the details of how it makes calls.

    Python compiles `module.function()` in different ways, depending on the rest of the file.
    """
    steps: list[tuple[str, Any]] = []
    numbers: dict[int, int] = {}
    for step in dis.get_instructions(code):
        numbers[step.offset] = len(steps)
        name, value = _VARIANTS.sub("", step.opname).replace("LOAD_METHOD", "LOAD_ATTR"), step.argval
        if name in _CALL_PLUMBING or (step.positions and step.positions.lineno in skipped):
            continue
        if skipped and (step.opcode in _JUMPS or name == "RETURN_VALUE" or ("CONST" in name and value is None)):
            continue
        if step.opcode in _JUMPS:
            steps.append(("jump " + name, value))
        elif len(pair := re.findall("LOAD_FAST|STORE_FAST", name)) == 2:
            steps += zip(pair, map(repr, value), strict=True)
        else:
            value = code.co_consts[step.arg or 0] if name == "KW_NAMES" else value
            steps.append((name, _loosely(value, skipped) if isinstance(value, CodeType) else _constant(value)))
    return _parameters(code), [(name, numbers.get(x) if name.startswith("jump ") else x) for name, x in steps]
