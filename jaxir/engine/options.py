"""The keywords of a generation, checked, and as the arrays that the sampler takes."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, TypedDict

import numpy as np

from jaxir.engine.checks import as_flag, check_integer, check_number, token_ids
from jaxir.engine.seeds import seeds_from
from jaxir.engine.speculation.drafters import RequestDraft, request_draft
from jaxir.engine.speculation.policy import Policy
from jaxir.errors import JaxirError
from jaxir.ir.errors import suggest
from jaxir.ops.sampling import MAX_ALTERNATIVES, Sampler
from jaxir.schema import Grammar
from jaxir.trace.model import Model

MAX_STOPS = 256
MAX_STOP_LENGTH = 1_024
_LARGE = 1e30  # still finite in f32 once a logit is added


class Keywords(TypedDict, total=False):
    """What `generate` and its relatives accept. docs/api.md says what each does."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repeat_penalty: float
    repeat_window: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    allowed_tokens: Collection[int] | None
    banned_tokens: Collection[int] | None
    logprobs: int | None
    stop: str | Sequence[str | Sequence[int]] | None
    end_tokens: Collection[int] | None
    ignore_eos: bool
    schema: Any
    draft: RequestDraft
    draft_policy: str | None
    max_passes: int | None
    max_drafted: int | None


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repeat_penalty: float = 1.0
    repeat_window: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_tokens: tuple[int, ...] | None = None
    banned_tokens: tuple[int, ...] = ()
    logprobs: int | None = None
    stop: tuple[str | tuple[int, ...], ...] = ()
    end_tokens: tuple[int, ...] = ()
    ignore_eos: bool = False
    schema: Grammar | None = None
    draft: RequestDraft = None
    draft_policy: Policy | None = None
    max_passes: int | None = None
    max_drafted: int | None = None

    @staticmethod
    def parse(keywords: Mapping[str, Any], model: Model) -> "Options":
        """None stands for the default, except that `max_tokens=None` runs to the end of the context."""
        known = [each.name for each in fields(Options)]
        for name in keywords.keys() - known:
            raise JaxirError(f"unknown keyword {name!r}{suggest(name, known)}")
        given = {name: value for name, value in keywords.items() if value is not None or name == "max_tokens"}
        vocab = model.plan.vocab
        for name in given.keys() & {"allowed_tokens", "banned_tokens", "end_tokens"}:
            given[name] = tuple(token_ids(name, given[name], vocab))
        given["schema"] = grammar_of(given.get("schema"))
        given["ignore_eos"] = as_flag("ignore_eos", given.get("ignore_eos"))
        given["draft"] = request_draft(given.get("draft"))
        if "draft_policy" in given:
            given["draft_policy"] = Policy.parse(given["draft_policy"])
        if isinstance(given.get("logprobs"), bool | np.bool_):
            given["logprobs"] = 0 if given["logprobs"] else None
        options = replace(
            Options(**given),
            logit_bias=_biases(given.get("logit_bias", {}), vocab),
            stop=_stops(given.get("stop", ()), vocab),
        )
        options._check()
        restricted = options.allowed_tokens is not None or options.banned_tokens or options.logit_bias
        if restricted and not np.isfinite(options._bias(model)).any():
            raise JaxirError("allowed_tokens, banned_tokens and logit_bias leave no token to generate")
        return options

    def _check(self) -> None:
        for name, least, most in (
            ("max_tokens", 0, np.inf),
            ("max_passes", 0, np.inf),
            ("max_drafted", 0, np.inf),
            ("top_k", 0, 2**31 - 1),
            ("seed", -(2**63), 2**64 - 1),
            ("repeat_window", 0, 2**31 - 1),
            ("logprobs", 0, MAX_ALTERNATIVES),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        check_number("temperature", self.temperature, 0, 1e6)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 1e-6, 1e6)
        check_number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        check_number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in self.stop if isinstance(stop, str)]

    def seeded(self) -> "Options":
        """The same with a seed, chosen at random if there was none."""
        return self if self.seed is not None else replace(self, seed=secrets.randbits(64))

    def draws(self, count: int) -> list["Options"]:
        """For several completions of one prompt."""
        seeds = [None] * count if self.seed is None else seeds_from(self.seed, count)
        return [replace(self, seed=seed) for seed in seeds]

    def sampler(self, model: Model, prompt_length: int) -> Sampler:
        """One row of a sampler, on the host and without the batch axis."""
        row: dict[str, Any] = {
            "key": np.array(divmod(int(self.seed or 0) % 2**64, 2**32), np.uint32),
            "prompt_length": np.int32(prompt_length),
            "bias": self._bias(model),
        }
        for name in set(Sampler._fields) - row.keys():
            row[name] = (np.int32 if name in ("top_k", "repeat_window") else np.float32)(getattr(self, name))
        return Sampler(**row)

    def _bias(self, model: Model) -> np.ndarray:
        bias = np.zeros(model.plan.vocab, np.float32)
        if self.allowed_tokens is not None:
            bias[:] = -np.inf
            bias[list(self.allowed_tokens)] = 0
        for token, amount in self.logit_bias:
            bias[token] += amount if amount > -_LARGE else -np.inf
        bias[[*self.banned_tokens, *model.lexicon.suppressed_ids]] = -np.inf
        return bias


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
    return parsed
