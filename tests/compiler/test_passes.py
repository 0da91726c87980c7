"""The pipeline of planning passes: what it shows of them, and what becomes of their faults."""

import re
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from kgen.cli import main
from kgen.compiler import pipeline
from kgen.ir.index import variable
from kgen.ir.nodes import walk
from kgen.ir.target import PROFILES
from tests.programs.devices import open_device
from tests.support.plans import plan_of


@kg.kernel
def total(x):
    (i,) = kg.axes(1)
    return kg.sum(x[i], over=i)


@kg.kernel
def smooth(x, rounds):
    i = kg.arange(x.shape[0])
    for _ in range(rounds):
        x[i] = x.get(i - 1, fill=0) + x.get(i + 1, fill=0)


def test_a_split_scan_gives_a_loop_its_bounds():
    @kg.kernel
    def expand(counts, out):
        (i,) = kg.axes(1)
        end = kg.cumsum(counts[i], over=i).order(i)
        for j in range(end[i] - counts[i], end[i]):
            out[j] = i

    counts = np.arange(20000, dtype=np.int32) % 3
    out = np.zeros(counts.sum(), np.int32)
    with open_device("tensor-cores"):
        expand(counts, out)
    np.testing.assert_array_equal(out, np.repeat(np.arange(20000), counts))


def test_a_choice_that_a_later_pass_reverses_is_not_reported():
    @kg.kernel
    def shares(x):
        (i,) = kg.axes(1)
        whole = kg.sum(x[i], over=i)
        return (x[i] / whole).order(i)

    plan = plan_of(shares, "f32[1048576]", PROFILES["webgpu"])
    assert any(tensor.name.startswith("whole#") for tensor in plan.tensors)
    assert not [remark.message for remark in plan.choices if "computed wherever it is used" in remark.message]


def test_the_ir_is_printed_after_each_pass(capsys):
    assert main(["compile", __file__, "--kernel", "total", "--signature", "f32[1000000]", "--emit", "passes"]) == 0
    text = capsys.readouterr().out
    before, after = text.split("# total, after split_long\n", 1)
    assert "# total, after place_loops: no change" in before
    assert "length=4096" in after and "length=" not in before


def test_a_fault_in_a_pass_is_an_internal_error_at_the_kernel(monkeypatch):
    monkeypatch.setattr(pipeline, "cut_chains", lambda state: {}["part"])
    with pytest.raises(kg.InternalError, match=r"(?s)KeyError: 'part'.*def total.*report") as caught:
        plan_of(total, "f32[8]", PROFILES["webgpu"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_only_a_shortage_of_bindings_is_planned_again(monkeypatch):
    tries = []

    def refuse(state):
        tries.append(state.sectioned)
        raise kg.DeviceError("some other lack")

    monkeypatch.setattr(pipeline, "cut_chains", refuse)
    with pytest.raises(kg.DeviceError, match="some other lack"):
        plan_of(total, "f32[8]", PROFILES["webgpu"])
    assert tries == [False]


@pytest.mark.parametrize(
    ("kernel", "signature", "op", "attrs", "rule"),
    [
        (smooth, "f32[64], i32", "repeat", {"step": 0}, "its step is 0"),
        (smooth, "f32[64], i32", "repeat", {"counter": None}, "counter cannot be None"),
        (smooth, "f32[64], i32", "repeat", {"stop": variable("lost")}, "lost is no extent"),
        (total, "f32[1000000]", "span", {"length": 0}, "a window has a length"),
    ],
)
def test_the_verifier_knows_the_planners_ops(monkeypatch, kernel, signature, op, attrs, rule):
    form_stages = pipeline.form_stages

    def spoil(state):
        stages = form_stages(state)
        next(node for node in walk(state.body) if node.op == op).attrs.update(attrs)
        return stages

    monkeypatch.setattr(pipeline, "form_stages", spoil)
    with pytest.raises(kg.CompileError, match=rule):
        plan_of(kernel, signature, PROFILES["webgpu"])


def test_the_manual_lists_the_passes_in_order():
    manual = (Path(__file__).parents[2] / "docs/compiler.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(\w+)` \|", manual.partition("## Planning")[2].partition("\n## ")[0], re.MULTILINE)
    ran = []
    with pipeline.observing(lambda name, _: ran.append(name)):
        plan_of(total, "f32[8]", PROFILES["webgpu"])
    assert listed == [*ran, "join_phases", "share_loop_rows", "fit_bindings"]
