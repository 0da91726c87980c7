"""Writes a bundle into a folder, so that the folder holds the old bundle or the new one at every moment.

The manifest is replaced in one step, but the shaders that it names cannot be, and the new ones have the old ones'
names. So when they differ, the manifest is replaced twice:

1. The new shaders are written under interim names, and then a manifest that uses those. The bundle is now the new one.
2. The new shaders take their proper names, and then the proper manifest follows.
3. The interim shaders are removed, with any that an earlier save left.

The weights file is replaced in the same way as the shaders. A JavaScript module holds its own shaders but names that
file, so it is replaced twice, like the manifest.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from kgen import files
from kgen.arrays.array import Array
from kgen.arrays.conversion import Host
from kgen.codegen.manifest import FORMAT, Json, format_json
from kgen.codegen.spirv.module import is_own_spirv
from kgen.errors import CompileArgumentError, CompileError
from kgen.export import EXTENSIONS, HOSTS
from kgen.export.javascript import javascript_files
from kgen.export.weights_file import ID_KEY, read_back, write_weights

_GENERATED = re.compile(rb"(\xef\xbb\xbf)?((//.*|#version.*|\r?)\n)*// (.*: g|G)enerated by kgen")
"""The comment that starts every shader's text and every module. After code, it only shows that one was pasted in."""
_START_BYTES = 4096
"""How much of a file is searched for a sign that kgen wrote it."""


def digest_of(code: str | bytes) -> str:
    """The SHA-256 of a shader. That of text is the same with Windows' line ends, which Git may give it."""
    return hashlib.sha256(_encoded(code.replace("\r\n", "\n")) if isinstance(code, str) else code).hexdigest()


class BundleWriter:
    """One save of a bundle. Making it checks that the save may go ahead, and `write` then changes the folder."""

    def __init__(
        self,
        folder: Path,
        manifest: Json,
        shaders: Mapping[str, str | bytes],
        weights: Mapping[str, Array],
        host: str | None,
    ) -> None:
        """A manifest with weights gains its `weights_file` here, since their id is that of their values now."""
        if host is not None and host not in HOSTS:
            raise CompileArgumentError(f"there is no host {host!r}", remedy=f"The hosts are: {', '.join(HOSTS)}.")
        self._folder, self._manifest, self._name = folder, manifest, manifest["name"]
        self._codes, self._shaders = shaders, {file: _encoded(code) for file, code in shaders.items()}
        self._weights_file = f"{self._name}.safetensors"
        self._weights: dict[str, Host] = {}
        if manifest.get("weights"):
            self._weights, identity = read_back(manifest, weights)
            manifest["weights_file"] = {"name": self._weights_file, "id": identity}
        self._members = [*self._shaders, self._weights_file] if self._weights else list(self._shaders)
        """The files that the manifest names."""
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
        self.paths = [folder / file for file in (*self._members, *self._modules, f"{self._name}.json")]
        for path in self.paths:
            if os.path.lexists(path) and not (_is_own(path) or _is_empty(path)):
                remedy = "Move it, or write to another folder."
                raise CompileError(f"{path} was not written by kgen, and would be replaced", remedy=remedy)

    def write(self) -> None:
        """Writes the bundle's files, and removes what an earlier save left under its name."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self._folder), files.drafts_in(self._folder) as drafts:
            # All is written before anything is replaced, so that a full disk changes nothing.
            weights, steps = drafts / "weights", []
            if self._weights:
                write_weights(weights, self._weights, self._manifest["weights_file"]["id"])
            for number, (file, content) in enumerate(self._contents()):
                steps.append((drafts / str(number), self._folder / file))
                if content is None:
                    _duplicate(weights, drafts / str(number))
                else:
                    (drafts / str(number)).write_bytes(content)
            for draft, path in steps:
                files.publish(draft, path)
            for path in self._left_over():
                path.unlink(missing_ok=True)

    def _contents(self) -> list[tuple[str, bytes | None]]:
        """The files to write, in order, with the interim ones first if any are needed. None stands for the weights."""
        contents: list[tuple[str, bytes | None]] = []
        replaces_weights = bool(self._weights) and (self._folder / self._weights_file).exists()
        if replaces_weights or any(_differs(self._folder / file, code) for file, code in self._shaders.items()):
            mark = f"saving-{os.urandom(4).hex()}"
            interim = {file: f"{Path(file).stem}.{mark}{Path(file).suffix}" for file in self._members}
            contents += [(interim[file], self._shaders.get(file)) for file in self._members]
            manifest = _with_files_renamed(self._manifest, interim)
            if self._weights and self._modules:
                modules = javascript_files(manifest, {interim[file]: code for file, code in self._codes.items()})
                contents += [(file, _encoded(modules[file])) for file in self._modules]
            contents.append(self._manifest_file(manifest))
        contents += [(file, self._shaders.get(file)) for file in self._members]
        contents += [(file, _encoded(text)) for file, text in self._modules.items()]
        return [*contents, self._manifest_file(self._manifest)]

    def _manifest_file(self, manifest: Json) -> tuple[str, bytes]:
        return f"{self._name}.json", _encoded(format_json(manifest) + "\n")

    def _left_over(self) -> list[Path]:
        """Gives the files that kgen wrote under this name and the bundle no longer has.

        Other languages' shaders stay.
        """
        extension = EXTENSIONS[self._manifest["target"]]
        ending = rf"\d+\.{extension}|safetensors|(\d+\.)?saving-[0-9a-f]+\.\w+"
        member = re.compile(rf"{re.escape(self._name)}\.({ending})")
        members = [path for path in self._folder.iterdir() if member.fullmatch(path.name)]
        return [path for path in (*members, *self._old_modules) if path not in self.paths and _is_own(path)]


def _encoded(content: str | bytes) -> bytes:
    # A docstring may hold a lone surrogate, which other languages' JSON parsers refuse.
    return content.encode(errors="replace") if isinstance(content, str) else content


def _duplicate(source: Path, copy: Path) -> None:
    """Gives a file a second name, or copies it where the file system cannot."""
    try:
        os.link(source, copy)
    except OSError:
        shutil.copyfile(source, copy)


def _differs(path: Path, content: bytes) -> bool:
    """Whether there is a file at `path`, with other content."""
    return path.is_file() and path.read_bytes() != content


def _with_files_renamed(manifest: Json, names: Mapping[str, str]) -> Json:
    """Gives a copy of a manifest in which each file has the name that `names` gives it."""

    def renamed(plan: Json) -> Json:
        plan = plan | {"dispatches": [entry | {"file": names[entry["file"]]} for entry in plan["dispatches"]]}
        return plan | {"setup": renamed(plan["setup"])} if "setup" in plan else plan

    if weights := manifest.get("weights_file"):
        manifest = manifest | {"weights_file": weights | {"name": names[weights["name"]]}}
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
    if path.suffix == ".safetensors":
        return f'"__metadata__":{{"{ID_KEY}":'.encode() in start
    if path.suffix != ".json":
        return _GENERATED.match(start) is not None
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return f'"format": "{FORMAT}"'.encode() in start
    return isinstance(document, dict) and document.get("format") == FORMAT
