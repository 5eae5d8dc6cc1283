"""The scores after each epoch, by the decoder and scorers that `evaluate` uses."""

import time
from dataclasses import replace

from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.evaluation.captions import caption_all
from mmcap.evaluation.forced import perplexity
from mmcap.evaluation.inputs import columns_for
from mmcap.metrics.references import References
from mmcap.metrics.scoring import MEASURES
from mmcap.runs.run import Run, Trained


class Validation:
    def __init__(self, run: Run, split: Split) -> None:
        config = run.config
        captions = split.captions(config.language)
        self._columns = columns_for(run, split, cached=True)
        self._examples = Examples.encode(captions, run.vocabulary)
        self._references = References(split.ids, captions, config.language)
        self._settings = replace(config.decode, beam=config.train.validation_beam)
        self._metrics = sorted({"bleu4", config.train.select} - {"perplexity"})

    def measure(self, trained: Trained) -> dict[str, float]:
        start = time.perf_counter()
        texts = [caption.text for caption in caption_all(trained, self._columns, self._settings)]
        line = {
            f"val_{name}": MEASURES[name](texts, self._references).score for name in self._metrics
        }
        line["val_perplexity"] = perplexity(trained, self._columns, self._examples)
        return line | {"val_seconds": round(time.perf_counter() - start, 3)}
