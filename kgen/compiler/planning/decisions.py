"""Records the choices that planning makes, so that the pipeline can plan again with one of them reversed.

Where a pass cannot tell which way is faster, it calls `state.decisions.decide` with its first guess and follows the
answer. The first plan takes every guess. `pipeline.py` then overrules one question at a time, and keeps the plan whose
estimate is lowest.
"""

from typing import NamedTuple

from kgen.errors import Source
from kgen.ir.nodes import Node, in_order
from kgen.ir.tensor import LOOPS, bound_axes


class Topic(NamedTuple):
    """A kind of choice, with a sentence for each answer. In those, `{}` stands for the value or loop in question."""

    yes: str
    no: str


class Question(NamedTuple):
    """One choice. It names its place by source position and axes, so it is equal in every plan of the function."""

    topic: Topic
    at: Source | None
    subject: str
    axes: tuple[int, ...]

    def describe(self, answer: bool) -> str:
        """The sentence that tells the user what an answer means."""
        return (self.topic.yes if answer else self.topic.no).format(self.subject)


class Decisions:
    """Answers the questions of one plan: with the first guess, or with its opposite for those that are `overruled`."""

    def __init__(self, overruled: frozenset[Question] = frozenset()) -> None:
        self.overruled = overruled
        self.answers: dict[Question, bool] = {}
        self.superseded: set[Question] = set()
        """The questions whose answers a later pass has gone against, so that they no longer describe the plan."""

    def decide(self, topic: Topic, node: Node, guess: bool, subject: str = "") -> bool:
        """Answers a question about a node, given the pass's first `guess`. `subject` names the node in messages.

        The pass must give the right result with either answer, although one may leave a stage with no schedule that
        fits.
        """
        axes = tuple(axis.number for axis in in_order({*node.axes, *bound_axes(node)}))
        source = node.args[0] if node.op == "result" else node
        question = Question(topic, node.at or source.at, subject or subject_of(node), axes)
        answer = not guess if question in self.overruled else guess
        self.answers.setdefault(question, answer)
        return answer


def subject_of(node: Node) -> str:
    """The words by which a message names a node, such as "`total`" or "the sum"."""
    if node.op in LOOPS:
        return "the loop"
    return f"`{node.name}`" if node.name else f"the {node.attrs.get('kind') or 'value'}"
