"""The prepared data set on disk: a manifest, the raw captions and memory-mapped arrays."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.data.features import Selection
from mmcap.data.records import ImageId, Record
from mmcap.errors import MmcapError, some, unknown
from mmcap.files import PathLike, read_versioned, write_versioned

VERSION = 1
MANIFEST = "manifest.json"
_KIND = "data set"
CAPTIONS = "captions.jsonl"
_ARRAYS = (
    "image",
    "object_offsets",
    "object_features",
    "object_boxes",
    "object_scores",
    "object_labels",
)


@dataclass(frozen=True)
class Split:
    """The images of one split. `rows` are their rows in the data set's arrays."""

    name: str
    ids: list[ImageId]
    rows: np.ndarray
    texts: list[dict[str, list[str]]]
    arrays: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.ids)

    def captions(self, lang: str) -> list[list[str]]:
        """Every image's captions in one language."""
        pairs = zip(self.ids, self.texts, strict=True)
        if lacking := [image for image, text in pairs if not text.get(lang)]:
            languages = sorted({code for text in self.texts for code in text})
            raise MmcapError(
                f"the {self.name} split has no {lang!r} captions for {some(lacking, 3)}. "
                f"Its languages are: {some(languages, 20)}."
            )
        return [text[lang] for text in self.texts]


class Dataset:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).resolve()
        self.manifest = read_versioned(Path(path) / MANIFEST, _KIND, VERSION)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.arrays = {
            name: self._open(name) for name in _ARRAYS if name in self.manifest["arrays"]
        }

    def _damaged(self, file: str, cause: object) -> MmcapError:
        return MmcapError(f"{self.path / file} is damaged ({cause}). Prepare the data set again.")

    def _open(self, name: str) -> np.ndarray:
        try:
            array = np.lib.format.open_memmap(self.path / f"{name}.npy", mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise self._damaged(f"{name}.npy", error) from error
        if list(array.shape) != self.manifest["arrays"][name]["shape"]:
            raise self._damaged(f"{name}.npy", "its shape is not the manifest's")
        return np.asarray(array)

    @property
    def languages(self) -> list[str]:
        return sorted({lang for split in self.manifest["splits"] for lang in split["captions"]})

    def split(self, name: str) -> Split:
        start = 0
        for entry in self.manifest["splits"]:
            if entry["name"] == name:
                return self._read_split(name, start, start + entry["images"])
            start += entry["images"]
        raise unknown(f"split of {self.path}", name, (s["name"] for s in self.manifest["splits"]))

    def _read_split(self, name: str, start: int, stop: int) -> Split:
        try:
            with (self.path / CAPTIONS).open("rb") as file:
                images = [json.loads(line) for line in islice(file, start, stop)]
        except (OSError, ValueError) as error:
            raise self._damaged(CAPTIONS, error) from error
        if len(images) != stop - start:
            raise self._damaged(CAPTIONS, "it ends early")
        ids, texts = [image["id"] for image in images], [image["captions"] for image in images]
        return Split(name, ids, np.arange(start, stop), texts, self.arrays)


def _describe(name: str, records: Sequence[Record]) -> dict[str, Any]:
    captions: Counter[str] = Counter()
    for record in records:
        captions.update({lang: len(texts) for lang, texts in record.captions.items()})
    return {"name": name, "images": len(records), "captions": dict(sorted(captions.items()))}


def write(folder: Path, records: Sequence[Record], arrays: Mapping[str, Selection]) -> None:
    """Write records, grouped by split, and their arrays. The fingerprint covers all of it."""
    folder.mkdir()
    with (folder / CAPTIONS).open("w", encoding="utf-8", newline="\n") as lines:
        for record in records:
            line = {"id": record.id, "captions": dict(sorted(record.captions.items()))}
            lines.write(json.dumps(line, ensure_ascii=False) + "\n")
    described = {}
    for name, selection in sorted(arrays.items()):
        dtype = selection.array.dtype
        with (folder / f"{name}.npy").open("wb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": selection.shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(chunk.tobytes() for chunk in selection.chunks())
        described[name] = {"shape": selection.shape, "dtype": dtype.name}
    splits = [_describe(name, list(group)) for name, group in groupby(records, lambda r: r.split)]
    digest = hashlib.sha256(json.dumps(splits).encode())
    for path in sorted(folder.iterdir()):
        with path.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    manifest = {"fingerprint": digest.hexdigest()[:16], "splits": splits, "arrays": described}
    write_versioned(folder / MANIFEST, _KIND, VERSION, manifest)
