"""Sorts a reply, as it arrives, into reasoning, text and tool calls."""

from collections.abc import Callable
from typing import NamedTuple

from jaxir.ops.grammar.layout import END
from jaxir.schema import find_breach
from jaxir.schema.matcher import Position, read, step
from jaxir.text.cursor import Cursor, MisreadError, Reading
from jaxir.text.layout import GAP, Layout, either, ends, spelt
from jaxir.text.reasoning import Phase
from jaxir.text.replies import parse_reply
from jaxir.text.reply_grammar import ReplyForm
from jaxir.text.tool_calls import CallDelta, CallReader, Calls
from jaxir.text.tool_formats import Json

CALL_MARK = "\ud800"
"""Stands for a record's call token in a stream's text. No bytes decode to it."""
_NEVER = "\udfff"


class Piece(NamedTuple):
    reasoning: str
    text: str
    deltas: list[CallDelta]


class ReplyReader:
    """Text that may begin a marker is held back, as is white space before one, so that the pieces add up
    to the same reply however it arrives. `ids` gives the id of the call at each index.

    A form with a format and no tools is a record's: a call is then whatever follows `CALL_MARK`.
    """

    def __init__(self, form: ReplyForm, ids: Callable[[int], str]) -> None:
        self.phase = form.phase
        self.form, self._reasoning = form, form.reasoning
        self._cursor = Cursor()
        self._pieces: dict[Phase, list[str]] = {Phase.THINKING: [], Phase.ANSWERING: []}
        self._joints: dict[Phase, str] = {}
        self._calls = CallReader(form.calls or Calls(form.format, [], True), ids) if form.format else None
        self._openers: tuple[str, ...] = (CALL_MARK,) if form.format else ()
        self._sign: Layout = _NEVER
        if form.calls:
            format, self._sign = form.calls.format, form.call_sign()
            self._openers = tuple({lead + each for each in format.openers for lead in ("", format.lead)})
        self._is_cut = False
        self._reading = self._read()

    def push(self, text: str, final: bool = False) -> Piece:
        """What is now certain."""
        self._cursor.text += text
        self._cursor.ended = final
        try:
            next(self._reading, None)
        except MisreadError:
            self._is_cut = True
        reasoning, answer = map("".join, self._pieces.values())
        self._pieces = {phase: [] for phase in self._pieces}
        deltas: list[CallDelta] = []
        if self._calls:
            deltas, self._calls.deltas = self._calls.deltas, deltas
        return Piece(reasoning, answer, deltas)

    @property
    def tool_calls(self) -> list[Json]:
        """Those that are whole."""
        return self._calls.calls if self._calls else []

    def find_fault(self, may_be_cut: bool) -> str | None:
        """Says so if a call is not whole, or breaks a keyword that the masks cannot enforce."""
        if self._is_cut and not may_be_cut:
            return "the reply ended inside a tool call"
        if (form := self.form).calls and form.grammar and form.grammar._checked:
            for function in (call["function"] for call in self.tool_calls):
                if breach := find_breach(form.calls.parameters[function["name"]], function["arguments"]):
                    return f"the call to {function['name']!r} does not satisfy its schema: {breach}"
        return None

    def _read(self) -> Reading[None]:
        while self.phase is not Phase.CALLING and (self._cursor.text or not self._cursor.ended):
            if self.phase is Phase.THINKING:
                yield from self._read_thought()
            elif self.phase is Phase.ANSWERING:
                yield from (self._read_value() if self.form.schema else self._read_answer())
            else:
                yield from self._read_header()
        if self.phase is Phase.CALLING:
            yield from (self._read_calls() if self.form.calls else self._read_unprompted())

    def _read_header(self) -> Reading[None]:
        """Find out what kind of part begins here."""
        cursor, reasoning = self._cursor, self._reasoning
        is_free = not (self.form.schema or self.form.required)
        if self.phase is Phase.MAY_THINK and reasoning.closer and not reasoning.opener and is_free:
            thinks = (yield from cursor.look_for(reasoning.closer)) >= 0
            self.phase = Phase.THINKING if thinks else Phase.AFTER_THOUGHT
            return
        if (yield from cursor.sees(self._sign)):
            self.phase = Phase.CALLING
            return
        may_think = reasoning.opener and (self.phase is Phase.MAY_THINK or reasoning.answer_openers)
        headers: list[tuple[Layout | None, Phase]] = [
            *((each, Phase.ANSWERING) for each in reasoning.answer_openers),
            (reasoning.opener if may_think else None, Phase.THINKING),
            (reasoning.aside, Phase.THINKING),
            (reasoning.closer if self.phase is Phase.MAY_THINK else None, Phase.AFTER_THOUGHT),
        ]
        if (index := (yield from cursor.which([(GAP, each or _NEVER) for each, _ in headers]))) is not None:
            self.phase = headers[index][1]
            return
        if cursor.ended and (reasoning.answer_openers or self.form.required):
            begun = either(self._sign, *((GAP, each) for each, _ in headers if each))
            if ends(begun, cursor.text):  # a header that is cut short is no text
                cursor.text = ""
        if self.phase is Phase.AFTER_THOUGHT:
            yield from self._skip_newlines()
        self.phase = Phase.ANSWERING

    def _read_thought(self) -> Reading[None]:
        cursor, closer = self._cursor, self._reasoning.closer
        if self.form.calls_at_once and (yield from cursor.sees(self._sign)):
            self.phase = Phase.CALLING
            return
        if not self.form.continues:
            yield from self._skip_newlines()
        markers = (closer, *(self._openers if self.form.calls else ()))
        while marker := (yield from cursor.until(markers, self._emit, trim=True, kept=markers[1:])):
            if marker == closer:
                cursor.advance(len(closer))
                self._leave(Phase.AFTER_THOUGHT)
                return
            if (yield from self._ends_in_calls()):
                return
            self._emit(cursor.advance(cursor.text.index(marker) + len(marker)))

    def _ends_in_calls(self) -> Reading[bool]:
        """Whether the reply ends with valid calls from here. Anything else in a thought is a mention."""
        cursor, closer, grammar = self._cursor, self._reasoning.closer, self.form.grammar
        assert grammar
        if not (yield from cursor.sees(self._sign)):
            return False
        opened = self._reasoning.opener * (self.form.phase is Phase.MAY_THINK)
        position, done = (
            read(grammar._table, Position(), (opened + closer).encode()),
            len(cursor.text) - len(cursor.text.lstrip()),
        )
        self.phase = Phase.CALLING
        while position is not None and closer not in cursor.text[max(done - len(closer), 0) :]:
            position, done = read(grammar._table, position, cursor.text[done:].encode()), len(cursor.text)
            if position is not None and cursor.ended:
                if step(grammar._table, position, END) is not None:
                    return True
                break
            if position is not None:
                yield
        self.phase = Phase.THINKING
        return False

    def _read_answer(self) -> Reading[None]:
        cursor, format = self._cursor, self.form.format
        closers = (*self._reasoning.answer_closers, *([format.joint] if format and format.joint else ()))
        doubtful = self._openers if self.form.calls and format and format.is_tentative else ()
        while marker := (
            yield from cursor.until(closers + self._openers, self._emit, trim=True, kept=doubtful)
        ):
            if marker not in self._openers:
                yield from cursor.skip(either(*closers))
                self._leave(Phase.AFTER_THOUGHT)
                return
            if not doubtful or (yield from cursor.sees(self._sign)):
                self.phase = Phase.CALLING
                return
            self._emit(cursor.advance(cursor.text.index(marker) + len(marker)))

    def _read_value(self) -> Reading[None]:
        """An answer under a schema, in which markers are text. Only a closer that ends it is not."""
        cursor, closers = self._cursor, self._reasoning.answer_closers
        if (yield from cursor.sees(self._sign)):
            self.phase = Phase.CALLING
            return
        while (yield from cursor.until(closers, self._emit)):
            rest = yield from cursor.fill(max(map(len, closers)) + 1)
            if rest in closers:
                cursor.advance(len(rest))
            else:
                self._emit(cursor.advance(1))

    def _read_calls(self) -> Reading[None]:
        assert self._calls
        while (yield from self._cursor.fill(1))[:1].isspace():
            self._cursor.advance(1)
        yield from self._calls.read(self._cursor)

    def _read_unprompted(self) -> Reading[None]:
        """No grammar holds these, so any name and arguments pass. If one has no name, all of it is text."""
        assert self._calls
        assert self.form.format
        yield from self._cursor.look_for(_NEVER)
        text = self._cursor.text
        if parsed := parse_reply(text, CALL_MARK, "".join, spelt(self.form.format.after_name)):
            for call in parsed["tool_calls"]:
                self._calls.add(**call["function"])
        else:
            self._pieces[Phase.ANSWERING].append(text.replace(CALL_MARK, ""))

    def _skip_newlines(self) -> Reading[None]:
        while (yield from self._cursor.fill(1)).startswith("\n"):
            self._cursor.advance(1)

    def _emit(self, text: str) -> None:
        if text:
            self._pieces[self.phase].append(self._joints.get(self.phase, "") + text)
            self._joints[self.phase] = ""

    def _leave(self, phase: Phase) -> None:
        """A blank line will part this text from more of its kind."""
        if self.phase in self._joints:
            self._joints[self.phase] = "\n\n"
        self.phase = phase
