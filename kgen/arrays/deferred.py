"""Arrays whose elements are not computed yet, so that the work can fuse with what follows.

Such an array has no storage. `Array._stored` launches the work, and so does a write to anything that it reads.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kgen.arrays.autograd.history import tracking
from kgen.arrays.tracer import listening
from kgen.errors import ShapeError
from kgen.runtime.scopes import call_with

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.arrays.storage import Storage

_MOST_WAITING = 1024
"""Bounds the search at a write, and the inputs that are kept alive."""

Work = tuple[Callable[[list[Any]], "Array"], list[Any]]
"""What computes a row-major array, and the inputs that it takes. Each is an Array with a storage, or a tuple."""

_waiting: set[weakref.ref[Pending]] = set()


class Pending:
    """Has `work` until it is launched, and `storage` from then on.

    Any thread may launch it, so it remembers whether gradients were tracked, and which capture was listening.
    """

    __slots__ = ("__weakref__", "_entry", "_recorder", "is_tracked", "storage", "work")
    storage: Storage

    def __init__(self, work: Work, is_tracked: bool) -> None:
        if len(_waiting) >= _MOST_WAITING:
            launch_all()
        self.work: Work | None = work
        self.is_tracked, self._recorder = is_tracked, listening.get()
        self._entry = weakref.ref(self, _waiting.discard)
        _waiting.add(self._entry)

    @property
    def recorder(self) -> Any:
        """That of the captured function which made it, while that runs."""
        recorder = self._recorder
        return recorder if recorder and recorder.tape.is_open else None

    def launch(self) -> Storage:
        if work := self.work:
            recorder = self._recorder and self.recorder
            compute, inputs = work
            storage = call_with(listening, recorder, call_with, tracking, self.is_tracked, compute, inputs)._stored()
            # Another thread may have come first.
            if self.work:
                self.storage, self.work, self._recorder = storage, None, None
            _waiting.discard(self._entry)
        return self.storage


def _alive() -> Iterator[Pending]:
    return filter(None, [entry() for entry in _waiting.copy()])


def launch_all() -> None:
    """But for what another thread is recording."""
    if _waiting:
        for pending in _alive():
            if pending.recorder in (None, listening.get()):
                pending.launch()


def launch_readers(storage: Storage) -> None:
    for pending in _alive():
        if (work := pending.work) and any(type(x) is not tuple and x._stored() is storage for x in work[1]):
            pending.launch()
    storage.has_readers = False


def before_write(storage: Storage) -> None:
    """Lets deferred work see the old content, and tells a backward pass that it is gone."""
    if storage.has_readers:
        launch_readers(storage)
    storage.version += 1


def eval(*arrays: Any) -> None:
    """Launches the deferred work of these arrays, and does not wait. Tuples, lists and dicts are looked into."""
    for array in arrays:
        if hasattr(type(array), "_storage"):
            array._stored()
        elif isinstance(array, tuple | list | dict):
            eval(*(array.values() if isinstance(array, dict) else array))
        elif not (array is None or isinstance(array, int | float) or hasattr(array, "__array__")):
            raise ShapeError(f"kg.eval takes arrays, not a {type(array).__name__}")
