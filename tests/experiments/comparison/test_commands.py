import csv
import io
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jaxacts.experiments import cli
from jaxacts.experiments.comparison import ComparisonConfig
from jaxacts.experiments.comparison.api import format_command
from jaxacts.experiments.comparison.training_task import TrainingTask
from jaxacts.experiments.training import Experiment
from tests.experiments.studies.synthetic import create_study, save_study


def test_formatted_command_parses_to_same_options():
    experiment = Experiment(data="my data/$(x)", width=0.5, weight_decay=0.1, precision="float32")
    comparison = ComparisonConfig(
        activations=("relu", "mrelu:breakpoints=-1/0/1"),
        learning_rates=(0.001, 0.01),
        tuning_seeds=1,
        baseline="relu",
        score="validation",
        note="-it's; a note",
    )
    command = cli.parse_command(shlex.split(format_command(experiment, comparison, "a b"))[1:])
    assert (command.experiment, command.comparison, command.out) == (experiment, comparison, "a b")


def test_merge_and_report_require_only_result_files(tmp_path, capsys):
    save_study(create_study({"relu": [0.5, 0.6]}), tmp_path / "a")
    save_study(create_study({"mrelu": [0.7, 0.801]}), tmp_path / "b")
    output_directory = tmp_path / "all"
    cli.parse_command(
        ["merge", str(tmp_path / "a"), str(tmp_path / "b"), "--out", str(output_directory)]
    )()
    stdout = capsys.readouterr().out
    assert "mrelu is better than relu." in stdout
    assert stdout.endswith(f"Report: {output_directory / 'report.html'}\n")
    rows = csv.DictReader((output_directory / "results.csv").read_text().splitlines())
    assert [row["test_accuracy"] for row in rows] == ["0.5", "0.6", "0.7", "0.801"]

    cli.parse_command(["report", str(output_directory), "--baseline", "mrelu"])()
    assert "mrelu is better than relu." in (output_directory / "report.html").read_text()
    assert "−20.05" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("image_format", "note"), [("JPEG", "The images are JPEG copies."), ("PNG", "")]
)
def test_config_note_mentions_jpeg_images(tmp_path, image_format, note):
    def encode_image(value):
        encoded = io.BytesIO()
        Image.fromarray(np.full((8, 8, 3), value, np.uint8)).save(encoded, image_format)
        return {"bytes": encoded.getvalue()}

    table = pa.table({"img": [encode_image(0), encode_image(255)], "label": [0, 1]})
    for split in ("train", "test"):
        pq.write_table(table, tmp_path / f"{split}.parquet")
    experiment = Experiment(data=str(tmp_path))
    config = TrainingTask.from_builtin_model(
        experiment, experiment.load_data(), ComparisonConfig(note="User note.")
    ).config
    assert (config.scale, config.note) == ("full", f"{note} User note.".strip())


def test_resized_images_have_reduced_scale_and_size_in_description():
    experiment = Experiment(image_size=4)
    config = TrainingTask.from_builtin_model(
        experiment, experiment.load_data(), ComparisonConfig()
    ).config
    assert config.describe().startswith("Reduced scale: nin on digits at 4×4, ")
