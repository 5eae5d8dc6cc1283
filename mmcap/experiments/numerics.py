"""A check of the devices' arithmetic: a small model, against NumPy in float64 on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from mmcap.base import devices, hosts
from mmcap.config.keys import TrainConfig
from mmcap.data.batches import Arrays
from mmcap.decoding import DecodeOptions, decode
from mmcap.models.base import Params
from mmcap.models.elliott import Elliott
from mmcap.models.registry import initial_params
from mmcap.text.vocabulary import BOS, PAD
from mmcap.training.step import Settings, make_optimizer, make_step, placed

_WORDS, _HIDDEN, _FEATURES, _STEPS = 200, 64, 32, 4
# Rounding to TF32 gives errors of about 1e-3, and rounding to bfloat16 about 1e-2.
_TOLERANCES = {"float32": 3e-5, "bfloat16": 5e-2}


class Check(NamedTuple):
    name: str
    error: float  # relative
    tolerance: float


def _losses(params: Params, image: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each caption's -log p under Elliott et al.'s model, written from its equations."""
    params, rows = jax.tree.map(np.float64, params), np.arange(len(targets))
    lstm, (h, c) = params["layers_0"], params["initial_state"][0]
    x, total = params["embedding"][BOS] + image @ params["project_image"]["kernel"], 0.0
    for target in targets.T:
        gates = x @ lstm["input_kernel"] + h @ lstm["state_kernel"] + lstm["bias"]
        i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4, axis=1)
        c = f * c + i * np.tanh(np.split(gates, 4, axis=1)[2])
        h = o * np.tanh(c)
        logits = h @ params["output_kernel"].T + params["output_bias"]
        total += (np.logaddexp.reduce(logits, axis=1) - logits[rows, target]) * (target != PAD)
        x = params["embedding"][target]
    return np.asarray(total)


def _normal(like: Params, spread: float, random: np.random.Generator) -> Params:
    return jax.tree.map(lambda x: random.normal(0, spread, x.shape).astype(np.float32), like)


def _relative(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected))


def _own_rows(batch: Arrays) -> Arrays:
    return {name: hosts.own_share(x) for name, x in batch.items()}


def _training(model: Elliott, params: Params, batch: Arrays) -> Iterator[Check]:
    """One step of SGD gives the gradient, which is held to finite differences."""

    def loss(step: float, direction: Params) -> float:
        moved = jax.tree.map(lambda p, d: np.float64(p) + step * np.float64(d), params, direction)
        return _losses(moved, batch["image"], batch["targets"]).sum()

    random = np.random.default_rng(1)
    directions = [_normal(params, 1, random) for _ in range(8)]
    slopes = [(loss(1e-6, one) - loss(-1e-6, one)) / 2e-6 for one in directions]
    for precision, tolerance in _TOLERANCES.items():
        config = TrainConfig(batch_size=1, optimizer="sgd", precision=precision)  # type: ignore[arg-type]
        state = placed(params, make_optimizer(config).init(params), 0)
        settings = Settings(np.uint32(0), np.float32(1))
        state = jax.device_get(make_step(model, config)(state, settings, _own_rows(batch)))
        gradient = jax.tree.map(lambda a, b: np.float64(a) - b, params, state.params)
        found = [sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, one))) for one in directions]
        yield Check(f"loss in {precision}", _relative(state.loss, loss(0, params)), tolerance)
        yield Check(f"gradient in {precision}", _relative(found, slopes), tolerance)


def _search(model: Elliott, params: Params, batch: Arrays) -> Check:
    """A beam search's scores must be the log-probabilities of its captions."""
    search = partial(decode, model, options=DecodeOptions(beam=3, max_length=_STEPS))
    found = devices.map_rows(search)(params, _own_rows(batch))
    expected = -_losses(params, batch["image"], found.tokens[:, 0])
    return Check("beam search", _relative(found.scores[:, 0], expected), _TOLERANCES["float32"])


def check_numerics() -> list[Check]:
    """Run the real training step and search on all devices."""
    model, random = Elliott(_WORDS, hidden=_HIDDEN, dropout=0.0), np.random.default_rng(0)
    shapes = jax.eval_shape(partial(initial_params, model, {"image": _FEATURES}), jax.random.key(0))
    params, rows = _normal(shapes, 0.3, random), devices.padded_rows(32)
    targets = random.integers(4, _WORDS, (rows, _STEPS), np.int32)
    batch = {
        "image": random.standard_normal((rows, _FEATURES), np.float32),
        "tokens": np.insert(targets[:, :-1], 0, BOS, axis=1),
        "targets": targets,
        "weights": np.ones(targets.shape, np.float32),
    }
    return [*_training(model, params, batch), _search(model, params, batch)]
