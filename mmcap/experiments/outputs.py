"""A folder of output files, in which nothing that appears while a command runs is replaced."""

from pathlib import Path

from mmcap.base.errors import MmcapError
from mmcap.base.tables import Rows, as_csv
from mmcap.base.writing import NOTHING, is_vacant, snapshot, staged


class OutputFolder:
    """Make it when the command begins. Only the files that are there by then may be replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        entries = path.iterdir() if path.is_dir() else []
        self._before = {entry.name: snapshot(entry) for entry in entries if entry.is_file()}

    @classmethod
    def checked(cls, path: Path, overwrite: bool, option: str) -> "OutputFolder":
        """Refuse a folder that has files, unless they may be overwritten."""
        if not (is_vacant(path) or (overwrite and path.is_dir())):
            raise MmcapError(f"{path} exists. Choose another {option}, or pass --overwrite.")
        return cls(path)

    def write(self, name: str, content: str | bytes) -> None:
        with staged(self.path / name, replacing=self._before.get(name, NOTHING)) as new:
            new.write_bytes(content.encode() if isinstance(content, str) else content)

    def write_csv(self, name: str, rows: Rows) -> None:
        self.write(name, as_csv(rows))
