"""A reply as a row of blocks, each of reasoning, text or one call, as Responses and Messages have it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from jaxir.api.openai_format import Call, Json
from jaxir.engine.results import Chunk, Completion
from jaxir.serve.dialects.writer import Writer
from jaxir.text import Tokenizer

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


def blocks_of(chunks: Sequence[Chunk]) -> list[Block]:
    """Those of a reply that is not streamed. A call that was cut short is not among them."""
    whole, blocks = Completion.of(chunks), list[Block]()
    if whole.reasoning:
        blocks.append(Block(0, "reasoning", pieces=[whole.reasoning]))
    if whole.text:
        blocks.append(Block(len(blocks), "text", pieces=[whole.text]))
    for call in whole.tool_calls:
        function = call["function"]
        blocks.append(Block(len(blocks), "call", call["id"], function["name"], [function["arguments"]]))
    if _lacks_answer(blocks, chunks[-1]):
        blocks.append(Block(len(blocks), "text"))
    blocks[-1].is_cut = whole.finish_reason == "length" and not whole.tool_calls
    return blocks


def _lacks_answer(blocks: list[Block], last: Chunk) -> bool:
    """Clients look for text, however empty, unless a reply calls or was cut while it reasoned."""
    return not blocks or (last.finish_reason != "length" and all(each.kind == "reasoning" for each in blocks))


class BlockWriter(Writer):
    """Streams one choice. A block is closed before the next is opened."""

    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        super().__init__(call, tokenizer)
        self._blocks: list[Block] = []

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        events = self._write("reasoning", chunk.reasoning) if chunk.reasoning else []
        if chunk.text:
            events += self._write("text", chunk.text)
        for delta in chunk.call_deltas:
            events += self._write("call", delta.arguments, delta.id, delta.name)
        if chunk.finish_reason:
            if _lacks_answer(self._blocks, chunk):
                events += self._write("text", "")
            last, whole_calls = self._blocks[-1], [call["id"] for call in chunk.tool_calls]
            last.is_cut = chunk.finish_reason == "length" and last.call_id not in whole_calls
            events += self._closed(last)
        return events

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    def _write(self, kind: Kind, piece: str, call_id: str = "", name: str = "") -> list[Json]:
        blocks, events = self._blocks, list[Json]()
        if not blocks or (blocks[-1].kind, blocks[-1].call_id) != (kind, call_id):
            events += self._closed(blocks[-1]) if blocks else []
            blocks.append(Block(len(blocks), kind, call_id, name))
            events += self._opened(blocks[-1])
        if piece:
            blocks[-1].pieces.append(piece)
            events.append(self._extended(blocks[-1], piece))
        return events
