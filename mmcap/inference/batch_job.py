"""Writing the rows of a long job as they come, so that the same command resumes it after a kill.

A hidden file beside the output records the job, and how much of the output is complete.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import jax
import numpy as np
from filelock import FileLock, Timeout

from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate
from mmcap.base.stored import read_versioned, write_versioned
from mmcap.ingest.results import as_delimited
from mmcap.runs.run import Trained

T = TypeVar("T")
Row = dict[str, Any]

VERSION, _KIND = 1, "batch job"
SUFFIXES = (".jsonl", ".csv")


@dataclass(frozen=True)
class _Progress:
    job: str  # a digest of the inputs, the weights and the options
    rows: int = 0
    failed: int = 0
    size: int = 0  # of those rows, in bytes
    checksum: int = 0
    finished: bool = False


def job_digest(models: Sequence[Trained], options: dict[str, Any], inputs: Iterable[object]) -> str:
    """Options that are None, and the batch size, do not count."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves([model.params for model in models]):
        digest.update(np.asarray(leaf).tobytes())
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    given.pop("batch_size", None)
    digest.update(json.dumps(given, sort_keys=True, default=str).encode())
    for one in inputs:
        digest.update(json.dumps(str(one)).encode())
    return digest.hexdigest()[:32]


def _checksum(file: IO[bytes], size: int) -> int | None:
    """Of the file's first bytes, or None if it has fewer."""
    total = 0
    while size > 0:
        if not (block := file.read(min(size, 1 << 20))):
            return None
        total, size = zlib.crc32(block, total), size - len(block)
    return total


class BatchJob:
    def __init__(self, out: Path, columns: Sequence[str], overwrite: bool) -> None:
        if out.suffix.lower() not in SUFFIXES:
            raise MmcapError(f"--out must end in {' or '.join(SUFFIXES)}, unlike {out}.")
        self._out, self._columns, self._overwrite = out, columns, overwrite
        self._record = out.with_name(f".{out.name}.progress.json")
        if out.is_dir() or (out.exists() and not overwrite and not self._record.exists()):
            raise MmcapError(f"{out} exists. Choose another name, or pass --overwrite.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._out.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._record.with_suffix(".lock")).acquire(blocking=False)
        except Timeout as error:
            raise MmcapError(f"another process is writing {self._out}. Wait for it.") from error
        with held:
            yield

    def _start(self, job: str) -> _Progress:
        """How far this job has come. Anything else in the output needs `overwrite`."""
        if not self._out.exists():
            return _Progress(job)
        fault = "exists"
        if self._record.exists():
            done = validate(_Progress, read_versioned(self._record, _KIND, VERSION), self._record)
            with self._out.open("rb") as file:
                intact = _checksum(file, done.size) == done.checksum
                intact = intact and not (done.finished and file.read(1))
            if done.job != job:
                fault = "was begun with other inputs, weights or options"
            elif not intact:
                fault = "has changed since it was written"
            elif not (done.finished and self._overwrite):
                return done
        if not self._overwrite:
            raise MmcapError(f"{self._out} {fault}. Choose another name, or pass --overwrite.")
        return _Progress(job)

    def _encode(self, rows: Sequence[Row], first: bool) -> bytes:
        if self._out.suffix.lower() == ".jsonl":
            return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(
                errors="backslashreplace"
            )
        table = [{name: row.get(name) for name in self._columns} for row in rows]
        heading, _, body = as_delimited(table, ".csv").partition("\n")
        return (f"{heading}\n{body}" if first else body).encode(errors="backslashreplace")

    def _save(self, progress: _Progress) -> None:
        write_versioned(self._record, _KIND, VERSION, asdict(progress))

    def run(
        self, job: str, inputs: Iterable[T], work: Callable[[int, list[T]], list[Row]], chunk: int
    ) -> dict[str, Any]:
        """Write a row for each input, `chunk` at a time. Count the rows and the failures.

        `work` gets the number of earlier inputs, and a chunk.
        """
        with self._locked():
            done = self._start(job)
            if done.rows:
                note(f"{self._out} already has {done.rows:,} rows")
            waiting = islice(inputs, done.rows, None)
            chunks = iter(lambda: list(islice(waiting, chunk)), [])
            worked = map(work, count(done.rows, chunk), chunks)
            # The first chunk finds any fault in the options, before an old output is touched.
            first = list(islice(worked, 1))
            self._save(done)
            with self._out.open("ab") as file:
                file.truncate(done.size)  # a kill can leave part of a chunk
                for rows in chain(first, worked):
                    file.write(content := self._encode(rows, first=done.rows == 0))
                    file.flush()
                    os.fsync(file.fileno())
                    done = _Progress(
                        job,
                        rows=done.rows + len(rows),
                        failed=done.failed + sum("error" in row for row in rows),
                        size=done.size + len(content),
                        checksum=zlib.crc32(content, done.checksum),
                    )
                    self._save(done)
            self._save(replace(done, finished=True))
        return {"out": str(self._out), "rows": done.rows, "failed": done.failed}
