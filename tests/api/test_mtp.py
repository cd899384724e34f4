"""A model's own MTP layer as its drafter: the answers of plain decoding, however the engine is used."""

import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.engine.device import programs
from jaxir.errors import JaxirError
from jaxir.trace import hidden_states
from tests.support import engines, hub, meshes, models
from tests.support.compilations import compilations

pytestmark = pytest.mark.filterwarnings("error::jaxir.errors.JaxirWarning")

WIDTH, MTP = 64, "blk.2."
TREE = "fixed:width=2,depth=3,nodes=7"
PROMPTS = [np.random.default_rng(size).integers(20, size=size).tolist() for size in (1, 45)]
FEW = {"max_tokens": 50, "allowed_tokens": [3, 4, 5, 6]}  # so that a random layer is often right
SEEDED = FEW | {"temperature": 0.9, "seed": 3, "repeat_penalty": 1.1}


def qwen():
    """The metadata and tensors of a Qwen3.5 with a recurrent layer, one with attention, and an MTP layer."""
    sizes = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "context_length": models.CTX,
        "embedding_length": WIDTH,
        "attention.key_length": 16,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 16,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 2,
        "ssm.inner_size": 32,
    }
    metadata = {f"qwen35.{key}": np.uint32(value) for key, value in sizes.items()}
    metadata |= {
        "general.architecture": "qwen35",
        "qwen35.attention.layer_norm_rms_epsilon": np.float32(1e-6),
    }
    vector, square, table = (WIDTH,), (WIDTH, WIDTH), (models.VOCAB, WIDTH)
    mixing = dict.fromkeys(("attn_norm", "post_attention_norm"), vector)
    mixing |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), square)
    recurrent = {"attn_qkv": (96, WIDTH), "attn_gate": (32, WIDTH), "ssm_out": (WIDTH, 32), "ssm_norm": (16,)}
    recurrent |= {"ssm_alpha": (2, WIDTH), "ssm_beta": (2, WIDTH), "ssm_conv1d": (96, 4)}
    attention = {"attn_q": (128, WIDTH), "attn_k": (32, WIDTH), "attn_v": (32, WIDTH), "attn_output": square}
    attention |= {"attn_q_norm": (16,), "attn_k_norm": (16,)}
    own = {f"nextn.{norm}": vector for norm in ("enorm", "hnorm", "shared_head_norm")}
    blocks = recurrent, attention, attention | own | {"nextn.eh_proj": (WIDTH, 2 * WIDTH)}
    shapes = {
        f"blk.{i}.{k}": shape for i, block in enumerate(blocks) for k, shape in (block | mixing).items()
    }
    shapes |= {"token_embd": table, "output_norm": vector, "output": table}
    rng = np.random.default_rng(0)
    tensors = {f"{k}.weight": rng.normal(size=s) / s[-1] ** 0.5 + (len(s) == 1) for k, s in shapes.items()}
    tensors |= {"blk.0.ssm_a": np.full(2, -0.05), "blk.0.ssm_dt.bias": np.zeros(2)}
    return metadata | models.byte_vocabulary(), {name: np.float32(a) for name, a in tensors.items()}


def write_apart(folder, model, layer, metadata=None):
    """As llama.cpp's converter does with --no-mtp, and with --mtp."""
    keys, tensors = qwen()
    without = keys | {"qwen35.block_count": np.uint32(2), "qwen35.nextn_predict_layers": np.uint32(0)}
    models.write(folder / model, without, {k: a for k, a in tensors.items() if not k.startswith(MTP)})
    own = {k: a for k, a in tensors.items() if k.startswith(MTP) or not k.startswith("blk.")}
    (folder / layer).parent.mkdir(exist_ok=True)
    return folder / model, models.write(folder / layer, keys | (metadata or {}), own)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return models.write(tmp_path_factory.mktemp("mtp") / "qwen.gguf", *qwen())


def load(source, draft="mtp", **keywords):
    return jaxir.load(source, draft=draft, draft_policy=TREE, **keywords)


@pytest.fixture(scope="module")
def llm(path):
    return load(path)


@pytest.fixture(scope="module")
def plain(path):
    return jaxir.load(path)


def fate(completion):
    """What follows from every draft: equal only if the drafter saw the same."""
    return completion, completion.usage.passes, completion.usage.drafted, completion.usage.accepted


@pytest.mark.parametrize("settings", [FEW, SEEDED], ids=["greedy", "seeded"])
def test_the_tokens_and_logprobs_are_those_of_plain_decoding(llm, plain, settings):
    for prompt in PROMPTS:
        out = llm.generate(prompt, logprobs=2, **settings)
        assert out == plain.generate(prompt, logprobs=2, **settings)
        assert 5 < out.usage.accepted < out.usage.drafted


