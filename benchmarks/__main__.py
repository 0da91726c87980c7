"""Checks and times kgen beside PyTorch, prints the tables, and writes them as JSON."""

import argparse
import importlib.util
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import overheads, report, running
from benchmarks.tables import CASES, FIELDS, TABLES


def run_cases(names: list[str], options: argparse.Namespace) -> list[dict[str, Any]]:
    """Processes compile a round of cases side by side, and then take turns to time them."""
    jobs, context = min(options.jobs, len(names)), multiprocessing.get_context("spawn")
    turns = running.Turns(context.Barrier(jobs), context.Lock(), context.Value("i", 0))
    with ProcessPoolExecutor(jobs, context, running.start_worker, (turns,)) as workers:
        shares = workers.map(running.run, [names] * jobs, [options] * jobs)
        found = {row["name"]: row for rows in shares for row in rows}
        for worker in multiprocessing.active_children():
            worker.kill()  # So many processes take minutes to close three drivers each.
    return [found[name] for name in names]


def add_second_peer(rows: list[dict[str, Any]]) -> None:
    wanted = {row["name"]: row for row in rows if row["table"] == "tuned"}
    work = json.dumps([(name, [each.shape for each in CASES[name].arguments()]) for name in wanted])
    done = subprocess.run([sys.executable, "-m", "benchmarks.second_peer", work], stdout=subprocess.PIPE, check=False)
    for name, time in map(json.loads, done.stdout.splitlines()):
        wanted[name]["tinygrad"] = time


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    tables = ", ".join(TABLES)
    parser.add_argument("words", nargs="*", help=f"parts of the names of cases, or any of: {tables}, fields, overheads")
    parser.add_argument("--routes", default="wgpu,vulkan")
    parser.add_argument("--jobs", type=int, default=16, help="processes that compile side by side")
    parser.add_argument("--round", type=int, default=16, help="cases that are kept in the GPU's memory at once")
    parser.add_argument("--warm-up", type=float, default=0.05, help="seconds before each timing")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes most of the time")
    parser.add_argument("--tune", type=float, default=0, help="also time each formula after so many seconds of tuning")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    options = parser.parse_args()
    routes, words = options.routes.split(","), options.words or [*TABLES, "overheads"]
    if "fields" in words:
        words = [*(word for word in words if word != "fields"), *FIELDS]
    names = [
        case.name
        for table, cases in TABLES.items()
        for case in cases
        if table in words or any(word in case.name for word in words if word not in TABLES)
    ]
    found: dict[str, Any] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "overheads": []}
    found["cases"] = run_cases(names, options) if names else []
    if "overheads" in words:
        found["overheads"] = [row for rows in (*map(overheads.on_device, routes), overheads.on_host()) for row in rows]
    if importlib.util.find_spec("tinygrad"):
        add_second_peer(found["cases"])
    options.json.write_text(json.dumps(found, indent=1) + "\n")
    print(report.tables(found, routes))
    return int(any("failure" in row for row in found["cases"]))


if __name__ == "__main__":
    sys.exit(main())
