"""The weights of a packed run: one set, with nothing to resume from."""

from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mmcap.base.errors import MmcapError
from mmcap.base.files import parse_json, read_utf8, split_lines
from mmcap.runs.history import History, check_history

WEIGHTS, METRICS_FILE = "weights.safetensors", "metrics.jsonl"


def write_weights(folder: Path, params: Any, dtype: type) -> None:
    arrays: dict[str, np.ndarray] = {
        name: np.asarray(x, dtype) for name, x in flatten_dict(params, sep="/").items()
    }
    if not all(np.isfinite(x).all() for x in arrays.values()):
        raise MmcapError("these weights are too large for half precision.")
    (folder / WEIGHTS).write_bytes(save(arrays))  # save_file would let only the owner read it


class Packed:
    """Reads as a run's `Checkpoints` do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def history(self) -> History:
        path = self._folder / METRICS_FILE
        lines = filter(str.strip, split_lines(read_utf8(path), path))
        return check_history([parse_json(line, path) for line in lines], path)

    def best_params(self) -> Any:
        try:
            arrays = load_file(self._folder / WEIGHTS)
        except (SafetensorError, TypeError) as error:
            raise MmcapError(
                f"{self._folder / WEIGHTS} is damaged ({error}). Restore it from a copy."
            ) from error
        return unflatten_dict({name: x.astype(np.float32) for name, x in arrays.items()}, sep="/")
