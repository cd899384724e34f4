"""Random norms and feed-forward sublayers. Each takes a builder and a value, and returns a value."""

FORMULAS = (
    "x * sigmoid(1.702 * x) - a / (2 + abs(b))",
    "relu(x)^2 / 2 + min(a, .5) * max(b, -5e-1) - -tanh(x)",
    "where(x - a, x, a) - rowmax(b) / 2 + rowsum(a) * 2^-2^2",
    "log(1 + exp(x)) * erf(a / sqrt(2.)) + -b^2 / pi + rowsum(0.01)",
)


def norm(b, x):
    match b.pick("rms", "rms", "layer", "formula"):
        case "rms":
            # A stored gain suits one offset, so the offset follows the stored layer.
            (offset,) = b.vary_shapes((1.0,), (0.25,)) if b.section == "block" else (1.0,)
            return b.rmsnorm(x, eps=b.vary(1e-5, 1e-6, 0.1), **b.some(group=8, weight_offset=offset))
        case "layer":
            return b.node(
                "layernorm", x, weight=b.tensor("norm"), bias=b.tensor("bias"), eps=b.vary(1e-5, 0.1)
            )
        case "formula":
            unit = b.node("expr", x, expr="(x - rowmean(x)) / sqrt(rowmean((x - rowmean(x))^2) + 1E-5)")
            return b.node("scale", unit, weight=b.tensor("gain"), bias=b.pick(None, b.tensor("bias")))


def _activation(b, x):
    op = b.pick("gelu", "gelu", "relu", "silu")
    return b.node(op, x, out=x, **({"approx": b.vary("tanh", "none")} if op == "gelu" else {}))


def plain(b, h):
    up = b.linear(h, biased=True)
    if b.chance(0.3):  # The group size rounds the hidden width up, in some layers only.
        up = b.rmsnorm(up, group=b.vary_shapes((8,), (7,), (10,))[0])
    return b.linear(_activation(b, up), biased=True)


def gated(b, h):
    gate, up = b.split(b.linear(h), [20, 20]) if b.chance() else (b.linear(h), b.linear(h))
    return b.linear(b.node("mul", _activation(b, gate), up))


def formula(b, h):
    return b.linear(b.node("expr", *(b.linear(h) for _ in range(3)), expr=b.pick(*FORMULAS)))


def mixture(b, h, n_experts, top_k, gate_norm, **routing):
    experts = {part: b.tensor(f"{part}_exps") for part in ("gate", "up", "down")}
    counts = {"n_experts": n_experts, "top_k": top_k}
    attributes = {
        "router": b.tensor("router"),
        "experts": experts,
        "gate_norm": gate_norm,
        **counts,
        **routing,
    }
    return b.node("moe_ffn", h, activation="silu", **attributes)


def experts(b, h):
    (count,) = b.vary_shapes((3,), (4,), (6,))
    routing = b.some(scoring=b.vary("softmax", "sigmoid"), selection_bias=b.tensor("choice"), routing="top-k")
    return mixture(b, h, count, b.vary(1, 2, 3), b.vary("raw", "renorm"), **routing)


def grouped_experts(b, h):
    groups = b.pick({"n": 2, "top": 1}, {"n": 4, "top": 2}, {"n": 8, "top": 3})
    routing = {"scoring": b.vary("softmax", "sigmoid"), **b.some(selection_bias=b.tensor("choice"))}
    return mixture(b, h, 8, b.vary(2, 3), b.vary("raw", "renorm"), groups=groups, **routing)


FEED_FORWARDS = (plain, experts, gated, formula, grouped_experts)
