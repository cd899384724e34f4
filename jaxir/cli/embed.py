"""`jaxir embed`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxir.api.media import load_embedder
from jaxir.cli.options import Model, Precision
from jaxir.convert.embedding_recipe import Pooling
from jaxir.convert.tasks import EMBED
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.files import decode_text, read_text
from jaxir.media.embedding.texts import checked_texts

_MOST_NAMED = 10


def embed(
    texts: Annotated[
        list[str] | None, Argument(help="The texts, or - for each line of standard input.", metavar="TEXT...")
    ] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A file with a text on each line.")] = None,
    model: Model = EMBED.default,
    precision: Precision = "fast",
    truncate: Annotated[
        bool, Option("--truncate", help="Embed the start of a text that is too long, with a warning.")
    ] = False,
    pooling: Annotated[
        Pooling | None, Option(help="Which tokens make the vector, if not as the model says.")
    ] = None,
    normalize: Annotated[
        bool | None, Option(help="Whether vectors have length 1, if not as the model says.")
    ] = None,
) -> None:
    """Print a vector for each text, as a JSON array on a line of its own."""
    given = checked_texts(_gather(texts or [], file))
    embedder = load_embedder(model, precision=precision, pooling=pooling)
    result = embedder.embed(given, truncate=truncate, normalize=normalize)
    if cut := [str(index + 1) for index, truncated in enumerate(result.truncated) if truncated]:
        more = f" and {len(cut) - _MOST_NAMED:,} more" if len(cut) > _MOST_NAMED else ""
        named = f"text {cut[0]} was" if len(cut) == 1 else f"texts {', '.join(cut[:_MOST_NAMED])}{more} were"
        warnings.warn(f"{named} truncated to {embedder.max_tokens:,} tokens", JaxirWarning, stacklevel=1)
    for vector in result.vectors:
        print(f"[{', '.join(map(str, vector))}]")  # the fewest digits that give the same float32


def _gather(texts: list[str], file: Path | None) -> list[str]:
    if bool(texts) == bool(file) or ("-" in texts and len(texts) > 1):
        raise JaxirError("give the texts in one way: as arguments, with --file, or on standard input with -")
    if texts and texts != ["-"]:
        return texts
    whole = read_text(file) if file else decode_text(sys.stdin.buffer.read(), "standard input")
    if not whole:
        raise JaxirError(f"{file or 'standard input'} is empty, so there is nothing to embed")
    return whole.removesuffix("\n").split("\n")
