"""Prints the body of a function in a language with C's syntax. It decides which values get variables."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from kgen.codegen.analysis import is_outside, is_refused, opposite
from kgen.codegen.expressions import ATOM, SUM, Code
from kgen.codegen.listing import Listing
from kgen.codegen.names import Identifiers
from kgen.codegen.roles import names_for
from kgen.ir.nodes import Block, Node, users_in, walk
from kgen.ir.thread import is_shared
from kgen.ir.types import Type, Vector, element_of, i32

if TYPE_CHECKING:
    from kgen.codegen.clike import Printer

_STAYS_IN_PLACE = frozenset({"shuffle", "fetch", "exchange", "matrix_multiply"})
"""Ops that are never inlined into their use, since it matters when they run and which threads run them together."""
_REST_OF_LINE = 24
"""The characters that a line takes beside the operands of its op. Operands that leave fewer get variables."""
_SHORT_OPERAND = 24
"""An operand of up to so many characters gains nothing from a variable."""
_ELEMENTS = "xyzw"
_ENDLESS = "for (;;)"


class FunctionPrinter:
    """Prints one function. A value that is used once is written where it is used, unless the user named it.

    Such a value waits as text until its use. It gets a variable after all if one that it reads is about to change, or
    if it reads memory and another statement comes first. So loads keep their place among the statements.
    """

    def __init__(self, printer: Printer, body: Block, names: Identifiers) -> None:
        self._printer, self._body, self.names = printer, body, names
        self._nodes, self._users = list(walk(body)), users_in(body)
        self._breaks = _breaks_after_branches(self._nodes)
        """For an `if` whose condition also ends its loop, that `break_if`. It is printed as the branch's last line."""
        for leave in self._breaks.values():
            self._users[leave.args[0]].remove(leave)
        self._hints = names_for(self._nodes, self._users)
        self._steady_gets = _steady_gets(self._nodes, self._users)
        self._listing = Listing()
        self._node: Node | None = None
        """The node that is being printed."""
        self._code = {param: Code(names.fresh(param.name)) for param in body.params}
        """What stands for each value where it is used: a name, or the expression itself if it is inlined."""
        self._waiting: dict[Node, set[Node]] = {}
        """For each inlined expression that awaits its use, the variables that it reads."""
        self._waiting_loads: dict[Node, None] = {}
        """Those of them that read memory, in order."""
        self._guard: Code | None = None
        self._guarded: list[str] = []
        """The latest run of loads under `_guard`, which will be printed in one `if`."""

    def code(self, node: Node) -> Code:
        """What stands for a parameter, or for a value that has been printed."""
        return self._code[node]

    def lines(self) -> list[str]:
        """Prints the body, and gives its lines."""
        self._block(self._body)
        for result in self._body.results:
            self._consume([result])
            self.line(f"return {self._code[result].text};")
        return self._listing.lines

    def line(self, text: str) -> None:
        """Prints a statement, after all that must come before it."""
        self._catch_up()
        self._listing.add(text, self._node)

    def bind(self, hint: str, type: Type, value: str, mutable: bool = False) -> Code:
        """Declares a local that holds `value`, and gives its name."""
        self._catch_up()
        name = self.names.fresh(hint)
        self.line(self._printer.declaration(name, type, value, mutable) + ";")
        return Code(name)

    def _catch_up(self) -> None:
        """Prints the open run of guarded loads, and the loads that still await their use."""
        self._close_guard()
        loads, self._waiting_loads = self._waiting_loads, {}
        for node in loads:
            self._give_variable(node)

    def _give_variable(self, node: Node) -> None:
        """Evaluates an inlined expression here."""
        assert node.type is not None
        self._waiting.pop(node, None)
        self._waiting_loads.pop(node, None)
        current, self._node = self._node, node
        self._code[node] = self.bind(self._hints[node], node.type, self._code[node].text)
        self._node = current

    def _block(self, block: Block) -> None:
        # The bounds of a `for` would be evaluated in each round.
        uses = [*(arg for node in block.nodes if node.op != "for" for arg in node.args), *block.results]
        uses += (node.body.nodes[0].args[1] for node in block.nodes if _is_guarded_store(node))
        inlinable = {node for node in uses if len(self._users[node]) + (node in block.results) == 1}
        inlinable -= {node.args[0] for node in block.nodes if _is_offset(node) and node not in inlinable}
        taken_in = {self._breaks.get(node) for node in block.nodes}
        for node in (each for each in block.nodes if each not in taken_in):
            self._node = node
            if node.type is None:
                self._statement(node, block)
            else:
                self._value(node, node in inlinable and not node.name and node.op not in _STAYS_IN_PLACE)
        self._close_guard()

    def _value(self, node: Node, is_inlined: bool) -> None:
        """Prints what a value needs, and notes the code that stands for it."""
        assert node.type is not None
        printer, hint = self._printer, self._hints[node]
        if leaf := printer.leaf(node):
            self._code[node] = leaf
            return
        if node in self._steady_gets:
            self._code[node] = self._code[node.args[0]]
            return
        if _is_repeatable(node) and node.args[0] not in self._waiting:
            self._code[node] = self._expression(node, [self._code[arg] for arg in node.args])
            return
        args, variables, reads_memory = self._operands(node)
        if node.op == "var":
            self._code[node] = self.bind(hint, node.type, args[0].text, mutable=True)
        elif _guard_of(node):
            self._code[node] = self._guarded_load(node, args)
        elif node.op in ("matrix", "matrix_load"):
            self._code[node] = printer.fragment(node, args, self, hint)
        else:
            code = self._expression(node, args)
            self._code[node] = code if is_inlined else self.bind(hint, node.type, code.text)
            if is_inlined:
                self._waiting[node] = variables | ({node.args[0]} if node.op == "get" else set())
                if reads_memory or "buffer" in node.attrs:
                    self._waiting_loads[node] = None

    def _expression(self, node: Node, args: list[Code]) -> Code:
        return _elements(node, args[0]) if _is_element(node) else self._printer.expression(node, args)

    def _operands(self, node: Node) -> tuple[list[Code], set[Node], bool]:
        """The code for a node's arguments, the variables that it reads, and whether it reads memory."""
        distinct = list(dict.fromkeys(node.args))
        while sum(len(self._code[arg].text) for arg in distinct) > self._listing.room - _REST_OF_LINE:
            waiting = [arg for arg in distinct if arg in self._waiting and len(self._code[arg].text) > _SHORT_OPERAND]
            if not waiting:
                break
            self._give_one_a_variable(waiting)
        reads_memory = any(arg in self._waiting_loads for arg in distinct)
        variables = self._consume(distinct)
        args = self._hide_constants(node, [self._code[arg] for arg in node.args])
        return self._printer.operands(node, args, self), variables, reads_memory

    def _give_one_a_variable(self, operands: list[Node]) -> None:
        """Binds the first of a statement's long operands. The loads in the others stay in that statement."""
        first, *others = operands
        kept = [arg for arg in others if arg in self._waiting_loads]
        for arg in kept:
            del self._waiting_loads[arg]
        self._give_variable(first)
        self._waiting_loads.update(dict.fromkeys(kept))

    def _consume(self, args: list[Node]) -> set[Node]:
        """Marks inlined operands as used, and gives the variables that the operands read."""
        variables: set[Node] = set()
        for arg in args:
            self._waiting_loads.pop(arg, None)
            variables |= self._waiting.pop(arg, set())
            whole = arg
            while _is_repeatable(whole):
                whole = whole.args[0]
            if whole in self._steady_gets:
                variables.add(whole.args[0])
        return variables

    def _settle(self, variable: Node | None) -> None:
        """Evaluates the waiting expressions that read a variable which is about to change, or any variable."""
        for node, variables in list(self._waiting.items()):
            if node in self._waiting and (variable in variables if variable else variables):
                self._give_variable(node)

    def _hide_constants(self, node: Node, args: list[Code]) -> list[Code]:
        """Puts troublesome constants in variables.

        Shader compilers fold constants by rules of their own, and fail on what would be harmless or never reached.
        """
        if "buffer" in node.attrs:
            if is_outside(node.attrs["buffer"], node.args[0]):
                args[0] = self.bind("outside", i32, args[0].text, mutable=True)
        elif node.type and node.op not in ("var", "vector", "matrix", "call") and node.args[-1].op == "const":
            last = node.args[-1]
            if is_refused(node.op, element_of(node.type), last.attrs["value"]):
                args[-1] = self.bind("undefined", last.dtype, args[-1].text, mutable=True)
            elif all(arg.op == "const" for arg in node.args):
                args[0] = self.bind("constant", node.args[0].dtype, args[0].text, mutable=True)
        return args

    def _guarded_load(self, node: Node, args: list[Code]) -> Code:
        """Declares a local that starts as zero. Its load joins the run of loads under the same guard."""
        assert node.type is not None
        if args[1] != self._guard or self._waiting_loads:
            self._catch_up()
        name, printer = self.names.fresh(self._hints[node]), self._printer
        self._listing.add(printer.declaration(name, node.type, printer.zero(node.type), mutable=True) + ";", node)
        self._guard = args[1]
        self._guarded.append(f"{name} = {printer.expression(node, args[:1]).text};")
        return Code(name)

    def _close_guard(self) -> None:
        """Prints the one `if` of a run of loads under the same guard."""
        if self._guard is not None:
            with self._listing.braces(f"if ({self._guard.text})"):
                for load in self._guarded:
                    self._listing.add(load)
            if len(self._guarded) == 1:
                self._listing.join_last_two()
            self._guard, self._guarded = None, []

    def _statement(self, node: Node, block: Block) -> None:
        """Prints a node of `block` that has no value."""
        args, _, _ = self._operands(node)
        if node.block:
            self._settle(None)
            self._catch_up()
            # What is used after the block must not get its variable inside it.
            inside = {arg for inner in node.body.nodes for arg in inner.args}
            later = {each: self._waiting.pop(each) for each in list(self._waiting) if each not in inside}
            with self._listing.braces(self._opening(node, args), node):
                self._block(node.body)
                if node in self._breaks:
                    self._listing.add("break;")
            self._waiting |= later
        elif node.op == "set":
            self._settle(node.args[0])
            self.line(self._assignment(node, args))
        elif node.op == "barrier":
            for waiting in list(self._waiting):
                if waiting in self._waiting and waiting.phase not in ("", node.phase):
                    self._give_variable(waiting)
            self.line(self._printer.effect(node, args))
        elif node.op == "break_if":
            self._break(node.args[0], args[0], block)
        elif node.op == "exit_if":
            self.line(f"if ({args[0].text}) {{ return; }}")
        elif "function" in node.attrs:
            self.line(self._printer.helper_call(node, args).text + ";")
        else:
            self.line(self._printer.effect(node, args))

    def _break(self, condition: Node, code: Code, block: Block) -> None:
        """Prints a way out of a loop. If it would be the first line of an endless loop, that becomes a `while`."""
        self._catch_up()
        if self._listing.is_empty_after(_ENDLESS):
            # With no line since the head, what was computed in this block is still an expression of outer names.
            turned = opposite(condition) if condition in block.nodes else None
            if turned:
                goes_on = self._printer.expression(turned, [self._code[arg] for arg in turned.args])
            elif condition.op == "not" and condition in block.nodes:
                goes_on = self._code[condition.args[0]]
            else:
                goes_on = Code(f"!{code.within(ATOM)}")
            self._listing.reopen(f"while ({goes_on.text})")
        else:
            self.line(f"if ({code.text}) {{ break; }}")

    def _assignment(self, node: Node, args: list[Code]) -> str:
        place = _elements(node, args[0]) if "position" in node.attrs else args[0]
        return f"{place.text} = {args[1].text};"

    def _opening(self, node: Node, args: list[Code]) -> str:
        """The head of an `if` or a loop, up to its brace."""
        if node.op == "if":
            return f"if ({args[0].text})"
        if node.op == "loop":
            return _ENDLESS
        printer, counter = self._printer, self.names.fresh(node.body.params[0].name or "step")
        self._code[node.body.params[0]] = Code(counter)
        start = printer.declaration(counter, i32, args[0].text, mutable=True)
        advance = f"{counter}++" if node.attrs["step"] == 1 else f"{counter} += {node.attrs['step']}"
        hint = printer.rolled() if node.attrs.get("rolled") else ""
        return f"{hint}for ({start}; {counter} < {args[1].within(SUM)}; {advance})"


