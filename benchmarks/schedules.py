"""Times the scheduler's candidates for each case, to show how far its first choice is from its best.

python -m benchmarks.schedules [--route vulkan] [--count 12] [--stage 0] [WORD ...]
"""

import argparse
import functools
from collections.abc import Sequence

import torch

import kgen as kg
from benchmarks import measure
from benchmarks.cases import CASES, Case
from kgen.compiler.scheduling.schedule import Schedule
from kgen.runtime.device import steered


class _Pick:
    """Takes one candidate at one stage, and the default at the others."""

    def __init__(self, stage: int, number: int) -> None:
        self.stage, self.number, self.taken = stage, number, ""

    def __call__(self, candidates: Sequence[Schedule]) -> int:
        self.stage -= 1
        if self.stage != -1 or self.number >= len(candidates) - 1:
            return 0
        self.taken = str(candidates[self.number])
        return self.number


def sweep(case: Case, route: str, stage: int, count: int) -> None:
    inputs, device = case.inputs(), kg.device(route)
    answer, peer = case.answer(inputs), measure.seconds(case.peer_call(inputs), torch.cuda.synchronize, 0.1)
    arrays = [kg.asarray(x.cpu().numpy(), device=device) for x in inputs]
    print(f"{case.name} on {route}: PyTorch {peer * 1e6:.1f} us")
    for number in range(count):
        pick = _Pick(stage, number)
        twin = steered(device, choose=pick)
        call = functools.partial(
            kg.kernel(case.formula), *(kg.asarray(a, device=twin) for a in arrays), **case.constants
        )
        measure.error(call(), answer)
        if not pick.taken:
            break
        time = measure.seconds(call, twin.synchronize, 0.03, 0.01)
        print(f"{number:3} {time * 1e6:8.1f} us {peer / time:5.2f}  {pick.taken}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--route", default="vulkan")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--stage", type=int, default=0)
    options = parser.parse_args()
    print(measure.prepare_peer())
    for case in CASES:
        if case.formula and case.runs_on(options.route) and any(word in case.name for word in options.words or [""]):
            sweep(case, options.route, options.stage, options.count)


if __name__ == "__main__":
    main()
