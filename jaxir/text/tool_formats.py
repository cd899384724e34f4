"""How a model writes its calls. A format is a few strings, from which both the grammar and the reader follow.

Most are found by probing the template. Here are those that their templates do not show, or not in full.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from jaxir.text.arguments import Braces, Elements
from jaxir.text.arguments import Json as Json
from jaxir.text.json_text import dumps
from jaxir.text.layout import GAP, Layout, either, named, spelt
from jaxir.text.reasoning import NEXT_MESSAGE


@dataclass(frozen=True)
class ToolFormat:
    """Calls are an opener, `before_name`, one call or several with `between`, and `tail`.

    A call is the name, `after_name`, the arguments and `closer`.
    """

    openers: tuple[str, ...]
    """Empty where each part of a reply has a header, and so a call can only start a part."""
    before_name: Layout
    after_name: Layout
    closer: Layout
    between: Layout | None
    """None where a reply can have only one call."""
    arguments: Braces | Elements = field(default_factory=Braces)
    tail: Layout = ""
    lead: str = ""
    """A marker that may come before the opener, and is not text."""
    joint: str = ""
    """Without openers: what ends a part of the reply that another follows."""

    @property
    def head(self) -> Layout:
        """All that comes before the first name."""
        return either("", self.lead), either(*self.openers or [""]), self.before_name

    @property
    def is_tentative(self) -> bool:
        """Whether prose might hold an opener, which therefore opens a call only if a tool's name follows."""
        return any(not opener.startswith(("<", "[")) or opener.startswith("[{") for opener in self.openers)

    def escaped(self, arguments: Json) -> Json:
        """Arguments for a template that would put a string between quotes without escaping it."""
        if not (quote := isinstance(self.arguments, Elements) and self.arguments.careless_quote):
            return arguments
        return {
            key: dumps(value)[1:-1].replace("'", "\\'" if quote == "'" else "'")
            if isinstance(value, str)
            else value
            for key, value in arguments.items()
        }

    def written(self, calls: Sequence[tuple[str, Json | str]]) -> str:
        """Calls, each a name and arguments, for a prompt. Arguments that are text stay as they are."""
        texts = (
            spelt(named((name, self.after_name), name))
            + (arguments if isinstance(arguments, str) else self.arguments.written(arguments))
            + spelt(named(self.closer, name))
            for name, arguments in calls
        )
        return spelt((self.head, spelt(self.between or "").join(texts), self.tail))


_NAMED, _ARGUMENTS = '{"name": "', '", "arguments": '
PYTHON_TAG = "<|python_tag|>"

HERMES = ToolFormat(
    ("<tool_call>",),
    f"\n{_NAMED}",
    _ARGUMENTS,
    "}\n</tool_call>",
    (either("\n", GAP), f"<tool_call>\n{_NAMED}"),
)
GRANITE = ToolFormat(("<|tool_call|>",), f"[{_NAMED}", _ARGUMENTS, "}", f", {_NAMED}", tail="]")
PHI_4 = replace(GRANITE, tail="]<|/tool_call|>")
LFM2 = ToolFormat(
    ("<|tool_call_start|>",), "[", "(", "", ", ", Elements("", ", ", ("=",), "", (")",)), "]<|tool_call_end|>"
)


def described(source: str, listing: str) -> ToolFormat | None:
    """The format for a template that writes no calls, by the prompt in which it lists tools.

    One that lists none is given Hermes's, with instructions.
    """
    if not listing:
        return PHI_4 if "<|/tool|>" in source else HERMES
    if "<|tool_call|> followed by a JSON list" in listing:
        return GRANITE
    if "List of tools: " in listing and "<|im_start|>" in listing:
        return LFM2
    return HERMES if '<tool_call>\n{"name":' in listing and '"arguments":' in listing else None


def harmony(several: bool) -> ToolFormat:
    """A call is a message of its own, whose header names the recipient before or after the channel."""
    channel = ("<|channel|>", either("commentary", "analysis"))
    kind = either(" json", "", " code", (either(" ", ""), "<|constrain|>", either("json", " json")))
    recipient = (either("", (channel, " ")), "to=functions.")
    between = (NEXT_MESSAGE, either(" ", ""), recipient) if several else None
    after_name = (either(channel, ""), kind, "<|message|>")
    return ToolFormat((), recipient, after_name, "", between, tail=either("", "<|call|>"), joint=NEXT_MESSAGE)


def with_variants(format: ToolFormat) -> ToolFormat:
    """Add what models are known to write besides what their templates do."""
    if (format.openers, format.after_name) == ((_NAMED,), '", "parameters": '):  # Llama 3's
        typed = (f'{{"type":{one}"function",{other}"name":' for one, other in product((" ", ""), repeat=2))
        openers, space = ('{"name":', *typed), either(" ", "")
        return replace(
            format,
            openers=openers,
            before_name=(space, '"'),
            after_name=('",', space, '"parameters":', space),
            between=("; ", either(*openers), space, '"'),
            lead=PYTHON_TAG,
        )
    if format.openers == ("[TOOL_CALLS]",) and str(format.before_name).lstrip() == f"[{_NAMED}":
        return replace(format, before_name=(either("", " "), f"[{_NAMED}"))
    return format


def of_record(markup: Mapping[str, str]) -> ToolFormat:
    """The format that an IR template record describes in its `tool_call`."""
    return ToolFormat((markup["open"],), "", markup["join"], "", markup["open"])
