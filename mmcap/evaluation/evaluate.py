"""Scoring a run on a split."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.base.writing import Snapshot, check_output
from mmcap.config.decoding import takes_decode_options
from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.evaluation.controls import Controls
from mmcap.evaluation.score import scoring_options
from mmcap.inference.captions import Caption, Member, caption_all
from mmcap.inference.forced import perplexity
from mmcap.inference.inputs import inputs_for
from mmcap.inference.request import Request
from mmcap.ingest.results import check_results_path, write_results, write_rows
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import ScoreSheet, choose, score_captions, warn_of_failures
from mmcap.runs.ensemble import RunNames, open_runs
from mmcap.runs.run import Checkpoint, Run


def _shares(run: Run, captions: Sequence[Caption], references: ReferenceSet) -> dict[str, float]:
    """Signs of a model that ignores its input, rambles, or lacks the words, in per cent."""
    tokenize = run.vocabulary.tokenizer.tokenize
    words = [word for own in references.raw for text in own for word in tokenize(text)]
    return {
        "distinct": 100 * len({caption.text for caption in captions}) / len(captions),
        "cut_off": 100 * float(np.mean([not caption.ended for caption in captions])),
        "unknown_words": 100 * float(np.mean([word not in run.vocabulary for word in words])),
    }


def _members(request: Request, split: Split, controls: Controls) -> list[Member]:
    """Each model with its inputs, which the controls have spoilt."""
    members, seed = [], request.models[0].run.config.seed
    for model, task in zip(request.models, request.tasks, strict=True):
        if unread := controls.unread(model.run, task):
            raise MmcapError(
                "{} does not read the {}. Leave out {}.".format(model.run.path, *unread)
            )
        members.append(
            Member(model, inputs_for(model.run, controls.apply(split, task, seed), task))
        )
    return members


def evaluate_split(
    request: Request,
    split: Split,
    references: ReferenceSet,
    names: Sequence[str],
    controls: Controls = Controls(),  # noqa: B008
    out: Path | None = None,
    replacing: Snapshot | None = None,
) -> tuple[list[str], ScoreSheet]:
    """Decode and score. The captions go to `out` first, so that no scorer can lose them."""
    run = request.models[0].run
    warn_of_failures(names, references)
    members = _members(request, split, controls)
    captions = caption_all(members, request.options)
    texts = [caption.text for caption in captions]
    if out is not None:
        results = [{"image_id": i, "caption": t} for i, t in zip(split.ids, texts, strict=True)]
        hosts.on_lead(write_results, out, results, replacing)
    sheet = score_captions(texts, references, names)
    sheet.model_scores = _shares(run, captions, references)
    if "perplexity" in names:
        examples = Examples.encode(references.raw, run.vocabulary)
        sheet.model_scores["perplexity"] = perplexity(members, examples)
    sheet.settings = f"split:{split.name}|{request.signature}{controls.signature}"
    if split.data.origin.ground_truth_boxes and members[0].inputs.objects is not None:
        sheet.settings += "|boxes:ground-truth"
    if split.data.origin.from_text and request.task.sees:
        sheet.settings += "|features:from-text"
        warn(
            f"the features of {split.data.path} were made from its references, so these scores "
            "are higher than they would be on photographs."
        )
    return texts, sheet


def _checkpoints(runs: Sequence[Run], checkpoint: Checkpoint, writes: bool) -> list[Checkpoint]:
    if checkpoint != "all":
        return [checkpoint]
    if len(runs) > 1 or writes:
        raise MmcapError("--checkpoint all takes one run, and neither --out nor --per-image.")
    if not (epochs := runs[0].kept_epochs()):
        raise MmcapError(f"{runs[0].path} has no checkpoints of epochs. Leave out --checkpoint.")
    return list(epochs)


@checked
@takes_decode_options("output")
def evaluate(
    run: RunNames,
    split: str,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    shuffle: str | None = None,
    mask_source: float | None = None,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    out: PathLike | None = None,
    per_image: PathLike | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """Caption a split with a run, and score the captions.

    Args:
        run: A run's folder or a shipped model's name. A list of them is an ensemble.
        split: The split's name.
        data: A data set other than the one that the run was trained on.
        lang: The language to write, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        shuffle: "image" or "source". As a control, every image gets that input of another.
        mask_source: As a control, this share of the source words is hidden.
        metrics: Names, as a list or with commas.
        tokenizer: The tokeniser to score with. The default is the run's, or its language's.
        intervals: Whether to add each text metric's 95% bootstrap interval.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        out: A file to write the captions to, as in `generate`.
        per_image: A JSON file to write each image's scores to.
        checkpoint: "best", "last" or an epoch. "all" scores every epoch that the run has kept.
        overwrite: Whether to replace those two files if they exist.
        options: `beam` and the later arguments, as in `DecodeOptions`. None means the run's own.

    Returns:
        The scores, as `mmcap.metrics.score` returns them. For `checkpoint="all"`, a list of
        those, each with its "epoch".

    >>> scores = evaluate("run", "val", metrics="cider,perplexity")
    >>> list(scores)
    ['cider', 'perplexity', 'images', 'signature']
    """
    names, controls = choose(metrics, MODEL_METRICS), Controls(shuffle, mask_source)
    before = {path: check_output(Path(path), overwrite) for path in (out, per_image) if path}
    if out:
        check_results_path(Path(out))
    runs = open_runs(run)
    images = runs[0].dataset(data).split(split)
    checkpoints = _checkpoints(runs, checkpoint, bool(out or per_image))
    request = Request.resolve(
        [one.load(checkpoints[0]) for one in runs], images, lang, without, options
    )
    images, lang = request.task.captioned(images), request.task.lang
    for one in runs:
        one.warn_if_trained_on(images)
    tokenizer = tokenizer or runs[0].scoring_tokenizer
    scoring = scoring_options(lang, lowercase, idf, paraphrases, tokenizer)
    references = ReferenceSet(images.ids, images.captions(lang), lang, scoring)
    if checkpoint == "all":
        rows = []
        for epoch in checkpoints:
            request = replace(request, models=[runs[0].load(epoch)])
            _, sheet = evaluate_split(request, images, references, names, controls)
            rows.append({"epoch": epoch, **sheet.scores(intervals)})
        return rows
    texts, sheet = evaluate_split(
        request,
        images,
        references,
        names,
        controls,
        Path(out) if out else None,
        before.get(out or ""),
    )
    if per_image:
        hosts.on_lead(write_rows, Path(per_image), sheet.per_image(texts), before[per_image])
    return sheet.scores(intervals)
