"""The logits that MTP layers give inside the engine's loop, against transformers' MtpModel."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxir
from jaxir.convert import to_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.engine.device import programs
from jaxir.engine.device.draft_model import DraftPass
from jaxir.ops.tree import path_to, pick
from tests.convert.test_architectures import DEEPSEEK_V3, GLM_MOE, tokenizers  # noqa: F401
from tests.convert.test_hybrids import tiny_qwen
from tests.support import hub, hybrid_families, models
from tests.support.data import reference
from tests.support.hybrid_families import A, M
from tests.support.transformers_models import IDS, llama_cpp_convert, tiny_model

pytestmark = pytest.mark.filterwarnings("error::jaxir.errors.JaxirWarning")  # no tensor may go unread

FAMILIES = {
    "deepseek_v3": lambda **more: tiny_model("deepseek_v3", **DEEPSEEK_V3 | more),
    "glm4_moe": lambda **more: tiny_model("glm4_moe", **GLM_MOE | more),
    "qwen3_5": lambda **more: tiny_qwen("qwen3_5", **more),
    "qwen3_5_moe": lambda **more: tiny_qwen("qwen3_5_moe", tie_word_embeddings=True, **more),
    # MtpModel takes its kind of norm from the last layer, which must therefore attend.
    "qwen3_next": lambda **more: hybrid_families.tiny("qwen3next", layer_types=[M, M, A], **more),
}
QWEN_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
}


def save_with_mtp(model, folder):
    """Under the names of the published checkpoints. Gives the layer."""
    from transformers.modeling_layers import MtpModel

    is_qwen, config = "qwen" in model.config.model_type, model.config
    model.save_pretrained(folder)
    if is_qwen:
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    drafter = MtpModel(model, 1).eval()
    rng = np.random.default_rng(1)
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, weight in drafter.layers[0].state_dict().items():
        noise, one = rng.normal(size=weight.shape), not is_qwen  # whose norms add 1 themselves
        weight.numpy()[:] = noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else one + 0.2 * noise
        for part, values in _experts_apart(name, weight.numpy()).items():
            module, _, rest = part.partition(".")
            if is_qwen:
                start = f"mtp.{QWEN_NAMES.get(module, 'layers.0')}."
            else:
                own = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(module, f"{module}.")
                start = f"model.layers.{config.num_hidden_layers}.{own}"
            stored[start + rest] = np.ascontiguousarray(values)
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return drafter


def _experts_apart(name, values):
    if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        return {name: values}
    parts = found[2].split("_")
    return {
        f"{found[1]}.{number}.{part}_proj.weight": matrix
        for number, expert in enumerate(values)
        for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True)
    }


def expected_logits(model, drafter, ids, drafted):
    """After `ids`, which the model has seen, and then these drafted tokens."""
    torch = reference("torch")
    with torch.no_grad():
        hidden = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafted) + 1):
            tokens = torch.tensor([ids[1:] + drafted[:count]])
            positions = torch.arange(tokens.shape[1])[None] + 1
            own = drafter.forward_layer(0, hidden, positions, None, input_ids=tokens)[:, -1:]
            hidden = torch.cat([hidden, own], 1)
        return drafter.shared_head(own)[0, 0].numpy()


@pytest.fixture
def offered(monkeypatch):
    """The sequence's length, the path from the root and the logits of each node that gets children."""
    seen, children = [], DraftPass._children

    def spy(self, logits, tree, node, *rest):
        path = path_to(tree, node[:, None])[:, 0]
        jax.debug.callback(record, self.target.length + 1, path, pick(tree.tokens, path), logits)
        return children(self, logits, tree, node, *rest)

    def record(length, path, tokens, logits):
        seen.append((int(length[0]), np.asarray(tokens)[np.asarray(path) >= 0].tolist(), np.array(logits)[0]))

    monkeypatch.setattr(DraftPass, "_children", spy)
    monkeypatch.setattr(programs, "_native_burst", jax.jit(lambda *operands: programs._burst(*operands)))
    return seen


