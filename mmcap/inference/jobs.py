"""Long jobs that the same command resumes after a kill.

A job stores its results in parts. Each result lies under a stamp, which changes when its input
does. The outputs are made from the parts, so a rerun computes only what is new, changed or failed.
"""

import csv
import hashlib
import json
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

import jax
import numpy as np
from filelock import FileLock

from mmcap.config.decoding import DecodeOptions
from mmcap.data.containers import reading
from mmcap.data.rows import Item
from mmcap.data.scaling import Scaling
from mmcap.distributed.hosts import Shard
from mmcap.ingest.results import as_delimited
from mmcap.io.console import note, progress_bar
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import read_versioned
from mmcap.io.validation import validate
from mmcap.io.writing import NOTHING, locked, snapshot, staged, write_versioned

if TYPE_CHECKING:
    from mmcap.inference.model import Model

T = TypeVar("T")
Row = dict[str, Any]

VERSION, _KIND = 2, "batch job"
RECORD = "job.json"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ADVICE = "Choose another name, or pass --overwrite."
_OTHER_JOB = f"was begun with other inputs, weights or options. {_ADVICE}"
_CHANGED = f"has changed since it was written. {_ADVICE}"
_WHOLE = Shard()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def search_digest(model: "Model", options: DecodeOptions) -> str:
    """A digest of a model and of the resolved options that it decodes with."""
    weights, words = hashlib.sha256(), []
    for one in [x for member in model.members for x in (member, member.source) if x is not None]:
        image = one.metadata.scalings.get("image", Scaling())
        words.append((one.vocabulary.tokens, image.scale))
        weights.update(np.array(image.centre).tobytes())
        if one.metadata.base is not None:
            weights.update(f"{one.metadata.base.digest} {one.config.model}".encode())
        for leaf in jax.tree.leaves(one.weights):
            weights.update(np.asarray(leaf).tobytes())
    search = (options.signature, options.length_penalty, options.n_best, options.attention)
    return digest(weights.hexdigest(), words, search)


@dataclass(frozen=True)
class _Record:
    settings: str  # a digest of all that the results depend on, besides their own inputs
    written: tuple[str, ...] = ()  # the SHA-256 of the output, before and after it was last written
    finished: bool = False


@dataclass(frozen=True)
class _RecordOfVersion1:
    size: int  # of the output's complete rows, in bytes
    checksum: int
    finished: bool


def _read_record(schema: type[T], path: Path) -> T:
    try:
        return validate(schema, read_versioned(path, _KIND, VERSION), path)
    except MmcapError as error:
        raise MmcapError(f"cannot resume the job: {error} --overwrite begins it again.") from error


def _read_part(path: Path) -> Item:
    with reading(path, "a part of a job"), np.load(path) as archive:
        return dict(archive)


