"""Self-critical training (Rennie et al., 2017): turning a batch of images into weighted samples.

A sample's advantage is its CIDEr-D minus the mean CIDEr-D of the other samples for the same image.
Its tokens get the weight advantage / samples, so the gradient of the ordinary loss is the policy
gradient. A beam's hypotheses can take the place of the samples. The gradient is then biased, but it
concerns the captions that decoding chooses among.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int

from mmcap.config.decoding import resolve_options
from mmcap.data.batches import FILLER, Arrays, common_width, shifted
from mmcap.data.plan import ACCELERATOR_SHAPES
from mmcap.distributed import devices, hosts
from mmcap.inference.model import Model
from mmcap.inference.record import TaskData
from mmcap.inference.search import search_batch
from mmcap.metrics.cider import Cider
from mmcap.text.tokenizer import tokenizer_for
from mmcap.text.vocabulary import Subwords

# Ending is a word of its own. Otherwise stopping after "with a" earns n-grams at no cost.
_END = "\n"


def _width(tokens: Int[np.ndarray, "batch samples length"], pad: int) -> int:
    """A width that holds the samples, out of few, since each is a shape to compile."""
    longest = int((tokens != pad).sum(axis=2).max())
    if devices.on_cpu():
        return common_width(longest)
    stride = math.ceil(tokens.shape[2] / ACCELERATOR_SHAPES)
    return longest + -longest % stride


class ScstSampler:
    def __init__(self, model: Model, parts: Sequence[TaskData]) -> None:
        config, self._vocabulary = model.config, model.vocabulary
        self._samples = config.train.self_critical or 0
        how = {"seed": 0} if config.train.candidates == "sampled" else {"beam": self._samples}
        self._options = resolve_options(config.decode, how | {"n_best": self._samples})
        writes_it = isinstance(model.vocabulary, Subwords)
        self._count_full_stop = config.train.reward_full_stop and writes_it
        tokenizer = model.metadata.scoring_tokenizer
        self._tokenizers = [tokenizer_for(tokenizer, part.task.lang) for part in parts]
        self._scorers = [
            Cider([[self._words(text, number) for text in texts] for texts in part.captions])
            for number, part in enumerate(parts)
        ]

    def _words(self, text: str, part: int, ended: bool = True) -> list[str]:
        tokenize = self._tokenizers[part].tokenize
        if not ended:
            return tokenize(text)
        if self._count_full_stop and text.rstrip().endswith("."):
            return [*tokenize(text), "." + _END]
        return [*tokenize(text), _END]

    def rewards(
        self,
        tokens: Int[np.ndarray, "batch samples length"],
        part: int,
        images: Int[np.ndarray, " batch"],
    ) -> Float[np.ndarray, "batch samples"]:
        """CIDEr-D, with the n-gram weights of that part of the training data."""
        rows, eos = tokens.reshape(-1, tokens.shape[2]).tolist(), self._vocabulary.special.eos
        captions = [self._words(self._vocabulary.decode(row), part, eos in row) for row in rows]
        scores = self._scorers[part](captions, np.repeat(images, tokens.shape[1]))
        return scores.reshape(tokens.shape[:2])

    def __call__(
        self, model: Model, batch: Arrays, part: int, place: tuple[int, int]
    ) -> tuple[Arrays, dict[str, float]]:
        """Return the batch to update on, and its counts. `place` is the epoch and its step."""
        config, count, images = model.config, self._samples, batch["index"]
        inputs = {k: x for k, x in batch.items() if k not in ("tokens", "targets", "weights")}
        random = np.random.default_rng([config.seed, 4, *place])
        rows = devices.padded_rows(config.train.batch_size)
        options, special = self._options, model.vocabulary.special
        if options.samples:
            options = replace(options, seed=int(random.integers(2**31)))
        if (deviation := inputs.pop("image_noise", None)) is not None:
            # The update must see the very vectors that the samples were drawn for.
            noise = random.standard_normal((rows, inputs["image"].shape[1]), np.float32)
            inputs["image"] = inputs["image"] + deviation[:, None] * hosts.own_share(noise)
        tokens = search_batch(model, [inputs], options).tokens
        tokens = hosts.own_share(tokens[..., : _width(tokens, special.pad)])
        start, real = time.perf_counter(), (images != FILLER)[:, None]
        rewards = self.rewards(tokens, part, np.maximum(images, 0)) * real
        seconds = time.perf_counter() - start
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (count - 1)
        counted = (tokens != special.pad) & real[..., None]
        targets = tokens.reshape(-1, tokens.shape[2])
        weights = (advantages[..., None] * counted).astype(np.float32).reshape(targets.shape)
        repeated = {name: np.repeat(x, count, axis=0) for name, x in inputs.items()}
        counts = {
            "tokens": counted.sum(),
            "samples": real.sum() * count,
            "reward": rewards.sum(),
            "reward_seconds": seconds / jax.process_count(),
        }
        return repeated | {
            "tokens": shifted(targets, special.bos),
            "targets": targets,
            "weights": weights,
        }, counts
