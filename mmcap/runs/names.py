"""Finding a run by its folder, or by the name of a trained model that comes with mmcap."""

from pathlib import Path

from mmcap.base.files import PathLike, shipped_folder

MARKER = "run.json"
SHIPPED = shipped_folder("checkpoints")


def is_run(folder: Path) -> bool:
    return (folder / MARKER).exists()


def shipped_runs() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(SHIPPED.glob(f"*/{MARKER}"))}


def locate_run(name: PathLike) -> Path:
    """A run of the user's comes before a shipped one."""
    return Path(name) if is_run(Path(name)) else shipped_runs().get(str(name), Path(name))
