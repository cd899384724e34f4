"""SentencePiece's unigram model, which GGUF calls "t5": the split with the best sum of scores."""

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from jaxir.errors import JaxirError
from jaxir.text.codec import Codec, library_ids
from jaxir.text.vocabulary import PREFIX, Kind, Vocabulary, stored_bytes


class Unigrams(Codec):
    marks_spaces = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        self.space_at_start = self.space_after_marker = vocabulary.flag("add_space_prefix", default=False)
        if (unknown := vocabulary.token_id("unknown")) is None:
            raise JaxirError("a unigram vocabulary needs a token for unknown characters")
        ids, scores = vocabulary.utf8_ids(Kind.NORMAL), vocabulary.per_token("scores", default=0).tolist()
        self._ids = [unknown, *ids.values()]
        pieces = [(" ", 0.0), *((piece, float(scores[token])) for piece, token in ids.items())]
        self._model = Tokenizer(models.Unigram(pieces, 0, False))
        steps: list[normalizers.Normalizer] = []
        if vocabulary.flag("normalizer.nfc", default=False):
            steps.append(normalizers.NFC())
        if table := vocabulary.data("precompiled_charsmap"):
            try:
                steps.append(normalizers.Precompiled(table))
            except Exception as error:  # the library raises nothing narrower
                raise JaxirError(f"{PREFIX}precompiled_charsmap is malformed: {error}") from None
        if vocabulary.flag("normalizer.plain_spaces", default=False):
            steps.append(normalizers.Replace(Regex(r"\s"), " "))
        if vocabulary.flag("remove_extra_whitespaces", default=False):
            steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(r" \z"), "")]
        self._model.normalizer = normalizers.Sequence(steps)
        self._model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")

    def encode(self, text: str) -> list[int]:
        return [self._ids[index] for index in library_ids(self._model, text)]

    def token_bytes(self, token: int) -> bytes:
        return stored_bytes(self._tokens[token].replace("▁", " "))
