"""Random sublayers that mix tokens. Each takes a builder and a value, and returns a value of any width."""

from tests.reference.builder import per_layer

# Attention


def attention(b, h, factors=None, shapes=None, evict=False, **attributes):
    heads, kv_heads, head_dim = shapes or b.vary_shapes((2, 2, 8), (4, 2, 4), (3, 1, 8), (4, 1, 6))
    geometry = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    reach = {"window": 0, "sinks": 0} if "mask" in attributes else _reach(b)
    q, k, v = (b.linear(h, b.chance(0.3)) for _ in range(3))
    if b.chance(0.3):
        q, k = b.rmsnorm(q, group=head_dim), b.rmsnorm(k, group=head_dim)
    if factors or b.chance(0.8):
        _rope(b, q, k, geometry, factors)
    slot = b.kv_slot(**geometry, **reach, **({"evict": "turn_state"} if evict else {}))
    attributes |= b.some(softmax="max-shifted", softcap=b.vary(1.0, 2.5))
    scale = b.vary(0.25, 0.35355338, 0.5)
    return b.node(
        "attention", q, k, v, state=slot, **geometry, **reach, causal=True, scale=scale, **attributes
    )


def _reach(b):
    """Windows within one page of 32 cells, of exactly one, and of more."""
    if b.chance(0.3):
        return {"window": 0, "sinks": 0}
    return {"window": b.vary(0, 1, 5, 12, 32, 37), "sinks": b.vary(0, 0, 1, 3)}


def _rope(b, q, k, geometry, factors=None):
    attributes = b.some(n_rot=b.vary(2, 4), freq_scale=b.vary(0.25, 0.5), attn_factor=b.vary(0.9, 1.2))
    if factors := factors or b.pick(None, None, b.tensor("rope_factors"), [1.5, 3.0]):
        attributes |= {"freq_factors": factors, "n_rot": 4}
    attributes |= {
        "theta": b.vary(50.0, 10000.0, 1000000),
        "rope_heads": b.vary("all", "all", "first"),
        "pairing": b.vary("interleaved", "neox"),
    }
    b.node("rope", q, k, "pos", **geometry, **attributes, out=[q, k])


def long_rope(b, h, **attributes):
    shared = b.chance()
    factors = {length: b.tensor(f"rope_{length}", shared) for length in ("short", "long")}
    return attention(b, h, factors | {"original_ctx": b.pick(7, 20, 32, 35)}, **attributes)


def uneven_heads(b, h):
    shapes = b.rng.sample([(2, 1, 8), (4, 4, 4), (6, 2, 6)], 2)
    return attention(b, h, shapes=[per_layer(shapes[m % 2][i] for m in b.stored) for i in range(3)])


def bucketed_bias(b, h):
    shared = b.chance()
    bias = {"weight": b.tensor("buckets", shared), "buckets": b.pick([0, 1, 2, 3, 3, 4, 4, 4, 5], [2, 0, 1])}
    return attention(b, h, shapes=(4, 2, 4) if shared else None, position_bias=bias)


def relative_keys(b, h):
    vectors = {"key": b.tensor("rel_k"), "max_distance": b.pick(3, 4, 35), **b.some(value=None)}
    return attention(b, h, relative_kv=vectors)


def relative_keys_and_values(b, h):
    vectors = {"key": b.tensor("rel_k"), "value": b.tensor("rel_v"), "max_distance": b.pick(0, 3, 4, 5, 6)}
    return attention(b, h, relative_kv=vectors)


def latent_attention(b, h):
    heads, rank, plain, rotary, reach = b.pick(2, 3), b.pick(6, 8), b.pick(4, 6), 4, _reach(b)
    qn, qr = b.split(b.linear(h), [plain, rotary], groups=heads)
    latent, kr = b.split(b.linear(h), [rank, rotary])
    _rope(b, qr, kr, {"heads": heads, "kv_heads": 1, "head_dim": rotary})
    (value,) = b.vary_shapes((3,), (8,))
    attributes = {
        "state": b.kv_slot(heads=heads, kv_heads=1, head_dim=rank + rotary, **reach),
        "heads": heads,
        "kv_rank": rank,
        "qk_nope": plain,
        "qk_rope": rotary,
        "v_head_dim": value,
        "k_b": b.tensor("k_b"),
        "v_b": b.tensor("v_b"),
        "scale": b.vary(0.25, 0.3),
    }
    return b.node("mla_attention", qn, qr, b.rmsnorm(latent), kr, **attributes, causal=True, **reach)


# The built-in recurrent ops


def linear_attention(b, h, state=None):
    attributes = {"heads": 2, "head_dim": 4, "feature_map": "elu_plus_one", "den_floor": b.vary(1e-8, 2.0)}
    q, k, v = b.split(b.linear(h), [8, 8, 8])
    return b.recurrent("linear_attention", q, k, v, state=state, causal=True, **attributes)


