"""Translates between the bodies of OpenAI's completion endpoints and jaxir's keywords and results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from jaxir.api.chat import template_variables
from jaxir.checks import check_integer, shown
from jaxir.engine.results import Chunk, Completion, TokenLogprob
from jaxir.errors import ContextError, JaxirError
from jaxir.ops.sampling import MAX_ALTERNATIVES
from jaxir.text import Tokenizer

Json = dict[str, Any]

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 1_024
UNSCORED = math.inf  # stands for the log-probability of a prompt's first token, which has none

_SHARED = (
    *(
        "max_tokens",
        "temperature",
        "top_p",
        "seed",
        "stop",
        "presence_penalty",
        "frequency_penalty",
        "logit_bias",
    ),
    *("top_k", "min_p", "repeat_penalty", "repeat_window", "ignore_eos"),  # not OpenAI's, but widely sent
)
_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_budget")
_RENAMED = {"max_completion_tokens": "max_tokens", "repetition_penalty": "repeat_penalty"}
_NO_EFFECT_ON_RESULTS = (
    *("model", "user", "metadata", "store", "service_tier", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "prediction"),
)
_ONLY_VALUES = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}


@dataclass(frozen=True)
class Call:
    chat: bool
    prompts: list[Any]
    """Texts or lists of ids; for a chat, its one list of messages."""
    n: int
    """How many completions each prompt is to have."""
    keywords: Json
    """For `generate` or `chat`, which check them. Only those that the body gives are here."""
    model: Any


def read_request(url: Any, body: Any) -> Call:
    """A field that would change the result is honoured or refused, never dropped."""
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise JaxirError(f"the url must be {CHAT_URL} or {COMPLETIONS_URL}, not {shown(url)}")
    if not isinstance(body, Mapping):
        raise JaxirError("the request's body must be a JSON object")
    chat = url == CHAT_URL
    given = {
        name: value for name, value in body.items() if value is not None and name not in _NO_EFFECT_ON_RESULTS
    }
    if (subject := "messages" if chat else "prompt") not in given:
        raise JaxirError(f"a request to {url} needs {subject!r}")
    prompts = [read_messages(given.pop(subject))] if chat else _prompts(given.pop(subject))
    check_integer("n", n := given.pop("n", 1), 1, MAX_CHOICES // len(prompts) or 1)

    keywords = {name: given.pop(name) for name in _SHARED + _CHAT_ONLY * chat if name in given}
    keywords |= {ours: given.pop(name) for name, ours in _RENAMED.items() if name in given}
    if chat and "chat_template_kwargs" in given:
        keywords["template"] = template_variables(given.pop("chat_template_kwargs"))
    if chat and "reasoning_effort" in given:
        if not isinstance(effort := given.pop("reasoning_effort"), str):
            raise JaxirError(f'reasoning_effort must be text such as "low", not {shown(effort)}')
        keywords["template"] = {"reasoning_effort": effort} | keywords.get("template", {})
    if (schema := _schema(given.pop("response_format", {"type": "text"}))) is not None:
        keywords["schema"] = schema
    logprobs, top = given.pop("logprobs", False), given.pop("top_logprobs", 0) if chat else 0
    check_integer("top_logprobs", top, 0, MAX_ALTERNATIVES)
    if top and not logprobs:
        raise JaxirError("top_logprobs needs logprobs to be true")
    if logprobs is not False:
        keywords["logprobs"] = top if logprobs is True else logprobs
    for name, value in given.items():
        if value != _ONLY_VALUES.get(name):
            raise JaxirError(f"the field {name!r} is not supported")
    return Call(chat, prompts, n, keywords, body.get("model"))


def response_body(
    call: Call,
    completions: Sequence[Completion],
    tokenizer: Tokenizer,
    id: str,
    created: int,
    with_cache: bool = True,
) -> Json:
    """`completions` has `n` for the first prompt, then `n` for the next."""
    content = _message_choice if call.chat else text_choice
    choices = [
        {"index": index, **content(each, tokenizer), "finish_reason": each.finish_reason}
        for index, each in enumerate(completions)
    ]
    return heading(call, id, created) | {"choices": choices, "usage": usage(call, completions, with_cache)}


def heading(call: Call, id: str, created: int, streamed: bool = False) -> Json:
    return {
        "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{id}",
        "object": "chat.completion" + ".chunk" * streamed if call.chat else "text_completion",
        "created": created,
        "model": call.model or "jaxir",
    }


def usage(call: Call, completions: Sequence[Completion], with_cache: bool = True) -> Json:
    """What was cached depends on other requests, so a result that must be repeatable leaves it out."""
    firsts = [each.usage for each in completions[:: call.n]]
    read, written = (
        sum(each.prompt_tokens for each in firsts),
        sum(each.usage.completion_tokens for each in completions),
    )
    counts: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if with_cache:
        counts["prompt_tokens_details"] = {"cached_tokens": sum(each.cached_tokens for each in firsts)}
    return counts


def error_object(error: JaxirError) -> Json:
    code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_request"
    return {"message": str(error), "type": "invalid_request_error", "param": None, "code": code}


def read_messages(messages: Any) -> Any:
    if not isinstance(messages, list):
        return messages
    return [
        {**each, "role": "system"} if isinstance(each, Mapping) and each.get("role") == "developer" else each
        for each in messages
    ]


def _prompts(prompt: Any) -> list[Any]:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if len(prompt) > MAX_CHOICES:
        raise JaxirError(f"a request can have {MAX_CHOICES:,} prompts, not {len(prompt):,}")
    return prompt


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise JaxirError(
        'response_format must have the type "text" or "json_object", or "json_schema" with json_schema.schema'
    )


def _message_choice(completion: Completion, tokenizer: Tokenizer) -> Json:
    message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
    if completion.reasoning:
        message["reasoning_content"] = completion.reasoning
    if completion.tool_calls:
        message |= {"content": completion.text or None, "tool_calls": completion.tool_calls}
    if completion.logprobs is None:
        return {"message": message, "logprobs": None}
    return {"message": message, "logprobs": {"content": token_logprobs(completion.logprobs, tokenizer)}}


def delta_choice(chunk: Chunk, tokenizer: Tokenizer, is_first: bool) -> Json:
    delta: Json = {"role": "assistant", "content": ""} if is_first else {}
    calls = [{"index": index, **call} for index, call in enumerate(chunk.tool_calls)]
    parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
    scores = None if chunk.logprobs is None else {"content": token_logprobs(chunk.logprobs, tokenizer)}
    return {"delta": delta | {name: part for name, part in parts.items() if part}, "logprobs": scores}


def token_logprobs(scores: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    """In the form that a chat's choice has them."""

    def entry(token: int, logprob: float) -> Json:
        data = _bytes(token, tokenizer)
        return {"token": _spelled(data), "logprob": logprob, "bytes": list(data)}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in scores
    ]


def text_choice(completion: Completion | Chunk, tokenizer: Tokenizer, offset: int = 0) -> Json:
    if (scores := completion.logprobs) is None:
        return {"text": completion.text, "logprobs": None}
    pieces = [_bytes(each.token, tokenizer) for each in scores]
    characters = (sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces)
    logprobs = {
        "tokens": list(map(_spelled, pieces)),
        "token_logprobs": [None if each.logprob == UNSCORED else each.logprob for each in scores],
        "top_logprobs": [
            {_spelled(_bytes(token, tokenizer)): logprob for token, logprob in each.top.items()}
            if each.logprob != UNSCORED
            else None
            for each in scores
        ],
        "text_offset": list(accumulate(characters, initial=offset))[:-1],
    }
    return {"text": completion.text, "logprobs": logprobs}


def _bytes(token: int, tokenizer: Tokenizer) -> bytes:
    return tokenizer.token_bytes(token) if token < len(tokenizer) else b""  # a spare row of the output


def _spelled(data: bytes) -> str:
    """Parts of characters are escaped, and so stay distinct."""
    return data.decode(errors="backslashreplace")
