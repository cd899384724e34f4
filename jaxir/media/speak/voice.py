"""Finds a Piper voice's two files, and reads the one with its settings."""

import re
import warnings
from pathlib import Path

from jaxir.checks import check_integer, check_number
from jaxir.convert.architectures.config import Config
from jaxir.convert.json_files import read_json
from jaxir.convert.sources import ModelSource, locate
from jaxir.convert.tasks import SPEAK, require
from jaxir.errors import JaxirError, JaxirWarning

_START, _GAP, _END = "^_$"
_MOST_IDS_FOR_A_PHONEME = 8


def find_voice(source: ModelSource) -> Path:
    """The ONNX file."""
    path = locate(source, check=lambda path: require(path, SPEAK, source))
    found = sorted(path.glob("*.onnx.json")) if path.is_dir() else [path]
    if len(found) > 1:
        raise JaxirError(f"{path} has several voices; name one of: {', '.join(each.stem for each in found)}")
    return found[0].with_name(found[0].name.removesuffix(".json"))


class Voice:
    def __init__(self, model: Path) -> None:
        self.path = path = model.with_name(f"{model.name}.json")
        if not path.exists():
            raise JaxirError(f"{model} needs its settings beside it, in {path.name}")
        config = Config(path, read_json(path))
        config.require("num_speakers", 1)
        config.require("phoneme_type", "espeak", "PhonemeType.ESPEAK")
        config.require("phoneme_map", {})
        config.require("vowel_clusters", [], {})
        self.sample_rate = int(config.section("audio").count("sample_rate"))
        check_integer(f"sample_rate in {path}", self.sample_rate, 8000, 96000)
        self.language = config.section("espeak").text("voice")
        if not re.fullmatch(r"[a-zA-Z][\w+-]{0,39}", self.language, re.ASCII):
            raise JaxirError(f"the espeak voice in {path} must be a language's name, not {self.language!r}")

        def setting(name: str, default: float, least: float) -> float:
            value = config.section("inference").with_defaults({name: default}).values[name]
            check_number(f"{name} in {path}", value, least, 10)
            return value

        self.stretch = setting("length_scale", 1.0, 0.1)
        self.frame_noise, self.duration_noise = setting("noise_scale", 0.667, 0), setting("noise_w", 0.8, 0)
        self.table = config.section("phoneme_id_map").values

    def check_ids(self, symbols: int) -> None:
        for phoneme in (_START, _GAP, _END, *self.table):
            ids, name = self.table.get(phoneme), f"{phoneme!r} in the phoneme_id_map of {self.path}"
            if not isinstance(ids, list) or not 0 < len(ids) <= _MOST_IDS_FOR_A_PHONEME:
                raise JaxirError(f"{name} must have a list of 1 to {_MOST_IDS_FOR_A_PHONEME} ids")
            for each in ids:
                check_integer(f"the id of {name}", each, 0, symbols - 1)

    def phonemes_in(self, ids: int) -> int:
        """How many are sure to fit in that many ids."""
        return (ids - len(self.ids(""))) // (max(map(len, self.table.values())) + len(self.table[_GAP]))

    def ids(self, phonemes: str) -> list[int]:
        if unknown := set(phonemes) - set(self.table):
            message = f"the voice lacks the phonemes {' '.join(sorted(unknown))}, and leaves them out"
            warnings.warn(message, JaxirWarning, stacklevel=2)
        known = [self.table[each] for each in _START + phonemes if each not in unknown]
        return [number for ids in known for number in ids + self.table[_GAP]] + self.table[_END]
