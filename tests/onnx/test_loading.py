"""Files as people have them, the checks of a call, and the errors of both."""

import gzip
import sys

import numpy as np
import onnx
import pytest

import kgen as kg
from tests.support.devices import open_device
from tests.support.onnx_models import agrees_with_onnx_runtime, assert_close, model_of, normal, saved

pytestmark = pytest.mark.usefixtures("on_the_oracle")

WEIGHT, X = normal(8, 12), normal(3, 8)


def layer(weight=WEIGHT):
    return model_of("g(float[N,8] x) => (float[N,12] y) { p = MatMul(x, w) y = Relu(p) }", w=weight)


def assert_is_the_layer(path):
    assert_close(kg.load_onnx(path)(X), [np.maximum(X @ WEIGHT, 0)], 1e-6)


def with_data_at(location, folder, **entries):
    model = layer()
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    return saved(model, folder)


def test_external_data_is_found_beside_the_model(tmp_path, monkeypatch):
    onnx.save(layer(), tmp_path / "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0)
    monkeypatch.chdir(tmp_path.parent)
    assert_is_the_layer(f"{tmp_path.name}/a.onnx")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "w").write_bytes(b"odd" + WEIGHT.tobytes())
    assert_is_the_layer(with_data_at("sub/w", tmp_path, offset=3))


def test_a_model_and_its_data_may_both_be_links_into_a_cache(tmp_path):
    blob, snapshot = with_data_at("model.onnx_data", tmp_path / "blobs"), tmp_path / "snapshot"
    blob.with_name("1234").write_bytes(WEIGHT.tobytes())
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.onnx_data").symlink_to(blob.with_name("1234"))
    assert_is_the_layer(snapshot / "model.onnx")


def test_external_data_is_read_only_from_the_model_s_folder(tmp_path):
    (outside := tmp_path / "outside").write_bytes(WEIGHT.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in "../outside", outside, "link", "up/outside", "":
        with pytest.raises(kg.Error, match="only from the model's folder"):
            kg.load_onnx(with_data_at(location, folder))


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"location": "gone"}, "cannot read .*gone, which holds the weights"),
        ({"location": "w", "offset": 4, "length": WEIGHT.nbytes}, "cut short, or is another model's"),
        ({"location": "w", "length": 8}, "'w' does not fit its shape"),
        ({"location": "w", "offset": "many"}, "is damaged"),
    ],
)
def test_bad_external_data_is_named(tmp_path, entries, text):
    (tmp_path / "w").write_bytes(WEIGHT.tobytes())
    with pytest.raises(kg.Error, match=text):
        kg.load_onnx(with_data_at(folder=tmp_path, **entries))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "a web page"),
        (b"PK\x03\x04" + bytes(40), "torch.onnx.export"),
        (gzip.compress(layer().SerializeToString()), "gzip"),
        (None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, text):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kg.Error, match=text):
        kg.load_onnx(tmp_path / "model.onnx")


def test_a_cut_or_changed_file_runs_or_gives_an_error_of_kgen_s(tmp_path):
    text = """g(float[N,4] x) => (float[N,2,2] y) { s = Shape<end=1>(x) t = Concat<axis=0>(s, c) p = MatMul(x, w)
        a = Cast<to=1>(p) r = Reshape(a, t) y = Softmax<axis=-1>(r) }"""
    whole, path, refused = model_of(text, w=normal(4, 4), c=[2, 2]).SerializeToString(), tmp_path / "model.onnx", 0
    changed = [whole[:n] + bytes([whole[n] ^ bit]) + whole[n + 1 :] for n in range(len(whole)) for bit in (1, 2, 128)]
    for content in [whole[:n] for n in range(len(whole))] + changed:
        path.write_bytes(content)
        try:
            kg.load_onnx(path)(normal(3, 4))
        except kg.Error:
            refused += 1
    assert refused > len(whole)


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    text = """g(float[2,2] x) => (float y) { a = Det(x) b = Det(a) c = my.domain.Fancy(b) d = Cast<to=8>(c)
        e = Resize<coordinate_transformation_mode="tf_crop_and_resize">(d) y = Relu<slope=2>(e) }"""
    with pytest.raises(kg.CompileError) as caught:
        kg.load_onnx(saved(model_of(text), tmp_path))
    assert caught.value.message.splitlines()[1:] == [
        "  Relu with the attribute slope",
        "  Resize with coordinate_transformation_mode='tf_crop_and_resize'",
        "  the operator Det (2 times)",
        "  the operator my.domain.Fancy",
        "  the type string in Cast",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "text"),
    [
        ("y = Relu(z)", 18, "nothing gives 'z' a value"),
        ("a = Relu(y) y = Relu(a)", 18, "depends on itself"),
        ("y = Relu(x) y = Neg(x)", 18, "defines 'y' twice"),
        ("y = Relu(x)", 6, "has opset 6"),
        ("y = Relu(x)", 99, "Upgrade onnx"),
        ("y = Reshape(x)", 18, "Reshape with no shape"),
    ],
)
def test_a_graph_that_breaks_the_rules_is_named(tmp_path, body, opset, text):
    with pytest.raises(kg.Error, match=text):
        kg.load_onnx(saved(model_of(f"g(float[2] x) => (float[2] y) {{ {body} }}", opset), tmp_path))


