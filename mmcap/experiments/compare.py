"""Comparing any systems' files of captions, in the tables that a study gives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import PathLike, as_paths
from mmcap.data.names import language_code
from mmcap.evaluation.score import scoring_options
from mmcap.experiments.caption_files import align, language_of_files, score_seeds
from mmcap.experiments.naming import name_systems
from mmcap.experiments.outputs import OutputFolder
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.summary import summarise
from mmcap.experiments.tables import score_tables, write_tables
from mmcap.ingest.records import ReadOptions
from mmcap.ingest.references import read_references
from mmcap.ingest.results import read_results
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.scoring import choose

_METRICS = ("bleu4", "rouge_l", "cider")


def _baselines(given: str | Sequence[str] | None, systems: Sequence[str]) -> list[str]:
    if given is None:
        return [systems[0]]
    names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
    for name in names:
        if name not in systems:
            raise unknown("--baseline", name, systems)
    return names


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
    task: int | None = None,
    all_clauses: bool = False,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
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
        task: Multi30K's task, if the references are a folder with both.
        all_clauses: Whether IAPR-TC12 references keep their whole description.
        metrics: Names, as a list or with commas. The default is BLEU-4, ROUGE-L and CIDEr.
        tokenizer: "ptb", "unicode", "char" or "none". The default is the language's own.
        intervals: Whether to add 95% bootstrap intervals over images, as `low` and `high`.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        out: A folder for `results.md`, `results.tex` and `results.csv`.
        overwrite: Whether that folder may have files already.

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
    names, systems = choose(_METRICS if metrics is None else metrics), name_systems(results)
    if not (systems and names and as_paths(references)):
        raise MmcapError("name at least one file of captions, one of references, and one metric.")
    scoring = Scoring(baselines=_baselines(baseline, list(systems)), intervals=intervals)
    folder = OutputFolder.checked(Path(out), overwrite, "--out") if out else None

    files = {path: read_results(path, encoding) for paths in systems.values() for path in paths}
    lang = language_of_files(files, language_code(lang) if lang else None)
    # A file with ids says best which split is meant.
    first = min(files, key=lambda path: files[path].ids is None)
    reading = ReadOptions(lang, task, all_clauses=all_clauses, encoding=encoding)
    known = read_references(
        as_paths(references), files[first], first, reading, format=format, split=split
    )
    ids, texts, captions = align(files, known)

    options = replace(scoring_options(known.lang, lowercase, idf, paraphrases), tokenizer=tokenizer)
    reference_set = ReferenceSet(ids, texts, known.lang, options)
    scored = {
        ("all", name): score_seeds({path: captions[path] for path in paths}, reference_set, names)
        for name, paths in systems.items()
    }
    rows = summarise(scoring, names, scored)
    if folder:
        subject = f"Scores on {len(ids):,} images"
        if any(len(paths) > 1 for paths in systems.values()):
            counts = ", ".join(f"{name}: {len(paths)}" for name, paths in systems.items())
            subject += f", mean ± s.d. over seeds ({counts})"
        tables = score_tables(rows, scoring.baselines, subject)
        write_tables(folder, list(tables.values()), rows, scored)
    return rows
