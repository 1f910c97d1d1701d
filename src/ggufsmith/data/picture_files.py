"""Reads a picture, as transformers does."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import reading, refuse_stand_in

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
MOST_ASPECT = 200
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"


def read_picture(path: Path) -> "Image":
    """Upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    refuse_stand_in(path)
    oversized = InputError(f"{path} has more than {MOST_PIXELS:,} pixels", "Scale it down.")
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            picture: Image.Image = Image.open(file, formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise oversized
            picture = ImageOps.exif_transpose(picture)
        except Image.DecompressionBombError as error:
            raise oversized from error
        except UnidentifiedImageError as error:
            raise InputError(
                f"{path} is not a picture", f"Save it as one of {', '.join(_FORMATS)}."
            ) from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise InputError(
                f"the picture {path} is cut short or damaged: {error}", "Save it again."
            ) from error
    if max(picture.size) > MOST_ASPECT * min(picture.size):
        raise InputError(f"one side of {path} is over {MOST_ASPECT} times the other", "Cut it into parts.")
    if picture.mode.startswith("I;16"):  # which a conversion would clip
        picture = picture.point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert(
        "RGB"
    )
