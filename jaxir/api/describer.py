"""Opens a language model that can see."""

from typing import Any

from jaxir.api.llm import LLM
from jaxir.api.load import load
from jaxir.convert.sources import ModelSource, locate
from jaxir.convert.tasks import DESCRIBE, task_of


def load_describer(source: ModelSource = DESCRIBE.default, **keywords: Any) -> LLM:
    """As `load`, but with a default model for `LLM.describe`, and refusing one that has no image encoder."""
    if task := task_of(locate(source, weights=False)):
        raise task.refusal(source, DESCRIBE)
    llm = load(source, **keywords)
    llm._prompts.seeing()
    return llm
