"""Every case, by the table that it stands in."""

import importlib
import pkgutil

from benchmarks import fields, formulas, gradients, library

FIELDS = {
    module.name: importlib.import_module(f"{fields.__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(fields.__path__)
}
TABLES = {
    "tuned": library.TARGETED,
    "nearby": library.NEARBY,
    "formulas": formulas.CASES,
    "gradients": gradients.CASES,
    **FIELDS,
}
CASES = {case.name: case for cases in TABLES.values() for case in cases}
