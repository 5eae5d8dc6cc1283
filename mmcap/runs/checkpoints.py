"""Checkpoints, through Orbax. They hold host arrays, so they load on any number of devices."""

import asyncio
import json
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from mmcap.distributed import hosts
from mmcap.io.console import quiet_logger, warn
from mmcap.io.errors import MmcapError
from mmcap.io.files import read_utf8_json
from mmcap.io.validation import validate
from mmcap.runs.metadata import History, Progress, best_epoch, check_history

# Orbax's handler of NumPy arrays, changed so that a failure leaves no work in flight.
#
# Orbax reads and writes all arrays at once on an event loop, and closes the loop when the first one
# fails. The others then finish on a closed loop, and each prints a traceback.

with quiet_logger("absl"):  # Orbax logs as it is imported, which would configure the root logger
    import orbax.checkpoint as ocp


async def _all_or_first_error(jobs: Iterable[Awaitable[Sequence[Any]]]) -> list[Any]:
    """Wait for every job, and only then raise an error. Each job gives a list of one result."""
    results: list[Any] = []
    for result in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results += result
    return results


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        describe = super().metadata
        return await _all_or_first_error(describe([info]) for info in infos)

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        read, pairs = super().deserialize, zip(infos, args or [None] * len(infos), strict=True)
        return await _all_or_first_error(read([info], arg and [arg]) for info, arg in pairs)

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        futures, errors = [], []
        for value, info, arg in zip(values, infos, args or [None] * len(infos), strict=True):
            futures += await super().serialize([value], [info], arg and [arg])
        for future in futures:
            try:
                future.result()
            except Exception as error:  # TensorStore raises several kinds
                errors.append(error)
        if errors:
            raise errors[0]
        return []


