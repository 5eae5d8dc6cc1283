"""Reading the runs of earlier format versions. Their files are never changed for that."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmcap.config.keys import Config

_TASK = re.compile(r"(\S+) from (the image)?.*?(?:a sentence in (\S+))?")
_ZEROS = bytes(4096)


def _with_arrays(data: Any) -> Any:
    if not isinstance(data, dict) or not isinstance(summary := data.get("summary", {}), dict):
        return data
    shapes = [key for key in summary if key.startswith("shape of ")]
    return data | {"arrays": [key.removeprefix("shape of ") for key in shapes]}


def _task(text: Any) -> Any:
    if not (found := _TASK.fullmatch(str(text))):
        return text
    return {"lang": found[1], "sees": bool(found[2]), "source": found[3]}


def upgraded_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Before features were centred, `data.normalize=true` only scaled them."""
    return {**keys, "data.normalize": "rms" if keys.get("data.normalize", True) else False}


def upgraded(content: dict[str, Any], config: Config) -> dict[str, Any]:
    """The content of `run.json` as version 4 has it. Damaged parts are left for validation."""
    content = content | {"data": _with_arrays(content.get("data"))}
    scaling = {"scale": content.pop("scale", None)}
    content["scalings"] = {"image": scaling, "objects": scaling}
    for key, convert in (("more_data", _with_arrays), ("tasks", _task)):
        if isinstance(content.get(key), list):
            content[key] = list(map(convert, content[key]))
    # Before tokenisers could be chosen, every language was split and scored with ptb.
    if content.get("tokenizer") is None:
        content.pop("tokenizer", None)
        return content | {"scoring_tokenizer": "ptb"}
    return content | {"scoring_tokenizer": config.data.tokenizer}


def has_zeroed_block(weights: Mapping[str, np.ndarray], config: Config) -> bool:
    """Notice the usual damage in packed weights from before version 4, which have no checksum.

    The built-in models' matrices start at random, and even one that decays to zero keeps its signs.
    """
    if config.model.kind not in ("elliott", "mat", "translator", "transformer"):
        return False
    trained = (x for name, x in weights.items() if x.ndim > 1 and not name.startswith("recall/"))
    return any(_ZEROS[: matrix.nbytes] in matrix.tobytes() for matrix in trained)
