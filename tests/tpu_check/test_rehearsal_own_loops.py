"""Training that is not one plain `fit` is counted, placed and searched, or else listed."""

import nbformat
import pytest
from conftest import BACKEND
from mistakes import CLOCK, CONNECT, OPENING
from test_rehearsal_findings import rehearsed, rehearsed_text

pytestmark = pytest.mark.later_lesson
# Each line that trains is marked with a name, by which the tests find its estimate and findings.
DATA = """
many_x, many_y = np.tile(x, (3, 1)), np.tile(y, 3)
bad_y = np.where(np.arange(1920) == 1500, 3, many_y)
"""
WITH_KERAS = """
with scope():
    model = net(optimizer="sgd")
def train(steps):
    model.fit(x[:64], y[:64], 64, epochs=steps, verbose=0)  # twice
train(10)
train(10_000)

done = 0
while done < 500:
    model.fit(x[:64], y[:64], 32, verbose=0)  # in a while
    done += 2

for epoch in range(1000):
    for start in range(0, 640, 64):
        model.train_on_batch(x[start : start + 64], y[start : start + 64])  # on batches
for start in range(0, 1920, 64):
    model.train_on_batch(many_x[start : start + 64], bad_y[start : start + 64])  # bad batch

with scope():
    wide = keras.Sequential([keras.Input((4,)), layers.Dense(2048), layers.Dense(3)])
    wide.compile("adam", LOSS)
wide.fit(x, y, 64, verbose=0)  # reference
"""
ON_JAX = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec

keras.distribution.set_distribution(None)
wide = keras.Sequential([keras.Input((4,)), layers.Dense(2048), layers.Dense(3)])
optimizer = keras.optimizers.Adam()
optimizer.build(wide.trainable_variables)

def place(arrays, *axes):
    return jax.device_put(arrays, NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes)))

def new_state():
    parts = wide.weights, optimizer.variables
    return [[jax.numpy.array(each.value) for each in part] for part in parts]

def loss_of(weights, x, y):
    return LOSS(y, wide.stateless_call(weights, [], x)[0])

def step(state, batch):
    loss, gradients = jax.value_and_grad(loss_of)(state[0], *batch)
    return list(optimizer.stateless_apply(state[1], gradients, state[0])), loss

jitted, state = jax.jit(step, donate_argnums=0), place(new_state())
for _ in range(100_000):
    state, loss = jitted(state, place((x[:64], y[:64]), "batch"))  # plain

loop = jax.jit(lambda state, stack: jax.lax.scan(jitted, state, stack), donate_argnums=0)
for _ in range(300):
    stack = place((x.reshape(10, 64, 4), y.reshape(10, 64)), None, "batch")
    state, losses = loop(state, stack)  # many in a call

for start in range(0, 1920, 64):
    batch = place((many_x[start : start + 64], bad_y[start : start + 64]), "batch")
    state, loss = jitted(state, batch)  # bad label

alone, state = jax.jit(step), new_state()
for _ in range(50):
    state, loss = alone(state, (x[:64], y[:64]))  # one device

@jax.jit
def by_hand(weights, batch):
    return jax.tree.map(lambda w, g: w - g / 100, weights, jax.grad(loss_of)(weights, *batch))
weights = place(new_state()[0])
for _ in range(7000):
    weights = by_hand(weights, place((x[:64], y[:64]), "batch"))  # no optimizer

def on_one_device(weights, batch):
    gradients = jax.lax.pmean(jax.grad(loss_of)(weights, *batch), "devices")
    return jax.tree.map(lambda w, g: w - g / 100, weights, gradients)
mapped = jax.pmap(on_one_device, "devices")
weights = [np.stack([each] * 8) for each in wide.get_weights()]
for _ in range(400):
    weights = mapped(weights, (x[:64].reshape(8, 8, 4), y[:64].reshape(8, 8)))  # pmap
"""
ON_TENSORFLOW = """
with scope():
    wide = keras.Sequential([keras.Input((4,)), layers.Dense(2048), layers.Dense(3)])
    optimizer = keras.optimizers.Adam()

