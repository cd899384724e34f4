"""The IR's template record: a chat format as data (sections 8.1.3 and 8.1.6 of the specification)."""

from dataclasses import dataclass
from typing import Any, Self

from jaxir.errors import JaxirError
from jaxir.text.vocabulary import check_text

_REQUIRED = ("name", "version", "user", "assistant", "generation_prompt", "stop")
_OPTIONAL = (
    "bos", "content", "system", "default_system", "generation_prompt_nothink", "past_assistant", "reserved",
    "tool", "tool_call", "tools", "markers", "match", "architectures",
)  # fmt: skip
_MEMBERS = {
    "user": ("open", "close"),
    "assistant": ("open", "close"),
    "tool": ("open", "close"),
    "tool_call": ("open", "join"),
    "tools": ("join", "sep"),
}
_SYSTEM_MEMBERS = {"none": (), "fold": ("join",), "turn": ("open", "close")}


@dataclass(frozen=True)
class Record:
    markup: dict[str, dict[str, str]]
    """By field, the strings that go around its text: `markup["user"]["open"]`."""
    system_mode: str
    bos: str
    default_system: str | None
    generation_prompt: str
    generation_prompt_nothink: str
    trims: bool
    strips_thinking: bool
    stops: tuple[str, ...]
    reserved: tuple[str, ...]

    @property
    def has_tools(self) -> bool:
        return "tool" in self.markup

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        """Check a record. A field or value that is not implemented is refused by name."""
        fields = _object(fields, "the template record")
        if missing := [name for name in _REQUIRED if name not in fields]:
            raise JaxirError(f"the template record lacks the field {missing[0]!r}")
        if unknown := [name for name in fields if name not in _REQUIRED + _OPTIONAL]:
            raise JaxirError(f"the template record has the unknown field {unknown[0]!r}")
        _string(fields["name"], "name")

        markup = {name: _markup(fields[name], name) for name in _MEMBERS if name in fields}
        system = _object(fields.get("system", {}), "the template record's system")
        mode = _choice(system.get("mode", "none"), "system.mode", *_SYSTEM_MEMBERS)
        markup["system"] = {key: _string(system.get(key), f"system.{key}") for key in _SYSTEM_MEMBERS[mode]}
        if markup.keys() & {"tool", "tool_call", "tools"}:
            if not markup.keys() >= {"tool", "tool_call"}:
                raise JaxirError("a template record for tools needs both the fields 'tool' and 'tool_call'")
            if mode != "turn":
                raise JaxirError(f"a template record with 'tool' needs system.mode 'turn', not {mode!r}")

        stop = _object(fields["stop"], "the template record's stop")
        prompt = _string(fields["generation_prompt"], "generation_prompt")
        default_system = fields.get("default_system")
        past = _choice(fields.get("past_assistant", "keep"), "past_assistant", "keep", "strip_think")
        return cls(
            markup=markup,
            system_mode=mode,
            bos=_string(fields.get("bos", ""), "bos"),
            default_system=None if default_system is None else _string(default_system, "default_system"),
            generation_prompt=prompt,
            generation_prompt_nothink=_string(
                fields.get("generation_prompt_nothink", prompt), "generation_prompt_nothink"
            ),
            trims=_choice(fields.get("content", "raw"), "content", "raw", "trim") == "trim",
            strips_thinking=past == "strip_think",
            stops=_strings(stop.get("eos", []), "stop.eos") + _strings(stop.get("turn", []), "stop.turn"),
            reserved=_strings(fields.get("reserved", []), "reserved"),
        )


def _markup(value: Any, name: str) -> dict[str, str]:
    members = _object(value, f"the template record's {name}")
    if unknown := [key for key in members if key not in _MEMBERS[name]]:
        raise JaxirError(f"the template record's {name} has the unknown member {unknown[0]!r}")
    return {key: _string(members.get(key), f"{name}.{key}") for key in _MEMBERS[name]}


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise JaxirError(f"{what} must be a JSON object")
    return value


def _string(value: Any, name: str) -> str:
    check_text(value, f"the template record's {name}")
    return value


def _strings(value: Any, name: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(value):
        raise JaxirError(f"the template record's {name} must be a list of non-empty strings")
    return tuple(_string(item, name) for item in value)


def _choice(value: Any, name: str, *choices: str) -> str:
    if value not in choices:
        raise JaxirError(
            f"the template record's {name} is {value!r}, which is not one of {', '.join(choices)}"
        )
    return value
