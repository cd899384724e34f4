"""The names of a document's values, and the plan that captures or edits some of them.

A capture or an edit is one more step, so a layer that has one is planned like any other that differs from its
neighbours: it gets a loop of its own, and nothing fuses across the step.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.ir import Frozen, Node
from jaxir.ir.errors import suggest
from jaxir.trace import loops
from jaxir.trace.plan import Kind, Plan, Step

WEIGHTS = "attention_weights"


class Site(NamedTuple):
    """Where a value is written."""

    section: int
    step: int
    value: str | None
    """None for attention's weights."""
    kind: Kind
    """For those, the width is the number of heads."""


def sites(plan: Plan) -> dict[str, Site]:
    """In the order of execution. Of several writes in a section, the last has the plain name, and the
    others "@1", "@2" and so on after it."""
    declared = {name for node in plan.document.nodes for name in node.outputs}
    prefixes = ["embed", *(f"block.{i}" for i in range(plan.document.layers)), "head"]
    found: dict[str, Site] = {}
    for section, (prefix, steps) in enumerate(zip(prefixes, plan.sections, strict=True)):
        written = [site for site in _written(section, steps) if site.value in declared or not site.value]
        totals, counts = Counter(site.value or WEIGHTS for site in written), Counter[str]()
        for site in written:
            counts[name := site.value or WEIGHTS] += 1
            found[f"{prefix}.{name}" + (f"@{counts[name]}" if counts[name] < totals[name] else "")] = site
    return found


def _written(section: int, steps: Sequence[Step]) -> Iterator[Site]:
    for index, step in enumerate(steps):
        if step.node.op in ("attention", "mla_attention"):
            yield Site(section, index, None, Kind(step.node["heads"]))
        yield from (Site(section, index, name, kind) for name, kind in step.outputs.items())


def matching(known: Mapping[str, Site], patterns: Iterable[str]) -> dict[str, Site]:
    """The sites that any of the names or patterns stands for."""
    wanted: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise JaxirError(f"the name of a value must be text, not {shown(pattern)}")
        if not (names := [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]):
            hint = suggest(pattern, known) or "."
            raise JaxirError(f"the model has no value {shown(pattern)}{hint} `jaxir inspect` lists the names")
        wanted.update(names)
    return {name: site for name, site in known.items() if name in wanted}


def with_taps(plan: Plan, captures: Iterable[str], edits: Mapping[str, int]) -> Plan:
    """`edits` gives each value's place in `Model.edits`. A value is captured after its edit."""
    known, captures = sites(plan), frozenset(captures)
    sections = [[[step] for step in steps] for steps in plan.sections]
    for name in (name for name in known if name in edits or name in captures):
        site, kinds = known[name], (name in edits, name in captures)
        tap = {"tapped": kinds, "edit": edits.get(name), "capture": name if name in captures else None}
        steps = sections[site.section][site.step]
        node = steps[0].node
        if site.value is None:
            steps[0] = replace(steps[0], node=replace(node, attributes=Frozen({**node.attributes, **tap})))
            continue
        outputs = (site.value,) if name in edits else ()
        node = Node(f"{node.where}, {site.value}", Frozen(tap), "tap", (site.value,), outputs, Frozen())
        steps.append(Step(node, Frozen(), (site.kind,), (site.kind,) * len(outputs)))
    *trunk, head = ([step for steps in section for step in steps] for section in sections)
    return replace(
        plan,
        trunk=tuple(loops.roll(trunk, plan.hidden, plan.stacks)),
        head=loops.share_inputs(head, plan.stacks),
        taps=(captures, Frozen(edits)),
    )
