"""Reads an image, as transformers does."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import reading, refuse_stand_in
from ggufsmith.tokenizer.chat import ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
MOST_ASPECT = 200
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_DIMMEST_FLOAT = 32  # floats that all lie below this are on some other scale than 0 to 255, mostly 0 to 1


def image_digest(source: ImageSource) -> str:
    """The SHA-256 of an image's bytes, which is the same in a file and in a record."""
    return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else file_digest(source)


@contextmanager
def _opened(source: ImageSource) -> Iterator[BinaryIO]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    refuse_stand_in(source)
    with reading(source), source.open("rb") as file:
        yield file


def _upright(source: ImageSource, name: str) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    oversized = InputError(f"{name} has more than {MOST_PIXELS:,} pixels", "Scale it down.")
    with _opened(source) as file, warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise oversized
            return ImageOps.exif_transpose(image)
        except Image.DecompressionBombError as error:
            raise oversized from error
        except UnidentifiedImageError as error:
            raise InputError(
                f"{name} is not an image that Pillow can read",
                f"Save it with 8 bits for each channel, as one of {', '.join(_FORMATS)}.",
            ) from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise InputError(f"{name} is cut short or damaged: {error}", "Save it again.") from error


def _from_16_bits(image: "Image") -> "Image":
    """Scales grey of either byte order to 8 bits. Pillow's conversion would clip it."""
    from PIL import Image

    values = np.asarray(image)
    grey = (values // 257).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _check_range(image: "Image", name: str) -> None:
    """Refuses signed, 32-bit or float grey unless it is on Pillow's scale. No file states its own scale."""
    values = np.asarray(image)
    low = values.min()
    high = values.max()
    is_dim = image.mode == "F" and 0 < high < _DIMMEST_FLOAT
    if is_dim or not (low >= 0 and high <= 255):
        kind = "floats" if image.mode == "F" else "integers"
        raise InputError(
            f"{name} holds {kind} from {low:g} to {high:g}, and does not say which of them is white",
            "Save it with 8 bits for each channel.",
        )


def read_image(source: ImageSource) -> "Image":
    """An image that is upright, in RGB, and on white where it is transparent."""
    from PIL import Image

    name = "an embedded image" if isinstance(source, bytes) else str(source)
    image = _upright(source, name)
    if max(image.size) > MOST_ASPECT * min(image.size):
        raise InputError(f"one side of {name} is over {MOST_ASPECT} times the other", "Cut it into parts.")
    if image.mode.startswith("I;16"):
        image = _from_16_bits(image)
    elif image.mode in ("I", "F"):
        _check_range(image, name)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
