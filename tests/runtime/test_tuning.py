"""Tuning, mostly on a simulator whose clock the tests set."""

import dataclasses
import io
import json
import os
import sys
import threading

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.cli import main
from kgen.runtime.device import from_backend
from kgen.runtime.launch.tuning import records
from kgen.runtime.launch.tuning.choices import names_of
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support import SAMPLES
from tests.support.devices import open_device

X = np.random.default_rng(0).random((8, 512), np.float32)


def scale_rows(x, out):
    r, c = kg.axes(2)
    out[r, c] += x[r, c] / kg.sum(x[r, c], over=c)


def row_sums(x):
    r, c = kg.axes(2)
    return kg.sum(x[r, c], over=c).order(r)


class Clocked(SimulatorBackend):
    """Of the schedules that it meets, the third is the fastest. It skips the work of that numbered `broken`."""

    def __init__(self, broken=None):
        super().__init__(tensor_core_target())
        self.seen, self.broken, self.times = [], broken, []

    def number(self, pipeline):
        if pipeline.shader.name.startswith("_"):
            return -1
        self.seen += [pipeline.shader.notes] * (pipeline.shader.notes not in self.seen)
        return self.seen.index(pipeline.shader.notes)

    def launch(self, pipeline, *rest):
        if self.number(pipeline) != self.broken:
            super().launch(pipeline, *rest)

    def launch_timed(self, pipeline, *_):
        self.times += 0.0, {1: 3e-6, 2: 1e-6}.get(self.number(pipeline), 4e-6)

    def take_times(self):
        times, self.times = self.times, []
        return times


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_TUNING", str(tmp_path / "tuned.json"))
    return tmp_path / "tuned.json"


def taken(backend, tune=False):
    """The schedule that a new kernel runs with, after checking its result."""
    kernel = kg.kernel(row_sums, tune=tune)
    with from_backend(backend, pooled=True):
        np.testing.assert_allclose(kernel(X), X.sum(1), rtol=1e-5)
    (name,) = names_of(last_plan(kernel))
    return tuple(name.split("; "))


def test_the_fastest_is_taken_and_remembered(file):
    backend = Clocked()
    winner = taken(backend, tune=True)
    assert winner == backend.seen[2]
    (entry,) = json.loads(file.read_text())["entries"]
    assert (entry["schedules"], entry["seconds"], entry["default_seconds"]) == (["; ".join(winner)], 1e-6, 4e-6)
    for tune in False, True:
        later = Clocked()
        assert taken(later, tune) == winner and later.seen == [winner]
    assert os.listdir(file.parent) == [file.name]


def test_a_candidate_with_wrong_results_is_rejected():
    backend = Clocked(broken=2)
    assert taken(backend, tune=True) == backend.seen[1]


def test_the_budget_ends_the_search():
    backend = Clocked()
    assert [taken(backend, tune=1e-6)] == backend.seen


@pytest.mark.parametrize("resident", [False, True])
def test_a_tuned_call_updates_its_argument_once(resident):
    with from_backend(backend := Clocked(), pooled=True):
        kernel, whole = kg.kernel(scale_rows, tune=True), np.ones((9, 512), np.float32)
        whole = kg.asarray(whole) if resident else whole
        step, x = kg.capture(kernel) if resident else kernel, kg.asarray(X)
        step(x, whole[1:]), step(x, whole[1:])
        np.testing.assert_allclose(np.asarray(whole), 1 + np.vstack([0 * X[:1], 2 * X / X.sum(1)[:, None]]), rtol=1e-6)
    assert len(backend.seen) > 2


def test_a_call_that_faults_raises_and_leaves_no_entry(file):
    @kg.kernel(tune=True)
    def pick(x, ids):
        (i,) = kg.axes(1)
        return x[ids[i]].order(i)

    with from_backend(Clocked(), pooled=True), pytest.raises(kg.BoundsError):
        pick(X[0], np.array([512], np.int32))
    assert not file.exists()


def edited(**changes):
    return lambda document: json.dumps(document | {"entries": [document["entries"][0] | changes]})


