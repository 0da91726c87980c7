"""What the Vulkan backend finds out, chooses and caches as it opens a device."""

import logging
import os
import struct

import numpy as np
import pytest

from kgen.errors import DeviceError
from kgen.runtime.backends import vulkan
from kgen.runtime.backends.probes import ProbeError, lane_shader
from tests.support import vulkan_support
from tests.support.judges import unavailable
from tests.support.vulkan_support import ADAPTERS, adder, can_validate, python, spy

if ADAPTERS:
    from kgen.runtime.backends.vulkan import blocks, matrix_probes
    from kgen.runtime.backends.vulkan.api import ffi, vk
    from kgen.runtime.backends.vulkan.backend import VulkanBackend
    from kgen.runtime.backends.vulkan.instance import shared_instance
    from kgen.runtime.backends.vulkan.physical import FeatureChain, MemoryType, physical_devices

pytestmark = pytest.mark.usefixtures("private_cache")
private_cache, physical, open_device = vulkan_support.private_cache, vulkan_support.physical, vulkan_support.open_device


def test_the_width_is_pinned_where_it_can_vary(physical, open_device, monkeypatch):
    backend, seen, real = open_device(), [], vk.vkCreateComputePipelines
    width = backend.target.limits.subgroup_width

    def create(device, cache, count, info, *rest):
        seen.append((bool(info.stage.pNext), info.stage.flags))
        return real(device, cache, count, info, *rest)

    monkeypatch.setattr(vk, "vkCreateComputePipelines", create)
    monkeypatch.setattr(physical, "pins_width", True)
    for shader in lane_shader(2 * width, [1]), lane_shader(width + 2, [1]), adder(True):
        backend.build(shader)
    assert seen == [(True, vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT), (True, 0), (False, 0)]


def test_every_listed_matrix_shape_passes_its_probe(physical, open_device):
    target = open_device().target
    assert target.cuts_loops == ("llvmpipe" in physical.adapter.name)
    assert {"subgroups", "addresses"} <= target.features
    found = [(unit.operand, unit.c.rows, unit.c.columns, unit.a.columns) for unit in target.matrix_units]
    assert found == physical.matrix_shapes()
    for unit in target.matrix_units:
        assert 1 << len(unit.c_map.lanes) == target.limits.subgroup_width
        assert 1 << len(unit.c_map.elements) == unit.c.length


@pytest.fixture
def matrix_device(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))
    for physical in physical_devices(shared_instance(can_validate())):
        if not physical.adapter.problem and physical.matrix_shapes():
            return physical
    unavailable("no Vulkan device has cooperative matrices")


@pytest.mark.parametrize("fault", ["wrong sums", "opaque a", "opaque b"])
def test_a_faulty_matrix_unit_is_dropped_or_restricted(matrix_device, fault, monkeypatch, caplog):
    real = matrix_probes._MatrixProbe._multiply

    def multiply(self, a, b, *elements):
        spoilt = ["wrong sums", "opaque a", "opaque b"].index(fault)
        return real(self, a, b, *(-each if n == spoilt else each for n, each in enumerate(elements)))

    monkeypatch.setattr(matrix_probes._MatrixProbe, "_multiply", multiply)
    with caplog.at_level(logging.INFO, "kgen.vulkan"):
        backend = VulkanBackend(matrix_device)
    backend.close()
    kept = len(matrix_device.matrix_shapes()) if fault != "wrong sums" else 0
    assert [unit.a_map or unit.b_map for unit in backend.target.matrix_units] == [None] * kept
    assert (f"from the elements of `{fault[-1]}` is wrong" if kept else "from memory is wrong") in caplog.text


def test_fragment_maps_are_fitted_to_coordinates():
    position, lane = np.indices((8, 32))
    rows, columns = lane // 4 + (position & 2) * 4, lane % 4 * 2 + (position & 1) + (position & 4) * 2
    assert matrix_probes.fit_map(rows, columns, 16, 16) == [
        [("column", 1), ("column", 2), ("row", 0), ("row", 1), ("row", 2)],
        [("column", 0), ("row", 3), ("column", 3)],
    ]
    copied, swizzled, junk = (lane % 16, position), (rows, columns ^ rows & 1), (rows * np.nan, columns)
    for coordinates in copied, swizzled, junk:
        with pytest.raises(ProbeError):
            matrix_probes.fit_map(*coordinates, 16, 16)


