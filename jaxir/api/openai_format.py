"""What a JSON request for a generation asks, and its reply in the shapes of OpenAI's completion routes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any

from jaxir.engine.results import Chunk, Completion, TokenLogprob
from jaxir.errors import ContextError, JaxirError
from jaxir.schema import Grammar, Syntax
from jaxir.text import Tokenizer

Json = dict[str, Any]

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 1_024
UNSCORED = math.inf  # stands for the log-probability of a prompt's first token, which has none

_grammar = lru_cache(maxsize=64)(Grammar)


@dataclass(frozen=True)
class Call:
    """The request that each API's is translated to."""

    chat: bool
    prompts: list[Any]
    """Texts or lists of ids; for a chat, its one list of messages."""
    keywords: Json
    """For `generate` or `chat`, once `compiled`. Only those that the body gives are here."""
    n: int = 1
    """How many completions each prompt is to have."""
    model: Any = None
    streams: bool = False
    streams_usage: bool = False
    echo: bool = False
    repeated: Json = field(default_factory=dict)
    """The fields of the request that its reply has too."""

    def compiled(self) -> Json:
        """The keywords, with a grammar in place of a regular expression. This may take long."""
        schema = self.keywords.get("schema")
        return self.keywords | ({"schema": _grammar(schema)} if isinstance(schema, Syntax) else {})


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


def _message_choice(completion: Completion, tokenizer: Tokenizer) -> Json:
    message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
    if completion.reasoning:
        message["reasoning_content"] = completion.reasoning
    if completion.tool_calls:
        message |= {"content": completion.text or None, "tool_calls": completion.tool_calls}
    return {"message": message, "logprobs": chat_logprobs(completion.logprobs, tokenizer)}


def chat_logprobs(scores: Sequence[TokenLogprob] | None, tokenizer: Tokenizer) -> Json | None:
    def entry(token: int, logprob: float) -> Json:
        data = _bytes(token, tokenizer)
        return {"token": _spelled(data), "logprob": logprob, "bytes": list(data)}

    if scores is None:
        return None
    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in scores
    ]
    return {"content": content}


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
