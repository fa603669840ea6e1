"""The runs that preflight's estimate is measured against, and how to make each one's model.

docs/measurements.md gives the sources of the published times.
"""

from functools import partial
from typing import Any, NamedTuple

import tpu_check
from tpu_check.targets import TARGETS

# The estimate's rules and constants were chosen with these in view, and with no others.
MEMORY_CHOSEN_ON = {
    *("GPT, batch 2", "GPT, batch 4", "GPT, batch 6", "2.1 B, replicated", "2.1 B, fsdp"),
    *("ResNet50", "MobileNetV2", "EfficientNetB0", "hungry", "awkward", "lesson 14's model"),
    *("+ sharded weights", "sharded float32"),
}


class Published(NamedTuple):
    model: str
    source: int
    tpu: str
    rows: int  # For one replica.
    milliseconds: float
    role: str = "held out"  # Or "chosen on", or "not counted".

    @property
    def name(self) -> str:
        return f"{self.model}, {self.tpu}, {self.rows}"


PUBLISHED = [
    Published("ResNet-50, bfloat16", 1, "v3-8", 128, 126.6, "chosen on"),
    Published("ResNet-50, bfloat16", 1, "v3-32", 32, 60.4),
    Published("ResNet-50, bfloat16", 1, "v2-32", 32, 71.9),
    Published("ResNet-50, float32", 2, "v4-8", 128, 72.4, "chosen on"),
    Published("ResNet-RS-50, 160 px", 3, "v3-8", 128, 70, "chosen on"),
    Published("ResNet-RS-101, 160 px", 3, "v3-8", 128, 120, "chosen on"),
    Published("ResNet-RS-101, 192 px", 3, "v3-8", 128, 170),
    Published("ResNet-RS-152, 192 px", 3, "v3-8", 128, 240),
    Published("ResNet-RS-152, 224 px", 3, "v3-8", 128, 320),
    Published("tpuchat's GPT", 4, "v6e-1", 1, 37),
    Published("tpuchat's GPT", 4, "v6e-1", 2, 65, "chosen on"),
    Published("tpuchat's GPT", 4, "v6e-1", 4, 126, "chosen on"),
    Published("tpuchat's GPT", 4, "v6e-1", 6, 198, "chosen on"),
    Published("8192 x 8192 product", 4, "v6e-1", 8192, 1.77),
    Published("8192 x 8192 product", 5, "v5e-1", 8192, 6.047, "chosen on"),
    Published("4096 x 4096 product", 5, "v5e-1", 4096, 0.827),
    Published("EfficientNet-B6, 380 px", 6, "v3-8", 32, 421, "chosen on"),
    Published("EfficientNet-B6, 512 px", 6, "v3-8", 32, 762),
    # The guide does not say which of the two chips it had.
    Published("wide_cnn", 7, "v2-8", 25, 10, "not counted"),
    Published("wide_cnn", 7, "v3-8", 25, 10, "not counted"),
]


def _arguments(model: str) -> dict[str, Any]:
    from benchmarks.models import large, published, small

    if model.endswith("product"):
        return published.product(int(model.split()[0]))
    half = "mixed_bfloat16"
    builders = small.builders() | {
        "tpuchat's GPT": published.gpt,
        "2.1 B": large.TWO_BILLION,
        "Gemma 7B's shape": large.GEMMA_7B,
        "Gemma 7B's shape, LoRA": partial(large.GEMMA_7B, 4),
        "ResNet-50, bfloat16": partial(published.resnet, 50, 224, half),
        "ResNet-50, float32": partial(published.resnet, 50, 224, "float32"),
    }
    for depth, side in ((50, 160), (101, 160), (101, 192), (152, 192), (152, 224)):
        builders[f"ResNet-RS-{depth}, {side} px"] = partial(
            published.resnet, depth, side, half, True
        )
    for side in (380, 512):
        builders[f"EfficientNet-B6, {side} px"] = partial(published.efficientnet_b6, side)
    return {"model": builders[model]}


def estimate_recorded(run: dict[str, Any]) -> tpu_check.Report:
    """On the backend in use, which should be the run's own."""
    from benchmarks.models.large import tensor_parallel
    from benchmarks.models.lessons import lesson_16_cases

    if run["model"] == "lesson 16's GPT":
        return tpu_check.preflight(**lesson_16_cases()[run["name"]], method="estimate")
    layout = tensor_parallel if run["layout"] == "tensor parallel" else run["layout"]
    where = {"tpu": run["tpu"], "batch_size": run["batch_size"], "layout": layout}
    return tpu_check.preflight(**_arguments(run["model"]), **where, method="estimate")


def estimate_published(run: Published) -> tpu_check.Report:
    """On JAX."""
    batch_size, arguments = run.rows * TARGETS[run.tpu].replicas, _arguments(run.model)
    return tpu_check.preflight(**arguments, tpu=run.tpu, batch_size=batch_size, method="estimate")
