"""Presents a Hugging Face folder as llama.cpp's converter would write it, without writing anything."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  # teaches NumPy the bfloat16 that safetensors asks for
import numpy as np
import safetensors
from gguf import GGMLQuantizationType as Storage
from jaxtyping import UInt8

from jaxir.convert.architectures import ARCHITECTURES, unsupported
from jaxir.convert.architectures.config import Config, Source
from jaxir.convert.architectures.mtp_source import mtp_as_first_layer, with_mtp_block
from jaxir.convert.architectures.weights import rearranged, stacked
from jaxir.convert.checkpoint import ONLY_AN_ADAPTER, Checkpoint, Tensor, without_empty
from jaxir.convert.embedding_recipe import recipe_keys
from jaxir.convert.gguf_reader import describe_non_model
from jaxir.convert.hf_vocabulary import MAX_TOKENS, vocabulary_metadata
from jaxir.convert.json_files import read_json
from jaxir.convert.recommended import sampling_keys
from jaxir.errors import JaxirError
from jaxir.text.vocabulary import SUPPRESSED_KEY

WEIGHTS, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FAMILIES = {each.model_type: (name, each) for name, known in ARCHITECTURES.items() for each in known.sources}
_BUFFERS = re.compile(  # saved, but not weights
    r".*\.(att(n|ention)\.(masked_)?bias|rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)"
    r"|position_ids|token_type_ids|num_batches_tracked|self_attn\.(k|v|kv)_scale)"
)
_MEDIA = re.compile(
    r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector"
    r"|vision_model|visual|connector)\..*"
)
_STORAGES = {"F32": Storage.F32, "F16": Storage.F16, "BF16": Storage.BF16, "U8": Storage.I8}
_KNOWN_TO_GGUF = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_EXPERT = re.compile(r"(?P<layer>.*\.experts)\.(?P<number>[0-9]{1,9})\.(?P<part>.*)")


def read_folder(folder: Path) -> Checkpoint:
    architecture, source, config = _language_model(folder)
    stored = without_empty(stored_tensors(folder, _MEDIA))
    config = config.with_defaults(source.implied(stored) if source.implied else {})
    keys = source.keys(config)

    if (layers := int(keys["block_count"])) > len(stored):
        raise JaxirError(f"{config.path} declares {layers} layers, but there are only {len(stored)} tensors")
    convert = partial(_converted, source, config, name_map(architecture, layers))
    tensors = {name: Tensor.of(values) for name, values in source.computed(config).items()} | convert(stored)
    if drafting := mtp_as_first_layer(architecture, stored, layers):
        try:
            tensors |= {name.replace("blk.0.", f"blk.{layers}."): t for name, t in convert(drafting).items()}
        except JaxirError as error:
            raise JaxirError(f"the MTP layer, read as layer 0: {error}") from None
        keys = with_mtp_block(keys)
    if not config.flag("tie_word_embeddings", True) and "output.weight" not in tensors:
        raise JaxirError(f"{folder} lacks lm_head.weight, though tie_word_embeddings is false")

    embedding = tensors.get("token_embd.weight")
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **vocabulary_metadata(folder, embedding.shape[0] if embedding else None),
        **generation_keys(folder),
        **recipe_keys(folder, architecture),
    }
    return Checkpoint(folder, metadata, tensors, (folder / ADAPTER).exists())


def _converted(
    source: Source, config: Config, names: gguf.TensorNameMap, stored: dict[str, Tensor]
) -> dict[str, Tensor]:
    stored, tensors = source.prepare(config, stored), dict[str, Tensor]()
    if raw := [name for name, tensor in stored.items() if tensor.storage == Storage.I8]:
        raise JaxirError(
            f"tensor {raw[0]!r} in {config.path.parent} has the type U8; F32, F16 and BF16 are supported"
        )
    for name, tensor in _with_experts_stacked(stored).items():
        try:
            tensors |= source.convert(config, gguf_name(names, name), tensor)
        except ValueError:
            raise JaxirError(
                f"tensor {name!r} has the shape {list(tensor.shape)}, which does not fit {config.path}"
            ) from None
    return tensors


def check_settings(folder: Path) -> None:
    """Refuse what `read_folder` would, as far as that can be told without the weights."""
    _, source, config = _language_model(folder)
    if not source.implied:
        source.keys(config)
    vocabulary_metadata(folder, None)


def read_config(folder: Path, takes_adapter: bool = False) -> Config:
    if not (path := folder / "config.json").exists():
        if (folder / ADAPTER).exists():
            raise JaxirError(f"{folder} {ONLY_AN_ADAPTER}")
        raise JaxirError(f"{folder} has no config.json; give a Hugging Face model folder or a GGUF file")
    if (folder / ADAPTER).exists() and not takes_adapter:
        raise JaxirError(
            f"{folder} holds a PEFT adapter ({ADAPTER}), which is applied only to generate text; merge it "
            "into the weights first. To run the weights as they are, move that file away"
        )
    config = Config(path, read_json(path))
    config.require("transformers_weights", WEIGHTS, INDEX)
    return config


def _language_model(folder: Path) -> tuple[str, Source, Config]:
    """Its architecture, how that is read, and its settings."""
    config = read_config(folder, takes_adapter=True)
    architecture, source = _find_source(config.text("model_type"))
    if config.has("quantization_config") and (
        config.section("quantization_config").text("quant_method", "") != source.quantization
    ):
        raise JaxirError(f"{folder} holds quantised safetensors, which are not supported; use a GGUF file")
    source = source.of_text_model(config)
    tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings", False) else {}
    config = config.within("text_config").with_defaults(source.defaults).replacing(tied)
    config.require("is_causal", True)
    return source.architecture(config) if source.architecture else architecture, source, config


def generation_keys(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    if not (path := folder / "generation_config.json").exists():
        path = folder / "config.json"
    config = Config(path, read_json(path) if path.exists() else {})
    listed = config.integers("suppress_tokens") if config.has("suppress_tokens") else []
    ids = [token for token in listed if 0 <= token < MAX_TOKENS]
    return sampling_keys(config.values) | ({SUPPRESSED_KEY: np.array(ids, np.int32)} if ids else {})


def _find_source(model_type: str) -> tuple[str, Source]:
    if model_type not in FAMILIES:
        raise unsupported(model_type, FAMILIES)
    return FAMILIES[model_type]


def name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(_KNOWN_TO_GGUF.get(architecture, gguf.MODEL_ARCH.LLAMA), layers)


def gguf_name(names: gguf.TensorNameMap, name: str) -> str:
    """GGUF's name for a tensor, or the same name if it has none."""
    plain = re.sub(r"(language|text)_model\.", "", name).replace(
        "e_score_correction_bias", "e_score_correction.bias"
    )
    known = (
        names.get_name(prefix + plain, (".weight", ".bias")) for prefix in ("", "model.", "transformer.")
    )
    return next(filter(None, known), name)


