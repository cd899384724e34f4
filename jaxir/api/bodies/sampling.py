"""How to draw tokens, in the words of OpenAI, vLLM and llama.cpp."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field

from jaxir.api.bodies.base import Body, Many, Prompt, Switch
from jaxir.api.openai_format import Json
from jaxir.engine.options import MAX_STOPS
from jaxir.errors import JaxirError

_LARGEST = 2**31 - 1
Limit = Annotated[int, Field(ge=-1, description="-1 is no limit.")]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-1e6, le=1e6)]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]

_IGNORED = (
    # OpenAI's
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    # vLLM's
    *("priority", "request_id", "guided_decoding_backend", "length_penalty", "early_stopping"),
    # llama.cpp's, for its cache and its reports
    *("cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling"),
    *("timings_per_token", "return_progress", "sse_ping_interval", "verbose", "reasoning_control"),
    # llama.cpp's, for samplers that `_ONLY` keeps off
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "xtc_threshold"),
    *("dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay"),
)
_ONLY: dict[str, list[Any]] = {
    # OpenAI's
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    # vLLM's
    "use_beam_search": [False],
    "include_stop_str_in_output": [False],
    "bad_words": [[]],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_reasoning": [True],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    # llama.cpp's
    "typical_p": [1],
    "typ_p": [1],
    "tfs_z": [1],
    "top_n_sigma": [-1, 0],
    "adaptive_target": [-1],
    "mirostat": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "dynatemp_range": [0],
    "min_keep": [0, 1],
    "n_indent": [0],
    "t_max_predict_ms": [-1, 0],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "return_tokens": [False],
    "grammar": [""],
    "grammar_lazy": [False],
    "lora": [[]],
    "reasoning_format": ["auto", "deepseek"],
}


class Sampling(Body):
    """What every route for generation takes."""

    ignored: ClassVar[tuple[str, ...]] = _IGNORED
    only: ClassVar = _ONLY

    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_k: Annotated[Limit, Field(le=_LARGEST)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64, description="-1 is a random one.")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Factor | None = None
    repetition_penalty: Factor | None = None
    repeat_window: Annotated[Limit, Field(le=_LARGEST)] | None = None
    repeat_last_n: Annotated[Limit, Field(le=_LARGEST)] | None = None
    logit_bias: Json | Many[list[Any]] | None = Field(None, description="By id, or as pairs. False bans one.")
    allowed_token_ids: Many[int] | None = None
    stop: str | Annotated[Many[Prompt], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Many[int] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: Switch | None = None

    def sampling_keywords(self, *limits: int | None) -> Json:
        """Those that were given. `limits` are the fields that mean `max_tokens`, of which the first wins."""
        keywords = self.given("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos")
        keywords |= self.given("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_window")
        keywords |= self.given(repeat_penalty="repetition_penalty", repeat_window="repeat_last_n")
        keywords |= self.given(end_tokens="stop_token_ids", allowed_tokens="allowed_token_ids")
        keywords |= [("max_tokens", limit) for limit in reversed(limits) if limit is not None]
        for name, unlimited in {"max_tokens": None, "top_k": 0, "repeat_window": _LARGEST}.items():
            if keywords.get(name) == -1:
                keywords[name] = unlimited
        if self.seed == -1:
            del keywords["seed"]
        if self.min_tokens:
            keywords["min_tokens"] = self.min_tokens
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            keywords["stop"] = [stop for stop in stops if stop]
        if self.logit_bias is not None:
            keywords["logit_bias"] = _biases(self.logit_bias)
        return keywords


def _biases(given: Json | list[list[Any]]) -> dict[Any, Any]:
    if isinstance(given, list) and not all(len(pair) == 2 and type(pair[0]) is int for pair in given):
        raise JaxirError("logit_bias must map token ids to numbers, or list such pairs")
    return {token: -math.inf if amount is False else amount for token, amount in dict(given).items()}
