"""What models share whose layers are of several kinds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.config import Config
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json, only_in
from jaxir.convert.architectures.recurrences import slots
from jaxir.errors import JaxirError
from jaxir.ir.limits import MAX_LAYERS

Layer = Callable[[Keys], list[Json]]


def alternatives(keys: Keys, layers: Sequence[Layer]) -> list[Json]:
    """Each builder's nodes, which run in the layers that name it."""
    kinds = {layer: [each is layer for each in layers] for layer in layers}
    return [each for layer, flags in kinds.items() for each in only_in(flags, layer(keys.among(flags)))]


def attention_or(keys: Keys, attention: Layer, other: Layer) -> list[Json]:
    """A layer attends unless it has no key heads."""
    counts = keys.integers("attention.head_count_kv", keys.heads)
    return alternatives(keys, [attention if count else other for count in counts])


def document(keys: Keys, embed: list[Json], block: list[Json], head: list[Json]) -> Json:
    """With a slot for each node that keeps state."""
    caches = [
        nodes.kv_slot(keys, each["window"], {size: each[size] for size in ("heads", "kv_heads", "head_dim")})
        for each in block
        if each["op"] == "attention"
    ]
    return nodes.document(keys, embed, slots(block) + caches, block, head)


def layer_count(config: Config) -> int:
    if (count := int(config.count("num_hidden_layers"))) > MAX_LAYERS:
        raise JaxirError(f"{config.path} declares {count} layers; the limit is {MAX_LAYERS}")
    return count


def layer_kinds(
    config: Config, setting: str, kinds: Mapping[str, str], count: int | None = None
) -> list[str]:
    """The list that a setting holds, with each name translated by `kinds`."""
    names = config.texts(setting)
    if unknown := [name for name in names if name not in kinds]:
        raise JaxirError(
            f"{setting} in {config.path} has {unknown[0]!r}, which is not supported; "
            f"these are: {', '.join(kinds)}"
        )
    if not names or len(names) != (count or len(names)):
        raise JaxirError(
            f"{setting} in {config.path} must name each layer's kind, but has {len(names)} names"
        )
    return [kinds[name] for name in names]


def only_for(kind: str, kinds: Sequence[str], count: Any) -> np.ndarray:
    """A count for each layer, which is 0 in those of other kinds."""
    return np.array([count if each == kind else 0 for each in kinds], np.int32)
