"""`kgen.testing` and `kgen check` pass right kernels, and give a small program that shows a wrong one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from kgen.cli import main
from kgen.ir.target import PROFILES
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend
from kgen.testing import Mismatch, check, compare, sample
from tests.support.devices import open_device

OP = """
import numpy as np
import kgen as kg

@kg.kernel(signature="f32[R, C]")
def row_sums(x, *, scale=1.0):
    r, c = kg.axes(2)
    return (scale * kg.sum(x[r, c], over=c)).order(r)

@kg.kernel
def last_chunk(x):
    total = 0.0
    for j in kg.tiles(x.shape[0]):
        total = kg.sum(x[j], over=j)
    return total

def right(x, *, scale=1.0):
    return scale * x.sum(1)

def wrong(x, *, scale=1.0):
    return scale * x[:, :20].sum(1)

def broken(x):
    return x.nothing
"""


@kg.kernel
def matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[k, n], over=k).order(m, n)


@kg.kernel
def root_in_place(x):
    (i,) = kg.axes(1)
    x[i] = kg.sqrt(x[i])


@pytest.fixture
def op(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path))
    path = tmp_path / "my op.py"
    path.write_text(OP)
    return str(path)


def run_script(path):
    command = [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv[1])", str(path)]
    return subprocess.run(command, cwd=Path(kg.__file__).parents[1], capture_output=True, text=True).stderr


def test_a_right_kernel_passes_on_a_device():
    report = check(matmul, reference=np.matmul, device=open_device("wgpu"), examples=6)
    assert report.compared >= 4
    assert report.refused == 0, "the two extents of k are drawn as one"


@pytest.mark.parametrize("signature", ["f16[M, K], f16[K, 5]", "i8[M, K], i8[K, N]", "bf16[N, N], bf16[N, N]"])
def test_other_types(signature):
    def reference(a, b):
        return a @ b if a.dtype.kind == "f" else a.astype(np.int32) @ b

    assert check(matmul, signature, reference=reference, device="cpu", examples=15).compared > 8


def test_a_device_that_is_wrong_is_found():
    class Flipping(SimulatorBackend):
        def read(self, buffer, offset, out):
            super().read(buffer, offset, out)
            out[18:19] ^= 1

    with pytest.raises(Mismatch, match=r"on simulator.*but .* on the oracle; 1 of [5-9] elements"):
        check(root_in_place, prepare=lambda x: (np.abs(x),), device=from_backend(Flipping(PROFILES["webgpu"])))


def test_other_schedules_are_tried():
    built = set()

    class Watching(SimulatorBackend):
        def build(self, shader):
            built.add(shader.notes)
            return super().build(shader)

    device = from_backend(Watching(PROFILES["webgpu"]))
    for schedule in range(3):
        compare(matmul, [sample("f32", (40, 20)), sample("f32", (20, 40))], device=device, schedule=schedule)
    assert len(built) == 3


def test_arguments_that_change_are_compared(tmp_path):
    def reference(x):
        x[:] = np.sqrt(x)

    assert check(root_in_place, reference=reference, device="cpu", examples=20).compared > 10
    with pytest.raises(Mismatch, match=r"x at .* on the oracle, but .* on the reference") as caught:
        check(root_in_place, reference=lambda x: np.copyto(x, np.abs(x)), device="cpu")
    (tmp_path / "again.py").write_text(caught.value.script)
    assert caught.value.message in run_script(tmp_path / "again.py")


def test_a_local_kernel_is_written_into_the_script(tmp_path):
    offset = 2

    @kg.kernel
    def shift(x, *, dtype):
        (i,) = kg.axes(1)
        return (x[i] + offset + (i > 99)).astype(dtype).order(i)

    with pytest.raises(Mismatch, match="1 of 101 elements") as caught:
        check(shift, "i32[N]", constants={"dtype": kg.i32}, reference=lambda x, dtype: x + 2, device="cpu")
    assert "sample(kg.i32, (101,)" in caught.value.script
    (tmp_path / "again.py").write_text(caught.value.script)
    assert caught.value.message in run_script(tmp_path / "again.py")


def test_rounding_that_the_formula_amplifies_is_no_mismatch():
    @kg.kernel
    def cancelling(x):
        (i,) = kg.axes(1)
        return (1 / (x[i] * x[i] - 0.01)).order(i)

    x = np.array([0.100001, 1, 2], np.float32)
    compare(cancelling, [x], reference=lambda x: 1 / (x * x - 0.01), device="cpu")
    with pytest.raises(Mismatch, match=r"at \[1\]"):
        compare(cancelling, [x], reference=lambda x: 1 / (x * x - 0.01) + 1e-3, device="cpu")


@pytest.mark.parametrize("reference", [lambda a, b: a @ b * np.nan, lambda a, b: (a @ b)[0], lambda a, b: None])
def test_nan_shape_and_count_are_compared(reference):
    with pytest.raises(Mismatch):
        compare(matmul, [sample("f32", (2, 2))] * 2, reference=reference, device="cpu")


def test_nothing_compared_is_no_pass():
    with pytest.raises(kg.ShapeError, match="random calls were refused"):
        check(matmul, "f32[M, 3], f32[4, N]", device="cpu", examples=3)


def test_the_command_passes(op, capsys):
    arguments = ["--kernel", "row_sums", "--reference", "right", "--set", "scale=3.0", "--device", "cpu"]
    assert main(["check", op, *arguments]) == 0
    assert "calls agree on cpu" in capsys.readouterr().out


def test_the_command_shrinks_and_writes_a_program_that_runs(op, tmp_path, capsys):
    arguments = ["--kernel", "row_sums", "--reference", "wrong", "--device", "cpu", "-o", str(tmp_path)]
    assert main(["check", op, *arguments]) == 1
    message = capsys.readouterr().out.splitlines()[1]
    assert message == "row_sums: the result at [0] is 84 on the oracle, but 77 on the reference; 1 of 1 elements differ"
    script = tmp_path / "row_sums_counterexample.py"
    assert message in run_script(script)
    assert main(["check", op, *arguments]) == 1
    script.write_text("mine = 1")
    assert main(["check", op, *arguments]) == 2 and script.read_text() == "mine = 1"


def test_the_command_finds_a_result_that_depends_on_chunks(op, capsys):
    assert main(["check", op, "--device", "cpu", "--examples", "10"]) == 1
    shown = capsys.readouterr().out
    assert "row_sums: " in shown
    assert "the same result at every chunk size" in shown
    assert "np.array([1.0, 2.0], np.float32)" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--reference", "right"], 2, "needs --kernel"),
        (["--kernel", "row_sums", "--reference", "none"], 2, "has no function none"),
        (["--examples", "0"], 2, "at least 1"),
        (["--kernel", "row_sums", "--signature", "f32[N], f32"], 1, "lists 2 arguments"),
        (["--kernel", "row_sums", "--reference", "broken"], 1, "x.nothing"),
    ],
)
def test_the_command_refuses_clearly(op, capsys, arguments, status, text):
    assert main(["check", op, "--device", "cpu", *arguments]) == status
    shown = capsys.readouterr().err
    assert text in shown
    assert "kgen/testing" not in shown
