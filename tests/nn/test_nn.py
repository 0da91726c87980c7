"""Layers against PyTorch's: keys, outputs, gradients and buffers. And what Module does with its attributes."""

import copy

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops
from tests.support import peers
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH, spread

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def case(name, args, inputs, keywords=None, **options):
    return name, args, options, inputs, keywords or {}


SEQUENCE, KEYS = normal(5, 3, 8), normal(6, 3, 8)
FUTURE = ~np.tri(5, dtype=bool)
PADDING = np.arange(5) >= np.array([[5], [2], [4]])
LAYERS = {
    "linear": case("Linear", (6, 4), [normal(2, 3, 6)]),
    "linear, no bias": case("Linear", (6, 4, False), [normal(6)]),
    "conv1d": case("Conv1d", (4, 6, 3, 2, 1), [normal(2, 4, 9)], groups=2),
    "conv1d, circular": case("Conv1d", (2, 3, 4), [normal(2, 9)], padding="same", padding_mode="circular"),
    "conv2d": case("Conv2d", (2, 3, (3, 2)), [normal(2, 2, 7, 6)], padding=(1, 0), dilation=(1, 2)),
    "conv2d, same": case("Conv2d", (2, 3, 3), [normal(2, 2, 5, 6)], padding="same", bias=False),
    "conv2d, reflect": case("Conv2d", (2, 3, 3, 2, (1, 2)), [normal(2, 2, 5, 6)], padding_mode="reflect"),
    "conv3d": case("Conv3d", (2, 3, 2, (1, 2, 1), 1), [normal(1, 2, 3, 4, 3)], padding_mode="replicate"),
    "max pool": case("MaxPool2d", (3, 2, 1), [normal(2, 2, 6, 7)], ceil_mode=True),
    "max pool, indices": case("MaxPool2d", (2,), [normal(2, 4, 6)], return_indices=True),
    "avg pool": case("AvgPool2d", (3, 2, 1), [normal(2, 2, 6, 7)], count_include_pad=False),
    "batch norm": case("BatchNorm2d", (3,), [normal(4, 3, 2, 5) + 1], momentum=0.3),
    "batch norm, all alike": case("BatchNorm2d", (3,), [normal(4, 3, 2, 5)], momentum=None, affine=False),
    "batch norm, untracked": case("BatchNorm2d", (3,), [normal(4, 3, 2, 5)], track_running_stats=False),
    "layer norm": case("LayerNorm", (8,), [SEQUENCE]),
    "layer norm of two": case("LayerNorm", ((3, 8),), [SEQUENCE], bias=False),
    "rms norm": case("RMSNorm", (8,), [SEQUENCE * 1e-3]),
    "flatten": case("Flatten", (), [normal(2, 3, 4)]),
    "flatten some": case("Flatten", (0, -2), [normal(2, 3, 4)]),
    "embedding": case("Embedding", (5, 3, -1), [np.array([[0, 4, 2], [2, 2, 4]], np.int32)]),
    "relu": case("ReLU", (), [SEQUENCE]),
    "gelu": case("GELU", ("tanh",), [SEQUENCE]),
    "tanh": case("Tanh", (), [SEQUENCE]),
    "sigmoid": case("Sigmoid", (), [SEQUENCE]),
    "self-attention": case("MultiheadAttention", (8, 2), [SEQUENCE] * 3, {"attn_mask": FUTURE, "is_causal": True}),
    "fused attention": case(
        "MultiheadAttention",
        (8, 2),
        [normal(3, 5, 8)] * 3,
        {"attn_mask": FUTURE, "key_padding_mask": PADDING, "need_weights": False},
        batch_first=True,
    ),
    "cross-attention": case(
        "MultiheadAttention",
        (8, 2),
        [SEQUENCE, KEYS, KEYS],
        {"attn_mask": normal(6, 5, 6), "average_attn_weights": False},
        bias=False,
    ),
    "attention, extra keys": case(
        "MultiheadAttention",
        (8, 4),
        [normal(4, 8), normal(5, 3), normal(5, 7)],
        {"key_padding_mask": PADDING[1]},
        kdim=3,
        vdim=7,
        add_bias_kv=True,
        add_zero_attn=True,
    ),
    "encoder": case("TransformerEncoderLayer", (8, 2, 12, 0.0), [SEQUENCE], {"src_key_padding_mask": PADDING}),
    "encoder, norm first": case(
        "TransformerEncoderLayer",
        (8, 2, 12, 0.0, "gelu"),
        [normal(3, 5, 8)],
        {"src_mask": FUTURE, "is_causal": True},
        batch_first=True,
        norm_first=True,
    ),
}
# The ops behind the rest meet every device in their own tests.
ON_GPUS = list(LAYERS) if THOROUGH else ["linear", "batch norm, all alike", "embedding", "self-attention"]


def assert_close(got, wanted, what):
    wanted = wanted.detach().numpy()
    assert got.shape == wanted.shape, what
    np.testing.assert_allclose(got.numpy(), wanted, rtol=0, atol=3e-5 * max(np.abs(wanted).max(), 1), err_msg=what)


