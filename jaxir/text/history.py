"""Fits a conversation to what a Jinja template takes, so that none of it is lost."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from jaxir.errors import JaxirError
from jaxir.text.probing.prober import THOUGHT_FIELDS, Json, Prober, with_thought

MAX_OTHER_ROLES = 16
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REPEATS = {"user": "user user", "assistant": "user assistant assistant user"}
_FILLER = " "
"""For a message that a template's order of roles demands, or that it refuses if it is empty."""


def fit_roles(prober: Prober, messages: Sequence[Json]) -> list[Json]:
    """Merge, move and add messages where the template would refuse them or leave them out."""
    messages = _fit_systems(prober, list(messages))
    if len(others := {each["role"] for each in messages}.difference(_ROLES)) > MAX_OTHER_ROLES:
        raise JaxirError(f"a conversation can have {MAX_OTHER_ROLES} roles besides {', '.join(_ROLES)}")
    for role in sorted(others):
        if role.isidentifier() and prober.loses(f"user assistant {role}") and prober.loses(f"{role} user"):
            raise JaxirError(f"the chat template has no place for a message with the role {role!r:.60}")
    result: list[Json] = []
    for message in _without_repeats(prober, messages):
        last = result[-1] if result else {"role": "system"}
        match _kind(last), _kind(message):
            case "assistant", "call" if prober.loses("user assistant call tool assistant user"):
                if prober.loses("user text+call tool"):
                    result.append({"role": "user", "content": _FILLER})
                else:
                    message = _merged(result.pop(), message)
            case "tool" | "call", "user" if prober.loses(
                f"user call{' tool' * (_kind(last) == 'tool')} user"
            ):
                result.append({"role": "assistant", "content": _FILLER})
            case "system", "assistant" | "call" if len(result) < 2 and prober.loses("assistant user"):
                result.append({"role": "user", "content": _FILLER})
        if _kind(message) == "assistant" and not message["content"] and prober.loses("user empty user"):
            message = {**message, "content": _FILLER}
        result.append(message)
    return result


def fit_thoughts(prober: Prober, messages: Sequence[Json]) -> list[Json]:
    """Put each reply's reasoning where the template looks for it."""
    replies = [each for each in messages if each["role"] == "assistant"]
    if not any(map(_thought, replies)):
        blank = {THOUGHT_FIELDS[0]: ""} if replies and prober.needs_thoughts else {}
        return [each | blank if each["role"] == "assistant" else each for each in messages]
    if not (carrier := prober.carrier):
        return list(messages)

    def fitted(message: Json) -> Json:
        thought = _thought(message)
        message = {key: value for key, value in message.items() if key not in THOUGHT_FIELDS[:3]}
        if (
            thought
            and message["content"]
            and "tool_calls" in message
            and not prober.takes_thought_beside_text
        ):
            thought, message["content"] = f"{thought}\n\n{message['content']}", ""
        is_needed = thought or carrier == "blocks" or prober.needs_thoughts
        return with_thought(message, thought, carrier) if is_needed else message

    return [fitted(each) if each["role"] == "assistant" else each for each in messages]


def with_system(messages: Sequence[Json], text: str) -> list[Json]:
    """The messages, with more text at the end of the first system message."""
    added = {"role": "system", "content": text}
    return (
        [_merged(messages[0], added), *messages[1:]]
        if messages[0]["role"] == "system"
        else [added, *messages]
    )


def _without_repeats(prober: Prober, messages: list[Json]) -> Iterator[Json]:
    for kind, group in groupby(messages, _kind):
        run, probe = list(group), _REPEATS.get(kind)
        yield from [_merged(*run)] if len(run) > 1 and probe and prober.loses(probe) else run


def _fit_systems(prober: Prober, messages: list[Json]) -> list[Json]:
    systems = [each for each in messages if each["role"] == "system"]
    if not systems:
        return messages
    leading = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    probes = ["system system user"] * (leading > 1)
    if len(systems) > leading:
        probes += [f"{'system ' * bool(leading)}user {rest}" for rest in ("system", "assistant system user")]
    ends_in_results = messages[-1]["role"] == "tool"
    has_no_place = prober.loses("system user") or (ends_in_results and prober.loses("system user call tool"))
    if not has_no_place and not any(map(prober.loses, probes)):
        return messages
    system, others = _merged(*systems), [each for each in messages if each["role"] != "system"]
    if not has_no_place:
        return [system, *others]
    if others and others[0]["role"] == "user":
        return [_merged(system, others[0]), *others[1:]]
    return [{**system, "role": "user"}, *others]


def _kind(message: Json) -> str:
    return "call" if "tool_calls" in message else message["role"]


def _thought(message: Json) -> str:
    return next(
        (text for field in THOUGHT_FIELDS[:3] if isinstance(text := message.get(field), str) and text), ""
    )


def _merged(*messages: Json) -> Json:
    """One message with the text of all, and the role of the last."""
    merged = {key: value for message in messages for key, value in message.items()}
    if thought := "\n\n".join(filter(None, map(_thought, messages))):
        merged[THOUGHT_FIELDS[0]] = thought
    return merged | {"content": "\n\n".join(each["content"] for each in messages if each["content"])}
