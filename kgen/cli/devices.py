"""List every adapter, its limits, and why any is unusable."""

import argparse
import dataclasses
import json
from typing import Any

from kgen.errors import DeviceError
from kgen.runtime import discovery
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.device import CPU_ADAPTER, Device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    entries: list[dict[str, Any]] = []
    missing = {}
    for api in discovery.APIS:
        try:
            entries += map(_entry, discovery.adapters(api))
        except DeviceError as error:
            missing[api] = " ".join(filter(None, (error.message.rstrip(".") + ".", error.remedy)))
    entries.append(_entry(CPU_ADAPTER))
    best, reason = discovery.best_device()
    if options.json:
        listing = {"devices": entries, "missing": missing, "best": _label(best._adapter), "reason": reason}
        print(json.dumps(listing, indent=2))
        return 0
    for entry in entries:
        print(f"{entry['device']:<10}{entry['name']} ({entry['kind']}; {entry['driver']})")
        if entry["problem"]:
            print(f"{'':<10}unusable: {entry['problem']}")
        elif entry["limits"]:
            for name, value in entry["limits"].items():
                print(f"{'':<10}{name:<19}{'not reported' if value is None else f'{value:,}'}")
            print(f"{'':<10}{'features':<19}{', '.join(entry['features']) or 'none'}")
            for unit in entry["matrix_units"]:
                print(f"{'':<10}{'matrix unit':<19}{unit}")
    for api, problem in missing.items():
        print(f"{api:<10}unusable: {problem}")
    print(f"\nauto is {_label(best._adapter)}: {reason}")
    return 0


def _label(adapter: Adapter) -> str:
    return "cpu" if adapter is CPU_ADAPTER else f"{adapter.api}:{adapter.number}"


def _entry(adapter: Adapter) -> dict[str, Any]:
    entry = {
        "device": _label(adapter),
        **dataclasses.asdict(adapter),
        "limits": None,
        "features": [],
        "matrix_units": [],
    }
    if adapter.problem:
        return entry
    try:
        device = Device(None if adapter is CPU_ADAPTER else discovery.open_context(adapter))
    except DeviceError as error:
        return entry | {"problem": error.message}
    units = device._target.matrix_units if device._target else ()
    return entry | {
        "limits": device.limits and dataclasses.asdict(device.limits),
        "features": sorted(device.features),
        "matrix_units": [f"{u.a.rows}x{u.b.columns}x{u.a.columns} {u.operand} into {u.c.element}" for u in units],
    }
