"""Finds the template record of a file, if it has or implies one (section 8.1.4)."""

import json
from collections.abc import Mapping
from typing import Any

from jaxir.errors import JaxirError
from jaxir.text.record import Record
from jaxir.text.vocabulary import EXCHANGE_MARKERS, Vocabulary

RECORD_KEY = "paperkiln.chat_template"

_FOLD = {"mode": "fold", "join": "\n\n"}
_PAPERKILN = {
    "name": "paperkiln",
    "version": 1,
    "system": _FOLD,
    "user": {"open": "<|user|>", "close": ""},
    "assistant": {"open": "<|assistant|>", "close": "<|endoftext|>"},
    "generation_prompt": "<|assistant|>",
    "stop": {"eos": ["<|endoftext|>"], "turn": ["<|user|>", "<|assistant|>"]},
    "reserved": list(EXCHANGE_MARKERS),
}
_LEGACY_WORD = {
    "name": "paperkiln",
    "version": "legacy-word",
    "system": _FOLD,
    "user": {"open": "user: ", "close": " "},
    "assistant": {"open": "assistant: ", "close": " "},
    "generation_prompt": "assistant:",
    "stop": {"turn": ["user:", "assistant:"]},
}
_CHATML = {
    "version": 1,
    "system": {"mode": "turn", "open": "<|im_start|>system\n", "close": "<|im_end|>\n"},
    "user": {"open": "<|im_start|>user\n", "close": "<|im_end|>\n"},
    "assistant": {"open": "<|im_start|>assistant\n", "close": "<|im_end|>\n"},
    "generation_prompt": "<|im_start|>assistant\n",
    "stop": {"eos": ["<|im_end|>", "<|endoftext|>"]},
    "reserved": ["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
    "markers": ["<|im_start|>", "<|im_end|>"],
}
_BY_ARCHITECTURE: dict[str, dict[str, Any]] = {
    "qwen2": {
        **_CHATML,
        "name": "chatml-qwen2.5",
        "default_system": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    },
    "qwen3": {
        **_CHATML,
        "name": "chatml-qwen3",
        "past_assistant": "strip_think",
        "generation_prompt_nothink": "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    },
    "gemma3": {
        "name": "gemma3",
        "version": 1,
        "bos": "<bos>",
        "content": "trim",
        "system": _FOLD,
        "user": {"open": "<start_of_turn>user\n", "close": "<end_of_turn>\n"},
        "assistant": {"open": "<start_of_turn>model\n", "close": "<end_of_turn>\n"},
        "generation_prompt": "<start_of_turn>model\n",
        "stop": {"eos": ["<end_of_turn>", "<eos>"]},
        "reserved": ["<start_of_turn>", "<end_of_turn>", "<bos>", "<eos>"],
        "markers": ["<start_of_turn>", "<end_of_turn>"],
    },
}


def resolve_record(metadata: Mapping[str, Any], vocabulary: Vocabulary, has_jinja: bool) -> Record | None:
    if RECORD_KEY in metadata:
        return _declared(metadata[RECORD_KEY], vocabulary)
    if vocabulary.has_exchange_markers:
        return Record.from_json(_PAPERKILN)
    if vocabulary.model == "word":
        return Record.from_json(_LEGACY_WORD)
    # A third-party record only restates the model's Jinja template, so that is preferred.
    fields = None if has_jinja else _BY_ARCHITECTURE.get(str(metadata.get("general.architecture")))
    if fields and all(vocabulary.marker_id(marker) is not None for marker in fields["markers"]):
        return Record.from_json(fields)
    return None


def _declared(text: Any, vocabulary: Vocabulary) -> Record:
    try:
        record = Record.from_json(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise JaxirError(f"{RECORD_KEY} is not valid JSON: {error}") from None
    if record.has_tools:
        for marker in record.reserved:
            if marker not in vocabulary.controls.ids:
                raise JaxirError(f"{RECORD_KEY} reserves {marker!r}, which is not a control token")
    return record
