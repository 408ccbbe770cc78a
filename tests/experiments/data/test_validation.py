import numpy as np
import pytest

from jaxacts.experiments.data import from_arrays, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers

each_format = pytest.mark.parametrize(
    ("write", "data"), writers.FORMATS.values(), ids=writers.FORMATS
)


@each_format
def test_one_class_is_rejected(tmp_path, write, data):
    path = write(tmp_path, data._replace(y_train=0 * data.y_train, y_test=0 * data.y_test))
    with pytest.raises(UserError, match="at least two classes"):
        load(path)


@each_format
@pytest.mark.parametrize("field", ["x_train", "x_test"])
def test_constant_images_are_rejected(tmp_path, write, data, field):
    path = write(tmp_path, data._replace(**{field: np.full_like(getattr(data, field), 7)}))
    with pytest.raises(UserError, match=r"examples are constant.* from 7 to 7"):
        load(path)


@each_format
def test_test_label_without_training_example_is_rejected(tmp_path, write, data):
    y_train, y_test = np.where(data.y_train == 3, 4, data.y_train), np.full_like(data.y_test, 3)
    path = write(tmp_path, data._replace(y_train=y_train, y_test=y_test))
    with pytest.raises(UserError, match=r"label 3 .* no training example|03 is not a class"):
        load(path)


def test_from_arrays_checks_the_result():
    with pytest.raises(UserError, match=r"test label 0 .* no training example"):
        from_arrays([[1.0], [2.0]], [1, 2], [[1.0], [2.0]], [0, 1])
