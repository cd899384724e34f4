"""One small document with every kind of state and of routing that the engine has to carry."""

from tests.reference import documents
from tests.reference.builder import Builder, per_layer
from tests.reference.feed_forward import mixture
from tests.reference.mixers import mamba


def hybrid_document():
    """Each of its two layers has a recurrence, attention and experts. The first attends to a window."""
    b = Builder(range(2), width=32, ctx=160)
    b.node("embedding", "tokens", weight="token_embd.weight", out="x")
    b.section = "block"
    b.node("add", "x", b.linear(mamba(b, b.rmsnorm("x"))), out="x")
    b.node("add", "x", b.linear(documents._llama_attention(b, b.rmsnorm("x"), per_layer([8, 0]))), out="x")
    b.node("add", "x", mixture(b, b.rmsnorm("x"), 4, 2, "renorm"), out="x")
    b.section = "head"
    b.linear(b.rmsnorm("x"), out="logits")
    return b.document("hybrid")
