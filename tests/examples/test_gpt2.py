"""The GPT-2 example against Transformers: a tiny model with random weights, and the published distilgpt2."""

import functools
import itertools
import json

import numpy as np
import pytest

import kgen as kg
from examples.gpt2 import kernels
from examples.gpt2.model import GPT2, PRECISIONS, Config
from kgen.runtime.simulator import tensor_core_target
from tests.support import judges, peers
from tests.support.devices import open_device
from tests.support.plans import plan_of
from tests.support.spread import spread

TINY = Config(vocab_size=101, n_positions=40, n_embd=64, n_layer=2, n_head=2, eos_token_id=None)
PROMPT = [7, 100, 0, 31, 7]
TOLERANCES = {"f32": 1e-4, "f16": 2e-2, "q8": 2e-2}
"""On logits that spread over about ±5. The peer is given the same rounded weights."""


def transformers():
    peers.torch()
    return peers.require("transformers")


@functools.cache
def tiny_peer(precision="f32"):
    """`(model, weights)`: the model has its matrices rounded as `precision` rounds them, and the weights are whole."""
    torch, library = peers.torch(), transformers()
    model = library.GPT2LMHeadModel(library.GPT2Config(**vars(TINY), bos_token_id=None)).eval()
    random, weights = np.random.default_rng(0), {}
    for name, parameter in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        weights[name] = value = np.float32(random.normal(is_gain, 0.2, parameter.shape))
        if value.ndim == 2 and "wpe" not in name:
            value = rounded(value, precision) if "wte" in name else rounded(value.T, precision).T
        parameter.data = torch.tensor(value)
    return model, weights


def rounded(matrix, precision):
    if precision != "q8":
        return np.float32(matrix.astype(np.float16 if precision == "f16" else np.float32))
    blocks = matrix.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.round(blocks / scales) * scales).reshape(matrix.shape)


def peer_logits(peer, tokens):
    return peer(peers.torch().tensor([tokens])).logits[0].detach().numpy()


def tiny(precision="f32"):
    return GPT2(TINY, tiny_peer()[1], precision)


def greedy(model, prompt, count):
    """`count` rows of logits, and the token chosen from each."""
    results = [model.prefill(prompt)]
    while len(results) < count:
        results.append(model.step(results[-1][1]))
    return np.array([logits.numpy() for logits, _ in results]), [token.item() for _, token in results]


def assert_follows_peer(model, peer, prompt, count, tolerance):
    logits, tokens = greedy(model, prompt, count)
    wanted = peer_logits(peer, prompt + tokens[:-1])[len(prompt) - 1 :]
    np.testing.assert_allclose(logits, wanted, rtol=0, atol=tolerance)
    assert tokens == logits.argmax(axis=1).tolist()
    return tokens


CONFIGURATIONS = [("wgpu", "webgpu"), ("vulkan", None), ("vulkan", "vulkan1.3")]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_logits_match_on_the_oracle(precision):
    with kg.device("cpu"):
        model = tiny(precision)
    assert_follows_peer(model, tiny_peer(precision)[0], PROMPT, 3, TOLERANCES[precision])


@pytest.mark.parametrize(("precision", "name", "profile"), spread(PRECISIONS, CONFIGURATIONS))
def test_logits_match_up_to_a_full_context(precision, name, profile):
    with open_device(name, profile):
        model = tiny(precision)
    count = TINY.n_positions - len(PROMPT) + 1
    assert_follows_peer(model, tiny_peer(precision)[0], PROMPT, count, TOLERANCES[precision])
    with pytest.raises(ValueError, match="the context is full"):
        model.step(kg.asarray(np.int32([0]), device=model.device))


@pytest.mark.parametrize("length", [1, 16, 17, 40])
def test_a_new_prompt_forgets_the_sequence_before(length):
    with kg.device("cpu"):
        model = tiny()
    for layer in model._layers:
        layer.cache[...] = np.nan
    prompt = np.random.default_rng(length).integers(TINY.vocab_size, size=length).tolist()
    assert_follows_peer(model, tiny_peer()[0], prompt, min(3, TINY.n_positions - length + 1), TOLERANCES["f32"])


def test_a_growing_context_is_replayed_and_compiles_nothing():
    def compilations():
        return [kernel.cache_info().misses for kernel in vars(kernels).values() if isinstance(kernel, kg.Kernel)]

    with open_device("wgpu", "webgpu"):
        model = tiny()
    tokens = model.generate(PROMPT)
    list(itertools.islice(tokens, 2))
    before = compilations()
    assert len(list(tokens)) == TINY.n_positions - len(PROMPT) - 1
    model.prefill(PROMPT * 2)
    assert compilations() == before
    assert model.captured.cache_info() == (TINY.n_positions - len(PROMPT), 2)


def test_sampling_follows_the_softmax():
    with kg.device("cpu"):
        model = tiny()
    first = model.prefill(PROMPT)
    model.prefill = lambda _: first
    draws = [next(model.generate(PROMPT, temperature=0.5, seed=seed)) for seed in range(1000)]
    shares = np.exp(first[0].numpy() / 0.5)
    np.testing.assert_allclose(np.bincount(draws, minlength=len(shares)) / 1000, shares / shares.sum(), atol=0.05)


