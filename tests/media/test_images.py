import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from jaxir import JaxirError
from jaxir.media import images
from jaxir.media.images import open_image

PIXELS = np.kron(
    np.array([[[255, 0, 0], [0, 0, 255], [40, 160, 90]]], np.uint8), np.ones((32, 32, 1), np.uint8)
)


def saved(image, format, **keywords):
    file = io.BytesIO()
    image.save(file, format, **keywords)
    return file.getvalue()


def error(source, expected=PIXELS):
    return np.abs(np.asarray(open_image(source), float) - expected).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM")),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGBA", "WEBP"),
    ],
)
def test_formats_and_modes_give_the_same_picture(mode, format):
    assert error(saved(Image.fromarray(PIXELS).convert(mode), format)) < 4


def test_paths_arrays_and_pillow_images_are_accepted(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "wrong suffix.jpg", "PNG")
    assert [error(each) for each in (path, str(path), PIXELS, Image.fromarray(PIXELS))] == [0] * 4


def test_a_photo_is_turned_as_its_exif_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert error(saved(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=exif)) < 4


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_becomes_white(mode):
    black = np.zeros((4, 4, 4), np.uint8)
    black[:2, :, 3] = 255
    assert error(saved(Image.fromarray(black).convert(mode), "PNG"), 255 - black[..., 3:]) == 0


@pytest.mark.parametrize(
    ("scale", "dtype", "format"), [(1, "u1", "PNG"), (257, "u2", "PNG"), (1 / 255, "f4", "TIFF")]
)
def test_grey_of_any_depth_keeps_its_levels(scale, dtype, format):
    levels = np.arange(256).reshape(16, 16)
    assert error(saved(Image.fromarray((levels * scale).astype(dtype)), format), levels[..., None]) == 0


def declaring(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = saved(Image.fromarray(PIXELS), "PNG")
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image", id="PostScript"),
        pytest.param(saved(Image.fromarray(PIXELS), "PNG")[:70], "truncated or corrupt", id="truncated"),
        pytest.param(declaring(12_000, 12_000), "limit of 134,217,728 pixels", id="large"),
        pytest.param(declaring(90_000, 90_000), "limit of 134,217,728 pixels", id="huge"),
        pytest.param(np.zeros((1, 300), np.uint8), "at most 200 times", id="thin"),
        pytest.param(np.zeros((3, 8, 8)), "must be uint8", id="floats"),
        pytest.param("no such.png", "cannot read no such.png", id="missing"),
        pytest.param(7, "must be a path", id="number"),
    ],
)
def test_a_bad_image_is_refused(source, message):
    with pytest.raises(JaxirError, match=message):
        open_image(source)


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("F", "TIFF")])
def test_shrinking_by_strips_gives_the_pixels_of_one_resize(mode, format, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 700)
    pixels = np.random.default_rng(0).integers(0, 256, (90, 61, 4), np.uint8)
    pixels[:20] //= 255  # dark enough that a strip alone would seem to be on a scale of 0 to 1
    exif = Image.Exif()
    exif[0x0112] = 6 if format == "JPEG" else 1
    data = saved(Image.fromarray(pixels).convert(mode), format, exif=exif)
    whole, (shrunk, size) = open_image(data), images.open_shrunk(data, lambda _: (20, 17), Image.LANCZOS)
    assert (shrunk.tobytes(), size) == (whole.resize((20, 17), Image.LANCZOS).tobytes(), whole.size)
