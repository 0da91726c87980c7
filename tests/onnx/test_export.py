"""ONNX models under `kg.compile`, `kgen compile` and `kg.capture`."""

import json

import numpy as np
import pytest

import kgen as kg
from kgen.cli import main
from tests.export.test_hosts import agree, browser, host  # noqa: F401
from tests.support import peers
from tests.support.devices import open_device
from tests.support.hosts import run_in_browser, run_in_python
from tests.support.onnx_models import assert_close, minilm, model_of, normal, saved, tokens

pytestmark = pytest.mark.driver

POOLED = """g(float[B,L,8] x, int64[B,L] mask) => (float[B,2,4] y, int64[L] places) {
    s = Shape(x)  n = Gather(s, one)  places = Range(zero, n, one)  rows = Gather(table, places)
    a = Add(x, rows)  p = MatMul(a, w)  wide = Unsqueeze(mask, last)  m = Cast<to=1>(wide)  kept = Mul(p, m)
    total = ReduceSum<keepdims=0>(kept, middle)  count = Cast<to=1>(n)  mean = Div(total, count)
    b = Shape<end=1>(x)  shape = Concat<axis=0>(b, halves)  y = Reshape(mean, shape)
}"""


def bundled(path):
    """Compiles an ONNX file into its folder, and loads the bundle."""
    return kg.load_program(kg.compile(kg.load_onnx(path)).save(path.parent)[-1])


def pooled():
    return model_of(POOLED, zero=0, one=1, last=[-1], middle=[1], halves=[2, -1], table=normal(200, 8), w=normal(8, 8))


def inputs(batch, length):
    return normal(batch, length, 8), np.int32(tokens(batch, length)["attention_mask"])


