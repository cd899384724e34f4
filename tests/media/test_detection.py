import io
import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError
from jaxir.cli import app
from jaxir.convert.sources import locate
from jaxir.convert.tasks import DETECT
from jaxir.media.detection import detector as detecting
from jaxir.media.detection.detector import Detector
from jaxir.media.detection.results import Box
from jaxir.ops.backend import XLA
from tests.support import detectors
from tests.support.compilations import compilations
from tests.support.data import reference
from tests.support.forks import assert_refused_in_a_fork
from tests.support.vision import blotches
from tests.test_docs import run_page


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("detr")


@pytest.fixture(scope="module")
def theirs(folder):
    return detectors.save_tiny(folder)


@pytest.fixture(scope="module")
def detector(folder, theirs):
    detector = jaxir.load_detector(folder)
    detector.warm()
    return detector


@pytest.mark.parametrize("size", [(48, 48), (200, 150), (33, 97), (900, 41), (1, 1)], ids=str)
def test_every_size_agrees_with_transformers_in_one_program(detector, theirs, size):
    image = blotches(*size)
    with compilations() as seconds:
        found = detector.detect(image, threshold=0)
    assert not seconds
    detectors.assert_found_as_by(*theirs, image, found, 0, pixels=0.05, score=1e-4)


@pytest.mark.slow
def test_basic_blocks_on_plain_xla(tmp_path):
    theirs, image = detectors.save_tiny(tmp_path, "basic"), blotches(70, 50)
    found = Detector(tmp_path, XLA).detect(image, threshold=0)
    detectors.assert_found_as_by(*theirs, image, found, 0, pixels=0.05, score=1e-4)


def test_it_lowers_for_accelerators(folder, theirs):
    leaves, structure = jax.tree.flatten(Detector(folder, replace(XLA, activations="bf16"))._model)
    program = jax.jit(lambda leaves, *rest: detecting._predict(jax.tree.unflatten(structure, leaves), *rest))
    operands = np.zeros((256, 3), np.uint8), np.int32([16, 16]), np.ones((2, 3), np.float32)
    text = jax.export.export(program, platforms=["cuda", "tpu"])(leaves, *operands).mlir_module()
    assert "dot_general" in text
    assert "jaxir_" not in text


def test_the_threshold_keeps_the_best(detector):
    found = detector.detect(blotches(60, 40), threshold=0)
    assert detector.detect(blotches(60, 40), threshold=found[3].score) == found[:3]
    assert detector.detect(blotches(60, 40), threshold=1) == []
    for bad in (-0.1, 90, float("nan"), "0.5"):
        with pytest.raises(JaxirError, match="threshold must be a number from 0 to 1"):
            detector.detect(blotches(60, 40), threshold=bad)


def test_boxes_are_those_of_the_upright_image(detector):
    image, exif, file = blotches(60, 40), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(file, "PNG", exif=exif)
    assert detector.detect(file.getvalue(), threshold=0) == detector.detect(image, threshold=0)


def test_drawing_marks_the_edges_of_a_copy():
    image = Image.new("RGB", (300, 200), "black")
    found = [
        jaxir.Detection("cat", 0.95, Box(50, 60, 150, 160)),
        jaxir.Detection("dog", 1, Box(250, -9, 400, 40)),
    ]
    drawn = np.asarray(jaxir.draw_detections(image, found)).any(2)
    assert drawn[60:161, [50, 150]].all()
    assert drawn[[60, 160], 50:151].all()
    assert drawn[45:58, 52:90].mean() > 0.5, "a label above the box"
    assert drawn[20:41, 299].all(), "a box past the edge is drawn along it"
    assert not drawn[65:155, 55:145].any()
    assert not np.asarray(image).any()


def run(*arguments):
    return CliRunner().invoke(app, ["detect", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_command(detector, folder, tmp_path):
    blotches(200, 150).save(photo := tmp_path / "photo.png")
    printed = json.loads(run(photo, "-m", folder, "--threshold", 0, "-o", tmp_path / "new" / "boxes.png"))
    found = detector.detect(photo, threshold=0)
    assert [each["label"] for each in printed] == [each.label for each in found]
    np.testing.assert_allclose([each["box"] for each in printed], [each.box for each in found], atol=0.01)
    np.testing.assert_array_equal(Image.open(tmp_path / "new/boxes.png"), jaxir.draw_detections(photo, found))
    assert json.loads(run(photo, "-m", folder, "--threshold", 1)) == []


@pytest.mark.parametrize(
    ("output", "message"), [("photo.png", "it is the input"), ("a.txt", "must end with"), ("a.png", "folder")]
)
def test_a_bad_output_is_refused_before_the_model_is_loaded(tmp_path, output, message):
    blotches(20, 20).save(photo := tmp_path / "photo.png")
    (tmp_path / "a.png").mkdir()
    with pytest.raises(JaxirError, match=message):
        run(photo, "-m", tmp_path / "missing", "-o", tmp_path / output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["DetrForSegmentation"]}, "architectures is"),
        ({"dilation": True}, "dilation is True"),
        ({"position_embedding_type": "learned"}, "position_embedding_type"),
        ({"backbone_config": None, "backbone": "swin_tiny"}, "backbone is 'swin_tiny'"),
        ({"d_model": 64}, "has the shape"),
        ({"model_type": "whisper"}, "use it with `jaxir transcribe`"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(folder, theirs, tmp_path, change, message):
    path = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(JaxirError, match=message):
        jaxir.load_detector(path.parent)


def test_models_for_other_tasks_are_told_apart(folder, theirs, tiny_file):
    with pytest.raises(JaxirError, match=r"not a model that detects objects.*detr-resnet-50"):
        jaxir.load_detector(tiny_file)
    with pytest.raises(JaxirError, match="use it with `jaxir detect`"):
        jaxir.load(folder)


@pytest.fixture(scope="module")
def photos():
    return reference("skimage").data


@pytest.mark.slow
def test_the_default_model_agrees_with_transformers(photos, tmp_path):
    theirs, detector = detectors.published(locate(DETECT.default), tmp_path), jaxir.load_detector()
    detector.warm()
    for pixels in (photos.chelsea(), photos.coffee(), photos.astronaut()[:, 50:330], photos.camera()):
        with compilations() as seconds:
            found = detector.detect(pixels, threshold=0.3)
        assert not seconds
        image = Image.fromarray(pixels).convert("RGB")
        detectors.assert_found_as_by(*theirs, image, found, 0.3, pixels=0.05, score=1e-3)


@pytest.mark.slow
def test_the_manual(photos, tmp_path):
    Image.fromarray(photos.chelsea()).save(tmp_path / "photo.jpg")
    assert run_page("docs/detection.md", tmp_path).startswith("cat ")
    assert (tmp_path / "boxes.png").exists()


def test_a_forked_child_is_refused(detector):
    assert_refused_in_a_fork(lambda: detector.detect(np.zeros((9, 9, 3), np.uint8)), detector.warm)
