"""Compares jaxir's ids with llama-tokenize's on awkward text.

    python scripts/bench/compare_tokenizers.py LLAMA_TOKENIZE [VOCABULARY.gguf ...]

With no vocabulary it checks every pre-tokenizer, on merges that were learnt across word boundaries, so
that a cut in another place changes the ids.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import gguf
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

import jaxir
from jaxir.text.pre_tokenizers import PRE_TOKENIZERS

FRAGMENTS = [
    *"aZ'_/-.,!?()[]<>$+=^~|`#\"\\ \t\r\n05",
    *("  ", "     ", "\n\n", "'s", "'LL", "'re", " word", "Word", "WORD", "12", "345", "67890"),
    *("naïve", " мир", "东京", "の", "한글", "ไทย", "हिन्दी", "e\u0301", "½", "\u00a0", "。", "…", "€", "🦙"),
]
DISPUTED = re.compile("[0-9½\u0301\u0900-\u097f]")


def awkward_text() -> str:
    return "".join(random.Random(0).choices(FRAGMENTS, k=1500))


def learn(text: str, byte_level: bool) -> tuple[list[str], list[str]]:
    model = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        model.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", *([] if byte_level else (f"<0x{byte:02X}>" for byte in range(256)))],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    model.train_from_iterator([text[at : at + 3] for at in range(len(text))], trainer)
    learnt = json.loads(model.to_str())["model"]
    merges = [" ".join(pair) for pair in learnt["merges"] if "\n" not in "".join(pair)]
    return sorted(learnt["vocab"], key=learnt["vocab"].get), merges


def vocabularies(folder: Path, text: str) -> Iterator[Path]:
    learnt = {byte_level: learn(text, byte_level) for byte_level in (False, True)}
    for name, row in PRE_TOKENIZERS.items():
        tokens, merges = learnt[row.byte_level]
        if name == "soprano":  # it has no byte tokens to fall back on
            tokens = list(dict.fromkeys([*tokens, " ", *text.lower()]))
        writer = gguf.GGUFWriter(folder / f"{name}.gguf", "llama")
        writer.add_tokenizer_model("whitespace" if name == "whitespace" else "gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_list(tokens)
        writer.add_token_merges(merges)
        writer.add_unk_token_id(0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        yield folder / f"{name}.gguf"


def difference(program: str, vocabulary: Path, text: str) -> str:
    """The tokens around the first place where the two differ, or nothing."""
    command = [program, "-m", str(vocabulary), "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if result.returncode:
        return f"llama-tokenize ended with status {result.returncode}"
    tokenizer = jaxir.load_tokenizer(vocabulary)
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = tokenizer.encode(text, special=True), json.loads(result.stdout)
    if ours == theirs:
        return ""
    at = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours) - 1)
    near = ([tokenizer.decode([token]) for token in ids[max(at - 3, 0) : at + 4]] for ids in (ours, theirs))
    return "jaxir {}, llama.cpp {}".format(*near)


def main(program: str, *given: str) -> None:
    text = awkward_text()
    with tempfile.TemporaryDirectory() as folder:
        for path in map(Path, given) if given else vocabularies(Path(folder), text):
            found = difference(program, path, text)
            if found and not difference(program, path, DISPUTED.sub("", text).lower()):
                found = f"the same without capitals, marks and digits; otherwise {found}"
            print(f"{path.stem}: {found or 'the same'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