def test_names_from_the_file_stay_text(host, tmp_path):  # noqa: F811
    names = {"x": 'x:0"; */ </script>\n', "mask": "__proto__", "w": "w\n@compute ${1}`", "table": "x.shape0"}
    model = pooled()
    model.doc_string = "*/ alert(1) /*"
    for value in (*model.graph.input, *model.graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "2 * batch {0}, f32["
    function = kg.load_onnx(saved(model, tmp_path), "cpu")
    path = kg.compile(function).save(tmp_path / "site", host="js")[-1]
    assert [argument["name"] for argument in json.loads(path.read_bytes())["arguments"]] == [names["x"], "__proto__"]
    for shape in (1, 1), (3, 70):
        agree(host, path, function, *inputs(*shape))


def test_the_command(tmp_path, capsys):
    file, site = str(saved(pooled(), tmp_path, "pool.v2.onnx")), tmp_path / "site"
    typical = ["--typical", "B=1,L=4", "--typical", "B=64"]
    assert main(["compile", file, "--host", "js", "--dtype", "f16", *typical, "-o", str(site)]) == 0
    assert {"pool.v2.js", "pool.v2.d.ts", "pool.v2.safetensors"} <= {path.name for path in site.iterdir()}
    with open_device("wgpu"):
        program = kg.load_program(site)
        assert {weight["name"]: weight["dtype"] for weight in program.manifest["weights"]} == {
            "table": "f16",
            "w": "f16",
        }
        assert_close(program(*inputs(2, 5)), kg.load_onnx(file, "cpu")(*inputs(2, 5)), 2**-9)
    for arguments, status, text in [
        ([file, "--signature", "f32[2, 5, 8]"], 1, "lists 1 arguments, but pool.v2 takes (x: f32[B, L, 8], mask"),
        ([file, "--signature", "f32[2, 5, 7], i32[2, 5]"], 1, "x is f32[2, 5, 7]"),
        ([file, "--typical", "N=1"], 1, "no extent N"),
        ([file, "--grad"], 2, "no use with an ONNX model"),
        ([str(tmp_path / "gone.onnx")], 2, "no such file"),
        (["kgen.ops:relu", "--dtype", "f16"], 2, "is for ONNX models"),
    ]:
        assert main(["compile", *arguments]) == status
        assert text in capsys.readouterr().err


def test_a_captured_model_replays(tmp_path):
    path = saved(pooled(), tmp_path)
    with open_device("vulkan"):
        model = kg.capture(kg.load_onnx(path))
        for factor in 1, 2, 3, 4:
            x, mask = inputs(2, 5)
            results = [result.numpy() for result in model(kg.asarray(x * factor), mask=kg.asarray(mask))]
            assert_close(results, kg.load_onnx(path, "cpu")(x * factor, mask), 1e-5)
    assert model.cache_info().replays >= 2


def test_a_model_replays_the_shapes_that_recur(tmp_path):
    path = saved(pooled(), tmp_path)
    with open_device("wgpu"):
        model, oracle = kg.load_onnx(path), kg.load_onnx(path, "cpu")
        counts = []
        for factor, length in enumerate([5, 5, 6, 7, 6, 6, 5], 1):
            x, mask = inputs(2, length)
            assert_close(model(x * factor, mask), oracle(x * factor, mask), 1e-5)
            counts.append(tuple(model._replays._captured.cache_info()))
        assert counts == [(0, 1), (1, 1), (1, 1), (1, 1), (1, 2), (2, 2), (3, 2)]
        for each in model, oracle:
            each.state_dict()["w"][...] *= 2
        assert_close(model(x, mask), oracle(x, mask), 1e-5)
        leaves = [kg.asarray(x, device=each.device, requires_grad=True) for each in (model, oracle)]
        for each, leaf in zip((model, oracle), leaves, strict=True):
            each(leaf, mask)[0].sum().backward()
        assert_close(leaves[0].grad.numpy(), [leaves[1].grad.numpy()], 1e-5)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_takes_a_named_length(op, gates, tmp_path):
    layer = f'{op}<hidden_size=5, direction="bidirectional">(x, w, r)'
    text = f"g(float[T,B,3] x) => (float[T,2,B,5] y, float[2,B,5] h) {{ y, h = {layer} }}"
    path = saved(model_of(text, w=normal(2, gates * 5, 3), r=normal(2, gates * 5, 5)), tmp_path)
    with open_device("wgpu"):
        program = bundled(path)
        for x in normal(1, 1, 3), normal(9, 3, 3):
            assert_close(program(x), peers.onnx_runtime(path)(x=x), 1e-5)


@pytest.mark.parametrize("scale", [0.7, 1.3, 1 / 3, 0.5**0.5])
def test_a_bundle_scales_a_named_extent_as_onnx_runtime_does(scale, tmp_path):
    text = 'g(float[1,1,L] x) => (float[1,1,M] y) { y = Resize<mode="linear">(x, , scales) }'
    path = saved(model_of(text, scales=np.float32([1, 1, scale])), tmp_path)
    with open_device("wgpu"):
        program = bundled(path)
        for x in (normal(1, 1, length) for length in (9, 10, 20, 30)):
            assert_close(program(x), peers.onnx_runtime(path)(x=x), 1e-5)


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding_with_a_stride_takes_named_extents(side, tmp_path):
    text = """g(float[B,2,H,W] x) => (float[B,3,?,?] a, float[B,3,?,?] b, float[B,2,?,?] c, float[B,2,?,?] d,
                                      float[B,2,?,?] e, float[B,2,?,?] f) {
        a = Conv<SAME>(x, w)  b = Conv<SAME>(x, point)  c = MaxPool<SAME, kernel_shape=[3, 4]>(x)
        d = AveragePool<SAME, kernel_shape=[3, 4]>(x)  e = LpPool<SAME, kernel_shape=[3, 4]>(x)
        f = AveragePool<SAME, kernel_shape=[3, 4], count_include_pad=1>(x)
    }""".replace("SAME", f'auto_pad="{side}", strides=[2, 3]')
    path = saved(model_of(text, w=normal(3, 2, 3, 5), point=normal(3, 2, 1, 2)), tmp_path)
    with open_device("wgpu"):
        program = bundled(path)
        for x in normal(1, 2, 1, 1), normal(2, 2, 6, 8), normal(1, 2, 7, 9):
            assert_close(program(x - 2), peers.onnx_runtime(path)(x=x - 2), 1e-5)


def test_a_bundle_refuses_an_extent_whose_product_with_an_exact_scale_is_rounded(tmp_path):
    scale = np.float32(2047 / 2048)
    assert int(np.float32(18433) * scale) != 18433 * 2047 // 2048
    text = 'g(float[1,1,L] x) => (float[1,1,M] y) { y = Resize<mode="linear">(x, , scales) }'
    path = saved(model_of(text, scales=np.float32([1, 1, scale])), tmp_path)
    with open_device("wgpu"):
        program = bundled(path)
        assert program(normal(1, 1, 100)).shape == (1, 1, 99)
        with pytest.raises(kg.ShapeError, match="this bundle was compiled for"):
            program(normal(1, 1, 18433))


def sized_by(steps):
    """A model that counts up to `r`, which `steps` work out from `n`, the length of its input as a float."""
    text = f"""g(float[L] x) => (int64[M] y) {{
        s = Shape(x)  whole = Gather(s, zero)  n = Cast<to=1>(whole)  {steps}
        count = Cast<to=7>(r)  y = Range(start, count, one)
    }}"""
    floats = {"f0": 0, "f1": 1, "f2": 2, "f3": 3, "f4": 4, "f7": 7, "tenths": 0.7, "half": 0.5, "scales": [2, 1.3]}
    return model_of(text, zero=0, one=1, start=-20, axes=[0], **{name: np.float32(x) for name, x in floats.items()})


@pytest.mark.parametrize(
    "steps",
    [
        "q = Div(n, f4)  r = Ceil(q)",
        "q = Div(n, f3)  r = Ceil(q)",
        "p = Mul(n, tenths)  c = Cast<to=1>(p)  r = Floor(c)",
        "r = Mul(n, half)",
        "d = Sub(n, f7)  q = Div(d, f3)  p = Add(q, f1)  r = Floor(p)",
        "q = Div(n, f3)  c = Ceil(q)  p = Mul(c, f3)  d = Sub(p, n)  e = Sub(d, f1)  r = Clip(e, f0)",
        "m = Min(n, f7)  h = Div(m, f2)  g = Neg(h)  f = Floor(g)  r = Max(f, g)",
        "u = Unsqueeze(n, axes)  v = Concat<axis=0>(u, u)  p = Mul(v, scales)  f = Floor(p)  r = Gather(f, one)",
    ],
)
def test_a_bundle_works_out_a_shape_that_the_model_has_in_floats(steps, tmp_path):
    path = saved(sized_by(steps), tmp_path)
    peer = peers.onnx_runtime(path)
    with open_device("wgpu"):
        program = bundled(path)
        for x in map(normal, [*range(1, 32), 1000]):
            np.testing.assert_array_equal(program(x), peer(x=x)[0])


def test_a_shape_that_floats_might_round_otherwise_is_refused(tmp_path):
    with open_device("wgpu"):
        with pytest.raises(kg.CompileError, match="cannot read an array back"):
            kg.compile(kg.load_onnx(saved(sized_by("q = Div(n, f7)  r = Mul(q, f7)"), tmp_path)))
        program = bundled(saved(sized_by("r = Div(n, f3)"), tmp_path))
        with pytest.raises(kg.ShapeError, match="this bundle was compiled for"):
            program(np.zeros(1 << 22, np.float32))


def test_the_usual_lengths_suit_a_short_table_of_positions_or_a_past(tmp_path):
    text = """g(float[B,L] x, float[B,P] past, float[B,total_length] mask) => (float[B,L] y, float[B,total_length] z) {
        n = Shape<start=1>(x)  places = Slice(table, zero, n)  y = Add(x, places)
        both = Concat<axis=1>(past, x)  LAST
    }"""
    for rows, last in (200, "z = Mul(both, mask)"), (77, "z = Relu(mask)"):
        file = saved(model_of(text.replace("LAST", last), zero=[0], table=normal(rows)), tmp_path)
        model = kg.load_onnx(file, "cpu")
        agree(run_in_python, kg.compile(model).save(tmp_path)[-1], model, *(normal(2, n) for n in (3, 4, 7)))


def test_minilm_runs_in_a_browser_at_several_shapes_from_one_bundle(browser, tmp_path):  # noqa: F811
    assert main(["compile", minilm(), "--host", "js", "-o", str(tmp_path)]) == 0
    peer = peers.onnx_runtime(minilm())
    for shape in (1, 1), (1, 7), (2, 12):
        given = tokens(*shape, types=True)
        assert_close(
            run_in_browser(browser, tmp_path / "model.json", *map(np.int32, given.values())), peer(**given), 1e-5
        )
