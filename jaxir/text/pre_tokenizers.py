"""How byte-level BPE vocabularies cut text into words, under the names in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Applied in turn. Each match becomes a word, and so does the text between two matches."""
    whole_words: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"


def _gpt4_words(number: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + number
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3_WORDS = _gpt4_words(r"\p{N}{1,3}")
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

# A row's first name is the one that the converter writes.
_ROWS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 olmo mpt phi-2 jais gigachat mellum trillion exaone4 granite-docling": PreTokenizer((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2_WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA3_WORDS,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3_WORDS,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan": PreTokenizer((_gpt4_words(DIGIT),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, DIGIT)),
}

PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
