"""Turns a conversation into the ids of a prompt, and says in what format the reply will come."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from jaxir.errors import ContextError, JaxirError
from jaxir.pacing import cached_property
from jaxir.text import sandbox, tool_formats
from jaxir.text.conversation import render_chat
from jaxir.text.jinja_format import JinjaFormat
from jaxir.text.lengths import refuse_long
from jaxir.text.messages import IMAGE, IMAGE_MARKER, in_parts, plain_messages, with_arguments, with_images
from jaxir.text.quoting import Quoting
from jaxir.text.reasoning import THINK_TAGS, Reasoning
from jaxir.text.record import Record
from jaxir.text.resolution import RECORD_KEY, resolve_record
from jaxir.text.state_tokens import StateTokens
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.tool_formats import Json, ToolFormat
from jaxir.text.vocabulary import END_MARKERS, Markers, check_text

JINJA_KEY = "tokenizer.chat_template"
SWITCHES = ("add_generation_prompt", "enable_thinking", "thinking")
_CONTINUED = "Qzcontinued"  # follows the text of a message that is to be left open
_LONGEST_SETTING = 64
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_RWKV_NAME = "rwkv-world"  # older files have this name in place of a template
_RWKV_TEMPLATE = (
    "{{ bos_token }}"
    "{% for each in messages %}{{ each.role | capitalize }}: {{ each.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatTemplate:
    """A model's chat format: the IR's template record if it has one, or else its Jinja template.

    One that is missing or broken is an error only when it is used.
    """

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer._vocabulary
        self._probed = lru_cache(maxsize=16)(self._probe)
        self.available = RECORD_KEY in metadata or bool(self._jinja() or self._record)

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a reply: the tokenizer's, and the markers that open another turn."""
        markers = map(self._vocabulary.marker_id, self._record.stops if self._record else ())
        return self._tokenizer.end_ids.union(token for token in markers if token is not None)

    @property
    def stops(self) -> tuple[str, ...]:
        """The strings that end a reply and are not a token of their own."""
        if not self._record:  # RWKV's turns are plain text
            return ("\n\nUser:",) if self._vocabulary.model == "rwkv" else ()
        stops = self._record.stops
        return tuple(stop for stop in stops if self._vocabulary.marker_id(stop) is None)

    @property
    def call_id(self) -> int | None:
        """The token that opens a call under a record with tools."""
        has_tools = self._record and self._record.has_tools
        return self._vocabulary.marker_id(self.tool_format().openers[0]) if has_tools else None

    def reasoning(self, /, **variables: Any) -> Reasoning:
        """How a reply sets its reasoning and its answer apart, under these variables of the template."""
        if self._record:
            return THINK_TAGS if self._record.strips_thinking else Reasoning()
        found = self._format(variables).turn.reasoning
        has_tags = None not in map(self._vocabulary.marker_id, (THINK_TAGS.opener, THINK_TAGS.closer))
        return (
            THINK_TAGS if has_tags and found == Reasoning() else found
        )  # some templates do not mention them

    def tool_format(self, /, **variables: Any) -> ToolFormat:
        if record := self._record:
            return (
                tool_formats.of_record(record.markup["tool_call"])
                if record.has_tools
                else tool_formats.HERMES
            )
        if not (format := self._format(variables | {"tools": []}).tool_format):
            raise JaxirError("the chat template has tool calls in a format that is not supported")
        return format

    def wants_short_ids(self, /, **variables: Any) -> bool:
        """Whether a call's id has to be nine letters or digits."""
        return not self._record and self._format(variables).wants_short_ids

    def effort(self, effort: str, /, **variables: Any) -> Json:
        """The variables that ask for a reasoning effort."""
        if effort != "none":
            return {"reasoning_effort": effort, "enable_thinking": True, "thinking": True}
        return {"enable_thinking": False} if self._record else self._format(variables).thinking_off

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        images: Sequence[str] = (),
        ctx: float = math.inf,
        continues: bool = False,
        /,
        **variables: Any,
    ) -> list[int]:
        """The prompt that asks for the next reply. Variables, such as `tools`, go to the template.

        `images` has the text that stands for each image in the messages. A prompt far past `ctx` is refused.
        With `continues`, the prompt ends with the text of the last message.
        """
        if isinstance(messages, list | tuple) and len(messages) > ctx:
            raise ContextError(f"there are {len(messages):,} messages, but the context holds {ctx:,} tokens")
        plain = plain_messages(messages, with_images=bool(images))
        if continues:
            if plain[-1]["role"] != "assistant" or plain[-1].get("tool_calls"):
                raise JaxirError("only an assistant's message without tool calls can be continued")
            plain[-1]["content"] += _CONTINUED
            variables["add_generation_prompt"] = False
        variables = {"add_generation_prompt": True, **variables}
        jinja = self._jinja(tools=variables.get("tools") is not None)
        try:
            as_text = bool(self._record and self._record.has_tools)
            plain = [with_arguments(each, as_text, f"messages[{n}]") for n, each in enumerate(plain)]
            given = json.dumps([plain, variables], ensure_ascii=False)
            quoting = Quoting(self._quotable, context=f"{given}{jinja}{self._record}")
            plain, hidden = quoting.hide(plain), quoting.hide(variables)
        except (TypeError, ValueError, RecursionError) as error:
            raise JaxirError(f"messages and template variables must be JSON values: {error}") from None
        check_text(given.replace(IMAGE, "") if images else given, "the conversation")
        if images and not self._takes_images(jinja):
            raise JaxirError("the model's chat template has no place for an image")
        if self._record:
            text = self._render_record(self._record, plain, hidden)
        else:  # after the quoting, since fitting may write markers of its own
            text = self._render(jinja, hidden | self._format(variables).fit(plain, hidden.get("tools")))
            if not text:
                raise JaxirError("the chat template gave no text for these messages")
        if continues:
            text, found, _ = text.rpartition(_CONTINUED)
            if not found:
                raise JaxirError("the chat template leaves out the last message, so it cannot be continued")
        text = with_images(text, images)
        refuse_long(self._tokenizer, quoting.restore(text), ctx)
        parts = self._vocabulary.controls.split(text)
        ids = self._tokenizer._encode_parts(
            quoting.restore(part) if isinstance(part, str) else part for part in parts
        )
        return StateTokens(self._metadata, self._tokenizer).insert(ids)

    @cached_property
    def _record(self) -> Record | None:
        return resolve_record(self._metadata, self._vocabulary, has_jinja=bool(self._jinja()))

    @cached_property
    def _quotable(self) -> Markers:
        """The control markers that a message may hold, as plain text. A record refuses those it reserves."""
        reserved = self._record.reserved if self._record else ()
        return Markers({text: n for text, n in self._vocabulary.controls.ids.items() if text not in reserved})

    def _jinja(self, tools: bool = False) -> str:
        keys = [f"{JINJA_KEY}.tool_use", JINJA_KEY] if tools else [JINJA_KEY]
        source = next((found for key in keys if isinstance(found := self._metadata.get(key), str)), "")
        is_rwkv = source == _RWKV_NAME or (not source and self._vocabulary.model == "rwkv")
        return _RWKV_TEMPLATE if is_rwkv else source

    def _takes_images(self, jinja: str) -> bool:
        return not self._record and IMAGE_MARKER in jinja and IMAGE_MARKER in self._vocabulary.controls.ids

    def _format(self, variables: Json) -> JinjaFormat:
        """A caller's settings may choose among a template's formats, so probes have them too."""
        if not (jinja := self._jinja(tools=variables.get("tools") is not None)):
            raise JaxirError(f"the model has no chat template ({JINJA_KEY}); give it a plain prompt instead")
        settings = (
            (name, value)
            for name, value in sorted(variables.items())
            if isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_SETTING
            if name in jinja and not _is_about_thinking(name)
        )
        return self._probed(jinja, tuple(settings))

    def _probe(self, jinja: str, settings: tuple[tuple[str, Any], ...]) -> JinjaFormat:
        ends = {*END_MARKERS, *(self._vocabulary.tokens[token] for token in self._tokenizer.end_ids)}
        return JinjaFormat(jinja, lambda probe: self._render(jinja, dict(settings) | probe), ends - {""})

    def _render(self, jinja: str, variables: Json) -> str:
        if self._takes_images(jinja):
            variables = variables | {"messages": list(map(in_parts, variables["messages"]))}
        ids = {variable: self._vocabulary.token_id(role) for variable, role in _TOKEN_VARIABLES.items()}
        tokens = {variable: self._vocabulary.tokens[n] for variable, n in ids.items() if n is not None}
        text = sandbox.render(jinja, {"tools": None, "documents": None, **tokens, **variables})
        check_text(text, "the chat template's output")
        return text

    def _render_record(self, record: Record, messages: list[Json], variables: Json) -> str:
        return render_chat(
            record,
            [each | {"role": "system"} if each["role"] == "developer" else each for each in messages],
            variables["add_generation_prompt"],
            thinking=variables.get("thinking", variables.get("enable_thinking")),
            tools=variables.get("tools"),
        )


def _is_about_thinking(name: str) -> bool:
    """Probes set such variables themselves."""
    return name in SWITCHES or "think" in name or "reason" in name
