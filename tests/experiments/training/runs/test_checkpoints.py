import contextlib
import json
import math
import zlib

import chex
import jax
import numpy as np
import pytest
from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.runs.checkpoints import Checkpoints
from jaxacts.experiments.training.sharding import DataParallelSharding
from jaxacts.experiments.training.trainer import EpochMetrics
from tests.experiments.training.failing_checkpoints import State

HISTORY = [EpochMetrics(1, 0.1, math.inf, 0.25, 900.0), EpochMetrics(2, 1 / 3, 0.7, 0.5, 1e3)]


@pytest.fixture
def state():
    # Random bytes do not compress, so the file still decodes after a bit flip.
    weights = np.random.default_rng(0).integers(2**32, size=(2, 5000), dtype=np.uint32)
    return DataParallelSharding().replicate(State(np.int32(7), list(weights)))


@pytest.fixture
def checkpoints(tmp_path, state):
    with contextlib.closing(Checkpoints(epath.Path(tmp_path))) as checkpoints:
        checkpoints.save(state, HISTORY)
        yield checkpoints


def get_abstract_state(state):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )


def test_state_and_history_round_trip(checkpoints, state):
    chex.assert_trees_all_equal(checkpoints.restore_state(get_abstract_state(state)), state)
    assert checkpoints.restore_history() == HISTORY


def test_bit_flip_in_array_is_rejected(checkpoints, state, tmp_path):
    values = np.asarray(state.weights[1][100:104]).tobytes()
    corrupted_values = bytes([values[0] ^ 1]) + values[1:]
    for file in tmp_path.glob("7/state/**/d/*"):
        file.write_bytes(file.read_bytes().replace(values, corrupted_values))
    original = np.asarray(state.weights[1]).tobytes()
    expected, actual = zlib.crc32(original), zlib.crc32(original.replace(values, corrupted_values))
    message = f"7 could not be read.*state/weights/1 at step 7: expected {expected}, got {actual}"
    with pytest.raises(UserError, match=message):
        checkpoints.restore_state(get_abstract_state(state))


def test_array_missing_from_index_is_rejected(checkpoints, state, tmp_path):
    index = tmp_path / "7/state/_METADATA"
    index.write_text(index.read_text().replace('"key": "step"', '"key": "stop"'))
    with pytest.raises(UserError, match="CRC-32 mismatch for state/step"):
        checkpoints.restore_state(get_abstract_state(state))


@pytest.mark.parametrize(
    "corrupt_rows",
    [
        lambda rows: rows[1].update(test_accuracy=0.9),
        lambda rows: rows[0].update(train_lost=rows[0].pop("train_loss")),
        lambda rows: rows.pop(),
    ],
    ids=["value", "name", "epoch"],
)
def test_corrupted_history_is_rejected(checkpoints, tmp_path, corrupt_rows):
    file = tmp_path / "7/history/metadata"
    history = json.loads(file.read_text())
    corrupt_rows(history["epochs"])
    file.write_text(json.dumps(history))
    with pytest.raises(UserError, match="CRC-32 mismatch for history/epochs/"):
        checkpoints.restore_history()
