"""Turns a file's rows into sequences of ids, each with the tokens that are to be learned."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxir.api.chat import chat_prompt, template_variables
from jaxir.api.pictures import has_images
from jaxir.api.prompts import Prompts, naming
from jaxir.api.scoring import encode_pair
from jaxir.checks import as_flag
from jaxir.errors import ContextError, JaxirError
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import Json, Row
from jaxir.progress import track

Overflow = Literal["error", "skip"]
SUBJECTS = ("text", "messages", "prompt", "context")
_PAIRS = (("prompt", "completion"), ("context", "continuation"))


class Example(NamedTuple):
    tokens: Int32[np.ndarray, " length"]
    targets: Int32[np.ndarray, " length"]
    """The token that follows each, or -1 where that is not learned."""

    @property
    def learned(self) -> int:
        return int((self.targets >= 0).sum())


Examples = list[Example]
"""Those of one row. A conversation has several if the template rewrites its earlier turns."""


def read_examples(
    rows: Rows, prompts: Prompts, max_length: int, overflow: Overflow
) -> tuple[list[Examples], int]:
    """The examples of each row, and how many rows were skipped as too long."""
    found, skipped = [], 0
    for row in track(rows, f"Reading {rows.name}"):
        with naming(f"{rows.name}, line {row.line}"):
            examples = _examples(row, prompts)
            if (length := 1 + max(len(each.tokens) for each in examples)) <= max_length:
                found.append(examples)
            elif overflow == "skip":
                skipped += 1
            else:
                raise ContextError(
                    f"the row has {length:,} tokens, and the limit is {max_length:,}. Raise --max-length, "
                    "as far as the model's context goes, or give --overflow skip"
                )
    if not found:
        raise JaxirError(f"{rows.name} has no rows{' that are short enough' * bool(skipped)}")
    return found, skipped


def _examples(row: Row, prompts: Prompts) -> Examples:
    if row.problem:
        raise JaxirError(row.problem)
    fields = row.fields["body"] if row.is_openai and isinstance(row.fields["body"], dict) else row.fields
    fields = {name.lower(): value for name, value in fields.items() if value is not None}
    examples = []
    for ids, learned in _sequences(fields, prompts):
        tokens = np.array(ids, np.int32)
        targets = np.where(np.array(learned) & (tokens < prompts.model.plan.vocab), tokens, np.int32(-1))
        examples.append(Example(tokens[:-1], targets[1:]))
    if not (examples := [each for each in examples if each.learned]):
        raise JaxirError("it has nothing to learn: no assistant's message, or no text")
    return examples


def _sequences(fields: Json, prompts: Prompts) -> Iterator[tuple[list[int], list[bool]]]:
    """Ids, and for each whether it is learned."""
    if "messages" in fields:
        yield from _conversation(fields["messages"], fields, prompts)
    elif pair := next((pair for pair in _PAIRS if set(pair) <= fields.keys()), None):
        before, after = (fields[name] for name in pair)
        if all(isinstance(each, list) and each and isinstance(each[0], Mapping) for each in (before, after)):
            yield from _conversation(before + after, fields, prompts, first=len(before))
        else:
            before, after = encode_pair(prompts, before, after)
            after = _ended(after, prompts)
            yield before + after, [False] * len(before) + [True] * len(after)
    elif "text" in fields:
        if fields["text"] != "":
            yield (ids := _ended(prompts.encode(fields["text"]), prompts)), [True] * len(ids)
    else:
        raise JaxirError(
            "it needs text, messages, a prompt and a completion, or a context and a continuation"
        )


def _ended(ids: list[int], prompts: Prompts) -> list[int]:
    """With an end token, so that the model learns to stop."""
    tokenizer = prompts.model.lexicon.usable_tokenizer
    if not tokenizer or not tokenizer.end_ids.isdisjoint(ids[-2:]):
        return ids
    return ids if (end := tokenizer._vocabulary.token_id("eos")) is None else [*ids, end]


def _conversation(
    messages: Any, fields: Json, prompts: Prompts, first: int = 0
) -> Iterator[tuple[list[int], list[bool]]]:
    """Each reply is learned after the very prompt that a chat would give it. Replies share a sequence for as
    long as the template leaves the earlier ones as they were written."""
    if not isinstance(messages, list) or not all(isinstance(each, Mapping) for each in messages):
        raise JaxirError("messages must be a list of objects")
    if has_images(messages):
        raise JaxirError("it has an image, and only text is trained on")
    ids, learned = list[int](), list[bool]()
    for number, message in enumerate(messages):
        weighted = as_flag("weight", message.get("weight", True))
        if number < max(first, 1) or message.get("role") != "assistant" or not weighted:
            continue
        whole, start = _reply(messages[: number + 1], fields, prompts)
        if len(ids) > start or whole[: len(ids)] != ids:
            yield ids, learned
            learned = []
        ids, learned = whole, learned + [False] * (start - len(learned)) + [True] * (len(whole) - start)
    if ids:
        yield ids, learned


def _reply(messages: list[Json], fields: Json, prompts: Prompts) -> tuple[list[int], int]:
    """The conversation up to the end token of its last message, and where the assistant's part starts."""

    def encode(messages: list[Json], asks: bool) -> list[int]:
        variables = template_variables(fields.get("template")) | {"add_generation_prompt": asks}
        keywords = {name: fields.get(name) for name in ("tools", "reasoning_effort")}
        return chat_prompt(prompts, messages, template=variables, **keywords)

    prompt, whole = encode(messages[:-1], True), encode(messages, False)
    if (start := _shared(prompt, whole)) < len(prompt):  # so it starts where another reply would differ
        others = (encode([*messages[:-1], {"role": "assistant", "content": each}], False) for each in "A0")
        start = min(_shared(other, whole) for other in others)
    ends = [at for at in range(start, len(whole)) if whole[at] in prompts.model.lexicon.template.end_ids]
    return whole[: ends[0] + 1] if ends else whole, start


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
