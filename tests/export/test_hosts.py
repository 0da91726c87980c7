"""Bundles run from their files by Python, by Chromium and by the Rust example, against the oracle."""

import copy
import dataclasses
import functools
import json
import os
import re
import subprocess

import numpy as np
import pytest

import kgen as kg
from examples.browser import build as page
from examples.kernels import matmul, softmax
from kgen.ir.target import PROFILES
from tests.support import SAMPLES, judges
from tests.support.hosts import Refused, as_list, open_browser, run_in_browser, run_in_python, run_in_rust

STORED = SAMPLES / "bundles" / "version1" / "smear.json"


@kg.kernel(signature="i32[N], i32[M], i32")
def smear(x, ids, rounds):
    """A gather, then a loop of dispatches, then a sum."""
    (i,) = kg.axes(1)
    y = x[ids[i]].order(i)
    for t in range(rounds, 0, -1):
        y[i] = y.get(i - 1, fill=0) + y[i] + t
    return y, kg.sum(y[i], over=i)


@kg.kernel(signature="u8[N], f16[N], f32[], bool, u32, f32")
def narrow(counts, halves, base, negate, seed, factor):
    (i,) = kg.axes(1)
    counts[i] += 3
    scaled = (halves[i] * kg.where(negate, -factor, factor) + base[()]).astype(kg.f16)
    return scaled.order(i), (halves[i] > 0).order(i), (seed ^ i).order(i), counts


@kg.kernel(signature="f32[N], f32[N]")
def add(x, y):
    (i,) = kg.axes(1)
    return (x[i] + y[i]).order(i)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.getbasetemp()) as opened:
        yield opened


@pytest.fixture(params=["python", "js", "rust"])
def host(request):
    if request.param == "js":
        return functools.partial(run_in_browser, request.getfixturevalue("browser"))
    return run_in_python if request.param == "python" else run_in_rust


@pytest.fixture
def export(tmp_path):
    def saved(kernel, *args, **options):
        program = kg.compile(kernel, *args, **options)
        return program.save(tmp_path, host="js" if program.manifest["target"] == "wgsl" else None)[-1]

    return saved


def agree(host, path, function, *args, **constants):
    twins = copy.deepcopy(args)
    with kg.device("cpu"):
        expected = as_list(function(*twins, **constants))
    for got, want in zip([*host(path, *args), *args], [*expected, *twins], strict=True):
        if np.asarray(want).dtype == np.float32:
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max(initial=0), strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_repeats_scratch_and_the_bounds_flag(host, export):
    path, x, ids = export(smear), np.arange(50, dtype="i4"), np.arange(777, dtype="i4") * 7 % 50
    agree(host, path, smear, x, ids, 67)
    with pytest.raises(Refused, match=r"index 50 is outside dimension 0 of x, whose extent is 50, at i=\d*7\b"):
        host(path, x, ids + 1, 0)
    agree(host, path, smear, x, ids[:0], 2)
    with pytest.raises(Refused, match=r"rounds .*2147483647"):
        host(path, x, ids, 2**31)


def test_prints_and_asserts_give_their_values_and_positions(host, export, capsys):
    @kg.kernel(signature="f32[R, C], None, i32")
    def show(x, scale, most):
        r, c = kg.axes(2)
        assert scale is None
        kg.debug_print(f"{{x}} is {x[r, c]}", x[r, c] > 1, -r, where=(r > 0) & (c < most))
        assert x[r, c] >= 0, f"{x[r, c]} is negative"

    path, x = export(show), np.float32([[0, 0], [0.1, 2]])
    host(path, x, 2)
    assert capsys.readouterr().out == "[r=1, c=0] {x} is 0.1 False -1\n[r=1, c=1] {x} is 2.0 True -1\n"
    with pytest.raises(Refused, match=r"-1\.5 is negative, at r=0, c=1"):
        host(path, np.float32([[0, -1.5]]), 2)
    host(path, np.zeros((2, 1030), np.float32), 1027)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 1025 and lines[-1].startswith("... and 3 more")


def test_a_function_may_be_given_none(host, export):
    path = export(lambda x, mask, y: kg.ops.add(x, y) if mask is None else x, "f32[N], None, f32[N]", name="masked")
    np.testing.assert_array_equal(host(path, np.float32([1, 2]), np.float32([3, 4])), [[4, 6]])


def test_narrow_types_scalars_and_written_arguments(host, export):
    counts, halves = np.uint8([1, 2, 3, 254, 255]), np.float16([0.5, -1, 2, 0, 7])
    agree(host, export(narrow), narrow, counts, halves, np.array(1, "f4"), True, np.uint32(2**32 - 2), 2.5)


