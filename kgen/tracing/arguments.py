"""Sorts out the arguments of a captured function: arrays, scalars that may change, and all that must stay the same."""

from __future__ import annotations

import collections
import enum
import itertools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray, download
from kgen.arrays.autograd.history import HistoryStep, tracking
from kgen.arrays.storage import Storage
from kgen.errors import CompileGradientError, ShapeError
from kgen.runtime import discovery
from kgen.runtime.device import entered
from kgen.runtime.launch.calls import overlap
from kgen.runtime.symbolic import peek
from kgen.tracing import libraries, trees
from kgen.tracing.places import CONSTANTS
from kgen.tracing.scalars import NUMBERS, exact, is_scalar


class ForgottenHistory(HistoryStep):
    """The history of a captured function's result. It raises an error, where a gradient would be silently lost."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def propagate(self, pieces: object) -> Any:
        message = f"{self._name} is captured, so no gradient flows back through its results"
        raise CompileGradientError(message, remedy="Call backward inside the captured function, or detach its result.")


class Arguments:
    """The arguments of one call of a captured function.

    Their `form` has their nesting, types, layouts and constants. Their `identities` are those of the other objects
    among them. Calls that agree in both may share a recording.
    """

    def __init__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.args, self.keywords = args, keywords
        self.arrays: list[Array] = []
        """All the arrays, in order. NumPy's have been uploaded."""
        self.scalars: list[Any] = []
        self.containers: list[Any] = []
        """The lists and dicts that were looked into."""
        self.objects: list[Any] = []
        """The arguments that are known by their identity, and whose state is watched."""
        self._hosts: dict[int, tuple[Any, Any]] = {}
        """Each NumPy array with its upload, by its position among the arrays."""
        self._form: list[object] = [entered.get(), tracking.get()]
        self._add(args)
        if keywords:
            self._add(keywords)
        if self._hosts:
            self._upload()
        self.storages: dict[Storage, int] = {}
        """The number of each storage, so that the form tells which arrays share one."""
        identities: list[object] = [id(each) for each in self.objects]
        for array in self.arrays:
            storage = array._storage or array._stored()
            self._form += array._layout, array._is_detached, self.storages.setdefault(storage, len(self.storages))
            if storage.origin or storage.leaf:
                # What a backward pass launches for an argument belongs to that very argument.
                step = storage.leaf or (storage.origin and storage.origin.step)
                self._form.append(True)
                identities.append(None if type(step) is ForgottenHistory else step)
        if len(self.storages) < len(self.arrays):
            # `is` tells one array that is given twice from two views of it.
            numbers: dict[int, int] = {}
            self._form += [numbers.setdefault(id(array), len(numbers)) for array in self.arrays]
        self.form: Hashable = tuple(self._form)
        self.identities: Hashable = tuple(identities)

    def _add(self, tree: Any) -> None:
        """Sorts out one argument. Tuples, lists and dicts are looked into."""
        kind, form = type(tree), self._form
        if kind is Array:
            form.append(Array)
            self.arrays.append(tree)
        elif is_scalar(tree):
            form.append(tree.__class__)
            self.scalars.append(peek(tree))
        elif isinstance(tree, tuple | list | dict) and not getattr(tree, "__dict__", None):
            form += kind, len(tree)
            if not isinstance(tree, tuple):
                self.containers.append(tree)
            if isinstance(tree, dict):
                self._add_keys(tree)
            for part in tree.values() if isinstance(tree, dict) else tree:
                self._add(part)
        elif isinstance(tree, np.ndarray):
            form.append(np.ndarray)
            self._hosts[len(self.arrays)] = tree, tree
            self.arrays.append(tree)  # type: ignore[arg-type]
        else:
            self._add_constant(tree)

    def _add_keys(self, mapping: dict[Any, Any]) -> None:
        """Sorts out a dict's keys, and what it gives for others."""
        for key in mapping:
            if type(key) is str:
                self._form.append(key)
            else:
                self._add_constant(key)
        if isinstance(mapping, collections.defaultdict):
            self._add_constant(mapping.default_factory)

    def _add_constant(self, value: Any) -> None:
        """Sorts out an argument whose numbers are constants.

        Frozen dataclasses are looked into, since one is often made for each call.
        """
        kind, form = type(value), self._form
        if kind is Array:
            self._add(value)
        elif isinstance(value, (*NUMBERS, complex, range)) and not isinstance(value, enum.Enum):
            form.append(exact(value))
        elif isinstance(value, CONSTANTS):
            form.append((kind, value))
        elif libraries.is_immutable(kind) and isinstance(value, Hashable):
            form += (kind, value), repr(value)  # Equal times may have different zones.
        elif kind in (tuple, frozenset) or trees.is_frozen(value):
            parts = list(value) if kind is frozenset else trees.parts_of(value) or []
            form += kind, len(parts)
            for part in parts:
                self._add_constant(part)
        else:
            form.append(kind)
            self.objects += (value.__func__, value.__self__) if kind is types.MethodType else (value,)

    def _upload(self) -> None:
        """Replaces the NumPy arrays with copies on the device of the others."""
        resident = [array for array in self.arrays if isinstance(array, Array)]
        device = resident[0].device if resident else discovery.current_device()
        uploaded: dict[int, Array] = {}
        for position, (host, _) in self._hosts.items():
            if id(host) not in uploaded:
                uploaded[id(host)] = asarray(host, device=device)
            self.arrays[position] = uploaded[id(host)]
            self._hosts[position] = host, uploaded[id(host)]

    def constants(self) -> tuple[Any, ...]:
        """The constant arguments, and the classes of all. Either may have attributes that the function reads."""
        return tuple(each for each in self._form if isinstance(each, type | tuple))

    @property
    def has_hosts(self) -> bool:
        return bool(self._hosts)

    @property
    def are_on_host(self) -> bool:
        """Whether there are arrays among them, and all are NumPy's."""
        return bool(self._hosts) and len(self._hosts) == len(self.arrays)

    def call(self, run: Callable[..., Any], stand_in: Callable[[Any], Any]) -> tuple[Any, bool]:
        """Calls `run(args, keywords)`, with Arrays in the place of NumPy's and `stand_in(x)` in that of each scalar.

        It gives the result, and whether a list or a dict among the arguments was changed. Those are the caller's own
        containers, so such changes last.
        """
        uploads = {id(host): array for host, array in self._hosts.values()}
        originals: dict[int, tuple[Any, Any]] = {}

        def replace(leaf: Any) -> Any:
            new = stand_in(leaf) if is_scalar(leaf) else uploads.get(id(leaf), leaf)
            originals[id(new)] = new, leaf
            return new

        def restore(leaf: Any) -> Any:
            return originals[id(leaf)][1] if id(leaf) in originals else peek(leaf)

        given = self.args, self.keywords
        try:
            given = trees.substituted(given, replace, _is_looked_into)
            before = _snapshot(given)
            result = run(*given)
            after = _snapshot(given)
            return result, len(before) != len(after) or any(a is not b for a, b in zip(before, after, strict=True))
        finally:
            trees.substituted(given, restore, _is_looked_into)

    def write_back(self, name: str) -> None:
        """Updates the NumPy arguments that the function wrote to."""
        hosts = list({id(host): (host, array) for host, array in self._hosts.values()}.values())
        for (a, first), (b, second) in itertools.combinations(hosts, 2):
            if (first._stored().version or second._stored().version) and overlap(a, b):
                message = f"{name} is captured, and writes to a NumPy argument that overlaps another"
                raise ShapeError(message, remedy="Pass a copy of one, or views of one kg.Array.")
        for host, array in hosts:
            if array._stored().version:
                if not host.flags.writeable:
                    raise ShapeError(f"{name} writes to an argument that is read-only", remedy="Pass a copy.")
                conversion.write_back(host, conversion.to_elements(host, array.dtype, name), download(array))


def _is_looked_into(container: Any) -> bool:
    """Whether a container's items count as arguments. One with attributes of its own is an object like any other."""
    return not getattr(container, "__dict__", None)


def _snapshot(tree: Any) -> list[Any]:
    """All the containers, keys and leaves in a tree."""
    if not isinstance(tree, dict | list | tuple) or not _is_looked_into(tree):
        return [tree]
    parts = [*tree, *tree.values()] if isinstance(tree, dict) else tree
    return [tree, *(inner for part in parts for inner in _snapshot(part))]
