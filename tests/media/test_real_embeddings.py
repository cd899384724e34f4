"""The default model against sentence-transformers."""

import numpy as np
import pytest

import jaxir
from jaxir.convert.sources import locate
from jaxir.convert.tasks import EMBED
from jaxir.text.framing import framing_of
from tests.support.data import ROOT, reference
from tests.support.embedders import AWKWARD, least_cosine, reference_ids
from tests.support.transformers_models import llama_cpp_convert
from tests.test_docs import run_page

pytestmark = pytest.mark.slow

PROSE = " ".join((ROOT / "docs" / "architecture.md").read_text().split()[200:])
TEXTS = [*AWKWARD, *(PROSE[size : 2 * size] for size in (40, 200, 400, 800))]


@pytest.fixture(scope="module")
def folder():
    return locate(EMBED.default)


@pytest.fixture(scope="module")
def theirs(folder):
    model = reference("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    model.tokenizer.split_special_tokens = True
    model.tokenizer.backend_tokenizer.encode_special_tokens = True
    return model.encode([*TEXTS, PROSE])


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_from_safetensors(folder, theirs, precision):
    embedder = jaxir.load_embedder(folder, precision=precision)
    with pytest.raises(jaxir.JaxirError, match="but the model takes 256"):
        embedder.embed(PROSE)
    result = embedder.embed([*TEXTS, PROSE], truncate=True)
    assert result.truncated == (False,) * len(TEXTS) + (True,)
    np.testing.assert_allclose(result.vectors, theirs, atol=1e-5)
    np.testing.assert_array_equal([embedder.embed(text).vectors[0] for text in TEXTS], result.vectors[:-1])


def test_quantised_as_it_loads(theirs):
    vectors = jaxir.load_embedder(f"{EMBED.default}:Q8_0").embed(TEXTS).vectors
    assert 0.995 < least_cosine(vectors, theirs[:-1]) < 0.99999


@pytest.mark.parametrize(("type", "least"), [("f32", 0.9999), ("f16", 0.9999), ("q8_0", 0.999)])
def test_from_gguf(folder, theirs, tmp_path, type, least):
    embedder = jaxir.load_embedder(llama_cpp_convert(folder, tmp_path / "a.gguf", type), precision="exact")
    opening, closing = framing_of(embedder.tokenizer)
    assert [opening + embedder.tokenizer.encode(t) + closing for t in TEXTS] == reference_ids(folder, TEXTS)
    assert least_cosine(embedder.embed(TEXTS).vectors, theirs[:-1]) >= least


def test_the_manual(folder, tmp_path):
    lines = run_page("docs/embeddings.md", tmp_path).splitlines()
    assert lines == ["(3, 384) (9, 9, 7)", "A kitten rested on a rug.", "(256,) (True,)"]