def test_a_layer_that_predicts_well_from_the_hidden_state_alone_is_accepted_whole(tmp_path):
    """The model counts. Its MTP layer ignores the token, and counts on from the state before."""
    metadata, tensors = qwen()
    step = np.roll(np.eye(WIDTH, dtype=np.float32), 1, 0)
    tensors = {k: a / 50 if a.ndim > 1 else a for k, a in tensors.items()}
    tensors["token_embd.weight"][:WIDTH], tensors["output.weight"][:WIDTH] = np.eye(WIDTH), step
    tensors[MTP + "nextn.eh_proj.weight"] = np.hstack([0 * step, step])
    llm = load(models.write(tmp_path / "counts.gguf", metadata, tensors))
    out = llm.generate([*range(20)], max_tokens=40, draft_policy="fixed:depth=3,nodes=7")
    assert (out.tokens, out.usage.passes) == ([*range(20, 60)], 10)


@pytest.mark.slow
def test_the_drafts_are_the_same_however_the_target_came_by_its_cache(path, llm, tmp_path):
    prompt = PROMPTS[1]
    expected = fate(llm.generate(prompt, **SEEDED))

    other = load(path)
    other.generate(prompt, draft=False, max_tokens=1)
    assert fate(hit := other.generate(prompt, draft="mtp", **SEEDED)) == expected
    assert hit.usage.cached_tokens == len(prompt) - 1

    session = load(path).session()
    session.forward(prompt[:30])
    session.generate(max_tokens=9, ignore_eos=True)
    session.truncate(30)
    session.forward(prompt[30:-1])
    session.save(tmp_path / "session")
    for each in (load(path).session().load(tmp_path / "session"), session.fork(), session):
        assert fate(each.generate(prompt[-1:], **SEEDED)) == expected


def test_a_session_opens_with_or_without_the_layer(llm, plain, tmp_path):
    for writer, reader in ((llm, plain), (plain, llm)):
        (session := writer.session()).forward(PROMPTS[1])
        session.save(tmp_path / "session")
        assert reader.session().load(tmp_path / "session").generate(**FEW) == session.generate(**FEW)


@pytest.mark.slow
def test_batches_whose_sequences_pause_for_pages(path, plain, monkeypatch):
    llm, paused = load(path, ctx=128, cache_bytes=5 * 32 * 2 * 2 * 32 * 2), []
    roster = llm._engine._roster
    monkeypatch.setattr(roster, "pause", lambda each, pause=roster.pause: paused.append(pause(each)))
    prompts, settings = [[n, n + 1, n] for n in range(4)], SEEDED | {"max_tokens": 110}
    results = llm.generate_batch(prompts, **settings)
    assert results == [plain.generate(each, **settings) for each in prompts]
    assert paused
    assert all(each.usage.accepted > 20 for each in results)
    assert not any(pool.users for pool in engines.speculator(llm).cache.pools.values())


@pytest.mark.slow
def test_grammars_streams_and_embeddings(llm, plain):
    schema = {"type": "array", "items": {"enum": ["yes", "no", 1, 2]}, "minItems": 9, "maxItems": 12}
    out = llm.generate("go", schema=schema, temperature=1.0, seed=0)
    assert out == plain.generate("go", schema=schema, temperature=1.0, seed=0, draft=False)
    assert len(json.loads(out.text)) >= 9
    assert out.usage.accepted
    assert jaxir.Completion.of(list(llm.stream("go", **SEEDED))) == plain.generate("go", **SEEDED)
    vectors = np.random.default_rng(0).normal(size=(12, WIDTH)).astype(np.float32)
    assert llm.generate([[1], vectors], **FEW) == plain.generate([[1], vectors], **FEW)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [{"kv_format": "q8"}, {"backend": "xla"}, {"mesh": "data=2,tensor=2"}],
    ids=["q8", "xla", "mesh"],
)
def test_other_caches_and_back_ends_draft_alike(path, keywords):
    llm = load(path, precision="exact", **keywords)
    out = llm.generate(PROMPTS[1], **SEEDED)
    assert out == llm.generate(PROMPTS[1], draft=False, **SEEDED)
    expected = load(path, precision="exact").generate(PROMPTS[1], **SEEDED)
    assert fate(out) == fate(expected) if "kv_format" not in keywords else out.usage.accepted > 5


@pytest.mark.slow
def test_only_rows_of_hidden_states_pass_between_devices(path, monkeypatch):
    llm, calls = load(path, precision="exact", mesh="data=2,tensor=2"), []

    def spy(*operands, prefill=programs.prefill):
        calls.append(meshes.collectives(prefill.lower(*operands).compile()))
        return prefill(*operands)

    monkeypatch.setattr(programs, "prefill", spy)
    llm.generate(PROMPTS[1], **SEEDED)
    pool = llm._engine._runner.stores[0].slots.pools[hidden_states.POOL]
    assert len(calls) == 2  # the model's, which writes them, and the layer's
    assert max(size for moved in calls for _, _, size in moved) < pool.keys.size / 8


