"""`jaxir run`, `jaxir describe` and `jaxir chat`."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxir.api.describer import load_describer
from jaxir.api.llm import DESCRIBE_PROMPT, LLM
from jaxir.api.pictures import with_images
from jaxir.cli.options import Loader, loader, sampling, with_options
from jaxir.convert.recommended import RECOMMENDED, with_recommended
from jaxir.convert.tasks import DESCRIBE
from jaxir.engine.results import Chunk
from jaxir.errors import ContextError, JaxirError
from jaxir.files import decode_text, read_text
from jaxir.media.images import open_image
from jaxir.schema import Grammar
from jaxir.text import sandbox

System = Annotated[str | None, Option(help="A system message.")]
Schema = Annotated[Path | None, Option(help="A JSON Schema that the answer must satisfy.")]
_CUT_SHORT = "cut short by --max-tokens or by the end of the context"
_UNSET: dict[str, Any] = dict.fromkeys(RECOMMENDED)
_COMMANDS = {"/clear": "Start a new conversation", "/help": "List these", "/exit": "Leave, as Ctrl-D does"}
_KEYS = {"Alt-Enter": "Begin another line", "Ctrl-C": "Cut a reply short, or drop what you have typed"}
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_options(load=loader, settings=sampling)
def run(
    load: Loader,
    settings: dict[str, Any],
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    system: System = None,
    schema: Schema = None,
) -> None:
    """Stream the answer to a prompt. A model with no chat template continues it."""
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "standard input")
    if raw and system:
        raise JaxirError("--system needs the chat template, which --raw turns off")
    if schema:
        settings["schema"] = Grammar.from_schema(read_text(schema))
    if not raw:
        sandbox.start()
    llm = load()
    if raw or not (llm.can_chat or system):
        chunks = llm.stream(prompt, **settings)
    else:
        chunks = llm.chat([*_opening(system), {"role": "user", "content": prompt}], stream=True, **settings)
    _show(chunks, must_finish=bool(schema))


@with_options(settings=sampling, load=partial(loader, model=DESCRIBE.default))
def describe(
    load: Loader,
    settings: dict[str, Any],
    image: Annotated[Path, Argument(help="The image's file, or - to read it from standard input.")],
    prompt: Annotated[str, Argument(help="What to ask about it.")] = DESCRIBE_PROMPT,
    system: System = None,
    schema: Schema = None,
) -> None:
    """Stream the answer to a question about an image."""
    pixels = open_image(sys.stdin.buffer.read() if str(image) == "-" else image)
    if schema:
        settings["schema"] = Grammar.from_schema(read_text(schema))
    llm = load_describer(*load.args, **load.keywords)
    messages = [*_opening(system), with_images([pixels], prompt)]
    _show(llm.chat(messages, stream=True, **settings), must_finish=bool(schema))


@with_options(load=loader, settings=partial(sampling, **_UNSET))
def chat(load: Loader, settings: dict[str, Any], system: System = None) -> None:
    """Talk with a model. /help lists the commands. Sampling is by default what the model recommends."""
    llm = load()
    if not llm.can_chat:
        raise JaxirError("the model has no chat template; `jaxir run` gives it plain text to continue")
    given = {name: value for name, value in settings.items() if value is not None}
    settings = with_recommended(llm.model.lexicon._metadata, given)
    turns: list[dict[str, str]] = []
    for message in (each.strip().removeprefix("\ufeff") for each in _messages()):
        if message == "/exit":
            return
        if message == "/clear":
            turns.clear()
        elif message == "/help":
            print(*(f"{name:11}{does}" for name, does in (_COMMANDS | _KEYS).items()), sep="\n")
        elif message:
            asked = [*turns, {"role": "user", "content": message}]
            try:
                with suppress(KeyboardInterrupt):
                    chunks = _reply(llm, _opening(system), asked, settings)
                    turns = [*asked, {"role": "assistant", "content": _show(chunks, interruptible=True)}]
            except JaxirError as error:
                if not (isinstance(error, ContextError) or sys.stdin.isatty()):
                    raise
                print(f"error: {error}", file=sys.stderr)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _messages() -> Iterable[str]:
    """From a pipe, each line is one."""
    if not sys.stdin.isatty():
        return sys.stdin
    from jaxir.cli.terminal import typed_messages  # slow to import

    print("[/help lists the commands]", file=sys.stderr)
    return typed_messages(_COMMANDS)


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


def _show(chunks: Iterator[Chunk], interruptible: bool = False, must_finish: bool = False) -> str:
    """Print a reply as it comes, and its reasoning on standard error. Gives its text."""
    seen = []
    with suppress(*[KeyboardInterrupt] * interruptible):
        for chunk in chunks:
            seen.append(chunk)
            for text, stream in ((chunk.reasoning, sys.stderr), (chunk.text, sys.stdout)):
                print(
                    _TERMINAL_CONTROLS.sub("", text) if stream.isatty() else text,
                    end="",
                    file=stream,
                    flush=True,
                )
    print(flush=True)
    if seen and seen[-1].finish_reason in ("length", "error"):
        if must_finish:
            raise JaxirError(seen[-1].error or f"the answer does not satisfy the schema: it was {_CUT_SHORT}")
        print(f"[{seen[-1].error or _CUT_SHORT}]", file=sys.stderr)
    return "".join(chunk.text for chunk in seen)
