"""Plans and shaders, compared with the files in `expected/`, so that a review sees what a change does to the output.

These tests say nothing of whether the output is right or fast. After a change that is meant, write the files again:

    KGEN_UPDATE_GOLDEN=1 pytest tests/golden
"""

import dataclasses
import hashlib
import os
from pathlib import Path

import pytest

from kgen.codegen.glsl import print_glsl
from kgen.codegen.spirv import write_spirv
from kgen.codegen.wgsl import print_wgsl
from kgen.ir.plan import Repeat
from kgen.ir.target import PROFILES
from kgen.runtime.simulator import tensor_core_target
from tests.golden import kernels
from tests.support.plans import plan_of

EXPECTED = Path(__file__).parent / "expected"

TENSOR_CORES = tensor_core_target()
TARGETS = {
    "webgpu": (PROFILES["webgpu"], print_wgsl),
    "vulkan": (PROFILES["vulkan1.3"], print_glsl),
    "tensor_cores": (TENSOR_CORES, print_glsl),
    "addressed": (dataclasses.replace(TENSOR_CORES, features=TENSOR_CORES.features | {"addresses"}), print_glsl),
}
CASES = [
    ("saxpy", "f32, f32[N], f32[N]", "webgpu"),
    ("transpose", "f32[1024, 1024]", "vulkan"),
    ("softmax", "f32[4096, 1024]", "webgpu"),
    ("long_sum", "f32[4194304]", "addressed"),
    ("running_total", "i32[4096, 256]", "tensor_cores"),
    ("matmul", "f32[64, 64], f32[64, 64]", "webgpu"),
    ("matmul", "f16[128, 64], f16[64, 128]", "tensor_cores"),
    ("quantised_matvec", "f32[1024], i8[1024, 1024], f32[1024, 32]", "addressed"),
    ("conv1d", "f32[8, 256], f32[16, 8, 3]", "vulkan"),
    ("embedding", "f16[1000, 64], i32[512]", "webgpu"),
    ("histogram", "i32[1048576]", "webgpu"),
    ("diffuse", "f32[1048576], i32", "vulkan"),
    ("causal_mean", "f32[64, 16], f32[64, 16]", "webgpu"),
]


def step_lines(steps, indent=""):
    for step in steps:
        if isinstance(step, Repeat):
            yield f"{indent}for {step.counter} in range({step.start}, {step.stop}, {step.step}):"
            yield from step_lines(step.steps, indent + "  ")
            continue
        spirv = write_spirv(step.shader)
        yield f"{indent}dispatch {step.shader.name}"
        yield f"{indent}  grid: {step.grid[0]} by {step.grid[1]}"
        yield f"{indent}  bindings: {', '.join(binding.tensor for binding in step.bindings)}"
        yield f"{indent}  schedule: {step.schedule}"
        yield f"{indent}  SPIR-V: {len(spirv)} bytes, SHA-256 {hashlib.sha256(spirv).hexdigest()[:16]}"


def output_of(name, signature, target):
    """The text of a golden file: the plan, and then each of its shaders."""
    limits, print_shader = TARGETS[target]
    plan = plan_of(getattr(kernels, name), signature, limits)
    lines = [f"{name}({signature}) for {target}", ""]
    lines += [f"tensor {tensor}" for tensor in plan.tensors]
    lines += [f"fault: {fault.message}" for fault in plan.faults]
    lines += step_lines(plan.steps)
    shaders = [print_shader(dispatch.shader) for dispatch in plan.dispatches()]
    return "\n".join([*lines, "", *shaders])


@pytest.mark.parametrize(("name", "signature", "target"), CASES, ids=[f"{case[0]}-{case[2]}" for case in CASES])
def test_output_is_as_recorded(name, signature, target):
    path, output = EXPECTED / f"{name}.{target}.txt", output_of(name, signature, target)
    if os.environ.get("KGEN_UPDATE_GOLDEN") == "1":
        path.write_text(output, encoding="utf-8", newline="\n")
    hint = "If this change is meant, run: KGEN_UPDATE_GOLDEN=1 pytest tests/golden"
    assert output.splitlines() == path.read_text(encoding="utf-8").splitlines(), hint


def test_no_file_is_left_over():
    assert {path.name for path in EXPECTED.iterdir()} == {f"{name}.{target}.txt" for name, _, target in CASES}
