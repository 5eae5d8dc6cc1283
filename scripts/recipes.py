"""What the scripts that train the shipped models share."""

import csv
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path


def as_sentence(caption: str) -> str:
    """With a capital and a full stop, which many captions lack."""
    text = " ".join(caption.split())
    text = re.sub(r"[\s.,;!]+$", "", text.lower() if text.isupper() else text)
    return f"{text[:1].upper()}{text[1:]}."


def write_table(path: Path, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([heading, *rows])
    return path


def caption_table(path: Path, rows: Iterable[Sequence[str]]) -> Path:
    """Write rows of image, caption and split. Only the training captions are tidied."""
    tidied = ((a, as_sentence(b) if c == "train" else b, c) for a, b, c in rows)
    return write_table(path, ["image", "caption", "split"], tidied)


def coco_pairs(data: Path, path: Path) -> Path:
    """The table of coco_small's photographs."""
    with (data / "coco_small/captions.csv").open(encoding="utf-8") as file:
        return caption_table(path, list(csv.reader(file))[1:])


def mmcap(out: Path, *arguments: object) -> Path:
    """Print and run a command, unless its output is finished. Training knows that by itself."""
    command = ["mmcap", *map(str, arguments), "--out", str(out)]
    if arguments[0] == "train" or not out.exists() or (out / "unfinished").exists():
        print(*command, flush=True)
        subprocess.run(command, check=True)
    return out
