"""The course's charts, in one style. Each function draws one figure and shows it."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython import get_ipython
from IPython.display import display
from matplotlib.ticker import MaxNLocator, NullLocator

__all__ = [
    "bars",
    "batch_split",
    "confusion_matrix",
    "images",
    "lines",
    "predictions",
    "shards",
    "timeline",
]

BLUE, RED = "#2a6fbb", "#c8402f"
COLOURS = [BLUE, "#e08a1e", "#2f9464", RED, "#7d5bb5", "#8c6d4f", "#d06fa8", "#6b7785"]


def _axes(title: str, size: tuple[float, float] = (7, 3.2)) -> Any:
    _, axes = plt.subplots(figsize=size, dpi=90, layout="constrained")
    axes.set_title(_literal(title), loc="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_prop_cycle(color=COLOURS)
    return axes


def _show(description: str) -> None:
    """In a notebook, the description becomes the picture's alternative text."""
    if getattr(get_ipython(), "kernel", None) is None:
        plt.show()
        return
    figure = plt.gcf()
    display(figure, metadata={"image/png": {"alt": description}})
    plt.close(figure)


def _literal(text: object) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return str(text).replace("$", r"\$")


def _mark(axes: Any, marks: Mapping[str, float] | None) -> None:
    for name, at in (marks or {}).items():
        axes.axvline(at, color=RED, linestyle="--", linewidth=1)
        beside = {"xytext": (4, 4), "textcoords": "offset points", "color": RED}
        axes.annotate(_literal(name), (at, 0), xycoords=axes.get_xaxis_transform(), **beside)


def lines(
    series: Mapping[str, Mapping[int, float]],
    title: str,
    x: str,
    y: str,
    log: str = "",
    marks: Mapping[str, float] | None = None,
) -> None:
    """One line for each {x: y} mapping. `log` names the logarithmic axes: "x", "y" or "xy".

    Each of `marks` is a labelled upright line at that x.
    """
    axes = _axes(title)
    _mark(axes, marks)
    for name, points in series.items():
        style = "o-" if len(points) <= 50 else "-"
        axes.plot(list(points), list(points.values()), style, markersize=4, label=_literal(name))
    axes.set(xlabel=x, ylabel=y, yscale="log" if "y" in log else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if "x" in log:
        ticks = sorted({at for points in series.values() for at in points})
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        if "y" not in log:
            highest = max((v for points in series.values() for v in points.values()), default=1)
            axes.set_ylim(0, highest * 1.15)
    axes.grid(alpha=0.25)
    if len(series) > 1:
        axes.legend(frameon=False)
    _show(f"{title}. A line chart of {y} against {x}, for: {'; '.join(map(str, series))}.")


def bars(
    values: Mapping[str, float | None],
    title: str,
    unit: str,
    digits: int = 0,
    flagged: Sequence[str] = (),
    marks: Mapping[str, float] | None = None,
    missing: str = "not measured",
) -> None:
    """Labelled horizontal bars. Those in `flagged` are hatched, and None reads as `missing`."""
    axes = _axes(title, (7, 1.1 + 0.42 * len(values)))
    _mark(axes, marks)
    drawn = axes.barh([_literal(name) for name in values], [v or 0 for v in values.values()])
    for bar, name in zip(drawn, values, strict=True):
        if name in flagged:
            bar.set(facecolor="white", edgecolor=RED, hatch="//")
    labels = [missing if v is None else f"{v:,.{digits}f}" for v in values.values()]
    axes.bar_label(drawn, labels, padding=4)
    sizes = [value for value in values.values() if value]
    if sizes and 0 < 50 * min(sizes) < max(sizes):  # Or the shortest bar would vanish.
        axes.set_xscale("log")
        axes.set_xlim(min(sizes) / 10, max(sizes) * 8)
        unit += ", on a log scale"
    else:
        axes.margins(x=0.15)
    axes.set_xlabel(unit)
    axes.invert_yaxis()
    read_out = "; ".join(f"{name}: {label}" for name, label in zip(values, labels, strict=True))
    _show(f"{title}. A bar chart, in {unit}. {read_out}.")


def timeline(rows: Mapping[str, Sequence[tuple[float, float]]], title: str, unit: str) -> None:
    """For each row, a block from each start to its end. Rows take two colours in turn."""
    axes = _axes(title, (7, 1.1 + 0.42 * len(rows)))
    for row, spans in enumerate(rows.values()):
        blocks = [(start, end - start) for start, end in spans]
        colour = COLOURS[(len(rows) - 1 - row) % 2]  # So that the last row is always alike.
        axes.broken_barh(blocks, (row - 0.35, 0.7), color=colour, edgecolor="white")
    axes.set_yticks(range(len(rows)), [_literal(name) for name in rows])
    axes.set_xlabel(unit)
    axes.invert_yaxis()
    _show(f"{title}. A timeline, in {unit}, with a row for each of: {'; '.join(rows)}.")


def images(pictures: Any, captions: Sequence[str], title: str, red: Sequence[bool] = ()) -> None:
    """A grid of images, eight to a row."""
    rows = math.ceil(len(pictures) / 8)
    figure, grid = plt.subplots(rows, 8, figsize=(9, 0.4 + 1.45 * rows), dpi=90)
    figure.set_layout_engine("constrained")
    figure.suptitle(_literal(title), x=0.01, ha="left", fontsize=11, fontweight="bold")
    for index, axes in enumerate(grid.flat):
        axes.axis("off")
        if index < len(pictures):
            axes.imshow(np.squeeze(pictures[index]), cmap="gray_r")
            colour = RED if len(red) and red[index] else "black"
            axes.set_title(_literal(captions[index]), fontsize=9, color=colour)
    _show(f"{title}. Captions: {'; '.join(map(str, captions))}.")


def predictions(
    pictures: Any, labels: np.ndarray, logits: np.ndarray, names: Sequence[str], mistakes: int = 8
) -> None:
    """Sixteen predictions: up to `mistakes` wrong ones, the most confident first, then others."""
    guesses = logits.argmax(axis=1)
    margin = logits.max(axis=1) - logits[np.arange(len(labels)), labels]
    wrong = [row for row in np.argsort(-margin)[:mistakes] if guesses[row] != labels[row]]
    rows = [*wrong, *np.flatnonzero(guesses == labels)][:16]
    captions = [f"said {names[guesses[row]]}\nis {names[labels[row]]}" for row in rows]
    title = "Test predictions, with the most confident mistakes first, in red"
    images(pictures[rows], captions, title, red=[row in wrong for row in rows])


def confusion_matrix(labels: np.ndarray, guesses: np.ndarray, names: Sequence[str]) -> None:
    """Counts of each (true, predicted) pair. Only mistakes are shaded, so that they stand out."""
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (labels, guesses), 1)
    axes = _axes("Confusion matrix (mistakes shaded)", (5.6, 5))
    mistakes = counts * (1 - np.eye(len(names)))
    axes.imshow(mistakes, cmap="Reds", vmin=0, vmax=1.6 * max(mistakes.max(), 1))
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= 20:
        ticks = [_literal(name) for name in names]
        axes.set_xticks(range(len(names)), ticks, rotation=90 * (max(map(len, ticks)) > 2))
        axes.set_yticks(range(len(names)), ticks)
        for row, column in zip(*np.nonzero(counts), strict=True):
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8)
    _show(f"A confusion matrix of {len(names)} classes, with {int(mistakes.sum())} mistakes.")