def results(output):
    return [x for x in (output if isinstance(output, tuple) else [output]) if x is not None]


@pytest.mark.parametrize(("label", "api", "profile"), [(n, "cpu", None) for n in LAYERS] + spread(ON_GPUS, GPUS))
def test_a_layer_is_pytorchs(label, api, profile):
    torch, (name, args, options, inputs, keywords) = peers.torch(), LAYERS[label]
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*args, **options)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    with open_device(api, profile):
        ours = getattr(nn, name)(*args, **options)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours.load_state_dict(theirs.state_dict())
        for training, scale in ((True, 1), (True, 2), (False, 1)):
            hosts = {id(x): x * scale if x.dtype.kind == "f" else x for x in inputs}
            arrays = {key: kg.asarray(x, requires_grad=x.dtype.kind == "f") for key, x in hosts.items()}
            tensors = {key: torch.tensor(x, requires_grad=x.dtype.kind == "f") for key, x in hosts.items()}
            given = {key: torch.tensor(x) if isinstance(x, np.ndarray) else x for key, x in keywords.items()}
            got = results(ours.train(training)(*[arrays[id(x)] for x in inputs], **keywords))
            wanted = results(theirs.train(training)(*[tensors[id(x)] for x in inputs], **given))
            for a, b in zip(got, wanted, strict=True):
                assert_close(a, b, "an output")
            weights = [np.random.default_rng(1).standard_normal(x.shape, np.float32) for x in got if x.dtype == kg.f32]
            sum((x * w).sum() for x, w in zip(got, weights, strict=False)).backward()
            sum((x * torch.tensor(w)).sum() for x, w in zip(wanted, weights, strict=False)).backward()
            for key in (key for key in arrays if arrays[key].requires_grad):
                assert_close(arrays[key].grad, tensors[key].grad, "the gradient of an input")
            for (key, a), (other, b) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
                assert key == other
                assert_close(a.grad, b.grad, f"the gradient of {key}")
            for key, value in theirs.state_dict().items():
                assert_close(ours.state_dict()[key], value, key)


@pytest.fixture
def _oracle():
    with kg.device("cpu"):
        yield


