"""RWKV-7: each head keeps a matrix, which every token decays, partly erases and writes to."""

from jaxir.convert.architectures import nodes
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, layer_norm, node, only_in, projection
from jaxir.convert.architectures.recurrences import recurrence, slots

CONTEXT = 2**20  # the model itself sets no limit
MIXES = "rwkvag"


def build(keys: Keys) -> Json:
    layer = block(keys, [True] * keys.layers)
    ctx = keys.integer("context_length", 0) or CONTEXT
    return nodes.document(keys, embed(keys), slots(layer), layer, head(keys), ctx)


def spare(keys: Keys) -> list[str]:
    return [f"blk.0.time_mix_v{n}.weight" for n in range(3)]


def embed(keys: Keys) -> list[Json]:
    return [nodes.embedding(), layer_norm(keys, "x", "token_embd_norm", "x")]


def head(keys: Keys) -> list[Json]:
    return [layer_norm(keys, "x", "output_norm", "h"), nodes.output(keys)]


def block(keys: Keys, layers: list[bool]) -> list[Json]:
    """The nodes from x to x, which run in the layers that are flagged."""
    return [
        *only_in(layers, _time_mix(keys)),
        *_first_values(keys, layers),
        *only_in(layers, [*_memory(keys), *channel_mix(keys)]),
    ]


def _time_mix(keys: Keys) -> list[Json]:
    """From x to r, w, k, v, a and g, each through a blend of its own."""
    return [
        layer_norm(keys, "x", BLOCK + "attn_norm", "h"),
        _token_shift(keys, "time_shift", "time_mix_lerp_fused", len(MIXES)),
        node("split", "h", " ".join(f"x{each}" for each in MIXES), sizes=[keys.width] * len(MIXES)),
        projection(keys, "xr", "time_mix_receptance", "r"),
        projection(keys, "xk", "time_mix_key", "k"),
        projection(keys, "xv", "time_mix_value", "v"),
        *_low_rank("w", "w", node("expr", "w", "w", expr="tanh(x)")),
        *_low_rank("a", "a"),
        *_low_rank("g", "g", node("sigmoid", "g", "g"), bias=False),
    ]


def _first_values(keys: Keys, layers: list[bool]) -> list[Json]:
    """Draws v towards that of the first layer."""
    first = layers.index(True)
    blend = [*_low_rank("v", "pull"), node("expr", "v v_first pull", "v", expr="x + (a - x) * sigmoid(b)")]
    return [
        *only_in(
            [i == first for i in range(len(layers))], [node("affine", "v", "v_first", scale=1, shift=0)]
        ),
        *only_in([runs and i > first for i, runs in enumerate(layers)], blend),
    ]


def _memory(keys: Keys) -> list[Json]:
    """Runs the heads, and adds what they recall to x."""
    size = keys.size("wkv.head_size", limit=keys.width)
    weights = {
        "k_k[h,i]": "time_mix_k_k.weight",
        "k_a[h,i]": "time_mix_k_a.weight",
        "r_k[h,i]": "time_mix_r_k.weight",
        "gain[h,j]": "time_mix_ln.weight",
        "bias[h,j]": "time_mix_ln.bias",
    }
    heads = recurrence(
        "r w k v a",
        "y",
        state="wkv",
        index={"h": keys.width // size, "i": size, "j": size},
        inputs=["r[h,i]", "w[h,i]", "k[h,i]", "v[h,j]", "a[h,i]"],
        weights={declaration: BLOCK + name for declaration, name in weights.items()},
        let=[
            "decay[h,i] = exp(-0.606531 * sigmoid(w[h,i]))",
            "rate[h,i] = sigmoid(a[h,i])",
            "key[h,i] = k[h,i] * (1 + (rate[h,i] - 1) * k_a[h,i])",
            "stale[h,i] = k[h,i] * k_k[h,i]",
            "length[h] = max(sqrt(sum(i, stale[h,i] * stale[h,i])), 1e-12)",
            "unit[h,i] = stale[h,i] / length[h]",
            "bonus[h] = sum(i, r[h,i] * key[h,i] * r_k[h,i])",
            "held[h,j] = sum(i, unit[h,i] * s[h,i,j])",
            "next[h,i,j] = decay[h,i] * s[h,i,j] - rate[h,i] * unit[h,i] * held[h,j] + key[h,i] * v[h,j]",
            "recalled[h,j] = sum(i, r[h,i] * next[h,i,j])",
            f"mean[h] = sum(j, recalled[h,j]) / {size}",
            "centred[h,j] = recalled[h,j] - mean[h]",
            f"spread[h] = sqrt(sum(j, centred[h,j] * centred[h,j]) / {size} + 64e-5)",
        ],
        update=["s[h,i,j] = next[h,i,j]"],
        readout="y[h,j] = centred[h,j] / spread[h] * gain[h,j] + bias[h,j] + bonus[h] * v[h,j]",
    )
    return [
        heads,
        node("mul", "y g", "y"),
        projection(keys, "y", "time_mix_output", "o"),
        node("add", "x o", "x"),
    ]


def channel_mix(keys: Keys) -> list[Json]:
    return [
        layer_norm(keys, "x", BLOCK + "attn_norm_2", "h"),
        _token_shift(keys, "channel_shift", "channel_mix_lerp_k", 1),
        projection(keys, "h", "channel_mix_key", "u"),
        node("expr", "u", "u", expr="relu(x) * relu(x)"),
        projection(keys, "u", "channel_mix_value", "f"),
        node("add", "x f", "x"),
    ]


def _token_shift(keys: Keys, slot: str, weight: str, blends: int) -> Json:
    """Replaces h by that many blends of it with the previous token's."""
    return recurrence(
        "h",
        "h",
        state=slot,
        index={"n": blends, "c": keys.width},
        inputs=["x[c]"],
        weights={"share[n,c]": f"{BLOCK}{weight}.weight"},
        let=["gap[c] = last[c] - x[c]"],
        update=["last[c] = x[c]"],
        readout="y[n,c] = x[c] + gap[c] * share[n,c]",
    )


def _low_rank(letter: str, out: str, *activation: Json, bias: bool = True) -> list[Json]:
    offset, down, up = (f"{BLOCK}time_mix_{letter}{n}.weight" for n in range(3))
    return [
        node("linear", f"x{letter}", out, weight=down, bias=None),
        *activation,
        node("linear", out, out, weight=up, bias=offset if bias else None),
    ]
