"""What a report finds out about each system, by decoding its runs and scoring its captions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from mmcap.config.decoding import resolve_options
from mmcap.data.batches import Examples
from mmcap.data.store import Split
from mmcap.experiments.caption_files import score_seeds
from mmcap.experiments.measure import measure
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.summary import Result
from mmcap.inference.captions import caption_all, described
from mmcap.inference.forced import last_states
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import METRICS
from mmcap.reports.systems import System
from mmcap.runs.history import History
from mmcap.runs.run import Run

_RANDOM, _ATTENDED = 8, 4


@dataclass(frozen=True)
class Options:
    scoring: Scoring
    sentence_metric: str
    beam: int | None
    seed: int
    checkpoint: str | int

    def random_images(self, count: int) -> list[int]:
        return np.random.default_rng(self.seed).permutation(count)[:_RANDOM].tolist()


@dataclass(frozen=True)
class Finding:
    """`results` and `histories` cover every seed, and the rest is of the first.

    A file of captions has only `results` and `captions`.
    """

    results: list[Result]
    captions: list[str]
    histories: list[History] = field(default_factory=list)
    sources: list[str] | None = None  # the sentence that it read for each image
    states: Float[np.ndarray, "images hidden"] | None = None  # what predicts the first word
    attended: dict[int, dict[str, Any]] = field(default_factory=dict)  # as `generate` gives it


@dataclass(frozen=True)
class SystemScorer:
    """Scores every system of one language on the same images."""

    references: ReferenceSet
    options: Options
    training: frozenset[str] = frozenset()  # the tokenised training captions, if they are known

    def _add_copied(self, result: Result, captions: Sequence[str]) -> None:
        if self.training:
            copied = [self.references.tokenized(text) in self.training for text in captions]
            result.scores["copied"] = 100 * float(np.mean(copied))

    def of_files(self, seeds: Mapping[Path, list[str]]) -> Finding:
        metrics = [name for name in self.options.scoring.metrics if name in METRICS]
        results = score_seeds(seeds, self.references, metrics)
        for result, captions in zip(results, seeds.values(), strict=True):
            result.scores["distinct"] = 100 * len(set(captions)) / len(captions)
            self._add_copied(result, captions)
        return Finding(results, next(iter(seeds.values())))

    def _request(self, run: Run, system: System, split: Split) -> Request:
        request = Request.resolve([run.load(self.options.checkpoint)], split, self.references.lang)
        decoding = resolve_options(system.decode or run.config.decode, {"beam": self.options.beam})
        return replace(request, options=decoding)

    def _measure(self, request: Request, split: Split) -> tuple[Result, list[str]]:
        scoring = self.options.scoring
        scoring = replace(scoring, metrics=[*scoring.metrics, "distinct", "cut_off"])
        outcome, captions = measure(request, split, self.references, scoring)
        result = outcome.result
        self._add_copied(result, captions)
        return result, captions

    def _attended(self, request: Request, split: Split) -> dict[int, dict[str, Any]]:
        shown = self.options.random_images(len(split))[:_ATTENDED]
        (member,) = request.members(split.only(shown))
        captions = caption_all([member], replace(request.options, attention=True))
        return {
            image: described(caption, member.inputs, row)
            for row, (image, caption) in enumerate(zip(shown, captions, strict=True))
        }

    def of_runs(self, system: System, split: Split) -> Finding:
        requests = [self._request(run, system, split) for run in system.runs]
        measured = [self._measure(request, split) for request in requests]
        run, request = system.runs[0], requests[0]
        source = request.task.source
        no_words = Examples.encode([[""]] * len(split), run.vocabulary)
        return Finding(
            results=[result for result, _ in measured],
            captions=measured[0][1],
            histories=[one.history() for one in system.runs],
            sources=[own[0] for own in split.captions(source)] if source else None,
            states=last_states(*request.members(split)[0], no_words),
            attended=self._attended(request, split) if run.model.attends else {},
        )