def _breaks_after_branches(nodes: list[Node]) -> dict[Node, Node]:
    """For each `if` that a `break_if` on the same condition follows, that break. Loops with barriers have none."""
    loops = (node for node in nodes if node.op in ("loop", "for"))
    return {
        branch: leave
        for loop in loops
        for branch, leave in itertools.pairwise(loop.body.nodes)
        if (branch.op, leave.op) == ("if", "break_if") and branch.args == leave.args and not is_shared(loop)
    }


def _is_element(node: Node) -> bool:
    """Whether a node is one or more elements of a vector."""
    return node.op in ("extract", "swizzle") and isinstance(node.args[0].type, Vector)


def _elements(node: Node, vector: Code) -> Code:
    positions = node.attrs.get("positions") or [node.attrs["position"]]
    return Code(f"{vector.within(ATOM)}.{''.join(_ELEMENTS[position] for position in positions)}")


def _is_offset(node: Node) -> bool:
    """Whether a node is an index plus a number, and has no name."""
    if node.op not in ("add", "sub") or node.name or node.role or node.type is None or element_of(node.type) != i32:
        return False
    return node.args[0].op != "const" and node.args[1].op == "const"


def _is_repeatable(node: Node) -> bool:
    """Whether a node is written out at each of its uses, since that is as short as a name and tells more."""
    return _is_element(node) or (_is_offset(node) and not _is_offset(node.args[0]))


