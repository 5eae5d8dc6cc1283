"""Captioning every image of a split."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from mmcap.base import devices, hosts
from mmcap.base.console import note, progress_bar
from mmcap.base.errors import MmcapError
from mmcap.data.batches import FILLER, Arrays, SplitInputs, by_length
from mmcap.data.stream import in_threads, prefetched
from mmcap.decoding import Decoded, DecodeOptions
from mmcap.decoding.decoder import run_decode
from mmcap.decoding.loop import Slots
from mmcap.decoding.sampling import draws_shape
from mmcap.models.base import Captioner
from mmcap.runs.run import Trained
from mmcap.text.vocabulary import EOS, PAD, Vocabulary

# Enough rows for a CPU's matmuls to run at full speed, and few enough for logits to stay in cache.
_HYPOTHESES_AT_ONCE = 240
# These bound a batch's memory: its hypotheses, the tokens that they hold, and its source tokens.
_MOST_HYPOTHESES, _MOST_TOKENS, _MOST_SOURCE_TOKENS = 1 << 14, 1 << 22, 1 << 15
_MOST_CACHED = 1 << 26  # numbers in the key-value caches of a batch
_MOST_BATCHES = 4  # with such caches, that a CPU searches at once


class Member(NamedTuple):
    """A model, alone or in an ensemble, with its inputs for a split."""

    trained: Trained
    inputs: SplitInputs


@dataclass(frozen=True)
class Attended:
    """Each word's weights on the objects and the whole image, and on the source's words."""

    items: Float[np.ndarray, "words items"]
    source: Float[np.ndarray, "words source_words"]
    source_words: list[str]
    words: list[str]


@dataclass(frozen=True)
class Caption:
    text: str
    ended: bool  # False if the length limit cut it off
    alternatives: list[tuple[str, float]]  # the n best with their scores, if asked for
    attention: Attended | None
    mean_logprob: float | None  # per token, EOS included, if asked for


def _width(options: DecodeOptions) -> int:
    """About the number of hypotheses that the search keeps for each image."""
    banks = 1 if options.require is None else 1 + 2 * len(options.require.replace(",", " ").split())
    return max(options.beam * banks, draws_shape(options)[0])


def _images_at_once(options: DecodeOptions) -> int:
    return math.ceil(_HYPOTHESES_AT_ONCE / _width(options))


def _slots(models: Sequence[Captioner], options: DecodeOptions, index: Array) -> Slots:
    """How a CPU works through a batch with these images."""
    size, padding = _images_at_once(options), index == FILLER
    # A tail is one more loop to compile. It pays if the last images are much of the batch's work.
    has_tail = size // 2 < len(index) <= 16 * size and size >= 8
    if has_tail and not any(model.cache_width for model in models):
        return Slots(size, padding, size // 8)
    return Slots(size, padding)


@lru_cache(64)
def _compiled(
    models: tuple[Captioner, ...], vocabulary: Vocabulary | None
) -> Callable[[Any, Any], Any]:
    def run(shared: tuple[Any, DecodeOptions], batch: Any) -> Decoded:
        (params, options), (inputs, draws), slots = shared, batch, None
        if devices.on_cpu():
            slots = _slots(models, options, inputs[0]["index"])
        scored = bool(options.n_best or options.mean_logprob)
        given = {"draws": draws, "slots": slots, "vocabulary": vocabulary, "scored": scored}
        return run_decode(models, params, inputs, options, **given)

    return devices.map_rows(run)


def searcher(
    members: Sequence[Trained], options: DecodeOptions, vocabulary: Vocabulary | None = None
) -> Callable[[Sequence[Arrays], np.ndarray | None], Any]:
    """A function from this host's inputs for each member, and any draws, to all hosts' results."""
    params = [member.precomputed for member in members]
    # The program reads neither of these, so neither should make it compile again.
    options = replace(options, batch_size=1, seed=0 if options.samples else None)
    compiled = _compiled(tuple(member.run.model for member in members), vocabulary)
    return lambda inputs, draws: compiled((params, options), (list(inputs), draws))


def _by_word(vocabulary: Vocabulary, ids: list[int]) -> Float[np.ndarray, "words tokens"]:
    """Ones where a token, before EOS, is part of a word."""
    words = np.arange(len(vocabulary.decode_words(ids)))
    return (words[:, None] == np.array(vocabulary.word_places(ids))[None]).astype(np.float32)


def _attended(
    vocabulary: Vocabulary, tokens: list[int], weights: np.ndarray, items: int, source: list[int]
) -> Attended:
    """A word's weights are the mean of its tokens', and a source word gets the sum of its own."""
    written, read = _by_word(vocabulary, tokens), _by_word(vocabulary, source)
    weights = written @ weights[: written.shape[1]] / written.sum(axis=1, keepdims=True)
    on_source = weights[:, weights.shape[1] - len(source) :][:, : read.shape[1]] @ read.T
    return Attended(
        weights[:, :items],
        on_source,
        vocabulary.decode_words(source),
        vocabulary.decode_words(tokens),
    )


def _mean_logprob(tokens: list[int], score: float, options: DecodeOptions) -> float:
    """A search has divided the score by a power of the length, which is undone here."""
    length = tokens.index(EOS) + 1 if EOS in tokens else len(tokens)
    penalty = 0.0 if options.samples else options.length_penalty
    return score * length**penalty / length


def _captions(
    vocabulary: Vocabulary,
    found: Decoded,
    options: DecodeOptions,
    items: np.ndarray,
    sources: np.ndarray,
) -> Iterator[Caption]:
    """The captions of a batch's first rows, whose images have these numbers of `items`."""
    constrained = options.has_wording or options.min_length
    rows = zip(found.tokens.tolist(), found.scores.tolist(), items, strict=False)
    for row, (tokens, scores, count) in enumerate(rows):
        best, ended = tokens[0], EOS in tokens[0]
        if constrained and PAD in best and not ended:
            raise MmcapError(
                "a caption reached a point where the options allow no token. Lower or leave out "
                "--no-repeat, or ask for less with --prefix, --require, --forbid or --min-length."
            )
        texts = list(map(vocabulary.decode, tokens))
        attended, mean, others = None, None, []
        if found.attention is not None:
            weights = np.asarray(found.attention[row])
            attended = _attended(vocabulary, best, weights, count, sources[row].tolist())
        if options.mean_logprob:
            mean = _mean_logprob(best, scores[0], options)
        if options.n_best:
            others = [(text, x) for text, x in zip(texts, scores, strict=True) if x > -np.inf]
        yield Caption(texts[0], ended, others, attended, mean)