def test_shapes_are_checked(host, export):
    with pytest.raises(Refused, match=r"b\.shape0 is 4, but the signature has K, which is 3"):
        host(export(matmul), normal(2, 3), normal(4, 2))
    with pytest.raises(Refused, match=r"a .*f32\[M, K\]"):
        host(export(matmul), normal(3), normal(3, 2))


def test_each_variant_is_picked_where_it_fits(host, export):
    path = export(softmax, "f32[R, C]", variants=["x4", "subgroups"], typical={"C": 256})
    variants = json.loads(path.read_bytes())["variants"]
    assert [(v["multiples"], v["features"]) for v in variants[:2]] == [
        ({"x.shape1": 4}, ["subgroups"]),
        ({"x.shape1": 4}, []),
    ]
    for columns in 300, 301:
        agree(host, path, softmax, normal(5, columns))


def test_the_best_variant_is_the_one_that_runs(host, export):
    path = export(add, variants=["x4"])
    for file in path, path.with_suffix(".js"):
        baseline, variant = file.read_text().split('"variants"')
        file.write_text(f'{baseline}"variants"{variant.replace("the signature", "the variant")}')
    for length, plan in (8, "variant"), (9, "signature"):
        with pytest.raises(Refused, match=f"but the {plan} has"):
            host(path, normal(length), normal(3))


def test_tensors_that_span_several_bindings(host, export, monkeypatch):
    limits = dataclasses.replace(PROFILES["webgpu"].limits, max_binding_bytes=1024)
    monkeypatch.setitem(PROFILES, "webgpu", dataclasses.replace(PROFILES["webgpu"], limits=limits))
    path = export(add, typical={"N": 500})
    for length in 511, 100:
        agree(host, path, add, normal(length), normal(length) + 1)
    with pytest.raises(Refused, match=r"x takes 2052 bytes, .* at most 2048"):
        host(path, normal(513), normal(513))


def lookup_and_mix(table, ids, w, rows):
    hidden = kg.ops.relu(kg.ops.embedding(ids, table) @ w.T) * 0.1
    return kg.ops.softmax(hidden).reshape(-1), kg.ops.embedding(rows, hidden).T


def test_a_function_of_several_ops(host, export):
    path = export(lookup_and_mix, "f32[V, 8], i32[M], f32[N, 8], i32[2]")
    table, ids, w = normal(9, 8), np.int32([8, 0, 3]), normal(3, 8)
    agree(host, path, lookup_and_mix, table, ids, w, np.int32([2, 0]))
    with pytest.raises(Refused, match="outside"):
        host(path, table, ids, w, np.int32([3, 0]))


@kg.kernel(signature="i32, i32, f32, f32, u32")
def arithmetic(a, b, x, y, u):
    assert a == 12345, (
        f"<{a // b} {a % b} {a * b * 99991 ^ 1} {a**b} {a << b} {a >> b} {~a} {a & b} {a | b} {abs(a) - b} {-(a ^ b)} "
        f"{kg.maximum(x, y)} {kg.minimum(x, y)} {x + y} {x - y} {x * y} {x / y} {x // y} {x % y} {abs(x) ** y} {-x} "
        f"{kg.floor(x)} {kg.ceil(x)} {kg.sqrt(abs(y))} {kg.cast(x * 1e9, kg.i32)} {kg.cast(a * 77, kg.u8)} {u >> 3} "
        f"{u + u} {kg.where(kg.isnan(x) | kg.isinf(y * 3e38), a, b)} {kg.where(~kg.isfinite(x) ^ (x <= y), 1, 2)} "
        f"{kg.where((a < b) & (x != y), x, y)} {{0}}>"
    )


@pytest.mark.parametrize("args", [(-7, 3, -7.5, 2.0, 2**32 - 5), (7, -3, 0.3, -0.75, 9), (-1, 33, 5.0, 5.0, 2**31)])
def test_hosts_evaluate_checks_as_kgen_does(host, export, args):
    def numbers(error):
        *shown, braces = re.search("<(.*)>", str(error.value))[1].split()
        return np.float64(shown), braces

    with kg.device("cpu"), pytest.raises(kg.ShapeError) as expected:
        arithmetic(*args[:4], np.uint32(args[4]))
    with pytest.raises(Refused) as refused:
        host(export(arithmetic), *args)
    (got, braces), (want, _) = numbers(refused), numbers(expected)
    assert braces == "{0}"
    np.testing.assert_allclose(got, want, rtol=2**-23)


