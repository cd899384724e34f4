"""The tokens that tell Whisper what to do, and those with which it tells the time."""

from dataclasses import dataclass

from jaxir.checks import token_ids
from jaxir.convert.architectures.config import Config
from jaxir.errors import JaxirError
from jaxir.text import Tokenizer

_NAMES = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps")
_ENGLISH_ONLY_VOCAB = 51_864


@dataclass(frozen=True)
class Markers:
    """In order of id, text comes first, then `end`, `start`, the languages, the rest, and the timestamps."""

    end: int
    start: int
    translate: int
    transcribe: int
    previous: int
    no_timestamps: int
    languages: tuple[str, ...]
    """Empty for a model that knows only English."""
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    latest_start: int
    """Of a window's first segment, in ticks."""

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def zero(self) -> int:
        """The first timestamp."""
        return self.no_timestamps + 1

    def opening(self, prompt: list[int], language: str, translate: bool, timestamps: bool) -> list[int]:
        ids = [self.previous, *prompt, self.start] if prompt else [self.start]
        if self.languages:
            ids.append(self.start + 1 + self.languages.index(language))
            ids.append(self.translate if translate else self.transcribe)
        return ids if timestamps else [*ids, self.no_timestamps]


def read_markers(tokenizer: Tokenizer, settings: Config) -> Markers:
    """`settings` are the model's, with those for generation laid over them."""

    def named(name: str) -> int:
        if len(ids := tokenizer.encode(f"<|{name}|>", special=True)) != 1:
            raise JaxirError(f"the tokenizer beside {settings.path} lacks Whisper's token <|{name}|>")
        return ids[0]

    def listed(name: str) -> tuple[int, ...]:
        return tuple(
            token_ids(f"{name} for {settings.path}", settings.values.get(name) or [], len(tokenizer))
        )

    end, start, translate, transcribe, previous, no_timestamps = map(named, _NAMES)
    if not end < start < translate - 1 < no_timestamps < len(tokenizer) - 2:
        raise JaxirError(f"the tokenizer beside {settings.path} does not have its tokens in Whisper's order")
    languages = tuple(tokenizer.decode([token]).strip("<|>") for token in range(start + 1, translate))
    return Markers(
        *(end, start, translate, transcribe, previous, no_timestamps),
        languages if settings.flag("is_multilingual", len(tokenizer) != _ENGLISH_ONLY_VOCAB) else (),
        listed("suppress_tokens"),
        listed("begin_suppress_tokens"),
        int(settings.count("max_initial_timestamp_index", len(tokenizer), least=0)),
    )
