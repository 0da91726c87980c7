"""Private. Checkpoints: safetensors files, whose metadata holds the format's version and the nesting as JSON.

In that JSON a number, a string, a bool or null is itself. Anything else is an object with one key:
`{"dict": [[key, value], ...]}`, `{"list": [...]}`, `{"tuple": [...]}`, `{"float": "inf"}`, or, with the name of a
tensor, `{"array": name}` for a `kg.Array` and `{"numpy": name}` for a NumPy array.
"""

import contextlib
import errno
import json
import math
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray
from kgen.arrays.conversion import Host
from kgen.errors import ArgumentError, Error
from kgen.runtime.device import Device

Path = str | os.PathLike[str]

_VERSION = 1
_VERSION_KEY, _TREE_KEY = "kgen.version", "kgen.tree"
_DEEPEST = 64


def _safetensors() -> Any:
    try:
        import ml_dtypes  # noqa: F401  (It gives NumPy bf16.)
        import safetensors.numpy
    except ImportError as error:
        remedy = 'Install the extra: pip install ".[checkpoints]" in the folder of kgen.'
        raise Error(f"checkpoints need the package {error.name}", remedy=remedy) from None
    return safetensors


def save(path: Path, state: Any) -> None:
    """Writes arrays, numbers, strings and None, nested in dicts, lists and tuples. The old file stays until the end.

    A tensor's name is the keys that lead to it, joined by dots. So PyTorch reads a model's `state_dict` as its own.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(
            f"the path comes first, and is not a {type(path).__name__}", remedy="Write kg.save(path, state)."
        )
    library = _safetensors()
    tensors: dict[str, Host] = {}
    metadata = {_VERSION_KEY: str(_VERSION), _TREE_KEY: json.dumps(_described(state, (), tensors))}
    with _replacing(os.path.realpath(path)) as partial:
        try:
            library.numpy.save_file(tensors, partial, metadata)
        except library.SafetensorError as error:
            raise Error(f"{os.fspath(path)} cannot be written: {error}") from None


def _described(value: Any, keys: tuple[Any, ...], tensors: dict[str, Host]) -> Any:
    """The JSON for a value. Its arrays go into `tensors`."""
    name = ".".join(map(str, keys)) or "state"
    if len(keys) > _DEEPEST:
        raise Error(f"the state is nested more than {_DEEPEST} deep, or holds itself")
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, Array | np.ndarray):
        host = value.numpy() if isinstance(value, Array) else conversion.as_host(value, name)
        if host.dtype.kind not in "biuf" and conversion.exact_type(host.dtype) is None:
            raise Error(f"{name} holds {host.dtype}, which a checkpoint cannot")
        while name in tensors or name == "__metadata__":
            name += "_"
        tensors[name] = np.asarray(host, order="C")
        return {"array" if isinstance(value, Array) else "numpy": name}
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise Error(f"{name} has the key {key!r}, and a checkpoint's keys are strings and integers")
        return {"dict": [[key, _described(item, (*keys, key), tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_described(item, (*keys, place), tensors) for place, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    remedy = "Save its state_dict()." if hasattr(value, "state_dict") else None
    raise Error(f"{name} is a {type(value).__name__}, which a checkpoint cannot hold", remedy=remedy)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Gives a new file beside `path`, which takes its place once it is whole and on the disk."""
    folder, partial = os.path.dirname(path), f"{path}.{os.urandom(4).hex()}.partial"
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "No such folder", folder)
    try:
        open(partial, "xb").close()
        mode = stat.S_IMODE(os.stat(path if os.path.exists(path) else partial).st_mode)
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.chmod(partial, mode)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
    # Some systems cannot open or flush a folder.
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def load(path: Path, device: Device | str | None = None) -> Any:
    """What `save` was given, with its `kg.Array`s on `device`. Any other safetensors file gives a dict of them."""
    library, shown = _safetensors(), os.fspath(path)
    with open(path, "rb") as raw:
        start = raw.read(9)
    try:
        with library.safe_open(shown, "numpy") as file:
            return _contents(file, shown, device)
    except library.SafetensorError as error:
        if start[8:] == b"{":
            raise Error(f"{shown} is cut short or damaged: {error}") from None
        is_pickle = start.startswith((b"PK\x03\x04", b"\x80"))
        remedy = "kgen opens no pickle. From PyTorch, write it with safetensors.torch.save_file." if is_pickle else None
        raise Error(f"{shown} is {'not a safetensors file' if start else 'empty'}", remedy=remedy) from None


def _contents(file: Any, path: str, device: Device | str | None) -> Any:
    def tensor(name: str) -> Host:
        try:
            return np.asarray(file.get_tensor(name))
        except (AttributeError, TypeError):
            raise Error(f"{name} in {path} holds {file.get_slice(name).get_dtype()}, which kgen lacks") from None

    def array(name: str) -> Array:
        host = tensor(name)
        return asarray(host, conversion.exact_type(host.dtype), device)

    metadata = file.metadata() or {}
    if _VERSION_KEY not in metadata:
        hosts = ((name, tensor(name)) for name in file.keys())  # noqa: SIM118
        return {name: asarray(host, "i32" if host.dtype == np.int64 else None, device) for name, host in hosts}
    if metadata[_VERSION_KEY] != str(_VERSION):
        message = f"{path} is a checkpoint of version {metadata[_VERSION_KEY]}, and this kgen reads version {_VERSION}"
        raise Error(message, remedy="Update kgen.")
    try:
        return _rebuilt(json.loads(metadata[_TREE_KEY]), {"array": array, "numpy": tensor, "float": float})
    except Error:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise Error(f"{path} is damaged: its metadata does not describe a checkpoint") from None


def _rebuilt(tree: Any, leaves: Mapping[str, Callable[[str], Any]]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "dict":
        return {key: _rebuilt(item, leaves) for key, item in content}
    if kind in ("list", "tuple"):
        items = [_rebuilt(item, leaves) for item in content]
        return items if kind == "list" else tuple(items)
    return leaves[kind](content)
