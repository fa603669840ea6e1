"""Writes Fashion-MNIST images to folders, tidily or as people really keep them."""

import unicodedata

import tensorflow as tf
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


def write_files(folder, names, images):
    for name, pixels in zip(names, images, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[..., 0]).save(folder / name, "PNG")
    return folder


def write_competition(folder, images, labels, test_images):
    """Ids have leading zeros and no extension, repeat between the splits, and are out of order."""
    ids, test_ids = ([f"{row:05d}" for row in range(len(each))] for each in (images, test_images))
    write_files(folder / "train_images", [f"{each}.png" for each in ids], images)
    write_files(folder / "test_images", [f"{each}.png" for each in test_ids], test_images)
    rows = "".join(f"{each},{NAMES[label]}\n" for each, label in zip(ids, labels, strict=True))
    (folder / "train.csv").write_text(f"image_id,label\n{rows}", encoding="utf-8")
    sample = "".join(f"{each},Bag\n" for each in reversed(test_ids))
    (folder / "sample_submission.csv").write_text(f"Image_ID,Label\n{sample}")
    return folder


def write_records(path, images, compression="", **columns):
    """Each of `columns` is a feature, with a number or a text for each image."""
    tf.io.gfile.makedirs(str(path).rpartition("/")[0])
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row, pixels in enumerate(images):
            record = tf.train.Example()
            features = record.features.feature
            features["image"].bytes_list.value.append(tf.io.encode_png(pixels).numpy())
            for name, values in columns.items():
                if isinstance(values[row], str):
                    features[name].bytes_list.value.append(values[row].encode())
                else:
                    features[name].int64_list.value.append(values[row])
            writer.write(record.SerializeToString())
    return path
