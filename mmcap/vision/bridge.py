"""The linear map from a caption's vector to the expected vector of its photograph.

SigLIP puts photographs and sentences in two separate regions of its space, and a sentence's vector
also holds its wording, which no photograph shows. The map closes that gap, so that a model which
has learnt from sentences can read photographs.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save

from mmcap.base.errors import MmcapError

SHIPPED = Path(__file__).with_name("bridge.safetensors")
_PRIOR_WEIGHT = 2.0  # of ridge regression, for vectors of unit length

Vectors = Float[np.ndarray, "rows width"]


class Bridge(NamedTuple):
    kernel: Float[np.ndarray, "width width"]
    bias: Float[np.ndarray, " width"]

    def __call__(self, sentences: Vectors) -> Vectors:
        return sentences.astype(np.float32) @ self.kernel.astype(np.float32) + self.bias

    @classmethod
    def fit(cls, sentences: Vectors, photographs: Vectors) -> "Bridge":
        """Ridge regression on pairs, which shrinks the map toward a multiple of the identity."""
        sentences, photographs = sentences.astype(np.float64), photographs.astype(np.float64)
        x, y = sentences - sentences.mean(axis=0), photographs - photographs.mean(axis=0)
        if not (spread := (x * x).sum()):
            raise MmcapError("--pairs needs training photographs with different captions.")
        slope, identity = (x * y).sum() / spread, np.eye(x.shape[1])
        rest = np.linalg.solve(x.T @ x + _PRIOR_WEIGHT * identity, x.T @ (y - slope * x))
        kernel = (slope * identity + rest).astype(np.float16)
        bias = photographs.mean(axis=0) - sentences.mean(axis=0) @ kernel
        return cls(kernel, bias.astype(np.float32))

    @classmethod
    def shipped(cls, name: str, digest: str) -> "Bridge":
        """The map that comes with mmcap, if it is for the network with this name and digest."""
        with safe_open(SHIPPED, "numpy") as file:
            if file.metadata()["digest"] != digest:
                raise MmcapError(
                    f"mmcap knows how captions relate to photographs only for its own `siglip`, "
                    f"and not for {name}. Pass a data set of photographs and captions with --pairs."
                )
            return cls(*map(file.get_tensor, cls._fields))

    def ship(self, digest: str) -> None:
        SHIPPED.write_bytes(save(self._asdict(), {"digest": digest}))
