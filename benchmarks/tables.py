"""Formats measurements as Markdown tables, and draws the README's chart."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import baselines
from benchmarks.cases import BenchmarkCase
from benchmarks.timing import Measurements, TimedFunction

PAGE = Path(__file__).parent.parent / "docs/performance.md"
COLUMNS = {
    "operation": (
        "case", "jaxacts ms", "× ReLU", "best plain ÷ jaxacts", *baselines.IMPLEMENTATIONS, "torch",
        "torch.compile", "BReLU", "compile s", "scratch ÷ x",
    ),
    "family": ("activation", "intervals", "function ms", "function", "Linen", "NNX"),
    "splines": ("case", "spline ms", "spline", "plain", "pwlu", "plain ÷ spline"),
    "training": (
        "model", "activation", "images/s", "time", "memory MB", "memory", "compile s", "compile",
    ),
    "workloads": (
        "workload", "jaxacts ms", "time: jaxacts", "where", "compare_all", "bytes: jaxacts",
        "where",
    ),
    "pytorch": ("train step", "torch.compile ms"),
    "epochs": ("epoch of ResNet18 with MReLU", "ms"),
}  # fmt: skip
CHART_CASES = ("default", "transformer", "per channel", "bf16", "forward")


def format_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def format_header(columns: tuple[str, ...]) -> str:
    return format_row(columns) + "\n|" + "---|" * len(columns)


def format_operation_row(case: BenchmarkCase, measurements: Measurements) -> str:
    jaxacts, fastest = measurements["jaxacts"], _find_fastest_baseline(measurements)
    other_names = (*baselines.IMPLEMENTATIONS, "torch", "torch.compile", "BReLU")
    input_bytes = case.size * (2 if case.dtype == "bfloat16" else 4)
    is_compiled = jaxacts.compile_seconds is not None and jaxacts.scratch_bytes is not None
    return format_row(
        [
            case.name,
            _format_milliseconds(jaxacts),
            _format_time_ratio(measurements, "jaxacts", "ReLU"),
            _format_ratio(fastest.compute_time_ratio(jaxacts)) if fastest else "–",
            *(_format_time_ratio(measurements, name, "ReLU") for name in other_names),
            f"{jaxacts.compile_seconds:.2f}" if is_compiled else "–",
            f"{jaxacts.scratch_bytes / input_bytes:.2f}" if is_compiled else "–",
        ]
    )


def format_family_row(name: str, interval_count: int | None, measurements: Measurements) -> str:
    ratios = (_format_time_ratio(measurements, key, "MReLU") for key in COLUMNS["family"][3:])
    milliseconds = _format_milliseconds(measurements["function"])
    return format_row([f"`{name}`", interval_count or "–", milliseconds, *ratios])


def format_spline_row(name: str, measurements: Measurements) -> str:
    ratios = (_format_time_ratio(measurements, key, "ReLU") for key in COLUMNS["splines"][2:-1])
    speedup = _format_time_ratio(measurements, "plain", "spline")
    return format_row([name, _format_milliseconds(measurements["spline"]), *ratios, speedup])


def format_training_rows(model: str, image_count: int, measurements: Measurements) -> str:
    relu = measurements["ReLU"]
    return "\n".join(
        format_row(
            [
                model,
                name,
                f"{image_count / step.median_seconds:,.0f} ± {step.relative_half_iqr:.0%}",
                _format_ratio(step.compute_time_ratio(relu)),
                f"{step.total_bytes / 1e6:,.0f}",
                _format_ratio(step.total_bytes / relu.total_bytes),
                f"{step.compile_seconds:.1f}",
                _format_ratio(step.compile_seconds / relu.compile_seconds),
            ]
        )
        for name, step in measurements.items()
    )


def format_workload_row(name: str, measurements: Measurements) -> str:
    standard = measurements["standard"]
    time_ratios = (
        _format_time_ratio(measurements, key, "standard")
        for key in ("jaxacts", "where", "compare_all")
    )
    byte_ratios = (
        _format_ratio(measurements[key].bytes_moved / standard.bytes_moved)
        for key in ("jaxacts", "where")
    )
    return format_row(
        [name, _format_milliseconds(measurements["jaxacts"]), *time_ratios, *byte_ratios]
    )


def format_time_row(name: str, measurements: Measurements) -> str:
    return format_row([name, *map(_format_milliseconds, measurements.values())])


def replace_section(page: Path, name: str, text: str) -> None:
    """Replaces the content between `<!-- name -->` and `<!-- end -->` in `page` with `text`."""
    pattern = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    content, count = re.subn(
        pattern, lambda _: text + "\n", page.read_text("utf-8"), count=1, flags=re.S
    )
    if count != 1:
        raise ValueError(
            f"Expected a section from <!-- {name} --> to <!-- end --> in {page}, got none."
        )
    page.write_text(content, "utf-8")


def draw_chart(measurements_by_case: Mapping[str, Measurements], hardware: str, path: Path) -> None:
    series = {
        "jaxacts MReLU": ("#0072B2", lambda measurements: measurements["jaxacts"]),
        "torch.compile": ("#E69F00", lambda measurements: measurements.get("torch.compile")),
        "fastest plain JAX": ("#999999", _find_fastest_baseline),
    }
    figure, ax = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for offset, (label, (color, get_function)) in enumerate(series.items(), -1):
        pairs = [
            (get_function(measurements_by_case[name]), measurements_by_case[name]["ReLU"])
            for name in CHART_CASES
        ]
        ratios = [
            function.compute_time_ratio(relu) if function else np.nan for function, relu in pairs
        ]
        if not np.isnan(ratios).all():
            container = ax.bar(
                np.arange(len(CHART_CASES)) + 0.28 * offset, ratios, 0.27, color=color, label=label
            )
            ax.bar_label(container, fmt="%.1f×", fontsize="small")
    ax.axhline(1, color="black", linewidth=0.8, linestyle="dashed", label="ReLU")
    labels = {"default": "convolutional", "forward": "forward only"}
    ax.set_xticks(range(len(CHART_CASES)), [labels.get(name, name) for name in CHART_CASES])
    ax.set_ylabel("time ÷ ReLU's (lower is better)")
    ax.set_title(f"MReLU forward and backward, on {hardware}", fontsize="medium")
    ax.margins(y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def _find_fastest_baseline(measurements: Measurements) -> TimedFunction | None:
    return min(
        (measurements[name] for name in baselines.IMPLEMENTATIONS if name in measurements),
        key=lambda f: f.median_seconds,
        default=None,
    )


def _format_milliseconds(function: TimedFunction) -> str:
    digit_count = 3 if function.median_seconds < 0.999 else 5  # avoids exponent notation
    return f"{function.median_seconds * 1e3:.{digit_count}g} ± {function.relative_half_iqr:.0%}"


def _format_time_ratio(measurements: Measurements, name: str, reference_name: str) -> str:
    if name not in measurements:
        return "–"
    return _format_ratio(measurements[name].compute_time_ratio(measurements[reference_name]))


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
