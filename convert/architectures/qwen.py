"""Qwen2 and Qwen3. One has biases and the other query and key norms, which their tensors show."""

from typing import Any

from jaxir.convert.architectures import decoder, feed_forward
from jaxir.convert.architectures.config import Config, Source, decoder_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.convert.architectures.rope_config import rope_keys


def build(keys: Keys) -> Json:
    return decoder.llama_like(keys, "neox", feed_forward.gated(keys))


def metadata(config: Config) -> dict[str, Any]:
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    return decoder_keys(config) | rope_keys(config)


QWEN2 = Source("qwen2", metadata)
QWEN3 = Source("qwen3", metadata, defaults={"head_dim": 128})
