"""mmcap's side: the code that `mmcap train` and `mmcap generate` run."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

import mmcap
from bench.works import Round, Work
from mmcap.base import devices
from mmcap.config.decoding import resolve_options
from mmcap.config.keys import Config
from mmcap.data.recipe import Recipe
from mmcap.data.store import Store
from mmcap.inference.captions import Member, caption_all
from mmcap.inference.inputs import inputs_for
from mmcap.runs.history import Progress
from mmcap.runs.run import Run, Trained
from mmcap.runs.tasks import resolve_task
from mmcap.training import dispatch, setup, step
from mmcap.training.epoch import Program, train_epoch
from mmcap.training.languages import resolve
from mmcap.training.step import TrainState, initial_state
from mmcap.training.task_data import feed_for, training_data
from mmcap.training.trainer import Trainer
from mmcap.vision.extractor import Extractor
from mmcap.vision.photos import photos_in

_BRIEF_EPOCHS = 4  # of training, before decoding is timed
_FEEDING_SECONDS = 5

mmcap.configure()


def _trainer(folder: Path, config: Config, data: Store) -> Trainer:
    run = setup.create(folder, resolve(config, [data]), [data])
    state = initial_state(run)
    return Trainer(run, feed_for(run, training_data(run.config, [data])), state, Progress([]))


def _epoch(groups: list[list[Trainer]]) -> tuple[int, float]:
    tokens, loss = 0, 0.0
    for group in groups:
        for trainer, done in zip(group, train_epoch(group), strict=True):
            # An infinite loss keeps the learning rate where it is, as the peer's stays.
            trainer.progress = Progress([*trainer.progress.history, {"train_loss": np.inf}])
            tokens, loss = tokens + done.tokens, loss + done.loss
    return tokens, loss / tokens


def training(side: str, work: Work, config: Config, folder: Path) -> Round:
    data, configs = Store(folder / "data"), [replace(config, seed=n) for n in range(work.seeds)]
    trainers = [_trainer(folder / f"{side}{work.seeds}-{c.seed}", c, data) for c in configs]
    return lambda: _epoch([trainers] if side == "mmcap" else [[one] for one in trainers])


def _no_arithmetic(*_: Any) -> Callable[[TrainState, Any, Any], TrainState]:
    return lambda state, settings, batch: state._replace(step=state.step + 1)


def feeding(side: str, work: Work, config: Config, folder: Path) -> Round:
    """The training loop as it runs on an accelerator, where the update takes no time at all.

    A round is an epoch, or as much of one as fits in a few seconds.
    """
    step.make_update = dispatch.make_update = _no_arithmetic
    devices.on_cpu = lambda: False
    config = replace(config, train=replace(config.train, resident=side == "mmcap"))
    trainer = _trainer(folder / side, config, Store(folder / "data"))
    program = Program([trainer])
    if side == "step-by-step":
        program.dispatcher = None

    def feed() -> tuple[int, None]:
        end = time.perf_counter() + _FEEDING_SECONDS
        (done,) = train_epoch([trainer], lambda: time.perf_counter() > end, program)
        trainer.progress = Progress([*trainer.progress.history, {"train_loss": np.inf}])
        return done.batches, None

    return feed


def train_briefly(config: Config, folder: Path) -> None:
    """Leave a run, and its weights in a file that the peer can read."""
    adam = {"optimizer": "adam", "learning_rate": 4e-3, "halve_below": None, "clip_norm": None}
    recipe = replace(config.train, **adam)
    brief = replace(config, train=recipe, model=replace(config.model, dropout=0.0))
    trainer = _trainer(folder / "trained", brief, Store(folder / "data"))
    for _ in range(_BRIEF_EPOCHS):
        _epoch([[trainer]])
    weights = flatten_dict(jax.device_get(trainer.state.params), sep=".")
    np.savez(folder / "weights.npz", scale=trainer.run.metadata.scale, **weights)


def decoding(side: str, work: Work, config: Config, folder: Path) -> Round:
    run = Run(folder / "trained")
    weights = {key: x for key, x in np.load(folder / "weights.npz").items() if key != "scale"}
    trained = Trained(run, devices.replicate(unflatten_dict(weights, sep=".")))
    inputs = inputs_for(run, Store(folder / "data").split("test"), resolve_task(run.config, None))
    options = resolve_options(config.decode, {"beam": work.beam})

    def decode() -> tuple[int, list[str]]:
        captions = caption_all([Member(trained, inputs)], options)
        return len(captions), [caption.text for caption in captions]

    return decode


def extracting(side: str, work: Work, config: Config, folder: Path) -> Round:
    networks = [str(folder / name) for name in ("backbone", "detector")[: work.networks]]
    extractor = Extractor(Recipe(*networks, threshold=0))  # so that every image has 7 objects
    photos = photos_in(folder / "photos")

    def extract() -> tuple[int, dict[str, list[float]]]:
        found = list(extractor(photos))
        return len(found), {"vector": found[-1]["image"].tolist()}

    return extract


def gemm() -> tuple[int, None]:
    """Large square matmuls, and their FLOP."""
    size, repeats = (2048 if jax.default_backend() == "cpu" else 8192), 10
    matrix = jnp.ones((size, size))
    for _ in range(repeats):
        jnp.dot(matrix, matrix).block_until_ready()
    return repeats * 2 * size**3, None


def about() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "version": f"jax {jax.__version__}",
        "accelerator": None if device.platform == "cpu" else device.device_kind,
        "device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
    }
