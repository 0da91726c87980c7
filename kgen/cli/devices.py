"""List every adapter, its limits, and why any is unusable; or check that one computes correctly."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from kgen.cli.options import add_device_options, open_device
from kgen.cli.sources import UsageError
from kgen.errors import DeviceError
from kgen.runtime import discovery
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.device import CPU_ADAPTER, Device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    description = "run kernels on a device against the oracle, time a few, and print a report"
    parser.add_argument("--check", action="store_true", help=description)
    add_device_options(parser)


def run(options: argparse.Namespace) -> int:
    if options.check:
        return _check(options)
    if options.device or options.profile:
        raise UsageError("--device and --profile say what to --check")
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
        print(*_lines(entry), sep="\n")
    for api, problem in missing.items():
        print(f"{api:<10}unusable: {problem}")
    print(f"\nauto is {_label(best._adapter)}: {reason}")
    return 0


def _check(options: argparse.Namespace) -> int:
    from kgen.cli.device_check import check

    if options.json:
        raise UsageError("--check prints text, and takes no --json")
    device = open_device(options)
    if device._context is None:
        raise UsageError("--check compares a GPU with the CPU oracle, and this device is the oracle itself")
    entry = _entry(device._adapter) | _offers(device)
    return 1 if check(device, list(_lines(entry))) else 0


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    """Yields the lines that describe an adapter's entry."""
    yield f"{entry['device']:<10}{entry['name']} ({entry['kind']}; {entry['driver']})"
    if entry["problem"]:
        yield f"{'':<10}unusable: {entry['problem']}"
    elif entry["limits"]:
        rows = [(name, "not reported" if value is None else f"{value:,}") for name, value in entry["limits"].items()]
        rows.append(("features", ", ".join(entry["features"]) or "none"))
        rows += [("matrix unit", unit) for unit in entry["matrix_units"]]
        rows.append(("machine", entry["machine"]))
        if entry["workarounds"]:
            rows.append(("works around", ", ".join(entry["workarounds"])))
        yield from (f"{'':<10}{name:<19}{value}" for name, value in rows)


def _label(adapter: Adapter) -> str:
    return "cpu" if adapter is CPU_ADAPTER else f"{adapter.api}:{adapter.number}"


def _entry(adapter: Adapter) -> dict[str, Any]:
    """Describes an adapter, and opens it to do so."""
    entry = {"device": _label(adapter), **dataclasses.asdict(adapter)}
    entry |= {"limits": None, "features": [], "matrix_units": [], "machine": None, "workarounds": []}
    if adapter.problem:
        return entry
    try:
        return entry | _offers(Device(None if adapter is CPU_ADAPTER else discovery.open_context(adapter)))
    except DeviceError as error:
        return entry | {"problem": error.message}


def _offers(device: Device) -> dict[str, Any]:
    """Gives the fields of an entry that only an open device has."""
    target = device._target
    if target is None:
        return {"features": sorted(device.features)}
    units = target.matrix_units
    faults = {"cut loops": target.cuts_loops, "flushed f16": target.flushes_halves, "fast math": target.reassociates}
    return {
        "limits": dataclasses.asdict(target.limits),
        "features": sorted(target.features),
        "matrix_units": [f"{u.a.rows}x{u.b.columns}x{u.a.columns} {u.operand} into {u.c.element}" for u in units],
        "machine": target.machine.name,
        "workarounds": [name for name, is_present in faults.items() if is_present],
    }
