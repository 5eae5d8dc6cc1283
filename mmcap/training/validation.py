"""The scores after each epoch, by the decoder and scorers that `evaluate` uses."""

import time
from pathlib import Path
from typing import Any

from mmcap.config.decoding import resolve_options
from mmcap.inference.evaluation import Evaluation
from mmcap.inference.model import Model
from mmcap.inference.record import TaskData
from mmcap.io.errors import MmcapError
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import ScoreSheet, score_captions
from mmcap.text.vocabulary import Subwords


class Validation:
    def __init__(self, model: Model, data: TaskData, cache: Path) -> None:
        config, split, task = model.config, data.split, data.task
        if isinstance(model.vocabulary, Subwords):
            lowercase = config.data.lowercase
        else:
            lowercase = model.vocabulary.tokenizer.name != "none"
        options = ScoringOptions(lowercase=lowercase, tokenizer=model.metadata.scoring_tokenizer)
        references = ReferenceSet(split.ids, data.captions, task.lang, options)
        self._evaluation = Evaluation(model, split, [task], references, cache=cache)
        self._options = resolve_options(config.decode, {"beam": config.train.validation_beam})
        self._select = select = config.train.select
        if select == "cider" and len(split) == 1:
            raise MmcapError(
                "the validation split has one image, and CIDEr needs two. Add the key "
                "train.select=perplexity, or hold out more images."
            )
        if select != "bleu4":  # a metric that cannot work should say so before the first epoch
            firsts = [texts[0] for texts in data.captions]
            self._check(score_captions(firsts, self._evaluation.references, [select]))

    def _check(self, sheet: ScoreSheet) -> None:
        if cause := sheet.failures.get(self._select):
            raise MmcapError(
                f"the validation split has no {self._select}, so set another train.select. {cause}"
            )

    def measure(self, model: Model) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The scores, and each image's caption with its references."""
        start, references = time.perf_counter(), self._evaluation.references
        names = list(dict.fromkeys(["bleu4", "cider", self._select, "perplexity"]))
        texts, sheet = self._evaluation.score(model, self._options, names)
        self._check(sheet)
        line = {f"val_{name}": score for name, score in sheet.text_scores().items()}
        line["val_perplexity"] = sheet.model_scores["perplexity"]
        line["val_seconds"] = round(time.perf_counter() - start, 3)
        return line, [
            {"image_id": image, "caption": text, "references": list(own)}
            for image, text, own in zip(references.ids, texts, references.raw, strict=True)
        ]
