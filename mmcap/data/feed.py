"""The training examples as a stream of batches for each epoch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmcap.config.keys import Config, DataConfig
from mmcap.data.batches import FEATURES, FILLER, Arrays, Examples, SplitInputs, locate_batch
from mmcap.data.plan import MAX_SHAPES, Plan, Shape, fastest_steps, fewer_shapes, interleaved
from mmcap.data.rows import Stored, Table, select_objects
from mmcap.data.scaling import Scaling, noise_deviation
from mmcap.io.console import note, warn
from mmcap.text.vocabulary import SpecialTokens


def with_noise(
    batch: Arrays,
    config: DataConfig,
    special: SpecialTokens,
    draws: Float[np.ndarray, "batch words+1"],
) -> Arrays:
    """Mask source tokens, and take from some rows their source or their features, never both.

    `draws` are uniform: one for each row, and then one for each of its source tokens.
    """
    source, own = batch["source"], draws[:, 0]
    is_word = ~np.isin(source, special)
    source = np.where((draws[:, 1:] < config.mask_source) & is_word, special.unk, source)
    if not FEATURES & batch.keys():
        return batch | {"source": source}
    source = np.where(own[:, None] < config.drop_source, special.pad, source)
    return batch | {"source": source, "image_mask": own < 1 - config.drop_image}


def with_image_noise(batch: Arrays, config: DataConfig, inputs: SplitInputs) -> Arrays:
    """Say how much noise the training step is to add to the image vectors.

    Real photographs get a deviation of zero, so that their batches need no program of their own.
    """
    if not config.text_noise or "image" not in batch:
        return batch
    scaling = inputs.scalings.get("image", Scaling())
    deviation = noise_deviation(scaling, config) if inputs.from_text else 0
    return batch | {"image_noise": np.full(len(batch["image"]), deviation, np.float32)}


Steps = Int[np.ndarray, " steps"]


class HostShare(NamedTuple):
    """How the hosts share a batch: its rows with padding, and a function that picks our own."""

    rows: int
    pick: Callable[[np.ndarray], np.ndarray]


class Layout(NamedTuple):
    """The arrays of a batch and their shape. Each layout is a training step to compile."""

    names: tuple[str, ...]
    items: int
    steps: int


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
        self.inputs, self.examples, self.config, self.number = inputs, examples, config, number
        _warn_of_unranked_objects(inputs, config)
        lengths = np.maximum(examples.tokens.lengths, inputs.source_lengths[examples.images])
        self.sizes = np.stack([inputs.items[examples.images], lengths], axis=1)

    def fit(self, buckets: Sequence[Shape]) -> Plan:
        config, inputs, (most_items, most_steps) = self.config, self.inputs, buckets[-1]
        if crowded := int((inputs.items > most_items).sum()):
            note(f"{crowded:,} training images keep only their {most_items - 1} best objects")
            fewer = replace(config.data, max_objects=max(1, most_items - 1))
            objects = select_objects(inputs.arrays, inputs.rows, fewer, config.seed)
            self.inputs = replace(inputs, objects=objects)
        if cut := int((self.sizes[:, 1] > most_steps).sum()):
            total = len(self.sizes)
            note(f"{cut:,} of {total:,} training captions are cut after {most_steps - 1} tokens")
        return Plan(self.sizes, buckets, config.train.batch_size)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The arrays that its batches have."""
        batch = locate_batch(self.inputs, self.examples, np.zeros(0, int), 1, 1)
        if "source" in batch:
            batch = with_noise(batch, self.config.data, self.examples.special, np.zeros((0, 2)))
        return tuple(sorted(with_image_noise(batch, self.config.data, self.inputs)))


class _PartEpoch:
    """This host's share of the batches of one part in one epoch."""

    def __init__(self, part: _Part, plan: Plan, epoch: int, share: HostShare) -> None:
        self.part, self._epoch, self._share = part, epoch, share
        rows, self.shapes = plan.epoch(part.config.seed, epoch)
        spare = ((0, share.rows - rows.shape[1]), (0, 0))
        self._rows = share.pick(np.pad(rows.T, spare, constant_values=FILLER))
        self._sentences = part.examples.ranks
        if part.config.data.pairing == "random" and part.inputs.sources is not None:
            random = np.random.default_rng([part.config.seed, epoch, 2])
            self._sentences = random.integers(2**31, size=len(part.examples))

    def _draws(self, steps: Steps, words: int) -> np.ndarray:
        """The random numbers of `with_noise`. They do not depend on how a batch is padded."""
        draws, part = np.ones((len(self._rows), len(steps), words + 1)), self.part
        for place, step in enumerate(steps.tolist()):
            random = np.random.default_rng([part.config.seed, self._epoch, 3, part.number, step])
            width = self.shapes[step, 1] + 1
            draws[:, place, :width] = self._share.pick(random.random((self._share.rows, width)))
        return draws.reshape(-1, words + 1)

    def locate(self, steps: Steps, shape: Shape) -> Arrays:
        """These steps' batches, with row numbers for features, as arrays (rows, steps, ...)."""
        part, chosen = self.part, self._rows[:, steps].ravel()
        sentences = 0 if part.inputs.sources is None else self._sentences[chosen]
        batch = locate_batch(part.inputs, part.examples, chosen, *shape, sentences)
        if "source" in batch:
            draws = self._draws(steps, shape[1])
            batch = with_noise(batch, part.config.data, part.examples.special, draws)
        batch = with_image_noise(batch, part.config.data, part.inputs)
        axes = (len(self._rows), len(steps))
        return {name: x.reshape(axes + x.shape[1:]) for name, x in batch.items()}


