"""Turns a conversation, with its tools, schema and reasoning budget, into requests."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxir.api.pictures import place_pictures, read_pictures
from jaxir.api.prompts import Prompts
from jaxir.checks import as_flag, check_integer, shown
from jaxir.engine.options import Keywords, Options
from jaxir.engine.output import Output, Reply
from jaxir.engine.request import GenerateRequest
from jaxir.errors import JaxirError, SchemaError
from jaxir.host import check_not_forked
from jaxir.schema import Grammar
from jaxir.text import TextStream
from jaxir.text.reasoning import THINK_TAGS, Reasoning
from jaxir.text.reply_reader import Phase
from jaxir.text.tool_calls import CALL_MARK, Calls, UnpromptedCalls, read_tools
from jaxir.text.tool_formats import Json, ToolFormat

Messages = Sequence[Mapping[str, Any]]

_SWITCHES = ("add_generation_prompt", "enable_thinking", "thinking")


class ChatKeywords(Keywords, total=False):
    """What `chat` accepts besides the keywords of `generate`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_budget: int | None
    template: Mapping[str, Any] | None


def chat_requests(
    prompts: Prompts,
    messages: Messages,
    streaming: bool,
    count: int = 1,
    shorten: Callable[[list[int]], list[int]] | None = None,
    /,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool = False,
    reasoning_budget: int | None = None,
    template: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> list[GenerateRequest]:
    check_not_forked()
    options = Options.parse(keywords, prompts.model)
    chat, tokenizer = prompts.model.lexicon.template, prompts.model.lexicon.tokenizer
    if reasoning_budget is not None:
        check_integer("reasoning_budget", reasoning_budget, 0)
    parallel, variables = as_flag("parallel_tool_calls", parallel_tool_calls), template_variables(template)
    if variables.get("tools") is not None:
        raise JaxirError("give tools beside the messages, not among the chat template's variables")
    offered = read_tools(() if tools is None else tools)
    callable_tools, required = _choose(offered, tool_choice)
    if callable_tools and options.schema:
        raise JaxirError('a reply can have a schema or call tools, not both; set tool_choice="none"')

    variables["tools"] = offered if callable_tools else None
    pictures = read_pictures(prompts, messages)
    ctx = math.inf if shorten else prompts.engine.ctx
    encoded = chat.encode(messages, [picture.text for picture in pictures], ctx, **variables)
    ids = (shorten or list)(prompts.ids(encoded, "the encoded conversation"))
    inserts = place_pictures(prompts, pictures, ids)
    prompt_end = tokenizer.decode([each for each in ids[-32:] if each < len(tokenizer)])
    phase = chat.reasoning.first_phase(prompt_end) if chat.reasoning else Phase.ANSWERING
    reasoning = chat.reasoning or THINK_TAGS
    calls, grammar, marks = None, options.schema, {}
    if callable_tools:
        calls = Calls(chat.tool_format, callable_tools, parallel)
        grammar = _tool_grammar(
            reasoning, phase, calls.format, json.dumps(callable_tools), required, parallel
        )
    elif grammar and phase is not Phase.ANSWERING:
        grammar = _thinking_grammar(reasoning, phase, grammar)
    elif not grammar and not offered and chat.call_id is not None:
        calls, marks = UnpromptedCalls(chat.tool_format), {chat.call_id: CALL_MARK}

    options = replace(options, stop=options.stop + chat.stops, schema=grammar)
    closing = "" if reasoning_budget is None else reasoning.forced_end(may_call=bool(calls))

    def request(options: Options) -> GenerateRequest:
        text = TextStream(
            tokenizer,
            special=bool(callable_tools) or phase is not Phase.ANSWERING,
            verbatim=bool(grammar) and not calls,
            marks=marks,
        )
        reader = reasoning.reader(phase, calls, required)
        reply = Reply(reader, reasoning_budget, tokenizer.encode(closing, special=True))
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
    switches = {name: variables[name] for name in _SWITCHES if variables.get(name) is not None}
    return {**variables, **{name: as_flag(name, value) for name, value in switches.items()}}


def _choose(tools: list[Json], tool_choice: Any) -> tuple[list[Json], bool]:
    """The tools that may be called, and whether one must be."""
    if not isinstance(tool_choice, str | Mapping | None):
        raise JaxirError(
            f"tool_choice must be text, or an object that names a tool, not {shown(tool_choice)}"
        )
    if tool_choice in (None, "auto", "none"):
        return [] if tool_choice == "none" else tools, False
    if tool_choice == "required":
        if not tools:
            raise JaxirError('tool_choice is "required", but there are no tools')
        return tools, True
    function = tool_choice.get("function", tool_choice) if isinstance(tool_choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else tool_choice
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise JaxirError(
            f'tool_choice must be "auto", "required", "none" or one of the tools, not {shown(name)}'
        )
    return named, True


@lru_cache(maxsize=32)
def _tool_grammar(
    reasoning: Reasoning, phase: Phase, format: ToolFormat, tools: str, required: bool, parallel: bool
) -> Grammar:
    listed = json.loads(tools)
    try:
        return Grammar(reasoning.with_calls(phase, Calls(format, listed, parallel), required))
    except SchemaError:
        for tool in listed:  # to name the one at fault
            try:
                Grammar(Calls(format, [tool], False).after_opener())
            except SchemaError as error:
                raise SchemaError(f"the tool {tool['function']['name']!r}: {error}") from None
        raise


@lru_cache(maxsize=32)
def _thinking_grammar(reasoning: Reasoning, phase: Phase, grammar: Grammar) -> Grammar:
    return Grammar(reasoning.before(phase, grammar._syntax), whitespace=grammar._whitespace)
