"""Makes the plan for a document and the shapes of a file's tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from jaxir.ir import Document, Frozen, Node, RuleError, check_tensors, state_shapes
from jaxir.ir.state import cache_kind
from jaxir.trace import depth, loops, sharing, widths
from jaxir.trace.page_groups import PageGroups
from jaxir.trace.plan import Kind, PageGroup, Place, Plan, PoolSpec, RecurrentSpec, StackSpec, Step
from jaxir.trace.widths import Shape

MATRICES = {
    "embedding": ("weight", "state_weight"),
    "pos_embedding": ("weight",),
    "linear": ("weight",),
    "mla_attention": ("k_b", "v_b"),
    "moe_ffn": ("router", "experts.gate", "experts.up", "experts.down"),
    "depth_route": ("weight",),
    "experts": ("router.weight", "gate.weight", "up.weight", "down.weight"),
}
"""The roles of each op's matrices, in the order of their use."""
_INPUTS = {"tokens": Kind(1), "pos": Kind(1)}


def make_plan(document: Document, shapes: Mapping[str, Shape]) -> Plan:
    """Refuses a document whose tensors are missing or do not fit."""
    check_tensors(document, shapes)
    binder = _Binder(document, shapes)
    embed, *blocks = depth.sections(document)
    sections = [binder.bind(embed, None), *(binder.bind(nodes, i) for i, nodes in enumerate(blocks))]
    sections.append(binder.bind(document.head, None))
    if (logits := binder.kinds["logits"]).entries or logits.width < document.vocab:
        raise RuleError("37", "head", f"logits has the width {logits.width}, but vocab is {document.vocab}")

    paging = PageGroups(binder.layer_kinds)
    *trunk, head = ([_paged(binder.with_buffers(step), paging) for step in steps] for steps in sections)
    stacks = binder.stacks()
    hidden = loops.read_before_written(head)
    nodes = [step.node for steps in sections for step in steps]
    embeddings = [node for node in nodes if "state_weight" in node.tensors]
    switches = [n["freq_factors"]["original_ctx"] for n in nodes if "freq_factors.long" in n.tensors]
    return Plan(
        document,
        stacks,
        trunk=tuple(loops.roll(trunk, hidden, stacks)),
        head=loops.share_inputs(head, stacks),
        hidden=hidden,
        pools=binder.pools(paging),
        page_groups=tuple(paging.groups),
        recurrent=binder.recurrent(),
        ctx=binder.ctx,
        state_tokens=widths.as_matrices(shapes[embeddings[0]["state_weight"]])[1] if embeddings else 0,
        rope_switches=tuple(sorted(set(switches))),
        sections=tuple(map(tuple, (*trunk, head))),
    )


_ATTENTION = ("attention", "mla_attention")


def _paged(step: Step, paging: PageGroups) -> Step:
    if step.node.op not in _ATTENTION:
        return step
    pool, member = step.places["state"]
    assert isinstance(member, int)
    group, layer = paging.places[pool, member]
    return replace(
        step, places=Frozen({**step.places, "state": Place(pool, layer), "table": Place("", group)})
    )


class _Groups:
    """Collects members under a label, in one group for each form that they come in."""

    def __init__(self) -> None:
        self._names: dict[str, dict[Hashable, str]] = defaultdict(dict)
        self.forms: dict[str, tuple] = {}
        self.members: dict[str, dict] = defaultdict(dict)

    def add(self, label: str, form: tuple, member: Hashable) -> Place:
        if (name := self._names[label].get(form)) is None:
            name = label
            while name in self.forms:
                name += "'"
            self._names[label][form], self.forms[name] = name, form
        return Place(name, self.members[name].setdefault(member, len(self.members[name])))


