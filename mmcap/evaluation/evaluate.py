"""Scoring a run on a split."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmcap import hosts
from mmcap.config import DecodeConfig
from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.evaluation.captions import Caption, caption_all, decode_settings
from mmcap.evaluation.forced import perplexity
from mmcap.evaluation.inputs import columns_for, shuffled
from mmcap.evaluation.results import write_results
from mmcap.evaluation.score import scoring_options
from mmcap.files import PathLike, check_output, write_json
from mmcap.metrics.references import References
from mmcap.metrics.scoring import Report, choose, score_captions, warn_of_failures
from mmcap.runs.run import Run, Trained

MODEL_METRICS = ("perplexity", "distinct", "cut_off", "unknown_words")


def _shares(run: Run, captions: Sequence[Caption], references: References) -> dict[str, float]:
    """Signs of a model that ignores its input, rambles, or lacks the words, in per cent."""
    words = [word for own in references.tokens for text in own for word in text.split()]
    return {
        "distinct": 100 * len({caption.text for caption in captions}) / len(captions),
        "cut_off": 100 * float(np.mean([not caption.ended for caption in captions])),
        "unknown_words": 100 * float(np.mean([word not in run.vocabulary for word in words])),
    }


def evaluate_split(
    trained: Trained,
    split: Split,
    references: References,
    settings: DecodeConfig,
    names: Sequence[str],
    shuffle: str | None = None,
    out: Path | None = None,
) -> tuple[list[str], Report]:
    """Decode and score. The captions go to `out` first, so that no scorer can lose them."""
    run = trained.run
    warn_of_failures(names, references)
    columns = columns_for(run, shuffled(run, split, shuffle, run.config.seed) if shuffle else split)
    captions = caption_all(trained, columns, settings)
    texts = [caption.text for caption in captions]
    if out is not None:
        results = [{"image_id": i, "caption": t} for i, t in zip(split.ids, texts, strict=True)]
        hosts.on_lead(write_results, out, results)
    report = score_captions(texts, references, names)
    report.others = _shares(run, captions, references)
    if "perplexity" in names:
        examples = Examples.encode(references.raw, run.vocabulary)
        report.others["perplexity"] = perplexity(trained, columns, examples)
    report.settings = (
        f"split:{split.name}|beam:{settings.beam}|length_penalty:{settings.length_penalty:g}"
        f"|max_length:{settings.max_length}{f'|shuffle:{shuffle}' if shuffle else ''}"
    )
    if split.data.origin.ground_truth_boxes and columns.objects is not None:
        report.settings += "|boxes:ground-truth"
    return texts, report


def evaluate(
    run: PathLike,
    split: str,
    *,
    data: PathLike | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    batch_size: int | None = None,
    shuffle: str | None = None,
    metrics: Iterable[str] | None = None,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    out: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Caption a split with the run's best checkpoint, and return its scores as a flat dict.

    `shuffle` ("image" or "source") gives every image another's input, as a control. `out` takes
    the captions and `per_image` each image's scores. The scoring options are those of `score`.
    """
    names = choose(metrics, MODEL_METRICS)
    for path in filter(None, (out, per_image)):
        check_output(Path(path), overwrite)
    opened = Run(run)
    lang, images = opened.config.language, opened.captioned(opened.dataset(data), split)
    settings = decode_settings(
        opened.config, beam=beam, length_penalty=length_penalty, batch_size=batch_size
    )
    options = scoring_options(lang, lowercase, idf, paraphrases)
    references = References(images.ids, images.captions(lang), lang, options)
    texts, report = evaluate_split(
        opened.best(), images, references, settings, names, shuffle, Path(out) if out else None
    )
    if per_image:
        hosts.on_lead(write_json, Path(per_image), report.per_image(texts))
    return report.scores()
