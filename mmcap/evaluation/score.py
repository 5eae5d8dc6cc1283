"""Scoring any system's captions against references."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcap.base.console import note
from mmcap.base.files import PathLike, as_paths, check_output, read_aligned, write_json
from mmcap.data.store import Dataset
from mmcap.ingest.references import read_references
from mmcap.ingest.results import is_json, match_ids, read_entries, refuse_repeats
from mmcap.metrics.references import References, ScoringOptions
from mmcap.metrics.scoring import choose, score_captions


def scoring_options(
    lang: str, lowercase: bool, idf: PathLike | None, paraphrases: PathLike | None
) -> ScoringOptions:
    documents = Dataset(idf).split("train").having(lang).captions(lang) if idf else None
    return ScoringOptions(lowercase, documents, Path(paraphrases) if paraphrases else None)


def score(
    results: PathLike,
    references: PathLike | Sequence[PathLike],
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
    """Score a COCO results file, or a text file with a caption a line, and return a flat dict.

    `references` is a prepared data set, COCO captions JSON, a table of images and captions, or
    one or more line-aligned files.
    `lowercase` applies to sacreBLEU and chrF, `idf` names a data set whose training split gives
    CIDEr its n-gram weights, and `paraphrases` is a table for METEOR. A metric that fails is
    None, with its cause under `<name>_error`.
    """
    names, results = choose(metrics), Path(results)
    if per_image:
        check_output(Path(per_image), overwrite)
    paths = as_paths(references)
    entries = read_entries(results) if is_json(results) else None
    known, lang, where = read_references(paths, lang, split, results, entries)
    ids = list(known)
    if entries is None:
        captions = read_aligned(results, len(ids), where)
    else:
        refuse_repeats(entries, results)
        ids = [ids[row] for row in match_ids(entries, ids, results, where)]
        captions = [caption for _, caption in entries]
    if len(ids) < len(known):
        note(f"scoring {len(ids):,} of the {len(known):,} images in {where}")
    options = scoring_options(lang, lowercase, idf, paraphrases)
    report = score_captions(
        captions, References(ids, [known[i] for i in ids], lang, options), names
    )
    if per_image:
        write_json(Path(per_image), report.per_image(captions))
    return report.scores()
