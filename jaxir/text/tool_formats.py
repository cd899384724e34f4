"""How each family of models writes a tool call. A format is a few strings, from which both the grammar
and the parser follow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxir.errors import JaxirError
from jaxir.text.arguments import Elements, Notation
from jaxir.text.arguments import Json as Json
from jaxir.text.braces import Braces
from jaxir.text.layout import Layout, either


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opener`, `list_opener`, one call or several with `between`, and `list_closer`.

    A call is `before_name`, the name, `after_name`, the arguments and `closer`.
    """

    opener: str
    before_name: Layout
    after_name: Layout
    closer: Layout
    between: str | None
    """None where a reply can have only one call."""
    arguments: Notation = field(default_factory=Notation)
    list_opener: Layout = ""
    list_closer: str = ""
    lead: str = ""
    """A marker that may come before the opener, and is not text."""


def _deepseek(name: str) -> str:
    return f"<\uff5c{name.replace(' ', '▁')}\uff5c>"


def _dsml(block: str) -> ToolFormat:
    start, end = "<\uff5cDSML\uff5c", "</\uff5cDSML\uff5c"
    return ToolFormat(
        f"{start}{block}>",
        f'\n{start}invoke name="',
        '">\n',
        f"{end}invoke>",
        "",
        Elements(f'{start}parameter name="', '" string="true">', '" string="false">', f"{end}parameter>\n"),
        list_closer=f"\n{end}{block}>",
    )


MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")
_NAMED, _ARGUMENTS = '{"name": "', '", "arguments": '

HERMES = ToolFormat("<tool_call>", f"\n{_NAMED}", _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>")
QWEN_XML = ToolFormat(
    "<tool_call>",
    "\n<function=",
    ">\n",
    "</function>\n</tool_call>",
    "\n<tool_call>",
    Elements("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
)
LLAMA_3 = ToolFormat('{"name":', ' "', '", "parameters": ', "}", '; {"name":', lead="<|python_tag|>")
GEMMA_4 = ToolFormat("<|tool_call>", "call:", "", "<tool_call|>", "<|tool_call>", Braces())
PHI_4 = ToolFormat(
    "<|tool_call|>", _NAMED, _ARGUMENTS, "}", ", ", list_opener="[", list_closer="]<|/tool_call|>"
)
MISTRAL = ToolFormat(
    "[TOOL_CALLS]", "", (either("", ("[CALL_ID]", MISTRAL_ID)), "[ARGS]"), "", "[TOOL_CALLS]"
)
MISTRAL_JSON = ToolFormat(
    "[TOOL_CALLS]",
    _NAMED,
    _ARGUMENTS,
    (either("", (', "id": "', MISTRAL_ID, '"')), "}"),
    ", ",
    list_opener=either("[", " ["),
    list_closer="]",
)
DEEPSEEK_V3 = ToolFormat(
    _deepseek("tool calls begin"),
    f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
    "\n```json\n",
    f"\n```{_deepseek('tool call end')}",
    "\n",
    list_closer=_deepseek("tool calls end"),
)
DEEPSEEK_V3_1 = ToolFormat(
    _deepseek("tool calls begin"),
    _deepseek("tool call begin"),
    _deepseek("tool sep"),
    _deepseek("tool call end"),
    "",
    list_closer=_deepseek("tool calls end"),
)
DEEPSEEK_V3_2, DEEPSEEK_V4 = _dsml("function_calls"), _dsml("tool_calls")
# A call is a message of its own, whose header names the recipient before or after the channel.
_CALL_CHANNEL = ("<|channel|>", either("commentary", "analysis"))
HARMONY = ToolFormat(
    "",
    (either("", _CALL_CHANNEL), " to=functions."),
    (
        either("", _CALL_CHANNEL),
        either("", " json", " code", (either(" ", ""), "<|constrain|>", either("json", " json"))),
        "<|message|>",
    ),
    "",
    None,
)

# The first format whose signs are all in a template is its format. None is one that only looks known.
_SIGNS: dict[tuple[str, ...], ToolFormat | None] = {
    ("<arg_key>",): None,
    ("<invoke name=",): None,
    ("<seed:tool_call>",): None,
    ("<|channel|>", "<|call|>"): HARMONY,
    ("<|tool_call>",): GEMMA_4,
    ("<function=", "<parameter="): QWEN_XML,
    ("<tool_call>",): HERMES,
    ("ipython", '"parameters"'): LLAMA_3,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS]", '"id"'): MISTRAL_JSON,
    ("DSML", "function_calls>"): DEEPSEEK_V3_2,
    ("DSML", "tool_calls>"): DEEPSEEK_V4,
    (DEEPSEEK_V3.opener, "```json"): DEEPSEEK_V3,
    (DEEPSEEK_V3.opener,): DEEPSEEK_V3_1,
}


def of_record(markup: Mapping[str, str]) -> ToolFormat:
    """The format that an IR template record describes in its `tool_call`."""
    return ToolFormat(markup["open"], "", markup["join"], "", markup["open"])


def writes_calls(source: str) -> bool:
    return "tool_calls" in source


def find(source: str) -> ToolFormat | None:
    """The format in which a template writes past calls. Hermes's if it has no place for tools at all."""
    if not writes_calls(source):
        return PHI_4 if "<|/tool|>" in source else HERMES
    return next((format for signs, format in _SIGNS.items() if all(sign in source for sign in signs)), None)


def of_jinja(source: str) -> ToolFormat:
    if not (format := find(source)):
        raise JaxirError("the chat template writes tool calls in a format that is not supported")
    return format
