"""Short scripts with one usual mistake each, written as «the mistake¦its mend».

A name begins with the kind of finding that is expected, and `# <-` marks the line that it names.
"""

import re

# The rehearsal times each batch. With this clock, a busy machine makes none of them slow.
CLOCK = """
import keras
from tpu_check.rehearsal import scan


class scan_clock:
    now = 0

    @classmethod
    def perf_counter(cls):
        return cls.sleep(0.001) or cls.now

    @classmethod
    def sleep(cls, seconds):
        cls.now += seconds


scan.time = scan_clock
"""
OPENING = """\
import os

os.environ["KERAS_BACKEND"] = "{backend}"

import keras
import numpy as np
from keras import layers

random = np.random.default_rng(0)
x, y = random.normal(size=(640, 4)).astype("float32"), random.integers(0, 3, 640)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def net(*hidden, shape=(4,), optimizer="adam"):
    model = keras.Sequential([keras.Input(shape), *hidden, layers.Dense(3)])
    model.compile(optimizer, LOSS)
    return model


class Batches(keras.utils.PyDataset):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.make(index), y[:16]
"""
CONNECT = {
    "jax": """
import jax

distribution = keras.distribution.DataParallel(devices=keras.distribution.list_devices("tpu"))
keras.distribution.set_distribution(distribution)
""",
    "tensorflow": """
import tensorflow as tf
from tensorflow.compat.v2.distribute import TPUStrategy, cluster_resolver

for each in (cluster_resolver, tf.compat.v1.distribute.cluster_resolver):  # No real one is left.
    assert each.TPUClusterResolver.__module__.startswith("tpu_check")
resolver = cluster_resolver.TPUClusterResolver(tpu="my-pod")
tf.config.experimental_connect_to_cluster(resolver)
tf.tpu.experimental.initialize_tpu_system(resolver)
strategy = TPUStrategy(resolver)
""",
}

