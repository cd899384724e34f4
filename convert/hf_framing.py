"""The GGUF keys for the tokens that a Hugging Face tokenizer puts around a text."""

from pathlib import Path

import numpy as np

from jaxir.convert.hf_tokenizer_files import Json
from jaxir.convert.hf_tokenizer_models import steps_of
from jaxir.text.framing import FRAMING_KEY, TEXT
from jaxir.text.vocabulary import PREFIX

_ADDS_END = {PREFIX + "add_eos_token": np.True_}


def framing_keys(folder: Path, description: Json, settings: Json, keys: Json) -> Json:
    """`keys` are the tokenizer's others. As in transformers, a tokenizer.json overrules `add_eos_token`."""
    if not (folder / "tokenizer.json").exists():
        return _ADDS_END if settings.get("add_eos_token") is True else {}
    ids = [TEXT]
    for step in steps_of(description.get("post_processor")):
        ids = _around(ids, step)
    bos, eos = (keys.get(f"{PREFIX}{role}_token_id") for role in ("bos", "eos"))
    opening = [bos] if keys[PREFIX + "add_bos_token"] and bos is not None else []
    if keys[PREFIX + "model"] == "bert":
        if ids in ([TEXT], [*opening, TEXT, keys.get(PREFIX + "seperator_token_id")]):
            return {}
    elif ids in ([*opening, TEXT], [*opening, TEXT, eos]):
        return {} if ids[-1] == TEXT else _ADDS_END
    return {FRAMING_KEY: np.array(ids, np.int32)}


def _around(ids: list[int], step: Json) -> list[int]:
    if step["type"] in ("BertProcessing", "RobertaProcessing"):
        return [step["cls"][1], *ids, step["sep"][1]]
    if "single" not in step:
        return ids
    pieces = (
        step["special_tokens"][piece["SpecialToken"]["id"]]["ids"] if "SpecialToken" in piece else ids
        for piece in step["single"]
    )
    return [token for piece in pieces for token in piece]
