"""Multi30K's layout: in `task1/` or `task2/`, image lists and line-aligned raw captions."""

import re
from pathlib import Path

from mmcap.base.console import note
from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import read_aligned, read_names
from mmcap.data.names import split_name
from mmcap.ingest.records import Corpus, ReadOptions, Record

_CAPTIONS = re.compile(
    r"(?P<split>[^.]+)(?:\.(?P<number>\d+))?\.(?P<lang>[a-z]{2,3})(?:\.gz)?", re.IGNORECASE
)


def _find_task(path: Path, task: int | None) -> Path:
    names = [f"task{task}"] if task else ["task1", "task2"]
    for root in (path, path / "data"):
        found = [root / name for name in names if (root / name / "raw").is_dir()]
        if len(found) > 1:
            raise MmcapError(
                f"{path} holds both tasks. Pass --task 1 for the translations, "
                "or --task 2 for the independent descriptions."
            )
        if found:
            return found[0]
    if (path / "raw").is_dir() and (not task or path.resolve().name == names[0]):
        return path
    raise MmcapError(f"{path} holds no {' or '.join(names)}, with raw/ and image_splits/ inside.")


def _find_captions(raw: Path) -> dict[str, dict[tuple[str, int], Path]]:
    """Caption files by split, then by language and number. Of `x` and `x.gz`, `x` is read."""
    files: dict[str, dict[tuple[str, int], Path]] = {}
    for file in sorted(raw.iterdir()):
        if match := _CAPTIONS.fullmatch(file.name):
            key = (match["lang"].lower(), int(match["number"] or 0))
            files.setdefault(match["split"].lower(), {}).setdefault(key, file)
        elif not file.name.startswith("."):
            note(f"skipped {file}: it is not named SPLIT.LANG or SPLIT.N.LANG")
    return files


def _find_images(folder: Path, split: str) -> Path:
    for file in sorted(folder.glob("*")):
        if file.name.lower() in (f"{split}.txt", f"{split}_images.txt"):
            return file
    raise MmcapError(
        f"{folder} has no {split}.txt or {split}_images.txt to name that split's images."
    )


def read(path: Path, options: ReadOptions) -> Corpus:
    """Read every language that is there. `options.lang` only has to be among them."""
    task = _find_task(path, options.task)
    splits = _find_captions(task / "raw")
    languages = sorted({lang for files in splits.values() for lang, _ in files})
    if options.lang and options.lang not in languages:
        raise unknown("language", options.lang, languages)
    records = []
    for split, files in splits.items():
        listing = _find_images(task / "image_splits", split)
        images = [re.sub(r"#\d+$", "", name) for name in read_names(listing, options.encoding)]
        captions: list[dict[str, list[str]]] = [{} for _ in images]
        for (lang, _), file in sorted(files.items()):
            lines = read_aligned(file, len(images), listing.name, options.encoding)
            for row, line in enumerate(lines):
                if not line:
                    raise MmcapError(f"{file}, line {row + 1}: {images[row]} has an empty caption.")
                captions[row].setdefault(lang, []).append(line)
        name = split_name(split)
        records += [Record(image, name, text) for image, text in zip(images, captions, strict=True)]
    return Corpus(records)
