"""Translating plain text, a line in and a line out."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from mmcap.config.decoding import takes_decode_options
from mmcap.distributed import hosts
from mmcap.inference.describe import loose_tasks
from mmcap.inference.jobs import SUFFIXES, Row, Rows, TableJob, digest, search_digest
from mmcap.inference.model import BEST_TRANSLATOR, Model, Models, load
from mmcap.inference.search import options_for
from mmcap.ingest.results import check_results_path
from mmcap.io import limits
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, read_lines
from mmcap.io.validation import checked
from mmcap.io.writing import check_output, write_text
from mmcap.runs.run import Checkpoint

_COLUMNS = ("line", "source", "translation", "mean_logprob", "error", "cut_off")
_CHUNK = 2048  # lines; a kill loses at most this many


def _read(text: PathLike | Iterable[str], encoding: str | None) -> tuple[str, list[str]]:
    if isinstance(text, str | os.PathLike):
        return str(text), read_lines(Path(text), encoding)
    return "the sentences", list(map(str.strip, text))


def _write_rows(
    job: TableJob, model: Model, lines: list[str], lang: str | None, options: dict[str, Any]
) -> list[str]:
    """A line that is too long becomes a row with an error."""
    errors = {}
    for index, line in enumerate(lines):
        try:
            limits.check_caption(line, f"line {index + 1}")
        except MmcapError as error:
            errors[index] = str(error)

    def head(index: int) -> Row:
        if index in errors:
            return {"line": index + 1}
        return {"line": index + 1, "source": lines[index]}

    def work(indices: list[int]) -> list[Row]:
        sources = ["" if index in errors else lines[index] for index in indices]
        results = model.describe(
            source=sources, lang=lang, positions=indices, mean_logprob=True, **options
        )
        rows: list[Row] = []
        for index, result in zip(indices, results, strict=True):
            row: Row = {"translation": result["caption"]}
            row |= {key: result[key] for key in ("mean_logprob", "cut_off") if key in result}
            rows.append({"error": errors[index]} if index in errors else row)
        return rows

    search = search_digest(model, options_for(model, options))
    settings = digest(search, loose_tasks(model, False, True, lang)[0].lang, lines)
    rows = Rows(list(map(str, range(len(lines)))), head, work, _COLUMNS, "translation")
    job.write(settings, rows, _CHUNK)
    if errors:
        raise MmcapError(
            f"{len(errors):,} of the {len(lines):,} rows of {job.out} have an error in place of a "
            "translation."
        )
    return [row["translation"] for row in job.rows(rows)]


@checked
@takes_decode_options("output")
def translate(
    text: PathLike | Iterable[str],
    out: PathLike | None = None,
    *,
    model: Models = BEST_TRANSLATOR,
    base: PathLike | None = None,
    lang: str | None = None,
    encoding: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> list[str]:
    """Translate sentences. An empty line stays empty.

    Args:
        text: A text file with a sentence on each line, or a list of sentences.
        out: A file to write the translations to, one on each line. If it ends in .jsonl, .json,
            .csv or .tsv, it gets a row for each line, and the same call resumes an unfinished file.
        model: A run's folder, a shipped model's name or a published T5. A list of them is an
            ensemble.
        base: A folder with the model's pretrained base, for a machine that cannot download it.
        lang: The language to write, if the model knows several.
        encoding: The encoding of the text file, if it is not Unicode.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out`.
        options: `beam` and the later arguments, as in `DecodeOptions`. None means the run's own.

    Returns:
        The translations.

    Raises:
        MmcapError: If a line is too long. A file of rows is finished first, and has an "error"
            in that line's row.

    >>> translate(["Two dogs play in the snow."], model="transformer-en-de")
    ['Zwei Hunde spielen im Schnee.']
    """
    job = None
    if out is not None and Path(out).suffix.lower() in SUFFIXES:
        if jax.process_count() > 1:
            raise MmcapError("translate writes rows on one host only. Write a .txt file.")
        check_output(Path(out), True, [text])
        job = TableJob(Path(out), overwrite)
    elif out is not None:
        check_results_path(Path(out))
        before = check_output(Path(out), overwrite, [text])
    origin, lines = _read(text, encoding)
    if job is None:
        for number, line in enumerate(lines, 1):
            limits.check_caption(line, f"{origin}, line {number}")
    loaded = load(model, base=base, checkpoint=checkpoint)
    if job is not None:
        return _write_rows(job, loaded, lines, lang, options)
    results = loaded.translate(lines, lang=lang, **options)
    if out is not None:
        hosts.on_lead(write_text, Path(out), "".join(f"{line}\n" for line in results), before)
    return results
