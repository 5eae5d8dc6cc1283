"""All the text metrics by name, and scoring so that one's failure spares the others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mmcap.base.console import warn
from mmcap.base.errors import unknown
from mmcap.base.version import __version__
from mmcap.metrics import coco, endings, meteor, spice, translation
from mmcap.metrics.references import References
from mmcap.metrics.statistics import Measurement, MetricError, Scores, Totals, mean

MEASURES: dict[str, Callable[[Sequence[str], References], Measurement]] = {
    **{f"bleu{order}": partial(coco.bleu, order) for order in range(1, 5)},
    "meteor": meteor.meteor,
    "rouge_l": coco.rouge_l,
    "cider": coco.cider,
    "spice": spice.spice,
    "chrf": partial(translation.on_raw_text, "chrf"),
    "sacrebleu": partial(translation.on_raw_text, "sacrebleu"),
    "moses_bleu": translation.moses_bleu,
    "mid_phrase": endings.mid_phrase,
}
DEFAULT = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")
ALWAYS = ("images", "signature")
_CHECKS = {"meteor": meteor.check, "spice": spice.check}


def reducer(name: str, lang: str) -> Callable[[Totals], Scores]:
    """How a metric's stored statistics become its score."""
    if name.startswith("bleu"):
        return partial(coco.bleu_from, int(name[-1]))
    if name in translation.SCORERS:
        return partial(translation.reduce_by, name)
    return partial(meteor.meteor_from, lang) if name == "meteor" else mean


def choose(names: Iterable[str] | None, extra: Sequence[str] = ()) -> list[str]:
    """Check a list of metrics, or a string of them with commas. `extra` are also valid."""
    if names is None:
        return [*DEFAULT, *extra]
    given = names.split(",") if isinstance(names, str) else names
    chosen = list(dict.fromkeys(name.strip().lower() for name in given if name.strip()))
    for name in chosen:
        if name not in (valid := [*MEASURES, *extra, *ALWAYS]):
            raise unknown("metric", name, valid)
    return [name for name in chosen if name not in ALWAYS]


def warn_of_failures(names: Iterable[str], references: References) -> None:
    """Say at once what is missing, rather than after all the decoding."""
    for name in _CHECKS.keys() & names:
        try:
            _CHECKS[name](references)
        except MetricError as error:
            warn(f"{name} will fail: {error}")


@dataclass
class Report:
    """The outcome of scoring: a measurement or a failure for each text metric."""

    references: References
    names: Sequence[str]
    measurements: dict[str, Measurement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    others: dict[str, float] = field(default_factory=dict)  # scores that need the model
    settings: str = ""  # how the captions were made

    def scores(self) -> dict[str, Any]:
        """One flat object. A failed metric is None, with its cause under `<name>_error`."""
        values = self.others | {name: m.score for name, m in self.measurements.items()}
        parts = [f"mmcap:{__version__}", self.references.signature, "tok:ptb", "scale:100"]
        parts += [self.settings, *(m.signature for m in self.measurements.values())]
        return {
            **{name: values.get(name) for name in self.names},
            **{f"{name}_error": cause for name, cause in self.failures.items()},
            "images": len(self.references.ids),
            "signature": "|".join(filter(None, parts)),
        }

    def per_image(self, captions: Sequence[str]) -> list[dict[str, Any]]:
        columns = {name: m.per_image for name, m in self.measurements.items()}
        return [
            {"image_id": image, "caption": caption} | {name: x[row] for name, x in columns.items()}
            for row, (image, caption) in enumerate(zip(self.references.ids, captions, strict=True))
        ]


def score_captions(captions: Sequence[str], references: References, names: Sequence[str]) -> Report:
    """Score one caption for each image of `references`, by those of `names` that read text."""
    report = Report(references, names)
    cased = any(text != text.lower() for texts in references.raw for text in texts)
    on_raw_text = {"sacrebleu", "chrf"}.intersection(names) and not references.options.lowercase
    if on_raw_text and cased and all(text == text.lower() for text in captions):
        warn("sacreBLEU and chrF mind case, and only the references have any. Try --lowercase.")
    for name in filter(MEASURES.__contains__, names):
        try:
            report.measurements[name] = MEASURES[name](captions, references)
        except MetricError as error:
            report.failures[name] = str(error)
    return report
