"""Prints docs/ops.md, the reference of every op's attributes, from the tables that check a document."""

import json
from collections.abc import Mapping

from jaxir.ir.fields import Field
from jaxir.ir.signatures import OPS, SLOTS, SOME, Signature

INTRODUCTION = """\
# The ops' attributes

What a node of a [document](ir.md) may hold. The specification says what each op computes, and
[ir.md](ir.md#extensions) what jaxir adds. `python scripts/op_reference.py > docs/ops.md` writes this page
from `jaxir/ir/signatures.py`.

Every node has `op`, a list `in`, and `out`. All but `depth_route` take `apply`, which is true by default.
"A tensor" is a tensor's name, in which `{i}` is the layer. In the block, an attribute marked "per layer" may
be `{"per_layer": [...]}`. A member marked `?` may be left out."""


def page() -> str:
    ops = [_op(name, signature) for name, signature in OPS.items()]
    slots = [
        f"## The slot `{kind}`\n\nIn `block.state`, with a `name` and this `kind`.\n\n{_table(fields)}"
        for kind, fields in SLOTS.items()
    ]
    return "\n\n".join([INTRODUCTION, *ops, *slots])


def _op(name: str, signature: Signature) -> str:
    writes = "one" if signature.writes is None else f"a list of {_count(signature.writes)}"
    state = f" `state` names a `{signature.slot}` slot." if signature.slot else ""
    text = f"## `{name}`\n\nReads {_count(signature.reads)}, and writes {writes}.{state}"
    return f"{text}\n\n{_table(signature.attributes)}" if signature.attributes else text


def _count(allowed: range) -> str:
    if allowed == SOME:
        return "1 or more"
    return str(allowed[0]) if len(allowed) == 1 else f"{allowed[0]} to {allowed[-1]}"


def _table(fields: Mapping[str, Field]) -> str:
    rows = [
        f"| `{name}` | {field.expected}{'; per layer' * field.per_layer} | {_default(field)} |"
        for name, field in fields.items()
    ]
    return "\n".join(["| Attribute | Value | Default |", "|---|---|---|", *rows])


def _default(field: Field) -> str:
    if field.required:
        return "Required"
    if isinstance(field.default, float):
        return f"{field.default:g}"
    return json.dumps(field.default) if isinstance(field.default, str | int) else "None"


if __name__ == "__main__":
    print(page())
