"""Scoring any system's captions against references, from files or from memory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmcap.data.captions import ImageId, language_code, parse_captions, parse_references
from mmcap.data.store import Store
from mmcap.ingest.records import ColumnName, ReadOptions
from mmcap.ingest.reference_files import read_references
from mmcap.ingest.results import Results, read_results, write_rows
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, as_paths, check_aligned
from mmcap.io.validation import checked
from mmcap.io.writing import check_output
from mmcap.metrics.chair import read_instances
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import choose, language_of, pair_up, score_captions


def scoring_options(
    lang: str,
    lowercase: bool,
    idf: PathLike | None,
    paraphrases: PathLike | None,
    tokenizer: str | None = None,
    instances: PathLike | None = None,
) -> ScoringOptions:
    documents = Store(idf).split("train").having(lang).captions(lang) if idf else None
    table = Path(paraphrases) if paraphrases else None
    objects = read_instances(Path(instances)) if instances else None
    return ScoringOptions(lowercase, documents, table, tokenizer, objects)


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


def read_captions(results: Any, encoding: str | None, **reading: Any) -> Results:
    """Captions from memory, or from a file with the options of `read_results`."""
    if isinstance(results, str | os.PathLike):
        return read_results(Path(results), encoding, **reading)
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
    results_column: ColumnName = None,
    results_image_column: ColumnName = None,
    image_column: ColumnName = None,
    caption_column: ColumnName = None,
    language_column: ColumnName = None,
    split_column: ColumnName = None,
    as_is: bool = False,
    task: int | None = None,
    all_clauses: bool = False,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    instances: PathLike | None = None,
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
        results_column: The column of `results` that is scored: a heading, a position counted from
            1, or a dotted path into nested JSON.
        results_image_column: The column of `results` that names the images, or "none" if its rows
            follow the order of the references.
        image_column: The references' column of images, as in `prepare`.
        caption_column: The references' column of captions, or several with commas.
        language_column: The references' column of languages.
        split_column: The references' column of splits.
        as_is: Whether to score lines as they are, even if they have fields, ids or markers.
        task: Multi30K's task, if the references are a folder with both.
        all_clauses: Whether IAPR-TC12 references keep their whole description.
        metrics: Names, as a list or with commas.
        tokenizer: A tokeniser's name, such as "ptb", "char" or "none". The default is the
            language's own.
        intervals: Whether to add each metric's 95% bootstrap interval.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        instances: COCO's instance annotations, for `chair_s` and `chair_i`, which the default
            metrics then include.
        per_image: A JSON file to write each image's scores to.
        overwrite: Whether to replace that file if it exists.

    Returns:
        The scores, as `mmcap.metrics.score` returns them.

    >>> round(score({7: "a dog runs", 8: "a cat"}, {7: ["A dog runs."], 8: ["A cow."]})["bleu1"])
    80
    """
    names = choose(metrics, instances=instances)
    inputs = [results, paraphrases, instances]
    inputs += references if isinstance(references, list) else [references]
    before = check_output(Path(per_image), overwrite, inputs) if per_image else None
    origin = Path(results) if isinstance(results, str | os.PathLike) else "the list of captions"
    in_file = isinstance(origin, Path)
    given = read_captions(
        results, encoding, column=results_column, image_column=results_image_column, as_is=as_is
    )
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
        reading = ReadOptions(
            lang,
            task,
            all_clauses=all_clauses,
            encoding=encoding,
            image_column=image_column,
            caption_column=caption_column,
            language_column=language_column,
            split_column=split_column,
            as_is=as_is,
        )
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
    options = scoring_options(lang, lowercase, idf, paraphrases, tokenizer, instances)
    sheet = score_captions(captions, ReferenceSet(ids, by_image, lang, options), names)
    if per_image:
        write_rows(Path(per_image), sheet.per_image(captions), before)
    return sheet.scores(intervals)
