"""The JSON files that remember tuned schedules. Whatever is wrong with one, it reads as having fewer entries."""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kgen import files
from kgen.interrupts import uninterrupted
from kgen.ir.tensor import Function
from kgen.runtime.device import Device
from kgen.runtime.layout import Layout

FORMAT, VERSION = "kgen-tuning", 1
SHIPPED_NAME = "kgen-tuning.json"
"""A file of this name beside a kernel's source is read too."""

_ALIGNED_ELEMENTS = 8
"""An offset that is a multiple of this allows the widest loads of f16."""

_START_BYTES = 100
"""How much of a damaged file is searched for the name of the format."""

log = logging.getLogger("kgen.tuning")


class Key(NamedTuple):
    """What a tuning is for: a kernel, a device and a class of shapes."""

    kernel: str
    digest: str
    """A hash of the kernel's IR, which has its types and constants."""
    device: str
    driver: str
    profile: str
    shapes: str


class Entry(NamedTuple):
    """What a tuning found, with the times of the best plan and of the default one."""

    schedules: list[str]
    """The description of each stage's schedule."""
    seconds: float
    default_seconds: float


def key_of(function: Function, device: Device, layouts: Mapping[str, Layout]) -> Key:
    """Gives the key of a call."""
    import dataclasses
    import hashlib

    from kgen.ir.text.printer import print_function

    digest = hashlib.sha256(print_function(dataclasses.replace(function, doc="")).encode()).hexdigest()[:16]
    adapter, shapes = device._adapter, ", ".join(map(_shape_class, layouts.values()))
    return Key(function.name, digest, f"{adapter.api} {adapter.name}", adapter.driver, device._profile or "", shapes)


def _shape_class(layout: Layout) -> str:
    """Describes the class of a layout, such as f32[1024/16, 64].

    Each extent is rounded up to a power of two, and is followed by the greater of 16 and 4 that divides it.
    """
    parts = []
    for extent in layout.shape:
        multiple = next((f"/{m}" for m in (16, 4) if extent % m == 0), "")
        parts.append(f"{1 << max(extent - 1, 0).bit_length()}{multiple}")
    units = [str(d) for d, stride in enumerate(layout.strides) if abs(stride) == 1]
    placement = "" if layout.is_dense else f" strided along {' '.join(units) or 'none'}"
    if layout.offset % _ALIGNED_ELEMENTS:
        placement += " unaligned"
    return f"{layout.dtype}[{', '.join(parts)}]{placement}"


def own_file() -> Path:
    """Gives the file that tuning writes, unless it is told otherwise."""
    if chosen := os.environ.get("KGEN_TUNING"):
        return Path(chosen)
    return files.cache_folder() / "tuning.json"


def find(function: Function, device: Device, layouts: Mapping[str, Layout]) -> Iterator[Entry]:
    """Yields the entries for a call: first that of the user's own file, then a shipped one."""
    paths = [own_file()]
    if function.at:
        paths.append(Path(function.at.file).parent / SHIPPED_NAME)
    tables = [table for table in map(read, paths) if any(key.kernel == function.name for key in table)]
    if tables:
        key = key_of(function, device, layouts)
        yield from (table[key] for table in tables if key in table)


def read(path: Path) -> dict[Key, Entry]:
    """Gives a file's entries. It is parsed again only when it has changed."""
    with uninterrupted():  # A timeout's handler raises an OSError too, which must not pass for a missing file.
        try:
            status = path.stat()
        except (OSError, ValueError):
            return {}
        return _parsed(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(16)
def _parsed(path: Path, revision: object) -> dict[Key, Entry]:
    """Parses a file. `revision` is only a key for the cache."""
    document = _document(path)
    if not (_is_ours(document) and isinstance(document.get("entries"), list)):
        log.info("ignoring %s: it is damaged, or no %s file of version %d", path, FORMAT, VERSION)
        return {}
    return dict(filter(None, map(_entry, document["entries"])))


def _document(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _is_ours(document: Any) -> bool:
    return isinstance(document, dict) and (document.get("format"), document.get("version")) == (FORMAT, VERSION)


def _entry(item: Any) -> tuple[Key, Entry] | None:
    """Reads one item of a file, or gives None if it is malformed."""
    if not (isinstance(item, dict) and isinstance(item.get("schedules"), list)):
        return None
    texts: list[Any] = [item.get(name) for name in Key._fields]
    times: list[Any] = [item.get(name) for name in Entry._fields[1:]]
    if all(isinstance(text, str) for text in texts + item["schedules"]) and all(type(t) in (int, float) for t in times):
        return Key(*texts), Entry(item["schedules"], *times)
    return None


def store(path: Path, key: Key, entry: Entry) -> None:
    """Adds an entry. A reader sees the old file or the new. Raises OSError, also for another program's file."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(path.parent):  # Or two processes could lose each other's entries.
        if path.exists() and not _is_replaceable(path):
            raise FileExistsError(0, f"it is no {FORMAT} file of version {VERSION}")
        entries = [key._asdict() | e._asdict() for key, e in sorted((read(path) | {key: entry}).items())]
        files.write_file(path, json.dumps({"format": FORMAT, "version": VERSION, "entries": entries}, indent=1) + "\n")


def _is_replaceable(path: Path) -> bool:
    """Whether a file may be written over: it is a tuning file of this version, or a damaged one of kgen's."""
    if not path.is_file():
        return False
    if (document := _document(path)) is not None:
        return _is_ours(document)
    start = path.read_bytes()[:_START_BYTES]
    return not start.strip() or FORMAT.encode() in start or path.name in (SHIPPED_NAME, "tuning.json")
