"""The calls that a reply may make: their grammar, and a reader for text that obeys it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from jaxir.schema import Syntax, choice, commit, json_value, repeat, sequence
from jaxir.text.cursor import Cursor, MisreadError, Reading
from jaxir.text.layout import GAP, Layout, named, spelt, syntax_of
from jaxir.text.tool_formats import Json, ToolFormat


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call in a stream."""

    index: int
    """The call's place in the reply, from 0."""
    id: str
    name: str
    arguments: str
    """The next piece of the arguments' JSON text, which may be empty."""


class Calls:
    """One call, or with `parallel` several, to any of the tools."""

    def __init__(self, format: ToolFormat, tools: list[Json], parallel: bool) -> None:
        self.format = format
        self.between = format.between if parallel else None
        self.parameters = {
            function["name"]: {"type": "object", **(function.get("parameters") or {"properties": {}})}
            for function in (tool["function"] for tool in tools)
        }

    def after_head(self) -> Syntax:
        """The grammar from the first name on."""
        format, calls = self.format, []
        for name, schema in self.parameters.items():
            arguments = json_value(schema, closed=True, any_order=True, notation=format.arguments.notation)
            sign, rest = self.naming(name)
            sure = commit() if format.is_tentative else ""
            calls.append(
                sequence(sign, sure, syntax_of(rest), arguments, syntax_of(named(format.closer, name)))
            )
        call = choice(*calls)
        others = "" if self.between is None else repeat(sequence(syntax_of(self.between), call))
        return sequence(call, others, syntax_of((format.tail, GAP)))

    def naming(self, name: str) -> tuple[str, Layout]:
        """The text that shows which tool is meant, and what else comes before the arguments."""
        after = named(self.format.after_name, name)
        first, *rest = after if isinstance(after, tuple) and after else (after,)
        return (name + first[:1], (first[1:], *rest)) if isinstance(first, str) else (name, after)


class CallReader:
    """`ids` gives the id of the call at each index."""

    def __init__(self, calls: Calls, ids: Callable[[int], str]) -> None:
        self.calls: list[Json] = []
        """Those that are whole."""
        self.deltas: list[CallDelta] = []
        self._allowed, self._ids = calls, ids

    def read(self, cursor: Cursor) -> Reading[None]:
        """Read from the opener to the end of the last call. Raises `MisreadError` if that is cut short."""
        format, names = self._allowed.format, list(self._allowed.parameters)
        namings = [(name, named(format.after_name, name)) for name in names]
        yield from cursor.expect(format.head)
        while True:
            if (index := (yield from cursor.which(namings))) is None:
                raise MisreadError(f"expected a tool's name and {spelt(format.after_name)!r}")
            yield from self._read_call(cursor, names[index])
            between = self._allowed.between
            if between is None or (yield from cursor.which([format.tail, between])) != 1:
                return

    def add(self, name: str, arguments: str) -> None:
        """A call that came whole."""
        self.deltas.append(CallDelta(len(self.calls), id := self._ids(len(self.calls)), name, arguments))
        self.calls.append(_call(id, name, arguments))

    def _read_call(self, cursor: Cursor, name: str) -> Reading[None]:
        format, index, pieces = self._allowed.format, len(self.calls), list[str]()
        id = self._ids(index)

        def emit(piece: str) -> None:
            if piece:
                pieces.append(piece)
                if self.deltas and self.deltas[-1].index == index:
                    piece = self.deltas.pop().arguments + piece
                self.deltas.append(CallDelta(index, id, name, piece))

        self.deltas.append(CallDelta(index, id, name, ""))
        yield from format.arguments.read(cursor, self._allowed.parameters[name], emit)
        yield from cursor.expect(named(format.closer, name))
        try:
            json.loads(arguments := "".join(pieces))
        except ValueError:  # bare text can be read in two ways, and the mask follows both
            raise MisreadError("the arguments are not JSON") from None
        self.calls.append(_call(id, name, arguments))


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
