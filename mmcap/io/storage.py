"""Local mirrors of data sets, runs and studies at URLs, so that all other code works on paths.

fsspec does the transfers. This module adds what an object store lacks: it cannot rename a folder,
so a folder holds a flag file while it is uploaded or deleted, and readers ignore flagged folders.

Readers share a cached mirror. A command that writes gets a mirror of its own until it ends.
"""

import json
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from mmcap.io import urls
from mmcap.io.console import note
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.writing import write_json

FLAG = ".incomplete"
Listing = dict[str, str]  # for each file's relative name, a text that changes with its content

_MARKERS = {"manifest.json", "run.json", "export.json", "study.json", "runs", "scores", FLAG}
_ATTEMPTS = 10  # to download a folder that keeps changing

_writing: ContextVar[tuple["Mirror", ...]] = ContextVar("writing", default=())


def _folders_of(name: str) -> list[str]:
    """The folders around a file, outermost first: "", "a/" and "a/b/" for "a/b/c"."""
    return ["", *(name[: place + 1] for place, letter in enumerate(name) if letter == "/")]


def _whole_folders(names: Iterable[str], others: Iterable[str]) -> set[str]:
    """The outermost folders that hold some of `names` and none of `others`."""
    taken = {folder for name in others for folder in _folders_of(name)}
    free = ([folder for folder in _folders_of(name) if folder not in taken] for name in names)
    return {folders[0] for folders in free if folders}


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _complete(listing: Listing) -> Listing:
    """The files that count: those that are neither hidden nor in a flagged folder."""
    return {
        name: version
        for name, version in listing.items()
        if not _is_hidden(name) and not any(x + FLAG in listing for x in _folders_of(name))
    }


