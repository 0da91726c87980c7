"""Manifests and their schema, `kg.load_program`, and exporting ops and plain functions."""

import copy
import html
import json
import logging
import os
import re
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import kgen as kg
from examples.kernels import softmax
from kgen import ops
from kgen.cli import main
from kgen.codegen.manifest import HOST_OPS
from kgen.export.schema import first_problem, schema
from tests.export.test_hosts import STORED, add, arithmetic, narrow, normal, smear
from tests.support.devices import open_device
from tests.support.spread import THOROUGH


@pytest.fixture
def loaded(tmp_path):
    with open_device("wgpu") as device:
        yield lambda *args, **options: kg.load_program(kg.compile(*args, **options).save(tmp_path)[-1])
        device.synchronize()


@pytest.fixture
def stored(tmp_path):
    for file in STORED.parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path / STORED.name


def test_manifests_follow_the_schema():
    jsonschema.Draft202012Validator.check_schema(schema())
    assert set(schema()["$defs"]["operation"]["properties"]["op"]["enum"]) == {"const", "scalar", *HOST_OPS}
    manifests = [json.loads(STORED.read_bytes()), kg.compile(ops.layer_norm, "f16[M, 8]").manifest]
    for manifest in [*manifests, *(kg.compile(kernel).manifest for kernel in (smear, narrow, arithmetic))]:
        jsonschema.Draft202012Validator(schema()).validate(manifest)
        assert first_problem(manifest) is None


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


def test_a_manifest_with_any_field_changed_opens_or_is_refused_clearly(stored):
    from kgen.export.reading import read_bundle

    original, rng, refusals = json.loads(stored.read_bytes()) | {"variants": []}, np.random.default_rng(0), 0
    every, judge = list(places(original)), jsonschema.Draft202012Validator(schema())
    junk = [None, -1, 7, 2**70, 1.5, True, "", "../x", [], ["//", 1], {}, {"op": "add", "type": "f32", "args": [1]}]
    for trial in range(3000 if THOROUGH else 120):
        *path, key = every[rng.integers(len(every))]
        parent = manifest = copy.deepcopy(original)
        for step in path:
            parent = parent[step]
        if trial % 4:
            parent[key] = junk[rng.integers(len(junk))]
        else:
            del parent[key]
        assert (first_problem(manifest) is None) == judge.is_valid(manifest), (path, key)
        stored.write_text(json.dumps(manifest))
        try:
            read_bundle(stored)
        except kg.Error:
            refusals += 1
    assert refusals > trial / 2


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"version": 1', '"version": 4', "Upgrade kgen"),
        ('"kgen-plan"', '"other"', "no kgen manifest"),
        ('"target": "wgsl"', '"target": "hlsl"', "cannot run"),
        ('"smear.0.wgsl"', '"../smear.0.wgsl"', "plain file name"),
        ('"smear.0.wgsl"', '"gone.wgsl"', "cannot read .*gone.wgsl"),
        ('"start": "rounds"', '"start": "print(1)"', r"nothing gives print\(1\) a value"),
        ('"doc":', '"name": "again", "doc":', "has name twice"),
        ('"doc":', '"doc"', "not JSON"),
    ],
)
def test_a_bad_bundle_is_named(stored, old, new, text):
    stored.write_text(stored.read_text().replace(old, new))
    with pytest.raises(kg.Error, match=text):
        kg.load_program(stored)


def test_a_bundle_opens_as_other_tools_save_it(stored):
    stored.write_text(json.dumps(json.loads(stored.read_bytes(), parse_int=float), indent=1, sort_keys=True))
    for file in stored.parent.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    with open_device("wgpu"):
        assert kg.load_program(stored.parent)(np.int32([1, 2]), ids=[1, 1], rounds=0)[1] == 4


def test_damaged_shaders_are_refused(tmp_path):
    wgsl, spirv = (kg.compile(add, target=target, name=target).save(tmp_path) for target in ("wgsl", "spirv"))
    for shader, _ in wgsl, spirv:
        shader.write_bytes(shader.read_bytes()[:-40])
    with pytest.raises(kg.Error, match="not a whole SPIR-V"):
        kg.load_program(spirv[1])
    with pytest.raises(kg.Error, match='remove it from "sha256"'):
        kg.load_program(wgsl[1])
    wgsl[1].write_text(json.dumps(json.loads(wgsl[1].read_bytes()) | {"sha256": {}}))
    with open_device("wgpu"), pytest.raises(kg.DeviceError, match=r"wgsl\.0\.wgsl"):
        kg.load_program(wgsl[1])(normal(2), normal(2))


