"""CHAIR (Rohrbach et al., 2018), which counts the objects that a caption invents.

An object is invented if neither the image's instance annotations nor its references have it. Words
are matched as in the authors' scorer, so that figures compare.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
from sentencex import segment

from mmcap.data.captions import ImageId
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import read_json, read_utf8
from mmcap.io.validation import Many, validate
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Scores, Statistics, Totals

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# Pairs of words that stand for one, besides the synonyms that have two words. "baby" and
# "passenger" would otherwise be a person, and "train track" a train.
_PAIRS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS.split()},
    **{pair: pair for pair in ("home plate", "train track", "motor bike")},
    "passenger jet": "jet",
    "passenger train": "train",
    "toilet seat": "toilet",
    "wine glas": "wine glass",  # which is what taking the singular makes of it
}


@dataclass(frozen=True)
class _Image:
    id: ImageId
    file_name: str = ""


@dataclass(frozen=True)
class _Instance:
    image_id: ImageId
    category_id: int


@dataclass(frozen=True)
class _Category:
    id: int
    name: str


@dataclass(frozen=True)
class _File:
    categories: Many[_Category]
    images: Many[_Image]
    annotations: Many[_Instance]


@cache
def _synonyms() -> dict[str, str]:
    """The object that each word names."""
    lines = read_utf8(Path(__file__).with_name("chair_synonyms.txt")).splitlines()
    groups = (line.split(", ") for line in lines if not line.startswith("#"))
    return {word: group[0] for group in groups for word in group}


def read_instances(path: Path) -> dict[str, set[str]]:
    """The objects of each image of COCO's instances file, by its id and by its file's name."""
    content = validate(_File, read_json(path), f"{path}, as COCO's instance annotations")
    names = {one.id: _synonyms().get(one.name.strip().lower()) for one in content.categories}
    objects: dict[str, set[str]] = {str(image.id): set() for image in content.images}
    for one in content.annotations:
        if (name := names.get(one.category_id)) is None:
            raise MmcapError(
                f"{path} has the category {one.category_id}, which is none of COCO's 80 objects. "
                "CHAIR is defined only for those."
            )
        objects.setdefault(str(one.image_id), set()).add(name)
    files = {PurePosixPath(x.file_name).name: objects[str(x.id)] for x in content.images}
    return files | objects


def mentioned(caption: str) -> list[str]:
    """The objects that a caption names, each as often as it does."""
    from nltk import word_tokenize  # these take a second to load
    from textblob.en.inflect import singularize

    sentences = (word_tokenize(x.lower(), preserve_line=True) for x in segment("en", caption))
    left, words = [singularize(word) for own in sentences for word in own], []
    while left:
        pair = " ".join(left[:2])
        if pair in _PAIRS or pair in _synonyms():
            words.append(_PAIRS.get(pair, pair))
            del left[:2]
        else:
            words.append(left.pop(0))
    if "toilet" in words:
        words = [word for word in words if word != "seat"]
    return [_synonyms()[word] for word in words if word in _synonyms()]


def _annotated(references: ReferenceSet) -> list[set[str]]:
    known: Mapping[str, set[str]] | None = references.options.instances
    if references.lang != "en":
        raise MetricError(f"CHAIR is defined for English, and not for {references.lang!r}.")
    if known is None:
        raise MetricError("CHAIR needs COCO's instance annotations. Pass them with --instances.")
    names = [PurePosixPath(str(image)).name for image in references.ids]
    if lacking := [name for name in names if name not in known]:
        raise MetricError(f"the instances lack {len(lacking):,} of the images: {some(lacking)}.")
    return [known[name] for name in names]


def _counts(captions: Sequence[str], references: ReferenceSet) -> np.ndarray:
    """For each caption, the number of its objects that are invented, and of all its objects."""
    rows = []
    for caption, annotated, own in zip(
        captions, _annotated(references), references.raw, strict=True
    ):
        present, named = annotated.union(*map(mentioned, own)), mentioned(caption)
        rows.append([sum(one not in present for one in named), len(named)])
    return np.array(rows)


def _by_sentence(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    invents = _counts(captions, references)[:, 0] > 0
    return Statistics(np.stack([invents, np.ones(len(invents))], axis=1))


def _by_instance(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    return Statistics(_counts(captions, references))


def _share(totals: Totals, lang: str) -> Scores:
    return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)


CHAIR = [
    Metric(name=name, statistics=rows, reduce=_share, higher_is_better=False, check=_annotated)
    for name, rows in (("chair_s", _by_sentence), ("chair_i", _by_instance))
]
