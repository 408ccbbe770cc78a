import os
import pickle

import numpy as np
import pytest

from jaxacts.experiments.data import files, restricted_unpickler
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers


def unpickle(tmp_path, contents):
    return restricted_unpickler.load_dict(
        files.get_local_file(str(writers.write_file(tmp_path / "batch", contents)))
    )


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_load_dict_equals_pickle(tmp_path, protocol):
    table = np.arange(6).reshape(2, 3)
    original = {
        "bytes": table.astype(np.uint8),
        "fortran": np.asfortranarray(table),
        "big-endian": table.astype(">i4"),
        "scalars": list(table[1]),
    }
    np.testing.assert_equal(unpickle(tmp_path, pickle.dumps(original, protocol)), original)


@pytest.mark.filterwarnings("ignore")  # NumPy 2 deprecates how NumPy 1 pickled a dtype.
def test_load_dict_equals_pickle_on_python_2_files(tmp_path):
    contents = writers.dump_python2_pickle({"data": np.uint8([[1, 200]]), "labels": [3]})
    np.testing.assert_equal(unpickle(tmp_path, contents), pickle.loads(contents, encoding="latin1"))


def test_code_is_not_run(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match=r"batch is rejected: it references \w+\.mkdir"):
        unpickle(tmp_path, pickle.dumps({"data": DirectoryCreator()}))
    assert not (tmp_path / "ran").exists()


def test_object_arrays_are_rejected(tmp_path):
    with pytest.raises(UserError, match="an array of type 'O8'"):
        unpickle(tmp_path, pickle.dumps({"data": np.array([None])}))
