"""Runs jsonschema on a client's schema: with its steps counted, and with no pattern left to `re`."""

import re
from collections.abc import Hashable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
from jsonschema import ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable

from jaxir.schema.backtracking import matches
from jaxir.schema.formats import FORMATS, LONGEST
from jaxir.schema.limits import UnenforceableError, spend
from jaxir.schema.patterns import parse
from jaxir.schema.references import DATA, MAPS, Document, pointer

_LONGEST_MESSAGE = 200
_DRAFTS = {
    4: jsonschema.Draft4Validator,
    5: jsonschema.Draft4Validator,
    6: jsonschema.Draft6Validator,
    7: jsonschema.Draft7Validator,
    2019: jsonschema.Draft201909Validator,
}


class _Object(dict[str, Any]):
    """One in the schema or the value. Each look at it counts, and a message does not spell it out."""

    def __contains__(self, key: object) -> bool:
        spend(2)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        spend(4 * len(self))
        return super().__iter__()

    def items(self) -> Any:
        spend(20 + 5 * len(self))
        return super().items()

    def __repr__(self) -> str:
        return "the object"


class _Array(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        spend(4 * len(self))
        return super().__iter__()

    def __len__(self) -> int:
        spend(1 + super().__len__() // 2)  # jsonschema also goes through an array by its indices
        return super().__len__()

    def __repr__(self) -> str:
        return "the array"


class _Text(str):
    def __repr__(self) -> str:
        return repr(self[:60]) + "..." * (len(self) > 60)


class _Patterns(_Object):
    """`patternProperties`, where each pattern is the list of the value's keys that match it."""

    by_source: dict[str, Any]

    def __missing__(self, source: str) -> Any:  # for a `$ref`
        return self.by_source[source]


def first_error(schema: Any, value: Any) -> str | None:
    """The keyword that a value breaks, and where."""
    keys: set[str] = set()
    value, preparer = _counted(value, keys), _Preparer(keys)
    prepared, draft = preparer.schema(schema), Document(schema).draft
    kind = _validator(2019 if draft > 7 and preparer.has_tuples else draft)
    try:
        error = next(kind(prepared, registry=Registry()).iter_errors(value), None)
    except (Unresolvable, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as fault:
        raise UnenforceableError(f"the schema is malformed ({fault!s:.{_LONGEST_MESSAGE}})") from None
    if error is None:
        return None
    place = pointer(tuple(error.absolute_path))
    return f"{error.validator or 'false'} at {place}: {error.message:.{_LONGEST_MESSAGE}}"


def _counted(value: Any, keys: set[str]) -> Any:
    """A copy of some data. It adds to `keys` those of its objects."""
    spend(1)
    if isinstance(value, dict):
        keys.update(value)
        return _Object((key, _counted(member, keys)) for key, member in value.items())
    if isinstance(value, list):
        return _Array(_counted(item, keys) for item in value)
    return _Text(value) if isinstance(value, str) else value


class _Preparer:
    """Copies a schema, for a value that has these keys."""

    def __init__(self, keys: set[str]) -> None:
        self._keys, self.has_tuples = sorted(keys), False

    def schema(self, given: Any) -> Any:
        spend(1)
        if isinstance(given, list):
            return _Array(map(self.schema, given))
        if not isinstance(given, dict):
            return given
        # Seeing `$schema`, jsonschema would go back to its own keywords.
        schema = _Object(
            (name, self._keyword(name, value)) for name, value in given.items() if name != "$schema"
        )
        self.has_tuples |= isinstance(given.get("items"), list)
        return schema

    def _keyword(self, name: str, value: Any) -> Any:
        if name in DATA:
            return _counted(value, set())
        if name not in MAPS or not isinstance(value, dict):
            return self.schema(value)
        members = {key: self.schema(member) for key, member in value.items()}
        if name != "patternProperties":
            return _Object(members)
        patterns = _Patterns((self._listed(index, key), members[key]) for index, key in enumerate(members))
        patterns.by_source = members
        return patterns

    def _listed(self, index: int, pattern: str) -> str:
        found = [re.escape(key) for key in self._keys if matches(pattern, key, search=True)]
        spend(4 * sum(map(len, found)))
        return rf"(?#{index})\A(?:{'|'.join(found)})\Z" if found else f"(?#{index})(?!)"


@cache
def _validator(draft: int) -> Any:
    """Like the masks, it reads the older forms of a keyword in any draft."""
    base, draft4 = _DRAFTS.get(draft, jsonschema.Draft202012Validator), _DRAFTS[4].VALIDATORS

    def exclusive(keyword: str) -> Any:
        newer = jsonschema.Draft202012Validator.VALIDATORS[keyword]
        return lambda validator, bound, *rest: (
            () if isinstance(bound, bool) else newer(validator, bound, *rest)
        )

    def inclusive(keyword: str) -> Any:
        flag = f"exclusive{keyword.title()}"
        return lambda *given: draft4[keyword](*given[:3], {flag: given[3].get(flag) is True})

    keywords = {
        "dependencies": _DRAFTS[7].VALIDATORS["dependencies"],
        **{keyword: exclusive(keyword) for keyword in ("exclusiveMinimum", "exclusiveMaximum")},
        **{keyword: inclusive(keyword) for keyword in ("minimum", "maximum")},
        "format": _format,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "uniqueItems": _unique_items,
    }
    return jsonschema.validators.extend(base, keywords)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(pattern, value, search=True):
        yield ValidationError(f"{value!r} does not match {pattern!r:.100}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if not isinstance(value, str):
        return
    if name in FORMATS and not (
        len(value) <= LONGEST.get(name, len(value)) and matches(FORMATS[name], value)
    ):
        yield ValidationError(f"{value!r} is not a {name}")
    if name == "regex":
        try:
            parse(value)
        except UnenforceableError as error:
            yield ValidationError(str(error))


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimals, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(divisor)):
        yield ValidationError(f"{value!r} is not a multiple of {divisor!r}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    """By hashing, where jsonschema compares every pair."""
    firsts: dict[Hashable, int] = {}
    for index, item in enumerate(value if wanted and isinstance(value, list) else ()):
        if (first := firsts.setdefault(_hashable(item), index)) != index:
            yield ValidationError(f"items {first} and {index} are the same")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    return ("array", *map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)
