"""Rows times packed matrices."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.differentiation import instantiated, is_constant, linear_map
from jaxir.ops.mesh import DATA, TENSOR, along
from jaxir.ops.packed import Index, Split, Stack, stack_axes

_MAX_BLOCK_ROWS = 128


def linear(
    x: Float[Array, "rows columns"],
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> tuple[Float[Array, "rows _"], ...]:
    """`x @ matrix.T` for one member of each stack.

    `choice` picks each row's matrix among the member's: an expert, or 0 where there is only one. A row
    whose choice is negative is padding, which gives zeros and costs a kernel nothing.
    """
    check_rows(x, stacks)
    if backend.mesh:
        return tuple(_on_mesh(x, stack, member, choice, backend) for stack in stacks)
    return _local(x, stacks, member, choice, backend)


def check_rows(x: Float[Array, "rows columns"], stacks: tuple[Stack, ...]) -> None:
    members, choices = len(stacks[0].places), stacks[0].shape[0]
    if any((len(s.places), s.shape[0], s.shape[2]) != (members, choices, x.shape[1]) for s in stacks):
        raise ValueError(f"rows of shape {x.shape} do not fit the stacks {[s.shape for s in stacks]}")


def _on_mesh(
    x: Float[Array, "rows columns"],
    stack: Stack,
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> Float[Array, "rows _"]:
    """Each device multiplies its rows by its share of the matrix. Only activations ever move."""
    assert backend.mesh
    split, data = stack.split, along(backend.mesh, DATA, len(x))
    choices, rows, columns = (
        size // backend.mesh.shape[TENSOR] if axis == split else size for axis, size in enumerate(stack.shape)
    )

    def local(x: Array, share: Stack, member: Array, choice: Array) -> Array:
        if split == Split.CHOICES:
            mine = choice // choices == jax.lax.axis_index(TENSOR)
            choice = jnp.where(mine, choice % choices, -1)
        (y,) = _local(x, (replace(share, shape=(choices, rows, columns)),), member, choice, backend)
        return jax.lax.psum(y, TENSOR) if split in (Split.CHOICES, Split.COLUMNS) else y

    reads, writes = (
        PartitionSpec(data, TENSOR if split == each else None) for each in (Split.COLUMNS, Split.ROWS)
    )
    specs = (reads, PartitionSpec(*stack_axes(split)), PartitionSpec(), PartitionSpec(data))
    run = jax.shard_map(local, mesh=backend.mesh, in_specs=specs, out_specs=writes, check_vma=False)
    return stack.scaled(run(x, replace(stack, scales=None), jnp.int32(member), choice), member, choice)


def look_up(
    stack: Stack, member: Index, ids: Int[Array, " n"], backend: Backend
) -> Float[Array, "n columns"]:
    """`Stack.rows`, from the devices that have them. For one id, XLA alone would gather the whole table."""
    if not backend.mesh or stack.split != Split.ROWS:
        return stack.rows(member, ids)
    choices, rows, columns = stack.shape
    own = rows // backend.mesh.shape[TENSOR]

    def local(share: Stack, member: Array, ids: Array) -> Array:
        found = replace(share, shape=(choices, own, columns)).rows(member, ids % own)
        return jax.lax.psum(jnp.where(ids[:, None] // own == jax.lax.axis_index(TENSOR), found, 0), TENSOR)

    by_row = PartitionSpec(along(backend.mesh, DATA, len(ids)))
    specs = PartitionSpec(*stack_axes(stack.split)), PartitionSpec(), by_row
    run = jax.shard_map(local, mesh=backend.mesh, in_specs=specs, out_specs=by_row, check_vma=False)
    found = run(replace(stack, scales=None), jnp.int32(member), jnp.clip(ids, 0, rows - 1))
    return stack.scaled(found, member, 0)


def _local(
    x: Float[Array, "rows columns"],
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> tuple[Float[Array, "rows _"], ...]:
    multiply = with_gradient_of(_definition, backend.kernels.linear, backend=backend)
    if not backend.training:
        return multiply(x, stacks, member, choice)
    function = jax.custom_jvp(lambda *operands: multiply(*operands))
    function.defjvp(partial(_training_jvp, backend), symbolic_zeros=True)
    return function(x, stacks, jnp.int32(member), choice)


def _training_jvp(backend: Backend, operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """A gradient then multiplies by the matrices as they are packed, and keeps no decoded copy."""
    x, stacks, member, choice = operands
    products = _local(x, stacks, member, choice, backend)
    if is_constant(tangents[0]) or not is_constant(tangents[1]):
        return products, jax.jvp(partial(_definition, backend=backend), operands, instantiated(tangents))[1]
    plain = replace(backend.in_f32() if backend.activations == "int8" else backend, training=False)

    def forward(x: Array, stack: Stack, member: Array, choice: Array) -> Array:
        return _local(x, (stack,), member, choice, plain)[0]

    backward = with_gradient_of(plain_transposed, backend.kernels.transposed, backend=plain)
    return products, tuple(linear_map(forward, backward, tangents[0], s, member, choice) for s in stacks)


def plain_transposed(
    y: Float[Array, "rows outputs"],
    stack: Stack,
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> Float[Array, "rows columns"]:
    """`y @ matrix`, where `linear` is `x @ matrix.T`."""
    return _definition(y, (stack,), member, choice, backend, transposed=True)[0]


def _definition(
    x: Float[Array, "rows columns"],
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
    transposed: bool = False,
) -> tuple[Float[Array, "rows _"], ...]:
    def multiply(rows: Float[Array, "n columns"], chosen: Index) -> tuple[Float[Array, "n _"], ...]:
        if len(rows) > 1 or transposed:
            return dot(rows, chosen)
        return jax.lax.platform_dependent(rows, chosen, cpu=dot, default=multiply_and_sum)

    def multiply_and_sum(row: Float[Array, "1 columns"], chosen: Index) -> tuple[Float[Array, "1 _"], ...]:
        dtype = jnp.bfloat16 if backend.activations == "bf16" else jnp.float32
        return tuple(stack.times(row[0], member, chosen, dtype)[None] for stack in stacks)

    def dot(rows: Float[Array, "n columns"], chosen: Index) -> tuple[Float[Array, "n _"], ...]:
        matrix = Stack.bf16_matrix if backend.activations == "bf16" else Stack.matrix
        subscripts = "ro,oi->ri" if transposed else "ri,oi->ro"
        return tuple(backend.einsum(subscripts, rows, matrix(stack, member, chosen)) for stack in stacks)

    def nothing(rows: Float[Array, "n columns"], _: Index) -> tuple[Float[Array, "n _"], ...]:
        return tuple(jnp.zeros((len(rows), s.shape[2 if transposed else 1]), jnp.float32) for s in stacks)

    choices = stacks[0].shape[0]
    if choices == 1:
        return tuple(jnp.where(choice[:, None] >= 0, y, 0) for y in multiply(x, 0))

    # Gather the rows into blocks that share a choice, so that only the matrices in use are read.
    size = min(-(-len(x) // choices), _MAX_BLOCK_ROWS)
    count = min(len(x) // size + choices, len(x))
    place, chosen = _place_in_blocks(choice, choices, size, count)
    blocks = jnp.zeros((count * size, x.shape[1]), x.dtype).at[place].set(x, mode="drop")

    def if_used(rows: Float[Array, "n columns"], chosen: Index) -> tuple[Float[Array, "n _"], ...]:
        return jax.lax.cond(chosen < choices, multiply, nothing, rows, chosen)

    # A branch makes a GPU wait for the host. Among single rows, it would only save the work of padding.
    by_platform = partial(jax.lax.platform_dependent, cpu=if_used, default=multiply_and_sum)
    run = if_used if size > 1 or transposed else by_platform
    products = jax.lax.map(lambda block: run(*block), (blocks.reshape(count, size, -1), chosen))
    return tuple(y.reshape(count * size, -1).at[place].get(mode="fill", fill_value=0) for y in products)


def _place_in_blocks(
    choice: Int[Array, " rows"], choices: int, size: int, count: int
) -> tuple[Int[Array, " rows"], Int[Array, " count"]]:
    """Each row's place among `count` blocks of `size`, and each block's choice (`choices` if unused)."""
    chooses = (choice[:, None] == jnp.arange(choices)[None]).astype(jnp.int32)
    lengths = -(-chooses.sum(0) // size)
    ends = jnp.cumsum(lengths)
    rank = ((jnp.cumsum(chooses, 0) - 1) * chooses).sum(1)
    place = jnp.where(choice >= 0, (ends - lengths)[choice] * size + rank, count * size)
    return place, (jnp.arange(count)[:, None] >= ends[None]).sum(1)
