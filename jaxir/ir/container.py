"""The rules that tie a document to the metadata of its GGUF file (sections 3.1, 7.1 and 8.2)."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from jaxir.errors import JaxirError
from jaxir.ir.canonical import digest
from jaxir.ir.comparison import first_difference, normal_form
from jaxir.ir.errors import RuleError, show
from jaxir.ir.fields import OBJECT, Place
from jaxir.ir.graph import Document, Node
from jaxir.ir.nodes import Faults, refuse_first
from jaxir.ir.source import read_json
from jaxir.ir.tensors import Shapes

Metadata = Mapping[str, Any]

_ARCHITECTURE = "general.architecture"
_DOCUMENT = "paperkiln.ir"
_VERSION = "paperkiln.ir_version"
_DIGEST = "paperkiln.ir_sha256"
_STATE_TOKENS = "paperkiln.state_tokens.k"
_TEMPLATE = "paperkiln.chat_template"
_BLOCK_COUNT = "paperkiln.block_count"

APPENDIX_D = (
    *("llama", "mistral", "qwen2", "qwen3", "gpt2", "gptneox", "gemma3", "mamba"),
    # Rule 38 lists the eight above. Revision 1.5 added these graphs, and its suite embeds them too.
    *("phi3", "gemma2", "qwen2moe", "qwen3moe", "deepseek2"),
)
_MARKERS = {"eot": "<|endoftext|>", "user": "<|user|>", "assistant": "<|assistant|>"}


def check_container(document: Document, metadata: Metadata, shapes: Shapes) -> None:
    """Rules 27 and 28, on the document that is run."""
    if document.has_weight_index:
        refuse_first(_stored_layers(document, metadata), "block.weight_index")
    for node in document.embed:
        if "state_weight" in node.tensors:
            refuse_first(_state_tokens(document, node, metadata, shapes), node.where)
            return
    if not _equals(count := metadata.get(_STATE_TOKENS, 0), 0):
        raise RuleError("28", "embed", f"{_STATE_TOKENS} is {show(count)}, but no embedding has state_weight")


def check_embedded(metadata: Metadata, shapes: Shapes, build: Callable[[], Mapping[str, Any]]) -> None:
    """Rules 24, 30 and 38, on the file's own document if it has one, even when another is run.

    `build` gives the graph of Appendix D for this file, or raises `JaxirError`.
    """
    if _DOCUMENT not in metadata:
        return
    if not isinstance(text := metadata[_DOCUMENT], str):
        raise RuleError("1", _DOCUMENT, f"it must be a string, not {show(text)}")
    embedded = OBJECT.read(read_json(text, duplicates=True), Place(_DOCUMENT))
    _check_version(metadata, embedded.get("ir_version"))
    if _DIGEST in metadata:
        _check_digest(metadata[_DIGEST], text)
    if not _is_paperkiln(metadata):
        _check_architecture(metadata, embedded, shapes, build)


def check_sidecar(embedded_text: str, sidecar_bytes: bytes) -> None:
    """Rule 29. White space, member order and the spelling of numbers may differ; prose may not."""
    embedded = read_json(embedded_text, duplicates=True)
    try:
        difference = first_difference(read_json(sidecar_bytes), embedded)
    except JaxirError as error:
        difference = _cause(error)
    if difference:
        raise RuleError("29", "sidecar", f"it is not the document in {_DOCUMENT}: {difference}")


def _stored_layers(document: Document, metadata: Metadata) -> Faults:
    if not _is_paperkiln(metadata):
        yield "27", f'it needs the architecture "paperkiln", but {_state(metadata, _ARCHITECTURE)}'
    if not _equals(metadata.get(_BLOCK_COUNT), stored := max(document.weight_index) + 1):
        yield "27", f"it reads {stored} stored layers, but {_state(metadata, _BLOCK_COUNT)}"


def _state_tokens(document: Document, node: Node, metadata: Metadata, shapes: Shapes) -> Faults:
    count: Any = metadata.get(_STATE_TOKENS)
    if not _is_uint32(count) or count == 0:
        yield "28", f"state_weight needs a positive uint32 count, but {_state(metadata, _STATE_TOKENS)}"
    name, needed = node["state_weight"], (count, document.width)
    if name not in shapes:
        yield "25", f"state_weight names {show(name)}, which is not a tensor of the file"
    if tuple(shapes[name]) != needed:
        yield "28", f"state_weight {show(name)} has the shape {show(shapes[name])}, but needs {show(needed)}"
    if not _is_paperkiln(metadata):
        yield "28", f'state_weight needs the architecture "paperkiln", but {_state(metadata, _ARCHITECTURE)}'
    tokens = metadata.get("tokenizer.ggml.tokens")
    for role, marker in _MARKERS.items():
        token = document.specials.get(role, -1)
        if not (isinstance(tokens, list) and 0 <= token < len(tokens) and str(tokens[token]) == marker):
            yield "28", f"state_weight needs tokenizer.specials.{role} to be the id of {show(marker)}"
    if _TEMPLATE in metadata and not _is_first_template(metadata[_TEMPLATE]):
        yield "28", f"state_weight needs the template paperkiln/1, but {_TEMPLATE} declares another"


def _is_first_template(text: Any) -> bool:
    try:
        template = OBJECT.read(read_json(str(text)), Place(_TEMPLATE))
    except JaxirError:
        return False
    return template.get("name") == "paperkiln" and _equals(template.get("version"), 1)


def _check_version(metadata: Metadata, version: Any) -> None:
    if not _is_uint32(metadata.get(_VERSION)):
        raise RuleError("24", _VERSION, "it must be a uint32" if _VERSION in metadata else "it is missing")
    if first_difference(stored := int(metadata[_VERSION]), version):
        raise RuleError("24", _VERSION, f"it is {stored}, but the document's ir_version is {show(version)}")


def _check_digest(stored: Any, text: str) -> None:
    try:
        actual = digest(text)
    except JaxirError as error:
        raise RuleError("30", _DIGEST, f"it cannot be checked: {_cause(error)}") from None
    if not isinstance(stored, str) or stored != actual:
        raise RuleError("30", _DIGEST, f"it is {show(stored)}, but the document's digest is {show(actual)}")


def _check_architecture(
    metadata: Metadata, embedded: Mapping[str, Any], shapes: Shapes, build: Callable[[], Mapping[str, Any]]
) -> None:
    def refusal(reason: str) -> RuleError:
        return RuleError("38", _DOCUMENT, f'{_state(metadata, _ARCHITECTURE)}, not "paperkiln", and {reason}')

    if str(metadata.get(_ARCHITECTURE)) not in APPENDIX_D:
        raise refusal("the IR defines no graph for it")
    try:
        graph = normal_form(build(), shapes)
    except JaxirError as error:
        raise refusal(f"the metadata builds no graph: {_cause(error)}") from None
    try:
        difference = first_difference(normal_form(embedded, shapes), graph)
    except JaxirError as error:
        difference = _cause(error)
    if difference:
        raise refusal(f"the document is not that architecture's graph: {difference}")


def _is_paperkiln(metadata: Metadata) -> bool:
    return str(metadata.get(_ARCHITECTURE)) == "paperkiln"


def _is_uint32(value: Any) -> bool:
    return isinstance(value, Integral) and getattr(value, "dtype", None) == "uint32"


def _equals(value: Any, integer: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) == integer


def _state(metadata: Metadata, key: str) -> str:
    return f"{key} is {show(metadata[key]) if key in metadata else 'missing'}"


def _cause(error: JaxirError) -> str:
    """An error's message without its rule, so that a refusal names one rule only."""
    return f"{error.where}: {error.message}" if isinstance(error, RuleError) else str(error)
