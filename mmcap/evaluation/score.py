"""Scoring any system's captions against references, from files or from memory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths, check_output, read_aligned, read_lines, write_json
from mmcap.data.given import parse_captions, parse_references
from mmcap.data.names import ImageId
from mmcap.data.store import Dataset
from mmcap.ingest.references import read_references
from mmcap.ingest.results import is_json, read_entries
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import choose, language_of, pair_up, score_captions


def scoring_options(
    lang: str, lowercase: bool, idf: PathLike | None, paraphrases: PathLike | None
) -> ScoringOptions:
    documents = Dataset(idf).split("train").having(lang).captions(lang) if idf else None
    return ScoringOptions(lowercase, documents, Path(paraphrases) if paraphrases else None)


def _are_paths(references: Any) -> bool:
    """A list of strings names files. References in memory are a list of lists, or a dict."""
    if isinstance(references, str | os.PathLike):
        return True
    if isinstance(references, Mapping) or not references:
        return False
    return all(isinstance(one, str | os.PathLike) for one in references)


def _captions(results: Any) -> tuple[list[ImageId] | None, list[str]]:
    if not isinstance(results, str | os.PathLike):
        return parse_captions(results)
    if not is_json(Path(results)):
        return None, read_lines(Path(results))
    entries = read_entries(Path(results))
    return [image for image, _ in entries], [caption for _, caption in entries]


@checked
def score(
    results: PathLike | Iterable[Any] | Mapping[Any, Any],
    references: PathLike | Iterable[Any] | Mapping[Any, Any],
    *,
    lang: str | None = None,
    split: str | None = None,
    metrics: Iterable[str] | None = None,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score any system's captions against references.

    Args:
        results: A COCO results file, a text file with one caption on each line, a list of
            captions, a dict from image id to caption, or what `generate` returns.
        references: The path of a data set, of COCO captions or of a table; the paths of
            line-aligned text files; a list with a list of captions for each image; or a dict
            from image id to captions. A flat list of strings is read as paths.
        lang: The captions' language.
        split: The split of the references, if the results leave it open.
        metrics: Names, as a list or with commas.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        per_image: A JSON file to write each image's scores to.
        overwrite: Whether that file may exist.

    Returns:
        The scores, as `mmcap.metrics.score` returns them.

    >>> round(score({7: "a dog runs", 8: "a cat"}, {7: ["A dog runs."], 8: ["A cow."]})["bleu1"])
    80
    """
    names = choose(metrics)
    before = check_output(Path(per_image), overwrite) if per_image else None
    in_file = isinstance(results, str | os.PathLike)
    origin = results if in_file else "the list of captions"
    ids, captions = _captions(results)
    if not isinstance(references, str | os.PathLike | Mapping | list):
        references = list(references)
    if _are_paths(references):
        if not in_file and not os.path.lexists(first := as_paths(references)[0]):
            raise MmcapError(
                f"the references {str(first)[:80]!r} are not a file. To pass captions, put each "
                'image\'s in a list of its own, as in [["A dog."], ["A cat."]].'
            )
        found, lang, where = read_references(
            as_paths(references), lang, split, origin, ids, len(captions)
        )
        known: list[ImageId] | None = list(found)
        by_image = list(found.values())
    else:
        known, by_image = parse_references(references)  # type: ignore[arg-type]
        lang, where = language_of(references, lang), "the references"
    if ids is None and isinstance(results, str | os.PathLike):
        captions = read_aligned(Path(results), len(by_image), where)
    ids, by_image = pair_up(ids, captions, known, by_image, origin, where)
    options = scoring_options(lang, lowercase, idf, paraphrases)
    sheet = score_captions(captions, ReferenceSet(ids, by_image, lang, options), names)
    if per_image:
        write_json(Path(per_image), sheet.per_image(captions), before)
    return sheet.scores()
