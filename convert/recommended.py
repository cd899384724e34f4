"""The sampling that a model's publisher recommends: GGUF's `general.sampling.*` keys."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxir.convert.checkpoint import Metadata

_PREFIX = "general.sampling."
_LARGEST = 2**31 - 1


class _Setting(NamedTuple):
    keyword: str
    """Of `generate`."""
    key: str
    name: str
    """In generation_config.json."""
    least: float
    most: float
    is_integer: bool = False

    def takes(self, value: Any) -> bool:
        is_number = isinstance(value, Integral if self.is_integer else Real) and not isinstance(value, bool)
        return is_number and self.least <= value <= self.most


_SETTINGS = (
    _Setting("temperature", "temp", "temperature", 0, 1e6),
    _Setting("top_k", "top_k", "top_k", 0, _LARGEST, is_integer=True),
    _Setting("top_p", "top_p", "top_p", 0, 1),
    _Setting("min_p", "min_p", "min_p", 0, 1),
    _Setting("repeat_penalty", "penalty_repeat", "repetition_penalty", 1e-3, 1e6),
    _Setting("repeat_window", "penalty_last_n", "penalty_last_n", -1, _LARGEST, is_integer=True),
)
RECOMMENDED = tuple(each.keyword for each in _SETTINGS)


def sampling_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The GGUF keys for a generation_config.json. It is only advice, so a value of no use is left out."""
    if (samples := config.get("do_sample")) is False:
        config = {**config, "temperature": 0}
    elif samples is True and config.get("temperature") is None:
        config = {**config, "temperature": 1}
    return {
        _PREFIX + each.key: (np.int32 if each.is_integer else np.float32)(config[each.name])
        for each in _SETTINGS
        if each.takes(config.get(each.name))
    }


def with_recommended(metadata: Metadata, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `generate`, with the model's recommendation for each that is absent.

    A temperature of 0 asks for the likeliest token, and so gets none: a penalty would change which that is.
    """
    if keywords.get("temperature") == 0:
        return dict(keywords)
    stored: dict[_Setting, Any] = {each: metadata.get(_PREFIX + each.key) for each in _SETTINGS}
    found = {
        each.keyword: int(value) if each.is_integer else float(str(value))  # 0.6, not f32's 0.60000002
        for each, value in stored.items()
        if each.takes(value)
    }
    if found.get("repeat_window") == -1:
        found["repeat_window"] = _LARGEST
    if found.keys() & {"top_k", "top_p", "min_p"}:  # which mean nothing without sampling
        found.setdefault("temperature", 1.0)
    return found | dict(keywords)
