import csv
import dataclasses
import io
import shutil

import numpy as np
import pytest
from etils import epath
from rich.console import Console
from scipy import stats

from jaxacts import catalog
from jaxacts.experiments import report
from jaxacts.experiments.report import drawing, exports, figures, tables
from jaxacts.experiments.report.layer_figure import plot_layers
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.summary import summarize_study
from jaxacts.experiments.tasks.metric import Metric
from tests.experiments.report.browser import launch_chromium
from tests.experiments.studies import synthetic

INJECTION_STRINGS = [
    "<script>console.log(1)</script>",
    "=cmd()",
    '"><img src=x>',
    r"$\frac$ [red]{{7}}",
    "@a,b",
]


def create_injection_study():
    study = synthetic.create_study(
        {name: [0.5, 0.6 + i / 50] for i, name in enumerate(INJECTION_STRINGS)}, layer_count=1
    )
    study.setup = dataclasses.replace(
        study.setup, data=INJECTION_STRINGS[2], note=INJECTION_STRINGS[1]
    )
    study.commands = [INJECTION_STRINGS[0]]
    return study


def create_sixteen_activation_study(layer_count=0):
    rng = np.random.default_rng(0)
    names = [
        *catalog.NAMES[:14],
        "bipolar_mrelu",
        "mrelu:calibrated=true:like=relu:per_channel=true",
    ]
    accuracies = 0.7 + rng.normal(0, 0.02, (16, 1)) + rng.normal(0, 0.004, (16, 5))
    return synthetic.create_study(
        dict(zip(names, accuracies.tolist(), strict=True)), layer_count=layer_count
    )


def create_diverged_study():
    accuracies = {"relu": [0.7, 0.71, 0.7], "mrelu": [0.8, None, 0.81], "apl": [None] * 3}
    study = synthetic.create_study(accuracies | {"elu": [0.72, 0.7, 0.73]})
    study.add_plan(ActivationPlan("relu", "test", [0.001, synthetic.LEARNING_RATE, 0.1], [0], [0]))
    for learning_rate, accuracy in ((0.001, 0.6), (synthetic.LEARNING_RATE, 0.7), (0.1, None)):
        run = synthetic.create_run(
            "relu", 0, accuracy, learning_rate=learning_rate, split="validation"
        )
        synthetic.add_runs(study, run)
    return study


def create_one_seed_study():
    return synthetic.create_study({"relu": [0.5], "mrelu": [0.9]})


def create_empty_study():
    plan = ActivationPlan("relu", "test", [0.1, 1], [0], [0])
    return Study(synthetic.create_config(), "relu", "test", [plan])


def create_controlled_loss_study():
    losses = {
        "relu": [2.30251, 2.30262, 2.30244],
        "mrelu": [2.30211, 2.30224, 2.30203],
        "mrelu:lr_scale=0": [2.30214, 2.30221, 2.30207],
    }
    study = synthetic.create_study(losses, layer_count=2, metric=synthetic.LOSS)
    synthetic.set_step_seconds(study, "mrelu", 0.1)
    return study


def create_failed_study():
    curves = {
        "relu": [[9.0, 5.0, 4.0], [8.0, 3.0]],
        "gelu": [[7.0, 2.0], [8.0, 2.0]],
        "elu": [[7.0, 1.0], f"=ValueError: {INJECTION_STRINGS[0]}"],
    }
    return synthetic.create_custom_loop_study(curves, Metric("<b>error", "differences", False))


