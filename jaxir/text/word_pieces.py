"""BERT's WordPiece, which GGUF calls "bert". Spacing is lost, and so are case and accents by default."""

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec, library_ids
from jaxir.text.vocabulary import Kind, Vocabulary, stored_bytes

_CONTINUES = " "  # marks a piece inside a word. Unlike BERT's "##", no word can hold it


class WordPieces(Codec):
    """In GGUF, a piece that starts a word has "▁" before it."""

    adds_bos = space_at_start = space_after_marker = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        if (unknown := vocabulary.token_id("unknown")) is None:
            raise JaxirError("a WordPiece vocabulary needs a token for unknown words")
        ids = {
            piece[1:] if piece.startswith("▁") else _CONTINUES + piece: token
            for piece, token in vocabulary.utf8_ids(Kind.NORMAL).items()
        }
        self._model = Tokenizer(
            models.WordPiece(ids | {"\n": unknown}, unk_token="\n", continuing_subword_prefix=_CONTINUES)
        )
        lowercase = vocabulary.flag("normalizer.lowercase", default=True)
        strip_accents = vocabulary.flag("normalizer.strip_accents", default=lowercase)
        self._model.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=vocabulary.flag("normalizer.split_chinese", default=True),
            strip_accents=strip_accents,
            lowercase=lowercase,
        )
        self._model.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def encode(self, text: str) -> list[int]:
        return library_ids(self._model, text)

    def token_bytes(self, token: int) -> bytes:
        return stored_bytes(self._tokens[token].replace("▁", " "))
