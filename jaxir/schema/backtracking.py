"""Matches any regular expression against a finished text. Unlike `re`, it counts its steps."""

import re
from bisect import bisect_right
from typing import Any

from jaxir.schema.limits import once, spend
from jaxir.schema.patterns import CLASSES, Ranges, characters, look_around, parse

_Groups = dict[int, tuple[int, int]]
_Rest = tuple[str, Any, int, "_Rest"] | None
"""What is left to match: an operation, its argument, its flags, and what follows it."""

_parsed = once(parse)


def matches(pattern: str, text: str, flags: int = 0, *, search: bool = False) -> bool:
    """Whether the whole text matches, or with `search` some part of it."""
    tree, matcher = _parsed(pattern, flags), _Matcher(text)
    whole = _then(tree, tree.state.flags, None)
    if search:
        return any(matcher.run(whole, start, {}, False) for start in range(len(text) + 1))
    return bool(matcher.run(whole, 0, {}, False, len(text)))


def _then(items: Any, flags: int, rest: _Rest) -> _Rest:
    spend(1 + len(items))
    for operation, argument in reversed(list(items)):
        rest = operation.name, argument, flags, rest
    return rest


@once
def _classes() -> dict[tuple[Any, ...], Ranges]:
    """Those that were worked out. Their trees last as long."""
    return {}


class _Matcher:
    def __init__(self, text: str) -> None:
        self._text, self._classes = text, _classes()

    def run(
        self, rest: _Rest, at: int, groups: _Groups, negative: bool, end: int | None = None
    ) -> tuple[int, _Groups] | None:
        """Where the first match from `at` ends, and its groups. With `end`, it must end there."""
        pending = [(rest, at, groups)]
        while pending:
            spend(2)
            rest, at, groups = pending.pop()
            if rest is not None:
                pending += reversed(self._step(*rest, at, groups, negative))
            elif end in (None, at):
                return at, groups
        return None

    def _step(
        self, name: str, argument: Any, flags: int, rest: _Rest, at: int, groups: _Groups, negative: bool
    ) -> list[tuple[_Rest, int, _Groups]]:
        """The ways to go on after one operation, in the order to try them."""
        match name:
            case _ if name in CLASSES:
                return [(rest, at + 1, groups)] if self._reads(name, argument, flags, negative, at) else []
            case "SUBPATTERN":
                group, added, removed, items = argument
                closing = ("CLOSE", (group, at), flags, rest) if group else rest
                return [(_then(items, (flags | added) & ~removed, closing), at, groups)]
            case "CLOSE":
                spend(len(groups) // 16)
                return [(rest, at, groups | {argument[0]: (argument[1], at)})]
            case "BRANCH":
                return [(_then(items, flags, rest), at, groups) for items in argument[1]]
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items, *began = argument
                ways = [(rest, at, groups)] if least <= 0 else []
                if most and (least > 0 or began != [at]):  # an optional pass that read nothing is the last
                    again = name, (least - 1, most - 1, items, at if least <= 0 else -1), flags, rest
                    ways.insert(name == "MIN_REPEAT", (_then(items, flags, again), at, groups))
                return ways
            case "ATOMIC_GROUP" | "POSSESSIVE_REPEAT":
                body = (
                    _then(argument, flags, None)
                    if name == "ATOMIC_GROUP"
                    else ("MAX_REPEAT", argument, flags, None)
                )
                return [(rest, *found)] if (found := self.run(body, at, groups, negative)) else []
            case "AT":
                items = look_around(argument.name, flags, negative)
                return [(_then(items or (), flags, rest), at, groups)] if items or not at else []
            case "ASSERT" | "ASSERT_NOT":
                found = self._look(argument, flags, at, groups, negative == (name == "ASSERT"))
                return (
                    [(rest, at, found[1] if found else groups)] if bool(found) == (name == "ASSERT") else []
                )
            case "GROUPREF" if argument in groups:
                known = self._text[slice(*groups[argument])]
                spend(len(known) // 16)
                here = self._text[at : at + len(known)]
                same = here.lower() == known.lower() if flags & re.IGNORECASE else here == known
                return [(rest, at + len(known), groups)] if same else []
            case "GROUPREF_EXISTS":
                return [(_then(argument[1 if argument[0] in groups else 2] or (), flags, rest), at, groups)]
        return []

    def _reads(self, name: str, argument: Any, flags: int, negative: bool, at: int) -> bool:
        if at == len(self._text):
            return False
        key = name, id(argument) if name == "IN" else argument, flags, negative
        if key not in self._classes:
            self._classes[key] = characters(name, argument, flags, negative)
        ranges, code = self._classes[key], ord(self._text[at])
        index = bisect_right(ranges, (code + 1,))
        return index > 0 and code <= ranges[index - 1][1]

    def _look(
        self, argument: Any, flags: int, at: int, groups: _Groups, negative: bool
    ) -> tuple[int, _Groups] | None:
        direction, items = argument
        body = _then(items, flags, None)
        if direction > 0:
            return self.run(body, at, groups, negative)
        shortest, longest = items.getwidth()
        starts = range(max(at - longest, 0), at - shortest + 1)
        return next(filter(None, (self.run(body, start, groups, negative, at) for start in starts)), None)