def _draws(options: DecodeOptions, images: np.ndarray) -> np.ndarray | None:
    """Each image has its own random numbers, so its samples do not depend on the batch."""
    if options.seed is None:
        return None
    generators = (np.random.default_rng([options.seed, max(0, image)]) for image in images)
    return np.stack([random.random(draws_shape(options), np.float32) for random in generators])


def note_cut_off(captions: Sequence[Caption], options: DecodeOptions) -> None:
    if cut := sum(not caption.ended for caption in captions):
        note(
            f"{cut:,} of {len(captions):,} captions were cut off at {options.max_length} tokens. "
            "--max-length raises that limit."
        )


def _batch_size(members: Sequence[Member], options: DecodeOptions, images: int) -> int:
    cached = sum(member.trained.run.model.cache_width for member in members)
    tokens = min(_MOST_TOKENS, _MOST_CACHED // max(1, cached))
    hypotheses = min(_MOST_HYPOTHESES, tokens // options.max_length)
    rows = min(options.batch_size, max(1, hypotheses // _width(options)))
    if cached and devices.on_cpu():  # taking turns in the slots would copy the caches at each step
        rows = min(rows, max(1, _images_at_once(options) // 2) * jax.device_count())
    return min(devices.padded_rows(rows), devices.common_rows(images))


def caption_all(
    members: Sequence[Member], options: DecodeOptions, places: Sequence[int] | None = None
) -> list[Caption]:
    """`places` are the images' positions in a longer job, on which their samples depend."""
    trained, first = members[0]
    # A program that reads no vocabulary is shared by all runs of the same size.
    reads_text = options.has_wording or (options.samples and trained.run.config.data.subwords)
    vocabulary = trained.run.vocabulary if reads_text else None
    search = searcher([one.trained for one in members], options, vocabulary)
    lengths = np.max([member.inputs.source_lengths for member in members], axis=0)
    size, items = _batch_size(members, options, len(lengths)), first.items * first.task.sees
    budget = _MOST_SOURCE_TOKENS if lengths.any() else np.iinfo(np.int64).max
    positions = None if places is None else np.array(places)

    def build(rows: np.ndarray, words: int) -> tuple[np.ndarray, list[Arrays], np.ndarray | None]:
        share = hosts.own_share(rows)
        batches = [own.gather(share, own.common_items, words=words) for _, own in members]
        return rows, batches, _draws(options, share if positions is None else positions[share])

    def written(built: tuple[np.ndarray, list[Arrays], np.ndarray | None]) -> dict[int, Caption]:
        rows, batches, draws = built
        found = search(batches, draws)
        sources = np.zeros((len(rows), 0), int)
        if options.attention and "source" in batches[0]:
            sources = hosts.joined(batches[0]["source"])
        real = rows[rows != FILLER]
        own = _captions(trained.run.vocabulary, found, options, items[real], sources)
        return dict(zip(real.tolist(), own, strict=True))

    built = starmap(build, by_length(lengths, size, budget, jax.device_count()))
    done: Iterator[dict[int, Caption]] = map(written, prefetched(built))
    # A Transformer's step is many small operations. An LSTM's already keeps the cores busy.
    has_cache = any(member.trained.run.model.cache_width for member in members)
    if has_cache and (threads := devices.batches_at_once(_MOST_BATCHES)) > 1:
        done = in_threads(written, built, threads, ahead=2 * threads)
    captions: dict[int, Caption] = {}
    with progress_bar() as bar:
        task = bar.add_task("decoding", total=len(lengths), rate="")
        for batch in done:
            captions |= batch
            bar.update(task, completed=len(captions))
    return [captions[image] for image in range(len(lengths))]


def described(caption: Caption, inputs: SplitInputs, row: int) -> dict[str, Any]:
    """A caption as plain values, with whatever was asked for beside it."""
    result: dict[str, Any] = {"caption": caption.text}
    if caption.mean_logprob is not None:
        result["mean_logprob"] = caption.mean_logprob
    if caption.alternatives:
        result["n_best"] = [{"caption": text, "score": x} for text, x in caption.alternatives]
    if (attended := caption.attention) is not None:
        result["words"] = attended.words
    if attended is not None and inputs.task.sees:
        result |= {"attention": attended.items.tolist(), "objects": inputs.describe_objects(row)}
    if attended is not None and "source" in inputs.task.inputs:
        result |= {"source_attention": attended.source.tolist(), "source": attended.source_words}
    return result
