"""Writing a prepared data set, a few rows at a time."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from mmcap.data import store
from mmcap.ingest.records import Record
from mmcap.io.writing import write_versioned


class _Appender:
    """A `.npy` file that grows. NumPy pads a header so that its row count can be rewritten."""

    def __init__(self, file: IO[bytes], first: np.ndarray) -> None:
        self._file, self._dtype, self._shape = file, first.dtype, [0, *first.shape[1:]]
        self._write_header()

    def _write_header(self) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(self._shape)}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)

    def append(self, rows: np.ndarray) -> None:
        self._file.write(rows.tobytes())
        self._shape[0] += len(rows)

    def finish(self) -> dict[str, Any]:
        self._write_header()
        return {"shape": self._shape, "dtype": self._dtype.name}


def _write_arrays(folder: Path, blocks: Iterable[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    appenders: dict[str, _Appender] = {}
    with ExitStack() as stack:
        for block in blocks:
            for name, rows in block.items():
                if name not in appenders:
                    file = stack.enter_context((folder / f"{name}.npy").open("wb"))
                    appenders[name] = _Appender(file, rows)
                appenders[name].append(rows)
        return {name: appenders[name].finish() for name in sorted(appenders)}


def _describe(name: str | None, records: Sequence[Record]) -> dict[str, Any]:
    captions: Counter[str] = Counter()
    for record in records:
        captions.update({lang: len(texts) for lang, texts in record.captions.items()})
    return {"name": name, "images": len(records), "captions": dict(sorted(captions.items()))}


def write(
    folder: Path,
    records: Sequence[Record],
    blocks: Iterable[Mapping[str, np.ndarray]],
    origin: store.Origin,
) -> None:
    """Write records, grouped by split, and the rows of their arrays, which come in blocks."""
    folder.mkdir()
    with (folder / store.CAPTIONS).open("w", encoding="utf-8", newline="\n") as lines:
        for record in records:
            line = {"id": record.id, "captions": dict(sorted(record.captions.items()))}
            lines.write(json.dumps(line, ensure_ascii=False) + "\n")
    arrays = _write_arrays(folder, blocks)
    splits = [_describe(name, list(group)) for name, group in groupby(records, lambda r: r.split)]
    digests = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as content:
            digests[path.name] = hashlib.file_digest(content, "sha256").digest()
    whole = hashlib.sha256(json.dumps(splits).encode() + b"".join(digests.values()))
    manifest = {
        "fingerprint": whole.hexdigest()[:16],
        "splits": splits,
        "arrays": arrays,
        "digests": {name: digest.hex()[:16] for name, digest in digests.items()},
        "origin": asdict(origin),
    }
    version = 2 if origin.from_text else 1  # the lowest that holds it, for earlier releases to read
    if origin.recipe is not None and origin.recipe.version > 1:
        version = store.VERSION
    write_versioned(folder / store.MANIFEST, store.KIND, version, manifest)
