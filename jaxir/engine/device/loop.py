"""The engine's loop: draft, score, verify and commit, pass after pass, without the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxir.engine.device.proposals import Drafting, Proposal, propose
from jaxir.engine.device.sampling import NO_TOKEN, Sampling, Tokens
from jaxir.ops.drafting import Draft, when
from jaxir.ops.sampling import Logits, Logprobs, logprobs
from jaxir.ops.tree import path_to, pick
from jaxir.ops.verify import descend
from jaxir.trace.hidden_states import keep_hidden
from jaxir.trace.model import Model
from jaxir.trace.paths import rows_along
from jaxir.trace.state import State, next_rows
from jaxir.trace.step import Hidden, run_head, run_trunk
from jaxir.trace.tree import close_tree, open_tree, run_tree

MAX_PASSES = 16


def most_tokens(size: int) -> int:
    """That a burst gives a sequence, where trees have `size` nodes."""
    return MAX_PASSES if size == 1 else 2 * MAX_PASSES + size


class Limits(NamedTuple):
    """What the host decides for one burst. It is data, so that streaming and batch work share a program."""

    tokens: Int[Array, " batch"]
    passes: Int[Array, " batch"]
    end_ids: Int[Array, "batch ends"]
    """A sequence pauses after any of these."""
    forced: Int[Array, "batch forced"]
    """Tokens that come first, in place of drawn ones; then -1, at least once."""
    wants_logprobs: Bool[Array, ""]


class Passes(NamedTuple):
    """What each pass of a speculative burst was given, and how many tokens each sequence had after it."""

    drafts: Draft
    by_grammar: Bool[Array, "passes batch"]
    counts: Int[Array, "passes batch"]


class Drawn(NamedTuple):
    tokens: Int[Array, "batch most"]
    scores: Logprobs
    passes: Passes | None
    paused: Bool[Array, " batch"]
    """After an end token, or where no token could be drawn."""


class _Progress(NamedTuple):
    state: State
    """Its `tokens` hold each sequence's newest token too, at `length`."""
    going: Bool[Array, " batch"]
    counts: Int[Array, " batch"]
    tokens: Int[Array, "batch most"]
    scores: Logprobs


