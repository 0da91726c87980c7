"""What ONNX's node tests leave out, against ONNX Runtime: its own operators, older opsets and rarer options."""

import numpy as np
import onnx
import pytest

import kgen as kg
from tests.support import peers
from tests.support.devices import open_device
from tests.support.onnx_models import agrees_with_onnx_runtime, minilm, model_of, normal, saved, tokens


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.fixture
def check(tmp_path):
    """Checks one node. Its first input is the model's, the rest are constants, and None is one that is left out."""

    def run(op, *inputs, outputs=1, opset=18, device="cpu", tolerance=1e-5, **attributes):
        domain, _, op = op.rpartition(".")
        names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
        results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
        constants = {name: x for name, x in zip(names[1:], inputs[1:], strict=True) if name}
        model, code = (
            model_of("g() => () {}", opset, **constants),
            onnx.helper.np_dtype_to_tensor_dtype(inputs[0].dtype),
        )
        model.graph.node.append(onnx.helper.make_node(op, names, results, domain=domain, **attributes))
        model.graph.input.append(onnx.helper.make_tensor_value_info("x0", code, inputs[0].shape))
        code = {"NonMaxSuppression": onnx.TensorProto.INT64, "QLinearConcat": onnx.TensorProto.UINT8}.get(op, code)
        model.graph.output.extend(onnx.helper.make_tensor_value_info(name, code, None) for name in results if name)
        with open_device(device):
            agrees_with_onnx_runtime(saved(model, tmp_path), {"x0": inputs[0]}, tolerance)

    return run


