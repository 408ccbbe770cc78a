"""The built-in networks. Each takes a factory of activation layers and a gain."""

import functools
from collections.abc import Callable
from typing import Literal

from jaxacts.experiments.models.gpt import GPT
from jaxacts.experiments.models.layers import Network
from jaxacts.experiments.models.nin import NIN
from jaxacts.experiments.models.resnet import ResNet18

ModelName = Literal["nin", "nin_bn", "resnet18", "gpt"]

MODELS: dict[ModelName, Callable[..., Network]] = {
    "nin": NIN,
    "nin_bn": functools.partial(NIN, batch_norm=True),
    "resnet18": ResNet18,
    "gpt": GPT,
}

__all__ = ["GPT", "MODELS", "NIN", "ModelName", "Network", "ResNet18"]
