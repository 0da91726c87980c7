"""Finds the Python state that a function can reach.

From a function and its arguments, the search follows every item of every container, and those attributes of every
object that some code has named. Each variable, attribute or item on the way becomes a `Place`.

Some code reads attributes without naming them: `getattr`, `vars`, a library that is not looked into, or `==` between
two `SimpleNamespace` objects. The objects that such code can get at are *opened*: all their attributes are followed.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import contextvars
import copyreg
import functools
import gc
import importlib.util
import inspect
import itertools
import operator
import pickle
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.runtime.symbolic import Placeholder
from kgen.source import is_library_file
from kgen.tracing import libraries, restoring
from kgen.tracing.bytecode import (
    INSPECT,
    READ,
    REFLECTING_BUILTINS,
    STORE,
    FunctionAccesses,
    PathAccess,
    PathStep,
    PathUse,
    accesses_of,
    inner_code,
)
from kgen.tracing.namespaces import CONTAINERS, WRAPPERS, inspects_whole, namespaces_in
from kgen.tracing.places import CONSTANTS, MISSING
from kgen.tracing.reachable import Log, ReachableState

_STATELESS = (*CONSTANTS, Placeholder, type(MISSING), type(...), types.CodeType, re.Pattern)
_FUNCTION_ATTRIBUTES = ("__name__", "__defaults__", "__kwdefaults__")
_GETTERS = (operator.attrgetter, operator.methodcaller)
_PASSED = PathAccess((), PathUse.READ | PathUse.PASS | PathUse.INSPECT)
"""What is known of a value that goes to a function written in C."""


class StateSearch:
    """Adds to `state` all that a function can reach. The `Watcher` tells it of each function before that one runs."""

    def __init__(self, state: ReachableState) -> None:
        self._state = state
        self.closed_namespaces: set[int] = set()
        """The identities of the `SimpleNamespace` objects that were reached, and are not open."""
        # Code is known by its identity, since to hash it takes as long as to read it.
        self.entered: dict[int, FunctionAccesses] = {}
        """The accesses of each code object that has started to run."""
        self._codes: list[types.CodeType] = []
        """Keeps those code objects alive, so that no other takes one's identity."""
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        """The functions that were reached, by their code."""
        self._defined: set[int] = set()
        """The code of the functions that those which were entered can define."""
        self._pending: list[tuple[str, Any, PathAccess]] = []
        """The values that are still to be visited, each with its name and what is done with it."""
        self._visited: set[tuple[int, PathAccess]] = set()
        self._attributes: dict[str, set[PathAccess]] = {}
        """The attributes that some code has named, with what it does with each."""
        self._holders: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        """For each attribute, the namespaces and objects that have it, each with its name."""
        self._opened: set[int] = set()
        self._is_all_open = False

    def reach(self, name: str, value: Any) -> None:
        """Watches what the function can reach through `value`."""
        self._pending.append((name, value, READ))
        self._drain()

    def enter(self, frame: types.FrameType) -> FunctionAccesses:
        """Follows what a function names, as it first starts, and gives its accesses."""
        code = frame.f_code
        accesses = self.entered[id(code)] = accesses_of(code)
        self._codes.append(code)
        self._defined.update(map(id, inner_code(code)))
        self._follow_globals(frame.f_globals, accesses)
        functions = self._functions[id(code)]
        if not functions and id(code) not in self._defined and not libraries.is_standard(frame):
            functions += self._search_for(code)
        for function in functions:
            self._follow_function(function, accesses)
        if not libraries.is_standard(frame):
            imported = _imported_modules(accesses.imports, frame.f_globals.get("__package__"))
            self._pending += [(module, sys.modules.get(module), READ) for module in imported]
        if accesses.reflects_anything:
            self._open_all()
        self.name_attributes(accesses.attributes)
        return accesses

    def name_attributes(self, attributes: Mapping[str, set[PathAccess]]) -> None:
        """Follows these attributes of every object that has been or will be reached."""
        for attribute, accesses in attributes.items():
            known = self._attributes.setdefault(attribute, set())
            if new := accesses - known:
                known |= new
                for name, holder in self._holders[attribute]:
                    self._follow(f"{name}.{attribute}", holder, attribute, new)
        self._drain()

    def open_objects(self, values: list[Any]) -> None:
        """Opens those of the values that were there before the recording."""
        for value in values:
            if id(value) in self._state.objects:
                self._open(*self._state.objects[id(value)])
        self._drain()

    def open_namespaces(self, values: Iterable[Any]) -> None:
        """Opens the namespaces that to compare or format these values would read."""
        if self.closed_namespaces:
            # The outer ones come first, and to open one reaches those inside it.
            for namespace in namespaces_in(values, self._state.objects):
                self.open_objects([namespace])

    def _search_for(self, code: types.CodeType) -> list[types.FunctionType]:
        """Finds the functions of some code to which only C led, as a registry may. `gc.freeze` can hide them."""
        functions = [found for found in gc.get_referrers(code) if type(found) is types.FunctionType]
        if not functions and code.co_flags & inspect.CO_OPTIMIZED:
            self._state.unwatchable.append(
                f"it calls {code.co_qualname}, whose closure and defaults gc.freeze has hidden"
            )
        return functions

    def _follow_globals(self, namespace: dict[str, Any], found: FunctionAccesses) -> None:
        # A user may yet define a name that the code now takes from the built-ins.
        may_gain_names = not libraries.is_library_namespace(namespace)
        for (scope, name), accesses in found.variables.items():
            if scope == "global" and (name in namespace or STORE in accesses or may_gain_names):
                self._follow(name, namespace, name, accesses)
                if name not in namespace and libraries.is_added_builtin(name):
                    self._follow(name, vars(builtins), name, accesses)

    def _follow_function(self, function: types.FunctionType, found: FunctionAccesses) -> None:
        """Follows the globals, the closure and the defaults of a function whose code has started to run."""
        self._follow_globals(function.__globals__, found)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, cell, "cell_contents", found.variables.get(("cell", name), ()))
        if not is_library_file(function.__code__.co_filename):
            for attribute in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, attribute) is not None:
                    self._follow(f"{function.__name__}.{attribute}", function, attribute, [READ])

    def _follow(self, name: str, holder: Any, key: Any, accesses: Iterable[PathAccess]) -> None:
        """Watches a place, and goes on to its value with each access."""
        for access in accesses:
            place = self._state.watch(name, holder, key, PathUse(0))
            is_counted = access.use is PathUse.TALLY and isinstance(place.before, int | float)
            if not access.steps and (access.use is PathUse.STORE or is_counted):
                place.use |= access.use
            elif isinstance(place.before, Array):
                place.use |= PathUse.READ
                self._visit_array(name, place.before)
            else:
                place.use |= PathUse.READ
                self._pending.append((name, place.before, access))

    def _drain(self) -> None:
        """Visits the pending values, and all that they lead to."""
        while self._pending:
            name, value, access = self._pending.pop()
            if isinstance(value, Array):
                self._state.held.add(id(value))
                self._visit_array(name, value)
            elif type(value) is int:
                self._state.integers.add(value)
            elif not _is_stateless(value) and (id(value), access) not in self._visited:
                self._visited.add((id(value), access))
                self._state.objects.setdefault(id(value), (name, value))
                self._visit(name, value, access)
                if self._is_all_open and not libraries.is_standard_module(value):
                    self._open(name, value)

    def _visit(self, name: str, value: Any, access: PathAccess) -> None:
        """Takes one step of an access if it leads to one part of the value, and else visits the whole value."""
        step = access.steps[0] if access.steps else None
        rest = PathAccess(access.steps[1:], access.use)
        if step and isinstance(value, types.ModuleType):
            self._follow(f"{name}.{step.key}", vars(value), step.key, [rest])
        elif step and _has_item(value, step):
            if isinstance(value, tuple):
                self._pending.append((f"{name}[{step.key!r}]", value[step.key], rest))
            else:
                self._follow(f"{name}[{step.key!r}]", value, step.key, [rest])
        elif not step and access.use is PathUse.TALLY and type(value) is list:
            self._state.logs[id(value)] = Log(name, value, len(value))
        elif access == READ:
            self._visit_whole(name, value)
        else:
            self._pending.append((name, value, READ))
            self._note_unnamed_reads(name, value, access)

    def _note_unnamed_reads(self, name: str, value: Any, access: PathAccess) -> None:
        """Allows for what C code may do with a value that an access hands to it."""
        if not access.steps and access.use is PathUse.REFLECT:
            self._drain()
            self.open_objects([value])
        if inspects_whole(access, value):
            self._drain()
            self.open_namespaces([value])
        is_passed = not access.steps and PathUse.PASS in access.use
        if is_passed and type(value) is types.BuiltinFunctionType and not libraries.is_pure(value):
            # The watcher does not see a call that C code makes.
            self._state.unwatchable.append(f"it uses {libraries.name_of(value)}")

    def _visit_whole(self, name: str, value: Any) -> None:
        """Follows all that any use of a value can reach, in the way that its type needs."""
        if isinstance(value, Kernel):
            # Its trace guards what its own body reads.
            self._follow(f"the backward rule of {name}", vars(value), "_rule", [READ])
        elif isinstance(value, types.FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            self._visit_builtin(name, value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(name, value)
        elif any(value is getter or type(value) is getter for getter in _GETTERS):
            self._open_all()
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) is functools.partial and not isinstance(value.func, types.FunctionType | types.MethodType):
            self._pending += [(name, part, _PASSED) for part in (value.func, *value.args, value.keywords)]
        elif libraries.is_cached_function(value) and value.cache_info().maxsize:
            self._visit_bounded_cache(name, value)
        elif isinstance(value, WRAPPERS) or libraries.is_cached_function(value):
            self._pending += [(name, part, READ) for part in gc.get_referents(value)]
        elif isinstance(value, np.ufunc):
            self._pending += [(name, part, READ) for part in gc.get_referents(value) if callable(part)]
        elif isinstance(value, np.ndarray | np.void) and not value.dtype.hasobject:
            self._visit_numpy(name, value)
        elif isinstance(value, bytearray | memoryview | array.array):
            self._state.summarise(name, value, functools.partial(bytes, value))
        elif isinstance(value, weakref.ref):
            self._state.summarise(name, value, lambda: id(value()))
            self._pending.append((name, value(), READ))
        elif isinstance(value, contextvars.ContextVar):
            held = value.get(MISSING)
            self._state.summarise(name, value, lambda: value.get(MISSING) is held)
            # Its default is among its referents.
            self._pending += [(name, part, READ) for part in (held, *gc.get_referents(value))]
        else:
            self._visit_instance(name, value)

    def _visit_module(self, name: str, module: types.ModuleType) -> None:
        """Follows the named attributes of a module. A library's count too, since they lead to such as `os.environ`."""
        namespace = vars(module)
        if not libraries.is_trusted(module.__name__) and module.__name__ not in sys.stdlib_module_names:
            self._state.summarise(f"the attributes of {name}", module, functools.partial(len, namespace))
        # Code that names `modules` nearly always means a network's.
        self._add_holder(name, namespace, [key for key, item in namespace.items() if item is not sys.modules])

    def _visit_bounded_cache(self, name: str, cached: Any) -> None:
        """Watches the keys and results of an `lru_cache`. Its table has only links, which it reorders and reuses."""
        parts = gc.get_referents(cached)
        self._state.summarise(name, parts, lambda: sorted(map(id, gc.get_referents(cached))), cached.cache_clear)
        self._pending += [(name, part, READ) for part in parts if not libraries.is_table_of_links(part, cached)]

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        """What its code names is followed only once that code has started to run."""
        self._functions[id(function.__code__)].append(function)
        if accesses := self.entered.get(id(function.__code__)):
            self._follow_function(function, accesses)
        self._pending.append((name, vars(function).get("__wrapped__"), READ))
        if not libraries.is_trusted(function.__module__) and not is_library_file(function.__code__.co_filename):
            self._add_namespace(name, vars(function))
            self._add_holder(name, function, _FUNCTION_ATTRIBUTES)
        if libraries.is_context_decorator(function):
            self._pending += [(name, cell.cell_contents, READ) for cell in function.__closure__ or ()]
        if libraries.is_single_dispatch(function):
            self._pending.append((f"{name}.registry", vars(function)["registry"], READ))

    def _visit_builtin(self, name: str, builtin: Any) -> None:
        owner = builtin.__self__
        if not isinstance(owner, types.ModuleType):
            self._pending.append((name, owner, INSPECT if builtin.__name__.startswith("__") else READ))
        elif owner.__name__ == "builtins" and builtin.__name__ in REFLECTING_BUILTINS:
            self._open_all()  # Only a call by its own name shows which object it reads.

    def _visit_numpy(self, name: str, value: Any) -> None:
        self._state.summarise(name, value, lambda: (value.shape, value.dtype, np.asarray(value).tobytes()))
        summary = self._state.summaries[-1]
        summary.restore = functools.partial(restoring.refill_numpy, value, *summary.before)
        if isinstance(value, np.ma.MaskedArray):
            self._follow(f"{name}.mask", vars(value), "_mask", [READ])
        elif hasattr(value, "__dict__"):
            self._add_namespace(name, vars(value))

    def _visit_array(self, name: str, value: Array) -> None:
        """Notes an array, unless it is deferred work that has no storage yet."""
        if id(value) in self._state.objects:
            return
        self._state.objects[id(value)] = name, value
        if value._storage is not None or not (value._pending and value._pending.work):
            storage = value._stored()
            self._state.arrays.setdefault(storage, []).append((name, value))
            if storage.leaf:
                self._state.watch(f"{name}.requires_grad", storage, "origin", PathUse.READ)

    def _visit_class(self, kind: type) -> None:
        """Follows a class's bases, its named attributes and its special methods."""
        self._pending += [(base.__name__, base, READ) for base in (*kind.__bases__, type(kind))]
        if libraries.is_written_in_python(kind) and not libraries.is_trusted_class(kind):
            self._state.summarise(kind.__name__, kind, functools.partial(len, vars(kind)))
            self._add_holder(kind.__name__, kind, vars(kind))
            # Python calls these without naming them.
            for key, method in vars(kind).items():
                if key.startswith("__") and (callable(method) or _is_python_descriptor(method)):
                    self._follow(f"{kind.__name__}.{key}", kind, key, [READ])

    def _visit_instance(self, name: str, value: Any) -> None:
        """Follows an object's class, items and named attributes. One with hidden state in C cannot be watched."""
        kind = type(value)
        if libraries.is_inert(kind) or libraries.is_output_stream(value):
            return
        native = next(base for base in kind.__mro__ if not libraries.is_written_in_python(base))
        if isinstance(value, CONTAINERS):
            self._visit_items(name, value)
            if isinstance(value, collections.defaultdict):
                self._state.summarise(f"{name}.default_factory", kind, lambda: value.default_factory)
        elif native is threading.local:
            self._state.summarise(name, value, lambda: [(key, id(item)) for key, item in vars(value).items()])
        elif native not in (object, types.SimpleNamespace) and not issubclass(native, _STATELESS):
            self._state.unwatchable.append(f"it uses {name}, a {kind.__name__} whose state cannot be seen")
            if libraries.is_random_generator(value):
                # An exported function may hold one, but may not draw from it.
                self._state.summarise(name, value, functools.partial(pickle.dumps, value))
            return
        self._pending.append((kind.__name__, kind, READ))
        if native is not threading.local and libraries.is_written_in_python(kind):
            self._state.summarise(
                f"the class or the __dict__ of {name}", kind, functools.partial(_class_and_namespace, value)
            )
        if kind.__dictoffset__ or native is threading.local:
            namespace = object.__getattribute__(value, "__dict__") if native is not threading.local else vars(value)
            self._add_namespace(name, namespace)
            self._pending.append((name, namespace.get("__wrapped__"), READ))
        self._add_holder(name, value, _slots_of(kind))
        if native is types.SimpleNamespace and id(value) not in self._opened:
            self.closed_namespaces.add(id(value))
        for attribute in libraries.attributes_read_unseen(value):
            self._follow(f"{name}.{attribute}", vars(value), attribute, [READ])

    def _visit_items(self, name: str, container: Any) -> None:
        if isinstance(container, dict):
            self._state.summarise(name, container, functools.partial(list, container), restoring.of_keys(container))
            if any(type(key) is not str for key in container):
                self._summarise_members(name, container)  # Equal keys may differ, as 1 and 1.0 do.
            for key in list(container):
                # `copy` only looks classes up in this table, whose keys lead into every library that has added one.
                if container is not copyreg.dispatch_table:
                    self._pending.append((f"a key of {name}", key, READ))
                self._follow(f"{name}[{key!r}]" if isinstance(key, str | int) else name, container, key, [READ])
        elif isinstance(container, list):
            self._state.summarise(name, container, functools.partial(len, container), restoring.of_length(container))
            for key in range(len(container)):
                self._follow(f"{name}[{key}]", container, key, [READ])
        else:
            if isinstance(container, set | collections.deque):
                self._summarise_members(name, container)
            self._pending += [(f"{name}[{number}]", item, READ) for number, item in enumerate(container)]

    def _summarise_members(self, name: str, container: Iterable[Any]) -> None:
        """Watches which objects a container yields. They are kept alive, so that no other can take one's address."""
        members = list(container)
        restore = None if isinstance(container, dict) else functools.partial(restoring.refill, container, members)
        self._state.summarise(name, members, lambda: list(map(id, container)), restore)

    def _add_namespace(self, name: str, namespace: dict[str, Any]) -> None:
        """Watches the attributes of an instance. A new one might hide its class's, so their names count too."""
        self._state.summarise(
            f"the attributes of {name}", namespace, functools.partial(tuple, namespace), restoring.of_keys(namespace)
        )
        self._add_holder(name, namespace, namespace)

    def _add_holder(self, name: str, holder: Any, attributes: Iterable[str]) -> None:
        """Follows those of the attributes that some code has named, and remembers the others in case it does later."""
        for attribute in list(attributes):
            self._holders[attribute].append((name, holder))
            if attribute in self._attributes:
                self._follow(f"{name}.{attribute}", holder, attribute, self._attributes[attribute])

    def _open_all(self) -> None:
        """Opens every object that has been or will be reached, but for the standard library's modules."""
        if not self._is_all_open:
            self._is_all_open = True
            for name, value in list(self._state.objects.values()):
                if not libraries.is_standard_module(value):
                    self._open(name, value)

    def _open(self, name: str, value: Any) -> None:
        """Watches all of an object's attributes, and those that its classes give it."""
        if id(value) in self._opened:
            return
        self._opened.add(id(value))
        self.closed_namespaces.discard(id(value))
        for holder, attributes in _holders_of(value):
            # Python keeps its own records in classes and modules, under names with underscores.
            is_definition = isinstance(holder, type) or isinstance(value, types.ModuleType)
            for attribute in list(attributes):
                if not (is_definition and attribute.startswith(("__", "_abc_"))):
                    self._follow(f"{name}.{attribute}", holder, attribute, [READ])


def _imported_modules(imports: Iterable[str], package: str | None) -> list[str]:
    """Gives the full names of imported modules, and of the packages above them, which `import a.b` leads to too."""
    names: list[str] = []
    for name in imports:
        with contextlib.suppress(ImportError):  # The statement raises that too, if it runs.
            names += itertools.accumulate(importlib.util.resolve_name(name, package).split("."), "{}.{}".format)
    return names


def _is_stateless(value: Any) -> bool:
    """Whether nothing about a value can change. A user's subclass of `str` or `Enum` may have attributes that do."""
    if not isinstance(value, _STATELESS) or isinstance(value, np.void):
        return False
    return libraries.is_trusted_class(type(value)) or not libraries.is_written_in_python(type(value))


def _is_python_descriptor(value: Any) -> bool:
    return libraries.is_written_in_python(type(value)) and hasattr(type(value), "__get__")


def _class_and_namespace(value: Any) -> tuple[type, int]:
    """Gives an instance's class and the identity of its `__dict__`, either of which can be replaced."""
    kind = type(value)
    return kind, id(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else 0


def _holders_of(value: Any) -> list[tuple[Any, Iterable[str]]]:
    """Gives the namespaces, slots and classes that may hold an object's attributes. Trusted libraries' are left out."""
    if isinstance(value, types.ModuleType):
        return [] if libraries.is_trusted(value.__name__) else [(vars(value), vars(value))]
    if isinstance(value, types.FunctionType):
        is_users = not libraries.is_library_namespace(value.__globals__)
        return [(vars(value), vars(value)), (value, _FUNCTION_ATTRIBUTES)] if is_users else []
    kind = value if isinstance(value, type) else type(value)
    classes = [base for base in kind.__mro__ if not libraries.is_trusted_class(base)]
    holders: list[tuple[Any, Iterable[str]]] = [
        (base, vars(base)) for base in classes if libraries.is_written_in_python(base)
    ]
    if classes and value is not kind:
        namespace = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        holders += [(namespace, namespace), (value, _slots_of(kind))]
    return holders


def _has_item(container: Any, step: PathStep) -> bool:
    """Whether a constant subscript reaches one item of a plain container, whatever else is in it."""
    if step.is_attribute:
        return False
    if type(container) in (list, tuple):
        return type(step.key) is int and 0 <= step.key < len(container)
    return type(container) is dict


def _slots_of(kind: type) -> list[str]:
    bases = filter(libraries.is_written_in_python, kind.__mro__)
    return [name for base in bases for name, item in vars(base).items() if type(item) is types.MemberDescriptorType]
