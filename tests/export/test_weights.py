"""Bundles with weights and state, in the Python, JavaScript and Rust hosts."""

import dataclasses
import json
import os
import shutil

import jsonschema
import numpy as np
import pytest
import safetensors.numpy

import kgen as kg
from kgen import nn, ops
from kgen.export.reading import read_bundle
from kgen.export.schema import schema
from kgen.ir.target import PROFILES
from tests.export.test_hosts import agree, browser, host, normal  # noqa: F401
from tests.support import SAMPLES
from tests.support.devices import open_device
from tests.support.hosts import Refused, run_in_rust

pytestmark = pytest.mark.driver


class Net(nn.Module):
    """Its batch norm's scale depends on weights alone, and two of its layers have one shape."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.BatchNorm2d(8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm.running_var[...] = np.abs(normal(8)) + 0.5

    def forward(self, ids):
        gain = ops.softmax(self.first.weight @ self.second.weight)
        x = self.norm(self.table(ids)[:, :, None, None])[:, :, 0, 0]
        return ops.relu(self.second(ops.relu(self.first(x)))) @ gain


@pytest.fixture
def net(on_the_oracle):
    ops.random.seed(0)
    return Net().eval()


def saved(function, signature, folder, **options):
    return kg.compile(function, signature, **options).save(folder, host="js")[-1]


def call(net):
    return lambda ids: net(kg.asarray(ids)).detach().numpy()


def test_a_module_runs_from_its_bundle(host, net, tmp_path):  # noqa: F811
    path = saved(net, "i32[N]", tmp_path, typical=[{"N": 2}, {"N": 500}])
    manifest = json.loads(path.read_bytes())
    jsonschema.validate(manifest, schema())
    assert manifest["version"] == 2 and manifest["setup"]["results"]
    assert safetensors.numpy.load_file(tmp_path / "Net.safetensors").keys() <= net.state_dict().keys()
    for count in 1, 300:
        agree(host, path, call(net), np.arange(count, dtype=np.int32) % 11)
    with pytest.raises(Refused, match="outside"):
        host(path, np.int32([11]))


def bad_look_up(folder):
    """A bundle whose work on the weights alone meets a bad index."""
    with kg.device("cpu"):
        table, ids = kg.asarray(normal(4, 8)), kg.asarray(np.int32([0, 9]))
    path = saved(lambda x: x @ ops.cumsum(table[ids], 0).T, "f32[B, 8]", folder, typical=[{"B": 1}, {"B": 500}])
    assert json.loads(path.read_bytes())["setup"]["flag"]
    return path


def test_a_fault_in_the_setup_fails_every_call_in_python(tmp_path):
    with open_device("wgpu"):
        program = kg.load_program(bad_look_up(tmp_path))
        for rows in 1, 1, 2, 500, 1:
            with pytest.raises(kg.BoundsError, match="index 9 is outside"):
                program(normal(rows, 8))


def test_a_fault_in_the_setup_fails_every_call_in_a_browser(browser, tmp_path):  # noqa: F811
    body = """
        const shape = [1, 8], run = () => kernel.run({x: {data: new Float32Array(8), shape}});
        const buffer = device.createBuffer({size: 32, usage: GPUBufferUsage.STORAGE});
        const outcome = (promise) => promise.then(() => "passed", (error) => error.name);
        const encode = () => {
            const encoder = device.createCommandEncoder();
            kernel.encode(encoder, {x: {buffer, shape}});
            device.queue.submit([encoder.finish()]);
            return kernel.check();
        };
        const outcomes = await Promise.all([run(), run()].map(outcome));
        for (const next of [run, encode, encode, () => kernel.check()]) outcomes.push(await outcome(next()));
        return outcomes;
    """
    assert browser.with_kernel(bad_look_up(tmp_path), body) == ["BoundsError"] * 5 + ["passed"]


def test_a_stored_version_2_bundle_still_runs():
    """It does `total += x * softmax(gain)` and gives `total * 2`. The gain is zeros, and the total ones."""
    path, x = SAMPLES / "bundles" / "version2" / "running.json", np.float32([4, 8, 12, 16])
    with open_device("wgpu"):
        program = kg.load_program(path)
        np.testing.assert_allclose([program(x), program(x)], [[4, 6, 8, 10], [6, 10, 14, 18]], rtol=1e-6)


def test_the_nearest_plan_that_takes_a_call_runs_it(host, tmp_path):  # noqa: F811
    def scale(x):
        return x * (2.0 if x.shape[0] < 8 else 3.0)

    path = saved(scale, "f32[N]", tmp_path, typical=[{"N": 4}, {"N": 1000}])
    for length in 3, 9, 2000:
        agree(host, path, scale, normal(length))
    for file in path, path.with_suffix(".js"):
        file.write_text(file.read_text().replace('"x.shape0": 1000', '"x.shape0": 1'))
    agree(host, path, scale, normal(1))


def counter(folder):
    """A bundle with one state that starts at zero and one that does not, in types that do not fill a word."""
    with kg.device("cpu"):
        total, steps, gain = ops.zeros(3), kg.asarray(np.uint8([5, 6, 7])), kg.asarray(np.float16([1, 2, 3]))

    def count(x):
        total[...] += x * gain
        steps[...] += 1
        return total + steps

    return saved(count, "f32[3]", folder)


FIRST, SECOND = [7, 9, 11], [9, 12, 15]


def test_state_lasts_until_it_is_reset_in_python(tmp_path):
    with open_device("wgpu"):
        program, x = kg.load_program(counter(tmp_path)), np.ones(3, np.float32)
        results = [program(x).tolist(), program(x).tolist(), program.reset(), program(x).tolist()]
    assert results == [FIRST, SECOND, None, FIRST]


def test_state_lasts_until_it_is_reset_in_rust(tmp_path):
    path, x = counter(tmp_path), np.ones(3, np.float32)
    assert run_in_rust(path, x, "--then", x)[0].tolist() == SECOND
    assert run_in_rust(path, x, "--then", x, "--reset", x)[0].tolist() == FIRST


def test_state_lasts_until_it_is_reset_in_a_browser(browser, tmp_path):  # noqa: F811
    body = """
        const x = {data: new Float32Array([1, 1, 1]), shape: [3]}, runs = [kernel.run({x}), kernel.run({x})];
        kernel.reset();
        const results = (await Promise.all([...runs, kernel.run({x})])).map(([{data}]) => [...data]);
        kernel.destroy();
        return [results, await kernel.run({x}).catch(String)];
    """
    results, error = browser.with_kernel(counter(tmp_path), body)
    assert results == [FIRST, SECOND, FIRST] and "load it again" in error


def rewrite(file, change):
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(file)), file)


def from_another_save(file):
    layer = nn.Linear(8, 8)
    other = saved(lambda x: x + layer.bias, "f32[8]", file.parent / "other")
    shutil.copy(other.with_suffix(".safetensors"), file)


DAMAGE = {
    "missing": os.remove,
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "cut short|no safetensors": lambda file: file.write_text("<!doctype html>Not found"),
    "damaged": lambda file: file.write_bytes(file.read_bytes()[:-9] + b"\r" + file.read_bytes()[-9:]),
    "of another bundle": from_another_save,
    "no tensor bias": lambda file: rewrite(file, lambda old: {k: v for k, v in old.items() if k != "bias"}),
    r"bias as f32\[7\], and it must be f32\[8\]": lambda file: rewrite(file, lambda old: old | {"bias": normal(7)}),
}


def test_a_wrong_weights_file_is_named(host, net, tmp_path):  # noqa: F811
    layer = net.first
    program = kg.compile(lambda x: x + layer.bias, "f32[8]", name="Net")
    for number, (text, damage) in enumerate(DAMAGE.items()):
        path = program.save(tmp_path / str(number), host="js")[-1]
        damage(path.with_suffix(".safetensors"))
        with pytest.raises(Refused, match=f"Net.safetensors.*({text})"):
            host(path, normal(8))


def test_weights_from_another_tool_are_taken_if_they_fit(host, net, tmp_path):  # noqa: F811
    path = saved(net, "i32[N]", tmp_path)
    with kg.no_grad():
        net.first.bias[...] = 1
    tensors = {name: array.detach().numpy() for name, array in net.state_dict().items()}
    safetensors.numpy.save_file(tensors | {"first.extra": normal(1 << 20)}, path.with_suffix(".safetensors"))
    agree(host, path, call(net), np.int32([3, 4]))
    with pytest.raises(kg.CompileError, match=r"Net\.safetensors was not written by kgen"):
        saved(net, "i32[N]", tmp_path)


def test_a_killed_save_leaves_weights_that_go_with_the_manifest_and_the_module(net, tmp_path, monkeypatch):
    folder, replace, moments = tmp_path / "bundle", os.replace, []
    saved(Net().eval(), "i32[N]", folder)

    def replace_and_copy(*paths):
        replace(*paths)
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))

    program = kg.compile(net, "i32[N]")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        paths = program.save(folder, host="js")
    ids = set()
    for moment in moments:
        module = (moment / "Net.js").read_text().partition("const MANIFEST = ")[2]
        for manifest in read_bundle(moment / "Net.json")[0], json.JSONDecoder().raw_decode(module)[0]:
            with safetensors.safe_open(moment / manifest["weights_file"]["name"], "numpy") as file:
                assert file.metadata() == {"kgen.weights": manifest["weights_file"]["id"]}
            ids.add(manifest["weights_file"]["id"])
        program.save(moment, host="js")
        assert sorted(os.listdir(moment)) == sorted(path.name for path in paths)
    assert len(ids) == 2


_COUNTING = """
    const counts = {}, progress = [];
    const counted = await (await navigator.gpu.requestAdapter()).requestDevice();
    for (const name of ["createComputePipelineAsync", "createBindGroup", "createBuffer"]) {
        const original = counted[name].bind(counted);
        counted[name] = (descriptor) => {
            // A buffer for reading back is no part of a launch.
            if (!(descriptor.usage & GPUBufferUsage.MAP_READ)) counts[name] = (counts[name] ?? 0) + 1;
            return original(descriptor);
        };
    }
    const model = await module.load(counted, {onProgress: (each) => progress.push(each)});
