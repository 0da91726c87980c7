"""The text that `kgen compile --emit passes` prints."""

from kgen.compiler.planning.state import PlanningState
from kgen.ir.text import print_function


class PassDump:
    """Gathers the tensor IR that each planning pass leaves. A pass that changed nothing gets only its heading."""

    def __init__(self) -> None:
        self.sections: list[str] = []
        self._latest = ""

    def __call__(self, name: str, state: PlanningState) -> None:
        text = print_function(state.as_function())
        heading = f"# {state.name}, after {name}"
        self.sections.append(f"{heading}: no change\n" if text == self._latest else f"{heading}\n{text}")
        self._latest = text
