import dataclasses
import shutil

import pytest

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.studies.results import RunKey, make_slug
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import summarize_study
from tests.experiments.studies import synthetic
from tests.experiments.studies.synthetic import create_study, save_study


def test_study_round_trips_through_directory(tmp_path):
    study = create_study({"relu": [0.5, None], "../<b>é": [0.25, 0.75]}, layer_count=2)
    assert save_study(study, tmp_path).read() == study
    assert len(list((tmp_path / "runs").iterdir())) == 4


def test_custom_loop_study_round_trips_and_rejects_other_settings(tmp_path):
    study = synthetic.create_custom_loop_study({"relu": [[3.0, -2.0], [5.0], "KeyError: 'x'"]})
    assert save_study(study, tmp_path).read() == study
    # The value is the default of the built-in option with that name.
    other = dataclasses.replace(study.setup, settings=study.setup.settings | {"pixels": "standard"})
    assert study.setup.describe_differences(other) == [
        "the setting 'pixels' was None, and is now 'standard'"
    ]


@pytest.mark.parametrize(
    ("learning_rate", "weight_decay", "expected"),
    [
        (0.1, None, "relu-lr0.1-seed0-test.json"),
        (0.1, 0.0, "relu-lr0.1-wd0.0-seed0-test.json"),
        (None, None, "relu-seed0-test.json"),
    ],
)
def test_file_name_has_only_hyperparameters_that_are_set(learning_rate, weight_decay, expected):
    assert RunKey("relu", learning_rate, 0, "test", weight_decay).file_name == expected


def test_distinct_names_have_distinct_short_slugs():
    names = ["a", "A", "a:b=1", "a:b=-1", "a-b-1", "x" * 300, "x" * 301, "活", "性"]
    slugs = {make_slug(name).lower() for name in names}
    assert len(slugs) == len(names)
    assert max(map(len, slugs)) < 64


def test_merge_combines_seeds_and_activations(tmp_path):
    save_study(create_study({"relu": [0.5, 0.6], "mrelu": [0.7, 0.8]}), tmp_path / "a")
    save_study(create_study({"relu": [0.4], "mrelu": [0.9]}, first_seed=2), tmp_path / "b")
    save_study(create_study({"elu": [0.1, 0.2, 0.3]}), tmp_path / "c")
    assert merge_studies([tmp_path / name for name in "abc"], tmp_path / "all") == 0
    expected = create_study(
        {"relu": [0.5, 0.6, 0.4], "mrelu": [0.7, 0.8, 0.9], "elu": [0.1, 0.2, 0.3]}
    )
    assert StudyDirectory(tmp_path / "all").read() == expected


def test_merge_rejects_different_learning_rates_before_writing(tmp_path):
    other = create_study({"relu": [0.4]}, first_seed=1)
    other.arms[0] = dataclasses.replace(other.arms[0], learning_rates=[0.003, 0.01])
    save_study(create_study({"relu": [0.5]}), tmp_path / "a")
    save_study(other, tmp_path / "b")
    with pytest.raises(UserError, match=r"had --learning-rates 0\.003, and relu now has"):
        merge_studies([tmp_path / "a", tmp_path / "b"], tmp_path / "all")
    assert not (tmp_path / "all").exists()


def test_merge_deduplicates_runs(tmp_path):
    directory = save_study(create_study({"relu": [0.5]}), tmp_path / "a")
    save_study(create_study({"relu": [0.9, 0.6]}), tmp_path / "b")
    assert merge_studies([tmp_path / "a", tmp_path / "b"], tmp_path / "a") == 1
    assert summarize_study(directory.read())["relu"].metrics == [0.5, 0.6]


@pytest.mark.parametrize(
    ("other_config", "message"),
    [
        (synthetic.create_config(synthetic.LOSS), "the metric was .*accuracy.*cross-entropy"),
        (synthetic.create_config(width=1), "--width was 0.25, and is now 1"),
        (
            dataclasses.replace(synthetic.create_config(), fingerprint="0"),
            "examples or labels differ",
        ),
    ],
)
def test_merge_and_read_reject_results_with_different_config(tmp_path, other_config, message):
    directory = save_study(create_study({"relu": [0.5]}), tmp_path / "a")
    save_study(
        dataclasses.replace(create_study({"elu": [0.5]}), setup=other_config), tmp_path / "b"
    )
    with pytest.raises(UserError, match=message):
        merge_studies([tmp_path / "a", tmp_path / "b"], tmp_path / "all")
    assert not (tmp_path / "all").exists()
    shutil.copytree(tmp_path / "b/runs", tmp_path / "a/runs", dirs_exist_ok=True)
    with pytest.raises(UserError, match=message):
        directory.read()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version":3', '"format_version":4', "has format version 4"),
        ('"seed":0,', "", "is corrupted"),
        ("0.5],", "50],", "must be from 0 to 1"),
        ("0.5],", "NaN],", "must be finite"),
        ("0.5],", "0.5,0.5],", "do not have 4 epochs"),
        ("\n}", "", "is corrupted"),
    ],
)
def test_read_error_names_invalid_result_file(tmp_path, old, new, message):
    directory = save_study(create_study({"relu": [0.5]}), tmp_path)
    (file,) = (tmp_path / "runs").iterdir()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=f"{file.name}.*{message}"):
        directory.read()


def test_directory_with_unrelated_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "report.html").write_text("user content")
    with pytest.raises(UserError, match="not a comparison's"):
        save_study(create_study({"relu": [0.5]}), tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["report.html"]


def test_locked_directory_rejects_second_comparison(tmp_path):
    study = create_study({"relu": [0.5]})
    with (
        StudyDirectory(tmp_path).lock_and_load(lambda: None),
        pytest.raises(UserError, match="in progress"),
    ):
        save_study(study, tmp_path)
