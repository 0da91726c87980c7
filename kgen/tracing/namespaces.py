"""Finds the `SimpleNamespace` objects that a comparison of a value, or its text, would read.

Other objects are compared and shown by Python methods, which name the attributes that they read. A namespace does both
in C, and reads all of its attributes, also from deep inside a list or a dict.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Container, Iterable
from typing import Any

from kgen.tracing import libraries
from kgen.tracing.bytecode import PathAccess, PathUse

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
WRAPPERS: tuple[type, ...] = (
    types.MethodType, types.MappingProxyType, functools.partial, property, staticmethod, classmethod, slice,
    type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
"""Types written in C whose whole state is other objects, which are never replaced."""


def namespaces_in(values: Iterable[Any], watched: Container[int]) -> list[types.SimpleNamespace]:
    """The namespaces among `values` and inside them. `watched` has the identities of the objects that were reached."""
    found, seen, pending = [], set(), list(values)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, types.SimpleNamespace):
                found.append(value)
            if _may_hand_out_parts(value, watched):
                pending += gc.get_referents(value)
    return found


def _may_hand_out_parts(value: Any, watched: Container[int]) -> bool:
    """Whether code can come by what `value` holds in a way that the watcher does not follow."""
    kind = type(value)
    if issubclass(kind, (*CONTAINERS, *WRAPPERS, types.SimpleNamespace, types.MethodWrapperType)):
        return True
    if not libraries.is_written_in_python(kind):
        return hasattr(kind, "__next__") and kind is not types.GeneratorType
    # The watcher follows the attributes of objects that were there before, but not of those that the function makes.
    return id(value) not in watched and not isinstance(value, type) and not libraries.is_trusted_class(kind)


def inspects_whole(access: PathAccess, value: Any) -> bool:
    """Whether an access may compare or format all of `value`. To take one attribute of a namespace does not."""
    if PathUse.INSPECT not in access.use:
        return False
    if not isinstance(value, types.SimpleNamespace) or not access.steps:
        return True
    return not access.steps[0].is_attribute or access.steps[0].key.startswith("__")
