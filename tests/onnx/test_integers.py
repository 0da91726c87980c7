"""A 64-bit integer is either right on the device, or an error."""

import numpy as np
import pytest

import kgen as kg
from tests.support import peers
from tests.support.devices import open_device
from tests.support.hosts import Refused, run_in_python
from tests.support.onnx_models import model_of, saved

CONSTANTS = {"zero": 0, "two": 2, "minus": -1, "places": [0, 0], "big": 2**30}

# Each graph makes y of x, and has an x whose result fits 32 bits, and one whose result does not.
GRAPHS = [
    ("int64", "y = Add(x, big)", [2**30 - 1, -(2**31)], [0, 2**30]),
    ("int64", "y = Sub(x, big)", [-(2**30), 5], [-(2**30) - 1, 5]),
    ("int64", "p = Mul(x, x)  y = Mod(p, big)", [46340, -46340], [3, 65536]),
    ("int64", "y = Pow(x, two)", [46340, -7], [46341, 1]),
    ("int64", "y = Neg(x)", [2**31 - 1, 0], [-(2**31), 0]),
    ("int64", "y = Abs(x)", [1 - 2**31, 0], [-(2**31), 0]),
    ("int64", "y = Div(x, minus)", [2**31 - 1, 0], [-(2**31), 0]),
    ("int64", "y = ReduceSum(x)", [2**31 - 1, 1 - 2**31], [2**30, 2**30]),
    ("int64", "y = ReduceProd(x)", [-65536, 32768], [65536, 65536]),
    ("int64", "y = CumSum(x, zero)", [2**30, 2**30 - 1], [2**30, 2**30]),
    ("int64", "y = MatMul(x, x)", [30000, 30000], [40000, 40000]),
    ("int64", 'y = ScatterElements<reduction="add">(x, places, x)', [2**29, 5], [2**30, 5]),
    ("int32", "wide = Cast<to=7>(x)  y = Mul(wide, big)", [1, -2], [1, 2]),
    ("float", "y = Cast<to=7>(x)", [-(2**31), 7.5], [2**31, 0]),
    ("uint32", "y = Cast<to=7>(x)", [2**31 - 1, 0], [2**31, 0]),
    ("uint64", 'z = BitShift<direction="LEFT">(x, x)  y = Cast<to=7>(z)', [26, 1], [32, 1]),
]


def file_of(folder, kind, nodes, result="int64"):
    return saved(model_of(f"g({kind}[2] x) => ({result}[] y) {{ {nodes} }}", **CONSTANTS), folder)


@pytest.mark.parametrize(("kind", "nodes", "fitting", "outgrowing"), GRAPHS, ids=[graph[1] for graph in GRAPHS])
def test_a_result_is_right_or_an_error(kind, nodes, fitting, outgrowing, tmp_path, on_the_oracle):
    path, dtype = file_of(tmp_path, kind, nodes), np.dtype("float32" if kind == "float" else kind)
    model, x = kg.load_onnx(path), np.array(fitting, dtype)
    np.testing.assert_array_equal(model(x), peers.onnx_runtime(path)(x=x)[0])
    with pytest.raises(kg.Error, match=r"a result of \w+, about .*does not fit the 32 bits"):
        model(np.array(outgrowing, dtype))


@pytest.mark.driver
def test_replays_and_bundles_check_too(tmp_path):
    path = file_of(tmp_path, *GRAPHS[2][:2])
    with open_device("vulkan"):
        model = kg.load_onnx(path)
        for _ in range(2):
            assert model(np.array([3, 46340])).tolist() == [9, 46340**2 % 2**30]
        with pytest.raises(kg.Error, match="a result of Mul"):
            model(np.array([3, 65536]))
    with pytest.raises(Refused, match="a result of Mul"):
        run_in_python(kg.compile(model).save(tmp_path)[-1], np.int32([3, 65536]))


@pytest.mark.driver
def test_positions_are_bounded_by_the_host(tmp_path):
    text = """g(float[N] x) => (int64[N] y) {
        n = Size(x)  places = Range(zero, n, one)  scaled = Mul(places, step)  y = Sub(scaled, places)
    }"""
    model = kg.load_onnx(saved(model_of(text, zero=0, one=1, step=2**16), tmp_path), "cpu")
    program = kg.compile(model)
    assert program.manifest["flag"] is None
    path, short, long = program.save(tmp_path)[-1], np.zeros(30000, np.float32), np.zeros(40000, np.float32)
    for result in model(short), run_in_python(path, short)[0]:
        np.testing.assert_array_equal(result, np.arange(30000) * (2**16 - 1))
    with pytest.raises(kg.Error, match="a result of Mul"):
        model(long)
    with pytest.raises(Refused, match="2147483647"):
        run_in_python(path, long)


def test_an_int32_wraps_as_it_does_in_onnx_runtime(tmp_path, on_the_oracle):
    path = file_of(tmp_path, "int64", "n = Cast<to=6>(x)  p = Mul(n, n)  y = Add(p, p)", "int32")
    x = np.array([70001, 5])
    np.testing.assert_array_equal(kg.load_onnx(path)(x), peers.onnx_runtime(path)(x=x)[0])


def test_a_logarithm_of_zero_may_be_converted_and_thrown_away(tmp_path, on_the_oracle):
    nodes = "f = Cast<to=1>(x)  l = Log(f)  n = Cast<to=7>(l)  m = Add(n, two)  s = Less(x, two)  y = Where(s, x, m)"
    assert kg.load_onnx(file_of(tmp_path, "int64", nodes))(np.array([0, 100])).tolist() == [0, 6]


@pytest.mark.parametrize(("value", "dtype"), [(2**31, kg.i64), (-(2**40), kg.i64), (2**31, kg.u32)])
def test_an_input_on_the_device_must_fit(value, dtype, tmp_path, on_the_oracle):
    model = kg.load_onnx(file_of(tmp_path, "int64", "y = Max(x, minus)"))
    assert model(kg.asarray([2**31 - 1, 0], dtype)).tolist() == [2**31 - 1, 0]
    with pytest.raises(kg.Error, match=r"an element of x, about .*does not fit"):
        model(kg.asarray(np.array([value, 0]), dtype)).numpy()


def test_float64_gets_a_warning(tmp_path, on_the_oracle):
    with pytest.warns(kg.PrecisionWarning, match="'x' in float64"):
        kg.load_onnx(file_of(tmp_path, "double", "y = Log(x)", "double"))
