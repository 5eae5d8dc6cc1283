"""CIDEr-D over arrays of n-grams, fast enough to reward every sample of a training step.

pycocoevalcap's class can take document frequencies only from the images that it scores.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Sentences = Sequence[Sequence[str]]  # each is a list of words

_ORDERS = 4
_SIGMA = 6.0


def _mixed(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each key with its number. A collision is too rare to move a score."""
    keys = (keys ^ numbers.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return (keys ^ (keys >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)


class _Grams(NamedTuple):
    """A row for each distinct n-gram of each sentence."""

    keys: np.ndarray
    sentences: np.ndarray
    orders: np.ndarray  # n - 1
    counts: np.ndarray


def _owners(groups: Sequence[Sequence[object]]) -> Int[np.ndarray, " members"]:
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def _bigrams(sentences: Sentences) -> np.ndarray:
    """Each sentence's number of bigrams, which pycocoevalcap uses as its length."""
    return np.maximum(0, [len(words) - 1 for words in sentences])


class Cider:
    """Scores captions against references whose n-grams are counted once, in advance.

    Args:
        references: For each image, its references as lists of tokens.
        documents: Other images' references, from which to take the n-grams' document
            frequencies. By default those come from `references`.
    """

    def __init__(
        self, references: Sequence[Sentences], documents: Sequence[Sentences] | None = None
    ) -> None:
        self._ids: dict[str, int] = {}
        sentences, images = list(chain(*references)), _owners(references)
        grams = self._grams(sentences)
        documents = references if documents is None else documents
        seen = grams if documents is references else self._grams(list(chain(*documents)))
        once = np.unique(_mixed(seen.keys, _owners(documents)[seen.sentences]), return_index=True)
        self._known, frequencies = np.unique(seen.keys[once[1]], return_counts=True)
        self._rarest = np.log(len(documents))
        self._idf = self._rarest - np.log(frequencies)
        weights, norms = self._weigh(grams)
        places = _mixed(grams.keys, images[grams.sentences])
        order = np.argsort(places)
        self._places, self._weights, self._norms = places[order], weights[order], norms[order]
        self._lengths = _bigrams(sentences)[grams.sentences[order]]
        self._sizes = np.bincount(images)

    def _grams(self, sentences: Sentences) -> _Grams:
        ids, owners = self._ids, _owners(sentences)
        words = np.array([ids.setdefault(w, len(ids) + 1) for w in chain(*sentences)], np.uint64)
        keys, found = np.zeros_like(words), []
        for order in range(_ORDERS):
            keys = _mixed(keys[: len(words[order:])], words[order:])
            within = np.flatnonzero(owners[: len(keys)] == owners[order:])
            found.append((keys[within], owners[within], np.full(len(within), order)))
        keys, owners, orders = map(np.concatenate, zip(*found, strict=True))
        _, first, counts = np.unique(_mixed(keys, owners), return_index=True, return_counts=True)
        return _Grams(keys[first], owners[first], orders[first], counts)

    def _weigh(self, grams: _Grams) -> tuple[np.ndarray, np.ndarray]:
        """Each n-gram's tf-idf, and the norm of its sentence's vector of that order."""
        place = np.searchsorted(self._known, grams.keys) % len(self._known)
        idf = np.where(self._known[place] == grams.keys, self._idf[place], self._rarest)
        weights, vectors = grams.counts * idf, grams.sentences * _ORDERS + grams.orders
        norms = np.sqrt(np.bincount(vectors, weights**2))[vectors]
        return weights, np.where(norms > 0, norms, 1)

    def __call__(
        self, captions: Sentences, images: Int[np.ndarray, " captions"]
    ) -> Float[np.ndarray, " captions"]:
        """Each caption's CIDEr-D against the references of its image, from 0 to 10.

        That is the cosine between clipped tf-idf vectors times a Gaussian length penalty,
        averaged over n-gram orders and references, and multiplied by 10.
        """
        grams = self._grams(captions)
        weights, norms = self._weigh(grams)
        places = _mixed(grams.keys, images[grams.sentences])
        first, stop = (np.searchsorted(self._places, places, side) for side in ("left", "right"))
        ours = np.repeat(np.arange(len(places)), stop - first)
        theirs = first[ours] + np.arange(len(ours)) - np.searchsorted(ours, ours)
        shared = np.minimum(weights[ours], self._weights[theirs]) * self._weights[theirs]
        gaps = _bigrams(captions)[grams.sentences[ours]] - self._lengths[theirs]
        terms = shared / (norms[ours] * self._norms[theirs]) * np.exp(-(gaps**2) / (2 * _SIGMA**2))
        totals = np.bincount(grams.sentences[ours], terms, len(captions))
        return 10 * totals / _ORDERS / self._sizes[images]
