"""Granite, Nemotron-H, LFM2 and Qwen3-Next against transformers and llama.cpp."""

import json
import re
import shutil
import warnings
from dataclasses import replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.gguf_writer import to_gguf, write_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.errors import JaxirError
from tests.convert.test_architectures import tokenizers  # noqa: F401
from tests.convert.test_hybrids import assert_logits, assert_same_model, edit_config, load
from tests.support.data import reference
from tests.support.hybrid_families import CONVERTED, MODELS, A, M, lowered_step, saved, tiny
from tests.support.models import assert_close, damaged, quick_and_slow
from tests.support.transformers_models import IDS, llama_cpp_convert, reference_logits
from tests.support.trees import check_tree

pytestmark = pytest.mark.filterwarnings("error::jaxir.errors.JaxirWarning")  # no tensor may go unread

FAMILIES = list(MODELS)[:4]
OTHERWISE = {
    "granite-hybrid-moe": {
        **dict.fromkeys(("attention_multiplier", "embedding_multiplier", "residual_multiplier"), 1.0),
        "logits_scaling": 1.0,
        "position_embedding_type": "rope",
        "num_experts_per_tok": 6,
    },
    "granite-hybrid-rope": {"position_embedding_type": "nope"},
    "nemotron-latent-moe": {
        "topk_group": 4,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "layer_norm_epsilon": 1e-5,
    },
    "lfm2-moe-raw-scaled": {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "norm_eps": 1e-5},
    "qwen3next": {"norm_topk_prob": False, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
}


def quietly_to_gguf(source, path, type="f32"):
    with warnings.catch_warnings(action="ignore"):
        return to_gguf(source, path, type=type)


@pytest.mark.parametrize("name", quick_and_slow(MODELS, 2))
def test_safetensors_give_the_logits_of_transformers(name, tmp_path):
    expected = reference_logits(saved(name, tmp_path))
    assert_logits(load(tmp_path), expected)


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_a_model_is_the_same(name, tmp_path):
    """As published, as transformers holds it in memory, and as we write it."""
    saved(name, published := tmp_path / "published").save_pretrained(tmp_path, save_original_format=False)
    assert_same_model(tmp_path, published)
    assert_same_model(quietly_to_gguf(published, tmp_path / "model.gguf"), published)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERWISE)
def test_every_setting_and_tensor_binds(name):
    expected = reference_logits(model := tiny(name))

    def moves(logits):
        return np.abs(logits - expected).max() > 1e-3

    for setting, value in OTHERWISE[name].items():
        assert moves(reference_logits(tiny(name, **{setting: value}))), setting
    for tensor, weight in model.state_dict().items():
        own = weight.clone()
        weight.zero_()
        assert moves(reference_logits(model)), tensor
        weight.copy_(own)


def test_the_scan_remembers_the_first_token():
    model = tiny("granite-wide-mamba-only")
    assert (
        np.abs(reference_logits(model, [0, *IDS])[-1] - reference_logits(model, [1, *IDS])[-1]).max() > 1e-3
    )


def as_its_authors_write(config):
    """llama.cpp's converter knows only the published forms of some settings."""
    kinds = {M: "mamba", A: "attention"}
    if config["model_type"] == "granitemoehybrid":
        return config | {"layer_types": [kinds[kind] for kind in config["layer_types"]]}
    if config["model_type"] != "nemotron_h":
        return config
    letters = "".join({M: "M", A: "*", "mlp": "-", "moe": "E"}[each] for each in config["layers_block_type"])
    dropped = {"layers_block_type", *(() if "E" in letters else ("num_experts_per_tok", "n_routed_experts"))}
    kept = {name: value for name, value in config.items() if name not in dropped}
    head = {"mamba_d_head": config["mamba_head_dim"]}  # else it insists on a width that 64 divides
    return kept | head | {"hybrid_override_pattern": letters, "num_hidden_layers": len(letters)}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_llama_cpps_files_give_the_logits_of_transformers(name, tokenizers, tmp_path):  # noqa: F811
    model = saved(name, folder := shutil.copytree(tokenizers, tmp_path / "model"), vocab_size=50264)
    (folder / "tokenizer.model").unlink()
    config = folder / "config.json"
    config.write_text(json.dumps(as_its_authors_write(json.loads(config.read_text()))))
    written = llama_cpp_convert(folder, tmp_path / "model.gguf", options=["--no-mtp"] * (name == "qwen3next"))
    assert_logits(load(written), reference_logits(model))

    ours, theirs = open_checkpoint(folder), open_checkpoint(written)
    assert ours.shapes == theirs.shapes
    for tensor in theirs.tensors:
        np.testing.assert_allclose(ours.tensors[tensor].values(), theirs.tensors[tensor].values(), rtol=1e-6)