class Job:
    """The results so far of the job that writes `out`. Several shards can share its `folder`.

    A result has a vector as "image", or other arrays that are equally long, or both.
    """

    def __init__(self, folder: Path, out: Path, shard: Shard = _WHOLE) -> None:
        self.folder, self.out, self._shard = folder, out, shard
        self.places: dict[str, tuple[Path, int]] = {}  # the part and the row of each result
        self.failed: dict[str, str] = {}  # causes
        self._read = lru_cache(4)(_read_part)

    def own_lock(self) -> AbstractContextManager[None]:
        """Keep out a second process that has the same work."""
        home = self.folder.parent
        home = home / f".shard-{self._shard}" if self._shard.count > 1 else home
        home.mkdir(parents=True, exist_ok=True)
        return locked(home, f"another process is writing {self.out}. Wait for it.")

    def shared_lock(self) -> FileLock:
        """Shards take turns at beginning the job and at writing its outputs."""
        return FileLock(self.folder.parent / ".shared.lock")

    def save(self, record: _Record | str) -> None:
        self.record = _Record(record) if isinstance(record, str) else record
        write_versioned(self.folder / RECORD, _KIND, VERSION, asdict(self.record))

    def begin(self, settings: str, overwrite: bool) -> None:
        """Take up the stored results. Those of other settings are dropped, with `overwrite`."""
        path, record = self.folder / RECORD, None
        if path.exists():
            with suppress(MmcapError) if overwrite else nullcontext():
                record = _read_record(_Record, path)
        if record and record.settings != settings and not overwrite:
            raise MmcapError(f"{self.out} {_OTHER_JOB}")
        if not record or record.settings != settings or (record.finished and overwrite):
            path.unlink(missing_ok=True)
            for stale in [*self.folder.glob("*.npz"), *self.folder.glob("*.json")]:
                stale.unlink()
            record = _Record(settings)
        self.save(record)
        self.read_parts()

    def read_parts(self) -> None:
        for path in sorted(self.folder.glob("*.npz")):
            with suppress(MmcapError, KeyError):  # a damaged part's work is done again
                self._index(path, self._read(path))

    def _index(self, path: Path, part: Item) -> None:
        self.places.update((x, (path, row)) for row, x in enumerate(part["stamps"].tolist()))
        self.failed.update(np.asarray(part.get("failed", ())).tolist())

    def __getitem__(self, stamp: str) -> Item:
        path, row = self.places[stamp]
        part = self._read(path)
        rows = slice(part["counts"][:row].sum(), part["counts"][: row + 1].sum())
        names = part.keys() - {"stamps", "counts", "failed"}
        return {k: part[k][slice(row, row + 1) if k == "image" else rows] for k in sorted(names)}

    def store(self, results: dict[str, Item | MmcapError]) -> None:
        failed = [(k, str(x)) for k, x in results.items() if isinstance(x, MmcapError)]
        items = {k: x for k, x in results.items() if not isinstance(x, MmcapError)}
        part = {"stamps": np.array(list(items)), "counts": np.zeros(len(items), int)}
        for name in next(iter(items.values()), ()):
            arrays = [item[name] for item in items.values()]
            part[name] = np.stack(arrays) if name == "image" else np.concatenate(arrays)
            if name != "image":
                part["counts"] = np.array(list(map(len, arrays)))
        part["failed"] = np.array(failed)
        with staged(path := self.folder / f"{uuid4().hex}.npz") as new, new.open("wb") as file:
            np.savez(file, allow_pickle=False, **part)
        self._index(path, part)

    def run(
        self,
        stamps: Sequence[str],
        work: Callable[[list[int]], Iterable[Item | MmcapError]],
        part_size: int,
        after_part: Callable[[], None] = lambda: None,
    ) -> None:
        """Compute the results that are lacking. `work` gets their indices among the stamps."""
        lacking = [row for row, stamp in enumerate(stamps) if stamp not in self.places]
        if done := len(stamps) - len(lacking):
            note(f"{self.out} already has {done:,} rows of {len(stamps):,}")
        if not lacking:
            return
        results, start = {}, time.perf_counter()
        with progress_bar() as bar:
            task = bar.add_task(self.out.name, total=len(stamps), completed=done, rate="")
            try:
                for count, (row, result) in enumerate(zip(lacking, work(lacking), strict=True), 1):
                    results[stamps[row]] = result
                    rate = count / (time.perf_counter() - start)
                    bar.update(task, advance=1, rate=f"{rate:.1f}/s")
                    if len(results) == part_size:
                        self.store(results)
                        results = {}
                        after_part()
            finally:
                if results:
                    self.store(results)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _as_item(row: Row) -> Item | MmcapError:
    if "error" in row:
        return MmcapError(row["error"])
    return {"json": np.frombuffer(json.dumps(row).encode(), np.uint8)}


@dataclass(frozen=True)
class Rows:
    """What a job writes: a row for each stamp.

    `head` gives the cells that name the input at an index, and `work` the other cells for some
    indices, with an "error" where it fails. `text` is the column with the model's output.
    """

    stamps: Sequence[str]
    head: Callable[[int], Row]
    work: Callable[[list[int]], list[Row]]
    columns: Sequence[str]
    text: str
    changed: Callable[[int], int] = lambda index: 0  # the time of an input's last change


