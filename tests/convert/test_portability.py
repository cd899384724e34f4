"""llama.cpp runs the files that jaxir writes as transformers runs their folders, or jaxir warns."""

import subprocess
import warnings

import numpy as np
import pytest

from jaxir.convert import hf_reader, to_gguf
from jaxir.errors import JaxirWarning
from tests.convert import test_gemma4_and_gpt_oss as later
from tests.convert.test_architectures import LOST_BY_LLAMA_CPP, MODELS
from tests.support import hybrid_families
from tests.support.data import ROOT
from tests.support.transformers_models import IDS, llama_cpp_checkout, reference_logits, tiny_model

TOLERANCE = 1e-2  # llama.cpp looks GELU up in a table of 16-bit values
EARLIER = MODELS | LOST_BY_LLAMA_CPP
NAMES = [*EARLIER, *hybrid_families.MODELS, *(name for name in later.MODELS if "mxfp4" not in name)]


@pytest.fixture(scope="module")
def llama_logits(tmp_path_factory):
    checkout, program = llama_cpp_checkout(), tmp_path_factory.mktemp("llama") / "logits"
    libraries = checkout / "build" / "bin"
    flags = [
        f"-I{checkout}/include",
        f"-I{checkout}/ggml/include",
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
    ]
    subprocess.run(
        ["c++", ROOT / "tests/support/llama_logits.cc", *flags, "-lllama", "-o", program], check=True
    )
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_there_is_a_warning_exactly_where_llama_cpp_differs(name, llama_logits, tmp_path, monkeypatch):
    if name in EARLIER:
        (model := tiny_model(EARLIER[name][0], **EARLIER[name][1])).save_pretrained(tmp_path)
    else:
        model = (later if name in later.MODELS else hybrid_families).saved(name, tmp_path)
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [f"t{n}" for n in range(96)]}
    monkeypatch.setattr(hf_reader, "vocabulary_metadata", lambda *_: vocabulary)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxirWarning)
        path = to_gguf(tmp_path, tmp_path / "model.gguf", type="f32")

    run = subprocess.run([llama_logits, path, *map(str, IDS)], capture_output=True)
    expected = reference_logits(model).ravel()
    agrees = not run.returncode and np.abs(np.frombuffer(run.stdout, np.float32) - expected).max() < TOLERANCE
    assert agrees != any("llama.cpp" in str(each.message) for each in caught)


def test_a_window_is_named_unless_it_spans_the_context(tmp_path):
    tiny_model("mistral", sliding_window=5).save_pretrained(tmp_path)
    with pytest.warns(JaxirWarning, match=r"llama\.cpp.* ignores llama\.attention\.sliding_window"):
        to_gguf(tmp_path, tmp_path / "model.gguf")
    later.change_config(tmp_path, sliding_window=64)
    with warnings.catch_warnings(action="error", category=JaxirWarning):
        to_gguf(tmp_path, tmp_path / "model.gguf")
