"""Whole runs: the examples, agreement with PyTorch, resuming, capture and memory."""

import functools
import gc
import gzip
import http.server
import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from examples import handwriting, mnist, transformer
from kgen import data, nn, ops, optim
from tests.support import peers
from tests.support.devices import open_device
from tests.support.spread import THOROUGH

LONG_RUNS = ["cpu", "wgpu", "vulkan"] if THOROUGH else ["cpu"]
digits = functools.cache(handwriting.digits)


def stepper(model, optimizer, loss_of=ops.cross_entropy):
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = loss_of(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def bits(model):
    return {key: value.numpy().tobytes() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("api", LONG_RUNS)
def test_a_hundred_steps_of_the_cnn_track_pytorch(api):
    """The rate is low enough that PyTorch agrees with itself in f64, to 3e-6. At higher ones, training is chaotic."""
    torch = peers.torch()
    torch.manual_seed(0)
    peer = mnist.cnn(8, torch.nn)
    with open_device(api):
        model = mnist.cnn(8)
        model.load_state_dict(peer.state_dict())
        ours = stepper(model, optim.AdamW(model.parameters()))
        theirs = stepper(peer, torch.optim.AdamW(peer.parameters()), torch.nn.functional.cross_entropy)
        losses = [
            (ours(x, y).item(), theirs(torch.tensor(x.numpy()), torch.tensor(y.numpy()).long()).item())
            for _, (x, y) in zip(range(100), data.DataLoader(digits()[0], 14, seed=0), strict=False)
        ]
    got, wanted = np.transpose(losses)
    assert len(got) == 100
    assert wanted[-10:].mean() < 0.6 * wanted[0]
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3)


@pytest.mark.parametrize("api", LONG_RUNS)
@pytest.mark.parametrize(("model", "epochs"), [("mlp", 6), ("cnn", 6)])
def test_the_digits_example_passes_95_percent(model, epochs, api, tmp_path, capsys):
    open_device(api)
    plot, weights = tmp_path / "loss.png", tmp_path / "weights.safetensors"
    assert mnist.main(f"{model} --digits --device {api} --epochs {epochs} --plot {plot} --save {weights}".split()) == 0
    out, bar = capsys.readouterr()
    assert float(out.split("Test accuracy: ")[1].split("%")[0]) > 95
    assert "100%" in bar
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert list(kg.load(weights, "cpu").values())[-1].shape == (10,)


def test_the_transformer_learns_a_text_with_its_own_kernel(tmp_path, capsys):
    (text := tmp_path / "text").write_text("the cat sat on the mat. " * 9)
    sizes = "--steps 80 --batch-size 8 --length 12 --width 32 --heads 2 --layers 1 --sample 12 --lr 0.01"
    assert transformer.main([str(text), "--device", "cpu", *sizes.split()]) == 0
    assert capsys.readouterr().out.endswith("the cat sat on the mat. \n")


@pytest.mark.driver
def test_the_benchmark_checks_and_times_every_row(tmp_path):
    peers.torch()
    from benchmarks import training

    # The whole of it compiles some seventy shaders for each route.
    parts, routes = (list(training.PARTS), ["wgpu", "vulkan"]) if THOROUGH else (["adamw", "chain"], ["vulkan"])
    list(map(open_device, routes))
    training.main([*parts, "--small", "--routes", ",".join(routes), "--json", str(tmp_path / "rows.json")])
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert len(rows) == (9 if THOROUGH else 2)
    assert all((row[route] == 0) == ("growth" in row["name"]) for row in rows for route in routes)


@pytest.mark.parametrize("api", LONG_RUNS)
def test_the_transformers_gradients_are_pytorchs(api):
    torch = peers.torch()
    from benchmarks.training import PeerTransformer

    torch.manual_seed(0)
    sizes, tokens = (11, 7, 16, 2, 2), torch.randint(11, (2, 3, 7))
    peer = PeerTransformer(*sizes)
    torch.nn.functional.cross_entropy(peer(tokens[0]).flatten(0, 1), tokens[1].ravel()).backward()
    with open_device(api):
        model = transformer.Transformer(*sizes)
        model.load_state_dict(peer.state_dict())
        model.loss(*kg.asarray(tokens.numpy(), kg.i32)).backward()
    for key, parameter in model.named_parameters():
        np.testing.assert_allclose(parameter.grad.numpy(), peer.get_parameter(key).grad, rtol=0, atol=1e-6, err_msg=key)


class Run:
    """Has every kind of state: moments, counts, statistics, dropout, random rounding, shuffling and augmentation."""

    def __init__(self, kind, seed, wrap=lambda step: step):
        ops.random.seed(seed)
        self.model = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 4, dtype=kg.bf16))
        self.optimizer = kind(self.model.parameters(), lr=0.01, stochastic_rounding=True)
        images = np.random.default_rng(0).random((24, 1, 4, 4), np.float32)
        dataset = data.ArrayDataset(images, np.arange(24) % 4, transform=data.RandomCrop(4, padding=1))
        self.loader = data.DataLoader(dataset, 8, shuffle=True)
        self.step = wrap(stepper(self.model, self.optimizer))

    def go(self, steps):
        losses = []
        while len(losses) < steps:
            for _, batch in zip(range(steps - len(losses)), self.loader, strict=False):
                losses.append(self.step(*batch).item())
                self.optimizer.param_groups[0]["lr"] *= 0.9
        return losses

    def save(self, path):
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "loader")}
        kg.save(path, state | {"random": ops.random.get_state()})

    def load(self, path):
        state = kg.load(path)
        for name in "model", "optimizer", "loader":
            getattr(self, name).load_state_dict(state[name])
        ops.random.set_state(state["random"])


