"""Pickles a kernel by name where another process can import it, and otherwise with its function and source."""

from __future__ import annotations

import functools
import io
import linecache
import pickle
import sys
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any

_MARK = "@pickled-"
"""Goes between the name of a source file and its checksum, in the name that unpickled code has for it."""


def reduce_kernel(kernel: Any) -> str | tuple[Any, ...]:
    """Gives what `pickle` needs to make `kernel` again.

    No plans or devices go along. To travel with its function, a kernel needs cloudpickle, which Dask, Ray and joblib
    bring.
    """
    function = kernel.__kgen_function__
    found = looked_up(function)
    if function.__module__ == "__main__" or not (found is kernel or (found is function and not kernel._rule)):
        try:
            import cloudpickle
        except ImportError:
            pass
        else:
            return _restore, _by_value(kernel, cloudpickle.Pickler)
    return function.__qualname__ if found is kernel else _from_function(kernel)


def looked_up(function: Callable[..., Any]) -> object:
    """Gives what the name of a function stands for in its module, which may be its kernel."""
    found: object = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


def _from_function(kernel: Any) -> tuple[Any, ...]:
    """A recipe that makes the kernel from its function, its settings and its rule."""
    settings = kernel._shapes, kernel._signature, kernel._fast_math, kernel._tuning_seconds
    hints = [kernel._hints] if kernel._hints else []
    return type(kernel), (kernel.__kgen_function__, *settings, *hints), {"_rule": kernel._rule}


def _by_value(kernel: Any, base: Any) -> tuple[bytes, tuple[tuple[str, str], ...]]:
    """Gives the pickle of a kernel, and the source of every function in it, since kgen compiles source text."""
    sources: dict[str, str] = {}

    class Pickler(base):  # type: ignore[misc]
        """Pickles a kernel that cannot be imported as the function that it is made from."""

        def reducer_override(self, thing: Any) -> Any:
            if type(thing) is type(kernel):
                function = thing.__kgen_function__
                is_named = function.__module__ != "__main__" and looked_up(function) is thing
                kind, *state = _from_function(thing)
                # A kernel may call itself, so it must exist before its function is complete.
                return function.__qualname__ if is_named else (object.__new__, (kind,), state, None, None, _set_up)
            if isinstance(thing, CodeType):
                # The other process may have another file of this name.
                text = "".join(linecache.getlines(thing.co_filename))
                file = f"{thing.co_filename.partition(_MARK)[0]}{_MARK}{zlib.crc32(ascii(text).encode()):08x}"
                sources[file] = text
                return _code_in, (file, *self.dispatch_table[CodeType](thing))
            return super().reducer_override(thing)

    stream = io.BytesIO()
    Pickler(stream).dump(kernel)
    return stream.getvalue(), tuple(sources.items())


def _code_in(file: str, make: Callable[..., CodeType], fields: tuple[Any, ...]) -> CodeType:
    """Unpickles a code object, with the name of its file, which cloudpickle drops."""
    return make(*fields).replace(co_filename=file)


def _set_up(kernel: Any, state: list[Any]) -> None:
    """Initialises a kernel that was unpickled empty."""
    settings, attributes = state
    kernel.__init__(*settings)
    vars(kernel).update(attributes)


@functools.lru_cache(256)
def _restore(data: bytes, sources: tuple[tuple[str, str], ...]) -> Any:
    """Unpickles what `_by_value` gave.

    It is cached, since a worker gets the kernel with each task, and should compile it once.
    """
    for file, text in sources:
        if text:
            # With no time stamp, linecache never drops the entry.
            linecache.cache[file] = len(text), None, io.StringIO(text).readlines(), file
    return pickle.loads(data)
