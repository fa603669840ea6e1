"""Does `load_images` slow down or grow faster than the number of image files?

The images are the bundled Fashion-MNIST sample, written over and over. Each run is a fresh process.
"""

import argparse
import io
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from PIL import Image

import nbhelpers

LAYOUTS = {  # Each with its group_column.
    "class folders": None,
    "flat test folder": None,
    "listed in a CSV": None,
    "paths in a CSV": "none",
}


def load(data: str, group_column: str | None) -> None:
    import json
    import time
    from pathlib import Path

    from nbhelpers import load_images

    began = time.process_time()
    load_images(data, "shards", group_column=group_column)
    seconds = time.process_time() - began
    # Not ru_maxrss, which starts from the parent's peak.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps([seconds, peak_kib / 1024]))


def write(root: Path, layout: str, count: int, examples: list[tuple[bytes, int]]) -> None:
    lines = ["id,label"]
    for row, (png, label) in enumerate(itertools.islice(itertools.cycle(examples), count)):
        folder, name = root / "train" / str(label), f"{row:07d}.png"
        if layout == "listed in a CSV":
            folder = root / "train"
            lines.append(f"{row:07d},{label}")
        elif layout == "paths in a CSV":  # Every folder has the same few file names.
            folder, name = root / "train" / f"c{row // 4}", f"{row % 4}.png"
            lines.append(f"{folder.name}/{name},{label}")
        elif layout == "flat test folder" and row >= 200:
            folder = root / "test"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png)
    if lines[1:]:
        (root / "train.csv").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6000, help="in the smaller set")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    fashion, examples = nbhelpers.load_data("fashion_mnist"), []
    for pixels, label in zip(fashion.x_train, fashion.y_train, strict=True):
        Image.fromarray(pixels[..., 0]).save(png := io.BytesIO(), "PNG")
        examples.append((png.getvalue(), label))

    print("| Layout | CPU seconds | Ratio | Peak memory, MiB | Ratio |\n" + "| --- " * 5 + "|")
    for layout in LAYOUTS:
        measured: dict[int, list[list[float]]] = {options.images: [], 10 * options.images: []}
        with tempfile.TemporaryDirectory() as scratch:
            for count in measured:
                write(Path(scratch, str(count)), layout, count, examples)
            for _, count in itertools.product(range(options.rounds), measured):
                arguments = {"data": str(count), "group_column": LAYOUTS[layout]}
                child = nbhelpers.start_processes(load, Path(scratch), 1, arguments)
                child.wait()
                measured[count].append(json.loads(child.output().splitlines()[-1]))
        cells = [layout]
        for column, digits in ((0, 1), (1, 0)):
            small, large = (
                statistics.median(r[column] for r in runs) for runs in measured.values()
            )
            cells += [f"{small:.{digits}f} to {large:.{digits}f}", f"{large / small:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
