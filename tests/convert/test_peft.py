"""Adapters against PEFT: its logits and gradients, and the folders that it writes and reads."""

import json
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxir
from jaxir.convert import to_gguf
from tests.convert import test_architectures as architectures
from tests.convert import test_gemma4_and_gpt_oss as newer
from tests.convert.test_hybrids import tiny_qwen
from tests.support import hybrid_families
from tests.support.adapters import random_adapter
from tests.support.data import hub_folder, reference
from tests.support.models import assert_close, quick_and_slow
from tests.support.transformers_models import IDS, reference_logits, tiny_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LINEAR = {"target_modules": "all-linear"}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FUSED = {"target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS}
PATTERNS = {
    "target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"],
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, "layers.1.self_attn.q_proj": 6},
    "alpha_pattern": {r"layers\.0\..*down_proj": 1},
}
GRANITE_4 = ("q_proj", "in_proj", "input_linear", "output_linear")
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}  # half the width


def tiny(model_type, **settings):
    return lambda: tiny_model(model_type, **settings)


def listed(table, name):
    return tiny(table.MODELS[name][0], **table.MODELS[name][1])


def hybrid(name, *targets, **settings):
    return lambda: hybrid_families.tiny(name), (
        ({"target_modules": targets} if targets else LINEAR) | settings
    )


CASES = {
    "experts": (tiny("qwen3_moe", **MOE), FUSED | {"alpha_pattern": {"down_proj": 3}}),
    "patterns": (tiny("llama", tie_word_embeddings=True), PATTERNS),
    "qwen3.5": (lambda: tiny_qwen("qwen3_5"), LINEAR),
    "one-layer": (tiny("llama"), {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}),
    "mica": (tiny("llama"), LINEAR | {"init_lora_weights": "mica"}),
    "router": (tiny("mixtral", num_local_experts=4), {"target_modules": ["gate", "w2"]}),
    "qwen2moe": (tiny("qwen2_moe", shared_expert_intermediate_size=24, **MOE), LINEAR),
    "qwen3.5-experts": (lambda: tiny_qwen("qwen3_5_moe"), FUSED),
    "gpt2": (listed(architectures, "gpt2"), LINEAR),
    "gptneox": (listed(architectures, "gptneox-parallel"), LINEAR),
    "phi3": (listed(architectures, "phi3"), LINEAR),
    "gemma3": (listed(architectures, "gemma3-linear"), LINEAR),
    "mamba": (listed(architectures, "mamba"), {"target_modules": ["in_proj", "x_proj"]}),
    "deepseek": (listed(architectures, "deepseek-v3"), LINEAR),
    **{name: (listed(architectures, name), LINEAR) for name in ("glm4", "glm4moe", "ministral3", "smollm3")},
    "gemma4": (listed(newer, "gemma4-shared-keys-own-embeddings"), LINEAR),
    "gemma4-experts": (listed(newer, "gemma4-experts-keys-as-values"), FUSED),
    "gpt-oss": (listed(newer, "gpt-oss"), FUSED),
    "granite": hybrid("granite"),
    "granite-4-attention": hybrid("granite-4-attention-only"),
    "granite-4": hybrid("granite-hybrid-groups", *GRANITE_4),
    "granite-4-experts": hybrid("granite-hybrid-moe", *GRANITE_4, target_parameters=EXPERTS),
    "nemotron": hybrid(
        "nemotron-mixed-biased", "k_proj", "in_proj", "up_proj", "fc2_latent_proj", "embeddings"
    ),
    "lfm2": hybrid("lfm2-moe", "in_proj", "out_proj", "q_proj", "w1", "w2", target_parameters=EXPERTS),
    "qwen3next": hybrid("qwen3next", "in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"),
}


def with_peft(model, folder, size=0.1, **settings):
    """The transformers model under a LoRA with random factors, which is saved in `folder`."""
    torch, peft = reference("torch"), reference("peft")
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6} | settings)
        adapted, generator = peft.get_peft_model(model, config).eval(), torch.Generator().manual_seed(1)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data = size * torch.randn(weight.shape, generator=generator)
        adapted.save_pretrained(folder)
    return adapted


def exact(source, **options):
    return jaxir.load(source, precision="exact", ctx=64, cache_bytes=2**23, **options)


