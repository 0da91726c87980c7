"""Checks and times one ONNX file in kgen on wgpu, and in ONNX Runtime's WebGPU provider.

It needs the packages onnxruntime and onnxruntime-ep-webgpu. With no file, it exports torchvision's ResNet-50 in f16.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from benchmarks.timing import seconds

_TOLERANCE = 2e-2
"""The largest error, as a share of the largest result. Both sides round to f16 after every op."""
_LONGEST_WAIT = 600
"""Seconds, for the slowest process to compile."""
_ON_DEVICE, _ON_HOST = "on the device", "NumPy in and out"


class Way(NamedTuple):
    """A way to call a model. `result` waits for the calls so far, and gives the last one's output."""

    call: Callable[[], Any]
    result: Callable[[], np.ndarray]


def export_resnet(path: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # With no training, the sums along the skip connections would outgrow f16.
            torch.nn.init.constant_(module.weight, 0.3 if name.endswith("bn3") else 1.0)
            torch.nn.init.normal_(module.bias, std=0.1)
    example, batch = torch.zeros(2, 3, 224, 224).half(), {0: torch.export.Dim("batch")}
    torch.onnx.export(model.half(), (example,), path, dynamic_shapes=(batch,), verbose=False)


def in_kgen(path: Path, x: np.ndarray, route: str) -> dict[str, Way]:
    model = kg.load_onnx(path, route)
    resident, last = kg.asarray(x, device=model.device), {}
    return {
        _ON_DEVICE: Way(lambda: last.update(array=model(resident)), lambda: last["array"].numpy()),
        _ON_HOST: Way(lambda: last.update(host=model(x)), lambda: last["host"]),
    }


def in_onnx_runtime(path: Path, x: np.ndarray, captures: bool) -> dict[str, Way]:
    """With `captures`, it replays its commands, as kgen does. That mode takes no NumPy arrays."""
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider.get_ep_name()]
    if not devices:
        raise SystemExit("ONNX Runtime finds no GPU. ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 lets it try any adapter.")
    options, model = onnxruntime.SessionOptions(), kg.load_onnx(path, "cpu")
    (given,), (made,) = model.inputs, model.outputs
    options.add_free_dimension_override_by_name(given.shape[0], len(x))
    options.enable_mem_pattern = not captures
    options.add_provider_for_devices(devices[:1], {"enableGraphCapture": str(int(captures))})
    session = onnxruntime.InferenceSession(path, options)
    resident = session.create_ortvalue_from_shape_and_type(x.shape, x.dtype, "webgpu")
    resident.update_inplace(x)
    output = session.create_ortvalue_from_shape_and_type((len(x), *made.shape[1:]), np.dtype(made.dtype), "webgpu")
    binding, last = session.io_binding(), {}
    binding.bind_ortvalue_input(given.name, resident)
    binding.bind_ortvalue_output(made.name, output)
    ways = {_ON_DEVICE: Way(lambda: session.run_with_iobinding(binding), lambda: binding.copy_outputs_to_cpu()[0])}
    if not captures:
        ways[_ON_HOST] = Way(lambda: last.update(host=session.run(None, {given.name: x})[0]), lambda: last["host"])
    return ways


def timed(prepare: Callable[..., dict[str, Way]], arguments: tuple[Any, ...], ready: Any, turn: Any) -> dict[str, Any]:
    """The seconds and the output of each way. All processes compile side by side, and then take turns."""
    try:
        ways = prepare(*arguments)
        for way in ways.values():
            way.call()
            way.result()
    finally:
        ready.wait(_LONGEST_WAIT)
    try:
        with turn:
            return {name: (seconds(way.call, way.result, 0.2, 0.1), way.result()) for name, way in ways.items()}
    finally:
        ready.wait(_LONGEST_WAIT)  # To free many buffers slows the device for a while.


def compare(path: Path, batches: list[int], route: str) -> None:
    (given,) = kg.load_onnx(path, "cpu").inputs
    rng, context = np.random.default_rng(0), multiprocessing.get_context("spawn")
    inputs = {batch: rng.standard_normal((batch, *given.shape[1:])).astype(given.dtype) for batch in batches}
    contenders = (in_kgen, route), (in_onnx_runtime, False), (in_onnx_runtime, True)
    count = len(batches) * len(contenders)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as workers:
        shared = manager.Barrier(count), manager.Lock()
        jobs = {
            batch: [workers.submit(timed, prepare, (path, x, option), *shared) for prepare, option in contenders]
            for batch, x in inputs.items()
        }
        print("| batch | arrays | kgen, µs | ONNX Runtime, µs | with its graph capture, µs | ratio to the faster |")
        print("| --- " * 6 + "|")
        for batch, futures in jobs.items():
            ours, *peers = (future.result() for future in futures)
            for name, (time, output) in ours.items():
                for _, answer in (peer[name] for peer in peers if name in peer):
                    if not (off := np.abs(np.float32(output) - answer).max() / np.abs(answer).max()) <= _TOLERANCE:
                        raise SystemExit(f"at batch {batch}, the results differ by {off:.2g}")
                cells = [f"{each[name][0] * 1e6:,.0f}" if name in each else "" for each in (ours, *peers)]
                ratio = min(peer[name][0] for peer in peers if name in peer) / time
                print(f"| {batch} | {name} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beside_onnx_runtime", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="with one input and one output, whose batch alone is named")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--route", default="wgpu")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder, "resnet50.onnx")
        if not options.file:
            export_resnet(path)
        compare(path, options.batches, options.route)


if __name__ == "__main__":
    main()
