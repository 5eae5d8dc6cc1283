"""The run folder, which holds all that is needed to resume or use a model."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mmcap.base import devices, hosts, mirror, urls
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import PathLike, read_utf8_json
from mmcap.base.schema import Many, validate
from mmcap.base.stored import open_folder, write_versioned
from mmcap.base.writing import locked, write_json, write_text
from mmcap.base.yaml_files import read_yaml
from mmcap.config.keys import Config
from mmcap.config.loading import dotted, from_keys, to_yaml
from mmcap.data.recipe import Recipe
from mmcap.data.store import Split, Store
from mmcap.data.task import FEATURES, Task
from mmcap.decoding import Precomputed, precompute
from mmcap.models.base import Captioner, Params
from mmcap.models.registry import build_model, declared_inputs, initial_params
from mmcap.runs import training_images
from mmcap.runs.checkpoints import Checkpoints
from mmcap.runs.history import History, best_epoch, with_start
from mmcap.runs.metadata import RunMetadata, digest_of, without_folders
from mmcap.runs.names import MARKER, locate_run, shipped_runs
from mmcap.runs.packed import METRICS_FILE, WEIGHTS, Packed, write_weights
from mmcap.text.subwords import Subwords
from mmcap.text.tokenizer import PTB
from mmcap.text.vocabulary import Vocabulary

Checkpoint = str | int  # "best", "last" or an epoch

VERSION = 3
_QUICK_TO_VERIFY = 1 << 30  # bytes
SOURCE = "source"
_CONFIG, _VOCABULARY, SUBWORDS = "config.yaml", "vocabulary.json", "subwords.model"

_precompute = jax.jit(precompute, static_argnums=0)


@dataclass(frozen=True)
class _Words:
    words: Many[str]


def _write_settings(folder: Path, config: Config, metadata: RunMetadata) -> None:
    write_text(folder / _CONFIG, to_yaml(config))
    write_versioned(folder / MARKER, "run", VERSION, asdict(metadata))


def create_run(
    folder: Path, config: Config, vocabulary: Vocabulary, metadata: RunMetadata
) -> "Run":
    write_json(folder / _VOCABULARY, {"words": vocabulary.words})
    if isinstance(vocabulary, Subwords):
        (folder / SUBWORDS).write_bytes(vocabulary.model)
    _write_settings(
        folder, config, replace(metadata, vocabulary_digest=digest_of(vocabulary.words))
    )
    return Run(folder)


@cache
def _shapes(model: Captioner, **widths: int) -> Any:
    return jax.eval_shape(lambda: initial_params(model, widths, jax.random.key(0)))


class Run:
    def __init__(self, path: PathLike) -> None:
        hosts.connect()
        self.path = Path(path)
        content = open_folder(self.path / MARKER, "run", VERSION)
        self.metadata = metadata = validate(RunMetadata, content, self.path / MARKER)
        self.fingerprint, self.widths = metadata.data.fingerprint, metadata.widths
        keys = dotted(read_yaml(self.path / _CONFIG, utf8=True))
        self.config = from_keys(keys, self.path / _CONFIG)
        if self.config.data.target is None or declared_inputs(self.config) != self.widths.keys():
            raise self._inconsistent()
        named = next((one for one in metadata.sets if one.extractor), metadata.data)
        self.extractor, self.recipe = named.extractor, named.recipe or Recipe.named(named.extractor)
        self.packed = (self.path / WEIGHTS).exists()
        self.checkpoints = Checkpoints(self.path / "checkpoints", self.config.train.keep_epochs)
        self._weights = Packed(self.path) if self.packed else self.checkpoints
        self.source = Run(self.path / SOURCE) if self.config.source_model else None

    def _inconsistent(self) -> MmcapError:
        return MmcapError(
            f"the files of {self.path} do not belong together. Put back the {_CONFIG}, "
            f"{_VOCABULARY} and {MARKER} that it was trained with."
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        path = self.path / _VOCABULARY
        words = validate(_Words, read_utf8_json(path), path).words
        if self.metadata.vocabulary_digest not in (None, digest_of(words)):
            raise self._inconsistent()
        tokenizer = self.metadata.tokenizer or PTB
        if not self.config.data.subwords:
            return Vocabulary(words, self.config.data.rare_words == "drop", tokenizer)
        try:
            pieces = Subwords(
                (self.path / SUBWORDS).read_bytes(), self.config.data.lowercase, tokenizer.lang
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise MmcapError(
                f"cannot read {self.path / SUBWORDS}. Restore it from a copy."
            ) from error
        if list(pieces.words) != words:
            raise self._inconsistent()
        return pieces

    @property
    def scoring_tokenizer(self) -> str | None:
        """The tokeniser that its captions are scored with. None is the language's default."""
        return "ptb" if self.metadata.tokenizer is None else self.config.data.tokenizer

    @cached_property
    def training_images(self) -> training_images.Hashes:
        """The images that it, its source model or the run that it started from was trained on."""
        hashes = training_images.load(self.path)
        if hashes is None:
            hashes = training_images.hashes_of([])
            with suppress(MmcapError):  # an old run knows them only through its data set
                hashes = training_images.hashes_of(self.dataset().split("train").ids)
        return np.union1d(hashes, self.source.training_images) if self.source else hashes

    def warn_if_trained_on(self, split: Split) -> None:
        """Warn if the split has images of its training. Its own train split needs no warning."""
        if (split.name, split.data.fingerprint) in [
            ("train", x.fingerprint) for x in self.metadata.sets
        ]:
            return
        known = np.isin(training_images.hashes_of(split.ids), self.training_images)
        if seen := [image for image, trained in zip(split.ids, known, strict=True) if trained]:
            warn(
                f"{len(seen):,} of the {len(split):,} {split.name} images of {split.data.path} "
                f"have the ids of images that {self.path} was trained on ({some(seen, 3)}). If "
                "they are the same images, scores there are too high."
            )

    @cached_property
    def model(self) -> Captioner:
        return build_model(self.config, len(self.vocabulary))

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(_shapes(self.model, **self.widths)))

    def reads(self, task: Task, modality: str) -> bool:
        """Whether the "image" or the "source" reaches the model, if only through a source model."""
        if modality == "source":
            return task.source is not None
        if task.source and self.source and FEATURES & self.source.widths.keys():
            return True
        return task.sees

    def dataset(self, path: PathLike | None = None) -> Store:
        """The data set at `path`, or else the first that the run was trained on."""
        data = Store(path) if path is not None else self.own_dataset()
        data.verify(_QUICK_TO_VERIFY)
        return data

    def own_dataset(self) -> Store:
        if not self.metadata.data.path:
            raise MmcapError(f"{self.path.name} comes without its data set. Pass --data.")
        own = mirror.fetched(self.metadata.data.path)
        if own.is_dir() and (data := Store(own)).fingerprint == self.fingerprint:
            return data
        raise MmcapError(
            urls.named(f"{own}, where {self.path} was trained, has moved or changed. Pass --data.")
        )

    def with_paths(self, paths: Sequence[str]) -> RunMetadata:
        first, *more = (replace(x, path=p) for x, p in zip(self.metadata.sets, paths, strict=True))
        return replace(self.metadata, data=first, more_data=more)

    def update(self, config: Config, sets: Sequence[Store]) -> None:
        """Record settings that changed on resuming."""
        metadata = self.with_paths([urls.named(data.path) for data in sets])
        if (config, metadata) != (self.config, self.metadata):
            hosts.on_lead(_write_settings, self.path, config, metadata)
            self.config, self.metadata = config, metadata
            self.checkpoints.keep_epochs = config.train.keep_epochs

    def check_params(self, params: Params) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(
            np.shape, _shapes(self.model, **self.widths)
        ):
            raise self._inconsistent()

    def history(self) -> History:
        """A line of metrics for each finished epoch."""
        return self._weights.history()

    def best(self) -> "Trained":
        """The model at its best epoch so far."""
        if (params := self._weights.best_params()) is None:
            raise MmcapError(f"{self.path} has no checkpoint yet. Train it for an epoch first.")
        self.check_params(params)
        return Trained(self, devices.replicate(params), tuple(self.metadata.weights_from))

    def kept_epochs(self) -> list[int]:
        """The epochs whose checkpoints it still has."""
        steps = [] if self.packed else self.checkpoints.steps()
        return [line["epoch"] for line in with_start(self.history()) if line["step"] in steps]

    def load(self, checkpoint: Checkpoint) -> "Trained":
        """The model at the "best" epoch, the "last" finished one, or the one of this number."""
        name, history = str(checkpoint).strip().lower(), self.history()
        if name not in ("best", "last") and not name.isdecimal():
            raise MmcapError(f"--checkpoint takes best, last or an epoch, not {checkpoint!r}.")
        if name == "best" or not history:
            return self.best()
        if self.packed:
            raise MmcapError(
                f"{self.path} is packed, and has one set of weights. Leave out --checkpoint."
            )
        epoch = len(history) if name == "last" else int(name)
        if epoch not in (kept := self.kept_epochs()):
            raise MmcapError(
                f"{self.path} has no checkpoint of epoch {epoch}, only of {some(kept, 20)}. "
                "Train with train.keep_epochs to keep more."
            )
        params = self.checkpoints.params(history[epoch - 1]["step"] if epoch else 0)
        self.check_params(params)
        return Trained(self, devices.replicate(params), (epoch,))

    def write_metrics(self, history: History) -> None:
        """Bring metrics.jsonl level with the history, whose true copy is in the checkpoint."""
        path = self.path / METRICS_FILE
        text = "".join(json.dumps(line) + "\n" for line in history)
        if not path.exists() or path.read_bytes() != text.encode():
            write_text(path, text)

    def copy_to(self, folder: Path) -> None:
        shutil.copytree(
            self.path,
            folder,
            ignore=shutil.ignore_patterns(".*", "cache", "tensorboard", "damaged-*"),
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out."""
        with ExitStack() as stack:
            lock = locked(self.path, f"another process is training {self.path}. Wait for it.")
            hosts.on_lead(stack.enter_context, lock)
            yield


def open_run(name: PathLike) -> Run:
    """The run in this folder, or the shipped one of this name."""
    if not (folder := locate_run(name)).exists():
        raise MmcapError(
            f"{name} is not an mmcap run: there is no such folder, and the shipped models are "
            f"{some(shipped_runs())}."
        )
    return Run(folder)


@dataclass(frozen=True)
class Trained:
    """A run's model with one set of parameters."""

    run: Run
    params: Params
    chosen: tuple[int, ...] = ()  # the epochs that they come from, unless the best was asked for

    @property
    def epochs(self) -> tuple[int, ...]:
        return self.chosen or (best_epoch(self.run.history())["epoch"],)

    @cached_property
    def precomputed(self) -> Precomputed:
        """The parameters with the tables that every search on them needs."""
        return _precompute(self.run.model, self.params)

    def pack(self, folder: Path, to_share: bool = True) -> None:
        """Write a run with only these weights. One `to_share` is in float16 and names no path."""
        run, metadata, config = self.run, self.run.metadata, self.run.config
        if run.source is not None:
            run.source.best().pack(folder / SOURCE, to_share)
        if to_share:
            metadata = metadata.without_paths()
            config = replace(config, source_model=without_folders(config.source_model))
        metadata = replace(metadata, weights_from=list(self.chosen))
        create_run(folder, config, run.vocabulary, metadata).write_metrics(run.history())
        training_images.save(folder, run.training_images)
        write_weights(folder, jax.device_get(self.params), np.float16 if to_share else np.float32)