def logits_of(model, adapter=None):
    return jax.jit(jaxir.apply)(model, jnp.array([IDS]), adapter=adapter)[0]


def loaded_by_peft(model, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = reference("peft").PeftModel.from_pretrained(model, folder)
    assert not [each for each in caught if "missing adapter keys" in str(each.message)]
    return adapted


def prepared(case, folder):
    """Our model, from a GGUF file so that no config.json helps; PEFT's; and its adapter as we read it."""
    build, settings = CASES[case]
    (base := build()).save_pretrained(folder / "base")
    with warnings.catch_warnings(action="ignore"):
        model = exact(to_gguf(folder / "base", folder / "base.gguf", type="f32")).model
    theirs = with_peft(base, folder / "peft", **settings)
    return model, theirs, jaxir.load_adapter(folder / "peft", model)


@pytest.mark.parametrize("case", quick_and_slow(CASES, 2))
def test_logits_are_pefts_in_both_directions(tmp_path, case):
    model, theirs, adapter = prepared(case, tmp_path)
    expected = reference_logits(theirs)
    assert np.abs(expected - reference_logits(CASES[case][0]())).max() > 0.01
    print(f"{case}: logits within {(error := np.abs(logits_of(model, adapter) - expected).max()):.1e}")
    assert error < 1e-4

    jaxir.save_adapter(adapter, model, tmp_path / "saved")
    assert_close(reference_logits(loaded_by_peft(CASES[case][0](), tmp_path / "saved")), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["experts", "qwen2moe", "gpt-oss", "deepseek", "granite-4-attention", "qwen3next"]
)
def test_peft_runs_an_adapter_that_began_here(tmp_path, case):
    """Unlike PEFT's, it has separate factors for the experts' gates, and for each head's keys."""
    model, _, _ = prepared(case, tmp_path)
    jaxir.save_adapter(adapter := random_adapter(model, targets=None), model, tmp_path / "saved")
    theirs = reference_logits(loaded_by_peft(CASES[case][0](), tmp_path / "saved"))
    assert_close(logits_of(model, adapter), theirs, 1e-4)


def gradient_error(model, theirs, adapter, folder):
    """The largest difference in any factor's gradient, as a share of that gradient's largest value."""
    torch, ids = reference("torch"), jnp.array([IDS])
    theirs(torch.tensor([IDS]), labels=torch.tensor([IDS]), use_cache=False).loss.backward()
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data = weight.grad
    theirs.save_pretrained(folder)
    expected = jaxir.load_adapter(folder, model)

    def loss(adapter, model):
        return -jaxir.apply(model, ids[:, :-1], adapter=adapter, targets=ids[:, 1:]).mean()

    got = jax.jit(jax.grad(loss))(adapter, model)
    if (gate := "blk.{i}.ffn_gate_exps.weight") in got:  # in PEFT it shares its first factor with `up`
        both = got[gate].a + got[up := gate.replace("gate", "up")].a
        got |= {key: type(got[key])(both, got[key].b, got[key].scale) for key in (gate, up)}
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), got, expected)
    return max(jax.tree.leaves(errors))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["experts", "qwen3.5"])
def test_gradients_are_torchs(tmp_path, case):
    error = gradient_error(*prepared(case, tmp_path), tmp_path / "gradient")
    print(f"{case}: gradients within {error:.1e}")
    assert error < 1e-3


@pytest.mark.slow
def test_smollm2_has_pefts_logits_and_gradients(tmp_path):
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    base = reference("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    theirs, model = with_peft(base, tmp_path / "peft", size=0.02, r=8, **LINEAR), exact(folder).model
    adapter = jaxir.load_adapter(tmp_path / "peft", model)
    logits = np.abs(logits_of(model, adapter) - reference_logits(theirs)).max()
    gradients = gradient_error(model, theirs, adapter, tmp_path / "gradient")
    print(f"logits within {logits:.1e}, gradients within {gradients:.1e}")
    assert logits < 1e-4
    assert gradients < 1e-3


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    model, theirs, _ = prepared("experts", folder)
    return folder, model, reference_logits(theirs)


def edited(folder, copy, tensors=lambda each: each, **settings):
    shutil.copytree(folder / "peft", copy)
    (copy / CONFIG).write_text(json.dumps(json.loads((copy / CONFIG).read_text()) | settings))
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors(load_file(copy / WEIGHTS)).items()}, copy / WEIGHTS
    )
    return copy


