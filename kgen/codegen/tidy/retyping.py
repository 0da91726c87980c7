"""Declares a shared or private array of words as floats or signed integers, where it holds nothing else."""

import dataclasses

from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, Vector, f32, i32, u32


def retype_arrays(body: Block, arrays: list[Buffer]) -> list[Buffer]:
    """Gives the arrays, with f32 or i32 in place of each of u32 whose every access is a bitcast from or to that type.

    Lowering keeps values of all types in arrays of words. An item may also be copied within its array, with no cast.
    """
    users, nodes = users_in(body), list(walk(body))
    retyped, replaced = [], dict[Node, Node]()
    for buffer in arrays:
        accesses = [node for node in nodes if node.attrs.get("buffer") is buffer]
        types = (f32, i32) if buffer.element == u32 and buffer.access in ("write", "private") else ()
        dtype = next((t for t in types if all(_moves(t, access, users) for access in accesses)), None)
        retyped.append(dataclasses.replace(buffer, element=dtype) if dtype else buffer)
        for access in accesses if dtype else ():
            replaced |= _retype(access, retyped[-1], users)
    for node in nodes:
        node.replace_args(replaced)
    return retyped


def _moves(dtype: DType, access: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether an access only moves values of one type."""
    if access.op == "store":
        value = access.args[1]
        words = value.args if value.op == "vector" and users[value] == [access] else [value]
        return _is_copy(value, access) or all(word.op == "bitcast" and word.args[0].type == dtype for word in words)
    if access.op != "load":
        return False
    is_vector = isinstance(access.type, Vector)
    if is_vector and any(user.op != "extract" for user in users[access]):
        return False
    casts = (cast for word in (users[access] if is_vector else [access]) for cast in users[word])
    return all((cast.op == "bitcast" and cast.type == dtype) or _is_copy(access, cast) for cast in casts)


def _is_copy(load: Node, store: Node) -> bool:
    """Whether a store writes just what a load read from the same array."""
    is_pair = (load.op, store.op) == ("load", "store") and store.args[1] is load and store.args[0] is not load
    return is_pair and load.attrs["buffer"] is store.attrs["buffer"]


def _retype(access: Node, array: Buffer, users: dict[Node, list[Node]]) -> dict[Node, Node]:
    """Makes an access one of the retyped array. Gives, for each cast of what it loads, the value to use instead."""
    access.attrs = access.attrs | {"buffer": array}
    if access.op == "store":
        access.args = access.args[0], _uncast(access.args[1], array.element)
        return {}
    access.type, replaced = array.item, {}
    for word in users[access] if array.width > 1 else [access]:
        word.type = array.element
        for cast in (user for user in users[word] if user.op == "bitcast"):
            replaced[cast], word.name = word, word.name or cast.name
    return replaced


def _uncast(words: Node, dtype: DType) -> Node:
    """What a store's words were cast from. A vector of them has no other user, and is changed in place."""
    if words.op != "vector":
        return words.args[0] if words.op == "bitcast" else words
    words.type, words.args = Vector(dtype, len(words.args)), tuple(word.args[0] for word in words.args)
    return words