def test_names_and_docstrings_stay_text(host, export):
    def awkward(__proto__, constructor, größe):
        """*/ throw 1; /* </script> <!-- `${a}` \\ "' \u2028 \ud800"""
        (i,) = kg.axes(1)
        assert größe > 0, "`${fail()}` $& </script> {0.__class__} \u2028"
        return (__proto__[i] + constructor * größe).order(i)

    path = export(kg.kernel(awkward), "f32[N], f32, f32", name="größe #1 `x`")
    assert "</script" not in path.with_suffix(".js").read_text()
    assert host(path, np.float32([1, 2]), 3.0, 2.0)[0].tolist() == [7, 8]
    with pytest.raises(Refused, match=re.escape("`${fail()}` $& </script> {0.__class__}")):
        host(path, np.float32([1, 2]), 3.0, 0.0)


@pytest.mark.parametrize("run", [run_in_python, run_in_rust])
def test_spirv_bundles(run, export):
    agree(run, export(smear, target="spirv", profile="vulkan1.3"), smear, np.int32([4, 5]), np.int32([1, 0, 1]), 2)


@pytest.mark.parametrize("run", [run_in_python, run_in_rust])
def test_a_stored_version_1_bundle_still_runs(run, tmp_path):
    for file in STORED.parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    results = run(tmp_path / STORED.name, np.int32([10, 20]), np.int32([1, 0, 1]), 2)
    assert [result.tolist() for result in results] == [[23, 55, 65], 143]


@pytest.mark.parametrize("run", [run_in_python, run_in_rust])
def test_a_shader_of_another_bundle_is_refused_and_one_saved_on_windows_is_not(run, export):
    path = export(add)
    shader = path.with_suffix(".0.wgsl")
    shader.write_bytes(b"\xef\xbb\xbf" + shader.read_bytes().replace(b"\n", b"\r\n"))
    agree(run, path, add, normal(5), normal(5))
    shader.write_text(kg.compile(add, "f32[5], f32[5]").dispatches[0].code)
    with pytest.raises(Refused, match="not the shader that its manifest was written with"):
        run(path, normal(5), normal(5))


def test_encode_works_on_the_application_s_buffers(browser, export):
    body = """
        const {STORAGE, COPY_SRC, COPY_DST, MAP_READ} = GPUBufferUsage;
        const tensor = (values) => {
            const buffer = device.createBuffer({size: 16, usage: STORAGE | COPY_SRC | COPY_DST});
            device.queue.writeBuffer(buffer, 0, Int32Array.from(values));
            return {buffer, shape: [values.length]};
        };
        const x = tensor([10, 20]), ids = tensor([1, 0, 1]), mine = tensor([]).buffer, errors = [];
        let encoder = device.createCommandEncoder();
        const [first] = kernel.encode(encoder, {x, ids, rounds: 2});
        const [second] = kernel.encode(encoder, {x: first, ids, rounds: 1}, [mine]);
        const small = device.createBuffer({size: 8, usage: STORAGE});
        const staging = device.createBuffer({size: 12, usage: COPY_DST | MAP_READ});
        for (const output of [x.buffer, small, staging]) {
            try { kernel.encode(encoder, {x, ids, rounds: 1}, [output]); } catch (e) { errors.push(String(e)); }
        }
        encoder.copyBufferToBuffer(mine, 0, staging, 0, 12);
        device.queue.submit([encoder.finish()]);
        await kernel.check();
        encoder = device.createCommandEncoder();
        kernel.encode(encoder, {x, ids: x, rounds: 0});
        device.queue.submit([encoder.finish()]);
        await kernel.check().catch((e) => errors.push(e instanceof module.BoundsError && e.message));
        await kernel.check();
        kernel.destroy();
        await staging.mapAsync(GPUMapMode.READ);
        return [second.buffer === mine, [...new Int32Array(staging.getMappedRange())], errors];
    """
    is_mine, values, errors = browser.with_kernel(export(smear), body)
    assert is_mine and values == [56, 79, 79]
    for error, text in zip(
        errors, ["shares memory with x", "buffer of 16 bytes", "STORAGE", "outside dimension 0 of x"], strict=True
    ):
        assert text in error


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ("{x}", "y is missing"),
        ("{x, y: x, z: 1}", "no argument z"),
        ("{x, y: x.data}", "its shape must be 1 whole"),
        ("{x, y: {data: [1, 2], shape: [2]}}", "must be a Float32Array, not Array"),
        ("{x, y: {data: new Float64Array(2), shape: [2]}}", "not Float64Array"),
        ("{x, y: {data: new Float32Array(3), shape: [2]}}", "y has 3 elements"),
    ],
)
def test_the_module_names_a_wrong_argument(browser, export, args, text):
    body = f"const x = {{data: new Float32Array(2), shape: [2]}}; await kernel.run({args});"
    with pytest.raises(Refused, match=f"ShapeError: add: .*{text}"):
        browser.with_kernel(export(add), body)


