"""The keywords of a generation, checked, and as the arrays that the sampler takes."""

import json
import math
import random
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypedDict, get_origin, get_type_hints

import numpy as np
from jaxtyping import Float32

from jaxir.checks import as_flag, check_integer, check_number, token_ids
from jaxir.engine.seeds import seeds_from
from jaxir.engine.speculation.drafters import RequestDraft, request_draft
from jaxir.engine.speculation.policy import Policy
from jaxir.errors import JaxirError
from jaxir.ir.errors import suggest
from jaxir.ops.sampling import MAX_ALTERNATIVES, Sampler
from jaxir.schema import Grammar
from jaxir.text.vocabulary import check_text
from jaxir.trace.model import Model

MAX_STOPS = 256
MAX_STOP_LENGTH = 1_024
_LARGE = 1e30  # still finite in f32 once a logit is added


class Number(NamedTuple):
    """A numeric keyword's default and range."""

    default: float | None
    least: float
    most: float = math.inf

    @property
    def whole(self) -> bool:
        return isinstance(self.least, int)

    @property
    def dtype(self) -> type:
        return np.int32 if self.whole else np.float32


class Keywords(TypedDict, total=False):
    """What `generate` and its relatives accept. docs/api.md says what each does."""

    max_tokens: Annotated[int | None, Number(256, 0)]
    min_tokens: Annotated[int, Number(0, 0)]
    temperature: Annotated[float, Number(0.0, 0.0, 1e6)]
    top_k: Annotated[int, Number(0, 0, 2**31 - 1)]
    top_p: Annotated[float, Number(1.0, 0.0, 1.0)]
    min_p: Annotated[float, Number(0.0, 0.0, 1.0)]
    seed: Annotated[int | None, Number(None, -(2**63), 2**64 - 1)]
    repeat_penalty: Annotated[float, Number(1.0, 1e-6, 1e6)]
    repeat_window: Annotated[int, Number(64, 0, 2**31 - 1)]
    presence_penalty: Annotated[float, Number(0.0, -1e6, 1e6)]
    frequency_penalty: Annotated[float, Number(0.0, -1e6, 1e6)]
    logit_bias: Mapping[int, float] | None
    allowed_tokens: Collection[int] | None
    banned_tokens: Collection[int] | None
    logprobs: Annotated[int | None, Number(None, 0, MAX_ALTERNATIVES)]
    stop: str | Sequence[str | Sequence[int]] | None
    end_tokens: Collection[int] | None
    ignore_eos: bool
    schema: Any
    adapter: str | None
    draft: RequestDraft
    draft_policy: str | None
    max_passes: Annotated[int | None, Number(None, 0)]
    max_drafted: Annotated[int | None, Number(None, 0)]


NUMBERS: dict[str, Number] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Keywords, include_extras=True).items()
    if get_origin(hint) is Annotated
}
SAMPLING = tuple(name for name in Sampler._fields if name in NUMBERS)
"""The keywords that the sampler takes as they are."""


class Bias(NamedTuple):
    """What is added to the logits, before it is spread over a vocabulary."""

    amounts: tuple[tuple[int, float], ...] = ()
    allowed: tuple[int, ...] | None = None
    banned: tuple[int, ...] = ()

    def shunning(self, tokens: Collection[int]) -> "Bias":
        """The same, but these tokens are drawn only where a grammar leaves no other."""
        amounts = dict(self.amounts)
        amounts |= {token: -_LARGE / 2 for token in tokens if amounts.get(token, 0) > -_LARGE}
        return self._replace(amounts=tuple(amounts.items()))

    def row(self, model: Model) -> Float32[np.ndarray, " vocab"]:
        row = np.zeros(model.plan.vocab, np.float32)
        if self.allowed is not None:
            row[:] = -np.inf
            row[list(self.allowed)] = 0
        for token, amount in self.amounts:
            row[token] += amount if amount > -_LARGE else -np.inf
        row[[*self.banned, *model.lexicon.suppressed_ids]] = -np.inf
        return row


