"""`kg.profile`, the models behind `kgen explain`, and the commands `explain` and `bench`."""

import json
import re
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import kgen as kg
from kgen.cli import main, roofline
from kgen.cli.occupancy import architecture_of, occupancy
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import open_device

EXAMPLES = str(Path(__file__).parents[2] / "examples" / "kernels.py")
SVG = "{http://www.w3.org/2000/svg}"


@kg.kernel
def light(x):
    (i,) = kg.axes(1)
    return (x[i] + 1).order(i)


@kg.kernel
def heavy(x, rounds):
    (i,) = kg.axes(1)
    value = x[i]
    for _ in range(rounds):
        value = kg.sqrt(value * value + 1)
    return value.order(i)


@pytest.fixture(params=["cpu", "simulator", "wgpu", "vulkan", "vulkan webgpu"])
def device(request):
    simulated = request.param == "simulator"
    with (
        from_backend(SimulatorBackend(tensor_core_target())) if simulated else open_device(*request.param.split()) as d
    ):
        yield d


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_a_profile_gives_the_time_by_kernel(device, tmp_path):
    small, large = (kg.asarray(np.zeros(n, np.float32)) for n in (4, 1 << 14))
    rounds = 50 if device.name.startswith("simulator") else 1000
    replayed = kg.capture(lambda: (light(small), light(small[:2])))
    heavy(large, 1).numpy(), replayed()[1].numpy(), replayed()[1].numpy()
    start = time.perf_counter()
    with kg.profile() as profile:
        result = heavy(large, rounds)
        with kg.profile() as inner:
            replayed()
        light(small)
    elapsed = time.perf_counter() - start
    light(small)
    np.testing.assert_allclose(result.numpy(), rounds**0.5, rtol=1e-3)
    assert sorted(row[:2] for row in profile.kernels) == [("heavy", 1), ("light", 3)]
    assert [event.kernel for event in inner.events] == ["light", "light"]
    assert min(event.seconds for event in profile.events[1:]) < profile.events[0].seconds <= profile.seconds <= elapsed
    assert re.search(r"^light +3 ", str(profile), re.MULTILINE)

    profile.save(tmp_path / "trace.json")
    spans = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert [span["name"] for span in spans] == ["heavy", "light", "light", "light"]
    assert spans[0]["ts"] == 0 and spans[0]["dur"] == pytest.approx(profile.events[0].seconds * 1e6)
    assert spans[1]["ts"] >= spans[0]["dur"] * 0.999


@pytest.mark.parametrize("api", ["wgpu", "vulkan"])
def test_more_launches_than_queries(api, monkeypatch):
    with open_device(api) as device:
        assert device._context.backend.has_timestamps
        monkeypatch.setattr(f"kgen.runtime.backends.{api.replace('wgpu', 'webgpu')}.timestamps._QUERIES", 8)
        x = kg.asarray(np.zeros(4, np.float32))
        monkeypatch.setattr(device._context.backend, "_timestamps", _fresh_timestamps(device._context.backend))
        with kg.profile() as profile:
            for _ in range(11):
                x = light(x)
    starts = [event.start for event in profile.events]
    assert x.tolist() == [11] * 4 and len(starts) == 11 and starts == sorted(starts)
    assert all(0 < event.seconds < 10 for event in profile.events)


def _fresh_timestamps(backend):
    return type(backend._timestamps)(backend._device, backend._queue) if backend.adapter.api == "vulkan" else None


def test_an_empty_profile_prints():
    with kg.profile() as profile:
        pass
    assert profile.kernels == [] and "all" in str(profile)


@pytest.mark.parametrize(
    ("architecture", "registers", "shared", "threads", "expected"),
    [
        ("sm_80", 32, 0, 256, (8, 1.0, ("warps", "registers"))),
        ("sm_80", 64, 0, 256, (4, 0.5, ("registers",))),
        ("sm_80", 16, 48 << 10, 128, (3, 0.1875, ("shared memory",))),
        ("sm_86", 0, 0, 32, (16, 1 / 3, ("workgroups",))),
        ("sm_75", 0, 0, 1000, (1, 1.0, ("warps",))),
        ("sm_90", 255, 0, 1024, (0, 0.0, ("registers",))),
    ],
)
def test_occupancy(architecture, registers, shared, threads, expected):
    assert occupancy(architecture, threads, registers, shared) == expected


def test_cards_are_told_by_name_or_are_unknown():
    cards = {
        "NVIDIA H200": "sm_90",
        "NVIDIA H100 80GB HBM3": "sm_90",
        "NVIDIA A100-SXM4-40GB": "sm_80",
        "NVIDIA A10G": "sm_86",
        "NVIDIA RTX A4000": "sm_86",
        "NVIDIA RTX 4000 Ada Generation": "sm_89",
        "Quadro RTX 4000": "sm_75",
        "NVIDIA GeForce RTX 4070 Ti": "sm_89",
        "Tesla T4": "sm_75",
        "Tesla V100-PCIE-16GB": "sm_70",
        "NVIDIA GeForce RTX 5090": None,
        "Intel(R) Arc(tm) A40": None,
    }
    assert {card: architecture_of(card) for card in cards} == cards


