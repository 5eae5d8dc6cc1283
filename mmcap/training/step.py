"""One update of the parameters."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int

from mmcap.config.keys import TrainConfig
from mmcap.data.batches import Arrays
from mmcap.decoding.sampling import draw
from mmcap.distributed import devices
from mmcap.inference.model import Model
from mmcap.kernels.matmul import matmul_precision
from mmcap.models import training_losses
from mmcap.models.base import Captioner, Params, initial_params


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Array | np.int32
    loss: Array | np.float32  # the summed token losses since the epoch began
    average: Params = None  # the moving average of the parameters, if one is kept
    gradient_norm: Any = None  # of the last step. The step computes it unless this is None.
    auxiliary: Any = None  # by name, the sum of each loss that the module sows, as for `loss`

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


def is_frozen(name: str, patterns: Sequence[str]) -> bool:
    """A pattern matches a parameter's name, as in encoder/kernel, or that of a layer above it."""
    name = name.lower()
    return any(
        fnmatchcase(name, x.lower()) or fnmatchcase(name, f"{x.lower()}/*") for x in patterns
    )


def _trained(params: Params, patterns: Sequence[str]) -> Params:
    """The parameters that are not frozen. Only they have a gradient and an optimiser's state."""
    flat = flatten_dict(params, sep="/")
    return unflatten_dict({k: x for k, x in flat.items() if not is_frozen(k, patterns)}, "/")


def _merged(params: Params, trained: Params) -> Params:
    return unflatten_dict(flatten_dict(params) | flatten_dict(trained))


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
def _initialiser(model: Captioner, *names: str, **widths: int) -> Callable[[np.uint32], Params]:
    def initialise(seed: np.uint32) -> Params:
        params = initial_params(model, widths, jax.random.key(seed))
        return {name: params[name] for name in names}

    return jax.jit(initialise)


def initial_state(model: Model, params: Params = None) -> TrainState:
    """The state before the first step, with these parameters or else with random ones."""
    config = model.config.train
    if params is None:
        initialise = _initialiser(model.module, *model.weights, **model.metadata.widths)
        params = initialise(np.uint32(model.config.seed))
    average = None if config.average is None else jax.tree.map(jnp.copy, params)
    trained = _trained(params, (*config.freeze, *model.module.frozen))
    optimizer = jax.jit(make_optimizer(config).init)(trained)
    return placed(params, optimizer, 0, average)


def placed(
    params: Params, optimizer: optax.OptState, step: int, average: Params = None
) -> TrainState:
    return devices.replicate(TrainState(params, optimizer, np.int32(step), np.float32(0), average))


def mixed_tokens(
    model: Captioner, config: TrainConfig, params: Params, batch: Any, step: Any, key: Array
) -> Int[Array, "batch steps"]:
    """Scheduled sampling (Bengio et al., 2015): replace some input tokens by the model's own.

    They are sampled in a first teacher-forced pass, for all steps at once, as in Mihaylova and
    Martins (2019). So it works for every model, and needs no loop over the steps.
    """
    share = config.scheduled_sampling * jnp.minimum(1, (step + 1) / config.scheduled_sampling_steps)
    tokens = jnp.asarray(batch["tokens"])
    numbers = jax.random.uniform(key, (*tokens.shape, 3))
    logits: Any = model.apply({"params": params}, batch)
    sampled = draw(logits, numbers[..., :2], 1.0, model.special)
    predicted = jnp.concatenate([tokens[:, :1], sampled[:, :-1]], axis=1)
    return jnp.where((numbers[..., 2] < share) & (tokens != model.special.pad), predicted, tokens)


class Gradient(NamedTuple):
    """What a batch gives, summed over the devices. Its shapes do not depend on the batch's."""

    grads: Params
    loss: Array
    auxiliary: Any  # with the names of the state's


