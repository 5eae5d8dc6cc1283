"""Published weights, from the Hugging Face hub or a folder."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from mmcap.base.console import note, quiet_logger
from mmcap.base.errors import MmcapError
from mmcap.base.files import read_json
from mmcap.data.recipe import is_hub_name

_WEIGHTS = "model.safetensors"
_FILES = ("config.json", _WEIGHTS)
_SHORT = {
    "dinov2": "facebook/dinov2-small",
    "resnet-50": "microsoft/resnet-50",
    "resnet-101": "microsoft/resnet-101",
    "siglip": "google/siglip-base-patch16-224",
    "vgg16": "timm/vgg16.tv_in1k",
    "detr": "facebook/detr-resnet-50",
}
# The commits that mmcap was tested with, and whose features the shipped models read.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
# The size of the weights at those commits.
_MEGABYTES = {
    "facebook/dinov2-small": 88,
    "facebook/detr-resnet-50": 167,
    "google/siglip-base-patch16-224": 813,
    "microsoft/resnet-50": 102,
    "timm/vgg16.tv_in1k": 553,
}

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Published:
    name: str  # on the hub, or an absolute path
    config: dict[str, Any]
    tensors: Tensors
    digest: str


def _from_hub(name: str, file: str, option: str) -> Path:
    """What is cached is used as it is, without asking the hub for anything newer."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # it sets up its logger

    revision = REVISIONS.get(name.lower())
    if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
        return Path(cached)
    size = _MEGABYTES.get(name.lower()) if file == _WEIGHTS else None
    note(f"downloading {file} of {name}" + (f" ({size} MB, needed only once)" if size else ""))
    try:
        with quiet_logger("huggingface_hub"):
            return Path(str(hf_hub_download(name, file, revision=revision)))
    except Exception as error:  # the hub's client raises its own kinds and its HTTP library's
        raise MmcapError(
            f"the model {name} is needed, and is neither cached nor downloadable "
            f"({type(error).__name__}). Copy {' and '.join(dict.fromkeys([*_FILES, file]))} from "
            f"https://huggingface.co/{name} into a folder, and pass that with {option} FOLDER."
        ) from error


def fetch_file(name: str, file: str, option: str) -> Path:
    """Another file of a network that `fetch` has found under this full name."""
    if not Path(name).is_dir():
        return _from_hub(name, file, option)
    if not Path(name, file).is_file():
        raise MmcapError(f"{name} must also hold {file}, as the hub has it.")
    return Path(name, file)


def fetch(name: str, option: str) -> Published:
    """`option` is the one by which a user names a folder in its place."""
    name = _SHORT.get(name.lower(), name)
    if (folder := Path(name)).is_dir():
        name, (config, weights) = str(folder.resolve()), (folder / file for file in _FILES)
        if not (config.is_file() and weights.is_file()):
            raise MmcapError(f"{folder} must hold {' and '.join(_FILES)}, as the hub has them.")
    elif is_hub_name(name):
        config, weights = (_from_hub(name, file, option) for file in _FILES)
    else:
        raise MmcapError(
            f"{name} is neither a folder nor a name on the hub, such as facebook/dinov2-small. "
            f"Pass one with {option}."
        )
    if not isinstance(settings := read_json(config), dict):
        raise MmcapError(f"{config} is no model's config. Copy it again.")
    try:
        tensors = load_file(weights)
    except (SafetensorError, TypeError) as error:
        raise MmcapError(
            f"cannot read {weights} ({error}). Delete it and fetch it again."
        ) from error
    with weights.open("rb") as file:
        return Published(name, settings, tensors, hashlib.file_digest(file, "sha256").hexdigest())
