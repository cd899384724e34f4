"""Reads the tokenizer of a Hugging Face folder as GGUF keys, which llama.cpp reads too."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError
from jaxir.text.chat import JINJA_KEY
from jaxir.text.pre_tokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from jaxir.text.sentence_pieces import BYTE_TOKENS
from jaxir.text.vocabulary import END_IDS_KEY, PREFIX, Kind

MAX_TOKENS = 2**21

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_LOOKS_LIKE_CONTROL = re.compile("<[|\uff5c].*[|\uff5c]>")  # some models forget to call these special

Json = dict[str, Any]


def vocabulary_metadata(folder: Path, size: int | None) -> dict[str, Any]:
    """The folder's tokenizer, padded to `size` tokens, and its chat templates. Empty if it has none."""
    try:
        if not (description := _description(folder)):
            return {}
        settings = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
        tokens, kinds = _tokens(description, settings, size)
        byte_level = any(step["type"] == "ByteLevel" for step in _steps(description.get("pre_tokenizer")))
        if byte_level:
            model = _byte_pair_keys(description)
        else:
            model = _sentence_piece_keys(description, settings, tokens)
        return {
            **model,
            PREFIX + "tokens": tokens,
            PREFIX + "token_type": kinds,
            **_role_keys(folder, description, settings, tokens),
            **_template_keys(folder, settings),
        }
    except JaxirError as error:
        raise JaxirError(f"the tokenizer in {folder}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # JSON of another shape
        raise JaxirError(f"the tokenizer in {folder} is malformed: {type(error).__name__}: {error}") from None


def _description(folder: Path) -> Json | None:
    """tokenizer.json, or what it would say for the two files that GPT-2 came with."""
    if (folder / "tokenizer.json").exists():
        description = read_json(folder / "tokenizer.json")
        model = description["model"]
        if (kind := model.get("type", "BPE" if "merges" in model else "untyped")) != "BPE":
            raise JaxirError(f"{kind} vocabularies are not supported; BPE is")
        if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise JaxirError("BPE with a word prefix or suffix is not supported")
        return description
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        # These files do not say how text is cut into words. The class does.
        settings = _optional(folder / "tokenizer_config.json")
        name = settings.get("tokenizer_class") or _optional(folder / "config.json").get("model_type")
        if name not in ("GPT2Tokenizer", "GPT2TokenizerFast", "gpt2"):
            raise JaxirError(f"{name} needs a tokenizer.json; transformers' save_pretrained writes one")
        lines = _read_text(folder / "merges.txt").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return {
            "model": {"vocab": read_json(folder / "vocab.json"), "merges": merges},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": settings.get("add_prefix_space")},
        }
    if (folder / "tokenizer.model").exists():
        raise JaxirError("tokenizer.model needs a tokenizer.json; transformers' save_pretrained writes one")
    return None


def _tokens(description: Json, settings: Json, size: int | None) -> tuple[list[str], np.ndarray]:
    entries = {token: (text, Kind.NORMAL) for text, token in description["model"]["vocab"].items()}
    if description["model"].get("byte_fallback"):
        entries |= {token: (text, Kind.BYTE) for token, (text, _) in entries.items() if text in BYTE_TOKENS}
    added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in description.get("added_tokens") or []}
    for token, entry in added.items():
        is_control = _LOOKS_LIKE_CONTROL.fullmatch(entry["content"]) or entry.get("special")
        entries[token] = (entry["content"], Kind.CONTROL if is_control else Kind.USER_DEFINED)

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


def _byte_pair_keys(description: Json) -> Json:
    normalizers = {step["type"] for step in _steps(description.get("normalizer"))}
    if unknown := normalizers - {"NFC"}:
        raise JaxirError(f"the normalizer {min(unknown)} is not supported")
    patterns = tuple(pattern for step in _steps(description["pre_tokenizer"]) for pattern in _patterns(step))
    structure = (patterns, bool(description["model"].get("ignore_merges")))
    names = [name for name, pre in PRE_TOKENIZERS.items() if (pre.patterns, pre.whole_words) == structure]
    if not names:
        raise JaxirError(f"no known pre-tokenizer splits by {patterns} with ignore_merges={structure[1]}")
    keys = {
        PREFIX + "model": "gpt2",
        PREFIX + "pre": "olmo" if normalizers and "olmo" in names else names[0],
        PREFIX + "merges": [f"{left} {right}" for left, right in _merges(description)],
    }
    return keys | ({PREFIX + "normalizer.nfc": np.True_} if normalizers else {})


def _patterns(step: Json) -> list[str]:
    """One step of a pre-tokenizer, as the expressions whose matches it makes words of."""
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [GPT2_WORDS] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise JaxirError(f"the pre-tokenizer step {step} is not supported")


def _sentence_piece_keys(description: Json, settings: Json, tokens: list[str]) -> Json:
    marks_spaces, prefix = False, "never"
    for step in [*_steps(description.get("normalizer")), *_steps(description.get("pre_tokenizer"))]:
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = "always" if settings.get("legacy", True) else "first"
            case {"type": "Metaspace", "replacement": "▁"}:
                marks_spaces = True
                prefix = step.get("prepend_scheme", "always" if step.get("add_prefix_space") else "never")
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # no space is left to split at
            case _:
                raise JaxirError(f"the step {str(step)[:200]} is not supported")
    if not marks_spaces:
        raise JaxirError("it is neither byte-level BPE nor SentencePiece")
    # SentencePiece joins the pair whose piece has the best score, where BPE takes the earliest merge.
    merges = _merges(description)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return {
        PREFIX + "model": "llama",
        PREFIX + "pre": "default",
        PREFIX + "scores": np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32),
        PREFIX + "add_space_prefix": np.bool_(prefix != "never"),
        PREFIX + "metaspace.prepend_scheme": prefix,
    }


def _role_keys(folder: Path, description: Json, settings: Json, tokens: list[str]) -> Json:
    """BOS, the end tokens and the rest. The tokenizer's files name them; the model's give their ids."""
    ids = {text: token for token, text in enumerate(tokens)}
    configs = [_optional(folder / "config.json"), _optional(folder / "generation_config.json")]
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

    steps = _steps(description.get("post_processor"))
    opens_with_token = any("SpecialToken" in step["single"][0] for step in steps if "single" in step)
    stated = settings.get("add_bos_token")
    keys[PREFIX + "add_bos_token"] = np.bool_(stated if isinstance(stated, bool) else opens_with_token)
    return keys


def _template_keys(folder: Path, settings: Json) -> Json:
    stated = settings.get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {t["name"]: t["template"] for t in stated}
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = _read_text(path)
    if (folder / "chat_template.jinja").exists():
        templates["default"] = _read_text(folder / "chat_template.jinja")
    if not all(isinstance(source, str) for source in templates.values()):
        raise JaxirError("a chat template must be a string")
    keys: Json = {JINJA_KEY: templates.pop("default")} if "default" in templates else {}
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"{JINJA_KEY}.{name}": source for name, source in templates.items()}


def _steps(stage: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for inner in stage.get(key, []):
                yield from _steps(inner)
    elif stage:
        yield stage


def _merges(description: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in description["model"]["merges"]]


def _optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise JaxirError(f"cannot read {path.name}: {error}") from None
