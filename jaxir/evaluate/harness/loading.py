"""Opens a model by the keywords of `jaxir.load`, or by those that the harness's `hf` back end has for it."""

import inspect
import warnings
from typing import Any

from jaxir.api.llm import LLM
from jaxir.api.load import load
from jaxir.checks import shown
from jaxir.convert.hub_names import hub_name
from jaxir.convert.sources import ModelSource
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.identity import arithmetic
from jaxir.ir.errors import suggest

_NO_EFFECT_ON_RESULTS = (
    *("batch_size", "max_batch_size", "device", "parallelize", "max_memory_per_gpu", "max_cpu_memory"),
    *("offload_folder", "logits_cache", "trust_remote_code", "use_fast_tokenizer", "attn_implementation"),
)
_NEUTRAL = (("subfolder", ""), ("backend", "default"), ("backend", "causal"), ("truncation", False))
_PRECISIONS = {
    **dict.fromkeys(("float32", "float"), "exact"),
    **dict.fromkeys(("auto", "bfloat16", "float16", "half"), "fast"),
}


def open_llm(source: LLM | ModelSource, ctx: int | None, dtype: Any, given: dict[str, Any]) -> LLM:
    """A keyword that could change a result is honoured or refused, never dropped."""
    known = list(inspect.signature(load).parameters)[1:]
    keywords = {
        name: value
        for name, value in given.items()
        if name not in _NO_EFFECT_ON_RESULTS and value is not None and (name, value) not in _NEUTRAL
    }
    if "peft" in keywords:
        keywords["adapter"] = keywords.pop("peft")
    revision = keywords.pop("revision", "main")
    if revision != "main" and isinstance(source, str) and hub_name(source):  # a local model has only one
        source = f"{source}@{revision}"
    for name in keywords.keys() - known:
        raise JaxirError(f"JaxirLM does not support {name}={shown(keywords[name])}{suggest(name, known)}")
    if not (precision := _PRECISIONS.get(str(dtype or "auto").removeprefix("torch."))):
        raise JaxirError(f"dtype must be one of {', '.join(_PRECISIONS)}, not {shown(dtype)}")
    if not isinstance(source, LLM):
        implied: dict[str, Any] = {"ctx": ctx, "precision": precision}
        return load(source, **implied | keywords)
    if keywords:
        raise JaxirError(f"the model is loaded already; give {' and '.join(keywords)} to jaxir.load")
    if precision == "exact" and any(
        arithmetic(source)[part] != "f32" for part in ("activations", "kv_format")
    ):
        message = "dtype does not change a model that is loaded already; load it in exact precision"
        warnings.warn(message, JaxirWarning, stacklevel=3)
    return source