class TableJob(Job):
    """A job whose output is one file of rows, in the format that its suffix names."""

    def __init__(self, out: Path, overwrite: bool) -> None:
        super().__init__(out.with_name(f".{out.name}.job") / "results", out)
        self._suffix, self._overwrite = out.suffix.lower(), overwrite
        self._version_1 = out.with_name(f".{out.name}.progress.json")
        self._before = NOTHING  # the output that may be replaced, and its SHA-256 if there is one
        self._written: tuple[str, ...] = ()
        if self._suffix not in SUFFIXES:
            raise MmcapError(f"--out must end in one of {some(SUFFIXES)}, unlike {out}.")
        known = (self.folder / RECORD).exists() or self._version_1.exists()
        if out.is_dir() or (out.exists() and not (overwrite or known)):
            raise MmcapError(f"{out} exists. {_ADVICE}")

    def stored(self, stamp: str) -> Row:
        return dict(json.loads(self[stamp]["json"].tobytes()))

    def rows(self, rows: Rows) -> Iterator[Row]:
        """The rows that are done or have failed."""
        for index, stamp in enumerate(rows.stamps):
            if stamp in self.places:
                yield self.stored(stamp)
            elif stamp in self.failed:
                yield rows.head(index) | {"error": self.failed[stamp]}

    def _text(self, rows: Rows) -> Iterator[str]:
        found = self.rows(rows)
        if self._suffix in _DELIMITERS:
            yield _DELIMITERS[self._suffix].join(rows.columns) + "\n"
            while table := [{k: row.get(k) for k in rows.columns} for row in islice(found, 1024)]:
                yield as_delimited(table, self._suffix).partition("\n")[2]
            return
        lines = (json.dumps(row, ensure_ascii=False) for row in found)
        if self._suffix == ".json":
            yield "[" + next(lines, "")
            yield from (f",\n{line}" for line in lines)
            yield "]\n"
        else:
            yield from (f"{line}\n" for line in lines)

    def _write(self, rows: Rows, finished: bool) -> None:
        """The record names the new file before it appears, so it is known even after a kill."""
        with staged(self.out, replacing=self._before) as new:
            with new.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(self._text(rows))
            written = (*self._written, _file_digest(new))
            self.save(_Record(self.record.settings, written))
        self._before, self._written = snapshot(self.out), written[-1:]
        self.save(replace(self.record, written=self._written, finished=finished))
        self._version_1.unlink(missing_ok=True)

    def _rows_of_version_1(self, rows: Rows) -> dict[int, Row]:
        """The rows to keep of an output that was appended to, and whose search was not recorded.

        Some rows are computed again, to see that they came from the search that is now asked for.
        """
        record, content = _read_record(_RecordOfVersion1, self._version_1), self.out.read_bytes()
        done = content if record.finished else content[: record.size]
        if not done or zlib.crc32(done) != record.checksum:
            raise MmcapError(f"{self.out} {_CHANGED}")
        lines = StringIO(done.decode(), newline="\n")
        found = (
            map(_typed, csv.DictReader(lines)) if self._suffix == ".csv" else map(json.loads, lines)
        )
        kept, written = {}, self._version_1.stat().st_mtime_ns
        for index, row in zip(range(len(rows.stamps)), found, strict=False):
            is_current = rows.head(index).items() <= row.items() and rows.changed(index) <= written
            if is_current and "error" not in row:
                kept[index] = row
        sample = list(kept)[:: max(1, len(kept) // 32)]
        texts = [kept[index][rows.text] for index in sample]
        if not sample or [row.get(rows.text) for row in rows.work(sample)] != texts:
            raise MmcapError(f"{self.out} {_OTHER_JOB}")
        return kept

    def write(
        self, settings: str, rows: Rows, chunk: int, check: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """Bring the output up to date, `chunk` rows at a time. Count the rows and the failures.

        `check` may refuse to go on, once the stored results are known.
        """

        def work(lacking: list[int]) -> Iterator[Item | MmcapError]:
            for start in range(0, len(lacking), chunk):
                own = lacking[start : start + chunk]
                for index, row in zip(own, rows.work(own), strict=True):
                    yield _as_item(rows.head(index) | row)

        shown = 0

        def write_if_grown() -> None:
            nonlocal shown
            if len(self.places) >= 1.25 * shown:  # so that all writing costs at most five outputs
                self._write(rows, finished=False)
                shown = len(self.places)

        with self.own_lock():
            self._before = snapshot(self.out)
            self._written = (_file_digest(self.out),) if self._before else ()
            guarded = bool(self._before) and not self._overwrite
            is_version_1 = guarded and self._version_1.exists()
            kept = self._rows_of_version_1(rows) if is_version_1 else {}
            self.begin(settings, overwrite=not guarded)
            if kept:
                self.store({rows.stamps[index]: _as_item(row) for index, row in kept.items()})
            elif guarded and not set(self._written) & set(self.record.written):
                raise MmcapError(f"{self.out} {_CHANGED}")
            if guarded:
                check()
            self.run(rows.stamps, work, chunk, write_if_grown)
            self._write(rows, finished=True)
        failed = sum(stamp not in self.places for stamp in rows.stamps)
        return {"out": str(self.out), "rows": len(rows.stamps), "failed": failed}


def _typed(cells: dict[str, str]) -> Row:
    """A row of a CSV as it was before writing, when text like a formula gained an apostrophe."""
    numbers = ("line", "mean_logprob", "siglip_cosine")
    if cells.pop("error") or any(cell.startswith("'") for cell in cells.values()):
        return {"error": "to be done again"}
    return {k: json.loads(x or "null") if k in numbers else x for k, x in cells.items()}