def step(x, y):
    with tf.GradientTape() as tape:
        loss = LOSS(y, wide(x, training=True))
    optimizer.apply(tape.gradient(loss, wide.trainable_variables), wide.trainable_variables)
    return loss

def spread(x, y):
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(64)
    return strategy.experimental_distribute_dataset(batches)

@tf.function
def one_step(batch):
    return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)
batch = next(iter(spread(x, y)))
for _ in range(100_000):
    one_step(batch)  # plain

@tf.function
def many_steps(iterator, count):
    total = 0.0
    for _ in tf.range(count):
        total += strategy.reduce("SUM", strategy.run(step, args=next(iterator)), axis=None)
    return total
endless = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(64, drop_remainder=True)
iterator = iter(strategy.experimental_distribute_dataset(endless))
for _ in range(15):
    many_steps(iterator, tf.constant(200))  # many in a call

@tf.function
def epoch(batches):
    for batch in batches:
        strategy.run(step, args=batch)
epoch(spread(many_x, bad_y))  # bad label

for _ in range(50):
    one_step((tf.constant(x[:64]), tf.constant(y[:64])))  # one device
"""


def by_name(text, folder, *options):
    """The report, and each marked line's estimate and findings."""
    text = OPENING.format(backend=BACKEND) + CONNECT[BACKEND] + CLOCK + DATA + text
    report = rehearsed_text(text, folder, *options)
    fits = {each["source"].partition("# ")[2]: each for each in report["fits"]}
    found = [(each["source"].partition("# ")[2], each["kind"]) for each in report["findings"]]
    return report, fits, found


@pytest.mark.both_backends
def test_every_call_is_counted_and_searched(tmp_path):
    own = ON_JAX if BACKEND == "jax" else ON_TENSORFLOW
    report, fits, found = by_name(WITH_KERAS + own, tmp_path)
    assert (report["finished"], report["unchecked"]) == (True, []), report["log"]
    expected = {"twice": 10_010, "in a while": 500, "on batches": 10_000, "bad batch": 30}
    expected |= {"reference": 10, "plain": 100_000, "many in a call": 3000}
    expected |= {"bad label": 30, "one device": 50}
    expected |= {"no optimizer": 7000, "pmap": 400} if BACKEND == "jax" else {}
    assert {name: fit["steps"] for name, fit in fits.items()} == expected
    assert {fit["batch_size"] for name, fit in fits.items() if name != "in a while"} == {64}

    faults = {("bad batch", "out_of_range"), ("bad label", "out_of_range")}
    faults |= {("one device", "placement")}
    if BACKEND == "tensorflow":
        faults |= {("on batches", "placement"), ("bad batch", "placement")}
    assert set(found) == faults

    for name in ("plain", "many in a call"):  # The same model and batch as under fit.
        for figure in ("step_seconds", "hbm_bytes"):
            assert fits[name][figure] == pytest.approx(fits["reference"][figure], rel=0.25), name
    one, many = (
        fits[name]["hours_range"][1] / fits[name]["steps"] for name in ("plain", "many in a call")
    )
    assert one > 5 * many, "Only a call for each step should be allowed that much."
    low, high = report["hours_range"]
    assert low < report["estimated_hours"] < high


UNCOUNTED = """
model = net(optimizer="sgd")
while random.random() < 2:
    model.train_on_batch(x[:64], y[:64])  # endless

unending = ((x[:64], y[:64]) for _ in iter(int, 1))
model.fit(x, y, 64, validation_data=unending)

weights = [each.value for each in model.weights]
for _ in range(10**6):
    jax.grad(lambda weights: (weights[0] ** 2).sum())(weights)  # eager
"""


@pytest.mark.jax
def test_what_could_not_be_examined_is_listed(tmp_path):
    report, fits, found = by_name(UNCOUNTED, tmp_path)
    assert (found, report["finished"], report["ok"]) == ([], True, False)
    assert (fits["endless"]["steps"], report["estimated_hours"]) == (None, None)
    uncounted, unending, eager = report["unchecked"]
    assert "validation data had not ended" in unending
    assert "number of steps could not be counted" in uncounted and "outside jax.jit" in eager


