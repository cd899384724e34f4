"""How a reply sets its reasoning and its answer apart."""

from dataclasses import dataclass
from enum import Enum, auto

from jaxir.text.layout import Layout, Run, either


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    AFTER_THOUGHT = auto()
    """The answer has not begun."""
    ANSWERING = auto()
    CALLING = auto()


@dataclass(frozen=True)
class Reasoning:
    """A thought between two markers, then an answer, which may have markers of its own.

    With no `closer` there is no thought. With no `opener`, all that comes before the closer is one.
    """

    opener: str = ""
    closer: str = ""
    ending: str = ""
    """The closer, with the white space that the model is used to."""
    answer_openers: tuple[str, ...] = ()
    answer_closers: tuple[str, ...] = ()
    aside: Layout | None = None
    """Opens other messages that are not for the user, which count as reasoning."""

    def first_phase(self, prompt_end: str) -> Phase:
        """A template may open the thought itself, close an empty one, or leave it to the model."""
        end = prompt_end.rstrip()
        if prompt_end.endswith(self.answer_openers):
            return Phase.ANSWERING
        if not self.closer:
            return Phase.AFTER_THOUGHT if self.answer_openers else Phase.ANSWERING
        if self.opener and end.endswith(self.opener):
            return Phase.THINKING
        is_header = self.closer in self.answer_closers  # any message ends so, the user's too
        closed = end.endswith(self.opener * is_header + self.closer)
        return Phase.AFTER_THOUGHT if closed else Phase.MAY_THINK

    def continued_phase(self, begun: str, prompt_end: str) -> Phase:
        """The phase after text that the caller began, which the template may have put in a thought."""
        text = self.opener * prompt_end.removesuffix(begun).rstrip().endswith(self.opener) + begun
        is_open = text.rfind(self.opener) > text.rfind(self.closer)
        return Phase.THINKING if self.opener and is_open else Phase.ANSWERING

    def forced_end(self, may_call: bool) -> str:
        """What closes the thought when its budget is spent."""
        return self.ending if may_call else "".join((self.ending, *self.answer_openers[:1]))


THINK_TAGS = Reasoning("<think>", "</think>", "\n</think>\n\n")

_CHANNEL, _BODY, NEXT_MESSAGE = "<|channel|>", "<|message|>", "<|end|><|start|>assistant"
_WORDS = Run("[^<]", 256)
HARMONY_CHANNELS = Reasoning(
    f"{_CHANNEL}analysis{_BODY}",
    NEXT_MESSAGE,
    NEXT_MESSAGE,
    tuple(f"{_CHANNEL}{name}{_BODY}" for name in ("final", "final <|constrain|>json", "commentary")),
    (NEXT_MESSAGE, "<|end|>"),
    (either("", ("to=", _WORDS)), _CHANNEL, _WORDS, either("", ("<|constrain|>", _WORDS)), _BODY),
)
"""gpt-oss writes more kinds of header than its template does."""

_FINAL = "[BEGIN FINAL RESPONSE]"
NAMED_IN_TEMPLATES = {
    "<response></response>": Reasoning("<think>", "</think>", "</think>", ("<response>",), ("</response>",)),
    "<channel|>": Reasoning("<|channel>thought", "<channel|>", "\n<channel|>"),
    "[/THINK]": Reasoning("[THINK]", "[/THINK]", "[/THINK]"),
    "</think>": THINK_TAGS,
    _FINAL: Reasoning("", _FINAL, f"\n{_FINAL}\n", (), ("[END FINAL RESPONSE]",)),
}
"""For a template that only names or removes a thought, by the text that gives it away."""
