"""Turns pairs of a context and a continuation into requests."""

from collections.abc import Iterable

from jaxir.api.prompts import Prompt, Prompts, naming
from jaxir.engine.cache.prefixes import shared_length
from jaxir.engine.request import ScoreRequest
from jaxir.engine.results import Score
from jaxir.errors import JaxirError


class Pairs:
    """`what` names the caller's list in errors."""

    def __init__(
        self, prompts: Prompts, pairs: Iterable[tuple[Prompt, Prompt]], what: str, adapter: str | None = None
    ) -> None:
        place = prompts.weights.adapters.index(adapter)
        groups: dict[tuple[int, ...], dict[int, list[int]]] = {}
        for index, pair in enumerate(pairs):
            with naming(f"{what}[{index}]"):
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise JaxirError("it must be a context and a continuation")
                for part in pair:
                    prompts.refuse_long(part)
                context, continuation = encode_pair(prompts, *pair)
                prompts.engine.check_fits(
                    len(context) + len(continuation) - 1, "the pair, without its last token,"
                )
            groups.setdefault(tuple(context), {})[index] = continuation
        # In sorted order, contexts that begin alike meet while their pages are still cached.
        self._indices = {
            ScoreRequest(ids, list(groups[ids].values())): list(groups[ids]) for ids in sorted(groups)
        }
        self.requests = list(self._indices)
        for request in self.requests:
            request.sequence.adapter = place

    def cause_of(self, error: Exception) -> int:
        """The index of the pair for which a request failed."""
        return next(
            indices[request.culprit] for request, indices in self._indices.items() if request.error is error
        )

    def scores(self) -> list[Score]:
        found = {
            i: each
            for request in self.requests
            for i, each in zip(self._indices[request], request.scores, strict=True)
        }
        return [found[index] for index in range(len(found))]


def encode_pair(prompts: Prompts, context: Prompt, continuation: Prompt) -> tuple[list[int], list[int]]:
    """Texts are encoded as one, and a token that spans the boundary belongs to the continuation."""
    before = [] if isinstance(context, str) and not context else prompts.encode(context)
    if not isinstance(continuation, str):
        after = prompts.ids(continuation, "the continuation")
    elif not continuation:
        after = []
    elif isinstance(context, str):
        whole, bos = prompts.encode(context + continuation), prompts.model.lexicon.tokenizer.adds_bos
        cut = max(shared_length(before, whole), int(bos))
        before, after = whole[:cut], whole[cut:]
    else:
        after = prompts.encode(continuation, after=before or _opening(prompts))
    if not after:
        raise JaxirError("the continuation is empty")
    if max(after) >= prompts.model.plan.vocab:
        raise JaxirError("the continuation holds a state token, which has no probability")
    before = before or _opening(prompts)
    return before, after


def _opening(prompts: Prompts) -> list[int]:
    """What stands for an empty context: BOS, or else an end token."""
    tokenizer = prompts.model.lexicon.usable_tokenizer
    ids = [tokenizer.bos_id, *sorted(tokenizer.end_ids)] if tokenizer else []
    if not (known := [each for each in ids if each is not None]):
        raise JaxirError("the context is empty, and the model has no BOS or end token to stand for it")
    return known[:1]
