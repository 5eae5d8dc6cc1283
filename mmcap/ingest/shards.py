"""Tar and Parquet files, which hold photographs together with their captions.

`prepare` and `extract` both take the images' ids from here, so that the two always agree.
"""

import hashlib
import os
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from mmcap.data.captions import ImageId
from mmcap.data.containers import reading
from mmcap.ingest.columns import Column, headed
from mmcap.ingest.paths import file_splits, refuse_pipe, relative_name
from mmcap.ingest.records import IMAGE_EXTENSION
from mmcap.ingest.table_rows import image_id
from mmcap.io import limits
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import files_below

_ROWS_AT_ONCE = 64


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_shard(path: Path) -> bool:
    return is_tar(path) or is_parquet(path)


def shards_in(path: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """The file itself, or the wanted files in a folder and below it."""
    return list(filter(is_wanted, files_below(path) if path.is_dir() else [path]))


def tar_members(
    shard: Path, root: Path, extensions: str, most: int
) -> Iterator[tuple[PurePosixPath, bytes | None]]:
    """Each file's name, with its content if its extension fits the pattern.

    The name starts with the shard's, because names may repeat across shards.
    """
    refuse_pipe(shard)
    seen = set()
    with (
        reading(shard, "a tar file, so it may be damaged"),
        tarfile.open(shard, encoding="utf-8", errors="backslashreplace") as tar,
    ):
        for member in tar:
            path = PurePosixPath(f"{relative_name(shard, root)}/{member.name}")
            if member.isdir() or path.name.startswith("."):
                continue
            where, content = f"{member.name} in {shard}", None
            if path in seen:
                raise MmcapError(f"{shard} holds {member.name} twice. Keep one.")
            seen.add(path)
            if re.fullmatch(extensions, path.suffix):
                if member.issym() or not (file := tar.extractfile(member)):
                    raise MmcapError(f"{where} is a link or a special file. Pack the file itself.")
                if len(content := file.read(most + 1)) > most:
                    raise MmcapError(f"{where} is over the limit of {most:,} bytes.")
            yield path, content
        # The library takes a cut or damaged header for the end of the archive. Only zeros may
        # follow the real end, and reading them all makes gzip compare its checksum.
        tar.fileobj.seek(tar.offset)
        is_whole = tar.fileobj.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
        while is_whole and (block := tar.fileobj.read(1 << 20)):
            is_whole = not block.strip(b"\0")
        if not is_whole:
            raise MmcapError(
                f"{shard} is cut short or damaged, or is several tar files joined. Copy it again."
            )


@contextmanager
def _open_parquet(shard: Path) -> Iterator[Any]:
    from pyarrow import OSFile
    from pyarrow.parquet import ParquetFile

    refuse_pipe(shard)
    # With a Python file, pyarrow's threads can abort the process as it exits.
    with reading(shard, "Parquet, so it may be damaged"), OSFile(os.fspath(shard)) as file:
        yield ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


def parquet_columns(shard: Path) -> tuple[list[str], list[str], str | None]:
    """All the columns, those that may hold ids or text, and the one with photographs, if any."""
    from pyarrow import types

    def is_photo(field: Any) -> bool:
        if types.is_struct(field.type):
            return "bytes" in [inner.name for inner in field.type]
        is_binary = types.is_binary(field.type) or types.is_large_binary(field.type)
        return is_binary and bool(re.search("image|img|photo|jpe?g|png", field.name.lower()))

    with _open_parquet(shard) as file:
        schema = file.schema_arrow
        # Lists of numbers, such as embeddings, would only fill the memory.
        vectors = [
            x.name for x in schema if types.is_nested(x.type) and "string" not in str(x.type)
        ]
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise MmcapError(f"{shard} has several columns named {some(repeated)}. Rename them.")
    photos = [field.name for field in schema if is_photo(field)]
    if len(photos) > 1 and "image" not in photos:
        raise MmcapError(f"{shard} has photographs in {some(photos)}. Name one column `image`.")
    texts = [name for name in schema.names if name not in photos and name not in vectors]
    return schema.names, texts, "image" if "image" in photos else next(iter(photos), None)


def parquet_rows(shard: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    with _open_parquet(shard) as file:
        count = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False):
            count += batch.num_rows
            yield from batch.to_pylist()
        if count != file.metadata.num_rows:
            raise MmcapError(f"{shard} is damaged: some of its rows are missing. Copy it again.")


def _photo_cell(cell: Any) -> tuple[str | None, bytes | None]:
    """Hugging Face stores a photograph as its file name and its bytes. Either may be missing."""
    return (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (None, cell)


def _declared_ids(shard: Path, split: str | None) -> Iterator[tuple[ImageId, str | None, bool]]:
    """Each row's name for its image, its photograph's digest, and whether the name is an id."""
    _, texts, photo = parquet_columns(shard)
    if photo is None:
        return
    found = headed([Column(name, []) for name in texts], "image")
    id_column = found[0].name if len(found) == 1 else None
    for number, row in enumerate(parquet_rows(shard, list(filter(None, (id_column, photo)))), 1):
        where = f"{shard}, row {number}"
        name, content = _photo_cell(row[photo])
        digest = hashlib.sha256(content).hexdigest()[:16] if content else None
        if id_column:
            yield image_id(row[id_column], where), digest, True
        else:
            name = str(image_id(name or digest, where))
            yield f"{split}/{name}" if split else name, digest, False


def parquet_ids(shards: Sequence[Path], root: Path) -> list[list[ImageId]]:
    """The image of each row of each shard that holds photographs.

    That is its id column if it has one, else SPLIT/FILE_NAME, else SPLIT/DIGEST. Different
    photographs with one file name are told apart by their digests.
    """
    splits = file_splits([relative_name(shard, root) for shard in shards])
    declared = [list(_declared_ids(*pair)) for pair in zip(shards, splits, strict=True)]
    digests: dict[ImageId, set[str]] = {}
    for name, digest, _ in (row for rows in declared for row in rows):
        if digest:
            digests.setdefault(name, set()).add(digest)

    def unique(name: ImageId, digest: str | None, is_id: bool) -> ImageId:
        if len(digests.get(name, ())) < 2:
            return name
        if is_id:
            raise MmcapError(f"{root} has different photographs with the id {name}. Rename one.")
        return f"{name}/{digest}"

    return [[unique(*row) for row in rows] for rows in declared]


def tar_photos(shard: Path, root: Path) -> Iterator[tuple[str, bytes]]:
    """The id and the bytes of each photograph in a tar file."""
    for name, content in tar_members(shard, root, IMAGE_EXTENSION, limits.EMBEDDED_PHOTO):
        if content is not None:
            yield str(name), content


def parquet_photos(shard: Path, ids: Sequence[ImageId]) -> Iterator[tuple[str, bytes]]:
    """The id and the bytes of each row's photograph. The bytes are empty if the row has none."""
    if (photo := parquet_columns(shard)[2]) is None:
        raise MmcapError(f"{shard} holds no photographs. Name the folder that has them.")
    for image, row in zip(ids, parquet_rows(shard, [photo]), strict=True):
        yield str(image), _photo_cell(row[photo])[1] or b""
