"""Finds the format of a template's calls, from the text around those of a probe."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any

from jaxir.text import tool_formats
from jaxir.text.arguments import Braces, Elements
from jaxir.text.cursor import Cursor, MisreadError
from jaxir.text.layout import GAP, NAME, Layout, Run, either
from jaxir.text.probing.markers import MARKER, common_end, common_start, lexemes, starts
from jaxir.text.probing.prober import ANSWER, ASKED, IDS, KEY, NAMES, OTHER_KEY, TOOLS, VALUE, Prober
from jaxir.text.probing.thoughts import Turn, after_thought
from jaxir.text.reasoning import HARMONY_CHANNELS
from jaxir.text.tool_calls import CallReader, Calls
from jaxir.text.tool_formats import ToolFormat

_ID = "\1"
_ANY_ID, _INDEX = Run("[A-Za-z0-9_:.-]", 64, "call00000"), Run("[0-9]", 6, "0")
_OPTIONAL_ID = re.compile(rf'(, ?"\w+": ?"{_ID}"|\[\w+\]{_ID})')
_OBJECT = re.compile(rf"""\{{\s*(?:"{KEY}"|'{KEY}'|{KEY}):\s*(\S{{1,16}}?){VALUE}\1\s*\}}""")
_LONGEST_ENDING = 12
_NUMBER = 7193
_OTHER_VALUES = (_NUMBER + 0.5, True, None, [_NUMBER], {OTHER_KEY: _NUMBER})
_AWKWARD = 'Qz <&> "é"\n\\z'


class _UnknownError(Exception):
    """The template wrote something that no format here describes."""


def find_format(prober: Prober, turn: Turn, end_markers: Collection[str]) -> ToolFormat | None:
    """None if it is not understood. `end_markers` are the texts of the tokens that end a reply."""
    if turn.reasoning == HARMONY_CHANNELS:
        return tool_formats.harmony(several=bool(prober.dialect) and prober.takes_many_calls)
    if not prober.dialect:
        if re.search("tool_calls|function_call", re.sub(r"(?s)\{#.*?#\}", "", prober.source)):
            return None
        return tool_formats.described(prober.source, prober.render([ASKED], tools=TOOLS) * prober.lists_tools)
    try:
        return tool_formats.with_variants(_Probe(prober, turn, end_markers).format())
    except (_UnknownError, MisreadError):
        return None


class _Probe:
    def __init__(self, prober: Prober, turn: Turn, end_markers: Collection[str]) -> None:
        self._prober, self._turn, self._reasoning = prober, turn, turn.reasoning
        self._end = re.compile("|".join(map(re.escape, sorted(end_markers, key=len, reverse=True))) or "(?!)")

    def format(self) -> ToolFormat:
        head, rest = _cut(self._written({KEY: VALUE}), NAME)
        opener = self._opener(head)
        after_name, arguments, after = self._arguments(rest)
        call = NAME + rest.removesuffix(after)
        closer, between, lasts = self._without_ending(after)[0], None, [after]
        if self._prober.takes_many_calls:
            joint, last = _cut(_cut(self._written({KEY: VALUE}, {KEY: VALUE}), call)[1], NAME)
            closer = common_start(closer, joint).rstrip()
            between = _between(joint[len(closer) :], opener)
            lasts.append(last[len(call) - len(NAME) :])
        tail = either(*(self._tail(each[len(closer) :]) for each in reversed(lasts)))
        if isinstance(arguments, Elements):
            empty = _cut(self._written({}), NAME + after_name)[1].removesuffix(after[len(closer) :])
            if not closer.strip() or NAME in closer or _ID in closer:
                raise _UnknownError
            ends = [closer, empty] if empty.strip() and closer.endswith(empty.strip()) else [closer]
            arguments, closer = replace(arguments, ends=tuple(dict.fromkeys(ends))), ""
        elif _ID not in closer:
            closer = self._later_id(call) + closer
        format = ToolFormat(
            openers=(opener,) if opener else (),
            before_name=_layout(head[len(opener) :]),
            after_name=_layout(after_name),
            closer=_layout(closer),
            between=between,
            arguments=arguments,
            tail=tail,
            joint="" if opener else self._joint(head),
        )
        self._check(format)
        return format

    def _tail(self, text: str) -> Layout:
        """What follows the last call. The reply may end anywhere in what ends every turn."""
        last, ending = self._without_ending(text)
        if not ending and (found := list(MARKER.finditer(last))):  # which may be an end token unknown here
            last, ending = last[: found[-1].start()], last[found[-1].start() :]
        return _layout(last), either("", *accumulate(lexemes(ending)[:_LONGEST_ENDING]))

    def _later_id(self, call: str) -> str:
        """An id that the template puts after a call's arguments only once the call is answered."""
        result = {"role": "tool", "content": ANSWER, "tool_call_id": IDS[0], "name": NAMES[0]}
        text = self._prober.after_question(self._prober.calling({KEY: VALUE}), result, tools=TOOLS)
        found = _OPTIONAL_ID.match(_with_stand_ins(text).partition(call)[2])
        return found[0] if found else ""

    def _written(self, *arguments: Mapping[str, Any], content: str = "") -> str:
        """The calls from their first marker on, with stand-ins for their names and ids."""
        return _with_stand_ins(self._reply(*arguments, content=content))

    def _reply(self, *arguments: Mapping[str, Any], content: str = "") -> str:
        text = self._prober.after_question(self._prober.calling(*arguments, content=content), tools=TOOLS)
        if not text.startswith(header := self._turn.header.rstrip()):
            raise _UnknownError
        if content:
            return text
        start, name, rest = text[len(header) :].partition(NAMES[0])
        start = after_thought(start, self._reasoning).lstrip()
        for opener in self._reasoning.answer_openers:  # an empty answer
            if start.startswith(opener):
                start = start[len(opener) + len(common_start(start[len(opener) :], self._turn.ending)) :]
        if self._reasoning.opener:
            start = start.removeprefix(self._reasoning.opener)
        return start.lstrip() + name + rest

    def _without_ending(self, text: str) -> tuple[str, str]:
        """Split the end of the last call from what ends any turn, which is cut after its end token."""
        plain = self._turn.ending
        shared = common_end(text.rstrip(), plain.rstrip())
        size = (
            len(text.rstrip()) - len(shared)
            if MARKER.search(shared) or shared == plain.strip()
            else len(text)
        )
        if found := self._end.search(text):
            size, text = min(size, found.start()), text[: found.end()]
        size = len(text[:size].rstrip())
        return text[:size], text[size:]

    def _arguments(self, rest: str) -> tuple[str, Braces | Elements, str]:
        """Split what follows a name into the text before the arguments, their notation, and the rest."""
        if found := _OBJECT.search(rest):
            braces = Braces("" if found[1] in "\"'" else found[1], found[1] == "'", indented="\n" in found[0])
            return rest[: found.start()], braces, rest[found.end() :]
        before, middle, end = self._around(VALUE, VALUE)
        _, value_middle, value_end = self._around(_NUMBER, str(_NUMBER))
        joint = _cut(_cut(self._written({KEY: _NUMBER, OTHER_KEY: VALUE}), str(_NUMBER))[1], OTHER_KEY)[0]
        shared = common_start(joint, value_end)
        closer = max(starts(shared), key=len, default=shared.rstrip())
        if is_quoted := middle in (value_middle + '"', value_middle + "'"):
            closer = ""  # a value ends by itself, and what follows belongs to the separator or the end
        after, joint = value_end[len(closer) :], joint[len(closer) :]
        opener = common_end(before, joint)
        middles, texts, careless_quote = [value_middle], [], ""
        if is_quoted:
            careless_quote = middle[-1] * (_AWKWARD in self._written({KEY: _AWKWARD}))
        else:
            for _, text_middle, text_end in ((before, middle, end), self._around(_AWKWARD, _AWKWARD)):
                texts.append((text_middle, text_end.removesuffix(after)))
        if not value_middle or KEY in value_end or not all(closer and each for _, each in texts):
            raise _UnknownError
        if texts and middle != value_middle:  # it names each value's type
            last = lexemes(value_middle)[-1]
            for written in (self._written({KEY: each}).partition(KEY)[2] for each in _OTHER_VALUES):
                middles += [written[: written.index(last) + len(last)]] if last in written else []
        elements = Elements(
            opener=opener,
            separator=joint.removesuffix(opener),
            middles=tuple(dict.fromkeys(middles)),
            closer=closer,
            ends=(),
            texts=tuple(dict.fromkeys(texts)),
            careless_quote=careless_quote,
        )
        return before.removesuffix(opener), elements, after

    def _around(self, value: Any, spelling: str) -> tuple[str, str, str]:
        """In a call with one argument: what stands before its key, before its value, and after."""
        before, rest = _cut(_cut(self._written({KEY: value}), NAME)[1], KEY)
        return before, *_cut(rest, spelling)

    def _opener(self, head: str) -> str:
        """The shortest start of a call that other replies lack. Nothing, if only its place tells a call."""
        reasoning, fixed = self._reasoning, "".join(takewhile(_is_fixed, lexemes(head)))
        others = "".join((reasoning.opener, reasoning.closer, *reasoning.answer_openers, self._turn.ending))
        candidates = starts(fixed) if MARKER.match(fixed) else [fixed] * fixed.startswith("<")
        if opener := next((each for each in candidates if each not in others), ""):
            return opener
        if not reasoning.answer_openers and not fixed:
            raise _UnknownError
        return "" if reasoning.answer_openers else fixed

    def _joint(self, head: str) -> str:
        """What stands between an answer and a call, where each part of a reply has a header."""
        _, shown, rest = self._written({KEY: VALUE}, content=ANSWER).partition(ANSWER)
        return (rest.partition(NAME)[0].removesuffix(head).strip() if shown else "") or self._reasoning.closer

    def _check(self, format: ToolFormat) -> None:
        """Read back calls that are unlike those from which the format came."""
        kinds = {"b": "string", "c": "integer", "d": "boolean", "e": "array", "f": "object", "a": "string"}
        first = {"b": _AWKWARD, "c": -3, "d": False, "e": [1.5, "x y"], "f": {"g": {"h": "i"}}, "a": "12"}
        given: list[dict[str, Any]] = [first, {"c": 0}] if format.between is not None else [first]
        schema = {"properties": {key: {"type": kind} for key, kind in kinds.items()}}
        tools = [{"function": {"name": name, "parameters": schema}} for name in NAMES]
        reader = CallReader(Calls(format, tools, parallel=True), str)
        next(reader.read(Cursor(self._reply(*map(format.escaped, given)), ended=True)), None)
        if [json.loads(call["function"]["arguments"]) for call in reader.calls] != given:
            raise _UnknownError


