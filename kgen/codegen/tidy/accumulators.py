"""Lets each step of a chain of multiply-adds update its variable, as `total = fma(a, b, total)`."""

from kgen.ir.nodes import Block, Node, users_in, walk


def update_in_place(body: Block) -> None:
    """Rewrites every chain that starts from a variable and ends in it. The steps then keep their order in the text."""
    users = users_in(body)
    for block in [body, *(node.body for node in walk(body) if node.block)]:
        places = {node: place for place, node in enumerate(block.nodes)}
        branches = [place for node, place in places.items() if node.block or node.op in ("break_if", "exit_if")]
        updated: dict[Node, Node] = {}
        for node in block.nodes:
            if node.op == "set":
                updated.update(dict.fromkeys(_chain(node, users, places, branches), node.args[0]))
        nodes: list[Node] = []
        for node in block.nodes:
            if variable := updated.get(node):
                total = Node("get", node.type, (variable,))
                node.args = (*node.args[:2], total)
                nodes += total, node, Node("set", None, (variable, node), at=node.at, phase=node.phase)
            elif not (node.op == "set" and node.args[1] in updated):
                nodes.append(node)
        block.nodes = nodes


def _chain(assignment: Node, users: dict[Node, list[Node]], places: dict[Node, int], branches: list[int]) -> list[Node]:
    """The multiply-adds from a variable's value to its assignment, or none if anything else could see them."""
    variable, value = assignment.args
    steps = []
    while value.op == "fma" and value in places and len(users[value]) == 1:
        steps.append(value)
        value = value.args[2]
    if value.op != "get" or value.args[0] is not variable or value not in places or len(users[value]) > 1:
        return []
    is_alone = all(not places[value] < places.get(user, -1) < places[assignment] for user in users[variable])
    is_straight = not any(places[value] < place < places[assignment] for place in branches)
    return steps if is_alone and is_straight else []
