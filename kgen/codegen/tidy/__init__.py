"""Rewrites a shader's scalar code the way a person would write it, for the printers of WGSL and GLSL.

Lowering gives one scalar op for each register. Here routines become functions, and the same op on neighbouring
registers becomes one op on vectors. A driver inlines the functions and splits the vectors again, so it ends with the
arithmetic and the memory accesses that lowering chose. The result is thread IR with a few more forms:

op         args            attrs       meaning
call       *arguments      function    The result of a `Function`.
gather     index [guard]   buffer,     A `call` that loads a vector, one element for each of `index`. `guard` is a
                           function    scalar, as for `load`. With a vector of guards as the function's second
                                       argument, `lane_guards` is set.
atomic     *arguments      buffer,     Calls a `Function` that has no result, and writes to `buffer`.
                           function
swizzle    vector          positions   Those elements of a vector.
set        var value       position    Sets one element of a vector.

A `break_if` may also stand directly in a `for`.

Arithmetic, comparisons, `select`, `convert`, `bitcast` and `shuffle` may also have vector types, and then act on each
element. A scalar among their operands stands for a vector full of it.
"""

import dataclasses

from kgen.codegen.tidy.accumulators import update_in_place
from kgen.codegen.tidy.counters import restore_counters
from kgen.codegen.tidy.functions import Library, outline
from kgen.codegen.tidy.records import outline_records
from kgen.codegen.tidy.retyping import retype_arrays
from kgen.codegen.tidy.trivia import drop_trivia
from kgen.codegen.tidy.vectors import vectorise
from kgen.ir.nodes import Block, Node
from kgen.ir.thread import Shader, prune


def tidy(shader: Shader) -> Shader:
    """Returns a tidied copy of a shader. The rewrites leave unused nodes behind, so it prunes after each."""
    if shader.has_fast_math:
        return shader
    body, library = _copy_of(shader.body, {}), Library()
    outline_records(body, library)
    prune(body)
    outline(body, library)
    prune(body)
    shared, private = retype_arrays(body, shader.shared), retype_arrays(body, shader.private)
    prune(body)
    restore_counters(body)
    prune(body)
    for each in body, *(function.body for function in library):
        drop_trivia(each)
        prune(each)
    vectorise(body, library)
    prune(body)
    update_in_place(body)
    prune(body)
    return dataclasses.replace(shader, body=body, shared=shared, private=private)


def _copy_of(block: Block, copies: dict[Node, Node]) -> Block:
    params = tuple(param.copied(copies) for param in block.params)
    nodes = []
    for node in block.nodes:
        nodes.append(node.copied(copies))
        if node.block:
            nodes[-1].block = _copy_of(node.block, copies)
    return Block(nodes, params)
