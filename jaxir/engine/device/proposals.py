"""The drafters that run inside the compiled loop, and the choice among them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxir.engine.device.draft_model import DraftPass
from jaxir.engine.device.sampling import Sampling
from jaxir.ops import verify
from jaxir.ops.drafting import Draft, Shape, from_guess, look_up
from jaxir.ops.grammar.forced import forced_tokens
from jaxir.ops.sampling import Logits
from jaxir.ops.tree import Tree, pick
from jaxir.trace.model import Model
from jaxir.trace.state import State

FORCED_CHANCE = 0.9  # that a model spells forced text with the token that was drafted


class Drafting(NamedTuple):
    """What the host decides about each sequence's drafts, for one burst."""

    shape: Shape
    budget: Int[Array, " batch"]
    """The tokens that may yet be drafted."""
    by_model: Bool[Array, " batch"]
    by_ngram: Bool[Array, " batch"]
    grammar_trust: Float[Array, " batch"]
    """0 where forced text is not drafted."""
    unseeded: Bool[Array, " batch"]
    """Where no seed was given, the draft model draws on its own, and is verified by residuals."""
    given: Tree
    """From the host, below a root that the loop fills in. A burst that has any is of one pass."""


class Proposal(NamedTuple):
    draft: Draft
    by_grammar: Bool[Array, " batch"]
    sampled: Bool[Array, " batch"]
    """Where siblings were drawn from `odds`."""
    odds: Float[Array, "batch nodes vocab"] | None

    def amendment(self, node: Int[Array, " batch"]) -> Callable[[Logits], Logits] | None:
        """What turns the target's log-odds after each node into those given the node's sampled children."""
        if (odds := self.odds) is None:
            return None
        siblings = verify.siblings(self.draft.tree, jnp.where(self.sampled, node, -1))
        has_some = siblings[:, :1] >= 0

        def amend(target: Logits) -> Logits:
            given = verify.given_siblings(jax.nn.softmax(target), pick(odds, node), siblings)
            return jnp.where(has_some, jnp.log(given), target)

        return lambda target: jax.lax.cond(has_some.any(), amend, lambda same: same, target)


def propose(
    model: Model,
    state: State,
    sampling: Sampling,
    drafting: Drafting,
    room: Int[Array, " batch"],
    draft_model: Model | None,
    draft_state: State | None,
) -> tuple[Proposal, State | None]:
    """A tree for each sequence that has `room` for a token, with its newest token as the root."""
    shape, root = drafting.shape, state.tokens_at(state.length)
    shape = shape._replace(
        depth=jnp.minimum(shape.depth, room - 1), nodes=jnp.minimum(shape.nodes, drafting.budget)
    )
    length = drafting.given.tokens.shape[1] - 1
    given = drafting.given._replace(tokens=drafting.given.tokens.at[:, 0].set(root))
    draft = Draft(given, given.used.astype(jnp.float32))

    def by_ngram() -> Draft:
        return _either(
            drafting.by_ngram,
            from_guess(root, *look_up(state.tokens[state.slot], state.length, length), shape),
            draft,
        )

    draft = jax.lax.cond(drafting.by_ngram.any(), by_ngram, lambda: draft)
    by_grammar = sampled = jnp.zeros(len(root), bool)
    if sampling.tables is not None:
        least = jnp.where(shape.priced, shape.node_price[:, 1:].min(1), 0)
        wanted = (drafting.grammar_trust * FORCED_CHANCE > least) & (room > 1)
        tokens = forced_tokens(sampling.tables, state.grammar, wanted, length, model.backend)
        chances = jnp.where(tokens >= 0, FORCED_CHANCE, 0).astype(jnp.float32)
        forced = from_guess(root, tokens, chances, shape._replace(trust=drafting.grammar_trust))
        # A draft model, which is masked too, gets a lone forced token right and then goes further.
        by_grammar = (forced.chances.sum(1) > draft.chances.sum(1)) & (
            ~drafting.by_model | (forced.tree.count > 2)
        )
        draft = _either(by_grammar, forced, draft)
    odds = None
    if draft_model and draft_state:
        grows = drafting.by_model & ~by_grammar
        sampled = grows & drafting.unseeded & (sampling.settings.temperature > 0)
        shape = shape._replace(depth=jnp.where(grows, shape.depth, 0))
        grown, odds, draft_state = DraftPass(draft_model, state, sampling, sampled).run(
            draft_state, drafting.by_model & (room > 0), shape
        )
        draft = _either(grows, grown, draft)
    count = jnp.where(room > 0, draft.tree.count, 0)
    if not draft_model:
        count = jnp.where(_pays(draft, shape, room > 0) | (given.count > 1).any(), count, count.clip(max=1))
    draft = draft._replace(tree=draft.tree._replace(count=count))
    return Proposal(draft, by_grammar, sampled, odds), draft_state


def _pays(draft: Draft, shape: Shape, active: Bool[Array, " batch"]) -> Bool[Array, ""]:
    """A tree pass has a cost of its own, which the sequences with no draft bear too."""
    own_cost = jnp.maximum(shape.node_price[:, 1] - shape.node_price[:, 2], 0)
    profit = jnp.where(draft.tree.used, draft.chances - shape.node_price, 0)[:, 1:].sum(1)
    drafts = draft.tree.count > 1
    return (jnp.where(drafts, profit, -own_cost).sum(where=active) > 0) | (
        active & drafts & ~shape.priced
    ).any()


def _either(first: Bool[Array, " batch"], a: Draft, b: Draft) -> Draft:
    return jax.tree.map(lambda a, b: jnp.where(first.reshape(-1, *[1] * (a.ndim - 1)), a, b), a, b)
