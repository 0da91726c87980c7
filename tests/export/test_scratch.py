"""Scratch whose size has a named extent lies side by side where it must, in every host."""

import json
import math
import shutil

import pytest

import kgen as kg
from kgen import ops
from tests.support import SAMPLES
from tests.support.devices import open_device
from tests.support.hosts import Refused, run_in_python, run_in_rust

from .test_hosts import agree, browser, host, normal  # noqa: F401

STORED = SAMPLES / "bundles" / "version3" / "layers.json"
SIGNATURE, TYPICAL = "f32[N, 12]", {"N": 1000}


def layers(x):
    """The lifetimes of a transformer: three arrays that are live together, and later one four times as wide.

    The scans keep the steps from fusing.
    """
    x = ops.cumsum(x, 1)
    q = ops.cumsum(x, 1)
    k = ops.cumsum(q, 1)
    v = ops.cumsum(k, 1)
    y = ops.cumsum(ops.cumsum(q * k + v[::-1], 1) + x, 1)
    return ops.cumsum(ops.tile(ops.cumsum(y, 1), (1, 4)) + y[:, :1], 1)


def value_of(expression, values):
    if not isinstance(expression, list):
        return value_of(values[expression], values) if isinstance(expression, str) else expression
    operators = {"+": sum, "*": math.prod, "//": lambda pair: pair[0] // pair[1], "max": max, "min": min}
    return operators[expression[0]]([value_of(operand, values) for operand in expression[1:]])


@pytest.fixture(scope="module")
def program():
    return kg.compile(layers, SIGNATURE, typical=TYPICAL)


@pytest.mark.parametrize("rows", [100, 1000, 54321])
def test_scratch_is_little_more_than_is_live_at_once(program, rows):
    manifest = program.manifest
    values = {"x.shape0": rows, "x.shape1": 12} | {entry["name"]: entry["value"] for entry in manifest["values"]}
    scratch = [value_of(tensor["shape"][0], values) for tensor in manifest["tensors"] if "scratch" in tensor["name"]]
    # At most `y`, its running sum and the wide array are live.
    assert manifest["version"] == 3 and sum(scratch) <= 1.25 * 6 * rows * 12 * 4


def test_a_bundle_that_needs_no_offsets_keeps_its_version():
    assert kg.compile(layers, "f32[1000, 12]").manifest["version"] == 1
    assert kg.compile(lambda x: ops.cumsum(ops.cumsum(x, 1), 1), SIGNATURE, name="sums").manifest["version"] == 1


def test_offsets_follow_the_extents_of_each_call(host, program, tmp_path):  # noqa: F811
    path = program.save(tmp_path, host="js")[-1]
    # The JavaScript host grows its buffers by half in the second call, and uses them again in the third.
    for rows in 80, 90, 119, 1, 0:
        agree(host, path, layers, normal(rows, 12))


@pytest.mark.driver
@pytest.mark.parametrize(("target", "api"), [("wgsl", "wgpu"), ("spirv", "vulkan")])
def test_one_loaded_program_takes_calls_of_several_sizes(target, api, tmp_path):
    path = kg.compile(layers, SIGNATURE, target, typical=TYPICAL).save(tmp_path)[-1]
    loaded = kg.load_program(path, open_device(api))
    for rows in 77, 76, 7, 77:
        agree(lambda _, x: [loaded(x)], path, layers, normal(rows, 12))


@pytest.mark.parametrize("run", [run_in_python, run_in_rust])
def test_a_stored_version_3_bundle_still_runs(run, tmp_path):
    agree(run, shutil.copytree(STORED.parent, tmp_path / "copy") / STORED.name, layers, normal(33, 12))


@pytest.mark.parametrize("run", [run_in_python, run_in_rust])
@pytest.mark.parametrize("value", [-256, 4])
def test_an_offset_at_which_nothing_can_be_bound_is_refused(run, value, tmp_path):
    path = shutil.copytree(STORED.parent, tmp_path / "copy") / STORED.name
    manifest = json.loads(path.read_bytes())
    next(entry for entry in manifest["values"] if entry["name"] == "<offset 0>")["value"] = value
    path.write_text(json.dumps(manifest))
    with pytest.raises(Refused, match="offset"):
        run(path, normal(33, 12))