def test_generation_stops_at_the_end_of_text():
    with kg.device("cpu"):
        tokens = list(itertools.islice(tiny().generate(PROMPT), 6))
        ending = GPT2(Config(**vars(TINY) | {"eos_token_id": tokens[-1]}), tiny_peer()[1])
    assert list(ending.generate(PROMPT)) == tokens[: tokens.index(tokens[-1])]


def test_bad_input_is_refused():
    with kg.device("cpu"):
        model = tiny()
    for prompt in [], [0] * 41:
        with pytest.raises(ValueError, match="from 1 to 40 tokens"):
            model.prefill(prompt)
    with pytest.raises(ValueError, match="temperature"):
        next(model.generate(PROMPT, temperature=-1))
    with pytest.raises(kg.BoundsError):
        model.prefill([TINY.vocab_size])[0].numpy()
    with pytest.raises(ValueError, match=r"no tensor wte\.weight"):
        GPT2(TINY, {})


@pytest.mark.parametrize(
    ("kernel", "signature", "constants"),
    [
        (kernels.remember, "f16[2304, 1024], i32, f32[1, 768], f32[2, 768], f32[2304], f16[2304, 768]", {"eps": 1e-5}),
        (kernels.score, "f16[3, 12, 64, 1024], i32", {}),
        (kernels.attend, "f16[3, 12, 64, 1024], i32, f32[12, 1024]", {}),
        (kernels.add_projection, "f32[1, 768], f32[1, 3072], f32[768], f16[768, 3072]", {}),
        (kernels.expand, "f32[1, 768], f32[2, 768], f32[3072], i8[3072, 768], f32[3072, 24]", {"eps": 1e-5}),
    ],
)
def test_each_kernel_of_a_step_is_one_dispatch(kernel, signature, constants):
    assert len(kg.compile(kernel, signature, constants=constants).dispatches) == 1


@kg.kernel
def centred_product(x, w):
    n, k = kg.axes(2)
    return kg.sum((x[k] - kg.mean(x[k], over=k)) * w[n, k], over=k).order(n)


@pytest.mark.parametrize(("rows", "dispatches"), [(2048, 1), (65536, 2)])
def test_a_statistic_is_repeated_for_each_row_only_in_a_small_product(rows, dispatches):
    plan = plan_of(centred_product, f"f32[1024], f32[{rows}, 1024]", tensor_core_target())
    assert len(list(plan.dispatches())) == dispatches


@pytest.fixture
def checkpoint():
    return peers.require("examples.gpt2.checkpoint")


@pytest.fixture
def folder(tmp_path):
    tokenizers = peers.require("tokenizers")
    tiny_peer()[0].save_pretrained(tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(TINY.vocab_size)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def run_command(folder, *arguments):
    peers.require("examples.gpt2.__main__").main([*arguments, "--model", str(folder), "--device", "cpu"])


def test_the_command_continues_a_text_from_a_folder(folder, capsys):
    run_command(folder, "w7 w100", "--tokens", "4", "--precision", "f32")
    tokens = [7, 100]
    for _ in range(4):
        tokens.append(int(peer_logits(tiny_peer()[0], tokens)[-1].argmax()))
    assert capsys.readouterr().out == " ".join(f"w{token}" for token in tokens) + "\n"


def test_the_command_names_what_is_wrong(folder):
    with pytest.raises(SystemExit, match="but has 0"):
        run_command(folder, "")
    with pytest.raises(SystemExit, match="neither a folder nor"):
        run_command(folder / "missing", "w1")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"activation_function": "relu"}))
    with pytest.raises(SystemExit, match="activation_function = 'relu'"):
        run_command(folder, "w1")
    (folder / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"has no model\.safetensors"):
        run_command(folder, "w1")


@pytest.mark.driver
def test_distilgpt2_writes_what_transformers_does(checkpoint):
    try:
        folder = checkpoint.locate("distilbert/distilgpt2")
    except OSError as error:
        judges.unavailable(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    with open_device("vulkan"):
        model, tokenizer = checkpoint.load(folder)
    peer = transformers().GPT2LMHeadModel.from_pretrained(folder).eval()
    prompt = tokenizer.encode("Alan Turing theorized that computers would one day become").ids
    tokens = assert_follows_peer(model, peer, prompt, 3, 1e-3)
    written = peer.generate(peers.torch().tensor([prompt]), max_new_tokens=3, do_sample=False)
    assert prompt + tokens == written[0].tolist()


@pytest.mark.driver
def test_the_benchmark_runs_small(tmp_path):
    transformers()
    open_device("vulkan")
    results = tmp_path / "decoding.json"
    peers.require("benchmarks.decoding").main(["--small", "--routes", "vulkan/f16", "--json", str(results)])
    rows = json.loads(results.read_text())["rows"]
    assert [row["name"].split()[0] for row in rows] == ["Transformers,", "kgen", "PyTorch,"]
    assert all(row["queued"] > 0 for row in rows)
