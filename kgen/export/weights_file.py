"""The weights and the state of a bundle, as a safetensors file beside its manifest.

The file's metadata has an id, which is a digest of its tensors, and the manifest repeats it. So a host can tell the
weights of another save from its own, with no pass over the data. A file with no id, such as one from PyTorch, is taken
if it has every tensor in the right type and shape.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.conversion import Host
from kgen.checkpoints import safetensors_library
from kgen.codegen.manifest import Json
from kgen.errors import Error

ID_KEY = "kgen.weights"
_REMEDY = "Copy the bundle's files again, or compile it again."


def key_of(entry: Json) -> str:
    """The name in the file of one of the manifest's `weights`."""
    return str(entry.get("key", entry["name"]))


def read_back(manifest: Json, weights: Mapping[str, Array]) -> tuple[dict[str, Host], str]:
    """Downloads the weights of a bundle. It gives them by their names in the file, and their id."""
    tensors, digest = {}, hashlib.sha256()
    for entry in manifest["weights"]:
        host = tensors[key_of(entry)] = np.asarray(weights[entry["name"]].detach().numpy(), order="C")
        digest.update(repr((key_of(entry), entry["dtype"], host.shape)).encode())
        digest.update(host.reshape(-1).view(np.uint8).data)
    return tensors, digest.hexdigest()


def write_weights(path: Path, tensors: Mapping[str, Host], identity: str) -> None:
    """Writes a weights file with this id."""
    library = safetensors_library()
    try:
        library.numpy.save_file(tensors, path, {ID_KEY: identity})
    except library.SafetensorError as error:
        raise Error(f"the weights cannot be written: {error}") from None


def read_weights(manifest: Json, folder: Path) -> Iterator[tuple[Json, Host]]:
    """Yields each of the manifest's `weights` with its data, one at a time."""
    library, path = safetensors_library(), folder / manifest["weights_file"]["name"]
    if not path.is_file():
        raise Error(f"{path}, which holds the weights of {manifest['name']}, is missing", remedy=_REMEDY)
    try:
        with library.safe_open(path, "numpy") as file:
            if (file.metadata() or {}).get(ID_KEY, manifest["weights_file"]["id"]) != manifest["weights_file"]["id"]:
                raise Error(f"{path} holds the weights of another bundle", remedy=_REMEDY)
            keys = set(file.keys())
            for entry in manifest["weights"]:
                key, wanted = key_of(entry), f"{entry['dtype']}{entry['shape']}"
                if key not in keys:
                    raise Error(f"{path} has no tensor {key}", remedy=_REMEDY)
                found = file.get_slice(key)
                if (found.get_dtype(), found.get_shape()) != (entry["dtype"].upper(), entry["shape"]):
                    has = f"{found.get_dtype().lower()}{found.get_shape()}"
                    raise Error(f"{path} has {key} as {has}, and it must be {wanted}", remedy=_REMEDY)
                yield entry, file.get_tensor(key)
    except (library.SafetensorError, OSError) as error:
        raise Error(f"{path} is cut short or damaged: {error}", remedy=_REMEDY) from None
