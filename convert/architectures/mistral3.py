"""Ministral 3 and Devstral 2: Llama, with queries that grow each time the original context is passed.

The multimodal Mistral Small 3 goes by this architecture too, though its text model is a plain Mistral.
"""

from dataclasses import replace
from typing import Any

from jaxir.convert.architectures import decoder, llama, mistral, nodes, rope
from jaxir.convert.architectures.config import Config, multimodal, window_keys
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, node

TEMPERATURE = "attention.temperature_scale"
_ORIGINAL, _MULTIPLIER = "rope.scaling.original_context_length", "rope.scaling.yarn_log_multiplier"
_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def build(keys: Keys) -> Json:
    scaling = rope.scaling(keys, mscale_all_dim=keys.number(_MULTIPLIER, 0))
    embed, positions = [nodes.embedding()], [rope.rotation(keys, "interleaved", **scaling)]
    if beta := keys.number(TEMPERATURE, 0):
        embed += [
            node("position", "pos", "passed", period=keys.size(_ORIGINAL, keys.ctx)),
            node("expr", "passed", "growth", expr=f"1 + {beta} * log(1 + x)"),
        ]
        positions.append(node("mul_col", "q growth", "q"))
    window = keys.integer("attention.sliding_window", 0)
    block = decoder.residual_block(keys, decoder.self_attention(keys, positions, window), llama.mlp(keys))
    return nodes.document(keys, embed, [nodes.kv_slot(keys, window)], block, nodes.rms_head(keys))


def _keys(config: Config) -> dict[str, Any]:
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config = config.replacing({"rope_parameters": _DEFAULT_ROPE})
    keys, stated = llama.metadata(config) | window_keys(config), config.rope
    if stated.number("mscale", 0) > 0:
        keys[_MULTIPLIER] = stated.number("mscale_all_dim", 0)
    return keys | {
        TEMPERATURE: stated.number("llama_4_scaling_beta", 0),
        _ORIGINAL: stated.count("original_max_position_embeddings", int(keys["context_length"])),
    }


_MINISTRAL = replace(llama.SOURCE, model_type="ministral3", keys=_keys, defaults=_DEFAULTS)
SOURCES = (_MINISTRAL, multimodal("mistral3", mistral.MISTRAL, _MINISTRAL))
