"""The names of the systems that a command compares, and the paths of their seeds."""

import glob
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths

Named = Mapping[str, PathLike | Sequence[PathLike]]
Systems = PathLike | Sequence[PathLike] | Named


def _split(path: Path) -> tuple[str | None, Path]:
    """Read `NAME=PATH`. A path that exists is never split, even if it has an equals sign."""
    name, _, rest = str(path).partition("=")
    if os.path.lexists(path) or not name or not rest or os.sep in name:
        return None, path
    return name, Path(rest)


def _expand(name: str, pattern: Path) -> list[Path]:
    if os.path.lexists(pattern) or glob.escape(str(pattern)) == str(pattern):
        return [pattern]
    if not (found := sorted(glob.glob(str(pattern)))):  # noqa: PTH207 (it may be absolute)
        raise MmcapError(f"nothing matches {pattern}, which was given for {name}.")
    return list(map(Path, found))


def _own_name(path: Path) -> str:
    if path.is_file():
        return Path(path.name.removesuffix(".gz")).stem
    return path.resolve().name


def name_systems(given: Systems) -> dict[str, list[Path]]:
    """Each system's seeds, from paths, from `NAME=PATH` strings, or from a dict by name.

    A path alone is a system named after its file or folder, or after the whole path if several
    share that name. Paths with the same NAME are seeds, and so are the matches of a pattern.
    """
    pairs: list[tuple[str | None, Path]]
    if isinstance(given, Mapping):
        if empty := [name for name, paths in given.items() if not as_paths(paths)]:
            raise MmcapError(f"the system {empty[0]} has no files. Give it at least one.")
        pairs = [(str(name), path) for name, paths in given.items() for path in as_paths(paths)]
    else:
        pairs = list(map(_split, as_paths(given)))
    uses = Counter(_own_name(path) for name, path in pairs if name is None)
    chosen = {name for name, _ in pairs}
    systems: dict[str, list[Path]] = {}
    for name, path in pairs:
        if name is not None:
            systems.setdefault(name, []).extend(_expand(name, path))
            continue
        own = _own_name(path)
        if uses[own] > 1 or own in chosen:
            own = str(path)
        if own in chosen:
            raise MmcapError(f"two systems are named {own}. Give each a name, as in NAME={path}.")
        systems[own] = [path]
    for name, paths in systems.items():
        if len({path.resolve() for path in paths}) < len(paths):
            raise MmcapError(f"{name} has the same path twice, which would count as two seeds.")
    return systems
