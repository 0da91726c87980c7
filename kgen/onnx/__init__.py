"""Private. `kg.load_onnx`: an ONNX model as a Python function that calls `kgen.ops`.

Loading takes a file through these modules, in order:

reading      the file, as an `OnnxGraph` of plain objects and NumPy constants
support      one error for all that kgen cannot run
simplifying  constants folded, and repeated or unused nodes dropped
placement    which values are shape arithmetic on the host, and which constants are weights on the device
patterns     attention, norms and GELU, where an exporter wrote them out as many nodes

A call then goes through the nodes in `interpreter`, which calls a function from `operators/` for each. `overflow`
checks the 64-bit integers that `magnitudes` cannot bound, and `ratios` follows shapes that are worked out in floats.
`replays` spares most calls all of that Python.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kgen.errors import ArgumentError, Error
from kgen.files import PathLike
from kgen.onnx.model import Model
from kgen.runtime.device import Device


def load_onnx(path: PathLike, device: Device | str | None = None, dtype: Any = None) -> Model:
    """Opens an ONNX model, with its weights on `device`. The result is called with the inputs, by position or by name.

    `dtype=kg.f16` or `kg.bf16` stores its f32 matrices, filters and tables in half the space.
    """
    try:
        import onnx  # noqa: F401
    except ImportError:
        remedy = 'Install the extra: pip install ".[onnx]" in the folder of kgen.'
        raise Error("reading an ONNX model needs the package onnx", remedy=remedy) from None
    from kgen.onnx.reading import read_model

    try:
        file = Path(path)
    except TypeError:
        raise ArgumentError(f"load_onnx takes the path of a file, not a {type(path).__name__}") from None
    return Model(file.stem, read_model(file), device, dtype)
