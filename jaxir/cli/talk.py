"""`jaxir run` and `jaxir chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from jaxir.api.llm import LLM
from jaxir.cli.options import Loader, loader, sampling, with_options
from jaxir.engine.results import Chunk
from jaxir.errors import ContextError, JaxirError
from jaxir.files import decode_text

System = Annotated[str | None, Option(help="A system message.")]
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_options(load=loader, settings=sampling)
def run(
    load: Loader,
    settings: dict[str, Any],
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    system: System = None,
) -> None:
    """Stream the answer to a prompt. A model with no chat template continues it."""
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "standard input")
    if raw and system:
        raise JaxirError("--system needs the chat template, which --raw turns off")
    llm = load()
    if raw or not (llm.can_chat or system):
        _show(llm.stream(prompt, **settings))
    else:
        _show(llm.chat([*_opening(system), {"role": "user", "content": prompt}], stream=True, **settings))


@with_options(load=loader, settings=sampling)
def chat(load: Loader, settings: dict[str, Any], system: System = None) -> None:
    """Talk with a model. /clear starts again, Ctrl-C cuts a reply short, and Ctrl-D or /exit leaves."""
    llm = load()
    if not llm.can_chat:
        raise JaxirError("the model has no chat template; `jaxir run` gives it plain text to continue")
    turns: list[dict[str, str]] = []
    for line in _lines():
        if line == "/exit":
            return
        if line == "/clear":
            turns.clear()
        elif line:
            asked = [*turns, {"role": "user", "content": line}]
            try:
                chunks = _reply(llm, _opening(system), asked, settings)
            except ContextError as error:
                print(f"error: {error}", file=sys.stderr)
            else:
                turns = [*asked, {"role": "assistant", "content": _show(chunks, interruptible=True)}]


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
    with suppress(EOFError):
        while True:
            yield input("> " if interactive else "").strip().removeprefix("\ufeff")


def _reply(
    llm: LLM, opening: list[dict[str, str]], turns: list[dict[str, str]], settings: dict[str, Any]
) -> Iterator[Chunk]:
    """Forgets the oldest exchanges, from `turns` itself, until the conversation fits."""
    before = len(turns)
    while True:
        try:
            chunks = llm.chat(opening + turns, stream=True, **settings)
        except ContextError:
            if len(turns) == 1:
                raise
            del turns[:2]
        else:
            if len(turns) < before:
                print(
                    f"[the context is full: forgot {(before - len(turns)) // 2} early exchanges]",
                    file=sys.stderr,
                )
            return chunks


def _show(chunks: Iterator[Chunk], interruptible: bool = False) -> str:
    text, reason = "", None
    with suppress(*[KeyboardInterrupt] * interruptible):
        for chunk in chunks:
            text, reason = text + chunk.text, chunk.finish_reason
            print(
                _TERMINAL_CONTROLS.sub("", chunk.text) if sys.stdout.isatty() else chunk.text,
                end="",
                flush=True,
            )
    print(flush=True)
    if reason == "length":
        print("[cut short by --max-tokens or by the end of the context]", file=sys.stderr)
    return text
