"""Renders probes, and finds which messages a template shows and in what form it takes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Literal

from jaxir.pacing import cached_property
from jaxir.text.json_text import dumps
from jaxir.text.sandbox import TemplateError

Json = dict[str, Any]

QUESTION, ANSWER, THOUGHT = "Qzquestion", "Qzanswer", "Qzthought"
NAMES, IDS = ("qzfirst", "qzsecond"), ("qzidfirst", "qzidother")
KEY, OTHER_KEY, VALUE = "qzkeya", "qzkeyb", "Qzvalue"
ASKED = {"role": "user", "content": QUESTION}
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", "thought")

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Text."} for key in (KEY, OTHER_KEY)},
    "required": [KEY],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


@dataclass(frozen=True)
class Dialect:
    """The form in which a template takes a message with calls."""

    no_content: Literal[""] | None = ""
    arguments_as_text: bool = False
    ids: Literal["any", "short", "named"] = "short"
    """Short ones are nine letters or digits, as Mistral's. Named ones are `functions.NAME:N`, as Kimi's."""

    def message(self, calls: Sequence[tuple[str, str, Any]], content: str = "") -> Json:
        """From each call's id, name and arguments."""
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": self.arguments(arguments)}}
            for id, name, arguments in calls
        ]
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": listed}

    def arguments(self, given: Any) -> Any:
        return dumps(given) if self.arguments_as_text and not isinstance(given, str) else given


def with_thought(message: Json, thought: str, carrier: str) -> Json:
    """`carrier` is the name of a field, or "parts" or "blocks" for a thought that is part of the content."""
    text = message["content"] or ""
    if carrier == "parts":
        parts = [{"type": "thinking", "thinking": thought}, *[{"type": "text", "text": text}] * bool(text)]
        return {**message, "content": parts} if thought else message
    if carrier == "blocks":
        blocks = [{"type": "thoughts", "text": thought}, {"type": "response", "text": text}]
        return {**message, "content": {"blocks": [block for block in blocks if block["text"]]}}
    return {**message, carrier: thought}


