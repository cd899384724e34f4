"""Runs each prompt without speculation and with each policy, and times the runs."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxir.api.llm import LLM
from jaxir.api.prompts import naming
from jaxir.engine.options import Options
from jaxir.engine.request import GenerateRequest
from jaxir.engine.speculation.pace import Round
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.reading import open_rows
from jaxir.files import read_text
from jaxir.progress import track


class Case(NamedTuple):
    name: str
    category: str
    prompt: Any
    """Text, ids or messages."""


@dataclass(frozen=True)
class Pair:
    """One prompt under one policy, beside its plain run. A simulation counts time in plain passes."""

    name: str
    category: str
    policy: str
    rounds: list[Round]
    tokens: int
    seconds: float
    plain_tokens: int
    plain_seconds: float
    prefill_seconds: float = 0.0
    draft_prefill_seconds: float = 0.0
    same: bool | None = None
    """Whether both gave the same tokens; None where they were drawn without a seed."""


def read_cases(path: Path, per_category: int | None = None) -> list[Case]:
    """A .txt file has a prompt on each line. Other files have rows with `prompt`, `messages` or `turns`."""
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_text(path).split("\n"), 1)
        cases = [Case(str(number), "all", line) for number, line in lines if line.strip()]
    else:
        with open_rows(path) as rows:
            cases = []
            for row in rows:
                turns = row.fields.get("turns")
                first = turns[0] if isinstance(turns, list) and turns else None
                if row.problem or not (
                    prompt := row.fields.get("prompt") or row.fields.get("messages") or first
                ):
                    raise JaxirError(
                        f"{path}, line {row.line}: {row.problem or 'it has no prompt, messages or turns'}"
                    )
                cases.append(Case(str(row.id), str(row.fields.get("category") or "all"), prompt))
    if not cases:
        raise JaxirError(f"{path} has no prompts")
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.category, []).append(case)
    return [case for group in groups.values() for case in group[:per_category]]


def encode(llm: LLM, case: Case, raw: bool) -> list[int]:
    prompt = case.prompt
    if isinstance(prompt, str) and llm.can_chat and not raw:
        prompt = [{"role": "user", "content": prompt}]
    is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    return llm._prompts.encode(llm.model.lexicon.template.encode(prompt) if is_chat else prompt)


def run(llm: LLM, ids: list[int], **keywords: Any) -> tuple[GenerateRequest, float]:
    """A finished request that kept its rounds, and the seconds that it took."""
    request = llm._prompts.request(ids, Options.parse(keywords, llm.model))
    request.rounds, start = [], time.perf_counter()
    llm._engine.run([request])
    return request, time.perf_counter() - start


def run_pairs(
    llm: LLM, cases: Sequence[Case], policies: Sequence[str], raw: bool, settings: dict[str, Any]
) -> Iterator[Pair]:
    """Prompts are prefilled first, so the timed runs only decode. The order of the runs alternates."""
    prompts = []
    for case in cases:
        with naming(f"the prompt {case.name}"):
            prompts.append(encode(llm, case, raw))
            llm._prompts.request(prompts[-1], Options.parse(settings, llm.model))
    variants = {None: {"draft": False}} | {policy: {"draft_policy": policy} for policy in policies}
    for variant in variants.values():
        llm.warm(1, schemas=False, **variant | {"schema": settings.get("schema")})
    repeatable = not settings.get("temperature") or settings.get("seed") is not None
    for number, (case, ids) in enumerate(
        track(list(zip(cases, prompts, strict=True)), "Decoding", len(cases))
    ):
        first_token = settings | {"max_tokens": 1}
        prefill = run(llm, ids, **first_token | variants[None])[1]
        draft_prefill = run(llm, ids, **first_token | variants[policies[0]])[1]
        order = list(variants)[:: -1 if number % 2 else 1]
        runs = {policy: run(llm, ids, **settings | variants[policy]) for policy in order}
        plain, plain_seconds = runs[None]
        for policy in policies:
            request, seconds = runs[policy]
            tokens, expected = (
                [t for chunk in each.chunks for t in chunk.tokens] for each in (request, plain)
            )
            yield Pair(
                case.name,
                case.category,
                policy,
                request.rounds or [],
                len(tokens),
                seconds,
                len(expected),
                plain_seconds,
                prefill,
                draft_prefill,
                same=tokens == expected if repeatable else None,
            )
