"""The user's own captions: a table, an image folder, text files beside images, tars or Parquet."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath, PurePosixPath
from typing import TypeVar

from mmcap.ingest import paths, shards
from mmcap.ingest.columns import is_heading
from mmcap.ingest.paths import Splits, relative_name
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions
from mmcap.ingest.table_files import read_parquet, read_table, table_of
from mmcap.ingest.table_rows import Row, captions_in, corpus_of, rows_of
from mmcap.io import limits
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import decode, files_below, listing, parse_json, read_bytes, suffix_of

_TEXT = (".txt", ".text", ".caption")
_UNSPLIT = "unsplit"

P = TypeVar("P", bound=PurePath)


def _is_image(file: PurePath) -> bool:
    return bool(re.fullmatch(IMAGE_EXTENSION, file.suffix))


def _is_metadata(file: Path) -> bool:
    return bool(re.fullmatch(r"metadata\.(jsonl|csv|parquet)", file.name.lower()))


def _with_splits(rows: Sequence[Row], splits: Splits) -> list[Row]:
    """Give rows the splits of their paths. A row in none is kept apart from all of them."""
    if any(row.split for row in rows) and not all(splits):
        return list(rows)
    placed = [
        x._replace(split=x.split or split or "") for x, split in zip(rows, splits, strict=True)
    ]
    if any(splits) and (strays := [row.image for row in placed if not row.split]):
        warn(
            f"no split's name is in the path of {some(strays, 3)}, so they form the split "
            f"`{_UNSPLIT}`. Move them, or put every image in one split with --split."
        )
        return [row._replace(split=row.split or _UNSPLIT) for row in placed]
    return placed


def _photograph_splits(names: Sequence[str]) -> Splits:
    """The splits of the photographs' folders, or of their file names if every one has a split."""
    splits = paths.folder_splits(names)
    if any(splits) and not (all(splits) or paths.has_held_out(splits)):
        note("the folders were not taken as splits: `train` may as well hold photographs of trains")
        return [None] * len(names)
    return by_name if all(by_name := paths.file_splits(names)) else splits


def _rows_by_file(by_file: Iterable[list[Row]], splits: Splits) -> list[Row]:
    pairs = [(row, split) for own, split in zip(by_file, splits, strict=True) for row in own]
    return _with_splits([row for row, _ in pairs], [split for _, split in pairs])


def read_imagefolder(path: Path, options: ReadOptions) -> Corpus:
    """Hugging Face's image folder. An id is the path within the folder, as in `extract`."""
    paths.check_folder(path, "train/metadata.jsonl")
    files = list(files_below(path))
    if not (tables := list(filter(_is_metadata, files))):
        raise MmcapError(f"{path} holds no metadata.jsonl, metadata.csv or metadata.parquet.")
    if len({table.parent for table in tables}) < len(tables):
        raise MmcapError(f"a folder in {path} has several metadata files. Keep one in each.")
    rows = []
    found = rows_of((read_table(table, options) for table in tables), options)
    for table, own in zip(tables, found, strict=True):
        folder = PurePosixPath(relative_name(table, path)).parent
        for row in own:
            if row.file_name and options.image_column is None:  # the image was an image_id
                row = row._replace(image=row.file_name, other_id=row.image, file_name=None)
            if folder.name:
                row = row._replace(image=str(folder / str(row.image).replace("\\", "/")))
            rows.append(row)
    listed = [str(PurePosixPath(str(row.image))) for row in rows]
    others = sorted({relative_name(file, path) for file in files if _is_image(file)} - set(listed))
    splits = _photograph_splits(listed + others)
    described = {None, *splits[: len(rows)], *(row.split for row in rows)}
    # A split that no table describes, often the test set, is kept without captions.
    spare = {x: y for x, y in zip(others, splits[len(rows) :], strict=True) if y not in described}
    if left_out := [name for name in others if name not in spare]:
        note(f"left out {len(left_out):,} photographs that no table lists: {some(left_out, 3)}")
    splits = [*splits[: len(rows)], *spare.values()]
    rows = _with_splits(rows + [Row(str(path), name, None) for name in spare], splits)
    return corpus_of(rows, options, "an image folder", ordered=len(tables) == 1 and not spare)


