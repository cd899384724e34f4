"""Turns each row into requests, and their results into the row's answer."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxir.api import openai_format
from jaxir.api.batcher import Batcher, Ticket
from jaxir.api.llm import LLM
from jaxir.checks import check_integer
from jaxir.engine.results import Completion, Score
from jaxir.engine.seeds import derived_seed, seeds_from
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.admission import Admission, Overflow
from jaxir.evaluate.batch.copies import copied_cells, copied_names
from jaxir.evaluate.batch.gold import Gold
from jaxir.evaluate.batch.images import conversation_with_images, image_digests
from jaxir.evaluate.batch.rows import CHAT, SAMPLING, SUBJECTS, Json, Row
from jaxir.evaluate.batch.settings import implausible, read_settings, with_advice
from jaxir.evaluate.batch.tables import spelled
from jaxir.evaluate.pipeline import Admitted, run_in_order

Finish = Callable[[list[Any]], Json]

_SHAPES = [
    {"prompt"},
    {"messages"},
    *({start, end} for start in ("context", "messages") for end in ("continuation", "choices")),
]


class Answerer:
    def __init__(
        self, llm: LLM, defaults: Json, overflow: Overflow, folder: Path = Path(), gold: Gold | None = None
    ) -> None:
        """`folder` is where the rows' images are."""
        self._folder = folder
        self._gold = gold
        self._llm = llm
        self._defaults = defaults
        self._overflow = overflow

    def answer_all(self, rows: Iterable[Row]) -> Iterator[Json]:
        return run_in_order(self._llm, rows, self._admit)

    def _admit(self, batcher: Batcher, row: Row) -> Admitted[Json]:
        admission = Admission(self._llm, batcher, self._overflow)
        try:
            if problem := row.problem or implausible(row):
                raise JaxirError(problem)
            finish = self._admit_openai(admission, row) if row.is_openai else self._admit_own(admission, row)
        except Exception as error:  # of any kind, or else this row would stop every attempt to resume
            for ticket in admission.tickets:
                batcher.cancel(ticket)
            failure = self._answer(row, _failure(row, error))
            return list[Ticket](), lambda: failure

        def answer() -> Json:
            try:
                found = finish([ticket.result for ticket in admission.tickets])
            except JaxirError as error:
                return self._answer(row, _failure(row, error))
            return self._answer(row, found | ({"cut_tokens": admission.cut} if admission.cut else {}))

        return admission.tickets, answer

    def _answer(self, row: Row, found: Json) -> Json:
        answer = {
            "id": row.id,
            **({"custom_id": row.fields.get("custom_id")} if row.is_openai else {}),
            **found,
        }
        if self._gold:
            answer.setdefault("correct", None)
        copied = copied_cells(row)
        return answer | dict(zip(copied_names(copied, answer), copied.values(), strict=True))

    def _graded(self, row: Row, completions: list[Completion], keywords: Json) -> Json:
        if not self._gold:
            return {}
        as_json = (self._defaults | keywords).get("schema") is not None
        return {"correct": self._gold.grade(row, [each.text for each in completions], as_json)}

    def _admit_own(self, admission: Admission, row: Row) -> Finish:
        given = {name: row.fields[name] for name in SUBJECTS if row.fields.get(name) is not None}
        given |= read_settings(row)
        if messages := conversation_with_images(self._llm, self._folder, row.fields.get("image"), given):
            given = {name: given[name] for name in given.keys() - {"prompt"}} | {"messages": messages}
        if (subjects := given.keys() & SUBJECTS) not in _SHAPES:
            raise JaxirError(
                "a row needs prompt, or messages, or continuation or choices after context or messages; "
                f"this one has {' and '.join(sorted(subjects)) or 'none of these'}"
            )
        if len(subjects) == 2:
            return self._admit_scoring(admission, row, given)
        check_integer("n", n := given.get("n", 1), 1, openai_format.MAX_CHOICES)
        keywords = {name: given[name] for name in given.keys() & (SAMPLING | CHAT)}
        if "prompt" in given and (name := min(keywords.keys() & CHAT, default=None)):
            raise JaxirError(f"{name} needs messages, not a prompt")
        for each in self._draws(row, keywords, n):
            admission.generate(given[min(subjects)], "messages" in given, each)
        digests = image_digests(self._folder, row.fields.get("image")) if messages else []
        seen = {"image_sha256": digests} if digests else {}
        return lambda done: (
            _columns(list(map(_generated, done)), n > 1) | seen | self._graded(row, done, keywords)
        )

    def _admit_scoring(self, admission: Admission, row: Row, given: Json) -> Finish:
        choices = spelled(given["choices"]) if "choices" in given else [given["continuation"]]
        if not isinstance(choices, list) or not 0 < len(choices) <= openai_format.MAX_CHOICES:
            raise JaxirError(
                f'choices must be a JSON list of 1 to {openai_format.MAX_CHOICES:,} texts, such as ["a", "b"]'
            )
        for choice in choices:
            if not choice or not isinstance(choice, str | list):
                name = "each choice" if "choices" in given else "continuation"
                raise JaxirError(f"{name} must be some text or token ids, not {choice!r}")
        right = self._gold.choices(row, choices) if self._gold and "choices" in given else None
        context = given.get("context")
        if "messages" in given:
            context = admission.conversation(given["messages"], given.get("template"))
        admission.score(context, choices, given.get("adapter"))
        return partial(self._scored, choices, "choices" in given, right)

    def _scored(
        self, choices: list[Any], many: bool, right: set[int] | None, results: list[list[Score]]
    ) -> Json:
        scores = [score for result in results for score in result]
        logprobs = [score.logprob for score in scores]
        texts = [each if isinstance(each, str) else self._llm.tokenizer.decode(each) for each in choices]
        parts = [
            {
                "logprobs" if many else "logprob": score.logprob,
                "is_greedy": score.is_greedy,
                "prompt_tokens": score.context_tokens,
                "completion_tokens": len(score.tokens),
                "completion_bytes": len(text.encode()),
            }
            for score, text in zip(scores, texts, strict=True)
        ]
        best = logprobs.index(max(logprobs))
        return (
            _columns(parts, many)
            | ({"best": best} if many else {})
            | ({"correct": best in right} if right else {})
        )

    def _admit_openai(self, admission: Admission, row: Row) -> Finish:
        from jaxir.api.bodies.completions import read_request

        call = read_request(row.fields.get("url"), row.fields["body"])
        chosen = {"adapter": call.model} if call.model in self._llm.adapters else {}
        keywords = call.compiled() | chosen
        for prompt in call.prompts:
            for each in self._draws(row, keywords, call.n):
                admission.generate(prompt, call.chat, each)

        def finish(completions: list[Completion]) -> Json:
            for each in completions:
                _check(each)
            body = openai_format.response_body(
                call, completions, self._llm.tokenizer, str(row.id), created=0, with_cache=False
            )
            response = {"status_code": 200, "request_id": str(row.id), "body": body}
            return {"response": response, "error": None} | self._graded(row, completions, keywords)

        return finish

    def _draws(self, row: Row, keywords: Json, n: int) -> list[Json]:
        """The id counts as text, so that a row draws the same from CSV as from JSON."""
        seed = keywords.get("seed", derived_seed(self._defaults["seed"], str(row.id)))
        return [self._defaults | keywords | {"seed": each} for each in seeds_from(seed, n)]


def _failure(row: Row, error: Exception) -> Json:
    if not isinstance(error, JaxirError):
        error = JaxirError(f"{type(error).__name__}: {error}")
    message = f"{row.place}: {with_advice(row, str(error))}"
    if row.is_openai:
        return {"response": None, "error": openai_format.error_object(error) | {"message": message}}
    return {"error": message}


def _generated(completion: Completion) -> Json:
    _check(completion)
    found = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.usage.prompt_tokens,
        "completion_tokens": completion.usage.completion_tokens,
        "completion_bytes": len(completion.text.encode()),
    }
    found |= {name: value for name in ("reasoning", "tool_calls") if (value := getattr(completion, name))}
    if (scores := completion.logprobs) is not None:
        found |= {"tokens": completion.tokens, "logprobs": [each.logprob for each in scores]}
        if any(each.top for each in scores):
            found["top_logprobs"] = [list(each.top.items()) for each in scores]
    return found


def _columns(parts: list[Json], many: bool) -> Json:
    """With several results, each field is a list."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: [part.get(name) for part in parts] for name in names} if many else parts[0]


def _check(completion: Completion) -> None:
    if completion.finish_reason == "error":
        raise JaxirError(completion.error)
