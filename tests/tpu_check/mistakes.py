"""Short scripts with one usual mistake each, written as «the mistake¦its mend».

A name begins with the kind of finding that is expected, and `# <-` marks the line that it names.
Preflight must give the same finding for each name that is not in `ONLY_IN_A_REHEARSAL`.
"""

import re

# The rehearsal times each batch. With this clock, a busy machine makes none of them slow.
CLOCK = """
import keras
from tpu_check.data import reader


class scan_clock:
    now = 0

    @classmethod
    def perf_counter(cls):
        return cls.sleep(0.001) or cls.now

    @classmethod
    def sleep(cls, seconds):
        cls.now += seconds


reader.time = scan_clock
"""
OPENING = """\
import os
from unittest import mock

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
scope = distribution.scope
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
scope = strategy.scope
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
model = keras.Sequential([keras.Input((4,)), layers.Dense(3)], name="early")  # <-
keras.distribution.set_distribution(distribution)
model.compile("adam", LOSS)
model.fit(x, y, 16)
""",
    ),
    "placement of a part": (
        "error",
        "built before the distribution was set",
        """
keras.distribution.set_distribution(«None¦distribution»)
base = keras.Sequential([keras.Input((4,)), layers.Dense(4)], name="base")  # <-
keras.distribution.set_distribution(distribution)
net(base).fit(x, y, 16)
""",
    ),
    "placement with a short batch": (
        "warning",
        "must then divide over 8 devices, and the batch of 5 does not",
        """
keras.distribution.set_distribution(«None¦distribution»)
net().fit(x[:«629¦624»], y[:«629¦624»], 16)  # <-
keras.distribution.set_distribution(distribution)
""",
    ),
    "uncompiled after unfreezing": (
        "error",
        "Compile again",
        """
model = net(base := layers.Dense(4, trainable=False))
model.fit(x, y, 16)
base.trainable = True
«¦model.compile("adam", LOSS)»
model.fit(x, y, 16)  # <-
""",
    ),
    "uncompiled run_eagerly": (
        "error",
        "not compiled",
        """
model = net()
model.compile("sgd", LOSS«, run_eagerly=True, jit_compile=False¦»)  # <-
model.fit(x[:8], y[:8], 8)
""",
    ),
    "crash on a metric in a layer": (
        "error",
        "updates a metric inside call()",
        """
class Watched(layers.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.mean = keras.metrics.Mean()
    def call(self, h):
        «self.mean.update_state(h)¦pass»
        return h
watched = Watched("watched")  # <-
net(watched).fit(x, y, 16)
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
    "precision of Nadam": (
        "error",
        "Nadam turns those into NaN",
        """
hidden = layers.Dense(4, dtype="«bfloat16¦mixed_bfloat16»")  # <-
net(hidden, optimizer="nadam").fit(x[:8], y[:8], 8)
""",
    ),
    "precision of Lamb": (
        "error",
        "Lamb moves those by exactly zero",
        """
hidden = layers.Dense(8, dtype="«bfloat16¦mixed_bfloat16»")  # <-
net(hidden, layers.Dense(1), optimizer="lamb").fit(x[:8], y[:8], 8)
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
    "not_finite in train_on_batch": (
        "error",
        "The input already holds one, in row 5",
        """
model = net()
for start in range(0, 640, 16):
    model.train_on_batch(gappy[start : start + 16], y[start : start + 16])  # <-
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
    "placement under MirroredStrategy": (
        "error",
        "only a TPUStrategy uses a TPU",
        """
chosen = «tf.distribute.MirroredStrategy()¦strategy»  # <-
with chosen.scope():
    net(optimizer="sgd").fit(x, y, 16)
""",
    ),
    "placement of a part": (
        "error",
        "built outside the strategy's scope",
        """
with «tf.name_scope("nothing")¦strategy.scope()»:
    base = keras.Sequential([keras.Input((4,)), layers.Dense(4)], name="base")  # <-
with strategy.scope():
    net(base, optimizer="sgd").fit(x, y, 16)
""",
    ),
    "placement of train_on_batch": (
        "warning",
        "gives every replica the whole batch",
        """
with strategy.scope():
    model = net(optimizer="sgd")
model.«train_on_batch¦fit»(x[:16], y[:16])  # <-
""",
    ),
    "clipping": (
        "warning",
        "each of the 8 replicas clips its own share",
        """
with strategy.scope():
    model = net()
    model.compile(keras.optimizers.SGD(«global_clipnorm=1¦»), LOSS)  # <-
model.fit(x, y, 16)
""",
    ),
    "uncompiled after unfreezing": (
        "error",
        "Compile again",
        """
with strategy.scope():
    model = net(base := layers.Dense(4, trainable=False), optimizer="sgd")
    model.fit(x, y, 16)
    base.trainable = True
    «¦model.compile("sgd", LOSS)»
model.fit(x, y, 16)  # <-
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
model.fit(tf.data.Dataset.from_tensor_slices((x, y + «1¦0»)).batch(32))  # <-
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
ON_BOTH = {
    "out_of_range in a later call": (
        "error",
        "holds 3, and the classes run from 0 to 2",
        """
with scope():
    model = net(optimizer="sgd")
def train(labels, epochs):
    model.fit(x, labels, 64, epochs=epochs)  # <-
train(y, 1)
train(y + «1¦0», 1000)
""",
    ),
    "out_of_range among named labels": (
        "error",
        "The label 'genus' holds 3, and the classes run from 0 to 2",
        """
with scope():
    inputs = keras.Input((4,))
    heads = layers.Dense(100, name="species")(inputs), layers.Dense(3, name="genus")(inputs)
    model = keras.Model(inputs, list(heads))
    model.compile("sgd", {"species": LOSS, "genus": LOSS})
model.fit(x, {"genus": y + «1¦0», "species": np.arange(640) % 100}, 16)  # <-
""",
    ),
    "crash on unequal lengths": (
        "error",
        "unequal lengths (640, 632)",
        """
with scope():
    net(optimizer="sgd").fit(x, y[:«632¦640»], 8)  # <-
""",
    ),
    "crash on validation data of another width": (
        "error",
        "The validation data does not suit the model",
        """
with scope():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="last")], name="wide")
    model.compile("sgd", LOSS)
model.fit(x, y, 16, validation_data=(x[:, :«3¦4»], y))  # <-
""",
    ),
    "crash on endless validation data": (
        "error",
        "validation data has no end, so a pass over it would never finish.Pass validation_steps",
        """
endless = Batches(lambda index: x[:16])
with scope(), mock.patch.object(Batches, "num_batches", None):
    net(optimizer="sgd").fit(x, y, 16, validation_data=endless«¦, validation_steps=2»)  # <-
""",
    ),
    "crash on a generator that runs out": (
        "error",
        "training data runs out after 30 of 300 batches",
        """
batches = ((x[:16], y[:16]) for _ in range(«30¦300»))
with scope():
    net(optimizer="sgd").fit(batches, steps_per_epoch=30, epochs=10)  # <-
""",
    ),
    "crash on a data set that runs out": (
        "warning",
        "training data runs out after 16 of 17 batches",
        """
with scope():
    net(optimizer="sgd").fit(Batches(lambda index: x[:16]), steps_per_epoch=«17¦16»)  # <-
""",
    ),
    "uncompiled with every weight frozen": (
        "error",
        "Every weight of this model is frozen",
        """
with scope():
    model = net(optimizer="sgd")
model.trainable = «False¦True»
model.fit(x, y, 16)  # <-
""",
    ),
    "precision of ids": (
        "error",
        "rounds those over 256",
        """
class Table(layers.Layer):
    def build(self, shape):
        self.rows = self.add_weight((1000, 4))
    def call(self, ids):
        return keras.ops.take(self.rows, keras.ops.cast(ids, "int32"), axis=0)
with scope():
    table = Table(name="table", dtype="mixed_bfloat16")  # <-
    model = keras.Sequential([keras.Input((4,)«¦, dtype="int32"»), table, layers.Flatten()])
    model.compile("sgd", LOSS)
model.fit(random.integers(0, 1000, (64, 4)), y[:64], 16)
""",
    ),
    "randomness": (
        "warning",
        "every step draws the same",
        """
class Noise(layers.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.seed = «7¦keras.random.SeedGenerator(7)»
    def call(self, h):
        return h + keras.random.normal(keras.ops.shape(h), seed=self.seed)
with scope():
    noise = Noise("noise")  # <-
    net(noise, optimizer="sgd").fit(x, y, 16)
""",
    ),
}
CASES = {"jax": ON_BOTH | ON_JAX, "tensorflow": ON_BOTH | ON_TENSORFLOW}
# These lie in the script and not in its model or data, or show only when a step runs.
ONLY_IN_A_REHEARSAL = re.compile(
    "not_finite|input_bound|placement (on|with|outside|under|of train)|in a (loop|jitted)"
    "|uncompiled (loop|run$)|^recompiles$|in prediction|in evaluate|final save|endless|runs out"
)
# In place of a rehearsal, each fit is given to preflight, and then takes one step if it can.
WITH_PREFLIGHT = """
import concurrent.futures, dataclasses, json, tpu_check

def checked(model, x, y=None, batch_size=None, validation_data=None, fit=keras.Model.fit, **_):
    data = x if y is None else (x, y)
    options = {"validation_data": validation_data, "method": "estimate"}
    with concurrent.futures.ThreadPoolExecutor(1) as outside:
        run = outside.submit if keras.backend.backend() == "tensorflow" else None
        check = lambda: tpu_check.preflight(model, "v5e-8", batch_size, data, **options)
        report = run(check).result() if run else check()
    for finding in report.findings:
        print("FOUND", json.dumps(dataclasses.asdict(finding)))
    if report.ok and any(not layer.trainable for layer in model.layers):
        fit(model, x[:16], y[:16], 16, verbose=0)
    model.history = keras.callbacks.History()
    model.history.history = {"loss": [0] * _.get("epochs", 1)}
    return model.history

keras.Model.fit = checked
"""
LOGICAL_DEVICES = {
    "jax": """
import jax

jax.config.update("jax_num_cpu_devices", 8)
keras.distribution.set_distribution(distribution := keras.distribution.DataParallel())
scope = distribution.scope
""",
    "tensorflow": """
import tensorflow as tf

halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
scope = strategy.scope
""",
}


def script_of(backend, names, mended, preflight=False):
    """The cases as one script, and the marked line of each."""
    start = LOGICAL_DEVICES[backend] + WITH_PREFLIGHT if preflight else CONNECT[backend] + CLOCK
    text, lines = OPENING.format(backend=backend) + start, {}
    for name in names:
        body = re.sub("«(.*?)¦(.*?)»", r"\2" if mended else r"\1", CASES[backend][name][2]) + "\n"
        first = text.count("\n") + 1
        marked = first + body.partition("# <-")[0].count("\n")
        text += body
        lines[name] = marked
    return text, lines
