"""Compiling ahead of time: `kg.compile`, the manifest and the command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kgen as kg
from kgen.cli import device_check, main
from kgen.ir.machines import MACHINES
from tests.support import judges
from tests.support.devices import open_device

ROOT = Path(__file__).parents[2]
SOURCE = """\
import kgen as kg
from neighbour import twice

print("loading")

@kg.kernel
def scale(x, by, *, negate=False):
    (i,) = kg.axes(1)
    return ((-by if negate else by) * twice(x[i])).order(i)

@kg.kernel(signature="f32[M, K], f32[K, 8]")
def matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[k, n], over=k).order(m, n)

if __name__ == "__main__":
    raise RuntimeError("the script ran")
"""


@kg.kernel(signature="i32[N], i32[M], i32")
def smear(x, ids, rounds):
    """A gather, then a loop of dispatches, then a sum."""
    (i,) = kg.axes(1)
    y = x[ids[i]].order(i)
    for t in range(rounds):
        y[i] = y.get(i - 1, fill=0) + y[i] + t
    return y, kg.sum(y[i], over=i)


@kg.kernel
def add(x, y):
    (i,) = kg.axes(1)
    return (x[i] + y[i]).order(i)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with op.py, and gives its status, output and error output."""
    folder = tmp_path / "my kernels"
    folder.mkdir()
    (folder / "op.py").write_text(SOURCE)
    (folder / "neighbour.py").write_text("def twice(v):\n    return 2 * v\n")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        for name in "op", "neighbour":
            sys.modules.pop(name, None)
        return status, *capsys.readouterr()

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_with_no_flags_it_prints_every_kernel(command):
    status, out, err = command("compile", "op.py")
    assert status == 0 and err == "loading\n" and "loading" not in out
    assert "scale.0.wgsl" in out and "matmul.0.wgsl" in out and out.count("@compute") >= 2


@pytest.mark.parametrize(
    ("target", "file", "mark"),
    [("wgsl", "wgsl", b"@compute"), ("glsl", "comp", b"#version"), ("spirv", "spv", b"\x03\x02\x23\x07")],
)
def test_files_for_each_target(command, target, file, mark):
    flags = "--kernel", "scale", "--signature", " Float16[ n ], f32", "--set", "negate=True", "--target", target
    assert command("compile", "op.py", *flags, "-o", "out/deep")[:2] == (0, "")
    files = contents("out/deep")
    assert set(files) == {"scale.json", f"scale.0.{file}"} and mark in files[f"scale.0.{file}"]
    manifest = json.loads(files["scale.json"])
    assert (manifest["version"], manifest["signature"], manifest["constants"]) == (1, "f16[n], f32", {"negate": "True"})


@pytest.mark.parametrize("target", ["msl", "hlsl"])
def test_the_manifest_names_the_entry_point_that_naga_writes(target):
    judges.require("naga")
    program = kg.compile(add, target=target)
    assert f"void {program.manifest['dispatches'][0]['entry_point']}(" in program.dispatches[0].code


def test_emit(command):
    assert command("compile", "op.py", "--emit", "schedule")[1].startswith("scale.0.wgsl: ")
    status, out, _ = command("compile", "op.py", "--kernel", "matmul", "--emit", "ir")
    assert status == 0 and "reduce" in out and "@compute" not in out


def test_output_is_the_same_in_every_process_and_place(command):
    assert command("compile", "op.py", "-o", "first")[0] == 0
    arguments = [sys.executable, "-m", "kgen", "compile", Path("op.py").resolve(), "-o", Path("second").resolve()]
    subprocess.run(arguments, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True, capture_output=True)
    assert contents("first") == contents("second")


def test_a_failed_compile_leaves_earlier_files_whole(command):
    command("compile", "op.py", "-o", "out")
    before = contents("out")
    Path("op.py").write_text(SOURCE.replace("-by", "-2 * by").replace("order(m, n)", "order(m)"))
    status, _, err = command("compile", "op.py", "--set", "negate=True", "-o", "out")
    assert status == 1 and "op.py:14" in err and "Traceback" not in err
    assert contents("out") == before