STUDY_FACTORIES = {
    "controlled_loss": create_controlled_loss_study,
    "failed": create_failed_study,
    "injection": create_injection_study,
    "sixteen_activations": create_sixteen_activation_study,
    "diverged": create_diverged_study,
    "one_seed": create_one_seed_study,
    "empty": create_empty_study,
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Maps each study's name to its report directory and console output."""
    outputs = {}
    for name, create_study in STUDY_FACTORIES.items():
        directory, console_output = tmp_path_factory.mktemp(name), io.StringIO()
        console = Console(file=console_output, markup=False, soft_wrap=True)
        report.publish_report(summarize_study(create_study()), epath.Path(directory), console)
        outputs[name] = directory, console_output.getvalue()
    return outputs


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with launch_chromium(tmp_path_factory.mktemp("profile")) as instance:
        yield instance


def read_csv_rows(directory, name="results.csv"):
    return list(csv.DictReader((directory / name).read_text("utf-8").splitlines()))


def test_special_characters_in_names_are_literal_in_csv_and_terminal(reports):
    directory, console_output = reports["injection"]
    rows = read_csv_rows(directory)
    expected = [f"'{name}" if name[0] in "=@" else name for name in INJECTION_STRINGS]
    assert [row["activation"] for row in rows[::2]] == expected
    assert rows[0]["note"] == "'=cmd()"
    assert all(f"\n {name} " in console_output for name in INJECTION_STRINGS)


def test_diverged_run_has_csv_row_without_accuracy(reports):
    directory, console_output = reports["diverged"]
    rows = [row for row in read_csv_rows(directory) if row["activation"] == "mrelu"]
    assert [(row["status"], row["test_accuracy"]) for row in rows] == [
        *[("finished", "0.8"), ("diverged", ""), ("finished", "0.81")]
    ]
    assert "80.50 ± 0.71*" in console_output
    assert "1 of 3 diverged" in console_output


def test_validation_accuracy_is_not_in_test_column(reports):
    tuning_rows = [
        row for row in read_csv_rows(reports["diverged"][0]) if row["in_table"] == "False"
    ]
    accuracies = [(row["test_accuracy"], row["validation_accuracy"]) for row in tuning_rows]
    assert accuracies == [("", "0.6"), ("", "0.7"), ("", "")]


def test_format_cells_matches_expected_statistics():
    study = synthetic.create_study({"relu": [0.5, 0.6], "mrelu": [0.52, 0.64]})
    for seed in (0, 1):
        run = synthetic.create_run("relu", seed, 0.5 + seed / 10, step_seconds=0.016)
        synthetic.add_runs(study, run)
    summary = summarize_study(study)
    # The 97.5% quantile of Student's t with one degree of freedom is 12.706.
    cells = tables.format_cells(summary, summary["mrelu"])
    assert cells[:5] == ("mrelu", "58.00 ± 8.49", "+3.00", "−9.71 to +15.71", "unclear")
    assert cells[6:] == ("2", "0.003", "–", "64", "20.0 ms (1.25×)")


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (1, ("2.000100 ± 0.000000", "+0.000025")),
        (1e6, ("2000100 ± 0", "+25")),
        (1e-9, ("2.000100e−09 ± 0", "+2.5e−14")),
    ],
)
def test_small_difference_keeps_two_significant_digits(scale, expected):
    curves = {"relu": [[2.000075 * scale]] * 3, "a": [[2.0001 * scale]] * 3}
    summary = summarize_study(synthetic.create_custom_loop_study(curves))
    assert tables.format_cells(summary, summary["a"])[1:3] == expected


def test_single_values_are_timed_per_run_and_have_no_curve():
    summary = summarize_study(synthetic.create_custom_loop_study({"relu": [[2]], "a": [[1]]}))
    cells = tables.format_cells(summary, summary["a"])
    assert tables.list_columns(summary, [cells])[-1].heading == "Time per run"
    assert cells.time == "1.00 s (1.00×)"
    assert tables.format_equal_time_table(summary).rows == []
    assert figures.plot_metric(summary) is None


def test_tuning_table_has_row_per_weight_decay():
    study = Study(synthetic.create_config(), "relu", "test")
    study.add_plan(ActivationPlan("relu", "test", [], [0], [0], [0.0, 0.1]))
    for weight_decay, accuracy in ((0.0, 0.5), (0.1, 0.6)):
        run = synthetic.create_run(
            "relu", 0, accuracy, learning_rate=None, weight_decay=weight_decay, split="validation"
        )
        synthetic.add_runs(study, run)
    assert tables.format_tuning_table(summarize_study(study)) == (
        [None],
        [("relu", 0.0, [("50.00", False)]), ("relu", 0.1, [("60.00", True)])],
    )


def test_failed_run_shows_its_cause(reports):
    directory, console_output = reports["failed"]
    assert "elu failed in 1 of 2 runs" in console_output
    assert f"The cause for seed 1: =ValueError: {INJECTION_STRINGS[0]}" in console_output
    assert "diverged" not in console_output
    row = read_csv_rows(directory)[-1]
    assert (row["status"], row["error"]) == ("failed", f"'=ValueError: {INJECTION_STRINGS[0]}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one_seed", {"differences", "accuracy", "loss", "training_loss"}),
        ("controlled_loss", {"differences", "loss", "training_loss", "mean_by_depth"}),
        ("failed", {"differences", "metric-differences"}),
    ],
)
def test_figure_files_follow_metric(reports, name, expected):
    actual = {file.stem for file in reports[name][0].glob("figures/*")}
    assert {stem for stem in actual if not stem.startswith("layers-")} == expected


def test_summary_csv_has_differences_and_confidence_intervals(reports):
    directory, _ = reports["controlled_loss"]
    assert read_csv_rows(directory)[0]["test_loss"] == "2.30251"
    _, row, _ = read_csv_rows(directory, "summary.csv")
    assert (row["outcome"], row["control_outcome"]) == ("better", "unclear")
    assert row["equal_time_difference"] == ""
    expected = stats.ttest_1samp([-40e-5, -38e-5, -41e-5], 0).confidence_interval(0.975)
    assert (float(row["ci_low"]), float(row["ci_high"])) == pytest.approx(expected)
    assert float(row["control_difference"]) == pytest.approx(-4e-5 / 3)


