"""`jaxir perplexity`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxir.cli.measure import AsJson
from jaxir.cli.options import Loader, loader, with_options
from jaxir.evaluate.perplexity import Method
from jaxir.evaluate.perplexity import perplexity as measure_perplexity
from jaxir.files import read_text


@with_options(load=loader)
def perplexity(
    load: Loader,
    file: Annotated[Path, Argument(help="A text file.")],
    window: Annotated[int | None, Option(help="Tokens in a window. [default: 512]")] = None,
    method: Annotated[Method, Option(help="Score all tokens, or each window's second half.")] = "all",
    as_json: AsJson = False,
) -> None:
    """Measure how well a model predicts a text."""
    text = read_text(file)
    value, error, tokens = measure_perplexity(load(), text, window, method)
    if as_json:
        print(json.dumps({"perplexity": value, "error": error, "tokens": tokens}))
    else:
        print(f"perplexity {value:.4f} +/- {error:.4f} over {tokens} tokens")
