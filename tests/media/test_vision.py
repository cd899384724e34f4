import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import jaxir
from jaxir import JaxirError
from jaxir.convert.projectors import projector_beside
from jaxir.evaluate.batch.job import run_job
from jaxir.media.vision import seeing
from jaxir.media.vision.tiling import Tiling
from tests.support.compilations import compilations
from tests.support.data import ROOT, hub_folder, reference
from tests.support.models import damaged
from tests.support.transformers_models import llama_cpp_convert
from tests.support.vision import SMOLVLM, Reference, asking, blotches, data_url, write_tiny
from tests.test_docs import run_page


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def llm(folder):
    return jaxir.load_describer(folder, precision="exact")


@pytest.fixture(scope="module")
def theirs(folder):
    return Reference(folder)


@pytest.fixture
def tiles(monkeypatch):
    """Gains an entry for each tile that is encoded."""
    seen, encode = [], seeing.encode_tile
    monkeypatch.setattr(seeing, "encode_tile", lambda *given: seen.append(1) or encode(*given))
    return seen


@pytest.mark.parametrize("size", [(700, 300), (300, 700), (513, 512), (9, 9), (2000, 13), (4001, 1001)])
def test_tiles_are_those_of_transformers(theirs, size):
    processor = type(theirs.processor.image_processor)(
        size={"longest_edge": 2048},
        max_image_size={"longest_edge": 512},
        do_rescale=False,
        do_normalize=False,
    )
    image, tiling = blotches(*size), Tiling(512, 2048)
    expected = processor(image, return_row_col_info=True)
    assert tiling.grid(size) == (expected["rows"][0][0], expected["cols"][0][0])
    tiles = tiling.cut(*tiling.open(image))
    np.testing.assert_array_equal(tiles, np.moveaxis(expected["pixel_values"][0], 1, 3))


def test_greedy_tokens_are_those_of_transformers(llm, theirs):
    first, second = blotches(700, 300), blotches(40, 90, seed=1)
    answer = llm.describe(first, "What is this?", max_tokens=12)
    assert answer.tokens == theirs.greedy(asking(first), 12)
    assert answer.usage.prompt_tokens == theirs.inputs(asking(first))["input_ids"].shape[1]

    reply = {"role": "assistant", "content": [{"type": "text", "text": "Blots."}]}
    more = [*asking(first), reply, {"role": "user", "content": asking(second, "And: ")[0]["content"][::-1]}]
    assert llm.chat(more, max_tokens=12).tokens == theirs.greedy(more, 12)
    with compilations() as compiled:
        llm.encode_image(blotches(333, 77))
    assert not compiled


def test_the_encoder_alone_and_generation_from_its_embeddings(llm, theirs):
    image = blotches(50, 30, seed=2)
    encoded, inputs, expected = (
        llm.encode_image(image),
        theirs.inputs(asking(image)),
        theirs.greedy(asking(image), 8),
    )
    with theirs.torch.no_grad():
        features = np.concatenate(theirs.model.get_image_features(inputs["pixel_values"]).pooler_output)
        whole = theirs.model.get_input_embeddings()(inputs["input_ids"])[0].numpy()
    np.testing.assert_allclose(encoded.vectors, features.reshape(-1, 4, 32), atol=1e-4)
    assert llm.describe(encoded, "What is this?", max_tokens=8).tokens == expected
    whole[inputs["input_ids"][0] == 49190] = features.reshape(-1, 32)
    assert llm.generate(whole, max_tokens=8).tokens == expected
    with pytest.raises(JaxirError, match="must have vectors of the shape"):
        llm.describe(replace(encoded, rows=1))


def test_the_cache_tells_images_apart_and_spares_the_encoder(llm, theirs, tiles):
    one, other = blotches(64, 30, seed=3), blotches(64, 30, seed=4)
    llm.describe(one, max_tokens=1)
    assert len(tiles) == 9
    assert llm.describe(one, "Why?", max_tokens=6).tokens == theirs.greedy(asking(one, "Why?"), 6)
    assert len(tiles) == 9
    assert llm.describe(other, "Why?", max_tokens=6).tokens == theirs.greedy(asking(other, "Why?"), 6)
    assert len(tiles) == 18


