"""Keeps the control markers that `--prompt` spells apart from those that a cell holds, which are text.

The template's own are swapped for lone surrogates, which no cell can hold, before it is rendered. So no
joining or filtering of cells can make one.
"""

import re
from dataclasses import replace
from typing import Any

from jaxir.api.llm import LLM
from jaxir.api.prompts import Prompts
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.templates import Templates

_FIRST_STAND_IN, _MOST_MARKERS = 0xD800, 1_024
_STAND_IN = re.compile("([\ud800-\udbff])")


def with_plain_cells(llm: LLM, templates: Templates) -> tuple[LLM, Templates]:
    """A view of the model that takes all text as plain but for stand-ins, and templates that write those."""
    if not templates:
        return llm, templates
    parts = llm.tokenizer._vocabulary.controls.split(templates.prompt or "")
    markers = list(dict.fromkeys(part for part in parts if isinstance(part, int)))
    if len(markers) > _MOST_MARKERS:
        raise JaxirError(f"--prompt spells more than {_MOST_MARKERS:,} different control tokens")
    if markers:
        hidden = (
            part if isinstance(part, str) else chr(_FIRST_STAND_IN + markers.index(part)) for part in parts
        )
        templates = replace(templates, prompt="".join(hidden))
    view = LLM(llm._weights, llm.admission)
    view._prompts = _PlainPrompts(llm._prompts, markers)
    return view, templates


class _PlainPrompts(Prompts):
    def __init__(self, prompts: Prompts, markers: list[int]) -> None:
        super().__init__(prompts.weights, prompts.vision)
        self._markers = {chr(_FIRST_STAND_IN + index): token for index, token in enumerate(markers)}

    def refuse_long(self, prompt: Any) -> None:
        super().refuse_long(_STAND_IN.sub("", prompt) if isinstance(prompt, str) else prompt)

    def _tokens(self, text: str, add_bos: bool) -> list[int]:
        tokenizer = self.model.lexicon.tokenizer
        ids = tokenizer._encode_parts(self._markers.get(part, part) for part in _STAND_IN.split(text) if part)
        bos = tokenizer.encode("", add_bos=add_bos)
        return ids if ids[:1] == bos else bos + ids