def _is_guarded_store(node: Node) -> bool:
    return node.op == "if" and [inner.op for inner in node.body.nodes] == ["store"]


def _guard_of(node: Node) -> Node | None:
    """The scalar guard of a load or a gather, if it has one."""
    is_guarded = node.op in ("load", "gather") and len(node.args) > 1 and not node.attrs.get("lane_guards")
    return node.args[1] if is_guarded else None


def _steady_gets(nodes: list[Node], users: dict[Node, list[Node]]) -> set[Node]:
    """The `get`s whose variable is not set before their last use, so that the variable's name can stand for them."""
    places = {node: place for place, node in enumerate(nodes)}
    ends = {node: place + len(list(walk(node.block))) if node.block else place for node, place in places.items()}
    changes: dict[Node, list[int]] = {}
    """For each variable, the places of its sets, and of the loops and branches that hold one."""
    for node, place in places.items():
        for inner in walk(node.block) if node.block else [node]:
            if inner.op == "set":
                changes.setdefault(inner.args[0], []).append(place)

    def last_use(value: Node) -> int:
        uses = (last_use(user) if _is_repeatable(user) else ends[user] for user in users[value])
        return max(uses, default=len(nodes))

    return {
        node
        for node in nodes
        if node.op == "get"
        for last in [last_use(node)]
        if not any(places[node] < change < last for change in changes.get(node.args[0], ()))
    }