class Burst(NamedTuple):
    model: Model
    sampling: Sampling
    limits: Limits

    def first(self, state: State, hidden: Hidden) -> tuple[Drawn, State]:
        """A token for each sequence whose newest row a ragged batch has run."""
        done = self._after_trunk(self._start(state, 1), hidden)
        return self._drawn(done), done.state

    def plain(self, state: State) -> tuple[Drawn, State]:
        def body(carry: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
            return carry[0] + 1, self._within_passes(self._single_pass(carry[1]), carry[0] + 1)

        _, done = jax.lax.while_loop(
            lambda carry: carry[1].going.any(), body, (jnp.int32(0), self._start(state, 1))
        )
        return self._drawn(done), done.state

    def speculative(
        self, state: State, drafting: Drafting, draft_model: Model | None, draft_state: State | None
    ) -> tuple[Drawn, State, State | None]:
        """A pass for which no sequence has a draft is a plain one, and costs no more."""
        size = drafting.given.tokens.shape[1]
        Carry = tuple[Array, _Progress, Drafting, State | None, Passes]  # noqa: N806

        def body(carry: Carry) -> Carry:
            index, now, drafting, draft_state, passes = carry
            room = jnp.where(now.going, self.limits.tokens - now.counts, 0)
            proposal, draft_state = propose(
                self.model, now.state, self.sampling, drafting, room, draft_model, draft_state
            )
            drafted = jnp.maximum(proposal.draft.tree.count - 1, 0)
            now = when(drafted.any(), partial(self._tree_pass, proposal), now)
            now = when(~drafted.any(), self._single_pass, now)
            this = Passes(proposal.draft, proposal.by_grammar, now.counts)
            return (
                index + 1,
                self._within_passes(now, index + 1),
                drafting._replace(budget=drafting.budget - drafted),
                draft_state,
                jax.tree.map(lambda past, new: past.at[index].set(new), passes, this),
            )

        def goes_on(carry: Carry) -> Bool[Array, ""]:
            return carry[1].going.any() & (carry[1].counts.max() + size <= most_tokens(size))

        start = self._start(state, size)
        one = Passes(Draft(drafting.given, drafting.shape.node_price), start.going, start.counts)
        blank = jax.tree.map(lambda a: jnp.zeros((MAX_PASSES, *a.shape), a.dtype), one)
        _, done, _, draft_state, passes = jax.lax.while_loop(
            goes_on, body, (jnp.int32(0), start, drafting, draft_state, blank)
        )
        return self._drawn(done, passes), done.state, draft_state

    def _start(self, state: State, size: int) -> _Progress:
        counts = jnp.zeros_like(state.length)
        logits = jax.ShapeDtypeStruct((len(counts), self.sampling.vocab), jnp.float32)
        one = counts, jax.eval_shape(logprobs, logits, counts)
        blank = jax.tree.map(
            lambda a: jnp.full((len(a), most_tokens(size), *a.shape[1:]), NO_TOKEN, a.dtype), one
        )
        return _Progress(state, self.limits.tokens > 0, counts, *blank)

    def _drawn(self, done: _Progress, passes: Passes | None = None) -> Drawn:
        last = pick(done.tokens, done.counts - 1)
        paused = (last < 0) | (last[:, None] == self.limits.end_ids).any(1)
        return Drawn(done.tokens, done.scores, passes, paused)

    def _within_passes(self, now: _Progress, done: Int[Array, ""]) -> _Progress:
        return now._replace(going=now.going & (done < self.limits.passes))

    def _single_pass(self, now: _Progress) -> _Progress:
        rows = next_rows(
            now.state, now.state.tokens_at(now.state.length[:, None]), now.going.astype(jnp.int32)
        )
        hidden, state = run_trunk(self.model, now.state, rows)
        state = keep_hidden(self.model, state, rows, hidden)
        # The ids hold that token already. To write it again beside the read, XLA would copy them all.
        return self._after_trunk(now._replace(state=replace(state, tokens=now.state.tokens)), hidden)

    def _after_trunk(self, now: _Progress, hidden: Hidden) -> _Progress:
        return self._emit(now, run_head(self.model, hidden), jnp.where(now.going, now.state.length, -1))[1]

    def _tree_pass(self, proposal: Proposal, now: _Progress) -> _Progress:
        tree = proposal.draft.tree
        hidden, scored = run_tree(self.model, open_tree(self.model, now.state, tree))
        logits = run_head(self.model, hidden).reshape(*tree.tokens.shape, -1)
        first = now.state.length + 1 - now.counts

        def draw(
            now: _Progress, node: Int[Array, " batch"]
        ) -> tuple[Tokens, Bool[Array, " batch"], _Progress]:
            position = jnp.where(node >= 0, first + now.counts, -1)
            token, now = self._emit(now, pick(logits, node), position, proposal.amendment(node))
            return token, now.going, now

        verdict, now = descend(tree, draw, now._replace(state=replace(now.state, pools={}, recurrent={})))
        drawn = replace(scored, tokens=now.state.tokens, grammar=now.state.grammar)
        if self.model.plan.keeps_hidden:
            path = path_to(tree, verdict.last[:, None])[:, 0]
            accepted = (jnp.arange(len(path))[:, None] * path.shape[1] + path).ravel()
            hidden = jax.tree.map(lambda leaf: leaf[accepted], hidden)
            drawn = keep_hidden(self.model, drawn, rows_along(drawn, path), hidden)
        return now._replace(state=close_tree(self.model, drawn, verdict.last))

    def _emit(
        self,
        now: _Progress,
        logits: Logits,
        position: Int[Array, " batch"],
        amend: Callable[[Logits], Logits] | None = None,
    ) -> tuple[Tokens, _Progress]:
        """Draw and record a token for each position that is not negative."""
        limits, live, sequence = self.limits, position >= 0, jnp.arange(len(position))
        token, state = self.sampling.draw(
            logits, now.state, position, self.model.backend, pick(limits.forced, now.counts), amend
        )
        unscored = jax.tree.map(lambda a: a[:, 0], now.scores)
        backend, wanted = self.model.backend, limits.wants_logprobs
        scores = backend.unless_idle(
            wanted, lambda: logprobs(logits, token, backend, wanted), lambda: unscored
        )

        def put(row: Int[Array, " batch"], at: Int[Array, " batch"], past: Array, new: Array) -> Array:
            return past.at[row, at].set(new, mode="drop", wrap_negative_indices=False)

        record = jax.tree.map(
            partial(put, sequence, jnp.where(live, now.counts, -1)), (now.tokens, now.scores), (token, scores)
        )
        state = replace(
            state, tokens=put(state.slot, jnp.where(token >= 0, position, -1), state.tokens, token)
        )
        counts = now.counts + live.astype(jnp.int32)
        more = (token >= 0) & (counts < limits.tokens) & (token[:, None] != limits.end_ids).all(1)
        return token, _Progress(state, jnp.where(live, more, now.going), counts, *record)
