"""The runs that preflight's estimate is measured against, and how to make each one's model.

Other people timed the published and the logged runs on real TPUs, and those figures are theirs. We
rebuilt their models in Keras on JAX.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tpu_check
from tpu_check.targets import TARGETS

SOURCES = """\
1. Flax's ImageNet example (google/flax, examples/imagenet/README.md): wall time over 125,100 steps,
   with input, evaluation and checkpoints, and so an upper bound.
2. A user's log in pytorch/xla pull request 6053, on synthetic data. The batch and precision are the
   script's defaults, and the chip is inferred from its four devices.
3. tensorflow/tpu, models/official/resnet/resnet_rs/README.md, rounded to 10 ms. The batch of 128 is
   taken to be for each of eight cores.
4. vorushin/tpuchat, LOG.md at 6e4245e. Its weights start as bfloat16, but its float32 learning rate
   promotes them in the first step, so it is rebuilt in float32.
5. The matrix product page of JAX's Pallas documentation, timed from the host.
6. Table 2 of the EfficientNetV2 paper (Tan and Le, 2021), in images a second on each core. Its
   batch is taken to be one core's.
7. TensorFlow's TPU guide (https://www.tensorflow.org/guide/tpu), with 50 steps an execution. It
   does not say which of two chips it had, so it is not counted.

The logs from Kaggle, whose TPUs we take to be v3-8s, are in these repositories on GitHub. A number
names a notebook under "Model backlog/Train". Most logs include validation or input. All but GPT-2
used Keras on TensorFlow, and we rebuilt them in float32 with Adam unless their row says otherwise.
Those marked "hours only" were used to choose the cost of a call.

8. dimitreOliveira/Jigsaw-Multilingual-Toxic-Comment-Classification: 47, 11, 102, 28, 1 and 109.
9. Sebastian-Koenig/Flower-Classification-with-TPUs.
10. yaheaal/Plant-Pathology-2020-FGVC7.
11. dimitreOliveira/melanoma-classification: 23, 2 and 102.
12. windmaple/LLM_from_scratch.JAX, which is in Flax, with 1,024 tokens.
13. dimitreOliveira/CommonLit-Readability-Prize: 3."""

# The estimate's rules and constants were chosen with these in view. Four had the held-out runs in
# view too: the wider range for gathered weights, a convolution's tile axes, the allowance for code,
# and Adam reading each array once.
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
    Published("wide_cnn", 7, "v2-8", 25, 10, "not counted"),
    Published("wide_cnn", 7, "v3-8", 25, 10, "not counted"),
]


class Logged(NamedTuple):
    """A run on one of Kaggle's v3-8s, whose time includes whatever its notebook did."""

    model: str
    source: int
    batch_size: int
    milliseconds: float
    one_step_a_call: bool
    role: str  # "hours only" is for a run whose step is known from another, with many in a call.


LOGGED = [
    Logged("XLM-R base, 192 tokens", 8, 128, 112, False, "chosen on"),
    Logged("XLM-R base, 192 tokens", 8, 128, 186, True, "hours only"),
    Logged("XLM-R large, 192 tokens", 8, 128, 303, False, "chosen on"),
    Logged("XLM-R large, 192 tokens", 8, 128, 419, True, "hours only"),
    Logged("EfficientNet-B7, 512 px", 9, 128, 942, True, "chosen on"),
    Logged("EfficientNet-B7, 800 px", 10, 64, 1545, True, "chosen on"),
    Logged("Pre-activation ResNet152, 512 px", 11, 256, 819, True, "chosen on"),
    Logged("GPT-2 124 M, bfloat16", 12, 72, 254, True, "chosen on"),
    Logged("DistilBERT, 512 tokens", 8, 512, 550, False, "held out"),
    Logged("XLM-R large, 224 tokens", 8, 128, 346, False, "held out"),
    Logged("RoBERTa large, 256 tokens", 13, 64, 260, True, "held out"),
    Logged("DenseNet201, 512 px", 9, 128, 611, True, "held out"),
    Logged("EfficientNet-B3, 256 px", 11, 1024, 538, True, "held out"),
    Logged("EfficientNet-B4, 384 px", 11, 256, 480, True, "held out"),
]
STEPS_IN_AN_HOUR = 3600  # At a second each, so that a run's hours are its seconds for one step.


def estimate_logged(run: Logged) -> tpu_check.Report:
    """On JAX. Its hours can be read as the seconds of one step."""
    from benchmarks.models import logged

    builders: dict[str, Callable[[], Any]] = {
        "XLM-R base, 192 tokens": partial(logged.encoder, 12, 768, 192),
        "XLM-R large, 192 tokens": partial(logged.encoder, 24, 1024, 192),
        "XLM-R large, 224 tokens": partial(logged.encoder, 24, 1024, 224),
        "DistilBERT, 512 tokens": partial(logged.encoder, 6, 768, 512, words=119_547),
        "RoBERTa large, 256 tokens": partial(logged.encoder, 24, 1024, 256, words=50_265),
        "GPT-2 124 M, bfloat16": logged.gpt_2,
        "Pre-activation ResNet152, 512 px": partial(logged.preactivation_resnet, 152, 512),
        "DenseNet201, 512 px": partial(logged.classifier, "DenseNet201", 512, 104),
        "EfficientNet-B3, 256 px": partial(logged.classifier, "EfficientNetB3", 256, 2),
        "EfficientNet-B4, 384 px": partial(logged.classifier, "EfficientNetB4", 384, 2),
        "EfficientNet-B7, 512 px": partial(logged.classifier, "EfficientNetB7", 512, 104),
        "EfficientNet-B7, 800 px": partial(logged.classifier, "EfficientNetB7", 800, 4),
    }

    def build() -> Any:
        model = builders[run.model]()
        model.steps_per_execution = 1 if run.one_step_a_call else STEPS_IN_AN_HOUR
        return model

    examples = run.batch_size * STEPS_IN_AN_HOUR
    return tpu_check.preflight(build, "v3-8", run.batch_size, examples=examples, method="estimate")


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
