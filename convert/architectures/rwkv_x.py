"""RWKV-X: RWKV-7 with attention in every few layers, which far into a text sees only a few chunks of it."""

import re
from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes, recurrences, rwkv7, rwkv7_source
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, layer_norm, node, only_in, projection
from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

_BLOCK = re.compile(r"(?P<kind>rwkv\.blocks|moba)\.(?P<number>[0-9]{1,9})\.(?P<name>.*)")
_ATTENTION = {
    f"att.{theirs}.weight": f"attn_{ours}.weight"
    for theirs, ours in {"receptance": "q", "key": "k", "value": "v", "output": "output"}.items()
}
_HEAD_SIZE = 64


def build(keys: Keys) -> Json:
    recurrent = keys.pattern("full_attention_interval", 4, keys.layers)
    if not recurrent[0]:
        raise keys.unsupported("attention in its first layer")
    attention = [
        layer_norm(keys, "x", BLOCK + "attn_norm", "h"),
        *(projection(keys, "h", f"attn_{x}", x) for x in "qkv"),
        _choose_chunks(keys),
        nodes.attention(keys, chunk=keys.size("attention.chunk_size")) | {"in": ["q", "k", "v", "chosen"]},
        projection(keys, "a", "attn_output", "o"),
        node("add", "x o", "x"),
        *(
            each | {"state": "attention_shift"} if "state" in each else each
            for each in rwkv7.channel_mix(keys)
        ),
    ]
    block = [*rwkv7.block(keys, recurrent), *only_in([not each for each in recurrent], attention)]
    slots = [*recurrences.slots(block), nodes.kv_slot(keys)]
    return nodes.document(keys, rwkv7.embed(keys), slots, block, rwkv7.head(keys))


def _choose_chunks(keys: Keys) -> Json:
    """Flags the complete chunks whose mean keys best match the query, or early in a text all of them."""
    size, top = keys.size("attention.chunk_size"), keys.size("attention.chunk_used_count")
    chunks = -(-keys.ctx // size)
    return recurrences.recurrence(
        "q k",
        "chosen",
        state="chunks",
        index={"n": chunks, "m": chunks, "c": keys.width, "o": 1},
        inputs=["q[c]", "k[c]"],
        let=[
            f"late[o] = position[o] - {keys.integer('attention.dense_length')}",
            f"complete[n] = where((n + 1) * {size} - position[0], 0, 1)",
            f"current[n] = where(n * {size} - position[0], 0, 1 - complete[n])",
            "score[n] = sum(c, q[c] * total[n,c])",
            "beats[m,n] = where(abs(score[m] - score[n]), score[m] - score[n], n - m)",
            "rank[n] = sum(m, where(beats[m,n], complete[m], 0))",
        ],
        update=["position[o] = position[o] + 1", "total[n,c] = total[n,c] + current[n] * k[c]"],
        readout=f"y[n] = where(late[0], {top} - rank[n], 1)",
    )


def _sizes(stored: dict[str, Tensor]) -> dict[str, Any]:
    """The authors' files come without a configuration."""
    found = {(match["kind"], match["number"]) for name in stored if (match := _BLOCK.fullmatch(name))}
    attention = sum(kind == "moba" for kind, _ in found)
    sizes = {"n_rwkv_layer": len(found) - attention, "n_attn_layer": attention}
    embedding = stored.get("rwkv.emb.weight")
    return sizes | {"n_embd": embedding.shape[-1]} if embedding else sizes


def _period(config: Config) -> int:
    runs, left = divmod(int(config.count("n_rwkv_layer")), int(config.count("n_attn_layer")))
    if left:
        raise JaxirError(f"{config.path.parent}: the attention blocks do not divide the RWKV blocks evenly")
    return runs + 1


def _keys(config: Config) -> dict[str, Any]:
    config.require("enable_kv_cache_management", False)
    return {
        "block_count": config.count("n_rwkv_layer") + config.count("n_attn_layer"),
        "full_attention_interval": np.uint32(_period(config)),
        "context_length": config.count("max_position_embeddings", 65536),
        "embedding_length": config.count("n_embd"),
        "wkv.head_size": np.uint32(_HEAD_SIZE),
        "attention.head_count": config.count("n_embd") // np.uint32(_HEAD_SIZE),
        "attention.layer_norm_epsilon": np.float32(1e-5),
        "attention.chunk_size": config.count("attn_chunk_size", 2000),
        "attention.chunk_used_count": config.count("attn_topk", 3),
        "attention.dense_length": config.count("short_sequence_criteria", 8000, least=0),
    }


def _prepare(config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Numbers the two kinds of block in the order in which they run. The rest is as in RWKV-7."""
    period = _period(config)

    def renamed(name: str) -> str:
        if not (match := _BLOCK.fullmatch(name)):
            return name
        number, part = int(match["number"]), match["name"]
        if match["kind"] != "moba":
            return f"blocks.{number + number // (period - 1)}.{part}"
        layer = (number + 1) * period - 1
        return f"blk.{layer}.{_ATTENTION[part]}" if part in _ATTENTION else f"blocks.{layer}.{part}"

    return rwkv7_source.prepare(config, {renamed(name): tensor for name, tensor in stored.items()})


SOURCE = Source("rwkv_x", _keys, prepare=_prepare, implied=_sizes)
