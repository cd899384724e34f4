"""The scheduler's part of speculation: sets up each burst's drafts, and learns from how they fared."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np

from jaxir.engine.batch import BATCH_BUCKETS, Batch, Budget, Decode, Drafts, Outputs, Prefill, bucket
from jaxir.engine.cache.manager import Cache
from jaxir.engine.cache.sequence import Sequence
from jaxir.engine.device.loop import MAX_PASSES, most_tokens
from jaxir.engine.device.proposals import FORCED_CHANCE, Drafting
from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.speculation.costs import Costs
from jaxir.engine.speculation.drafters import MTP, RequestDraft, host_tree, prune, read_tree
from jaxir.engine.speculation.pace import Pace, Round
from jaxir.engine.speculation.policy import AUTO, TREE_SIZES, Policy
from jaxir.ops.tree import Tree
from jaxir.trace.model import Model

_TRIAL_PASSES = 2


@dataclass
class _Drafter:
    source: Cache | RequestDraft
    """The draft model's cache stands for that model. None where only the grammar drafts."""
    pace: Pace
    sequence: Sequence | None = None
    """The draft model's copy. It has the target's slot."""


class Speculator:
    def __init__(self, model: Model, default: Cache | RequestDraft, policy: Policy, row_cost: float) -> None:
        """`default` and `policy` are for the requests that have none of their own."""
        self.cache = default if isinstance(default, Cache) else None
        self.costs: dict[tuple[int, int, bool], Costs] = {}
        """As measured, by batch size, tree size and whether the draft model takes part."""
        self.model, self._default, self._policy, self._row_cost = model, default, policy, row_cost
        self._drafters: dict[Request, _Drafter | None] = {}

    def drafts_for(self, request: GenerateRequest) -> _Drafter | None:
        if request not in self._drafters:
            options, drafter = request.options, None
            source = self._default if options.draft in (None, MTP) else options.draft
            policy = options.draft_policy or self._policy
            if source or (options.schema and self._may_force(source, policy)):
                drafter = _Drafter(source, Pace(policy, isinstance(source, Cache)))
            self._drafters[request] = drafter
        return self._drafters[request]

    def size(self, requests: Collection[GenerateRequest]) -> int:
        """The nodes that these requests' trees are padded to; 1 if none drafts."""
        if not (drafters := list(filter(None, map(self.drafts_for, requests)))):
            return 1
        batch = bucket(len(requests), BATCH_BUCKETS)
        size = bucket(max(each.pace.policy.most_nodes(batch) for each in drafters) + 1, TREE_SIZES)
        only_forced = all(not each.source and each.pace.policy.kind == "auto" for each in drafters)
        return 1 if only_forced and not self._costs(requests, size, False).repaid_by(FORCED_CHANCE) else size

    def most_tokens(self, request: GenerateRequest) -> int:
        """That a burst may give it."""
        return most_tokens(self.size([request])) if self.drafts_for(request) else MAX_PASSES

    def most_passes(self, requests: Iterable[GenerateRequest]) -> int:
        """Before the host has to be asked, or has to take a look."""
        active = [each for each in map(self.drafts_for, requests) if each and not each.pace.resting]
        if any(callable(each.source) for each in active):
            return 1
        return MAX_PASSES if all(each.pace.proven for each in active) else _TRIAL_PASSES

    def catch_up(self, ready: Mapping[GenerateRequest, int], budget: Budget) -> list[Prefill]:
        """The rows that the draft model must run first, since the loop catches up only by a tree's size."""
        prefills, size = [], self.size(ready)
        for request, tokens in ready.items():
            if not (cache := self.cache) or not (own := self._follow(request, tokens)):
                continue
            start, end = own.computed, len(own.ids) - 1
            if (
                end - start >= size
                and budget.rows
                and cache.reserve(own, stop := min(end, start + budget.rows))
            ):
                assert own.slot is not None
                prefills.append(Prefill(request, own.slot, start, stop, len(own.ids)))
                budget.spend(stop - start)
        for each in prefills:
            drafter = self._drafters[each.request]
            assert self.cache and drafter and drafter.sequence  # noqa: PT018
            self.cache.advance_prompt(drafter.sequence, each.stop)
        return prefills

    def plan(self, decodes: list[Decode]) -> Drafts:
        """A sequence for which the draft model is still behind, or has no pages, goes without it."""
        requests, batch = [each.request for each in decodes], bucket(len(decodes), BATCH_BUCKETS)
        size, drafters = self.size(requests), list(filter(None, map(self.drafts_for, requests)))
        following: dict[int, Sequence] = {}
        if has_model := any(each.pace.by_model for each in drafters):
            following = self._following(decodes, size)
        costs = self._costs(requests, size, has_model)
        rows = [self._row(each, index in following, costs, batch, size) for index, each in enumerate(decodes)]
        computed = [following[index].computed if index in following else 0 for index in range(batch)]
        return Drafts(
            drafting=jax.tree.map(lambda *row: np.stack(row), *rows, *rows[:1] * (batch - len(rows))),
            computed=np.array(computed, np.int32) if has_model else None,
            costs=costs,
            untimed=(batch, size, has_model) not in self.costs
            and any(each.source and each.pace.policy.kind == "auto" for each in drafters)
            and all(each.stop - each.start >= size and not each.request.clockless for each in decodes)
            and has_model == bool(following),
        )

    def rounds(
        self, request: GenerateRequest, batch: Batch, outputs: Outputs, index: int
    ) -> list[Round] | None:
        """Cut the tokens of a speculative burst's sequence into its passes, and learn from them."""
        if not batch.drafts:
            return None
        own, tokens = jax.tree.map(lambda a: a[:, index], outputs.passes), outputs.tokens[index]
        ends = own.counts[own.drafts.tree.count > 0].tolist()
        rounds = [
            Round.of(own.drafts, number, tokens[start:end], bool(own.by_grammar[number]))
            for number, (start, end) in enumerate(pairwise([0, *ends]))
        ]
        if drafter := self.drafts_for(request):
            drafter.pace.observe(rounds, batch.drafts.costs)
            if (
                drafter.sequence
                and outputs.draft_computed is not None
                and batch.drafts.drafting.by_model[index]
            ):
                drafter.sequence.computed = int(outputs.draft_computed[index])
        return rounds

    def release(self, request: Request) -> None:
        """The request has lost its slot."""
        if (drafter := self._drafters.get(request)) and (own := drafter.sequence) and self.cache:
            own.ids += request.sequence.ids[len(own.ids) :]
            self.cache.rewind(own, len(own.ids) - 1)
            self.cache.detach(own)
            drafter.sequence = None

    def forget(self, request: Request) -> None:
        self._drafters.pop(request, None)

    def reset(self) -> None:
        if self.cache:
            self.cache.reset()
        for drafter in filter(None, self._drafters.values()):
            drafter.sequence = None

    def _may_force(self, source: Cache | RequestDraft, policy: Policy) -> bool:
        """Where a branch waits for the host, looking for forced text would cost every token several waits."""
        return source is None and (self.model.backend.branches or policy.kind != "auto")

    def _costs(self, requests: Collection[GenerateRequest], size: int, has_model: bool) -> Costs:
        batch = bucket(len(requests), BATCH_BUCKETS)
        measured = (
            None if any(each.clockless for each in requests) else self.costs.get((batch, size, has_model))
        )
        return measured or Costs.assumed(size, batch * self._row_cost, has_model)

    def _follow(self, request: GenerateRequest, tokens: int) -> Sequence | None:
        """The draft model's copy of the sequence, with all its ids, if that model is to draft for it."""
        drafter, cache, target = self.drafts_for(request), self.cache, request.sequence
        if not (cache and drafter and drafter.pace.by_model and request.may_draft) or drafter.pace.resting:
            return None
        if target.slot is None or request.first_wanted + tokens >= cache.size.ctx:
            return None
        if not (own := drafter.sequence):
            own = drafter.sequence = Sequence()
            if cache.plan.reads_hidden:  # then its rows depend on all that the target's do
                own.adapter, own.inserts = target.adapter, target.inserts
            cache.attach(own, target.slot)
        own.ids += target.ids[len(own.ids) :]
        cache.settle(own, request.first_wanted)
        if not own.computed:
            cache.resume(own, cache.find(own, request.first_wanted))
        return own

    def _following(self, decodes: list[Decode], size: int) -> dict[int, Sequence]:
        assert self.cache
        following = {
            index: own
            for index, each in enumerate(decodes)
            if (own := self._follow(each.request, each.stop - each.start))
            and len(own.ids) - own.computed <= size
            and self.cache.reserve(own, each.stop)
        }
        for own in following.values():
            self.cache.advance(own, own.computed)
        return following

    def _row(self, decode: Decode, by_model: bool, costs: Costs, batch: int, size: int) -> Drafting:
        """One row, without the batch axis."""
        request = decode.request
        drafter = self.drafts_for(request) or _Drafter(False, Pace(AUTO, False))
        pace, nodes = drafter.pace, min(drafter.pace.policy.most_nodes(batch), size - 1)
        row = {
            "shape": pace.shape(costs, nodes),
            "budget": np.int32(min(request.may_draft, 2**31 - 1)),
            "by_model": np.bool_(by_model),
            "by_ngram": np.bool_(drafter.source == "ngram" and not pace.resting),
            "grammar_trust": np.float32(pace.grammar_trust * (drafter.source is not False)),
            "unseeded": np.bool_(request.unseeded),
            "given": self._offer(decode, drafter, min(nodes, request.may_draft), size),
        }
        return Drafting(**row)  # type: ignore[arg-type]

    def _offer(self, decode: Decode, drafter: _Drafter, nodes: int, size: int) -> Tree:
        """What the request's own function drafts, if it has one."""
        request, tree = decode.request, ([0], [-1])
        if callable(drafter.source) and not drafter.pace.resting and nodes:
            depth = min(drafter.pace.policy.depth, decode.stop - decode.start - 1)
            try:
                offer = read_tree(drafter.source(list(request.sequence.ids)), self.model.plan.vocab)
                tree = prune(*offer, depth, nodes)
            except Exception as error:  # it may raise anything, and only its request should fail
                request.fail(error)
        return host_tree(*tree, size)
