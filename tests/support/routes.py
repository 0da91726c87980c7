"""Runs thread IR by each route from a printer to a driver."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from kgen.codegen.glsl import print_glsl
from kgen.codegen.spirv import FunctionWriter, write_spirv
from kgen.codegen.wgsl import print_wgsl
from kgen.errors import DeviceError
from kgen.ir.emit import Emitter
from kgen.ir.nodes import remove_dead
from kgen.ir.pointwise import storage_type
from kgen.ir.target import PROFILES
from kgen.ir.thread import Buffer, Shader, Uniform, has_effect, parameter_layout
from kgen.ir.types import DTYPES, i32
from kgen.ir.verify import verify_shader
from tests.support import judges

TYPES = {storage_type(dtype): dtype for dtype in DTYPES.values() if dtype.itemsize >= 4}


class Program(Emitter):
    """A shader under construction, with the data that it runs on."""

    def __init__(self, threads=8, groups=(1, 1)):
        super().__init__()
        self.shader, self.groups = Shader("test", threads, [], [], [], self.root), groups
        self.data, self.values, self.starts = {}, [], None
        self.thread = self.builtin("thread")
        self.index = self.op("add", self.op("mul", self.builtin("group_x"), threads), self.thread)

    def buffer(self, data, access="read", width=1, name="data"):
        buffer = Buffer(name, TYPES[data.dtype], width, access)
        self.shader.buffers.append(buffer)
        self.data[buffer] = np.ascontiguousarray(data)
        return buffer

    def output(self, shape, dtype=np.int32, width=1, name="out"):
        return self.buffer(np.full(shape, 99, dtype), "write", width, name)

    def shared(self, dtype, length, width=1, access="write", name="scratch"):
        self.shader.shared.append(Buffer(name, dtype, width, access, length))
        return self.shader.shared[-1]

    def uniform(self, name, value, dtype):
        self.shader.uniforms.append(Uniform(name, dtype))
        self.values.append(np.array(value, storage_type(dtype)).tobytes())
        return self.pure("uniform", dtype, name=name)

    def int(self, value):
        return self.const(value, i32)

    def barrier(self, storage=False):
        self.add("barrier", storage=storage)

    def finish(self, addressed=False):
        """The shader, and its parameter block less any addresses."""
        remove_dead(self.root, has_effect)
        shader = replace(self.shader, addressed=addressed)
        verify_shader(shader)
        judges.judge(shader)
        offsets, size = parameter_layout(shader)
        block = bytearray(size)
        for offset, value in zip(offsets, self.values, strict=True):
            block[offset : offset + len(value)] = value
        return shader, bytes(block[8 * len(shader.buffers) * addressed :])


@dataclass(frozen=True)
class Route:
    """`device` is 0 for the first that the API lists, and -1 for the last: in CI, the two versions of lavapipe."""

    language: str
    api: str
    device: int = 0
    addressed: bool = False

    def __str__(self):
        return f"{self.language}-{self.api}-{'last' if self.device else 'first'}{'-addressed' * self.addressed}"

    @property
    def target(self):
        if self.api != "wgpu":
            return _backend(self.api, self.device).target
        offered = _wgpu_device(self.device).features
        features = {feature for name, feature in _WGPU_FEATURES.items() if name in offered}
        return replace(PROFILES["webgpu"], features=frozenset(features))

    def require(self, feature):
        if feature not in self.target.features:
            judges.unavailable(f"the device of {self} lacks {feature}")

    def run(self, program):
        """What each buffer holds afterwards."""
        shader, uniforms = program.finish(self.addressed)
        arrays = [program.data[buffer] for buffer in shader.buffers]
        if self.api == "wgpu":
            code = print_wgsl(shader, "naga") if self.language == "wgsl" else write_spirv(shader)
            results = _run_in_wgpu(_wgpu_device(self.device), code, shader, arrays, uniforms, program.groups)
        else:
            backend = _backend(self.api, self.device)
            results = _run_in_backend(backend, self._build(backend, shader), arrays, uniforms, program)
        return {
            buffer: np.frombuffer(result, array.dtype).reshape(array.shape)
            for buffer, array, result in zip(shader.buffers, arrays, results, strict=True)
        }

    def _build(self, backend, shader):
        if self.language != "glsl":
            return backend.build(shader)
        judges.require("glslang")
        binary = judges.compile_glsl(print_glsl(shader))
        with mock.patch.object(FunctionWriter, "write", return_value=binary) as write:
            pipeline = backend.build(shader)
        assert write.called, "the backend did not take the GLSL"
        return pipeline


def vulkan_route(language, feature, has_it, addressed=False):
    """The route to whichever device's target has a feature."""
    routes = [Route(language, "vulkan", device, addressed) for device in (0, -1)]
    return next((r for r in routes if has_it(r.target)), None) or judges.unavailable(f"no Vulkan device has {feature}")


_WGPU_FEATURES = {"subgroup": "subgroups", "shader-int64": "i64", "shader-float32-atomic": "float_atomics"}


@functools.cache
def _wgpu_device(place):
    import wgpu

    adapters = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] != "OpenGL"]
    if not adapters:
        judges.unavailable("wgpu finds no driver")
    features = [name for name in _WGPU_FEATURES if name in adapters[place].features]
    return adapters[place].request_device_sync(required_features=features)


@functools.cache
def _backend(api, place):
    if api == "simulator":
        from kgen.runtime.simulator import SimulatorBackend, tensor_core_target

        return SimulatorBackend(tensor_core_target())
    from kgen.runtime.backends import vulkan

    try:
        usable = [adapter for adapter in vulkan.adapters() if not adapter.problem]
    except DeviceError as error:
        judges.unavailable(error.message)
    if not usable:
        judges.unavailable("no Vulkan 1.3 device")
    return vulkan.open_backend(usable[place].number)


def _run_in_backend(backend, pipeline, arrays, uniforms, program):
    buffers = [backend.allocate(array.nbytes + -array.nbytes % 16) for array in arrays]
    results = [np.empty(array.nbytes, np.uint8) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        backend.write(buffer, array.reshape(-1).view(np.uint8))
    starts = program.starts
    if starts and min(starts) < 0:  # A card's addresses can be so small that such a start wraps around.
        starts = [(each.address + start) % 2**64 - each.address for each, start in zip(buffers, starts, strict=True)]
    backend.launch(pipeline, buffers, starts, uniforms, *program.groups)
    for buffer, result in zip(buffers, results, strict=True):
        backend.read(buffer, 0, result)
        backend.free(buffer)
    return results


def _run_in_wgpu(device, code, shader, arrays, uniforms, groups):
    """kgen's own wgpu backend takes only WGSL."""
    kinds = ["read-only-storage" if buffer.access == "read" else "storage" for buffer in shader.buffers]
    buffers = [device.create_buffer_with_data(data=array, usage="STORAGE|COPY_SRC") for array in arrays]
    if uniforms:
        kinds.append("uniform")
        buffers.append(device.create_buffer_with_data(data=uniforms + bytes(-len(uniforms) % 16), usage="UNIFORM"))
    layout = device.create_bind_group_layout(
        entries=[{"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
    )
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": device.create_shader_module(code=code), "entry_point": "main"},
    )
    entries = [{"binding": n, "resource": {"buffer": buffer}} for n, buffer in enumerate(buffers)]
    encoder = device.create_command_encoder()
    work = encoder.begin_compute_pass()
    work.set_pipeline(pipeline)
    work.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
    work.dispatch_workgroups(*groups)
    work.end()
    device.queue.submit([encoder.finish()])
    return [device.queue.read_buffer(buffer) for buffer in buffers[: len(arrays)]]
