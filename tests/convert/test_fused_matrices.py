"""Files in which llama.cpp's converter has joined matrices, as it does on request."""

import pytest

from jaxir.convert.sources import open_checkpoint
from tests.convert.test_architectures import assert_same_logits
from tests.convert.test_hybrids import edit_config, save_as_published, tiny_qwen
from tests.support.data import hub_folder, reference
from tests.support.transformers_models import llama_cpp_checkout, llama_cpp_convert, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    llama_cpp_checkout()
    reference("transformers").AutoTokenizer.from_pretrained(hub_folder("gpt2")).save_pretrained(tmp_path)
    return tmp_path


def check(folder, model, option, tensor):
    path = llama_cpp_convert(folder, folder / "model.gguf", options=[option])
    assert tensor in open_checkpoint(path).tensors
    assert_same_logits(path, model)


def test_queries_keys_and_values(folder):
    (model := tiny_model("llama", attention_bias=True, vocab_size=50264)).save_pretrained(folder)
    check(folder, model, "--fuse-qkv", "blk.0.attn_qkv.weight")


def test_the_gates_of_experts(folder):
    model = tiny_qwen("qwen3_5_moe", vocab_size=50264)
    edit_config(save_as_published(model, "qwen3_5_moe", folder), model_type="unknown")
    check(folder, model, "--fuse-gate-up-exps", "blk.0.ffn_gate_up_exps.weight")
