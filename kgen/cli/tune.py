"""Search each kernel's schedules, and remember the best for this device."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

from kgen.arrays.kernels import Kernel
from kgen.arrays.tuning.search import Outcome, ScheduleSearch
from kgen.cli import workloads
from kgen.cli.options import open_device
from kgen.cli.sources import UsageError
from kgen.cli.workloads import Workload
from kgen.errors import DeviceError
from kgen.runtime.backends.profiling import duration
from kgen.runtime.device import Device
from kgen.runtime.launch.runner import Executable
from kgen.runtime.launch.tuning import BUDGET_SECONDS, records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    add = parser.add_argument
    add("--budget", metavar="SECONDS", type=float, default=BUDGET_SECONDS, help="for each kernel (default: 20)")
    add("-o", "--output", metavar="FILE", help=f"add to this file; {records.SHIPPED_NAME} beside the kernels is read")


def run(options: argparse.Namespace) -> int:
    if not 0 < options.budget < math.inf:
        raise UsageError("--budget is a positive number of seconds")
    device = open_device(options)
    if device._context is None:
        raise DeviceError("the CPU device has no schedules to tune", remedy="Name a GPU with --device.")
    path = records.own_file() if options.output is None else Path(options.output)
    path = path / records.SHIPPED_NAME if path.is_dir() else path
    return workloads.for_each(options, functools.partial(_tune, device, options.budget, path))


def _tune(device: Device, budget: float, path: Path, workload: Workload) -> str:
    """Searches one kernel's schedules for `budget` seconds, adds the best to a file, and says how it went."""
    outcomes: list[Outcome] = []

    def tuner(*call: Any) -> Executable:
        outcomes.append(ScheduleSearch(*call).run(budget))
        return outcomes[-1].executable

    # A copy has a cache of its own, which calls the tuner whatever is on file.
    original = workload.kernel
    kernel = Kernel(original.__kgen_function__, original._shapes, None, original._fast_math, hints=original._hints)
    kernel._cache.tuner, kernel._cache.retunes = tuner, True
    with device:
        kernel(*workload.arguments(device), **workload.constants)
    key, entry, _, tried, rejected = outcomes[0]
    try:
        records.store(path, key, entry)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    verdict = f"the default stays, at {duration(entry.seconds)}"
    if entry.seconds < entry.default_seconds:
        gain = entry.default_seconds / entry.seconds
        verdict = f"{duration(entry.seconds)}, {gain:.2f}x the speed of the default"
    counts = f"{tried} tried, {rejected} rejected" if rejected else f"{tried} tried"
    return "\n".join([f"{workload}: {verdict} ({counts})", *(f"  {s}" for s in entry.schedules), f"  kept in {path}"])