def make_gradient(model: Captioner, config: TrainConfig) -> Callable[..., Gradient]:
    """One device's part of a step, for one seed, up to the optimiser.

    The loss is the weighted token losses and any that the module sows, summed and divided by the
    configured batch size. So a token counts the same in every batch, however many devices or filler
    rows there are. A pretrained `base` is no part of the state.
    """
    frozen, model = (*config.freeze, *model.frozen), model.for_training()

    def summed_loss(
        trained: Params, params: Params, batch: Arrays, key: Array
    ) -> tuple[Array, Any]:
        found = training_losses(model, _merged(params, trained), batch, key, config.label_smoothing)
        words = jnp.sum(found.tokens * batch["weights"])
        auxiliary = {name: jnp.sum(rows) for name, rows in found.auxiliary.items()}
        return sum(auxiliary.values(), words) / config.batch_size, (words, auxiliary)

    def gradient(
        state: TrainState, settings: Settings, batch: Arrays, base: Params = None
    ) -> Gradient:
        whole = {**state.params, **(base or {})}
        key = devices.own_key(jax.random.fold_in(jax.random.key(settings.seed), state.step))
        if "image_noise" in batch:
            key, own = jax.random.split(key)
            noise = batch["image_noise"][:, None] * jax.random.normal(own, batch["image"].shape)
            batch = batch | {"image": batch["image"] + noise}
        with matmul_precision(config.precision):
            if config.scheduled_sampling:
                key, own = jax.random.split(key)
                tokens: Any = mixed_tokens(model, config, whole, batch, state.step, own)
                batch = batch | {"tokens": tokens}
            trained = _trained(state.params, frozen)
            found = jax.grad(summed_loss, has_aux=True)(trained, whole, batch, key)
            grads, (loss, sown) = devices.total(found)
        if state.auxiliary is None:
            return Gradient(grads, loss, None)
        return Gradient(grads, loss, {x: jnp.float32(sown.get(x, 0)) for x in state.auxiliary})

    return gradient


@cache
def make_descent(
    model: Captioner, config: TrainConfig
) -> Callable[[TrainState, Settings, Gradient], TrainState]:
    """The rest of the step. It is traced once for all shapes of batches."""
    optimizer, frozen = make_optimizer(config), (*config.freeze, *model.frozen)

    def descend(state: TrainState, settings: Settings, gradient: Gradient) -> TrainState:
        trained = _trained(state.params, frozen)
        direction, optimizer_state = optimizer.update(gradient.grads, state.optimizer, trained)
        trained = jax.tree.map(lambda p, d: p - settings.learning_rate * d, trained, direction)
        average, norm = None, None
        if config.average is not None:  # its decay starts low, to forget the random weights
            keep = jnp.minimum(config.average, (state.step + 1) / (state.step + 10))
            moved = optax.incremental_update(trained, _trained(state.average, frozen), 1 - keep)
            average = _merged(state.average, moved)
        if state.gradient_norm is not None:
            norm = optax.tree.norm(gradient.grads)
        sums = jax.tree.map(jnp.add, state.auxiliary, gradient.auxiliary)
        params, total = _merged(state.params, trained), state.loss + gradient.loss
        return TrainState(params, optimizer_state, state.step + 1, total, average, norm, sums)

    return jax.jit(descend)


@cache
def make_step(
    model: Captioner, config: TrainConfig, several_seeds: bool = False
) -> Callable[[TrainState, Settings, Arrays], TrainState]:
    """One step on all devices, on a batch that is built already, as `doctor` checks it.

    With `several_seeds`, the seeds are the first axis of the state and settings, and the second
    of the batch.
    """
    gradient, descend = make_gradient(model, config), make_descent(model, config)

    def update(state: TrainState, settings: Settings, batch: Arrays) -> TrainState:
        return descend(state, settings, gradient(state, settings, batch))

    return devices.update_in_parallel(jax.vmap(update, (0, 0, 1)) if several_seeds else update)
