"""MiniLM in headless Chromium: a bundle from `kgen compile` beside ONNX Runtime Web, both from the published file.

python -m benchmarks.browser

It needs Chromium, npm and playwright-core, as the tests do. The counts come from watching the WebGPU calls of each.
"""

import gzip
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from examples.browser.sites import npm_install
from kgen.cli import main as kgen
from tests.support.hosts import open_browser
from tests.support.onnx_models import minilm

PEER = "onnxruntime-web@1.31.1"
TOKENS = 16

_WATCH = """
    const counts = {dispatches: 0, pipelines: 0, bytes: 0, peak: 0}, live = new Set();
    const watch = (type, name, note) => {
        const original = type.prototype[name];
        type.prototype[name] = function (...args) {
            const result = original.apply(this, args);
            note(result, this);
            return result;
        };
    };
    watch(GPUComputePassEncoder, "dispatchWorkgroups", () => counts.dispatches++);
    watch(GPUDevice, "createComputePipeline", () => counts.pipelines++);
    watch(GPUDevice, "createComputePipelineAsync", () => counts.pipelines++);
    watch(GPUDevice, "createBuffer", (buffer) => {
        live.add(buffer);
        counts.peak = Math.max(counts.peak, counts.bytes += buffer.size);
    });
    watch(GPUBuffer, "destroy", (_, buffer) => live.delete(buffer) && (counts.bytes -= buffer.size));
    const tensor = (fill) => ({data: BigInt64Array.from({length}, (_, n) => BigInt(fill(n))), shape: [1, length]});
    const inputs = {
        input_ids: tensor((n) => 1000 + n), attention_mask: tensor(() => 1), token_type_ids: tensor(() => 0),
    };
    const start = performance.now();
"""
_LOADERS = {
    "kgen": """
        const {load} = await import("./model.js");
        const model = await load(await (await navigator.gpu.requestAdapter()).requestDevice());
        const run = async () => (await model.run(inputs))[0].data;
    """,
    "ONNX Runtime Web": """
        const ort = await import("./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
        const session = await ort.InferenceSession.create("./model.onnx", {executionProviders: ["webgpu"]});
        const feeds = Object.entries(inputs).map(([name, x]) => [name, new ort.Tensor("int64", x.data, x.shape)]);
        const run = async () => (await session.run(Object.fromEntries(feeds))).last_hidden_state.data;
    """,
}
_MEASURE = """
    await run();
    const first = performance.now();
    counts.dispatches = 0;
    const result = [...(await run())], second = performance.now();
    const files = performance.getEntriesByType("resource").map(({name}) => new URL(name).pathname.slice(1));
    return {...counts, first: first - start, second: second - first, result, files};
"""


def measure(site: Path, loader: str) -> dict[str, Any]:
    """Runs one library in a browser of its own, so that neither finds the other's shaders compiled."""
    with open_browser(site) as browser:
        found = browser.do("evaluate", f"async (length) => {{ {_WATCH} {loader} {_MEASURE} }}", TOKENS)
    code = {file for file in found["files"] if file.endswith((".js", ".mjs", ".wasm"))}
    return found | {"code": sum(len(gzip.compress((site / file).read_bytes())) for file in code)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        kgen(["compile", minilm(), "--host", "js", "--typical", f"sequence_length={TOKENS}", "-o", folder])
        (site / "model.onnx").symlink_to(minilm())
        npm_install(PEER, site)
        found = {name: measure(site, loader) for name, loader in _LOADERS.items()}
    ours, theirs = (np.array(each["result"]) for each in found.values())
    rows = {
        "code to download, gzipped": lambda each: f"{each['code'] / 1e3:,.0f} kB",
        "dispatches of a call": lambda each: each["dispatches"],
        "pipelines": lambda each: each["pipelines"],
        "device memory, at its peak": lambda each: f"{each['peak'] / 1e6:.1f} MB",
        "device memory, after a call": lambda each: f"{each['bytes'] / 1e6:.1f} MB",
        "time to the first result": lambda each: f"{each['first'] / 1e3:.1f} s",
        "time of the second call": lambda each: f"{each['second'] / 1e3:.1f} s",
    }
    print(f"| | {' | '.join(found)} |\n| --- | --- | --- |")
    for title, cell in rows.items():
        print(f"| {title} | {' | '.join(str(cell(each)) for each in found.values())} |")
    print(f"\nThe results differ by {np.abs(ours - theirs).max() / np.abs(theirs).max():.0e} of the largest.")


if __name__ == "__main__":
    main()
