"""Opens models and tokenizers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from jaxir.api.adapters import Adapters
from jaxir.api.backends import BackendName, choose_backend, default_kv_format, prefers_bf16
from jaxir.api.blueprint import Blueprint
from jaxir.api.draft_models import footprints, with_draft_model
from jaxir.api.llm import LLM
from jaxir.api.mesh import MeshSource, make_mesh
from jaxir.api.weights import Weights
from jaxir.checks import check_integer
from jaxir.convert import orbax_reader
from jaxir.convert.adapters.files import AdapterSource
from jaxir.convert.adapters.terms import Base
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.documents import DocumentSource
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.convert.model_files import paths_among
from jaxir.convert.projectors import locate_projector, projector_beside
from jaxir.convert.sources import ModelSource, locate, named_type, open_model
from jaxir.engine import peers
from jaxir.engine.engine import Engine, Loaded
from jaxir.engine.memory import admit, has_room
from jaxir.engine.speculation.drafters import DraftFunction, request_draft
from jaxir.engine.speculation.policy import Policy
from jaxir.errors import JaxirError
from jaxir.media.vision.tiling import TILE_MARKER
from jaxir.ops.cache import CACHE_FORMATS
from jaxir.ops.mesh import spans_processes
from jaxir.text import Tokenizer
from jaxir.text.vocabulary import PREFIX

if TYPE_CHECKING:
    from jaxir.media.vision.seeing import Vision


def load(
    source: ModelSource | Checkpoint,
    *,
    ir: DocumentSource | None = None,
    ctx: int | None = None,
    precision: Literal["fast", "exact"] = "fast",
    kv_format: Literal["f32", "f16", "bf16", "q8", "q4"] | None = None,
    cache_bytes: int | None = None,
    draft: ModelSource | DraftFunction | None = None,
    draft_policy: str = "auto",
    mesh: MeshSource | None = None,
    weights: Literal["packed", "bf16"] | None = None,
    mmproj: ModelSource | None = None,
    backend: BackendName | None = None,
    adapter: AdapterSource | None = None,
    adapters: Mapping[str, AdapterSource] | None = None,
) -> LLM:
    """Load a GGUF file, a Hugging Face or Orbax folder, or a hub model: "org/name" or "org/name:Q4_K_M".

    Args:
        ir: A document to run in place of the file's own: a path, JSON text or a mapping.
        ctx: The most tokens in a sequence. By default the model's own, or as much of it as memory allows.
        precision: "exact" computes in f32 throughout. "fast" multiplies quantised weights by int8
            activations on a CPU, uses bf16 on an accelerator, and keeps the cache in 16 bits.
        kv_format: How the cache stores keys and values, if not as `precision` implies.
        cache_bytes: The size of the cache that all sequences share. By default most of an accelerator's free
            memory; on a CPU 2 GiB or what `ctx` needs, of which only the pages in use take memory.
        draft: What proposes tokens for the model to verify, which speeds decoding and changes no answer:
            a smaller model with the same tokenizer, "mtp" for the model's own multi-token prediction layer,
            "ngram", or a function. See docs/speculation.md.
        draft_policy: How large a draft is: "auto", "adaptive" or "fixed", as in "fixed:width=2,depth=3".
        mesh: Devices to share the work: a `jax.sharding.Mesh` with the axes "data" and "tensor" or one of
            them, or their sizes as a mapping or as text such as "data=2,tensor=2". After
            `jax.distributed.initialize` it may span processes, which must then all make the same calls.
        weights: "bf16" widens quantised matrices as they are loaded. "packed" keeps them as stored,
            as does the default, except on an accelerator that runs plain XLA and has room to spare.
        mmproj: The image encoder: llama.cpp's projector file, or a folder or hub name that has it. A model
            that can see finds its own, in its folder or repository or beside its file.
        backend: "cpu" and "cuda" are jaxir's kernels, and "xla" is plain XLA. By default, the device's best.
        adapter: A LoRA for every request that names none: a path or hub name, or what `init_adapter` gives.
        adapters: Those that a request can name, as in `llm.chat(..., adapter="sql")`.
    """
    chosen = choose_backend(precision, None if mesh is None else make_mesh(mesh), backend)
    cache_format = kv_format or default_kv_format(chosen, precision)
    if cache_format not in tuple(CACHE_FORMATS):
        raise JaxirError(f"kv_format must be one of {', '.join(CACHE_FORMATS)}, not {kv_format!r}")
    for name, value in (("ctx", ctx), ("cache_bytes", cache_bytes)):
        if value is not None:
            check_integer(name, value, 1)
    if weights not in (None, "packed", "bf16"):
        raise JaxirError(f'weights must be "packed" or "bf16", not {weights!r}')

    policy = Policy.parse(draft_policy)

    target = Blueprint(*open_model(source, ir), chosen, cache_format)
    loras = Adapters(target.plan).updated(Base(target.checkpoint, target.plan), adapter, adapters)
    models, drafter = [replace(target, adapters=loras)], None
    if target.plan.reads_hidden:
        raise JaxirError(f"{target.checkpoint.path} reads a target's hidden states, so it can only draft")
    if isinstance(draft, str | os.PathLike) and draft != "ngram":
        models = with_draft_model(models[0], source, draft)
    else:
        drafter = request_draft(draft)

    if spans_processes(chosen.mesh):
        settings = chosen.name, precision, cache_format, ctx, cache_bytes, weights, policy, loras.digests
        facts = {"model": [each.outline() for each in models], "settings": settings}
        peers.agree(chosen.mesh, facts, "all that share a mesh must load the same")

    vision = _vision(source, mmproj, target)  # which takes its memory before the cache is sized
    widened, stored = [each.in_bf16(tables=weights == "bf16") for each in models], None
    if weights == "bf16":
        models = widened
    elif (
        weights is None
        and prefers_bf16(chosen)
        and has_room(footprints(widened), ctx, cache_bytes, chosen.mesh)
    ):
        models, stored = widened, target.checkpoint

    sizes = admit(footprints(models), ctx, cache_bytes, chosen.mesh)
    large = Loaded(models[0].build(), sizes.caches[0])
    small = Loaded(models[1].build(large.model), sizes.caches[1]) if models[1:] else drafter
    engine = Engine(large, sizes.capacity, small, policy)
    sources = paths_among(source, ir, draft, mmproj, adapter, *(adapters or {}).values())
    return LLM(Weights(engine, loras, sources, stored), sizes.admission, vision)


def _vision(
    source: ModelSource | Checkpoint, mmproj: ModelSource | None, target: Blueprint
) -> "Vision | None":
    tokens = target.checkpoint.metadata.get(f"{PREFIX}tokens")
    takes_images = isinstance(tokens, list) and TILE_MARKER in tokens
    if mmproj is None and takes_images and not isinstance(source, Checkpoint):
        mmproj = projector_beside(source)
    if mmproj is None:
        return None
    from jaxir.media.vision.reading import read_vision

    vision = read_vision(locate_projector(mmproj), replace(target.backend, mesh=None), named_type(mmproj))
    if not takes_images:
        raise JaxirError(f"{mmproj} is for a model with the token {TILE_MARKER}, which this one lacks")
    if vision.tower.outputs != (width := target.plan.embedding_width):
        raise JaxirError(
            f"{mmproj} is for a model of width {vision.tower.outputs}, and this one's is {width}; "
            "use the projector that was made with it"
        )
    return vision


def load_tokenizer(source: ModelSource) -> Tokenizer:
    """The tokenizer of anything that `load` accepts, or of a GGUF file that holds only a vocabulary."""
    path = locate(source, weights=False)
    if orbax_reader.is_orbax(path):
        path /= orbax_reader.METADATA
    return Tokenizer(vocabulary_metadata(path, None) if path.is_dir() else read_gguf(path).metadata)
