"""The choices that planning makes, kept so that the pipeline can try each the other way."""

from typing import NamedTuple

from kgen.errors import Source
from kgen.ir.nodes import Node, in_order
from kgen.ir.tensor import LOOPS, bound_axes


class Topic(NamedTuple):
    """A kind of choice, by what its two answers do. `{}` stands for the value or loop that it is about."""

    yes: str
    no: str


class Question(NamedTuple):
    """One choice. It is the same in every plan of a function, whatever was chosen before it."""

    topic: Topic
    at: Source | None
    subject: str
    axes: tuple[int, ...]

    def describe(self, answer: bool) -> str:
        return (self.topic.yes if answer else self.topic.no).format(self.subject)


class Decisions:
    """Takes each pass's first guess, or its opposite for the questions that are `overruled`."""

    def __init__(self, overruled: frozenset[Question] = frozenset()) -> None:
        self.overruled = overruled
        self.answers: dict[Question, bool] = {}

    def decide(self, topic: Topic, node: Node, guess: bool, subject: str = "") -> bool:
        """Both answers must give the right result, although one may leave a stage with no schedule that fits."""
        axes = tuple(axis.number for axis in in_order({*node.axes, *bound_axes(node)}))
        source = node.args[0] if node.op == "result" else node
        question = Question(topic, node.at or source.at, subject or subject_of(node), axes)
        answer = guess != (question in self.overruled)
        self.answers.setdefault(question, answer)
        return answer


def subject_of(node: Node) -> str:
    """How a message names a node."""
    if node.op in LOOPS:
        return "the loop"
    return f"`{node.name}`" if node.name else f"the {node.attrs.get('kind') or 'value'}"