def test_shuffled_nodes_listed_initialisers_and_any_file_name(tmp_path):
    model = model_of("g(float[8,12] w, float[N,8] x) => (float[N,12] y) { y = Relu(p) p = MatMul(x, w) }", w=WEIGHT)
    assert_is_the_layer(saved(model, tmp_path, "模型 (1).json"))


def test_functions_branches_and_loops(tmp_path):
    text = """g(float[N,2] x) => (float[N,2] y, float[?,?,2] all) {
        n = Shape<end=1>(x)  count = Squeeze(n)  long = Greater(count, two)
        z = If(long) <then_branch = t() => (float[N,2] r) { r = com.microsoft.Twice(x) },
                      else_branch = e() => (float[N,2] r) { r = Neg(x) }>
        y, all = Loop(count, , z) <body = b(int64 i, bool go, float[N,2] v) => (bool on, float[N,2] w, float[N,2] r) {
            on = Identity(go)  f = Cast<to=1>(i)  w = Add(v, f)  r = Mul(w, x) }>
    }
    <domain: "com.microsoft", opset_import: ["" : 18]> Twice(a) => (b) { b = Add(a, a) }"""
    for rows in 2, 3:
        agrees_with_onnx_runtime(saved(model_of(text, two=2), tmp_path), {"x": normal(rows, 2)})


def test_a_shape_that_depends_on_the_data_is_read_back(tmp_path):
    text = "g(int64[2,2] x) => (int64[?] y) { n = ReduceMax<keepdims=0>(x) y = Range(zero, n, one) }"
    assert kg.load_onnx(saved(model_of(text, zero=0, one=1), tmp_path))([[1, 4], [2, 0]]).tolist() == [0, 1, 2, 3]


def test_inputs_by_position_or_by_any_name(tmp_path):
    model = model_of("g(float[N,8] x, int64[N,?] k) => (float[N,8] y, int64[N,?] m) { y = Neg(x) m = Abs(k) }")
    model.graph.input[1].name = model.graph.node[1].input[0] = "self:0/k"
    model = kg.load_onnx(saved(model, tmp_path))
    assert model.inputs == (("x", kg.f32, ("N", 8)), ("self:0/k", kg.i32, ("N", None)))
    assert [info.name for info in model.outputs] == ["y", "m"]
    y, m = model(np.float64(X), **{"self:0/k": [[-1], [2], [-3]]})
    assert (y.dtype, m.dtype, m.tolist()) == (np.float32, np.int32, [[1], [2], [3]])
    assert all(isinstance(result, kg.Array) for result in model(kg.asarray(X), [[1]] * 3))
    for args, named, text in [
        ([X], {}, "'self:0/k' is missing"),
        ([X, [[1]]], {"x": X}, "'x' is given twice"),
        ([X], {"k": 1}, "no input 'k'"),
        ([X, X, X], {}, "was given 3"),
        ([X.T, [[1]]], {}, r"x is f32\[8, 3\], but model takes x: f32\[N, 8\]"),
        ([X, [[0.5]]], {}, r"is f32\[1, 1\], but model takes self:0/k: i32"),
        ([X, [[2**40]]], {}, "1099511627776"),
    ]:
        with pytest.raises(kg.ShapeError, match=text):
            model(*args, **named)


def test_an_error_in_a_call_names_the_node(tmp_path):
    model = model_of("g(float[N] x) => (float[2,3] y) { [fold] y = Reshape(x, shape) }", shape=[2, 3])
    with pytest.raises(kg.ShapeError, match="in the Reshape node 'fold'"):
        kg.load_onnx(saved(model, tmp_path))(normal(5))


