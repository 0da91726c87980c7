"""Splits the weights and state that are larger than a device's buffers. Every binding of one lies within a part."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

from kgen.codegen.manifest import Json
from kgen.errors import DeviceError
from kgen.ir.types import DTYPES


class Part(NamedTuple):
    """A buffer that holds a tensor's bytes from `start` to `end`. Those of a weight may overlap."""

    start: int
    end: int


def split_weights(manifest: Json, most: int | None) -> tuple[Json, dict[str, list[Part]]]:
    """Splits each weight of over `most` bytes into flat parts.

    It gives a manifest in which those take the weight's place, and the parts of each weight.
    """
    sizes = {w["name"]: math.prod(w["shape"]) * DTYPES[w["dtype"]].itemsize for w in manifest.get("weights", ())}
    if most is None or max(sizes.values(), default=0) <= most:
        return manifest, {}
    manifest, page = copy.deepcopy(manifest), manifest["limits"]["max_binding_bytes"]
    plans = [manifest, *manifest["variants"]]
    plans += [plan["setup"] for plan in plans if "setup" in plan]
    bindings = [binding for plan in plans for dispatch in plan["dispatches"] for binding in dispatch["bindings"]]
    entries, found = [], {}
    for weight in manifest["weights"]:
        name, itemsize = weight["name"], DTYPES[weight["dtype"]].itemsize
        if sizes[name] <= most:
            entries.append(weight)
            continue
        own = [binding for binding in bindings if binding["tensor"] == name]
        pages = {Part(b["first_byte"], min(b["first_byte"] + page, sizes[name])) for b in own}
        parts = found[name] = _joined(sorted(each for each in pages if each.start < each.end), most, weight)
        for part in parts:
            entries.append(weight | {"name": _name_of(name, part), "shape": [(part.end - part.start) // itemsize]})
        for binding in own:
            part = [part for part in parts if part.start <= binding["first_byte"]][-1]
            binding.update(tensor=_name_of(name, part), first_byte=binding["first_byte"] - part.start)
    return manifest | {"weights": entries}, found


def _joined(pages: list[Part], most: int, weight: Json) -> list[Part]:
    """Gives the fewest parts that hold the pages, which are in order. A byte of state must be in only one."""
    parts: list[Part] = []
    for page in pages:
        if parts and page.end - parts[-1].start <= most:
            parts[-1] = Part(parts[-1].start, page.end)
        elif page.end - page.start > most or (weight["role"] == "state" and parts and page.start < parts[-1].end):
            raise DeviceError(f"{weight['name']} cannot be split into the device's buffers of {most} bytes")
        else:
            parts.append(page)
    return parts


def _name_of(weight: str, part: Part) -> str:
    return f"<{weight} from {part.start}>"
