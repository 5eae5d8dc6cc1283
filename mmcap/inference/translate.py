"""Translating plain text, a line in and a line out."""

import os
from collections.abc import Iterable
from pathlib import Path

from mmcap.base import hosts, limits
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, check_output, read_lines, write_text
from mmcap.data.loose import loose_split
from mmcap.evaluation.controls import reads
from mmcap.inference.captions import Member, caption_all, note_cut_off, search_for
from mmcap.inference.columns import columns_for
from mmcap.runs.ensemble import Runs, open_runs, warn_if_untrained
from mmcap.runs.run import Run
from mmcap.runs.tasks import task_for


def _member(run: Run, lang: str, sentences: list[str]) -> Member:
    task = task_for(run.config, None, lang)
    if task.source is None:
        raise MmcapError(
            f"{run.path} writes {task}, and reads no sentence. Choose another --model or --lang."
        )
    split = loose_split([{}] * len(sentences), [{task.source: [text]} for text in sentences])
    if reads(run, task := task_for(run.config, split, lang), "image"):
        raise MmcapError(f"{run.path} needs an image too. Use `mmcap caption --source`.")
    warn_if_untrained(run, task)
    return Member(run.best(), columns_for(run, split, task))


def translate(
    text: PathLike | Iterable[str],
    out: PathLike | None = None,
    *,
    model: Runs = "translator-en-de",
    lang: str | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    no_repeat: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Translate a file's lines, or a list of sentences. An empty line stays empty.

    `model` is a run or a shipped name, or several for an ensemble. `out` takes the lines. The
    decoding options are those of `generate`.
    """
    if out is not None:
        check_output(Path(out), overwrite)
    in_file = isinstance(text, str | os.PathLike)
    lines = (
        read_lines(Path(text)) if isinstance(text, str | os.PathLike) else [*map(str.strip, text)]
    )
    for number, line in enumerate(lines, 1):
        limits.check_caption(line, f"{text if in_file else 'the sentences'}, line {number}")
    runs, sentences = open_runs(model), list(filter(None, lines))
    search = search_for(
        runs[0].config,
        {
            "beam": beam,
            "length_penalty": length_penalty,
            "no_repeat": no_repeat,
            "batch_size": batch_size,
        },
        {"temperature": temperature, "top_k": top_k, "seed": seed},
    )
    lang = lang or runs[0].config.translates_into
    captions = (
        caption_all([_member(run, lang, sentences) for run in runs], search) if sentences else []
    )
    note_cut_off(captions, search.settings)
    found = iter(captions)
    results = [next(found).text if line else "" for line in lines]
    if out is not None:
        hosts.on_lead(write_text, Path(out), "".join(f"{line}\n" for line in results))
    return results