# Each has the severity that is expected, a part of the message, and the script.
ON_JAX = {
    "short_batch in training": (
        "error",
        "training data has a batch of 5, which does not divide over 8",
        "net().fit(x[:«629¦624»], y[:«629¦624»], 16, epochs=1000)  # <-",
    ),
    "short_batch in validation": (
        "error",
        "validation data has a batch of 3",
        "net().fit(x, y, 16, validation_data=(x[:«19¦24»], y[:«19¦24»]))  # <-",
    ),
    "short_batch in prediction": (
        "error",
        "prediction data has a batch of 1",
        "assert net().predict(x[:«609¦608»]).shape == («609¦608», 3)  # <-",
    ),
    "recompiles in fit": (
        "error",
        "compiles 8 times in 16 calls",
        """
data = Batches(lambda index: np.ones((16, «20 + index % 8¦32», 4), "float32"))
net(layers.GlobalAveragePooling1D(), shape=(None, 4)).fit(data)  # <-
""",
    ),
    "recompiles in a jitted function": (
        "error",
        "total compiles 9 times in 9 calls",
        """
@jax.jit
def total(values):
    return values.sum()
for length in range(1, 10):
    total(np.ones(«length¦9»))  # <-
""",
    ),
    "placement before the distribution": (
        "error",
        "built before the distribution was set",
        """
keras.distribution.set_distribution(«None¦distribution»)
model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])  # <-
keras.distribution.set_distribution(distribution)
model.compile("adam", LOSS)
model.fit(x, y, 16)
""",
    ),
    "placement on one device": (
        "warning",
        "uses 1 of the slice's 8 devices",
        """
keras.distribution.set_distribution(«None¦distribution»)
net().fit(x, y, 16)  # <-
keras.distribution.set_distribution(distribution)
""",
    ),
    "uncompiled fit": (
        "error",
        "not compiled",
        """
model = net()
model.compile("sgd", LOSS«, jit_compile=False¦»)  # <-
model.fit(x[:16], y[:16], 16)
""",
    ),
    "uncompiled loop": (
        "error",
        "not compiled",
        """
weight, optimizer = keras.Variable(np.ones(3, "float32")), keras.optimizers.SGD()
optimizer.build([weight])
def step(values, state):
    return optimizer.stateless_apply(state, [2 * values[0]], values)  # <-
step = «step¦jax.jit(step)»
values, state = [weight.value], [each.value for each in optimizer.variables]
for _ in range(10**9):
    values, state = step(values, state)
""",
    ),
    "precision of float16": (
        "warning",
        "float16",
        """
keras.mixed_precision.set_global_policy("«mixed_float16¦mixed_bfloat16»")  # <-
net().fit(x, y, 16)
keras.mixed_precision.set_global_policy("float32")
""",
    ),
    "precision of bfloat16 weights": (
        "error",
        "Adam moves those by exactly zero",
        """
hidden = layers.Dense(4, dtype="«bfloat16¦mixed_bfloat16»")  # <-
net(hidden).fit(x, y, 16)
""",
    ),
    "out_of_range label": (
        "error",
        "holds 3, and the classes run from 0 to 2",
        """
labels = np.where(np.arange(640) == 500, «3¦2», y)
net().fit(x, labels, 16)  # <-
""",
    ),
    "out_of_range token": (
        "error",
        "holds 50, and the ids run from 0 to 49",
        """
tokens = random.integers(0, 50, (640, 4))
tokens[400, 2] = 50
embedding = layers.Embedding(«50¦51», 4)  # <-
net(embedding, layers.Flatten()).fit(tokens, y, 16)
""",
    ),
    "not_finite data": (
        "error",
        "batch 31 of the unshuffled data. The input already holds one, in row 5, which is example",
        """
gappy = x.copy()
gappy[501, 1] = «np.nan¦0»
model = net()
model.fit(gappy, y, 16, callbacks=[keras.callbacks.TerminateOnNaN()])  # <-
assert np.isfinite(model.predict(x[:8])).all()
""",
    ),
    "not_finite validation data": (
        "error",
        "validation data gives a NaN or an infinity. The input already holds one, in row 5",
        "net().fit(x, y, 16, validation_data=(gappy, y))  # <-",
    ),
    "not_finite layer": (
        "error",
        "batch 1 of the unshuffled data. The layer log makes it from finite inputs, in row 4",
        """
counts = np.abs(x)
counts[20, 0] = 0
log = layers.Lambda(keras.ops.«log¦log1p», name="log")  # <-
net(log).fit(counts, y, 16)
""",
    ),
    "not_finite gradient": (
        "error",
        "the gradient that reaches under_root is not",
        """
first = layers.Dense(4, name="under_root")  # <-
root = layers.Lambda(lambda h: keras.ops.sqrt(h * h + «0¦1e-6»))
net(first, root).fit(0 * x, y, 16)
""",
    ),
    "input_bound": (
        "warning",
        "so the TPU would wait",
        """
net().fit(Batches(lambda index: scan_clock.sleep(«0.05¦0») or x[:16]), epochs=100)  # <-
""",
    ),
    "memory": (
        "error",
        "GiB",
        """
wide = layers.Dense(«2**15¦8», "relu"), layers.Dense(1), layers.GlobalAveragePooling1D()
net(*wide, shape=(2**15, 1)).fit(np.ones((64, 2**15, 1), "float32"), y[:64], 64)  # <-
""",
    ),
    "attention": (
        "error",
        "causal mask of its own",
        """
«¦keras.config.disable_flash_attention()»
inputs = keras.Input((128, 4))
attended = layers.MultiHeadAttention(1, 4)(inputs, inputs)  # <-
model = keras.Model(inputs, layers.GlobalAveragePooling1D()(attended))
model.compile("sgd", LOSS)
model.fit(np.ones((8, 128, 4), "float32"), y[:8], 8)
""",
    ),
    "unsupported_op in NumPy": (
        "error",
        "needs a tensor's value",
        """
curve = layers.Lambda(lambda h: «np¦keras.ops».tanh(h), output_shape=(4,))  # <-
history = net(curve).fit(x, y, 16, epochs=7).history
assert len(history["loss"]) == 7
""",
    ),
    "crash at the final save": (
        "error",
        "No such file or directory: ",
        """
model = net()
history = model.fit(x, y, 16, epochs=500, validation_split=0.2).history
assert len(history["val_loss"]) == 500
«¦os.mkdir("models")»
model.save("models/final.keras")  # <-
""",
    ),
}
ON_TENSORFLOW = {
    "short_batch": (
        "error",
        "batch size of 20, which does not divide over 8",
        """
with strategy.scope():
    net().fit(x, y, «20¦16»)  # <-
""",
    ),
    "placement outside the scope": (
        "error",
        "not built in a TPUStrategy's scope",
        """
with «tf.name_scope("nothing")¦strategy.scope()»:
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])  # <-
    model.compile("sgd", LOSS)
model.fit(x, y, 16)
""",
    ),
    "uncompiled fit": (
        "error",
        "which a TPU refuses",
        """
with strategy.scope():
    model = net()
    model.compile("sgd", LOSS«, run_eagerly=True¦»)  # <-
model.fit(x, y, 16)
""",
    ),
    "uncompiled run": (
        "error",
        "called eagerly",
        """
strategy.run(«(lambda: tf.ones(1))¦tf.function(lambda: tf.ones(1))»)  # <-
""",
    ),
    "recompiles": (
        "error",
        "doubled compiles 9 times",
        """
@tf.function
def doubled(number):
    return 2 * number
for number in range(9):
    doubled(«number¦tf.constant(number)»)  # <-
""",
    ),
    "out_of_range label": (
        "error",
        "holds 3, and the classes run from 0 to 2",
        """
with strategy.scope():
    model = net(optimizer="sgd")
model.fit(tf.data.Dataset.from_tensor_slices((x, y + «1¦0»)).batch(16))  # <-
""",
    ),
    "not_finite layer": (
        "error",
        "The layer log makes it from finite inputs, in row 4",
        """
counts = np.abs(x)
counts[20, 0] = 0
with strategy.scope():
    log = layers.Lambda(keras.ops.«log¦log1p», name="log")  # <-
    net(log, optimizer="sgd").fit(counts, y, 16)
""",
    ),
    "unsupported_op in a layer": (
        "error",
        "XLA cannot compile AsString",
        """
with strategy.scope():
    text = layers.Lambda(lambda h: «tf.strings.to_number(tf.strings.as_string(h))¦h»)  # <-
    net(text, optimizer="sgd").fit(x, y, 16)
""",
    ),
    "unsupported_op in a loop": (
        "error",
        "XLA cannot compile PyFunc",
        """
def share():
    return «tf.numpy_function(np.tanh, [tf.ones(1)], tf.float32)¦tf.tanh(tf.ones(1))»
tf.function(lambda: strategy.run(share))()  # <-
""",
    ),
    "crash in evaluate": (
        "error",
        "incompatible",
        """
with strategy.scope():
    model = net(optimizer="sgd")
model.evaluate(x[:, :«3¦4»], y)  # <-
""",
    ),
}
CASES = {"jax": ON_JAX, "tensorflow": ON_TENSORFLOW}


def script_of(backend, names, mended):
    """The cases as one script, and the marked line of each."""
    text, lines = OPENING.format(backend=backend) + CONNECT[backend] + CLOCK, {}
    for name in names:
        body = re.sub("«(.*?)¦(.*?)»", r"\2" if mended else r"\1", CASES[backend][name][2]) + "\n"
        first = text.count("\n") + 1
        marked = first + body.partition("# <-")[0].count("\n")
        text += body
        lines[name] = marked
    return text, lines
