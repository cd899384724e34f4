"""What each op, slot and section may hold, and the rule that a fault in each field breaks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxir.ir.fields import (
    ANY,
    FLAG,
    NAME,
    NUMBER,
    POSITIVE,
    TENSOR,
    TEXT,
    Field,
    either,
    integer,
    list_of,
    map_of,
    one_of,
    or_null,
    record,
)
from jaxir.ir.floats import f32
from jaxir.ir.graph import Frozen
from jaxir.ir.limits import MAX_SIZE


class Signature(NamedTuple):
    reads: range
    attributes: Mapping[str, Field]
    """Without `apply`, which every op has but `depth_route`."""
    writes: range | None
    """None where `out` is one name, not a list."""
    slot: str | None
    """The kind of slot that a stateful op names in `state`."""


def _op(
    reads: int | range, /, *, writes: range | None = None, slot: str | None = None, **attributes: Field
) -> Signature:
    if slot:
        attributes = {"state": NAME.under("11"), **attributes}
    return Signature(range(reads, reads + 1) if isinstance(reads, int) else reads, attributes, writes, slot)


def _choice(*values: str) -> Field:
    return one_of(*values).under("5")


SOME = range(1, MAX_SIZE)
INFORMATIVE = ("softmax", "routing")
APPLY = FLAG.under("43").layered().optional(True)

_COUNT = integer(1).layered()
_SPAN = integer(0).layered()
_REAL = NUMBER.layered()
_FACTOR = POSITIVE.under("10").layered()
_INDEXED = _choice("application").optional()
_CAUSAL = one_of(True).under("14").layered()
_FREQ_FACTORS = either(
    {
        str: TENSOR,
        dict: record({"short": TENSOR, "long": TENSOR, "original_ctx": integer(1)}),
        list: list_of(POSITIVE, empty=False),
    },
    "a name, {short, long, original_ctx} or a list of numbers",
)
_POSITION_BIAS = record({"weight": TENSOR, "buckets": list_of(integer(0), empty=False)})
_RELATIVE_KV = record({"key": TENSOR, "value": or_null(TENSOR), "max_distance": integer(0)})
_AFFINE = record({"weight": TENSOR, "bias": or_null(TENSOR)})
_ROUTING: dict[str, Any] = {
    "scoring": _choice("softmax", "sigmoid").layered().optional("softmax"),
    "selection_bias": TENSOR.optional(),
    "groups": record({"n": integer(1), "top": integer(1)}).under("10").optional(),
}
_BODIES = list_of(TEXT).under("31").optional(())

OPS: Mapping[str, Signature] = {
    "embedding": _op(1, weight=TENSOR, state_weight=TENSOR.optional(), tensor_index=_INDEXED),
    "pos_embedding": _op(2, weight=TENSOR, tensor_index=_INDEXED),
    "linear": _op(1, weight=TENSOR, bias=or_null(TENSOR), tied_to=TENSOR.optional(), tensor_index=_INDEXED),
    "scale": _op(1, weight=TENSOR, bias=or_null(TENSOR), tensor_index=_INDEXED),
    "split": _op(
        1, writes=SOME, sizes=list_of(integer(1), empty=False), groups=integer(1).under("10").optional(1)
    ),
    "rmsnorm": _op(
        1,
        weight=TENSOR,
        eps=_REAL,
        group=_COUNT.under("10").optional(),
        weight_offset=_REAL.optional(0.0),
        tensor_index=_INDEXED,
    ),
    "layernorm": _op(1, weight=TENSOR, bias=TENSOR, eps=_REAL, tensor_index=_INDEXED),
    "gelu": _op(1, approx=_choice("tanh", "none").layered()),
    "silu": _op(1),
    "sigmoid": _op(1),
    "relu": _op(1),
    "add": _op(2),
    "mul": _op(2),
    "sub": _op(2),
    "affine": _op(1, scale=_REAL, shift=_REAL),
    "mul_col": _op(2),
    "rms_row": _op(1, eps=_REAL),
    "rope": _op(
        3,
        writes=range(2, 3),
        heads=_COUNT,
        kv_heads=_COUNT.optional(),
        head_dim=_COUNT,
        n_rot=_COUNT.under("10").optional(),
        theta=_REAL,
        rope_heads=_choice("all", "first").layered(),
        pairing=_choice("interleaved", "neox").layered(),
        freq_scale=_FACTOR.optional(1.0),
        freq_factors=_FREQ_FACTORS.under("41").optional(),
        attn_factor=_FACTOR.optional(1.0),
    ),
    "attention": _op(
        3,
        slot="kv",
        heads=_COUNT,
        kv_heads=_COUNT,
        head_dim=_COUNT,
        scale=_REAL,
        causal=_CAUSAL,
        window=_SPAN.under("10"),
        sinks=_SPAN.under("10"),
        mask=_choice("causal", "turn_state").layered().optional("causal"),
        position_bias=_POSITION_BIAS.under("39").optional(),
        relative_kv=_RELATIVE_KV.under("40").optional(),
        softcap=_FACTOR.optional(),
        softmax=TEXT.optional(),
        # jaxir's own:
        sink_logits=TENSOR.optional(),
        shared=FLAG.layered().optional(False),
        chunk=integer(1).under("10").optional(),
    ),
    "mla_attention": _op(
        4,
        slot="kv",
        heads=_COUNT,
        kv_rank=_COUNT,
        qk_nope=_COUNT,
        qk_rope=_COUNT,
        v_head_dim=_COUNT,
        k_b=TENSOR,
        v_b=TENSOR,
        scale=_REAL,
        causal=_CAUSAL,
        window=_SPAN.under("10"),
        sinks=_SPAN.under("10"),
    ),
    "moe_ffn": _op(
        1,
        router=TENSOR,
        experts=record({"gate": TENSOR, "up": TENSOR, "down": TENSOR}),
        n_experts=_COUNT,
        top_k=_COUNT.under("10"),
        gate_norm=_choice("renorm", "raw").layered(),
        activation=_choice("silu").layered(),
        **_ROUTING,
        routing=TEXT.optional(),
        tensor_index=_INDEXED,
    ),
    "list": _op(SOME),
    "append": _op(2),
    "depth_attend": _op(SOME, weight=TENSOR, eps=_REAL.optional(f32(1e-5)), tensor_index=_INDEXED),
    "expr": _op(range(1, 24), expr=TEXT.under("8")),
    "linear_attention": _op(
        3,
        slot="recurrent",
        heads=_COUNT,
        head_dim=_COUNT,
        feature_map=_choice("elu_plus_one").layered(),
        den_floor=_REAL,
        causal=_CAUSAL,
    ),
    "ssm_scan": _op(
        1, slot="recurrent", n=_COUNT, a=TENSOR, b=TENSOR, c=TENSOR, d=TENSOR, tensor_index=_INDEXED
    ),
    "conv1d_causal": _op(
        1,
        slot="recurrent",
        weight=TENSOR,
        bias=or_null(TENSOR),
        channels=_COUNT.under("10"),
        kernel=integer(2).under("10").layered(),
        tensor_index=_INDEXED,
    ),
    "selective_scan": _op(
        4,
        slot="recurrent",
        a=TENSOR,
        d=or_null(TENSOR),
        channels=_COUNT,
        d_state=_COUNT,
        dt_softplus=FLAG.layered().optional(True),
        tensor_index=_INDEXED,
    ),
    "recurrence": _op(
        SOME,
        slot="recurrent",
        index=map_of(integer(1)).under("31", missing="31"),
        inputs=list_of(TEXT, empty=False).under("31", missing="31"),
        weights=map_of(TENSOR).under("31").optional(Frozen()),
        init=_BODIES,
        let=_BODIES,
        update=list_of(TEXT, empty=False).under("31", missing="31"),
        readout=TEXT.under("31", missing="31"),
        tensor_index=_INDEXED,
    ),
    "depth_route": _op(
        1,
        weight=TENSOR,
        route=_choice("token_choice"),
        n_rec=integer(1).under("20"),
        gate=_choice("score", "none"),
        step=integer(-1).under("20").layered(),
    ),
    # The rest are jaxir's own: see extensions.py.
    "slice": _op(1, start=_SPAN.under("10"), size=_COUNT.under("10")),
    "position": _op(1, period=integer(1).under("10")),
    "concat": _op(SOME),
    "previous_hidden": _op(1),
    "unit_rms": _op(1, group=_COUNT.under("10"), eps=_REAL),
    "experts": _op(
        2,
        router=_AFFINE,
        gate=or_null(_AFFINE),
        up=_AFFINE,
        down=_AFFINE,
        scales=or_null(TENSOR),
        top_k=_COUNT.under("10"),
        expr=TEXT.under("8"),
        gated=FLAG.optional(True),
        gate_norm=_choice("renorm", "raw").layered().optional("renorm"),
        **_ROUTING,
        tensor_index=_INDEXED,
    ),
}

_STATE_TENSOR = record(
    {"name": NAME, "shape": list_of(integer(1), empty=False), "init": one_of(0, "body")}, unknown="1"
)
SLOTS: Mapping[str, Mapping[str, Field]] = {
    "kv": {
        **dict.fromkeys(("heads", "kv_heads", "head_dim", "max_len"), _COUNT.under("12")),
        **dict.fromkeys(("window", "sinks"), _SPAN.under("12")),
        "dtype": _choice("f32").optional("f32"),
        "evict": _choice("turn_state").optional(),
        "kv_rows": _choice("active").optional(),
    },
    "recurrent": {
        "op": one_of(*(name for name, op in OPS.items() if op.slot == "recurrent")).under("13"),
        "dtype": one_of("f32").under("13"),
        "tensors": list_of(_STATE_TENSOR, empty=False).under("13"),
    },
}

_SIZE = integer(1).under("3")
_PORT = record({"name": TEXT, "kind": TEXT.optional(), "note": TEXT.optional()})
_PORTS = list_of(either({str: TEXT, dict: _PORT}, "a name or {name, kind, note}")).optional()
_SECTION = record({"nodes": list_of(ANY)})
VERSION = one_of(0, 1).under("2")
OUTLINE = record(
    {
        "ir_version": VERSION,
        "family_hint": TEXT,
        "model": record(
            {"vocab": _SIZE, "d": _SIZE, "n_layers": _SIZE, "ctx": _SIZE, "dtype": one_of("f32").optional()}
        ),
        "tokenizer": record(
            {
                "type": TEXT.optional(),
                "source": TEXT.optional(),
                "bos": or_null(integer()),
                "specials": map_of(integer()).optional(Frozen()),
            }
        ).optional({"specials": Frozen()}),
        "inputs": _PORTS,
        "outputs": _PORTS,
        "modes": map_of(TEXT).optional(),
        "embed": _SECTION,
        "block": record(
            {
                "repeat": _SIZE,
                "state": list_of(ANY).optional(()),
                "nodes": list_of(ANY),
                "weight_index": record({"per_layer": list_of(integer(0))}).under("18").optional(),
            }
        ),
        "head": _SECTION,
    }
)
"""The document down to its nodes and slots."""