def test_a_loaded_program_takes_arrays_views_and_overlaps(loaded):
    @kg.kernel(signature="i32[N], i32[N]")
    def accumulate(into, x):
        (i,) = kg.axes(1)
        into[i] += x[i]

    program, x = loaded(accumulate), kg.asarray(np.int32([1, 2, 3, 4]))
    assert program(x[1:], x[:-1]) is None and x.tolist() == [1, 3, 5, 7]
    program(x, x)
    assert x.tolist() == [2, 6, 10, 14]
    for args, text in ((x,), "takes the arguments"), ((x, x.astype(kg.f32)), r"x is f32\[4\], but .* i32\[N\]"):
        with pytest.raises(kg.ShapeError, match=text):
            program(*args)
    with pytest.raises(kg.DeviceError, match="x is on cpu"):
        program(x, kg.asarray(x, device="cpu"))
    with pytest.raises(kg.CompileError, match="has no gradient"):
        loaded(add)(*[kg.asarray(normal(2), requires_grad=True)] * 2)
    with pytest.raises(kg.CompileError, match="cannot record"):
        kg.capture(program.__call__)(x, x.copy())


def test_a_device_that_cannot_run_a_bundle_says_why(tmp_path):
    path = kg.compile(smear, features=["subgroups"]).save(tmp_path)[-1]
    with pytest.raises(kg.DeviceError, match="cpu cannot run wgsl"):
        kg.load_program(path, "cpu")
    with pytest.raises(kg.DeviceError, match="needs the feature subgroups"):
        kg.load_program(path, open_device("wgpu", "webgpu"))


def test_a_variant_for_multiples_loads_vectors_and_one_that_changes_nothing_is_dropped(tmp_path):
    program = kg.compile(softmax, "f32[R, C]", variants=["x4", "f16"])
    (variant,) = program.manifest["variants"]
    program.save(tmp_path)
    assert "x: array<vec4" in (tmp_path / variant["dispatches"][0]["file"]).read_text()
    assert variant["multiples"] == {"x.shape1": 4} and variant["dispatches"][0]["file"] != program.dispatches[0].file


def test_what_a_host_could_not_do_is_refused(tmp_path):
    @kg.kernel
    def picky(x):
        assert kg.sin(x) > 0

    (tmp_path / "add.js").write_text("mine")
    for attempt, text in (
        (lambda: kg.compile(picky), "assert cannot use sin"),
        (lambda: kg.compile(add, name="../add"), "cannot be the name of a file"),
        (lambda: kg.compile(add, typical={"M": 4}), "no extent M"),
        (lambda: kg.compile(add, variants=["x3"]), "no variant"),
        (lambda: kg.compile(add, target="glsl").save(tmp_path, host="js"), "needs the wgsl target"),
        (lambda: kg.compile(add, "i64[N], i64[N]", features=["i64"]).save(tmp_path, host="js"), "browsers lack"),
        (lambda: kg.compile(add).save(tmp_path, host="js"), "add.js was not written by kgen"),
    ):
        with pytest.raises(kg.CompileError, match=text):
            attempt()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_notebook_shows_source_and_schedule_as_text():
    program = kg.compile(add)
    program.manifest["doc"] = "<script>"
    shown, (dispatch,) = program._repr_html_(), program.dispatches
    text = html.unescape(re.sub("<[^>]*>", "", shown))
    assert dispatch.code in text and dispatch.schedule in text and "<script>" in text
    assert re.search('<span style="color: #[0-9a-f]+">fn</span>', shown)


def heads(x, weight):
    return x.reshape(x.shape[0], 4, 2).transpose(1, 0, 2)[1:3] * weight, x, x.reshape(-1)


def in_place(x, y):
    x += y.T
    return ops.zeros_like(x)


