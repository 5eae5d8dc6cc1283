"""Comparing any systems' files of captions, in the tables that a study gives."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from mmcap.data.captions import ImageId, language_code
from mmcap.ingest.records import ColumnName, ReadOptions
from mmcap.ingest.reference_files import ReferenceFiles, read_references
from mmcap.ingest.results import Results, read_results
from mmcap.io.console import muted, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import PathLike, as_paths
from mmcap.io.validation import checked
from mmcap.metrics.files import scoring_options
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.scoring import choose, pair_up, score_captions
from mmcap.studies.outputs import (
    TABLE_FILES,
    OutputFolder,
    refuse_inputs,
    score_tables,
    table_files,
)
from mmcap.studies.summary import Result, Scoring, summarise

_METRICS = ("bleu4", "rouge_l", "cider")


def _as_list(given: Any) -> list[Any]:
    """One path or `Model`, or several, as a list."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [Path(item) if isinstance(item, str | os.PathLike) else item for item in items]


def _named(seed: Any) -> tuple[str | None, Any]:
    """Read `NAME=PATH`. A path that exists is never split, even if it has an equals sign."""
    if isinstance(seed, Path) and not os.path.lexists(seed):
        name, _, rest = str(seed).partition("=")
        if name and rest and os.sep not in name:
            return name, Path(rest)
    return None, seed


def _expand(name: str, seed: Any) -> list[Any]:
    if not isinstance(seed, Path) or os.path.lexists(seed) or glob.escape(str(seed)) == str(seed):
        return [seed]
    if not (found := sorted(glob.glob(str(seed)))):  # noqa: PTH207 (it may be absolute)
        raise MmcapError(f"nothing matches {seed}, which was given for {name}.")
    return list(map(Path, found))


def _path_of(seed: Any) -> Path:
    return seed if isinstance(seed, Path) else Path(seed.name)


