"""Times the scheduler's candidates for each case, beside their estimates.

python -m benchmarks.schedules [--route vulkan] [--count 12] [--stage 0] [WORD ...]
"""

import argparse
import functools
from collections.abc import Sequence

import torch

import kgen as kg
from benchmarks import measure
from benchmarks.case import Case
from benchmarks.tables import CASES
from kgen.arrays.kernels import last_plan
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
    hosted, device = case.inputs(), kg.device(route)
    inputs = [torch.from_numpy(x).cuda() for x in hosted]
    answer = case.answer(*(x.double() for x in inputs)) if case.answer else case.peer(*inputs)
    arrays = [kg.asarray(x, device=device) for x in hosted]
    print(f"{case.name} on {route}: measured and estimated times")
    for number in range(count):
        pick = _Pick(stage, number)
        twin = steered(device, choose=pick)
        kernel = kg.kernel(case.formula or case.op)
        call = functools.partial(kernel, *(kg.asarray(a, device=twin) for a in arrays), **case.constants)
        measure.error(call(), answer, is_exact=bool(case.answer))
        if not pick.taken:
            break
        time = measure.seconds(call, twin.synchronize, 0.03, 0.01)
        print(f"{number:3} {time * 1e6:8.1f} us {last_plan(kernel).seconds * 1e6:8.1f} us  {pick.taken}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--route", default="vulkan")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--stage", type=int, default=0)
    options = parser.parse_args()
    print(measure.prepare_peer())
    for case in CASES.values():
        is_kernel = isinstance(case.formula or case.op, kg.Kernel)
        if is_kernel and case.runs_on(options.route) and any(word in case.name for word in options.words or [""]):
            sweep(case, options.route, options.stage, options.count)


if __name__ == "__main__":
    main()
