"""Folders that run by a document which names their own tensors."""

import json
import runpy

import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert import to_gguf
from tests.convert.test_peft import with_peft
from tests.support.data import ROOT
from tests.support.models import assert_close
from tests.support.transformers_models import IDS, reference_logits, tiny_model

HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 8}


def node(op, reads, out, **attributes):
    return {"op": op, "in": reads.split(), "out": out, **attributes}


def linear(reads, name, out):
    return node("linear", reads, out, weight=f"model.layers.{{i}}.{name}_proj.weight")


def norm(name):
    return node("rmsnorm", "x", "h", weight=f"model.{name}.weight", eps=1e-6)


BLOCK = [
    norm("layers.{i}.input_layernorm"),
    *(linear("h", f"self_attn.{name}", name) for name in "qkv"),
    node("rope", "q k pos", ["q", "k"], **HEADS, theta=1e4, rope_heads="all", pairing="neox"),
    node("attention", "q k v", "a", state="kv", **HEADS, scale=8**-0.5, causal=True, window=0, sinks=0),
    linear("a", "self_attn.o", "o"),
    node("add", "x o", "x"),
    norm("layers.{i}.post_attention_layernorm"),
    *(linear("h", f"mlp.{name}", name) for name in ("gate", "up")),
    node("expr", "gate up", "g", expr="x * sigmoid(x) * a"),
    linear("g", "mlp.down", "f"),
    node("add", "x f", "x"),
]
SLOT = {"name": "kv", "kind": "kv", **HEADS, "max_len": 64, "window": 0, "sinks": 0}
DOCUMENT = {
    "ir_version": 1,
    "family_hint": "ours",
    "model": {"vocab": 96, "d": 32, "n_layers": 2, "ctx": 64},
    "embed": {"nodes": [node("embedding", "tokens", "x", weight="model.embed_tokens.weight")]},
    "block": {"repeat": 2, "state": [SLOT], "nodes": BLOCK},
    "head": {"nodes": [norm("norm"), node("linear", "h", "logits", weight="lm_head.weight")]},
}


@pytest.mark.parametrize("family", ["ours", "llama", None])
def test_a_document_names_the_tensors_of_a_folder(tmp_path, family):
    (model := tiny_model("llama")).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": family}))
    if family is None:
        config.unlink()
    assert_close(jaxir.load(tmp_path, ir=DOCUMENT, precision="exact").logits(IDS), reference_logits(model))
    file = to_gguf(tmp_path, tmp_path / "ours.gguf", type="f32", ir=DOCUMENT)
    assert_close(jaxir.load(file, precision="exact").logits(IDS), reference_logits(model))
    if family != "llama":
        assert (
            "model.layers.1.mlp.up_proj.weight" in CliRunner().invoke(app, ["inspect", str(tmp_path)]).output
        )


@pytest.mark.slow
def test_a_peft_adapter_goes_by_the_same_names(tmp_path):
    (base := tiny_model("llama")).save_pretrained(tmp_path / "base")
    theirs = with_peft(base, tmp_path / "peft", target_modules="all-linear")
    merged = to_gguf(
        tmp_path / "base", tmp_path / "m.gguf", type="f32", ir=DOCUMENT, adapter=tmp_path / "peft"
    )
    assert_close(jaxir.load(merged, precision="exact").logits(IDS), reference_logits(theirs))


def test_the_reference_of_the_ops_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "op_reference.py"))["page"]()
    assert (ROOT / "docs" / "ops.md").read_text() == page + "\n", "run scripts/op_reference.py > docs/ops.md"