@pytest.mark.parametrize(
    ("bits", "zeros", "device"),
    [(4, None, "wgpu"), (4, "packed", "vulkan"), (4, "float", "cpu"), (8, "packed", "cpu"), (2, None, "cpu")],
)
def test_products_with_packed_weights(check, bits, zeros, device):
    columns, depth, blocks = 6, 80, 3  # The last block is not full.
    tables = {"packed": random_bytes(columns * -(-blocks * bits // 8)), "float": normal(columns * blocks) + 8}
    weights = random_bytes(columns, blocks, 32 * bits // 8), normal(columns * blocks), tables.get(zeros)
    options = {"K": depth, "N": columns, "bits": bits, "block_size": 32, "device": device}
    check("com.microsoft.MatMulNBits", normal(2, 5, depth), *weights, None, normal(columns), **options)


def test_four_bit_weights_by_blocks(tmp_path, on_the_oracle):
    text = "g(float[2,8] x) => (float[2,3] y) { w = DequantizeLinear<axis=0, block_size=4>(q, s) y = MatMul(x, w) }"
    model = model_of(text, 21, s=normal(2, 3))
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, (8, 3), np.arange(24) % 16 - 8))
    agrees_with_onnx_runtime(saved(model, tmp_path), {"x": normal(2, 8)})


@pytest.mark.parametrize("form", ["bytes", "bytes with zeros", "int4", "uint4"])
def test_rows_of_a_quantised_table(tmp_path, on_the_oracle, form):
    zeros = ", z" if form in ("bytes with zeros", "uint4") else ""
    text = f"""g(int64[2,2] i) => (float[2,2,48] y) {{
        y = com.microsoft.GatherBlockQuantized<block_size=16>(q, i, s{zeros}) }}"""
    if form.startswith("bytes"):
        model = model_of(text, 21, s=normal(5, 3), q=random_bytes(5, 24), z=random_bytes(5, 2))
    else:
        model, code = model_of(text, 21, s=normal(5, 3)), getattr(onnx.TensorProto, form.upper())
        for name, shape in ("q", (5, 48)), ("z", (5, 3)):
            values = np.int32(random_bytes(*shape)).ravel() % 16 - (8 if form == "int4" else 0)
            model.graph.initializer.append(onnx.helper.make_tensor(name, code, shape, values))
    agrees_with_onnx_runtime(saved(model, tmp_path), {"i": np.array([[4, 0], [-2, 1]])})


def test_minilm_after_onnx_runtime_s_optimiser(tmp_path, on_the_oracle):
    optimised = peers.require("onnxruntime.transformers.optimizer").optimize_model(
        minilm(), "bert", 12, 384, opt_level=0
    )
    assert {"Attention", "EmbedLayerNormalization"} <= {node.op_type for node in optimised.model.graph.node}
    agrees_with_onnx_runtime(saved(optimised.model, tmp_path), tokens(2, 9, types=True))


def test_activations_norms_and_products(check):
    x, vector = normal(2, 5, 8), normal(8)
    check("com.microsoft.Gelu", x)
    check("com.microsoft.BiasGelu", x, vector)
    check("com.microsoft.FastGelu", x, vector)
    check("com.microsoft.QuickGelu", x)
    check("com.microsoft.FusedMatMul", x, normal(3, 8), alpha=0.5, transB=1)
    check("SimplifiedLayerNormalization", x, vector, epsilon=0.1)
    outputs = ["y", "", "", "total"]
    check("com.microsoft.SkipLayerNormalization", x, x * x, vector, -vector, vector + 1, outputs=outputs)
    check("com.microsoft.SkipSimplifiedLayerNormalization", x, x * x, vector, outputs=outputs, epsilon=0.1)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(check, interleaved):
    cos, sin = np.cos(normal(9, 4)), np.sin(normal(9, 4))
    for positions in np.array([[0, 1, 2], [5, 3, 8]]), np.array([4]):
        check("com.microsoft.RotaryEmbedding", normal(2, 3, 16), positions, cos, sin, interleaved=interleaved)
    options = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 8}
    check("com.microsoft.RotaryEmbedding", normal(2, 3, 32), np.array([1]), cos, sin, **options)


def test_multi_head_attention(check):
    q, k, v, past = normal(2, 3, 16), normal(2, 4, 16), -normal(2, 4, 16)[::-1], normal(2, 2, 5, 8)
    op = "com.microsoft.MultiHeadAttention"
    check(op, q, k, v, normal(48), np.int32([4, 2]), num_heads=2, scale=0.3)
    check(op, q, k, v, None, np.int32([[1, 1, 0, 1], [0, 1, 1, 1]]), normal(1, 2, 3, 4), num_heads=2)
    check(op, q, k[:, :3], v[:, :3], None, None, None, past, -past, num_heads=2, unidirectional=1, outputs=3)


@pytest.mark.parametrize("options", [{}, {"do_rotary": 1}, {"local_window_size": 2}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize(("batch", "length", "past", "room"), [(2, 4, 0, 0), (2, 1, 5, 5), (1, 3, 2, 2)])
def test_group_query_attention(check, options, batch, length, past, room):
    q, k, cache = normal(batch, length, 64), normal(batch, length, 32), normal(batch, 2, room, 16)
    lengths = np.full(batch, past + length - 1, np.int32), np.int32(past + length)
    tables = [np.cos(normal(9, 8)), np.sin(normal(9, 8))] if "do_rotary" in options else []
    op, heads = "com.microsoft.GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    check(op, q, k, k * k, cache, -cache, *lengths, *tables, **heads, **options)
    check(op, np.concatenate([q, k, -k], -1), None, None, cache, -cache, *lengths, *tables, **heads, **options)


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_recurrent_layers_on_sequences_of_several_lengths(check, op, gates, outputs, direction):
    count = 2 if direction == "bidirectional" else 1
    weights = normal(count, gates * 3, 4), normal(count, gates * 3, 3), normal(count, gates * 6)
    options = {"direction": direction, "hidden_size": 3, "outputs": outputs, "clip": 1.5}
    options |= {"linear_before_reset": count - 1} if op == "GRU" else {}
    check(op, normal(5, 2, 4), *weights, np.int32([5, 3]), normal(count, 2, 3), **options)


def test_the_forms_of_older_opsets(check):
    x = normal(2, 3, 4, 6)
    check("Softmax", x, opset=11)
    check("LogSoftmax", x, opset=12, axis=-2)
    check("Clip", x, opset=10, min=-0.5)
    check("Pad", x, opset=10, pads=[0, 0, 1, -1, 0, 0, 2, 1], value=2.0)
    check("Slice", x, opset=9, starts=[1, -3], ends=[1000, -1], axes=[1, 3])
    check("Split", x, opset=11, axis=-1, split=[2, 4], outputs=2)
    check("Unsqueeze", x, opset=11, axes=[0, -1])
    check("ReduceSum", x, opset=11, axes=[1, 2], keepdims=0)
    check("Resize", x, np.float32([1, 1, 2, 0.6]), opset=10)
    check("Resize", x, np.float32([1, 1, 1.5, 2]), opset=10, mode="linear")
    check("Resize", x, np.float32([]), np.float32([]), np.array([2, 3, 7, 5]), opset=11, mode="linear")
    check("Dropout", x, opset=10, ratio=0.9)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(check, auto_pad):
    x, options = normal(1, 2, 7, 8), {"auto_pad": auto_pad, "strides": [2, 3]}
    check("Conv", x, normal(4, 1, 2, 3), normal(4), group=2, **options)
    check("ConvTranspose", x, normal(2, 3, 3, 4), **options)
    check("MaxPool", x, kernel_shape=[2, 3], **options)
    check("AveragePool", x, kernel_shape=[2, 3], **options)


def test_a_slice_that_runs_backwards_from_before_the_start(check):
    check("Slice", normal(5), [-9], [-(2**63)], [0], [-1])
    check("Slice", normal(5), [2**63 - 1], [-(2**63) + 1], [0], [-2])


def test_random_numbers_differ_between_nodes_and_calls(tmp_path, on_the_oracle):
    text = """g(float[9000] x) => (float[9000] a, float[9000] b, float[9000] c, float[9000] d) {
        a = RandomNormalLike<mean=3.0, scale=2.0>(x) b = RandomNormal<mean=3.0, scale=2.0, shape=[9000]>()
        c = RandomUniformLike<low=-1.0>(x) d = RandomUniformLike<low=-1.0>(x) }"""
    kg.ops.random.seed(0)
    model = kg.load_onnx(saved(model_of(text), tmp_path))
    draws = np.array([*model(normal(9000)), *model(normal(9000))])
    np.testing.assert_allclose(
        [draws.mean(1), draws.std(1)], [[3, 3, 0, 0] * 2, [2, 2, 3**-0.5, 3**-0.5] * 2], atol=0.1
    )
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 0.05


@pytest.mark.parametrize(
    ("limits", "centres", "device"),
    [((2**63 - 1, 0.3, 0.5), 0, "wgpu"), ((7, 0.1), 1, "vulkan"), ((40, 0.0, 9.0), 0, "cpu"), ((), 0, "cpu")],
)
def test_boxes_are_suppressed(check, limits, centres, device):
    boxes = np.abs(normal(2, 300, 4)) if centres else normal(2, 300, 4)
    limits = [np.array([limit], np.float32 if isinstance(limit, float) else np.int64) for limit in limits]
    check("NonMaxSuppression", boxes, normal(2, 3, 300), *limits, center_point_box=centres, device=device)


@pytest.mark.parametrize(
    ("options", "device"),
    [({}, "wgpu"), ({"opset": 11}, "cpu"), ({"sampling_ratio": 2, "mode": "max"}, "cpu"), ({"mode": "max"}, "vulkan")],
)
def test_regions_are_pooled(check, options, device):
    # Large, tiny, empty, and partly or wholly outside the image.
    regions = np.float32([[0, 0, 25, 17], [3, 4, 3.5, 4.2], [5, 5, 5, 5], [-9, -7, 8, 30], [40, 40, 50, 60]])
    sizes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    check("RoiAlign", normal(2, 3, 9, 13), regions, np.array([1, 0, 0, 1, 1]), **sizes, **options, device=device)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("LeakyRelu", [0.2]), ("Clip", [0.0, 6.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_a_convolution_with_its_activation(check, activation, parameters):
    options = {"activation": activation, "pads": [1] * 4} | ({"activation_params": parameters} if parameters else {})
    check("com.microsoft.FusedConv", normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(4), normal(2, 4, 5, 5), **options)


def test_the_operators_of_a_quantised_image_network(check):
    x = random_bytes(2, 3, 4, 5)
    first, second, result = [(np.float32(s), np.uint8(z)) for s, z in [(0.0213, 120), (0.0171, 99), (0.0457, 131)]]
    for op in "QLinearAdd", "QLinearMul":
        check(f"com.microsoft.{op}", x, *first, random_bytes(3, 1, 5), *second, *result)
    check("com.microsoft.QLinearSigmoid", x, *first, np.float32(1 / 255), np.uint8(0))
    check("com.microsoft.QLinearGlobalAveragePool", x, *first, *result, channels_last=0)
    check("com.microsoft.QLinearAveragePool", x, *first, *result, kernel_shape=[3, 3], pads=[1] * 4)
    check("com.microsoft.QLinearConcat", np.asarray(result[0]), result[1], x, *first, x[:, :1], *second, axis=1)
    columns = normal(6) ** 2 / 100, random_bytes(6)
    check(
        "com.microsoft.QGemm",
        x[0, 0],
        *first,
        random_bytes(6, 5),
        *columns,
        np.int32(normal(6) * 999),
        *result,
        transB=1,
    )
