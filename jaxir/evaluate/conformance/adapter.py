"""The protocol's fourteen methods. Each takes a request's parameters by name."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
import jax
import numpy as np

from jaxir import __version__
from jaxir import text as chat
from jaxir.api.backends import choose_backend
from jaxir.api.load import load
from jaxir.api.session import Session
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.documents import plan_for, read_document
from jaxir.convert.packing import pack_stack
from jaxir.convert.sources import open_checkpoint
from jaxir.engine.cache.snapshot import Snapshot
from jaxir.errors import JaxirError
from jaxir.evaluate.conformance import single_node
from jaxir.ir import Document, canonical, refuse_extensions
from jaxir.ops.formats import FORMATS

Json = dict[str, Any]

METHODS = (
    *("hello", "check", "open", "forward", "truncate", "snapshot", "restore", "close"),
    *("run_node", "run_node_grad", "digest", "dequantize", "render_chat", "parse_reply"),
)
_STATE_REPORTS = ("kv_rows", "kv_positions", "recurrent")


@dataclass
class _Open:
    session: Session
    document: Document
    snapshots: dict[str, Snapshot] = field(default_factory=dict)


class Adapter:
    def __init__(self) -> None:
        self._open: dict[str, _Open] = {}
        self._names = map(str, itertools.count(1))

    def hello(self) -> Json:
        return {
            "engine": "jaxir",
            "version": __version__,
            "backend": jax.default_backend(),
            "exact": False,  # XLA may fuse a product with a sum
            "profiles": ["core", "state", "recurrence", "recursion", "chat", "thirdparty"],
            "methods": list(METHODS),
        }

    def check(self, gguf: str | None = None, ir: str | None = None) -> Json:
        try:
            document = plan_for(open_checkpoint(gguf), ir).document if gguf else read_document(ir or "")
            refuse_extensions(document)
        except JaxirError as error:
            return {"accepted": False, "message": str(error)}
        return {"accepted": True}

    def open(self, gguf: str, ir: str | None = None, evict: bool | None = None) -> Json:
        llm = load(gguf, ir=ir, precision="exact")
        plan = llm.model.plan
        refuse_extensions(plan.document)
        if evict and not any(slot.attributes.get("evict") for slot in plan.document.slots.values()):
            raise JaxirError("evict is true, but the document declares no eviction")
        name = next(self._names)
        self._open[name] = _Open(llm.session(evict=evict is not False), plan.document)
        return {
            "session": name,
            "vocab": plan.vocab,
            "applications": plan.document.layers,
            "state_k": plan.state_tokens,
        }

    def forward(self, session: str, ids: list[int], report: Sequence[str] = ()) -> Json:
        opened = self._find(session, report, ("logits", "depth", *_STATE_REPORTS))
        logits = opened.session.forward(ids, last=None if "logits" in report else 0)
        return _reports(opened, report, logits=logits, depth=opened.session.depths[-len(ids) :])

    def truncate(self, session: str, n: int, report: Sequence[str] = ()) -> Json:
        opened = self._find(session, report)
        opened.session.truncate(n)
        return _reports(opened, report)

    def snapshot(self, session: str, tag: str) -> Json:
        opened = self._find(session)
        opened.snapshots[tag] = opened.session.snapshot()
        return _reports(opened, ())

    def restore(self, session: str, tag: str, report: Sequence[str] = ()) -> Json:
        opened = self._find(session, report)
        if tag not in opened.snapshots:
            raise JaxirError(f"the session has no snapshot {tag!r}")
        opened.session.restore(opened.snapshots[tag])
        return _reports(opened, report)

    def close(self, session: str) -> Json:
        self._find(session)
        del self._open[session]
        return {}

    def run_node(self, node: Json, inputs: Json, weights: Json, state: Json | None = None) -> Json:
        outputs, state = single_node.run(node, inputs, weights, state, choose_backend("exact"))
        return {"outputs": outputs, "state": state}

    def run_node_grad(self, node: Json, inputs: Json, weights: Json, out_grad: np.ndarray) -> Json:
        return {"grads": single_node.gradients(node, inputs, weights, out_grad)}

    def digest(self, text: str, prose: bool = False) -> Json:
        try:
            form = canonical(text, prose=prose)
        except JaxirError as error:
            return {"refused": str(error)}
        return {"sha256": hashlib.sha256(form).hexdigest(), "canonical": form.decode()}

    def dequantize(self, type: str, n: int, bytes: str) -> Json:
        if (name := type.upper()) not in FORMATS:
            raise JaxirError(f"the storage type {type!r} is not supported")
        data = np.frombuffer(bytearray.fromhex(bytes), np.uint8)
        tensor = Tensor((1, n), gguf.GGMLQuantizationType[name], lambda: data)
        if len(data) != tensor.nbytes:
            raise JaxirError(f"{n} values of {name} take {tensor.nbytes} bytes, not {len(data)}")
        stack = pack_stack([tensor], (1, 1, n), tiled=choose_backend("exact").tiled)
        return {"values": jax.jit(lambda stack: stack.matrix(0)[0])(stack)}

    def render_chat(
        self,
        record: Json,
        messages: list[Json],
        generation_prompt: bool,
        thinking: bool | None = None,
        tools: Any = None,
    ) -> Json:
        try:
            return {
                "text": chat.render_chat(
                    chat.Record.from_json(record), messages, generation_prompt, thinking, tools
                )
            }
        except JaxirError as error:
            return {"refused": str(error)}

    def parse_reply(self, tokens: Mapping[str, str], ids: list[int], call_id: int) -> Json:
        reply = chat.parse_reply(ids, call_id, lambda part: "".join(tokens[str(each)] for each in part))
        return {"parsed": reply is not None, **(reply or {})}

    def _find(
        self, session: str, report: Sequence[str] = (), offered: Sequence[str] = _STATE_REPORTS
    ) -> _Open:
        if session not in self._open:
            raise JaxirError(f"there is no open session {session!r}")
        if unknown := [name for name in report if name not in offered]:
            raise JaxirError(f"this method has no report {unknown[0]!r}")
        return self._open[session]


def _reports(opened: _Open, wanted: Sequence[str], **ready: Any) -> Json:
    if "recurrent" in wanted:
        ready["recurrent"] = opened.session.recurrent
    if "kv_positions" in wanted or "kv_rows" in wanted:
        ready["kv_positions"] = held = _kv_positions(opened)
        ready["kv_rows"] = {slot: list(map(len, layers)) for slot, layers in held.items()}
    return {"len": len(opened.session), **{name: ready[name] for name in wanted}}


def _kv_positions(opened: _Open) -> dict[str, list[list[int]]]:
    document, positions = opened.document, opened.session.positions
    layers = [positions] * document.layers
    if depths := opened.session.depths:
        steps = [document.block[0].at(layer)["step"] for layer in range(document.layers)]
        layers = [[position for position in positions if depths[position] > step] for step in steps]
    return {name: layers for name, slot in document.slots.items() if slot.kind == "kv"}