@pytest.mark.parametrize(
    ("arguments", "flops", "moved"),
    [
        (["matmul", "--typical", "M=64,K=32,N=16"], 2 * 64 * 32 * 16, 4 * (64 * 32 + 32 * 16 + 64 * 16)),
        (["saxpy", "--signature", "f32, f16[100], f16[100]"], 200, 600),
        (["histogram", "--signature", "i32[100]", "--set", "bins=8"], 0, 432),
    ],
)
def test_explain_counts_flops_and_bytes(command, arguments, flops, moved):
    status, out, _ = command("explain", EXAMPLES, "--device", "cpu", "--kernel", *arguments)
    assert status == 0
    assert re.search(rf"FLOPs +{flops:,}\n +bytes +{moved:,} ", out)
    assert "occupancy     unknown" in out and "(an estimate)" in out


def test_explain_counts_loops(command):
    def counts(*arguments):
        out = command("explain", EXAMPLES, "--device", "cpu", "--kernel", *arguments)[1]
        return [int(re.search(rf"{name} +([\d,]+)", out)[1].replace(",", "")) for name in ("FLOPs", "bytes")]

    attention = "attention", "--signature", ", ".join(["f32[1, 1, 256, 64]"] * 3)
    full, causal = counts(*attention), counts(*attention, "--set", "causal=True")
    assert full[0] == pytest.approx(4 * 256 * 256 * 64, rel=0.05) and causal[0] == pytest.approx(full[0] / 2, rel=0.05)
    assert full[1] == causal[1] == 4 * 4 * 256 * 64
    none, one, ten = (counts("cube_root", "--signature", "f32[8], i32", "--set", f"steps={n}")[0] for n in (0, 1, 10))
    assert ten - none == 10 * (one - none) > 0


def _tell_registers(backend, monkeypatch, count):
    """Answers the two queries of VK_KHR_pipeline_executable_properties as NVIDIA's driver would."""
    from kgen.runtime.backends.vulkan.api import ffi, vk

    def executables(device, pipeline, number, items):
        number[0] = 1
        return 0

    def statistics(device, executable, number, items):
        number[0] = 2
        for n, (name, value) in enumerate([(b"Binary Size", 4096), (b"Register Count", count)] if items else []):
            assert items[n].sType == vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR
            items[n].name, items[n].value.u64 = name, value
            items[n].format = vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR
        return 0

    answers = {"vkGetPipelineExecutablePropertiesKHR": executables, "vkGetPipelineExecutableStatisticsKHR": statistics}
    physical = backend._device.physical
    monkeypatch.setattr(physical, "features", physical.features | {"pipelineExecutableInfo"})
    monkeypatch.setattr(physical.instance, "function", lambda name: ffi.callback(f"PFN_{name}", answers[name], -1))


@pytest.mark.driver
def test_explain_takes_registers_from_a_driver_that_tells(command, monkeypatch):
    backend = open_device("vulkan")._context.backend
    arguments = "explain", EXAMPLES, "--device", "vulkan", "--kernel", "saxpy", "--arch", "sm_80"
    assert "(an estimate)" in command(*arguments)[1] or "pipelineExecutableInfo" in backend._device.physical.features
    _tell_registers(backend, monkeypatch, 64)
    out = command(*arguments)[1]
    assert "64 a thread (from the driver)" in out and re.search("50% on sm_80: .* limited by registers", out)


@pytest.mark.driver
def test_bench_times_a_kernel_and_draws_it(command, tmp_path):
    open_device("vulkan")
    arguments = "--kernel", "saxpy", "--signature", "f32, f32[N], f32[N]", "--typical", "N=65536"
    status, out, _ = command("bench", EXAMPLES, *arguments, "--device", "vulkan", "-o", tmp_path / "roof.svg")
    assert status == 0 and "by device timestamps" in out
    time, unit, rate = re.search(r": ([\d.]+) (us|ms), ([\d.]+) GB/s, .*FLOP/s, \d+% of the .* peak", out).groups()
    assert float(rate) == pytest.approx(12 * 65536 / float(time) / {"us": 1e3, "ms": 1e6}[unit], rel=0.06, abs=1e-3)
    assert "saxpy" in [text.text for text in ElementTree.parse(tmp_path / "roof.svg").iter(f"{SVG}text")]


def test_a_point_at_the_ridge_lies_on_the_corner_of_the_roof():
    points = [roofline.Point("a<b", 12.5, 5e13), roofline.Point("copy", 0, 0)]
    picture = ElementTree.fromstring(roofline.draw("R&D", 4e12, {"f32": 5e13}, points))
    (circle,), (roof,) = picture.iter(f"{SVG}circle"), picture.iter(f"{SVG}polyline")
    assert roof.get("points").split()[1] == f"{circle.get('cx')},{circle.get('cy')}"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["explain", "--typical", "M=3"], 2, "needs --kernel"),
        (["explain", "--kernel", "matmul", "--typical", "M"], 2, "takes a list"),
        (["explain", "--kernel", "matmul", "--typical", "Q=3"], 1, "no extent Q"),
        (["explain", "--kernel", "saxpy", "--set", "alpha=x"], 2, "'x' is none"),
        (["bench", "--kernel", "matmul", "--signature", "f32[2, 3], f32[4, 5]"], 1, "ShapeError"),
        (["bench", "--signature", "f32["], 2, "ends too soon"),
        (["tune", "--budget", "0"], 2, "positive"),
        (["tune"], 1, "no schedules"),
    ],
)
def test_mistakes(command, arguments, status, words):
    code, _, err = command(arguments[0], EXAMPLES, "--device", "cpu", *arguments[1:])
    assert code == status and words in err and "Traceback" not in err
