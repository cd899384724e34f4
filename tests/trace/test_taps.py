"""Captures and edits, against transformers and against plain calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxir
from jaxir.trace.sites import sites
from tests.convert.test_gemma4_and_gpt_oss import saved
from tests.reference import documents, published
from tests.support import models
from tests.support.compilations import compilations
from tests.support.data import reference
from tests.support.models import assert_close
from tests.support.transformers_models import IDS, tiny_model

TOKENS = np.int32([IDS, IDS[::-1]])
VECTOR = np.random.default_rng(0).normal(size=32).astype(np.float32)


def steer(x):
    return x + VECTOR[None, None]


def load(folder):
    return jaxir.load(folder, precision="exact", ctx=64).model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    theirs, folder = tiny_model("llama", num_hidden_layers=3), tmp_path_factory.mktemp("llama")
    theirs.save_pretrained(folder)
    return load(folder), theirs.requires_grad_(False)


def assert_same_inside(model, theirs):
    expected = theirs(reference("torch").tensor(TOKENS), output_hidden_states=True, output_attentions=True)
    _, seen = jaxir.apply(model, TOKENS, capture=["embed.x", "block.*.x", "head.h", "*.attention_weights"])
    layers = range(len(expected.attentions))
    names = ["embed.x", *(f"block.{i}.x" for i in layers[:-1]), "head.h"]
    for name, state in zip(names, expected.hidden_states, strict=True):
        assert_close(seen[name], state.detach())
    for i in layers:
        assert_close(seen[f"block.{i}.attention_weights"], expected.attentions[i].detach())


def test_captures_are_transformers_hidden_states_and_attentions(llama):
    assert_same_inside(*llama)


@pytest.mark.slow
def test_also_with_windows_and_sinks(tmp_path):
    theirs = saved(
        "gpt-oss", tmp_path, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    assert_same_inside(load(tmp_path), theirs)


def test_edits_do_what_torchs_hooks_do_in_apply_and_in_forward(llama):
    """A steering vector after one layer, and a head's weights set to zero in all."""
    (model, theirs), torch = llama, reference("torch")
    layers, kept = theirs.model.layers, torch.arange(32) // 8 != 2
    hooks = [layers[1].register_forward_hook(lambda _, __, x: x + torch.tensor(VECTOR))]
    hooks += [each.self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * kept) for each in layers]
    expected = theirs(torch.tensor(TOKENS)).logits
    for hook in hooks:
        hook.remove()

    edit = {"block.1.x": steer, "block.*.attention_weights": lambda w: w.at[:, 2].set(0)}
    logits, seen = jaxir.apply(model, TOKENS, edit=edit, capture="block.2.attention_weights")
    assert_close(logits, expected)
    assert not seen["block.2.attention_weights"][:, 2].any()
    state = jaxir.init_state(model, 2, 40)
    for part in (slice(12), slice(12, 24)):
        logits, state = jaxir.forward(model, state, TOKENS[:, part], edit=edit)
        assert_close(logits, expected[:, part])


def test_an_edit_sees_what_it_closes_over_now_and_new_arrays_compile_nothing(tiny):
    def replace_logits(x):
        return x * 0 + level * weight

    def run():
        return jaxir.apply(tiny.model, [[1]], edit={"head.logits": replace_logits})[0, 0, 0]

    level, weight = np.full((1, 1, models.VOCAB), 2, np.float32), 1.0
    assert run() == 2
    level = level + 1
    with compilations() as compiled:
        assert run() == 3
    assert not compiled
    weight = 2.0
    assert run() == 6


@pytest.mark.slow
def test_gradients_reach_each_layers_own_edit_through_apply_and_forward(llama):
    model = llama[0]

    def edits(vectors):
        return {f"block.{i}.x": lambda x, i=i: x + vectors[i][None, None] for i in range(3)}

    def by_apply(vectors):
        return jaxir.apply(model, TOKENS, edit=edits(vectors), targets=TOKENS)[:, -1].sum()

    def by_forward(vectors):
        edit = edits(vectors) | {"head.h": lambda h: h}
        logits, _ = jaxir.forward(model, jaxir.init_state(model, 2, 24), TOKENS, edit=edit, last=1)
        return jax.nn.log_softmax(logits[:, 0])[np.arange(2), TOKENS[:, -1]].sum()

    torch, theirs = reference("torch"), llama[1]
    vectors = torch.tensor(np.outer([0.1, 0.2, -0.3], VECTOR).astype(np.float32), requires_grad=True)
    layers = enumerate(theirs.model.layers)
    hooks = [each.register_forward_hook(lambda _, __, x, i=i: x + vectors[i]) for i, each in layers]
    theirs(torch.tensor(TOKENS)).logits[:, -1].log_softmax(1)[[0, 1], TOKENS[:, -1].tolist()].sum().backward()
    for hook in hooks:
        hook.remove()
    for loss in (by_apply, jax.jit(by_forward)):
        assert_close(jax.grad(loss)(jnp.asarray(vectors.detach())), vectors.grad, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["deepseek_v3_4layers", "pk_state", "pk_mor_window", "pk_llama_attnres_rec_untagged", "shared slot"],
)
def test_every_value_can_be_captured_and_put_back(tmp_path, name):
    def load_document(document):
        models.write_document(tmp_path / "model.gguf", document)
        return document, jaxir.load(tmp_path / "model.gguf", precision="exact").model

    if name == "shared slot":
        loaded = (load_document(documents.random_document(seed)) for seed in documents.SEEDS)
        document, model = next(each for each in loaded if each[1].plan.shares_state)
    else:
        document, model = load_document(published.published(name))
    tokens = np.int32([documents.random_ids(document, np.random.default_rng(seed), 14) for seed in (0, 1)])
    logits, seen = jaxir.apply(model, tokens, capture="*")
    assert list(seen) == list(sites(model.plan))
    assert_close(logits, jaxir.apply(model, tokens), 1e-4)
    state, swapped = jaxir.init_state(model, 2, 14), {"embed.x": lambda x: seen["embed.x"] + 0 * x}
    edit = swapped | {"*.attention_weights": lambda w: w} if model.plan.pools else swapped
    assert_close(jaxir.forward(model, state, tokens, edit=edit)[0], logits, 1e-4)
    patched = jaxir.apply(
        model, tokens[::-1], edit={"block.*.x": lambda x: x, "head.logits": lambda x: x[::-1]}
    )
    if not model.plan.shares_state:
        assert_close(patched, logits, 1e-4)


def test_a_value_that_is_written_twice_has_a_name_for_each(tiny):
    names = [name for name in sites(tiny.model.plan) if name.startswith(("block.1.x", "block.1.q"))]
    assert names == ["block.1.q@1", "block.1.q", "block.1.x@1", "block.1.x"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"capture": ["block.2.x"]}, r"no value 'block\.2\.x'"),
        ({"capture": [3]}, "must be text"),
        ({"edit": {"blocks.*": steer}}, r"no value 'blocks\.\*'"),
        ({"edit": {"embed.x": 1}}, "map names to functions"),
        ({"edit": {"embed.x": lambda x: x[0]}}, r"'embed\.x' must return an array of shape \[2, 24, 64\]"),
        ({"edit": {"block.*.x": jnp.sin, "block.1.x": jnp.cos}}, "has two edits"),
    ],
)
def test_bad_names_and_edits_are_named(tiny, keywords, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.apply(tiny.model, TOKENS, **keywords)
