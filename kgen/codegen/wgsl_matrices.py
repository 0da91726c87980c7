"""The spelling of matrix ops in Dawn's experimental extension of WGSL. It is still changing, so all of it is here.

This follows the npm package `webgpu` 0.6. Offsets and strides count the items of the array, as in the thread IR. The
elements of a matrix cannot be reached, so there is no `extract`, and `matrix` can only fill one with a single value.
"""

from kgen.errors import CompileError
from kgen.ir.nodes import Node
from kgen.ir.types import Fragment, f16, f32

DIRECTIVES = (
    "enable f16;",
    "enable chromium_experimental_subgroup_matrix;",
    # Each subgroup has its own offsets, and WGSL's analysis knows only of what a whole workgroup shares.
    "diagnostic(off, chromium.subgroup_matrix_uniformity);",
)

_KINDS = {"a": "left", "b": "right", "c": "result"}
_REMEDY = "Use the spirv or glsl target."


def type_name(fragment: Fragment) -> str:
    if fragment.element not in (f16, f32):
        raise CompileError(f"WGSL has no matrices of {fragment.element}", remedy=_REMEDY)
    return f"subgroup_matrix_{_KINDS[fragment.use]}<{fragment.element}, {fragment.columns}, {fragment.rows}>"


def expression(node: Node, args: list[str], array: str) -> str:
    """Spells a matrix op, from the code of its arguments and the name of its buffer, if it has one."""
    match node.op, node.type:
        case "matrix_load", Fragment() as fragment:
            order = "col_major" if node.attrs["transposed"] else "row_major"
            place = f"&{array}, u32({args[0]}), {node.attrs['stride']}u"
            return f"subgroupMatrixLoad<{type_name(fragment)}, {order}>({place})"
        case "matrix_store", None:
            return f"subgroupMatrixStore<row_major>(&{array}, u32({args[0]}), {args[1]}, {node.attrs['stride']}u)"
        case "matrix_multiply", _:
            return f"subgroupMatrixMultiplyAccumulate({', '.join(args)})"
        case "matrix", Fragment() as fragment if len(set(node.args)) == 1:
            return f"{type_name(fragment)}({fragment.element}({args[0]}))"
    raise CompileError("WGSL cannot reach the elements of a matrix", remedy=_REMEDY)
