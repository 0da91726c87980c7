"""The examples of images and simulation draw their pictures, and those show what the gallery says."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from examples import images, simulation
from tests.support import peers
from tests.support.spread import THOROUGH


@pytest.fixture(autouse=True)
def on_the_oracle():
    with kg.device("cpu"):
        yield


@pytest.mark.parametrize("example", [images, simulation] if THOROUGH else [images])
def test_the_script_draws_its_picture(example, tmp_path, monkeypatch):
    peers.require("matplotlib")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(example.__file__, run_name="__main__")
    assert (tmp_path / f"{Path(example.__file__).stem}.png").stat().st_size > 10_000


def test_the_pictures_of_images():
    left, right, shift = images.stereo_pair(72)
    assert shift.max() == 3 and (images.disparity(left, right, shifts=4) == shift).mean() > 0.95
    rings = images.hazy_rings(32)
    assert np.ptp(rings) < 20 and np.ptp(images.equalize(rings)) > 200


def test_the_stars_stay_in_their_orbits():
    start, end = (np.linalg.norm(simulation.galaxy(50, steps)[1:], axis=1) for steps in (0, 30))
    np.testing.assert_allclose(end, start, atol=0.06)
