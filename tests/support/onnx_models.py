"""Small ONNX models from text, and real ones from the hub and from PyTorch's exporters."""

import warnings

import numpy as np
import onnx
import onnx.parser

import kgen as kg
from tests.support import judges, peers


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def model_of(text, opset=18, **constants):
    """A model from ONNX's text form of a graph, with `constants` as its initialisers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}')
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(model, folder, name="model.onnx"):
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def assert_close(results, expected, tolerance):
    """Each result is within `tolerance` of the largest magnitude in the one that is expected."""
    for got, want in zip(results if isinstance(results, tuple | list) else [results], expected, strict=True):
        assert got.shape == want.shape
        scale = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=0, atol=tolerance * float(scale))


def agrees_with_onnx_runtime(path, inputs, tolerance=1e-5):
    """Loads a file on the default device, checks one call, and gives the model."""
    model = kg.load_onnx(path)
    assert_close(model(**inputs), peers.onnx_runtime(path)(**inputs), tolerance)
    return model


def minilm(file="model.onnx"):
    """The path of all-MiniLM-L6-v2 as it is published."""
    try:
        return peers.require("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except OSError as error:
        judges.unavailable(f"Xenova/all-MiniLM-L6-v2 cannot be downloaded: {error}")


def tokens(batch, length, types=False):
    """The inputs of a text model, whose last sequence is padded."""
    ids, mask = np.random.default_rng(length).integers(5, 90, (batch, length)), np.ones((batch, length), np.int64)
    mask[-1, length * 2 // 3 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": np.zeros_like(ids)} if types else {})


def exported(module, inputs, path, dynamo):
    """Exports a model of Transformers, with a named batch and, for text, a named length."""
    torch = peers.torch()

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, *tensors):
            return self.inner(**dict(zip(inputs, tensors, strict=True))).last_hidden_state

    axes = {name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for name, x in inputs.items()}
    if dynamo:
        peers.require("onnxscript")
        shapes = tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes.values())
        options = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        options = {"dynamic_axes": axes, "opset_version": 14}
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(Hidden().eval(), tensors, path, input_names=list(inputs), dynamo=dynamo, **options)
    return path
