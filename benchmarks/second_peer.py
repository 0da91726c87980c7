"""Times tinygrad, with its default schedules, on one case. It runs in a process of its own, with its own context.

python -m benchmarks.second_peer '[["NAME", [SHAPE, ...]], ...]'
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from tinygrad import Device, Tensor, TinyJit, dtypes

from benchmarks.timing import seconds

_WORK: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "sum": lambda x: x.sum(),
    "column sum": lambda x: x.sum(0),
    "softmax": lambda x: x.softmax(-1),
    "layer norm": lambda x: x.layernorm(),
    "transpose": lambda x: x.T.contiguous(),
    "cumsum": lambda x: x.cumsum(0),
    "matmul": lambda a, b: a @ b,
    "conv2d": lambda x, w: x.conv2d(w, padding=w.shape[-1] // 2),
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v),
    "Q8": lambda x, quants, scales: x @ (quants * scales.repeat_interleave(32, 1)).T,
}


def time_of(name: str, shapes: list[list[int]]) -> float | None:
    """None for work that is left out: a sort takes tinygrad minutes to compile."""
    work = next((function for start, function in _WORK.items() if name.startswith(start)), None)
    if work is None:
        return None
    types = [dtypes.half if " f16 " in name else dtypes.float32] * len(shapes)
    if name.startswith("Q8"):
        types[1] = dtypes.int8
    inputs = [Tensor.rand(*shape).cast(t).contiguous().realize() for shape, t in zip(shapes, types, strict=True)]
    call = functools.partial(TinyJit(lambda *tensors: work(*tensors).realize()), *inputs)
    for _ in range(3):
        call()
    return seconds(call, Device[Device.DEFAULT].synchronize, 0.1)


if __name__ == "__main__":
    for name, shapes in json.loads(sys.argv[1]):
        print(json.dumps([name, time_of(name, shapes)]), flush=True)
