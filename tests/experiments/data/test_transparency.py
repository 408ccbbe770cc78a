import numpy as np
import pytest

from jaxacts.experiments.data import load
from tests.experiments.data import dataset_writers as writers


@pytest.mark.parametrize("write", [writers.write_class_directories, writers.write_parquet])
@pytest.mark.parametrize(
    ("colors", "background"),
    [
        ([(0, 0, 0), (255, 255, 0)], 255),
        ([(255, 255, 255), (255, 255, 255)], 0),
        ([(245, 245, 245), (200, 0, 0)], 0),
        ([(255, 255, 255), (0, 0, 0)], 128),
    ],
)
def test_background_keeps_every_shape_visible(tmp_path, write, colors, background):
    labels = np.arange(4) % 2
    masks = np.random.default_rng(0).random((4, 8, 8, 1)) > 0.5
    rgb = np.broadcast_to(np.array(colors)[labels, None, None], (4, 8, 8, 3))
    rgba = np.concatenate([rgb, 255 * masks], axis=-1).astype(np.uint8)
    dataset = load(write(tmp_path, writers.Arrays(rgba, labels, rgba, labels)))
    expected = np.where(masks, rgb, background)
    writers.assert_arrays_equal(dataset, writers.Arrays(expected, labels, expected, labels))
    assert bool(dataset.revisions) == (background != 255)
