"""Mistakes that preflight must not pass in silence, each beside the same program mended."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, tiny_data, tiny_model
from keras import layers
from model_zoo import SPARSE, Recommender, compiled

import nbhelpers

both_backends = pytest.mark.both_backends
preflight = partial(nbhelpers.preflight, method="estimate")


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, number):
        return self.batches[number]


def cut(x, y, size=16):
    return [(x[n : n + size], y[n : n + size]) for n in range(0, len(x), size)]


def as_dataset(batches):
    x, y = batches[0]
    specs = tuple(tf.TensorSpec([None] * each.ndim, each.dtype) for each in (x, y))
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)


STREAMS = {"PyDataset": Batches, "generator": iter, "tf.data": as_dataset}
FORMS = {"arrays": lambda x, y: (x, y)}
FORMS |= {name: lambda x, y, make=make: make(cut(x, y)) for name, make in STREAMS.items()}


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def reader(*middle, length=None):
    stack = [layers.Embedding(500, 4, name="words"), *middle, layers.GlobalAveragePooling1D()]
    tokens = keras.Input((length,), dtype="int32")
    return compiled(keras.Sequential([tokens, *stack, layers.Dense(2)]))


@both_backends
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("argument", ["data", "validation_data"])
def test_a_last_batch_that_does_not_divide(form, argument):
    def check(rows):
        given = {"data": tiny_data(), argument: FORMS[form](*tiny_data(rows))}
        return preflight(tiny_model(), batch_size=16, **given)

    report = check(117)
    [finding] = [each for each in report.findings if "has a batch of 5" in each.message]
    assert ("validation" in finding.message) == (argument == "validation_data")
    assert report.verdict == ("fails" if BACKEND == "jax" else "likely passes")  # TensorFlow pads.
    assert not any("has a batch of" in each.message for each in check(112).findings)


@pytest.mark.jax
def test_fit_does_crash_on_that_batch():
    with nbhelpers.cpu_strategy(8).scope(), pytest.raises(ValueError, match="divi"):
        tiny_model(8).fit(*tiny_data(117), batch_size=16, verbose=0)


@both_backends
def test_the_last_batch_of_a_long_pydataset_is_read():
    report = preflight(tiny_model(), data=Batches(cut(*tiny_data(16 * 50 + 5))))
    assert "has a batch of 5" in report.findings[0].message


@both_backends
def test_a_few_lengths_are_only_a_warning():
    batches = [(np.ones((8, n), "int32"), np.zeros(8, "int32")) for n in [16, 32] * 8]
    [finding] = preflight(reader(), data=Batches(batches)).findings
    assert (finding.kind, finding.severity) == ("recompiles", "warning")


@both_backends
def test_a_few_rows_that_only_show_the_shapes_are_no_error():
    assert preflight(tiny_model(), batch_size=1024, data=tiny_data(2)).verdict == "likely passes"


@both_backends
@pytest.mark.parametrize("form", STREAMS)
def test_batches_of_varying_length(form):
    def check(lengths):
        batches = [(np.ones((8, n), "int32"), np.zeros(8, "int32")) for n in lengths]
        return preflight(reader(), data=STREAMS[form](batches))

    varying, even = check(range(20, 28)), check([27] * 8)
    [finding] = errors(varying)
    assert "compiles 8 times in 8 calls" in finding.message and "(8, 27)" in finding.fix
    assert (even.verdict, even.hbm_bytes) == ("likely passes", varying.hbm_bytes)


@both_backends
def test_a_generator_says_what_it_lost_and_its_function_loses_nothing():
    def endless():
        while True:
            yield tiny_data(16)

    [finding] = preflight(tiny_model(), data=endless()).findings
    assert finding.message.startswith("32 batches were taken")
    assert preflight(tiny_model(), data=endless).findings == []
    with pytest.raises(nbhelpers.ParameterError, match="used up"):
        preflight(tiny_model(), data=iter([]))


@both_backends
def test_an_open_input_is_no_fault():
    stack = [layers.Conv2D(4, 3), layers.GlobalAveragePooling2D(), layers.Dense(2)]
    model = compiled(keras.Sequential([keras.Input((None, None, 3)), *stack]))
    images = np.zeros((8, 9, 9, 3), "float32"), np.zeros(8, "int32")
    assert preflight(model, batch_size=8, data=images).verdict == "likely passes"
    without_data = preflight(model)
    assert without_data.verdict == "not checked" and "data=" in without_data.findings[0].fix


@both_backends
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("token", "label", "layer"), [(500, 1, "words"), (499, 2, "the loss")])
def test_an_id_out_of_range(form, token, label, layer):
    x, y = np.full((32, 6), 499, "int32"), np.ones(32, "int32")
    assert preflight(reader(), batch_size=16, data=FORMS[form](x, y)).ok
    x[-1, -1], y[-1] = token, label
    [finding] = errors(preflight(reader(), batch_size=16, data=FORMS[form](x, y)))
    assert finding.layer == layer
    assert f"holds {token if layer == 'words' else label}," in finding.message


@both_backends
def test_each_column_is_held_to_its_own_table():
    model, pairs = compiled(Recommender(), "mse"), np.tile([49, 50], (8, 1))
    [finding] = errors(preflight(model, batch_size=8, data=(pairs, np.zeros(8))))
    assert finding.layer == model.films.name


@both_backends
def test_labels_that_the_loss_leaves_out_may_be_anything():
    x, y = tiny_data(16)
    y[0] = -1
    assert not preflight(tiny_model(), batch_size=16, data=(x, y)).ok
    assert preflight(tiny_model(), batch_size=16, data=(x, y, y >= 0)).ok
    model = tiny_model()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
    assert preflight(model, batch_size=16, data=(x, y)).ok


@both_backends
@pytest.mark.parametrize(
    ("policy", "optimizer", "found"),
    [
        ("mixed_bfloat16", "adam", []),
        ("mixed_float16", "adam", ["warning"]),
        ("bfloat16", "adam", ["error"]),
        ("bfloat16", "adamw", ["error"]),
        ("bfloat16", "sgd", ["warning"]),
        ("bfloat16", "adadelta", ["warning"]),
        ("bfloat16", "nadam", ["error"]),
        ("bfloat16", "lamb", ["error"]),
    ],
)
def test_precision(policy, optimizer, found):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, dtype=policy)])
    findings = preflight(compiled(model, SPARSE, optimizer)).findings
    assert [finding.severity for finding in findings] == found
    assert all("mixed_bfloat16" in finding.fix for finding in findings)