@pytest.mark.parametrize(
    ("kind", "api"),
    [(getattr(optim, name), "cpu") for name in ("SGD", "RMSprop", "Adagrad", "LAMB", "LuminaV")]
    + [(optim.AdamW, "vulkan"), (optim.LuminaV, "wgpu")],
)
def test_a_second_a_captured_and_a_resumed_run_give_the_same_bits(kind, api, tmp_path):
    with open_device(api):
        whole = Run(kind, 0)
        wanted = whole.go(9)
        first = Run(kind, 0, kg.capture)
        first.save(tmp_path / "start")
        losses = first.go(4)
        first.save(tmp_path / "middle")
        second = Run(kind, 1)
        assert second.go(1) != wanted[:1]
        second.load(tmp_path / "middle")
        assert losses + second.go(5) == wanted
        assert bits(second.model) == bits(whole.model)
        # Only replays from here on: the first step's own work must be decided on the device.
        recordings = first.step.cache_info().recordings
        first.load(tmp_path / "start")
        assert first.go(9) == wanted
        assert bits(first.model) == bits(whole.model)
        assert first.step.cache_info().recordings == recordings


def test_a_captured_step_follows_the_mode_and_what_is_frozen():
    results = []
    with kg.device("cpu"):
        for wrap in (lambda step: step), kg.capture:
            run = Run(optim.SGD, 0, wrap)
            losses = run.go(3)
            for training, thawed in (False, True), (False, False), (True, False):
                run.model.train(training)[0].requires_grad_(thawed)
                losses += run.go(3)
            results.append((losses, bits(run.model)))
    assert results[0] == results[1]
    assert run.step.cache_info().replays >= 4


def test_a_captured_step_may_set_its_learning_rate(plain_gpu):
    param = kg.asarray(np.zeros(3, np.float32), requires_grad=True)
    optimizer, param.grad = optim.SGD([param]), np.ones(3, np.float32)

    @kg.capture
    def step(lr):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()

    for n in range(5):
        step(2.0**n)
    assert (param.tolist(), step.cache_info().recordings) == ([-31] * 3, 1)


@pytest.mark.parametrize("api", ["wgpu", "vulkan"] if THOROUGH else ["vulkan"])
def test_memory_is_flat_over_a_thousand_steps(api):
    def held(steps):
        for _ in range(steps):
            step(*(kg.asarray(x) for x in batch))
        device.synchronize()
        return device._context.pool.held_bytes, device._context.pool.held_buffers, len(gc.get_objects())

    with open_device(api) as device:
        model, batch = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), (np.ones((2, 4), np.float32), np.int32([0, 2]))
        step = stepper(model, optim.AdamW(model.parameters()))
        held(20)
        # With no collector, a reference cycle that holds a step's arrays shows too.
        gc.disable()
        try:
            before, after = held(20), held(1000)
        finally:
            gc.enable()
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 500


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the shipped digits as MNIST's files. Gives its folder and its address."""
    (folder := tmp_path / "served").mkdir()
    images, labels = next(iter(data.DataLoader(digits()[0], 200, seed=0, device="cpu")))
    parts = [
        part for rows in (slice(150), slice(150, 200)) for part in (images.numpy()[rows, 0] * 255, labels.numpy()[rows])
    ]
    for name, part in zip(handwriting.FILES, parts, strict=True):
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx(part)))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_mnist_is_fetched_once_and_read_from_its_folder(server, tmp_path, capsys):
    folder, (served, url) = tmp_path / "mnist", server
    command = f"mlp --device cpu --epochs 8 --data {folder} --plot {tmp_path / 'loss.png'} --url {url}".split()
    assert mnist.main(command) == 1
    assert "Pass --download" in capsys.readouterr().err
    assert mnist.main([*command, "--download"]) == 0
    first = capsys.readouterr().out
    assert float(first.split("Test accuracy: ")[1].split("%")[0]) > 70
    for path in served.iterdir():
        (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        (folder / path.name).unlink()
    assert mnist.main([*command, "--download"]) == 0
    assert "".join(first.splitlines(keepends=True)[4:]) == capsys.readouterr().out


def test_a_bad_download_is_named_and_not_kept(server, tmp_path):
    served, url = server
    path = served / f"{handwriting.FILES[0]}.gz"
    for content in (path.read_bytes()[:-20], b"<html>", gzip.compress(gzip.decompress(path.read_bytes())[:-1])):
        path.write_bytes(content)
        with pytest.raises(handwriting.DataError, match="cut short, or is no IDX file"):
            handwriting.download(tmp_path / "mnist", url)
    with pytest.raises(handwriting.DataError, match="404"):
        handwriting.download(tmp_path / "mnist", f"{url}/absent")
    assert not list((tmp_path / "mnist").iterdir())


def test_the_manual_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with kg.device("cpu"):
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert float(capsys.readouterr().out) < 0.3
    assert names["loader"].epoch == 6