def check_drafts(source, model, drafter, offered):
    llm = jaxir.load(source, precision="exact", draft="mtp", draft_policy="fixed:width=2,depth=3,nodes=7")
    out = llm.generate(IDS, max_tokens=20, allowed_tokens=[3, 4, 5, 6])
    assert 0 < out.usage.accepted < out.usage.drafted
    assert {len(path) for _, path, _ in offered} == {1, 2, 3}
    for length, path, logits in offered:
        expected = expected_logits(model, drafter, (IDS + out.tokens)[:length], path[1:])
        # Most nodes are within 1e-5. At the worst, f32 takes the two 9e-5 and 4e-5 from transformers in f64.
        np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", models.quick_and_slow(FAMILIES, 1))
def test_every_drafted_node_has_the_logits_of_transformers(family, offered, tmp_path):
    model = FAMILIES[family]()
    check_drafts(tmp_path, model, save_with_mtp(model, tmp_path), offered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "apart"),
    [
        ("deepseek_v3", False),
        ("glm4_moe", True),
        ("qwen3_5", False),
        ("qwen3_5_moe", True),
        ("qwen3_next", False),
    ],
)
def test_so_it_has_from_llama_cpps_files(family, apart, offered, tokenizers, tmp_path):  # noqa: F811
    model, folder = FAMILIES[family](vocab_size=50264), shutil.copytree(tokenizers, tmp_path / "model")
    drafter = save_with_mtp(model, folder)
    ours = to_gguf(folder, tmp_path / "ours.gguf", type="f32")
    config = json.loads((folder / "config.json").read_text())
    if family == "deepseek_v3":  # the converter keeps the layer only for GLM's models of this architecture
        config["architectures"] = ["Glm4MoeLiteForCausalLM"]
    elif "qwen" in family:  # transformers then leaves the tokenizer as it is, and the converter knows it
        config |= {"model_type": "unknown", "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    path = llama_cpp_convert(folder, tmp_path / "model.gguf", options=["--no-mtp"] * apart)
    if apart:
        llama_cpp_convert(folder, tmp_path / "mtp-model.gguf", options=["--mtp"])
    check_drafts(path, model, drafter, offered)
    if not apart:
        np.testing.assert_equal(stored_layer(ours), stored_layer(path))


def stored_layer(path):
    """A file's count of MTP layers, and the tensors of its last block."""
    file = open_checkpoint(path)
    blocks, drafting = (
        file.metadata[f"{file.metadata['general.architecture']}.{key}"]
        for key in ("block_count", "nextn_predict_layers")
    )
    return drafting, {n: t.values() for n, t in file.tensors.items() if n.startswith(f"blk.{blocks - 1}.")}


def test_a_layer_with_its_own_embedding_and_head_uses_those(tmp_path):
    save_with_mtp(FAMILIES["glm4_moe"](), tmp_path)
    with models.damaged(tmp_path) as tensors:
        own = {
            "embed_tokens": -tensors["model.embed_tokens.weight"],
            "shared_head.head": -tensors["lm_head.weight"],
        }
        tensors |= {f"model.layers.3.{name}.weight": values for name, values in own.items()}
    read = jaxir.read_weights(jaxir.load(tmp_path, draft="mtp")._engine.draft.model)
    assert not {"token_embd.weight", "output.weight"} & read.keys()
    for name, values in own.items():
        np.testing.assert_array_equal(read[f"blk.0.nextn.{name.replace('.', '_')}.weight"], values)


def test_a_hub_model_keeps_the_layer_when_it_is_converted(tmp_path, monkeypatch):
    save_with_mtp(FAMILIES["qwen3_5"](), tmp_path / "model")
    with hub.serving(tmp_path / "cache", monkeypatch) as server:
        server.publish(tmp_path / "model")
        tensors = open_checkpoint(f"{hub.REPOSITORY}:Q8_0").tensors
        assert jaxir.load(f"{hub.REPOSITORY}:Q8_0", draft="mtp")._engine.draft.model.plan.reads_hidden
    types = [
        tensors[f"blk.4.{name}.weight"].storage.name for name in ("nextn.eh_proj", "attn_q", "nextn.enorm")
    ]
    assert types == ["Q8_0", "Q8_0", "F32"]