class _Binder:
    """Walks the nodes in the order in which they run."""

    def __init__(self, document: Document, shapes: Mapping[str, Shape]) -> None:
        self.document = document
        self.shapes = shapes
        self.kinds = dict(_INPUTS)
        self.ctx = document.ctx
        self.layer_kinds: dict[str, dict[int, PageGroup]] = defaultdict(dict)
        self._longest_list = 0
        self._last_to_store: dict[Hashable, int] = {}
        self._stacks, self._pools, self._recurrent = _Groups(), _Groups(), _Groups()

    def bind(self, nodes: Iterable[Node], application: int | None) -> list[Step]:
        running: list[Node] = []
        for node in nodes:
            if node.runs(application):
                here = node.at(application or 0)
                running += sharing.with_kept_keys(here) if node.attributes.get("shared") else [here]
        return [self._step(node, application) for node in running]

    def _step(self, node: Node, application: int | None) -> Step:
        reads = tuple(self.kinds[name] for name in node.inputs)
        names, patterns = self.document.tensor_names(node, application), dict(node.tensors)
        if (fallback := names.pop("tied_to", None)) and names["weight"] not in self.shapes:
            names["weight"], patterns["weight"] = fallback, patterns["tied_to"]
        if node.op == "depth_attend" and sum(kind.entries or 1 for kind in reads) == 1:
            names = {}  # a lone source is the result, and the query may be absent
        shapes = {role: tuple(self.shapes[name]) for role, name in names.items()}

        writes = widths.infer(replace(node, tensors=Frozen(names)), reads, shapes, self.document)
        self.kinds |= zip(node.outputs, writes, strict=True)
        self._longest_list = max(self._longest_list, writes[0].entries)
        if node.op == "pos_embedding":
            self.ctx = min(self.ctx, widths.as_matrices(shapes["weight"])[1])
        if chunk := node.attributes.get("chunk"):
            self.ctx = min(self.ctx, chunk * reads[-1].width)

        places = {
            role: self._stacks.add(patterns[role], (shapes[role], role in MATRICES.get(node.op, ())), name)
            for role, name in names.items()
        }
        if application is not None and "state" in node.attributes:
            places["state"] = self._storage(node, application)
        return Step(node, Frozen(places), reads, tuple(writes))

    def _storage(self, node: Node, application: int) -> Place:
        slot = self.document.slots[node["state"]].at(application)
        if slot.kind == "recurrent":
            return self._recurrent.add(slot.name, (slot.name, Frozen(state_shapes(node))), application)
        self.ctx = min(self.ctx, slot["max_len"])
        if node.op == "attention" and node["shared"]:
            application = self._last_to_store[cache_kind(node)]
        elif node.op == "attention":
            self._last_to_store[cache_kind(node)] = application
        value_dim = 0 if node.op == "mla_attention" else slot["head_dim"]
        place = self._pools.add(slot.name, (slot["kv_heads"], slot["head_dim"], value_dim), application)
        window, by_turns = slot["window"], node.attributes.get("mask") == "turn_state"
        kind = PageGroup(place.name, window, window and slot["sinks"], by_turns)
        self.layer_kinds[place.name][self._pools.members[place.name][application]] = kind
        return place

    def with_buffers(self, step: Step) -> Step:
        def buffers(kinds: tuple[Kind, ...]) -> tuple[Kind, ...]:
            return tuple(Kind(width, entries and self._longest_list) for width, entries in kinds)

        return replace(step, reads=buffers(step.reads), writes=buffers(step.writes))

    def stacks(self) -> Mapping[str, StackSpec]:
        return Frozen(
            (
                name,
                StackSpec(
                    tuple(self._stacks.members[name]), widths.as_matrices(shape) if packed else None, shape
                ),
            )
            for name, (shape, packed) in self._stacks.forms.items()
        )

    def pools(self, paging: PageGroups) -> dict[str, PoolSpec]:
        return {name: PoolSpec(paging.layers[name], *form) for name, form in self._pools.forms.items()}

    def recurrent(self) -> dict[str, RecurrentSpec]:
        groups = self._recurrent
        return {
            name: RecurrentSpec(tuple(groups.members[name]), *form) for name, form in groups.forms.items()
        }
