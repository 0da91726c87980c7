"""Every case, by the table that it stands in."""

from benchmarks import fields, formulas, further_fields, library, more_fields

TABLES = {
    "tuned": library.TARGETED,
    "nearby": library.NEARBY,
    "formulas": formulas.CASES,
    "fields": fields.CASES,
    "more": more_fields.CASES,
    "further": further_fields.CASES,
}
CASES = {case.name: case for cases in TABLES.values() for case in cases}
