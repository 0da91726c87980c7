"""docs/api.md is what the docstrings give, and has every public name."""

import re
from pathlib import Path

import pytest

import kgen as kg
from tools import api_reference

CLASSES_OF_RESULTS = {
    "kgen.capture(...)": "Captured",
    "kgen.compile(...).dispatches[0]": "CompiledDispatch",
    "kgen.load_program(...)": "LoadedProgram",
    "kgen.profile()": "Profile",
    "kgen.f32.": "DType.",
}


def test_the_page_is_current():
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page()
    assert is_current, "Run: python tools/api_reference.py"


def names_on_the_page():
    text = api_reference.PAGE.read_text(encoding="utf-8")
    names = {"ops.random", *re.findall(r"`(kg\.\w+)`", text.partition("work anywhere:")[2].partition("\n")[0])}
    for entry in text.split("\n### ")[1:]:
        label = entry.partition("\n")[0].removeprefix("class ")
        names |= {label, *(f"{label}.{member}" for member in re.findall(r"^- `\.(\w+)", entry, re.MULTILINE))}
    return names


def test_it_has_every_public_name_and_member():
    """An attribute is on the page only if a docstring follows it."""
    text = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8")
    for result, kind in CLASSES_OF_RESULTS.items():
        text = re.sub(rf"(?m)^{re.escape(result)}(?=\.?\w)", kind, text)
    text = re.sub(r"(?m)^kgen\.(?=(ops|nn|optim|data|testing)\.)", "", text).replace("kgen.", "kg.")
    assert set(re.findall(r"(?m)^[\w.]+", text)) - names_on_the_page() == set()


@pytest.mark.parametrize(
    ("thing", "label"),
    [(kg.ops.relu, "ops.relu"), (kg.nn.Linear, "nn.Linear"), (kg.nn.Linear.forward, "nn.Linear.forward")],
)
def test_a_missing_docstring_is_refused(thing, label, monkeypatch):
    monkeypatch.setattr(thing, "__doc__", None)
    with pytest.raises(api_reference.MissingDocstring, match=f"^{label} has no docstring"):
        api_reference.page()
