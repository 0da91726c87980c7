"""Finds in a function's bytecode the checks that would tell a stand-in from the number that it stands for.

A stand-in can answer `isinstance` and `==` as its number would. It has no say in `type(n) is int` or `flag is True`.
"""

from __future__ import annotations

import itertools
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType

from kgen.tracing.instructions import Token

_OTHER_TYPES = ("bool", "str", "tuple", "list", "dict")
"""Types that neither a number nor its stand-in has."""


def typed_parameters(code: CodeType, tokens: list[Token]) -> set[str]:
    """Gives the parameters whose `type` the code may ask for.

    That is all of them if it asks for the type of another value, and names `int` or `float`.
    """
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    parameters, typed = set(code.co_varnames[:count]), set()
    for position, token in enumerate(tokens[:-4]):
        argument, call, after = tokens[position + 1 : position + 4]
        if not token.loads_global("type"):
            continue
        is_variable = argument.kind == "load" and call.kind == "call"
        if is_variable and (after.kind == "attribute" or after.loads_global(*_OTHER_TYPES)):
            continue
        if is_variable and argument.value[1] in parameters:
            typed.add(argument.value[1])
        elif any(each.loads_global("int", "float") for each in tokens):
            return parameters
    return typed


def identified_flags(tokens: list[Token]) -> set[str]:
    """Gives the variables that `is` compares with True or False."""
    return {
        variable.value[1]
        for variable, constant, operation in zip(tokens, tokens[1:], tokens[2:], strict=False)
        if (variable.kind, constant.kind, operation.kind) == ("load", "const", "is") and type(constant.value) is bool
    }


def compares_types(tokens: list[Token]) -> bool:
    """Whether `type(...)` is compared at once with `int`, and its argument is an extent or a local variable."""
    reads_shapes = any(token.kind == "attribute" and token.value == "shape" for token in tokens)
    for position, token in enumerate(tokens):
        if token.loads_global("type"):
            argument = list(itertools.takewhile(lambda each: each.kind != "call", tokens[position + 1 :]))
            is_local = len(argument) == 1 and reads_shapes
            is_extent = any(each.kind == "attribute" and each.value in ("shape", "size") for each in argument)
            before, after = tokens[max(position - 3, 0) : position], tokens[position + len(argument) + 2 :][:3]
            is_right_operand = after[0].kind in ("is", "compare")
            if (is_local or is_extent) and _names_int(before if is_right_operand else after):
                return True
    return False


def _names_int(tokens: list[Token]) -> bool:
    """Whether a few tokens have `int`, its name as text, or the `type` of an integer."""
    constants = [token.value for token in tokens if token.kind == "const"]
    if any(token.loads_global("type") for token in tokens) and any(type(each) is int for each in constants):
        return True
    return any(token.loads_global("int") for token in tokens) or any(each == "int" for each in constants)
