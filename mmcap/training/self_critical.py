"""Self-critical training (Rennie et al., 2017): turning a batch of images into weighted samples.

A sample's tokens weigh (its CIDEr-D - the mean of the image's other samples) / samples, so the
ordinary loss has the policy gradient as its gradient. A beam's hypotheses may stand in for the
samples. That gradient is biased, but it is spent on the captions that decoding chooses among.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int

from mmcap.base import devices, hosts
from mmcap.config.keys import Sampling
from mmcap.data.batches import FILLER, Batch, common_width, shifted
from mmcap.decoding.decoder import Search
from mmcap.inference.captions import searcher
from mmcap.metrics.cider import Cider
from mmcap.runs.run import Run, Trained
from mmcap.text.tokenizer import tokenize
from mmcap.text.vocabulary import EOS, PAD
from mmcap.training.lessons import Lesson

# Ending is a word of its own. Otherwise stopping after "with a" earns n-grams at no cost.
_END = "\n"


class Critic:
    def __init__(self, run: Run, lessons: Sequence[Lesson]) -> None:
        self._run, self._samples = run, run.config.train.self_critical or 0
        sampling = Sampling() if run.config.train.candidates == "sampled" else None
        settings = replace(run.config.decode, beam=self._samples)
        self._search = Search(settings, self._samples, sampling=sampling)
        self._stops = run.config.train.reward_full_stop and bool(run.config.data.subwords)
        self._judges = [
            Cider([[self._words(text) for text in texts] for texts in lesson.captions])
            for lesson in lessons
        ]

    def _words(self, text: str, ended: bool = True) -> list[str]:
        stop = self._stops and text.rstrip().endswith(".")
        return tokenize(text) + ["." * stop + _END] * ended

    def rewards(
        self,
        tokens: Int[np.ndarray, "batch samples length"],
        lesson: int,
        images: Int[np.ndarray, " batch"],
    ) -> Float[np.ndarray, "batch samples"]:
        """CIDEr-D, with the n-grams weighed by the lesson's training split."""
        rows, decode = tokens.reshape(-1, tokens.shape[2]).tolist(), self._run.vocabulary.decode
        captions = [self._words(decode(row), EOS in row) for row in rows]
        scores = self._judges[lesson](captions, np.repeat(images, tokens.shape[1]))
        return scores.reshape(tokens.shape[:2])

    def __call__(
        self, trained: Trained, batch: Batch, place: tuple[int, int]
    ) -> tuple[Batch, dict[str, float]]:
        """The batch to learn from, and its tallies. `place` is the epoch and the step in it."""
        config, count, (lessons, images) = self._run.config, self._samples, batch["prompt"].T
        inputs = {k: x for k, x in batch.items() if k not in ("prompt", "targets", "weights")}
        shape = (devices.padded_rows(config.train.batch_size), count, config.decode.max_length, 2)
        draws = np.random.default_rng([config.seed, 4, *place]).random(shape, np.float32)
        first = inputs | {"tokens": batch["tokens"][:, :1]}
        tokens = searcher([trained], self._search)([first], hosts.own_share(draws))["tokens"]
        tokens = hosts.own_share(tokens[..., : common_width((tokens != PAD).sum(axis=2).max())])
        start, real = time.perf_counter(), (images != FILLER)[:, None]
        rewards = self.rewards(tokens, lessons[0], np.maximum(images, 0)) * real
        seconds = time.perf_counter() - start
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (count - 1)
        counted, targets = (tokens != PAD) & real[..., None], tokens.reshape(-1, tokens.shape[2])
        weights = (advantages[..., None] * counted).astype(np.float32).reshape(targets.shape)
        repeated = {name: np.repeat(x, count, axis=0) for name, x in inputs.items()}
        return repeated | {"tokens": shifted(targets), "targets": targets, "weights": weights}, {
            "tokens": counted.sum(),
            "samples": real.sum() * count,
            "reward": rewards.sum(),
            "reward_seconds": seconds / jax.process_count(),
        }
