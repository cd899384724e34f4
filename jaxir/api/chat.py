"""Turns a conversation, with its tools, schema and reasoning budget, into requests."""

import hashlib
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from jaxir.api.pictures import place_pictures, read_pictures
from jaxir.api.prompts import Prompts
from jaxir.checks import as_flag, check_integer, shown
from jaxir.engine.options import Keywords, Options
from jaxir.engine.output import Output, Reply
from jaxir.engine.request import GenerateRequest
from jaxir.errors import JaxirError
from jaxir.host import check_not_forked
from jaxir.media.vision.pictures import Picture
from jaxir.text import TextStream
from jaxir.text.chat import SWITCHES
from jaxir.text.messages import plain_messages
from jaxir.text.reasoning import Phase
from jaxir.text.reply_grammar import ReplyForm
from jaxir.text.reply_reader import CALL_MARK, ReplyReader
from jaxir.text.tool_formats import Json
from jaxir.text.tools import choose_tools, read_tools

Messages = Sequence[Mapping[str, Any]]

_PROMPT_END = 128  # tokens, which hold the markers that a template writes last


class ChatKeywords(Keywords, total=False):
    """What `chat` accepts besides the keywords of `generate`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_budget: int | None
    reasoning_effort: str | None
    continue_final_message: bool
    template: Mapping[str, Any] | None


@dataclass(frozen=True)
class _Prompt:
    ids: list[int]
    pictures: list[Picture]
    variables: Json
    """That the template had."""
    form: ReplyForm
    """Of the reply, as far as the prompt settles it."""


def chat_prompt(prompts: Prompts, messages: Messages, /, **keywords: Any) -> list[int]:
    """The ids of a chat's prompt, however long. Keywords that do not bear on it are ignored."""
    return _prompt(prompts, messages, math.inf, keywords).ids


def chat_requests(
    prompts: Prompts,
    messages: Messages,
    streaming: bool,
    count: int = 1,
    shorten: Callable[[list[int]], list[int]] | None = None,
    /,
    **keywords: Any,
) -> list[GenerateRequest]:
    check_not_forked()
    own = ChatKeywords.__annotations__.keys() - Keywords.__annotations__.keys()
    options = Options.parse({name: keywords[name] for name in keywords.keys() - own}, prompts.model)
    chat, tokenizer = prompts.model.lexicon.template, prompts.model.lexicon.tokenizer
    if (budget := keywords.get("reasoning_budget")) is not None:
        check_integer("reasoning_budget", budget, 0)
    parallel = as_flag("parallel_tool_calls", keywords.get("parallel_tool_calls"))

    prompt = _prompt(prompts, messages, math.inf if shorten else prompts.engine.ctx, keywords)
    if keywords.get("reasoning_effort") == "none":  # in case the template has no switch
        budget = 0
    ids = (shorten or list)(prompt.ids)
    inserts = place_pictures(prompts, prompt.pictures, ids)
    form, marks = replace(prompt.form, schema=options.schema, parallel=parallel), {}
    if form.schema and form.continues:
        raise JaxirError(
            "a schema applies to a whole answer, so a message with text cannot be continued under one"
        )
    if form.schema and form.phase is Phase.AFTER_THOUGHT and not form.reasoning.answer_openers:
        form = replace(form, phase=Phase.ANSWERING)
    if not (form.schema or keywords.get("tools")) and chat.call_id is not None:
        form, marks = replace(form, format=chat.tool_format()), {chat.call_id: CALL_MARK}

    options = replace(options, stop=options.stop + chat.stops, schema=form.grammar)
    closing = "" if budget is None else form.reasoning.forced_end(may_call=bool(form.format))
    may_think = form.phase in (Phase.MAY_THINK, Phase.THINKING)
    has_markers = bool(form.calls or may_think or form.reasoning.answer_closers)
    short_ids = bool(form.calls) and chat.wants_short_ids(**prompt.variables)

    def request(options: Options) -> GenerateRequest:
        after = ids[-2:] if form.continues else ()
        text = TextStream(tokenizer, after, special=has_markers, verbatim=bool(form.schema), marks=marks)
        reader = ReplyReader(form, _call_ids(ids, options, short_ids, prompts.engine.entropy))
        reply = Reply(reader, budget, tokenizer.encode(closing, special=True), chat.stops)
        made = prompts.request_with(ids, options, Output(options, chat.end_ids, text, reply), streaming)
        made.inserts = inserts
        return made

    return list(map(request, options.draws(count)))


def template_variables(given: Any) -> Json:
    """What a caller passes to the chat template, checked."""
    variables = {} if given is None else given
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise JaxirError(f"template must map the chat template's variables to values, not {shown(given)}")
    if "messages" in variables:
        raise JaxirError("the chat template's variables cannot replace the messages")
    switches = {name: variables[name] for name in SWITCHES if variables.get(name) is not None}
    return {**variables, **{name: as_flag(name, value) for name, value in switches.items()}}


def _prompt(prompts: Prompts, messages: Messages, ctx: float, keywords: Mapping[str, Any]) -> _Prompt:
    chat, tokenizer = prompts.model.lexicon.template, prompts.model.lexicon.tokenizer
    variables = template_variables(keywords.get("template"))
    if variables.get("tools") is not None:
        raise JaxirError("give tools beside the messages, not among the chat template's variables")
    offered = read_tools(() if keywords.get("tools") is None else keywords["tools"])
    allowed, required = choose_tools(offered, keywords.get("tool_choice"))
    variables["tools"] = offered if allowed else None
    if (effort := keywords.get("reasoning_effort")) is not None:
        if not isinstance(effort, str):
            raise JaxirError(f'reasoning_effort must be text such as "low", not {shown(effort)}')
        implied = chat.effort(effort, **variables)
        if "enable_thinking" in variables:  # which is the same switch as this one
            implied = implied | {"thinking": variables["enable_thinking"]}
        variables = implied | variables
    continues = as_flag("continue_final_message", keywords.get("continue_final_message"))

    pictures = read_pictures(prompts, messages)
    encoded = chat.encode(messages, [picture.text for picture in pictures], ctx, continues, **variables)
    ids = prompts.ids(encoded, "the encoded conversation")
    reasoning = chat.reasoning(**variables)
    begun = plain_messages(messages[-1:], bool(pictures))[0]["content"] if continues else ""
    end = tokenizer.decode([each for each in ids[-_PROMPT_END:] if each < len(tokenizer)])
    phase = reasoning.continued_phase(begun, end) if begun else reasoning.first_phase(end)
    if effort == "none" and phase is Phase.THINKING and not begun:
        ending = reasoning.ending.removeprefix("\n" * end.endswith("\n"))
        ids, phase = ids + tokenizer.encode(ending, special=True), Phase.AFTER_THOUGHT
    format = chat.tool_format(**variables) if allowed else None
    form = ReplyForm(reasoning, phase, None, format, json.dumps(allowed), required, continues=bool(begun))
    return _Prompt(ids, pictures, variables, form)


def _call_ids(
    prompt: list[int], options: Options, short: bool, entropy: random.Random
) -> Callable[[int], str]:
    """Gives each call of a reply its id, which is the same only where the same reply is asked for again."""

    @cache
    def origin() -> str:
        is_random = options.seed is None and options.sampling["temperature"] > 0
        return f"{prompt} {entropy.getrandbits(128) if is_random else options.seed}"

    def call_id(index: int) -> str:
        digest = hashlib.sha256(f"{origin()} {index}".encode()).hexdigest()
        return digest[:9] if short else f"call_{digest[:24]}"

    return call_id
