"""Writes a document node by node, and makes the random choices for it."""

import random
from contextlib import contextmanager

from tests.reference.formulas import declaration
from tests.reference.recurrent import state_shapes

TAKES_TENSOR_INDEX = {
    "conv1d_causal", "depth_attend", "embedding", "layernorm", "linear", "moe_ffn", "pos_embedding",
    "recurrence", "rmsnorm", "scale", "selective_scan", "ssm_scan",
}  # fmt: skip


def per_layer(values):
    return {"per_layer": list(values)}


class Builder:
    """`stored` is the stored layer of each application. Nodes go to the section that `section` names."""

    def __init__(self, stored, seed=0, width=16, vocab=40, ctx=100):
        self.rng = random.Random(seed)
        self.stored = list(stored)
        self.layers = len(self.stored)
        self.model = {"vocab": vocab, "d": width, "n_layers": self.layers, "ctx": ctx, "dtype": "f32"}
        self.sections = {"embed": [], "block": [], "head": []}
        self.section = "embed"
        self.slots = []
        self.tagged_share = 0.0
        self._count = 0
        self._apply = {}

    @property
    def has_weight_index(self):
        return self.stored != list(range(self.layers))

    @property
    def routes_depth(self):
        return any(node["op"] == "depth_route" for node in self.sections["block"])

    def document(self, family, **members):
        block = {"repeat": self.layers, "state": self.slots, "nodes": self.sections["block"]}
        if self.has_weight_index:
            block["weight_index"] = per_layer(self.stored)
        return {
            "ir_version": 1,
            "family_hint": family,
            "model": self.model,
            **members,
            "embed": {"nodes": self.sections["embed"]},
            "block": block,
            "head": {"nodes": self.sections["head"]},
        }

    # Choices

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def some(self, **attributes):
        """Each attribute, or not."""
        return {key: value for key, value in attributes.items() if self.chance()}

    def vary(self, *options):
        """One of the options, or in the block sometimes one per application."""
        if self.section == "block" and self.chance(0.3):
            return per_layer(self.rng.choices(options, k=self.layers))
        return self.pick(*options)

    def vary_shapes(self, *options):
        """Like `vary`, for tuples of attributes that shape tensors and so must follow the stored layer."""
        if self.chance(0.7):
            return self.pick(*options)
        chosen = self.rng.choices(options, k=self.layers)
        return [per_layer(column) for column in zip(*(chosen[m] for m in self.stored), strict=True)]

    def some_applications(self):
        """Flags that are true in at least one application and false in at least one."""
        flags = [True, False, *(self.chance() for _ in range(self.layers - 2))]
        self.rng.shuffle(flags)
        return flags

    # Names, nodes and slots

    def name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def tensor(self, stem, shared=False):
        """A new tensor's name: in the block, one per layer unless it is shared."""
        prefix = "blk.{i}." if self.section == "block" and not shared else ""
        return f"{prefix}{self.name(stem)}.weight"

    def node(self, op, *inputs, out=None, **attributes):
        """Add a node, and return the name or names that it writes."""
        node = {"op": op, "in": list(inputs), **attributes, **self._apply, "out": out or self.name(op)}
        may_tag = self.section == "block" and self.has_weight_index and op in TAKES_TENSOR_INDEX
        if may_tag and self.chance(self.tagged_share):
            node["tensor_index"] = "application"
        self.sections[self.section].append(node)
        return node["out"]

    @contextmanager
    def only(self, flags):
        """The nodes added meanwhile run only in the applications whose flag is true."""
        self._apply = {"apply": flags if isinstance(flags, bool) else per_layer(flags)}
        yield
        self._apply = {}

    def linear(self, x, biased=False, out=None):
        bias = self.tensor("bias") if biased else None
        return self.node("linear", x, weight=self.tensor("linear"), bias=bias, out=out)

    def rmsnorm(self, x, **attributes):
        return self.node("rmsnorm", x, weight=self.tensor("norm"), **{"eps": 1e-5} | attributes)

    def split(self, x, sizes, **attributes):
        return self.node("split", x, sizes=sizes, out=[self.name("part") for _ in sizes], **attributes)

    def kv_slot(self, **fields):
        slot = {"name": self.name("kv"), "kind": "kv", "max_len": self.model["ctx"], "dtype": "f32", **fields}
        self.slots.append(slot | {"kv_rows": "active"} if self.routes_depth else slot)
        return slot["name"]

    def recurrent(self, op, *inputs, state=None, **attributes):
        """Add a recurrent node, and a slot for it unless `state` names one."""
        if state is None:
            state = self.name("slot")
            bodies = {declaration(text)[0] for text in attributes.get("init", [])}
            tensors = [
                {"name": name, "shape": list(shape), "init": "body" if name in bodies else 0}
                for name, shape in state_shapes({"op": op, **attributes}).items()
            ]
            self.slots.append(
                {"name": state, "kind": "recurrent", "op": op, "dtype": "f32", "tensors": tensors}
            )
        return self.node(op, *inputs, state=state, **attributes)
