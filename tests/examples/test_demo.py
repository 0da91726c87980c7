"""`make demo` runs as a script, names its device, and fails on a wrong result."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kgen as kg
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.discovery import _reason
from tests.support.devices import IMPORT_PATH

ROOT = Path(__file__).parents[2]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("demo")


def test_the_script_reports_the_device_the_errors_and_the_speeds(tmp_path):
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH}
    command = [sys.executable, ROOT / "examples/demo.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    device, reason = kg.best_device()
    assert done.stdout.startswith(f"Device: {device.name}\nWhy:    {reason}\n")
    rows = [line.split() for line in done.stdout.splitlines() if line.endswith(("B/s", "FLOP/s"))]
    assert {row[0] for row in rows} == {"saxpy", "softmax", "matmul", "conv2d", "attention"}
    assert all(float(row[-7]) < 3e-3 and float(row[-2]) > 0 for row in rows)


@pytest.mark.parametrize(("kind", "large"), [("discrete", True), ("integrated", True), ("cpu", False)])
def test_only_hardware_gets_the_large_sizes(demo, monkeypatch, kind, large):
    reason = _reason(Adapter("wgpu", 0, "Card", kind, "driver"), [])
    asked = []
    monkeypatch.setattr(kg, "best_device", lambda: (kg.device("cpu"), reason))
    monkeypatch.setattr(demo, "cases", lambda large: asked.append(large) or [])
    assert demo.main() == 0
    assert asked == [large]


def test_a_wrong_result_fails(demo, monkeypatch, capsys):
    case = next(demo.cases(large=False))
    scales = iter([2.5])
    drifting = case._replace(kernel=lambda _, x, y: case.kernel(next(scales, 2.6), x, y))
    monkeypatch.setattr(kg, "best_device", lambda: (kg.device("cpu"), "no GPU driver was found"))
    monkeypatch.setattr(demo, "cases", lambda large: [drifting])
    assert demo.main() == 1
    assert case.label in capsys.readouterr().err
