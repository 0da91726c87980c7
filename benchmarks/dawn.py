"""Times exported bundles on Dawn, which is Chrome's WebGPU, beside the same calls on kgen's own wgpu device.

python -m benchmarks.dawn [--side 4096] [WORD ...]

It needs `node`, and the npm package `webgpu` on NODE_PATH. Both sides are timed with the GPU's timestamps.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from kgen import ops
from kgen.cli import timing

_BUNDLES = {"default": [], "for the vendor": ["subgroups32", "nvidia", "amd", "intel", "adreno", "apple"]}
_TOLERANCE = 0.01
"""Of the largest result. It only tells a right answer from a wrong one."""


class _Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    dtype: str
    shapes: list[tuple[int, ...]]


def _layer(x: Any, weight: Any, bias: Any) -> Any:
    return ops.gelu(ops.linear(x, weight, bias))


def _calls(side: int) -> Iterator[_Call]:
    for dtype in "f32", "f16":
        yield _Call("matmul", ops.matmul, dtype, [(side, side)] * 2)
        yield _Call("attention", ops.attention, dtype, [(1, side // 256, side, 64)] * 3)
    yield _Call("linear, bias and GELU", _layer, "f16", [(side, side), (side, side), (side,)])
    yield _Call("softmax", ops.softmax, "f32", [(2 * side, side)])


def _seconds_on_dawn(call: _Call, variants: list[str], folder: Path, expected: Any) -> Any:
    """Times a bundle's work and its encoding on the inputs in `folder`, and checks its result."""
    signature = ", ".join(f"{call.dtype}{list(shape)}" for shape in call.shapes)
    program = kg.compile(call.function, signature, variants=variants)
    module = program.save(folder, host="js")[-1].with_suffix(".js").rename(folder / "bundle.mjs")
    tensors = zip(program.manifest["arguments"], call.shapes, strict=True)
    arguments = json.dumps({argument["name"]: shape for argument, shape in tensors})
    command = ["node", Path(__file__).with_suffix(".cjs"), module, arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"{call.name} fails on Dawn:\n{done.stderr}")
    result = np.fromfile(folder / "result.bin", expected.dtype).reshape(expected.shape).astype(np.float32)
    if not np.abs(result - expected).max() <= _TOLERANCE * np.abs(expected).max():
        raise RuntimeError(f"{call.name} is wrong on Dawn")
    return json.loads(done.stdout)


def _compare(call: _Call, folder: Path) -> None:
    device, rng = kg.device("wgpu"), np.random.default_rng(0)
    inputs = [(rng.random(shape, np.float32) - 0.5).astype(f"float{call.dtype[1:]}") for shape in call.shapes]
    for number, array in enumerate(inputs):
        array.tofile(folder / f"input{number}.bin")
    arrays = [kg.asarray(array, device=device) for array in inputs]
    own = timing.seconds_of(lambda: kg.eval(call.function(*arrays)), device)
    print(f"{call.name} {call.dtype}{list(call.shapes[0])}: {own * 1e6:,.0f} us on wgpu", flush=True)
    expected = call.function(*arrays).numpy()
    for name, variants in (_BUNDLES | ({"matrices": ["matrices"]} if call.dtype == "f16" else {})).items():
        seconds, encoding = _seconds_on_dawn(call, variants, folder, expected)
        share = f"{own / seconds:5.2f} of its speed"
        print(f"  {name:16}{seconds * 1e6:10,.0f} us  {share}, encoded in {encoding * 1e6:.0f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="of the matrices, a multiple of 256")
    parser.add_argument("words", nargs="*", help="time only the calls whose names have one of these")
    options = parser.parse_args()
    for call in _calls(options.side):
        if any(word in call.name for word in options.words or [""]):
            with tempfile.TemporaryDirectory() as folder:
                _compare(call, Path(folder))


if __name__ == "__main__":
    main()
