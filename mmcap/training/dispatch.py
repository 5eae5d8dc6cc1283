"""Many training steps in one dispatch, with the features on the device or streamed to it.

A step of these models takes an accelerator less time than Python needs to start it. So the host
prepares a chunk of steps at once, in which features are row numbers, and one program runs them all.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mmcap.base import devices, hosts
from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError
from mmcap.config.effects import for_step
from mmcap.config.keys import TrainConfig
from mmcap.data.batches import ARRAYS, Arrays, reciprocal
from mmcap.data.feed import Feed, Layout
from mmcap.data.stream import open_stream, prefetched
from mmcap.data.tables import Table, tables_of
from mmcap.data.task import FEATURES
from mmcap.models.base import Captioner
from mmcap.training.step import Settings, TrainState, make_update
from mmcap.training.trainer import Trainer, Update, keep_one_queued, stacked

RESIDENT_STEPS = 50
_MOST_STREAMED_STEPS, _STREAMED_BYTES = 16, 32 << 20  # of one chunk
_SHARE_OF_MEMORY = 0.5  # of what is free on the device. The model needs the rest.


class Schedule(NamedTuple):
    """What a chunk's steps need beside their rows. Several seeds add a first axis to three."""

    steps: np.int32  # the steps to run, of those that the chunk has room for
    layouts: Int[np.ndarray, " steps"]  # each step's place among the layouts
    seed: Any
    learning_rates: Float[np.ndarray, "*seeds steps"]
    factor: Any  # by which the features are multiplied
    tables: Mapping[str, Array]  # the resident features, if any


def _batch(layout: Layout, rows: Arrays, tables: Mapping[str, Array], factor: Array) -> Any:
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
        array = array.astype(dtype)
        batch[name] = array * factor if name in FEATURES else array
    return batch


@cache
def make_steps(
    model: Captioner, config: TrainConfig, several_seeds: bool, layouts: tuple[Layout, ...]
) -> Callable[[TrainState, Schedule, Arrays], TrainState]:
    """The program that runs a chunk, whose arrays have the axes (rows, [seeds,] steps, ...).

    It has a branch for each layout, since consecutive steps differ in their shape.
    """
    update = make_update(model, config)

    def run(state: TrainState, schedule: Schedule, chunk: Arrays) -> TrainState:
        def one(layout: Layout, state: TrainState, settings: Any, factor: Any, rows: Any) -> Any:
            return update(state, settings, _batch(layout, rows, schedule.tables, factor))

        branches: list[Any] = [partial(one, layout) for layout in layouts]
        if several_seeds:
            branches = [jax.vmap(branch, (0, 0, 0, 1)) for branch in branches]

        def step(number: Array, state: TrainState) -> TrainState:
            def take(array: Any, axis: int) -> Any:
                return jax.lax.dynamic_index_in_dim(array, number, axis, keepdims=False)

            rows = {name: take(x, 2 if several_seeds else 1) for name, x in chunk.items()}
            settings = Settings(schedule.seed, take(schedule.learning_rates, -1))
            layout = take(schedule.layouts, 0)
            return jax.lax.switch(layout, branches, state, settings, schedule.factor, rows)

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


class Dispatcher:
    """Runs the chunks of these trainers, or of some of them, in one program."""

    def __init__(self, trainers: Sequence[Trainer], seeds: int) -> None:
        config, self._seeds = trainers[0].run.config.train, seeds
        self._tables = tables_of(part for one in trainers for part in one.feed.stored)
        self.resident = _is_resident(config.resident, self._tables)
        self._on_device: dict[str, Array] = {}
        if self.resident:
            self._on_device = {name: devices.upload(x) for name, x in self._tables.items()}
        rows = seeds * math.ceil(config.batch_size / jax.process_count())
        usual = streamed_steps(trainers[0].feed, rows, self._tables)
        self.steps = config.steps_per_dispatch or (RESIDENT_STEPS if self.resident else usual)
        self.steps = min(self.steps, len(trainers[0].feed))

    def _chunks(
        self, trainers: Sequence[Trainer], starts: range
    ) -> tuple[np.ndarray, Generator[tuple[Any, list[int]], None, None]]:
        """Every step's layout, and each chunk on the device with each trainer's tokens in it."""
        epoch, _ = trainers[0].place
        plans = [one.feed.chunks(epoch, self._tables) for one in trainers]
        streamed = {} if self.resident else self._tables

        def build(number: int) -> Arrays:
            # The last chunk is filled up with steps that are not run.
            steps = np.minimum(starts[number] + np.arange(self.steps), starts.stop - 1)
            chunk = stacked([locate(steps) for _, locate in plans], self._seeds, axis=1)
            return chunk | {name: table[chunk[name]] for name, table in streamed.items()}

        def to_device(start: int, chunk: Arrays) -> tuple[Any, list[int]]:
            weights = chunk["weights"] if self._seeds > 1 else chunk["weights"][:, None]
            real = weights[:, : len(trainers), : starts.stop - start] != 0
            tokens = [int(np.count_nonzero(real[:, seed])) for seed in range(len(trainers))]
            return devices.shard(chunk), tokens

        stream = open_stream(
            "plain" if self.resident else trainers[0].run.config.train.loader,
            {name: table.dtype for name, table in streamed.items()},
        )
        return plans[0][0], prefetched(map(to_device, starts, stream(build, len(starts))))

    def __call__(
        self, trainers: Sequence[Trainer], state: TrainState
    ) -> Generator[Update, None, None]:
        """Run the rest of the epoch, and yield after each dispatch."""
        (_, first), run, feed = trainers[0].place, trainers[0].run, trainers[0].feed
        update = make_steps(run.model, for_step(run.config.train), self._seeds > 1, feed.layouts)
        starts = range(first, len(feed), self.steps)
        layouts, chunks = self._chunks(trainers, starts)
        layouts = np.pad(layouts, (0, self.steps))
        seeds = stacked([np.uint32(one.run.config.seed) for one in trainers], self._seeds)
        factors = stacked([reciprocal(one.run.metadata.scale) for one in trainers], self._seeds)
        rates = [np.pad(one.learning_rates(), (0, self.steps)) for one in trainers]
        learning_rates, previous = stacked(rates, self._seeds), None
        with closing(chunks):
            for start, (chunk, tokens) in zip(starts, chunks, strict=True):
                count, own = min(self.steps, len(feed) - start), slice(start, start + self.steps)
                schedule = Schedule(
                    np.int32(count),
                    layouts[own],
                    seeds,
                    learning_rates[..., own],
                    factors,
                    self._on_device,
                )
                state = update(state, schedule, chunk)
                previous = keep_one_queued(previous, state)
                yield Update(state, count, [{"tokens": own_tokens} for own_tokens in tokens])


def dispatcher_for(trainers: Sequence[Trainer], seeds: int) -> Dispatcher | None:
    """None if each step is to be dispatched alone, on a batch that the host has built.

    That is the default on a CPU, where a step outlasts its dispatch a hundred times, and where
    resident features would be a second copy in the same memory.
    """
    config = trainers[0].run.config.train
    asked = config.resident or (config.steps_per_dispatch or 1) > 1
    if config.self_critical:
        if asked:
            warn(
                "self-critical training scores each step's samples on the host, so it ignores "
                "train.resident and train.steps_per_dispatch."
            )
        return None
    return Dispatcher(trainers, seeds) if asked or not devices.on_cpu() else None
