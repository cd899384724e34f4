"""Reads a Hugging Face config.json, and describes how an architecture's folder maps onto GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

MAX_HEAD_DIM = 2**16


class Config:
    """A setting that is null counts as absent, and one that has no default is required."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = values

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, name: str, default: int | None = None, least: int = 1) -> np.uint32:
        if not least <= (value := self._get(name, default, int, "an integer")) < 2**31:
            raise JaxirError(f"{name} in {self.path} must be from {least} to {2**31 - 1}, not {value}")
        return np.uint32(value)

    def number(self, name: str, default: float | None = None) -> np.float32:
        return np.float32(self._get(name, default, int | float, "a number"))

    def numbers(self, name: str) -> np.ndarray:
        return np.array(self._list(name, int | float, "a list of numbers"), np.float32)

    def integers(self, name: str) -> list[int]:
        return self._list(name, int, "a list of integers")

    def texts(self, name: str) -> list[str]:
        return self._list(name, str, "a list of strings")

    def flag(self, name: str, default: bool) -> np.bool_:
        return np.bool_(self._get(name, default, bool, "true or false"))

    def text(self, name: str, default: str | None = None) -> str:
        return self._get(name, default, str, "a string")

    def require(self, name: str, *allowed: Any) -> None:
        """Refuse a setting that the graph would otherwise get silently wrong."""
        if self.has(name) and self.values[name] not in allowed:
            raise JaxirError(
                f"{name} is {self.values[name]!r} in {self.path}, which is not supported; "
                f"it must be {' or '.join(map(repr, allowed))}"
            )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """They stand in for settings that are left out, but not for those that are null."""
        return Config(self.path, {**defaults, **self.values})

    def replacing(self, values: Mapping[str, Any]) -> "Config":
        return Config(self.path, {**self.values, **values})

    def without(self, name: str, placeholder: Any) -> "Config":
        """With a setting counted as absent if it holds this placeholder."""
        return self.replacing({name: None}) if self.values.get(name) == placeholder else self

    def section(self, name: str) -> "Config":
        """A nested object alone, which is empty if there is none."""
        return Config(self.path, self._get(name, {}, dict, "an object"))

    def within(self, name: str) -> "Config":
        """With the members of a nested object, if there is one, in place of the outer settings."""
        return self.section(name).with_defaults(self.values)

    @property
    def rope(self) -> "Config":
        """The RoPE settings, which transformers has kept in several places. The later ones here win."""
        rope = {**self.values, "rope_type": "default"}
        for name in ("rope_parameters", "rope_scaling"):
            if (stated := self.section(name)).has("full_attention"):
                stated = stated.section("full_attention")
            kind = stated.text("rope_type", stated.text("type", rope["rope_type"]))
            rope |= {**stated.values, "rope_type": kind}
        if self.has(original := "original_max_position_embeddings"):
            rope[original] = self.values[original]
        return Config(self.path, rope)

    def _list(self, name: str, kind: Any, wanted: str) -> list[Any]:
        if not all(isinstance(each, kind) for each in self._get(name, None, list, wanted)):
            raise JaxirError(f"{name} in {self.path} must be {wanted}")
        return self.values[name]

    def _get(self, name: str, default: Any, kind: Any, wanted: str) -> Any:
        if not self.has(name):
            if default is None:
                raise JaxirError(f"{self.path} lacks {name}")
            return default
        if not isinstance(value := self.values[name], kind):
            raise JaxirError(f"{name} in {self.path} must be {wanted}, not {value!r}")
        return value


@dataclass(frozen=True)
class Source:
    model_type: str
    keys: Callable[[Config], dict[str, Any]]
    """The metadata, without the architecture's prefix."""
    convert: Callable[[Config, str, Tensor], dict[str, Tensor]] = lambda _, name, tensor: {name: tensor}
    """What GGUF's conventions make of the tensor that has this name there."""
    computed: Callable[[Config], dict[str, np.ndarray]] = lambda _: {}
    """Tensors that GGUF stores and the folder only implies."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for this model type where config.json is silent."""
    implied: Callable[[dict[str, Tensor]], dict[str, Any]] | None = None
    """Further defaults, which follow from the folder's tensors."""
    prepare: Callable[[Config, dict[str, Tensor]], dict[str, Tensor]] = lambda _, tensors: tensors
    """Comes first, and sees all tensors under the folder's names. It may give them GGUF's itself."""
    architecture: Callable[[Config], str] | None = None
    """Which it is, where the settings decide between several."""
    quantization: str | None = None
    """The `quant_method` whose bytes, which come as I8, `prepare` turns into tensors."""
    text_models: tuple["Source", ...] = ()
    """For a multimodal type, those that its text_config may name. The first is the default."""

    def of_text_model(self, config: Config) -> "Source":
        if not (sources := {each.model_type: each for each in self.text_models}):
            return self
        (text := config.section("text_config")).require("model_type", *sources)
        return sources[text.text("model_type", next(iter(sources)))]


def multimodal(model_type: str, *text_models: Source) -> Source:
    return replace(text_models[0], model_type=model_type, text_models=text_models)


def transformer_keys(config: Config) -> dict[str, Any]:
    """The sizes that most configurations name alike."""
    return {
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings", 2048),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
    }


def decoder_keys(config: Config) -> dict[str, Any]:
    """What Llama's descendants add to them."""
    heads = int(config.count("num_attention_heads"))
    return transformer_keys(config) | {
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "vocab_size": config.count("vocab_size"),
    }


def window_keys(config: Config) -> dict[str, Any]:
    if not config.has("sliding_window"):
        return {}
    return {"attention.sliding_window": config.count("sliding_window")}


def expert_keys(config: Config, *names: str) -> dict[str, Any]:
    """The number of experts goes by the first of `names` that the configuration has."""
    return {
        "expert_count": config.count(next(filter(config.has, names), names[0])),
        "expert_used_count": config.count("num_experts_per_tok"),
    }


def head_dim(config: Config) -> np.uint32:
    usual = int(config.count("hidden_size") // config.count("num_attention_heads"))
    if (size := config.count("head_dim", usual)) > MAX_HEAD_DIM:
        raise JaxirError(f"{config.path} gives heads of size {size}; the limit is {MAX_HEAD_DIM}")
    return size
