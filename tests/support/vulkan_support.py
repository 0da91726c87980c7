"""Fixtures and a shader for the tests of the Vulkan backend."""

import functools
import os
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kgen.errors import DeviceError
from kgen.ir.emit import Emitter
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import i32
from kgen.runtime.backends import vulkan
from tests.support.judges import unavailable

try:
    from kgen.runtime.backends.vulkan.api import vk
    from kgen.runtime.backends.vulkan.backend import VulkanBackend
    from kgen.runtime.backends.vulkan.instance import shared_instance
    from kgen.runtime.backends.vulkan.physical import physical_devices

    ADAPTERS = [adapter for adapter in vulkan.adapters() if not adapter.problem]
except DeviceError:
    ADAPTERS = []


@functools.cache
def can_validate():
    try:
        return bool(shared_instance(True))
    except DeviceError:
        return False


@pytest.fixture(scope="module")
def private_cache(tmp_path_factory):
    if not ADAPTERS:
        unavailable("there is no Vulkan 1.3 device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=ADAPTERS or [None], ids=lambda adapter: adapter and adapter.driver.split(" (")[0])
def physical(request):
    found = physical_devices(shared_instance(can_validate()))
    return next(p for p in found if replace(p.adapter, number=request.param.number) == request.param)


@pytest.fixture
def open_device(physical):
    """Opens backends, and afterwards closes them and checks that the layer saw nothing wrong, leaks included."""
    opened = []
    physical.instance.messages.clear()

    def open_one(force_staging=False):
        opened.append(VulkanBackend(physical, force_staging))
        return opened[-1]

    yield open_one
    for backend in opened:
        backend.close()
    assert physical.instance.messages == []


def adder(addressed, inputs=1, uniforms=1, in_place=False):
    """out[i] = the sum of every input at i, and of every uniform; plus out[i] itself if `in_place`."""
    code, out = Emitter(), Buffer("out", i32, access="write")
    sources = [Buffer(f"x{n}", i32) for n in range(inputs)]
    index = code.op("add", code.op("mul", code.builtin("group_x"), 64), code.builtin("thread"))
    terms = [code.load(buffer, index) for buffer in sources + [out] * in_place]
    terms += [code.pure("uniform", i32, name=f"u{n}") for n in range(uniforms)]
    code.store(out, index, functools.reduce(functools.partial(code.op, "add"), terms))
    return Shader(
        "adder", 64, [*sources, out], [], [Uniform(f"u{n}", i32) for n in range(uniforms)], code.root, addressed
    )


def ints(*values):
    return struct.pack(f"{len(values)}i", *values)


def upload(backend, values, dtype=np.int32):
    data = np.array(values, dtype).view(np.uint8)
    buffer = backend.allocate(data.size + 15 & -16)
    backend.write(buffer, data)
    return buffer


def download(backend, buffer, count=64, dtype=np.int32, offset=0):
    out = np.empty(count, dtype)
    backend.read(buffer, offset, out.view(np.uint8))
    return out


def spy(monkeypatch, name):
    calls, real = [], getattr(vk, name)
    monkeypatch.setattr(vk, name, lambda *args: (calls.append(args), real(*args))[1])
    return calls


def python(code, **environment):
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=root, env=os.environ | environment
    )
    assert run.returncode == 0, run.stderr
    return run.stdout