@pytest.mark.parametrize("storage", [Storage.F32, Storage.Q8_0])
def test_the_first_files_of_qwen3_next_are_the_same_model(storage, tmp_path):
    """They have transformers' in_proj_qkvz as ssm_in."""
    weights, file = saved("qwen3next", tmp_path).state_dict(), open_checkpoint(tmp_path)
    old = {
        name: t for name, t in file.tensors.items() if ".attn_qkv." not in name and ".attn_gate." not in name
    }
    for layer in 0, 2:
        joined = weights[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        old[f"blk.{layer}.ssm_in.weight"] = Tensor.of(joined.numpy())
    for path, tensors in (tmp_path / "old.gguf", old), (tmp_path / "new.gguf", file.tensors):
        for name in tensors.keys() - (old.keys() & file.tensors.keys()):
            blocks = gguf.quantize(tensors[name].values(), storage).view(np.uint8)
            tensors = {**tensors, name: Tensor(tensors[name].shape, storage, blocks.copy)}
        write_gguf(path, file.metadata, tensors)
    assert_same_model(tmp_path / "old.gguf", tmp_path / "new.gguf")

    write_gguf(tmp_path / "bad.gguf", file.metadata, old | {"blk.0.ssm_in.weight": Tensor.of(np.eye(32))})
    with pytest.raises(JaxirError, match=r"ssm_in.weight of the shape \[32, 32\]"):
        load(tmp_path / "bad.gguf")


def test_nemotrons_layers_that_draft_tokens_are_left_out(tmp_path):
    saved("nemotron-latent-moe", tmp_path)
    before = open_checkpoint(tmp_path).shapes
    with damaged(tmp_path) as tensors:
        tensors["mtp.layers.0.enorm.weight"] = np.ones(32, np.float32)
    assert open_checkpoint(tmp_path).shapes == before


def test_mamba_2_runs_on_the_delta_rules_kernel(tmp_path):
    """It gets nothing to erase by, a decay for each of six heads, and a key for each of two groups."""
    saved("nemotron", tmp_path, hybrid_override_pattern="M")
    [call] = [line for line in lowered_step(load(tmp_path).model).splitlines() if "delta_rule" in line]
    assert re.findall(r"tensor<(\w+)xf32>", call)[1:5] == ["1x6x10", "1x6x1", "1x2x8", "1x2x8"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_batches_sessions_and_speculation_give_plain_decodings_tokens(name, tmp_path):
    saved(name, tmp_path)
    llm, prompts, options = load(tmp_path), [IDS[:5] * 3, IDS[5:12], IDS], {"max_tokens": 8, "min_tokens": 8}
    alone = [llm.generate(prompt, **options).tokens for prompt in prompts]
    assert [each.tokens for each in load(tmp_path).generate_batch(prompts, **options)] == alone

    def half_right(ids):
        done = len(ids) - len(IDS)
        return [*alone[-1][done : done + 2], 0, 0]

    drafted = llm.generate(IDS, draft=half_right, draft_policy="fixed:nodes=4", **options)
    assert drafted.tokens == alone[-1]
    check_tree(llm.model)

    (session := llm.session()).forward(IDS[:10])
    session.save(tmp_path / "session")
    np.testing.assert_array_equal(
        llm.session().load(tmp_path / "session").forward(IDS[10:]), llm.logits(IDS)[10:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_are_torchs(name, tmp_path):
    """By every vector and filter that the converter only renames."""
    torch, theirs, ids = reference("torch"), saved(name, tmp_path / "weights"), jnp.array([IDS])
    model = load(tmp_path / "weights").model
    logits = theirs(torch.tensor([IDS[:-1]]), use_cache=False).logits[0]
    torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[1:])).backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")
    expected = open_checkpoint(tmp_path / "gradients").tensors

    def loss(arrays):
        return -jaxir.apply(replace(model, arrays=arrays), ids[:, :-1], targets=ids[:, 1:]).mean()

    changed = ("ssm_a", "exp_probs_b.bias", *["norm.weight"] * (name == "qwen3next"))
    for stack, got in jax.jit(jax.grad(loss))(model.arrays).items():
        if not stack.endswith(changed):
            wanted = np.stack([expected[each].values().ravel() for each in model.plan.stacks[stack].tensors])
            assert_close(got, wanted, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nemotron-latent-moe", "qwen3next"])
def test_plain_xla_gives_the_same_logits(name, tmp_path):
    expected = reference_logits(saved(name, tmp_path))
    llm = jaxir.load(tmp_path, backend="xla", precision="exact", ctx=64)
    np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("granite", {"attention_multiplier": 0}, "attention_multiplier is 0"),
        ("granite-hybrid-moe", {"time_step_limit": [0.1, 2]}, "time_step_limit"),
        ("granite-hybrid-moe", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite-hybrid-moe", {"layer_types": [M, "sliding_attention", M]}, "'sliding_attention'"),
        ("granite-hybrid-moe", {"layer_types": [M, A]}, "has 2 names"),
        ("granite-hybrid-moe", {"layer_types": None, "num_hidden_layers": 2**30}, "the limit is"),
        ("granite-hybrid-moe", {"mamba_n_heads": 5}, "5 heads in 1 groups"),
        ("granite-hybrid-moe", {"mamba_n_groups": 3}, "does not fit"),
        ("nemotron", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron", {"sliding_window": 8}, "sliding_window"),
        ("nemotron", {"layers_block_type": None, "hybrid_override_pattern": "M-X"}, "'X'"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2", {"block_ffn_dim_multiplier": float("inf")}, "block_ffn_dim_multiplier"),
        ("qwen3next", {"linear_key_head_dim": 2**30}, "does not fit"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, settings, message, tmp_path):
    saved(name, tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(JaxirError, match=message):
        load(tmp_path)
