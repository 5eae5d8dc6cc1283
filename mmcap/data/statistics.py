"""Statistics of a data set: the size and look of its features, and counts of its text."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from mmcap.data.store import Split
from mmcap.io.errors import some
from mmcap.text.tokenizer import tokenizer_for

_CHUNK_BYTES = 1 << 24
_SAMPLE = 2000


@dataclass(frozen=True)
class Profile:
    rows: int
    mean: list[FiniteFloat]  # of each dimension
    size: FiniteFloat  # the root mean square of all values


def feature_rows(split: Split, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The array behind a model's input, and the split's rows of it."""
    if name == "image" and "image" in split.arrays:
        return split.arrays["image"], split.rows
    first, stop = split.arrays["object_offsets"][[split.rows.min(), split.rows.max() + 1]]
    return split.arrays["object_features"], np.arange(first, stop)


def _chunks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    return (array[rows[start : start + step]] for start in range(0, len(rows), step))


def mean_of(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sums = (chunk.sum(axis=0, dtype=np.float64) for chunk in _chunks(array, rows))
    return sum(sums, np.zeros(array.shape[1])) / max(1, len(rows))


def root_mean_square(array: np.ndarray, rows: np.ndarray, centre: np.ndarray | int = 0) -> float:
    squares = (np.square(chunk - centre, dtype=np.float64).sum() for chunk in _chunks(array, rows))
    return math.sqrt(sum(squares) / max(1, len(rows) * array.shape[1]))


def profile(split: Split, name: str) -> Profile:
    """Describe an evenly spaced sample of the input `name`, which is image or objects."""
    array, rows = feature_rows(split, name)
    rows = np.sort(rows)[:: 1 + len(rows) // _SAMPLE]
    mean = [float(f"{value:.4g}") for value in mean_of(array, rows)]
    return Profile(len(rows), mean, root_mean_square(array, rows))


def look_unrelated(known: Profile, other: Profile) -> bool:
    """Whether the dimensions' means have nothing in common, where there is enough to tell.

    One extractor's means correlate by over 0.5 even between dogs and all of Flickr8k, and two
    extractors' by about 0.
    """
    distinctive = np.std(known.mean) > 3 * known.size / math.sqrt(max(1, known.rows))
    if other.rows < 20 or not 64 <= len(known.mean) == len(other.mean) or not distinctive:
        return False
    return bool(np.std(other.mean) == 0 or np.corrcoef(known.mean, other.mean)[0, 1] < 0.2)


Sentences = dict[str, dict[str, list[tuple[str, ...]]]]  # tokens by image and language


def sentences_of(split: Split) -> Sentences:
    return {
        str(image): {
            lang: [tuple(tokenizer_for(None, lang).tokenize(text)) for text in own]
            for lang, own in texts.items()
        }
        for image, texts in zip(split.ids, split.texts, strict=True)
    }


def word_counts(sentences: Sentences, lang: str) -> Counter[str]:
    return Counter(
        word for own in sentences.values() for text in own.get(lang, ()) for word in text
    )


def _spread(values: Sequence[int] | np.ndarray) -> dict[str, float]:
    return {"min": int(np.min(values)), "mean": float(np.mean(values)), "max": int(np.max(values))}


def _language(sentences: Sentences, lang: str, vocabulary: Container[str] | None) -> dict[str, Any]:
    groups = [own[lang] for own in sentences.values() if lang in own]
    counts = word_counts(sentences, lang)
    known = sum(n for word, n in counts.items() if vocabulary is not None and word in vocabulary)
    return {
        "images": len(groups),
        "captions": sum(map(len, groups)),
        "words_per_caption": _spread([len(text) for group in groups for text in group] or [0]),
        "distinct_words": len(counts),
        "coverage": 100 * known / counts.total() if vocabulary is not None and counts else None,
    }


def describe_split(
    split: Split, sentences: Sentences, vocabularies: Mapping[str, Container[str]]
) -> dict[str, Any]:
    """`coverage` is the share of the running words that the language's vocabulary has."""
    languages = sorted({lang for own in sentences.values() for lang in own})
    facts: dict[str, Any] = {
        "images": len(split),
        "languages": {
            lang: _language(sentences, lang, vocabularies.get(lang)) for lang in languages
        },
    }
    if "object_offsets" in split.arrays:
        counts = np.diff(split.arrays["object_offsets"])[split.rows]
        facts["objects"] = _spread(counts) | {"images_without": int((counts == 0).sum())}
    return facts


def overlaps(splits: Mapping[str, Sentences]) -> list[dict[str, Any]]:
    """The pairs of splits that share images."""
    pairs = (
        (a, b, sorted(splits[a].keys() & splits[b].keys())) for a, b in combinations(splits, 2)
    )
    return [
        {"splits": [a, b], "images": len(ids), "examples": ids[:3]} for a, b, ids in pairs if ids
    ]


def _shared(first: Sentences, first_lang: str, second: Sentences, second_lang: str) -> list[str]:
    """The images for which the two sides have a sentence in common."""
    return [
        image
        for image, own in first.items()
        if set(own.get(first_lang, ())) & set(second.get(image, {}).get(second_lang, ()))
    ]


def copied_across_languages(
    splits: Mapping[str, Sentences], languages: Sequence[str]
) -> Iterator[str]:
    for (name, sentences), (a, b) in product(splits.items(), combinations(languages, 2)):
        if images := _shared(sentences, a, sentences, b):
            yield (
                f"in {name}, {len(images):,} images have the same sentence in {a} and {b} "
                f"({some(images, 3)}), so their source sentence is also a reference"
            )


def leaks(
    ours: Mapping[str, Sentences],
    theirs: Mapping[str, Sentences],
    languages: Sequence[str],
    other: str,
) -> Iterator[str]:
    """What would flatter a model of our data that is scored on the other's held-out splits."""
    everything = {image: own for sentences in ours.values() for image, own in sentences.items()}
    for name in (name for name in theirs if name != "train"):
        held_out, where = theirs[name], f"the {len(theirs[name]):,} {name} images of {other}"
        if seen := ours.get("train", {}).keys() & held_out.keys():
            yield f"{len(seen):,} of {where} are training images here"
        for lang in languages:
            if images := _shared(everything, lang, held_out, lang):
                yield (
                    f"for {len(images):,} of {where}, a sentence in {lang} here is also a "
                    f"reference there. Do not score {lang} there after giving it as the source"
                )
