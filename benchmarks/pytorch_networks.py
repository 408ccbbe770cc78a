"""The train steps of NIN and ResNet18 in PyTorch, under `torch.compile`."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks import baselines, timing
from benchmarks.pytorch import prepare_torch
from jaxacts import PARTITIONS

type Factory = Callable[[], nn.Module]


class MReLU(nn.Module):
    """MReLU as a chain of `where`, the fastest implementation under `torch.compile`."""

    def __init__(self) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.tensor([0.25] * 4 + [1.0] * 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        slope = baselines.select_slopes(torch.where, x, self.slopes, PARTITIONS[2], 1)
        return (slope * x).to(x.dtype)


class _ResidualBlock(nn.Module):
    def __init__(self, activation: Factory, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_create_normalized_conv(in_channels, channels, 3, stride),
            activation(),
            *_create_normalized_conv(channels, channels, 3),
        )
        shortcut = _create_normalized_conv(in_channels, channels, 1, stride) if stride > 1 else []
        self.shortcut, self.activation = nn.Sequential(*shortcut), activation()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.shortcut(x) + self.branch(x))


def _create_normalized_conv(
    in_channels: int, channels: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(channels)]


def build_network(model: str, activation: Factory) -> nn.Module:
    """Returns the PyTorch equivalent of `model` in `jaxacts.experiments.models`, for 10 classes."""
    layers: list[nn.Module] = []
    if model == "resnet18":
        layers, in_channels = [*_create_normalized_conv(3, 64, 3), activation()], 64
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            layers.append(
                _ResidualBlock(activation, in_channels, channels, channels // in_channels)
            )
            in_channels = channels
    else:
        in_channels, pools = 3, {3: nn.MaxPool2d, 6: nn.AvgPool2d}
        sizes = zip((192, 160, 96, 192, 192, 192, 192, 192), (5, 1, 1, 5, 1, 1, 3, 1), strict=True)
        for index, (channels, kernel_size) in enumerate(sizes):
            if index in pools:
                layers += [pools[index](3, 2, ceil_mode=True), nn.Dropout(0.5)]
            layers += [
                nn.Conv2d(in_channels, channels, kernel_size, padding=kernel_size // 2),
                activation(),
            ]
            in_channels = channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 10))


def build_timed_functions(model: str, activation: str, batch_size: int) -> timing.TimedFunctions:
    """Prepares a step with bfloat16 autocast, channels last, gradient clipping and fused AdamW."""
    torch.backends.cudnn.benchmark = True
    network = build_network(model, {"ReLU": nn.ReLU, "MReLU": MReLU}[activation])
    network = network.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    x = torch.randn(batch_size, 3, 32, 32, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.arange(batch_size, device="cuda") % 10

    @torch.compile(dynamic=False, fullgraph=True)
    def compute_loss(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.cross_entropy(network(x), labels)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss(x).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    return {"torch.compile": prepare_torch(run_step, "cuda")}