def test_a_result_shares_no_memory_with_a_weight_an_input_or_another(tmp_path):
    text = """g(float[3,8] x) => (float[12,8] a, float[3,8] b, float[3,8] c, float[3,8] d, float[12] e) {
        a = Transpose(w) b = Identity(x) c = Neg(x) d = Neg(x) n = Shape<start=1>(x) r = Squeeze(n) i = Sub(r, one)
        e = Gather(w, i) }"""
    model, x = kg.load_onnx(saved(model_of(text, w=WEIGHT, one=1), tmp_path)), kg.asarray(X)
    for _ in range(2):
        for result, expected in zip(model(x), [WEIGHT.T, X, -X, -X, WEIGHT[7]], strict=True):
            np.testing.assert_array_equal(result.numpy(), expected)
            result[...] = 0


@pytest.mark.parametrize(
    "node",
    [
        "y = Sum(x)",
        "y = Max(x)",
        "y = Concat<axis=0>(x)",
        "y = ReduceSum<noop_with_empty_axes=1>(x)",
        "a, y, b = Attention(x, x, x)",
        "a, b, y = Attention(x, x, x)",
        "s = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(s)",
    ],
)
def test_a_node_that_hands_its_input_on_gives_a_copy(node, tmp_path):
    text = f"g(float[1,1,3,8] x) => (float[1,1,3,8] y) {{ {node} }}"
    model, x = kg.load_onnx(saved(model_of(text, opset=23), tmp_path)), kg.asarray(X[None, None])
    result = model(x)
    x[...] = 0
    np.testing.assert_array_equal(result.numpy(), X[None, None])


@pytest.mark.parametrize(("factor", "stored"), [(1, kg.f16), (1e5, kg.f32), (1e-6, kg.f32)])
def test_a_weight_is_halved_only_if_its_magnitude_fits(tmp_path, factor, stored):
    model = kg.load_onnx(saved(layer(WEIGHT * np.float32(factor)), tmp_path), dtype=kg.f16)
    assert model.state_dict()["w"].dtype == stored and model(X).dtype == np.float32
    assert_close(model(X), [np.maximum(X @ WEIGHT * factor, 0)], 2**-10)
    with pytest.raises(kg.ArgumentError, match="f32, f16 or bf16"):
        kg.load_onnx(tmp_path / "model.onnx", dtype=kg.i8)


@pytest.mark.driver
def test_a_model_in_f16_on_a_device_of_its_own(tmp_path):
    text = "g(float16[N,8] x) => (float16[N,12] y) { p = MatMul(x, w) q = Mul(p, half) y = Softmax(q) }"
    path = saved(model_of(text, w=np.float16(WEIGHT), half=np.float16(0.5)), tmp_path)
    model = kg.load_onnx(path, open_device("wgpu"))
    shares = np.exp(np.float64(np.float16(X)) @ np.float16(WEIGHT) / 2)
    assert model(X).dtype == np.float16
    assert_close(model(X), [shares / shares.sum(1, keepdims=True)], 2**-8)
    with pytest.raises(kg.DeviceError, match="device"):
        model(kg.asarray(X))


def test_gradients_flow_to_the_inputs(tmp_path):
    x = kg.asarray(X, requires_grad=True)
    kg.load_onnx(saved(layer(), tmp_path))(x).sum().backward()
    assert_close(x.grad.numpy(), [np.float32(X @ WEIGHT > 0) @ WEIGHT.T], 1e-6)


def test_gradients_flow_through_a_recurrent_layer(tmp_path):
    text = 'g(float[3,1,2] x) => (float[] y) { y = LSTM<hidden_size=2, direction="reverse">(x, w, r) }'
    model = kg.load_onnx(saved(model_of(text, w=normal(1, 8, 2), r=normal(1, 8, 2)[:, ::-1]), tmp_path))
    x, step = normal(3, 1, 2), np.float32(1e-2)
    leaf = kg.asarray(x, requires_grad=True)
    model(leaf).sum().backward()
    slopes = [
        (model(x + move) - model(x - move)).sum() / (2 * step)
        for move in step * np.eye(6, dtype="f4").reshape(6, 3, 1, 2)
    ]
    assert_close(leaf.grad.numpy().ravel(), [np.float32(slopes)], 1e-3)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(kg.Error, match=r'pip install ".\[onnx\]"'):
        kg.load_onnx("model.onnx")
