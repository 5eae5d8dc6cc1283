"""Scoring any system's captions against references, from files or from memory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmcap.base.arguments import checked
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths, check_aligned
from mmcap.base.writing import check_output
from mmcap.data.given import parse_captions, parse_references
from mmcap.data.names import ImageId, language_code
from mmcap.data.store import Store
from mmcap.ingest.records import ReadOptions
from mmcap.ingest.references import read_references
from mmcap.ingest.results import Results, read_results, write_rows
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import choose, language_of, pair_up, score_captions


def scoring_options(
    lang: str,
    lowercase: bool,
    idf: PathLike | None,
    paraphrases: PathLike | None,
    tokenizer: str | None = None,
) -> ScoringOptions:
    documents = Store(idf).split("train").having(lang).captions(lang) if idf else None
    return ScoringOptions(
        lowercase, documents, Path(paraphrases) if paraphrases else None, tokenizer
    )


def _are_paths(references: Any) -> bool:
    """A list of strings names files. References in memory are a list of lists, or a dict."""
    if isinstance(references, str | os.PathLike):
        return True
    if isinstance(references, Mapping) or not references:
        return False
    return all(isinstance(one, str | os.PathLike) for one in references)


def _with_image_id(item: Any) -> Any:
    """`caption` returns the photograph under `image`, where `generate` has `image_id`."""
    if isinstance(item, Mapping) and "image" in item and "image_id" not in item:
        return {**item, "image_id": item["image"]}
    return item


def read_captions(results: Any, encoding: str | None) -> Results:
    if isinstance(results, str | os.PathLike):
        return read_results(Path(results), encoding)
    if isinstance(results, Mapping):
        return Results(*parse_captions(results))
    items = list(map(_with_image_id, results))
    languages = {item.get("lang") if isinstance(item, Mapping) else None for item in items}
    return Results(*parse_captions(items), languages.pop() if len(languages) == 1 else None)


@checked
def score(
    results: PathLike | Iterable[Any] | Mapping[Any, Any],
    references: PathLike | Iterable[Any] | Mapping[Any, Any],
    *,
    lang: str | None = None,
    split: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    task: int | None = None,
    all_clauses: bool = False,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score any system's captions against references.

    Args:
        results: A file of captions (COCO results JSON, JSON Lines, CSV, or text with one on each
            line), a list of captions, a dict from image id to caption, or what `generate` or
            `caption` returns.
        references: The path of a data set or of anything that `prepare` reads; the paths of
            line-aligned text files; a list with a list of captions for each image; or a dict
            from image id to captions. A flat list of strings is read as paths.
        lang: The captions' language.
        split: The split of the references, if the results leave it open.
        format: The references' format: one of those of `prepare`, or "lines". By default it is
            recognised from the files.
        encoding: The encoding of the files that are not Unicode, such as "cp1250".
        task: Multi30K's task, if the references are a folder with both.
        all_clauses: Whether IAPR-TC12 references keep their whole description.
        metrics: Names, as a list or with commas.
        tokenizer: A tokeniser's name, such as "ptb", "char" or "none". The default is the
            language's own.
        intervals: Whether to add each metric's 95% bootstrap interval.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        per_image: A JSON file to write each image's scores to.
        overwrite: Whether to replace that file if it exists.

    Returns:
        The scores, as `mmcap.metrics.score` returns them.

    >>> round(score({7: "a dog runs", 8: "a cat"}, {7: ["A dog runs."], 8: ["A cow."]})["bleu1"])
    80
    """
    names = choose(metrics)
    before = check_output(Path(per_image), overwrite) if per_image else None
    origin = Path(results) if isinstance(results, str | os.PathLike) else "the list of captions"
    in_file = isinstance(origin, Path)
    given = read_captions(results, encoding)
    ids, captions, lang = given.ids, given.captions, language_code(lang) if lang else None
    if lang and given.lang not in (None, lang):
        warn(f"{origin} says that its captions are in {given.lang!r}. Scoring them as {lang!r}.")
    lang = lang or given.lang
    if not isinstance(references, str | os.PathLike | Mapping | list):
        references = list(references)
    if _are_paths(references):
        if not in_file and not os.path.lexists(first := as_paths(references)[0]):
            raise MmcapError(
                f"the references {str(first)[:80]!r} are not a file. To pass captions, put each "
                'image\'s in a list of its own, as in [["A dog."], ["A cat."]].'
            )
        reading = ReadOptions(lang, task, all_clauses=all_clauses, encoding=encoding)
        files = read_references(
            as_paths(references), given, origin, reading, format=format, split=split
        )
        ids, captions = files.match(given, origin)
        found, lang, where = files.by_image, files.lang, files.where
        known: list[ImageId] | None = list(found)
        by_image = list(found.values())
    else:
        known, by_image = parse_references(references)  # type: ignore[arg-type]
        lang, where = language_of(references, lang), "the references"
        if ids is None and in_file:
            captions = check_aligned(captions, origin, len(by_image), where)
    ids, by_image = pair_up(ids, captions, known, by_image, origin, where)
    options = scoring_options(lang, lowercase, idf, paraphrases, tokenizer)
    sheet = score_captions(captions, ReferenceSet(ids, by_image, lang, options), names)
    if per_image:
        write_rows(Path(per_image), sheet.per_image(captions), before)
    return sheet.scores(intervals)
