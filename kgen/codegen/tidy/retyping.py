"""Declares shared memory as floats where it holds nothing else."""

import dataclasses

from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import Buffer
from kgen.ir.types import Vector, f32, u32


def retype_shared(body: Block, shared: list[Buffer]) -> list[Buffer]:
    """Gives the shared arrays, with f32 in place of each of u32 whose every access is a bitcast from or to f32.

    Lowering exchanges values of all types through one array of words.
    """
    users, nodes = users_in(body), list(walk(body))
    arrays, replaced = [], {}
    for buffer in shared:
        accesses = [node for node in nodes if node.attrs.get("buffer") is buffer]
        is_raw = buffer.element == u32 and buffer.access == "write"
        if not (is_raw and all(_moves_floats(access, users) for access in accesses)):
            arrays.append(buffer)
            continue
        arrays.append(floats := dataclasses.replace(buffer, element=f32))
        for access in accesses:
            access.attrs = access.attrs | {"buffer": floats}
            if access.op == "store":
                access.args = access.args[0], _as_floats(access.args[1])
                continue
            access.type = floats.item
            for word in users[access] if floats.width > 1 else [access]:
                word.type = f32
                replaced.update(dict.fromkeys(users[word], word))
    for node in walk(body):
        node.replace_args(replaced)
    return arrays


def _moves_floats(access: Node, users: dict[Node, list[Node]]) -> bool:
    if access.op == "store":
        value = access.args[1]
        words = value.args if value.op == "vector" and users[value] == [access] else [value]
        return all(word.op == "bitcast" and word.args[0].type == f32 for word in words)
    if access.op != "load":
        return False
    is_vector = isinstance(access.type, Vector)
    if is_vector and any(user.op != "extract" for user in users[access]):
        return False
    casts = (cast for word in (users[access] if is_vector else [access]) for cast in users[word])
    return all(cast.op == "bitcast" and cast.type == f32 for cast in casts)


def _as_floats(words: Node) -> Node:
    """What a store's words were cast from. A vector of them has no other user, and is changed in place."""
    if words.op != "vector":
        return words.args[0]
    words.type, words.args = Vector(f32, len(words.args)), tuple(word.args[0] for word in words.args)
    return words
