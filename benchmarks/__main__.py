"""Checks and times kgen beside PyTorch, prints the tables, and writes them as JSON."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import torch

import kgen as kg
from benchmarks import measure, overheads
from benchmarks.cases import CASES, Case


def run_case(case: Case, routes: list[str], warm_up: float) -> dict[str, Any]:
    inputs = case.inputs()
    answer, peer = case.answer(inputs), measure.seconds(case.peer_call(inputs), torch.cuda.synchronize, warm_up)
    row: dict[str, Any] = {"name": case.name, "unit": case.unit, "amount": case.amount, "torch_seconds": peer}
    hosted = [x.cpu().numpy() for x in inputs]
    for route in (route for route in routes if route in case.targets):
        device = kg.device(route)
        arrays, row[route] = [kg.asarray(x, device=device) for x in hosted], {"target": case.targets[route]}
        for shapes in ("literal", "uniform") if route == routes[-1] else ("literal",):
            call = functools.partial(kg.kernel(case.kernel, shapes=shapes), *arrays, **case.constants)
            off = measure.error(call(), answer)
            row[route][shapes] = {"error": off, "seconds": measure.seconds(call, device.synchronize, warm_up)}
    return row


def show(row: dict[str, Any], routes: list[str]) -> str:
    def speed(time: float) -> str:
        return f"{measure.rate(row['amount'], row['unit'], time):,.{0 if row['unit'] == 'GB/s' else 1}f}"

    cells = [row["name"], row["unit"], speed(row["torch_seconds"])]
    for route in routes:
        time = row[route]["literal"]["seconds"] if route in row else None
        cells += [speed(time), f"{row['torch_seconds'] / time:.2f} ({row[route]['target']})"] if time else ["", ""]
    last = row.get(routes[-1])
    cells.append(f"{last['literal']['seconds'] / last['uniform']['seconds']:.2f}" if last else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help='run only the cases whose names have one of these, or "overheads"')
    parser.add_argument("--routes", default="wgpu,vulkan")
    parser.add_argument("--warm-up", type=float, default=0.5, help="seconds before each timing")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    options = parser.parse_args()
    routes, words = options.routes.split(","), options.words or [""]
    report: dict[str, Any] = {"card": measure.prepare_peer(), "torch": torch.__version__, "cases": [], "overheads": []}
    print(f"{report['card']}, PyTorch {report['torch']};", *(kg.device(route).name for route in routes), "\n")
    columns = [
        "work",
        "unit",
        "PyTorch",
        *(c for route in routes for c in (route, "ratio (target)")),
        "uniform / literal",
    ]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for case in CASES:
        if any(word in case.name for word in words):
            report["cases"].append(run_case(case, routes, options.warm_up))
            print(show(report["cases"][-1], routes), flush=True)
    if not options.words or "overheads" in words:
        print("\n| overhead | measured | target |\n| --- | --- | --- |")
        for rows in (*map(overheads.on_device, routes), overheads.on_host()):
            for name, figure, unit, target in rows:
                report["overheads"].append({"name": name, "figure": figure, "unit": unit, "target": target})
                print(f"| {name} | {figure:.1f} {unit} | {target} |", flush=True)
    options.json.write_text(json.dumps(report, indent=1) + "\n")


main()
