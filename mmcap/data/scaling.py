"""The centring and scaling of features, which a model's first linear map could absorb."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from jaxtyping import Float
from pydantic import Field, FiniteFloat

from mmcap.config.keys import DataConfig
from mmcap.data.statistics import feature_rows, mean_of, root_mean_square
from mmcap.data.store import Split

_LENGTH = 8.0  # of a typical centred vector. It was chosen on Flickr8k's validation split.
_MOST_ROWS = 100_000  # that the centre is taken from

# What is subtracted, and what the rest is multiplied by. XLA turns some divisions into a product,
# which rounds differently from NumPy's division, so the host and the device both multiply.
Terms = tuple[Float[np.ndarray, " #width"], np.float32]


@dataclass(frozen=True)
class Scaling:
    """A model reads `(features - centre) / scale`."""

    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    centre: list[FiniteFloat] = field(default_factory=list)  # empty if nothing is subtracted

    @cached_property
    def terms(self) -> Terms:
        return np.array(self.centre or [0], np.float32), np.float32(1 / self.scale)


def centring(array: np.ndarray, rows: np.ndarray, config: DataConfig) -> Scaling:
    """What gives these rows a mean of zero, and lengths whose root mean square is the config's."""
    rows = np.sort(rows)[:: 1 + len(rows) // _MOST_ROWS]
    centre = mean_of(array, rows).astype(np.float32)
    length = root_mean_square(array, rows, centre) * math.sqrt(len(centre))
    scale = length / (config.feature_length or _LENGTH)
    return Scaling(scale or 1.0, [float(str(value)) for value in centre])  # in the fewest digits


def fit_scaling(split: Split, name: str, config: DataConfig) -> Scaling:
    """The scaling of the input `name`, which is image or objects."""
    if config.normalize == "rms":  # the image vectors' scale serves the objects too
        array, rows = feature_rows(split, "image")
        scale = root_mean_square(array, rows) or 1.0
        if config.feature_length is not None:
            scale = scale * math.sqrt(array.shape[1]) / config.feature_length
        return Scaling(scale)
    if config.normalize:
        return centring(*feature_rows(split, name), config)
    return Scaling()


def noise_deviation(scaling: Scaling, config: DataConfig) -> float:
    """For centred vectors, `data.text_noise` is a share of the features' own deviation."""
    if not scaling.centre:
        return config.text_noise
    return config.text_noise * (config.feature_length or _LENGTH) / math.sqrt(len(scaling.centre))


def terms_of(scalings: Mapping[str, Scaling]) -> dict[str, Terms]:
    return {name: scaling.terms for name, scaling in scalings.items()}


def scaled(batch: Mapping[str, Any], terms: Mapping[str, Terms]) -> dict[str, Any]:
    """A batch of NumPy's or JAX's arrays, as the model reads it. Padding objects stay zero."""
    result = dict(batch)
    for name in terms.keys() & batch.keys():
        centre, factor = terms[name]
        if name == "objects":
            real = np.arange(batch[name].shape[1])[None] < batch["object_count"][:, None]
            result[name] = (batch[name] - centre[None, None]) * (real * factor)[:, :, None]
        else:
            result[name] = (batch[name] - centre[None]) * factor
    return result