@dataclass(frozen=True)
class Options:
    """The keywords, checked and with their defaults."""

    sampling: Mapping[str, float]
    """Those in `SAMPLING`."""
    bias: Bias
    max_tokens: int | None
    min_tokens: int
    seed: int | None
    logprobs: int | None
    stop: tuple[str | tuple[int, ...], ...]
    end_tokens: tuple[int, ...]
    ignore_eos: bool
    schema: Grammar | None
    adapter: str | None
    draft: RequestDraft
    draft_policy: Policy | None
    max_passes: int | None
    max_drafted: int | None

    @staticmethod
    def parse(keywords: Mapping[str, Any], model: Model) -> "Options":
        """None stands for the default, except that `max_tokens=None` runs to the end of the context."""
        for name in keywords.keys() - Keywords.__annotations__:
            raise JaxirError(f"unknown keyword {name!r}{suggest(name, list(Keywords.__annotations__))}")
        given = {name: value for name, value in keywords.items() if value is not None or name == "max_tokens"}
        vocab, numbers = model.plan.vocab, _numbers(given)
        ids = {
            name: tuple(token_ids(name, given[name], vocab))
            for name in given.keys() & {"allowed_tokens", "banned_tokens", "end_tokens"}
        }
        amounts = _biases(given.get("logit_bias", {}), vocab)
        bias = Bias(amounts, ids.get("allowed_tokens"), ids.get("banned_tokens", ()))
        if bias != Bias() and not np.isfinite(bias.row(model)).any():
            raise JaxirError("allowed_tokens, banned_tokens and logit_bias leave no token to generate")
        return Options(
            sampling={name: numbers.pop(name) for name in SAMPLING},
            bias=bias,
            stop=_stops(given.get("stop", ()), vocab),
            end_tokens=ids.get("end_tokens", ()),
            ignore_eos=as_flag("ignore_eos", given.get("ignore_eos")),
            schema=grammar_of(given.get("schema")),
            adapter=given.get("adapter"),
            draft=request_draft(given.get("draft")),
            draft_policy=Policy.parse(given["draft_policy"]) if "draft_policy" in given else None,
            **numbers,
        )

    @property
    def stops_at_text(self) -> bool:
        return any(isinstance(stop, str) for stop in self.stop)

    def seeded(self, entropy: random.Random) -> "Options":
        """The same with a seed, chosen at random if there was none."""
        return self if self.seed is not None else replace(self, seed=entropy.getrandbits(64))

    def draws(self, count: int) -> list["Options"]:
        """For several completions of one prompt."""
        seeds = [None] * count if self.seed is None else seeds_from(self.seed, count)
        return [replace(self, seed=seed) for seed in seeds]


def _numbers(given: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: given.get(name, number.default) for name, number in NUMBERS.items()}
    if isinstance(numbers["logprobs"], bool | np.bool_):
        numbers["logprobs"] = 0 if numbers["logprobs"] else None
    for name, (_, least, most) in NUMBERS.items():
        if (value := numbers[name]) is not None and isinstance(least, int):
            check_integer(name, value, least, most)
        elif value is not None:
            check_number(name, value, least, most)
    if numbers["max_tokens"] is not None and numbers["min_tokens"] > numbers["max_tokens"]:
        raise JaxirError(
            f"min_tokens must be at most max_tokens, {numbers['max_tokens']:,}, not {numbers['min_tokens']:,}"
        )
    return numbers


def grammar_of(schema: Any) -> Grammar | None:
    """Anything that `Grammar.from_schema` takes, compiled once however often it comes."""
    if schema is None or isinstance(schema, Grammar):
        return schema
    if isinstance(schema, dict):
        with suppress(TypeError, ValueError, RecursionError):  # which the compiler words better
            schema = json.dumps(schema)
    return _compiled(schema) if isinstance(schema, str | type | re.Pattern) else Grammar.from_schema(schema)


_compiled = lru_cache(maxsize=64)(Grammar.from_schema)


def _biases(given: Any, vocab: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(given, Mapping):
        raise JaxirError(f"logit_bias must map token ids to numbers, not {type(given).__name__}")
    # JSON objects, such as OpenAI's, can only have their ids as strings.
    ids = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in given]
    for amount in given.values():
        check_number("each value of logit_bias", amount, -np.inf, _LARGE)
    return tuple(zip(token_ids("logit_bias", ids, vocab), map(float, given.values()), strict=True))


def _stops(given: Any, vocab: int) -> tuple[str | tuple[int, ...], ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple | set | frozenset) or len(stops) > MAX_STOPS:
        raise JaxirError(f"stop must be a string, or a list of at most {MAX_STOPS} strings and lists of ids")
    parsed = tuple(s if isinstance(s, str) else tuple(token_ids("a stop sequence", s, vocab)) for s in stops)
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in parsed):
        raise JaxirError(f"each stop must have 1 to {MAX_STOP_LENGTH:,} characters or ids")
    for stop in parsed:
        if isinstance(stop, str):
            check_text(stop, "a stop string")
    return parsed
