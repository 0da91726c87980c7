"""Large products take their tiles in bands, which changes no answer."""

import numpy as np
import pytest

import kgen as kg
from examples import kernels
from kgen.compiler.lowering import grid
from kgen.compiler.scheduling.bands import find_band
from kgen.ir.machine import Sizes
from kgen.runtime.simulator import tensor_core_target
from tests.programs.devices import open_device
from tests.programs.running import as_if_large
from tests.support.plans import plan_of


@pytest.fixture
def bands(monkeypatch):
    """For each band that lowering finds, the rows of tiles in it and in all."""
    found = []

    def spy(state, stage, counts):
        band = find_band(state, stage, counts)
        if band.rows:
            found.append((band.height, state.typical(counts[band.rows])))
        return band

    monkeypatch.setattr(grid, "find_band", spy)
    return found


@pytest.mark.parametrize("target", ["tensor-cores", "webgpu"])
@pytest.mark.parametrize("shapes", ["literal", "uniform"])
def test_each_tile_is_taken_once(target, shapes, bands):
    @kg.kernel(shapes=shapes)
    def accumulate(out, a, b):
        n, i, j, k = kg.axes(4)
        out[n, i, j] += kg.sum(a[n, i, k] * b[n, k, j], over=k)

    rng = np.random.default_rng(0)
    with open_device(target), as_if_large(Sizes(band_height=3, banded_cache_share=0)):
        for batch, rows in (2, 150), (3, 70), (1, 200):
            a, b = (rng.integers(-3, 4, (batch, *shape)).astype(np.float32) for shape in [(rows, 4), (4, 400)])
            out = np.ones((batch, rows, 400), np.float32)
            accumulate(out, a, b)
            np.testing.assert_array_equal(out, 1 + a @ b)
    assert any(rows % height for height, rows in bands), "no band was short"


@pytest.mark.parametrize(
    ("kernel", "signature", "has_bands"),
    [
        (kernels.matmul, "f16[2048, 4096], f16[4096, 32000]", True),
        (kernels.matmul, "f16[32000, 4096], f16[4096, 1024]", False),
        (kernels.attention, ", ".join(["f16[1, 8, 65536, 128]"] * 3), False),
    ],
)
def test_only_an_operand_that_outgrows_the_cache_brings_bands(kernel, signature, has_bands, bands):
    plan_of(kernel, signature, tensor_core_target())
    assert bool(bands) == has_bands
