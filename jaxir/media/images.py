"""Opens an image as a viewer would show it: upright, in RGB, and on white where it is transparent."""

import io
import mimetypes
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxir.errors import JaxirError
from jaxir.extras import from_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27
MAX_ASPECT = 200
# Not all that Pillow knows: some of the others run an outside program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM")

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | np.ndarray | Image"


def is_image_file(path: Path) -> bool:
    """By its name alone."""
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/") and os.path.isfile(path)  # noqa: PTH113


def held(source: ImageSource) -> tuple[ImageSource, "Image"]:
    """The image, and something that opens as it again, whatever becomes of the file or the array."""
    image = open_image(source)
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        with suppress(OSError):
            return path.read_bytes(), image
    return source if isinstance(source, bytes) else image, image


def open_image(source: ImageSource) -> "Image":
    """From a path, a file's bytes, a Pillow image, or uint8 pixels: grey, RGB or RGBA."""
    pillow = from_extra("PIL.Image", "media")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, pillow.Image):
            return _as_shown(source, name)
        if isinstance(source, np.ndarray):
            return _as_shown(pillow.fromarray(_checked(source)), name)
        if not isinstance(source, str | os.PathLike | bytes):
            raise JaxirError(
                f"an image must be a path, bytes, a Pillow image or an array, not {type(source).__name__}"
            )
        file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
        with pillow.open(file, formats=FORMATS) as image:
            return _as_shown(image, name)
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


def _as_shown(image: "Image", name: str) -> "Image":
    from PIL import Image, ImageOps

    short, long = sorted(image.size)
    size = f"{name} is {image.width:,} by {image.height:,}"
    if short * long > MAX_PIXELS:
        raise JaxirError(f"{size}, more than the limit of {MAX_PIXELS:,} pixels; scale it down")
    if not short or long > MAX_ASPECT * short:
        raise JaxirError(f"{size}; one side may be at most {MAX_ASPECT} times the other, so crop it")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # which Pillow would clip to 255, and not scale
        levels = np.asarray(image, np.float32)
        white = 65535 if image.mode.startswith("I;16") or levels.max() > 255 else 255
        white = 1 if image.mode == "F" and levels.max() <= 1 else white
        image = Image.fromarray(np.rint(np.nan_to_num(levels / white).clip(0, 1) * 255).astype(np.uint8))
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
