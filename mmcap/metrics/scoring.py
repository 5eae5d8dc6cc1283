"""Scoring captions by several metrics, so that the failure of one spares the others."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.data.captions import (
    GivenReferences,
    ImageId,
    References,
    language_code,
    match_ids,
    parse_captions,
    parse_references,
    refuse_repeats,
)
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, unknown
from mmcap.io.files import PathLike
from mmcap.io.validation import checked
from mmcap.metrics.chair import CHAIR, read_instances
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.registry import ALWAYS, METRICS, MetricError, Statistics, reducer
from mmcap.metrics.significance import SIGNATURE, interval_or_warning
from mmcap.version import __version__

DEFAULT = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")


def choose(
    names: Iterable[str] | None,
    extra: Sequence[str] = (),
    instances: PathLike | None = None,
    default: Sequence[str] = DEFAULT,
) -> list[str]:
    """Check metric names, given as a list or with commas. The names in `extra` are valid too."""
    if names is None:
        return [*default, *(one.name for one in CHAIR if instances), *extra]
    given = names.split(",") if isinstance(names, str) else names
    chosen = list(dict.fromkeys(name.strip().lower() for name in given if name.strip()))
    for name in chosen:
        if name not in (valid := [*METRICS, *extra, *ALWAYS]):
            raise unknown("metric", name, valid)
    return [name for name in chosen if name not in ALWAYS]


def obstacle(name: str, references: ReferenceSet) -> MetricError | None:
    """Why a metric cannot work, if that is known before decoding. METEOR may lack Java, say."""
    if name in METRICS and (check := METRICS[name].check):
        try:
            check(references)
        except MetricError as error:
            return error
    return None


def warn_of_failures(names: Iterable[str], references: ReferenceSet) -> None:
    for name in names:
        if error := obstacle(name, references):
            warn(f"{name} will fail: {error}")


@dataclass
class ScoreSheet:
    """The outcome of scoring: for each text metric, its statistics or the cause of its failure.

    A text metric is a registered one, which reads only captions and references. `model_scores`
    holds the others, such as perplexity.
    """

    references: ReferenceSet
    names: Sequence[str]
    statistics: dict[str, Statistics] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    model_scores: dict[str, float] = field(default_factory=dict)
    settings: str = ""  # the part of the signature that says how the captions were decoded

    def text_scores(self) -> dict[str, float]:
        """The corpus score of each text metric that did not fail."""
        return {
            name: float(reducer(name, self.references.lang)(found.rows.sum(axis=0)))
            for name, found in self.statistics.items()
        }

    def interval(self, name: str) -> dict[str, float | None]:
        """A text metric's 95% bootstrap interval, as `<name>_low` and `<name>_high`.

        Both are None if the metric failed, or if resampling cannot give an interval.
        """
        keys = (f"{name}_low", f"{name}_high")
        if taken := [key for key in keys if key in self.names]:
            raise MmcapError(
                f"the interval of {name} would overwrite the metric {taken[0]}. Rename that metric."
            )
        if name not in self.statistics:
            return dict.fromkeys(keys)
        rows, lang = self.statistics[name].rows, self.references.lang
        ends = interval_or_warning(name, rows, reducer(name, lang))
        return dict(zip(keys, ends, strict=True))

    def scores(self, intervals: bool = False) -> dict[str, Any]:
        """All scores as one flat dict. A failed metric is None, with its cause as `<name>_error`.

        With `intervals`, each text metric is followed by the two ends of its `interval`.
        """
        known = self.model_scores | self.text_scores()
        values: dict[str, float | None] = {}
        for name in self.names:
            values[name] = known.get(name)
            if intervals and name in METRICS:
                values |= self.interval(name)
        parts = [f"mmcap:{__version__}", self.references.signature]
        parts += [self.references.tokenizer_signature, "scale:100"]
        parts += [self.settings, *(found.signature for found in self.statistics.values())]
        if intervals:
            parts.append(SIGNATURE)
        return {
            **values,
            **{f"{name}_error": cause for name, cause in self.failures.items()},
            "images": len(self.references.ids),
            "signature": "|".join(filter(None, parts)),
        }

    def per_image(self, captions: Sequence[str]) -> list[dict[str, Any]]:
        """For each image, its id, its caption and its own score by each text metric."""
        columns = {
            name: reducer(name, self.references.lang)(found.rows).tolist()
            for name, found in self.statistics.items()
        }
        return [
            {"image_id": image, "caption": caption} | {name: x[row] for name, x in columns.items()}
            for row, (image, caption) in enumerate(zip(self.references.ids, captions, strict=True))
        ]


def _statistics(name: str, captions: Sequence[str], references: ReferenceSet) -> Statistics:
    found = METRICS[name].statistics(captions, references)
    if not isinstance(found, Statistics) or np.shape(found.rows)[:-1] != (len(captions),):
        raise TypeError(f"the metric {name} must return Statistics with a row for each image.")
    return found._replace(rows=np.asarray(found.rows, float))


def _warn_of_case(captions: Sequence[str], references: ReferenceSet, names: Sequence[str]) -> None:
    """Warn if lower-case captions meet cased references in a metric that tells them apart."""
    if references.options.lowercase or any(text != text.lower() for text in captions):
        return
    if all(text == text.lower() for texts in references.raw for text in texts):
        return
    if references.tokenizer.name == "none":
        warn("the tokenizer none keeps case, and only the references have any. Try --lowercase.")
    elif {"sacrebleu", "chrf"}.intersection(names):
        warn("sacreBLEU and chrF mind case, and only the references have any. Try --lowercase.")


def score_captions(
    captions: Sequence[str], references: ReferenceSet, names: Sequence[str]
) -> ScoreSheet:
    """Score one caption for each image of `references`, by the text metrics among `names`."""
    sheet = ScoreSheet(references, names)
    _warn_of_case(captions, references, names)
    for name in filter(METRICS.__contains__, names):
        try:
            sheet.statistics[name] = _statistics(name, captions, references)
        except MetricError as error:
            sheet.failures[name] = str(error)
    return sheet


def pair_up(
    ids: Sequence[ImageId] | None,
    captions: Sequence[str],
    known: Sequence[ImageId] | None,
    references: Sequence[list[str]],
    origin: object = "the list of captions",
    where: str = "the references",
) -> tuple[list[ImageId], list[list[str]]]:
    """The id and the references of each caption: by id if the captions have ids, else in order."""
    if not captions:
        raise MmcapError("there are no captions to score.")
    if ids is None:
        if len(captions) != len(references):
            raise MmcapError(
                f"there are {len(captions):,} captions for the {len(references):,} images in "
                f"{where}. Pass one caption for each image, in the same order."
            )
        return list(known or range(1, len(captions) + 1)), list(references)
    if known is None:
        raise MmcapError(
            "the captions have image ids and the references have none. Pass the references as a "
            "dict by id, or the captions as a plain list."
        )
    refuse_repeats(ids, origin)
    rows = match_ids(ids, known, origin, where)
    if len(rows) < len(known):
        note(f"scoring {len(rows):,} of the {len(known):,} images in {where}")
    return [known[row] for row in rows], [references[row] for row in rows]


def language_of(references: object, lang: str | None) -> str:
    """The language that was asked for, else that of a data set's references, else English."""
    if not isinstance(references, References):
        return language_code(lang) if lang else "en"
    if lang and language_code(lang) != references.lang:
        raise MmcapError(f"these references are in {references.lang!r}, not {lang!r}.")
    return references.lang