def test_latex_table_has_confidence_intervals_and_literal_names():
    study = synthetic.create_study({"relu": [0.5, 0.6], r"[a_&%$#{\x}^--": [0.52, 0.64]})
    *_, row, bottom_rule, _ = exports.format_summary_latex(summarize_study(study)).splitlines()
    assert row.split(" & ")[:6] == [
        r"{[}a\_\&\%\$\#\{\textbackslash{}x\}\textasciicircum{}-{}-",
        *(r"58.00 $\pm$ 8.49", "2", "unclear", "+3.00", "$-$9.71 to +15.71"),
    ]
    assert bottom_rule == r"\bottomrule"


def test_activation_has_one_color_although_another_is_not_drawn():
    accuracies = {"relu": [0.5], "apl": [None], "mrelu": [0.6], "mrelu:lr_scale=0": [0.7]}
    summary = summarize_study(synthetic.create_study(accuracies, layer_count=1))
    with drawing.use_style():
        relu, mrelu, control = figures.plot_metric(summary).axes[0].lines
        others = [
            figures.plot_mean_by_depth(summary).axes[0].lines[1],
            *figures.plot_differences(summary).axes[0].lines[1:],
            plot_layers(summary, summary["mrelu"]).axes[0].lines[-1],
        ]
    assert {line.get_color() for line in [control, *others]} == {mrelu.get_color()}
    assert relu.get_color() != mrelu.get_color()
    assert (mrelu.get_linestyle(), control.get_linestyle()) == ("-", "--")


def test_layer_curves_agree_with_tick_labels():
    summary = summarize_study(synthetic.create_study({"mrelu": [0.5]}, layer_count=1))
    with drawing.use_style():
        (ax,) = plot_layers(summary, summary.baseline).axes
    ticks = {
        float(text.get_text().replace("−", "-")): text.get_position()
        for text in ax.texts[1:]
        if text.get_horizontalalignment() == "center"
    }
    initial, learned = ax.lines
    x = np.interp(learned.get_xdata(), [ticks[-2][0], ticks[2][0]], [-2, 2], np.nan, np.nan)
    inside = np.isfinite(x)
    origin, unit = learned.get_ydata()[0], np.ptp(learned.get_ydata()) / 3
    for line, slope in ((initial, 0.25), (learned, 0)):
        actual = (line.get_ydata() - origin) / unit
        np.testing.assert_allclose(actual[inside], np.maximum(x, slope * x)[inside], atol=1e-9)


def test_accuracy_plot_shows_mean_over_seeds_and_scale_caption():
    with drawing.use_style():
        figure = figures.plot_metric(summarize_study(create_diverged_study()))
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == pytest.approx(
        [211 / 3, 80.5, 215 / 3]
    )
    assert "without 1 diverged" in figure.legends[0].texts[1].get_text()
    caption = " ".join(figure.texts[0].get_text().split())
    assert caption.startswith("Reduced scale: nin at width 0.25")
    assert caption.endswith("JPEG copies. Not drawn, as every run diverged: apl.")


def test_browser_detects_subresource_requests_and_script_errors(browser, tmp_path):
    (tmp_path / "invalid.html").write_text("<img src=missing.png><script>undefinedName</script>")
    requests, console_events = browser.open_page(tmp_path / "invalid.html")
    assert requests == [(tmp_path / "missing.png").as_uri()]
    assert any("exceptionDetails" in message for message in console_events)


@pytest.mark.parametrize("width", [1060, 390])
@pytest.mark.parametrize("name", STUDY_FACTORIES)
def test_page_renders_without_requests_errors_or_overflow(browser, reports, name, width, tmp_path):
    directory, _ = reports[name]
    page = shutil.copyfile(directory / "report.html", tmp_path / "standalone.html")
    assert browser.open_page(page, width) == ([], [])
    names = browser.evaluate_script(
        "[...document.querySelectorAll('#results tbody th')].map(cell => cell.textContent)"
    )
    assert names == [plan.activation for plan in STUDY_FACTORIES[name]().arms]
    images_loaded = browser.evaluate_script(
        "[...document.images].map(image => image.naturalWidth > 0)"
    )
    assert images_loaded == [True] * len(list(directory.glob("figures/*.svg")))
    assert browser.evaluate_script("document.scripts.length") == 0
    assert browser.evaluate_script("document.documentElement.scrollWidth") <= width
    table_width = browser.evaluate_script("document.getElementById('results').offsetWidth")
    assert table_width <= 1000  # The width of the page's text.
