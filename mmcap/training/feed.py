"""The training split as a stream of batches for each epoch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmcap import devices, hosts
from mmcap.config import Config
from mmcap.console import note, warn
from mmcap.data.batches import Batch, Columns, Examples, build_batch, fill
from mmcap.data.plan import Plan, Shape, fastest_steps
from mmcap.data.store import Split
from mmcap.data.stream import open_stream
from mmcap.evaluation.inputs import columns_for
from mmcap.runs.run import Run


def _buckets(config: Config, sizes: np.ndarray) -> list[Shape]:
    """The training shapes as (items, steps). A caption takes a step for each word and EOS."""
    items, limit = int(sizes[:, 0].max()), config.data.max_words + 1
    if config.train.buckets:
        return [(min(n, items), min(words + 1, limit)) for n, words in config.train.buckets]
    lengths = np.minimum(sizes[:, 1], limit)
    return [(items, steps) for steps in fastest_steps(lengths, config.train.batch_size)]


def _warn_of_unranked_objects(columns: Columns, config: Config) -> None:
    if columns.objects is not None and "object_scores" not in columns.arrays:
        most = np.diff(columns.arrays["object_offsets"]).max()
        if most > config.data.max_objects:
            warn(
                f"images have up to {most:,} objects and no scores, so the model reads the first "
                f"{config.data.max_objects}, which need not be the best. Raise data.max_objects."
            )


class Feed:
    def __init__(self, run: Run, split: Split) -> None:
        self._config = config = run.config
        self._examples = Examples.encode(split.captions(config.language), run.vocabulary)
        self._columns = columns_for(run, split, cached=True)
        _warn_of_unranked_objects(self._columns, config)
        items = self._columns.items
        sizes = np.stack([items[self._examples.images], self._examples.tokens.lengths], axis=1)
        buckets = _buckets(config, sizes)
        most_items, most_steps = buckets[-1]
        if crowded := int((items > most_items).sum()):
            note(f"{crowded:,} training images keep only their {most_items - 1} best objects")
            fewer = replace(config.data, max_objects=max(1, most_items - 1))
            self._columns = columns_for(run, split, fewer, cached=True)
        if cut := int((sizes[:, 1] > most_steps).sum()):
            note(
                f"{cut:,} of {len(sizes):,} training captions are cut after {most_steps - 1} words"
            )
        self._plan = Plan(sizes, buckets, config.train.batch_size)
        self._stream = open_stream(config.train.loader)

    def __len__(self) -> int:
        return len(self._plan)

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Batch]:
        """This host's share of the epoch's batches, from number `first` on."""
        config, examples = self._config, self._examples
        rows, shapes = self._plan.epoch(config.seed, epoch)
        sentences = examples.ranks
        if config.data.pairing == "random":
            sentences = np.random.default_rng([config.seed, epoch, 2]).integers(
                2**31, size=len(examples)
            )
        size = devices.padded_rows(config.train.batch_size)

        def build(step: int) -> Batch:
            chosen, (items, steps) = hosts.own_share(fill(rows[step], size)), shapes[step]
            return build_batch(self._columns, examples, chosen, items, steps, sentences[chosen])

        return self._stream(lambda step: build(first + step), len(self) - first)
