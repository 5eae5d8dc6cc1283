"""The training examples as a stream of batches for each epoch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmcap.base.console import note, warn
from mmcap.config.keys import Config
from mmcap.data.batches import Arrays, Examples, SplitInputs, build_batch, fill
from mmcap.data.noise import with_noise
from mmcap.data.objects import select_objects
from mmcap.data.plan import Plan, Shape, fastest_steps, interleaved
from mmcap.data.stream import open_stream


class HostShare(NamedTuple):
    """How the hosts share a batch: its rows with padding, and a function that picks our own."""

    rows: int
    pick: Callable[[np.ndarray], np.ndarray]


def _buckets(config: Config, sizes: np.ndarray, compile_cost: int) -> list[Shape]:
    """The training shapes as (items, steps). A caption takes a step for each word and EOS."""
    items, limit = int(sizes[:, 0].max()), config.data.max_words + 1
    if config.train.buckets:
        return [(min(n, items), min(words + 1, limit)) for n, words in config.train.buckets]
    lengths = np.minimum(sizes[:, 1], limit)
    if config.train.self_critical:  # the samples bring their own lengths
        return [(items, int(lengths.max()))]
    fastest = fastest_steps(lengths, config.train.batch_size, compile_cost)
    return [(items, steps) for steps in fastest]


def _warn_of_unranked_objects(inputs: SplitInputs, config: Config) -> None:
    if inputs.objects is not None and "object_scores" not in inputs.arrays:
        most = np.diff(inputs.arrays["object_offsets"]).max()
        if most > config.data.max_objects:
            warn(
                f"images have up to {most:,} objects and no scores, so the model reads the first "
                f"{config.data.max_objects}, which need not be the best. Raise data.max_objects."
            )


class _Part:
    """The examples of one task on one data set. A batch never mixes parts."""

    def __init__(
        self, inputs: SplitInputs, examples: Examples, config: Config, number: int
    ) -> None:
        self._inputs, self._examples, self._config, self._number = inputs, examples, config, number
        _warn_of_unranked_objects(inputs, config)
        lengths = np.maximum(examples.tokens.lengths, inputs.source_lengths[examples.images])
        self.sizes = np.stack([inputs.items[examples.images], lengths], axis=1)

    def fit(self, buckets: Sequence[Shape]) -> Plan:
        config, inputs, (most_items, most_steps) = self._config, self._inputs, buckets[-1]
        if crowded := int((inputs.items > most_items).sum()):
            note(f"{crowded:,} training images keep only their {most_items - 1} best objects")
            fewer = replace(config.data, max_objects=max(1, most_items - 1))
            objects = select_objects(inputs.arrays, inputs.rows, fewer, config.seed)
            self._inputs = replace(inputs, objects=objects)
        if cut := int((self.sizes[:, 1] > most_steps).sum()):
            total = len(self.sizes)
            note(f"{cut:,} of {total:,} training captions are cut after {most_steps - 1} tokens")
        return Plan(self.sizes, buckets, config.train.batch_size)

    def builder(self, plan: Plan, epoch: int, share: HostShare) -> Callable[[int], Arrays]:
        """A function from a step of this part's epoch to this host's share of its batch."""
        config, examples = self._config, self._examples
        rows, shapes = plan.epoch(config.seed, epoch)
        sentences = examples.ranks
        if config.data.pairing == "random":
            random = np.random.default_rng([config.seed, epoch, 2])
            sentences = random.integers(2**31, size=len(examples))

        def build(step: int) -> Arrays:
            chosen, (items, steps) = share.pick(fill(rows[step], share.rows)), shapes[step]
            batch = build_batch(self._inputs, examples, chosen, items, steps, sentences[chosen])
            if "source" in batch:
                random = np.random.default_rng([config.seed, epoch, 3, self._number, step])
                draws = share.pick(random.random((share.rows, steps + 1)))
                batch = with_noise(batch, config.data, draws)
            return batch

        return build


class Feed:
    """The batches of one or more parts, spread evenly over an epoch."""

    def __init__(
        self,
        parts: Sequence[tuple[SplitInputs, Examples]],
        config: Config,
        compile_cost: int = 1,
        share: HostShare | None = None,
    ) -> None:
        own = [_Part(*part, config, number) for number, part in enumerate(parts)]
        buckets = _buckets(config, np.concatenate([part.sizes for part in own]), compile_cost)
        self._plans = {part: part.fit(buckets) for part in own}
        self._order = interleaved([len(plan) for plan in self._plans.values()])
        self._share = share or HostShare(config.train.batch_size, lambda rows: rows)
        self._stream = open_stream(config.train.loader)

    def __len__(self) -> int:
        return len(self._order)

    def part_of(self, step: int) -> int:
        """The number of the part that this step of an epoch takes its batch from."""
        part, _ = self._order[step]
        return part

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Arrays]:
        """This host's share of the epoch's batches, from number `first` on."""
        builders = [part.builder(plan, epoch, self._share) for part, plan in self._plans.items()]

        def build(step: int) -> Arrays:
            part, own_step = self._order[first + step]
            return builders[part](own_step)

        return self._stream(build, len(self) - first)
