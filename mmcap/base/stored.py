"""The JSON file that gives a stored folder's format and version."""

from pathlib import Path
from typing import Any

from mmcap.base.errors import MmcapError
from mmcap.base.files import read_utf8_json
from mmcap.base.writing import write_json


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read the JSON file that marks one of our stored formats, of this version or an earlier."""
    content = read_utf8_json(path) if path.is_file() else None
    if not isinstance(content, dict) or content.get("format") != f"mmcap {kind}":
        raise MmcapError(f"{path.parent} is not an mmcap {kind}: it has no valid {path.name}.")
    if content.get("version") not in range(1, version + 1):
        raise MmcapError(
            f"{path} has format version {content.get('version')!r:.20}, and this release reads "
            f"up to version {version}. Upgrade mmcap."
        )
    return content


def write_versioned(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_json(path, {"format": f"mmcap {kind}", "version": version, **content})


def open_folder(marker: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a folder's JSON file. Links and devices are refused, as the folder may be untrusted."""
    if marker.is_symlink() or marker.exists():
        for path in marker.parent.rglob("*"):
            if path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                raise MmcapError(
                    f"{path} is a link or a special file, which an mmcap {kind} must not hold. "
                    "If you trust it, put a copy of what it points to in its place."
                )
    return read_versioned(marker, kind, version)
