import struct
import types

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from jaxacts.experiments.comparison import RunKey
from jaxacts.experiments.training import EpochMetrics, TensorBoardLogger


def read_scalars(directory):
    """Parses TFRecord framing: a length, its checksum, the event and its checksum."""
    for file in sorted(directory.iterdir()):
        content = file.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            yield from ((event.step, v.tag, v.simple_value) for v in event.summary.value)


def test_tensorboard_gets_each_epoch_of_each_run(tmp_path):
    params = {"kernel": np.ones(2), "act": {"activation_slopes": np.array([0.25, 1.0])}}
    state, run = (
        types.SimpleNamespace(variables={"params": params}),
        RunKey("mrelu", 0.1, 3, "test"),
    )
    for epoch in 1, 2:
        TensorBoardLogger(tmp_path)(EpochMetrics(epoch, 2.0, 1.0, epoch / 4, 100.0), state, run)
    scalars = list(read_scalars(tmp_path / "mrelu-lr0.1-seed3-test"))
    assert [(step, value) for step, tag, value in scalars if tag == "test_accuracy"] == [
        *[(1, 0.25), (2, 0.5)]
    ]
    slopes = {tag: value for step, tag, value in scalars if "/" in tag}
    assert slopes == pytest.approx({"act/activation_slopes/0": 0.25, "act/activation_slopes/1": 1})
