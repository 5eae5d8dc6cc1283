"""Opening one run, or several that decode together."""

from collections.abc import Sequence

from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths
from mmcap.runs.run import Run, open_run

RunNames = PathLike | Sequence[PathLike]


def open_runs(names: RunNames) -> list[Run]:
    """The first run gives an ensemble its data set and decoding settings."""
    runs = [open_run(name) for name in as_paths(names)]
    if not runs:
        raise MmcapError("name at least one run.")
    for other in runs[1:]:
        if other.vocabulary.tokens != runs[0].vocabulary.tokens:
            raise MmcapError(
                f"{runs[0].path} and {other.path} have different vocabularies, so they cannot "
                "decode together. Train them on the same data with the same data.* keys."
            )
    return runs
