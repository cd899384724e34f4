"""Checks a drafter before it is relied on. Loading has already compared the vocabularies."""

from collections.abc import Iterator, Sequence

from jaxir.api.llm import LLM
from jaxir.errors import JaxirError, NonFiniteError
from jaxir.evaluate.speculation.runs import run
from jaxir.trace.forward import check_parents

_TOKENS = 32
_POLICY = "fixed:width=2,depth=3,nodes=7"


def inspect_drafter(llm: LLM, prompts: Sequence[list[int]]) -> Iterator[str]:
    """A line for each check that passes. The first that fails raises."""
    if runner := llm._engine.scheduler.decoder.speculator.runner:
        yield "vocabulary: the same tokens as the target"
        draft = LLM(runner)
        for ids in prompts:
            try:
                logits = draft.logits([min(token, runner.model.plan.vocab - 1) for token in ids[: draft.ctx]])
            except NonFiniteError as error:
                raise JaxirError(f"the draft's logits are not finite: {error}") from None
        yield f"shapes: {logits.shape[1]:,} logits for the target's {llm.model.plan.vocab:,}"
        yield f"context: {draft.ctx:,} tokens of the target's {llm.ctx:,}"
        yield "logits: finite"
    rounds = []
    for ids in prompts:
        plain, drafted = (
            run(llm, ids, max_tokens=_TOKENS, **extra)[0]
            for extra in ({"draft": False}, {"draft_policy": _POLICY})
        )
        if llm.model.backend.batch_invariant and [each.tokens for each in plain.chunks] != [
            each.tokens for each in drafted.chunks
        ]:
            raise JaxirError("speculation changed the output, which is a fault of jaxir's")
        rounds += drafted.rounds or []
    for each in rounds:
        check_parents(each.parents)
    offered, accepted = (
        sum(len(getattr(each, part)) - 1 for each in rounds) for part in ("tokens", "emitted")
    )
    yield f"trees: {len(rounds)} well formed, with {accepted} of {offered} tokens accepted"
