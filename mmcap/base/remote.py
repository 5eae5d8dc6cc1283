"""A folder in an object store, whose subfolders appear and vanish whole.

A store writes one object atomically, but it cannot rename a folder. So a folder holds a flag file
while it is uploaded or deleted, and readers ignore everything in a flagged folder.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from mmcap.base.errors import MmcapError
from mmcap.base.urls import is_plain

FLAG = ".incomplete"
Listing = dict[str, str]  # for each file's relative name, a text that changes with its content

_TRANSFERS = 16  # at a time
_VERSION_FIELDS = ("size", "ETag", "generation", "created")  # of S3, Google's store and memory


def folders_of(name: str) -> list[str]:
    """The folders around a file, outermost first: "", "a/" and "a/b/" for "a/b/c"."""
    return ["", *(name[: place + 1] for place, letter in enumerate(name) if letter == "/")]


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def flagged(listing: Listing) -> set[str]:
    return {name.removesuffix(FLAG) for name in listing if PurePosixPath(name).name == FLAG}


def complete(listing: Listing) -> Listing:
    """The files that count: those that are neither hidden nor in a flagged folder."""
    incomplete = flagged(listing)
    return {
        name: version
        for name, version in listing.items()
        if not is_hidden(name) and incomplete.isdisjoint(folders_of(name))
    }


class Remote:
    """The files below a normalised URL. Every failure is an MmcapError that names the URL."""

    def __init__(self, url: str) -> None:
        import fsspec  # here, because local paths never need it

        self.url, scheme = url, url.partition(":")[0]
        with self._trying("open"):
            try:
                self._store, self._root = fsspec.url_to_fs(url)
            except ImportError as error:
                raise MmcapError(
                    f'{url} needs a driver. In mmcap\'s folder, run: pip install ".[{scheme}]"'
                ) from error

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except MmcapError:
            raise
        except Exception as error:  # each driver has its own classes
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise MmcapError(f"cannot {action} {self.url}: {cause}.") from error

    def _each(self, action: str, call: Callable[[str, str], object], names: Iterable[str]) -> None:
        """Call with each name and its full key. fsspec's bulk calls would expand * and [ in it."""
        with self._trying(action), ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(lambda name: call(name, f"{self._root}/{name}"), names))

    def top_level(self) -> set[str]:
        """The names directly in the folder. If the URL is itself a file, that is its own name."""
        with self._trying("list"), suppress(FileNotFoundError):
            self._store.invalidate_cache()
            return {
                PurePosixPath(entry["name"]).name
                for entry in self._store.ls(self._root, detail=True)
                if entry["name"].rstrip("/") != self._root or entry["size"]
            }
        return set()

    def listing(self) -> Listing:
        found = {}
        with self._trying("list"), suppress(FileNotFoundError):
            self._store.invalidate_cache()
            found = self._store.find(self._root, detail=True)
        listing = {}
        for key, entry in found.items():
            if entry["type"] != "file" or key.endswith("/") or key == self._root:
                continue  # some tools store an empty object for each folder
            name = key.removeprefix(f"{self._root}/")
            if name == key or not is_plain(name):
                raise MmcapError(
                    f"{self.url} holds a file named {name!r}, which could lead out of its folder. "
                    "If you trust the rest, delete that file."
                )
            listing[name] = " ".join(str(entry.get(field)) for field in _VERSION_FIELDS)
        return listing

    def download(self, names: Collection[str], folder: Path) -> set[str]:
        """Fetch files into a folder, and return the names of those that still existed."""
        fetched = set()

        def fetch(name: str, key: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._store.get_file(key, str(folder / name))
                fetched.add(name)

        self._each("download", fetch, names)
        return fetched

    def upload(self, names: Iterable[str], folder: Path) -> None:
        self._each("write", lambda name, key: self._store.put_file(str(folder / name), key), names)

    def delete(self, names: Iterable[str]) -> None:
        self._each("delete from", lambda _, key: self._store.rm_file(key), names)

    def flag(self, folder: str) -> bool:
        """Hide a folder from readers. Returns False if another writer has flagged it already."""
        with self._trying("write"), suppress(FileExistsError):
            self._store.pipe_file(f"{self._root}/{folder}{FLAG}", b"incomplete\n", mode="create")
            return True
        return False

    def unflag(self, folders: Iterable[str]) -> None:
        self.delete(folder + FLAG for folder in folders)
