import jax
import numpy as np
import pytest

from samebits.layers import products
from samebits.targets.base import relative_l2


@pytest.mark.parametrize(
    ("count", "outputs", "inputs", "barriers"), [(8, 16, 64, 1), (256, 128, 8, 2), (8, 8, 8, 0)]
)
def test_a_cpus_product_has_the_plain_gradients(count, outputs, inputs, barriers, monkeypatch):
    monkeypatch.setattr(products, "_WORTH_TRANSPOSING", 32)
    generator = np.random.default_rng(0)
    x, w, g = (
        generator.normal(size=s).astype("f4") for s in ((count, inputs), (outputs, inputs), (count, outputs))
    )
    gradient = jax.grad(lambda x, w: (products.cpu_matmul(x, w) * g).sum(), (0, 1))
    assert str(jax.make_jaxpr(gradient)(x, w)).count("optimization_barrier") == barriers
    for found, expected in zip(gradient(x, w), (g @ w, g.T @ x), strict=True):
        assert relative_l2(found, expected) < 1e-6
