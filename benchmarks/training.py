"""Race the cells of lessons 5 and 15 against `fit` on full MNIST.

Every recipe trains the same model with Adam, on the same data, batch and steps. On a CPU they
take turns, an epoch each, so that a slow moment of the machine falls on all alike. An accelerator
can be held by one process only, so there they run one after another.

The recipes on TensorFlow keep a metric, and those on JAX keep none. On one device no recipe has a
strategy, though lesson 5 itself has one there, and is a little slower.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.recipes import RECIPES, compete
from nbhelpers.diagnosis import choose_backend
from nbhelpers.machine import inspect_machine

USUAL = {"batch_size": 200}
# One Dense layer takes less time than a call from Python does, as small models do on a TPU.
LIGHT = {"batch_size": 24, "steps_per_epoch": 1000}


def race(recipes: list[str], replicas: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    context, lanes = multiprocessing.get_context("spawn"), {}
    for recipe in recipes:
        lanes[recipe], theirs = context.Pipe()
        context.Process(
            target=compete, args=(recipe, replicas, options, theirs), daemon=True
        ).start()
        theirs.close()

    def turn(recipe: str) -> Any:
        lanes[recipe].send("go")
        return lanes[recipe].recv()

    rows = {
        recipe: {"model": options.model, "recipe": recipe, **lanes[recipe].recv()}
        for recipe in recipes
    }
    seconds: dict[str, list[float]] = {recipe: [] for recipe in recipes}
    for epoch in range(options.epochs):
        print(f"epoch {epoch + 1} of {options.epochs}", file=sys.stderr)
        first = epoch % len(recipes)
        for recipe in recipes[first:] + recipes[:first]:
            seconds[recipe].append(turn(recipe))
    for recipe, row in rows.items():
        row |= turn(recipe)
        cold, *warm = seconds[recipe]
        row["warm_ms"] = [1000 * each for each in warm]
        row["median_ms"] = statistics.median(row["warm_ms"])
        row["compile_seconds"] = (
            max(cold - row["median_ms"] / 1000, 0) * row["steps"] / options.epochs
        )
    for child in multiprocessing.active_children():
        child.join()
    return list(rows.values())


def add_ratios(rows: list[dict[str, Any]]) -> None:
    """Each tuned recipe against the fastest `fit` on its own backend, and the textbook's."""
    milliseconds = {row["recipe"]: row["median_ms"] for row in rows}
    peak = max(row["peak_flops"] or 0 for row in rows)
    for row in rows:
        ours = RECIPES[row["recipe"]]
        if ours.tuned:
            same_backend = [name for name in milliseconds if RECIPES[name].backend == ours.backend]
            best_fit = min(milliseconds[name] for name in same_backend if not RECIPES[name].tuned)
            row["against_best_fit"] = best_fit / row["median_ms"]
            if "textbook" in same_backend:
                row["against_textbook"] = milliseconds["textbook"] / row["median_ms"]
        row["share_of_peak"] = row["flops_a_step"] / (row["median_ms"] / 1000) / peak


def as_table(rows: list[dict[str, Any]]) -> str:
    headings = ["Model", "Device", "Recipe", "ms a step (range)", "Against the best fit"]
    headings += ["Against the textbook", "Compile, s", "Accuracy", "Of peak"]
    table = [headings, ["---"] * len(headings)]
    for row in rows:
        speedups = [row.get("against_best_fit"), row.get("against_textbook")]
        table.append(
            [
                row["model"],
                f"{row['device']} x{row['replicas']}",
                row["recipe"],
                f"{row['median_ms']:.3g} ({min(row['warm_ms']):.3g} to {max(row['warm_ms']):.3g})",
                *(f"{speedup:.2f}x" if speedup else "" for speedup in speedups),
                f"{row['compile_seconds']:.1f}",
                f"{row['accuracy']:.4f}",
                f"{row['share_of_peak']:.0%}",
            ]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def options_for(model: str, given: argparse.Namespace) -> argparse.Namespace:
    """The command line's options, over this model's defaults."""
    chosen = {name: value for name, value in vars(given).items() if value is not None}
    defaults = vars(given) | (LIGHT if model == "light" else USUAL)
    return argparse.Namespace(**defaults | chosen | {"model": model})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["mlp", "light", "small_cnn", "wide_cnn"]
    parser.add_argument("--model", nargs="+", default=models[:2], choices=models)
    parser.add_argument("--batch-size", type=int, help="default: 200, or 24 for light")
    parser.add_argument("--epochs", type=int, default=5, help="the first is not timed")
    parser.add_argument("--steps-per-epoch", type=int, help="default: a pass, or 1000 for light")
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 8], help="on a CPU")
    parser.add_argument("--device", default="auto", choices=["auto", "tpu", "gpu", "cpu"])
    parser.add_argument("--tpu-name", default="local")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    races = [options_for(model, options) for model in options.model]
    uneven = any(n < 1 or each.batch_size % n for each in races for n in options.replicas)
    if options.epochs < 2 or uneven:
        parser.error("give 2 or more epochs, and a batch size that divides over the replicas")

    machine, remote = inspect_machine(), options.tpu_name != "local"
    on_tpu = options.device != "cpu" and (machine.chip or remote)
    accelerated = on_tpu or (options.device != "cpu" and Path("/dev/nvidiactl").exists())
    backends = ["tensorflow", "jax"]
    if on_tpu:
        backends = [choose_backend("auto", machine, options.tpu_name)]
        print(f"Racing {backends[0]} alone: a TPU's library serves one backend.", file=sys.stderr)
    rows = []
    for each, replicas in itertools.product(races, [1] if accelerated else options.replicas):
        recipes = [name for name, recipe in RECIPES.items() if recipe.backend in backends]
        unsuited = {"textbook"} if each.model == "light" else set()
        if accelerated or replicas > 1:
            unsuited |= {"fit_xla"}
        recipes = [name for name in recipes if name not in unsuited]
        heats = [[recipe] for recipe in recipes] if accelerated else [recipes]
        try:
            finished = [row for heat in heats for row in race(heat, replicas, each)]
        except (EOFError, ConnectionError):
            sys.exit("A recipe failed; its error is above.")
        add_ratios(finished)
        rows += finished
    print(as_table(rows))
    print(f"Matrix-product peak: {max(row['peak_flops'] or 0 for row in rows) / 1e9:,.0f} GFLOP/s")
    if options.json:
        record = {"options": vars(options), "versions": machine.packages, "rows": rows}
        options.json.write_text(json.dumps(record, indent=2, default=str))


if __name__ == "__main__":
    main()
