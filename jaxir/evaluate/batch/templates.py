"""Makes a row's prompt and choices from its columns, with Jinja templates."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.batch import tables
from jaxir.evaluate.batch.rows import Json, Row
from jaxir.text import sandbox
from jaxir.text.vocabulary import check_text

_WHOLE_ROW = "row"
_BUILT_IN = {"range", "dict", "lipsum", "cycler", "joiner", "namespace", "loop", "caller", "varargs"}
_BUILT_IN |= {"kwargs", "self", "raise_exception", "strftime_now", _WHOLE_ROW}
_GUARDS = ("defined", "undefined", "default", "d")
_OF_ITEMS = {"join", "first", "last", "list", "sort", "reverse", "unique", "random"}
_OF_ITEMS |= {"map", "select", "reject", "selectattr", "rejectattr", "batch", "items", "dictsort"}
_METHODS_OF_ITEMS = ("index", "get", "keys", "values", "items")
_IN_BRACES = re.compile(r"\s*\{\{(.*)\}\}\s*", re.DOTALL)
_TRIED_ROWS = 1_000


class Columns(NamedTuple):
    """What a template does with a table's columns."""

    read: set[str]
    needed: set[str]
    """Those that it cannot do without."""
    opened: set[str]
    """Those whose items it takes, as from a list or an object."""


@dataclass(frozen=True)
class Template:
    option: str
    source: str

    @cached_property
    def columns(self) -> Columns:
        from jinja2 import Environment, TemplateSyntaxError, nodes

        try:  # which runs none of it
            tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(self.source)
        except (TemplateSyntaxError, RecursionError) as error:
            raise JaxirError(f"{self.option} is not a valid template: {error}") from None

        def column(node: Any) -> Any:
            if isinstance(node, nodes.Getitem | nodes.Getattr) and column(node.node) == _WHOLE_ROW:
                return node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            return node.name if isinstance(node, nodes.Name) else None

        def named(found: Iterable[Any]) -> set[str]:
            return {name for name in map(column, found) if isinstance(name, str)}

        def filtered(filters: Collection[str]) -> set[str]:
            uses = tree.find_all((nodes.Test, nodes.Filter))
            return named(each.node for each in uses if each.name in filters)

        def whole(node: Any) -> Any:
            """What a loop takes its items from, through a slice or a default."""
            is_part = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
            is_guard = isinstance(node, nodes.Filter) and node.name in _GUARDS
            return whole(node.node) if is_part or is_guard else node

        read = named(tree.find_all((nodes.Name, nodes.Getitem, nodes.Getattr)))
        called = [each.node for each in tree.find_all(nodes.Call)]
        of_text = [each for each in called if getattr(each, "attr", None) not in _METHODS_OF_ITEMS]
        assigned = named(each for each in tree.find_all(nodes.Name) if each.ctx != "load")
        holders: list[Any] = [each.iter for each in tree.find_all(nodes.For)]
        holders += [each.node for each in tree.find_all(nodes.Filter) if each.name in _OF_ITEMS]
        holders += [each.node for each in tree.find_all(nodes.Getattr) if each not in of_text]
        holders += [each.node for each in tree.find_all(nodes.Getitem) if whole(each) is each]
        needed = read - assigned - filtered(_GUARDS) - named(called) - _BUILT_IN
        return Columns(read, needed, named(map(whole, holders)))

    def render(self, row: Row) -> str:
        cells, (read, _, opened) = row.cells, self.columns
        for name in cells.keys() & opened:  # or a list in CSV would give its characters
            if isinstance(value := tables.spelled(cells[name]), list | dict):
                cells[name] = value
        variables = {name: cells[name] for name in read & cells.keys()}
        if _WHOLE_ROW in read:
            variables.setdefault(_WHOLE_ROW, cells)
        return sandbox.render_cells(self.source, variables, self.option, seed=str(row.id))


