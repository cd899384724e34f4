"""Checks a drafter before it is relied on. Loading has already compared the vocabularies."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxir.api.llm import LLM
from jaxir.errors import JaxirError
from jaxir.evaluate.speculation.runs import run
from jaxir.trace.forward import check_parents, forward, init_state

_TOKENS = 32
_POLICY = "fixed:width=2,depth=3,nodes=7"


def inspect_drafter(llm: LLM, prompts: Sequence[list[int]]) -> Iterator[str]:
    """A line for each check that passes. The first that fails raises."""
    if llm._engine.draft:
        yield "vocabulary: the same tokens as the target"
        draft, ctx = llm._engine.draft.model, llm._engine.draft.size.ctx
        longest = min(max(map(len, prompts)), ctx)
        for ids in prompts:
            tokens = np.resize(np.minimum(ids, draft.plan.vocab - 1), (1, longest))
            logits, _ = forward(draft, init_state(draft, 1, longest), tokens, lengths=np.array([len(ids)]))
            if not np.isfinite(np.asarray(logits)[0, : len(ids)]).all():
                raise JaxirError("the draft's logits are not finite: its weights may be damaged")
        yield f"shapes: {logits.shape[2]:,} logits for the target's {llm.model.plan.vocab:,}"
        yield f"context: {ctx:,} tokens of the target's {llm.ctx:,}"
        yield "logits: finite"
    rounds = []
    for ids in prompts:
        plain, drafted = (
            run(llm, ids, max_tokens=_TOKENS, **extra)[0]
            for extra in ({"draft": False}, {"draft_policy": _POLICY})
        )
        if llm.model.backend.batch_invariant and plain.completion.tokens != drafted.completion.tokens:
            raise JaxirError("speculation changed the output, which is a fault of jaxir's")
        rounds += drafted.rounds or []
    for each in rounds:
        check_parents(each.parents)
    offered, accepted = (
        sum(len(getattr(each, part)) - 1 for each in rounds) for part in ("tokens", "emitted")
    )
    yield f"trees: {len(rounds)} well formed, with {accepted} of {offered} tokens accepted"
