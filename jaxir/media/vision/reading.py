"""Reads the image encoder from a Hugging Face folder, or from llama.cpp's projector file."""

from pathlib import Path

import gguf
import numpy as np

from jaxir.convert.architectures.config import Config
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.hf_reader import read_config, stored_tensors
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError
from jaxir.media.encoder import AttentionNames, Blocks, FeedForwardNames
from jaxir.media.vision.seeing import Vision
from jaxir.media.vision.tiling import Tiling
from jaxir.media.vision.tower import Names, Patching, Tower
from jaxir.media.weights import Weights
from jaxir.ops.backend import Backend

_MAX_LONGEST = 4_096
_TOWER = "model.vision_model."
_IN_FOLDER = Names(
    f"{_TOWER}embeddings.patch_embedding",
    f"{_TOWER}embeddings.position_embedding.weight",
    _TOWER + "encoder.layers.{}.",
    AttentionNames._make([*(f"self_attn.{each}_proj" for each in ("q", "k", "v", "out")), "layer_norm1"]),
    FeedForwardNames("mlp.fc1", "mlp.fc2", "layer_norm2"),
    f"{_TOWER}post_layernorm",
    "model.connector.modality_projection.proj",
)
_IN_GGUF = Names(
    "v.patch_embd",
    "v.position_embd.weight",
    "v.blk.{}.",
    AttentionNames("attn_q", "attn_k", "attn_v", "attn_out", "ln1"),
    FeedForwardNames("ffn_up", "ffn_down", "ln2"),
    "v.post_ln",
    "mm.model.fc",
)


def read_vision(path: Path, backend: Backend, storage: gguf.GGMLQuantizationType | None) -> Vision:
    return _from_folder(path, backend, storage) if path.is_dir() else _from_gguf(path, backend)


def _from_folder(folder: Path, backend: Backend, storage: gguf.GGMLQuantizationType | None) -> Vision:
    config = read_config(folder)
    config.require("model_type", "idefics3", "smolvlm")
    tower, processor = config.section("vision_config"), _processor(folder)
    for step in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(step, True)
    processor.require("resample", *range(6))
    blocks = Blocks(
        int(tower.count("num_hidden_layers", 12)),
        int(tower.count("hidden_size", 1152)),
        int(tower.count("num_attention_heads", 16)),
        int(tower.count("intermediate_size", 3072)),
        tower.text("hidden_act", "gelu_pytorch_tanh"),
        float(tower.number("layer_norm_eps", 1e-6)),
        norm_first=True,
    )
    side = int(tower.count("image_size", 224))
    processor.section("max_image_size").require("longest_edge", side)
    patching = Patching(
        side,
        int(tower.count("patch_size", 32)),
        int(config.count("scale_factor", 2)),
        *_colours(processor, ""),
    )
    tiling = Tiling(
        side,
        min(int(processor.section("size").count("longest_edge", 4 * side)), _MAX_LONGEST),
        bool(processor.flag("do_image_splitting", True)),
        int(processor.count("resample", 1, least=0)),
    )
    weights = Weights(folder, stored_tensors(folder), backend, storage)
    vision = Vision(Tower(weights, _IN_FOLDER, blocks, patching), tiling)
    weights.refuse_unread(("model.text_model.", "lm_head."))
    return vision


def _processor(folder: Path) -> Config:
    """transformers has moved these settings from the one file to the other."""
    if not (path := folder / "preprocessor_config.json").exists():
        path = folder / "processor_config.json"
    return Config(path, read_json(path)).within("image_processor")


def _from_gguf(path: Path, backend: Backend) -> Vision:
    file = read_gguf(path)
    if "clip.vision.block_count" not in file.metadata:
        raise JaxirError(f"{path} is not an image projector; llama.cpp's converter writes one with --mmproj")
    plain = {k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for k, v in file.metadata.items()}
    keys, weights, names = Config(path, plain), Weights(path, file.tensors, backend), _IN_GGUF
    keys.require("clip.projector_type", "idefics3")
    width = int(keys.count("clip.vision.embedding_length"))
    if weights.shape("v.blk.0.ffn_up.weight")[-1] != width:  # early converters swapped the two names
        names = names._replace(feed_forward=FeedForwardNames("ffn_down", "ffn_up", "ln2"))
    blocks = Blocks(
        int(keys.count("clip.vision.block_count")),
        width,
        int(keys.count("clip.vision.attention.head_count")),
        weights.shape(f"v.blk.0.{names.feed_forward.up}.weight")[0],
        "gelu_pytorch_tanh",
        float(keys.number("clip.vision.attention.layer_norm_epsilon")),
        norm_first=True,
    )
    side, patch, fold = (
        int(keys.count(f"clip.vision.{key}"))
        for key in ("image_size", "patch_size", "projector.scale_factor")
    )
    tiling = Tiling(side, min(int(keys.count("clip.vision.preproc_image_size", 4 * side)), _MAX_LONGEST))
    patching = Patching(side, patch, fold, *_colours(keys, "clip.vision."))
    vision = Vision(Tower(weights, names, blocks, patching), tiling)
    weights.refuse_unread()
    return vision


def _colours(config: Config, prefix: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, deviation = (config.numbers(f"{prefix}image_{name}").tolist() for name in ("mean", "std"))
    return tuple(mean), tuple(deviation)
