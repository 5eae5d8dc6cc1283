"""Checking the batch that a model is given. This happens while tracing, and costs nothing after."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mmcap.base.errors import MmcapError, some
from mmcap.data.batches import ARRAYS

Inputs = Mapping[str, Any]

_ADVICE = {
    "image": "Prepare the data set with --features, or turn off the model's `image`.",
    "objects": "Prepare the data set with --objects, or pass objects=False to the model.",
    "source": "Open the data set with a `source` language.",
    "tokens": "Take it from `Dataset.batches`. What `Dataset.inputs` yields is for decoding.",
}


def as_arrays(batch: Any) -> dict[str, Any]:
    """Check the shapes of the documented arrays, and convert them. Other keys pass as they are."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch must be a dict of arrays, not {reprlib.repr(batch)}.")
    arrays = {name: jnp.asarray(x) for name, x in batch.items() if name in ARRAYS}
    if not arrays:
        raise MmcapError(f"the batch has none of the keys {some(ARRAYS, 20)}.")
    rows = next(iter(arrays.values())).shape[:1]
    for name, array in arrays.items():
        dtype, axes = ARRAYS[name]
        if array.ndim != len(axes) or array.shape[:1] != rows:
            raise MmcapError(
                f"the batch's {name!r} has the shape {array.shape}. It must have the axes "
                f"({', '.join(axes)}), and all arrays must have the same number of rows."
            )
        if jnp.issubdtype(dtype, jnp.integer) and not jnp.issubdtype(array.dtype, jnp.integer):
            raise MmcapError(f"the batch's {name!r} must hold integers, not {array.dtype}.")
        arrays[name] = array.astype(dtype)
    return {**batch, **arrays}


def require(batch: Inputs, names: Iterable[str]) -> None:
    """Refuse a batch that lacks one of these arrays."""
    for name in names:
        if name not in batch:
            advice = _ADVICE.get(name, "")
            raise MmcapError(f"this model needs {name!r}, which the batch lacks. {advice}".strip())
        if name == "objects":
            require(batch, ["object_count"])


def batch_size(batch: Mapping[str, Array]) -> Any:
    return next(x.shape[0] for name, x in batch.items() if name in ARRAYS)
