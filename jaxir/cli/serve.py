"""`jaxir serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxir.cli.options import Loader, loader, with_options
from jaxir.engine.runner import MAX_LANES
from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.serve.settings import Settings


@with_options(load=loader)
def serve(
    load: Loader,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="JAXIR_API_KEY", help="Required by every route but /health.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's id. [default: its hub or file name]")] = None,
    max_batch: Annotated[int, Option(min=1, max=MAX_LANES, help="Sequences that run at once.")] = 16,
    max_queue: Annotated[int, Option(min=0, help="Sequences that may wait beyond those.")] = 128,
    max_n: Annotated[int, Option(min=1, help="Choices or continuations in one request.")] = 64,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 4 * 2**20,
    max_schema_bytes: Annotated[int, Option(min=16, help="The largest schema, or list of tools.")] = 2**17,
    grammar_states: Annotated[int, Option(min=256, help="Room for the running requests' schemas.")] = 2**14,
    drain_seconds: Annotated[int, Option(min=0, help="How long SIGTERM waits for requests.")] = 300,
) -> None:
    """Serve the model through OpenAI's API."""
    if api_key is not None and not api_key.strip():
        raise JaxirError("--api-key is empty, which would leave the server open")
    source = load.args[0]
    name = name or (Path(source).resolve().name if Path(source).exists() else source)
    settings = Settings(
        name,
        api_key and api_key.strip(),
        max_batch,
        max_queue,
        max_n,
        max_body_bytes,
        max_schema_bytes,
        grammar_states,
    )
    from_extra("jaxir.serve.process", "serve").run(load, settings, host, port, drain_seconds)