@checked
def score(
    captions: Iterable[Any] | Mapping[Any, Any],
    references: Iterable[Any] | Mapping[Any, Any],
    *,
    lang: str | None = None,
    metrics: Iterable[str] | None = None,
    lowercase: bool = False,
    idf: GivenReferences | None = None,
    paraphrases: PathLike | None = None,
    instances: PathLike | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    sources: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score one caption for each image against its references.

    Args:
        captions: A list of strings, a dict from image id to string, or what `mmcap.generate`
            returns. Captions with ids are matched by id, and may cover a subset of the images.
        references: For each image a list of strings, or one string. They come as a list in the
            order of the captions, as a dict by image id, or from `Dataset.references`.
        lang: The language code. The default is that of `Dataset.references`, or else "en".
        metrics: Names, as a list or with commas. The default is BLEU-1 to 4, ROUGE-L and CIDEr.
        lowercase: Whether sacreBLEU, chrF and the tokeniser "none" ignore case. The other
            tokenisers always do.
        idf: Other references, from which CIDEr takes its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        instances: COCO's instance annotations, for `chair_s` and `chair_i`, which the default
            metrics then include.
        tokenizer: "ptb", "unicode", "char" or "none". The default is "ptb" for English and
            German, "char" for languages without spaces, and "unicode" for all others.
        intervals: Whether to add each metric's 95% bootstrap interval over images, under keys
            such as `cider_low` and `cider_high`. The resampling is seeded.
        sources: The source sentence of each caption, for a metric of your own that reads them.

    Returns:
        Each metric's score times 100, the number of `images` and a `signature` of the settings.
        A metric that fails is None, with its cause under `<name>_error`.

    >>> references = [["A dog runs.", "A dog is running."], ["A cat sleeps."]]
    >>> scores = score(["a dog runs", "a cat sits"], references)
    >>> round(scores["bleu1"], 1), scores["images"]
    (83.3, 2)
    >>> round(score(["一只黑狗。"], ["一只白狗。"], lang="zh", metrics="bleu1")["bleu1"])
    75
    """
    names = choose(metrics, instances=instances)
    ids, texts = parse_captions(captions)
    ids, paired = pair_up(ids, texts, *parse_references(references))
    options = ScoringOptions(
        lowercase,
        None if idf is None else parse_references(idf)[1],
        Path(paraphrases) if paraphrases else None,
        tokenizer,
        read_instances(Path(instances)) if instances else None,
    )
    if sources is not None and (isinstance(sources, str) or len(sources) != len(texts)):
        raise MmcapError(
            f"sources must be a list of {len(texts):,} sentences, one for each caption."
        )
    reference_set = ReferenceSet(ids, paired, language_of(references, lang), options, sources)
    return score_captions(texts, reference_set, names).scores(intervals)
