"""Private. Checkpoints: safetensors files, whose metadata holds the format's version and the nesting as JSON.

In that JSON a number, a string, a bool or null is itself. Anything else is an object with one key:
`{"dict": [[key, value], ...]}`, `{"list": [...]}`, `{"tuple": [...]}`, `{"float": "inf"}`, or, with the name of a
tensor, `{"array": name}` for a `kg.Array` and `{"numpy": name}` for a NumPy array.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray
from kgen.arrays.conversion import Host
from kgen.errors import ArgumentError, Error
from kgen.files import PathLike, replacing
from kgen.interrupts import is_from_signal_handler
from kgen.runtime.device import Device

_VERSION = 1
_VERSION_KEY, _TREE_KEY = "kgen.version", "kgen.tree"
_MAX_DEPTH = 64
"""No real state nests this deep, so one that does most likely holds itself."""
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, in this many bytes."""
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80")
"""How a ZIP archive starts, which is what `torch.save` writes, and how a bare pickle does."""


def safetensors_library() -> Any:
    """Imports the safetensors package, or raises an error that names the extra which installs it."""
    try:
        import ml_dtypes  # noqa: F401  (It gives NumPy bf16.)
        import safetensors.numpy
    except ImportError as error:
        remedy = 'Install the extra: pip install ".[checkpoints]" in the folder of kgen.'
        raise Error(f"checkpoints and weights need the package {error.name}", remedy=remedy) from None
    return safetensors


def save(path: PathLike, state: Any) -> None:
    """Writes a checkpoint to `path`, as a safetensors file. An old one stays whole until the new one is complete.

    `state` is arrays, numbers, strings and None, nested in dicts, lists and tuples. A tensor's name is the keys that
    lead to it, joined by dots, so PyTorch reads a model's `state_dict` as its own.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(
            f"the path comes first, and is not a {type(path).__name__}", remedy="Write kg.save(path, state)."
        )
    library = safetensors_library()
    tensors: dict[str, Host] = {}
    metadata = {_VERSION_KEY: str(_VERSION), _TREE_KEY: json.dumps(_encode(state, (), tensors))}
    with replacing(path) as draft:
        try:
            library.numpy.save_file(tensors, draft, metadata)
        except library.SafetensorError as error:
            raise Error(f"{os.fspath(path)} cannot be written: {error}") from None


def _encode(value: Any, keys: tuple[Any, ...], tensors: dict[str, Host]) -> Any:
    """Gives the JSON that describes a value, which `keys` lead to. Its arrays are added to `tensors`."""
    name = ".".join(map(str, keys)) or "state"
    if len(keys) > _MAX_DEPTH:
        raise Error(f"the state is nested more than {_MAX_DEPTH} deep, or holds itself")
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
        return {"dict": [[key, _encode(item, (*keys, key), tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*keys, place), tensors) for place, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    remedy = "Save its state_dict()." if hasattr(value, "state_dict") else None
    raise Error(f"{name} is a {type(value).__name__}, which a checkpoint cannot hold", remedy=remedy)


def load(path: PathLike, device: Device | str | None = None) -> Any:
    """Reads a checkpoint, and gives the state that `kg.save` was given, with its `kg.Array`s on `device`.

    Any other safetensors file gives a dict of arrays by name.
    """
    library, shown = safetensors_library(), os.fspath(path)
    with open(path, "rb") as raw:
        start = raw.read(_LENGTH_BYTES + 1)
    try:
        with library.safe_open(shown, "numpy") as file:
            return _read_state(file, shown, device)
    except library.SafetensorError as error:
        if start[_LENGTH_BYTES:] == b"{":
            raise Error(f"{shown} is cut short or damaged: {error}") from None
        is_pickle = start.startswith(_PICKLE_STARTS)
        remedy = "kgen opens no pickle. From PyTorch, write it with safetensors.torch.save_file." if is_pickle else None
        raise Error(f"{shown} is {'not a safetensors file' if start else 'empty'}", remedy=remedy) from None


def _read_state(file: Any, path: str, device: Device | str | None) -> Any:
    """Reads the state in an open safetensors file. `path` is for messages."""

    def tensor(name: str) -> Host:
        try:
            return np.asarray(file.get_tensor(name))
        except (AttributeError, TypeError) as error:
            if is_from_signal_handler(error):
                raise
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
        return _decode(json.loads(metadata[_TREE_KEY]), {"array": array, "numpy": tensor, "float": float})
    except Error:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        if is_from_signal_handler(error):
            raise
        raise Error(f"{path} is damaged: its metadata does not describe a checkpoint") from None


def _decode(tree: Any, leaves: Mapping[str, Callable[[str], Any]]) -> Any:
    """Gives the value that JSON from `_encode` describes. `leaves` makes each kind of value that holds no others."""
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "dict":
        return {key: _decode(item, leaves) for key, item in content}
    if kind in ("list", "tuple"):
        items = [_decode(item, leaves) for item in content]
        return items if kind == "list" else tuple(items)
    return leaves[kind](content)
