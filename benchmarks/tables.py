"""Every case, by the table that it stands in."""

from benchmarks import formulas, gradients, library
from benchmarks.fields import eighth, eleventh, fifth, first, fourth, ninth, second, seventh, sixth, tenth, third

TABLES = {
    "tuned": library.TARGETED,
    "nearby": library.NEARBY,
    "formulas": formulas.CASES,
    "gradients": gradients.CASES,
    "fields1": first.CASES,
    "fields2": second.CASES,
    "fields3": third.CASES,
    "fields4": fourth.CASES,
    "fields5": fifth.CASES,
    "fields6": sixth.CASES,
    "fields7": seventh.CASES,
    "fields8": eighth.CASES,
    "fields9": ninth.CASES,
    "fields10": tenth.CASES,
    "fields11": eleventh.CASES,
}
CASES = {case.name: case for cases in TABLES.values() for case in cases}
