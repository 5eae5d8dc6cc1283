"""Finding a format's files in a folder, and the splits that their paths name.

Splits follow the rules of Hugging Face's `load_dataset`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from mmcap.data.captions import split_name
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import listing

_SHARD_NAME = re.compile(r"([\w.]+)-\d{5}-of-\d{5}.*\..*")
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9])(train(?:ing)?|restval|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)"
    r"(?![^-._ 0-9])"
)

Splits = list[str | None]


def named(folder: Path, pattern: str) -> list[Path]:
    """The entries of a folder whose names fit the pattern, in any letter case."""
    return [path for path in listing(folder) if re.fullmatch(pattern, path.name, re.IGNORECASE)]


def one_file(path: Path, pattern: str, example: str) -> Path:
    """The file itself, or the folder's only file of that pattern."""
    found = named(path, pattern) if path.is_dir() else [path]
    if len(found) != 1:
        raise MmcapError(
            f"{path} should hold one caption file such as {example}, and holds "
            f"{some(file.name for file in found) or 'none'}. Name the file itself."
        )
    return found[0]


def check_folder(path: Path, holding: str) -> None:
    if not path.is_dir():
        raise MmcapError(f"{path} is not a folder. Name the one that holds {holding}.")


def refuse_pipe(path: Path) -> None:
    """Opening a pipe may wait for ever, and only plain text could be read from one."""
    if path.is_fifo():
        raise MmcapError(f"{path} is a pipe. Save its content as a file, and name that.")


def relative_name(file: Path, root: Path) -> str:
    """The path of a file within `root`, or its name if it is `root` itself."""
    return file.name if file == root else file.relative_to(root).as_posix()


def split_in(name: str) -> str | None:
    """The one split that a name has as a word, such as `val2014` or `my_test.csv`."""
    words = _SPLIT_WORD.findall(name.lower())
    splits = {"test" if word.startswith("eval") else split_name(word) for word in words}
    return splits.pop() if len(splits) == 1 else None


def has_held_out(splits: Splits) -> bool:
    return bool(set(splits) - {None, "train"})


def outer_or_inner(outer: Splits, inner: Splits) -> Splits:
    """Outer names give the splits, unless they would hide some, as `training_data/test/` does."""
    return inner if not any(outer) or (has_held_out(inner) and not has_held_out(outer)) else outer


def folder_splits(paths: Sequence[str]) -> Splits:
    found = [list(filter(None, map(split_in, path.split("/")[:-1]))) for path in paths]
    return outer_or_inner(
        [x[0] if x else None for x in found], [x[-1] if x else None for x in found]
    )


def file_splits(paths: Sequence[str]) -> Splits:
    """The split of each file: by `data/SPLIT-00000-of-00001`, else by folder, else by name."""
    names = [path.rpartition("/")[2] for path in paths]
    shards = [split_name(x[1]) if x else None for x in map(_SHARD_NAME.fullmatch, names)]
    in_data = [
        x if y == f"data/{z}" else None for x, y, z in zip(shards, paths, names, strict=True)
    ]
    if any(in_data):
        return in_data
    if any(by_folder := folder_splits(paths)):
        return by_folder
    if any(by_name := list(map(split_in, names))):
        return [word or shard for word, shard in zip(by_name, shards, strict=True)]
    return by_name


def are_topics(paths: Sequence[str]) -> bool:
    """Whether folders such as `steam-train` and `test-track` only happen to have a split's word.

    The folders of real splits differ in nothing else, as with `coco_train` and `coco_test`.
    """
    folders = {part.lower() for path in paths for part in path.split("/")[:-1] if split_in(part)}
    filler = r"[\W\d_]|data|set|split|images?|imgs?|photos?"
    rests = [re.sub(filler, "", _SPLIT_WORD.sub("", folder)) for folder in folders]
    return bool(rests) and all(rests) and len(set(rests)) == len(rests)
