"""Names that older tutorials use, and what replaces each. Troubleshooting shows this table too."""

import re
from typing import NamedTuple


class Removed(NamedTuple):
    name: str
    pattern: str  # Is looked for in the exception, the line that failed and the modules below it.
    replacement: str


REMOVED = [
    Removed(
        "`has no attribute 'contrib'`, or `keras_to_tpu_model`, or `TPUEstimator`",
        r"keras_to_tpu_model|tensorflow\.contrib|attribute 'contrib'|name 'contrib'"
        r"|attribute 'estimator'|TPUEstimator",
        "On Colab's TPU, call `fit` on JAX, with `keras.distribution.DataParallel`. "
        "On TensorFlow, build and compile in a `tf.distribute.TPUStrategy`'s scope.",
    ),
    Removed(
        "`sync_to_cpu()`",
        r"sync_to_cpu",
        "Save the model, and load it outside the strategy's scope.",
    ),
    Removed(
        "`KeyError: 'COLAB_TPU_ADDR'`, or `KeyError: 'TPU_NAME'`",
        r"COLAB_TPU_ADDR|KeyError: 'TPU_NAME'",
        'JAX needs no address. On TensorFlow, use `TPUClusterResolver("local")`.',
    ),
    Removed(
        "`jax.tools.colab_tpu.setup_tpu()`",
        r"colab_tpu|setup_tpu",
        "Delete it. JAX finds the TPU by itself.",
    ),
    Removed(
        "`tensorflow.python.keras`",
        r"tensorflow\.python\.keras|tensorflow\.python import keras",
        "That is a private copy of Keras 2. Import everything from `keras`.",
    ),
    Removed(
        "`tf.train.AdamOptimizer`, or `tf.train.RMSPropOptimizer`",
        r"train\.\w+Optimizer|train' has no attribute '\w+Optimizer|CrossShardOptimizer",
        "Use one of `keras.optimizers`. The strategy adds up the replicas' gradients.",
    ),
    Removed(
        "`tf.Session`, or `tf.placeholder`",
        r"no attribute '(Session|InteractiveSession|placeholder|get_session)'",
        'Use a `tf.function`, and `tf.config.list_logical_devices("TPU")` for the devices.',
    ),
    Removed(
        "`experimental_run_v2`, or `experimental_steps_per_execution`",
        r"experimental_run_v2|experimental_steps_per_execution",
        "Use `strategy.run`, and `steps_per_execution`.",
    ),
    Removed(
        "`fit_generator`",
        r"attribute '(fit|evaluate|predict)_generator'",
        "Give the generator to `fit`.",
    ),
    Removed("`Adam(lr=...)`", r"not recognized: \{'lr'", "Write `learning_rate=`."),
    Removed("`metric.reset_states()`", r"attribute 'reset_states'", "Call `reset_state()`."),
    Removed(
        '`save_weights("model.h5")`',
        r"must end in `\.weights\.h5`",
        "Use a name that ends in `.weights.h5`.",
    ),
    Removed(
        "A Keras variable passed to `jax.jit`",
        r"(?=.*keras[\w.]*Variable).*(valid JAX type|abstract array)|__jax_array__",
        "Pass its array, as in `[v.value for v in model.trainable_variables]`.",
    ),
]


def replacement_for(text: str) -> str | None:
    found = next((each for each in REMOVED if re.search(each.pattern, text)), None)
    return found and f"Older tutorials do this, and it no longer works. {found.replacement}"
