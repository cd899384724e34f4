"""Tells from their names which of a repository's files make the model."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import PurePosixPath

from jaxir.errors import JaxirError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")
_PART = re.compile(r"(-\d{5}-of-(?P<count>\d{5}))?\.gguf$")
_DRAFTERS = "mtp|eagle3|dflash|dspark"
_IS_DRAFTER = re.compile(rf"(^|/)({_DRAFTERS})[-_.][^/]*$", re.IGNORECASE)
_MAY_BE_DRAFTER = re.compile(rf"(^|[-_./])({_DRAFTERS}|draft)([-_./]|$)", re.IGNORECASE)
_TYPE = re.compile(r"(^|[-_./])([it]?q\d|b?f\d\d|(mx|nv)fp4)", re.IGNORECASE)


def gguf_models(files: Sequence[str]) -> dict[str, list[str]]:
    """The parts of each by its name, the shortest first. Of several copies, the whole one in fewest parts."""
    copies: dict[str, dict[int, list[str]]] = {}
    for name in sorted(files):
        if (part := _PART.search(name)) and "mmproj" not in name.lower() and not _is_imatrix(name):
            copies.setdefault(name[: part.start()], {}).setdefault(int(part["count"] or 0), []).append(name)
    return {
        stem: min(copies[stem].items(), key=lambda copy: (len(copy[1]) < copy[0], copy[0]))[1]
        for stem in sorted(copies, key=lambda stem: (len(stem), stem))
    }


def choose_gguf(files: Sequence[str], tag: str | None) -> list[str]:
    """The parts of the GGUF model whose name ends with the tag, or else of the default one."""
    models = gguf_models(files)
    if not (tag and _MAY_BE_DRAFTER.search(tag)):
        # A model may have such a word in its own name, but then all of its files do.
        models = {stem: parts for stem, parts in models.items() if not _IS_DRAFTER.search(stem)}
        models = {stem: parts for stem, parts in models.items() if not _MAY_BE_DRAFTER.search(stem)} or models
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        for stem, parts in models.items():
            if ends_with_tag(stem, wanted):
                return parts
    return next(iter(models.values())) if not tag and len(models) == 1 else []


def ends_with_tag(stem: str, tag: str) -> bool:
    """Whether a GGUF model's name ends with these words, which may be given with a file's ending."""
    wanted = _PART.sub("", tag.removesuffix(".gguf") + ".gguf")
    return bool(re.search(rf"(^|[-._/]){re.escape(wanted)}$", stem, re.IGNORECASE))


def mtp_files(files: Sequence[str], model: str) -> list[str]:
    """The mtp- files, those first whose names go furthest with the model's file's."""

    def likeness(name: str) -> int:
        return sum(f"mtp-{model.lower()}".startswith(start) for start in accumulate(name.lower()))

    firsts = (parts[0] for parts in gguf_models(files).values())
    found = [path for path in map(PurePosixPath, firsts) if path.name.lower().startswith("mtp-")]
    return [str(path) for path in sorted(found, key=lambda path: -likeness(path.name))]


def choose_voice(repository: str, files: Sequence[str], tag: str | None) -> str | None:
    """The ONNX file of the Piper voice that the tag names, if the repository is one of voices."""
    voices = {PurePosixPath(name[:-5]).stem: name[:-5] for name in files if name.endswith(".onnx.json")}
    if not voices or (not tag and len(voices) == 1):
        return next(iter(voices.values()), None)
    if tag not in voices:
        raise JaxirError(
            f"{repository} has no {tag or 'default'} voice; after a colon, name one of: {', '.join(voices)}"
        )
    return voices[tag]


def _is_imatrix(name: str) -> bool:
    """A model that was quantised with one may say so too, but then it goes on to name its type."""
    before, word, after = PurePosixPath(name).name.lower().partition("imatrix")
    return bool(word) and not (before and _TYPE.search(before + after))