def _with_experts_stacked(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """One tensor for each of the gate, up and down matrices of a layer's experts, however they are stored."""
    tensors = {}
    separate: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if expert := _EXPERT.fullmatch(name):
            separate[f"{expert['layer']}.{expert['part']}"][int(expert["number"])] = tensor
        elif name.endswith(".experts.gate_up_proj") and len(tensor.shape) == 3:
            half, layer = tensor.shape[1] // 2, name.removesuffix("gate_up_proj")
            tensors[layer + "gate_proj.weight"] = rearranged(tensor, itemgetter(np.s_[:, :half]))
            tensors[layer + "up_proj.weight"] = rearranged(tensor, itemgetter(np.s_[:, half:]))
        else:
            tensors[name + ".weight" if name.endswith(".experts.down_proj") else name] = tensor
    for name, experts in separate.items():
        if missing := set(range(len(experts))) - experts.keys():
            raise JaxirError(f"expert {min(missing)} of {name!r} is missing")
        if len({(expert.shape, expert.storage) for expert in experts.values()}) > 1:
            raise JaxirError(f"the experts of {name!r} differ in shape or type")
        tensors[name] = stacked([experts[number] for number in sorted(experts)])
    return tensors


def stored_tensors(
    folder: Path, unwanted: re.Pattern[str] | None = None, needed: Container[str] = ()
) -> dict[str, Tensor]:
    """Under the folder's own names. Those that are `needed` are kept even if they look like buffers."""

    def wanted(name: str) -> bool:
        return name in needed or not (_BUFFERS.fullmatch(name) or (unwanted and unwanted.fullmatch(name)))

    return {
        name: tensor
        for path in _weight_files(folder)
        for name, tensor in read_safetensors(path, wanted).items()
    }


def read_safetensors(path: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """No tensor data is read."""
    try:
        with safetensors.safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in filter(wanted, file.keys())}
            return {n: _tensor(path, n, tuple(p.get_shape()), p.get_dtype()) for n, p in parts.items()}
    except (safetensors.SafetensorError, OSError) as error:
        cause = describe_non_model(path) or f"it is truncated or corrupt ({error})"
        raise JaxirError(f"{path}: {cause}") from None


def shard_names(folder: Path) -> list[str]:
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in shards.values()
    ):
        raise JaxirError(f"{folder / INDEX}: weight_map must name a file of this folder for each tensor")
    return sorted(set(shards.values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise JaxirError(f"{folder} has no {WEIGHTS} or {INDEX}; PyTorch's pickle files are not read")
    paths = [folder / name for name in shard_names(folder)]
    if missing := [path.name for path in paths if not path.exists()]:
        raise JaxirError(f"{folder} lacks the shard {missing[0]}, which {INDEX} names")
    return paths


def _tensor(path: Path, name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
    if dtype not in _STORAGES:
        raise JaxirError(f"tensor {name!r} in {path} has the type {dtype}; F32, F16 and BF16 are supported")
    return Tensor(shape, _STORAGES[dtype], partial(_read, path, name))


def _read(path: Path, name: str) -> UInt8[np.ndarray, "*rows row_bytes"]:
    """Opens the file anew each time, so that its pages do not pile up in this process."""
    with safetensors.safe_open(path, "np") as file:
        return np.ascontiguousarray(file.get_tensor(name)).view(np.uint8)
