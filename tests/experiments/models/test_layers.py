import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxacts.experiments.models import layers

IMAGE_SHAPES = [(1, 1), (2, 2), (4, 3), (7, 8)]


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def extract_windows(x, size, stride, pad_before):
    """Returns float64 windows of shape `(N, H, W, C, size, size)`, padded with NaN."""
    padding = (pad_before, size)
    padded = np.pad(
        x.astype(np.float64), ((0, 0), padding, padding, (0, 0)), constant_values=np.nan
    )
    views = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))
    return views[:, : x.shape[1] : stride, : x.shape[2] : stride]


@pytest.mark.parametrize("shape", IMAGE_SHAPES)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 2), (5, 1), (7, 2)])
def test_convolution_matches_numpy(shape, size, stride):
    x, kernel = sample_normal(2, *shape, 3), sample_normal(size, size, 3, 4)
    conv = nn.Conv(
        4, (size, size), stride, size // 2, use_bias=False, conv_general_dilated=layers._convolve
    )
    patches = np.nan_to_num(extract_windows(x, size, stride, size // 2))
    np.testing.assert_allclose(
        jax.jit(conv.apply)({"params": {"kernel": kernel}}, x),
        np.einsum("nhwcij,ijco->nhwo", patches, kernel),
        atol=1e-4,
    )


@pytest.mark.parametrize("shape", IMAGE_SHAPES)
def test_pooling_matches_numpy(shape):
    x = sample_normal(2, *shape, 3)
    caffe, pytorch, average = jax.jit(
        lambda x: (layers.max_pool(x), layers.max_pool(x, pad_before=1), layers.average_pool(x))
    )(x)
    np.testing.assert_array_equal(caffe, np.nanmax(extract_windows(x, 3, 2, 0), axis=(4, 5)))
    np.testing.assert_array_equal(pytorch, np.nanmax(extract_windows(x, 3, 2, 1), axis=(4, 5)))
    np.testing.assert_allclose(
        average, np.nanmean(extract_windows(x, 3, 2, 0), axis=(4, 5)), atol=1e-6
    )


def test_max_pool_gradient_matches_xla_including_ties():
    x, weights = np.round(sample_normal(2, 8, 8, 3)), sample_normal(2, 4, 4, 3)

    def compute_gradient(pool):
        return jax.jit(jax.grad(lambda x: (pool(x) * weights).sum()))(x)

    expected = compute_gradient(lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"))
    np.testing.assert_allclose(compute_gradient(layers.max_pool), expected, atol=1e-6)


def test_max_pool_propagates_nan():
    x = np.where(np.eye(9).reshape(9, 3, 3, 1), np.nan, 1).astype(np.float32)
    assert np.isnan(jax.jit(layers.max_pool)(x)[:, 0, 0]).all()
