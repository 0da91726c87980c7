"""Checks and times kgen beside PyTorch, prints the tables, and writes them as JSON."""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import kgen as kg
from benchmarks import measure, overheads, report
from benchmarks.cases import CASES, Case


def run_case(case: Case, routes: list[str], warm_up: float, tuning: float) -> dict[str, Any]:
    inputs = case.inputs()
    answer, peer = case.answer(inputs), measure.seconds(case.peer_call(inputs), torch.cuda.synchronize, warm_up)
    row = {"name": case.name, "unit": case.unit, "amount": case.amount, "targets": case.targets, "torch": peer}
    hosted = [x.cpu().numpy() for x in inputs]
    for route in filter(case.runs_on, routes):
        device = kg.device(route)
        arrays = [kg.asarray(x, device=device) for x in hosted]
        calls: dict[str, Callable[[], Any]] = {"op": functools.partial(_launched, case.op, *arrays)}
        for shapes in ("literal", "uniform")[: 1 + (route == routes[-1])] if case.formula else ():
            calls[shapes] = functools.partial(kg.kernel(case.formula, shapes=shapes), *arrays, **case.constants)
        if tuning and case.formula and route == routes[-1]:
            calls["tuned"] = functools.partial(kg.kernel(case.formula, tune=tuning), *arrays, **case.constants)
        row[route] = {"extra_bytes": _extra_bytes(device, calls["op"])}
        for label, call in calls.items():
            off = measure.error(call(), answer)
            row[route][label] = {"error": off, "seconds": measure.seconds(call, device.synchronize, warm_up)}
    # The next case starts from default schedules.
    Path(os.environ["KGEN_TUNING"]).unlink(missing_ok=True)
    return row


def _launched(op: Callable[..., Any], *arrays: kg.Array) -> Any:
    """A pointwise op is deferred until something needs it."""
    result = op(*arrays)
    kg.eval(*(result if isinstance(result, tuple) else [result]))
    return result


def _extra_bytes(device: kg.Device, call: Callable[[], Any]) -> int:
    """The device memory that one call takes beyond its inputs: its results, and all scratch."""
    pool = device._context.pool
    pool._release(pool.held_bytes)
    before = pool.held_bytes
    call()
    return pool.held_bytes - before


def add_second_peer(rows: list[dict[str, Any]]) -> None:
    wanted = {row["name"]: row for row in rows if row["targets"]}
    work = json.dumps([(case.name, case.shapes) for case in CASES if case.name in wanted])
    done = subprocess.run([sys.executable, "-m", "benchmarks.second_peer", work], stdout=subprocess.PIPE, check=False)
    for name, time in map(json.loads, done.stdout.splitlines()):
        wanted[name]["tinygrad"] = time


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help='run only the cases whose names have one of these, or "overheads"')
    parser.add_argument("--routes", default="wgpu,vulkan")
    parser.add_argument("--warm-up", type=float, default=0.5, help="seconds before each timing")
    parser.add_argument("--tune", type=float, default=0, help="also time each formula after so many seconds of tuning")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    options = parser.parse_args()
    folder = tempfile.TemporaryDirectory()
    os.environ["KGEN_TUNING"] = str(Path(folder.name, "tuning.json"))
    routes, words = options.routes.split(","), options.words or [""]
    found: dict[str, Any] = {"card": measure.prepare_peer(), "torch": torch.__version__, "cases": [], "overheads": []}
    for case in CASES:
        if any(word in case.name for word in words):
            print(case.name, file=sys.stderr)
            found["cases"].append(run_case(case, routes, options.warm_up, options.tune))
    if not options.words or "overheads" in words:
        found["overheads"] = [row for rows in (*map(overheads.on_device, routes), overheads.on_host()) for row in rows]
    if importlib.util.find_spec("tinygrad"):
        torch.cuda.empty_cache()
        add_second_peer(found["cases"])
    options.json.write_text(json.dumps(found, indent=1) + "\n")
    print(report.tables(found, routes))


if __name__ == "__main__":
    main()
