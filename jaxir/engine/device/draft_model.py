"""A draft model grows a tree, under the request's own penalties, bias, grammar and noise."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.engine.device.sampling import Sampling
from jaxir.ops import grammar as grammars
from jaxir.ops.drafting import MAX_WIDTH, Draft, Frontier, Offers, Shape, grow, offers_from, when
from jaxir.ops.sampling import Logits, adjust, noise, temper
from jaxir.ops.tree import Tree, path_to, pick
from jaxir.trace.hidden_states import final_hidden, with_previous_hidden
from jaxir.trace.model import Model
from jaxir.trace.state import State, next_rows
from jaxir.trace.step import Hidden, run_head, run_trunk
from jaxir.trace.tree import open_tree, run_tree

Odds = Float[Array, "batch nodes vocab"]


class _Growth(NamedTuple):
    state: State
    """The draft model's. It holds the root, so its open tree is the rest."""
    hidden: Hidden
    """Of the frontier."""
    grammar: Int[Array, "batch nodes grammar_state"]
    odds: Odds
    finals: Float[Array, "batch nodes width"] | None
    """Where the draft model reads hidden states: its own, which below the root stand in for the target's."""


class DraftPass(NamedTuple):
    model: Model
    target: State
    sampling: Sampling
    sampled: Bool[Array, " batch"]
    """Where children are drawn with noise of the draft's own, not ranked under the target's."""

    def run(self, state: State, follows: Bool[Array, " batch"], shape: Shape) -> tuple[Draft, Odds, State]:
        """Catch up with the target, which is at most a tree's size ahead, and grow from its newest token.

        The odds are the distributions that each node's children came from.
        """
        target, plan, (batch, size) = self.target, self.model.plan, shape.node_price.shape
        behind = jnp.where(follows, target.length + 1 - state.length, 0)
        rows = next_rows(state, target.tokens_at(state.length[:, None] + jnp.arange(size)[None]), behind)
        newest = (rows.sequence * size + jnp.maximum(behind - 1, 0)).repeat(size // 2)

        def catch_up(carry: tuple[Hidden | None, State]) -> tuple[Hidden, State]:
            hidden, state = run_trunk(self.model, carry[1], with_previous_hidden(plan, rows, target))
            return jax.tree.map(lambda leaf: leaf[newest], hidden), state

        blank = Hidden.blank(plan, len(newest))
        hidden, state = when(follows.any(), catch_up, (blank, state))
        nothing = jnp.zeros((batch, size - 1), jnp.int32)
        start = _Growth(
            open_tree(self.model, state, Tree(nothing, nothing, nothing[:, 0])),
            hidden,
            target.grammar[:, None].repeat(size, 1),
            jnp.zeros((batch, size, self.sampling.vocab), jnp.float32),
            jnp.zeros((batch, size, plan.document.width), jnp.float32) if plan.reads_hidden else None,
        )
        draft, grown = grow(target.tokens_at(target.length), shape, self._offer, self._prepare, start)
        return draft, grown.odds, grown.state.without_tree()

    def _prepare(self, growth: _Growth, tree: Tree, frontier: Frontier) -> _Growth:
        below_root = Tree(tree.tokens[:, 1:], tree.parents[:, 1:] - 1, tree.count - 1)
        state, previous = replace(growth.state, tree=below_root), None
        if growth.finals is not None:
            previous = pick(growth.finals, pick(tree.parents, frontier)).reshape(frontier.size, -1)
        hidden, state = run_tree(self.model, state, jnp.maximum(frontier - 1, -1), previous=previous)
        return growth._replace(state=state, hidden=hidden)

    def _offer(self, growth: _Growth, tree: Tree, frontier: Frontier) -> tuple[Offers, _Growth]:
        """A column of the frontier at a time, since most of it is padding and a vocabulary is large."""
        hidden = growth.hidden._replace(choice=jnp.where(frontier >= 0, 0, -1).ravel())
        logits = run_head(self.model, hidden).reshape(*frontier.shape, -1)
        sequence, vocab = jnp.arange(len(frontier)), growth.odds.shape[2]
        width = min(MAX_WIDTH, tree.tokens.shape[1], vocab)
        if growth.finals is not None:
            finals = growth.finals.at[sequence[:, None], frontier].set(
                final_hidden(self.model, hidden).reshape(*frontier.shape, -1),
                mode="drop",
                wrap_negative_indices=False,
            )
            growth = growth._replace(finals=finals)

        def column(index: Int[Array, ""], carry: tuple[Offers, Array, Odds]) -> tuple[Offers, Array, Odds]:
            offers, grammar, odds = carry
            node, at = frontier[:, index], pick(grammar, pick(tree.parents, frontier[:, index]))
            if (tables := self.sampling.tables) is not None:
                at = grammars.advance(
                    tables, at, jnp.where(node > 0, pick(tree.tokens, node), -1), self.model.backend
                )
            row = logits[:, index, :vocab]
            row = jnp.pad(row, ((0, 0), (0, vocab - row.shape[1])), constant_values=-jnp.inf)
            offer, distribution = self._children(row, tree, node, at, width)
            offers = jax.tree.map(lambda past, new: past.at[:, index].set(new), offers, offer)
            grammar, odds = (
                past.at[sequence, node].set(new, mode="drop", wrap_negative_indices=False)
                for past, new in ((grammar, at), (odds, distribution))
            )
            return offers, grammar, odds

        none = jnp.zeros((*frontier.shape, width), jnp.float32)
        start = Offers(none.astype(jnp.int32), none, none[..., 0]), growth.grammar, growth.odds
        columns = jnp.where(frontier >= 0, jnp.arange(frontier.shape[1])[None], -1).max() + 1
        offers, grammar, odds = jax.lax.fori_loop(0, columns, column, start)
        return offers, growth._replace(grammar=grammar, odds=odds)

    def _children(
        self, logits: Logits, tree: Tree, node: Int[Array, " batch"], grammar: Array, width: int
    ) -> tuple[Offers, Logits]:
        target, path = self.target, path_to(tree, node[:, None])[:, 0]
        places = jnp.where(path >= 0, target.length[:, None] + jnp.arange(path.shape[1])[None], -1)
        history = (
            target.tokens[target.slot]
            .at[jnp.arange(len(path))[:, None], places]
            .set(pick(tree.tokens, path), mode="drop", wrap_negative_indices=False)
        )
        sampler, position = self.sampling.sampler(grammar, self.model.backend), places.max(1) + 1
        # Each pass has noise of its own: what an earlier one drew for this position has had its effects.
        salt = jnp.where(self.sampled, target.length + 1, 0).astype(jnp.uint32)[:, None]
        sampler = sampler._replace(key=sampler.key ^ salt)
        backend = self.model.backend
        odds = temper(adjust(logits, sampler, history, position, backend), sampler, backend)
        drawing = sampler.temperature > 0
        scores = jax.lax.cond(
            drawing.any(),
            lambda: jnp.where(drawing[:, None], odds + noise(sampler, position, odds.shape[1]), odds),
            lambda: odds,
        )
        leads = scores * jnp.where(drawing, sampler.temperature, 1)[:, None]
        return offers_from(leads, odds, self.sampled, width)
