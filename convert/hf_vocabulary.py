"""Reads the tokenizer of a Hugging Face folder as GGUF keys, which llama.cpp reads too."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.convert.hf_framing import framing_keys
from jaxir.convert.hf_tokenizer_files import Json, describe, optional
from jaxir.convert.hf_tokenizer_models import check_model, is_unigram, model_keys, steps_of
from jaxir.errors import JaxirError
from jaxir.files import read_text
from jaxir.text.chat import JINJA_KEY
from jaxir.text.sentence_pieces import BYTE_TOKENS
from jaxir.text.vocabulary import END_IDS_KEY, PREFIX, STRIP_KEYS, Kind

MAX_TOKENS = 2**21

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_GLM_ENDS = {"eot": "<|user|>", "eom": "<|observation|>"}  # llama.cpp stops on them only in these roles
_WITH_PROCESSORS_TEMPLATE = ("mistral3", "qwen3_vl", "qwen3_vl_moe")
_LOOKS_LIKE_CONTROL = re.compile("<[|\uff5c].*[|\uff5c]>")  # some models forget to call these special


def vocabulary_metadata(folder: Path, size: int | None) -> dict[str, Any]:
    """The folder's tokenizer, padded to `size` tokens, and its chat templates. Empty if it has none."""
    try:
        settings = optional(folder / "special_tokens_map.json") | optional(folder / "tokenizer_config.json")
        if not (description := describe(folder, settings)):
            return {}
        check_model(description["model"])
        added = _added_tokens(description, settings)
        tokens, kinds = _tokens(description, added, size)
        keys = {
            PREFIX + "tokens": tokens,
            PREFIX + "token_type": kinds,
            **_role_keys(folder, description, settings, tokens),
            **model_keys(folder, description, settings, tokens, kinds),
            **description.get("gguf", {}),
            **_strip_keys(added, len(tokens)),
            **_template_keys(folder, settings),
        }
        return keys | framing_keys(folder, description, settings, keys)
    except JaxirError as error:
        raise JaxirError(f"the tokenizer in {folder}: {error}") from None
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:  # of another shape
        raise JaxirError(f"the tokenizer in {folder} is malformed: {type(error).__name__}: {error}") from None


def _strip_keys(added: dict[int, Json], size: int) -> Json:
    found = {key: [n for n in added if added[n].get(side) and n < size] for side, key in STRIP_KEYS.items()}
    return {key: np.array(ids, np.int32) for key, ids in found.items() if ids}


def _added_tokens(description: Json, settings: Json) -> dict[int, Json]:
    """RWKV's settings list its blank line here, which must not be cut out of longer tokens."""
    stated = {} if "gguf" in description else settings.get("added_tokens_decoder", {})
    listed = {entry["id"]: entry for entry in description.get("added_tokens") or []}
    return {int(token): entry for token, entry in stated.items()} | listed


def _tokens(description: Json, added: dict[int, Json], size: int | None) -> tuple[list[str], np.ndarray]:
    vocab = description["model"]["vocab"]
    if is_unigram(description["model"]):
        entries = {token: (text, Kind.NORMAL) for token, (text, _) in enumerate(vocab)}
    else:
        entries = {token: (text, Kind.NORMAL) for text, token in vocab.items()}
    if description["model"].get("byte_fallback"):
        entries |= {token: (text, Kind.BYTE) for token, (text, _) in entries.items() if text in BYTE_TOKENS}
    marks_spaces = "▁" in vocab  # which a byte-level vocabulary would spell otherwise
    for token, entry in added.items():
        if _LOOKS_LIKE_CONTROL.fullmatch(text := entry["content"]) or entry.get("special"):
            entries[token] = (text, Kind.CONTROL)
        elif "▁" not in text or not marks_spaces:
            entries[token] = (text, Kind.USER_DEFINED)
        elif entry.get("normalized", True):  # it is looked for once the text's spaces are "▁"
            entries[token] = (text.replace("▁", " "), Kind.USER_DEFINED)
        else:  # spaces come to it by merges, if at all
            entries.setdefault(token, (text, Kind.USER_DEFINED))

    if not entries or not all(isinstance(token, int) and 0 <= token < MAX_TOKENS for token in entries):
        raise JaxirError(f"it must have tokens, with ids from 0 to {MAX_TOKENS - 1:,}")
    size = max(entries) + 1 if size is None else size
    if size > MAX_TOKENS:
        raise JaxirError(f"{size:,} tokens are past the limit of {MAX_TOKENS:,}")
    # An added token that the model has no row for is left out, as it could never be run.
    if (highest := max(entries.keys() - added.keys(), default=0)) >= size:
        raise JaxirError(f"it has ids up to {highest:,}, but the model has {size:,} rows")
    rows = [entries.get(token) or (f"[PAD{token}]", Kind.UNUSED) for token in range(size)]
    return [text for text, _ in rows], np.array([kind for _, kind in rows], np.int32)


def _role_keys(folder: Path, description: Json, settings: Json, tokens: list[str]) -> Json:
    """BOS, the end tokens and the rest. The tokenizer's files name them; the model's give their ids."""
    ids = {text: token for token, text in enumerate(tokens)}
    configs = [optional(folder / "config.json"), optional(folder / "generation_config.json")]
    keys: Json = {}
    for role, gguf_role in _ROLES.items():
        name = settings.get(f"{role}_token") or ""
        found = [ids.get(name["content"] if isinstance(name, dict) else name)]
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        valid = [token for token in found if isinstance(token, int) and 0 <= token < len(tokens)]
        if valid:
            keys[f"{PREFIX}{gguf_role}_token_id"] = np.uint32(valid[0])
        if role == "eos" and len(set(valid)) > 1:
            keys[END_IDS_KEY] = np.array(sorted(set(valid)), np.int32)
            if set(map(ids.get, _GLM_ENDS.values())) <= set(valid):
                keys |= {f"{PREFIX}{end}_token_id": np.uint32(ids[text]) for end, text in _GLM_ENDS.items()}

    steps = steps_of(description.get("post_processor"))
    opens_with_token = any("SpecialToken" in step["single"][0] for step in steps if "single" in step)
    stated = settings.get("add_bos_token")
    keys[PREFIX + "add_bos_token"] = np.bool_(stated if isinstance(stated, bool) else opens_with_token)
    return keys


def _template_keys(folder: Path, settings: Json) -> Json:
    stated = settings.get("chat_template") or []
    if not stated and optional(folder / "config.json").get("model_type") in _WITH_PROCESSORS_TEMPLATE:
        stated = optional(folder / "chat_template.json").get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {t["name"]: t["template"] for t in stated}
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    if not all(isinstance(source, str) for source in templates.values()):
        raise JaxirError("a chat template must be a string")
    keys: Json = {JINJA_KEY: templates.pop("default")} if "default" in templates else {}
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"{JINJA_KEY}.{name}": source for name, source in templates.items()}