def _pair_up(files: Sequence[P], suffixes: Sequence[str]) -> dict[P, P]:
    """The images that have such a file beside them, as `dog.txt` or `dog.jpg.txt` for `dog.jpg`."""
    texts: dict[tuple[P, str], list[P]] = {}
    for file in files:
        if file.suffix.lower() in suffixes:
            texts.setdefault((file.parent, file.stem), []).append(file)
    pairs = {}
    for image in filter(_is_image, files):
        own = [x for name in (image.name, image.stem) for x in texts.get((image.parent, name), ())]
        if len(own) > 1:
            raise MmcapError(f"{image} has captions in {some(x.name for x in own)}. Keep one file.")
        if own:
            pairs[image] = own[0]
    return pairs


def _text_rows(texts: dict[str, tuple[P, bytes]], encoding: str | None) -> list[Row]:
    """A row for each image, from its text file and that file's content. Each line is a caption."""
    rows, with_several = [], []
    for image, (file, raw) in texts.items():
        lines = [x for x in re.split("[\r\n]+", decode(raw, file, encoding)) if x.strip()] or [""]
        rows.append(
            Row(str(file), image, [x for line in lines for x in captions_in(line, str(file))])
        )
        if len(lines) > 1:
            with_several.append(file)
    if with_several:
        warn(
            f"read each line of {some(with_several, 3)} as a caption of its own. If the lines "
            "are one caption, join them."
        )
    return rows


def read_sidecars(path: Path, options: ReadOptions) -> Corpus:
    """Photographs, each with its captions in a text file of the same name."""
    paths.check_folder(path, "the photographs and their .txt files")
    files = list(files_below(path))
    if not (pairs := _pair_up(files, _TEXT)):
        raise MmcapError(f"no photograph in {path} has a .txt file of the same name beside it.")
    if spare := {file for file in files if file.suffix.lower() in _TEXT} - set(pairs.values()):
        warn(f"did not read {some(sorted(spare), 3)}: no photograph has the same name")
    texts = {
        relative_name(x, path): (y, read_bytes(y, limits.IMAGE_TEXT)) for x, y in pairs.items()
    }
    captioned = {row.image: row for row in _text_rows(texts, options.encoding)}
    names = [relative_name(file, path) for file in files if _is_image(file)]
    rows = [captioned.get(name) or Row(str(path), name, None) for name in names]
    if paths.are_topics(names):
        note("the folders were not taken as splits, because their names differ in other words too")
    else:
        rows = _with_splits(rows, _photograph_splits(names))
    return corpus_of(rows, options, "photographs with text files", ordered=False)


def _caption_files(members: Sequence[P], suffixes: Sequence[str]) -> dict[P, P]:
    """Each sample's file of this kind, by its photograph, or by its key if it has none."""
    found = _pair_up(members, suffixes)
    keys = {file.with_suffix("") for file in members if _is_image(file)}
    for file in set(members) - set(found.values()):
        if file.suffix.lower() in suffixes and _sample_key(file) not in keys:
            found[file.with_suffix("")] = file
    return found


def _sample_key(file: P) -> P:
    """WebDataset takes a file such as `17.mask.png` for a part of the sample `17`."""
    return file.with_name(file.name.partition(".")[0])


def _json_rows(
    shard: Path, files: dict[str, tuple[P, bytes]], has_texts: bool, options: ReadOptions
) -> list[Row]:
    entries = []
    for image, (file, raw) in files.items():
        content = parse_json(decode(raw, file, options.encoding), file)
        fields = content if isinstance(content, dict) else {"caption": content}
        fields = {key: value for key, value in fields.items() if not is_heading(key, ("image",))}
        # Beside text files, or without a photograph, JSON is more likely to be metadata.
        is_sample = not has_texts and _is_image(PurePosixPath(image))
        if is_sample or options.caption_column or any(is_heading(x, ("caption",)) for x in fields):
            entries.append((str(file), fields | {"image": image}))
    (rows,) = rows_of([table_of(shard, "the samples' JSON", entries, options)], options)
    return rows


