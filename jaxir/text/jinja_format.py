"""A Jinja chat template, with what probing has found out about it."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxir.pacing import cached_property
from jaxir.text.history import fit_roles, fit_thoughts
from jaxir.text.probing.calls import find_format
from jaxir.text.probing.prober import ASKED, Json, Prober
from jaxir.text.probing.thoughts import Turn, find_turn
from jaxir.text.tool_formats import ToolFormat
from jaxir.text.tool_history import fit_calls, offer_tools

_NO_THINKING = {"enable_thinking": False, "thinking": False}
_RARER_SWITCHES = {"reasoning_effort": "none", "thinking_mode": "disabled", "thinking_budget": 0}


class JinjaFormat:
    """`render` gives the template's text for some variables. `end_markers` are those that end a reply."""

    def __init__(self, source: str, render: Callable[[Json], str], end_markers: Collection[str]) -> None:
        self._prober, self._end_markers = Prober(source, render), end_markers

    @cached_property
    def turn(self) -> Turn:
        return find_turn(self._prober)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """None if it is not understood."""
        return find_format(self._prober, self.turn, self._end_markers)

    @property
    def wants_short_ids(self) -> bool:
        return bool((dialect := self._prober.dialect) and dialect.ids == "short")

    @cached_property
    def thinking_off(self) -> Json:
        """The variables that turn thinking off, without those whose value it does not know."""
        prober = self._prober

        def knows(name: str, value: Any) -> bool:
            is_named = not isinstance(value, str) or re.search(f"[\"']{value}[\"']", prober.source)
            return bool(name in prober.source and is_named and prober.render([ASKED], **{name: value}))

        return _NO_THINKING | {name: value for name, value in _RARER_SWITCHES.items() if knows(name, value)}

    def fit(self, messages: Sequence[Json], tools: Any) -> Json:
        """The variables `messages` and `tools`, as this template takes them."""
        prober, messages = self._prober, list(messages)
        if any(each["role"] == "developer" for each in messages) and not self._knows_developers():
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            messages = fit_calls(prober, self.tool_format, messages)
        variables = (
            offer_tools(prober, self.tool_format, messages, tools) if tools else {"messages": messages}
        )
        return variables | {"messages": fit_thoughts(prober, fit_roles(prober, variables["messages"]))}

    def _knows_developers(self) -> bool:
        """Whether it has that role, and shows it beside the system's and at any place."""
        probes = ("developer developer user", "system developer user", "user assistant developer user")
        return bool(re.search("[\"']developer[\"']", self._prober.source)) and all(
            map(self._prober.shows, probes)
        )
