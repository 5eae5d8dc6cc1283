"""Several files of captions, put in the order of one set of references and scored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.names import ImageId
from mmcap.experiments.summary import Result
from mmcap.ingest.references import ReferenceFiles
from mmcap.ingest.results import Results
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.scoring import pair_up, score_captions


class Aligned(NamedTuple):
    ids: list[ImageId]
    references: list[list[str]]
    captions: dict[Path, list[str]]  # each file's, in the order of `ids`


def language_of_files(files: Mapping[Path, Results], lang: str | None) -> str | None:
    """The language that was asked for, else the one that the files state, if they state any."""
    stated = {given.lang: path for path, given in files.items() if given.lang}
    if lang is None and len(stated) > 1:
        listed = some(f"{path} in {code!r}" for code, path in stated.items())
        raise MmcapError(
            f"the captions are in different languages: {listed}. Compare one at a time."
        )
    for code, path in stated.items():
        if lang not in (None, code):
            warn(f"{path} says that its captions are in {code!r}. Scoring them as {lang!r}.")
    return lang or next(iter(stated), None)


def by_image(path: Path, given: Results, references: ReferenceFiles) -> dict[ImageId, str]:
    """A file's captions under the references' ids. Unknown and repeated ids are refused."""
    ids, captions = references.match(given, path)
    known = references.by_image
    ids, _ = pair_up(ids, captions, list(known), list(known.values()), path, references.where)
    return dict(zip(ids, captions, strict=True))


def in_order(
    path: Path, captions: Mapping[ImageId, str], ids: Sequence[ImageId], owner: object
) -> list[str]:
    """A file's captions for these images, which are those of `owner`."""
    if missing := [image for image in ids if image not in captions]:
        raise MmcapError(
            f"{path} has no caption for {len(missing):,} of the {len(ids):,} images of {owner} "
            f"({some(missing, 3)}). Systems can only be compared on the same images."
        )
    return [captions[image] for image in ids]


def align(files: Mapping[Path, Results], references: ReferenceFiles) -> Aligned:
    """Every file must describe the same images, which may be a subset of the references'."""
    found = {path: by_image(path, given, references) for path, given in files.items()}
    largest, known = max(found, key=lambda path: len(found[path])), references.by_image
    ids = [image for image in known if image in found[largest]]
    captions = {path: in_order(path, own, ids, largest) for path, own in found.items()}
    return Aligned(ids, [known[image] for image in ids], captions)


def score_seeds(
    seeds: Mapping[Path, Sequence[str]], references: ReferenceSet, metrics: Sequence[str]
) -> list[Result]:
    """Score the files of one system."""
    results = []
    first_with: dict[tuple[str, ...], Path] = {}
    for path, captions in seeds.items():
        if (first := first_with.setdefault(tuple(captions), path)) != path:
            warn(
                f"{path} has the same captions as {first}. If it is a copy and not another "
                "seed, leave it out, since it makes the p-values too small."
            )
        sheet = score_captions(captions, references, metrics)
        for metric, cause in sheet.failures.items():
            warn(f"{path}: {metric} failed: {cause}")
        results.append(Result.of_sheet(sheet))
    return results
