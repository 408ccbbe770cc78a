"""The pure functions that XLA compiles for training: initialization and the train step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxacts.experiments.tasks import Task
from jaxacts.experiments.training.activation import activation_mask
from jaxacts.experiments.training.adapters import ModelAdapter, Variables
from jaxacts.experiments.training.adapters.modes import RNG_STREAMS
from jaxacts.experiments.training.inputs import DeviceSplit, InputNormalization
from jaxacts.experiments.training.optimizers import OptimizerArguments
from jaxacts.experiments.training.sharding import DataParallelSharding


class TrainState(struct.PyTreeNode):
    """All the state needed to resume a run. Random keys derive from ``seed`` and ``step``."""

    variables: Variables
    scaling: InputNormalization
    optimizer: optax.OptState
    seed: jax.Array
    learning_rate: jax.Array  # Multiplies the updates. It is 1 for a custom optimizer.
    step: jax.Array
    epoch_loss: jax.Array  # Summed over the completed steps of this epoch.
    finite: jax.Array  # Whether every loss and gradient has been finite.
    # Static, so each value is compiled separately.
    optimizer_arguments: OptimizerArguments = struct.field(
        pytree_node=False, default=OptimizerArguments()
    )


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    """Initializes and trains one model."""

    adapter: ModelAdapter
    task: Task
    build_optimizer: Callable[[OptimizerArguments], optax.GradientTransformationExtraArgs]
    sharding: DataParallelSharding
    steps_per_epoch: int
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    compute_penalty: Callable[[Variables], jax.Array | float] = lambda params: 0.0
    label_smoothing: float = 0.0
    freeze_activations: bool = False

    def init_state(
        self,
        seed: jax.Array,
        learning_rate: jax.Array,
        scaling: InputNormalization,
        sample: Any,
        optimizer_arguments: OptimizerArguments,
    ) -> TrainState:
        variables = self.adapter.init(jax.random.key(seed), scaling(sample))
        state = TrainState(
            variables=variables,
            scaling=scaling,
            optimizer=self.build_optimizer(optimizer_arguments).init(variables["params"]),
            seed=seed,
            learning_rate=learning_rate,
            step=jnp.zeros((), jnp.int32),
            epoch_loss=jnp.zeros((), jnp.float32),
            finite=jnp.ones((), bool),
            optimizer_arguments=optimizer_arguments,
        )
        # A weakly typed leaf would lose that flag in the first step, which would compile again.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)  # type: ignore[no-any-return]

    def train_step(self, state: TrainState, split: DeviceSplit, indices: jax.Array) -> TrainState:
        """Takes one step. ``indices`` has shape ``(steps_per_epoch, batch_size)``."""
        batch_indices = self.sharding.shard_batch(indices[state.step % len(indices)])
        return self.train_on_batch(state, split.take(batch_indices))

    def train_on_batch(self, state: TrainState, batch: tuple[Any, Any]) -> TrainState:
        inputs, targets = batch
        # The offset keeps these keys distinct from those of the initial weights.
        key = jax.random.fold_in(jax.random.key(state.seed), state.step + len(RNG_STREAMS))
        augment_key, model_key = jax.random.split(key)
        if self.augment:
            inputs = self.augment(augment_key, inputs)
        x = self.sharding.shard_batch(state.scaling(inputs))

        def compute_objective(params: Variables) -> tuple[jax.Array, tuple[jax.Array, Variables]]:
            if self.freeze_activations:  # Their gradient would affect clipping or a line search.
                params = jax.tree.map(
                    lambda x, is_frozen: jax.lax.stop_gradient(x) if is_frozen else x,
                    *(params, activation_mask(params)),
                )
            output = self.adapter.apply_training(
                {**state.variables, "params": params}, x, model_key
            )
            objective = loss = self.task.compute_loss(output.outputs, x, targets)
            if self.label_smoothing:
                objective = self.task.compute_loss(output.outputs, x, targets, self.label_smoothing)
            return objective + self.compute_penalty(params) + output.sown_loss, (loss, output.state)

        params = state.variables["params"]
        value_and_grad = jax.value_and_grad(compute_objective, has_aux=True)
        (objective, (loss, model_state)), gradients = value_and_grad(params)
        updates, optimizer = self.build_optimizer(state.optimizer_arguments).update(
            *(gradients, state.optimizer, params),
            value=objective,  # For line searches, and schedules that follow the loss.
            grad=gradients,
            value_fn=lambda params: compute_objective(params)[0],
        )
        params = optax.apply_updates(params, optax.tree.scale(state.learning_rate, updates))
        is_first_step = state.step % self.steps_per_epoch == 0
        return state.replace(
            variables={**model_state, "params": params},
            optimizer=optimizer,
            step=state.step + 1,
            epoch_loss=jnp.where(is_first_step, 0, state.epoch_loss) + loss,
            finite=state.finite & jnp.isfinite(objective + optax.tree.norm(gradients)),
        )

    def train_until(
        self,
        state: TrainState,
        split: DeviceSplit,
        indices: jax.Array,
        stop_step: jax.Array,
        *,
        trip_count: int,
    ) -> TrainState:
        """Takes ``trip_count`` steps, and discards those after ``state.step == stop_step``.

        One program thus serves the remainder of an epoch, a stop and a resumption at any step.
        Surplus steps are computed, because a dynamic trip count or a ``lax.cond`` would make a
        GPU copy the predicate to the host in every iteration.
        """

        def take_masked_step(state: TrainState, _: None) -> tuple[TrainState, None]:
            updated = self.train_step(state, split, indices)
            return optax.tree.where(state.step < stop_step, updated, state), None

        return jax.lax.scan(take_masked_step, state, length=trip_count)[0]