class Mirror:
    """A remote folder and its local copy, with the listings of both when they last agreed."""

    def __init__(self, url: str, folder: Path) -> None:
        import fsspec  # here, because local paths never need it

        self.url, self.folder = url, folder
        self.there: Listing = {}
        self.here: Listing = {}
        self.upload_failed = False
        with self._trying("open"):
            self._store, self._root = fsspec.url_to_fs(url)

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except MmcapError:
            raise
        except ImportError as error:
            extra = self.url.partition(":")[0]
            raise MmcapError(
                f'{self.url} needs a driver. In mmcap\'s folder, run: pip install ".[{extra}]"'
            ) from error
        except Exception as error:  # each driver has its own classes
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = " ".join(text.split())[:300].rstrip(".")
            raise MmcapError(f"cannot {action} {self.url}: {cause}.") from error

    def _keys(self, names: Iterable[str]) -> list[str]:
        return [f"{self._root}/{name}" for name in names]

    def top_level(self) -> set[str]:
        """The names directly in the folder. If the URL is itself a file, that is its own name."""
        entries = []
        with self._trying("list"), suppress(FileNotFoundError):
            self._store.invalidate_cache()
            entries = self._store.ls(self._root, detail=True)
        own = (x for x in entries if x["name"].rstrip("/") != self._root or x["size"])
        return {PurePosixPath(entry["name"]).name for entry in own}

    def is_foreign(self) -> bool:
        """Whether it holds something other than mmcap's. A whole bucket must not be downloaded."""
        names = self.top_level()
        return not names & _MARKERS and not all(map(_is_hidden, names))

    def _remote_files(self) -> Listing:
        found, listing = {}, {}
        with suppress(FileNotFoundError):
            self._store.invalidate_cache()
            found = self._store.find(self._root, detail=True)
        for key, entry in found.items():
            if entry["type"] != "file" or key.endswith("/") or key == self._root:
                continue  # some tools store an empty object for each folder
            name = key.removeprefix(f"{self._root}/")
            if name == key or not urls.is_plain(name):
                raise MmcapError(
                    f"{self.url} holds a file named {name!r}, which could lead out of its folder. "
                    "If you trust the rest, delete that file."
                )
            listing[name] = f"{entry['size']} {entry.get('ETag')} {entry.get('generation')}"
        return listing

    def _local_files(self) -> Listing:
        listing = {}
        for path in self.folder.rglob("*"):
            name = path.relative_to(self.folder).as_posix()
            if path.is_file() and not path.is_symlink() and not _is_hidden(name):
                status = path.stat()
                listing[name] = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
        return listing

    def pull(self) -> None:
        """Make the copy equal to the remote folder, downloading only what it lacks."""
        local = self._local_files()
        intact = {name: self.there.get(name) for name, _ in local.items() & self.here.items()}
        with self._trying("download"):
            if not any(self._download(intact) for _ in range(_ATTEMPTS)):
                raise MmcapError(f"{self.url} keeps changing while it is downloaded. Try again.")
        remote = _complete(self.there)
        for name in local.keys() - remote.keys():
            (self.folder / name).unlink()
        for folder in _whole_folders(local, remote):
            shutil.rmtree(self.folder / folder)
        self.here = self._local_files()

    def _download(self, intact: dict[str, str | None]) -> bool:
        """Files move in once all have arrived. Returns False if a writer changed any meanwhile."""
        listing = self._remote_files()
        wanted = dict(_complete(listing).items() - intact.items())
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.folder.parent) as scratch:
            try:
                self._store.get(self._keys(wanted), [f"{scratch}/{name}" for name in wanted])
            except FileNotFoundError:
                return False
            if wanted and not wanted.items() <= _complete(self._remote_files()).items():
                return False
            for name in wanted:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).replace(self.folder / name)
        self.there = listing
        return True

    def _conflict(self) -> MmcapError:
        return MmcapError(f"another process has written to {self.url}, so this one stops.")

    def _check_alone(self, changed: Collection[str], whole: bool) -> None:
        """Stop if anyone else has changed a file, or added one that is in this writer's way."""
        for name, _ in self._remote_files().items() ^ self.there.items():
            if whole or name in self.there or name in changed or "checkpoints" in name.split("/"):
                raise self._conflict()

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:  # fsspec's `rm` would expand * and [ in a name
            with suppress(FileNotFoundError):  # the driver may have sent the request twice
                self._store.rm_file(f"{self._root}/{name}")
            self.there.pop(name, None)

    @contextmanager
    def _hiding(self, folders: Iterable[str]) -> Iterator[None]:
        """Flag folders during a block. If it fails they stay flagged, for the next writer."""
        flags, token = [folder + FLAG for folder in folders], secrets.token_hex().encode()
        for key in self._keys(flags):
            try:
                self._store.pipe_file(key, token, mode="create")
            except FileExistsError:  # it is our own flag if the driver sent the request twice
                self._store.invalidate_cache()
                if self._store.cat_file(key) != token:
                    raise self._conflict() from None
        yield
        self._delete(flags)

    def _delete_incomplete(self) -> None:
        """Delete what a killed writer left in flagged folders, and then the flags."""
        ignored = self.there.keys() - _complete(self.there).keys()
        self._delete([name for name in ignored if not _is_hidden(name)])
        self._delete([name for name in ignored if PurePosixPath(name).name == FLAG])

    def _upload(self, names: set[str]) -> None:
        json_files = {name for name in names if name.endswith(".json")}
        for group in (names - json_files, json_files):  # a JSON file vouches for those beside it
            self._store.put([str(self.folder / name) for name in group], self._keys(group))
        listing = self._remote_files()
        if not names <= listing.keys():
            raise self._conflict()
        self.there |= {name: listing[name] for name in names}

    def push(self, *, whole: bool = False) -> bool:
        """Upload what changed in the copy, then delete what left it. Returns whether any did.

        Each new or deleted folder is flagged meanwhile. With `whole`, the entire folder is.
        """
        local = self._local_files()
        changed = {name for name, _ in local.items() - self.here.items()}
        removed = self.here.keys() - local.keys()
        if not changed and not removed:
            return False
        self.upload_failed = True
        with self._trying("upload to"):
            self._check_alone(changed, whole)
            self._delete_incomplete()
            with self._hiding([""] if whole else _whole_folders(changed, self.here)):
                self._upload(changed)
                if whole:
                    self._delete(removed)
            if not whole:
                with self._hiding(_whole_folders(removed, local)):
                    self._delete(removed)
        self.here, self.upload_failed = local, False
        return True


