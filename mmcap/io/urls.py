"""Telling URLs from paths, and naming a URL in place of its local mirror."""

import hashlib
import os
import re
from pathlib import Path

from platformdirs import user_cache_path

from mmcap.io.errors import MmcapError

_SCHEMES = {"gs": "gs", "gcs": "gs", "s3": "s3"}
# `Path` turns gs://bucket into gs:/bucket. A scheme of one letter is a Windows drive, and
# fsspec chains several with "::".
_URL = re.compile(r"([a-z][\w+.-]+(?:::[\w+.-]+)*):(?:/+|$)(.*)", re.IGNORECASE | re.DOTALL)


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and bool(_URL.match(os.fsdecode(path)))


def spelled(path: str | os.PathLike[str]) -> str:
    """A URL with both of its slashes."""
    return _URL.sub(r"\1://\2", os.fsdecode(path))


def is_plain(name: str) -> bool:
    """Whether a relative name with slashes stays below the folder that it is joined to."""
    forbidden = "\\\0:" if os.name == "nt" else "\\\0"
    return not (set(name.split("/")) & {"", ".", ".."} or set(name) & set(forbidden))


def normalized(path: str | os.PathLike[str]) -> str:
    """The one spelling of a URL. Raises an MmcapError if mmcap cannot use it."""
    url = spelled(path)
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in _SCHEMES:
        raise MmcapError(
            f"{url} is a URL of the unsupported scheme {scheme}. Use gs://, s3:// or a local path."
        )
    rest = re.sub("/+", "/", rest).rstrip("/")
    if not is_plain(rest):
        raise MmcapError(f"{url} must name a bucket and a folder, without . or .. or a backslash.")
    return f"{_SCHEMES[scheme.lower()]}://{rest}"


def mirrors_folder() -> Path:
    return Path(os.environ.get("MMCAP_MIRROR") or user_cache_path("mmcap") / "mirror").resolve()


def mirror_home(url: str, writer: int | None = None) -> Path:
    """The folder that holds a URL's mirror. Readers share one, and each writer has its own."""
    digest = hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
    return mirrors_folder() / (digest if writer is None else f"{digest}-{writer}")


def mirror_path(home: Path, url: str) -> Path:
    """The path spells out the URL, so that `named` can recover it from any text."""
    return home / url.replace("://", "/", 1)


def named(text: object) -> str:
    """A path or a message, with each path in a mirror replaced by its URL."""
    mirror = re.escape(str(mirrors_folder())) + r"/[0-9a-f]{16}(?:-\d+)?/(\w+)/"
    return re.sub(mirror, r"\1://", str(text))
