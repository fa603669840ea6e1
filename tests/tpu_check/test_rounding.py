"""`tpu_rounding` against products whose operands are rounded by hand."""

import jax
import keras
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import tpu_check

pytestmark = pytest.mark.jax
HIGHEST = lax.Precision.HIGHEST


def by_hand(array):
    return np.asarray(array).astype(ml_dtypes.bfloat16).astype("float64")


def normal(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def gap(computed, expected):
    return np.abs(computed - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("seed", range(3))
def test_a_product_and_its_gradients_equal_those_rounded_by_hand(seed):
    rows, inner, columns = np.random.default_rng(seed).integers(8, 100, 3)
    a, b, upstream = normal((rows, inner), (inner, columns), (rows, columns), seed=seed)
    with tpu_check.tpu_rounding():
        product, backward = jax.vjp(jax.jit(jax.numpy.matmul), a, b)
        of_a, of_b = backward(upstream)
    assert gap(product, by_hand(a) @ by_hand(b)) < 1e-6 < 1e-4 < gap(product, a @ b)
    assert gap(of_a, by_hand(upstream) @ by_hand(b).T) < 1e-6 < 1e-4 < gap(of_a, upstream @ b.T)
    assert gap(of_b, by_hand(a).T @ by_hand(upstream)) < 1e-6


@pytest.mark.parametrize(
    "shapes", [((64, 64), (64,)), ((1, 64), (64, 64)), ((64,), (64,)), ((4, 9, 64), (4, 64, 1))]
)
def test_a_product_with_a_vector_is_not_rounded(shapes):
    a, b = normal(*shapes)
    with tpu_check.tpu_rounding():
        assert gap(jax.numpy.matmul(a, b), a @ b) < 1e-5 < gap(by_hand(a) @ by_hand(b), a @ b)


def test_so_do_a_convolution_and_its_gradients():
    images, kernel, upstream = normal((2, 3, 9, 9), (4, 3, 3, 3), (2, 4, 7, 7))

    def results(images, kernel, upstream):
        output, backward = jax.vjp(lambda *both: lax.conv(*both, (1, 1), "VALID"), images, kernel)
        return output, *backward(upstream)

    exact = results(images, kernel, upstream)
    expected = results(*(by_hand(each).astype("float32") for each in (images, kernel, upstream)))
    with tpu_check.tpu_rounding():
        computed = results(images, kernel, upstream)
    for rounded, wanted, unrounded in zip(computed, expected, exact, strict=True):
        assert gap(rounded, wanted) < 1e-6 < 1e-4 < gap(rounded, unrounded)


def test_a_layer_that_asks_for_the_highest_precision_is_left_alone():
    class Exact(keras.layers.Dense):
        def call(self, inputs):
            with jax.default_matmul_precision("highest"):
                return super().call(inputs)

    [x] = normal((16, 64))
    usual, exact = keras.layers.Dense(32), Exact(32)
    model = keras.Model(inputs := keras.Input((64,)), [usual(inputs), exact(inputs)])
    with tpu_check.tpu_rounding():
        rounded, precise = model.predict(x, verbose=0)
        asked = jax.numpy.matmul(x, exact.kernel.value, precision=HIGHEST)
    assert gap(rounded, by_hand(x) @ by_hand(usual.kernel)) < 1e-6
    assert gap(rounded, x @ usual.kernel.numpy()) > 1e-4
    assert max(gap(each, x @ exact.kernel.numpy()) for each in (precise, asked)) < 1e-6


def test_a_function_that_was_compiled_before_rounds_only_inside_the_block():
    a, b = normal((32, 32), (32, 32))
    product = jax.jit(jax.numpy.matmul)
    before = product(a, b)
    with pytest.raises(KeyError), tpu_check.tpu_rounding():
        assert gap(product(a, b), before) > 1e-4
        whole = np.arange(1000, 1004).reshape(2, 2)
        assert np.array_equal(product(whole, whole), whole @ whole)
        raise KeyError
    assert np.array_equal(product(a, b), before)
