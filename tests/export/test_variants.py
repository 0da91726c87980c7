"""Plans for one vendor's GPUs or for tensor cores, and how the JavaScript host picks, builds and submits plans."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from examples.kernels import matmul, softmax
from kgen.errors import ShaderRefused
from tests.support import hosts
from tests.support.devices import open_device

pytestmark = pytest.mark.driver

WATCHED_PRODUCT = """
    const built = [], create = device.createShaderModule.bind(device);
    device.createShaderModule = (options) => {
        built.push(options.code);
        return create(refuses(options.code) ? {code: "refused"} : options);
    };
    const kernel = await load(device);
    const filled = (shape, data) => ({shape, data: data.map((_, n) => values[(n * n + (n >> 4)) % 7 % 3])});
    const [a, b] = [[72, 48], [48, 40]].map((shape) => filled(shape, new Elements(shape[0] * shape[1])));
    const [{data}] = await kernel.run({a, b});
    return {built, bytes: [...new Uint8Array(data.buffer)]};
"""


def in_dawn(path, body):
    """Gives what some JavaScript returns. It runs on the first driver, which is the newest."""
    hosts.node_package("webgpu")
    module = path.with_suffix(".js").rename(path.with_suffix(".mjs"))
    drivers = os.environ.get("VK_ICD_FILENAMES")
    environment = os.environ | ({"VK_ICD_FILENAMES": drivers.split(os.pathsep)[0]} if drivers else {})
    command = ["node", Path(hosts.__file__).with_name("dawn.cjs"), module, body]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def shaders_of_product(folder, dtype, variants, opening, refuses="() => false", side=2048):
    """Checks a product on the device that `opening` makes. Gives the manifest, and the files that were built."""
    signature = f"{dtype}[M, K], {dtype}[K, N]"
    program = kg.compile(matmul, signature, variants=variants, typical={"M": side, "N": side, "K": 64})
    path = program.save(folder, host="js")[-1]
    numbers = np.array([-1, 2, 1], "float" + dtype[1:])
    kind, values = ("Uint16Array", numbers.view(np.uint16)) if dtype == "f16" else ("Float32Array", numbers)
    declared = f"const Elements = {kind}, values = {values.tolist()}, refuses = {refuses};"
    outcome = in_dawn(path, opening + declared + WATCHED_PRODUCT)
    a, b = (numbers[(n * n + (n >> 4)) % 7 % 3] for n in (np.arange(72 * 48), np.arange(48 * 40)))
    assert bytes(outcome["bytes"]) == (a.reshape(72, 48) @ b.reshape(48, 40)).tobytes()
    files = {file.read_text(encoding="utf-8"): file.name for file in folder.glob("*.wgsl")}
    return program.manifest, [files[code] for code in outcome["built"]]


def files_of(plan):
    return [dispatch["file"] for dispatch in plan["dispatches"]]


def posing_as(vendor, architecture):
    info = json.dumps({"vendor": vendor, "architecture": architecture})
    return f"""const device = await adapter.requestDevice();
        Object.defineProperty(device, "adapterInfo", {{value: {info}}});"""


@pytest.mark.parametrize(("vendor", "machine"), [("nvidia", "nvidia"), ("amd", "generic")])
def test_a_vendor_s_plan_is_picked_on_its_gpus_alone(tmp_path, vendor, machine):
    manifest, built = shaders_of_product(tmp_path, "f32", ["nvidia"], posing_as(vendor, "any"))
    plans = {plan["machine"]: plan for plan in (manifest, *manifest["variants"])}
    assert list(plans) == ["generic", "nvidia"] and built == files_of(plans[machine])


def test_families_that_share_a_plan_each_get_it():
    program = kg.compile(matmul, "f32[4096, 256], f32[256, 4096]", variants=["amd-rdna3", "amd-rdna4"])
    variants = program.manifest["variants"]
    assert [variant["machine"] for variant in variants] == ["amd-rdna4", "amd-rdna3"]
    assert files_of(variants[0]) == files_of(variants[1])


def test_a_variant_that_the_driver_refuses_gives_way_to_the_next(tmp_path):
    manifest, built = shaders_of_product(
        tmp_path, "f32", ["nvidia"], posing_as("nvidia", "hopper"), refuses="() => built.length === 1"
    )
    assert built == files_of(manifest["variants"][0]) + files_of(manifest)


def test_python_takes_the_next_variant_too(tmp_path, monkeypatch):
    program = kg.compile(softmax, "f32[R, C]", variants=["x4"])
    device, built = open_device("wgpu"), []
    backend = device._context.backend

    def refusing_the_first(shader, build=backend.build):
        built.append(shader.name)
        if shader.name == built[0]:
            raise ShaderRefused("not this one")
        return build(shader)

    monkeypatch.setattr(backend, "build", refusing_the_first)
    loaded = kg.load_program(program.save(tmp_path)[-1], device=device)
    np.testing.assert_allclose(loaded(np.zeros((2, 4), np.float32)), 0.25, rtol=1e-6)
    assert [built[0], built[-1]] == files_of(program.manifest["variants"][0]) + files_of(program.manifest)


def test_only_wgsl_has_a_variant_for_matrices():
    with pytest.raises(kg.CompileError, match="matrices is for the wgsl target"):
        kg.compile(matmul, target="spirv", variants=["matrices"])


@pytest.mark.parametrize("has_matrices", [True, False])
def test_matrices_are_used_where_the_device_has_them(tmp_path, has_matrices):
    features = "features" if has_matrices else ["subgroups", "shader-f16"]
    opening = f"const device = await adapter.requestDevice({{requiredFeatures: {features}}});"
    _, built = shaders_of_product(tmp_path, "f16", ["matrices"], opening, side=128)
    assert any("subgroupMatrixMultiply" in (tmp_path / file).read_text() for file in built) == has_matrices


@kg.kernel(signature="i32[N], i32")
def smear(x, rounds):
    (i,) = kg.axes(1)
    y = x[i].order(i)
    for _ in range(rounds):
        y[i] = y.get(i - 1, fill=0) + y[i]
    return y


@pytest.mark.parametrize(("seconds", "submissions"), [(1e-6, range(1, 3)), (1, range(12, 30))])
def test_a_submission_ends_once_its_launches_are_estimated_to_be_long(tmp_path, seconds, submissions):
    program = kg.compile(smear, typical={"N": 8})
    for dispatch in program.manifest["dispatches"]:
        dispatch["estimate"]["seconds"] = seconds
    body = """
        const device = await adapter.requestDevice(), submit = device.queue.submit.bind(device.queue);
        const kernel = await load(device);
        let count = 0;
        device.queue.submit = (buffers) => (count++, submit(buffers));
        await kernel.run({x: {data: new Int32Array(8), shape: [8]}, rounds: 12});
        return count;
    """
    assert in_dawn(program.save(tmp_path, host="js")[-1], body) in submissions
