"""A local copy of a remote data set, run or study, so that all other code works on paths.

The remote folder is the true one. Readers share a cached copy. A command that writes gets a copy
of its own, uploads what it changes there, and deletes the copy when it ends.
"""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mmcap.base import urls
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.base.remote import FLAG, Listing, Remote, complete, flagged, folders_of, is_hidden
from mmcap.base.writing import write_json

_MARKERS = {"manifest.json", "run.json", "runs", "scores", FLAG}
_ATTEMPTS = 10  # to download a folder that keeps changing

_writing: ContextVar[tuple["Mirror", ...]] = ContextVar("writing", default=())


class _Conflict(MmcapError):
    def __init__(self, url: str) -> None:
        super().__init__(
            f"another process has written to {url}, so this one stops. Wait for the other, or "
            "choose another --out."
        )


def _local_files(folder: Path) -> Listing:
    listing = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if not is_hidden(name) and path.is_file():
            status = path.stat()
            listing[name] = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    return listing


def _whole_folders(names: Iterable[str], others: Iterable[str]) -> set[str]:
    """The outermost folders that hold some of `names` and none of `others`."""
    taken = {folder for name in others for folder in folders_of(name)}
    free = ([folder for folder in folders_of(name) if folder not in taken] for name in names)
    return {folders[0] for folders in free if folders}


def _is_foreign(remote: Remote) -> bool:
    """Whether it holds something other than mmcap's. A whole bucket must not be downloaded."""
    names = remote.top_level()
    return not names & _MARKERS and not all(map(is_hidden, names))


class Mirror:
    """A remote folder and its local copy, with the state of both when they last agreed."""

    def __init__(self, remote: Remote, folder: Path, scratch: Path) -> None:
        self.remote, self.folder, self._scratch = remote, folder, scratch
        self.there: Listing = {}
        self.here: Listing = {}

    def pull(self) -> None:
        """Make the copy equal to the remote folder. Files move in once all have arrived."""
        local, known = _local_files(self.folder), complete(self.there)
        intact = {name: known.get(name) for name in local if local[name] == self.here.get(name)}
        try:
            wanted = self._download(intact)
            for name in local.keys() - complete(self.there).keys():
                self._remove(self.folder / name)
            for name in wanted:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._scratch / name).replace(self.folder / name)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self.here = _local_files(self.folder)

    def _download(self, intact: dict[str, str | None]) -> list[str]:
        """Fetch what the copy lacks, and again if a writer has changed any of that meanwhile."""
        listing = self.remote.listing()
        arrived: Listing = {}
        for _ in range(_ATTEMPTS):
            wanted = {k: v for k, v in complete(listing).items() if intact.get(k) != v}
            missing = [name for name in wanted if arrived.get(name) != wanted[name]]
            arrived |= {k: wanted[k] for k in self.remote.download(missing, self._scratch)}
            later = self.remote.listing() if missing else listing
            if wanted.items() <= arrived.items() & complete(later).items():
                self.there = listing
                return list(wanted)
            listing = later
        raise MmcapError(f"{self.remote.url} keeps changing while it is downloaded. Try again.")

    def _remove(self, file: Path) -> None:
        file.unlink()
        with suppress(OSError):  # at the first folder that is not empty
            for folder in file.parents[: len(file.relative_to(self.folder).parts)]:
                folder.rmdir()

    def _check_alone(
        self, listing: Listing, own: Collection[str], writing: Collection[str]
    ) -> None:
        """Stop if anyone else has changed a file, or added one that is in this writer's way."""
        for name in (listing.keys() | self.there.keys()) - set(own):
            if listing.get(name) == self.there.get(name):
                continue
            if name in self.there or name in writing or "checkpoints" in name.split("/"):
                raise _Conflict(self.remote.url)

    def _discard_incomplete(self) -> None:
        """Delete what a killed writer left in flagged folders."""
        folders, whole = flagged(self.there), complete(self.there)
        partial = {name for name in self.there.keys() - whole.keys() if not is_hidden(name)}
        self.remote.delete(partial)
        self.remote.unflag(folders)
        gone = partial | {folder + FLAG for folder in folders}
        self.there = {name: self.there[name] for name in self.there.keys() - gone}

    def _flag(self, folders: Iterable[str]) -> None:
        if not all(map(self.remote.flag, sorted(folders))):
            raise _Conflict(self.remote.url)

    def push(self, *, whole: bool = False) -> bool:
        """Upload what changed in the copy, then delete what left it. Returns whether any did.

        Each new or deleted folder is flagged meanwhile. With `whole`, the entire folder is.
        """
        local = _local_files(self.folder)
        changed = {name for name in local if local[name] != self.here.get(name)}
        removed = self.here.keys() - local.keys()
        if not changed and not removed:
            return False
        listing = self.remote.listing()
        new = {""} if whole else _whole_folders(changed, self.here)
        inside = {name for name in listing if not new.isdisjoint(folders_of(name))}
        self._check_alone(listing, (), changed | inside)
        self._discard_incomplete()
        self._flag(new)
        grouped = {name for name in changed if not new.isdisjoint(folders_of(name))}
        self.remote.upload(grouped, self.folder)
        listing = self.remote.listing()
        self._check_alone(listing, grouped | {folder + FLAG for folder in new}, ())
        if not grouped <= listing.keys():
            raise _Conflict(self.remote.url)
        if whole:
            self.remote.delete(removed)
        self.remote.unflag(new)
        # A JSON file vouches for the files beside it, so it goes after them.
        if single := changed - grouped:
            self.remote.upload({x for x in single if not x.endswith(".json")}, self.folder)
            self.remote.upload({x for x in single if x.endswith(".json")}, self.folder)
            listing = self.remote.listing()
        if not whole:
            old = _whole_folders(removed, local)
            self._flag(old)
            self.remote.delete(removed)
            self.remote.unflag(old)
        self.there = {name: self.there[name] for name in self.there.keys() - removed}
        self.there |= {name: listing.get(name, "") for name in changed}
        self.here = local
        return True

    def upload_beside(self, suffixes: Iterable[str]) -> str:
        """Upload the whole copy to the first vacant URL with one of these suffixes."""
        remotes = (Remote(self.remote.url + suffix) for suffix in suffixes)
        vacant = next(remote for remote in remotes if not remote.top_level())
        Mirror(vacant, self.folder, self._scratch).push(whole=True)
        return vacant.url