def _with_stand_ins(text: str) -> str:
    for word in (*NAMES, *IDS):
        text = text.replace(word, NAME if word in NAMES else _ID)
    return text


def _between(text: str, opener: str) -> Layout:
    """Before another opener, a model may put other white space than its template does."""
    if not opener or not (rest := text.lstrip()).startswith(opener):
        return _layout(text)
    return either(text.removesuffix(rest), GAP), _layout(rest)


def _is_fixed(lexeme: str) -> bool:
    return lexeme != _ID and not lexeme.isdecimal()


def _cut(text: str, at: str) -> tuple[str, str]:
    before, found, after = text.partition(at)
    if not found:
        raise _UnknownError
    return before, after


def _layout(text: str) -> Layout:
    """A model makes up its own ids and indices, and may leave out an id that has a label."""
    parts: list[Layout] = []
    for n, piece in enumerate(_OPTIONAL_ID.split(text)):
        inner: list[Layout] = []
        for lexeme in lexemes(piece):
            part = _ANY_ID if lexeme == _ID else _INDEX if lexeme.isdecimal() else lexeme
            if isinstance(part, str) and inner and isinstance(last := inner[-1], str):
                inner[-1] = last + part
            else:
                inner.append(part)
        parts += [either("", tuple(inner))] if n % 2 else inner
    return parts[0] if len(parts) == 1 else tuple(parts)
