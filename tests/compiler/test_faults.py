"""A fault of kgen's own is an `InternalError` at the user's line, in the steps around the kernel compiler too."""

import numpy as np
import pytest

import kgen as kg
from kgen.codegen import wgsl
from kgen.compiler import graph
from kgen.compiler.gradients import winners

pytestmark = pytest.mark.usefixtures("on_the_oracle")


def broken(*_):
    raise KeyError("missing")


def square(x):
    return x[0] * x[0]


def test_a_fault_in_a_printer(monkeypatch):
    monkeypatch.setattr(wgsl, "_WgslPrinter", broken)
    with pytest.raises(kg.InternalError, match="KeyError") as caught:
        kg.compile(kg.kernel(square), "f32[N]")
    assert caught.value.at.file.endswith("test_faults.py")


def test_a_fault_in_the_choice_of_winning_stores(monkeypatch):
    monkeypatch.setattr(winners, "_contested_stores", broken)
    with pytest.raises(kg.InternalError, match="KeyError") as caught:
        kg.kernel(square)(kg.asarray(np.ones(1, np.float32), requires_grad=True))
    assert caught.value.at.file.endswith("test_faults.py")


def test_after_a_fault_in_fusing_the_calls_run_one_by_one(monkeypatch):
    monkeypatch.setattr(graph, "fuse", broken)
    doubled = kg.capture(lambda x: (x * 2).sum())
    with pytest.warns(kg.PerformanceWarning, match="KeyError"):
        assert [doubled(kg.asarray([1.0, 2.0])).item() for _ in range(3)] == [6, 6, 6]