@pytest.mark.parametrize(
    ("function", "signature", "constants", "calls"),
    [
        (ops.attention, "f32[B, H, L, 4], f32[B, H, S, 4], f32[B, H, S, 4]", {"causal": True},
         [[(1, 1, 1, 4), (1, 1, 5, 4), (1, 1, 5, 4)], [(2, 3, 40, 4), (2, 3, 9, 4), (2, 3, 9, 4)]]),
        (ops.sum, "f32[M, N]", {"axis": 0}, [[(1, 3)], [(7, 1)], [(0, 2)]]),
        (ops.sort, "f32[M, 9]", {}, [[(1, 9)], [(3, 9)]]),
        (heads, "f32[M, 8], f32[]", {}, [[(1, 8), ()], [(5, 8), ()]]),
        (in_place, "f32[M, N], f32[N, M]", {}, [[(3, 3), (3, 3)], [(4, 1), (1, 4)], [(2, 5), (5, 2)]]),
        (ops.flip, "f32[M, N]", {}, [[(1, 3)], [(7, 1)], [(0, 2)], [(5, 9)]]),
    ],
    ids=["attention", "sum", "sort", "views", "in place", "flip"],
)  # fmt: skip
def test_an_exported_function_serves_every_size(loaded, function, signature, constants, calls):
    program = loaded(function, signature, constants=constants)
    for shapes in calls:
        args = [np.asarray(normal(*shape) + n) for n, shape in enumerate(shapes)]
        arrays = [kg.asarray(arg, device="cpu") for arg in args]
        want, got = function(*arrays, **constants), program(*args)
        pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
        for result, answer in (*pairs, *zip(args, arrays, strict=True)):
            np.testing.assert_allclose(result, answer.numpy(), rtol=0, atol=1e-5, strict=True)


def test_ops_join_named_extents_and_take_scalars(loaded):
    program = loaded(ops.concatenate, "f32[M, A], f32[M, B], f32[M, 2]", constants={"axis": 1})
    for rows, first, second in (3, 5, 2), (1, 0, 1), (2, 1, 0):
        parts = [normal(rows, first), normal(rows, second) + 1, normal(rows, 2) + 2]
        np.testing.assert_array_equal(program(*parts), np.concatenate(parts, 1), strict=True)
    program = loaded(lambda x, y: ops.add(y * x, y) / x.shape[0], "f32[N], f32")
    assert program(np.float32([1, 3]), 0.5).tolist() == [0.5, 1]


def test_extents_that_are_equal_but_written_differently_lose_no_write(loaded):
    def skip_connection(x):
        pooled = ops.max_pool2d(x, 2)
        return ops.concatenate([x, ops.interpolate(pooled, scale_factor=2)], 1)

    program, x = loaded(skip_connection, "f32[B, 2, H, W]", typical={"H": 8, "W": 12}), normal(2, 2, 4, 6)
    with kg.device("cpu"):
        np.testing.assert_array_equal(program(x), skip_connection(x), strict=True)


def test_a_reshape_divides_by_a_sum_of_named_extents(loaded):
    def heads_after_a_class_token(x):
        batch, height, width, _ = x.shape
        tokens = ops.concatenate([x[:, 0, :1], x.reshape(batch, height * width, 8)], 1)
        for _ in range(4):
            tokens = tokens.reshape(batch, height * width + 1, -1, 2).reshape(-1, height * width + 1, 8)
        return tokens * 2

    x = normal(2, 3, 5, 8)
    with kg.device("cpu"):
        expected = heads_after_a_class_token(x)
    np.testing.assert_array_equal(loaded(heads_after_a_class_token, "f32[B, H, W, 8]")(x), expected, strict=True)


def test_topk_takes_a_named_length(loaded):
    program = loaded(lambda x: tuple(ops.topk(x, 5)), "i32[2, N]", typical={"N": 4000})
    for length in 5, 37, 9000:
        x = np.maximum(np.int32(normal(2, length) * 4), 0) + np.int32(-(2**31))
        np.testing.assert_array_equal(program(x)[1], np.argsort(~x, kind="stable")[:, :5])


