"""Writes a bundle into a folder, so that the folder holds the old bundle or the new one at every moment.

The manifest is replaced in one step, but the shaders that it names cannot be, and the new ones have the old ones'
names. So when they differ, the manifest is replaced twice:

1. The new shaders are written under interim names, and then a manifest that uses those. The bundle is now the new one.
2. The new shaders take their proper names, and then the proper manifest follows.
3. The interim shaders are removed, with any that an earlier save left.

A JavaScript module holds its own shaders, so it is always whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from kgen import files
from kgen.codegen.manifest import FORMAT, Json, format_json
from kgen.codegen.spirv.module import is_own_spirv
from kgen.errors import CompileArgumentError, CompileError
from kgen.export import EXTENSIONS, HOSTS
from kgen.export.javascript import javascript_files

_GENERATED = re.compile(rb"^(\xef\xbb\xbf)?// (.*: g|G)enerated by kgen", re.MULTILINE)
"""The comment near the start of every shader's text and every module."""
_START_BYTES = 4096
"""How much of a file is searched for a sign that kgen wrote it."""


def digest_of(code: str | bytes) -> str:
    """The SHA-256 of a shader. That of text is the same with Windows' line ends, which Git may give it."""
    return hashlib.sha256(_encoded(code.replace("\r\n", "\n")) if isinstance(code, str) else code).hexdigest()


class BundleWriter:
    """One save of a bundle. Making it checks that the save may go ahead, and `write` then changes the folder."""

    def __init__(self, folder: Path, manifest: Json, shaders: Mapping[str, str | bytes], host: str | None) -> None:
        if host is not None and host not in HOSTS:
            raise CompileArgumentError(f"there is no host {host!r}", remedy=f"The hosts are: {', '.join(HOSTS)}.")
        self._folder, self._manifest, self._name = folder, manifest, manifest["name"]
        self._shaders = {file: _encoded(code) for file, code in shaders.items()}
        self._modules: dict[str, str] = {}
        self._old_modules: list[Path] = []
        if host:
            self._modules = javascript_files(manifest, shaders)
        elif manifest["target"] == "wgsl":
            # A module from an earlier save would go on running the old kernel. It is written again, or else removed.
            paths = (folder / f"{self._name}.js", folder / f"{self._name}.d.ts")
            self._old_modules = [path for path in paths if _is_own(path)]
            if self._old_modules:
                with contextlib.suppress(CompileError):
                    modules = javascript_files(manifest, shaders)
                    self._modules = {path.name: modules[path.name] for path in self._old_modules}
        self.paths = [folder / file for file in (*self._shaders, *self._modules, f"{self._name}.json")]
        for path in self.paths:
            if os.path.lexists(path) and not (_is_own(path) or _is_empty(path)):
                remedy = "Move it, or write to another folder."
                raise CompileError(f"{path} was not written by kgen, and would be replaced", remedy=remedy)

    def write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self._folder), files.drafts_in(self._folder) as drafts:
            # All is written before anything is replaced, so that a full disk changes nothing.
            contents = self._contents()
            for number, (_, content) in enumerate(contents):
                (drafts / str(number)).write_bytes(content)
            for number, (file, _) in enumerate(contents):
                files.publish(drafts / str(number), self._folder / file)
            for path in self._left_over():
                path.unlink(missing_ok=True)

    def _contents(self) -> list[tuple[str, bytes]]:
        """The files to write, in order, with the interim ones first if any are needed."""
        contents = []
        if any(_differs(self._folder / file, code) for file, code in self._shaders.items()):
            mark = f"saving-{os.urandom(4).hex()}"
            interim = {file: f"{Path(file).stem}.{mark}{Path(file).suffix}" for file in self._shaders}
            contents += [(interim[file], code) for file, code in self._shaders.items()]
            contents.append(self._manifest_file(_with_files_renamed(self._manifest, interim)))
        contents += self._shaders.items()
        contents += [(file, _encoded(text)) for file, text in self._modules.items()]
        return [*contents, self._manifest_file(self._manifest)]

    def _manifest_file(self, manifest: Json) -> tuple[str, bytes]:
        return f"{self._name}.json", _encoded(format_json(manifest) + "\n")

    def _left_over(self) -> list[Path]:
        """What kgen wrote under this name that the bundle no longer has. Shaders in other languages stay."""
        extension = EXTENSIONS[self._manifest["target"]]
        shader = re.compile(rf"{re.escape(self._name)}\.\d+\.({extension}|saving-[0-9a-f]+\.\w+)")
        shaders = [path for path in self._folder.iterdir() if shader.fullmatch(path.name)]
        return [path for path in (*shaders, *self._old_modules) if path not in self.paths and _is_own(path)]


def _encoded(content: str | bytes) -> bytes:
    # A docstring may hold a lone surrogate, which other languages' JSON parsers refuse.
    return content.encode(errors="replace") if isinstance(content, str) else content


def _differs(path: Path, content: bytes) -> bool:
    """Whether there is a file at `path`, with other content."""
    return path.is_file() and path.read_bytes() != content


def _with_files_renamed(manifest: Json, names: Mapping[str, str]) -> Json:
    def renamed(plan: Json) -> Json:
        return plan | {"dispatches": [entry | {"file": names[entry["file"]]} for entry in plan["dispatches"]]}

    digests = {names[file]: digest for file, digest in manifest["sha256"].items()}
    return renamed(manifest) | {"variants": [renamed(plan) for plan in manifest["variants"]], "sha256": digests}


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _is_own(path: Path) -> bool:
    """Whether a file shows that kgen wrote it. One that was cut short or reformatted since still does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if path.suffix == ".spv":
        return is_own_spirv(start)
    if path.suffix != ".json":
        return _GENERATED.search(start) is not None
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return f'"format": "{FORMAT}"'.encode() in start
    return isinstance(document, dict) and document.get("format") == FORMAT
