"""What a report finds out about each system, by decoding and scoring its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.experiments.measure import measure
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.study import Scoring
from mmcap.inference.captions import caption_all, described
from mmcap.inference.forced import last_states
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet, ptb
from mmcap.runs.history import History
from mmcap.runs.run import Run


@dataclass(frozen=True)
class Finding:
    """`outcomes` and `histories` cover every seed, and the rest is of the first."""

    outcomes: list[Outcome]
    histories: list[History]
    source: str | None  # the language that it was given
    captions: list[str]
    states: Float[np.ndarray, "images hidden"]  # what predicts the first word
    attended: dict[int, dict[str, Any]]  # by image, as `generate` gives it


@dataclass(frozen=True)
class SystemScorer:
    """Decodes and scores every system of one language on the same images."""

    split: Split
    references: ReferenceSet
    scoring: Scoring
    beam: int | None
    training: frozenset[str] | None  # the tokenised training captions
    shown: Sequence[int]  # the images whose attention is wanted
    checkpoint: str | int

    def _outcome(self, request: Request) -> tuple[Outcome, list[str]]:
        outcome, texts = measure(request, self.split, self.references, self.scoring)
        if self.training is not None:
            outcome.scores["copied"] = 100 * np.mean([ptb(text) in self.training for text in texts])
        return outcome, texts

    def _attended(self, request: Request) -> dict[int, dict[str, Any]]:
        (member,) = request.members(self.split.only(list(self.shown)))
        captions = caption_all([member], replace(request.options, attention=True))
        return {
            image: described(caption, member.inputs, row)
            for row, (image, caption) in enumerate(zip(self.shown, captions, strict=True))
        }

    def __call__(self, runs: Sequence[Run]) -> Finding:
        lang, options = self.references.lang, {"beam": self.beam}
        requests = [
            Request.resolve([run.load(self.checkpoint)], self.split, lang, None, options)
            for run in runs
        ]
        outcomes, texts = zip(*map(self._outcome, requests), strict=True)
        run, request = runs[0], requests[0]
        attended = self._attended(request) if run.model.attends else {}
        no_words = Examples.encode([[""]] * len(self.split), run.vocabulary)
        states = last_states(*request.members(self.split)[0], no_words)
        histories = [one.history() for one in runs]
        return Finding(list(outcomes), histories, request.task.source, texts[0], states, attended)
