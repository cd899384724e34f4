"""Keeps the control markers that a message quotes apart from those that a template writes."""

import json
from itertools import count
from typing import Any

from jaxir.text.vocabulary import Markers

_RARE_CHARACTERS = 0x20000  # ideographs: printable and without case, so string methods leave them alone


class Quoting:
    """Swaps the first character of each quoted marker for a stand-in while the template runs.

    `context` is all the text that goes into the template. No stand-in is a character of it.
    """

    def __init__(self, markers: Markers, context: str) -> None:
        self._markers = markers
        taken = set(context)
        self._spare = (character for character in map(chr, count(_RARE_CHARACTERS)) if character not in taken)
        self._stand_ins: dict[str, str] = {}

    def hide(self, value: Any) -> Any:
        """A copy of a JSON value in which no string holds a marker."""
        if isinstance(value, str):
            return self._hide_in_text(value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character).replace(_json_escape(stand_in), _json_escape(character))
        return text

    def _hide_in_text(self, text: str) -> str:
        parts, done = [], 0
        while match := self._markers.pattern.search(text, done):  # markers may overlap
            first = text[match.start()]
            if first not in self._stand_ins:
                self._stand_ins[first] = next(self._spare)
            parts += [text[done : match.start()], self._stand_ins[first]]
            done = match.start() + 1
        return "".join(parts) + text[done:]


def _json_escape(character: str) -> str:
    """What `tojson(ensure_ascii=true)` makes of a character."""
    return json.dumps(character)[1:-1]