@pytest.mark.parametrize(
    "damage",
    [
        edited(driver="another"),
        edited(device="another"),
        edited(digest="0" * 16),
        edited(shapes="f32[8/4, 1024/16]"),
        edited(schedules=["4096 threads"]),
        edited(schedules=[]),
        edited(schedules=[None]),
        edited(seconds="fast"),
        lambda document: edited(schedules=document["entries"][0]["schedules"] * 2)(document),
        lambda document: json.dumps(document | {"version": 2}),
        lambda document: json.dumps(document | {"entries": [7, None]}),
        lambda document: json.dumps(document)[:-9],
        lambda document: "[" * 100_000,
        lambda document: "null",
    ],
)
def test_a_stale_or_damaged_entry_is_ignored(file, damage, tuned_text):
    text, default, winner = tuned_text
    file.write_text(text)
    assert taken(Clocked()) == winner
    file.write_text(damage(json.loads(text)))
    assert taken(Clocked()) == default


@pytest.fixture(scope="module")
def tuned_text(tmp_path_factory):
    path, backend = tmp_path_factory.mktemp("tuning") / "tuned.json", Clocked()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGEN_TUNING", str(path))
        winner = taken(backend, tune=True)
    return path.read_text(), backend.seen[0], winner


def test_an_entry_outlives_a_change_of_ranking_but_not_of_limits(file, tuned_text, monkeypatch):
    from kgen.compiler import selection

    text, _, winner = tuned_text
    file.write_text(text)
    small = Clocked()
    small.target = dataclasses.replace(small.target, limits=dataclasses.replace(small.target.limits, max_threads=8))
    assert taken(small) != winner
    propose = selection.propose

    def reranked(*stage, every):
        listed = propose(*stage, every=every).schedules
        return [*listed[1:-1], listed[0], listed[-1]], []

    monkeypatch.setattr(selection, "propose", reranked)
    assert taken(Clocked()) == winner


def test_a_version_1_file_opens():
    entries = records.read(SAMPLES / "tuning_version_1.json")
    ((key, entry),) = entries.items()
    assert (key.kernel, key.shapes, key.profile) == ("softmax", "f32[512/16, 512/16]", "")
    assert entry.schedules[0].startswith("64 threads") and entry.seconds < entry.default_seconds


def test_storing_keeps_other_entries_and_other_files(file, monkeypatch):
    keys, entry = [records.Key(f"k{n}", *"ddrps") for n in range(8)], records.Entry(["s"], 1.0, 2.0)
    threads = [threading.Thread(target=records.store, args=(file, key, entry)) for key in keys]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(records.read(file)) == keys

    whole = file.read_text()
    for text in '{"format": "kgen-tuning", "version": 2}', "import kgen":
        file.write_text(text)
        with pytest.raises(OSError, match="no kgen-tuning file"):
            records.store(file, keys[0], entry)
        assert file.read_text() == text
    file.write_text(whole[:-20])
    records.store(file, keys[0], entry)

    monkeypatch.setattr(os, "fsync", lambda _: os.stat(file.parent / "missing"))
    with pytest.raises(OSError):
        records.store(file, keys[1], entry)
    assert list(records.read(file)) == keys[:1] and os.listdir(file.parent) == [file.name]


def test_a_terminal_shows_progress(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(records.log, "hasHandlers", lambda: False)
    monkeypatch.setenv("TERM", "xterm")
    taken(Clocked(), tune=True)
    assert "tuning row_sums: 2 tried, best 1.00 us, default 4.00 us" in terminal.getvalue()


@pytest.mark.parametrize("tune", ["yes", -1, float("nan")])
def test_a_bad_budget(tune):
    with pytest.raises(kg.CompileError, match="tune cannot be"):
        kg.kernel(tune=tune)


@pytest.mark.parametrize("api", ["wgpu", "vulkan"])
def test_the_command_writes_a_file_that_ships(api, tmp_path, capsys, monkeypatch):
    open_device(api)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = tmp_path / "rows.py"
    source.write_text(
        "import kgen as kg\n@kg.kernel(signature='f32[8, 64]')\ndef rows(x):\n"
        "    r, c = kg.axes(2)\n    return kg.sum(x[r, c], over=c).order(r)\n"
    )
    assert main(["explain", str(source), "--device", api]) == 0
    assert "with default schedules" in capsys.readouterr().out
    assert main(["tune", str(source), "--device", api, "--budget", "1.5", "-o", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "kgen-tuning.json" in out and "rejected" not in out
    assert main(["explain", str(source), "--device", api]) == 0
    assert "with tuned schedules" in capsys.readouterr().out
