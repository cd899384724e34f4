"""Sorts a reply, as it arrives, into reasoning, text and tool calls."""

from enum import Enum, auto

from jaxir.schema import Syntax, optional, regex, sequence, until
from jaxir.text.tool_calls import Calls
from jaxir.text.tool_formats import Json

THINK, END_THINK = "<think>", "</think>"
FORCED_END = f"\n{END_THINK}\n\n"


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()
    CALLING = auto()


def first_phase(template_thinks: bool, prompt_end: str) -> Phase:
    """A template may open the thinking block itself, close an empty one, or leave it to the model."""
    if prompt_end.rstrip().endswith(THINK):
        return Phase.THINKING
    return (
        Phase.MAY_THINK
        if template_thinks and not prompt_end.rstrip().endswith(END_THINK)
        else Phase.ANSWERING
    )


def after_thinking(phase: Phase, answer: Syntax | str) -> Syntax | str:
    """An answer that a thinking block may precede. The reply cannot end inside the block."""
    block = until(END_THINK, regex("\n{0,2}"))
    if phase is Phase.ANSWERING:
        return answer
    return sequence(block if phase is Phase.THINKING else optional(sequence(THINK, block)), answer)


class ReplyReader:
    """Text that may begin a marker is held back, as is white space before one, so that the pieces add up
    to the same reply however it arrives. With `calls_in_thought`, an opener counts inside the block too."""

    def __init__(self, phase: Phase, calls: Calls | None, calls_in_thought: bool = False) -> None:
        self.phase = phase
        self._calls = calls
        self._calls_in_thought = calls_in_thought
        self._held = ""
        self._at_start = phase is Phase.THINKING  # of a block, or after one: newlines there are layout

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        self._held += text
        pieces = {Phase.THINKING: "", Phase.ANSWERING: ""}
        while self.phase is not Phase.CALLING:
            if self.phase is Phase.MAY_THINK and not self._decide(final):
                break
            if self._at_start:
                self._held = self._held.lstrip("\n")
                self._at_start = not self._held
            phase, markers = self.phase, self._markers()
            if not (found := [(at, marker) for marker in markers if (at := self._held.find(marker)) >= 0]):
                pieces[phase] += self._take(len(self._held) if final else _certain(self._held, markers))
                break
            at, marker = min(found)
            pieces[phase] += self._take(at).rstrip()
            self._enter_after(marker)
        return pieces[Phase.THINKING], pieces[Phase.ANSWERING]

    def tool_calls(self) -> list[Json]:
        return self._calls.parse(self._held) if self._calls and self.phase is Phase.CALLING else []

    def _decide(self, final: bool) -> bool:
        """Whether the reply has shown if it opens with a thinking block."""
        if (start := self._held.lstrip()).startswith(THINK):
            self.phase, self._held, self._at_start = Phase.THINKING, start.removeprefix(THINK), True
        elif final or not THINK.startswith(start):
            self.phase = Phase.ANSWERING
        return self.phase is not Phase.MAY_THINK

    def _markers(self) -> list[str]:
        thinking = self.phase is Phase.THINKING
        markers = [END_THINK] * thinking
        if self._calls and (self._calls_in_thought or not thinking):
            markers += [self._calls.format.opener, self._calls.format.lead + self._calls.format.opener]
        return markers

    def _enter_after(self, marker: str) -> None:
        if marker == END_THINK:
            self.phase, self._held, self._at_start = Phase.ANSWERING, self._held.removeprefix(marker), True
        else:
            assert self._calls
            self.phase, self._held = Phase.CALLING, self._held.removeprefix(self._calls.format.lead)

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def _certain(text: str, markers: list[str]) -> int:
    """How much of a text can neither begin a marker nor be the white space before one."""
    if not markers:
        return len(text)
    tails = range(max(len(text) - max(map(len, markers)), 0), len(text))
    end = next((at for at in tails if any(marker.startswith(text[at:]) for marker in markers)), len(text))
    return len(text[:end].rstrip())
