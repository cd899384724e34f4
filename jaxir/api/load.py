"""Opens models and tokenizers."""

from typing import Literal

import jax

from jaxir.api.llm import LLM
from jaxir.convert.documents import DocumentSource, plan_for
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.convert.packing import pack_model, packed_bytes
from jaxir.convert.sources import ModelSource, locate, open_checkpoint
from jaxir.engine.checks import check_integer
from jaxir.engine.memory import check_memory, size_pool
from jaxir.engine.programs import empty_pools
from jaxir.engine.runner import Runner
from jaxir.errors import JaxirError
from jaxir.ops import native
from jaxir.ops.cache import CACHE_FORMATS
from jaxir.ops.mode import Mode
from jaxir.text import Tokenizer


def load(
    source: ModelSource,
    *,
    ir: DocumentSource | None = None,
    ctx: int | None = None,
    precision: Literal["fast", "exact"] = "fast",
    kv_format: Literal["f32", "f16", "bf16", "q8", "q4"] | None = None,
    cache_bytes: int | None = None,
) -> LLM:
    """Load a GGUF file, a Hugging Face folder, or a hub model such as "org/name" or "org/name:Q4_K_M".

    Args:
        ir: A document to run in place of the file's own: a path, JSON text or a mapping.
        ctx: The most tokens in a sequence. By default, what the model and the cache allow.
        precision: "exact" computes in f32 throughout. "fast" multiplies quantised weights by int8
            activations on a CPU, uses bf16 on an accelerator, and keeps the cache in 16 bits.
        kv_format: How the cache stores keys and values, if not as `precision` implies.
        cache_bytes: The size of the cache that all sequences share. By default 512 MiB, or what `ctx` needs.
    """
    mode = choose_mode(precision)
    cache_format = kv_format or default_kv_format(mode, precision)
    if cache_format not in tuple(CACHE_FORMATS):
        raise JaxirError(f"kv_format must be one of {', '.join(CACHE_FORMATS)}, not {kv_format!r}")
    for name, value in (("ctx", ctx), ("cache_bytes", cache_bytes)):
        if value is not None:
            check_integer(name, value, 1)

    checkpoint = open_checkpoint(source)
    plan = plan_for(checkpoint, ir)
    pool = size_pool(plan, cache_format, ctx, cache_bytes)
    check_memory(plan, packed_bytes(checkpoint.tensors, plan), pool)
    pools = empty_pools(plan, pool.pages, cache_format)  # which the device clears while the weights are read
    model = pack_model(checkpoint, plan, mode, cache_format)
    return LLM(Runner(model, pool.ctx, pool.pages, pools))


def load_tokenizer(source: ModelSource) -> Tokenizer:
    """The tokenizer of anything that `load` accepts, or of a GGUF file that holds only a vocabulary."""
    path = locate(source, weights=False)
    return Tokenizer(vocabulary_metadata(path, None) if path.is_dir() else read_gguf(path).metadata)


def choose_mode(precision: str) -> Mode:
    if precision not in ("fast", "exact"):
        raise JaxirError(f'precision must be "fast" or "exact", not {precision!r}')
    if jax.default_backend() != "cpu":
        return Mode(activations="bf16" if precision == "fast" else "f32")
    if native.available():
        return Mode(native=True, activations="int8" if precision == "fast" else "f32")
    return Mode()


def default_kv_format(mode: Mode, precision: str) -> str:
    return "f32" if precision == "exact" else "bf16" if mode.activations == "bf16" else "f16"