def _own_name(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.resolve().name


def name_systems(given: Any) -> dict[str, list[Any]]:
    """Each system's seeds, which are paths or Models, from a list or from a dict by name.

    A seed alone is a system named after its file or folder, or after the whole path if several
    share that name. `NAME=PATH` strings with the same NAME are seeds, as are a pattern's matches.
    """
    pairs: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        if empty := [name for name, seeds in given.items() if not _as_list(seeds)]:
            raise MmcapError(f"the system {empty[0]} has no files. Give it at least one.")
        pairs = [(str(name), seed) for name, seeds in given.items() for seed in _as_list(seeds)]
    else:
        pairs = list(map(_named, _as_list(given)))
    uses = Counter(_own_name(_path_of(seed)) for name, seed in pairs if name is None)
    chosen = {name for name, _ in pairs}
    systems: dict[str, list[Any]] = {}
    for name, seed in pairs:
        if name is not None:
            systems.setdefault(name, []).extend(_expand(name, seed))
            continue
        own = _own_name(_path_of(seed))
        if uses[own] > 1 or own in chosen:
            own = str(_path_of(seed))
        if own in chosen or systems.setdefault(own, [seed]) != [seed]:
            raise MmcapError(
                f"two systems are named {own}. Name each, as NAME=PATH or in a dict by name."
            )
    for name, seeds in systems.items():
        if len({seed.resolve() if isinstance(seed, Path) else seed for seed in seeds}) < len(seeds):
            raise MmcapError(f"{name} has the same path twice, which would count as two seeds.")
    return systems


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


def align(
    files: Mapping[Path, Results], references: ReferenceFiles, ids: Sequence[ImageId] | None = None
) -> tuple[Sequence[ImageId], dict[Path, list[str]]]:
    """The images, by default those of the largest file, and each file's captions for them."""
    known, found = references.by_image, {}
    seen: set[frozenset[ImageId]] = set()
    for path, given in files.items():
        # Files with the same ids are matched in the same way, and the first has told the user how.
        with muted() if (names := frozenset(given.ids or ())) in seen else nullcontext():
            own, captions = references.match(given, path)
        seen.add(names)
        own, _ = pair_up(own, captions, list(known), list(known.values()), path, references.where)
        found[path] = dict(zip(own, captions, strict=True))
    owner: object = references.where
    if ids is None:
        owner = largest = max(found, key=lambda path: len(found[path]))
        ids = [image for image in known if image in found[largest]]
    for path, by_image in found.items():
        if missing := [image for image in ids if image not in by_image]:
            raise MmcapError(
                f"{path} has no caption for {len(missing):,} of the {len(ids):,} images of {owner} "
                f"({some(missing, 3)}). Systems can only be compared on the same images."
            )
    return ids, {path: [by_image[image] for image in ids] for path, by_image in found.items()}


def references_for(
    files: Mapping[Path, Results], paths: Sequence[Path], reading: ReadOptions, **choices: Any
) -> ReferenceFiles:
    """The references in the files' language. A file with ids says best which split is meant."""
    first = min(files, key=lambda path: files[path].ids is None)
    reading = replace(reading, lang=language_of_files(files, reading.lang))
    return read_references(paths, files[first], first, reading, **choices)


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


@checked
def compare(
    results: PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]],
    references: PathLike | Sequence[PathLike],
    *,
    baseline: str | Sequence[str] | None = None,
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
    out: PathLike | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Score several systems' captions for the same images, and test their differences.

    Args:
        results: Files of captions, as `score` reads them. Each is a system, named after its file.
            For a system with several seeds, pass a dict from its name to its files, or strings
            such as "ours=seed0.json" and "ours=seed1.json". A pattern such as "ours=seed*.json"
            stands for all the files that match it.
        references: The path of a data set or of anything that `prepare` reads, or the paths of
            line-aligned text files.
        baseline: The system, or the systems, to test the others against. The default is the first.
        lang: The captions' language.
        split: The split of the references, if the results leave it open.
        format: The references' format, as in `score`. By default it is recognised from the files.
        encoding: The encoding of the files that are not Unicode, such as "cp1250".
        results_column: The files' column of captions. This and the next six are as in `score`.
        results_image_column: The files' column of images.
        image_column: The references' column of images.
        caption_column: The references' column of captions.
        language_column: The references' column of languages.
        split_column: The references' column of splits.
        as_is: Whether to score lines as they are, even if they have fields, ids or markers.
        task: Multi30K's task, if the references are a folder with both.
        all_clauses: Whether IAPR-TC12 references keep their whole description.
        metrics: Names, as a list or with commas. The default is BLEU-4, ROUGE-L and CIDEr.
        tokenizer: "ptb", "unicode", "char" or "none". The default is the language's own.
        intervals: Whether to add 95% bootstrap intervals over images, as `low` and `high`.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        instances: COCO's instance annotations, for `chair_s` and `chair_i`, which the default
            metrics then include.
        out: A folder for `results.md`, `results.tex` and `results.csv`.
        overwrite: Whether that folder may have files already. An input is never replaced.

    Returns:
        The rows of `results.csv`, one for each system and metric. `holm_p_<baseline>` is the
        p-value that allows for seeds, images and the number of tests. If a metric failed, its
        `mean` is None.

    >>> from pathlib import Path
    >>> _ = Path("references.txt").write_text("A dog runs.\\nA cat sleeps.\\n")
    >>> _ = Path("old.txt").write_text("a dog sits\\na cow sits\\n")
    >>> _ = Path("new.txt").write_text("a dog runs\\na cat sleeps\\n")
    >>> rows = compare(["old.txt", "new.txt"], "references.txt", metrics="bleu1")
    >>> [(row["system"], round(row["mean"]), row["best"]) for row in rows]
    [('old', 50, False), ('new', 100, True)]
    """
    names, systems = choose(metrics, (), instances, _METRICS), name_systems(results)
    if not (systems and names and as_paths(references)):
        raise MmcapError("name at least one file of captions, one of references, and one metric.")
    baselines = [baseline] if isinstance(baseline, str) else baseline or list(systems)[:1]
    for name in baselines:
        if name not in systems:
            raise unknown("--baseline", name, systems)
    scoring = Scoring(list(dict.fromkeys(baselines)), metrics=names, intervals=bool(intervals))
    paths = list(chain(*systems.values()))
    folder = OutputFolder.checked(Path(out), overwrite, "--out") if out else None
    if folder:
        inputs = [*paths, *as_paths(references), idf, paraphrases, instances]
        refuse_inputs([folder.path / name for name in TABLE_FILES], inputs)

    reading = ReadOptions(
        language_code(lang) if lang else None,
        task,
        all_clauses=all_clauses,
        encoding=encoding,
        image_column=image_column,
        caption_column=caption_column,
        language_column=language_column,
        split_column=split_column,
        as_is=as_is,
    )
    files = {
        path: read_results(
            path, encoding, column=results_column, image_column=results_image_column, as_is=as_is
        )
        for path in paths
    }
    known = references_for(files, as_paths(references), reading, format=format, split=split)
    (ids, captions), texts = align(files, known), known.by_image
    options = scoring_options(known.lang, lowercase, idf, paraphrases, tokenizer, instances)
    reference_set = ReferenceSet(ids, [texts[image] for image in ids], known.lang, options)
    scored = {
        name: score_seeds({path: captions[path] for path in seeds}, reference_set, names)
        for name, seeds in systems.items()
    }
    rows = summarise(scoring, scored)
    if folder:
        subject = f"Scores on {len(ids):,} images"
        if len(paths) > len(systems):
            counts = ", ".join(f"{name}: {len(seeds)}" for name, seeds in systems.items())
            subject += f", mean ± s.d. over seeds ({counts})"
        tables = score_tables(rows, scoring.baselines, subject)
        folder.write(table_files(tables.values(), rows, chain(*scored.values())))
    return rows
