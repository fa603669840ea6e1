"""Each exercise's starter, folded solution and typical wrong answers, through its real check."""

import re

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from test_tpu_path import described_strategy

import nbhelpers
from nbhelpers.tools.lessons import all_lessons, read_notebook, tagged
from scripts.cells import execute

LESSONS = all_lessons()
ON_JAX = (13, *range(15, 23))
EITHER = (6, 7, 8, 9, 10, 11, 14)
# For each exercise: text of the solution, what a reader writes instead, and what they are told.
MISTAKES = {
    "squares_on": [
        ("tf.device(core)", "tf.device(cores[0])", "of its own"),
        ("tf.matmul(matrix, matrix)", "tf.square(matrix)", "with tf.matmul"),
    ],
    "sum_of_squares": [
        ("    @tf.function", "    #", "Call strategy.run from inside"),
        ("axis=0", "axis=None", "still a vector"),
        ("share * share", "tf.reduce_sum(share * share)", "Use axis=None"),
        ("return everywhere(batch)", "return 1240", "use the `strategy` argument"),
        ("strategy.run(", "demo.run(", "use the `strategy` argument"),
        ('"SUM"', '"MEAN"', "that is the mean"),
        ("return everywhere(batch)", "return everywhere", "everywhere itself. Call it"),
        ("args=(batch,)", "args=batch", "write args=(batch,)"),
        ("return everywhere(batch)", "return batch * batch", "Compute on it inside strategy.run"),
    ],
    "ported": [
        ("        net.compile", "    net.compile", "scope"),
        (", drop_remainder=True", "", "one shape"),
        ("8 * strategy.num_replicas_in_sync", "30", "does not divide among 8"),
        (".repeat()", "", "Repeat it"),
        ("execution=steps", "execution=50", "50 does not divide 60"),
    ],
    "mended_step": [(" / strategy.num_replicas_in_sync", "", "8 times what it should")],
    "worst_of_many": [
        ("tf.constant(0.0)", "0", "must begin as a tensor"),
        ("tf.range(count)", "range(3)", "Not yet"),
        ('"SUM"', '"MEAN"', "add up the replicas' shares"),
    ],
    "with_probabilities": [
        ("1 / 255", "255", "divide the pixels by 255"),
        ("layers.Softmax()(logits)", "logits", "Add a softmax"),
        (', dtype="uint8"', "", "one byte for each pixel"),
    ],
    "pipeline": [
        (".cache().shuffle(10_000)", ".shuffle(99).cache()", "same order"),
        (".cache()", "", "Cache it"),
    ],
    "in_bfloat16": [
        ('"mixed_bfloat16"', '"bfloat16"', "rounded away"),
        (
            "    hidden =",
            "    keras.config.set_dtype_policy('mixed_bfloat16')\n    hidden =",
            "last",
        ),
    ],
    "fixed_batches": [
        (", drop_remainder=True", "", "both sizes"),
        ("[-length:]", "[:length]", "front"),
    ],
    "made_to_fit": [
        ("gradient_accumulation_steps=examples // 128", "", "changes the training"),
        ("range(4)", "range(2)", "keep the layers"),
    ],
    "resume": [("int(net.optimizer.iterations.numpy())", "0", "numbered from 0")],
    "worker_batches": [("examples.shard", "examples.shuffle(99).shard", "Shard first")],
    "split_rows": [('PartitionSpec("batch")', "PartitionSpec()", "(16, 8)  (2, 8)")],
    "one_shape": [
        (", drop_remainder=True", "", "drop_remainder=True"),
        ("[side, side]", "[9, 9]", "that side"),
    ],
    "fused": [
        ("jax.lax.scan(swapped, state, stack)", "state, [step(state, r) for r in stack]", "scan")
    ],
    "both_ways": [('".*up/kernel"', '"down"', "no pattern matches")],
    "adapt_only": [("weight.trainable = False", "pass", "Freeze every other weight")],
    "look_up": [(', precision="highest"', "", "rounds the prices")],
    "label_weights": [(" + 1  #", "  #", "predicts token i + 1")],
    "best_threshold": [("return max(", "return min(", "highest F1")],
    "my_rows": [("[: count - count % hosts]", "", "same number of steps")],
    "bucketed": [
        ("return batches", "return batches + [w for w in waiting.values() if w]", "short batch"),
        ("min(width for", "max(width for", "narrowest width"),
        ("(0, width - len(row))", "(width - len(row), 0)", "zeros at its end"),
        ("row[: widths[-1]]", "row[-widths[-1] :]", "keep its start"),
    ],
}


