"""How a model's files say that its vectors are made: sentence-transformers' settings, or GGUF's keys."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast, get_args

import gguf
import numpy as np

from jaxir.convert.architectures.config import Config
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.hf_tokenizer_files import optional
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError
from jaxir.files import read_text

Pooling = Literal["mean", "first", "last", "max"]

MAX_TOKENS = 2**15

_KEY = "jaxir.embedding"
"""A folder's recipe as JSON, or why it has none, so that converting the folder changes no vector."""
_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES: dict[str, Pooling] = {"mean": "mean", "cls": "first", "lasttoken": "last", "max": "max"}
_TYPES: dict[int, Pooling | None] = {
    gguf.PoolingType.NONE: None,
    gguf.PoolingType.MEAN: "mean",
    gguf.PoolingType.CLS: "first",
    gguf.PoolingType.LAST: "last",
}


@dataclass(frozen=True)
class Recipe:
    """The defaults hold where the files are silent."""

    pooling: Pooling | None = None
    normalize: bool = True
    max_tokens: int = MAX_TOKENS
    dimensions: int | None = None
    """How many of a vector's first numbers are kept."""
    prompt: str = ""
    """What goes before every text."""
    lowercase: bool = False


def gguf_recipe(checkpoint: Checkpoint) -> Recipe:
    if any(name.startswith("cls.") for name in checkpoint.tensors):
        raise reranker_error(checkpoint.path)
    if _KEY in checkpoint.metadata:
        return _stored_recipe(checkpoint)
    key = f"{checkpoint.metadata.get('general.architecture')}.pooling_type"
    kind = checkpoint.metadata.get(key, 0)
    if not isinstance(kind, int | np.integer) or int(kind) not in _TYPES:
        raise JaxirError(
            f"{key} is {kind} in {checkpoint.path}; an embedding model has 0 to 3, and 4 marks a reranker"
        )
    return Recipe(_TYPES[int(kind)])


def recipe_keys(folder: Path, architecture: str) -> dict[str, Any]:
    """What a sentence-transformers folder says, for `gguf_recipe`, and its pooling for llama.cpp."""
    if not (folder / "modules.json").exists():
        return {}
    try:
        recipe, _ = folder_recipe(folder)
    except JaxirError as error:  # it may still generate
        return {_KEY: json.dumps({"refusal": str(error).replace(str(folder), "its folder")})}
    pooling = {f"{architecture}.pooling_type": np.uint32(n) for n in _TYPES if _TYPES[n] == recipe.pooling}
    return {_KEY: json.dumps(asdict(recipe)), **pooling}


def _stored_recipe(checkpoint: Checkpoint) -> Recipe:
    try:
        stored = Config(checkpoint.path, dict(json.loads(checkpoint.metadata[_KEY])))
    except (ValueError, TypeError, RecursionError):
        raise JaxirError(f"{_KEY} in {checkpoint.path} must be a JSON object") from None
    if stored.has("refusal"):
        raise JaxirError(f"{checkpoint.path} cannot embed text: {stored.text('refusal')}")
    stored.require("pooling", *get_args(Pooling))
    return Recipe(
        cast(Pooling, stored.text("pooling")),
        bool(stored.flag("normalize", True)),
        min(int(stored.count("max_tokens")), MAX_TOKENS),
        int(stored.count("dimensions")) if stored.has("dimensions") else None,
        stored.text("prompt", ""),
        bool(stored.flag("lowercase", False)),
    )


def folder_recipe(folder: Path) -> tuple[Recipe, Path]:
    """Also gives the folder of the transformer, which older models keep apart."""
    whole = Config(path := folder / "config_sentence_transformers.json", optional(path))
    if whole.text("model_type", "") == "CrossEncoder":
        raise reranker_error(folder)
    whole.require("model_type", "SentenceTransformer")
    if not (folder / "modules.json").exists():
        if "ForSequenceClassification" in str(optional(folder / "config.json").get("architectures")):
            raise reranker_error(folder)
        return Recipe(max_tokens=_tokenizer_limit(folder)), folder
    modules = _modules(folder)
    model = modules["Transformer"]
    own = Config(path := model / "sentence_bert_config.json", optional(path))
    own.require("transformer_task", "feature-extraction")
    pooling = Config(path := modules["Pooling"] / "config.json", read_json(path))
    recipe = Recipe(
        _pooling(pooling),
        "Normalize" in modules,
        min(int(own.count("max_seq_length", _tokenizer_limit(model))), MAX_TOKENS),
        int(whole.count("truncate_dim")) if whole.has("truncate_dim") else None,
        lowercase=bool(own.flag("do_lower_case", False)),
    )
    if (name := whole.text("default_prompt_name", "")) and (prompt := whole.section("prompts").text(name)):
        pooling.require("include_prompt", True)
        recipe = replace(recipe, prompt=prompt)
    return recipe, model


def reranker_error(path: Path) -> JaxirError:
    return JaxirError(
        f"{path} has a classifier on top, so it is a reranker or a classifier, and not an embedding model"
    )


def _modules(folder: Path) -> dict[str, Path]:
    try:
        listed = json.loads(read_text(path := folder / "modules.json"))
    except (ValueError, RecursionError) as error:
        raise JaxirError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise JaxirError(f"{path} must hold a list of modules")
    modules = []
    for module in (Config(path, each) for each in listed):
        kind, place = module.text("type"), module.text("path", "")
        if not kind.startswith("sentence_transformers.") or (name := kind.split(".")[-1]) not in _MODULES:
            raise JaxirError(
                f"{path} has the module {kind}, which is not supported; these are: {', '.join(_MODULES)}"
            )
        if Path(place).is_absolute() or ".." in Path(place).parts:
            raise JaxirError(f"{path} puts a module in {place!r}, outside the model's folder")
        modules.append((name, folder / place))
    if tuple(name for name, _ in modules) not in (_MODULES, _MODULES[:2]):
        raise JaxirError(
            f"{path} must list a Transformer, a Pooling and optionally a Normalize, in that order"
        )
    return dict(modules)


def _pooling(config: Config) -> Pooling:
    """Older versions have a flag for each mode, such as pooling_mode_cls_token."""
    flagged = [
        name.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for name, value in config.values.items()
        if name.startswith("pooling_mode_") and value
    ]
    stated = config.values.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, stated if isinstance(stated, list) else [stated]))
    if mode not in _MODES:
        raise JaxirError(
            f"{config.path} pools by {mode}, which is not supported; one of these is: {', '.join(_MODES)}"
        )
    return _MODES[mode]


def _tokenizer_limit(folder: Path) -> int:
    """transformers writes 1e30 for none."""
    stated = optional(folder / "tokenizer_config.json").get("model_max_length")
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < MAX_TOKENS else MAX_TOKENS
