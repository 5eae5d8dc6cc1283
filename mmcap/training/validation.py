"""The scores after each epoch, by the decoder and scorers that `evaluate` uses."""

import time
from collections.abc import Sequence
from typing import Any

from mmcap.base.errors import MmcapError
from mmcap.config.decoding import resolve_options
from mmcap.data.batches import Examples
from mmcap.inference.captions import Member, caption_all
from mmcap.inference.forced import perplexity
from mmcap.inference.inputs import inputs_for
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import score_captions
from mmcap.runs.run import Run, Trained
from mmcap.training.task_data import TaskData


class Validation:
    def __init__(self, run: Run, data: TaskData) -> None:
        split, task = data.split, data.task
        config, captions = run.config, split.captions(task.lang)
        self._ids, self._captions = split.ids, captions
        self._inputs = inputs_for(run, split, task, cached=True)
        self._examples = Examples.encode(captions, run.vocabulary)
        if config.data.subwords:
            lowercase = config.data.lowercase
        else:
            lowercase = run.vocabulary.tokenizer.name != "none"
        options = ScoringOptions(lowercase=lowercase, tokenizer=run.scoring_tokenizer)
        self._references = ReferenceSet(split.ids, captions, task.lang, options)
        self._options = resolve_options(config.decode, {"beam": config.train.validation_beam})
        self._select = select = config.train.select
        if select != "bleu4":  # a metric that cannot work should say so before the first epoch
            self._score([texts[0] for texts in captions], [select])

    def _score(self, texts: Sequence[str], names: Sequence[str]) -> dict[str, float]:
        report = score_captions(texts, self._references, names)
        if cause := report.failures.get(self._select):
            raise MmcapError(
                f"the validation split has no {self._select}, so set another train.select. {cause}"
            )
        return {f"val_{name}": score for name, score in report.text_scores().items()}

    def measure(self, trained: Trained) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The scores, and each image's caption with its references."""
        start, members = time.perf_counter(), [Member(trained, self._inputs)]
        texts = [caption.text for caption in caption_all(members, self._options)]
        line = self._score(texts, list(dict.fromkeys(["bleu4", "cider", self._select])))
        line["val_perplexity"] = perplexity(members, self._examples)
        line["val_seconds"] = round(time.perf_counter() - start, 3)
        return line, [
            {"image_id": image, "caption": text, "references": list(references)}
            for image, text, references in zip(self._ids, texts, self._captions, strict=True)
        ]