def test_caches_are_reused_and_bad_ones_rebuilt(open_device, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))
    built, offered, real = spy(monkeypatch, "vkCreateComputePipelines"), [], vk.vkCreatePipelineCache
    monkeypatch.setattr(vk, "vkCreatePipelineCache", lambda *a: (offered.append(a[1].initialDataSize), real(*a))[1])

    def reopen():
        built.clear()
        backend = open_device()
        backend.close()
        return backend.target, bool(built), bool(offered[-1])

    target, *_ = first = reopen()
    assert first == (target, True, False)
    assert reopen() == (target, False, True)
    files = sorted(tmp_path.glob("vulkan/*"))
    assert [file.suffix for file in files] == [".pipelines", ".probes"]
    good = [file.read_bytes() for file in files]
    for bad in [data[:-1] + b"?" for data in good], [data[:30] for data in good], good[::-1]:
        for file, data in zip(files, bad, strict=True):
            file.write_bytes(data)
        assert reopen() == (target, True, False)
    assert reopen() == (target, False, True)
    monkeypatch.setenv("KGEN_CACHE_DIR", str(files[0]))
    assert reopen() == (target, True, False)


def test_memory_types_of_real_cards():
    def choices(flags, *purposes):
        types = [MemoryType(number, each, 0, 1 << 30) for number, each in enumerate(flags)]
        return [blocks.choose_types(types, wishes)[0].type.number for wishes in purposes]

    purposes = (blocks.DEVICE_ONLY, blocks.STAGING, blocks.PARAMETERS)
    assert choices([0x0, 0x1, 0x6, 0xE, 0x7], *purposes) == [1, 3, 4]
    assert choices([0x7, 0x1, 0x6], *purposes) == [1, 2, 0]
    assert choices([0xC1, 0xCE, 0x1, 0x6, 0x7, 0xE], blocks.UNIFIED, *purposes) == [4, 2, 5, 4]


def test_the_bfloat16_features_have_the_layout_of_the_header():
    chain = FeatureChain(["VK_KHR_shader_bfloat16"])
    chain.enable(["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"])
    link = ffi.cast("VkBaseOutStructure *", chain.head)
    while link.pNext:
        link = link.pNext
    assert struct.unpack("IP3I", ffi.buffer(link, 28)) == (1000141000, 0, 1, 0, 1)


@pytest.mark.parametrize(
    ("setup", "environment", "cause"),
    [
        ("sys.modules['vulkan'] = None", {}, "pip install vulkan"),
        (
            "import _cffi_backend as c\nclass F(c.FFI):\n def dlopen(*_): raise OSError\nc.FFI = F",
            {},
            "no Vulkan loader",
        ),
        ("", dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], os.devnull), "no Vulkan driver"),
    ],
    ids=["package", "loader", "driver"],
)
def test_what_is_not_installed_is_named(setup, environment, cause):
    code = f"import sys\n{setup}\nfrom kgen.runtime.backends.vulkan import adapters, DeviceError\n"
    assert cause in python(code + "try: adapters()\nexcept DeviceError as error: print(error)", **environment)


def test_opening_by_number_and_exiting_without_closing(tmp_path):
    with pytest.raises(DeviceError, match="there is no Vulkan device 99"):
        vulkan.open_backend(99)
    code = (
        f"import kgen.runtime.backends.vulkan as v\nprint(v.open_backend({ADAPTERS[0].number}).allocate(16).block.host)"
    )
    assert python(code, KGEN_CACHE_DIR=str(tmp_path), KGEN_VULKAN_STAGING="1") == "None\n"
    assert list(tmp_path.glob("vulkan/*.pipelines"))
