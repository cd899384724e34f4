"""Documents made for the tests: tiny ones put together at random, and deep regular ones."""

import random

from tests.reference.builder import Builder, per_layer
from tests.reference.feed_forward import FEED_FORWARDS, mixture, norm
from tests.reference.mixers import (
    ATTENTIONS,
    MIXERS,
    RECURRENT,
    attention,
    latent_attention,
    long_rope,
    mamba,
)
from tests.reference.nodes import state_weight
from tests.reference.shapes import STATE_TOKENS

SEEDS = range(24)
"""Between them, these seeds' documents hold every op and every attribute."""
SPECIALS = {"unk": 0, "eot": 1, "user": 2, "assistant": 3}
DEEP_KINDS = (
    "dense",
    "alternating windows",
    "dense then experts",
    "attention residuals",
    "recurrent",
    "depth routing",
)


def random_document(seed):
    """The seed deals out the block's layout and its first sublayers in turn. The rest is drawn."""
    layout = LAYOUTS[seed % len(LAYOUTS)]
    rng = random.Random(seed)
    stored = rng.choice([[0, 1], [0, 1, 2], [0, 1, 2], [0, 1, 2, 3], [0, 1, 1, 2], [1, 0, 1]])
    b = Builder(stored, rng.random(), width=rng.choice([16, 24, 32]), ctx=rng.choice([96, 100, 111]))
    b.tagged_share = rng.choice([0.0, 0.3, 0.3])
    table = b.tensor("token_embd")
    state = {"state_weight": "state_embd.weight"} if layout is _turns else {}
    b.node("embedding", "tokens", weight=table, **state, out="x")
    if b.chance(0.3):
        b.node("pos_embedding", "x", "pos", weight=b.tensor("position_embd"), out="x")

    mixer, feed_forward = MIXERS[seed % len(MIXERS)], FEED_FORWARDS[seed % len(FEED_FORWARDS)]
    last = layout(b, mixer, feed_forward, seed // len(LAYOUTS))

    b.section = "head"
    projection = {"weight": "output.weight", **b.some(tied_to=table, bias="output.bias")}
    b.node("linear", norm(b, last), **projection, out="logits")
    if b.chance(0.2):
        b.node("expr", "logits", expr="tanh(x / 3) * 3", out="logits")
    tokenizer = {"type": "word", "source": "gguf", "bos": None, "specials": dict(SPECIALS)}
    return b.document(layout.__name__.strip("_"), tokenizer=tokenizer)


def random_ids(document, rng, count):
    """A list of `count` ids from a NumPy generator. With state tokens: closed exchanges, then plain text."""
    vocab = document["model"]["vocab"]
    if not state_weight(document):
        return rng.integers(vocab, size=count).tolist()
    specials = document["tokenizer"]["specials"]
    words = [token for token in range(vocab) if token not in specials.values()]

    def text(length):
        return rng.choice(words, length).tolist()

    ids = []
    while True:
        longest = 24 if ids and rng.random() < 0.4 else 4  # Some turns fill a page that eviction can free.
        question, answer = (text(length) for length in rng.integers(longest // 2, longest + 1, size=2))
        exchange = [specials["user"], *question, specials["assistant"], *answer, specials["eot"]]
        exchange += range(vocab, vocab + STATE_TOKENS)
        if len(ids) + len(exchange) <= count:
            ids += exchange
        elif longest == 4:
            return ids + text(count - len(ids))


# Layouts. Each writes the block and what it needs around it, and returns the value that the head reads.
# `variant` counts the documents that had this layout before.


def _mix(b, mixer, **options):
    b.node("add", "x", b.linear(mixer(b, norm(b, "x"), **options), b.chance()), out="x")


def _feed(b, feed_forward):
    b.node("add", "x", feed_forward(b, norm(b, "x")), out="x")


def _residual(b, mixer, feed_forward, variant):
    b.section = "block"
    _mix(b, mixer)
    _mix(b, b.pick(*MIXERS))
    change = b.node("sub", feed_forward(b, norm(b, "x")), "x")
    highway = b.node("sigmoid", b.node("affine", b.linear("x", biased=True), scale=0.25, shift=-1.5))
    b.node("add", "x", b.node("mul", highway, change), out="x")
    return "x"


def _branches(b, mixer, feed_forward, variant):
    """Irregular `apply`: two branches to one value, a value left stale, and a node that never runs."""
    b.section = "block"
    _mix(b, mixer)
    h, flags = norm(b, "x"), b.some_applications()
    for branch, where in (feed_forward, flags), (b.pick(*FEED_FORWARDS), [not flag for flag in flags]):
        with b.only(where):
            b.node("affine", branch(b, h), scale=b.vary(1.0, 0.5), shift=0.0, out="branch")
    with b.only([True, False, *(b.chance() for _ in range(b.layers - 2))]):
        b.linear(h, out="stale")
    with b.only(False):
        b.linear("x", out="x")
    with b.only(True):
        b.node("add", "x", "branch", out="x")
    with b.only([b.chance(), True, *(b.chance() for _ in range(b.layers - 2))]):
        b.node("sub", "x", "stale", out="x")
    return "x"


def _carried(b, mixer, feed_forward, variant):
    """An injected embedding, a value passed between applications, and one that only the head reads."""
    b.node("embedding", "tokens", weight=b.tensor("injected"), out="injected")
    if variant % 2 and not b.has_weight_index:
        b.node("rms_row", "x", eps=1e-8, out="carry")  # Narrower than what the block leaves there.
    else:
        b.linear("x", out="carry")
    b.section = "block"
    strength = per_layer([0.0, *(b.pick(0.5, 1.0) for _ in range(b.layers - 1))])
    b.node("add", "x", b.node("affine", "injected", scale=strength, shift=b.vary(0.0, 0.1)), out="x")
    b.node("add", "x", b.linear("carry"), out="x")
    if variant >= 2:
        b.node("embedding", "tokens", weight=b.tensor("layer_embd"), out="looked_up")
        b.node("pos_embedding", "looked_up", "pos", weight=b.tensor("position_embd"), out="looked_up")
        b.node("add", "x", "looked_up", out="x")
    _mix(b, mixer)
    b.node("sigmoid", "x", out="carry")
    b.node("relu", "x", out="for_head")
    _feed(b, feed_forward)
    b.section = "head"
    return b.node("add", b.node("sub", "x", "for_head"), "injected")


def _listed(b, mixer, feed_forward, variant):
    """Attention residuals, over a list that grows evenly, grows unevenly, or is made anew each time."""

    def attend(*sources):
        return b.node("depth_attend", *sources, weight=b.tensor("query"), **b.some(eps=b.vary(1e-5, 0.1)))

    b.node("list", "x", *([b.linear("x")] if variant % 2 else []), out="bank")
    b.section = "block"
    h = attend("bank")
    mixed = b.linear(mixer(b, norm(b, h)))
    fed = feed_forward(b, norm(b, attend("bank", mixed)))
    if variant % 4 == 3:
        b.node("list", h, mixed, out="bank")
    elif variant % 4:
        with b.only(b.some_applications() if variant % 4 == 1 else True):
            b.node("append", "bank", mixed, out="bank")
    b.node("append", "bank", b.node("add", mixed, fed), out="bank")
    b.section = "head"
    return attend("bank")


def _turns(b, mixer, feed_forward, variant):
    """State tokens: evicted, kept, masked in some applications only, and evicted beside a full slot."""
    b.section = "block"
    mask = "turn_state"
    if variant % 4 == 2:
        mask = per_layer("turn_state" if flag else "causal" for flag in b.some_applications())
    _mix(b, attention, mask=mask, evict=variant % 4 in (0, 3))
    if variant % 4 == 3:
        _mix(b, long_rope, mask="causal")
    if variant % 4:
        _mix(b, mixer)
    _feed(b, feed_forward)
    return "x"


def _routed(b, mixer, feed_forward, variant):
    """Mixture-of-Recursions, over kv slots and recurrent ones."""
    steps, b.stored = [
        ([-1, 0, 1, 2, -1], [0, 1, 1, 1, 2]),
        ([0, 0, 1, 1], [0, 1, 0, 1]),
        ([-1, 0, 1], [0, 1, 2]),
        ([0, 1, 2, -1], [0, 0, 0, 1]),
    ][variant % 4]
    b.layers = b.model["n_layers"] = len(steps)
    b.linear("x", out="skip")
    b.section = "block"
    _route(b, steps, "none" if variant % 2 else "score")
    _mix(b, mixer)
    _mix(b, b.pick(*ATTENTIONS, latent_attention) if mixer in RECURRENT else b.pick(*RECURRENT))
    _feed(b, feed_forward)
    b.section = "head"
    return b.node("add", "x", "skip")


def _route(b, steps, gate):
    routing = {"route": "token_choice", "n_rec": max(steps) + 1, "gate": gate, "step": per_layer(steps)}
    b.node("depth_route", "x", weight="rec.0.router.weight", **routing, out="depth")


LAYOUTS = (_residual, _branches, _carried, _listed, _turns, _routed)


# Deep documents


def deep(kind, layers):
    """A regular model whose nodes are the same at any even number of layers, from four up."""
    if kind not in DEEP_KINDS:
        raise ValueError(f"{kind!r} is not one of {DEEP_KINDS}")
    b = Builder(range(layers), width=32)
    b.node("embedding", "tokens", weight="token_embd.weight", out="x")
    if kind == "attention residuals":
        b.node("list", "x", out="bank")

    b.section = "block"
    if kind == "attention residuals":
        b.node("depth_attend", "bank", weight=b.tensor("query"), out="x")
    if kind == "depth routing":
        _route(b, [-1, *[0] * (layers // 2 - 1), *[1] * (layers // 2 - 1), -1], "score")
    window = per_layer([8, 0] * (layers // 2)) if kind == "alternating windows" else 0
    h = b.rmsnorm("x")
    b.node(
        "add", "x", b.linear(mamba(b, h) if kind == "recurrent" else _llama_attention(b, h, window)), out="x"
    )
    h = b.rmsnorm("x")
    if kind == "dense then experts":
        with b.only([layer < 2 for layer in range(layers)]):
            _swiglu(b, h)
        with b.only([layer >= 2 for layer in range(layers)]):
            b.node("affine", mixture(b, h, 4, 2, "renorm"), scale=1.5, shift=0.0, out="fed")
    else:
        _swiglu(b, h)
    b.node("add", "x", "fed", out="x")
    if kind == "attention residuals":
        b.node("append", "bank", "x", out="bank")

    b.section = "head"
    if kind == "attention residuals":
        b.node("depth_attend", "bank", weight=b.tensor("query"), out="x")
    b.linear(b.rmsnorm("x"), out="logits")
    return b.document(kind.replace(" ", "_"))


def _llama_attention(b, h, window):
    geometry, reach = {"heads": 4, "kv_heads": 2, "head_dim": 8}, {"window": window, "sinks": 0}
    q, k, v = (b.linear(h) for _ in range(3))
    b.node("rope", q, k, "pos", **geometry, theta=10000.0, rope_heads="all", pairing="neox", out=[q, k])
    slot = b.kv_slot(**geometry, **reach)
    return b.node("attention", q, k, v, state=slot, **geometry, **reach, causal=True, scale=0.35355338)


def _swiglu(b, h):
    b.linear(b.node("mul", b.node("silu", b.linear(h)), b.linear(h)), out="fed")
