"""The final hidden states that a model keeps for a drafter that reads them, as its MTP layer does.

They lie in one more group of pages. So they are shared, rewound and saved with the keys and values, and
the drafter can catch up whenever it is wanted, like any other draft model.
"""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.errors import JaxirError
from jaxir.ops.cache import PAGE
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.plan import PageGroup, Plan, PoolSpec
from jaxir.trace.state import Rows, State
from jaxir.trace.step import Hidden, run_steps

POOL = "hidden states"


def with_hidden_pool(plan: Plan, drafter: Plan) -> Plan:
    """Refuses a pair whose final hidden states are not both of the drafter's width."""
    width = drafter.document.width
    for each in (plan, drafter):
        if (last := each.head[-1]).node.op != "linear" or last.reads[0].width != width:
            raise JaxirError(f"the head of {each.document!r} must end in a linear node with {width} inputs")
    return replace(
        plan,
        pools={**plan.pools, POOL: PoolSpec(1, 1, width, 0)},
        page_groups=(*plan.page_groups, PageGroup(POOL, 0, 0, by_turns=False)),
        keeps_hidden=True,
    )


def without_hidden_pool(plan: Plan) -> Plan:
    pools = {name: spec for name, spec in plan.pools.items() if name != POOL}
    groups = tuple(group for group in plan.page_groups if group.pool != POOL)
    return replace(plan, pools=pools, page_groups=groups, keeps_hidden=False)


def final_hidden(model: Model, hidden: Hidden) -> Float[Array, "rows width"]:
    """What the head's last projection reads: the hidden state after the final norm."""
    *steps, last = model.plan.head
    frame = Frame(model, hidden.choice, hidden.extent, adapter=hidden.adapter)
    return run_steps(frame, steps, hidden.values)[last.node.inputs[0]]


def keep_hidden(model: Model, state: State, rows: Rows, hidden: Hidden) -> State:
    """Store the final hidden states of these rows, if the model keeps any."""
    if not model.plan.keeps_hidden:
        return state
    x = final_hidden(model, hidden)[:, None]
    pool = state.pools[POOL].write(0, *_cells(state, rows.slot, rows.positions), x, x[..., :0])
    return replace(state, pools=state.pools | {POOL: pool})


def with_previous_hidden(drafter: Plan, rows: Rows, target: State) -> Rows:
    """Give a drafter's rows what the target kept for the positions before theirs, if it reads that."""
    if not drafter.reads_hidden:
        return rows
    pages, offsets = _cells(target, rows.slot, rows.positions - 1)
    x = target.pools[POOL].read_keys(0, jnp.maximum(pages, 0), offsets)[:, 0, : drafter.document.width]
    return rows._replace(hidden=jnp.where(pages[:, None] >= 0, x, 0))


def _cells(
    state: State, slots: Int[Array, " groups"], positions: Int[Array, "groups span"]
) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """Each position's page, or -1 if it is negative, and its place there. Their tables come last."""
    pages = state.table[len(state.table) - len(state.tokens) + slots[:, None], positions // PAGE]
    return jnp.where(positions >= 0, pages, -1).ravel(), (positions % PAGE).ravel()
