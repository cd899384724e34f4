"""Sorts a reply, as it arrives, into reasoning, text and tool calls."""

from enum import Enum, auto

from jaxir.text.tool_calls import Calls
from jaxir.text.tool_formats import Json


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()
    CALLING = auto()


class ReplyReader:
    """Text that may begin a marker is held back, as is white space before one, so that the pieces add up
    to the same reply however it arrives. With `calls_in_thought`, an opener counts inside the block too."""

    def __init__(
        self,
        phase: Phase,
        calls: Calls | None,
        calls_in_thought: bool = False,
        tags: tuple[str, str] = ("<think>", "</think>"),
    ) -> None:
        self.phase = phase
        self._think, self._end_think = tags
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
                pieces[phase] += self._take(len(self._held) if final else certain(self._held, markers))
                break
            at, marker = min(found)
            pieces[phase] += self._take(at).rstrip()
            self._enter_after(marker)
        if final and self._calls and self.phase is Phase.CALLING:
            pieces[Phase.ANSWERING] += self._calls.as_prose(self._held)
        return pieces[Phase.THINKING], pieces[Phase.ANSWERING]

    def tool_calls(self) -> list[Json]:
        return self._calls.parse(self._held) if self._calls and self.phase is Phase.CALLING else []

    def _decide(self, final: bool) -> bool:
        """Whether the reply has shown if it opens with a thinking block."""
        if (start := self._held.lstrip()).startswith(self._think):
            self.phase, self._held, self._at_start = Phase.THINKING, start.removeprefix(self._think), True
        elif final or not self._think.startswith(start):
            self.phase = Phase.ANSWERING
        return self.phase is not Phase.MAY_THINK

    def _markers(self) -> list[str]:
        thinking = self.phase is Phase.THINKING
        markers = [self._end_think] * thinking
        if self._calls and (self._calls_in_thought or not thinking):
            markers += [self._calls.format.opener, self._calls.format.lead + self._calls.format.opener]
        return markers

    def _enter_after(self, marker: str) -> None:
        if marker == self._end_think:
            self.phase, self._held, self._at_start = Phase.ANSWERING, self._held.removeprefix(marker), True
        else:
            assert self._calls
            self.phase, self._held = Phase.CALLING, self._held.removeprefix(self._calls.format.lead)

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def certain(text: str, markers: list[str]) -> int:
    """How much of a text can neither begin a marker nor be the white space before one."""
    if not markers:
        return len(text)
    tails = range(max(len(text) - max(map(len, markers)), 0), len(text))
    end = next((at for at in tails if any(marker.startswith(text[at:]) for marker in markers)), len(text))
    return len(text[:end].rstrip())
