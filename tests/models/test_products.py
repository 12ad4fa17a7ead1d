import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpojax.models.ops.products import linear, thin_linear


@pytest.mark.parametrize("shape", [(1, 64, 64), (64, 4, 128), (64, 128, 4), (256, 64, 1)])
def test_a_rounded_product_and_its_gradients_run_between_transpositions(shape):
    tokens, inputs, outputs = shape
    draws = np.random.default_rng(0)
    given = [
        draws.normal(size=size).astype(np.float32)
        for size in ((inputs, tokens), (outputs, inputs), (outputs, tokens))
    ]

    @jax.jit
    def both_ways(x, weight, d_y):
        y, backward = jax.vjp(lambda x, w: linear(x.T, w).T, x, weight.astype(jnp.bfloat16))
        return y, *backward(d_y)

    y, d_x, d_weight = both_ways(*given)
    x, weight, d_y = (array.astype(jnp.bfloat16).astype(np.float64) for array in given)
    np.testing.assert_allclose(y, weight @ x, atol=1e-4)
    np.testing.assert_allclose(d_x, weight.T @ d_y, atol=1e-4)
    np.testing.assert_allclose(d_weight.astype(np.float32), d_y @ x.T, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 8, 12, 16, 24])
def test_a_thin_product_gives_one_row_for_each_token_whatever_it_pads(tokens):
    draws = np.random.default_rng(0)
    x, weight = (draws.normal(size=(rows, 40)).astype(np.float32) for rows in (tokens, 72))
    np.testing.assert_allclose(jax.jit(thin_linear)(x, weight), x @ weight.T, atol=1e-4)
