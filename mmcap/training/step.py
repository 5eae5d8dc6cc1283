"""One update of the parameters."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mmcap.base import devices
from mmcap.config.keys import TrainConfig
from mmcap.data.batches import Arrays
from mmcap.kernels.precision import matmul_precision
from mmcap.models.base import Captioner, Params
from mmcap.models.registry import initial_params
from mmcap.runs.run import Run
from mmcap.training.scheduled_sampling import mixed_tokens


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Array | np.int32
    loss: Array | np.float32  # the summed token losses since the epoch began
    average: Params = None  # the moving average of the parameters, if one is kept
    gradient_norm: Any = None  # of the last step. The step computes it unless this is None.

    @property
    def stored(self) -> tuple[Params, Any]:
        """The weights to validate and use, and all else that training needs to go on."""
        if self.average is None:
            return self.params, self.optimizer
        return self.average, (self.optimizer, self.params)

    def restored(self, weights: Params, leaves: list[Any], step: int) -> "TrainState":
        """A state like this one, from what `stored` gave."""
        rest = jax.tree.unflatten(jax.tree.structure(self.stored[1]), leaves)
        if self.average is None:
            return placed(weights, rest, step)
        return placed(rest[1], rest[0], step, weights)


class Settings(NamedTuple):
    """What differs between seeds and epochs. As arguments, they need no program of their own."""

    seed: np.uint32
    learning_rate: np.float32


def _matrices(params: Params) -> Params:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """The direction of the update. The step multiplies it by the learning rate."""
    direction = optax.chain(
        optax.add_decayed_weights(2 * config.l2) if config.l2 else optax.identity(),
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        # The constant schedule gives SGD a step count, so that there is a state to save.
        optax.scale_by_adam()
        if config.optimizer == "adam"
        else optax.scale_by_schedule(lambda _: 1.0),
        optax.add_decayed_weights(config.weight_decay, _matrices)
        if config.weight_decay
        else optax.identity(),
    )
    if config.accumulate == 1:
        return direction
    return optax.MultiSteps(direction, config.accumulate).gradient_transformation()


@cache
def _initialiser(model: Captioner, **widths: int) -> Callable[[np.uint32], Params]:
    return jax.jit(lambda seed: initial_params(model, widths, jax.random.key(seed)))


def initial_state(run: Run) -> TrainState:
    config = run.config.train
    params = _initialiser(run.model, **run.widths)(np.uint32(run.config.seed))
    average = None if config.average is None else jax.tree.map(jnp.copy, params)
    return placed(params, jax.jit(make_optimizer(config).init)(params), 0, average)


def placed(
    params: Params, optimizer: optax.OptState, step: int, average: Params = None
) -> TrainState:
    return devices.replicate(TrainState(params, optimizer, np.int32(step), np.float32(0), average))


def make_update(
    model: Captioner, config: TrainConfig
) -> Callable[[TrainState, Settings, Arrays], TrainState]:
    """One device's part of a step, for one seed.

    The loss is the weighted token losses, summed and divided by the configured batch size. So a
    token counts the same in every batch, however many devices or filler rows there are.
    """
    optimizer = make_optimizer(config)
    model = model.clone(bfloat16=config.precision == "bfloat16")

    def summed_loss(params: Params, batch: Arrays, key: jax.Array) -> Float[Array, ""]:
        losses: Any = model.apply(
            {"params": params},
            batch,
            True,
            config.label_smoothing,
            rngs={"dropout": key},
            method="token_losses",
        )
        return jnp.sum(losses * batch["weights"]) / config.batch_size

    def update(state: TrainState, settings: Settings, batch: Arrays) -> TrainState:
        key = devices.own_key(jax.random.fold_in(jax.random.key(settings.seed), state.step))
        if "image_noise" in batch:
            key, own = jax.random.split(key)
            noise = batch["image_noise"][:, None] * jax.random.normal(own, batch["image"].shape)
            batch = batch | {"image": batch["image"] + noise}
        with matmul_precision(config.precision):
            if config.scheduled_sampling:
                key, own = jax.random.split(key)
                tokens: Any = mixed_tokens(model, config, state.params, batch, state.step, own)
                batch = batch | {"tokens": tokens}
            loss, grads = devices.total(jax.value_and_grad(summed_loss)(state.params, batch, key))
        direction, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        params = jax.tree.map(lambda p, d: p - settings.learning_rate * d, state.params, direction)
        average = None
        if config.average is not None:  # its decay starts low, to forget the random weights
            keep = jnp.minimum(config.average, (state.step + 1) / (state.step + 10))
            average = optax.incremental_update(params, state.average, 1 - keep)
        total = state.loss + loss * config.batch_size
        norm = None if state.gradient_norm is None else optax.tree.norm(grads)
        return TrainState(params, optimizer_state, state.step + 1, total, average, norm)

    return update


@cache
def make_step(
    model: Captioner, config: TrainConfig, several_seeds: bool = False
) -> Callable[[TrainState, Settings, Arrays], TrainState]:
    """One step on all devices.

    With `several_seeds`, the seeds are the first axis of the state and settings, and the second
    of the batch.
    """
    update = make_update(model, config)
    return devices.update_in_parallel(jax.vmap(update, (0, 0, 1)) if several_seeds else update)
