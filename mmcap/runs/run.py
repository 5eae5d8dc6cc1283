"""The run folder, which stores a model and all that is needed to resume its training."""

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mmcap.config.keys import Config
from mmcap.config.loading import dotted, from_keys, read_yaml, to_yaml
from mmcap.data.store import Store
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import (
    PathLike,
    open_folder,
    parse_json,
    read_utf8,
    read_utf8_json,
    shipped_folder,
    split_lines,
)
from mmcap.io.validation import Many, validate
from mmcap.io.writing import write_json, write_text, write_versioned
from mmcap.runs import migrations
from mmcap.runs.metadata import (
    Hashes,
    History,
    RunMetadata,
    check_history,
    digest_of,
    hashes_of,
    with_start,
)
from mmcap.text.published import PublishedVocabulary
from mmcap.text.vocabulary import SpecialTokens, Subwords, Vocabulary

if TYPE_CHECKING:
    from mmcap.runs.checkpoints import Checkpoints

Checkpoint = str | int  # "best", "last" or an epoch

VERSION = 4
SHIPPED = shipped_folder("checkpoints")
SOURCE, SUBWORDS = "source", "subwords.model"
_MARKER, _CONFIG, _VOCABULARY = "run.json", "config.yaml", "vocabulary.json"
_WEIGHTS, _METRICS, _IMAGES = "weights.safetensors", "metrics.jsonl", "training_images.npy"


@dataclass(frozen=True)
class _Words:
    words: Many[str]
    special: SpecialTokens = SpecialTokens()


def is_run(folder: Path) -> bool:
    return (folder / _MARKER).exists()


def shipped_runs() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(SHIPPED.glob(f"*/{_MARKER}"))}


def locate_run(name: PathLike) -> Path:
    """A run of the user's comes before a shipped one."""
    return Path(name) if is_run(Path(name)) else shipped_runs().get(str(name), Path(name))


