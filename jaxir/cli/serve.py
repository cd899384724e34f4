"""`jaxir serve`."""

from typing import Annotated

from typer import Option

from jaxir.cli.options import Loader, loader_with_names, with_options
from jaxir.convert.tasks import EMBED, SPEAK, TRANSCRIBE
from jaxir.engine.batch import MAX_SEQUENCES
from jaxir.extras import from_extra
from jaxir.media.recordings import MAX_SECONDS
from jaxir.serve.settings import Access, Settings, name_of


@with_options(load=loader_with_names)
def serve(
    load: Loader,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="JAXIR_API_KEY", help="Required by every route but /health.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="Lets its web pages call, with CORS. May be repeated; * is any.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name for this server. May be repeated; * is any.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's id. [default: its hub or file name]")] = None,
    embed: Annotated[str | None, Option(help=f"A model for embeddings, such as {EMBED.default}.")] = None,
    transcribe: Annotated[
        str | None, Option(help=f"A model to listen, such as {TRANSCRIBE.default}.")
    ] = None,
    speak: Annotated[str | None, Option(help=f"A voice, such as {SPEAK.default}.")] = None,
    max_batch: Annotated[int, Option(min=1, max=MAX_SEQUENCES, help="Sequences that run at once.")] = 16,
    max_queue: Annotated[int, Option(min=0, help="Sequences that may wait beyond those.")] = 128,
    max_n: Annotated[int, Option(min=1, help="Choices or continuations in one request.")] = 64,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 4 * 2**20,
    max_upload_bytes: Annotated[int, Option(min=1, help="The same, with audio or images.")] = 32 * 2**20,
    max_audio_seconds: Annotated[int, Option(min=1, max=MAX_SECONDS, help="The longest recording.")] = 7200,
    max_schema_bytes: Annotated[int, Option(min=16, help="The largest schema, or list of tools.")] = 2**17,
    grammar_states: Annotated[int, Option(min=256, help="Room for the running requests' schemas.")] = 2**14,
    drain_seconds: Annotated[int, Option(min=0, help="How long SIGTERM waits for requests.")] = 300,
    compile_first: Annotated[
        bool, Option("--compile-first", help="Be ready only once every program is compiled.")
    ] = False,
) -> None:
    """Serve the model through OpenAI's and Anthropic's APIs."""
    settings = Settings(
        name or name_of(load.args[0]),
        Access.parse(host, api_key, allow_origin or [], allow_host or []),
        max_batch,
        max_queue,
        max_n,
        max_body_bytes,
        max_schema_bytes,
        grammar_states,
        max_upload_bytes,
        max_audio_seconds,
        compile_first,
    )
    named = {EMBED: embed, TRANSCRIBE: transcribe, SPEAK: speak}
    others = {task: source for task, source in named.items() if source is not None}
    from_extra("jaxir.serve.process", "serve").run(load, others, settings, port, drain_seconds)
