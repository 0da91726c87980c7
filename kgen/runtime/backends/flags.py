"""Reads what kernels have reported in the flag's buffer, whose layout `ir/reports.py` gives."""

from collections.abc import Sequence

import numpy as np

from kgen.errors import BoundsError, DeviceError, Error
from kgen.ir.plan import Fault
from kgen.ir.reports import DETAILED, FIRST_FAULT, FIRST_PRINT, MOST_PRINTS, RECORD_WORDS, show_lines
from kgen.runtime.backends.backend import WORD_BYTES, Backend


def read_head(backend: Backend, flag: object) -> np.ndarray:
    """Gives the words before the first print: the flag, the count of prints, and the record of the first fault."""
    head = np.zeros(FIRST_PRINT, np.uint32)
    backend.read(flag, 0, head.view(np.uint8))
    return head


def first_fault(head: np.ndarray, faults: Sequence[Fault]) -> tuple[int, bytes | None]:
    """Gives the code of the fault to raise, and its record if it has one. The shaders of an old bundle keep none.

    A fault of the device itself comes first, since it may have caused the others.
    """
    record, number = head[FIRST_FAULT:FIRST_PRINT], int(head[0]) - DETAILED
    is_devices = 0 <= number < len(faults) and faults[number].report is None
    return (int(record[0]), record.tobytes()) if record[0] and not is_devices else (int(head[0]), None)


def message_of(fault: Fault, record: bytes | None) -> str:
    """Gives the fullest message that a fault's record allows."""
    return fault.report.spell(*fault.report.decode(record)) if fault.report and record else fault.message


def class_of(fault: Fault) -> type[Error]:
    """Gives the class of error that a fault raises."""
    if fault.report and fault.report.kind == "assert":
        return Error
    return BoundsError if fault.bounds else DeviceError


def show_prints(backend: Backend, flag: object, count: int, faults: Sequence[Fault]) -> None:
    """Prints the lines that kernels asked for. `faults` are all of the device's."""
    records = np.zeros((min(count, MOST_PRINTS), RECORD_WORDS), np.uint32)
    backend.read(flag, FIRST_PRINT * WORD_BYTES, records.reshape(-1).view(np.uint8))
    lines = []
    # On a device whose bindings are short, the last records stay empty.
    for record in records[records[:, 0] != 0]:
        report = faults[record[0] - DETAILED].report
        assert report is not None, "a print has a report"
        values, position = report.decode(record.tobytes())
        lines.append((int(record[0]), position, report.spell(values, position)))
    backend.write(flag, np.zeros((FIRST_PRINT + records.size) * WORD_BYTES, np.uint8))
    show_lines(lines, count)
