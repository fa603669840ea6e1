"""Writes Fashion-MNIST images to folders, tidily or as people really keep them."""

import unicodedata

from PIL import Image

NAMES = ["Tee shirt", "Pantalón", "Pull-over", "Robe d'été", "Coat"]
NAMES += ["Sandal", "Shirt $1$", "Sneaker", "Bag", "Ankle boot"]


def write_clean(folder, images, labels):
    for row, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        (folder / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[..., 0]).save(folder / NAMES[label] / f"{row}.png")
    return folder


def write_untidy(folder, images, labels):
    """The same pixels, in forms that all lose nothing."""
    turned = Image.Exif()
    turned[0x0112] = 6  # Orientation: turn a quarter clockwise to view.
    for row, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        home = folder / unicodedata.normalize("NFD", NAMES[label])  # As macOS spells accents.
        home.mkdir(parents=True, exist_ok=True)
        grey = Image.fromarray(pixels[..., 0])
        image, ending, options = [
            (grey, ".PNG", {}),
            (grey.convert("RGBA"), " copy é.png", {}),
            (grey.convert("CMYK"), ".TIFF", {}),
            (grey.rotate(90), ".png", {"exif": turned}),
            (grey.resize((56, 84), Image.Resampling.NEAREST).convert("RGB"), ".bmp", {}),
            (Image.fromarray(pixels[..., 0].astype("uint16") * 257), ".png", {}),
            (grey.convert("P"), ".JPG", {"format": "PNG"}),
        ][row % 7]
        image.save(home / f"{row}{ending}", **options)
        (home / ".DS_Store").write_bytes(b"\0")
        (home / "Thumbs.db").write_bytes(b"\0")
    (folder / "__MACOSX" / "Bag").mkdir(parents=True)
    (folder / "__MACOSX" / "Bag" / "._1.png").write_bytes(b"\0")
    return folder
