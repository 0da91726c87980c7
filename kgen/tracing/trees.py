"""Takes nested arguments and results apart, and finds what a function can reach without its arguments."""

from __future__ import annotations

import copy
import dataclasses
import gc
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kgen.arrays.array import Array
from kgen.arrays.storage import Storage

_OWN_PACKAGES = ("kgen.runtime", "kgen.arrays", "kgen.tracing")

Builder = Callable[[Iterator[Any]], Any]


def flatten(tree: Any, leaves: list[Any], form: list[object]) -> None:
    """Adds to `leaves` all that is no tuple, list or dict, and to `form` how they are nested."""
    if type(tree) is dict:
        form.append(tuple(tree))
        tree = tree.values()
    elif type(tree) is list or isinstance(tree, tuple):
        form += type(tree), len(tree)
    else:
        form.append(None)
        leaves.append(tree)
        return
    for part in tree:
        flatten(part, leaves, form)


def replaced(tree: Any, leaves: Iterator[Any]) -> Any:
    """`tree` with other leaves. A part in which none differs is the same object, so that changes to it are seen."""
    if not (type(tree) in (dict, list) or isinstance(tree, tuple)):
        return next(leaves)
    old = list(tree.values() if type(tree) is dict else tree)
    new = [replaced(part, leaves) for part in old]
    return tree if all(a is b for a, b in zip(old, new, strict=True)) else _maker(tree)(new)


def builder_of(tree: Any, leaves: list[Any]) -> Builder:
    """Adds the leaves of a result to `leaves`, and gives what builds a new one from others. It holds none of them."""
    if isinstance(tree, dict | list | tuple):
        parts = list(tree.values() if isinstance(tree, dict) else tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        parts = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    else:
        leaves.append(tree)
        return next
    make, builders = _maker(tree), [builder_of(part, leaves) for part in parts]
    return lambda others: make([build(others) for build in builders])


def _maker(tree: Any) -> Callable[[list[Any]], Any]:
    kind = type(tree)
    if isinstance(tree, dict):
        keys = list(tree)
        return lambda parts: dict(zip(keys, parts, strict=True))
    if isinstance(tree, list | tuple):
        return getattr(kind, "_make", kind)
    names = [field.name for field in dataclasses.fields(tree)]

    def filled(record: Any, parts: list[Any]) -> Any:
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(record, name, part)
        return record

    blank = filled(copy.copy(tree), [None] * len(names))
    return lambda parts: filled(copy.copy(blank), parts)


def global_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(global_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def reached(roots: list[Any], storages: list[Storage]) -> set[Storage]:
    """Those of `storages` that closures, the globals that their code names, attributes and containers lead to."""
    arrays, seen, pending = [], set(), roots.copy()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Array):
            arrays.append(item)
            pending += gc.get_referents(item)
        elif type(item) is FunctionType:
            pending += item.__closure__ or (), item.__defaults__, item.__kwdefaults__
            if not _is_kgens(item):
                names = global_names(item.__code__)
                found = [item.__globals__[name] for name in names if name in item.__globals__]
                modules = [vars(module) for module in found if isinstance(module, ModuleType)]
                pending += found + [module[name] for module in modules for name in names if name in module]
        elif not isinstance(item, ModuleType) and not str(type(item).__module__).startswith(_OWN_PACKAGES):
            pending += filter(gc.is_tracked, gc.get_referents(item))
        elif wrapped := getattr(item, "__dict__", {}).get("_captured"):
            pending.append(wrapped)
    return set(storages) & {array._stored() for array in arrays}


def _is_kgens(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("kgen.")
