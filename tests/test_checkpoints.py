"""`kg.save` and `kg.load`."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import kgen as kg
from kgen import nn, optim
from kgen.ir.types import DTYPES
from tests.support import SAMPLES, peers

VERSION_1 = SAMPLES / "checkpoint_v1.safetensors"


@pytest.fixture
def path(tmp_path):
    with kg.device("cpu"):
        yield tmp_path / "a checkpoint.safetensors"


def test_every_type_and_layout_comes_back(path, plain_gpu):
    values = np.arange(6).reshape(2, 3)
    state = {name: kg.asarray(values, name).T for name in DTYPES if name != "i64" or name in plain_gpu.features}
    state |= {"scalar": kg.asarray(np.float32(2.5)), "empty": kg.asarray(np.zeros((0, 2), np.float32))}
    kg.save(path, state)
    loaded = kg.load(path, plain_gpu)
    assert list(loaded) == list(state)
    for name, array in state.items():
        assert (loaded[name].dtype, loaded[name].shape, loaded[name].device) == (array.dtype, array.shape, plain_gpu)
        assert loaded[name].numpy().tobytes() == array.numpy().tobytes()


def test_nesting_and_plain_values_come_back(path):
    plain = {"größe": [1, (2.5, None)], 3: {"3": True, 3: 2**64 - 1}, "far": -np.inf, "dict": {}, "lr": 0.1 + 0.2}
    hosts = {"a.b": np.arange(3.0)[::-1], "a": {"b": np.arange(2).astype(">i8")}, "__metadata__": np.ones(1)}
    kg.save(path, (plain, hosts, np.float32(0.5)))
    loaded, arrays, number = kg.load(path)
    assert (loaded, number) == (plain, 0.5)
    assert (arrays["a.b"].tolist(), arrays["a.b"].dtype, arrays["a"]["b"].tolist()) == ([2, 1, 0], np.float64, [0, 1])
    assert arrays["__metadata__"].tolist() == [1]


def test_pytorch_and_kgen_read_each_other(path):
    torch, library = peers.torch(), peers.require("safetensors.torch")
    ours, theirs = (
        kit.Sequential(kit.Conv2d(1, 2, 2), kit.BatchNorm2d(2, dtype=dtype))
        for kit, dtype in ((nn, kg.bf16), (torch.nn, torch.bfloat16))
    )
    kg.save(path, ours.state_dict())
    theirs.load_state_dict(library.load_file(path))
    np.testing.assert_array_equal(theirs[0].weight.detach(), ours[0].weight.numpy())
    library.save_file({key: value + 1 for key, value in theirs.state_dict().items()}, path)
    ours.load_state_dict(kg.load(path))
    assert (ours[1].weight.tolist(), ours[1].num_batches_tracked.item()) == ([2, 2], 1)


def test_a_checkpoint_of_version_1_still_opens(path):
    """It holds a line after one step of AdamW, from weights of 1 with gradients of 2."""
    state, model = kg.load(VERSION_1), nn.Linear(2, 1)
    stepper = optim.AdamW(model.parameters())
    model.load_state_dict(state["model"])
    stepper.load_state_dict(state["optimizer"])
    assert (state["random"], state["loader"]["seed"], stepper.param_groups[0]["lr"]) == ((7, 3), 5, 0.25)
    np.testing.assert_allclose(model.weight.numpy(), [[0.75, 0.75]], rtol=1e-6)
    for parameter in model.parameters():
        parameter.grad = kg.ops.full_like(parameter, 2.0)
    stepper.step()
    np.testing.assert_allclose(model.weight.numpy(), [[0.5, 0.5]], rtol=1e-6)
    assert stepper.state_dict()["state"][1]["step"].item() == 2


_KILLED = """
import os, resource, signal, sys, numpy, kgen as kg
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
kg.save(sys.argv[1], {"x": numpy.ones(100_000)})
"""


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on the size of files")
@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_save_that_ends_halfway_leaves_the_old_file(path, handler):
    kg.save(path, {"x": 1})
    command = [sys.executable, "-B", "-c", _KILLED, path, handler]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=False)
    assert kg.load(path) == {"x": 1}
    if handler == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ and len(os.listdir(path.parent)) > 1
        kg.save(path.with_name("next"), 2)
        assert sorted(os.listdir(path.parent)) == sorted([path.name, "next"])
    else:
        assert "cannot be written" in done.stderr
        assert os.listdir(path.parent) == [path.name]


def test_a_save_keeps_links_and_permissions(path):
    kg.save(path, 1)
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    kg.save(link, 2)
    assert (kg.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o640)


def test_every_truncation_is_refused(path):
    whole = VERSION_1.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(kg.Error, match="cut short" if length else "is empty"):
            kg.load(path)


def with_metadata(version, tree):
    return safetensors.numpy.save({}, {"kgen.version": version, "kgen.tree": tree})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"weights, honestly", "not a safetensors file"),
        (pickle.dumps({"a": list(range(9))}), "opens no pickle"),
        (with_metadata("2", "1"), "version 2, and this kgen reads version 1"),
        (with_metadata("1", "{"), "damaged"),
        (with_metadata("1", '{"set": []}'), "damaged"),
        (with_metadata("1", '{"array": "absent"}'), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(kg.Error, match=message) as caught:
        kg.load(path)
    assert str(path) in str(caught.value)


def test_mistakes_are_named_and_write_nothing(path, monkeypatch):
    looped = []
    looped.append(looped)
    for state, message in (
        ({"net": nn.ReLU()}, r"(?s)net is a ReLU.*state_dict"),
        ({(1, 2): 3}, "keys are strings and integers"),
        (np.array(["a"]), "holds <U1"),
        (looped, "holds itself"),
    ):
        with pytest.raises(kg.Error, match=message):
            kg.save(path, state)
    with pytest.raises(kg.Error, match="path comes first"):
        kg.save({}, path)
    for call in (lambda: kg.save(path / "absent", 1), lambda: kg.load(path)):
        with pytest.raises(FileNotFoundError):
            call()
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(kg.Error, match=r"\[checkpoints\]"):
        kg.save(path, 1)
    assert not os.listdir(path.parent)
