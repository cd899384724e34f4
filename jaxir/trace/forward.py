"""The functional core for rectangular batches, to call inside the caller's own `jit`, `scan` or `grad`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxir.errors import JaxirError
from jaxir.ops import grammar
from jaxir.ops import tree as trees
from jaxir.ops.mesh import data_shares, dealt, padded_count
from jaxir.ops.tree import Tree
from jaxir.trace.adapter import Adapter, with_adapter
from jaxir.trace.edits import Functions
from jaxir.trace.gradients import is_differentiated, through_cache
from jaxir.trace.model import Model
from jaxir.trace.recurrent import initial_recurrent
from jaxir.trace.state import Embedded, Rows, State, empty_pools, next_rows, table_width, whole_pages
from jaxir.trace.step import run_head, run_trunk
from jaxir.trace.taps import tapped
from jaxir.trace.tree import close_tree, open_tree, run_tree

BAD_ID, CONTEXT_FULL, ROPE_SWITCH, DEAD_END, BAD_TREE, NON_FINITE = 1, 2, 4, 8, 16, 32


def init_state(model: Model, batch: int = 1, ctx: int | None = None) -> State:
    """Empty sequences, each with its own pages for `ctx` tokens: by default, the model's whole context."""
    plan = model.plan
    ctx = plan.ctx if ctx is None else ctx
    if batch < 1 or not 1 <= ctx <= plan.ctx:
        raise JaxirError(
            f"a state needs a batch of 1 or more and a ctx of 1 to {plan.ctx}, not {batch} and {ctx}"
        )
    format = "f32" if is_differentiated(model) else model.kv_format
    width, shares = table_width(plan, ctx), data_shares(model.backend.mesh)
    pages = {pool: padded_count(batch * count, shares) for pool, count in whole_pages(plan, ctx).items()}
    taken, tables = dict.fromkeys(pages, 0), [jnp.zeros(0, jnp.int32)]
    for pool in (group.pool for group in plan.page_groups):
        tables.append(dealt(jnp.arange(batch * width, dtype=jnp.int32) + taken[pool], pages[pool], shares))
        taken[pool] += batch * width
    has_init = any(node.attributes.get("init") for node in plan.document.block)
    return State(
        length=jnp.zeros(batch, jnp.int32),
        error=jnp.zeros(batch, jnp.int32),
        tokens=jnp.zeros((batch, ctx), jnp.int32),
        depths=jnp.zeros((batch, ctx), jnp.int32) if plan.routes_depth else None,
        table=jnp.concatenate(tables).reshape(-1, width),
        pools=empty_pools(plan, pages, format),
        recurrent=initial_recurrent(model, batch),
        initial=initial_recurrent(model, 1) if has_init else None,
        grammar=grammar.initial_state(batch),
        witness=jnp.zeros(batch, jnp.float32) if plan.pools and format != "f32" else None,
    )


