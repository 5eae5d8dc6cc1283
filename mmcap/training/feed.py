"""The training splits as a stream of batches for each epoch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mmcap.base import devices, hosts
from mmcap.base.console import note, warn
from mmcap.config.keys import Config
from mmcap.data.batches import FILLER, Batch, Columns, Examples, build_batch, fill
from mmcap.data.noise import with_noise
from mmcap.data.plan import Plan, Shape, fastest_steps, interleaved
from mmcap.data.stream import open_stream
from mmcap.inference.columns import columns_for
from mmcap.runs.run import Run
from mmcap.training.lessons import Lesson


def _buckets(run: Run, sizes: np.ndarray) -> list[Shape]:
    """The training shapes as (items, steps). A caption takes a step for each word and EOS."""
    config = run.config
    items, limit = int(sizes[:, 0].max()), config.data.max_words + 1
    if config.train.buckets:
        return [(min(n, items), min(words + 1, limit)) for n, words in config.train.buckets]
    lengths = np.minimum(sizes[:, 1], limit)
    if config.train.self_critical:  # the samples bring their own lengths
        return [(items, int(lengths.max()))]
    fastest = fastest_steps(lengths, config.train.batch_size, run.model.compile_cost)
    return [(items, steps) for steps in fastest]


def _warn_of_unranked_objects(columns: Columns, config: Config) -> None:
    if columns.objects is not None and "object_scores" not in columns.arrays:
        most = np.diff(columns.arrays["object_offsets"]).max()
        if most > config.data.max_objects:
            warn(
                f"images have up to {most:,} objects and no scores, so the model reads the first "
                f"{config.data.max_objects}, which need not be the best. Raise data.max_objects."
            )


class _Part:
    """One lesson's examples. A batch never mixes lessons, so it holds only the inputs they have."""

    def __init__(self, run: Run, lesson: Lesson, number: int) -> None:
        self._run, self._lesson, self._number = run, lesson, number
        captions = lesson.captions
        if run.config.train.self_critical:  # an image is one example, and its captions are sampled
            captions = [[""]] * len(captions)
        self._examples = examples = Examples.encode(captions, run.vocabulary)
        self._columns = columns = columns_for(run, lesson.split, lesson.task, cached=True)
        _warn_of_unranked_objects(columns, run.config)
        lengths = np.maximum(examples.tokens.lengths, columns.source_lengths[examples.images])
        self.sizes = np.stack([columns.items[examples.images], lengths], axis=1)

    def fit(self, buckets: Sequence[Shape]) -> Plan:
        run, (most_items, most_steps) = self._run, buckets[-1]
        if crowded := int((self._columns.items > most_items).sum()):
            note(f"{crowded:,} training images keep only their {most_items - 1} best objects")
            fewer = replace(run.config.data, max_objects=max(1, most_items - 1))
            lesson = self._lesson
            self._columns = columns_for(run, lesson.split, lesson.task, fewer, cached=True)
        if cut := int((self.sizes[:, 1] > most_steps).sum()):
            total = len(self.sizes)
            note(f"{cut:,} of {total:,} training captions are cut after {most_steps - 1} tokens")
        return Plan(self.sizes, buckets, run.config.train.batch_size)

    def builder(self, plan: Plan, epoch: int) -> Callable[[int], Batch]:
        """A function from a step of this part's epoch to this host's share of its batch."""
        config, examples = self._run.config, self._examples
        rows, shapes = plan.epoch(config.seed, epoch)
        sentences = examples.ranks
        if config.data.pairing == "random":
            random = np.random.default_rng([config.seed, epoch, 2])
            sentences = random.integers(2**31, size=len(examples))
        size = devices.padded_rows(config.train.batch_size)

        def build(step: int) -> Batch:
            chosen, (items, steps) = hosts.own_share(fill(rows[step], size)), shapes[step]
            batch = build_batch(self._columns, examples, chosen, items, steps, sentences[chosen])
            if "source" in batch:
                random = np.random.default_rng([config.seed, epoch, 3, self._number, step])
                batch = with_noise(
                    batch, config.data, hosts.own_share(random.random((size, steps + 1)))
                )
            if config.train.self_critical:
                lesson = np.full(len(chosen), self._number)
                images = np.where(chosen == FILLER, FILLER, examples.images[chosen])
                batch["prompt"] = np.stack([lesson, images], axis=1, dtype=np.int32)
            return batch

        return build


class Feed:
    def __init__(self, run: Run, lessons: Sequence[Lesson]) -> None:
        parts = [_Part(run, lesson, number) for number, lesson in enumerate(lessons)]
        buckets = _buckets(run, np.concatenate([part.sizes for part in parts]))
        self._plans = {part: part.fit(buckets) for part in parts}
        self._order = interleaved([len(plan) for plan in self._plans.values()])
        self._stream = open_stream(run.config.train.loader)

    def __len__(self) -> int:
        return len(self._order)

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Batch]:
        """This host's share of the epoch's batches, from number `first` on."""
        builders = [part.builder(plan, epoch) for part, plan in self._plans.items()]

        def build(step: int) -> Batch:
            part, own_step = self._order[first + step]
            return builders[part](own_step)

        return self._stream(build, len(self) - first)