"""


def test_the_module_builds_each_thing_once(browser, net, tmp_path):  # noqa: F811
    path = saved(net, "i32[N]", tmp_path, typical=[{"N": 2}, {"N": 500}])
    body = """
        const ids = (count) => ({ids: {data: new BigInt64Array(count).fill(3n), shape: [count]}});
        const [buffer, out] = [16, 128].map((size) => counted.createBuffer({size, usage: GPUBufferUsage.STORAGE}));
        const calls = async () => {
            for (const count of [400, 2, 3]) await model.run(ids(count));
            const encoder = counted.createCommandEncoder();
            model.encode(encoder, {ids: {buffer, shape: [4]}}, [out]);
            counted.queue.submit([encoder.finish()]);
        };
        await calls();
        await calls();
        const before = {...counts};
        await calls();
        return [before, counts, progress];
    """
    before, after, progress = browser.with_kernel(path, _COUNTING + body)
    assert before == after and after["createComputePipelineAsync"] == len(list(tmp_path.glob("*.wgsl")))
    size = path.with_suffix(".safetensors").stat().st_size
    assert progress[-1] == {"loaded": size, "total": size} and progress[0]["loaded"] < size


def test_a_result_can_stay_on_the_device_for_the_next_call(browser, tmp_path):  # noqa: F811
    body = """
        const [first] = await kernel.run({x: {data: new Float32Array([1, 2]), shape: [2]}}, {onDevice: true});
        const [second] = await kernel.run({x: first}, {onDevice: true});
        return Promise.all([first, second].map(async (x) => [...(await kernel.run({x}))[0].data]));
    """
    assert browser.with_kernel(saved(ops.square, "f32[N]", tmp_path), body) == [[1, 16], [1, 256]]


@pytest.fixture
def small_buffers(monkeypatch, on_the_oracle):
    """The profile webgpu with bindings of 4 KiB, and buffers of two bindings as WebGPU's are."""
    limits = dataclasses.replace(PROFILES["webgpu"].limits, max_binding_bytes=4096, max_buffer_bytes=8192)
    monkeypatch.setitem(PROFILES, "webgpu", dataclasses.replace(PROFILES["webgpu"], limits=limits))
    monkeypatch.setattr("kgen.ops.gathers._LARGEST_PART_BYTES", 3 * 4096)


