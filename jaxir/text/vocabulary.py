"""A GGUF file's `tokenizer.ggml.*` keys, checked, and the kind of each token."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from jaxir.errors import JaxirError
from jaxir.pacing import cached_property

PREFIX = "tokenizer.ggml."
END_IDS_KEY = "jaxir.end_token_ids"
SUPPRESSED_KEY = PREFIX + "suppress_tokens"
STRIP_KEYS = {"lstrip": "jaxir.lstrip_token_ids", "rstrip": "jaxir.rstrip_token_ids"}
"""The markers that swallow the white space before them, and after them."""
EXCHANGE_MARKERS = ("<|endoftext|>", "<|user|>", "<|assistant|>")
"""In the IR's own chat vocabularies, these follow `<unk>` at ids 1 to 3."""

END_MARKERS = (
    "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]",
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>",
    "<|flush|>", "<|calls|>", "[e~[", "<|ifm|im_end|>", "<|observation|>",
)  # fmt: skip
_OPENING_MARKERS = ("<start_of_turn>", "<|turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>")
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101},
    "t5": {"eos": 1, "unknown": 2},
}
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Markers:
    """Tokens that are matched whole, before the text around them is tokenized."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = {text: token for text, token in ids.items() if text}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.ids, key=len, reverse=True)
        return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def split(self, text: str) -> list[str | int]:
        """The markers in a text, as ids, and the runs of text between them."""
        return [self.ids[part] if n % 2 else part for n, part in enumerate(self.pattern.split(text)) if part]


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        if PREFIX + "tokens" not in metadata:
            raise JaxirError(f"the model has no tokenizer ({PREFIX}tokens is missing), so it takes only ids")
        self.model = self.string("model")
        self.tokens = self.strings("tokens")
        if not self.tokens:
            raise JaxirError(f"{PREFIX}tokens is empty")
        self.has_exchange_markers = self.tokens[:4] == ["<unk>", *EXCHANGE_MARKERS]
        self.kinds = self._kinds()
        self.control_ids = frozenset(self.of_kind(Kind.CONTROL, Kind.UNKNOWN))
        self.controls = Markers({self.tokens[token]: token for token in sorted(self.control_ids)})
        self.added = Markers({self.tokens[token]: token for token in self.of_kind(Kind.USER_DEFINED)})

    def of_kind(self, *kinds: Kind) -> list[int]:
        return np.flatnonzero(np.isin(self.kinds, kinds)).tolist()

    def utf8_ids(self, *kinds: Kind) -> dict[str, int]:
        """The tokens of these kinds that text can hold."""
        ids = {self.tokens[token]: token for token in self.of_kind(*kinds)}
        if _NOT_UTF8.search("".join(ids)):
            return {text: token for text, token in ids.items() if not _NOT_UTF8.search(text)}
        return ids

    def marker_id(self, text: str) -> int | None:
        return self.controls.ids.get(text, self.added.ids.get(text))

    def end_ids(self) -> frozenset[int]:
        markers = self.controls.ids
        ends = {markers[marker] for marker in END_MARKERS if marker in markers}
        if "<|return|>" in markers or "<|flush|>" in markers:  # then <|end|> closes only one part of a reply
            ends -= {markers.get("<|end|>")}
        ends.update(token for role in _END_ROLES if (token := self.token_id(role)) is not None)
        return self._listed_ids(END_IDS_KEY).union(ends)

    def stripping_ids(self) -> tuple[frozenset[int], frozenset[int]]:
        """As `STRIP_KEYS` lists them. Other converters drop these, so Phi-3's are known by its name."""
        before, after = map(self._listed_ids, STRIP_KEYS.values())
        is_phi_3 = re.search(r"phi.?3", str(self._metadata.get("general.name")), re.IGNORECASE)
        if is_phi_3 and self.model == "llama" and STRIP_KEYS["rstrip"] not in self._metadata:
            markers = self.controls.ids | self.added.ids
            after = frozenset(markers[text] for text in markers.keys() - {"<unk>", "<s>", "<|endoftext|>"})
        return before, after

    def _listed_ids(self, key: str) -> frozenset[int]:
        listed = self._metadata.get(key, [])
        if not isinstance(listed, list | np.ndarray) or not all(map(self.has, listed)):
            raise JaxirError(f"{key} must be an array of token ids")
        return frozenset(map(int, listed))

    def padding_ids(self) -> list[int]:
        """The placeholders for spare rows of the output. An end token is never one, whatever its type."""
        return sorted(set(self.of_kind(Kind.UNUSED)) - self.end_ids())

    def has(self, token: object) -> bool:
        if not isinstance(token, int | np.integer) or isinstance(token, bool):
            return False
        return 0 <= int(token) < len(self.tokens)

    def token_id(self, role: str) -> int | None:
        """The token that has a role such as "bos", if there is one."""
        if self.model == "word":  # its exporter fills these keys with <unk> or any word
            return None
        key = f"{PREFIX}{role}_token_id"
        if key not in self._metadata:
            default = _DEFAULT_IDS.get(self.model, {}).get(role)
            return default if self.has(default) else None
        token = self._metadata[key]
        if isinstance(token, int | np.integer) and int(token) in (-1, 2**32 - 1):  # converters' "none"
            return None
        if not self.has(token):
            raise JaxirError(f"{key} is {token}, but the vocabulary has {len(self.tokens):,} tokens")
        return int(token)

    def flag(self, name: str, default: bool) -> bool:
        value = self._metadata.get(PREFIX + name, default)
        if not isinstance(value, bool | np.bool_):
            raise JaxirError(f"{PREFIX}{name} must be true or false")
        return bool(value)

    def string(self, name: str, default: str | None = None) -> str:
        value = self._metadata.get(PREFIX + name, default)
        if not isinstance(value, str):
            raise JaxirError(f"{PREFIX}{name} is missing or is not a string")
        return value

    def strings(self, name: str) -> list[str]:
        value = self._metadata.get(PREFIX + name)
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            raise JaxirError(f"{PREFIX}{name} is missing or is not an array of strings")
        return value

    def data(self, name: str) -> bytes:
        value = self._metadata.get(PREFIX + name, np.zeros(0, np.uint8))
        if not isinstance(value, np.ndarray) or value.dtype.itemsize != 1:
            raise JaxirError(f"{PREFIX}{name} must be an array of bytes")
        return value.tobytes()

    def per_token(self, name: str, default: int) -> np.ndarray:
        count = len(self.tokens)
        value = self._metadata.get(PREFIX + name, np.full(count, default))
        if isinstance(value, list) and set(map(type, value)) <= {int, float}:
            value = np.array(value)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or value.shape != (count,):
            raise JaxirError(f"{PREFIX}{name} must hold one number for each of the {count:,} tokens")
        return value

    def _kinds(self) -> np.ndarray:
        """The stored types, mended where older converters wrote them wrongly or not at all."""
        stored = self.per_token("token_type", Kind.NORMAL)
        kinds = np.where(np.isin(stored, list(Kind)), stored, Kind.NORMAL).astype(np.int8)
        for token in np.flatnonzero(kinds == Kind.USER_DEFINED):
            if self.tokens[token] == f"[PAD{token}]":
                kinds[token] = Kind.UNUSED
        kinds[self._mistyped_markers(kinds)] = Kind.CONTROL
        for role in ("bos", "eos", "eot", "eom", "unknown"):
            named = self.token_id(role)
            if named is not None and re.fullmatch("<.+>", self.tokens[named]):
                kinds[named] = Kind.CONTROL
        if self.has_exchange_markers:
            kinds[1:4] = Kind.CONTROL
        return kinds

    def _mistyped_markers(self, kinds: np.ndarray) -> list[int]:
        """The tokens that open or end a turn, by their text. In Gemma and Qwen, </s> is HTML's."""
        markers = {*END_MARKERS, *_OPENING_MARKERS}
        found = [token for token, text in enumerate(self.tokens) if text in markers]
        if self.model == "word":
            return found
        if self.model == "bpe":  # its merges may spell anything
            return [token for token in found if kinds[token] == Kind.USER_DEFINED]
        html = (Kind.NORMAL, Kind.USER_DEFINED) if "<eos>" in self.tokens[:4] else (Kind.NORMAL,)
        return [token for token in found if self.tokens[token] != "</s>" or kinds[token] not in html]


def stored_bytes(token: str) -> bytes:
    """A token's string as the file has it, which need not be UTF-8."""
    return token.encode("utf-8", "surrogateescape")


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise JaxirError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxirError(
            f"{what} is not valid Unicode: it holds the lone surrogate U+{ord(text[error.start]):04X}"
        ) from None
