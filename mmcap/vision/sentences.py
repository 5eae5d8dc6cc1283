"""Sentences to vectors by SigLIP's text tower, and from those to the vectors of photographs."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import linen as nn
from jaxtyping import Float, Int
from safetensors import safe_open
from safetensors.numpy import save
from sentencepiece import SentencePieceProcessor

from mmcap.data.store import Recipe, Store
from mmcap.distributed import devices, hosts
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError
from mmcap.kernels.matmul import matmul_precision
from mmcap.vision import siglip
from mmcap.vision.extractor import check_digest, on_devices
from mmcap.vision.published import Published

LANGUAGE = "en"  # the only one that SigLIP was trained on
MATCH = "siglip_cosine"  # the name of the score that `SentenceEncoder.match` gives

_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 16, 256
_SIGLIP_2_TOKENS = 256_000  # its config differs from SigLIP's in nothing else
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BRIDGE = Path(__file__).with_name("bridge.safetensors")
_PRIOR_WEIGHT = 2.0  # of ridge regression, for vectors of unit length

Vectors = Float[np.ndarray, "rows width"]


@cache
def _compiled(module: nn.Module) -> Callable[[Any, Any], Any]:
    def apply(params: Any, tokens: Any) -> Any:
        with matmul_precision("float32"):
            return module.apply({"params": params}, tokens)

    return devices.map_rows(apply)


def photograph_recipe(data: Store) -> Recipe:
    """How a data set's features were extracted, if they come from real photographs."""
    if data.origin.recipe is None or data.origin.from_text or "image" not in data.arrays:
        raise MmcapError(
            f"{data.path} has no features of photographs from `mmcap extract`. Prepare it with "
            "those of `mmcap extract --backbone siglip`."
        )
    return data.origin.recipe


def warn_of_language(lang: str | None) -> None:
    if lang not in (None, LANGUAGE):
        warn(f"SigLIP was trained on English, so its scores of captions in {lang!r} mean little.")


class SentenceEncoder:
    """The text tower of a recipe's backbone. `backbone` names another place for its weights."""

    def __init__(self, recipe: Recipe, backbone: str | None = None) -> None:
        published = Published(backbone or recipe.backbone)
        if published.kind != "siglip":
            raise MmcapError(
                f"{published.name} embeds no sentences. Only SigLIP does, so this needs a model or "
                "features that use `siglip`. `mmcap match` can score the captions of any model."
            )
        if published.config.get("text_config", {}).get("vocab_size") == _SIGLIP_2_TOKENS:
            raise MmcapError(
                f"{published.name} is a SigLIP 2, with which mmcap can extract features, but not "
                "embed sentences. Use `siglip`."
            )
        path = published.file("spiece.model")
        try:
            self._pieces = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise MmcapError(f"cannot read {path}. Delete it and fetch it again.") from error
        check_digest(recipe, published)
        with published.blamed():
            self._module, params = siglip.build_text(published)
        self.name, self.digest = published.name, published.digest
        # The recipe by which the other tower embeds photographs in the same space
        self.recipe = replace(
            recipe, backbone=self.name, detector=None, boxes=None, digests={"backbone": self.digest}
        )
        self._length, self._params = len(params["positions"]), on_devices(params)

    def tokens(self, sentence: str) -> Int[np.ndarray, "parts length"]:
        """As in SigLIP's training: no capitals or punctuation, and EOS up to the full length.

        A sentence that does not fit into one row is divided evenly among several.
        """
        words = sentence.lower().translate(_WITHOUT_PUNCTUATION).split()
        ids = self._pieces.encode(" ".join(words))
        count = max(1, math.ceil(len(ids) / (self._length - 1)))
        tokens = np.full((count, self._length), self._pieces.eos_id(), np.int32)
        for row, part in zip(tokens, np.array_split(ids, count), strict=True):
            row[: len(part)] = part
        return tokens

    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentences width"]:
        """A vector of unit length for each sentence. A long one gets the mean of its parts'."""
        parts = list(map(self.tokens, sentences))
        counts = np.array(list(map(len, parts)))
        if long := np.count_nonzero(counts > 1):
            note(f"SigLIP reads {long:,} of the {len(parts):,} captions in parts, as they are long")
        tokens, places = np.unique(np.concatenate(parts), axis=0, return_inverse=True)
        most = _ROWS_ON_A_CPU if devices.on_cpu() else _ROWS_ON_AN_ACCELERATOR
        vectors = []
        with hosts.alone():  # each host computes all of them
            size = min(devices.padded_rows(most), devices.common_rows(len(tokens)))
            for start in range(0, len(tokens), size):
                rows = np.minimum(np.arange(start, start + size), len(tokens) - 1)
                vectors.append(_compiled(self._module)(self._params, tokens[rows]))
        sums = np.add.reduceat(np.concatenate(vectors)[places.ravel()], counts.cumsum() - counts)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def match(
        self, captions: Sequence[str], photographs: Float[np.ndarray, "captions width"]
    ) -> Float[np.ndarray, " captions"]:
        """100 times the cosine of each caption's vector and that of its photograph."""
        photographs = photographs.astype(np.float64)
        products = (self(captions) * photographs).sum(axis=1)
        return 100 * products / np.linalg.norm(photographs, axis=1)


class Bridge(NamedTuple):
    """The linear map from a caption's vector to the expected vector of its photograph.

    SigLIP puts photographs and sentences in two separate regions of its space, and a sentence's
    vector also holds its wording. The map closes that gap.
    """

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
        with safe_open(_BRIDGE, "numpy") as file:
            if file.metadata()["digest"] != digest:
                raise MmcapError(
                    f"mmcap knows how captions relate to photographs only for its own `siglip`, "
                    f"and not for {name}. Pass a data set of photographs and captions with --pairs."
                )
            return cls(*map(file.get_tensor, cls._fields))

    def ship(self, digest: str) -> None:
        _BRIDGE.write_bytes(save(self._asdict(), {"digest": digest}))