@pytest.mark.jax
def test_with_no_steps_an_own_loop_is_estimated_and_a_name_error_is_a_crash(tmp_path):
    text = ON_JAX.partition("loop = ")[0] + "print(never_defined)  # typo"
    report, fits, found = by_name(text, tmp_path, "--steps", 0)
    assert (fits["plain"]["steps"], found) == (100_000, [("typo", "crash")])
    assert fits["plain"]["hbm_bytes"] and report["findings"][0]["severity"] == "error"


@pytest.mark.parametrize("text", ["import sys\nsys.exit(0)", "print('Usage: train.py DATA')"])
def test_a_script_that_never_trains_is_not_ok(text, tmp_path):
    report = rehearsed_text(text, tmp_path)
    assert (report["ok"], report["findings"]) == (False, [])
    assert "before it trained" in report["unchecked"][0]


def test_a_script_that_a_notebook_starts_in_a_shell_is_listed(tmp_path):
    cells = [nbformat.v4.new_code_cell(text) for text in ("!ls", "!python3 train.py --epochs 9")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "train.ipynb")
    report = rehearsed("train.ipynb", tmp_path)
    assert "`!python3 train.py --epochs 9` was not run" in report["unchecked"][0]
    assert "!ls" in report["notes"][0] and "!ls" not in str(report["unchecked"])


WITH_DROPOUT = """
keras.distribution.set_distribution(None)
model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dropout(0.5)])  # layer
weights = [each.value for each in model.trainable_variables]
state = [each.value for each in model.non_trainable_variables]

def loss_of(weights, state, x, y):
    logits, state = model.stateless_call(weights, state, x, training=True)
    return LOSS(y, logits), state

@jax.jit
def step(weights, state, x, y):
    gradients, state = jax.grad(loss_of, has_aux=True)(weights, state, x, y)
    return jax.tree.map(lambda w, g: w - g / 100, weights, gradients), state

@jax.jit
def folding(weights, key, number, x, y):
    return step(weights, [jax.random.fold_in(key, number)], x, y)[0]

step(weights, state, x[:64], y[:64])  # A warm-up.
for number in range(20):
    weights, {kept} = step(weights, state, x[:64], y[:64])
    weights = folding(weights, jax.random.PRNGKey(0), number, x[:64], y[:64])
"""


@pytest.mark.jax
@pytest.mark.parametrize(("kept", "expected"), [("_", [("layer", "randomness")]), ("state", [])])
def test_a_loop_that_drops_its_random_state(kept, expected, tmp_path):
    report, _, found = by_name(WITH_DROPOUT.format(kept=kept), tmp_path, "--tpu", "v5e-1")
    assert (found, report["ok"]) == (expected, True)


@pytest.mark.both_backends
def test_a_nan_is_found_in_data_that_is_not_run(tmp_path):
    own = (
        ON_JAX.partition("for _ in")[0]
        if BACKEND == "jax"
        else ON_TENSORFLOW.partition("batch = ")[0]
    )
    call = (
        'jitted(state, place((x, y), "batch"))'
        if BACKEND == "jax"
        else "one_step(next(iter(spread(x, y))))"
    )
    text = f"""
x[37, 2] = np.nan
with scope():
    model = net(optimizer="sgd")
model.fit(x, y, 16)  # fit
model.predict(x)  # predict
{own}
{call}  # own
"""
    report, _, found = by_name(text, tmp_path, "--steps", 0)
    assert found == [(name, "not_finite") for name in ("fit", "predict", "own")]
    assert all("which is example 37." in each["message"] for each in report["findings"])


def test_old_code_that_goes_on_without_its_tpu_is_told_why(tmp_path):
    text = """
chosen = strategy if "COLAB_TPU_ADDR" in os.environ else tf.distribute.get_strategy()
with chosen.scope():
    net().fit(x, y, 16)
"""
    [finding] = by_name(text, tmp_path, "--steps", 0)[0]["findings"]
    assert finding["kind"] == "placement" and 'TPUClusterResolver("local")' in finding["fix"]
