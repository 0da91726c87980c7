"""Time each kernel by the device's clock: GB/s, FLOP/s, and the share of the device's measured peak."""

import argparse
import functools
import logging

from kgen.arrays.kernels import Kernel, last_plan
from kgen.cli import roofline, workloads
from kgen.cli.options import open_device
from kgen.cli.roofline import Point, scaled
from kgen.cli.sources import UsageError
from kgen.cli.workloads import Workload
from kgen.compiler.estimates.formula import costs_of
from kgen.files import write_file
from kgen.ir.nodes import walk
from kgen.ir.types import DType, Fragment
from kgen.runtime.backends.profiling import duration
from kgen.runtime.device import Device

_F32 = "f32 arithmetic"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    parser.add_argument("-o", "--roofline", metavar="FILE.svg", help="draw the kernels against the peaks")


def run(options: argparse.Namespace) -> int:
    bench = _Bench(open_device(options))
    status = workloads.for_each(options, bench.measure)
    if not bench.points:
        return status
    rates = [
        f"memory {scaled(bench.bandwidth, 'B/s')}",
        *(f"{n} {scaled(p, 'FLOP/s')}" for n, p in bench.peaks.items()),
    ]
    context = bench.device._context
    clock = "device timestamps" if context and context.backend.has_timestamps else "the host's clock"
    print(f"Timed on {bench.device.name} by {clock}. Measured peaks: {', '.join(rates)}.")
    if options.roofline is not None:
        picture = roofline.draw(bench.device.name, bench.bandwidth, bench.peaks, bench.points)
        try:
            write_file(options.roofline, picture)
        except OSError as error:
            raise UsageError(f"cannot write {options.roofline}: {error.strerror}") from None
        print(f"wrote {options.roofline}")
    return status


class _Bench:
    """The timings of kernels on one device, and the peaks that they are held against."""

    def __init__(self, device: Device) -> None:
        self.device, self.bandwidth = device, 0.0
        self.peaks: dict[str, float] = {}
        """FLOPs a second, for each kind of arithmetic that a kernel has used."""
        self.points: list[Point] = []

    def measure(self, workload: Workload) -> str:
        """Times one kernel, and gives its line of the report."""
        from kgen.cli import timing

        device, log = self.device, logging.getLogger("kgen.bench")
        traced, values = workload.traced(device)
        flops, moved, is_exact = costs_of(traced.function, values)
        log.info("timing %s", workload)
        call = functools.partial(workload.kernel, *workload.arguments(device), **workload.constants)
        with device:
            seconds = timing.seconds_of(call, device)
        if not seconds:
            return f"{workload}: launches nothing"
        log.info("measuring the peaks of %s", device.name)
        self.bandwidth, self.peaks[_F32] = timing.bandwidth(device), timing.arithmetic(device)
        units = _F32
        if operand := _matrix_operand(workload.kernel):
            units = f"{operand} product"
            # This peak is only the best that was seen, so the kernel itself may raise it.
            self.peaks[units] = max(timing.matrices(device, operand), self.peaks.get(units, 0), flops / seconds)
        share, bound = max((moved / seconds / self.bandwidth, "memory"), (flops / seconds / self.peaks[units], units))
        self.points.append(Point(workload.name, flops / max(moved, 1), flops / seconds))
        gigabytes = moved / seconds / 1e9
        traffic = f"{gigabytes:,.1f} GB/s" if gigabytes > 1 else f"{gigabytes:.3f} GB/s"
        work = scaled(flops / seconds, "FLOP/s")
        work = work if is_exact else f"at least {work}"
        return f"{workload}: {duration(seconds)}, {traffic}, {work}, {share:.0%} of the {bound} peak"


def _matrix_operand(kernel: Kernel) -> DType | None:
    """The element type that a kernel's latest call gave the matrix units, or None if it used none."""
    plan = last_plan(kernel)
    for dispatch in plan.dispatches() if plan else ():
        for node in walk(dispatch.shader.body):
            if node.op == "matrix_multiply" and isinstance(operand := node.args[0].type, Fragment):
                return operand.element
    return None
