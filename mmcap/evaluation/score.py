"""Scoring any system's captions against references."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcap.console import note, warn
from mmcap.data.records import ImageId
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError, some
from mmcap.evaluation.results import Entry, is_json, match_ids, read_entries, refuse_repeats
from mmcap.files import PathLike, check_output, read_aligned, read_lines, write_json
from mmcap.metrics.references import References, ScoringOptions
from mmcap.metrics.scoring import choose, score_captions

ByImage = dict[ImageId, list[str]]


def scoring_options(
    lang: str, lowercase: bool, idf: PathLike | None, paraphrases: PathLike | None
) -> ScoringOptions:
    documents = Dataset(idf).split("train").captions(lang) if idf else None
    return ScoringOptions(lowercase, documents, Path(paraphrases) if paraphrases else None)


def _guess_split(data: Dataset, results: Path, entries: Sequence[Entry] | None) -> str:
    """The split that holds most of the ids or, for plain text, the only one of that length."""
    sizes = {split["name"]: split["images"] for split in data.manifest["splits"]}
    if entries is not None:
        ids = {str(image) for image, _ in entries}
        return max(sizes, key=lambda name: len(ids.intersection(map(str, data.split(name).ids))))
    lines = len(read_lines(results))
    if len(fitting := [name for name, size in sizes.items() if size == lines]) != 1:
        listed = some((f"{name} ({size:,})" for name, size in sizes.items()), 10)
        raise MmcapError(
            f"which split do the {lines:,} lines of {results} describe? Pass --split: {listed}."
        )
    return fitting[0]


def _from_dataset(data: Dataset, split: str, lang: str | None) -> tuple[ByImage, str]:
    if lang is None:
        lang = data.languages[0] if len(data.languages) == 1 else "en"
        if len(data.languages) > 1:
            warn(f"scoring in English; --lang picks from {some(data.languages, 20)}")
    images = data.split(split)
    return dict(zip(images.ids, images.captions(lang), strict=True)), lang


def _from_files(paths: Sequence[Path]) -> ByImage:
    """COCO captions, or text files in which line n is a reference for image n."""
    references: ByImage = {}
    if all(map(is_json, paths)):
        for image, caption in (entry for path in paths for entry in read_entries(path)):
            references.setdefault(image, []).append(caption)
        return references
    if any(map(is_json, paths)):
        raise MmcapError("--references mixes JSON and plain text. Pass one kind.")
    filled = (n for path in paths for n, line in enumerate(read_lines(path), 1) if line)
    if not (count := max(filled, default=0)):
        raise MmcapError(f"{some(paths)} holds no references.")
    columns = [read_aligned(path, count, "the longest reference file") for path in paths]
    return {
        n: [text for text in texts if text] for n, texts in enumerate(zip(*columns, strict=True), 1)
    }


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

    `references` is a prepared data set, COCO captions JSON, or one or more line-aligned files.
    `lowercase` applies to sacreBLEU and chrF, `idf` names a data set whose training split gives
    CIDEr its n-gram weights, and `paraphrases` is a table for METEOR. A metric that fails is
    None, with its cause under `<name>_error`.
    """
    names, results = choose(metrics), Path(results)
    if per_image:
        check_output(Path(per_image), overwrite)
    single = isinstance(references, str | os.PathLike)
    paths = [Path(path) for path in ([references] if single else references)]  # type: ignore[arg-type, union-attr]
    entries = read_entries(results) if is_json(results) else None
    where = some(paths)
    if len(paths) == 1 and paths[0].is_dir():
        data = Dataset(paths[0])
        split = split or _guess_split(data, results, entries)
        known, lang = _from_dataset(data, split, lang)
        where = f"the {split} split of {where}"
    else:
        known, lang = _from_files(paths), lang or "en"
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
