"""How JSON's values are written: as JSON, or in the notation of some model's tool calls."""

from typing import Any, NamedTuple

Spellings = str | tuple[str, ...]
"""A literal text, or several that mean the same."""


class Quote(NamedTuple):
    """What stands around a string. The text is raw, and ends at the first `closer`."""

    opener: str
    closer: str
    escaped: bool = False
    """The text has JSON's escapes instead, and one for the closer, which is `"` or `'`."""
    multiline: bool = False
    """Line feeds and tabs need no escape."""


class Notation(NamedTuple):
    """The defaults are JSON's. An array is always in square brackets."""

    strings: tuple[Quote, ...] = (Quote('"', '"', escaped=True),)
    keys: tuple[Quote, ...] = (Quote('"', '"', escaped=True),)
    null: Spellings = "null"
    true: Spellings = "true"
    false: Spellings = "false"
    colon: Spellings = (":", ": ")
    comma: Spellings = (",", ", ")
    open_object: Spellings = "{"
    """It may be empty where the value can only be an object."""
    close_object: Spellings = "}"
    """None is empty, or the start of another."""
    space: str = ""
    """A regular expression for what follows an opening bracket or a comma, and precedes a closing one."""
    before: Spellings = ""
    after: Spellings = ""
    """These two stand around every value that is not a string."""
    inner: "Notation | None" = None
    """The notation of members and items, if it is not this one."""

    @classmethod
    def restore(cls, fields: Any) -> "Notation":
        """From its fields in order, which a trip through JSON may have made lists."""
        strings, keys, *texts, inner = fields
        quotes = [tuple(Quote(*quote) for quote in each) for each in (strings, keys)]
        texts = [text if isinstance(text, str) else tuple(text) for text in texts]
        return cls._make([*quotes, *texts, inner and cls.restore(inner)])


JSON = Notation()
COMPACT_JSON = Notation(colon=":", comma=",")
