"""The GGUF keys that say how a Hugging Face tokenizer turns text into tokens, for each kind of model."""

import base64
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxir.convert.hf_pre_tokenizers import pre_tokenizer_name
from jaxir.convert.hf_tokenizer_files import Json, optional
from jaxir.errors import JaxirError
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS
from jaxir.text.vocabulary import PREFIX, Kind


def check_model(model: Json) -> None:
    if (kind := model.get("type", "BPE")) not in ("BPE", "Unigram", "WordPiece"):
        raise JaxirError(f"{kind} vocabularies are not supported; BPE, Unigram and WordPiece are")
    if is_unigram(model) and model.get("byte_fallback"):
        raise JaxirError("Unigram with byte fallback is not supported")
    if "merges" in model and (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
        raise JaxirError("BPE with a word prefix or suffix is not supported")


def is_unigram(model: Json) -> bool:
    """Older files do not name their type."""
    return model.get("type", "Unigram" if "unk_id" in model else None) == "Unigram"


def model_keys(folder: Path, description: Json, settings: Json, tokens: list[str], kinds: np.ndarray) -> Json:
    model = description["model"]
    if scores := description.get("scores"):
        return {PREFIX + "scores": np.array(scores + [0] * (len(tokens) - len(scores)), np.float32)}
    if "gguf" in description:
        return {}
    if is_unigram(model):
        return _unigram_keys(description, len(tokens))
    if "merges" not in model:
        return _word_piece_keys(description, tokens, kinds)
    if any(step["type"] == "ByteLevel" for step in steps_of(description.get("pre_tokenizer"))):
        return _byte_pair_keys(description)
    keys = _sentence_piece_keys(description, settings, tokens)
    if str(optional(folder / "config.json").get("model_type")).startswith("gemma4"):
        keys |= {PREFIX + "model": "gemma4", PREFIX + "merges": list(map(" ".join, _merges(description)))}
    return keys


def _word_piece_keys(description: Json, tokens: list[str], kinds: np.ndarray) -> Json:
    steps = [*steps_of(description.get("normalizer")), *steps_of(description.get("pre_tokenizer"))]
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise JaxirError("WordPiece is supported only with BERT's normalizer and pre-tokenizer")
    model, lowercase, strip_accents = (
        description["model"],
        steps[0]["lowercase"],
        steps[0].get("strip_accents"),
    )
    inner = model.get("continuing_subword_prefix", "##")
    roles = {"unknown": model.get("unk_token", "[UNK]"), "bos": "[CLS]", "seperator": "[SEP]"}
    splits_chinese = steps[0].get("handle_chinese_chars", True)
    return {
        PREFIX + "model": "bert",
        PREFIX + "tokens": [
            text if kind != Kind.NORMAL else text[len(inner) :] if text.startswith(inner) else "▁" + text
            for text, kind in zip(tokens, kinds, strict=True)
        ],
        PREFIX + "normalizer.lowercase": np.bool_(lowercase),
        PREFIX + "normalizer.strip_accents": np.bool_(lowercase if strip_accents is None else strip_accents),
        **({} if splits_chinese else {PREFIX + "normalizer.split_chinese": np.False_}),
        PREFIX + "add_bos_token": np.True_,
        **{
            f"{PREFIX}{role}_token_id": np.uint32(tokens.index(t)) for role, t in roles.items() if t in tokens
        },
    }


def _unigram_keys(description: Json, size: int) -> Json:
    """SentencePiece squeezes spaces for these models, though their files do not all have a step for it."""
    keys: Json = {}
    for step in [*steps_of(description.get("normalizer")), *steps_of(description.get("pre_tokenizer"))]:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": table}:
                keys[PREFIX + "precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
            case {"type": "Metaspace", "replacement": "▁"}:
                scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space") else "never")
                keys[PREFIX + "add_space_prefix"] = np.bool_(scheme != "never")
            case {"type": "WhitespaceSplit"}:
                keys[PREFIX + "normalizer.plain_spaces"] = np.True_
            case {"type": "Strip"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                pass
            case _:
                raise JaxirError(f"the step {str(step)[:200]} is not supported")
    if PREFIX + "add_space_prefix" not in keys:
        raise JaxirError("Unigram is supported only with the pre-tokenizer Metaspace")
    scores = [score for _, score in description["model"]["vocab"]]
    return keys | {
        PREFIX + "model": "t5",
        PREFIX + "scores": np.array(scores + [0] * (size - len(scores)), np.float32)[:size],
        PREFIX + "unknown_token_id": np.uint32(description["model"]["unk_id"]),
        PREFIX + "remove_extra_whitespaces": np.True_,
    }


def _byte_pair_keys(description: Json) -> Json:
    normalizers = {step["type"] for step in steps_of(description.get("normalizer"))}
    if unknown := normalizers - {"NFC"}:
        raise JaxirError(f"the normalizer {min(unknown)} is not supported")
    whole_words = bool(description["model"].get("ignore_merges"))
    name = pre_tokenizer_name(description["pre_tokenizer"], whole_words)
    keys: Json = {
        PREFIX + "model": "gpt2",
        PREFIX + "pre": "olmo" if normalizers and name == "gpt-2" else name,
        PREFIX + "merges": list(map(" ".join, _merges(description))),
    }
    if whole_words != PRE_TOKENIZERS[name].whole_words:
        keys[PREFIX + "ignore_merges"] = np.bool_(whole_words)
    return keys | ({PREFIX + "normalizer.nfc": np.True_} if normalizers else {})


def _sentence_piece_keys(description: Json, settings: Json, tokens: list[str]) -> Json:
    marks_spaces, prefix = False, "never"
    for step in [*steps_of(description.get("normalizer")), *steps_of(description.get("pre_tokenizer"))]:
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


def steps_of(stage: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for inner in stage.get(key, []):
                yield from steps_of(inner)
    elif stage:
        yield stage


def _merges(description: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in description["model"]["merges"]]