def _tar_rows(shard: Path, root: Path, options: ReadOptions) -> list[Row]:
    """A sample's captions are in its text file, or else in its JSON."""
    members = shards.tar_members(shard, root, r"(?i)\.(txt|text|caption|json)", limits.IMAGE_TEXT)
    contents = {file: content or b"" for file, content in members}
    files = list(contents)
    texts = _caption_files(files, _TEXT if options.caption_column is None else ())
    objects = {x: file for x, file in _caption_files(files, [".json"]).items() if x not in texts}
    found = _text_rows({str(x): (y, contents[y]) for x, y in texts.items()}, options.encoding)
    in_json = {str(image): (file, contents[file]) for image, file in objects.items()}
    found += _json_rows(shard, in_json, bool(texts), options)
    captioned = {row.image: row for row in found if row.captions}
    keys = {file.with_suffix("") for file in files if _is_image(file)}
    rows, unread = [], []
    for file in files:
        is_photograph = _is_image(file) and ("." not in file.stem or _sample_key(file) not in keys)
        if row := captioned.pop(str(file), None) or captioned.pop(str(file.with_suffix("")), None):
            rows.append(row)
        elif is_photograph:
            # Only a tar with nothing but photographs is a list of images.
            rows.append(Row(str(shard), str(file), None if len(keys) == len(files) else []))
        elif _is_image(file) or not any(file.with_suffix("") in x for x in (keys, texts, contents)):
            unread.append(file)
    if unread:
        note(f"{len(unread):,} files in {shard.name} were not read: {some(unread, 3)}")
    return rows


def read_webdataset(path: Path, options: ReadOptions) -> Corpus:
    """The tars' paths give the splits, or else the folders inside them do."""
    if not (files := shards.shards_in(path, shards.is_tar)):
        raise MmcapError(f"found no .tar, .tar.gz or .tgz file at {path}.")
    names = [relative_name(file, path) for file in files]
    rows, outer, members = [], [], []
    for file, name, split in zip(files, names, paths.file_splits(names), strict=True):
        rows += (own := _tar_rows(file, path, options))
        outer += [split] * len(own)
        members += [str(row.image).removeprefix(f"{name}/") for row in own]
    if not paths.has_held_out(outer):
        outer = paths.outer_or_inner(outer, _photograph_splits(members))
    corpus = corpus_of(_with_splits(rows, outer), options, "WebDataset", ordered=False)
    photographs = (photo for file in files for photo in shards.tar_photos(file, path))
    return replace(corpus, packed_photographs=photographs)


def read_parquet_files(path: Path, options: ReadOptions) -> Corpus:
    if not (files := shards.shards_in(path, shards.is_parquet)):
        raise MmcapError(f"found no .parquet file at {path}.")
    pairs = list(zip(files, shards.parquet_ids(files, path), strict=True))
    found = rows_of((read_parquet(file, ids, options) for file, ids in pairs), options)
    rows = _rows_by_file(found, paths.file_splits([relative_name(file, path) for file in files]))
    corpus = corpus_of(rows, options, "Parquet", ordered=len(files) == 1)
    photographs = (x for file, ids in pairs if ids for x in shards.parquet_photos(file, ids))
    return replace(corpus, packed_photographs=photographs)


def _read_folder(folder: Path, options: ReadOptions) -> Corpus:
    at_top = [path for path in listing(folder) if path.is_file()]
    tables = [file for file in at_top if suffix_of(file) in (".csv", ".tsv", ".jsonl", ".ndjson")]
    if len(tables) == 1 and not _is_metadata(tables[0]):
        return read(tables[0], options)
    files = list(files_below(folder))
    if any(map(_is_metadata, files)):
        return read_imagefolder(folder, options)
    if not tables:
        # img2dataset writes Parquet files without photographs beside its tars or text files.
        if _pair_up(files, _TEXT):
            return read_sidecars(folder, options)
        if any(map(shards.is_tar, files)):
            return read_webdataset(folder, options)
        if any(map(shards.is_parquet, files)):
            return read_parquet_files(folder, options)
        tables = [file for file in at_top if suffix_of(file) == ".json"]
    if len(tables) == 1:
        return read(tables[0], options)
    splits = [paths.split_in(file.name) for file in tables]
    if not (tables and all(splits) and len(set(splits)) == len(tables)):
        raise MmcapError(
            f"{folder} should hold one caption file such as captions.csv, or one for each split, "
            f"and holds {some(file.name for file in tables) or 'none'}. Name the file itself."
        )
    rows = _rows_by_file(rows_of((read_table(file, options) for file in tables), options), splits)
    return corpus_of(rows, options, "a table for each split", ordered=False)


def read(path: Path, options: ReadOptions) -> Corpus:
    """A table in one file, or whichever of the other layouts the path has."""
    if path.is_dir():
        return _read_folder(path, options)
    if shards.is_tar(path):
        return read_webdataset(path, options)
    if shards.is_parquet(path):
        return read_parquet_files(path, options)
    (rows,) = rows_of([read_table(path, options)], options)
    return corpus_of(rows, options, "a table", ordered=True)
