"""RWKV-X against its authors' package."""

import json

import numpy as np
import pytest

import jaxir
from jaxir.convert.architectures import build_document
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.sources import open_checkpoint
from jaxir.errors import JaxirError
from tests.support.data import reference

WIDTH, VOCAB, RANK = 128, 96, 8
IDS = np.random.default_rng(0).integers(0, VOCAB, 90).tolist()
SPARSITY = {"attn_chunk_size": 12, "attn_topk": 2, "short_sequence_criteria": 40}


def tiny_weights(recurrent=4, attention=2):
    """Under the authors' names. Their package fixes the head size at 64, and the channel mix's width."""
    torch = reference("torch")
    shapes = {"rwkv.emb.weight": (VOCAB, WIDTH), "rwkv.head.weight": (VOCAB, WIDTH)}
    norms = ["rwkv.blocks.0.ln0", "rwkv.ln_out"]
    for block in [
        *(f"rwkv.blocks.{i}." for i in range(recurrent)),
        *(f"moba.{i}." for i in range(attention)),
    ]:
        norms += [block + "ln1", block + "ln2"]
        shapes |= {f"{block}att.{x}.weight": (WIDTH, WIDTH) for x in ("receptance", "key", "value", "output")}
        shapes |= {
            block + "ffn.key.weight": (4 * WIDTH, WIDTH),
            block + "ffn.value.weight": (WIDTH, 4 * WIDTH),
        }
        shapes[block + "ffn.x_k"] = (1, 1, WIDTH)
        if block.startswith("rwkv"):
            norms.append(block + "att.ln_x")
            vectors = [*(f"x_{letter}" for letter in "rwkvag"), "w0", "a0", "v0", "k_k", "k_a"]
            shapes |= {f"{block}att.{x}": (1, 1, WIDTH) for x in vectors} | {block + "att.r_k": (2, 64)}
            for letter in "wavg":
                shapes |= {f"{block}att.{letter}1": (WIDTH, RANK), f"{block}att.{letter}2": (RANK, WIDTH)}
    shapes |= {f"{norm}.{part}": (WIDTH,) for norm in norms for part in ("weight", "bias")}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: w / max(w.shape) ** 0.5 if w.ndim == 2 else 0.5 + 0.3 * w for name, w in weights.items()}


def save(weights, folder):
    from safetensors.torch import save_file

    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "rwkv_x", "max_position_embeddings": 96} | SPARSITY
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def authors_logits(path):
    """Token by token with their choice of chunks, and in one pass with full attention."""
    reference("torch").set_num_threads(1)  # its threads spin, which is slow on a busy machine
    reference("rwkv_x")
    from rwkv_x import model, model_old

    config = model_old.RWKV_X_Config(**SPARSITY, decoding_attn_mode="chunk")
    sparse, state, rows = model_old.RWKV_X(path, "cpu fp32", config), None, []
    for token in IDS:
        logits, state = sparse.forward(token, state)
        rows.append(logits.numpy())
    return np.stack(rows), model.RWKV_X(path, "cpu fp32").forward(IDS, None, full_output=True)[0].numpy()


def test_safetensors_give_the_logits_of_the_authors_package(tmp_path):
    reference("torch").save(weights := tiny_weights(), tmp_path / "tiny.pth")
    sparse, full = authors_logits(str(tmp_path / "tiny.pth"))
    early = SPARSITY["short_sequence_criteria"] + 1
    assert np.abs(sparse - full)[early:].max(1).min() > 1e-2, "the choice of chunks must matter"

    llm = jaxir.load(save(weights, tmp_path), precision="exact")
    np.testing.assert_allclose(whole := llm.logits(IDS), sparse, atol=1e-4, rtol=0)
    np.testing.assert_allclose(whole[:early], full[:early], atol=1e-4, rtol=0)
    session = llm.session()
    np.testing.assert_array_equal(np.concatenate([session.forward([token]) for token in IDS]), whole)


@pytest.mark.filterwarnings("ignore:llama.cpp will not run")
def test_a_converted_file_keeps_the_graph_and_weights_of_its_folder(tmp_path):
    folder = open_checkpoint(save(tiny_weights(), tmp_path))
    written = open_checkpoint(to_gguf(tmp_path, tmp_path / "model.gguf", type="f32"))
    assert build_document(written) == build_document(folder)
    for name, tensor in folder.tensors.items():
        np.testing.assert_array_equal(written.tensors[name].values(), tensor.values())


@pytest.mark.parametrize(("attention", "message"), [(3, "do not divide"), (0, "n_attn_layer")])
def test_blocks_that_cannot_take_turns_are_refused(attention, message, tmp_path):
    with pytest.raises(JaxirError, match=message):
        jaxir.load(save(tiny_weights(attention=attention), tmp_path))
