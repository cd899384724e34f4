"""The types that the tables of `signatures` are made of. Each checks a JSON value and freezes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from jaxir.ir.errors import RuleError, show, suggest
from jaxir.ir.floats import f32
from jaxir.ir.graph import Frozen, PerLayer
from jaxir.ir.limits import MAX_INTEGER, MAX_NAME, check_limit

_REQUIRED: Any = object()


class Place(NamedTuple):
    """Where a value stands, and the rule that a fault in it breaks."""

    where: str
    layers: int | None = None
    """`block.repeat` inside the block."""
    field: str = ""
    rule: str = "1"

    def member(self, name: str) -> "Place":
        return Place(self.where, self.layers, f"{self.field}.{name}" if self.field else name, self.rule)

    def item(self, number: int) -> "Place":
        return Place(self.where, self.layers, f"{self.field}[{number}]", self.rule)

    def refuse(self, message: str, rule: str | None = None) -> NoReturn:
        raise RuleError(rule or self.rule, self.where, f"{self.field or 'it'} {message}")


@dataclass(frozen=True)
class Field:
    convert: Callable[[Any, Place], Any]
    expected: str
    """What a value must be, in words."""
    rule: str | None = None
    """What a bad value breaks; if None, the rule of the field that holds this one."""
    missing: str | None = None
    """What its absence breaks, if that is another rule."""
    default: Any = _REQUIRED
    per_layer: bool = False
    names_tensors: bool = False

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED

    def under(self, rule: str, missing: str | None = None) -> "Field":
        return replace(self, rule=rule, missing=missing)

    def optional(self, default: Any = None) -> "Field":
        return replace(self, default=default)

    def layered(self) -> "Field":
        return replace(self, per_layer=True)

    def read(self, value: Any, place: Place) -> Any:
        if self.rule:
            place = place._replace(rule=self.rule)
        if not (self.per_layer and is_per_layer(value)):
            return self.convert(value, place)
        if place.layers is None:
            place.refuse("is given per layer outside the block", "6")
        values = _PER_LAYER.read(value, place)["per_layer"]
        if len(values) != place.layers:
            place.refuse(f"has {len(values)} per_layer entries, but block.repeat is {place.layers}", "6")
        entries = place.member("per_layer")
        return PerLayer(tuple(self.convert(entry, entries.item(n)) for n, entry in enumerate(values)))


def is_per_layer(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("per_layer"), list)


def _scalar(expected: str, accepts: Callable[[Any], bool], cast: Callable[[Any], Any] = lambda v: v) -> Field:
    def convert(value: Any, place: Place) -> Any:
        if not accepts(value):
            place.refuse(f"must be {expected}, not {show(value)}")
        return cast(value)

    return Field(convert, expected)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


ANY = Field(lambda value, place: value, "anything")
OBJECT = _scalar("an object", lambda value: isinstance(value, dict))
TEXT = _scalar("a string", lambda value: isinstance(value, str))
FLAG = _scalar("true or false", lambda value: isinstance(value, bool))
NUMBER = _scalar("a number", _is_number, f32)
POSITIVE = _scalar("a positive number", lambda value: _is_number(value) and f32(value) > 0, f32)


def _name(value: Any, place: Place) -> str:
    if not isinstance(value, str) or not value:
        place.refuse(f"must be a name, not {show(value)}")
    check_limit(f"{place.where}: the length of {place.field}", len(value), MAX_NAME)
    return value


NAME = Field(_name, "a name")
TENSOR = Field(_name, "a tensor", names_tensors=True)


def integer(least: int | None = None) -> Field:
    """As in JSON Schema, 2.0 is the integer 2."""
    expected = "an integer" if least is None else f"an integer of at least {least}"

    def convert(value: Any, place: Place) -> int:
        if not _is_number(value) or value % 1 or (least is not None and value < least):
            place.refuse(f"must be {expected}, not {show(value)}")
        check_limit(f"{place.where}: the size of {place.field}", abs(int(value)), MAX_INTEGER)
        return int(value)

    return Field(convert, expected)


def one_of(*choices: Any) -> Field:
    def accepts(value: Any) -> bool:
        return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in choices)

    return _scalar(" or ".join(map(show, choices)), accepts, lambda value: choices[choices.index(value)])


def either(forms: Mapping[type, Field], expected: str) -> Field:
    """A value that has several forms, which its JSON type tells apart."""

    def convert(value: Any, place: Place) -> Any:
        if type(value) not in forms:
            place.refuse(f"must be {expected}, not {show(value)}")
        return forms[type(value)].read(value, place)

    return Field(convert, expected, names_tensors=any(form.names_tensors for form in forms.values()))


def or_null(field: Field) -> Field:
    """Optional, and null says the same as leaving it out."""

    def convert(value: Any, place: Place) -> Any:
        return None if value is None else field.convert(value, place)

    return replace(field, convert=convert, default=None)


def list_of(item: Field, *, empty: bool = True) -> Field:
    def convert(value: Any, place: Place) -> tuple[Any, ...]:
        if not isinstance(value, list) or not (value or empty):
            place.refuse(f"must be a {'list' if empty else 'list that is not empty'}, not {show(value)}")
        return tuple(item.read(entry, place.item(n)) for n, entry in enumerate(value))

    return Field(convert, f"[{item.expected}, ...]")


def map_of(member: Field) -> Field:
    """An object whose member names are free."""

    def convert(value: Any, place: Place) -> Frozen[Any]:
        members = OBJECT.read(value, place).items()
        return Frozen((name, member.read(entry, place.member(show(name)[1:-1]))) for name, entry in members)

    return Field(convert, f"{{NAME: {member.expected}, ...}}", names_tensors=member.names_tensors)


def record(members: Mapping[str, Field], *, unknown: str | None = None, missing: str | None = None) -> Field:
    """An object with a closed set of members. `unknown` and `missing` are the rules for those faults."""

    def convert(value: Any, place: Place) -> Frozen[Any]:
        for name in OBJECT.read(value, place):
            if name not in members:
                place.refuse(f"has the unknown key {show(name)}{suggest(name, members)}", unknown)
        result = {}
        for name, field in members.items():
            if name in value:
                result[name] = field.read(value[name], place.member(name))
            elif field.required:
                place.member(name).refuse("is missing", field.missing or missing or field.rule)
            else:
                result[name] = field.default
        return Frozen(result)

    listed = (f"{name}{'' if each.required else '?'}: {each.expected}" for name, each in members.items())
    names_tensors = any(member.names_tensors for member in members.values())
    return Field(convert, "{" + ", ".join(listed) + "}", names_tensors=names_tensors)


_PER_LAYER = record({"per_layer": ANY}).under("1")
