"""Presents a Hugging Face folder as llama.cpp's converter would write it, without writing anything."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # teaches NumPy the bfloat16 that safetensors asks for
import numpy as np
import safetensors
from jaxtyping import UInt8

from jaxir.convert.architectures import ARCHITECTURES, unsupported
from jaxir.convert.architectures.config import Config, Transform
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.gguf_reader import describe_non_model
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError

_INDEX = "model.safetensors.index.json"
_BUFFERS = re.compile(r".*\.(att(n|ention)\.(masked_)?bias|rotary_emb\.inv_freq)")  # saved, but not weights


def read_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise JaxirError(f"{folder} is a LoRA adapter, not a model; merge it into its base model first")
        raise JaxirError(f"{folder} has no config.json; give a Hugging Face model folder or a GGUF file")
    config = Config(folder / "config.json", read_json(folder / "config.json"))
    readers = {
        each.source.model_type: (name, each.source) for name, each in ARCHITECTURES.items() if each.source
    }
    if (model_type := config.text("model_type")) not in readers:
        raise unsupported(model_type, readers)
    if config.has("quantization_config"):
        raise JaxirError(f"{folder} holds quantised safetensors, which are not supported; use a GGUF file")
    architecture, source = readers[model_type]
    keys = source.keys(config)

    stored = dict(_stored_tensors(folder))
    if (layers := keys["block_count"]) > len(stored):
        raise JaxirError(f"{config.path} declares {layers} layers, but there are only {len(stored)} tensors")
    names = gguf.get_tensor_name_map(
        {v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], int(layers)
    )
    tensors = {}
    for name, (path, shape, dtype) in stored.items():
        if not _BUFFERS.fullmatch(name):
            target = _rename(names, name)
            tensors[target] = _tensor(path, name, shape, dtype, source.transform(config, target))
    tensors |= {name: Tensor.of(values) for name, values in source.computed(config).items()}

    embedding = tensors.get("token_embd.weight")
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **vocabulary_metadata(folder, embedding.shape[0] if embedding else None),
    }
    return Checkpoint(folder, metadata, tensors)


def _rename(names: gguf.TensorNameMap, name: str) -> str:
    known = (
        names.get_name(each, (".weight", ".bias")) for each in (name, f"model.{name}", f"transformer.{name}")
    )
    return next(filter(None, known), name)


def _stored_tensors(folder: Path) -> Iterator[tuple[str, tuple[Path, tuple[int, ...], str]]]:
    for path in _weight_files(folder):
        try:
            with safetensors.safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118  # it is not iterable
                    part = file.get_slice(name)
                    yield name, (path, tuple(part.get_shape()), part.get_dtype())
        except (safetensors.SafetensorError, OSError) as error:
            cause = describe_non_model(path) or f"it is truncated or corrupt ({error})"
            raise JaxirError(f"{path}: {cause}") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / _INDEX).exists():
        raise JaxirError(
            f"{folder} has no model.safetensors or {_INDEX}; PyTorch's pickle files are not read"
        )
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in shards.values()
    ):
        raise JaxirError(f"{folder / _INDEX}: weight_map must name a file of this folder for each tensor")
    paths = [folder / name for name in sorted(set(shards.values()))]
    if missing := [path.name for path in paths if not path.exists()]:
        raise JaxirError(f"{folder} lacks the shard {missing[0]}, which {_INDEX} names")
    return paths


def _tensor(path: Path, name: str, shape: tuple[int, ...], dtype: str, transform: Transform) -> Tensor:
    if dtype not in ("F32", "F16", "BF16"):
        raise JaxirError(f"tensor {name!r} in {path} has the type {dtype}; F32, F16 and BF16 are supported")
    try:
        shape = transform(np.empty(shape, [])).shape  # elements of no size: only the shape is computed
    except ValueError:
        raise JaxirError(
            f"tensor {name!r} has the shape {list(shape)}, which does not fit config.json"
        ) from None
    return Tensor(shape, gguf.GGMLQuantizationType[dtype], partial(_read, path, name, transform))


def _read(path: Path, name: str, transform: Transform) -> UInt8[np.ndarray, "*rows row_bytes"]:
    """Opens the file anew each time, so that its pages do not pile up in this process."""
    with safetensors.safe_open(path, "np") as file:
        return np.ascontiguousarray(transform(file.get_tensor(name))).view(np.uint8)
