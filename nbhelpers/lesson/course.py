"""What each lesson declares and needs."""

from typing import NamedTuple

COMMON = ("device", "tpu_name", "replicas", "preset", "seed", "output_dir")
RECIPE = ("epochs", "steps_per_epoch", "batch_size", "learning_rate")
TRAINING = ("model", *RECIPE, "steps_per_execution")
VALIDATED = (*TRAINING, "min_accuracy")
LIVE = (*VALIDATED, "seed")
# Where a lesson reads these itself, its page shows a number, and nothing would fill in a None.
NUMBERS = ("epochs", "learning_rate", "steps_per_execution")
OWN_DATA = (
    *("data", "image_size", "splits", "labels", "id_column", "label_column", "image_feature"),
    *("label_feature", "id_feature", "submission", "backbone_weights", "balance_classes"),
    *("patience", "preflight_tpu", "preflight_method", "photo", "checkpoint_dir"),
)
COMPETITION = (
    *("data", "model_preset", "input_column", "target_columns", "task", "group_column", "folds"),
    *("submission", "epochs", "batch_size", "learning_rate", "min_accuracy"),
)


class Lesson(NamedTuple):
    backend: str | None  # None if that is a parameter.
    parameters: tuple[str, ...] = ()  # Beside the common ones.
    extras: tuple[str, ...] = ()
    on_jax: str | None = None  # The lesson that comes nearest to one that is TensorFlow's alone.
    tf_data: bool = True  # Whether it needs TensorFlow to read its data, whatever its backend.
    live: tuple[str, ...] = ()  # Parameters that its cells read when they run, and so may change.


LESSONS = {
    "00_quickstart": Lesson("jax", tf_data=False),
    "01_connect": Lesson("tensorflow", on_jax="13_keras_on_jax"),
    "02_strategy": Lesson("tensorflow", on_jax="15_jax_custom_loop"),
    "03_keras_fit": Lesson("tensorflow", VALIDATED, on_jax="13_keras_on_jax", live=LIVE),
    "04_custom_loop": Lesson("tensorflow", VALIDATED, on_jax="15_jax_custom_loop", live=LIVE),
    "05_multi_step": Lesson("tensorflow", VALIDATED, on_jax="15_jax_custom_loop", live=LIVE),
    "06_cpu_inference": Lesson(None, (*VALIDATED, "model_file"), live=(*LIVE, "model_file")),
    "07_input_pipeline": Lesson(None, TRAINING),
    "08_fashion_cnn": Lesson(None, (*VALIDATED, "target_accuracy", "compare_with")),
    "09_imdb_lstm": Lesson(None, VALIDATED),
    "10_preflight": Lesson(None, ("preflight_method",)),
    "11_checkpoints": Lesson(None, (*TRAINING, "checkpoint_dir")),
    "12_multi_worker": Lesson("tensorflow", TRAINING, on_jax="18_jax_multi_host"),
    "13_keras_on_jax": Lesson("jax", TRAINING),
    "14_your_own_model": Lesson(None, (*VALIDATED, *OWN_DATA)),
    "15_jax_custom_loop": Lesson("jax", TRAINING),
    "16_sharded_transformer": Lesson("jax", RECIPE, ("orbax",)),
    "17_finetune_language_model": Lesson(
        "jax", ("model_preset", "text_file", *RECIPE), ("keras_hub",)
    ),
    "18_jax_multi_host": Lesson("jax", ("epochs", "batch_size", "learning_rate"), ("orbax",)),
    "19_why_is_it_slow": Lesson("jax", extras=("grain",), tf_data=False),
    "20_why_is_it_wrong": Lesson("jax", tf_data=False),
    "21_instruction_tuning": Lesson(
        "jax", ("model_preset", "pairs_file", "checkpoint_dir", *RECIPE), ("keras_hub",)
    ),
    "22_competition": Lesson("jax", COMPETITION, ("keras_hub", "sklearn")),
}
JAX_COUNTERPARTS = {name: lesson.on_jax for name, lesson in LESSONS.items() if lesson.on_jax}
CPU_ONLY = ("10_preflight", "12_multi_worker", "18_jax_multi_host")
