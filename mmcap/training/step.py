"""One update of the parameters."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mmcap import devices
from mmcap.config import TrainConfig
from mmcap.data.batches import Batch
from mmcap.models.base import Captioner, Params
from mmcap.models.layout import BFLOAT16


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Array
    loss: Array | np.float32  # the summed word NLL since the epoch began


class Settings(NamedTuple):
    """What differs between seeds and epochs. As arguments, they need no program of their own."""

    seed: np.uint32
    learning_rate: np.float32


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """The direction of the update. The step multiplies it by the learning rate."""
    return optax.chain(
        optax.add_decayed_weights(2 * config.l2) if config.l2 else optax.identity(),
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        # The constant schedule gives SGD a step count, so that there is a state to save.
        optax.scale_by_adam()
        if config.optimizer == "adam"
        else optax.scale_by_schedule(lambda _: 1.0),
    )


@cache
def _initialiser(model: Captioner) -> Callable[[np.uint32], Params]:
    return jax.jit(lambda seed: model.initial_params(jax.random.key(seed)))


def initial_state(model: Captioner, config: TrainConfig, seed: int) -> TrainState:
    params = _initialiser(model)(np.uint32(seed))
    return placed(params, jax.jit(make_optimizer(config).init)(params), 0)


def placed(params: Params, optimizer: optax.OptState, step: int) -> TrainState:
    return TrainState(*devices.replicate((params, optimizer, np.int32(step), np.float32(0))))


@cache
def make_step(
    model: Captioner, config: TrainConfig, several_seeds: bool = False
) -> Callable[[TrainState, Settings, Batch], TrainState]:
    """The loss is the weighted word NLL, summed and divided by the configured batch size.

    So a token counts the same in every batch, however many devices or filler rows there are.
    With `several_seeds`, the seeds are the first axis of the state and settings, and the second
    of the batch.
    """
    optimizer = make_optimizer(config)

    def summed_loss(params: Params, batch: Batch, key: jax.Array) -> Float[Array, ""]:
        losses: Any = model.apply({"params": params}, batch, rngs={"dropout": key})
        return jnp.sum(losses * batch["weights"]) / config.batch_size

    def update(state: TrainState, settings: Settings, batch: Batch) -> TrainState:
        key = devices.own_key(jax.random.fold_in(jax.random.key(settings.seed), state.step))
        with jax.default_matmul_precision(BFLOAT16 if config.precision == "bfloat16" else None):
            loss, grads = devices.total(jax.value_and_grad(summed_loss)(state.params, batch, key))
        direction, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        params = jax.tree.map(lambda p, d: p - settings.learning_rate * d, state.params, direction)
        return TrainState(
            params, optimizer_state, state.step + 1, state.loss + loss * config.batch_size
        )

    return devices.update_in_parallel(jax.vmap(update, (0, 0, 1)) if several_seeds else update)
