"""Sentences to vectors, by SigLIP's text tower."""

import string
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from flax import linen as nn
from jaxtyping import Float, Int
from sentencepiece import SentencePieceProcessor

from mmcap.base import devices, hosts
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.data.recipe import Recipe
from mmcap.data.store import Store
from mmcap.kernels.precision import matmul_precision
from mmcap.vision import siglip
from mmcap.vision.networks import check_digest, on_devices, unfit
from mmcap.vision.published import fetch, fetch_file

LANGUAGE = "en"  # the only one that SigLIP was trained on
MATCH = "siglip_cosine"  # the name of the score that `SentenceEncoder.match` gives

_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 16, 256
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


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
        published = fetch(backbone or recipe.backbone, "--backbone")
        check_digest(recipe, "backbone", published.name, published.digest)
        if published.config.get("model_type") != "siglip":
            raise MmcapError(
                f"{published.name} embeds no sentences. Only SigLIP does, so this needs a model or "
                "features that use `siglip`. `mmcap match` can score the captions of any model."
            )
        try:
            self._module, params = siglip.build_text(published)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            raise unfit(published.name, error) from error
        path = fetch_file(published.name, "spiece.model", "--backbone")
        try:
            self._pieces = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise MmcapError(f"cannot read {path}. Delete it and fetch it again.") from error
        self.name, self.digest = published.name, published.digest
        # The recipe by which the other tower embeds photographs in the same space
        size = siglip.image_size(published)
        self.recipe = Recipe(self.name, size=size, digests={"backbone": self.digest})
        self._length, self._params = len(params["positions"]), on_devices(params)

    def tokens(self, sentences: Sequence[str]) -> Int[np.ndarray, "sentences length"]:
        """As in SigLIP's training: no capitals or punctuation, and EOS up to the full length."""
        tokens = np.full((len(sentences), self._length), self._pieces.eos_id(), np.int32)
        for row, sentence in zip(tokens, sentences, strict=True):
            words = sentence.lower().translate(_WITHOUT_PUNCTUATION).split()
            ids = self._pieces.encode(" ".join(words))[: self._length - 1]
            row[: len(ids)] = ids
        return tokens

    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentences width"]:
        """A vector of unit length for each sentence. Each host computes all of them."""
        tokens, places = np.unique(self.tokens(sentences), axis=0, return_inverse=True)
        most = _ROWS_ON_A_CPU if devices.on_cpu() else _ROWS_ON_AN_ACCELERATOR
        vectors = []
        with hosts.alone():
            size = min(devices.padded_rows(most), devices.common_rows(len(tokens)))
            for start in range(0, len(tokens), size):
                rows = np.minimum(np.arange(start, start + size), len(tokens) - 1)
                vectors.append(_compiled(self._module)(self._params, tokens[rows]))
        return np.concatenate(vectors)[places.ravel()]

    def match(
        self, captions: Sequence[str], photographs: Float[np.ndarray, "captions width"]
    ) -> Float[np.ndarray, " captions"]:
        """100 times the cosine of each caption's vector and that of its photograph."""
        photographs = photographs.astype(np.float64)
        products = (self(captions) * photographs).sum(axis=1)
        return 100 * products / np.linalg.norm(photographs, axis=1)