def fetched(path: PathLike) -> Path:
    """A local path as it is, or the up-to-date mirror of a URL, to read."""
    if not urls.is_url(path):
        return Path(path)
    url = urls.normalized(path)
    home = urls.mirror_home(url)
    mirror, index = Mirror(url, urls.mirror_path(home, url)), home / "index.json"
    if mirror.is_foreign():
        raise MmcapError(f"{url} is not an mmcap data set, run or study.")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        with suppress(OSError, ValueError):  # without its index, it is downloaded again
            mirror.there, mirror.here = json.loads(index.read_bytes())
        if not mirror.here and mirror.top_level():
            note(f"downloading {url}")
        mirror.pull()
        write_json(index, [mirror.there, mirror.here])
    if FLAG in mirror.there:
        raise MmcapError(
            f"{url} is incomplete: its upload is under way, or was cut off. Wait for the command "
            "that writes it, or run that again."
        )
    return mirror.folder


@contextmanager
def _own_home(url: str) -> Iterator[Path]:
    """An empty folder that no other process uses. That of a killed process is taken over."""
    urls.mirrors_folder().mkdir(parents=True, exist_ok=True)
    for number in count():
        home = urls.mirror_home(url, number)
        with suppress(Timeout):
            held = FileLock(home.with_suffix(".lock")).acquire(blocking=False)
            break
    with held:
        shutil.rmtree(home, ignore_errors=True)
        try:
            yield home
        finally:
            shutil.rmtree(home, ignore_errors=True)


def _rename_to_free(folder: Path, parent: Path, prefix: str) -> Path:
    parent.mkdir(exist_ok=True)
    paths = (parent / f"{prefix}-{number}" for number in count(1))
    return folder.rename(next(path for path in paths if not path.exists()))


@contextmanager
def writing(path: PathLike, *, whole: bool) -> Iterator[Path]:
    """Yield a mirror of a URL to write to. It is uploaded if the block succeeds.

    With `whole`, the output appears at once, at the end. Otherwise `push` uploads it as it grows.
    If an upload fails, the mirror is kept, and the error says where.
    """
    url = urls.normalized(path)
    with _own_home(url) as home:
        mirror = Mirror(url, folder := urls.mirror_path(home, url))
        if mirror.is_foreign():
            raise MmcapError(f"{url} exists and holds other files. Choose another --out.")
        mirror.pull()
        token = _writing.set(_writing.get() if whole else (*_writing.get(), mirror))
        try:
            yield folder
            mirror.push(whole=whole)
        except MmcapError as error:
            if mirror.upload_failed and folder.exists():
                kept = _rename_to_free(folder, home.with_name("not-uploaded"), folder.name)
                error.args = (f"{error} This command's output is kept in {kept}.",)
            raise
        finally:
            _writing.reset(token)


def push() -> bool:
    """Upload what this command has written to its mirrors. Returns whether there was anything."""
    uploaded = [mirror.push() for mirror in _writing.get()]
    return any(uploaded)


def pull() -> None:
    """Download what another host of this command has uploaded."""
    for mirror in _writing.get():
        mirror.pull()


def move_aside(folder: Path, label: str) -> str:
    """Rename a folder to the first free NAME.LABEL-N, at its URL too, and return the new name."""
    folder = folder.resolve()
    if any(mirror.folder == folder for mirror in _writing.get()):
        copies = (Mirror(f"{urls.named(folder)}.{label}-{number}", folder) for number in count(1))
        aside = next(copy for copy in copies if not copy.top_level())
        aside.push(whole=True)
        shutil.rmtree(folder)
        name = aside.url
    else:
        name = urls.named(_rename_to_free(folder, folder.parent, f"{folder.name}.{label}"))
    push()
    return name
