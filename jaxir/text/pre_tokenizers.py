"""How BPE vocabularies cut text into words, under the names in `tokenizer.ggml.pre`."""

import re
from dataclasses import dataclass, replace

from tokenizers import Regex, pre_tokenizers

from jaxir.errors import JaxirError
from jaxir.text import word_patterns as words
from jaxir.text.vocabulary import PREFIX, Vocabulary
from jaxir.text.word_patterns import (
    DIGIT,
    GPT2_WORDS,
    LINES,
    NUMBER,
    ODD_DIGITS,
    SIGNS,
    THREE_DIGITS,
    cased_words,
    deepseek_words,
    gpt4_words,
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Applied in turn. Each match becomes a word, and so does the text between two matches."""
    whole_words: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    whole_newlines: bool = False
    """The same, for a run of newlines alone."""
    adds_bos: bool = False
    byte_level: bool = True
    """Whether merges start from bytes. Otherwise they start from characters, as SentencePiece's do."""
    rewrites: tuple[tuple[str, str], ...] = ()
    """Patterns to replace before the text is cut."""
    lowers_case: bool = False
    keeps_spaces: bool = True

    def rewrite(self, text: str) -> str:
        for pattern, replacement in self.rewrites:
            text = re.sub(pattern, replacement, text)
        return text.lower() if self.lowers_case else text

    def splits(self) -> list[pre_tokenizers.PreTokenizer]:
        return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]

    def byte_steps(self) -> list[pre_tokenizers.PreTokenizer]:
        return [*self.splits(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def _row(*patterns: str, whole_words: bool = False, adds_bos: bool = False) -> PreTokenizer:
    return PreTokenizer(patterns, whole_words=whole_words, adds_bos=adds_bos)


_PATHS = SIGNS + r"[\r\n/]*"
_LLAMA3 = gpt4_words(THREE_DIGITS)
_GPT4O = cased_words(THREE_DIGITS, _PATHS)
_TEKKEN = _row(cased_words(DIGIT, _PATHS, suffix=""), whole_words=True, adds_bos=True)
_CHARACTERS = PreTokenizer((LINES,), byte_level=False)
_HALVING_SPACES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"

# A row's first name is the one that the converter writes.
_ROWS = {
    "default": _row(r"[\p{P}$+<=>^~|]+", GPT2_WORDS, NUMBER, "[0-9]{3}"),
    "falcon": _row(r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"),
    "gpt-2 olmo mpt phi-2 jais gigachat mellum trillion exaone4 granite-docling a.x-4.0 modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _row(GPT2_WORDS),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _row(DIGIT, GPT2_WORDS),
    "chameleon": _row(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        GPT2_WORDS,
        adds_bos=True,
    ),
    "bloom poro-chat gpt3-finnish": _row(words.BLOOM_WORDS),
    "viking": _row(words.BLOOM_WORDS, DIGIT),
    # After GPT-4
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _row(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _row(_LLAMA3),
    "glm4 glm5": _row(_LLAMA3, whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 domyn-edge solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _row(gpt4_words(DIGIT)),
    "qwen35": _row(gpt4_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _row(gpt4_words(DIGIT, signs=SIGNS)),
    "ufakzeka": _row(gpt4_words(DIGIT).removeprefix(words.CONTRACTION + "|")),
    "laguna": _row(LINES, gpt4_words(DIGIT)),
    "minicpm5": _row(THREE_DIGITS, gpt4_words(NUMBER), whole_words=True),
    "jais-2": _row(gpt4_words(THREE_DIGITS, spaces=rf"(?<![^\S\r\n])\s*[\r\n]+|{_HALVING_SPACES}")),
    "k2-horizon": _row(gpt4_words(THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+")),
    "exaone-moe": _row(gpt4_words(DIGIT, r"\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*", SIGNS + r"[\r\n/]?")),
    # After GPT-4o
    "gpt-4o llama4 kanana2 talkie minimax-m2": _row(_GPT4O),
    "inkling2 granite-embed-multi-97m": _row(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": _row(r"(?<!\d)\d++\b", ODD_DIGITS, _GPT4O),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(
        _TEKKEN, patterns=(cased_words(NUMBER, _PATHS, suffix=""), ODD_DIGITS, THREE_DIGITS)
    ),
    "nemotron-3.5-embed": replace(_TEKKEN, rewrites=(("(?<=[<\\[])\u200c", ""),)),
    "youtu": _row(words.YOUTU_SCRIPTS, cased_words(DIGIT, _PATHS), whole_words=True),
    "kimi-k2": _row(r"\p{Han}+|" + cased_words(THREE_DIGITS, SIGNS + r"[\r\n]*", unless=r"&&[^\p{Han}]")),
    "flint": _row(THREE_DIGITS, words.HAN_AND_KANA, cased_words(r" ?[\p{P}\p{S}]+[\r\n]*")),
    # After DeepSeek
    "deepseek-llm": _row(*words.DEEPSEEK_LLM_WORDS, NUMBER),
    "deepseek-coder": _row(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", words.EAST_ASIAN, DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _row(THREE_DIGITS, words.HAN_AND_KANA, deepseek_words()),
    "spark2_5": _row(DIGIT, words.HAN_AND_KANA, deepseek_words(r"|[\r\n]|\s+(?!\S)|\s+")),
    "afmoe": _row(NUMBER, ODD_DIGITS, THREE_DIGITS, words.ASIAN_SCRIPTS, deepseek_words()),
    # Tokens that span words
    "superbpe": _row(NUMBER, r"(?<!\d)\d{0,2}\K(?:\d{3})++(?!\d)", r"\d{3}"),
    "zonos3": _row(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    # Over characters
    "gemma4 granite-embed-multi-311m": replace(_CHARACTERS, whole_newlines=True, adds_bos=True),
    "sarvam-moe domyn-small": _CHARACTERS,
    "mmbert": replace(
        _CHARACTERS,
        whole_newlines=True,
        patterns=(LINES, " [^ ]*"),
        rewrites=((r"(?<![^\n])([^ \n])", r" \1"),),
    ),
    "soprano": PreTokenizer(
        (DIGIT, r"\s+|[\p{L}\p{N}_]+"), byte_level=False, rewrites=((r"\s+", " "),), lowers_case=True
    ),
    "whitespace": PreTokenizer((r"\S+",), byte_level=False, keeps_spaces=False),
}

PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}


def pre_tokenizer_of(vocabulary: Vocabulary) -> PreTokenizer:
    name = "gemma4" if vocabulary.model == "gemma4" else vocabulary.string("pre", default="") or "default"
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise JaxirError(f"the pre-tokenizer {name!r} ({PREFIX}pre) is not supported; these are: {known}")
    row = PRE_TOKENIZERS[name]
    return replace(
        row,
        whole_words=vocabulary.flag("ignore_merges", row.whole_words),
        lowers_case=vocabulary.flag("normalizer.lowercase", row.lowers_case),
    )
