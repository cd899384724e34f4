"""Turns a conversation, with its tools, schema and reasoning budget, into a request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxir.api.prompts import Prompts
from jaxir.engine.checks import check_integer
from jaxir.engine.options import Keywords, Options
from jaxir.engine.request import Reply, Request
from jaxir.errors import JaxirError, SchemaError
from jaxir.schema import Grammar, optional, sequence, until
from jaxir.text import TextStream
from jaxir.text.reply_reader import FORCED_END, Phase, ReplyReader, after_thinking, first_phase
from jaxir.text.tool_calls import Calls, read_tools
from jaxir.text.tool_formats import Json, ToolFormat

Messages = Sequence[Mapping[str, Any]]


class ChatKeywords(Keywords, total=False):
    """What `chat` accepts besides the keywords of `generate`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_budget: int | None
    template: Mapping[str, Any] | None


def chat_request(
    prompts: Prompts,
    messages: Messages,
    streaming: bool,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool = False,
    reasoning_budget: int | None = None,
    template: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Request:
    options = Options.parse(keywords, prompts.model)
    chat, tokenizer = prompts.model.lexicon.template, prompts.model.lexicon.tokenizer
    if reasoning_budget is not None:
        check_integer("reasoning_budget", reasoning_budget, 0)
    if not isinstance(template, Mapping | None):
        raise JaxirError(f"template must map the chat template's variables to values, not {template!r}")
    offered = read_tools(() if tools is None else tools)
    callable_tools, required = _choose(offered, tool_choice)
    if callable_tools and options.schema:
        raise JaxirError('a reply can have a schema or call tools, not both; set tool_choice="none"')

    variables = {**(template or {}), "tools": offered if callable_tools else None}
    ids = prompts.ids(chat.encode(messages, **variables), "the encoded conversation")
    phase = first_phase(chat.thinks, tokenizer.decode([each for each in ids[-16:] if each < len(tokenizer)]))
    calls, grammar = None, options.schema
    if callable_tools:
        calls = Calls(chat.tool_format, callable_tools, bool(parallel_tool_calls))
        grammar = _tool_grammar(
            calls.format, json.dumps(callable_tools), required, bool(parallel_tool_calls), phase
        )
    elif grammar and phase is not Phase.ANSWERING:
        grammar = _thinking_grammar(grammar, phase)

    options = replace(options, stop=options.stop + chat.stops, schema=grammar)
    has_markers = bool(calls) or phase is not Phase.ANSWERING
    text = TextStream(
        tokenizer, options.stop_strings, special=has_markers, verbatim=bool(grammar) and not calls
    )
    reader = ReplyReader(phase, calls, calls_in_thought=not required)
    reply = Reply(
        reader,
        reasoning_budget,
        tokenizer.encode(FORCED_END, special=True) if reasoning_budget is not None else [],
    )
    return prompts.request_with(ids, options, streaming, chat.end_ids, text, reply)


def _choose(tools: list[Json], tool_choice: Any) -> tuple[list[Json], bool]:
    """The tools that may be called, and whether one must be."""
    if tool_choice in (None, "auto", "none"):
        return [] if tool_choice == "none" else tools, False
    if tool_choice == "required":
        if not tools:
            raise JaxirError('tool_choice is "required", but there are no tools')
        return tools, True
    function = tool_choice.get("function", tool_choice) if isinstance(tool_choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else tool_choice
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise JaxirError(f'tool_choice must be "auto", "required", "none" or one of the tools, not {name!r}')
    return named, True


@lru_cache(maxsize=32)
def _tool_grammar(format: ToolFormat, tools: str, required: bool, parallel: bool, phase: Phase) -> Grammar:
    listed = json.loads(tools)
    try:
        calls = Calls(format, listed, parallel).after_opener()
        if required:
            return Grammar(after_thinking(phase, sequence(optional(format.lead), format.opener, calls)))
        return Grammar(until(format.opener, calls, may_end=True))
    except SchemaError:
        for tool in listed:  # to name the one at fault
            try:
                Grammar(Calls(format, [tool], False).after_opener())
            except SchemaError as error:
                raise SchemaError(f"the tool {tool['function']['name']!r}: {error}") from None
        raise


@lru_cache(maxsize=32)
def _thinking_grammar(grammar: Grammar, phase: Phase) -> Grammar:
    return Grammar(after_thinking(phase, grammar._syntax), whitespace=grammar._whitespace)
