"""Infers the width of every value, and refuses a misfit at load (IR rules 34 and 37)."""

import math
from collections.abc import Mapping, Sequence

from jaxir.ir import Document, Node, RuleError, parse_recurrence
from jaxir.ir.nodes import refuse_first, routing_faults
from jaxir.trace.plan import Kind

Shape = tuple[int, ...]


def infer(node: Node, reads: Sequence[Kind], shapes: Mapping[str, Shape], document: Document) -> list[Kind]:
    """What a node writes, given what it reads and the shapes of its tensors by role."""
    check = _Checker(node, reads, shapes)
    takes_list = node.op in ("append", "depth_attend")
    for index, (name, kind) in enumerate(zip(node.inputs, reads, strict=True)):
        if bool(kind.entries) != (takes_list and index == 0):
            raise check.misfit(f"{name!r} must be a {'tensor' if kind.entries else 'list'}")
    if node.op in ("list", "append"):
        return [Kind(check.same_inputs(), sum(kind.entries or 1 for kind in reads))]
    return [Kind(width) for width in _widths(node, check, document)]


def _widths(node: Node, check: "_Checker", document: Document) -> list[int]:
    width = check.widths[0]
    match node.op:
        case "embedding":
            rows, width = check.matrix("weight")
            if rows < document.vocab:
                raise check.misfit(f"weight has {rows} rows, fewer than the {document.vocab} tokens")
            if "state_weight" in check.shapes:
                check.matrix("state_weight", columns=width)
        case "pos_embedding":
            check.matrix("weight", columns=width)
        case "linear":
            width, _ = check.matrix("weight", columns=width)
            check.sizes(bias=width)
        case "scale" | "layernorm":
            check.sizes(weight=width, bias=width)
        case "rmsnorm" | "unit_rms":
            if width % (group := node["group"] or width):
                raise check.misfit(f"group {group} does not divide the width {width}")
            check.sizes(weight=group)
        case "split":
            check.inputs(sum(node["sizes"]) * node["groups"])
            return [size * node["groups"] for size in node["sizes"]]
        case "slice":
            if (end := node["start"] + node["size"]) > width:
                raise check.misfit(f"it ends at column {end}, but {node.inputs[0]!r} has the width {width}")
            return [node["size"]]
        case "concat":
            return [sum(check.widths)]
        case "previous_hidden":
            return [document.width]
        case "add" | "mul" | "sub" | "expr":
            check.same_inputs()
        case "depth_attend":
            check.sizes(weight=check.same_inputs())
        case "mul_col":
            check.inputs(width, 1)
        case "rms_row":
            return [1]
        case "rope":
            return check.inputs(node["heads"] * node["head_dim"], node["kv_heads"] * node["head_dim"])
        case "attention":
            check.inputs(node["heads"] * node["head_dim"], *[node["kv_heads"] * node["head_dim"]] * 2)
            check.sizes(sink_logits=node["heads"])
        case "mla_attention":
            heads = node["heads"]
            check.inputs(heads * node["qk_nope"], heads * node["qk_rope"], node["kv_rank"], node["qk_rope"])
            return [heads * node["v_head_dim"]]
        case "moe_ffn":
            experts = node["n_experts"]
            check.matrix("router", rows=experts, columns=width)
            inner, _ = check.matrix("experts.gate", experts, columns=width)
            check.matrix("experts.up", experts, inner, width)
            width, _ = check.matrix("experts.down", experts, columns=inner)
        case "experts":
            width = _experts(node, check)
        case "linear_attention":
            check.inputs(*[node["heads"] * node["head_dim"]] * 3)
        case "ssm_scan":
            check.inputs(node["n"])
            check.sizes(a=width * width, b=width, c=width, d=1)
        case "conv1d_causal":
            check.inputs(node["channels"])
            check.sizes(weight=width * node["kernel"], bias=width)
        case "selective_scan":
            check.inputs(node["channels"], node["channels"], node["d_state"], node["d_state"])
            check.sizes(a=width * node["d_state"], d=width)
        case "recurrence":
            recurrence = parse_recurrence(node)
            check.inputs(*(declared.size for declared in recurrence.inputs), rule="34")
            return [recurrence.readout.target.size]
        case "depth_route":  # with the planner's own inputs and outputs: see depth.py
            check.inputs(document.width)
            return [width, 1, 1]
        case "depth_start":
            return [width, 1, 1]
        case "depth_merge":
            check.inputs(document.width)
    return [width]


def _experts(node: Node, check: "_Checker") -> int:
    width, (count, _) = check.widths[0], check.matrix("router.weight", columns=check.widths[1])
    refuse_first(routing_faults(node, count), node.where)
    if node["gate"] and not node["gated"]:
        raise check.misfit("it has a gate, though gated is false", "10")
    out, inner = check.matrix("down.weight", count)
    rows = inner if node["gate"] or not node["gated"] else 2 * inner
    for part in ("gate", "up") if node["gate"] else ("up",):
        check.matrix(f"{part}.weight", count, rows, width)
        check.sizes(**{f"{part}.bias": count * rows})
    check.sizes(scales=count, selection_bias=count, **{"router.bias": count, "down.bias": count * out})
    return out


class _Checker:
    def __init__(self, node: Node, reads: Sequence[Kind], shapes: Mapping[str, Shape]) -> None:
        self.node = node
        self.widths = [kind.width for kind in reads]
        self.shapes = shapes

    def misfit(self, message: str, rule: str = "37") -> RuleError:
        return RuleError(rule, self.node.where, message)

    def inputs(self, *needed: int, rule: str = "37") -> list[int]:
        """The leading inputs have these widths."""
        for name, width, wanted in zip(self.node.inputs, self.widths, needed, strict=False):
            if width != wanted:
                raise self.misfit(f"in {name!r} has the width {width}, but needs {wanted}", rule)
        return list(needed)

    def same_inputs(self) -> int:
        return self.inputs(*self.widths[:1] * len(self.widths))[0]

    def sizes(self, **needed: int) -> None:
        """Those of these tensors that the node has hold so many elements, in whatever shape."""
        for role, wanted in needed.items():
            if role in self.shapes and math.prod(self.shapes[role]) != wanted:
                raise self.misfit(f"{self._describe(role)}, but needs {wanted} elements")

    def matrix(self, role: str, choices: int = 1, rows: int = 0, columns: int = 0) -> tuple[int, int]:
        """The rows and columns of a matrix, or of each of several. A size of 0 stands for any."""
        actual = as_matrices(self.shapes[role])
        if actual != (choices, rows or actual[1], columns or actual[2]):
            wanted = [choices] * (choices > 1) + [rows or "any", columns or "any"]
            raise self.misfit(f"{self._describe(role)}, but needs [{', '.join(map(str, wanted))}]")
        return actual[1:]

    def _describe(self, role: str) -> str:
        return f"{role} {self.node.tensors[role]!r} has the shape {list(self.shapes[role])}"


def as_matrices(shape: Shape) -> tuple[int, int, int]:
    """Choices, rows and columns. Writers may leave out leading dimensions of size 1."""
    *choices, rows, columns = (1, *shape)
    return math.prod(choices), rows, columns
