"""Libraries whose answers the tests compare with. PyTorch is not among the extras: .ci/install provides it."""

import importlib
import os

from tests.support import judges


def require(name):
    """Imports a library, or skips the test and names it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        judges.unavailable(f"{name} cannot be imported: {error}")


def onnx_runtime(model):
    """A function that runs an ONNX model, or the file of one, in ONNX Runtime on the CPU, exactly as it is written."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = require("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    session = library.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda **inputs: session.run(None, inputs)


def torch():
    library = require("torch")
    library.set_num_threads(1)
    return library