def shards(arrays: Mapping[str, Any], title: str) -> None:
    """Where JAX arrays live: each as a rectangle, cut into the blocks that the devices hold."""
    figure, grid = plt.subplots(1, len(arrays), figsize=(3 * len(arrays), 3.3), squeeze=False)
    figure.set(dpi=90, layout_engine="constrained")
    figure.suptitle(_literal(title), x=0.01, ha="left", fontsize=11, fontweight="bold")
    for axes, (name, array) in zip(grid.flat, arrays.items(), strict=True):
        rows, columns = (*array.shape, 1)[:2]  # Further axes are not drawn.
        holders: dict[tuple[range, range], list[int]] = {}
        for shard in array.addressable_shards:
            down, across = (*shard.index, slice(None))[:2]
            block = range(rows)[down], range(columns)[across]
            holders.setdefault(block, []).append(shard.device.id)
        for (down, across), ids in holders.items():
            copied = len(ids) > 1
            colour = "#4a5560" if copied else COLOURS[ids[0] % len(COLOURS)]
            corner = across.start, down.start
            axes.add_patch(plt.Rectangle(corner, len(across), len(down), fc=colour, ec="white"))
            numbers = textwrap.fill(", ".join(map(str, sorted(ids))), 24)
            is_narrow = len(across) < columns * 0.75
            caption = (
                f"devices\n{numbers}" if is_narrow else f"a copy on each of devices\n{numbers}"
            )
            axes.text(
                across.start + len(across) / 2,
                down.start + len(down) / 2,
                caption if copied else f"device {numbers}",
                color="white",
                ha="center",
                va="center",
                rotation=90 if len(across) < columns / 3 else 0,
                fontsize=9,
            )
        axes.set(xlim=(0, columns), ylim=(rows, 0), xticks=[0, columns], yticks=[0, rows])
        axes.set_title(f"{_literal(name)}\nshape {array.shape}", fontsize=10)
    _show(f"{title}. The blocks that each device holds of: {'; '.join(arrays)}.")


def batch_split(shares: Sequence[Any]) -> None:
    """One global batch above, and below it the share that each replica received."""
    total = sum(len(share) for share in shares)
    axes = _axes(f"A global batch of {total} over {len(shares)} replica(s)", (9, 2.4))
    axes.axis("off")
    spread, start = len(shares) - 1, 0
    for replica, share in enumerate(shares):
        left, middle = start + replica - spread / 2, len(share) / 2
        for y, x in ((2, start), (0, left)):
            colour = COLOURS[replica % len(COLOURS)]
            cells = axes.bar(x + np.arange(len(share)), 0.7, 0.94, y, align="edge", color=colour)
            axes.bar_label(cells, list(np.asarray(share)), label_type="center", color="white")
        arrow = {"arrowstyle": "->", "color": "gray"}
        axes.annotate("", (left + middle, 0.75), (start + middle, 1.95), arrowprops=arrow)
        axes.text(left + middle, -0.15, f"replica {replica}", ha="center", va="top", fontsize=9)
        start += len(share)
    axes.set_ylim(-0.6, 2.8)
    _show(f"A global batch of {total} examples, cut in order into {len(shares)} equal shares.")
