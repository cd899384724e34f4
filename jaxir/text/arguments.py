"""How a call's arguments are written: as one object, or as an element each."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jaxir.schema import Notation, Quote
from jaxir.text.bare_values import read_bare
from jaxir.text.cursor import Cursor, Emit, MisreadError, Reading
from jaxir.text.json_text import dumps, read_text, read_value
from jaxir.text.layout import either

Json = dict[str, Any]

_CONSTANTS = Notation(true=("true", "True"), false=("false", "False"), null=("null", "None"))
_QUOTES = tuple(Quote(each, each, escaped=True, multiline=True) for each in "\"'")
_PYTHON = _CONSTANTS._replace(strings=_QUOTES, keys=_QUOTES)


@dataclass(frozen=True)
class Braces:
    """JSON, Python's literal, or with a `quote` Gemma's notation: bare keys, and strings without escapes."""

    quote: str = ""
    python: bool = False
    indented: bool = False

    @property
    def notation(self) -> Notation:
        if not self.quote:
            plain = _PYTHON if self.python else Notation()
            return plain._replace(space=r"(\n[ \t]{0,32})?") if self.indented else plain
        quote = Quote(self.quote, self.quote)
        return _CONSTANTS._replace(strings=(quote,), keys=(Quote("", ""), quote))

    def read(self, cursor: Cursor, schema: Json, emit: Emit) -> Reading[None]:
        return read_value(cursor, emit, self.quote, _odd_keys(schema) if self.quote else ())

    def written(self, arguments: Json) -> str:
        return dumps(arguments)


@dataclass(frozen=True)
class Elements:
    """An argument is `opener`, its key, one of `middles`, a value as JSON or Python writes it, and `closer`.

    Where there are `texts`, a string is instead written as it is, between one such middle and its closer.
    One of `ends` follows the last argument.
    """

    opener: str
    separator: str
    middles: tuple[str, ...]
    closer: str
    ends: tuple[str, ...]
    texts: tuple[tuple[str, str], ...] = ()
    careless_quote: str = ""
    """The quote around a string, if the template leaves out the escapes that it calls for."""

    @property
    def notation(self) -> Notation:
        size = len(shared := commonprefix([*self.middles, *dict(self.texts)]))  # noqa: RUF071
        strings = [Quote(middle[size:], closer) for middle, closer in self.texts]
        values = _PYTHON._replace(
            strings=tuple(strings) or _QUOTES,
            before=tuple(middle[size:] for middle in self.middles),
            after=self.closer,
            inner=_PYTHON,
        )
        return Notation(
            open_object="",
            close_object=self.ends,
            keys=(Quote(self.opener, shared),),
            colon="",
            comma=tuple(dict.fromkeys([self.separator, self.separator.rstrip(" ")])),
            inner=values,
        )

    def read(self, cursor: Cursor, schema: Json, emit: Emit) -> Reading[None]:
        texts, declared = dict(self.texts), list(schema.get("properties", ()))
        middles = tuple(dict.fromkeys([*self.middles, *texts]))
        separator, comma = either(self.separator, self.separator.rstrip(" ")), ""
        emit("{")
        while found := (
            yield from cursor.which([either(*self.ends), (separator if comma else "", self.opener)])
        ):
            pieces: list[str] = []
            if (
                index := (yield from cursor.which([(key, either(*middles)) for key in declared], False))
            ) is None:
                yield from cursor.until(middles, pieces.append)
            key = "".join(pieces) if index is None else cursor.advance(len(declared[index]))
            if (index := (yield from cursor.which(middles))) is None:
                raise MisreadError("the arguments are cut short")
            emit(f"{comma}{dumps(key)}: ")
            comma, middle = ", ", middles[index]
            if middle not in texts:
                yield from read_value(cursor, emit)
                yield from cursor.expect(self.closer)
            elif middle not in self.middles:
                yield from read_text(cursor, emit, texts[middle])
            else:
                yield from read_bare(cursor, emit, texts[middle], schema, key)
        if found is None:
            raise MisreadError("the arguments are cut short")
        emit("}")

    def written(self, arguments: Json) -> str:
        def element(key: str, value: Any) -> str:
            if self.texts and isinstance(value, str):
                return self.opener + key + value.join(self.texts[0])
            literal = repr(value) if isinstance(value, bool | None) and not self.texts else dumps(value)
            return self.opener + key + self.middles[0] + literal + self.closer

        return self.separator.join(element(*each) for each in arguments.items()) + self.ends[0]


def _odd_keys(schema: Json) -> list[str]:
    """The names in a schema that, written bare, could be taken for something else."""
    keys, pending = set[str](), list[Any]([schema])
    while pending:
        if isinstance(value := pending.pop(), dict):
            keys.update(key for key in value if ":" in key or not key[:1].isalnum())
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return sorted(keys)
