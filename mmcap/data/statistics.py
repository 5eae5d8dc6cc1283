"""Facts about a data set that are worth knowing before training on it or quoting a score."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from mmcap.base.errors import some
from mmcap.data.store import Split
from mmcap.text.tokenizer import tokenizer_for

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
