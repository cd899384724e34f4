"""gpt-oss's format, in which a reply is a row of messages, each with a header that names its channel."""

from dataclasses import dataclass

from jaxir.schema import Syntax, choice, optional, sequence, until
from jaxir.text.reasoning import Reasoning
from jaxir.text.reply_reader import Phase, ReplyReader, certain
from jaxir.text.tool_calls import Calls

_START, _CHANNEL, _BODY, _END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = " to="
_HEADER_STARTS = (_START, _CHANNEL, _RECIPIENT)


@dataclass(frozen=True)
class Harmony(Reasoning):
    opener: str = f"{_CHANNEL}analysis{_BODY}"
    closer: str = _END
    ending: str = _END + _START

    def is_in(self, template: str) -> bool:
        return _CHANNEL in template and _BODY in template

    def first_phase(self, prompt_end: str) -> Phase:
        if prompt_end.endswith(_BODY):
            return Phase.THINKING if prompt_end.endswith(self.opener) else Phase.ANSWERING
        return Phase.MAY_THINK

    def forced_end(self, may_call: bool) -> str:
        return self.ending if may_call else f"{self.ending}{_CHANNEL}final{_BODY}"

    def reader(self, phase: Phase, calls: Calls | None, required: bool) -> ReplyReader:
        return ChannelReader(phase, calls)

    def before(self, phase: Phase, answer: Syntax | str) -> Syntax | str:
        return answer if phase is Phase.ANSWERING else sequence(self._analysis(phase), _final(answer))

    def with_calls(self, phase: Phase, calls: Calls, required: bool) -> Syntax | str:
        last = calls.after_opener()
        if not required:
            preamble = sequence(f"{_CHANNEL}commentary{_BODY}", until(_END, _START, may_end=True))
            last = sequence(optional(preamble), choice(last, _final(until(_END, may_end=True))))
        return sequence(self._analysis(phase), last)

    def _analysis(self, phase: Phase) -> Syntax:
        """The message that is open, or that the reply may open with."""
        rest = until(_END, _START)
        return optional(sequence(self.opener, rest)) if phase is Phase.MAY_THINK else rest


def _final(answer: Syntax | str) -> Syntax:
    return sequence(f"{_CHANNEL}final", optional(" <|constrain|>json"), _BODY, answer)


class ChannelReader(ReplyReader):
    """The channel `analysis` is reasoning, a message to a tool is a call, and any other is text."""

    def __init__(self, phase: Phase, calls: Calls | None) -> None:
        super().__init__(phase, calls)
        self._in_header = phase is Phase.MAY_THINK
        self._finished: set[Phase] = set()

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        self._held += text
        pieces = {Phase.THINKING: "", Phase.ANSWERING: ""}
        while self.phase is not Phase.CALLING:
            if self._in_header:
                if not self._read_header():
                    break
                pieces[self.phase] += "\n\n" * (self.phase in self._finished)
            if (end := self._held.find(_END)) < 0:
                pieces[self.phase] += self._take(len(self._held) if final else certain(self._held, [_END]))
                break
            pieces[self.phase] += self._take(end)
            self._finished.add(self.phase)
            self.phase, self._held, self._in_header = Phase.ANSWERING, self._held.removeprefix(_END), True
        return pieces[Phase.THINKING], pieces[Phase.ANSWERING]

    def _read_header(self) -> bool:
        """Whether a message of reasoning or text has begun. One without a header is text."""
        header, found, body = self._held.partition(_BODY)
        if not any(self._held[: len(start)] == start[: len(self._held)] for start in _HEADER_STARTS):
            self.phase, self._in_header = Phase.ANSWERING, False
            return True
        if found and self._calls and _RECIPIENT in header:
            self.phase, self._held = Phase.CALLING, self._held.removeprefix(_START)
        elif found:
            thinks = f"{_CHANNEL}analysis" in header or _RECIPIENT in header
            self.phase, self._held, self._in_header = (
                Phase.THINKING if thinks else Phase.ANSWERING,
                body,
                False,
            )
        return not self._in_header
