"""Turns an image, however it was saved, into upright RGB pixels of one size.

Lesson 14 ends with the same steps in the open, and a test keeps the two equal.
"""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nbhelpers.errors import DataError

MOST_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


class Decoder:
    """Scanners often fill only part of a 16-bit pixel, so it notes the brightest that it meets."""

    def __init__(self, bits: int = 16) -> None:
        self.bits = bits
        self.brightest_grey = self.brightest_colour = 0  # Among 16-bit images.

    def decode(self, name: str, content: Path | bytes | np.ndarray) -> Image.Image:
        """Raises OSError for a file that is not a sound image."""
        if isinstance(content, np.ndarray):
            one_channel = content.shape[2:] == (1,)
            return self._as_rgb(Image.fromarray(content[..., 0] if one_channel else content))
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        try:
            with Image.open(file, formats=FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:  # Known from the header alone.
                    raise Image.DecompressionBombError
                deep_colour = image.mode.startswith("RGB") and ";16" in str(image.tile[:1])
                rgb = self._as_rgb(ImageOps.exif_transpose(image))
                if deep_colour and image.format != "BMP":  # Pillow kept only the upper byte.
                    self.brightest_colour = max(self.brightest_colour, 1, np.asarray(rgb).max())
                return rgb
        except Image.DecompressionBombError:
            raise DataError(f"{name} has more than {MOST_PIXELS:,} pixels. Shrink it.") from None
        except Image.UnidentifiedImageError:
            raise OSError(f"not an image in a known format ({', '.join(FORMATS)})") from None
        except Exception as error:  # Damaged files raise many kinds, depending on the decoder.
            raise OSError(str(error)) from error

    def bits_in_use(self) -> int:
        if 0 < self.brightest_colour < 64:
            raise DataError("The 16-bit colour images would be nearly black. Save them as 8-bit.")
        return next((bits for bits in (8, 10, 12, 14) if 0 < self.brightest_grey < 2**bits), 16)

    def _as_rgb(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
            deep = np.asarray(image)
            self.brightest_grey = max(self.brightest_grey, int(deep.max()))
            image = Image.fromarray((deep >> self.bits - 8).clip(0, 255).astype(np.uint8))
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers of no known range")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def resized(image: Image.Image, size: int) -> np.ndarray:
    method = Image.Resampling.BOX if min(image.size) >= size else Image.Resampling.BILINEAR
    return np.asarray(image.resize((size, size), method))
