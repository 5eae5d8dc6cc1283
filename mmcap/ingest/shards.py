"""Tar and Parquet files, which hold photographs together with their captions.

`prepare` and `extract` both take the images' ids from here, so that the two always agree.
"""

import hashlib
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from mmcap.base import limits
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.containers import reading
from mmcap.data.names import ImageId
from mmcap.ingest.readers.columns import find_columns
from mmcap.ingest.readers.finding import files_below, relative_name, split_in
from mmcap.ingest.readers.rows import image_id
from mmcap.ingest.records import IMAGE_EXTENSION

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
) -> Iterator[tuple[str, str, bytes | None]]:
    """Each file's sample key and extension, with its content if the extension fits the pattern.

    As in WebDataset, the key ends at the first dot of the file name. It starts with the shard's
    name, because keys may repeat across shards.
    """
    seen = set()
    with reading(shard, "a tar file"), tarfile.open(shard) as tar:
        for member in tar:
            path = PurePosixPath(member.name)
            if member.isdir() or path.name.startswith("."):
                continue
            stem, dot, extension = path.name.partition(".")
            where, content = f"{member.name} in {shard}", None
            if path in seen:
                raise MmcapError(f"{shard} holds {member.name} twice. Keep one.")
            seen.add(path)
            if re.fullmatch(extensions, dot + extension):
                if member.issym() or not (file := tar.extractfile(member)):
                    raise MmcapError(f"{where} is a link or a special file. Pack the file itself.")
                if len(content := file.read(most + 1)) > most:
                    raise MmcapError(f"{where} is over the limit of {most:,} bytes.")
            yield f"{relative_name(shard, root)}/{path.with_name(stem)}", dot + extension, content
        # The library takes a cut or damaged header for the end of the archive.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise MmcapError(f"{shard} is cut short or damaged. Copy it again.")


@contextmanager
def _open_parquet(shard: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with reading(shard, "Parquet"), shard.open("rb") as file:
        yield ParquetFile(file)


def parquet_columns(shard: Path) -> tuple[list[str], str | None]:
    """The columns that hold no photographs, and the one that does, if any."""
    from pyarrow import types

    def is_photo(field: Any) -> bool:
        if types.is_struct(field.type):
            return "bytes" in [inner.name for inner in field.type]
        is_binary = types.is_binary(field.type) or types.is_large_binary(field.type)
        return is_binary and bool(re.search("image|img|photo|jpe?g|png", field.name.lower()))

    with _open_parquet(shard) as file:
        schema = file.schema_arrow
    photos = [field.name for field in schema if is_photo(field)]
    if len(photos) > 1 and "image" not in photos:
        raise MmcapError(f"{shard} has photographs in {some(photos)}. Name one column `image`.")
    others = [name for name in schema.names if name not in photos]
    return others, "image" if "image" in photos else next(iter(photos), None)


def parquet_rows(shard: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    with _open_parquet(shard) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False):
            yield from batch.to_pylist()


def _photo_cell(cell: Any) -> tuple[str | None, bytes | None]:
    """Hugging Face stores a photograph as its file name and its bytes. Either may be missing."""
    return (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (None, cell)


def _declared_ids(shard: Path, root: Path) -> Iterator[tuple[ImageId, str | None, bool]]:
    """Each row's name for its image, its photograph's digest, and whether the name is an id."""
    others, photo = parquet_columns(shard)
    columns = find_columns(others)
    id_column = others[columns.image] if columns else None
    if not (id_column or photo):
        raise MmcapError(f"{shard} has the columns {some(others, 10)}. It needs one named `image`.")
    split = split_in(relative_name(shard, root))
    for number, row in enumerate(parquet_rows(shard, list(filter(None, (id_column, photo)))), 1):
        where = f"{shard}, row {number}"
        name, content = _photo_cell(row.get(photo or ""))
        digest = hashlib.sha256(content).hexdigest()[:16] if content else None
        if id_column:
            yield image_id(row[id_column], where), digest, True
        else:
            name = str(image_id(name or digest, where))
            yield f"{split}/{name}" if split else name, digest, False


def parquet_ids(shards: Sequence[Path], root: Path) -> list[list[ImageId]]:
    """The image of each row of each shard.

    That is its id column if it has one, else SPLIT/FILE_NAME, else SPLIT/DIGEST. Different
    photographs with one file name are told apart by their digests.
    """
    declared = [list(_declared_ids(shard, root)) for shard in shards]
    digests: dict[ImageId, set[str]] = {}
    owners: dict[str, set[ImageId]] = {}
    for name, digest, _ in (row for rows in declared for row in rows):
        if digest:
            digests.setdefault(name, set()).add(digest)
            owners.setdefault(digest, set()).add(name)
    if copies := [sorted(map(str, names)) for names in owners.values() if len(names) > 1]:
        warn(
            f"{root} holds {len(copies):,} photographs under several ids, such as "
            f"{some(copies[0], 3)}. Each id counts as an image of its own."
        )

    def unique(name: ImageId, digest: str | None, is_id: bool) -> ImageId:
        if len(digests.get(name, ())) < 2:
            return name
        if is_id:
            raise MmcapError(f"{root} has different photographs with the id {name}. Rename one.")
        return f"{name}/{digest}"

    return [[unique(*row) for row in rows] for rows in declared]


def tar_photos(shard: Path, root: Path) -> Iterator[tuple[str, bytes]]:
    """The id and the bytes of each photograph in a tar file."""
    for key, extension, content in tar_members(shard, root, IMAGE_EXTENSION, limits.EMBEDDED_PHOTO):
        if content is not None:
            yield key + extension, content


def parquet_photos(shard: Path, ids: Sequence[ImageId]) -> Iterator[tuple[str, bytes]]:
    """The id and the bytes of each row's photograph. The bytes are empty if the row has none."""
    if (photo := parquet_columns(shard)[1]) is None:
        raise MmcapError(f"{shard} holds no photographs. Name the folder that has them.")
    for image, row in zip(ids, parquet_rows(shard, [photo]), strict=True):
        yield str(image), _photo_cell(row[photo])[1] or b""
