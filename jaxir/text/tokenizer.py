"""The tokenizer that a GGUF file describes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxir.errors import JaxirError
from jaxir.pacing import cached_property, pace
from jaxir.text.byte_pairs import BytePairs
from jaxir.text.character_pairs import CharacterPairs
from jaxir.text.codec import Codec
from jaxir.text.id_pairs import IdPairs
from jaxir.text.longest_match import LongestMatch
from jaxir.text.pre_tokenizers import pre_tokenizer_of
from jaxir.text.sentence_pieces import SentencePieces
from jaxir.text.unigrams import Unigrams
from jaxir.text.vocabulary import PREFIX, Vocabulary, check_text, stored_bytes
from jaxir.text.word_pieces import WordPieces
from jaxir.text.words import Words


def _pairs(vocabulary: Vocabulary) -> Codec:
    pre = pre_tokenizer_of(vocabulary)
    return BytePairs(vocabulary, pre) if pre.byte_level else CharacterPairs(vocabulary, pre)


_CODECS: dict[str, Callable[[Vocabulary], Codec]] = {
    "gpt2": _pairs,
    "gemma4": _pairs,
    "whitespace": _pairs,
    "llama": SentencePieces,
    "t5": Unigrams,
    "bert": WordPieces,
    "rwkv": LongestMatch,
    "bpe": IdPairs,
    "word": Words,
}


class Tokenizer:
    """Text to ids and back, from a GGUF file's metadata.

    Members with an underscore are shared with the rest of `jaxir.text`, and with nothing else.
    """

    bos_id: int | None
    adds_bos: bool
    """Whether this model's prompts start with BOS."""
    end_ids: frozenset[int]
    """The tokens that end a generation."""
    padding_ids: frozenset[int]
    """Placeholders for spare rows of the output, which are never to be sampled."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        if vocabulary.model not in _CODECS:
            raise JaxirError(
                f"the tokenizer {vocabulary.model!r} ({PREFIX}model) is not supported; "
                f"these are: {', '.join(_CODECS)}"
            )
        self._codec = _CODECS[vocabulary.model](vocabulary)
        self._marker_ids = vocabulary.control_ids.union(  # the tokens that decode as they are written
            token
            for text, token in vocabulary.added.ids.items()
            if not (self._codec.marks_spaces and "▁" in text)
        )
        self.bos_id = vocabulary.token_id("bos")
        # Gemma 4 needs BOS, though early files of it say otherwise.
        wanted = vocabulary.flag("add_bos_token", self._codec.adds_bos) or vocabulary.model == "gemma4"
        self.adds_bos = wanted and self.bos_id is not None
        self._strip_before, self._strip_after = vocabulary.stripping_ids()
        self.end_ids = vocabulary.end_ids()
        self.padding_ids = frozenset(vocabulary.padding_ids())

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_bos: bool = False, special: bool = False) -> list[int]:
        """The ids of a text. Control markers such as `<|im_end|>` are plain text unless `special` is set.

        `add_bos` puts BOS first, if the vocabulary has one and it is not there already.
        """
        check_text(text, "the text to encode")
        ids = self._encode_parts(self._vocabulary.controls.split(text) if special else [text])
        if add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """The text of some ids, with control tokens if `special`. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self._reader(special), _listed(ids))).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. A control token gives its marker."""
        if not self._vocabulary.has(token):
            raise JaxirError(f"{token!r} is not a token id: ids are integers from 0 to {len(self) - 1}")
        if token in self._marker_ids:
            return stored_bytes(self._vocabulary.tokens[token])
        return b"" if token in self.padding_ids else self._codec.token_bytes(token)

    def _encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encode runs of plain text, with the ids of control tokens between them."""
        added = self._vocabulary.added
        runs = [run for part in parts for run in (added.split(part) if isinstance(part, str) else [part])]
        ids: list[int] = []
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if isinstance(run, int):
                ids.append(run)
                continue
            run = run.lstrip() if before in self._strip_after else run
            if run := run.rstrip() if after in self._strip_before else run:
                pace(4 + len(run))
                spaced = self._codec.space_after_marker if ids else self._codec.space_at_start
                ids += self._codec.encode(" " + run if spaced else run)
        return ids

    @cached_property
    def _known_bytes(self) -> dict[int, bytes]:
        """Of the tokens that have been read."""
        return {}

    def _reader(self, special: bool, after: Iterable[int] = ()) -> Callable[[int], bytes]:
        """A function to call on each token of a sequence in turn. It drops the spaces that encoding adds."""
        space_was_added, known = self._codec.space_at_start, self._known_bytes

        def read(token: int) -> bytes:
            nonlocal space_was_added
            data = known.get(token) if type(token) is int else None
            if data is None:
                data = known[token] = self.token_bytes(token)
            if token in self._marker_ids:
                space_was_added = self._codec.space_after_marker or (space_was_added and token == self.bos_id)
                return data if special or token not in self._vocabulary.control_ids else b""
            if space_was_added and data:
                space_was_added = False
                return data.removeprefix(b" ")
            return data

        # Two tokens settle it. A prompt may hold ids that have no text, such as state tokens.
        for token in filter(self._vocabulary.has, _listed(after)[-2:]):
            read(token)
        return read


def _listed(ids: Any) -> list[int]:
    """Ids from any iterable, or from a NumPy or JAX array in one transfer."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise JaxirError(f"expected a sequence of token ids, not {type(ids).__name__}")
    return list(values)
