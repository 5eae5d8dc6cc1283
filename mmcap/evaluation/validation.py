"""The scores after each epoch, by the decoder and scorers that `evaluate` uses."""

import time
from dataclasses import replace

from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.errors import MmcapError
from mmcap.evaluation.captions import caption_all
from mmcap.evaluation.forced import perplexity
from mmcap.evaluation.inputs import columns_for
from mmcap.metrics.references import References
from mmcap.metrics.scoring import score_captions
from mmcap.runs.run import Run, Trained


class Validation:
    def __init__(self, run: Run, split: Split) -> None:
        config = run.config
        captions = split.captions(config.language)
        self._columns = columns_for(run, split, cached=True)
        self._examples = Examples.encode(captions, run.vocabulary)
        self._references = References(split.ids, captions, config.language)
        self._settings = replace(config.decode, beam=config.train.validation_beam)
        if config.train.select == "cider" and len(split) < 2:
            raise MmcapError("CIDEr needs two validation images. Set train.select to bleu4.")

    def measure(self, trained: Trained) -> dict[str, float]:
        start = time.perf_counter()
        texts = [caption.text for caption in caption_all(trained, self._columns, self._settings)]
        found = score_captions(texts, self._references, ["bleu4", "cider"]).measurements
        line = {f"val_{name}": measurement.score for name, measurement in found.items()}
        line["val_perplexity"] = perplexity(trained, self._columns, self._examples)
        return line | {"val_seconds": round(time.perf_counter() - start, 3)}