def forward(
    model: Model,
    state: State,
    tokens: Int[ArrayLike, "batch rows"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    parents: Int[ArrayLike, "batch rows"] | None = None,
    last: int | None = None,
    embeddings: Float[ArrayLike, "batch rows width"] | None = None,
    adapter: Adapter | None = None,
    edit: Functions | None = None,
) -> tuple[Float[Array, "batch n vocab"], State]:
    """Append tokens to each sequence, and give their logits.

    `lengths` says how many of each sequence's tokens count; the rest are padding, and their logits mean
    nothing. `last`, which is static, keeps only each sequence's last so many rows. Nothing can raise
    under `jit`, so a sequence whose tokens cannot be run stays as it was, with `state.error` set.

    With `parents`, the tokens are a tree: each follows the earlier one that it names, or the sequence
    for -1, and sees only its ancestors. The sequence then stays as it was until `commit` adds a path.

    With `embeddings`, a token of -1 stands for the vector at its place there. `adapter` and `edit` are
    those of `apply`; an edit sees only this call's rows.
    """
    model, tokens = with_adapter(model, adapter), jnp.asarray(tokens)
    batch = len(state.length)
    if (
        tokens.ndim != 2
        or len(tokens) != batch
        or not tokens.size
        or not jnp.issubdtype(tokens.dtype, jnp.integer)
    ):
        raise JaxirError(
            f"tokens must be integers of shape [{batch}, rows], not {tokens.dtype}{list(tokens.shape)}"
        )
    if last is not None and not 1 <= last <= tokens.shape[1]:
        raise JaxirError(f"last must be from 1 to the {tokens.shape[1]} rows given, not {last}")
    lengths = jnp.broadcast_to(jnp.asarray(tokens.shape[1] if lengths is None else lengths, jnp.int32), batch)
    if parents is not None:
        if last is not None:
            raise JaxirError("last cannot be used with parents: a tree has no last rows")
        if embeddings is not None:
            raise JaxirError("embeddings cannot be used with parents: a tree is of tokens")
        if edit:
            raise JaxirError("edit cannot be used with parents: a tree's nodes are not a sequence")
        tree = Tree(
            tokens.astype(jnp.int32),
            _parents(parents, tokens.shape, lengths),
            jnp.clip(lengths, 0, tokens.shape[1]),
        )
        return through_cache(_forward_tree, model, state, tree, definition=partial(_forward_tree, fixed=True))
    tokens, vectors = tokens.astype(jnp.int32), None
    if embeddings is not None:
        vectors = jnp.asarray(embeddings, jnp.float32)
        if vectors.shape != (shape := (*tokens.shape, model.plan.embedding_width)):
            raise JaxirError(f"embeddings must have the shape {list(shape)}, not {list(vectors.shape)}")
    model = tapped(model, edit, state.length, rows=tokens.shape[1], ctx=state.tokens.shape[1], last=last)
    return through_cache(partial(_forward, last=last and int(last)), model, state, tokens, lengths, vectors)


@partial(jax.jit, static_argnames="last", inline=True)
def _forward(
    model: Model,
    state: State,
    tokens: Int[Array, "batch rows"],
    lengths: Int[Array, " batch"],
    vectors: Float[Array, "batch rows width"] | None,
    last: int | None,
) -> tuple[Float[Array, "batch n vocab"], State]:
    batch, span = tokens.shape
    lengths, state = jnp.clip(lengths, 0, span), state.without_tree()
    if vectors is not None:
        state = replace(state, embedded=Embedded(vectors, tokens == -1, state.length))
        tokens = jnp.where(tokens == -1, 0, tokens)
    rows, state = admit(model, state, tokens, lengths)
    restarted = jnp.where(rows.positions[:, :1] >= 0, grammar.initial_state(batch), state.grammar)
    hidden, state = run_trunk(model, replace(state, grammar=restarted), rows)
    if last:
        offsets = jnp.maximum(lengths[:, None] - last + jnp.arange(last)[None], 0)
        picked = (rows.sequence[:, None] * span + offsets).ravel()
        hidden = jax.tree.map(lambda leaf: leaf[picked], hidden)
    return run_head(model, hidden).reshape(batch, last or span, -1), replace(state, embedded=None)


def _parents(
    given: ArrayLike, shape: tuple[int, ...], lengths: Int[Array, " batch"]
) -> Int[Array, "batch rows"]:
    """Where the values are known, a malformed tree raises."""
    parents = jnp.asarray(given)
    if parents.shape not in (shape, shape[1:]) or not jnp.issubdtype(parents.dtype, jnp.signedinteger):
        raise JaxirError(
            f"parents must be integers of shape {list(shape)}, not {parents.dtype}{list(parents.shape)}"
        )
    parents = jnp.broadcast_to(parents.astype(jnp.int32), shape)
    if not any(isinstance(each, jax.core.Tracer) for each in (parents, lengths)):
        for row, length in zip(parents.tolist(), lengths.tolist(), strict=True):
            check_parents(row[:length])
    return parents


def check_parents(parents: Sequence[int]) -> None:
    for node, parent in enumerate(parents):
        if type(parent) is not int or not -1 <= parent < node:
            raise JaxirError(
                f"malformed tree: node {node} has the parent {parent!r}, not -1 or an earlier node"
            )


@partial(jax.jit, static_argnames="fixed", inline=True)
def _forward_tree(
    model: Model, state: State, tree: Tree, fixed: bool = False
) -> tuple[Float[Array, "batch rows vocab"], State]:
    extent = state.length + trees.depths(tree).max(1) + 1
    error = jnp.where(
        trees.is_well_formed(tree), _errors(model, state, tree.tokens, tree.count, extent), BAD_TREE
    )
    tree = tree._replace(count=jnp.where(error == 0, tree.count, 0))
    state = open_tree(model, replace(state, error=state.error | error), tree)
    hidden, state = run_tree(model, state, fixed=fixed)
    return run_head(model, hidden).reshape(*tree.tokens.shape, -1), state


def commit(
    model: Model, state: State, nodes: Int[ArrayLike, " batch"], *, adapter: Adapter | None = None
) -> State:
    """After `forward` with `parents`: append the path down to each sequence's node, and drop the rest.

    -1 appends nothing. A node that the tree does not have appends nothing either, and sets `state.error`.
    `adapter` is the one that `forward` had.
    """
    if state.tree is None:
        raise JaxirError("there is no tree to commit: call forward with parents first")
    nodes = jnp.asarray(nodes)
    if nodes.shape != state.length.shape or not jnp.issubdtype(nodes.dtype, jnp.signedinteger):
        raise JaxirError(
            f"nodes must be {len(state.length)} signed integers, not {nodes.dtype}{list(nodes.shape)}"
        )
    return through_cache(_commit, with_adapter(model, adapter), state, nodes.astype(jnp.int32))[1]


@partial(jax.jit, inline=True)
def _commit(model: Model, state: State, nodes: Int[Array, " batch"]) -> tuple[None, State]:
    assert state.tree
    known = (nodes >= -1) & (nodes < state.tree.count)
    nodes = jnp.where(known, nodes, -1)
    restarted = jnp.where(nodes[:, None] >= 0, grammar.initial_state(len(nodes)), state.grammar)
    state = replace(state, error=state.error | jnp.where(known, 0, BAD_TREE), grammar=restarted)
    return None, close_tree(model, state, nodes)


def admit(
    model: Model, state: State, tokens: Int[Array, "batch rows"], lengths: Int[Array, " batch"]
) -> tuple[Rows, State]:
    """The rows to run. A sequence whose tokens cannot be run gets only padding, and an error."""
    error = _errors(model, state, tokens, lengths, state.length + lengths)
    rows = next_rows(state, tokens, jnp.where(error == 0, lengths, 0))
    return rows, replace(state, error=state.error | error)


def _errors(
    model: Model,
    state: State,
    tokens: Int[Array, "batch rows"],
    lengths: Int[Array, " batch"],
    extent: Int[Array, " batch"],
) -> Int[Array, " batch"]:
    given = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    bad_id = (given & ((tokens < 0) | (tokens >= model.plan.vocab + model.plan.state_tokens))).any(1)
    error = jnp.where(bad_id, BAD_ID, 0) | jnp.where(extent > state.tokens.shape[1], CONTEXT_FULL, 0)
    for switch in model.plan.rope_switches:
        crosses = (state.length > 0) & (state.length <= switch) & (extent > switch)
        error |= jnp.where(crosses, ROPE_SWITCH, 0)
    return error
