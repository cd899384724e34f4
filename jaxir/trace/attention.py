"""The rules for attention: which cells each row sees, and the two ops that read them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxir.ops.attention import Cells, Extras
from jaxir.ops.attention import attention as attend
from jaxir.ops.cache import PAGE
from jaxir.trace import dense
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.plan import Plan, Step

Heads = Float[Array, "rows heads dim"]


def attention(frame: Frame, step: Step, q: Value, k: Value, v: Value, chunks: Value | None = None) -> Value:
    by_head = [x.reshape(len(x), -1, step.node["head_dim"]) for x in (q, k, v)]
    return _attend(frame, step, by_head[0], by_head[1], by_head[2], chunks).reshape(q.shape)


def mla_attention(
    frame: Frame, step: Step, plain_q: Value, turned_q: Value, latent: Value, turned_k: Value
) -> Value:
    """The absorbed form: queries move into the latent space, so the cache holds only the latent."""
    rows, heads = len(latent), step.node["heads"]
    head = jnp.where(frame.live[:, None], jnp.arange(heads)[None], -1).ravel()

    def per_head(x: Float[Array, "rows ..."], role: str) -> Heads:
        return frame.multiply(x.reshape(rows * heads, -1), step, role, head).reshape(rows, heads, -1)

    q = jnp.concatenate([per_head(plain_q, "k_b"), turned_q.reshape(rows, heads, -1)], -1)
    k = jnp.concatenate([latent, turned_k], -1)
    return per_head(_attend(frame, step, q, k[:, None], latent[:, None]), "v_b").reshape(rows, -1)


def _attend(frame: Frame, step: Step, q: Heads, k: Heads, v: Heads, chunks: Value | None = None) -> Heads:
    name, layer = step.places["state"]
    state = frame.state
    cells = _turn_cells(frame) if step.by_turns else _window_cells(frame, step)
    if frame.wanted is not None:
        cells = cells._replace(
            first=jnp.where(frame.wanted.reshape(cells.own.shape), cells.first, cells.own + 1)
        )
    if chunks is not None:
        cells = cells._replace(chunks=chunks.reshape(*cells.own.shape, -1) > 0)
    table, extras = state.table, _extras(frame, step)
    if name not in state.pools:
        return dense.over_sequences(frame, step, q, k, v, cells, extras)
    if len(frame.model.plan.page_groups) > 1:
        group = frame.number(step.places["table"].member)
        cells = cells._replace(sequence=cells.sequence + group * len(state.tokens))
    if extras:  # which have an entry for each group of rows
        table = table[cells.sequence[:, 0]]
        cells = cells._replace(sequence=jnp.arange(len(table), dtype=jnp.int32)[:, None])
    scale, softcap, sink_logits = dense.scoring(frame, step)
    out, pool = attend(
        q,
        k,
        v,
        state.pools[name],
        frame.number(layer),
        table,
        cells,
        scale,
        softcap,
        extras,
        frame.model.backend,
        sink_logits,
        step.chunk,
    )
    frame.state = replace(state, pools=state.pools | {name: pool})
    if "tapped" in step.node.attributes:
        return dense.over_pool(frame, step, q, v.shape[2], table, cells, extras)
    return out


def _causal_cells(frame: Frame) -> Cells:
    own = frame.rows.positions
    if frame.model.plan.routes_depth:
        own = jnp.where(frame.live.reshape(own.shape), own, -1)
    cells = Cells.causal(frame.rows.slot, own)
    # No hidden state comes before position 0, so such a model was trained without that row.
    return cells._replace(first=own.clip(0, 1)) if frame.model.plan.reads_hidden else cells


def _window_cells(frame: Frame, step: Step) -> Cells:
    cells = _causal_cells(frame)
    if not step.node["window"]:
        return cells
    window, sinks = frame.number(step.node["window"]), frame.number(step.node["sinks"])
    first = jnp.where(window > 0, jnp.maximum(cells.own - window + 1, cells.first), cells.first)
    return cells._replace(first=first, prefix=jnp.minimum(first, sinks))


def _turn_cells(frame: Frame) -> Cells:
    """A row sees its own turn, in the table's second half, and the earlier state rows, in its first.

    State rows are stored in both, so that every page before the current turn can be freed.
    """
    cells, plan, tokens = _causal_cells(frame), frame.model.plan, frame.state.tokens[frame.rows.slot]
    group = jnp.arange(len(tokens))[:, None]
    is_state = tokens >= plan.vocab
    states_before = jnp.cumsum(is_state, 1, dtype=jnp.int32) - is_state.astype(jnp.int32)
    start = _turn_starts(tokens, plan.vocab, plan.state_tokens)[group, cells.own]
    half = frame.state.table.shape[1] // 2 * PAGE
    return cells._replace(
        own=jnp.where(cells.own >= 0, half + cells.own, -1),
        first=half + start,
        prefix=states_before[group, start],
        copy=jnp.where(is_state, states_before, -1)[group, cells.own],
    )


def _turn_starts(tokens: Int[Array, "batch ctx"], vocab: int, block: int) -> Int[Array, "batch ctx"]:
    """For each position, the one after the last complete state block that lies before it."""
    position = jnp.arange(tokens.shape[1])[None]
    before = jnp.pad(tokens, ((0, 0), (2, 0)), constant_values=-2)
    previous, second_previous = before[:, 1:-1], before[:, :-2]
    run_start = jax.lax.cummax(jnp.where(previous == second_previous + 1, 0, position), 1)
    follows_block = (previous == vocab + block - 1) & (position - run_start >= block - 1)
    return jax.lax.cummax(jnp.where(follows_block, position, 0), 1)


def reads_history(plan: Plan, step: Step) -> bool:
    """Whether each group of rows looks at all of its sequence's ids or positions."""
    return plan.routes_depth or _by_distance(step) or step.by_turns


def _by_distance(step: Step) -> bool:
    return any(role.startswith(("position_bias", "relative_kv")) for role in step.places)


def _extras(frame: Frame, step: Step) -> Extras | None:
    node, state, slot = step.node, frame.state, frame.rows.slot
    if frame.level is None and not _by_distance(step):
        return None

    def relative(role: str) -> Float[Array, "distances heads dim"] | None:
        if role not in step.places:
            return None
        table = frame.array(step, role).reshape(node["relative_kv"]["max_distance"] + 1, -1, node["head_dim"])
        return jnp.broadcast_to(table, (len(table), node["heads"], node["head_dim"]))

    bias = frame.optional(step, "position_bias.weight")
    return Extras(
        _positions(state.tokens[slot] >= frame.model.plan.vocab, state.table.shape[1] * PAGE, step.by_turns),
        None if frame.level is None else state.depths[slot] > frame.level,
        relative("relative_kv.key"),
        relative("relative_kv.value"),
        None if bias is None else bias.reshape(-1, node["heads"])[np.array(node["position_bias"]["buckets"])],
    )


def _positions(is_state: Bool[Array, "batch ctx"], cells: int, by_turns: bool) -> Int[Array, "batch cells"]:
    positions = jnp.tile(jnp.arange(cells // 2 if by_turns else cells)[None], (len(is_state), 1))
    if not by_turns:
        return positions
    of_states = jax.vmap(lambda row: jnp.flatnonzero(row, size=cells // 2))(is_state)
    return jnp.concatenate([of_states, positions], 1)


RULES: dict[str, Rule] = {"attention": attention, "mla_attention": mla_attention}
