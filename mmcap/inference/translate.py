"""Translating plain text, a line in and a line out."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcap.base import hosts, limits
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, check_output, read_lines, write_text
from mmcap.config.decoding import takes_decode_options
from mmcap.data.loose import loose_split
from mmcap.data.store import Split
from mmcap.inference.captions import caption_all, note_cut_off
from mmcap.inference.request import Request
from mmcap.runs.ensemble import RunNames, open_runs
from mmcap.runs.run import Checkpoint, Trained


def translation_request(
    models: Sequence[Trained], sentences: Sequence[str], lang: str | None, options: dict[str, Any]
) -> tuple[Request, Split]:
    """The request to translate sentences that come without images, and these as a split."""
    config = models[0].run.config
    texts = [{config.data.source or "": [text]} for text in sentences]
    split = loose_split([{}] * len(sentences), texts)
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


@checked
@takes_decode_options("output")
def translate(
    text: PathLike | Iterable[str],
    out: PathLike | None = None,
    *,
    model: RunNames = "translator-en-de",
    lang: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> list[str]:
    """Translate sentences. An empty line stays empty.

    Args:
        text: A text file with a sentence on each line, or a list of sentences.
        out: A text file to write the translations to.
        model: A run's folder or a shipped model's name. A list of them is an ensemble.
        lang: The language to write, if the model knows several.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether `out` may exist.
        options: The fields of `DecodeOptions`. Those that are None come from the run's config.

    >>> translate(["Two dogs play in the snow."])
    ['Zwei Hunde spielen im Schnee.']
    """
    if out is not None:
        check_output(Path(out), overwrite)
    if isinstance(text, str | os.PathLike):
        origin, lines = str(text), read_lines(Path(text))
    else:
        origin, lines = "the sentences", list(map(str.strip, text))
    for number, line in enumerate(lines, 1):
        limits.check_caption(line, f"{origin}, line {number}")
    models, sentences = (
        [run.load(checkpoint) for run in open_runs(model)],
        list(filter(None, lines)),
    )
    request, split = translation_request(models, sentences or [""], lang, options)
    captions = caption_all(request.members(split), request.options) if sentences else []
    note_cut_off(captions, request.options)
    found = iter(captions)
    results = [next(found).text if line else "" for line in lines]
    if out is not None:
        hosts.on_lead(write_text, Path(out), "".join(f"{line}\n" for line in results))
    return results
