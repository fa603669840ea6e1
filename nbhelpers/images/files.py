"""Turns an image, however it was saved, into upright RGB pixels of one size.

Lesson 14 ends with the same steps in the open, and a test keeps the two equal.
"""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from nbhelpers._errors import DataError
from nbhelpers.images.items import Content, Item

MOST_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


class Unreadable(Exception):
    pass


class Decoder:
    """Decodes a set's images. Scanners and microscopes often fill only part of a 16-bit pixel, so
    it notes the brightest, from which one depth can be chosen for the whole set."""

    def __init__(self, bits: int = 16) -> None:
        self.bits = bits
        self.brightest_grey = self.brightest_colour = 0  # Among 16-bit images.

    def decode(self, name: str, content: Content) -> Image.Image:
        if isinstance(content, np.ndarray):
            one_channel = content.shape[2:] == (1,)
            return self._as_rgb(Image.fromarray(content[..., 0] if one_channel else content))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Pillow's notes on odd metadata name no file.
                file = io.BytesIO(content) if isinstance(content, bytes) else content
                with Image.open(file, formats=FORMATS) as image:
                    if image.width * image.height > MOST_PIXELS:  # Known from the header alone.
                        raise Image.DecompressionBombError
                    deep_colour = image.mode.startswith("RGB") and ";16" in str(image.tile[:1])
                    rgb = self._as_rgb(ImageOps.exif_transpose(image))
                    if deep_colour and image.format != "BMP":  # Pillow kept the upper byte.
                        brightest = int(np.asarray(rgb).max()) * 256 + 255
                        self.brightest_colour = max(self.brightest_colour, brightest)
                    return rgb
        except Image.DecompressionBombError:
            limit = f"{MOST_PIXELS // 10**6} million pixels"
            raise DataError(f"{name} has more than {limit}. Shrink or remove it.") from None
        except Image.UnidentifiedImageError:
            raise Unreadable(f"not an image in a known format ({', '.join(FORMATS)})") from None
        except Exception as error:  # Damaged files raise many kinds, depending on the decoder.
            raise Unreadable(str(error)) from error

    def bits_in_use(self) -> int:
        if 0 < self.brightest_colour < 2**14:
            raise DataError(
                f"The 16-bit colour images reach only {self.brightest_colour:,} of 65,535, and "
                "would be nearly black. Rescale them to the whole range, or save them with 8 bits."
            )
        brightest = self.brightest_grey or 2**15
        return next((bits for bits in (8, 10, 12, 14) if brightest < 2**bits), 16)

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


def side_lengths(item: Item) -> tuple[int, int] | None:
    try:
        return Decoder().decode(item.name, item.content).size
    except Unreadable:
        return None


def resized(image: Image.Image, size: int) -> np.ndarray:
    shrinking = min(image.size) >= size
    method = Image.Resampling.BOX if shrinking else Image.Resampling.BILINEAR
    return np.asarray(image.resize((size, size), method))