def fetched(path: PathLike) -> Path:
    """A local path as it is, or the up-to-date mirror of a URL, to read."""
    if not urls.is_url(path):
        return Path(path)
    url = urls.normalized(path)
    remote, home = Remote(url), urls.mirror_home(url)
    if _is_foreign(remote):
        raise MmcapError(f"{url} is not an mmcap data set, run or study.")
    mirror = Mirror(remote, urls.mirror_path(home, url), home / "download")
    index = home / "index.json"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        with suppress(OSError, ValueError):  # without its index, it is downloaded again
            mirror.there, mirror.here = json.loads(index.read_bytes())
        if not mirror.here and remote.top_level():
            note(f"downloading {url}")
        mirror.pull()
        write_json(index, [mirror.there, mirror.here])
    if "" in flagged(mirror.there):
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


@contextmanager
def writing(path: PathLike, *, whole: bool) -> Iterator[Path]:
    """Yield a mirror of a URL to write to. It is uploaded if the block succeeds.

    With `whole`, the output appears at once, at the end. Otherwise `push` uploads it as it grows.
    """
    url = urls.normalized(path)
    if _is_foreign(remote := Remote(url)):
        raise MmcapError(f"{url} exists and holds other files. Choose another --out.")
    with _own_home(url) as home:
        mirror = Mirror(remote, urls.mirror_path(home, url), home / "download")
        mirror.pull()
        token = _writing.set(_writing.get() if whole else (*_writing.get(), mirror))
        try:
            yield mirror.folder
        finally:
            _writing.reset(token)
        try:
            mirror.push(whole=whole)
        except _Conflict as conflict:
            if not whole:
                raise
            kept = mirror.upload_beside(f"-{number}" for number in count(2))
            raise MmcapError(
                f"{url} changed while this command ran, so it was left as it is. "
                f"This command's finished output is in {kept}."
            ) from conflict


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
    folder, suffixes = folder.resolve(), (f".{label}-{number}" for number in count(1))
    mirror = next((one for one in _writing.get() if one.folder == folder), None)
    if mirror is not None:
        name = mirror.upload_beside(suffixes)
        shutil.rmtree(folder)
    else:
        paths = (folder.with_name(folder.name + suffix) for suffix in suffixes)
        name = urls.named(folder.rename(next(path for path in paths if not path.exists())))
    push()
    return name
