"""Makes PyTorch's side of a benchmark as fast as it goes: compiled, and replayed as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

_WARM_UP_CALLS = 3


def graphed(call: Callable[[], Any]) -> Callable[[], Any]:
    """A replay of `call`, whose results are the same tensors each time."""
    # Libraries set themselves up in the first calls, which must be outside the graph, on a side stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(_WARM_UP_CALLS):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> Any:
        graph.replay()
        return results

    return replay
