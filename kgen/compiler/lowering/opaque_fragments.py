"""Gets the totals out of matrix units whose elements a shader cannot reach, by way of shared memory.

Such a unit's `c_map` is only a choice: it says which lane will read each element once the fragment has been stored.
"""

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.tiles import register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import fragment_bits
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.types import u32

_ITEM_WORDS = 4
"""Totals pass through the same array of vectors as the operands did, so they take no more shared memory."""


def elements_of(context: Context, unit: MatrixUnit, fragment: Node) -> list[Node]:
    """Gives this thread's elements of a fragment of totals, in the order of the unit's map."""
    emitter, workgroup, total = context.emitter, context.workgroup, unit.c
    lanes = 1 << len(unit.c_map.lanes)
    pitch = total.columns // _ITEM_WORDS
    length = total.rows * pitch
    rows, columns = fragment_bits(unit.c_map, "row", total.rows), fragment_bits(unit.c_map, "column", total.columns)
    with workgroup.reserve(u32, _ITEM_WORDS, workgroup.threads // lanes * length) as (arena, first):
        own = first + workgroup.thread // lanes * length
        workgroup.begin()
        emitter.add("matrix_store", None, context.index.node(own), fragment, buffer=arena, stride=pitch)
        workgroup.barrier()
        corner = own + thread_offset(workgroup.thread, rows) * pitch
        first_column = thread_offset(workgroup.thread, columns)
        elements = []
        for row in register_offsets(rows):
            for column in register_offsets(columns)[::_ITEM_WORDS]:
                place = corner + row * pitch + (first_column + column) // _ITEM_WORDS
                item = emitter.load(arena, context.index.node(place))
                elements += [emitter.bitcast(emitter.extract(item, n), total.element) for n in range(_ITEM_WORDS)]
    return elements
