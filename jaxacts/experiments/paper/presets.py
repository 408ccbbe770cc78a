"""What the paper reports, and the comparisons that each of its tables and figures needs."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxacts import PARTITIONS
from jaxacts.experiments.models import ModelName

# The paper's "BReLU" is bounded_relu. It has no bipolar ReLU, which is added as the last.
ACTIVATIONS = (
    *("relu", "leaky_relu", "prelu", "rrelu", "elu", "selu", "swish", "bounded_relu"),
    *("grelu", "mrelu", "brelu"),
)

_ACCURACIES = {
    "nin-cifar10": (86.27, 86.34, 86.59, 87.67, 86.76, 85.95, 85.71, 83.87, 86.65, 87.96),
    "nin-cifar100": (64.95, 65.50, 66.70, 68.62, 66.07, 67.34, 66.25, 59.37, 70.41, 69.01),
    "resnet18-cifar10": (88.19, 87.86, 88.32, 88.22, 87.35, 88.03, 88.48, 88.12, 88.42, 88.56),
    "resnet18-cifar100": (72.22, 72.71, 73.11, 72.63, 72.75, 73.52, 72.01, 72.31, 72.58, 73.54),
}
PUBLISHED = {
    name: dict(zip(ACTIVATIONS[:-1], row, strict=True)) for name, row in _ACCURACIES.items()
}
"""Test accuracy in percent, by comparison and activation."""

EXAMPLE_SLOPES = (0.1, 0.25, 0.5, 1.0, 1.0, 0.5, 0.25, 0.1)


class Preset(NamedTuple):
    """One comparison. Its baseline is its first activation."""

    model: ModelName
    data: str
    activations: tuple[str, ...]


FEATURES = "features"

# The paper's choice is first in each ablation, and is thus the baseline.
PRESETS = {
    **{
        f"{model}-{data}": Preset(model, data, ACTIVATIONS)  # type: ignore[arg-type]
        for model in ("nin", "resnet18")
        for data in ("cifar10", "cifar100")
    },
    FEATURES: Preset("nin", "cifar10", ("relu", "mrelu")),
    "partitions": Preset(
        "resnet18",
        "cifar10",
        tuple(f"mrelu:partition={number}" for number in dict.fromkeys([2, *PARTITIONS])),
    ),
    "starts": Preset(
        "resnet18", "cifar10", tuple(f"mrelu:start={slope}" for slope in (2.0, 0.5, 1.0, 1.5))
    ),
}


class Item(NamedTuple):
    title: str
    presets: tuple[str, ...] = ()


ITEMS = {
    "table3": Item("Table 3. Test accuracy of NIN", ("nin-cifar10", "nin-cifar100")),
    "table4": Item("Table 4. Test accuracy of ResNet18", ("resnet18-cifar10", "resnet18-cifar100")),
    "figure1": Item("Figure 1. A feature map of NIN's third convolution", (FEATURES,)),
    "figure2": Item("Figure 2. That layer's activations under ReLU and MReLU", (FEATURES,)),
    "figure3": Item("Figure 3. The common activations and their derivatives"),
    "figure4": Item("Figure 4. An example of MReLU"),
    "figure5": Item("Figure 5. The six partitions", ("partitions",)),
    "figure6": Item("Figure 6. The four initial slopes", ("starts",)),
}


class Scale(NamedTuple):
    """The size of the experiment. The paper states no epoch count.

    Attributes:
        items: Those that are made by default.
        datasets: Comparisons on any other are skipped.
        activations: The default columns of the tables.
        settings_by_model: Further options of one network.
    """

    seeds: int
    widths: dict[str, float]
    settings: dict[str, Any]
    items: tuple[str, ...] = tuple(ITEMS)
    datasets: tuple[str, ...] = ("cifar10", "cifar100")
    activations: tuple[str, ...] = ACTIVATIONS
    settings_by_model: Mapping[str, Mapping[str, Any]] = {}


ScaleName = Literal["full", "headline", "reduced", "smoke"]

SCALES: dict[ScaleName, Scale] = {
    "full": Scale(5, {"nin": 1.0, "resnet18": 1.0}, {"epochs": 100, "batch_size": 128}),
    # Sized for 25 minutes of an H100. docs/reproducing.md has the estimate.
    "headline": Scale(
        5,
        {"nin": 1.0, "resnet18": 1.0},
        {"epochs": 30, "batch_size": "auto"},
        items=("table3", "table4"),
        datasets=("cifar10",),
        activations=("relu", "mrelu", "mrelu:lr_scale=0"),
        settings_by_model={"nin": {"optimizer": "muon"}},
    ),
    "reduced": Scale(
        3, {"nin": 0.25, "resnet18": 0.125}, {"epochs": 4, "train_size": 20_000, "image_size": 16}
    ),
    "smoke": Scale(
        2,
        {"nin": 1 / 32, "resnet18": 1 / 32},
        {"epochs": 2, "batch_size": 16, "train_size": 128, "test_size": 100},
    ),
}
