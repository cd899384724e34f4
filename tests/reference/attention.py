"""Rotary positions and attention over a whole sequence at once (sections 5.14, 5.15, 5.20 and 6.8.2)."""

import numpy as np

from tests.reference.functions import softmax


def rope(call, q, k, pos):
    n_rot = call.get("n_rot", call["head_dim"])
    angles = _angles(call, pos, n_rot).astype(q.dtype)[:, None, :]
    cos, sin = np.cos(angles) * call.get("attn_factor", 1), np.sin(angles) * call.get("attn_factor", 1)
    pair = np.arange(n_rot // 2)
    first, second = (pair, pair + n_rot // 2) if call["pairing"] == "neox" else (2 * pair, 2 * pair + 1)

    def rotate(x, heads):
        rotated = x.reshape(len(x), heads, call["head_dim"]).copy()
        turning = rotated if call["rope_heads"] == "all" else rotated[:, :1]
        x0, x1 = turning[..., first], turning[..., second]
        turning[..., first], turning[..., second] = x0 * cos - x1 * sin, x0 * sin + x1 * cos
        return rotated.reshape(x.shape)

    return rotate(q, call["heads"]), rotate(k, call.get("kv_heads", call["heads"]))


def _angles(call, pos, n_rot):
    """The angle table is defined in f32, and its rounding grows with the position."""
    exponents = np.arange(0, n_rot, 2, dtype=np.float32) / n_rot
    frequencies = 1 / np.float32(call["theta"] ** exponents.astype(np.float64))
    factors = call.get("freq_factors", 1)
    if isinstance(factors, dict):
        factors = factors["long" if call.sequence.length > factors["original_ctx"] else "short"]
    if isinstance(factors, str):
        factors = call.read(factors)
    return np.outer(np.float32(pos) * call.get("freq_scale", 1), frequencies) / np.float32(factors)


def turn_codes(ids, vocab, k):
    """For each position, the number of complete state blocks before it, and whether it holds a state id."""
    block = list(range(vocab, vocab + k))
    follows_block = [p >= k and ids[p - k : p].tolist() == block for p in range(len(ids))]
    return np.cumsum(follows_block), ids >= vocab


def _shares(call, scores):
    """The softmax of scores [head, query, key] over the keys that each query sees."""
    p, j = call.positions[:, None], call.positions[None, :]
    visible = j <= p
    if call["window"]:
        visible &= (j < call["sinks"]) | (j >= p - call["window"] + 1)
    if call.get("mask") == "turn_state":
        visible &= (call.sequence.segment[j] == call.sequence.segment[p]) | call.sequence.is_state[j]
    return softmax(np.where(visible, scores, -np.inf))


def _distances(call, largest):
    return np.clip(call.positions[:, None] - call.positions[None, :], 0, largest)


def _relative(call, part):
    """Shaw's key or value vectors as [query, key, head, column], or None."""
    relative = call.get("relative_kv", {})
    if not relative.get(part):
        return None
    table = call.read(relative[part])
    table = table.reshape(len(table), -1, call["head_dim"])
    table = np.broadcast_to(table, (len(table), call["heads"], call["head_dim"]))
    return table[_distances(call, relative["max_distance"])]


def attention(call, q, k, v):
    rows, heads, kv_heads = len(q), call["heads"], call["kv_heads"]
    q = q.reshape(rows, heads, call["head_dim"])
    k, v = (x.reshape(rows, kv_heads, call["head_dim"]).repeat(heads // kv_heads, axis=1) for x in (k, v))

    scores = np.einsum("phc,jhc->hpj", q, k)
    if (keys := _relative(call, "key")) is not None:
        scores += np.einsum("phc,pjhc->hpj", q, keys)
    scores *= call["scale"]
    if cap := call.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if bias := call.get("position_bias"):
        buckets = np.array(bias["buckets"])[_distances(call, len(bias["buckets"]) - 1)]
        scores += call.read(bias["weight"]).T[:, buckets]

    shares = _shares(call, scores)
    out = np.einsum("hpj,jhc->phc", shares, v)
    if (values := _relative(call, "value")) is not None:
        out += np.einsum("hpj,pjhc->phc", shares, values)
    return out.reshape(rows, -1)


def mla_attention(call, qn, qr, latent, kr):
    """In the decompressed form, with every head's keys and values written out."""
    rows = len(qn)
    qn, qr = qn.reshape(rows, call["heads"], -1), qr.reshape(rows, call["heads"], -1)
    keys = np.einsum("hrc,jr->jhc", call.tensor("k_b"), latent)
    values = np.einsum("hcr,jr->jhc", call.tensor("v_b"), latent)
    scores = np.einsum("phc,jhc->hpj", qn, keys) + np.einsum("phc,jc->hpj", qr, kr)
    return np.einsum("hpj,jhc->phc", _shares(call, scores * call["scale"]), values).reshape(rows, -1)


OPS = {"attention": attention, "mla_attention": mla_attention, "rope": rope}
