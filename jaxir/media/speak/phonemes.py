"""Text to phonemes, by the system's espeak-ng."""

import itertools
import re
import shutil
import subprocess
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from jaxir.errors import JaxirError
from jaxir.media.speak.clauses import Clause, clauses

_CLAUSES_AT_ONCE = 32
_DIVIDER = "[[kpkpkpk]]"
"""Phoneme markup, which the text cannot hold. Its line in the output shows where a clause begins."""
_LANGUAGE_FLAG = re.compile(r"\([^)]*\)")


def find_espeak() -> str:
    if not (program := shutil.which("espeak-ng")):
        raise JaxirError(
            "speaking needs the program espeak-ng: install it with `apt install espeak-ng`, "
            "`dnf install espeak-ng` or `brew install espeak-ng`"
        )
    return program


def sentences(text: str, language: str, most: int) -> Iterator[str]:
    """Each sentence's phonemes. One with more than `most` is cut between clauses, or else between words."""
    sentence = ""
    for clause, phonemes in _pronounced(text, language):
        room = most - max(len(clause.mark), 1)  # a piece is followed by the mark, or by a space
        for piece in textwrap.wrap(phonemes, room, break_on_hyphens=False):
            if len(sentence) + len(piece) > room:
                yield sentence
                sentence = ""
            sentence += piece + " "
        if phonemes:
            sentence = sentence[:-1] + clause.mark
        if sentence and clause.ends_sentence:
            yield sentence
            sentence = ""


def _pronounced(text: str, language: str) -> Iterator[tuple[Clause, str]]:
    remaining = clauses(text)
    while batch := list(itertools.islice(remaining, _CLAUSES_AT_ONCE)):
        yield from zip(batch, pronounce([clause.text for clause in batch], language), strict=True)


def pronounce(texts: Sequence[str], language: str) -> list[str]:
    command = [find_espeak(), "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
    script = "".join(f"{_DIVIDER}\n\n{text}\n\n" for text in texts)
    try:
        done = subprocess.run(command, input=script.encode(), capture_output=True, check=False)
    except OSError as error:
        raise JaxirError(f"cannot run {command[0]}: {error.strerror}") from None
    lines = done.stdout.decode(errors="replace").splitlines()
    starts = [number for number, line in enumerate(lines) if line == lines[0]]
    if done.returncode or len(starts) != len(texts):
        cause = done.stderr.decode(errors="replace").strip() or f"it ended with status {done.returncode}"
        raise JaxirError(f"espeak-ng gave no phonemes in the language {language!r}: {cause}")
    spoken = (" ".join(lines[start + 1 : end]) for start, end in itertools.pairwise([*starts, len(lines)]))
    return [unicodedata.normalize("NFD", " ".join(_LANGUAGE_FLAG.sub("", each).split())) for each in spoken]