@dataclass(frozen=True)
class Templates:
    """The sources that the options of these names give. `choices` is an expression."""

    user: str | None = None
    system: str | None = None
    prompt: str | None = None
    choices: str | None = None

    def __post_init__(self) -> None:
        if self.prompt is not None and (self.user, self.system) != (None, None):
            raise JaxirError("--prompt skips the chat template, so it cannot go with --user or --system")

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def asks(self) -> bool:
        """Whether they make the model's input, in place of the row's own."""
        return (self.user, self.prompt) != (None, None)

    @cached_property
    def given(self) -> dict[str, str]:
        return {name: source for name, source in asdict(self).items() if source is not None}

    @cached_property
    def _parsed(self) -> dict[str, Template]:
        sources = dict(self.given)
        if self.choices is not None:
            braced = _IN_BRACES.fullmatch(self.choices)
            sources["choices"] = f"{{{{ [({braced[1] if braced else self.choices})] | tojson }}}}"
        return {name: Template(f"--{name}", source) for name, source in sources.items()}

    @property
    def columns(self) -> set[str]:
        """All that they may read."""
        return {name for template in self._parsed.values() for name in template.columns.read}

    def needs(self) -> Iterator[tuple[str, str]]:
        """Each option, with each column that it cannot do without."""
        for template in self._parsed.values():
            yield from ((template.option, name) for name in sorted(template.columns.needed))

    def check(self, rows: Iterable[Row], name: str) -> None:
        """Refuse templates that fail on each of the first rows."""
        for option, source in self.given.items():
            check_text(source, f"--{option}")
        failure = None
        for row, _ in zip(rows, range(_TRIED_ROWS), strict=False):
            if not (problem := self.fill(row).problem):
                return
            failure = failure or (None if row.problem else f"{name}, {row.place}: {problem}")
        if failure:
            raise JaxirError(failure)

    def warn(self, columns: Collection[str]) -> None:
        """Of what is likely to be a slip on the command line."""
        for name, template in self._parsed.items():
            doubts = []
            varies = "image" in columns or not template.columns.read.isdisjoint({*columns, _WHOLE_ROW})
            if name in ("user", "prompt") and not varies:
                doubts += ["reads no column, so it is the same for all rows; write one as {{ name }}"]
            outside = re.sub(r"\{[{%].*?[%}]\}", "", template.source, flags=re.DOTALL)
            if "\\n" in outside and "\n" not in outside:
                doubts += ["has a backslash and an n, which is no line break; in a shell, write $'...\\n'"]
            for doubt in doubts:
                warnings.warn(f"{template.option} {doubt}", JaxirWarning, stacklevel=1)

    def fill(self, row: Row) -> Row:
        """The row with what the templates make of it. The fields that those replace become data."""
        if not self or row.problem:
            return row
        replaced = ["prompt", "messages", "context"] if self.asks else []
        replaced += ["choices", "continuation"] if self.choices is not None else []
        fields = {name: value for name, value in row.fields.items() if name not in replaced}
        data = {row.heading(name): value for name, value in row.fields.items() if name in replaced} | row.data
        try:
            made = {name: template.render(row) for name, template in self._parsed.items()}
        except JaxirError as error:
            return replace(row, fields=fields, data=data, problem=str(error))
        in_table = not {"choices", "continuation"}.isdisjoint(row.headings.keys() - {*data, *replaced})
        return replace(row, fields=_asking(fields, made, in_table), data=data)


def _asking(fields: Json, made: dict[str, str], scores: bool) -> Json:
    """A row's fields with the rendered texts in place. `scores` says that it must not generate."""
    if "choices" in made:
        (fields["choices"],) = json.loads(made["choices"])
    if "choices" in fields:
        fields["choices"] = as_choices(fields["choices"])
    if "user" in made:
        fields["messages"] = [{"role": "user", "content": made["user"]}]
    if "prompt" in made:
        fields["prompt"] = made["prompt"]
    if "system" in made:
        _add_system(fields, made["system"])
    scores = scores or "choices" in made or any(fields.get(each) for each in ("choices", "continuation"))
    if scores and fields.get("prompt") is not None and not fields.get("context"):
        fields["context"] = fields.pop("prompt")
    return fields


def as_choices(choices: Any) -> Any:
    """A cell as a list of texts, if it is a list or spells one. A number stands for its text."""
    if not isinstance(choices := tables.spelled(choices), list):
        return choices
    return [json.dumps(each) if isinstance(each, int | float) else each for each in choices]


def _add_system(fields: Json, text: str) -> None:
    """A prompt or a context becomes the user's message. A row's own system message stays."""
    for name in ("prompt", "context"):
        if fields.get("messages") is None and isinstance(fields.get(name), str):
            fields["messages"] = [{"role": "user", "content": fields.pop(name)}]
    if isinstance(messages := fields.get("messages"), list):
        roles = [each.get("role") for each in messages if isinstance(each, dict)]
        if "system" not in roles and "developer" not in roles:
            fields["messages"] = [{"role": "system", "content": text}, *messages]


NO_TEMPLATES = Templates()
