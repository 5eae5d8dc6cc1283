"""The photographs that `extract` reads: files in a folder, or those in tar or Parquet files."""

from collections.abc import Collection, Iterator
from pathlib import Path

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.names import ImageId
from mmcap.ingest import shards
from mmcap.ingest.readers.finding import files_below, relative_name
from mmcap.vision.photos import FORMATS, Embedded, is_photo


class PhotoCollection:
    """A folder's own photographs, or if it has none, those in its tars or its Parquet files."""

    def __init__(self, path: Path) -> None:
        if not (path.is_dir() or (path.is_file() and shards.is_shard(path))):
            raise MmcapError(
                f"{path} is not a folder, a tar file or a Parquet file. Name the one with the "
                "photographs."
            )
        self.path = path
        files = list(files_below(path)) if path.is_dir() else [path]
        photos, tars = list(filter(is_photo, files)), list(filter(shards.is_tar, files))
        self._files = photos or tars or list(filter(shards.is_parquet, files))
        if not self._files:
            raise MmcapError(f"{path} holds no photographs ({FORMATS}).")
        if photos and (unread := list(filter(shards.is_shard, files))):
            warn(f"read the photographs in {path}, and not any inside {some(unread, 3)}")
        self._row_ids: dict[Path, list[ImageId]] = {}
        if not photos and not tars:
            ids = shards.parquet_ids(self._files, path)
            self._row_ids = dict(zip(self._files, ids, strict=True))

    def _in_file(self, file: Path) -> Iterator[tuple[str, Path | Embedded]]:
        if is_photo(file):
            yield relative_name(file, self.path), file
            return
        if shards.is_tar(file):
            found = shards.tar_photos(file, self.path)
        else:
            found = shards.parquet_photos(file, self._row_ids[file])
        for name, content in found:
            yield name, Embedded(f"{name} in {file}", content)

    def read(
        self, only: Collection[Path] | None = None
    ) -> Iterator[tuple[str, Path, Path | Embedded]]:
        """Yield each photograph once, with its id and its file. `only` picks some files."""
        seen = set()
        for file in self._files:
            if only is None or file in only:
                for name, photo in self._in_file(file):
                    if name not in seen:  # Parquet may repeat it for each of its captions
                        seen.add(name)
                        yield name, file, photo