@pytest.mark.slow
def test_the_layer_sees_each_requests_adapter(path, plain):
    adapter = jaxir.init_adapter(plain.model, jax.random.key(0), rank=2)
    adapter = jax.tree.map(
        lambda a: a + np.random.default_rng(0).normal(0, 0.1, a.shape).astype("f4"), adapter
    )
    llm, fresh = (load(path, adapters={"a": adapter}) for _ in range(2))
    base = llm.generate(PROMPTS[1], **SEEDED)
    out = llm.generate(PROMPTS[1], adapter="a", **SEEDED)
    assert fate(out) == fate(fresh.generate(PROMPTS[1], adapter="a", **SEEDED))
    assert out == llm.generate(PROMPTS[1], adapter="a", draft=False, **SEEDED) != base


@pytest.mark.slow
def test_a_warm_engine_compiles_nothing(path):
    llm = jaxir.load(path, draft="mtp")
    llm.warm(2, schemas=False)
    with compilations() as compiled:
        llm.generate_batch([[1] * 100, [2]], **SEEDED)
    assert compiled == []


def test_it_shares_the_embedding_and_head_also_after_an_update(path, plain):
    llm = load(path)
    assert llm.model.plan == plain.model.plan
    for model in (None, jaxir.replace_weights(plain.model, {"output.weight": -qwen()[1]["output.weight"]})):
        llm.update(model)
        own = llm._engine._runner.stores[1].model.matrices
        assert all(own[name] is llm.model.matrices[name] for name in ("token_embd.weight", "output.weight"))
    assert llm.generate([1], **FEW) == llm.generate([1], draft=False, **FEW) != plain.generate([1], **FEW)


def test_the_layer_is_found_beside_the_model_or_given(llm, tmp_path):
    write_apart(tmp_path, "other.gguf", "mtp-m-Q4_0.gguf", {"qwen35.embedding_length": np.uint32(32)})
    model, layer = write_apart(tmp_path, "m-Q4_0.gguf", "mtp-m-Q8_0.gguf")
    expected = fate(llm.generate(PROMPTS[1], **SEEDED))
    for draft in ("mtp", layer):
        assert fate(load(model, draft).generate(PROMPTS[1], **SEEDED)) == expected
    with pytest.raises(JaxirError, match=r"mtp-m-Q4_0\.gguf is the MTP layer of another model"):
        load(model, tmp_path / "mtp-m-Q4_0.gguf")
    with pytest.raises(JaxirError, match="is only an MTP layer; load its model"):
        jaxir.load(layer)


def test_the_layer_is_downloaded_only_when_asked_for(tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    write_apart(folder, "m-Q8_0.gguf", "MTP/mtp-m-F16.gguf")
    write_apart(folder, "m-Q4_0.gguf", "MTP/mtp-m-Q8_0.gguf")
    with hub.serving(tmp_path / "cache", monkeypatch) as server:
        server.publish(folder)
        jaxir.load(f"{hub.REPOSITORY}:Q8_0")
        assert server.weights_fetched() == ["m-Q8_0.gguf"]
        assert load(f"{hub.REPOSITORY}:Q8_0")._engine.draft
        assert server.weights_fetched() == ["MTP/mtp-m-Q8_0.gguf", "m-Q8_0.gguf"]


def test_a_missing_or_damaged_layer_is_named(plain, tiny_file, tmp_path):
    with pytest.raises(JaxirError, match="no MTP layer that can draft: its architecture is llama"):
        load(tiny_file)
    model, layer = write_apart(tmp_path, "m.gguf", "mtp-m.gguf")
    layer.unlink()
    with pytest.raises(JaxirError, match=r"m\.gguf has no MTP layer \(blk\.2\.nextn\.\*\), and no mtp-"):
        load(model)
    metadata, tensors = qwen()
    del tensors[MTP + "nextn.hnorm.weight"]
    with pytest.raises(JaxirError, match=r"the MTP layer.*nextn\.hnorm\.weight"):
        load(models.write(model, metadata, tensors))
    with pytest.raises(JaxirError, match='the MTP layer is not loaded: give draft="mtp" to load'):
        plain.generate("a", draft="mtp")


@pytest.mark.slow
def test_the_commands_take_it(path, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "go"}\n')
    arguments = ["speculate", str(prompts), "-m", str(path), "--draft", "mtp", "--check"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "logits: finite" in result.output
    assert "well formed" in result.output