def test_the_module_needs_only_the_baseline_s_features(browser, export):
    body = "return [module.features, ...(await kernel.run({x: {data: new Float32Array(4), shape: [1, 4]}}))[0].data];"
    optional = export(softmax, "f32[R, C]", variants=["subgroups"], name="optional")
    assert browser.with_kernel(optional, body, features=[]) == [["subgroups"], 0.25, 0.25, 0.25, 0.25]
    with pytest.raises(Refused, match="DeviceError: softmax: it needs the feature subgroups"):
        browser.with_kernel(export(softmax, "f32[R, C]", features=["subgroups"]), body, features=[])


def test_the_module_checks_limits(browser, export):
    module = export(add).with_suffix(".js")
    module.write_text(module.read_text().replace('"bindings": 3', '"bindings": 9'))
    with pytest.raises(Refused, match="maxStorageBuffersPerShaderStage of 9, and the device has 8"):
        browser.with_kernel(module, "")


def test_typescript_knows_the_arguments_and_results(tmp_path):
    judges.require("tsc")
    program = kg.compile(narrow)
    program.manifest["doc"] = "*/ not code /*"
    program.save(tmp_path, host="js")
    (tmp_path / "use.ts").write_text("""
        import load, {features} from "./narrow.js";
        export async function use(adapter: GPUAdapter, encoder: GPUCommandEncoder, buffer: GPUBuffer) {
          const kernel = await load(await adapter.requestDevice({requiredFeatures: [...features]}));
          const tensor = <Data>(data: Data) => ({data, shape: [1]}), scalars = {negate: true, seed: 1, factor: 2};
          const tensors = {counts: tensor(new Uint8Array(1)), halves: tensor(new Uint16Array(1))};
          const [, , words] = await kernel.run({...tensors, base: tensor(new Float32Array(1)), ...scalars});
          // @ts-expect-error
          await kernel.run({...tensors, base: tensor(new Int32Array(1)), ...scalars});
          const resident = {buffer, shape: [1]};
          const [first] = kernel.encode(encoder, {counts: resident, halves: resident, base: resident, ...scalars});
          return [words.data satisfies Uint32Array, first.buffer satisfies GPUBuffer];
        }
    """)
    command = ["tsc", "--noEmit", "--strict", "--lib", "es2022,dom", "use.ts"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_example_page_shows_the_oracle_s_answers(browser, tmp_path):
    """KGEN_SCREENSHOT names a file for a picture of the page."""

    def check(name, function, tolerance, **constants):
        code = """async (name) => {
            const {args, result} = (await import("./page.js")).latest[name];
            const plain = (x) => (x.data ? {data: new Uint8Array(x.data.buffer).toHex(), shape: x.shape} : x);
            return [...Object.values(args), result].map(plain);
        }"""
        dtype = np.uint8 if name == "sharpen" else np.float32
        *args, result = (
            np.frombuffer(bytes.fromhex(x["data"]), dtype).reshape(x["shape"]) if isinstance(x, dict) else float(x)
            for x in browser.do("evaluate", code, name)
        )
        with kg.device("cpu"):
            np.testing.assert_allclose(result, function(*args, **constants).astype(float), rtol=0, atol=tolerance)
        assert result.std() > 20
        return args

    def status_after(before):
        browser.do("wait", f"!document.getElementById('status').textContent.startsWith('{before}')")
        return browser.do("evaluate", "() => document.getElementById('status').textContent", None)

    page.build(tmp_path)
    browser.do("open", browser.url(tmp_path / "index.html"))
    assert status_after("Opening").startswith("Running on")
    # A pixel may round either way. Scores of several hundred carry an error of 1e-4 into weights, on values up to 280.
    check("sharpen", page.sharpen, 1)
    check("attention", kg.ops.attention, 0.03, scale=1.0)
    assert browser.do("evaluate", "() => document.body.innerText", None).count(" ms, ") == 2
    browser.do("screenshot", os.environ.get("KGEN_SCREENSHOT") or str(tmp_path / "page.png"))
    browser.do("evaluate", "async () => void (window.latest = (await import('./page.js')).latest)", None)
    browser.do("fill", "#amount", "-1")
    browser.do("wait", "latest.sharpen.args.amount === -1")
    assert check("sharpen", page.sharpen, 1)[1] == -1
    browser.do("upload", "#file", str(tmp_path / "page.js"))
    assert "decode" in status_after("Running")
