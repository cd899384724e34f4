"""Reads whichever tokenizer files a folder has, as what a tokenizer.json would say.

Where that file has no way to say it, the member `gguf` holds the GGUF keys themselves.
"""

import ast
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.convert.json_files import read_json
from jaxir.convert.sentencepiece_model import read_sentencepiece
from jaxir.errors import JaxirError
from jaxir.files import read_text
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS
from jaxir.text.vocabulary import PREFIX

Json = dict[str, Any]


def describe(folder: Path, settings: Json) -> Json | None:
    """`settings` is tokenizer_config.json."""
    if vocabularies := sorted(folder.glob("rwkv_vocab*.txt")):
        return _rwkv(read_text(vocabularies[-1]))
    if (folder / "tokenizer.json").exists():
        return read_json(folder / "tokenizer.json")
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        description = _byte_pairs(folder, settings)
    elif (folder / "tokenizer.model").exists():
        description = read_sentencepiece(folder / "tokenizer.model", settings)
    elif (folder / "vocab.txt").exists():
        description = _word_pieces(read_text(folder / "vocab.txt"), settings)
    else:
        return None
    added = [{"id": token, "content": text} for text, token in optional(folder / "added_tokens.json").items()]
    stated = [
        {"id": int(token), **entry} for token, entry in settings.get("added_tokens_decoder", {}).items()
    ]
    return description | {"added_tokens": [*added, *description.get("added_tokens", ()), *stated]}


def _byte_pairs(folder: Path, settings: Json) -> Json:
    """These two files do not say how text is cut into words. The class does."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"vocab": read_json(folder / "vocab.json"), "merges": merges}
    name = settings.get("tokenizer_class") or optional(folder / "config.json").get("model_type")
    to_bytes = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space"))}
    if name in ("GPT2Tokenizer", "GPT2TokenizerFast", "gpt2"):
        return {"model": model, "pre_tokenizer": to_bytes}
    if name in ("Qwen2Tokenizer", "Qwen2TokenizerFast", "qwen2", "qwen3"):
        pattern = {"Regex": PRE_TOKENIZERS["qwen2"].patterns[0]}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        stage = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
        return {"model": model, "pre_tokenizer": stage, "normalizer": {"type": "NFC"}}
    raise JaxirError(f"{name} needs a tokenizer.json; transformers' save_pretrained writes one")


def _word_pieces(text: str, settings: Json) -> Json:
    ids = {piece: token for token, piece in enumerate(text.removesuffix("\n").split("\n"))}
    markers = [marker for marker in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if marker in ids]
    return {
        "model": {"type": "WordPiece", "vocab": ids},
        "added_tokens": [{"id": ids[marker], "content": marker, "special": True} for marker in markers],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "normalizer": {
            "type": "BertNormalizer",
            "lowercase": settings.get("do_lower_case", True),
            "strip_accents": settings.get("strip_accents"),
        },
    }


def _rwkv(text: str) -> Json:
    """Each line is an id, a Python literal and a length. Id 0 parts texts, and a blank line ends a turn."""
    ids = {}
    for line in filter(None, text.split("\n")):
        token, _, rest = line.partition(" ")
        value = ast.literal_eval(rest.rpartition(" ")[0])
        if not isinstance(value, str | bytes):
            raise JaxirError(f"{line!r:.80} is not a token")
        ids[repr(value.encode() if isinstance(value, str) else value)[2:-1]] = int(token)
    roles = {"bos": 0, "eos": 0, "eot": ids.get(r"\n\n")}
    keys = {
        f"{PREFIX}{role}_token_id": np.uint32(token) for role, token in roles.items() if token is not None
    }
    return {
        "model": {"vocab": ids},
        "added_tokens": [{"id": 0, "content": "<s>", "special": True}],
        "gguf": keys | {PREFIX + "model": "rwkv"},
    }


def optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
