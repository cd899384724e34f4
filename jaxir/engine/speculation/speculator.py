"""The host's part of speculation: sets up each burst's drafts, and learns from how they fared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

from jaxir.engine.burst import Passes
from jaxir.engine.context import Context
from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.runner import Runner, Side, bucket
from jaxir.engine.speculation.costs import Costs, measure
from jaxir.engine.speculation.drafters import RequestDraft, prune, read_tree
from jaxir.engine.speculation.pace import Pace, Round
from jaxir.engine.speculation.policy import AUTO, TREE_SIZES, Policy
from jaxir.engine.speculation.proposals import FORCED_CHANCE, Drafting, host_tree
from jaxir.ops.backend import Backend
from jaxir.ops.tree import Tree

_TRIAL_PASSES = 2


class Defaults(NamedTuple):
    """What `load` was given."""

    draft: Runner | RequestDraft = None
    policy: Policy = AUTO


@dataclass
class _Lane:
    drafter: Runner | RequestDraft
    """None where only the grammar drafts."""
    pace: Pace
    context: Context | None = None
    """The draft model's copy of the sequence."""


class Setup(NamedTuple):
    """One burst's drafts."""

    drafting: Drafting
    side: Side | None
    costs: Costs


class Speculator:
    def __init__(self, defaults: Defaults, backend: Backend) -> None:
        self.defaults, self._backend = defaults, backend
        self.runner = defaults.draft if isinstance(defaults.draft, Runner) else None
        self.costs: dict[tuple[int, int, bool], Costs] = {}
        """As measured, by lanes, tree size and whether the draft model takes part."""
        self._lanes: dict[Request, _Lane | None] = {}

    def forget(self, work: Request) -> None:
        if (lane := self._lanes.pop(work, None)) and lane.context and self.runner:
            self.runner.pages.release(lane.context)

    def size(self, requests: Sequence[GenerateRequest], lanes: int = 1) -> int:
        """The nodes that these requests' trees are padded to; 1 if none drafts."""
        drafting = [lane for lane in map(self._lane, requests) if lane]
        if not (nodes := max((each.pace.policy.most_nodes(lanes) for each in drafting), default=0)):
            return 1
        size = bucket(nodes + 1, TREE_SIZES)
        only_forced = all(not each.drafter and each.pace.policy.kind == "auto" for each in drafting)
        return 1 if only_forced and not self._costs(lanes, size, False).repaid_by(FORCED_CHANCE) else size

    def most_passes(self, request: GenerateRequest) -> int | None:
        """Before the host has to be asked, or has to take a look."""
        if not (lane := self._lane(request)) or lane.pace.resting:
            return None
        return 1 if callable(lane.drafter) else None if lane.pace.proven else _TRIAL_PASSES

    def set_up(
        self,
        running: Mapping[GenerateRequest, Context],
        reach: Sequence[int],
        lanes: int,
        trial: Callable[[Setup, int], None],
    ) -> Setup | None:
        """`trial` runs no pass or one over this batch, and throws it away, so that it can be timed."""
        requests = list(running)
        if (size := self.size(requests, lanes)) == 1:
            return None
        own = [self._lane(request) for request in requests]
        side = (
            self._side(running, reach, size, lanes)
            if any(each and each.pace.by_model for each in own)
            else None
        )
        key = lanes, size, side is not None
        trees = [self._offer(*each, size, lanes) for each in running.items()]

        def priced() -> Setup:
            costs = self._costs(*key)
            rows = [self._row(*each, costs, lanes, side) for each in zip(requests, trees, strict=True)]
            rows += rows[:1] * (lanes - len(rows))
            return Setup(jax.tree.map(lambda *row: np.stack(row), *rows), side, costs)

        prices = any(each and each.drafter and each.pace.policy.kind == "auto" for each in own)
        if prices and key not in self.costs and min(reach) >= size and (not side or side.stops):
            setup = priced()
            self.costs[key] = measure(
                setup.drafting, bool(side), lambda each, passes: trial(setup._replace(drafting=each), passes)
            )
        return priced()

    def rounds(
        self, request: GenerateRequest, passes: Passes, index: int, tokens: list[int], costs: Costs
    ) -> list[Round]:
        """Cut what the sequence in lane `index` was given into its passes, and learn from them."""
        own = jax.tree.map(lambda a: a[:, index], passes)
        ends = own.counts[own.drafts.tree.count > 0].tolist()
        rounds = [
            Round.of(own.drafts, number, tokens[start:end], bool(own.by_grammar[number]))
            for number, (start, end) in enumerate(pairwise([0, *ends]))
        ]
        if lane := self._lane(request):
            lane.pace.observe(rounds, costs)
        return rounds

    def _costs(self, lanes: int, size: int, has_model: bool) -> Costs:
        return self.costs.get((lanes, size, has_model)) or Costs.assumed(size, lanes, has_model)

    def _lane(self, request: GenerateRequest) -> _Lane | None:
        if request not in self._lanes:
            options = request.options
            drafter = self.defaults.draft if options.draft is None else options.draft
            pace = Pace(options.draft_policy or self.defaults.policy, isinstance(drafter, Runner))
            # Where a branch waits for the host, looking for forced text would cost every token several waits.
            may_force = drafter is None and (self._backend.branches or pace.policy.kind != "auto")
            self._lanes[request] = _Lane(drafter, pace) if drafter or (may_force and options.schema) else None
        return self._lanes[request]

    def _side(
        self, running: Mapping[GenerateRequest, Context], reach: Sequence[int], size: int, lanes: int
    ) -> Side:
        """The draft model's sequences, each near enough to the target's for the loop to catch up."""
        runner = self.runner
        assert runner
        contexts, stops = [runner.idle] * lanes, {}
        for index, ((request, context), count) in enumerate(zip(running.items(), reach, strict=True)):
            lane, stop = self._lane(request), context.held + count
            if (
                lane
                and lane.pace.by_model
                and not lane.pace.resting
                and request.may_draft
                and stop < runner.ctx
            ):
                own = contexts[index] = lane.context = lane.context or runner.context(shares=True)
                own.append(context.ids[own.length :].tolist())
                _catch_up(runner, own, size)
                stops[own] = stop
        # One that lost its pages to another's prefill, or that does not fit, sits this burst out.
        stops = {each: stop for each, stop in stops.items() if each.length - each.held <= size}
        stops = dict(list(stops.items())[: runner.pages.fitting(stops)])
        return Side(runner, [each if each in stops else runner.idle for each in contexts], stops)

    def _offer(self, request: GenerateRequest, context: Context, size: int, lanes: int) -> Tree:
        """What the request's own function drafts, if it has one."""
        lane, tree = self._lane(request), ([0], [-1])
        if lane and callable(lane.drafter) and not lane.pace.resting and request.may_draft:
            policy = lane.pace.policy
            depth = min(policy.depth, request.room(context) - 1)
            nodes = min(policy.most_nodes(lanes), size - 1, request.may_draft)
            try:
                tree = prune(*read_tree(lane.drafter(context.ids.tolist()), context.plan.vocab), depth, nodes)
            except Exception as error:  # it may raise anything, and only its request should fail
                request.fail(error)
        return host_tree(*tree, size)

    def _row(
        self, request: GenerateRequest, offer: Tree, costs: Costs, lanes: int, side: Side | None
    ) -> Drafting:
        lane = self._lane(request) or _Lane(False, Pace(AUTO, False))
        pace = lane.pace
        return Drafting._make(
            [
                pace.shape(costs, min(pace.policy.most_nodes(lanes), len(offer.tokens) - 1)),
                np.int32(min(request.may_draft, 2**31 - 1)),
                np.bool_(side is not None and lane.context in side.stops),
                np.bool_(lane.drafter == "ngram" and not pace.resting),
                np.float32(pace.grammar_trust * (lane.drafter is not False)),
                np.bool_(request.unseeded),
                offer,
            ]
        )


def _catch_up(runner: Runner, context: Context, size: int) -> None:
    context.settle_rope()
    context.rewind(context.length - 1)
    if context.length - context.held > size:
        runner.pages.recall(context, context.length - 1)
    while context.length - context.held > size:
        runner.prefill(context, context.length - 1)
