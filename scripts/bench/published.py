"""The inputs of the pretrained models' works. Reading them imports no JAX."""

import csv
import gzip
import shutil
from pathlib import Path

import numpy as np

from bench import workload
from bench.works import Work
from mmcap.io.writing import write_text

BASE, PHOTOS, TOKENS = "base", "photos", "tokens.npy"
CAPTIONS, SENTENCES = "captions.csv", "sentences.txt"
_SENTENCE = "A man in a red shirt and two small dogs walk along a sandy beach near the water"


def _made_up(number: int) -> str:
    return " ".join(_SENTENCE.split()[number % 3 : 9 + number % 8]) + "."


def write_photographs(folder: Path, count: int, real: Path | None) -> None:
    """Each has five captions. The real ones are coco_small's first validation photographs.

    One more comes last, since a run needs a validation split. No work reads it.
    """
    if real is None:
        workload.write_photos(folder / PHOTOS, count + 1)
        names = sorted(path.name for path in (folder / PHOTOS).iterdir())
        rows = [[name, _made_up(n + k)] for n, name in enumerate(names) for k in range(5)]
    else:
        with (real / "coco_small/captions.csv").open(encoding="utf-8") as file:
            rows = [row[:2] for row in csv.reader(file) if row[2] == "val"]
        names = sorted({name for name, _ in rows})[: count + 1]
        rows = [[name, " ".join(text.split())] for name, text in rows if name in names]
        (folder / PHOTOS).mkdir(parents=True)
        for name in names:
            shutil.copy(real / "coco_small/images" / name, folder / PHOTOS)
    with (folder / CAPTIONS).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["image", "caption"], *sorted(rows)])


def write_sentences(folder: Path, count: int, real: Path | None) -> None:
    """The real ones are those of Multi30K's 2016 test split."""
    if real is None:
        lines = list(map(_made_up, range(count)))
    else:
        path = real / "multi30k/task1/raw/test_2016_flickr.en.gz"
        lines = gzip.decompress(path.read_bytes()).decode().splitlines()[:count]
    write_text(folder / SENTENCES, "\n".join(lines))


def photographs(folder: Path, work: Work) -> list[Path]:
    return sorted((folder / PHOTOS).iterdir())[:-1][: work.count]


def tokens(folder: Path, work: Work) -> np.ndarray:
    """Those of the work's photographs, of shape (photographs, tokens, width)."""
    return np.load(folder / TOKENS)[:-1][: work.count]


def captions(folder: Path, work: Work) -> dict[str, list[str]]:
    """By the names of the work's photographs, in their order."""
    with (folder / CAPTIONS).open(encoding="utf-8") as file:
        rows = list(csv.reader(file))
    names = [path.name for path in photographs(folder, work)]
    return {name: [text for own, text in rows if own == name] for name in names}


def sentences(folder: Path, work: Work) -> list[str]:
    return (folder / SENTENCES).read_text(encoding="utf-8").splitlines()[: work.count]
