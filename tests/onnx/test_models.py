"""Whole models: those that ONNX ships, against its stored answers, and real ones against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from threadpoolctl import threadpool_limits

import kgen as kg
from kgen import ops
from tests.support import peers
from tests.support.devices import open_device
from tests.support.onnx_models import agrees_with_onnx_runtime, assert_close, exported, minilm, normal, tokens
from tests.support.spread import THOROUGH

SHIPPED = Path(onnx.__file__).parent / "backend" / "test" / "data"
LIGHT = sorted(path.stem for path in SHIPPED.glob("light/*.onnx"))
SIMPLE = sorted(path.name for path in SHIPPED.glob("simple/*"))
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 100,
}
thorough = pytest.mark.skipif(not THOROUGH, reason="runs with KGEN_THOROUGH=1")


def stored(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


@pytest.fixture
def attention_calls(monkeypatch):
    """A list that gains the shape of the queries at each call of `ops.attention`."""
    calls, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda q, *args, **kw: calls.append(q.shape) or attention(q, *args, **kw))
    return calls


def test_onnx_ships_the_graphs_that_the_docs_count():
    assert (len(LIGHT), len(SIMPLE)) == (9, 23)


def ramp_for(model):
    """The input that ONNX's own runner gives an image network."""
    shape = model.inputs[0].shape
    return (np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)


# The logits are huge and all equal, so a stored softmax needs them equal to the bit. The oracle's BLAS may sum the last
# rows of each thread's share in another order than the rest. For SqueezeNet, it does so even with one thread.
@pytest.mark.parametrize(("name", "api"), [(name, "vulkan" if "squeezenet" in name else "cpu") for name in LIGHT])
def test_the_image_networks_that_onnx_ships(name, api):
    with open_device(api), threadpool_limits(1):
        model = kg.load_onnx(SHIPPED / "light" / f"{name}.onnx")
        found = model(ramp_for(model))
    # The tolerances are those of ONNX's own runner.
    rtol = 2e-3 if "densenet" in name else 1e-3
    np.testing.assert_allclose(found, stored(SHIPPED / "light" / f"{name}_output_0.pb"), rtol, 1e-7)


@pytest.mark.parametrize("name", [name for name in LIGHT if "densenet" not in name])
def test_the_logits_of_the_image_networks_that_end_in_a_softmax(name, on_the_oracle, tmp_path):
    """All weights are equal, so a stored softmax is flat, and says nothing of the logits' value."""
    network = onnx.load(SHIPPED / "light" / f"{name}.onnx")
    output = network.graph.output.add()
    output.name = network.graph.node[-1].input[0]
    output.type.CopyFrom(network.graph.output[0].type)
    onnx.save(network, path := tmp_path / "network.onnx")
    model = kg.load_onnx(path)
    ramp = ramp_for(model)
    shares, logits = model(ramp)
    np.testing.assert_allclose(logits, peers.onnx_runtime(path)(**{model.inputs[0].name: ramp})[1], 1e-3, 1e-7)
    weights = np.exp(logits - logits.max())
    np.testing.assert_allclose(shares, weights / weights.sum(), 1e-3, 1e-7)


@pytest.mark.parametrize("name", SIMPLE)
def test_the_small_graphs_that_onnx_ships(name, on_the_oracle):
    folder = SHIPPED / "simple" / name
    if "strnorm" in name or "gradient" in name:
        with pytest.raises(kg.CompileError, match=r"the operator .*(StringNormalizer|Gradient)"):
            kg.load_onnx(folder / "model.onnx")
        return
    inputs, outputs = ([stored(path) for path in sorted(folder.glob(f"*/{kind}_*.pb"))] for kind in ("input", "output"))
    assert_close(kg.load_onnx(folder / "model.onnx")(*inputs), outputs, 1e-6)


@pytest.mark.parametrize("name", ["cpu", "vulkan", pytest.param("wgpu", marks=thorough)])
def test_minilm_as_it_is_published(name, attention_calls, monkeypatch):
    path, reads, read = minilm(), [], kg.Array.numpy
    with open_device(name):
        model = agrees_with_onnx_runtime(path, tokens(2, 9, types=True))
        assert attention_calls == [(2, 12, 9, 32)] * 6
        assert model.inputs[0] == ("input_ids", kg.i32, ("batch_size", "sequence_length"))
        monkeypatch.setattr(kg.Array, "numpy", lambda array: reads.append(array) or read(array))
        hidden = model(**{key: kg.asarray(x, kg.i32) for key, x in tokens(2, 9, types=True).items()})
        assert isinstance(hidden, kg.Array) and not reads


def test_minilm_with_halved_weights(on_the_oracle):
    whole, halved = kg.load_onnx(minilm()), kg.load_onnx(minilm(), dtype=kg.f16)
    sizes = [sum(weight.nbytes for weight in model.state_dict().values()) for model in (whole, halved)]
    assert 0.5 < sizes[1] / sizes[0] < 0.501
    result = halved(**tokens(2, 9, types=True))
    assert result.dtype == np.float32
    # Each weight is within 2^-11 of itself.
    assert_close(result, [whole(**tokens(2, 9, types=True))], 4 * 2**-11)


def small_transformer(name):
    library = peers.require("transformers")
    peers.torch().manual_seed(0)
    if name == "bert":
        return library.BertModel(library.BertConfig(**SMALL, attn_implementation="eager"))
    if name == "llama":
        return library.LlamaModel(library.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False))
    return library.GPT2Model(library.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=100, use_cache=False))


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("bert", False),
        ("gpt2", False),
        ("llama", True),
        *(pytest.param(*case, marks=thorough) for case in [("bert", True), ("gpt2", True), ("llama", False)]),
    ],
)
def test_text_models_from_both_of_pytorch_s_exporters(name, dynamo, tmp_path, on_the_oracle, attention_calls):
    path = exported(small_transformer(name).eval(), tokens(2, 9), tmp_path / "model.onnx", dynamo)
    for batch, length in (3, 13), (1, 1):
        agrees_with_onnx_runtime(path, tokens(batch, length))
    assert attention_calls == [(3, 4, 13, 8), (1, 4, 1, 8)]


@thorough
@pytest.mark.driver
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "layers"),
    [
        ("microsoft/resnet-50", (3, 224, 224), 0),
        ("google/vit-base-patch16-224", (3, 224, 224), 12),
        ("openai/whisper-tiny", (80, 3000), 4),
    ],
)
def test_pretrained_encoders(name, shape, layers, dynamo, tmp_path, attention_calls):
    module = peers.require("transformers").AutoModel.from_pretrained(name).eval()
    module, key = (module.encoder, "input_features") if "whisper" in name else (module, "pixel_values")
    path = exported(module, {key: normal(2, *shape)}, tmp_path / "model.onnx", dynamo)
    with open_device("vulkan"):
        agrees_with_onnx_runtime(path, {key: normal(1, *shape)}, 1e-4)
    assert len(attention_calls) == layers
