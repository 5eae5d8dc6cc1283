"""Translating plain text, a line in and a line out."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from mmcap.base import hosts, limits
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, read_lines
from mmcap.base.writing import check_output, write_text
from mmcap.config.decoding import takes_decode_options
from mmcap.data.loose import loose_split
from mmcap.data.store import Split
from mmcap.inference.batch_job import SUFFIXES, BatchJob, Row, job_digest
from mmcap.inference.captions import Caption, caption_all, note_cut_off
from mmcap.inference.request import Request
from mmcap.ingest.results import read_results
from mmcap.runs.ensemble import RunNames, open_runs
from mmcap.runs.run import Checkpoint, Trained

_COLUMNS = ("line", "source", "translation", "mean_logprob", "error")
_CHUNK = 2048  # lines; a kill loses at most this many


def _as_split(models: Sequence[Trained], sentences: Sequence[str]) -> Split:
    lang = models[0].run.config.data.source or ""
    return loose_split([{}] * len(sentences), [{lang: [text]} for text in sentences])


def translation_request(
    models: Sequence[Trained], sentences: Sequence[str], lang: str | None, options: dict[str, Any]
) -> tuple[Request, Split]:
    """The request to translate sentences that come without images, and these as a split."""
    config, split = models[0].run.config, _as_split(models, sentences)
    request = Request.resolve(models, split, lang or config.translates_into, None, options)
    for model, task in zip(models, request.tasks, strict=True):
        if task.source is None:
            raise MmcapError(
                f"{model.run.path} writes {task}, and reads no sentence. Choose another --model "
                "or --lang."
            )
        if model.run.reads(task, "image"):
            raise MmcapError(f"{model.run.path} needs an image too. Use `mmcap caption --source`.")
    return request, split


def _read(text: PathLike | Iterable[str], encoding: str | None) -> tuple[str, list[str]]:
    if isinstance(text, str | os.PathLike):
        return str(text), read_lines(Path(text), encoding)
    return "the sentences", list(map(str.strip, text))


def _translate(request: Request, lines: Sequence[str], first: int = 0) -> list[Caption | None]:
    """The translation of each line, or None for an empty line. `first` sentences came before."""
    if not (sentences := list(filter(None, lines))):
        return [None] * len(lines)
    split = _as_split(request.models, sentences)
    places = range(first, first + len(sentences))
    captions = caption_all(request.members(split), request.options, places)
    note_cut_off(captions, request.options)
    found = iter(captions)
    return [next(found) if line else None for line in lines]


def _rows(request: Request, filled: Sequence[int], first: int, lines: list[str]) -> list[Row]:
    """A line that is too long becomes a row with an error.

    `first` is the index of the first of these lines, and `filled` has those of all that have text.
    """
    rows: list[Row] = []
    for number, line in enumerate(lines, first + 1):
        try:
            limits.check_caption(line, f"line {number}")
            rows.append({"line": number, "source": line})
        except MmcapError as error:
            rows.append({"line": number, "error": str(error)})
    captions = _translate(
        request, [row.get("source", "") for row in rows], bisect_left(filled, first)
    )
    for row, caption in zip(rows, captions, strict=True):
        if caption is not None:
            row |= {"translation": caption.text, "mean_logprob": caption.mean_logprob}
        elif "error" not in row:
            row["translation"] = ""
    return rows


@checked
@takes_decode_options("output")
def translate(
    text: PathLike | Iterable[str],
    out: PathLike | None = None,
    *,
    model: RunNames = "translator-en-de",
    lang: str | None = None,
    encoding: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> list[str]:
    """Translate sentences. An empty line stays empty.

    Args:
        text: A text file with a sentence on each line, or a list of sentences.
        out: A file to write the translations to, one on each line. If it ends in .jsonl or .csv,
            rows are written as they are done, and the same call resumes an unfinished file.
        model: A run's folder or a shipped model's name. A list of them is an ensemble.
        lang: The language to write, if the model knows several.
        encoding: The encoding of the text file, if it is not Unicode.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out`.
        options: `beam` and the later arguments, as in `DecodeOptions`. None means the run's own.

    Returns:
        The translations.

    Raises:
        MmcapError: If a line is too long. A .jsonl or .csv file is finished first, and has an
            "error" in that line's row.

    >>> translate(["Two dogs play in the snow."])
    ['Zwei Hunde spielen im Schnee.']
    """
    job = None
    if out is not None and Path(out).suffix.lower() in SUFFIXES:
        job = BatchJob(Path(out), _COLUMNS, overwrite)
    elif out is not None:
        before = check_output(Path(out), overwrite)
    origin, lines = _read(text, encoding)
    if job is None:
        for number, line in enumerate(lines, 1):
            limits.check_caption(line, f"{origin}, line {number}")
    models = [run.load(checkpoint) for run in open_runs(model)]
    request, _ = translation_request(
        models, [""], lang, options | {"mean_logprob": job is not None}
    )
    if job is not None:
        if jax.process_count() > 1:
            raise MmcapError(
                "translate writes .jsonl and .csv on one host only. Write a .txt file."
            )
        digest = job_digest(models, options | {"lang": lang}, lines)
        filled = [number for number, line in enumerate(lines) if line]
        done = job.run(digest, lines, partial(_rows, request, filled), _CHUNK)
        if done["failed"]:
            raise MmcapError(
                f"{done['failed']:,} of the {done['rows']:,} rows of {out} have an error in place "
                "of a translation."
            )
        return read_results(Path(done["out"])).captions if lines else []
    results = [caption.text if caption else "" for caption in _translate(request, lines)]
    if out is not None:
        hosts.on_lead(write_text, Path(out), "".join(f"{line}\n" for line in results), before)
    return results
