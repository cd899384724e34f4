"""BPE over characters, as Gemma 4 has it: SentencePiece's tokens, joined in the order of a list of merges."""

from itertools import count

from tokenizers import pre_tokenizers

from jaxir.text.pre_tokenizers import PreTokenizer
from jaxir.text.sentence_pieces import SentencePieces
from jaxir.text.vocabulary import Vocabulary


class CharacterPairs(SentencePieces):
    def __init__(self, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        self.adds_bos = pre.adds_bos
        self.space_at_start = vocabulary.string("metaspace.prepend_scheme", default="never") == "first"
        self._pre, self._splits = pre, pre_tokenizers.Sequence(pre.splits())
        merges = vocabulary.strings("merges")
        self._ranks = dict(zip(reversed(merges), count(len(merges), -1), strict=False))
        self._read_pieces(vocabulary)

    def _words(self, text: str) -> list[str]:
        runs = (run for run, _ in self._splits.pre_tokenize_str(self._pre.rewrite(text)))
        kept = (run for run in runs if self._pre.keeps_spaces or not run.isspace())
        return [word for run in kept for word in self._word_starts.split(run)]

    def _encode_word(self, word: str) -> list[int]:
        is_one_token = self._pre.whole_newlines and word in self._ids and not word.strip("\n")
        return [self._ids[word]] if is_one_token else super()._encode_word(word)

    def _rule(self, left: str, right: str) -> tuple[float, str] | None:
        if (piece := left + right) not in self._ids:
            return None
        rank = self._ranks.get(f"{left.replace(' ', '▁')} {right.replace(' ', '▁')}")
        return None if rank is None else (rank, piece)
