"""Arrays whose elements are not computed yet, so that the work can fuse with what follows.

Such an array has no storage. `Array._stored` launches the work, and so does a write to anything that it reads.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kgen.arrays.autograd.history import after_unrecorded_write, tracking
from kgen.arrays.conversion import is_array_type
from kgen.arrays.tracer import Tracer, tracer
from kgen.errors import CallArgumentError
from kgen.runtime.scopes import call_with

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.arrays.storage import Storage
    from kgen.runtime.layout import Layout

_MOST_WAITING = 1024
"""With this many arrays deferred, all are launched. That bounds the inputs that they keep alive."""

Computation = tuple[Callable[[list[Any]], "Array"], list[Any]]
"""A function that computes a row-major array, and its inputs. Each is an Array with a storage, or a tuple."""

_waiting: set[weakref.ref[DeferredWork]] = set()
"""All work that is neither launched nor dropped."""


class DeferredWork:
    """The work of a deferred array. It has `work` until it is launched, and `storage` from then on.

    Any thread may launch it, so it remembers whether gradients were tracked, and which tracer was active.
    """

    __slots__ = ("__weakref__", "_entry", "_sources", "_tracer", "is_tracked", "storage", "work")
    storage: Storage

    def __init__(self, work: Computation, is_tracked: bool) -> None:
        if len(_waiting) >= _MOST_WAITING:
            launch_all()
        self.work: Computation | None = work
        self.is_tracked, self._tracer = is_tracked, tracer.get()
        if active := self._tracer:
            self._sources = list(dict.fromkeys([*active.sources, active.source("pointwise")]))
            active.sources = []
        self._entry = weakref.ref(self, _waiting.discard)
        _waiting.add(self._entry)
        for x in work[1]:
            if type(x) is not tuple:
                _note_reader(x._storage, self._entry)

    @property
    def tracer(self) -> Tracer | None:
        """The tracer of the recorded function that made this work, while that function runs."""
        return self._tracer if self._tracer and self._tracer.is_open else None

    def note_use(self) -> None:
        """Tells its tracer that the next call, or the next deferred op, computes this work too."""
        if self._tracer and self._tracer is tracer.get():
            self._tracer.sources += self._sources

    def launch(self) -> Storage:
        """Launches the work unless that has been done, and gives the storage of its result."""
        if work := self.work:
            active, others = self._tracer and self.tracer, []
            if active:
                others, active.sources = active.sources, [*self._sources, ""]
            compute, inputs = work
            # It runs under the tracer and the gradient mode that it was made under.
            storage = call_with(tracer, active, call_with, tracking, self.is_tracked, compute, inputs)._stored()
            if active:
                active.sources = others
            # Another thread may have come first.
            if self.work:
                self.storage, self.work, self._tracer = storage, None, None
            _waiting.discard(self._entry)
        return self.storage


def _note_reader(storage: Storage, entry: weakref.ref[DeferredWork]) -> None:
    """Lists deferred work among the readers of a storage, so that a write finds it with no search."""
    readers = storage.readers
    if readers is None:
        readers = vars(storage).setdefault("readers", set())  # In one step, since another thread may do so too.
    elif len(readers) > 2 * len(_waiting):
        # Most of them have been launched or dropped. Clearing those out only now costs a constant for each.
        readers &= _waiting
    readers.add(entry)


def _alive(entries: set[weakref.ref[DeferredWork]]) -> Iterator[DeferredWork]:
    return filter(None, [entry() for entry in entries.copy()])


def launch_all() -> None:
    """Launches all deferred work, except what another thread is recording."""
    if _waiting:
        for pending in _alive(_waiting):
            if pending.tracer in (None, tracer.get()):
                pending.launch()


def launch_readers(storage: Storage) -> None:
    """Launches the deferred work that reads a storage."""
    if readers := storage.readers:
        noted = readers.copy()
        for pending in _alive(noted):
            pending.launch()
        readers -= noted


def before_write(storage: Storage, region: Layout | None = None) -> None:
    """Prepares for a write to `region` of a storage, or to all of it. Every write must come through here.

    Deferred work sees the old content first, and a backward pass learns that this is gone. A caller that records the
    write for gradients then puts its own origin in the place of the one that this leaves.
    """
    if storage.readers:
        launch_readers(storage)
    storage.version += 1
    if storage.origin and not storage.leaf:
        storage.origin = after_unrecorded_write(storage.origin, region)


def eval(*arrays: Any) -> None:
    """Launches the pointwise work that these arrays have deferred, and does not wait for it.

    An argument may also be a tuple, a list or a dict that holds arrays.
    """
    for array in arrays:
        if is_array_type(type(array)):
            array._stored()
        elif isinstance(array, tuple | list | dict):
            eval(*(array.values() if isinstance(array, dict) else array))
        elif not (array is None or isinstance(array, int | float) or hasattr(array, "__array__")):
            raise CallArgumentError(f"kg.eval takes arrays, not a {type(array).__name__}")
