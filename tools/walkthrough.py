"""Refreshes the dumps in docs/walkthrough.md, by compiling the kernel that the page itself shows.

    python tools/walkthrough.py

A dump is the fenced block after a line such as `<!-- dump: schedules -->`. The prose around it is not touched, so read
it again if a dump has changed.
"""

import contextlib
import io
import re
import runpy
import tempfile
from pathlib import Path

import kgen as kg
from kgen.cli import main

PAGE = Path(__file__).resolve().parents[1] / "docs" / "walkthrough.md"
FILE, KERNEL, SIGNATURE = "unit.py", "unit_vector", "f32[1048576]"
_DUMP = re.compile(r"^(?P<opening><!-- dump: (?P<name>[\w ]+) -->\n```\w*\n).*?^```$", re.MULTILINE | re.DOTALL)


def _emitted(what: str) -> str:
    """What `kgen compile --emit WHAT` prints for the kernel."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["compile", FILE, "--signature", SIGNATURE, "--emit", what])
    if status:
        raise RuntimeError(f"kgen compile --emit {what} failed on the kernel of {PAGE.name}")
    return output.getvalue()


def _pass_dumps() -> dict[str, str]:
    """The function that planning starts from, and its body after each pass that changes it in the first draft."""
    first_draft = _emitted("passes").partition(f"# {KERNEL}, after form_stages")[0]
    sections = [section.partition("\n") for section in first_draft.split(f"# {KERNEL}, after ")[1:]]
    (_, _, start), *changes = [section for section in sections if not section[0].endswith("no change")]
    dumps = {"tensor IR": start}
    for name, _, function in changes:
        dumps[f"after {name}"] = function[function.index("{\n") :]
    return dumps


def dumps(source: str) -> dict[str, str]:
    """Every dump of the kernel in `source`, by name."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path(FILE).write_text(source, encoding="utf-8")
        program = kg.compile(runpy.run_path(FILE)[KERNEL], SIGNATURE)
        *_, last_shader = _emitted("ir").split("kgen ir 1\n")
        plan = program._bundle.plans[0]
        bound = [", ".join(binding.tensor for binding in dispatch.bindings) for dispatch in plan.dispatches()]
        grids = [f"{dispatch.grid[0]} x {dispatch.grid[1]}" for dispatch in plan.dispatches()]
        launches = zip(program.dispatches, grids, bound, strict=True)
        return _pass_dumps() | {
            "schedules": _emitted("schedule"),
            "thread IR": f"kgen ir 1\n{last_shader}",
            "scaling shader": program.dispatches[-1].code,
            "summing shader": program.dispatches[0].code,
            "plan": "\n".join(f"{each.file}: {grid} workgroups, with {tensors}" for each, grid, tensors in launches),
        }


def refreshed(page: str) -> str:
    """The text of the page with current dumps. It must have a place for every dump, so that it skips no pass."""
    current = dumps(page.partition("```python\n")[2].partition("```")[0])
    shown = {match["name"] for match in _DUMP.finditer(page)}
    if shown != current.keys():
        missing, stale = sorted(current.keys() - shown), sorted(shown - current.keys())
        raise ValueError(f"{PAGE.name} needs a section for each of {missing}, and has one too many for each of {stale}")
    return _DUMP.sub(lambda match: f"{match['opening']}{current[match['name']].strip()}\n```", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
