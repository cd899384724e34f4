"""Gated DeltaNet, as in Qwen3.5 and Qwen3-Next."""

from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import BLOCK, Json, node, projection, rms_norm
from jaxir.convert.architectures.recurrences import recurrence, softplus


def mixer(keys: Keys) -> list[Json]:
    """From h to o. Qwen3-Next keeps the value heads of one key head together; Qwen3.5 takes those in turn."""
    key_heads, heads, key_size, width = sizes(keys)
    together = keys.architecture == "qwen3next"
    parts = [key_heads * key_size, key_heads * key_size, width]
    filters = {"weight": BLOCK + "ssm_conv1d.weight", "bias": None, "kernel": keys.size("ssm.conv_kernel")}
    index = {"g": heads // key_heads, "h": key_heads, "i": key_size, "j": width // heads}

    def pair(joined: str, names: str, outs: str, widths: list[int]) -> list[Json]:
        """Two projections of h, which some files store as one matrix."""
        if keys.has(f"{BLOCK}{joined}.weight"):
            return [projection(keys, "h", joined, joined), node("split", joined, outs, sizes=widths)]
        return [projection(keys, "h", *each) for each in zip(names.split(), outs.split(), strict=True)]

    if together:
        rates = [
            projection(keys, "h", "ssm_ba", "ba"),
            node("split", "ba", "beta alpha", sizes=[index["g"]] * 2, groups=key_heads),
        ]
    else:
        rates = pair("ssm_beta_alpha", "ssm_beta ssm_alpha", "beta alpha", [heads, heads])
    return [
        *pair("attn_qkv_gate", "attn_qkv attn_gate", "qkv z", [sum(parts), width]),
        *rates,
        node("conv1d_causal", "qkv", "qkv", state="conv", channels=sum(parts), **filters),
        node("silu", "qkv", "qkv"),
        node("split", "qkv", "q k v", sizes=parts),
        _delta_rule(index, "h,g" if together else "g,h"),
        rms_norm(keys, "y", BLOCK + "ssm_norm", "y", group=index["j"]),
        node("silu", "z", "z"),
        node("mul", "y z", "y"),
        projection(keys, "y", "ssm_out", "o"),
    ]


def sizes(keys: Keys) -> tuple[int, int, int, int]:
    """The numbers of key heads and of value heads, the size of a key, and the width of all values."""
    key_heads, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    width = keys.size("ssm.inner_size")
    if heads % key_heads or width % heads:
        raise keys.unsupported(f"{key_heads} key heads and {heads} value heads over a width of {width}")
    return key_heads, heads, keys.size("ssm.state_size"), width


def _delta_rule(index: dict[str, int], head: str) -> Json:
    """`head` subscripts a value head. Those of every g share the query and key of head h."""
    return recurrence(
        "q k v alpha beta",
        "y",
        state="delta",
        index=index,
        inputs=["q[h,i]", "k[h,i]", f"v[{head},j]", f"alpha[{head}]", f"beta[{head}]"],
        weights={f"a[{head}]": BLOCK + "ssm_a", f"bias[{head}]": BLOCK + "ssm_dt.bias"},
        let=[
            f"q_length[h] = sqrt({index['i']} * (sum(i, q[h,i] * q[h,i]) + 1e-6))",
            "k_length[h] = sqrt(sum(i, k[h,i] * k[h,i]) + 1e-6)",
            "query[h,i] = q[h,i] / q_length[h]",
            "key[h,i] = k[h,i] / k_length[h]",
            f"dt[{head}] = alpha[{head}] + bias[{head}]",
            f"decay[{head}] = exp(a[{head}] * ({softplus(f'dt[{head}]')}))",
            f"rate[{head}] = sigmoid(beta[{head}])",
            f"held[{head},j] = sum(i, key[h,i] * s[{head},i,j])",
        ],
        update=[
            f"s[{head},i,j] = decay[{head}] * s[{head},i,j]"
            f" - decay[{head}] * rate[{head}] * key[h,i] * held[{head},j]"
            f" + rate[{head}] * key[h,i] * v[{head},j]"
        ],
        readout=f"y[{head},j] = sum(i, query[h,i] * s[{head},i,j])",
    )
