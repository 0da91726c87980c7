"""Takes nested tuples, lists, dicts and dataclasses apart, and builds others like them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterator
from typing import Any

from kgen.runtime.symbolic import Placeholder

Builder = Callable[[Iterator[Any]], Any]


def parts_of(tree: Any) -> list[Any] | None:
    """Gives the items or fields of a container, or None for a leaf."""
    if isinstance(tree, dict):
        return list(tree.values())
    if isinstance(tree, list | tuple):
        return list(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type) and not is_value(tree):
        return [getattr(tree, name) for name in _field_names(tree)]
    return None


def is_value(thing: Any) -> bool:
    """Whether it is one of kgen's own dataclasses, such as `kg.f32`."""
    return type(thing).__module__.startswith("kgen.")


def is_frozen(thing: Any) -> bool:
    """Whether it is an instance of a frozen dataclass."""
    return dataclasses.is_dataclass(type(thing)) and thing.__dataclass_params__.frozen


def _field_names(record: Any) -> list[str]:
    return list(getattr(record, "__dict__", None) or [field.name for field in dataclasses.fields(record)])


def leaves_of(tree: Any) -> list[Any]:
    """Gives the leaves of a tree, in order."""
    leaves: list[Any] = []
    builder_of(tree, leaves)
    return leaves


def builder_of(tree: Any, leaves: list[Any], known: Container[int] = (), leaf_types: tuple[type, ...] = ()) -> Builder:
    """Adds the leaves of a tree to `leaves`, and gives a function that builds a like tree from other leaves.

    A container whose identity is `known` is a leaf, and so is one of `leaf_types`.
    """
    parts = None if id(tree) in known or isinstance(tree, leaf_types) else parts_of(tree)
    if parts is None:
        leaves.append(tree)
        return next
    make, builders = maker_of(tree), [builder_of(part, leaves, known, leaf_types) for part in parts]
    return lambda others: make([build(others) for build in builders])


def repeated(trees: list[Any], known: Container[int], leaf_types: tuple[type, ...]) -> list[tuple[Any, int]]:
    """Gives the containers and leaves that occur more than once, each after those inside it.

    With each comes the number of the first tree that holds it.
    """
    counts: Counter[int] = Counter()
    order = []

    def visit(tree: Any, number: int) -> None:
        counts[id(tree)] += 1
        if counts[id(tree)] == 1 and id(tree) not in known and not isinstance(tree, leaf_types):
            for part in parts_of(tree) or ():
                visit(part, number)
            order.append((tree, number))

    for number, tree in enumerate(trees):
        visit(tree, number)
    return [(tree, number) for tree, number in order if counts[id(tree)] > 1]


def maker_of(tree: Any) -> Callable[[list[Any]], Any]:
    """Gives a function that makes a container like this one from other parts."""
    kind = type(tree)
    if isinstance(tree, list | tuple):
        return getattr(kind, "_make", kind)
    keys = list(tree) if isinstance(tree, dict) else _field_names(tree)
    if kind is dict:
        return lambda parts: dict(zip(keys, parts, strict=True))
    setter = kind.__setitem__ if isinstance(tree, dict) else object.__setattr__

    def filled(container: Any, parts: list[Any]) -> Any:
        for key, part in zip(keys, parts, strict=True):
            setter(container, key, part)
        return container

    if not isinstance(tree, dict):
        return lambda parts: filled(object.__new__(kind), parts)
    blank = filled(copy.copy(tree), [None] * len(keys))
    return lambda parts: filled(copy.copy(blank), parts)


def item_setter(container: dict[Any, Any] | list[Any]) -> Callable[[Any, Any], None]:
    """Gives what sets an item of a container, past any `__setitem__` of the user's, which has had its effect."""
    native: Any = next(base for base in (OrderedDict, dict, list) if isinstance(container, base))
    return functools.partial(native.__setitem__, container)


def substituted(tree: Any, replace: Callable[[Any], Any], enters: Callable[[Any], bool] = lambda _: True) -> Any:
    """Gives the tree with each leaf replaced. Lists and dicts are changed in place, so whoever holds them sees it."""
    parts = parts_of(tree) if isinstance(tree, dict | list | tuple) and enters(tree) else None
    if parts is None:
        return replace(tree)
    new = [substituted(part, replace, enters) for part in parts]
    if isinstance(tree, tuple):
        return tree if all(a is b for a, b in zip(parts, new, strict=True)) else maker_of(tree)(new)
    for key, old, part in zip(list(tree) if isinstance(tree, dict) else range(len(tree)), parts, new, strict=True):
        if part is not old:
            item_setter(tree)(key, part)
    return tree


def settled(tree: Any) -> Any:
    """Gives the tree with plain numbers in the place of symbolic ones."""
    if not isinstance(tree, dict | list | tuple) and (parts := parts_of(tree)):
        for name, part in zip(_field_names(tree), parts, strict=True):
            object.__setattr__(tree, name, settled(part))
        return tree
    return substituted(tree, _settled_leaf)


def _settled_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Placeholder):
        return leaf.typical()
    return settled(leaf) if parts_of(leaf) else leaf
