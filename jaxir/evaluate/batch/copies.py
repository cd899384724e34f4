"""Which of a row's own fields go into its answer, and under what names."""

from collections.abc import Collection

from jaxir.evaluate.batch.images import is_data_url
from jaxir.evaluate.batch.rows import SUBJECTS, Json, Row

_OPENAI_FIELDS = ("id", "custom_id", "method", "url", "body")
_RESULTS = {"id", "error", "text", "reasoning", "tool_calls", "finish_reason", "tokens", "logprobs"}
_RESULTS |= {"top_logprobs", "logprob", "is_greedy", "best", "prompt_tokens", "completion_tokens"}
_RESULTS |= {"completion_bytes", "cut_tokens", "image_sha256"}


def copied_cells(row: Row) -> Json:
    """All of a row but what it asks."""
    bulky = ["image"] if is_data_url(row.fields.get("image")) else []
    asked = _OPENAI_FIELDS if row.is_openai else ("id", *SUBJECTS, *bulky)
    return {row.heading(name): value for name, value in row.fields.items() if name not in asked} | row.data


def copied_names(headings: Collection[str], taken: Collection[str]) -> list[str]:
    """Each heading's name in an answer that has the fields `taken`.

    None keeps a name that any answer can have, or it could pass for the model's.
    """
    names: dict[str, None] = {}
    for heading in headings:
        name = heading
        while name in taken or name in names or name in _RESULTS or (name != heading and name in headings):
            name = f"input_{name}"
        names[name] = None
    return list(names)