def test_saving_removes_the_shaders_of_an_older_version(tmp_path):
    kg.compile(smear, name="k").save(tmp_path)
    assert len(contents(tmp_path)) > 2
    kg.compile(add, name="k").save(tmp_path)
    assert set(contents(tmp_path)) == {"k.json", "k.0.wgsl"}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("", "required"),
        ("compile missing.py", "cannot read missing.py"),
        ("compile .", "cannot read ."),
        ("compile op.py --target cuda", "invalid choice"),
        ("compile op.py --kernel other", "it has scale, matmul"),
        ("compile op.py --signature f32", "needs --kernel"),
        ("compile op.py --kernel scale --signature f32[", "ends too soon"),
        ("compile op.py --set negate", "NAME=VALUE"),
        ("compile op.py --set negate=Flase", "Flase is no Python literal"),
        ("compile op.py --set other=1", "no constant other"),
        ("compile op.py --features fast", "no feature fast"),
        ("compile op.py --target spirv", "add -o"),
        ("compile op.py -o op.py", "cannot write to op.py"),
    ],
)
def test_wrong_usage_is_status_2(command, arguments, text):
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "") and text in err


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("def f(:\n", "SyntaxError"),
        ("import no_such_module\n", "line 1"),
        ("raise SystemExit(0)\n", "exits when it is imported"),
        ("x = 1\n", "has no kernel"),
        ("import kgen as kg\nkg.axes(1)\n", "only inside a kernel"),
        (SOURCE.replace("[K, 8]", "[K]"), "op.py:14"),
        (SOURCE.replace(", f32[K, 8]", ""), "lists 1 arguments, but matmul takes 2"),
        (SOURCE.replace("[M, K], f32[K,", "[M, 3], f32[4,"), "ShapeError: axis k is"),
        (SOURCE.replace("negate=False", "negate"), "negate"),
    ],
    ids=range(9),
)
def test_a_mistake_in_the_file_is_status_1(command, source, text):
    Path("op.py").write_text(source)
    status, out, err = command("compile", "op.py")
    assert (status, out) == (1, "") and text in err
    assert "Traceback" not in err and str(ROOT / "kgen") not in err


def test_devices(command):
    open_device("wgpu")
    status, out, _ = command("devices", "--json")
    listing = json.loads(out)
    entries = {entry["device"]: entry for entry in listing["devices"]}
    assert status == 0 and listing["best"] in entries and entries["cpu"]["limits"] is None
    assert entries["wgpu:0"]["limits"]["max_threads"] >= 128
    assert "shared_bytes" in command("devices")[1] and entries["wgpu:0"]["machine"] in MACHINES


@pytest.mark.parametrize("api", ["wgpu", "vulkan"])
def test_a_device_is_checked_against_the_oracle(api, command, monkeypatch):
    """The whole check takes half a minute on a software driver, so this one has fewer cases, and times no kernel."""
    open_device(api)
    right, *_ = device_check.traps()
    answers = iter([1, 2])
    wrong = right._replace(name="a wrong one", function=lambda x, _: x * next(answers))
    monkeypatch.setattr(device_check, "kernels", lambda: [wrong])
    monkeypatch.setattr(device_check, "traps", lambda: [right])
    monkeypatch.setattr(device_check, "_speeds", lambda _: ["memory"])
    status, out, _ = command("devices", "--check", "--device", api)
    assert status == 1 and "WRONG: 4 of 4 differ; at [0] it is 2.0, and should be 1.0" in out
    assert re.search(rf"machine +\w.*{right.name} +ok.*1 of 2 are right", out, re.DOTALL)
    monkeypatch.setattr(device_check, "kernels", list)
    assert command("devices", "--check", "--device", api)[0] == 0
    assert "the oracle itself" in command("devices", "--check", "--device", "cpu")[2]


def test_a_kernel_is_compiled_and_explained_for_a_machine(command):
    kernel = "op.py", "--kernel", "scale", "--signature", "f32[4096], f32"
    assert "on the machine generic" in command("explain", *kernel, "--device", "cpu")[1]
    assert "on the machine adreno" in command("explain", *kernel, "--device", "cpu", "--machine", "adreno")[1]
    assert command("compile", *kernel, "--machine", "adreno", "-o", "out")[0] == 0
    assert json.loads(Path("out/scale.json").read_bytes())["machine"] == "adreno"
    assert "invalid choice" in command("compile", *kernel, "--machine", "voodoo")[2]


def test_the_device_profile_uses_the_device_s_limits(plain_gpu):
    limits = kg.compile(add, profile="device").manifest["limits"]
    assert limits["max_groups"] == plain_gpu.limits.max_groups


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"target": "ptx"}, "no target"),
        ({"profile": "metal"}, "no profile"),
        ({"features": ["fast"]}, "no feature"),
        ({"signature": "i64[N], i64[N]"}, "uses i64"),
        ({"signature": "f32[2147483647], f32[N]"}, "indexes at most"),
    ],
)
def test_misuse_of_compile_is_named(options, text):
    with pytest.raises(kg.CompileError, match=text):
        kg.compile(add, **options)