def _checksum(weights: Mapping[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(weights):
        total = zlib.crc32(weights[name].tobytes(), total)
    return total


def write_settings(folder: Path, config: Config, metadata: RunMetadata) -> None:
    write_text(folder / _CONFIG, to_yaml(config))
    write_versioned(folder / _MARKER, "run", VERSION, asdict(metadata))


def write_metrics(folder: Path, history: History) -> None:
    """Bring metrics.jsonl level with the history. In training, the checkpoint has the true copy."""
    path, text = folder / _METRICS, "".join(json.dumps(line) + "\n" for line in history)
    if not path.exists() or path.read_bytes() != text.encode():
        write_text(path, text)


def create_run(
    folder: Path,
    config: Config,
    vocabulary: Vocabulary,
    metadata: RunMetadata,
    training_images: Hashes,
    weights: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write a run that is yet to be trained, or with `weights` a packed one."""
    folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(vocabulary, PublishedVocabulary):  # which comes with its base
        write_json(folder / _VOCABULARY, {"words": vocabulary.words, "special": vocabulary.special})
        if isinstance(vocabulary, Subwords):
            (folder / SUBWORDS).write_bytes(vocabulary.model)
    np.save(folder / _IMAGES, np.unique(training_images))
    if weights is not None:
        (folder / _WEIGHTS).write_bytes(save(dict(weights)))  # save_file's is for its owner only
    checksum = None if weights is None else _checksum(weights)
    digest = digest_of(vocabulary.words, vocabulary.special)
    metadata = replace(metadata, vocabulary_digest=digest, weights_checksum=checksum)
    write_settings(folder, config, metadata)


class Run:
    """Reads a run's files. `Model` is what uses them."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        content = open_folder(self.path / _MARKER, "run", VERSION)
        keys = dotted(read_yaml(self.path / _CONFIG, utf8=True))
        if content["version"] < VERSION:
            keys = migrations.upgraded_keys(keys)
        self.config = from_keys(keys, self.path / _CONFIG)
        if self.config.data.target is None:
            raise self.inconsistent()
        if content["version"] < VERSION:
            content = migrations.upgraded(content, self.config)
        metadata = validate(RunMetadata, content, self.path / _MARKER)
        self.metadata = metadata.seen_from(self.path.resolve())
        self.fingerprint = metadata.data.fingerprint
        self.packed = metadata.weights_checksum is not None or (self.path / _WEIGHTS).exists()
        self.source = Run(self.path / SOURCE) if self.config.source_model else None

    def inconsistent(self) -> MmcapError:
        return MmcapError(
            f"the files of {self.path} do not belong together. Put back the {_CONFIG}, "
            f"{_VOCABULARY} and {_MARKER} that it was trained with."
        )

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from mmcap.runs.checkpoints import Checkpoints  # a packed run need not wait for Orbax

        return Checkpoints(self.path / "checkpoints", self.config.train.keep_epochs)

    def check_vocabulary(self, words: Sequence[str], special: SpecialTokens) -> None:
        if self.metadata.vocabulary_digest not in (None, digest_of(words, special)):
            raise self.inconsistent()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        path, data, tokenizer = self.path / _VOCABULARY, self.config.data, self.metadata.tokenizer
        stored = validate(_Words, read_utf8_json(path), path)
        words, special = stored.words, stored.special
        self.check_vocabulary(words, special)
        if not data.subwords:
            return Vocabulary(words, data.rare_words == "drop", tokenizer, special)
        try:
            pieces = Subwords((self.path / SUBWORDS).read_bytes(), data.lowercase, tokenizer.lang)
        except (OSError, RuntimeError, ValueError, MmcapError) as error:
            raise MmcapError(
                f"cannot read {self.path / SUBWORDS}. Restore it from a copy."
            ) from error
        if list(pieces.words) != words:
            raise self.inconsistent()
        return pieces

    def training_images(self) -> Hashes:
        """The images that it, or the run that it started from, was trained on."""
        if not (path := self.path / _IMAGES).exists():  # before version 3, only its data set knows
            with suppress(MmcapError):
                if (data := Store(self.metadata.data.path)).fingerprint == self.fingerprint:
                    return hashes_of(data.split("train").ids)
            return hashes_of([])
        with suppress(ValueError, EOFError):
            hashes = np.lib.format.open_memmap(path, mode="r")
            if hashes.dtype == np.uint64 and hashes.ndim == 1:
                return np.array(hashes)
        raise MmcapError(f"{path} is damaged. Restore it from a copy, or delete it.")

    def history(self) -> History:
        """A line of metrics for each finished epoch."""
        if not self.packed:
            return self.checkpoints.history()
        path = self.path / _METRICS
        lines = filter(str.strip, split_lines(read_utf8(path), path))
        return check_history([parse_json(line, path) for line in lines], path)

    def kept_epochs(self) -> list[int]:
        """The epochs whose checkpoints it still has."""
        steps = [] if self.packed else self.checkpoints.steps()
        return [line["epoch"] for line in with_start(self.history()) if line["step"] in steps]

    def _packed_params(self) -> Any:
        from flax.traverse_util import unflatten_dict

        path, expected = self.path / _WEIGHTS, self.metadata.weights_checksum
        try:
            weights = load_file(path)
            if expected is None and migrations.has_zeroed_block(weights, self.config):
                raise ValueError("a block of it is zeroed")
            if expected not in (None, _checksum(weights)):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, TypeError, ValueError, FileNotFoundError) as error:
            raise MmcapError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        return unflatten_dict({name: x.astype(np.float32) for name, x in weights.items()}, sep="/")

    def params(self, checkpoint: Checkpoint = "best") -> tuple[Any, list[int]]:
        """The parameters of a checkpoint, and the epochs that they are from unless of the best."""
        name = str(checkpoint).strip().lower()
        if name not in ("best", "last") and not name.isdecimal():
            raise MmcapError(f"--checkpoint takes best, last or an epoch, not {checkpoint!r}.")
        if self.packed and name != "best":
            raise MmcapError(
                f"{self.path} is packed, and has one set of weights. Leave out --checkpoint."
            )
        if self.packed:
            return self._packed_params(), self.metadata.weights_from
        if name == "best" or not (history := self.history()):
            if (params := self.checkpoints.best_params()) is None:
                raise MmcapError(f"{self.path} has no checkpoint yet. Train it for an epoch first.")
            return params, []
        epoch = len(history) if name == "last" else int(name)
        if epoch not in (kept := self.kept_epochs()):
            raise MmcapError(
                f"{self.path} has no checkpoint of epoch {epoch}, only of {some(kept, 20)}. "
                "Train with train.keep_epochs to keep more."
            )
        return self.checkpoints.params(history[epoch - 1]["step"] if epoch else 0), [epoch]


def open_run(name: PathLike) -> Run:
    """The run in this folder, or the shipped one of this name."""
    if not (folder := locate_run(name)).exists():
        raise MmcapError(
            f"{name} is not an mmcap run: there is no such folder, and the shipped models are "
            f"{some(shipped_runs(), 20)}."
        )
    return Run(folder)