def array_handler(multiprocessing_options: Any) -> Any:
    """A checkpoint handler for a tree of NumPy arrays."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _PatientHandler()), (np.number, ocp.type_handlers.ScalarHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=multiprocessing_options, type_handler_registry=registry
    )


T = TypeVar("T")

_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|File too large")


@dataclass(frozen=True)
class Saved:
    step: int
    progress: Progress
    params: Any
    optimizer_leaves: list[Any]


class _Damaged(MmcapError):
    pass


class _Keep:
    """An Orbax preservation policy.

    It keeps the two latest checkpoints, the best epoch as each of them knows it, and the last
    epochs. Until the first epoch ends, it also keeps the weights that the run started from.
    """

    def __init__(self, history: History, epochs: int) -> None:
        self._steps = {line["step"] for line in history[-epochs:]}
        for lines in (history, history[:-1]):
            self._steps.add(best_epoch(lines)["step"] if lines else 0)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*self._steps, *sorted(checkpoint.step for checkpoint in checkpoints)[-2:]}
        return [checkpoint.step in kept for checkpoint in checkpoints]


def _alone() -> Any:
    """Options that keep Orbax from waiting for other hosts."""
    host = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})


def _checksum(item: Any) -> int:
    """TensorStore does not notice a changed byte in an array."""
    total = 0
    for leaf in jax.tree.leaves(item):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return total


def _progress_checksum(progress: Progress) -> int:
    """Version 1 has no tallies, so they count only where there are any."""
    part = progress.part and {key: x for key, x in asdict(progress.part).items() if x != {}}
    return zlib.crc32(json.dumps([progress.history, part], sort_keys=True).encode())


class Checkpoints:
    """The checkpoints in one folder, each named by the number of train steps before it."""

    def __init__(self, folder: Path, keep_epochs: int = 1) -> None:
        self._folder, self.keep_epochs = folder.resolve(), keep_epochs
        self._damaged: set[int] = set()

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            with quiet_logger("absl"):
                yield
        except _Damaged:
            raise
        except Exception as error:  # Orbax and TensorStore raise all kinds, Exception included
            raise _Damaged(
                f"the checkpoint {self._folder / str(step)} is damaged ({str(error)[:150]})"
            ) from error

    def _progress(self, step: int) -> Progress:
        with self._reading(step):
            folder = self._folder / str(step) / "progress"
            progress = validate(Progress, read_utf8_json(folder / "metadata"), "it")
            check_history(progress.history, "its history")
            if progress.checksums.get("progress") not in (None, _progress_checksum(progress)):
                raise ValueError("its history has changed")
            return progress

    def _arrays(self, step: int, item: str) -> Any:
        expected = self._progress(step).checksums.get(item)
        with self._reading(step):
            # The handler is named here, so that nothing in the folder can choose one.
            with ocp.Checkpointer(
                array_handler(_alone()), multiprocessing_options=_alone()
            ) as reader:
                arrays = reader.restore(self._folder / str(step) / item)
            if expected not in (None, _checksum(arrays)):
                raise ValueError(f"the checksum of its {item} is wrong")
            return arrays

    def steps(self) -> list[int]:
        """Orbax gives a checkpoint its bare number as a name only once it is whole."""
        return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]

    def _latest(self, read: Callable[[int], T]) -> T | None:
        """Read from the latest checkpoint that allows it, saying which were passed over."""
        faults: dict[int, _Damaged] = {}
        for step in sorted(set(self.steps()) - self._damaged, reverse=True):
            try:
                result = read(step)
            except _Damaged as error:
                faults[step] = error
                continue
            for fault in faults.values():
                warn(f"{fault}. Falling back to the checkpoint of step {step}.")
            self._damaged.update(faults)
            return result
        if faults:
            raise MmcapError(
                f"{faults[max(faults)]}, and no other can stand in. Restore it from a copy, or "
                "train a new run."
            )
        return None

    def history(self) -> History:
        """The finished epochs up to the latest checkpoint."""
        return self._latest(lambda step: self._progress(step).history) or []

    def params(self, step: int) -> Any:
        return self._arrays(step, "params")

    def best_params(self) -> Any:
        """The parameters after the best epoch, or None before the first has ended."""

        def read(step: int) -> Any:
            history = self._progress(step).history
            return self.params(best_epoch(history)["step"]) if history else None

        return self._latest(read)

    def resume(self) -> Saved | None:
        """The latest whole checkpoint. Later ones, which are damaged, are moved aside."""

        def read(step: int) -> Saved:
            leaves = self._arrays(step, "optimizer")["leaves"]
            return Saved(step, self._progress(step), self.params(step), leaves)

        self._damaged.clear()
        latest = self._latest(read)
        step = latest.step if latest else -1
        if (newest := hosts.largest(step)) != step:
            raise MmcapError(
                f"this host cannot read the checkpoint of step {newest} in {self._folder}, which "
                "another host resumes from. Give all hosts the same folder or URL."
            )
        hosts.on_lead(self._move_damaged)
        self._damaged.clear()
        return latest

    def _move_damaged(self) -> None:
        for step in self._damaged:
            names = (self._folder / f"damaged-{step}-{n}" for n in count(1))
            (self._folder / str(step)).rename(next(name for name in names if not name.exists()))

    @quiet_logger("absl")
    def save(self, step: int, params: Any, optimizer: Any, progress: Progress) -> None:
        """The checkpoint appears whole or not at all."""
        # As a flat list, so that the format does not depend on how optax nests its state.
        params, optimizer = jax.tree.map(
            np.asarray, (params, {"leaves": jax.tree.leaves(optimizer)})
        )
        checksums = {
            "params": _checksum(params),
            "optimizer": _checksum(optimizer),
            "progress": _progress_checksum(progress),
        }
        items = ocp.args.Composite(
            params=ocp.args.PyTreeSave(params),
            optimizer=ocp.args.PyTreeSave(optimizer),
            progress=ocp.args.JsonSave(asdict(progress) | {"checksums": checksums}),
        )
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=False,
            preservation_policy=_Keep(progress.history, self.keep_epochs),
            cleanup_tmp_directories=True,
            multiprocessing_options=_alone(),
            create=False,
        )
        handlers = ocp.DefaultCheckpointHandlerRegistry()
        for name in ("params", "optimizer"):
            handlers.add(name, ocp.args.PyTreeSave, array_handler(_alone()))
        as_json = ocp.JsonCheckpointHandler(multiprocessing_options=_alone())
        handlers.add("progress", ocp.args.JsonSave, as_json)
        try:
            self._folder.mkdir(exist_ok=True)
            with ocp.CheckpointManager(
                self._folder, options=options, handler_registry=handlers
            ) as manager:
                manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            full = _FULL_DISK.search(str(error))  # TensorStore buries it in a long message
            raise MmcapError(
                f"cannot save a checkpoint in {self._folder}: {full[0] if full else error!s:.300}. "
                "The earlier ones are whole, and the same command resumes from them."
            ) from error
