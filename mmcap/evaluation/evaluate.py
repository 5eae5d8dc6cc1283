"""Scoring a run on a split."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import hosts
from mmcap.base.files import PathLike, check_output, write_json
from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.evaluation.controls import Controls
from mmcap.evaluation.score import scoring_options
from mmcap.inference.captions import Caption, caption_all, search_for
from mmcap.inference.forced import perplexity
from mmcap.inference.request import Request
from mmcap.ingest.results import write_results
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import ScoreSheet, choose, score_captions, warn_of_failures
from mmcap.runs.ensemble import Runs, open_runs
from mmcap.runs.run import Run, Trained
from mmcap.runs.tasks import task_for


def _shares(run: Run, captions: Sequence[Caption], references: ReferenceSet) -> dict[str, float]:
    """Signs of a model that ignores its input, rambles, or lacks the words, in per cent."""
    words = [word for own in references.tokens for text in own for word in text.split()]
    return {
        "distinct": 100 * len({caption.text for caption in captions}) / len(captions),
        "cut_off": 100 * float(np.mean([not caption.ended for caption in captions])),
        "unknown_words": 100 * float(np.mean([word not in run.vocabulary for word in words])),
    }


def evaluate_split(
    models: Sequence[Trained],
    split: Split,
    references: ReferenceSet,
    request: Request,
    names: Sequence[str],
    out: Path | None = None,
) -> tuple[list[str], ScoreSheet]:
    """Decode and score. The captions go to `out` first, so that no scorer can lose them."""
    run = models[0].run
    warn_of_failures(names, references)
    members = [request.member(trained, split, run.config.seed) for trained in models]
    captions = caption_all(members, request.search)
    texts = [caption.text for caption in captions]
    if out is not None:
        results = [{"image_id": i, "caption": t} for i, t in zip(split.ids, texts, strict=True)]
        hosts.on_lead(write_results, out, results)
    sheet = score_captions(texts, references, names)
    sheet.model_scores = _shares(run, captions, references)
    if "perplexity" in names:
        examples = Examples.encode(references.raw, run.vocabulary)
        sheet.model_scores["perplexity"] = perplexity(members, examples)
    sheet.settings = request.signature(members, split)
    return texts, sheet


def evaluate(
    run: Runs,
    split: str,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    no_repeat: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    shuffle: str | None = None,
    mask_source: float | None = None,
    metrics: Iterable[str] | None = None,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    out: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Caption a split with the run's best checkpoint, and return its scores as a flat dict.

    As controls, `shuffle` ("image" or "source") gives every image another's input, and
    `mask_source` hides that share of the source words. `out` takes the captions and `per_image`
    each image's scores. The decoding options are those of `generate`, and the scoring options
    those of `score`.
    """
    names, controls = choose(metrics, MODEL_METRICS), Controls(shuffle, mask_source)
    for path in filter(None, (out, per_image)):
        check_output(Path(path), overwrite)
    runs = open_runs(run)
    config, images = runs[0].config, runs[0].dataset(data).split(split)
    task = task_for(config, images, lang, without)
    images = task.captioned(images)
    search = search_for(
        config,
        {
            "beam": beam,
            "length_penalty": length_penalty,
            "no_repeat": no_repeat,
            "batch_size": batch_size,
        },
        {"temperature": temperature, "top_k": top_k, "seed": seed},
    )
    scoring = scoring_options(task.lang, lowercase, idf, paraphrases)
    texts, sheet = evaluate_split(
        [one.best() for one in runs],
        images,
        ReferenceSet(images.ids, images.captions(task.lang), task.lang, scoring),
        Request(search, task.lang, without, controls),
        names,
        Path(out) if out else None,
    )
    if per_image:
        hosts.on_lead(write_json, Path(per_image), sheet.per_image(texts))
    return sheet.scores()