def test_python_and_rust_split_weights_and_state_that_are_larger_than_a_buffer(small_buffers, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_MAX_BUFFER_BYTES", "8192")
    table, totals = kg.asarray(normal(375, 32)), kg.asarray(normal(90, 32))

    def accumulate(ids):
        totals[...] *= 2
        return table[ids] + totals[ids % 90]

    path, ids = saved(accumulate, "i32[N]", tmp_path, typical={"N": 2}), np.int32([0, 374, 95, 96, 200, 89, -375])
    first, second = (table.numpy()[ids] + factor * totals.numpy()[ids % 90] for factor in (2, 4))
    np.testing.assert_array_equal(run_in_rust(path, ids, "--then", ids)[0], second)
    np.testing.assert_array_equal(run_in_rust(path, ids, "--reset", ids)[0], first)
    with open_device("wgpu") as device:
        limits = dataclasses.replace(device.limits, max_buffer_bytes=8192)
        monkeypatch.setattr(device, "_target", dataclasses.replace(device._target, limits=limits))
        program = kg.load_program(path)
        results = [program(ids), program(ids), program.reset(), program(ids)]
        assert max(weight.nbytes for weight in program._runner._plans._weights) <= 8192
    np.testing.assert_array_equal([*results[:2], results[3]], [first, second, first])


def test_a_weight_that_is_larger_than_a_buffer_is_split(browser, tmp_path, small_buffers):  # noqa: F811
    # Twelve bindings' worth, as a 3B model's table is in f32, and tied to the last layer as there.
    table, ids = kg.asarray(normal(375, 32)), [0, 374, 95, 96, 200, -1, -375]
    path = saved(
        lambda ids: (rows := table[ids], ops.linear(rows[0], table)[None]), "i32[N]", tmp_path, typical={"N": 2}
    )
    body = """
        const small = await (await navigator.gpu.requestAdapter()).requestDevice();
        const create = small.createBuffer.bind(small), limits = {};
        for (const name in small.limits) limits[name] = small.limits[name];
        Object.defineProperty(small, "limits", {value: {...limits, maxBufferSize: 8192}});
        let largest = 0;
        small.createBuffer = (descriptor) => (largest = Math.max(largest, descriptor.size), create(descriptor));
        const model = await module.load(small), results = [];
        for (const id of argument) results.push(await model.run({ids: {data: Int32Array.of(id), shape: [1]}}));
        return [largest, ...[0, 1].map((n) => results.map((result) => [...result[n].data]))];
    """
    largest, rows, logits = browser.with_kernel(path, body, ids)
    assert largest <= 8192
    for bad in 375, -376:
        with pytest.raises(Refused, match="BoundsError"):
            browser.with_kernel(path, body, [bad])
    np.testing.assert_array_equal(np.float32(rows), table.numpy()[ids])
    np.testing.assert_allclose(logits, table.numpy()[ids] @ table.numpy().T, atol=1e-4)