def ssm(b, h, state=None):
    tensors = {key: b.tensor(f"ssm_{key}") for key in "abcd"}
    return b.recurrent("ssm_scan", b.linear(h), state=state, n=6, **tensors)


def convolution(b, h, state=None, kernel=3):
    tensors = {"weight": b.tensor("conv"), **b.some(bias=b.tensor("bias"))}
    return b.recurrent("conv1d_causal", b.linear(h), state=state, channels=12, kernel=kernel, **tensors)


def mamba(b, h, **attributes):
    x = b.node("silu", convolution(b, h, kernel=b.pick(2, 4)))
    halved = b.node("affine", b.linear(h), scale=0.5, shift=0.0)  # The scan multiplies all three.
    dt, into, out_of = b.split(halved, [12, 3, 3])
    if "dt_softplus" in attributes:
        dt = b.node("sigmoid", dt)  # A negative step would make the state grow.
    else:
        attributes["d"] = b.tensor("ssm_d")
    a = b.tensor("ssm_a")
    return b.recurrent("selective_scan", x, dt, into, out_of, a=a, channels=12, d_state=3, **attributes)


def bare_mamba(b, h):
    """No skip connection, and the softplus in some applications only."""
    return mamba(b, h, dt_softplus=per_layer(b.some_applications()))


def shared_slot(b, h):
    """Two nodes on one slot, the second reading the first's output."""
    mixer = b.pick(linear_attention, ssm, convolution)
    first = mixer(b, h)
    return mixer(b, first, state=b.slots[-1]["name"])


def blend(b, h):
    """A kv slot and a recurrent one, weighed against each other per token."""
    surprise = b.node("rms_row", b.node("sub", h, b.linear(h)), eps=b.vary(1e-8, 0.1))
    gate = b.node("sigmoid", b.node("affine", surprise, scale=2.0, shift=-2.5))
    exact = b.node("mul_col", b.linear(attention(b, h)), gate)
    cheap = b.node("mul_col", linear_attention(b, h), b.node("affine", gate, scale=-1, shift=1))
    return b.node("add", exact, cheap)


# Recurrences written in the document


def _recurrence(b, h, inputs, weights, **bodies):
    named = {text: b.tensor("recurrence") for text in weights}
    values = [b.linear(h) for _ in inputs]
    return b.recurrent("recurrence", *values, inputs=inputs, weights=named, **bodies)


def learned_start(b, h):
    """Init bodies, offsets, a repeated index, and two states that each read the other's old value."""
    return _recurrence(
        b,
        h,
        index={"i": 5, "j": 6},
        inputs=["u[j]"],
        weights=["W[i,i]", "U[i,j]", "start[i]"],
        init=["h[i] = start[i] + 0.5 * start[i + 1] - i / 10"],
        update=[
            "h[i] = tanh(sum(j, W[i,j] * h[j] + U[i,j] * u[j]) + 0.1 * before[i - 1])",
            "before[i] = h[i]",
        ],
        readout="y[i] = h[i] - 0.5 * before[i + 2] + h[0] * u[5]",
    )


def delta_rule(b, h):
    """A matrix state per head, lets that read lets and the old state, and nested sums."""
    return _recurrence(
        b,
        h,
        index={"h": 2, "e": 3, "f": 4, "g": 3},
        inputs=["q[h,e]", "k[h,e]", "v[h,f]", "beta[h]"],
        weights=["rate[h]"],
        let=[
            "unit[h,e] = k[h,e] / sqrt(sum(g, k[h,g] ^ 2) + 0.5)",
            "error[h,f] = sigmoid(beta[h]) * (v[h,f] - sum(e, unit[h,e] * S[h,e,f]))",
        ],
        update=["S[h,e,f] = exp(0.2 * rate[h]) * (S[h,e,f] + unit[h,e] * error[h,f])"],
        readout="y[h,f] = sum(e, tanh(q[h,e]) * S[h,e,f]) + sum(e, sum(g, S[h,e,g])) / 9",
    )


def delay_line(b, h):
    """Index values, a counter, a constant init body, and the remaining functions."""
    return _recurrence(
        b,
        h,
        index={"c": 6, "r": 3, "o": 1},
        inputs=["u[c]"],
        weights=["taps[c,r]"],
        init=["peak[c] = -pi / 4"],
        update=[
            "line[r,c] = where(r - 1.5, u[c], line[r + 1,c])",
            "peak[c] = max(0.9 * peak[c], min(u[c], 1.5))",
            "n[o] = n[o] + 1",
        ],
        readout="y[c] = sum(r, taps[c,r] * line[r,c]) + erf(peak[c]) * relu(u[c]) - log(1 + abs(n[0])) / 5",
    )


ATTENTIONS = (attention, long_rope, uneven_heads, bucketed_bias, relative_keys, relative_keys_and_values)
RECURRENT = (linear_attention, ssm, mamba, shared_slot, learned_start, delta_rule, delay_line, bare_mamba)
MIXERS = (*ATTENTIONS, latent_attention, blend, *RECURRENT)