def by_expert(name, tensors):
    """A pair of fused factors, as [experts, rank, size]."""
    a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
    return a.reshape(4, -1, a.shape[1]), b.reshape(len(b), -1, 4).T


def as_separate_experts(tensors):
    for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        parts = ("gate", "up") if "base_layer" in name else ("down",)
        for number, (a, b) in enumerate(zip(*by_expert(name, tensors), strict=True)):
            for part, rows in zip(parts, np.split(b.T, len(parts)), strict=True):
                module = f"{name.partition('experts')[0]}experts.{number}.{part}_proj"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": rows}
    return tensors


def as_before_0_19(tensors):
    for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        b, a = by_expert(name, tensors)
        tensors |= {name: a.reshape(16, -1), name.replace("lora_A", "lora_B"): b.T.reshape(-1, 16)}
    return tensors


def within_a_multimodal_model(tensors):
    tower = {f"base_model.model.model.visual.qkv.lora_{each}.weight": np.ones((4, 4)) for each in "AB"}
    return tower | {
        name.replace(".layers.", ".language_model.layers."): each for name, each in tensors.items()
    }


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (as_separate_experts, {}),
        (as_before_0_19, {"peft_version": "0.18.1"}),
        (within_a_multimodal_model, {}),
    ],
)
def test_other_layouts_of_one_adapter(experts, tmp_path, change, settings):
    folder, model, expected = experts
    adapter = jaxir.load_adapter(edited(folder, tmp_path / "other", change, **settings), model)
    assert_close(logits_of(model, adapter), expected, 1e-4)


def test_merging_and_a_folder_that_holds_both(experts, tmp_path):
    folder, _, expected = experts
    shutil.copytree(
        folder / "peft", both := shutil.copytree(folder / "base", tmp_path / "both"), dirs_exist_ok=True
    )
    merged = to_gguf(folder / "base.gguf", tmp_path / "merged.gguf", type="f32", adapter=folder / "peft")
    for source in (merged, both, to_gguf(both, tmp_path / "both.gguf", type="f32")):
        assert_close(logits_of(exact(source).model), expected, 1e-4)


def adding(name, *shape):
    return lambda tensors: tensors | {f"base_model.model.{name}": np.ones(shape, np.float32)}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"lora_alpha": "many"}, "lora_alpha .* must be a number"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"tensors": adding("model.norm.weight", 32)}, "model.norm.weight is no factor"),
        ({"tensors": adding("lm_head.lora_A.weight", 4, 32)}, "lm_head.lora_A.weight lacks its other factor"),
        ({"tensors": adding("lm_head.base_layer.weight", 96, 32)}, "a lm_head of its own"),
        ({"tensors": renaming("1.self_attn", "2.self_attn")}, "another model.*no matrix .*layers.2"),
        ({"tensors": renaming("q_proj", "k_proj")}, "attn_k.weight is 32 x 32, and this one's is 16 x 32"),
        ({"tensors": lambda all: {name: each * np.nan for name, each in all.items()}}, "NaN"),
        ({"tensors": lambda _: {}}, "changes none"),
    ],
)
def test_what_would_not_be_applied_is_refused(experts, tmp_path, change, message):
    folder, model, _ = experts
    with pytest.raises(jaxir.JaxirError, match=f"the adapter .*bad: .*{message}"):
        jaxir.load_adapter(edited(folder, tmp_path / "bad", **change), model)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["patterns", "qwen3.5", "deepseek"])
def test_merged_and_served_it_is_pefts_too(tmp_path, case):
    """A tied head is parted from the embedding, and a recurrent state is cached for each adapter."""
    expected = reference_logits(prepared(case, tmp_path)[1])
    merged = to_gguf(tmp_path / "base", tmp_path / "merged.gguf", type="f32", adapter=tmp_path / "peft")
    assert_close(exact(merged).logits(IDS), expected, 1e-4)
    llm = exact(tmp_path / "base", adapters={"one": tmp_path / "peft"})
    llm.generate(IDS, max_tokens=1)
    (first,) = llm.generate(IDS, max_tokens=1, logprobs=0, adapter="one").logprobs
    assert first.logprob == pytest.approx(float(jax.nn.log_softmax(expected[-1]).max()), abs=1e-4)