def test_a_branch_on_a_named_extent_becomes_a_check(loaded):
    def branchy(x):
        return x if x.shape[0] == 1 else x * 2.0 if x.shape[0] > 4 else -x

    for _ in range(2):
        assert loaded(branchy, "f32[N]")(np.ones(5, "f4")).tolist() == [2] * 5
    for length, text in (1, "N != 1"), (4, "4 < N"):
        with pytest.raises(kg.ShapeError, match=f"compiled for {text}"):
            loaded(branchy, "f32[N]")(np.ones(length, "f4"))
    assert loaded(branchy, "f32[N]", typical={"N": 3})(np.ones(2, "f4")).tolist() == [-1, -1]


def test_scalars_and_extents_pass_through_a_function_to_its_kernels(loaded):
    @kg.kernel
    def ramp(count, slope, negate):
        i = kg.arange(count)
        return kg.where(negate, -slope * i, slope * i).order(i)

    program = loaded(lambda x, n, slope, negate: ramp(x.shape[0] + 2 * n, slope, negate), "f32[N], i32, f32, bool")
    assert program(normal(1), 1, 0.5, True).tolist() == [0, -0.5, -1]
    assert program(normal(4), -1, 3, False).tolist() == [0, 3]


@pytest.mark.parametrize(
    ("function", "signature", "text"),
    [
        (ops.exp, None, "needs a signature"),
        (ops.exp, "f32[N], f32[N], f32[N]", "lists 3 arguments"),
        (lambda x: x[:: x.shape[0]], "f32[N]", "N is known only at run time"),
        (lambda x: x * len(x), "f32[N]", "N is known only at run time"),
        (lambda x, y: x * (y + 1), "f32[N], f32", "y is known only at run time"),
        (lambda x: x if x.sum() > 0 else -x, "f32[4]", "cannot read an array back"),
        (lambda x: ops.dropout(x, 0.5), "f32[4]", "would repeat one draw"),
        (lambda x: 3, "f32[4]", "no kernel made"),
        (lambda x: x.missing, "f32[4]", "AttributeError"),
    ],
)
def test_a_function_that_cannot_be_exported_is_refused(function, signature, text):
    with pytest.raises(kg.CompileError, match=text):
        kg.compile(function, signature)


def test_the_command_exports_an_op(tmp_path, capsys):
    signature = "f32[1, 1, L, 4], f32[1, 1, L, 4], f32[1, 1, L, 4]"
    flags = "--signature", signature, "--set", "causal=True", "--typical", "L=64", "--host", "js", "-o", str(tmp_path)
    assert main(["compile", "kgen.ops:attention", *flags]) == 0
    assert {"attention.json", "attention.js", "attention.d.ts", "attention.0.wgsl"} <= set(os.listdir(tmp_path))
    assert json.loads((tmp_path / "attention.json").read_bytes())["constants"] == {"causal": "True"}
    for arguments, text in (
        ("kgen.ops:nothing", "has no function nothing"),
        ("kgen.nothing:f", "no module kgen.nothing"),
        ("kgen.ops:exp --host js", "needs -o"),
        ("kgen.ops:exp --typical N", "--typical takes"),
        ("kgen.ops:exp --variants x3", "no variant x3"),
    ):
        assert main(["compile", *arguments.split()]) == 2 and text in capsys.readouterr().err


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    arguments = ["compile", f"{Path(__file__).parents[2]}/examples/kernels.py:saxpy", "--emit", "schedule"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TERM", "xterm")
    assert main(arguments) == 0 and capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(arguments) == 0 and capsys.readouterr().err == "\r\x1b[Kcompiling saxpy\r\r\x1b[K"
    monkeypatch.setenv("KGEN_LOG", "debug")
    assert main(arguments) == 0 and "kgen.export: saxpy: 1 dispatches" in capsys.readouterr().err
    assert not logging.getLogger("kgen").handlers


def test_std_exports_with_named_extents(tmp_path):
    kg.compile(ops.std, "f32[M, N]", constants={"axis": 1, "ddof": 1}).save(tmp_path)
    with open_device("wgpu"):
        program = kg.load_program(tmp_path / "std.json")
        for shape in (2, 3), (3, 70):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            np.testing.assert_allclose(program(x), x.std(1, ddof=1), rtol=1e-5)
