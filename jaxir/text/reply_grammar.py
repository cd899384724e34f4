"""The grammar of a whole reply: a free thought, then an answer or calls."""

import json
from dataclasses import dataclass
from functools import lru_cache

from jaxir.errors import JaxirError, SchemaError
from jaxir.pacing import cached_property
from jaxir.schema import Grammar, Syntax, choice, commit, json_value, optional, regex, repeat, sequence, until
from jaxir.schema.matcher import Position, read
from jaxir.text.layout import GAP, Layout, Run, either, syntax_of
from jaxir.text.reasoning import Phase, Reasoning
from jaxir.text.tool_calls import Calls
from jaxir.text.tool_formats import PYTHON_TAG, ToolFormat

_FREE = until(None, may_end=True)
_ANY_GAP = either("", Run(r"\s", 2**16))


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may be. It is the key under which its grammar is kept."""

    reasoning: Reasoning
    phase: Phase
    """In which it starts."""
    schema: Grammar | None = None
    format: ToolFormat | None = None
    tools: str = "[]"
    """Those that it may call, as JSON text."""
    required: bool = False
    parallel: bool = False
    continues: bool = False
    """Whether it goes on from text that the caller began."""

    @cached_property
    def calls(self) -> Calls | None:
        tools = json.loads(self.tools)
        return Calls(self.format, tools, self.parallel) if self.format and tools else None

    @cached_property
    def grammar(self) -> Grammar | None:
        if self.calls or (self.schema and self.phase is not Phase.ANSWERING):
            return _compiled(self)
        return self.schema

    def call_sign(self) -> Layout:
        """What shows that a call has begun: an opener, and where that leaves a doubt a tool's name."""
        assert self.calls
        format = self.calls.format
        if format.openers and not format.is_tentative:
            return _ANY_GAP, either(*format.openers)
        signs = map(self.calls.naming, self.calls.parameters)
        whole = self.schema or not format.openers
        return _ANY_GAP, format.head, either(*(each if whole else each[0] for each in signs))

    @property
    def calls_at_once(self) -> bool:
        """Whether a call may take the place of a thought that the prompt has opened."""
        format = self.format
        return bool(
            self.required
            and self.phase is Phase.THINKING
            and format
            and format.openers
            and not format.is_tentative
        )


@lru_cache(maxsize=32)
def _compiled(form: ReplyForm) -> Grammar:
    try:
        return Grammar(_with_thought(form), whitespace=form.schema._whitespace if form.schema else True)
    except SchemaError:
        if not form.format:
            raise
        for tool in json.loads(form.tools):  # to name the one at fault
            try:
                Grammar(Calls(form.format, [tool], False).after_head())
            except SchemaError as error:
                raise SchemaError(f"the tool {tool['function']['name']!r}: {error}") from None
        raise


def _with_thought(form: ReplyForm) -> Syntax:
    """Nothing is masked in a thought. Only a reply that need not be a call or fit a schema may end there."""
    reasoning, phase = form.reasoning, form.phase
    if phase is Phase.ANSWERING:
        return _answer(form)
    gap, is_free = syntax_of(GAP), not (form.required or form.schema)
    ways: list[Syntax | str] = [""] * (phase is not Phase.THINKING)
    if phase is Phase.THINKING:
        ways.append(until(reasoning.closer, may_end=is_free))
    elif phase is Phase.MAY_THINK and reasoning.opener:
        ways.append(sequence(gap, reasoning.opener, commit(), until(reasoning.closer, may_end=is_free)))
        ways.append(sequence(gap, reasoning.closer))
    if form.calls and form.calls_at_once:
        format = form.calls.format
        thought = sequence(choice(*ways), _empty_answer(reasoning), gap, choice(*format.openers))
        opened = choice(thought, sequence(gap, choice(*format.openers), commit()))
        return sequence(opened, syntax_of(format.before_name), form.calls.after_head())
    return sequence(choice(*ways), _answer(form))


def _empty_answer(reasoning: Reasoning) -> Syntax | str:
    """Some models write one before their calls."""
    if not reasoning.answer_openers:
        return ""
    return optional(
        syntax_of((GAP, either(*reasoning.answer_openers), either("", *reasoning.answer_closers)))
    )


def _answer(form: ReplyForm) -> Syntax:
    reasoning, begun = form.reasoning, form.phase is Phase.ANSWERING
    gap = syntax_of(GAP)
    opener = (
        sequence(gap, choice(*reasoning.answer_openers)) if reasoning.answer_openers and not begun else ""
    )
    closer = choice("", *reasoning.answer_closers)
    fitting = None
    if form.schema:
        needs_header = form.format and not form.format.openers  # which alone tells it from a call
        start = opener if begun or needs_header else choice(regex("\n{0,2}"), opener)
        fitting = sequence(start, form.schema._syntax, closer)
    if not (calls := form.calls):
        assert fitting
        return fitting

    format = calls.format
    before_name, rest = syntax_of(format.before_name), calls.after_head()
    call = sequence(gap, syntax_of(format.head), rest)
    if form.required:
        return sequence(closer if begun else _empty_answer(reasoning), call)
    if fitting:
        return choice(fitting, _beside_schema(form, calls, call))
    if format.openers:
        prose = [until(each, may_end=True) for each in format.openers]
        found = sequence(repeat(choice(*prose)), choice(*prose)) if format.is_tentative else choice(*prose)
        return sequence(found, before_name, rest)
    text = sequence(opener, until(format.joint, may_end=True))
    last = sequence(gap, choice(*reasoning.answer_openers), _FREE)
    return choice(sequence(text if begun else optional(text), call), sequence(text, last))


def _beside_schema(form: ReplyForm, calls: Calls, call: Syntax) -> Syntax:
    """Calls as the alternative to a schema's value. Where both are JSON objects, they run in lockstep."""
    assert form.schema
    format = calls.format
    if format.lead == PYTHON_TAG:
        envelopes = []
        for n, (name, schema) in enumerate(calls.parameters.items()):
            members = {"name": {"const": name}, "parameters": {"$id": f"urn:tool:{n}", **schema}}
            typed = {"type": {"const": "function"}, **members, "parameters": {"$ref": f"urn:tool:{n}"}}
            envelopes += [{"properties": each, "required": list(each)} for each in (members, typed)]
        return sequence(
            optional(format.lead), json_value({"type": "object", "anyOf": envelopes}, closed=True)
        )
    first = {each[0] for each in format.openers}
    if form.schema._is_json and any(read(form.schema._table, Position(), each.encode()) for each in first):
        raise JaxirError(
            f"this model's calls start with {min(first)!r}, as a value of the schema may; "
            "put that value in an object"
        )
    return call