class Prober:
    """Each question is put to the template when it is first asked, and only once."""

    def __init__(self, source: str, render: Callable[[Json], str]) -> None:
        self.source, self._render = source, render
        self.shows = lru_cache(maxsize=64)(self._shows)

    def render(self, messages: Sequence[Json], **variables: Any) -> str:
        """The template's text, or nothing where it fails."""
        if self.needs_thoughts:
            blank = {THOUGHT_FIELDS[0]: ""}
            messages = [blank | each if each["role"] == "assistant" else each for each in messages]
        return self._try(messages, **{"tools": self._usual_tools, **variables})

    def after_question(self, *replies: Json, **variables: Any) -> str:
        """The text that follows a question, with thinking switched on."""
        switches = {"enable_thinking": True, "thinking": True, "add_generation_prompt": not replies}
        _, found, rest = self.render([ASKED, *replies], **switches | variables).rpartition(QUESTION)
        return rest if found else ""

    @cached_property
    def needs_thoughts(self) -> bool:
        """Whether it refuses a reply that has no field for reasoning."""
        reply, tools = {"role": "assistant", "content": ANSWER}, self._usual_tools
        if self._try([ASKED, reply], tools=tools):
            return False
        return bool(self._try([ASKED, reply | {THOUGHT_FIELDS[0]: ""}], tools=tools))

    @cached_property
    def lists_tools(self) -> bool:
        return NAMES[1] in self.render([ASKED], tools=TOOLS)

    @cached_property
    def needs_full_tools(self) -> bool:
        """Whether it fails on a tool without a description or parameters."""
        bare = [
            {"name": NAMES[0]},
            {"name": NAMES[1], "parameters": {"properties": {KEY: {"type": "string"}}}},
        ]
        return not self.render([ASKED], tools=[{"type": "function", "function": each} for each in bare])

    @cached_property
    def dialect(self) -> Dialect | None:
        """None if it writes no calls."""

        def written(dialect: Dialect, id: str = IDS[0]) -> str:
            text = self.after_question(dialect.message([(id, NAMES[0], {KEY: VALUE})]), tools=TOOLS)
            return text if VALUE in text else ""

        dialects = [Dialect(*each) for each in product(("", None), (False, True))]
        texts = {dialect: text for dialect in dialects if (text := written(dialect))}
        if not texts:
            return None
        as_python = repr({KEY: VALUE})  # what is left of an object where text was expected
        if not (objects := [d for d in texts if not d.arguments_as_text and as_python not in texts[d]]):
            objects = [each for each in texts if each.arguments_as_text]
        dialect = min(objects or texts, key=lambda each: len(texts[each]))
        if NAMES[0] not in texts[dialect]:
            return replace(dialect, ids="named")
        return replace(dialect, ids="any") if written(dialect, "call_0") else dialect

    @cached_property
    def takes_cut_arguments(self) -> bool:
        """Whether it writes arguments that are given as text just as they are."""
        cut = f'{{"{KEY}": "{VALUE}'
        return cut in self.after_question(self.calling(cut), tools=TOOLS)

    @cached_property
    def takes_many_calls(self) -> bool:
        return NAMES[1] in self.after_question(self.calling({KEY: VALUE}, {KEY: VALUE}), tools=TOOLS)

    @cached_property
    def carrier(self) -> str | None:
        """Where it looks for a reply's reasoning, as `with_thought` takes it."""
        signs = {**{field: field for field in THOUGHT_FIELDS}, "parts": "thinking", "blocks": "thoughts"}
        carriers = [carrier for carrier, sign in signs.items() if sign in self.source]
        return next((each for each in carriers if self.thinking(each)), None)

    @cached_property
    def takes_thought_beside_text(self) -> bool:
        """In a message with calls."""
        replies = (self.calling({KEY: VALUE}, content=text) for text in ("", ANSWER))
        alone, beside = (
            self.after_question(with_thought(each, THOUGHT, self.carrier or ""), tools=TOOLS)
            for each in replies
        )
        return bool(beside) and (THOUGHT in beside or THOUGHT not in alone)

    def thinking(self, carrier: str) -> str:
        """A reply that thinks before it answers, or else before it calls, if it shows either."""
        text = self.after_question(with_thought({"role": "assistant", "content": ANSWER}, THOUGHT, carrier))
        if THOUGHT not in text and self.dialect:
            text = self.after_question(
                with_thought(self.calling({KEY: VALUE}), THOUGHT, carrier), tools=TOOLS
            )
        return text if THOUGHT in text and repr(THOUGHT) not in text and dumps(THOUGHT) not in text else ""

    def calling(self, *arguments: Mapping[str, Any] | str, content: str = "") -> Json:
        """A reply with one or two calls."""
        dialect = self.dialect or Dialect()
        ids = [f"functions.{name}:{n}" for n, name in enumerate(NAMES)] if dialect.ids == "named" else IDS
        return dialect.message(list(zip(ids, NAMES, arguments, strict=False)), content)

    def loses(self, roles: str) -> bool:
        """Whether it refuses such a conversation, or leaves out a part.

        Besides roles, the words may be "call", "text+call" and "empty", for those kinds of reply.
        """
        return not self.shows(roles) and self.shows("user")

    def _shows(self, roles: str) -> bool:
        messages, expected, call = list[Json](), list[str](), self.calling({}) if "call" in roles else None
        for n, role in enumerate(roles.split()):
            text, value = f"Qz{n}text", f"Qz{n}value"
            expected += {"call": [value], "text+call": [text, value], "empty": []}.get(role, [text])
            if role in ("call", "text+call"):
                messages.append(self.calling({KEY: value}, content=text * (role != "call")))
            elif role == "tool":
                id = call["tool_calls"][0]["id"] if call else IDS[0]
                messages.append({"role": role, "content": text, "tool_call_id": id, "name": NAMES[0]})
            else:
                messages.append(
                    {"role": "assistant", "content": ""}
                    if role == "empty"
                    else {"role": role, "content": text}
                )
        rendered = self.render(messages, **{"tools": TOOLS} if call else {})
        return all(each in rendered for each in expected)

    @cached_property
    def _usual_tools(self) -> list[Json] | None:
        """A template that is only for tools fails without any."""
        return TOOLS if not self._try([ASKED]) and self._try([ASKED], tools=TOOLS) else None

    def _try(self, messages: Sequence[Json], **variables: Any) -> str:
        try:
            return self._render({"messages": messages, "add_generation_prompt": True, **variables})
        except TemplateError:
            return ""
