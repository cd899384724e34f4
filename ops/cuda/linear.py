"""Launches the product with packed matrices."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.ops import codebooks
from jaxir.ops.backend import Backend
from jaxir.ops.cuda.launch import ENOUGH_BLOCKS, Out, launch, template
from jaxir.ops.formats import FORMATS, RUN, CodebookFormat, Format
from jaxir.ops.fused import Gated, Normed, Products, Rows, computed
from jaxir.ops.linear import plain_transposed
from jaxir.ops.packed import Index, Planar, Stack

MOST_ROWS = 128
"""With more, decoding a matrix once and leaving the product to XLA is the cheaper way."""

_WARPS, _THREADS, _STRIP, _STEP = 8, 256, 16, 4 * RUN
_LONGEST_SHARED_ROW = 20480  # which a block's shared memory holds beside its sums


def linear(
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None = None,
    *,
    backend: Backend,
) -> Products:
    x = rows.x if isinstance(rows, Normed | Gated) else rows
    (count, columns), choices = x.shape, stacks[0].shape[0]
    if choices == 1 and count > MOST_ROWS:
        x, live = computed(rows, backend), choice[:, None] >= 0
        products = (s.scaled(backend.einsum("ri,oi->ro", x, _bf16(s, member)), member, 0) for s in stacks)
        first, *others = (jnp.where(live, y, 0) for y in products)
        return (first if residual is None else residual + first, *others)

    tiles, batches, across = _choose_tiling(count, stacks)
    operands: dict[str, Any] = {"rows": _rows(rows), "choice": choice.astype(jnp.int32)}
    if tiles:
        prepared = Out((-(-count // 8) * 8, -(-columns // _STEP) * _STEP), jnp.bfloat16)
        lists = Out((choices + 1, count + 1), jnp.int32)
        operands |= {"count": count, "choices": choices, "prepared": prepared, "lists": lists}
        launch("linear", template("Prepare", columns), (count + choices + 1,), _THREADS, **operands)
        operands = {"prepared": prepared.value, "lists": lists.value}

    outs, bands = [Out((count, stack.shape[1])) for stack in stacks], 0
    parts: list[dict[str, Any]] = []
    for stack, out in zip(stacks, outs, strict=True):
        blocks = -(-stack.shape[1] // (_STRIP * across))
        place = {"first_block": bands, "blocks": blocks, "residual": None if parts else residual, "out": out}
        parts += [part | place for part in _parts(stack, stacks)]
        bands += blocks
    matrices, members = _stacks(stacks, member, parts)
    grid = (batches, bands, choices + 1 if tiles else 1)
    kernel = template("Product", columns, tiles, across, matrices)
    launch("linear", kernel, grid, _THREADS, **operands, count=count, stacks=members)
    return tuple(out.value for out in outs)


def transposed(
    y: Float[Array, "rows outputs"],
    stack: Stack,
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> Rows:
    if stack.shape[0] > 1:
        return plain_transposed(y, stack, member, choice, backend)
    x = stack.scaled(backend.einsum("ro,oi->ri", y, _bf16(stack, member)), member, 0)
    return jnp.where(choice[:, None] >= 0, x, 0)


def _choose_tiling(count: int, stacks: tuple[Stack, ...]) -> tuple[int, int, int]:
    """`Product`'s tiles, the batches to launch for each choice, and the widest band that fills the device."""
    choices, _, columns = stacks[0].shape
    outputs, each = sum(stack.shape[1] for stack in stacks), -(-count // choices)
    if 2 * count <= choices + 1 and columns <= _LONGEST_SHARED_ROW:  # so few that they seldom share a matrix
        tiles, batches, matrices = 0, count, 1
    else:
        most = 4 if FORMATS["F32"] in _formats(stacks) else 8  # whose runs take the registers of the others
        tiles = min(1 << (-(-each // 8) - 1).bit_length(), most)
        batches, matrices = -(-each // (8 * tiles)), min(choices, count)
    enough = ENOUGH_BLOCKS // 2 if tiles >= 4 else ENOUGH_BLOCKS  # as every band reads all the rows
    across = _WARPS
    while across > 1 and outputs // (_STRIP * across) * batches * matrices < enough:
        if _WARPS // across * _STEP >= columns:  # more warps along a row would have nothing to do
            break
        across //= 2
    return tiles, batches, across


def _bf16(stack: Stack, member: Index) -> Float[Array, "outputs columns"]:
    """Without its scale."""
    stack = replace(stack, scales=None)
    if [part.format.name for part in stack.parts] == ["BF16"]:
        return stack.bf16_matrix(member)
    _, outputs, columns = stack.shape
    runs = -(-columns // RUN)
    out = Out((outputs, runs * RUN), jnp.bfloat16)
    matrices, members = _stacks((stack,), member, [part | {"blocks": 1} for part in _parts(stack, (stack,))])
    launch(
        "linear",
        template("Widen", matrices),
        (-(-outputs * runs // _THREADS),),
        _THREADS,
        stacks=members,
        out=out,
    )
    return out.value[:, :columns]


def _rows(rows: Rows | Normed | Gated) -> dict[str, Any]:
    if isinstance(rows, Normed):
        gains = {"gains": rows.gains, "member": jnp.int32(rows.member), "members": len(rows.gains)}
        return {"x": rows.x, **gains, "eps": rows.eps}
    return {"x": rows.x, "up": rows.up} if isinstance(rows, Gated) else {"x": rows}


def _parts(stack: Stack, stacks: tuple[Stack, ...]) -> list[dict[str, Any]]:
    places = jnp.asarray(np.array(stack.places, np.int32)) if len(stack.parts) > 1 else None
    return [
        {
            "fields": {name: part.fields[name] for name in part.format.fields} | _codebook(part.format),
            "scales": stack.scales,
            "format": _formats(stacks).index(part.format),
            "places": places,
            "number": number,
            "outputs": stack.shape[1],
        }
        for number, part in enumerate(stack.parts)
        if isinstance(part, Planar)
    ]


def _codebook(format: Format) -> dict[str, Any]:
    return {"codebook": codebooks.packed(format.name)} if isinstance(format, CodebookFormat) else {}


def _stacks(
    stacks: tuple[Stack, ...], member: Index, parts: list[dict[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """The type and the members of a `Stacks`."""
    choices, _, columns = stacks[0].shape
    sizes = {"members": len(stacks[0].places), "choices": choices, "columns": columns}
    kind = template("Stacks", len(parts), *map(_reader, _formats(stacks)))
    return kind, {"member": jnp.int32(member), **sizes, "parts": parts}


def _formats(stacks: tuple[Stack, ...]) -> list[Format]:
    return list(dict.fromkeys(part.format for stack in stacks for part in stack.parts))


def _reader(f: Format) -> str:
    if not f.low_bits:
        return template("Floats", f.name)
    if isinstance(f, CodebookFormat):
        return template("Indexed", f.group, f.entry, f.high_bits, f.has_signs, f.divisor, *f.levels)
    sizes = f.block, f.group, f.low_bits, f.high_bits, f.zero
    return template(
        "Quantised", *sizes, f.has_base, f.factor_bits, f.has_exponent, f.has_float_factors, *f.levels
    )
