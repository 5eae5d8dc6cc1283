"""mmcap's side: the code that `mmcap train` and `mmcap generate` run."""

import csv
import shutil
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

import mmcap
from bench import published, trained
from bench.works import MODELS, Round, Work
from mmcap.config.decoding import resolve_options
from mmcap.config.keys import Config
from mmcap.data.batches import SplitInputs
from mmcap.data.scaling import terms_of
from mmcap.data.store import Recipe, Store
from mmcap.distributed import devices
from mmcap.inference.inputs import inputs_for, resolve_task
from mmcap.inference.model import Model
from mmcap.runs.metadata import Progress
from mmcap.runs.run import Run, create_run, shipped_runs
from mmcap.training import dispatch, setup
from mmcap.training.dispatch import Dispatcher
from mmcap.training.epoch import train_epoch
from mmcap.training.step import TrainState, initial_state
from mmcap.training.task_data import feed_for, resolve, training_data
from mmcap.training.trainer import Trainer
from mmcap.vision.extractor import Extractor, published_recipe
from mmcap.vision.photos import photos_in
from mmcap.vision.published import Published

_BRIEF_EPOCHS = 4  # of training, before decoding is timed
_FEEDING_SECONDS = 5

mmcap.configure()


def _trainer(folder: Path, config: Config, data: Store, stands_for: int | None = None) -> Trainer:
    """The data may be a sample of a training split that has `stands_for` captions.

    The longer an epoch is, the more shapes are worth compiling. The sample then gets the shapes of
    the whole split, so that it is padded as a real epoch is.
    """
    run = setup.create(folder, resolve(config, [data]), [data])
    model = Model.of_run(run, None)
    parts, cost = training_data(run.config, [data]), float(model.module.compile_cost)
    if stands_for is not None:
        cost *= sum(len(texts) for part in parts for texts in part.captions) / stands_for
    with patch.object(type(model.module), "compile_cost", cost):
        feed = feed_for(model, parts)
    return Trainer(run, model, feed, initial_state(model), Progress([]))


def _epoch(groups: list[tuple[list[Trainer], Dispatcher]]) -> tuple[int, float]:
    tokens, loss = 0, 0.0
    for group, program in groups:
        for trainer, done in zip(group, train_epoch(group, dispatcher=program), strict=True):
            # An infinite loss keeps the learning rate where it is, as the peer's stays.
            trainer.progress = Progress([*trainer.progress.history, {"train_loss": np.inf}])
            tokens, loss = tokens + done.tokens, loss + done.loss
    return tokens, loss / tokens


def training(side: str, work: Work, config: Config, folder: Path) -> Round:
    data, configs = Store(folder / "data"), [replace(config, seed=n) for n in range(work.seeds)]
    runs = Path(mkdtemp(dir=folder))
    captions = MODELS[work.model].captions
    trainers = [_trainer(runs / str(one.seed), one, data, captions) for one in configs]
    first = trainers[0]
    np.savez(folder / trained.INITIAL, **flatten_dict(jax.device_get(first.state.params), sep="."))
    terms = terms_of(first.model.metadata.scalings)
    np.savez(folder / trained.SCALINGS, **{name: np.append(*own) for name, own in terms.items()})
    groups = [trainers] if side == "mmcap" else [[one] for one in trainers]
    programs = [(group, Dispatcher(group)) for group in groups]
    return lambda: _epoch(programs)


def _only_count(state: TrainState, *_: Any) -> TrainState:
    return state._replace(step=state.step + 1)


def feeding(side: str, work: Work, config: Config, folder: Path) -> Round:
    """The training loop as it runs on an accelerator, where the update takes no time at all.

    A round is an epoch, or as much of one as fits in a few seconds.
    """
    dispatch.make_gradient = lambda *_: lambda *_: None
    dispatch.make_descent = lambda *_: _only_count
    devices.on_cpu = lambda: False
    feeds = {
        "resident": side == "mmcap",
        "steps_per_dispatch": 1 if side == "step-by-step" else None,
    }
    config = replace(config, train=replace(config.train, **feeds))
    trainer = _trainer(Path(mkdtemp(dir=folder), "run"), config, Store(folder / "data"))
    program = Dispatcher([trainer])

    def feed() -> tuple[int, None]:
        end = time.perf_counter() + _FEEDING_SECONDS
        (done,) = train_epoch([trainer], lambda: time.perf_counter() > end, program)
        trainer.progress = Progress([*trainer.progress.history, {"train_loss": np.inf}])
        return done.batches, None

    return feed


def train_briefly(config: Config, folder: Path) -> None:
    """Leave the settings, vocabulary and weights of a model that knows the generated captions."""
    adam = {"optimizer": "adam", "learning_rate": 4e-3, "halve_below": None, "clip_norm": None}
    recipe = replace(config.train, average=None, label_smoothing=0.0, **adam)
    brief = replace(config, train=recipe, model=replace(config.model, dropout=0.0))
    with TemporaryDirectory() as scratch:
        trainer = _trainer(Path(scratch, "run"), brief, Store(folder / "data"))
        programs = [([trainer], Dispatcher([trainer]))]
        for _ in range(_BRIEF_EPOCHS):
            _epoch(programs)
        (folder / trained.RUN).mkdir()
        run = trainer.run
        create_run(
            folder / trained.RUN, run.config, run.vocabulary, run.metadata, run.training_images()
        )
    export(folder, jax.device_get(trainer.state.params))


