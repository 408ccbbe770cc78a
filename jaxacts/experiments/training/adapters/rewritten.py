"""A model whose activations are replaced, without editing it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxacts import calibration, linen, rewrite
from jaxacts._pytree import StatefulActivationPytree
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.activation import Activation
from jaxacts.experiments.training.adapters import modes
from jaxacts.experiments.training.adapters.base import ModelAdapter, TrainingOutput, Variables
from jaxacts.rewrite.api import Selector

# The entry of params that holds the new parameters, by site name.
ACTIVATIONS_KEY = "replaced_activations"
# The collection that holds their calibrated bounds, by site name.
STATE_KEY = "replaced_activation_state"
# Folded into a key, so that the model's own random numbers do not depend on the activation.
_KEY_OFFSET = 2**30


class RewrittenAdapter(ModelAdapter):
    """``base``, with ``activation`` at the sites that ``where`` selects.

    Args:
        base: The model as it is written.
        x: An abstract batch of inputs.
        activation: From the catalog, or a custom Linen layer.
        where: As in ``rewrite.find_activations``.
    """

    def __init__(self, base: ModelAdapter, x: Any, activation: Activation, where: Selector) -> None:
        self.base, self._activation = base, activation
        if activation.gated or (
            activation.calibrated and isinstance(activation.layer, linen.MReLU)
        ):
            option = "gated" if activation.gated else "calibrated"
            raise UserError(f"{option}=true is not supported for an unedited model.")
        key = jax.random.key(0)
        try:
            # Training mode has every site, such as those of an auxiliary head.
            self._function, self._initial = rewrite.replace_activations(
                functools.partial(_call_adapter, base),
                *(jax.eval_shape(base.init, key, x), x, key),
                activation=activation.text or "relu",
                where=where,
                quiet=True,
            )
        except ValueError as error:
            message = str(error).replace("fn has", f"{base.name} has", 1)
            raise UserError(message) from error
        self._initial = jax.device_get(self._initial)
        self.sites, self.exclusions = self._function.sites, self._function.exclusions

    @property
    def name(self) -> str:
        return self.base.name

    def init(self, key: jax.Array, x: Any) -> Variables:
        if self._activation.text:
            params = {name: dict(layer.parameters) for name, layer in self._initial.items()}
        else:
            params = {
                name: self._init_custom_layer(self.sites[name], keys)
                for name, keys in self._split_keys(key).items()
            }
        return _insert_activations(self.base.init(key, x), params, _get_states(self._initial))

    def predict(self, variables: Variables, x: Any) -> Any:
        variables, activations = self._extract_activations(variables, None)
        return self._function(activations, variables, x, None)

    def apply_training(self, variables: Variables, x: Any, key: jax.Array) -> TrainingOutput:
        own_state = {STATE_KEY: variables[STATE_KEY]} if STATE_KEY in variables else {}
        variables, activations = self._extract_activations(variables, key)
        output: TrainingOutput = self._function(activations, variables, x, key)
        return output._replace(state=output.state | own_state)

    def calibrate(self, variables: Variables, x: Any, key: jax.Array) -> Variables:
        variables, activations = self._extract_activations(variables, None)
        batches = [(variables, x, key)]
        activations = calibration.calibrate(self._function, batches, variables=activations)
        params = {name: activation.parameters for name, activation in activations.items()}
        return _insert_activations(variables, params, _get_states(activations))

    def observe(self, variables: Variables, x: Any) -> dict[str, calibration.Observation]:
        if not self._activation.text:
            return {}
        variables, activations = self._extract_activations(variables, None)
        return calibration.observe(self._function, [(variables, x, None)], variables=activations)

    def get_layer_params(self, variables: Variables, path: tuple[Any, ...]) -> Variables:
        return variables["params"][ACTIVATIONS_KEY][path[0]]  # type: ignore[no-any-return]

    def _split_keys(self, key: jax.Array) -> dict[str, jax.Array]:
        return {
            name: jax.random.split(jax.random.fold_in(key, _KEY_OFFSET + index), site.stack_shape)
            for index, (name, site) in enumerate(self.sites.items())
        }

    def _extract_activations(
        self, variables: Variables, key: jax.Array | None
    ) -> tuple[Variables, dict[str, Any]]:
        """Returns the base's variables, and a callable pytree for each site."""
        variables, params = dict(variables), dict(variables.get("params", {}))
        by_site, states = params.pop(ACTIVATIONS_KEY, {}), variables.pop(STATE_KEY, {})
        is_random = not self._activation.text or isinstance(self._activation.layer, linen.RReLU)
        keys = self._split_keys(key) if is_random and key is not None else {}

        def bind_site(name: str) -> Callable[..., jax.Array]:
            site_params = by_site.get(name, {})
            if not self._activation.text:
                return Partial(self._apply_custom_layer, site_params, keys.get(name))
            state = {"state": states[name]} if states else {}
            layer = dataclasses.replace(self._initial[name], parameters=site_params, **state)
            return Partial(_apply_with_key, layer, keys[name]) if keys else layer

        return {**variables, "params": params}, {name: bind_site(name) for name in self.sites}

    def _get_custom_layer(self, *, is_training: bool) -> tuple[nn.Module, dict[str, Any]]:
        layer = self._activation.factory(parent=None)
        flags = modes.get_named_arguments(layer.custom_activation)
        return layer, flags if is_training else modes.invert_mode(flags)

    def _init_custom_layer(self, site: rewrite.ActivationSite, keys: jax.Array) -> Variables:
        layer, kwargs = self._get_custom_layer(is_training=False)
        x = jnp.zeros(site.shape, site.dtype)
        variables = jax.vmap(lambda key: nn.unbox(layer.init(key, x, **kwargs)))(keys.ravel())
        if state_names := sorted(variables.keys() - {"params"}):
            raise UserError(
                f"A custom activation in an unedited model can have only params, got {state_names}."
            )
        params = variables.get("params", {})
        return jax.tree.map(lambda leaf: leaf.reshape(site.stack_shape + leaf.shape[1:]), params)  # type: ignore[no-any-return]

    def _apply_custom_layer(self, params: Variables, key: jax.Array | None, x: jax.Array) -> Any:
        layer, kwargs = self._get_custom_layer(is_training=key is not None)
        rngs = None if key is None else modes.split_rngs(key)
        return layer.apply({"params": params}, x, rngs=rngs, **kwargs)


def _call_adapter(base: ModelAdapter, variables: Variables, x: Any, key: jax.Array | None) -> Any:
    return base.predict(variables, x) if key is None else base.apply_training(variables, x, key)


def _apply_with_key(layer: Callable[..., jax.Array], key: jax.Array, x: jax.Array) -> jax.Array:
    return layer(x, key=key)


def _get_states(activations: Mapping[str, Any]) -> Variables:
    return {k: v.state for k, v in activations.items() if isinstance(v, StatefulActivationPytree)}


def _insert_activations(variables: Variables, by_site: Variables, states: Variables) -> Variables:
    # Without parameters, the tree stays the model's own, which a user's optimizer may rely on.
    if not (by_site := {name: params for name, params in by_site.items() if params}):
        return variables
    params = {**variables.get("params", {}), ACTIVATIONS_KEY: by_site}
    return {**variables, "params": params, **({STATE_KEY: states} if states else {})}
