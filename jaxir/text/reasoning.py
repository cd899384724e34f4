"""How each family of models sets its reasoning apart from the answer or the calls that follow."""

from dataclasses import dataclass

from jaxir.schema import Syntax, optional, regex, sequence, until
from jaxir.text.reply_reader import Phase, ReplyReader
from jaxir.text.tool_calls import Calls


@dataclass(frozen=True)
class Reasoning:
    """One block between two tags, at the start of the reply."""

    opener: str
    closer: str
    ending: str
    """The closer, with the white space that the model is used to."""

    def is_in(self, template: str) -> bool:
        return self.closer in template

    def first_phase(self, prompt_end: str) -> Phase:
        """A template may open the block itself, close an empty one, or leave it to the model."""
        if prompt_end.rstrip().endswith(self.opener):
            return Phase.THINKING
        return Phase.ANSWERING if prompt_end.rstrip().endswith(self.closer) else Phase.MAY_THINK

    def forced_end(self, may_call: bool) -> str:
        """What closes the block when its budget is spent."""
        return self.ending

    def reader(self, phase: Phase, calls: Calls | None, required: bool) -> ReplyReader:
        return ReplyReader(phase, calls, calls_in_thought=not required, tags=(self.opener, self.closer))

    def before(self, phase: Phase, answer: Syntax | str) -> Syntax | str:
        """An answer that a block may precede. The reply cannot end inside the block."""
        if phase is Phase.ANSWERING:
            return answer
        block = until(self.closer, regex("\n{0,2}"))
        return sequence(block if phase is Phase.THINKING else optional(sequence(self.opener, block)), answer)

    def with_calls(self, phase: Phase, calls: Calls, required: bool) -> Syntax | str:
        """A reply that may, or must, end in calls."""
        format = calls.format
        if required:
            return self.before(phase, sequence(optional(format.lead), format.opener, calls.after_opener()))
        return until(format.opener, calls.after_opener(), may_end=True)


THINK_TAGS = Reasoning("<think>", "</think>", "\n</think>\n\n")
GEMMA_THOUGHT = Reasoning("<|channel>thought", "<channel|>", "\n<channel|>")
MISTRAL_THINK = Reasoning("[THINK]", "[/THINK]", "[/THINK]")
REASONINGS = (GEMMA_THOUGHT, MISTRAL_THINK, THINK_TAGS)
