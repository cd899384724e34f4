"""Each architecture is a builder from metadata to IR nodes, and a way to read it from safetensors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxir.convert.architectures import (
    deepseek2,
    deepseek_layout,
    deepseek_source,
    gemma2,
    gemma3,
    gemma4,
    gemma4_source,
    glm4,
    gpt2,
    gpt_oss,
    gptneox,
    granite,
    granite_source,
    lfm2,
    llama,
    mamba,
    mistral,
    mistral3,
    nemotron_h,
    nemotron_h_source,
    olmo2,
    phi3,
    qwen,
    qwen3next,
    qwen3vl,
    qwen35,
    qwen35_source,
    qwen_moe,
    rwkv7,
    rwkv7_source,
    rwkv_x,
    smollm3,
)
from jaxir.convert.architectures.config import Source
from jaxir.convert.architectures.keys import Keys
from jaxir.convert.architectures.nodes import Json
from jaxir.convert.checkpoint import Checkpoint
from jaxir.errors import JaxirError


class Architecture(NamedTuple):
    build: Callable[[Keys], Json]
    sources: tuple[Source, ...] = ()
    spare: Callable[[Keys], Iterable[str]] = lambda _: ()
    """How the names start of tensors that files may hold, though the model has no use for them."""
    order: Callable[[Keys, str, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    """For adapters: what the converter makes of the rows' and the columns' numbers in a kind of matrix."""
    upgrade: Callable[[Keys, Checkpoint], Checkpoint] = lambda _, checkpoint: checkpoint
    """Brings a GGUF file of an older layout into the one that `build` knows."""
    applies: tuple[str, ...] = ()
    """Those of `_RARE_KEYS` that `build` reads."""


ARCHITECTURES = {
    "llama": Architecture(
        llama.build, (llama.SOURCE, *llama.VISION_SOURCES, *mistral.SOURCES), order=llama.order
    ),
    "mistral": Architecture(mistral.build, order=llama.order),
    "mistral3": Architecture(
        mistral3.build, mistral3.SOURCES, order=llama.order, applies=(mistral3.TEMPERATURE,)
    ),
    "smollm3": Architecture(smollm3.build, (smollm3.SOURCE,), order=llama.order, applies=(smollm3.TURNING,)),
    "olmo2": Architecture(olmo2.build, olmo2.SOURCES),
    "qwen2": Architecture(qwen.build, (qwen.QWEN2,)),
    "qwen3": Architecture(qwen.build, (qwen.QWEN3,)),
    "qwen2moe": Architecture(qwen_moe.build_qwen2, (qwen_moe.QWEN2,)),
    "qwen3moe": Architecture(qwen_moe.build_qwen3, (qwen_moe.QWEN3,)),
    "qwen3vl": Architecture(qwen.build, qwen3vl.SOURCES),
    "qwen3vlmoe": Architecture(qwen_moe.build_qwen3, qwen3vl.MOE_SOURCES),
    "qwen35": Architecture(qwen35.build, qwen35_source.SOURCES, order=qwen35_source.order),
    "qwen35moe": Architecture(qwen35.build_moe, qwen35_source.MOE_SOURCES, order=qwen35_source.order),
    "qwen3next": Architecture(qwen35.build_moe, (qwen3next.SOURCE,), upgrade=qwen3next.upgrade),
    "granite": Architecture(granite.build, (granite_source.SOURCE,), order=llama.order),
    "granitemoe": Architecture(granite.build, granite_source.MOE_SOURCES, order=llama.order),
    "granitehybrid": Architecture(granite.build, (granite_source.HYBRID_SOURCE,), order=llama.order),
    "nemotron_h": Architecture(nemotron_h.build, (nemotron_h_source.SOURCE,), order=llama.order),
    "nemotron_h_moe": Architecture(nemotron_h.build, order=llama.order),
    "lfm2": Architecture(lfm2.build, (lfm2.SOURCE,)),
    "lfm2moe": Architecture(lfm2.build_moe, (lfm2.MOE_SOURCE,)),
    "rwkv7": Architecture(rwkv7.build, (rwkv7_source.SOURCE,), rwkv7.spare),
    "rwkvx": Architecture(rwkv_x.build, (rwkv_x.SOURCE,), rwkv7.spare),
    "phi3": Architecture(phi3.build, (phi3.SOURCE,)),
    "gemma2": Architecture(gemma2.build, (gemma2.SOURCE,)),
    "gemma3": Architecture(gemma3.build, gemma3.SOURCES),
    "gemma4": Architecture(gemma4.build, gemma4_source.SOURCES, gemma4.spare),
    "glm4": Architecture(glm4.build, (glm4.SOURCE,)),
    "glm4moe": Architecture(glm4.build_moe, (glm4.MOE_SOURCE,)),
    "gpt-oss": Architecture(gpt_oss.build, (gpt_oss.SOURCE,)),
    "gpt2": Architecture(gpt2.build, (gpt2.SOURCE,)),
    "gptneox": Architecture(gptneox.build, (gptneox.SOURCE,), order=gptneox.order),
    "mamba": Architecture(mamba.build, (mamba.SOURCE,)),
    "deepseek2": Architecture(
        deepseek2.build, deepseek_source.SOURCES, deepseek2.spare, upgrade=deepseek_layout.upgrade
    ),
}
_RARE_KEYS = (smollm3.TURNING, mistral3.TEMPERATURE)
# Encoders of images and sound and their projector, a head that drafts tokens, and that of a critic.
_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.mtp.", "v_head.")


def build_document(checkpoint: Checkpoint, strict: bool = False) -> Json:
    """The graph of the specification's Appendix D. Unless `strict`, with what else the file declares."""
    name = checkpoint.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise JaxirError(f"{checkpoint.path} has neither a document nor the key general.architecture")
    if name not in ARCHITECTURES:
        raise unsupported(name, ARCHITECTURES)
    refuse_rotated_weights(checkpoint)
    keys = Keys(checkpoint, name, strict)
    if not keys.extra.flag("attention.causal", True):
        raise keys.unsupported("bidirectional attention")
    for key in _RARE_KEYS:
        if keys.extra.declares(key) and key not in ARCHITECTURES[name].applies:
            raise keys.unsupported(key)
    return ARCHITECTURES[name].build(keys)


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """A GGUF file in the layout that its architecture's builder knows. Nothing is read."""
    if (name := str(checkpoint.metadata.get("general.architecture"))) not in ARCHITECTURES:
        return checkpoint
    return ARCHITECTURES[name].upgrade(Keys(checkpoint, name, strict=False), checkpoint)


def refuse_rotated_weights(checkpoint: Checkpoint) -> None:
    if keys := [key for key in checkpoint.metadata if key.startswith("prism.hadamard.")]:
        raise JaxirError(
            f"{checkpoint.path} has the key {keys[0]}: its weights need a Hadamard transform of their "
            "inputs, which is not supported; use another quantisation of the model"
        )


def spare_prefixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """How the names start of the tensors that have no part in the logits of a text."""
    name = str(checkpoint.metadata.get("general.architecture"))
    if name not in ARCHITECTURES or not (keys := Keys(checkpoint, name, strict=False)).declares(
        "block_count"
    ):
        return ()
    drafting = (f"blk.{layer}." for layer in range(keys.layers, keys.stored_layers))
    return (*_OTHER_MODELS, *drafting, *ARCHITECTURES[name].spare(keys))


def unsupported(name: str, known: Iterable[str]) -> JaxirError:
    return JaxirError(
        f"the architecture {name!r} is not supported; these are: {', '.join(known)}. "
        "Any other runs from a document that describes it: see docs/ir.md"
    )