def test_a_stream_is_the_answer_and_cancelling_stops_the_encoder(llm, tiles):
    image, batcher = blotches(80, 80, seed=5), llm.batcher()
    ticket = batcher.admit_chat(asking(image))
    batcher.step()
    batcher.cancel(ticket)
    assert len(tiles) == 1
    whole = llm.describe(image, max_tokens=40)
    assert "".join(chunk.text for chunk in llm.describe(image, max_tokens=40, stream=True)) == whole.text
    stream = llm.describe(image, max_tokens=300, ignore_eos=True, stream=True)
    next(stream)
    stream.close()
    llm.describe(image, max_tokens=1)
    assert llm._engine.stats.pages_in_use == 0


def test_a_marker_that_the_user_types_stays_text(llm):
    image = blotches(20, 20)
    parts = [{"type": "text", "text": each} for each in ("<image><im", "age>")]
    typed = llm.chat([{"role": "user", "content": [asking(image)[0]["content"][0], *parts]}], max_tokens=0)
    spelt = len(llm.tokenizer.encode("<image><image>"))
    assert typed.usage.prompt_tokens == llm.describe(image, "", max_tokens=0).usage.prompt_tokens + spelt


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image", "image": __file__}, "never text"),
        ({"type": "image"}, "must be a path"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "no other is fetched"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "not an image"),
        ({"type": "image_url", "image_url": "data:image/png;base64,A"}, "not valid base64"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_named(llm, part, message):
    with pytest.raises(JaxirError, match=rf"messages\[0\].content\[0\]: .*{message}"):
        llm.chat([{"role": "user", "content": [part]}])


def test_too_many_images_are_refused_before_any_is_encoded(llm, tiles):
    with pytest.raises(JaxirError, match="the context holds 512"):
        llm.chat([{"role": "user", "content": asking(blotches(20, 20))[0]["content"] * 1000}])
    assert not tiles


def test_a_model_that_cannot_see_says_so(tiny, tiny_file, folder):
    with pytest.raises(JaxirError, match=r"no image encoder.*--mmproj"):
        tiny.describe(blotches(9, 9))
    with pytest.raises(JaxirError, match="no image encoder"):
        jaxir.load_describer(tiny_file)
    with pytest.raises(JaxirError, match="which this one lacks"):
        jaxir.load(tiny_file, mmproj=folder)
    with pytest.raises(JaxirError, match="not an image projector"):
        jaxir.load(folder, mmproj=tiny_file)


def test_only_a_models_own_projector_is_found_beside_it(tmp_path):
    for name in ("A-1B-Q4_K_M", "B-Q8_0", "mmproj-A-1B-Q8_0", "mmproj-A-1B-f16", "mmproj-A-7B-f16"):
        (tmp_path / f"{name}.gguf").touch()
    assert projector_beside(tmp_path / "A-1B-Q4_K_M.gguf") == tmp_path / "mmproj-A-1B-f16.gguf"
    assert projector_beside(tmp_path / "B-Q8_0.gguf") is None


def job(llm, folder, rows, **defaults):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_job(lambda: llm, folder / "rows.jsonl", folder / "out.jsonl", defaults, overwrite=True)
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


def test_a_job_does_not_resume_over_a_changed_image(llm, tmp_path):
    blotches(20, 20).save(page := tmp_path / "page.png")
    (answer,) = job(llm, tmp_path, [{"image": "page.png"}], max_tokens=1)
    assert answer["image_sha256"] == [hashlib.sha256(page.read_bytes()).hexdigest()]
    arguments = lambda: llm, tmp_path / "rows.jsonl", tmp_path / "out.jsonl", {"max_tokens": 1}
    assert run_job(*arguments).rows == 1
    blotches(20, 20, seed=1).save(page)
    with pytest.raises(JaxirError, match="the image of line 1 has changed"):
        run_job(*arguments)


def test_a_job_reads_images(llm, theirs, tiny, tmp_path):
    image, question = blotches(60, 20, seed=6), "What is this?"
    image.save(tmp_path / "page.png")
    (tmp_path / "bad.png").write_text("no")
    rows = [
        {"image": "page.png", "prompt": question},
        {"image": [data_url(image)], "messages": [{"role": "user", "content": question}]},
        {"image": "bad.png", "prompt": question},
        {"image": "page.png", "context": "a", "continuation": "b"},
    ]
    expected = theirs.processor.decode(theirs.greedy(asking(image), 6), skip_special_tokens=True)
    first, second, bad, scored = job(llm, tmp_path, rows, max_tokens=6)
    assert first["text"] == second["text"] == expected
    assert (first["image"], second.get("image")) == ("page.png", None)
    assert "bad.png is not an image" in bad["error"]
    assert "not score" in scored["error"]

    blind, label = job(tiny, tmp_path, [rows[0], {"image": "n0123", "prompt": "a"}], max_tokens=0)
    assert "no image encoder" in blind["error"]
    assert (label["image"], label["text"]) == ("n0123", "")


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_a_job_with_images_schemas_and_drafts_equals_plain_runs(llm, folder, tmp_path, draft):
    drafting = jaxir.load(
        folder, precision="exact", draft=folder if draft == "model" else draft, draft_policy="fixed"
    )
    schema = {"type": "object", "properties": {"total": {"enum": [1, 22]}}, "required": ["total"]}
    images = [blotches(30 + 20 * n, 50, seed=n) for n in range(4)]
    settings = [{"schema": schema | {"additionalProperties": False}}, {}] * 2
    rows = [{"image": data_url(image), **each} for image, each in zip(images, settings, strict=True)]
    answers = [each["text"] for each in job(drafting, tmp_path, rows, max_tokens=24)]
    assert answers == [
        llm.describe(a, max_tokens=24, **b).text for a, b in zip(images, settings, strict=True)
    ]
    assert json.loads(answers[0])["total"] in (1, 22)


@pytest.fixture(scope="module")
def real():
    """A picture of words, and transformers' reading of it."""
    image = Image.new("RGB", (700, 300), "white")
    ImageDraw.Draw(image).text((40, 90), "Invoice 4821\nTotal: 73 euros", "black", font_size=56)
    messages = asking(image, "What does the text say?")
    return messages, Reference(hub_folder(SMOLVLM)).greedy(messages, 24)


@pytest.mark.slow
def test_smolvlm_equals_transformers(real):
    messages, expected = real
    answer = jaxir.load_describer().chat(messages, max_tokens=24)
    assert answer.tokens == expected
    assert "4821" in answer.text


@pytest.mark.slow
def test_the_command_runs_llama_cpps_files(real, tmp_path):
    (((image, question),), expected) = [each["content"] for each in real[0]], real[1]
    folder = hub_folder(SMOLVLM)
    model = llama_cpp_convert(folder, tmp_path / "model.gguf", "bf16")
    llama_cpp_convert(folder, tmp_path / "mmproj.gguf", "f16", ["--mmproj"])
    projector = shutil.move(next(tmp_path.glob("mmproj*")), tmp_path / "eyes.gguf")
    image["image"].save(path := tmp_path / "invoice.png")
    words = ["describe", path, question["text"], "-m", model, "--mmproj", projector, "-n", "24"]
    done = subprocess.run([sys.executable, "-m", "jaxir", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder)
    assert done.stdout.strip() == tokenizer.decode(expected, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_the_manual(tmp_path):
    Image.fromarray(reference("skimage").data.chelsea()).save(tmp_path / "photo.jpg")
    printed = run_page(
        "docs/vision.md", tmp_path, [("load_describer()", f'load_describer("{SMOLVLM}:Q8_0")')]
    )
    assert "cat" in printed.splitlines()[0]
    assert "(13, 64, 576) 3 4" in printed


def test_a_damaged_encoder_fails_images_and_not_text(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with damaged(tmp_path) as tensors:
        tensors["model.vision_model.post_layernorm.weight"][0] = np.nan
    llm, image = jaxir.load_describer(tmp_path, precision="exact"), np.zeros((9, 9, 3), np.uint8)
    with pytest.raises(JaxirError, match="non-finite vectors"):
        llm.encode_image(image)
    with pytest.raises(JaxirError, match="non-finite logits"):
        llm.describe(image, max_tokens=1)
    assert llm.generate("a", max_tokens=1).tokens
