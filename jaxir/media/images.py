"""Opens an image as a viewer would show it: upright, in RGB, and on white where it is transparent."""

import io
import mimetypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.pacing import pace

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27
MAX_ASPECT = 200
# Not all that Pillow knows: some of the others run an outside program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM")
_STRIP_PIXELS = 2**21

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | np.ndarray | Image"
Size = tuple[int, int]


def is_image_file(path: Path) -> bool:
    """By its name alone."""
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/") and os.path.isfile(path)  # noqa: PTH113


def open_image(source: ImageSource) -> "Image":
    """From a path, a file's bytes, a Pillow image, or uint8 pixels: grey, RGB or RGBA."""
    with _opened(source) as given:
        image = _upright(given)
        return _in_rgb(image, _white(image))


def count_pixels(source: ImageSource) -> int:
    """Without decoding them."""
    with _opened(source) as image:
        return image.width * image.height


def open_shrunk(source: ImageSource, fit: Callable[[Size], Size], resample: int) -> tuple["Image", Size]:
    """The image, resized to `fit` of its size if that is smaller, and the size that it had.

    Pillow resizes across and then down, so strips give the same pixels without copies of the whole.
    """
    with _opened(source) as given:
        image = _upright(given)
        (width, height), white = fit(image.size), _white(image)
        if width * height >= image.width * image.height:
            return _in_rgb(image, white), image.size
        narrow = from_extra("PIL.Image", "media").new("RGB", (width, image.height))
        for top in range(0, image.height, rows := _STRIP_PIXELS // image.width):
            strip = _in_rgb(image.crop((0, top, image.width, min(top + rows, image.height))), white)
            narrow.paste(strip.resize((width, strip.height), resample), (0, top))
        return narrow.resize((width, height), resample), image.size


@contextmanager
def _opened(source: ImageSource) -> Iterator["Image"]:
    """Of a size within the limits, and not yet decoded."""
    pillow = from_extra("PIL.Image", "media")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, pillow.Image):
            yield _within_limits(source, name)
        elif isinstance(source, np.ndarray):
            yield _within_limits(pillow.fromarray(_checked(source)), name)
        elif isinstance(source, str | os.PathLike | bytes):
            file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
            with pillow.open(file, formats=FORMATS) as image:
                yield _within_limits(image, name)
        else:
            raise JaxirError(
                f"an image must be a path, bytes, a Pillow image or an array, not {type(source).__name__}"
            )
    except pillow.DecompressionBombError:
        raise JaxirError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except pillow.UnidentifiedImageError:
        raise JaxirError(f"{name} is not an image in one of these formats: {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if cause := getattr(error, "strerror", None):
            raise JaxirError(f"cannot read {name}: {cause}") from None
        raise JaxirError(f"{name} is truncated or corrupt ({error}); save or download it again") from None


def _checked(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise JaxirError(
            f"pixels must be uint8, as [height, width] or [height, width, 3 or 4], "
            f"not {pixels.dtype} as {list(pixels.shape)}"
        )
    return pixels


def _within_limits(image: "Image", name: str) -> "Image":
    short, long = sorted(image.size)
    size = f"{name} is {image.width:,} by {image.height:,}"
    if short * long > MAX_PIXELS:
        raise JaxirError(f"{size}, more than the limit of {MAX_PIXELS:,} pixels; scale it down")
    if not short or long > MAX_ASPECT * short:
        raise JaxirError(f"{size}; one side may be at most {MAX_ASPECT} times the other, so crop it")
    return image


def _upright(image: "Image") -> "Image":
    from PIL import ExifTags, ImageOps

    pace(image.width * image.height // 32)
    image.load()
    return image if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else ImageOps.exif_transpose(image)


def _white(image: "Image") -> int | None:
    """Its level in deep grey, which Pillow would clip to 255, and not scale."""
    if image.mode not in ("I", "F"):
        return 65535 if image.mode.startswith("I;16") else None
    most = cast(float, image.getextrema()[1])
    return 65535 if most > 255 else 1 if image.mode == "F" and most <= 1 else 255


def _in_rgb(image: "Image", white: int | None) -> "Image":
    from PIL import Image

    if white:
        levels = np.nan_to_num(np.asarray(image, np.float32) / white)
        image = Image.fromarray(np.rint(levels.clip(0, 1) * 255).astype(np.uint8))
    if image.mode == "CMYK":
        image = _by_profile(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _by_profile(image: "Image") -> "Image":
    """Inks mean little without the profile that they were separated for."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, ImportError, KeyError):
        profile, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    return image
