"""Gives a `for` head to each loop that counts its own rounds, as a `range` with a `break` does."""

from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.types import i32
from kgen.ir.uniformity import unproven_branches


def restore_counters(body: Block) -> None:
    """Rewrites `var n = a; loop { if b <= n break; n += 1; ... }` as a `for`, whose body sees the `n` of before."""
    blocks = [body, *(node.body for node in walk(body) if node.block)]
    loops = [(node, block) for block in blocks for node in block.nodes if node.op == "loop"]
    if loops:
        # The WGSL printer gives an unproven test a barrier in each round, which the head of a `for` would not have.
        users, unproven = users_in(body), unproven_branches(body)
        for loop, block in loops:
            head = [node for node in loop.body.nodes if node.op != "const"][:5]
            if _counts(loop, head, block, users) and unproven.isdisjoint(head):
                _rewrite(loop, head)


def _counts(loop: Node, head: list[Node], block: Block, users: dict[Node, list[Node]]) -> bool:
    """Whether the first nodes of a loop test and advance a counter, which only they use and which starts in `block`."""
    if [node.op for node in head] != ["get", "le", "break_if", "add", "set"]:
        return False
    number, test, leave, advanced, assignment = head
    counter, (stop, tested), (old, step) = number.args[0], test.args, advanced.args
    is_tested = tested is number and leave.args[0] is test and stop not in loop.body.nodes
    is_advanced = old is number and step.op == "const" and step.attrs["value"] == 1 and assignment.args[1] is advanced
    is_own = users[counter] == [number, assignment] and counter in block.nodes
    return is_tested and is_advanced and is_own and counter.type == i32


def _rewrite(loop: Node, head: list[Node]) -> None:
    """Makes a `for` of a loop. The `get` of its counter becomes the parameter."""
    number, test, leave, _, assignment = head
    counter = number.args[0]
    loop.op, loop.args, loop.attrs = "for", (counter.args[0], test.args[0]), {"step": 1}
    loop.body.nodes = [node for node in loop.body.nodes if node not in (number, leave, assignment)]
    number.op, number.args, number.name = "param", (), counter.name
    loop.body.params = (number,)
