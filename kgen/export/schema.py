"""Checks a manifest against its JSON Schema. It knows only the keywords that this schema uses."""

import functools
import json
import re
import reprlib
from collections.abc import Iterator
from importlib import resources

from kgen.codegen.manifest import Json

_TYPES = {
    dict: {"object"}, list: {"array"}, str: {"string"}, int: {"integer", "number"}, float: {"number"},
    bool: {"boolean"}, type(None): {"null"},
}  # fmt: skip


@functools.cache
def schema() -> Json:
    return json.loads(resources.files("kgen.export").joinpath("manifest.schema.json").read_bytes())


def first_problem(manifest: Json) -> str | None:
    """Says where a manifest first breaks the schema, or gives None."""
    return next(_problems(manifest, schema(), "manifest"), None)


def _problems(value: Json, rules: Json, place: str) -> Iterator[str]:
    """Yields a message for each of the schema's `rules` that a value breaks. `place` is the path to it."""

    def wrong(wanted: str) -> str:
        return f"{place} is {reprlib.repr(value)}, and must be {wanted}"

    types = [rules["type"]] if isinstance(rules.get("type"), str) else rules.get("type")
    if types and _TYPES[type(value)].isdisjoint(types):
        yield wrong(f"of type {' or '.join(types)}")
    if "enum" in rules and not any(type(value) is type(option) and value == option for option in rules["enum"]):
        yield wrong(f"one of {', '.join(map(str, rules['enum']))}")
    if type(value) is int and not rules.get("minimum", value) <= value <= rules.get("maximum", value):
        yield wrong(f"at least {rules['minimum']}" if value < rules["minimum"] else f"at most {rules['maximum']}")
    if isinstance(value, str) and "pattern" in rules and not re.fullmatch(rules["pattern"], value):
        yield wrong("a plain file name")
    if isinstance(value, dict):
        yield from (f"{place} lacks {key}" for key in rules.get("required", ()) if key not in value)
        for key, item in value.items():
            if inner := rules.get("properties", {}).get(key, rules.get("additionalProperties")):
                yield from _problems(item, inner, f"{place}.{key}")
    if isinstance(value, list):
        if not rules.get("minItems", 0) <= len(value) <= rules.get("maxItems", len(value)):
            yield f"{place} has the wrong number of items"
        first = rules.get("prefixItems", ())
        for n, item in enumerate(value):
            if inner := first[n] if n < len(first) else rules.get("items"):
                yield from _problems(item, inner, f"{place}[{n}]")
    if "$ref" in rules:
        yield from _problems(value, schema()["$defs"][rules["$ref"].rpartition("/")[2]], place)
    if "if" in rules:
        branch = "else" if any(_problems(value, rules["if"], place)) else "then"
        yield from _problems(value, rules.get(branch, {}), place)