@pytest.mark.usefixtures("_oracle")
class TestOnTheOracle:
    @pytest.mark.parametrize(
        ("name", "args"),
        [
            ("Linear", (300, 400)),
            ("Conv2d", (8, 400, 3)),
            ("Embedding", (99, 99)),
            ("TransformerEncoderLayer", (400, 2, 400)),
        ],
    )
    def test_initial_values_are_spread_as_pytorchs(self, name, args):
        torch = peers.torch()
        torch.manual_seed(0)
        ops.random.seed(0)
        ours, theirs = getattr(nn, name)(*args).state_dict(), getattr(torch.nn, name)(*args).state_dict()
        for key, value in theirs.items():
            np.testing.assert_allclose(np.mean(ours[key].numpy() ** 2), (value**2).mean(), rtol=0.25, err_msg=key)

    def test_positions_are_sines_and_cosines(self):
        angle = np.arange(5)[:, None] / 10000 ** (np.arange(4) * 2 / 8)
        table = np.stack([np.sin(angle), np.cos(angle)], -1).reshape(5, 8)
        layer = nn.PositionalEncoding(8, max_len=7).eval()
        assert list(layer.state_dict()) == ["pe"]
        np.testing.assert_allclose(layer(kg.asarray(SEQUENCE)).numpy(), SEQUENCE + table[:, None], atol=1e-6)
        first = nn.PositionalEncoding(8, 0, batch_first=True)(kg.asarray(SEQUENCE).swapaxes(0, 1))
        np.testing.assert_allclose(first.numpy(), SEQUENCE.swapaxes(0, 1) + table, atol=1e-6)

    def test_dropout_draws_anew_in_training_and_its_gradient_has_the_same_mask(self):
        ops.random.seed(0)
        layer, x = nn.Dropout(0.75), kg.asarray(np.ones(4000, np.float32), requires_grad=True)
        first, second = layer(x), layer(x)
        first.sum().backward()
        assert set(first.tolist()) == {0, 4}
        assert 0.85 < first.mean().item() < 1.15
        assert x.grad.tolist() == first.tolist() != second.tolist()
        assert layer.eval()(x).tolist() == x.tolist()

    def test_attention_drops_weights_and_needs_no_mask_to_be_causal(self):
        layer, x = nn.MultiheadAttention(8, 2, dropout=0.5), kg.asarray(SEQUENCE)
        _, dropped = layer(x, x, x, average_attn_weights=False, is_causal=True)
        out, whole = layer.eval()(x, x, x, attn_mask=FUTURE, average_attn_weights=False)
        kept = dropped.numpy() > 0
        assert 0.3 < kept[..., ~FUTURE].mean() < 0.7
        np.testing.assert_allclose(dropped.numpy(), 2 * whole.numpy() * kept, atol=1e-6)
        np.testing.assert_allclose(
            layer(x, x, x, need_weights=False, is_causal=True)[0].numpy(), out.numpy(), atol=1e-5
        )

    @pytest.mark.parametrize("need_weights", [True, False])
    def test_a_sequence_of_nothing_but_padding_gives_no_nan(self, need_weights):
        layer, x = nn.MultiheadAttention(8, 2), kg.asarray(SEQUENCE, requires_grad=True)
        out, _ = layer(x, x, x, PADDING | [[True], [False], [False]], need_weights)
        out.sum().backward()
        assert not out.numpy()[:, 0].any()
        assert not x.grad.numpy()[:, 0].any()
        assert all(np.isfinite(parameter.grad.numpy()).all() for parameter in layer.parameters())

    def test_a_module_finds_its_parameters_and_keeps_them_tied(self):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = kg.asarray([1.0], requires_grad=True)
                self.constant, self.derived = kg.asarray([2.0]), self.gain * 2
                self.blocks = [nn.Linear(2, 2, bias=False)]
                self.blocks.append(nn.Sequential(nn.ReLU(), self.blocks[0]))
                self.register_buffer("count", np.zeros(1, np.int32))
                self.register_buffer("cache", [0.0], persistent=False)

        net = Net().requires_grad_(False).to(dtype=kg.f16)
        assert list(net.state_dict()) == ["gain", "count", "blocks.0.weight", "blocks.1.1.weight"]
        assert [(key, p.dtype) for key, p in net.named_parameters()] == [("gain", kg.f16), ("blocks.0.weight", kg.f16)]
        assert [buffer.dtype for buffer in net.buffers()] == [kg.i32, kg.f16]
        del net.derived
        twin = copy.deepcopy(net.requires_grad_())
        (twin.gain * 3).sum().backward()
        assert (twin.gain.grad.tolist(), net.gain.grad, len(list(twin.parameters()))) == ([3], None, 2)
        assert not any(module.training for module in net.eval().modules())
        assert "(blocks.0): Linear(in_features=2, out_features=2)" in repr(net)

    def test_sequential_is_a_list_of_modules(self):
        tanh = nn.Tanh()
        net = nn.Sequential(tanh, nn.Linear(2, 3)).append(tanh)
        assert (len(net), net[-1], list(net[1:].state_dict())) == (3, tanh, ["1.weight", "1.bias"])
        wanted = np.tanh(np.tanh([1, 2]) @ net[1].weight.numpy().T + net[1].bias.numpy())
        np.testing.assert_allclose(net(np.float32([1, 2])).numpy(), wanted, atol=1e-6)

    def test_appending_to_a_slice_keeps_its_modules(self):
        layers = [nn.Tanh(), nn.ReLU(), nn.GELU(), nn.Sigmoid()]
        assert list(nn.Sequential(*layers[:3])[1:].append(layers[3])) == layers[1:]

    def test_a_state_that_does_not_fit_changes_nothing(self):
        layer = nn.Linear(2, 3)
        before, weight = layer.weight.tolist(), np.zeros((3, 2), np.float32)
        with pytest.raises(kg.ShapeError, match=r"bias has the shape \(1,\), and must have \(3,\)"):
            layer.load_state_dict({"weight": weight, "bias": np.zeros(1)})
        with pytest.raises(kg.ShapeError, match="missing_keys: bias; unexpected_keys: other"):
            layer.load_state_dict({"weight": weight, "other": weight})
        assert layer.weight.tolist() == before
        assert layer.load_state_dict({"weight": weight}, strict=False) == (["bias"], [])
        assert not layer.weight.numpy().any()

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda x: nn.Linear(3, 2)(x), "linear"),
            (lambda x: nn.Linear(3, 2, dtype=kg.i32), "float"),
            (lambda x: setattr(nn.Linear(3, 2), "weight", np.ones(2)), "weight is a parameter"),
            (lambda x: nn.Conv2d(3, 4, 3, groups=2), "do not divide"),
            (lambda x: nn.Conv2d(3, 4, 3, 2, "same"), "stride of 1"),
            (lambda x: nn.BatchNorm2d(3)(x), r"\[batch, 3, height, width\]"),
            (lambda x: nn.LayerNorm(4, elementwise_affine=False)(x), "does not end in"),
            (lambda x: nn.Dropout(1.5), "from 0 to 1"),
            (lambda x: nn.Embedding(3, 2, 3), "padding_idx"),
            (lambda x: nn.Sequential([nn.ReLU()]), "is a list"),
            (lambda x: nn.MultiheadAttention(8, 3), "do not divide"),
            (lambda x: nn.MultiheadAttention(8, 2)(x, x, x, attn_mask=FUTURE[:1]), "attn_mask must have"),
            (lambda x: nn.MultiheadAttention(8, 2)(x, x, x, PADDING.T), "key_padding_mask must have"),
            (lambda x: nn.PositionalEncoding(8, max_len=4)(x), "up to 4 positions"),
        ],
    )
    def test_mistakes_are_named(self, make, message):
        with pytest.raises(kg.ShapeError, match=message):
            make(kg.asarray(SEQUENCE))
