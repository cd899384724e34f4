"""What a file holds beside its weights is applied, known to be harmless, or refused."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir import JaxirError, JaxirWarning
from jaxir.api.fingerprints import fingerprints
from jaxir.convert import to_gguf, to_orbax
from jaxir.convert.sources import open_model
from tests.support import models

IDS = [5, 9, 2, 14, 7]
ONE = np.ones(1, np.float32)


def mixtral(experts=3):
    (metadata, tensors), rng = models.llama(layers=1), np.random.default_rng(0)
    for part in ("gate", "up", "down"):
        shape = (experts, *tensors.pop(f"blk.0.ffn_{part}.weight").shape)
        tensors[f"blk.0.ffn_{part}_exps.weight"] = np.float32(rng.normal(size=shape) / 8)
    tensors["blk.0.ffn_gate_inp.weight"] = np.float32(rng.normal(size=(experts, 64)))
    return metadata | {"llama.expert_count": experts, "llama.expert_used_count": 2}, tensors


@pytest.fixture(scope="module", params=[Storage.NVFP4, pytest.param(Storage.Q8_0, marks=pytest.mark.slow)])
def scaled(request, tmp_path_factory):
    """A file with a scale beside each matrix but one, and the same model with the products in F32."""
    (metadata, plain), rng, storage = mixtral(), np.random.default_rng(1), request.param
    names = [name for name, array in plain.items() if array.ndim > 1 and "inp" not in name]
    stored, folder = dict(plain), tmp_path_factory.mktemp("scaled")
    for name in names:
        *experts, rows, columns = shape = plain[name].shape
        if storage == Storage.NVFP4:  # four scales of 8 bits, then 64 codes
            blocks = rng.integers(256, size=(*experts, rows, columns // 64, 36), dtype=np.uint8)
            blocks[..., :4] = rng.integers(48, 64, size=blocks[..., :4].shape)
            stored[name] = blocks.reshape(*shape[:-1], -1)
        else:
            stored[name] = gguf.quantize(plain[name] * 20, storage)
        plain[name] = gguf.dequantize(stored[name], storage)
        if "attn_k" not in name:
            scale = stored[name.replace("weight", "scale")] = np.float32(
                rng.uniform(0.02, 0.08, experts or 1)
            )
            stored[name.replace("weight", "input_scale")] = 7 * scale
            plain[name] *= scale.reshape(*experts, 1, 1)
    path = models.write(folder / "scaled.gguf", metadata, stored, dict.fromkeys(names, storage))
    return path, jaxir.load(models.write(folder / "plain.gguf", metadata, plain), precision="exact")


def assert_same_weights(model, expected):
    np.testing.assert_equal(*(dict(jaxir.read_weights(each)) for each in (model, expected)))


@pytest.mark.parametrize(
    "options", models.quick_and_slow([{}, {"backend": "xla"}, {"mesh": "tensor=2"}], 1), ids=str
)
def test_each_matrix_and_each_expert_stays_packed_and_is_multiplied_by_its_scale(scaled, options):
    path, plain = scaled
    llm = jaxir.load(path, precision="exact", **options)
    models.assert_close(llm.logits(IDS), plain.logits(IDS))
    assert [name for name, stack in llm.model.matrices.items() if not stack.parts[0].format.low_bits] == [
        "blk.{i}.ffn_gate_inp.weight"
    ]
    assert_same_weights(llm.model, plain.model)


@pytest.mark.slow
def test_a_scaled_model_has_the_fingerprint_of_its_products_and_rounds_those_to_bf16(scaled):
    path, plain = scaled
    assert fingerprints(jaxir.load(path).model) == fingerprints(plain.model)
    name, widened = "blk.0.ffn_up_exps.weight", jaxir.load(path, backend="xla", weights="bf16").model
    expected = jaxir.read_weights(plain.model)[name].astype(jnp.bfloat16)
    np.testing.assert_array_equal(jaxir.read_weights(widened)[name], np.float32(expected))


def test_scales_last_through_conversions_and_changes_to_other_weights(scaled, tmp_path):
    path, plain = scaled
    model, new = jaxir.load(path).model, {"blk.0.attn_q.weight": np.ones((64, 64))}
    restored = jaxir.load(to_orbax(model, tmp_path / "orbax")).model
    jax.tree.map(np.testing.assert_array_equal, restored.matrices, model.matrices)
    for saved in (to_gguf(path, tmp_path / "f32.gguf", type="f32"), to_gguf(model, tmp_path / "saved.gguf")):
        assert_same_weights(jaxir.load(saved).model, plain.model)
    assert_same_weights(*(jaxir.replace_weights(each, new, type="f32") for each in (model, plain.model)))


@pytest.mark.parametrize(
    "name",
    [
        "blk.1.attn_q.bias",
        "blk.0.attn_sinks.weight",
        "blk.0.attn_norm.scale",
        "blk.0.ffn_up_exps.scale",
        "rope_factors_long.weight",
        "dense_2.weight",
    ],
)
def test_an_unread_tensor_is_refused_unless_the_graph_was_given(tmp_path, tiny, name):
    metadata, tensors = models.llama()
    path = models.write(tmp_path / "model.gguf", metadata, tensors | {name: ONE})
    for read in (jaxir.load, lambda path: to_gguf(path, tmp_path / "converted.gguf")):
        with pytest.raises(JaxirError, match=f"never reads: {name}"):
            read(path)
    with pytest.warns(JaxirWarning, match=f"never reads: {name}"):
        open_model(path, tiny.model.plan.document.text)


def test_a_scale_of_another_shape_is_refused(tmp_path):
    metadata, tensors = mixtral()
    with pytest.raises(JaxirError, match=r"never reads: blk\.0\.ffn_up_exps\.scale"):
        jaxir.load(models.write(tmp_path / "m.gguf", metadata, tensors | {"blk.0.ffn_up_exps.scale": ONE}))


@pytest.mark.filterwarnings("error::jaxir.JaxirWarning")
def test_drafting_layers_and_other_encoders_are_harmless(tmp_path, tiny):
    metadata, tensors = models.llama()
    metadata |= {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    spare = ["blk.2.nextn.eh_proj.weight", "blk.2.attn_q.scale", "v.blk.0.attn_q.weight", "mm.0.weight"]
    _, plan = open_model(models.write(tmp_path / "m.gguf", metadata, tensors | dict.fromkeys(spare, ONE)))
    assert plan == tiny.model.plan


def test_a_model_whose_tokenizer_is_not_supported_still_ends_on_its_end_token(tmp_path, tiny):
    usual = tiny.generate(IDS, max_tokens=8, ignore_eos=True).tokens
    keys = {"tokenizer.ggml.pre": "martian", "tokenizer.ggml.eos_token_id": int(usual[2])}
    llm = jaxir.load(models.write_llama(tmp_path / "m.gguf", metadata=keys))
    with pytest.warns(JaxirWarning, match="results have no text"):
        result = llm.generate(IDS, max_tokens=8)
    assert (result.finish_reason, list(result.tokens[:2])) == ("stop", list(usual[:2]))


def test_suppressed_tokens_are_never_drawn(tmp_path, tiny):
    options = {"max_tokens": 8, "ignore_eos": True}
    usual = list(tiny.generate(IDS, **options).tokens)
    keys = {"tokenizer.ggml.suppress_tokens": [*usual, -1, 99999]}
    llm = jaxir.load(models.write_llama(tmp_path / "m.gguf", metadata=keys))
    tokens = llm.generate(IDS, **options).tokens
    assert tokens == tiny.generate(IDS, banned_tokens=usual, **options).tokens
    assert not set(tokens) & set(usual)
    assert llm.tokenizer.decode(usual) == tiny.tokenizer.decode(usual)
