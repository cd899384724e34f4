"""Options that several commands share, declared once."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from jaxir.api.backends import BackendName
from jaxir.api.llm import LLM
from jaxir.api.load import load
from jaxir.convert.model_files import model_files
from jaxir.convert.tasks import GENERATE
from jaxir.errors import JaxirError

Loader = functools.partial[LLM]
Model = Annotated[str, Option("--model", "-m", help="A model's file or folder, org/name or org/name:TYPE.")]
Precision = Annotated[Literal["fast", "exact"], Option(help="exact is f32 throughout.")]
Document = Annotated[Path | None, Option(help="A document to run in place of the file's own.")]
Mesh = Annotated[str | None, Option(help="Devices to share the work, such as data=2,tensor=2.")]
Backend = Annotated[
    BackendName | None, Option(help="jaxir's kernels, or plain XLA. [default: the device's best]")
]


def loader_with_names(
    model: Model = GENERATE.default,
    ir: Document = None,
    ctx: Annotated[int | None, Option(help="The most tokens in a sequence.")] = None,
    precision: Precision = "fast",
    kv_format: Annotated[
        Literal["f32", "f16", "bf16", "q8", "q4"] | None, Option(help="The cache's format.")
    ] = None,
    cache_bytes: Annotated[int | None, Option(help="The cache's size. [default: by the device]")] = None,
    draft: Annotated[str | None, Option(help="A smaller model with the same tokens, mtp or ngram.")] = None,
    draft_policy: Annotated[str, Option(help="auto, adaptive, or such as fixed:width=2,depth=3.")] = "auto",
    mesh: Mesh = None,
    weights: Annotated[
        Literal["packed", "bf16"] | None,
        Option(help="bf16 widens quantised matrices as they are loaded. [default: the back end's best]"),
    ] = None,
    mmproj: Annotated[str | None, Option(help="The image encoder, where the model has not its own.")] = None,
    backend: Backend = None,
    adapter: Annotated[
        list[str] | None,
        Option(help="A LoRA's file, folder or hub name. serve and batch also take several, as NAME=PATH."),
    ] = None,
) -> Loader:
    """Loading is put off, so that a command can check its other input first."""
    adapters = _by_name(adapter or [])
    return functools.partial(
        load,
        model,
        ir=ir,
        ctx=ctx,
        precision=precision,
        kv_format=kv_format,
        cache_bytes=cache_bytes,
        draft=draft,
        draft_policy=draft_policy,
        mesh=mesh,
        weights=weights,
        mmproj=mmproj,
        backend=backend,
        adapter=adapters.pop(None, None),
        adapters=adapters,
    )


@functools.wraps(loader_with_names)
def loader(**options: Any) -> Loader:
    """For the commands whose requests cannot name an adapter."""
    if (made := loader_with_names(**options)).keywords["adapters"]:
        raise JaxirError("only serve and batch choose among adapters; give --adapter a path without a name")
    return made


def _by_name(given: list[str]) -> dict[Any, str]:
    adapters: dict[str | None, str] = {}
    for text in given:
        named = None if os.path.exists(text) else re.fullmatch(r"([^=?]+)=(.+)", text)  # noqa: PTH110
        name, source = named.groups() if named else (None, text)
        if name in adapters:
            raise JaxirError(f"--adapter is given twice {f'for {name!r}' if name else 'without a name'}")
        adapters[name] = source
    return adapters


def files_of(load: Loader) -> Iterator[Path]:
    """Those that it will read."""
    others = map(load.keywords.get, ("ir", "draft", "mmproj", "adapter"))
    return model_files(*load.args, *others, *load.keywords.get("adapters", {}).values())


def sampling(
    max_tokens: Annotated[int, Option("--max-tokens", "-n", help="The most tokens to generate.")] = 1024,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(help="Draw from the tokens that make up this much probability.")] = 1.0,
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    repeat_penalty: Annotated[float, Option(help="Divides the logits of recent tokens.")] = 1.0,
    repeat_window: Annotated[int, Option(help="How many tokens count as recent.")] = 64,
    presence_penalty: Annotated[float, Option(help="Taken once from each generated token.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="Taken for each use of a generated token.")] = 0.0,
    stop: Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
) -> dict[str, Any]:
    return locals()


def without(group: Callable[..., Any], option: str) -> Callable[..., Any]:
    """The same group of options, but for one that keeps its default."""
    smaller, signature = functools.partial(group), inspect.signature(group)
    kept = [each for each in signature.parameters.values() if each.name != option]
    smaller.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return smaller


def with_options(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Offer each group's parameters as options, and pass the command what the group makes of them."""
    parameters = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            made = {
                name: groups[name](**{key: given.pop(key) for key in keys})
                for name, keys in parameters.items()
            }
            command(**given, **made)

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        shared = [each for group in parameters.values() for each in group.values()]
        wrapper.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in own + shared}
        return wrapper

    return decorate
