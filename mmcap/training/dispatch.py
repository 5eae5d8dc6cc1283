"""The one feed of training steps to the device.

The host prepares a chunk of steps at once, in which features are row numbers, and one program runs
them all. An accelerator gets many steps at a time, since a step takes it less time than Python
needs to start one. Its features stay on it if they fit, and are otherwise streamed with each chunk.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mmcap.config.keys import TrainConfig, for_step
from mmcap.data.batches import ARRAYS, Arrays
from mmcap.data.feed import Feed, Layout
from mmcap.data.rows import Table, tables_of
from mmcap.data.scaling import Terms, scaled, terms_of
from mmcap.data.stream import open_stream, prefetched
from mmcap.distributed import devices, hosts
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError
from mmcap.models.base import Captioner, Params
from mmcap.training.step import Settings, TrainState, make_descent, make_gradient
from mmcap.training.trainer import Trainer

RESIDENT_STEPS = 50
_MOST_STREAMED_STEPS, _STREAMED_BYTES = 16, 32 << 20  # of one chunk
_SHARE_OF_MEMORY = 0.5  # of what is free on the device. The model needs the rest.


class Schedule(NamedTuple):
    """What a chunk's steps need beside their rows. Several seeds add a first axis to three."""

    steps: np.int32  # the steps to run, of those that the chunk has room for
    layouts: Int[np.ndarray, " steps"]  # each step's place among the layouts
    seed: Any
    learning_rates: Float[np.ndarray, "*seeds steps"]
    scaling: Mapping[str, Terms]
    tables: Mapping[str, Array]  # the resident features, if any
    base: Params = None  # the frozen weights of a pretrained model


class Update(NamedTuple):
    """One dispatch, on which the device may still be working."""

    state: TrainState
    steps: int
    counts: Sequence[dict[str, float]]  # what it adds to each trainer's totals on this host


def stacked(trees: Sequence[Any], seeds: int, axis: int = 0) -> Any:
    """The trainers' trees as one, for a program that has room for this many seeds.

    The first trainer fills the places of seeds that have stopped, so the program stays the same.
    """
    if seeds == 1:
        return trees[0]
    spare = [trees[0]] * (seeds - len(trees))
    return jax.tree.map(lambda *xs: np.stack(xs, axis), *trees, *spare)


def _batch(
    layout: Layout, rows: Arrays, tables: Mapping[str, Array], scaling: Mapping[str, Terms]
) -> Any:
    """The batch that `SplitInputs.read` would give for one step of a chunk."""
    widths = {"objects": layout.items - 1, "steps": layout.steps, "words": layout.steps}
    batch = {}
    for name in layout.names:
        array: Any = rows[name]
        dtype, (_, *axes) = ARRAYS[name]
        if axes and axes[0] in widths:
            array = array[:, : widths[axes[0]]]
        if name in tables:
            array = tables[name][array]
        batch[name] = array.astype(dtype)
    return scaled(batch, scaling)


@cache
def make_steps(
    model: Captioner, config: TrainConfig, several_seeds: bool, layouts: tuple[Layout, ...]
) -> Callable[[TrainState, Schedule, Arrays], TrainState]:
    """The program that runs a chunk, whose arrays have the axes (rows, [seeds,] steps, ...).

    It has a branch for each layout, since consecutive steps differ in their shape. The
    branches share the optimiser, which is then compiled only once.
    """
    gradient, descend = make_gradient(model, config), make_descent(model, config)
    if several_seeds:
        descend = jax.vmap(descend)

    def run(state: TrainState, schedule: Schedule, chunk: Arrays) -> TrainState:
        def one(layout: Layout, state: TrainState, settings: Any, scaling: Any, rows: Any) -> Any:
            return gradient(
                state, settings, _batch(layout, rows, schedule.tables, scaling), schedule.base
            )

        branches: list[Any] = [partial(one, layout) for layout in layouts]
        if several_seeds:
            branches = [jax.vmap(branch, (0, 0, 0, 1)) for branch in branches]

        def step(number: Any, state: TrainState) -> TrainState:
            def take(array: Any, axis: int) -> Any:
                return jax.lax.dynamic_index_in_dim(array, number, axis, keepdims=False)

            rows = {name: take(x, 2 if several_seeds else 1) for name, x in chunk.items()}
            settings = Settings(schedule.seed, take(schedule.learning_rates, -1))
            layout = take(schedule.layouts, 0)
            found = jax.lax.switch(layout, branches, state, settings, schedule.scaling, rows)
            return descend(state, settings, found)

        if len(schedule.layouts) == 1:  # without a loop, XLA need not copy the state
            return step(0, state)
        return jax.lax.fori_loop(0, schedule.steps, step, state)

    return devices.update_in_parallel(run)


