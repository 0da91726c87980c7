"""What the first release stored still opens. Bundles, checkpoints and tuning files are tested with their readers."""

import importlib
import io
import pickle

import numpy as np
import pytest

import kgen as kg
from kgen import data, nn, ops, optim
from kgen.ir.text import parse_function, parse_shader, print_function, print_shader
from kgen.ir.verify import verify_function, verify_shader
from kgen.runtime import oracle
from tests.support import SAMPLES

pytestmark = pytest.mark.usefixtures("on_the_oracle")


@pytest.fixture(params=["as stored", "pickled again"])
def stored(request, on_the_oracle):
    things = pickle.loads((SAMPLES / "pickled_v1.pickle").read_bytes())
    return things if request.param == "as stored" else pickle.loads(pickle.dumps(things))


def test_pickled_arrays(stored):
    arrays = stored["arrays"]
    assert (arrays["plain"].tolist(), arrays["plain"].dtype) == ([[1, 3], [2, 4]], kg.i16)
    assert (arrays["half"].item(), arrays["half"].dtype, arrays["dtype"]) == (0.5, kg.bf16, kg.f16)
    assert arrays["tracked"].requires_grad and not arrays["frozen"].requires_grad
    arrays["frozen"].requires_grad = True
    (arrays["tracked"] * arrays["frozen"]).sum().backward()
    assert (arrays["tracked"].grad.tolist(), arrays["frozen"].grad.tolist()) == ([4, 5], [1, 2])


def test_pickled_modules_and_optimisers_go_on_where_they_were(stored):
    answers, (model, optimizer) = np.load(SAMPLES / "pickled_v1_answers.npz"), stored["training"]
    for _ in range(2):
        optimizer.zero_grad()
        y = model(kg.asarray(answers["x"]))
        (y * y).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(y.numpy(), answers["trained"], atol=1e-4)
    for text in stored["text"], stored["captured"]:
        np.testing.assert_allclose(text(kg.asarray(answers["ids"])).numpy(), answers["text"], atol=1e-5)
    assert len(stored["dataset"]) == 3 and isinstance(stored["kernel"], kg.Kernel)


def test_a_pickled_program_and_device(tmp_path):
    stored = pickle.loads((SAMPLES / "pickled_program_v1.pickle").read_bytes())
    shader, _ = stored["program"].save(tmp_path)
    assert shader.read_text() == stored["program"].dispatches[0].code
    assert kg.asarray([1], device=stored["layer"].device).tolist() == [1]
    assert stored["cache_info"].misses == 0


def test_pickled_public_functions_and_classes(stored):
    assert len(stored["public"]) > 200
    for path, thing in stored["public"].items():
        module, _, name = path.rpartition(".")
        assert thing is getattr(importlib.import_module(module), name)


def test_new_pickles_name_only_public_packages():
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.TransformerEncoderLayer(2, 1, 2))
    things = model, kg.capture(model), kg.f16, kg.bool, ops.attention, optim.SGD, data.ArrayDataset(np.arange(3))
    Reader(io.BytesIO(pickle.dumps(things))).load()
    assert {name for name in named if "kgen" in name} == {"kgen", "kgen.nn", "kgen.ops", "kgen.optim", "kgen.data"}


def test_the_text_of_a_function():
    function = parse_function((SAMPLES / "function_v1.ir").read_text(encoding="utf-8"))
    verify_function(function)
    (softmax,) = oracle.run(parse_function(print_function(function)), [np.log(np.float32([[1, 3]]))])
    np.testing.assert_allclose(softmax, [[0.25, 0.75]], rtol=1e-6)


def test_the_text_of_a_shader():
    text = (SAMPLES / "shader_v1.ir").read_text(encoding="utf-8")
    verify_shader(parse_shader(text))
    assert print_shader(parse_shader(text)) == text