def exercise_of(number):
    """Its function's name, its starter and its solution."""
    notebook = read_notebook(LESSONS[number])
    [exercise] = tagged(notebook, "exercise")
    folded = notebook.cells[notebook.cells.index(exercise) + 1].source
    solution = re.fullmatch(r"(?s)<details>.*```python\n(.*)```\s*</details>", folded)[1]
    starter, _, name = exercise.source.rpartition("nbhelpers.exercises.check")
    solution, _, checked = solution.rpartition("nbhelpers.exercises.check")
    assert checked.strip() == name, "A solution that is pasted over its cell must be checked."
    return name.strip("()"), starter, solution


@pytest.fixture
def defined():
    def defined(code, name):
        names = {"np": np, "tf": tf, "jax": jax, "keras": keras, "layers": keras.layers}
        names |= vars(jax.sharding) | {
            "LayoutMap": keras.distribution.LayoutMap,
            "demo": nbhelpers.cpu_strategy(8),  # Lesson 2's.
            "__name__": "cell",
        }
        execute(code, names)
        return names[name]

    return defined


@pytest.fixture
def verdict(defined, capsys):
    def verdict(code, name):
        nbhelpers.exercises.check(defined(code, name))
        return capsys.readouterr().out

    return verdict


def marks_of(number):
    marks = [pytest.mark.jax] if number in ON_JAX else []
    return marks + ([pytest.mark.both_backends] if number in EITHER else [])


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=marks_of(n)) for n in range(1, len(LESSONS))]
)
def test_exercise_tells_right_from_wrong(number, verdict):
    name, starter, solution = exercise_of(number)
    assert verdict(starter, name).startswith(
        "Not attempted" if "return None" in starter else "Not yet"
    )
    assert re.match(r"Correct!\n +yours +expected\n.*\n.*\n", verdict(solution, name))
    for right, wrong, complaint in MISTAKES[name]:
        assert solution.count(right) == 1
        said = verdict(solution.replace(right, wrong), name)
        assert said.startswith("Not yet") and complaint in said
    assert "ZeroDivisionError" in verdict(f"{solution.splitlines()[0]}\n    return 1 / 0", name)


def test_there_is_a_check_for_each_lessons_exercise_and_no_other():
    asked = {exercise_of(number)[0] for number in range(1, len(LESSONS))}
    assert asked == set(nbhelpers.exercises._MODULE_OF)


@pytest.mark.parametrize("number", [2, 3, 4, 5])
def test_a_solution_traces_under_the_real_tpu_strategy(number, defined):
    name, _, solution = exercise_of(number)
    answer, strategy = defined(solution, name), described_strategy(8)
    x, y = np.ones((64, 4), "float32"), np.zeros(64, "float32")
    pairs = tf.data.Dataset.from_tensors((x, y)).repeat()
    iterator = iter(strategy.experimental_distribute_dataset(pairs))
    with strategy.scope():
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        optimizer = keras.optimizers.SGD()
        optimizer.build(net.trainable_variables)

    # The graph is built whole, and stops only where it would need the chip.
    with pytest.raises(tf.errors.InvalidArgumentError, match="to support Op 'TPU"):
        if number == 2:
            answer(strategy, next(iterator)[1])
        elif number == 3:
            net, batches = answer(strategy, x, y, 4)
            net.fit(batches, steps_per_epoch=4, shuffle=False, verbose=0)
        elif number == 4:
            answer(strategy, net, optimizer)(next(iterator))
        else:
            answer(strategy, lambda x, y: tf.reduce_sum(x))(iterator, tf.constant(2))