def _is_resident(asked: bool | None, tables: Mapping[str, Table]) -> bool:
    """By default, features stay on an accelerator if they fit on every host's."""
    if asked is False or (asked is None and devices.on_cpu()):
        return False
    size = sum(table.shape[0] * table.row_bytes for table in tables.values())
    free = devices.free_bytes()
    if asked:
        if hosts.largest(free is not None and size > free):
            raise MmcapError(
                f"the training features take {size / 1e9:.1f} GB, which is more than the device "
                "has free. Set train.resident=false."
            )
    elif hosts.largest(size > _SHARE_OF_MEMORY * (free or 0)):
        note(f"streaming the training features, since {size / 1e9:.1f} GB would crowd the device")
        return False
    return True


def streamed_steps(feed: Feed, rows: int, tables: Mapping[str, Table]) -> int:
    """The steps of a streamed chunk. Several chunks wait in memory, so large batches get few."""
    items, _ = feed.largest_shape
    each = sum(x.row_bytes * (items - 1 if name == "objects" else 1) for name, x in tables.items())
    return int(np.clip(_STREAMED_BYTES // max(1, rows * each), 1, _MOST_STREAMED_STEPS))


def _sampled(
    trainer: Trainer, state: TrainState, layout: Layout, chunk: Arrays, step: int
) -> tuple[tuple[Layout], Arrays, list[dict[str, float]]]:
    """Turn a chunk of one step's images into one of their weighted samples, already scaled."""
    assert trainer.sampler is not None
    rows = {name: x[:, 0] for name, x in chunk.items()}
    model, place = trainer.model_with(state.params), (trainer.place[0], step)
    model = replace(model, network=model.module.for_training())
    images = _batch(layout, rows, {}, terms_of(model.metadata.scalings))
    batch, counts = trainer.sampler(model, images, trainer.feed.part_of(step), place)
    layout = Layout(tuple(sorted(batch)), layout.items, max(layout.steps, batch["tokens"].shape[1]))
    return (layout,), {name: x[:, None] for name, x in batch.items()}, [counts]


class Dispatcher:
    """Runs the steps of these trainers, or of some of them, in every epoch.

    It has room for `seeds` trainers, however many are left, and so it compiles only once.
    """

    def __init__(self, trainers: Sequence[Trainer], seeds: int | None = None) -> None:
        config, feed = trainers[0].model.config.train, trainers[0].feed
        self.seeds = seeds or len(trainers)
        self._tables = tables_of(part for one in trainers for part in one.feed.stored)
        if config.self_critical and (config.resident or (config.steps_per_dispatch or 1) > 1):
            warn(
                "self-critical training scores each step's samples on the host, so it ignores "
                "train.resident and train.steps_per_dispatch."
            )
        self.resident = not config.self_critical and _is_resident(config.resident, self._tables)
        self._on_device: dict[str, Array] = {}
        if self.resident:
            self._on_device = {name: devices.upload(x) for name, x in self._tables.items()}
            usual = RESIDENT_STEPS
        elif devices.on_cpu():  # there, a step outlasts its dispatch a hundred times
            usual = 1
        else:
            rows = self.seeds * math.ceil(config.batch_size / jax.process_count())
            usual = streamed_steps(feed, rows, self._tables)
        self.steps = (
            1 if config.self_critical else min(config.steps_per_dispatch or usual, len(feed))
        )

    def _chunks(
        self, trainers: Sequence[Trainer], starts: range
    ) -> tuple[np.ndarray, Generator[tuple[Any, list[dict[str, float]]], None, None]]:
        """Every step's layout, and each chunk on the device with each trainer's counts."""
        epoch, _ = trainers[0].place
        plans = [one.feed.chunks(epoch, self._tables) for one in trainers]
        streamed = {} if self.resident else self._tables

        def build(number: int) -> Arrays:
            # The last chunk is filled up with steps that are not run.
            steps = np.minimum(starts[number] + np.arange(self.steps), starts.stop - 1)
            chunk = stacked([locate(steps) for _, locate in plans], self.seeds, axis=1)
            return chunk | {name: table[chunk[name]] for name, table in streamed.items()}

        def to_device(start: int, chunk: Arrays) -> tuple[Any, list[dict[str, float]]]:
            if trainers[0].sampler:  # which needs the chunk on the host
                return chunk, []
            weights = chunk["weights"] if self.seeds > 1 else chunk["weights"][:, None]
            real = weights[:, : len(trainers), : starts.stop - start] != 0
            tokens = [int(np.count_nonzero(real[:, seed])) for seed in range(len(trainers))]
            return devices.shard(chunk), [{"tokens": own} for own in tokens]

        # Loading TensorFlow takes seconds, which only long chunks of features repay.
        is_plain = self.resident or self.steps == 1
        stream = open_stream(
            "plain" if is_plain else trainers[0].model.config.train.loader,
            {name: table.dtype for name, table in streamed.items()},
        )
        return plans[0][0], prefetched(map(to_device, starts, stream(build, len(starts))))

    def __call__(
        self, trainers: Sequence[Trainer], state: TrainState
    ) -> Generator[Update, None, None]:
        """Run the rest of the epoch, and yield after each dispatch."""
        (_, first), model, feed = trainers[0].place, trainers[0].model, trainers[0].feed
        program = partial(make_steps, model.module, for_step(model.config.train), self.seeds > 1)
        starts = range(first, len(feed), self.steps)
        places, chunks = self._chunks(trainers, starts)
        places = np.pad(places, (0, self.steps))
        seeds = stacked([np.uint32(one.model.config.seed) for one in trainers], self.seeds)
        terms = stacked([terms_of(one.model.metadata.scalings) for one in trainers], self.seeds)
        rates = stacked([np.pad(x.learning_rates(), (0, self.steps)) for x in trainers], self.seeds)
        previous, base = None, model.base and model.base.params
        with closing(chunks):
            for start, (chunk, counts) in zip(starts, chunks, strict=True):
                count, own = min(self.steps, len(feed) - start), slice(start, start + self.steps)
                layouts, chosen, scaling = feed.layouts, places[own], terms
                if self.steps == 1:  # its layout is known, so its program needs no other
                    layouts, chosen = (layouts[places[start]],), np.zeros(1, np.int32)
                if trainers[0].sampler:
                    layouts, chunk, counts = _sampled(trainers[0], state, layouts[0], chunk, start)
                    scaling = {}
                schedule = Schedule(
                    np.int32(count), chosen, seeds, rates[..., own], scaling, self._on_device, base
                )
                state = program(layouts)(state, schedule, chunk)
                # With one dispatch queued the device is never idle, few chunks wait in memory, and
                # a signal is soon heard. The state itself is donated to the next dispatch.
                jax.block_until_ready(previous)
                previous = jax.numpy.copy(state.step)
                yield Update(state, count, counts)