class Feed:
    """The batches of one or more parts, spread evenly over an epoch.

    With `most_shapes`, the default shapes are padded to fewer. Each step keeps its examples, so a
    run can resume in the middle of an epoch with another limit.
    """

    def __init__(
        self,
        parts: Sequence[tuple[SplitInputs, Examples]],
        config: Config,
        compile_cost: int = 1,
        share: HostShare | None = None,
        most_shapes: int = MAX_SHAPES,
    ) -> None:
        own = [_Part(*part, config, number) for number, part in enumerate(parts)]
        buckets = _buckets(config, np.concatenate([part.sizes for part in own]), compile_cost)
        self._plans = {part: part.fit(buckets) for part in own}
        self._order = np.array(interleaved([len(plan) for plan in self._plans.values()]))
        self._share = share or HostShare(config.train.batch_size, lambda rows: rows)
        shapes = [shape for plan in self._plans.values() for shape in plan.shapes]
        self._padded = {shape: shape for shape in shapes}
        if not config.train.buckets:
            # Parts with different inputs are compiled apart, so they share an accelerator's limit.
            kinds = len({part.names for part in own}) if most_shapes < MAX_SHAPES else 1
            self._padded = fewer_shapes(shapes, max(1, most_shapes // kinds))

    def __len__(self) -> int:
        return len(self._order)

    @property
    def examples(self) -> int:
        return sum(len(part.examples) for part in self._plans)

    def samples(self) -> list[Arrays]:
        """A batch of each part."""
        parts = self._parts(0)
        firsts = np.unique(self._order[:, 0], return_index=True)[1]
        return [self._batch(parts, step) for step in firsts]

    def part_of(self, step: int) -> int:
        """The number of the part that this step of an epoch takes its batch from."""
        return int(self._order[step, 0])

    @property
    def stored(self) -> list[Mapping[str, Stored]]:
        """The features of each part."""
        return [part.inputs.stored for part in self._plans]

    def _layout(self, part: _Part, shape: Shape) -> Layout:
        return Layout(part.names, *self._padded[shape])

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """The distinct layouts of its batches."""
        plans = self._plans.items()
        return tuple(sorted({self._layout(part, x) for part, plan in plans for x in plan.shapes}))

    @cached_property
    def largest_shape(self) -> Shape:
        """A shape that holds every batch."""
        return max(one.items for one in self.layouts), max(one.steps for one in self.layouts)

    def _parts(self, epoch: int) -> list[_PartEpoch]:
        return [_PartEpoch(part, plan, epoch, self._share) for part, plan in self._plans.items()]

    def _layouts_by_step(self, parts: Sequence[_PartEpoch]) -> Steps:
        """Each step's place among the `layouts`."""
        layouts = np.zeros(len(self), np.int32)
        places = {layout: place for place, layout in enumerate(self.layouts)}
        for number, own in enumerate(parts):
            shapes = map(tuple, own.shapes.tolist())
            layouts[self._order[:, 0] == number] = [
                places[self._layout(own.part, shape)] for shape in shapes
            ]
        return layouts

    def _batch(self, parts: Sequence[_PartEpoch], step: int) -> Arrays:
        number, own_step = self._order[step]
        own = parts[number]
        located = own.locate(own_step[None], self._padded[tuple(own.shapes[own_step])])
        return own.part.inputs.read({name: x[:, 0] for name, x in located.items()})

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Arrays]:
        """This host's share of the epoch's batches, from number `first` on."""
        parts = self._parts(epoch)
        return (self._batch(parts, step) for step in range(first, len(self)))

    def chunks(
        self, epoch: int, tables: Mapping[str, Table]
    ) -> tuple[Steps, Callable[[Steps], Arrays]]:
        """Each step's place among the `layouts`, and a function from steps to their batches.

        The arrays have the axes (rows, steps, ...) and the `largest_shape`. Features are given by
        their numbers in the tables, and an array that a step's part lacks holds zeros.
        """
        parts = self._parts(epoch)

        def locate(own: _PartEpoch, steps: Steps) -> Arrays:
            located = own.locate(steps, self.largest_shape)
            for name, stored in own.part.inputs.stored.items():
                located[name] = tables[name].numbers(stored, located[name])
            return located

        def build(steps: Steps) -> Arrays:
            numbers, own_steps = self._order[steps].T
            if len(parts) == 1:
                return locate(parts[0], own_steps)
            merged: Arrays = {}
            for number, own in enumerate(parts):
                for name, x in locate(own, own_steps[numbers == number]).items():
                    if name not in merged:
                        merged[name] = np.zeros((len(x), len(steps), *x.shape[2:]), x.dtype)
                    merged[name][:, numbers == number] = x
            return merged

        return self._layouts_by_step(parts), build
