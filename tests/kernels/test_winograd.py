import jax
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from mmcap.kernels.winograd import convolve


# Whole tiles, tiles that stick out, a map smaller than a tile, and several groups of tiles.
@pytest.mark.parametrize("shape", [(2, 8, 12, 5), (3, 7, 10, 4), (1, 1, 2, 3), (3, 37, 41, 2)])
def test_winograds_method_equals_the_plain_convolution(shape):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    kernel = random.standard_normal((3, 3, shape[3], 6), np.float32) / (9 * shape[3]) ** 0.5
    layout = ("NHWC", "HWIO", "NHWC")
    plain = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
    assert_allclose(jax.jit(convolve)(x, kernel), plain, atol=2e-5)
