"""The training options. The command line, the saved settings and the Python API all use them."""

import dataclasses
import shlex
from typing import Annotated, Any, Literal, Self

import jax
import optax
import tyro

from jaxacts.experiments import data as datasets
from jaxacts.experiments.data.text import PYTHON_CORPUS
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.models import MODELS, ModelName, Network
from jaxacts.experiments.options import (
    MAX_SEED,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    format_arguments,
    format_flag,
    require_integer,
    require_number,
    validate_options,
)
from jaxacts.experiments.signatures import has_parameter
from jaxacts.experiments.training.activation import Activation
from jaxacts.experiments.training.inputs import PixelScale, RecipeName
from jaxacts.experiments.training.optimizers import (
    OPTIMIZERS,
    CustomOptimizer,
    OptimizerName,
    is_optax_optimizer,
)

MAX_EPOCHS = 100_000
MAX_WIDTH = 16
CUSTOM = "custom"  # Stands for a Python object in stored settings.

_BATCH_SIZE = Constraint(
    lambda value: value == "auto" or require_integer(1).is_valid(value),
    "an integer, 1 or more, or auto",
)
_WIDTH = require_number(lambda value: 0 < value <= MAX_WIDTH, f"above 0 and at most {MAX_WIDTH}")
_FRACTION = require_number(lambda value: 0 <= value < 1, "from 0 to below 1")
_OPTIMIZER = Constraint(
    lambda value: (
        value in OPTIMIZERS
        if isinstance(value, str)
        else is_optax_optimizer(value) or callable(value)
    ),
    f"one of {', '.join(OPTIMIZERS)}, an Optax optimizer or a function that returns one",
)
_LEARNING_RATE = Constraint(lambda x: callable(x) or POSITIVE.is_valid(x), POSITIVE.expected)
_TEXT_OPTIONS = {"depth": 4, "context_length": 128}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The hyperparameters for training any model."""

    epochs: Annotated[int, require_integer(1, MAX_EPOCHS)] = 30
    """Passes over the training split."""
    batch_size: Annotated[int | Literal["auto"], _BATCH_SIZE] = 64
    """Examples per step, over all devices. auto chooses it and the default learning rate."""
    optimizer: Annotated[
        OptimizerName | CustomOptimizer, _OPTIMIZER, tyro.conf.arg(constructor=OptimizerName)
    ] = "adamw"
    """AdamW, SGD with Nesterov momentum, or Muon for hidden kernels and Adam for the rest."""
    learning_rate: Annotated[
        float | optax.Schedule | None, _LEARNING_RATE, tyro.conf.arg(constructor=float | None)
    ] = None
    """The schedule's peak. None is 0.003, or 0.1 for sgd, adjusted to a built-in network."""
    weight_decay: Annotated[float | None, NON_NEGATIVE] = None
    """On weights only. None is 0.05 (0.25 for adamw on resnet18), or 0.0005 for sgd."""
    label_smoothing: Annotated[float, _FRACTION] = 0.0
    """The weight of the uniform distribution in the training targets."""
    recipe: RecipeName = "paper"
    """Data augmentation: none (paper), or random flips and crops (modern)."""
    pixels: PixelScale = "standard"
    """Input range: mean 0 and variance 1 per channel (standard), 0 to 1 (unit) or 0 to 255."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype of the built-in networks. auto is bfloat16 on a GPU or TPU."""

    def __post_init__(self) -> None:
        validate_options(self)
        self.check_tunable(
            learning_rate=self.learning_rate is not None, weight_decay=self.weight_decay is not None
        )

    def check_tunable(self, *, learning_rate: bool, weight_decay: bool) -> None:
        """Raises ``UserError`` if the optimizer would ignore a hyperparameter that is set."""
        if isinstance(self.optimizer, str):
            return
        if is_optax_optimizer(self.optimizer) and (learning_rate or weight_decay):
            raise UserError(
                "An Optax optimizer is used as given, so it takes no learning rate or weight "
                "decay. Pass a function of learning_rate, such as optimizer=optax.adamw."
            )
        if weight_decay and not has_parameter(self.optimizer, "weight_decay"):  # type: ignore[arg-type]
            raise UserError("To set the weight decay, optimizer needs a weight_decay parameter.")

    @property
    def schedule(self) -> optax.Schedule | None:
        """``learning_rate``, if it is a function of the step."""
        return self.learning_rate if callable(self.learning_rate) else None

    @property
    def peak_learning_rate(self) -> float | None:
        """The resolved ``learning_rate``; None with a schedule or an Optax optimizer."""
        learning_rate = self.resolve_defaults().learning_rate
        return None if callable(learning_rate) else learning_rate

    def describe_resolved(self, resolved: "TrainingOptions") -> str | None:
        """Returns a line with the options whose values differ in ``resolved``, if any do."""
        requested = self.to_settings()
        changed = {k: v for k, v in resolved.to_settings().items() if v != requested[k]}
        arguments = format_arguments(changed)
        return f"Using {shlex.join(arguments)}" if arguments else None

    def to_settings(self) -> dict[str, Any]:
        """Returns the fields as JSON values."""
        return {
            name: CUSTOM if callable(value) or is_optax_optimizer(value) else value
            for name, value in vars(self).items()
        }

    def resolve_defaults(self) -> Self:
        """Returns these options with the optimizer's defaults instead of None."""
        names, spec = ["learning_rate", "weight_decay"], OPTIMIZERS["adamw"]
        if isinstance(self.optimizer, str):
            spec = OPTIMIZERS[self.optimizer]
        else:
            names = [] if is_optax_optimizer(self.optimizer) else ["learning_rate"]
        defaults = {name: getattr(spec, name) for name in names if getattr(self, name) is None}
        return dataclasses.replace(self, **defaults)

    @property
    def dtype(self) -> str:
        """``precision`` with ``auto`` resolved. On a CPU, bfloat16 is slower than float32."""
        if self.precision != "auto":
            return self.precision
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment(TrainingOptions):
    """A built-in network, a dataset and hyperparameters: what the runs of a comparison share."""

    model: ModelName = "nin"
    """The network. nin_bn is NIN with batch normalization, and gpt a transformer on text."""
    width: Annotated[float, _WIDTH] = 1.0
    """Multiplies every layer's channel count."""
    depth: Annotated[int | None, require_integer(1, 256)] = None
    """The number of blocks in gpt. None is 4."""
    context_length: Annotated[int | None, require_integer(1, 8192)] = None
    """The bytes in one example of gpt. None is 128."""
    data: str = ""
    """digits (the default), cifar10, cifar100, fashion-mnist, or a dataset's path. For gpt, a text
    file, or python (the default) for the source of the standard library."""
    image_size: int | None = None
    """Resize and crop every image to a square of this side. None keeps their size, up to 256."""
    train_size: Annotated[int | None, require_integer(1)] = None
    """Train on a fixed, stratified sample of this many examples."""
    test_size: Annotated[int | None, require_integer(1)] = None
    """Test on a fixed, stratified sample of this many examples."""
    remat: bool = False
    """Save memory, at a cost in time: recompute learnable activations in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if CUSTOM in (self.to_settings()[name] for name in ("optimizer", "learning_rate")):
            raise UserError(
                f"{type(self).__name__} is stored as JSON, so it takes no Optax optimizer or "
                "schedule. Pass those to TrainingOptions, for Trainer, or to compare."
            )
        for name in ["image_size"] if self.is_text else _TEXT_OPTIONS:
            if getattr(self, name) is not None:
                raise UserError(f"{format_flag(name)} does not apply to --model {self.model}.")
        defaults = {"data": PYTHON_CORPUS, **_TEXT_OPTIONS} if self.is_text else {"data": "digits"}
        for name, value in defaults.items():
            object.__setattr__(self, name, getattr(self, name) or value)

    @property
    def is_text(self) -> bool:
        return self.model == "gpt"

    @property
    def original_activation(self) -> str:
        """The activation of the network as it was published."""
        return "gelu" if self.is_text else "relu"

    def parse_activation(self, text: str) -> Activation:
        return Activation.parse(text, self.original_activation)

    def resolve_defaults(self) -> Self:
        assert isinstance(self.optimizer, str)
        spec, defaults = OPTIMIZERS[self.optimizer], dict[str, Any]()
        if self.learning_rate is None and self.model in spec.learning_rate_by_model:
            defaults["learning_rate"] = spec.learning_rate_by_model[self.model](self.width)
        if self.weight_decay is None:
            defaults["weight_decay"] = spec.weight_decay_by_model.get(self.model)
        return TrainingOptions.resolve_defaults(dataclasses.replace(self, **defaults))

    def load_data(self) -> datasets.Dataset:
        """Loads ``data``, resized and sampled as the options specify."""
        if self.context_length:
            dataset = datasets.load_text(self.data, context_length=self.context_length)
            return dataset.subset(self.train_size, self.test_size)
        dataset = datasets.load(self.data, image_size=self.image_size).subset(
            self.train_size, self.test_size
        )
        if dataset.train.images.ndim != 4:
            raise UserError(
                f"{self.model} needs images, but the examples of {self.data} have shape "
                f"{dataset.train.images.shape[1:]}."
            )
        return dataset

    def build_model(self, activation: Activation, num_classes: int) -> Network:
        """Returns the Linen network, with a layer of ``activation`` at each call site."""
        use_remat = self.remat and activation.is_learnable
        if activation.gated and not self.is_text:
            raise UserError(f"gated=true applies to --model gpt, got {self.model}.")
        fields = {"depth": self.depth, "gated": activation.gated} if self.is_text else {}
        return MODELS[self.model](
            *(activation.factory, activation.gain, num_classes, self.width, self.dtype, use_remat),
            **fields,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Experiment):
    """All the options of one training run."""

    activation: str = "mrelu"
    """A name, with any options after colons, such as mrelu:partition=3:lr_scale=0.1."""
    seed: Annotated[int, require_integer(0, MAX_SEED)] = 0
    """Determines the initial weights, the data order, augmentation and dropout."""
