"""Finds all the Python state that a function can read or change, while it runs.

A profile hook sees each function that is entered. Its bytecode names variables and attributes. From the variables and
the arguments, the watcher follows those attributes of every object, and every item of every container. It does so
before that function runs, so each place is found with the value that it had when the recording began.

Some code reads attributes without naming them: `getattr`, `vars`, a library that is not looked into, or `==` between
two `SimpleNamespace` objects. The objects that such code can get at are *opened*: all their attributes are watched.

Whatever it cannot follow, such as a clock or a generator, it lists in `unwatchable`.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.arrays.storage import Storage
from kgen.runtime.symbolic import Placeholder
from kgen.source import is_library_file
from kgen.tracing import libraries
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
    formatted_attributes,
    inner_code,
)
from kgen.tracing.namespaces import CONTAINERS, WRAPPERS, namespaces_in
from kgen.tracing.places import CONSTANTS, MISSING, Place, Summary, place_of

_STATELESS = (*CONSTANTS, Placeholder, type(MISSING), type(...), types.CodeType, re.Pattern)
_FUNCTION_ATTRIBUTES = ("__name__", "__defaults__", "__kwdefaults__")
_GETTERS = (operator.attrgetter, operator.methodcaller)
_PASSED = PathAccess((), PathUse.READ | PathUse.PASS | PathUse.INSPECT)
"""What is known of a value that goes to a function written in C."""


class Watcher:
    """Collects the places of one recording. Call the function through `run`."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        self.summaries: list[Summary] = []
        self.logs: dict[int, tuple[str, list[Any], int]] = {}
        """The lists that are appended to, each with its name and its first length."""
        self.arrays: dict[Storage, list[tuple[str, Array]]] = {}
        """The arrays that were reached, each with the name of a path to it."""
        self.held: set[int] = set()
        """The identities of the arrays that something other than a place leads to, such as a tuple."""
        self.unwatchable: list[str] = []
        self.asks_for_types: str | None = None
        """A function that may compare `type(extent)` with `int`, which no stand-in for an extent can answer."""
        self.objects: dict[int, tuple[str, Any]] = {}
        """All that was reached, by identity, each with a name."""
        self._visited: set[tuple[int, PathAccess]] = set()
        self._pending: list[tuple[str, Any, PathAccess]] = []
        self._attributes: dict[str, set[PathAccess]] = {}
        self._holders: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        """For each name of an attribute, the namespaces and objects that have one, and the path to each."""
        self._opened: set[int] = set()
        self._is_all_open = False
        self._closed_namespaces: set[int] = set()
        """The identities of the `SimpleNamespace` objects that were reached, and are not open."""
        self._import: types.FrameType | None = None
        # Code is known by its identity, since to hash it takes as long as to read it.
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._entered: dict[int, FunctionAccesses] = {}
        self._codes: list[types.CodeType] = []
        self._defined: set[int] = set()
        """The functions that those which were entered can define."""

    def run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        self.reach(getattr(function, "__name__", "the function"), function)
        previous, collects = sys.getprofile(), gc.isenabled()
        # Before Python 3.12, cProfile is an object that only its own method can install.
        hook = previous if callable(previous) else None
        try:
            # The garbage collector runs callbacks and finalisers, which would pass for parts of the function.
            gc.disable()
            sys.setprofile(self.hook)
            return function(*args, **keywords)
        finally:
            # A signal's handler may raise after any call, so each step that must happen is the first of its clause.
            try:
                sys.setprofile(hook)
                if previous is not hook:
                    previous.enable()  # type: ignore[union-attr]
            finally:
                if collects:
                    gc.enable()

    def reach(self, name: str, value: Any) -> None:
        """Watches what the function can reach through `value`."""
        self._pending.append((name, value, READ))
        self._drain()

    def watch(self, name: str, holder: Any, key: Any, use: PathUse) -> Place:
        """Watches one place, but not what it holds."""
        if (id(holder), key) not in self.places:
            self.places[id(holder), key] = place_of(name, holder, key, use)
        place = self.places[id(holder), key]
        place.use |= use
        return place

    def undo(self) -> None:
        """Gives each place the value that it had, and drops the attributes that were added."""
        for place in self.places.values():
            if place.now() is not place.before:
                place.write(place.before)
        for summary in self.summaries:
            if isinstance(summary.holder, dict) and summary.has_changed():
                for key in [key for key in summary.holder if key not in summary.before]:
                    del summary.holder[key]

    def hook(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """What Python calls as each function starts and returns. See `sys.setprofile`."""
        if self._import is not None:
            # What an import runs is no part of the function, and does not run again.
            if event == "return" and frame is self._import:
                self._import = None
                self.reach(getattr(argument, "__name__", "a module"), argument)
        elif event == "call" and frame.f_code.co_name == "_find_and_load":
            self._import = frame
        elif event == "call":
            self._on_call(frame)
        elif event == "return" and self._closed_namespaces and frame.f_back:
            self._on_return(frame, frame.f_back, argument)
        elif event == "c_call" and id(frame.f_code) in self._entered:
            self._on_builtin_call(argument)

    def _on_call(self, frame: types.FrameType) -> None:
        names = self._entered.get(id(frame.f_code))
        if names is None and libraries.is_watched(frame, self._entered):
            names = self._enter(frame)
        if names:
            if names.reflected_parameters:
                values = frame.f_locals
                self._reflect([values[name] for name in names.reflected_parameters if name in values])
            self._inspect_variables(frame)
        elif libraries.reads_any_attribute(frame):
            self._reflect(list(frame.f_locals.values()))
        elif self._closed_namespaces and libraries.is_library_entry(frame, self._entered):
            self._inspect(frame.f_locals.values())

    def _on_return(self, frame: types.FrameType, caller: types.FrameType, result: Any) -> None:
        """A caller that compares or formats values may do so to a result, or to what the callee put in its objects."""
        if self._is_inspecting(caller):
            self._inspect([result])
            if id(frame.f_code) in self._entered:
                self._inspect_variables(caller)

    def _on_builtin_call(self, builtin: Any) -> None:
        owner = getattr(builtin, "__self__", None)
        if not libraries.is_pure(builtin):
            self.unwatchable.append(f"it calls {libraries.name_of(builtin)}")
        elif isinstance(owner, str) and builtin.__name__ in ("format", "format_map"):
            for attribute in formatted_attributes(owner):
                self._name_attribute(attribute, {INSPECT})
            self._drain()

    def _enter(self, frame: types.FrameType) -> FunctionAccesses:
        """Watches what a function names, as it first starts."""
        code = frame.f_code
        names = self._entered[id(code)] = accesses_of(code)
        self._codes.append(code)
        if names.compares_types and not libraries.is_standard(frame) and not is_library_file(code.co_filename):
            self.asks_for_types = code.co_name
        self._defined.update(map(id, inner_code(code)))
        self._follow_globals(frame.f_globals, names)
        functions = self._functions[id(code)]
        if not functions and id(code) not in self._defined and not libraries.is_standard(frame):
            # Something that cannot be looked into led here, such as a registry in C.
            functions += (found for found in gc.get_referrers(code) if type(found) is types.FunctionType)
        for function in functions:
            self._follow_function(function, names)
        for module in names.imports:
            self._pending.append((module, sys.modules.get(module), READ))
        for attribute, accesses in names.attributes.items():
            self._name_attribute(attribute, accesses)
        if names.reflects_anything:
            self._open_all()
        self._drain()
        return names

    def _follow_globals(self, namespace: dict[str, Any], names: FunctionAccesses) -> None:
        # A user may yet define a name that the code now takes from the built-ins.
        may_gain_names = not libraries.is_library_namespace(namespace)
        for (scope, name), accesses in names.variables.items():
            if scope == "global" and (name in namespace or STORE in accesses or may_gain_names):
                self._follow(name, namespace, name, accesses)

    def _follow_function(self, function: types.FunctionType, names: FunctionAccesses) -> None:
        self._follow_globals(function.__globals__, names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, cell, "cell_contents", names.variables.get(("cell", name), ()))
        if not is_library_file(function.__code__.co_filename):
            for attribute in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, attribute) is not None:
                    self._follow(f"{function.__name__}.{attribute}", function, attribute, [READ])

    def _name_attribute(self, attribute: str, accesses: set[PathAccess]) -> None:
        known = self._attributes.setdefault(attribute, set())
        if new := accesses - known:
            known |= new
            for name, holder in self._holders[attribute]:
                self._follow(f"{name}.{attribute}", holder, attribute, new)

    def _follow(self, name: str, holder: Any, key: Any, accesses: Iterable[PathAccess]) -> None:
        """Watches a place, and goes on to its value with each access."""
        for access in accesses:
            place = self.watch(name, holder, key, PathUse(0))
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
        while self._pending:
            name, value, access = self._pending.pop()
            if isinstance(value, Array):
                self.held.add(id(value))
                self._visit_array(name, value)
            elif not _is_stateless(value) and (id(value), access) not in self._visited:
                self._visited.add((id(value), access))
                self.objects.setdefault(id(value), (name, value))
                self._visit(name, value, access)
                if self._is_all_open and not libraries.is_standard_module(value):
                    self._open(name, value)

    def _visit(self, name: str, value: Any, access: PathAccess) -> None:
        step, rest = access.steps[0] if access.steps else None, [PathAccess(access.steps[1:], access.use)]
        if step and isinstance(value, types.ModuleType):
            if libraries.reads_files(value, step.key):
                self.unwatchable.append(f"it calls {name}.{step.key}")
            self._follow(f"{name}.{step.key}", vars(value), step.key, rest)
        elif step and _has_item(value, step):
            if isinstance(value, tuple):
                self._pending.append((f"{name}[{step.key!r}]", value[step.key], rest[0]))
            else:
                self._follow(f"{name}[{step.key!r}]", value, step.key, rest)
        elif not step and access.use is PathUse.TALLY and type(value) is list:
            self.logs[id(value)] = name, value, len(value)
        elif access != READ:
            self._pending.append((name, value, READ))
            if not step and access.use is PathUse.REFLECT:
                self._drain()
                self._reflect([value])
            if PathUse.INSPECT in access.use and not _names_attribute_of_namespace(access, value):
                self._drain()
                self._inspect([value])
            is_passed_builtin = not step and PathUse.PASS in access.use and type(value) is types.BuiltinFunctionType
            if is_passed_builtin and not libraries.is_pure(value):
                # The hook does not see a call that C code makes.
                self.unwatchable.append(f"it uses {libraries.name_of(value)}")
        else:
            self._visit_whole(name, value)

    def _visit_whole(self, name: str, value: Any) -> None:
        if isinstance(value, Kernel):
            # Its trace guards what its own body reads.
            self._follow(f"the backward rule of {name}", vars(value), "_rule", [READ])
        elif isinstance(value, types.FunctionType):
            self._functions[id(value.__code__)].append(value)
            if names := self._entered.get(id(value.__code__)):
                self._follow_function(value, names)
            self._pending.append((name, vars(value).get("__wrapped__"), READ))
            if not libraries.is_trusted(value.__module__) and not is_library_file(value.__code__.co_filename):
                self._add_namespace(name, vars(value))
                self._add_holder(name, value, _FUNCTION_ATTRIBUTES)
            if libraries.is_single_dispatch(value):
                self._pending.append((f"{name}.registry", vars(value)["registry"], READ))
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType):
                self._pending.append((name, value.__self__, INSPECT if value.__name__.startswith("__") else READ))
            elif value.__self__.__name__ == "builtins" and value.__name__ in REFLECTING_BUILTINS:
                self._open_all()  # Only a call by its own name shows which object it reads.
        elif isinstance(value, types.ModuleType):
            if not libraries.is_trusted(value.__name__) and value.__name__ not in sys.stdlib_module_names:
                self._summarise(f"the attributes of {name}", value, functools.partial(len, vars(value)))
                self._add_holder(name, vars(value), vars(value))
        elif type(value) in _GETTERS or any(value is getter for getter in _GETTERS):
            self._open_all()
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) is functools.partial and not isinstance(value.func, types.FunctionType | types.MethodType):
            self._pending += [(name, part, _PASSED) for part in (value.func, *value.args, value.keywords)]
        elif isinstance(value, WRAPPERS) or libraries.is_cached_function(value):
            self._pending += [(name, part, READ) for part in gc.get_referents(value)]
        elif isinstance(value, np.ndarray | np.void) and not value.dtype.hasobject:
            self._summarise(name, value, lambda: (value.shape, value.dtype, np.asarray(value).tobytes()))
            if isinstance(value, np.ma.MaskedArray):
                self._follow(f"{name}.mask", vars(value), "_mask", [READ])
            elif hasattr(value, "__dict__"):
                self._add_namespace(name, vars(value))
        elif isinstance(value, bytearray | memoryview | array.array):
            self._summarise(name, value, functools.partial(bytes, value))
        elif isinstance(value, weakref.ref | contextvars.ContextVar):
            read = value if isinstance(value, weakref.ref) else functools.partial(value.get, None)
            self._summarise(name, value, lambda: id(read()))
            self._pending.append((name, read(), READ))
        else:
            self._visit_instance(name, value)

    def _visit_array(self, name: str, value: Array) -> None:
        if id(value) in self.objects:
            return
        self.objects[id(value)] = name, value
        if value._storage is not None or not (value._pending and value._pending.work):
            storage = value._stored()
            self.arrays.setdefault(storage, []).append((name, value))
            if storage.leaf:
                self.watch(f"{name}.requires_grad", storage, "origin", PathUse.READ)

    def _visit_class(self, kind: type) -> None:
        self._pending += [(base.__name__, base, READ) for base in (*kind.__bases__, type(kind))]
        if libraries.is_written_in_python(kind) and not libraries.is_trusted_class(kind):
            self._summarise(kind.__name__, kind, functools.partial(len, vars(kind)))
            self._add_holder(kind.__name__, kind, vars(kind))
            # Python calls these without naming them.
            for key, method in vars(kind).items():
                if key.startswith("__") and (callable(method) or _is_python_descriptor(method)):
                    self._follow(f"{kind.__name__}.{key}", kind, key, [READ])

    def _visit_instance(self, name: str, value: Any) -> None:
        kind = type(value)
        if libraries.is_inert(kind):
            return
        native = next(base for base in kind.__mro__ if not libraries.is_written_in_python(base))
        if isinstance(value, CONTAINERS):
            self._visit_items(name, value)
            if isinstance(value, collections.defaultdict):
                self._summarise(f"{name}.default_factory", kind, lambda: value.default_factory)
        elif native is threading.local:
            self._summarise(name, value, lambda: [(key, id(item)) for key, item in vars(value).items()])
        elif native not in (object, types.SimpleNamespace) and not issubclass(native, _STATELESS):
            self.unwatchable.append(f"it uses {name}, a {kind.__name__} whose state cannot be seen")
            return
        self._pending.append((kind.__name__, kind, READ))
        if native is not threading.local and libraries.is_written_in_python(kind):
            self._summarise(
                f"the class or the __dict__ of {name}", kind, functools.partial(_class_and_namespace, value)
            )
        if kind.__dictoffset__ or native is threading.local:
            namespace = object.__getattribute__(value, "__dict__") if native is not threading.local else vars(value)
            self._add_namespace(name, namespace)
            self._pending.append((name, namespace.get("__wrapped__"), READ))
        self._add_holder(name, value, _slots_of(kind))
        if native is types.SimpleNamespace and id(value) not in self._opened:
            self._closed_namespaces.add(id(value))
        for attribute in libraries.attributes_read_unseen(value):
            self._follow(f"{name}.{attribute}", vars(value), attribute, [READ])

    def _visit_items(self, name: str, container: Any) -> None:
        if isinstance(container, dict):
            self._summarise(name, container, functools.partial(list, container))
            for key in list(container):
                self._pending.append((f"a key of {name}", key, READ))
                self._follow(f"{name}[{key!r}]" if isinstance(key, str | int) else name, container, key, [READ])
        elif isinstance(container, list):
            self._summarise(name, container, functools.partial(len, container))
            for key in range(len(container)):
                self._follow(f"{name}[{key}]", container, key, [READ])
        else:
            items = list(container)
            if isinstance(container, set | collections.deque):
                self.objects[id(items)] = name, items
                # The default keeps the items alive, so that no other object can take one's address.
                self._summarise(name, container, lambda _=items: list(map(id, container)))  # type: ignore[misc]
            self._pending += [(f"{name}[{number}]", item, READ) for number, item in enumerate(items)]

    def _summarise(self, name: str, holder: Any, read: Callable[[], Any]) -> None:
        self.summaries.append(Summary(name, holder, read, read()))

    def _add_namespace(self, name: str, namespace: dict[str, Any]) -> None:
        """Watches the attributes of an instance. A new one might hide its class's, so their names count too."""
        self._summarise(f"the attributes of {name}", namespace, functools.partial(tuple, namespace))
        self._add_holder(name, namespace, namespace)

    def _add_holder(self, name: str, holder: Any, attributes: Iterable[str]) -> None:
        for attribute in list(attributes):
            self._holders[attribute].append((name, holder))
            if attribute in self._attributes:
                self._follow(f"{name}.{attribute}", holder, attribute, self._attributes[attribute])

    def _open_all(self) -> None:
        """Opens every object that has been or will be reached, but for the standard library's modules."""
        if not self._is_all_open:
            self._is_all_open = True
            for name, value in list(self.objects.values()):
                if not libraries.is_standard_module(value):
                    self._open(name, value)

    def _is_inspecting(self, frame: types.FrameType) -> bool:
        """Whether a running function may compare or format the user's objects."""
        names = self._entered.get(id(frame.f_code))
        return names is not None and names.inspects and not is_library_file(frame.f_code.co_filename)

    def _inspect_variables(self, frame: types.FrameType) -> None:
        """Opens the namespaces that a running function holds in its variables, if it may compare or format them."""
        if self._closed_namespaces and self._is_inspecting(frame):
            variables = self._entered[id(frame.f_code)].variables
            for name, value in frame.f_locals.items():
                accesses = (*variables.get(("local", name), ()), *variables.get(("cell", name), ()))
                if any(PathUse.INSPECT in a.use and not _names_attribute_of_namespace(a, value) for a in accesses):
                    self._inspect([value])

    def _inspect(self, values: Iterable[Any]) -> None:
        """Opens the namespaces that to compare or format these values would read."""
        if self._closed_namespaces:
            # The outer ones come first, and to open one reaches those inside it.
            for namespace in namespaces_in(values, self.objects):
                self._reflect([namespace])

    def _reflect(self, values: list[Any]) -> None:
        """Opens those of the values that were there before the recording."""
        for value in values:
            if id(value) in self.objects:
                self._open(*self.objects[id(value)])
        self._drain()

    def _open(self, name: str, value: Any) -> None:
        """Watches all of an object's attributes, and those that its classes give it."""
        if id(value) in self._opened:
            return
        self._opened.add(id(value))
        self._closed_namespaces.discard(id(value))
        for holder, attributes in _holders_of(value):
            # Python keeps its own records in classes and modules, under names with underscores.
            is_definition = isinstance(holder, type) or isinstance(value, types.ModuleType)
            for attribute in list(attributes):
                if not (is_definition and attribute.startswith(("__", "_abc_"))):
                    self._follow(f"{name}.{attribute}", holder, attribute, [READ])


def _is_stateless(value: Any) -> bool:
    """Whether nothing about a value can change. A user's subclass of `str` or `Enum` may have attributes that do."""
    if not isinstance(value, _STATELESS) or isinstance(value, np.void):
        return False
    return libraries.is_trusted_class(type(value)) or not libraries.is_written_in_python(type(value))


def _is_python_descriptor(value: Any) -> bool:
    return libraries.is_written_in_python(type(value)) and hasattr(type(value), "__get__")


def _names_attribute_of_namespace(access: PathAccess, value: Any) -> bool:
    """Whether an access takes one attribute of a `SimpleNamespace`, and so leaves the others unread."""
    if not isinstance(value, types.SimpleNamespace) or not access.steps:
        return False
    return access.steps[0].is_attribute and not access.steps[0].key.startswith("__")


def _class_and_namespace(value: Any) -> tuple[type, int]:
    """An instance's class and the identity of its namespace, either of which can be replaced."""
    kind = type(value)
    return kind, id(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else 0


def _holders_of(value: Any) -> list[tuple[Any, Iterable[str]]]:
    """The namespaces, slots and classes in which an object's attributes may lie, but for those of trusted libraries."""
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