def train_really(folder: Path, name: str, *overrides: str) -> None:
    """Leave a copy of the shipped model, or a run of the config that is trained to its end."""
    if name in shipped_runs():
        shutil.copytree(shipped_runs()[name], folder / trained.RUN)
    else:
        mmcap.train(name, folder / "data", folder / trained.RUN, overrides)
    export(folder, Run(folder / trained.RUN).params()[0])


def _test_inputs(folder: Path) -> tuple[Model, SplitInputs]:
    model, split = (
        Model.of_run(Run(folder / trained.RUN), None),
        Store(folder / "data").split("test"),
    )
    return model, inputs_for(model, split, resolve_task(model.config, None))


def export(folder: Path, params: Any) -> None:
    """Write the weights and the inputs in files that the peers can read."""
    _, inputs = _test_inputs(folder)
    rows, words = np.arange(len(inputs.rows)), int(inputs.source_lengths.max())
    np.savez(folder / trained.INPUTS, **inputs.gather(rows, int(inputs.items.max()), words=words))
    np.savez(folder / trained.WEIGHTS, **flatten_dict(params, sep="."))


def decoding(side: str, work: Work, config: Config, folder: Path) -> Round:
    (untrained, inputs), weights = _test_inputs(folder), dict(np.load(folder / trained.WEIGHTS))
    model = untrained.with_params(unflatten_dict(weights, sep="."))
    shortcuts = {"shortlist": work.shortlist, "early_stopping": work.early_stopping}
    given = {"beam": work.beam, **({"early_stopping": False} if side == "exact" else shortcuts)}
    given["max_length"] = config.decode.max_length  # as the peers have it, and not the run's own
    options = resolve_options(model.config.decode, given)

    def decode() -> tuple[int, list[str]]:
        captions = model.search([inputs], options)
        return len(captions), [caption.text for caption in captions]

    return decode


def extracting(side: str, work: Work, config: Config, folder: Path) -> Round:
    networks = [str(folder / name) for name in work.networks]
    extractor = Extractor(Recipe(*networks, threshold=0))  # so that every image has 7 objects
    photos = photos_in(folder / "photos")

    def extract() -> tuple[int, dict[str, list[float]]]:
        found = list(extractor(photos))
        return len(found), {"vector": found[-1]["image"].tolist()}

    return extract


def fetch(name: str, work: Work, folder: Path) -> None:
    """Leave the published model's files, and for SmolVLM the photographs' tokens."""
    model = mmcap.load(name)
    files = Published(name)
    files.file("generation_config.json")
    (folder / published.BASE).symlink_to(files.file("model.safetensors").parent)
    if work.model == "smolvlm":
        mmcap.extract(folder / published.PHOTOS, folder / "features", backbone=name)
        table = folder / published.CAPTIONS
        mmcap.prepare("table", table, folder / "all", features=folder / "features", split="test")
        vectors = next(model.dataset(folder / "all").inputs("test", batch_size=10**6))["image"]
        np.save(folder / published.TOKENS, vectors.reshape(len(vectors), -1, model.module.hidden))


def captioning(side: str, work: Work, config: Config, folder: Path) -> Round:
    model = mmcap.load(folder / published.BASE, prompt=config.model.prompt)
    photos = published.photographs(folder, work)
    options = {"beam": work.beam, "max_length": config.decode.max_length}

    def caption() -> tuple[int, list[str]]:
        if not work.stored:
            return len(photos), model.caption(photos, **options)
        tokens = published.tokens(folder, work)
        return len(photos), model.caption(tokens.reshape(len(photos), -1), **options)

    return caption


def fine_tuning(side: str, work: Work, config: Config, folder: Path) -> Round:
    """Unless the tokens are stored, each round extracts them again."""
    own, captions = Path(mkdtemp(dir=folder)), published.captions(folder, work)
    pairs = [(name, text, "train") for name, texts in captions.items() for text in texts]
    held_out = (max((folder / published.PHOTOS).iterdir()).name, "A photograph.", "val")
    with (own / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *pairs, held_out])
    mmcap.prepare("table", own / "pairs.csv", own / "data", features=folder / "features")
    trainer = _trainer(own / "run", config, Store(own / "data"))
    np.savez(
        folder / trained.INITIAL, **flatten_dict(jax.device_get(trainer.state.params), sep=".")
    )
    programs, photos = [([trainer], Dispatcher([trainer]))], photos_in(folder / published.PHOTOS)
    extractor = None if work.stored else Extractor(published_recipe(str(folder / published.BASE)))

    def epoch() -> tuple[int, float]:
        if extractor is not None:
            list(extractor(photos[: len(captions)]))
        return len(pairs), _epoch(programs)[1]

    return epoch


def translating(side: str, work: Work, config: Config, folder: Path) -> Round:
    model, lines = mmcap.load(folder / published.BASE), published.sentences(folder, work)
    options = {"beam": work.beam, "max_length": config.decode.max_length}
    options["precision"] = "bfloat16" if work.fast else "float32"
    return lambda: (len(lines), model.translate(lines, **options))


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
