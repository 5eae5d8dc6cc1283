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
from mmcap.inference.captions import caption_all, search_for
from mmcap.inference.forced import last_states
from mmcap.inference.generate import described
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet, ptb
from mmcap.runs.history import History
from mmcap.runs.run import Run
from mmcap.runs.tasks import task_for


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
class Examiner:
    """Examines every system of one language on the same images."""

    split: Split
    references: ReferenceSet
    scoring: Scoring
    beam: int | None
    training: frozenset[str] | None  # the tokenised training captions
    shown: Sequence[int]  # the images whose attention is wanted

    def _request(self, run: Run) -> Request:
        return Request(search_for(run.config, {"beam": self.beam}), self.references.lang)

    def _outcome(self, run: Run) -> tuple[Outcome, list[str]]:
        job = (run.best(), self.split, self.references, self._request(run), self.scoring)
        outcome, texts = measure(*job)
        if self.training is not None:
            outcome.scores["copied"] = 100 * np.mean([ptb(text) in self.training for text in texts])
        return outcome, texts

    def __call__(self, runs: Sequence[Run]) -> Finding:
        outcomes, texts = zip(*map(self._outcome, runs), strict=True)
        run, request, attended = runs[0], self._request(runs[0]), {}
        member = request.member(run.best(), self.split, 0)
        nothing_yet = Examples.encode([[""]] * len(self.split), run.vocabulary)
        if run.model.attends:
            few = request.member(member.trained, self.split.only(list(self.shown)), 0)
            captions = caption_all([few], replace(request.search, attention=True))
            for row, (image, caption) in enumerate(zip(self.shown, captions, strict=True)):
                attended[image] = described(caption, few.columns, row)
        source = task_for(run.config, self.split, request.lang).source
        histories, states = [one.history() for one in runs], last_states(*member, nothing_yet)
        return Finding(list(outcomes), histories, source, texts[0], states, attended)
