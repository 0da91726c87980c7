"""Sees every Python function that a recording runs, so that the state which each can reach is watched.

A profile hook is told of each function as it starts, before its first instruction. So each place is found with the
value that it had when the recording began. `bytecode.py` reads what the function names, and `search.py` follows it.
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from kgen.runtime.symbolic import Placeholder
from kgen.source import is_library_file
from kgen.tracing import libraries, trees
from kgen.tracing.bytecode import INSPECT, formatted_attributes
from kgen.tracing.namespaces import inspects_whole
from kgen.tracing.reachable import ReachableState
from kgen.tracing.search import StateSearch


class Watcher:
    """Runs a function under a profile hook, and fills `state` with all that it can read or change."""

    def __init__(self, state: ReachableState) -> None:
        self.state, self.search = state, StateSearch(state)
        self.asks_for_types: str | None = None
        """The name of a function that may compare `type(extent)` with `int`, which no stand-in can answer."""
        self._import: types.FrameType | None = None
        """The frame of the import that is in progress, if any."""

    def run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Calls the function, and then puts back the profiler that was there."""
        self.search.reach(getattr(function, "__name__", "the function"), function)
        previous, was_collecting = sys.getprofile(), gc.isenabled()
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
                if was_collecting:
                    gc.enable()

    def hook(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """What Python calls as each function starts and returns. See `sys.setprofile`."""
        search = self.search
        if self._import is not None:
            # What an import runs is no part of the function, and does not run again.
            if event == "return" and frame is self._import:
                self._import = None
                search.reach(getattr(argument, "__name__", "a module"), argument)
        elif event == "call" and frame.f_code.co_name == "_find_and_load":
            self._import = frame
        elif event == "call":
            self._on_call(frame)
        elif event == "return" and search.closed_namespaces and frame.f_back:
            self._on_return(frame, frame.f_back, argument)
        elif event == "c_call" and id(frame.f_code) in search.entered:
            self._on_builtin_call(argument)

    def _on_call(self, frame: types.FrameType) -> None:
        search, code = self.search, frame.f_code
        accesses = search.entered.get(id(code))
        if accesses is None and libraries.is_watched(frame, search.entered):
            accesses = search.enter(frame)
            if accesses.compares_types and not libraries.is_standard(frame) and not is_library_file(code.co_filename):
                self.asks_for_types = code.co_name
        if accesses:
            if accesses.reflected_parameters:
                values = frame.f_locals
                search.open_objects([values[name] for name in accesses.reflected_parameters if name in values])
            self._inspect_variables(frame)
            for name in accesses.identified_flags:
                # No stand-in is True or False. An exported function's refuses to give its value.
                if isinstance(flag := frame.f_locals.get(name), Placeholder) and isinstance(flag.typical(), np.bool_):
                    flag.fixed()
            if accesses.typed_parameters and not is_library_file(code.co_filename):
                _give_plain_numbers(frame, accesses.typed_parameters)
        elif reader := libraries.reader_name(frame):
            self.state.unwatchable.append(f"it calls {reader}")
        elif libraries.reads_any_attribute(frame):
            search.open_objects(list(frame.f_locals.values()))
        elif search.closed_namespaces and libraries.is_library_entry(frame, search.entered):
            search.open_namespaces(frame.f_locals.values())

    def _on_return(self, frame: types.FrameType, caller: types.FrameType, result: Any) -> None:
        """Opens the namespaces that a callee hands to a caller which compares or formats values."""
        if self._is_inspecting(caller):
            self.search.open_namespaces([result])
            if id(frame.f_code) in self.search.entered:
                # The callee may have put one into a list or an object of the caller's.
                self._inspect_variables(caller)

    def _on_builtin_call(self, builtin: Any) -> None:
        owner = getattr(builtin, "__self__", None)
        if not libraries.is_pure(builtin):
            self.state.unwatchable.append(f"it calls {libraries.name_of(builtin)}")
        elif isinstance(owner, str) and builtin.__name__ in ("format", "format_map"):
            self.search.name_attributes({attribute: {INSPECT} for attribute in formatted_attributes(owner)})

    def _is_inspecting(self, frame: types.FrameType) -> bool:
        """Whether a running function may compare or format the user's objects."""
        accesses = self.search.entered.get(id(frame.f_code))
        return accesses is not None and accesses.inspects and not is_library_file(frame.f_code.co_filename)

    def _inspect_variables(self, frame: types.FrameType) -> None:
        """Opens the namespaces that a running function holds in its variables, if it may compare or format them."""
        if self.search.closed_namespaces and self._is_inspecting(frame):
            variables = self.search.entered[id(frame.f_code)].variables
            for name, value in frame.f_locals.items():
                accesses = (*variables.get(("local", name), ()), *variables.get(("cell", name), ()))
                if any(inspects_whole(access, value) for access in accesses):
                    self.search.open_namespaces([value])


def _give_plain_numbers(frame: types.FrameType, names: set[str]) -> None:
    """Replaces the stand-ins in these parameters of a function that is starting, since `type` would give one away.

    Before Python 3.13, the change takes effect as the hook returns, and another read of `f_locals` would undo it.
    """
    values, seen = frame.f_locals, set[int]()

    def is_new(container: Any) -> bool:
        count = len(seen)
        seen.add(id(container))
        return len(seen) > count

    for name in names.intersection(values):
        values[name] = trees.substituted(values[name], _plain_number, is_new)


def _plain_number(leaf: Any) -> Any:
    return leaf.fixed() if isinstance(leaf, Placeholder) else leaf
